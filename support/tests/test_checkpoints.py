"""Checkpoints survive accidents, and run no code."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import goodnews
import visualnews
from support.runs.checkpoints import read_checkpoint, save_checkpoint
from support.tests.helpers import (
    demo_corpus,
    finish,
    in_scratch_folder,  # noqa: F401
    posix_only,
    refusal,
    run,
    snapshot,
    start,
    train_arguments,
    trained,
    weights,
)


@posix_only
@pytest.mark.slow
def test_a_full_disk_leaves_the_last_good_checkpoint():
    paper = goodnews
    shutil.copytree(trained(paper), "run")
    script = (
        f"import resource, {paper.__name__} as m;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)); m.CAPTIONER.command()"
    )
    _, err = finish(start("-c", script, *train_arguments("run", epochs=3)), 2)
    assert "Free some space" in err and "Traceback" not in err
    assert snapshot("run") == snapshot(trained(paper))


@pytest.mark.parametrize("paper, damage", [(goodnews, "cut"), (visualnews, "flipped")])
@pytest.mark.slow
def test_a_damaged_checkpoint_is_refused_and_the_other_still_serves(capsys, paper, damage):
    shutil.copytree(trained(paper), "run")
    content = bytearray(Path("run/last.pt").read_bytes())
    content[content.index(weights("run")["output.weight"].numpy().tobytes()) + 9] ^= 1
    Path("run/last.pt").write_bytes(content[:5000] if damage == "cut" else content)
    assert "last.pt is damaged" in refusal(capsys, paper, *train_arguments("run"))
    Path("run/last.pt").unlink()
    run(paper, *train_arguments("run"))
    torch.testing.assert_close(weights("run", "best.pt"), weights(trained(paper), "best.pt"))


def test_the_other_models_checkpoint_is_refused_by_name(capsys):
    assert "a goodnews checkpoint" in refusal(
        capsys, visualnews, "eval", "--run", trained(goodnews)
    )
    assert "a visualnews run" in refusal(capsys, goodnews, *train_arguments(trained(visualnews)))


def test_a_checkpoint_written_on_a_gpu_opens_on_a_cpu(monkeypatch):
    checkpoint = read_checkpoint(trained(goodnews) / "best.pt", goodnews.CAPTIONER)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        save_checkpoint(Path("gpu.pt"), checkpoint)
    assert b"cuda:0" in Path("gpu.pt").read_bytes()
    torch.testing.assert_close(goodnews.load("gpu.pt", "cpu").state_dict(), checkpoint["weights"])


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_opening_a_checkpoint_or_a_prepared_folder_runs_no_code(capsys):
    torch.save({"format": 1, "weights": Trap()}, "trap.pt")
    assert "no checkpoint of ours" in refusal(capsys, goodnews, "eval", "--run", "trap.pt")
    shutil.copytree(demo_corpus().folder, "copy")
    np.save("copy/tokens.npy", np.array([Trap()]), allow_pickle=True)
    assert "damaged" in refusal(capsys, goodnews, "train", "--data", "copy")
    assert not Path("sprung").exists()
    pickle.loads(pickle.dumps(Trap()))
    assert Path("sprung").exists()  # the trap does work


def test_a_later_format_version_is_refused(capsys):
    torch.save({"format": 4}, "later.pt")
    assert "format version 4" in refusal(capsys, goodnews, "eval", "--run", "later.pt")
    shutil.copytree(demo_corpus().folder, "copy")
    Path("copy/corpus.json").write_text('{"format": 2}')
    assert "format version 2" in refusal(capsys, goodnews, "train", "--data", "copy")
