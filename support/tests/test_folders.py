"""What a run keeps of its making."""

import shutil

import pytest
import torch

import goodnews
import visualnews
from support.tests.helpers import (
    ROOT,
    finish,
    in_scratch_folder,  # noqa: F401
    start,
    stored,
    train_arguments,
    trained,
    weights,
)


def test_a_run_keeps_its_code_its_command_and_the_versions():
    folder = trained(goodnews)
    for name in ("goodnews.py", "training.py", "data.py", "metrics.py"):
        assert (folder / name).read_bytes() == (ROOT / name).read_bytes()
    about = stored(folder / "run.json")
    assert about["versions"]["torch"] in torch.__version__ and "python" in about["command"]


@pytest.mark.slow
def test_a_runs_copy_of_the_code_trains_the_same_run_again():
    shutil.copytree(trained(visualnews), "run")
    finish(start("run/visualnews.py", *train_arguments("again"), env={"PYTHONPATH": ""}))
    assert stored("again/run.json")["digests"] == stored("run/run.json")["digests"]
    torch.testing.assert_close(weights("again"), weights("run"), atol=1e-4, rtol=1e-3)
