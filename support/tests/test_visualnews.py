"""Visual News's options. Its equations are in test_all.py."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import visualnews
from support.runs.jobs import decoding_for
from support.tests.helpers import (
    demo_corpus,
    in_scratch_folder,  # noqa: F401
    run,
    train_arguments,
    trained,
)


@pytest.mark.slow
def test_clip_limits_the_gradient_that_the_optimiser_sees(monkeypatch):
    norms = []

    def step(optimizer):
        gradients = [p.grad.flatten() for p in optimizer.param_groups[0]["params"]]
        norms.append(torch.cat(gradients).norm().item())

    monkeypatch.setattr(torch.optim.AdamW, "step", step)
    run(visualnews, *train_arguments("run", "--clip", 0.5, "--hold-switches", 0, epochs=1))
    assert norms == pytest.approx([0.5] * 6, abs=1e-3)


def test_the_copy_bias_works_whatever_else_is_turned_off():
    model = visualnews.load(trained(visualnews), "cpu")
    plain = decoding_for(visualnews.CAPTIONER, {}, "paper")
    without, biased = (
        visualnews.predict(model, demo_corpus(), np.arange(4), replace(plain, copy_bias=bias))
        for bias in (0.0, 20.0)
    )
    assert [result.template for result in without] != [result.template for result in biased]
