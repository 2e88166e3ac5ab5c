"""Every model on CUDA and on Apple MPS, wherever there is one.

A GPU machine often has only torch, so these tests need neither spaCy nor a download.
"""

import json
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

import data
import goodnews
import training
import visualnews
from experiments import baselines, bench, plus
from support.base.devices import pick_device
from support.base.files import json_line, write_json
from support.reading.preparation import FORMAT
from support.reading.sources import preparing_code
from support.tests.helpers import (
    SCRATCH,
    TINY,
    both_models,
    in_scratch_folder,  # noqa: F401
    run,
    run_json,
)

THERE = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
ONLY = {name: pytest.mark.skipif(not there, reason=f"no {name}") for name, there in THERE.items()}
each_gpu = pytest.mark.parametrize("gpu", [pytest.param(name, marks=ONLY[name]) for name in THERE])
CAPTIONERS = {m.__name__: m.CAPTIONER for m in (goodnews, visualnews, plus)} | baselines.CAPTIONERS


@pytest.fixture(autouse=True)
def precision_restored():
    yield
    torch.set_float32_matmul_precision("highest")  # choosing CUDA turns TF32 on


@cache
def without_features():
    """A prepared folder of generated text, pictures of noise and an untrained ResNet."""
    folder, rng = SCRATCH / "gpu", np.random.default_rng(0)
    folder.mkdir()
    corpus, records = bench.generated_corpus(60, words=200, image_dim=1), b""
    corpus.samples["split"] = np.repeat([0, 1, 2], [48, 6, 6])
    corpus.tokens["space"] = True
    for index in range(60):
        image = SCRATCH / f"noise{index}.png"
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(image)
        record = dict(id=str(index), caption=corpus.spelt(index, "caption"), image=str(image))
        start = len(records)
        records += json_line(record)
        corpus.samples["record"][index] = start, len(records)
    (folder / "records.jsonl").write_bytes(records)
    for name in ("tokens", "samples", "vectors"):
        np.save(folder / f"{name}.npy", getattr(corpus, name))
    write_json(folder / "lexicon.json", corpus.lexicon)
    torch.manual_seed(0)
    torch.save(torchvision.models.resnet18().state_dict(), resnet := str(SCRATCH / "resnet.pt"))
    parts = dict(spacy="", vectors="", vectors_id="random", resnet=resnet, resnet_id="untrained")
    parts |= dict(image_size=64, image_dim=512)
    info = dict(format=FORMAT, digest="random", parts=parts, skipped={}, sources=[""])
    info |= dict(splits=dict(train=48, val=6, test=6), code=preparing_code())
    write_json(folder / "corpus.json", corpus.info | info)
    return folder


def fresh_folder(name="prepared"):
    return shutil.copytree(without_features(), name)


def build(captioner, device):
    corpus, device = data.open_prepared(without_features()), pick_device(device)
    config = replace(captioner.presets["demo"], hidden=16, dropout=0.0, max_length=12)
    torch.manual_seed(0)
    model = captioner.build(config, corpus).to(device)
    return model, data.one_batch(model, corpus, range(8))


def train(capsys, module, device, epochs, *more):
    """Go on with one run, and return each epoch's loss."""
    where = "--data", "prepared", "--out", "run", "--device", device
    how = *TINY, "--batch-size", 4, "--max-length", 12, "--epochs", epochs, *more
    assert run_json(capsys, module, "train", *where, *how)["n"] == 6
    return [epoch["loss"] for epoch in json.loads(Path("run/history.json").read_text())]


@each_gpu
@pytest.mark.parametrize("name", CAPTIONERS)
def test_a_gpu_gives_the_cpus_loss_and_gradient(name, gpu):
    results = []
    for device in ("cpu", gpu):
        model, batch = build(CAPTIONERS[name], device)
        with data.autocast(data.device_of(model)):
            loss = training.loss_and_terms(model(batch))["loss"]
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        results.append((loss.item(), torch.cat([g.flatten().cpu() for g in gradients])))
    (loss, gradient), (gpu_loss, gpu_gradient) = results
    assert gpu_loss == pytest.approx(loss, rel=0.01)
    assert (gpu_gradient - gradient).norm() < 0.1 * gradient.norm()


@each_gpu
def test_a_gpu_caches_the_cpus_image_features(gpu):
    on_cpu, on_gpu = (
        data.prepare(fresh_folder(device), device=device).features.astype(np.float32)
        for device in ("cpu", gpu)
    )
    assert np.linalg.norm(on_gpu - on_cpu) < 0.05 * np.linalg.norm(on_cpu)


@both_models
@each_gpu
@pytest.mark.parametrize("features", ["cached", "live"])
def test_a_run_moves_between_a_gpu_and_a_cpu(capsys, paper, gpu, features):
    fresh_folder()
    for epochs, device in enumerate((gpu, "cpu", gpu), 1):
        losses = train(capsys, paper, device, epochs, "--features", features)
    assert losses[0] > losses[1] > losses[2]
    assert run_json(capsys, paper, "eval", "--device", gpu, "--beam", 3)["n"] == 6


@each_gpu
def test_plus_takes_its_reward_on_a_gpu(capsys, gpu):
    fresh_folder()
    first, second = train(capsys, plus, gpu, 2, "--self-critical-after", 1)
    assert second < first
    run(plus, "eval", "--device", gpu, "--beam", 3, "--predictions", "captions.jsonl")
    assert len(Path("captions.jsonl").read_text().splitlines()) == 6


@both_models
@each_gpu
def test_the_benchmark_runs_on_a_gpu(paper, gpu):
    figures = bench.measure(paper.Config(hidden=32, batch_size=2), gpu, steps=3, compile=False)
    assert 0 < figures["train_peak_share"] < 1


@ONLY["cuda"]
@both_models
def test_a_cuda_step_never_waits_for_the_host(paper):
    model, batch = build(paper.CAPTIONER, "cuda")
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with data.autocast(data.device_of(model)):
            loss = model(batch)
        loss.backward()
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@ONLY["cuda"]
@both_models
def test_a_run_learns_with_compile_and_workers(capsys, paper):
    fresh_folder()
    first, second, third = train(capsys, paper, "cuda", 3, "--compile", "--workers", 2)
    assert first > second > third


@pytest.mark.slow
def test_the_folder_for_these_tests_trains_on_a_cpu(capsys):
    fresh_folder()
    first, second = train(capsys, goodnews, "cpu", 2)
    assert first > second
