"""All of --graphs but the recording itself, which experiments/tests/test_gpu.py tries on CUDA."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import goodnews
import visualnews
from data import batches_of
from experiments.bench import generated
from support.tests.helpers import (
    both_models,
    edited,
    in_scratch_folder,  # noqa: F401
    run,
    train_arguments,
)
from support.training import graphs


@pytest.fixture(autouse=True)
def recordings(monkeypatch):
    """A replay does the same work again, on the tensors that it was recorded with."""
    made = []
    monkeypatch.setattr(graphs, "_record", lambda work: made.append(work) or work)
    return made


def build(paper, folder):
    corpus = generated.write_corpus(folder, 80, words=200, image_dim=12)
    torch.manual_seed(0)
    model = paper.build(replace(paper.Config(), hidden=16, dropout=0.0), corpus)
    for layer in model.modules():  # at a ReLU's corner, rounding alone can change a gradient
        if isinstance(layer, visualnews.FeedForward):
            layer.ffn[1] = torch.nn.GELU()
    order = np.arange(80).reshape(-1, 2)
    return model, list(batches_of(corpus, order, model.collate(corpus), torch.device("cpu")))


def step(network, model, batch):
    model.zero_grad()
    loss = network(batch) * 0.3
    loss.backward()
    return loss.detach(), [p.grad for p in model.parameters()]


@both_models
def test_buckets_change_no_loss_or_gradient_and_leave_few_shapes(paper, tmp_path, recordings):
    model, batches = build(paper, tmp_path)
    model.unused = torch.nn.Parameter(torch.ones(1))
    network = graphs.Graphed(model)
    for batch in batches:
        assert_close(step(network, model, batch), step(model, model, batch), atol=1e-4, rtol=1e-4)
    shapes = {tuple(x.shape for x in batch) for batch in batches}
    assert not network._plain and 1 < len(recordings) < len(shapes) * 0.6


def test_gradients_add_up_until_they_are_cleared(tmp_path):
    model, [one, two, *_] = build(goodnews, tmp_path)
    expected = torch.autograd.grad(model(one) + model(two), model.output.weight)[0]
    network = graphs.Graphed(model)
    for batch in (one, two):
        network(batch).backward()
    assert_close(model.output.weight.grad, expected)


def test_a_model_that_padding_would_change_is_run_as_it_is(capsys, tmp_path):
    unmasked = edited(goodnews, ("if source.mask is not None:", "if False:"))
    model, batches = build(unmasked, tmp_path)
    network = graphs.Graphed(model)
    for batch in batches:
        assert_close(step(network, model, batch), step(model, model, batch), atol=1e-4, rtol=1e-4)
    assert capsys.readouterr().err.count("changes its gradients") == 1 and model.dropout.training


def test_a_failed_recording_costs_one_line(capsys, monkeypatch, tmp_path):
    def fail(_):
        raise RuntimeError("called a synchronizing CUDA operation\nand more")

    monkeypatch.setattr(graphs, "_record", fail)
    model, [batch, *_] = build(goodnews, tmp_path)
    network = graphs.Graphed(model)
    assert network(batch) == network(batch) == model(batch)
    [line] = capsys.readouterr().err.splitlines()
    assert line.endswith("cannot be recorded: called a synchronizing CUDA operation")


def test_the_flag_on_a_cpu_trains_without_graphs(capsys, recordings):
    run(goodnews, *train_arguments("run", "--graphs", epochs=1))
    assert "Training without --graphs" in capsys.readouterr().err and not recordings
