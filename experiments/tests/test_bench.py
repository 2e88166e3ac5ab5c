"""The benchmark counts rightly. Nothing here is timed."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import data
import goodnews
from experiments import bench
from support.tests.helpers import both_models


@both_models
def test_the_operation_count_is_pytorchs_own_where_nothing_is_padded(paper, monkeypatch):
    corpus = bench.generated_corpus(20, words=300, image_dim=24)
    model = paper.build(replace(paper.Config(), hidden=32, min_count=1), corpus)
    batch = data.one_batch(model, corpus, [0])
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its LSTM goes uncounted
    with FlopCounterMode(display=False) as counter:
        model(batch).backward()
    count = bench.goodnews_operations if paper is goodnews else bench.visualnews_operations
    assert count(model, batch) == pytest.approx(counter.get_total_flops(), rel=0.03)


@both_models
def test_the_figures_follow_from_the_time_and_the_operations(paper, monkeypatch):
    small = partial(bench.generated_corpus, words=300, image_dim=24)
    monkeypatch.setattr(bench, "generated_corpus", small)
    monkeypatch.setattr(bench, "seconds", lambda work, _: work() or 6)
    monkeypatch.setattr(bench, "matmul_rate", lambda _: 200)
    monkeypatch.setattr(bench, f"{paper.__name__}_operations", lambda *_: 300)
    figures = bench.measure(paper.Config(hidden=8, batch_size=1), "cpu", steps=2, compile=False)
    del figures["train_peak_gib"]
    expected = dict(seconds_per_step=3, samples_per_second=1 / 3, peak_share=0.5)
    assert figures == {f"train_{key}": value for key, value in expected.items()}
