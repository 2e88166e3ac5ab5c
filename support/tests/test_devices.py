"""What a CPU can check of other devices and several processes. See also test_gpu.py."""

import contextlib
import json
import os
import pickle
import shutil
import socket
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import data
import goodnews
import training
import visualnews
from support.base.devices import pick_device
from support.base.messages import UserError
from support.base.workers import default_workers
from support.reading.photos import open_image
from support.runs.checkpoints import read_checkpoint
from support.runs.resuming import choose_features
from support.tests.helpers import (
    SMALL_IMAGES,
    TINY,
    both_models,
    demo_corpus,
    demo_source,
    finish,
    in_scratch_folder,  # noqa: F401
    refusal,
    run,
    run_json,
    start,
    train_arguments,
    trained,
    weights,
)

CPU, META = torch.device("cpu"), torch.device("meta")


def first_batch(model):
    return data.one_batch(model, demo_corpus(), range(8))


class OneDevice(TorchDispatchMode):
    """Refuses to mix devices in one operation, which `meta` alone sometimes lets pass."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.ndim]
        assert len({x.device for x in tensors}) < 2, f"{function} mixes devices"
        return function(*args, **kwargs or {})


@both_models
@pytest.mark.slow
def test_a_training_step_stays_on_its_device_and_never_reads_a_value(paper):
    """A meta tensor has no values, so anything that would make the host wait for a GPU fails."""
    model = paper.load(trained(paper), "cpu").train().to(META)
    batch, optimizer = first_batch(model), torch.optim.Adam(model.parameters())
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
    batch = first_batch(model)
    expected = model.generate(batch, 3)
    with META:  # a tensor made without a device now lands on the wrong one
        assert model.generate(batch, 3) == expected


@both_models
@pytest.mark.slow
def test_the_commands_work_under_bfloat16_autocast(capsys, monkeypatch, paper):
    reference = json.loads((trained(paper) / "history.json").read_text())[-1]["loss"]
    monkeypatch.setattr(data, "autocast", lambda *_, **__: torch.autocast("cpu", torch.bfloat16))
    assert run_json(capsys, paper, *train_arguments("run", "--features", "cached"))["n"] == 6
    loss = json.loads(Path("run/history.json").read_text())[-1]["loss"]
    assert loss != reference and loss == pytest.approx(reference, rel=0.05)


# ---- Loaders --------------------------------------------------------------------------------


@both_models
def test_loader_processes_give_the_same_batches_and_do_not_copy_the_corpus(paper):
    corpus, model = demo_corpus(), paper.load(trained(paper), "cpu")
    assert len(pickle.dumps(corpus)) < corpus.vectors.nbytes / 10
    batches = [np.arange(4), np.arange(4, 9)]
    collate = model.collate(corpus)
    size = len(pickle.dumps(collate))
    loaded = data.Loader(corpus, pickle.loads(pickle.dumps(collate)), CPU, False, workers=1)
    torch.testing.assert_close(list(loaded(batches)), [collate(batch) for batch in batches])
    assert len(pickle.dumps(collate)) == size  # it keeps no encoded articles


def _fail(_):
    raise UserError("photo.jpg: missing image.")


def test_a_mistake_found_by_a_loader_process_is_still_one_line():
    with pytest.raises(UserError, match=r"^photo.jpg: missing image.$"):
        list(data.Loader(demo_corpus(), _fail, CPU, False, workers=1)([np.arange(1)]))


def test_workers_start_once_for_training_and_once_for_validation(monkeypatch):
    unbroken, started, start_workers = (
        trained(goodnews),
        [],
        torch.utils.data.DataLoader._get_iterator,
    )

    def noting(loader):
        started.append(loader.num_workers)
        return start_workers(loader)

    monkeypatch.setattr(torch.utils.data.DataLoader, "_get_iterator", noting)
    run(goodnews, *train_arguments("run", "--workers", 1))
    assert [workers for workers in started if workers] == [1, 1]
    torch.testing.assert_close(weights("run"), weights(unbroken), rtol=0, atol=0)


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="no /dev/shm")
@pytest.mark.parametrize(
    "cores, megabytes, expected", [(64, 64, 1), (64, 8, 0), (4, 8000, 3), (64, 8000, 15)]
)
def test_the_default_workers_fit_the_cores_and_shared_memory(
    monkeypatch, cores, megabytes, expected
):
    usage = shutil.disk_usage(".")._replace(free=megabytes * 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(data, "cores", lambda: cores)
    features = torch.empty(32, 49, 2048, dtype=torch.half)  # GoodNews's batch: 6.4 MB
    assert default_workers((features, None)) == expected


# ---- Choosing a device, and changing it -----------------------------------------------------


@pytest.mark.parametrize(
    "cause", ["no kernel image is available", "device is busy or unavailable", "out of memory"]
)
def test_a_gpu_that_cannot_be_used_stops_the_command_in_one_line(capsys, monkeypatch, cause):
    def ones(*_, **__):
        raise RuntimeError(f"CUDA error: {cause}\nFor debugging consider")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", ones)
    message = refusal(capsys, goodnews, "train")
    assert f"{cause})" in message and "--device cpu" in message
    assert pick_device("cpu") == CPU


@pytest.mark.parametrize("first, second", [("gpu", "cpu"), ("cpu", "gpu")])
def test_the_same_command_goes_on_in_the_same_run_on_another_device(monkeypatch, first, second):
    """The paper preset starts with live features on a GPU, and with cached ones on a CPU."""
    shutil.copytree(demo_corpus().folder, "copy", ignore=shutil.ignore_patterns("features.*"))
    choose = choose_features
    for epochs, device in enumerate((first, second), 1):
        pretend = torch.device("cuda" if device == "gpu" else "cpu")

        def choose_there(job, *rest, pretend=pretend):
            return choose(job._replace(device=pretend), *rest)

        monkeypatch.setattr(training, "choose_features", choose_there)
        goodnews.learn("copy", hidden=8, max_length=4, train_size=4, epochs=epochs, device="cpu")
    [folder] = Path("runs").glob("goodnews-*")
    assert len(json.loads((folder / "history.json").read_text())) == 2
    assert Path("copy/features.npy").exists() == (first == "cpu")


# ---- Precision ------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "name, generation, trained_in, frozen_in",
    [
        ("Tesla P100", 6, None, None),
        ("NVIDIA GeForce GTX 1660", 7, None, None),
        ("Tesla T4", 7, None, torch.float16),
        ("NVIDIA H100", 9, torch.bfloat16, torch.bfloat16),
    ],
)
def test_each_gpu_gets_its_precision(monkeypatch, name, generation, trained_in, frozen_in):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    monkeypatch.setattr(torch, "autocast", lambda _, dtype: contextlib.nullcontext(dtype))
    for frozen, expected in ((False, trained_in), (True, frozen_in)):
        with data.autocast(torch.device("cuda"), frozen) as dtype:
            assert dtype == expected


def test_a_feature_that_is_not_finite_is_never_stored(capsys, monkeypatch):
    shutil.copytree(demo_corpus().folder, "copy", ignore=shutil.ignore_patterns("features.*"))
    with monkeypatch.context() as patch:
        patch.setattr(data, "image_features", lambda x, _: torch.full((len(x), 4, 512), torch.nan))
        assert "not finite" in refusal(capsys, data, "prepare", "copy")
    assert not Path("copy/features.npy").exists()
    assert np.array_equal(data.prepare("copy").features, demo_corpus().features)


def test_goodnews_gives_its_cross_entropy_float32_logits(monkeypatch):
    model, kinds, loss = goodnews.load(trained(goodnews), "cpu"), [], goodnews.F.cross_entropy
    monkeypatch.setattr(
        goodnews.F, "cross_entropy", lambda x, *a, **k: kinds.append(x.dtype) or loss(x, *a, **k)
    )
    with torch.autocast("cpu", torch.bfloat16):
        model(first_batch(model))
    assert kinds == [torch.float32]


def test_the_resnet_is_not_moved_again_for_each_batch(monkeypatch):
    pixels = torch.zeros(1, 32, 32, 3, dtype=torch.uint8)
    data.image_features(pixels, "resnet18")
    monkeypatch.setattr(torch.nn.Module, "to", lambda *_, **__: pytest.fail("it was moved"))
    data.image_features(pixels, "resnet18")


def test_the_resnet_gives_nearly_the_same_features_in_float16(monkeypatch):
    corpus = demo_corpus()
    pixels = data.crop(open_image(corpus.photo(0)), 64)[None]
    half = lambda _, frozen=False: torch.autocast("cpu", torch.float16, enabled=frozen)  # noqa: E731
    monkeypatch.setattr(data, "autocast", half)
    error = data.image_features(pixels, "resnet18").numpy() - corpus.features[:1]
    assert 0 < np.linalg.norm(error.astype(float)) < 0.01 * np.linalg.norm(corpus.features[0] * 1.0)


# ---- Threads, processes and compilation -----------------------------------------------------


@pytest.mark.slow
@pytest.mark.parametrize("module", ["training", "goodnews", "visualnews", "experiments.plus"])
@pytest.mark.parametrize("own", [None, "ACTIVE"])
def test_threads_are_told_to_sleep_before_torch_loads_unless_the_user_chose(
    monkeypatch, module, own
):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    Path("torch.py").write_text("import os; print(os.environ['OMP_WAIT_POLICY']); exit()")
    out, _ = finish(start("-c", f"import {module}", env={"OMP_WAIT_POLICY": own} if own else {}))
    assert out.strip() == (own or "PASSIVE")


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


@pytest.fixture
def graphs(monkeypatch):
    """Every graph that torch.compile traces. None is compiled, so no C++ compiler is needed."""
    compile, traced = torch.compile, []

    def backend(graph, _):
        traced.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **how: compile(f, backend=backend, **how))
    torch.compiler.reset()
    return traced


@pytest.mark.slow
@both_models
def test_compiling_changes_no_result_and_stops_after_the_first_steps(monkeypatch, graphs, paper):
    corpus = demo_corpus()
    samples = corpus.samples.copy()  # each batch of 4 gets captions of another length
    spans, train = samples["caption"], corpus.split("train")
    spans[train, 1] = spans[train, 0] + 3 + np.arange(48) // 4
    corpus = replace(corpus, samples=samples)
    counts, record = [], training.Run.record
    monkeypatch.setattr(
        training.Run, "record", lambda run, loss: counts.append(len(graphs)) or record(run, loss)
    )
    settings = dict(preset="demo", hidden=16, batch_size=4, dropout=0.0, epochs=1, device="cpu")
    training.train_run(paper.CAPTIONER, corpus, out="compiled", compile=True, **settings)
    assert len(counts) == 12 and 0 < counts[1] == len(graphs)
    training.train_run(paper.CAPTIONER, corpus, out="plain", **settings)
    torch.testing.assert_close(weights("compiled"), weights("plain"), atol=1e-4, rtol=1e-3)
