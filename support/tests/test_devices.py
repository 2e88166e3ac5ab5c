"""What a CPU can check of other devices. See also test_gpu.py."""

import contextlib
import json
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
from support.base.devices import pick_device
from support.tests.helpers import (
    CPU,
    META,
    both_models,
    demo_corpus,
    in_scratch_folder,  # noqa: F401
    patch_everywhere,
    refusal,
    run_json,
    train_arguments,
    trained,
    weights,
)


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
    patch_everywhere(
        monkeypatch, "autocast", lambda *_, **__: torch.autocast("cpu", torch.bfloat16)
    )
    assert run_json(capsys, paper, *train_arguments("run", "--features", "cached"))["n"] == 6
    loss = json.loads(Path("run/history.json").read_text())[-1]["loss"]
    assert loss != reference and loss == pytest.approx(reference, rel=0.05)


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


def test_goodnews_gives_its_cross_entropy_float32_logits(monkeypatch):
    model, kinds, loss = goodnews.load(trained(goodnews), "cpu"), [], goodnews.F.cross_entropy
    monkeypatch.setattr(
        goodnews.F, "cross_entropy", lambda x, *a, **k: kinds.append(x.dtype) or loss(x, *a, **k)
    )
    with torch.autocast("cpu", torch.bfloat16):
        model(first_batch(model))
    assert kinds == [torch.float32]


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


def test_compile_is_refused_where_it_cannot_work(capsys, monkeypatch):
    def no_triton(graph, _):
        raise RuntimeError("Cannot find a working triton installation.")

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **how: compile(f, backend=no_triton, **how))
    message = refusal(capsys, goodnews, *train_arguments("run", "--compile"))
    assert "--compile does not work here" in message and not Path("run").exists()
