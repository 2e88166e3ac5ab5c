"""The benchmark's yardsticks are right. Nothing here is timed."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import data
import goodnews
from experiments import bench, generated, textbook
from support.testing import both_models, in_scratch_folder  # noqa: F401

CPU = torch.device("cpu")


def build(paper, folder, indices, **changes):
    corpus = generated.write_corpus(folder, 20, words=300, image_dim=24)
    config = replace(paper.Config(), hidden=32, min_count=1, **changes)
    torch.manual_seed(0)
    model = paper.METHOD.model(config, paper.fit(config, corpus)).eval()
    return model, next(data.load_batches(corpus, [np.array(indices)], model.collate(corpus), CPU))


@both_models
def test_the_textbook_versions_give_our_loss_gradient_and_captions(paper, tmp_path):
    model, batch = build(paper, tmp_path, range(5), max_length=20)
    losses = model(batch), getattr(textbook, f"{paper.__name__}_loss")(model, batch)
    torch.testing.assert_close(*losses)
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    model.output.weight.data *= 30
    with torch.no_grad():
        assert model.generate(batch) == getattr(textbook, f"{paper.__name__}_generate")(
            model, batch
        )


@both_models
def test_the_operation_count_is_pytorchs_own_where_nothing_is_padded(paper, tmp_path, monkeypatch):
    model, batch = build(paper, tmp_path, [0])
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its LSTM goes uncounted
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(batch).backward()
    count = bench.goodnews_operations if paper is goodnews else bench.visualnews_operations
    assert count(model, batch) == pytest.approx(counter.get_total_flops(), rel=0.03)


def test_the_metrics_yardstick_agrees_and_is_reported():
    pytest.importorskip("pycocoevalcap")
    figures = bench.time_metrics(50)
    assert (
        figures["metrics_speedup"]
        == figures["metrics_pycocoevalcap_seconds"] / figures["metrics_seconds"]
    )
