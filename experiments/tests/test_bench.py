"""The benchmark's yardsticks are right. Nothing here is timed."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import goodnews
import visualnews
from data import batches_of
from experiments.bench import bench, generated, gpu, textbook
from support.tests.helpers import both_models, in_scratch_folder, refusal  # noqa: F401
from support.training.runs import Execution

CPU = torch.device("cpu")


def build(paper, folder, indices, **changes):
    corpus = generated.write_corpus(folder, 20, words=300, image_dim=24)
    config = replace(paper.Config(), hidden=32, min_count=1, **changes)
    torch.manual_seed(0)
    model = paper.build(config, corpus).eval()
    return model, next(batches_of(corpus, [np.array(indices)], model.collate(corpus), CPU))


@both_models
def test_the_textbook_versions_give_our_captions(paper, tmp_path):
    model, batch = build(paper, tmp_path, range(5), max_length=20)
    model.output.weight.data *= 30
    with torch.no_grad():
        assert model.generate(batch) == getattr(textbook, f"{paper.__name__}_generate")(
            model, batch
        )


@both_models
def test_the_operation_count_is_pytorchs_own_where_nothing_is_padded(paper, tmp_path, monkeypatch):
    model, batch = build(paper, tmp_path, [0])
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its LSTM goes uncounted
    with FlopCounterMode(display=False) as counter:
        model(batch).backward()
    count = bench.goodnews_operations if paper is goodnews else bench.visualnews_operations
    assert count(model, batch) == pytest.approx(counter.get_total_flops(), rel=0.03)


def test_the_metrics_are_timed_only_if_they_agree_with_their_yardstick(monkeypatch):
    pytest.importorskip("pycocoevalcap")
    times = iter([3, 1, 2, 10])  # ours three times, then theirs
    monkeypatch.setattr(bench, "seconds", lambda work, _: work() or next(times))
    assert bench.time_metrics(50)["metrics_speedup"] == 5
    times = iter([3, 1, 2, 10])
    monkeypatch.setattr(bench.metrics, "rouge_l", lambda _: 0.99)
    with pytest.raises(AssertionError, match="differs from its yardstick"):
        bench.time_metrics(50)


def test_no_sample_is_timed_twice(tmp_path):
    corpus = generated.write_corpus(tmp_path, 36, words=300, held_out=0)
    passes = bench._passes(corpus, corpus.lengths("caption"), size=4, steps=3)
    assert sorted(np.ravel(passes)) == list(range(36))


def test_training_is_timed_with_live_features(tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "matmul_rate", lambda _: 1e9)
    corpus = generated.write_corpus(tmp_path, 9, words=300, image_dim=512, held_out=0)
    corpus = generated.with_photos(corpus, tmp_path, "resnet18")
    model = goodnews.build(goodnews.Config(hidden=8, batch_size=1, min_count=1), corpus)
    before = model.image_attention.key.weight.clone()
    assert bench._training(model, corpus, 3, Execution())["load_samples_per_second"] > 0
    assert (model.image_attention.key.weight - before).abs().max() > 0


def test_every_step_of_the_gpu_command_gets_as_far_as_the_device(capsys, monkeypatch):
    def run_here(command, **_):
        module = {"experiments.bench": bench, "goodnews": goodnews, "visualnews": visualnews}
        module = module.get(command[2])
        assert not module or "no CUDA device" in refusal(capsys, module, *command[3:])
        return 2 if module else 0

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(gpu.subprocess, "call", run_here)
    failed = "bench, bench-graphs, bench-live, goodnews, visualnews."
    assert failed in refusal(capsys, gpu, "prepared", "out")
