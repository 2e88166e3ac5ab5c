"""Faster routes to the same numbers. Each has a test against the plain form."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, inputs: list[Tensor]) -> Tensor:
        ctx.inputs = inputs  # empty now, and filled step by step
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient.T @ torch.cat(ctx.inputs).to(gradient.dtype), None


def shared_linear(layer: nn.Linear, x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Stand-ins for x (N, out) and a layer without bias, in a loop that adds layer(input_t) to
    each next few rows of x.

    Autograd would write a whole weight gradient at every step and add them up. But the layer's
    outputs have the same gradient as x, so one product over all steps gives it.
    """
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return x, layer
    inputs: list[Tensor] = []
    weight = layer.weight.detach().to(x.dtype)

    def apply(step_input: Tensor) -> Tensor:
        inputs.append(step_input.detach())
        return F.linear(step_input, weight)

    return _WeightGradient.apply(x, layer.weight, inputs), apply
