"""What a CPU can check of other devices and several processes. See also test_gpu.py."""

import contextlib
import json
import os
import pickle
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import data
import visualnews
from data import batches_of
from metrics import UserError
from support.corpus.images import open_image
from support.tests.helpers import (
    both_models,
    demo_corpus,
    finish,
    in_scratch_folder,  # noqa: F401
    run,
    run_json,
    start,
    train_arguments,
    trained,
    weights,
)
from support.training import checkpoints, devices
from support.training.loading import Loader, load_ahead

CPU, META = torch.device("cpu"), torch.device("meta")


def first_batch(model, device):
    corpus = demo_corpus()
    return next(batches_of(corpus, [np.arange(8)], model.collate(corpus), device))


class OneDevice(TorchDispatchMode):
    """Refuses to mix devices in one operation, which `meta` alone sometimes lets pass."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.ndim]
        assert len({x.device for x in tensors}) < 2, f"{function} mixes devices"
        return function(*args, **kwargs or {})


@both_models
def test_a_training_step_stays_on_its_device_and_never_reads_a_value(paper):
    """A meta tensor has no values, so anything that would make the host wait for a GPU fails."""
    model = paper.load(trained(paper), "cpu").train().to(META)
    batch, optimizer = first_batch(model, META), torch.optim.Adam(model.parameters())
    with OneDevice():
        loss = model(batch)
        loss.backward()
        optimizer.step()
        with pytest.raises(AssertionError, match="mixes devices"):
            batch.image[0] @ torch.ones(512)
    assert loss.is_meta and all(p.grad.is_meta for p in model.parameters())


@both_models
def test_decoding_makes_no_tensor_on_the_default_device(paper):
    model = paper.load(trained(paper), "cpu")
    batch = first_batch(model, CPU)
    expected = model.generate(batch, 3)
    with META:  # a tensor made without a device now lands on the wrong one
        assert model.generate(batch, 3) == expected


@both_models
def test_the_commands_work_under_bfloat16_autocast(capsys, monkeypatch, paper):
    reference = json.loads((trained(paper) / "history.json").read_text())[-1]["loss"]
    monkeypatch.setattr(data, "autocast", lambda *_, **__: torch.autocast("cpu", torch.bfloat16))
    assert run_json(capsys, paper, *train_arguments("run", "--features", "cached"))["n"] == 6
    loss = json.loads(Path("run/history.json").read_text())[-1]["loss"]
    assert loss != reference and loss == pytest.approx(reference, rel=0.05)


@both_models
def test_loader_processes_give_the_same_batches_and_do_not_copy_the_corpus(paper):
    corpus = demo_corpus()
    assert len(pickle.dumps(corpus)) < corpus.vectors.nbytes / 10
    collate, batches = (
        paper.load(trained(paper), "cpu").collate(corpus),
        [np.arange(4), np.arange(4, 9)],
    )
    loaded = load_ahead(pickle.loads(pickle.dumps(collate)), batches, CPU, workers=1)
    torch.testing.assert_close(list(loaded), [collate(batch) for batch in batches])


def _fail(_):
    raise UserError("photo.jpg: missing image.")


def test_a_mistake_found_by_a_loader_process_is_still_one_line():
    with pytest.raises(UserError, match=r"^photo.jpg: missing image.$"):
        list(load_ahead(_fail, [np.arange(1)], CPU, workers=1))


def _process_and_job(job):
    return os.getpid(), job


def test_a_loaders_workers_last_from_epoch_to_epoch():
    loader = Loader(_process_and_job, CPU, workers=1)
    processes, jobs = zip(*loader([1, 2]), *loader([3, 4, 5]), strict=True)
    assert jobs == (1, 2, 3, 4, 5) and len(set(processes)) == 1 and os.getpid() not in processes


def test_a_gpu_that_cannot_start_gives_way_to_the_cpu_in_one_line(capsys, monkeypatch):
    def ones(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nFor debugging consider")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(devices, "_cuda_problem", devices._cuda_problem.__wrapped__)
    assert devices.choose_device() == devices.choose_device() == CPU
    [line] = capsys.readouterr().err.splitlines()
    assert "no kernel image is available). Update the driver" in line
    with pytest.raises(UserError, match="--device cuda: torch .* cannot start this GPU"):
        devices.choose_device("cuda")


@pytest.mark.parametrize(
    "generation, trained_in, frozen_in",
    [(6, None, None), (7, None, torch.float16), (9, torch.bfloat16, torch.bfloat16)],
)
def test_each_generation_of_gpu_gets_its_precision(monkeypatch, generation, trained_in, frozen_in):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 5))
    monkeypatch.setattr(torch, "autocast", lambda _, dtype: contextlib.nullcontext(dtype))
    for frozen, expected in ((False, trained_in), (True, frozen_in)):
        with data.autocast(torch.device("cuda"), frozen) as dtype:
            assert dtype == expected


def test_the_resnet_gives_nearly_the_same_features_in_float16(monkeypatch):
    corpus = demo_corpus()
    pixels = data.crop(open_image(corpus.photo(0)), 64)[None]
    half = lambda _, frozen=False: torch.autocast("cpu", torch.float16, enabled=frozen)  # noqa: E731
    monkeypatch.setattr(data, "autocast", half)
    error = data.image_features(pixels, "resnet18").numpy() - corpus.features[:1]
    assert 0 < np.linalg.norm(error.astype(float)) < 0.01 * np.linalg.norm(corpus.features[0] * 1.0)


@pytest.mark.parametrize("module", ["data", "goodnews", "visualnews", "experiments.plus"])
@pytest.mark.parametrize("own", [None, "ACTIVE"])
def test_threads_are_told_to_sleep_before_torch_loads_unless_the_user_chose(
    monkeypatch, module, own
):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    Path("torch.py").write_text("import os; print(os.environ['OMP_WAIT_POLICY']); exit()")
    out, _ = finish(start("-c", f"import {module}", env={"OMP_WAIT_POLICY": own} if own else {}))
    assert out.strip() == (own or "PASSIVE")


def torchrun(paper, arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    where = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return finish(
        start("-m", "torch.distributed.run", *where, paper.__file__, *arguments, env=loopback)
    )


@pytest.mark.skipif(sys.platform == "win32", reason="torchrun needs extra setting up on Windows")
@pytest.mark.slow
@pytest.mark.parametrize("paper", [visualnews])  # the run, not the model, shares out the work
def test_two_processes_give_one_processs_gradient_write_one_checkpoint_and_resume(paper):
    """Adam's first moment is a running mean of gradients. Batches of 47 and 1 split unevenly."""
    for epochs in (1, 2):
        more = "--batch-size", 47, "--dropout", 0, "--learning-rate", 1e-6, "--json"
        run(paper, *train_arguments("one", *more, epochs=epochs))
        out, err = torchrun(paper, train_arguments("two", *more, epochs=epochs))
        one, two = (checkpoints.read(Path(n, "last.pt"), paper.__name__) for n in ("one", "two"))
        gradients = [[state["exp_avg"] for state in c["optimizer"].values()] for c in (one, two)]
        torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)
        assert max(g.abs().max() for g in gradients[0]) > 0.01
        for key in ("loss", "cider"):
            assert two["progress"]["history"][-1][key] == pytest.approx(
                one["progress"]["history"][-1][key], rel=1e-4
            )
        assert json.loads(out)["n"] == 6 and err.count("Resuming") == epochs - 1
        assert sorted(p.name for p in Path("two").iterdir()) == sorted(
            p.name for p in Path("one").iterdir()
        )


@pytest.mark.slow
@both_models
def test_compiling_changes_no_result(monkeypatch, paper):
    compile, graphs = torch.compile, []

    def backend(graph, _):  # traces as usual, without needing a C++ compiler
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda model, **how: compile(model, backend=backend, **how)
    )
    for how in ("compile", "no-compile"):  # compiled dropout draws other numbers
        run(paper, *train_arguments(how, f"--{how}", "--dropout", 0))
    assert graphs
    torch.testing.assert_close(weights("compile"), weights("no-compile"), atol=1e-4, rtol=1e-3)
