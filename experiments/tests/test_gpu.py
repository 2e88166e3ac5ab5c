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
import visualnews
from data import batches_of
from experiments import baselines, bench, plus
from experiments.bench import generated
from support.app.preparing import prepare
from support.corpus import prepared
from support.files import write_json
from support.tests.helpers import (
    SCRATCH,
    TINY,
    both_models,
    in_scratch_folder,  # noqa: F401
    run,
    run_json,
)
from support.training import devices, graphs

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
    corpus = generated.write_corpus(folder, 60, words=200, held_out=0.2)
    samples, records = np.array(corpus.samples), b""
    for index in range(len(samples)):
        image = SCRATCH / f"noise{index}.png"
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(image)
        line = json.dumps(corpus.record(index) | {"image": str(image)}).encode() + b"\n"
        samples["record"][index] = len(records), len(records := records + line)
    torch.manual_seed(0)
    torch.save(torchvision.models.resnet18().state_dict(), resnet := str(SCRATCH / "resnet.pt"))
    name, channels = data.describe_resnet(resnet)
    parts = corpus.parts | dict(resnet=resnet, resnet_id=name, image_size=64, image_dim=channels)
    info = corpus.info | {"parts": parts}
    del corpus  # Windows cannot overwrite a mapped file
    np.save(folder / "samples.npy", samples)
    (folder / "records.jsonl").write_bytes(records)
    write_json(folder / "corpus.json", info)
    return folder


def fresh_folder(name="prepared"):
    return shutil.copytree(without_features(), name)


def build(captioner, device):
    corpus, device = prepared.open_prepared(without_features()), devices.choose_device(device)
    config = replace(captioner.presets["demo"], hidden=16, dropout=0.0, max_length=12)
    torch.manual_seed(0)
    model = captioner.build(config, corpus).to(device)
    return model, next(batches_of(corpus, [np.arange(8)], model.collate(corpus), device))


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
            loss = model(batch)
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        results.append((loss.item(), torch.cat([g.flatten().cpu() for g in gradients])))
    (loss, gradient), (gpu_loss, gpu_gradient) = results
    assert gpu_loss == pytest.approx(loss, rel=0.01)
    assert (gpu_gradient - gradient).norm() < 0.1 * gradient.norm()


@each_gpu
def test_a_gpu_caches_the_cpus_image_features(gpu):
    on_cpu, on_gpu = (
        prepare(fresh_folder(device), device=device).features.astype(np.float32)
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
def test_the_benchmark_agrees_with_its_yardsticks_on_a_gpu(paper, gpu, tmp_path):
    corpus = generated.write_corpus(tmp_path, 256, words=300, image_dim=24, held_out=0)
    figures = bench.time_captioner(paper.CAPTIONER, corpus, devices.choose_device(gpu), 2, 3, False)
    assert figures[f"{paper.__name__}_train_samples_per_second"] > 0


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
def test_graphs_give_the_plain_steps_loss_and_gradient_as_the_weights_change(paper):
    model, _ = build(paper.CAPTIONER, "cuda")
    corpus, device = prepared.open_prepared(without_features()), data.device_of(model)
    network, optimizer = graphs.Graphed(model), torch.optim.Adam(model.parameters(), 0.01)
    order = list(np.arange(48).reshape(-1, 4)) * 2
    for batch in batches_of(corpus, order, model.collate(corpus), device):
        results = []
        for each in (model, network):
            optimizer.zero_grad()
            with data.autocast(device):
                loss = each(batch) / 4
            loss.backward()
            results.append((loss.item(), torch.cat([p.grad.flatten() for p in model.parameters()])))
            del loss  # the plain step's graph belongs to another stream
        optimizer.step()
        (loss, gradient), (replayed, replayed_gradient) = results
        assert replayed == pytest.approx(loss, rel=0.005)
        assert (replayed_gradient - gradient).norm() < 0.03 * gradient.norm()
    assert not network._plain and len(network._steps) < 12


@ONLY["cuda"]
def test_dropout_draws_anew_at_each_replay_and_follows_the_seed():
    model, batch = build(goodnews.CAPTIONER, "cuda")
    model.dropout.p = 0.5
    network, losses = graphs.Graphed(model), []
    for seed in (0, 1, 2, 1):
        torch.manual_seed(seed)
        losses.append(network(batch).item())
    assert not network._plain and losses[1] == losses[3] != losses[2]


@ONLY["cuda"]
def test_a_model_that_waits_for_the_host_trains_without_graphs(capsys):
    model, batch = build(goodnews.CAPTIONER, "cuda")
    model.dropout.p = 0.5
    forward = model.forward
    model.forward = lambda batch: forward(batch) * batch.mask.any().item()
    graphs.Graphed(model)(batch).backward()
    assert "cannot be recorded" in capsys.readouterr().err and model.output.weight.grad.any()


@ONLY["cuda"]
@both_models
def test_a_run_learns_with_graphs(capsys, paper):
    fresh_folder()
    first, second, third = train(capsys, paper, "cuda", 3, "--graphs")
    assert first > second > third
