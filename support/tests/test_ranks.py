"""Several processes, under torchrun."""

import json
import shutil
import socket
import sys
from pathlib import Path

import pytest
import torch

import goodnews
import visualnews
from support.runs.checkpoints import read_checkpoint
from support.tests.helpers import (
    SMALL_IMAGES,
    TINY,
    demo_corpus,
    demo_source,
    finish,
    in_scratch_folder,  # noqa: F401
    run,
    start,
    train_arguments,
)

not_on_windows = pytest.mark.skipif(sys.platform == "win32", reason="torchrun needs setting up")


def torchrun(paper, arguments, status=0):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    where = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return finish(
        start("-m", "torch.distributed.run", *where, paper.__file__, *arguments, env=loopback),
        status,
    )


@not_on_windows
@pytest.mark.slow
@pytest.mark.parametrize("paper", [visualnews])  # the run, not the model, shares out the work
def test_two_processes_give_one_processs_gradient_write_one_checkpoint_and_resume(paper):
    """Adam's first moment is a running mean of gradients. Batches of 47 and 1 split unevenly."""
    shutil.copytree(demo_corpus().folder, "copy", ignore=shutil.ignore_patterns("features.*"))
    for epochs in (1, 2):
        more = "--batch-size", 47, "--dropout", 0, "--learning-rate", 1e-6, "--json"
        run(paper, *train_arguments("one", *more, epochs=epochs))
        more += ("--data", "copy")
        out, err = torchrun(paper, train_arguments("two", *more, epochs=epochs))
        one, two = (read_checkpoint(Path(n, "last.pt"), paper.CAPTIONER) for n in ("one", "two"))
        gradients = [[state["exp_avg"] for state in c["optimizer"].values()] for c in (one, two)]
        torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)
        assert max(g.abs().max() for g in gradients[0]) > 0.01
        for key in ("loss", "cider"):
            assert two["progress"]["history"][-1][key] == pytest.approx(
                one["progress"]["history"][-1][key], rel=1e-4
            )
        assert json.loads(out)["n"] == 6 and err.count("Resuming") == epochs - 1
        one, two = ({path.name for path in Path(name).iterdir()} for name in ("one", "two"))
        assert one == two - {"curves.png"}


@not_on_windows
@pytest.mark.slow
def test_under_torchrun_the_first_process_prepares_and_its_refusal_stops_the_other():
    source = "--data", demo_source(), "--limit", 4, "--resnet", SMALL_IMAGES["resnet"]
    _, err = torchrun(goodnews, ["train", *source, *TINY, "--train-size", 9], status=1)
    assert err.count("Preparing 4 records") == 1 and err.count("error: --train-size is 9") == 1
    assert "Connection" not in err and not list(Path().glob("runs/*/"))
