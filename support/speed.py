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
        return (weight @ step_input.T).T  # for a few rows, faster than F.linear

    return _WeightGradient.apply(x, layer.weight, inputs), apply


class Dropout(nn.Dropout):
    """nn.Dropout, which on a CPU spends a serial 64-bit draw on each unit. This spends 16 bits."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu) or torch.compiler.is_compiling():
            return super().forward(input)
        bits = torch.empty(input.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: input.numel()].view(input.shape).float()
        keep = draws.ge_(round(self.p * 2**16) - 2**15).div_(1 - self.p)
        return input * keep.to(input.dtype)


class _LogProbability(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
        z = (weight @ x.T).add_(bias[:, None])  # (V, N): BLAS is faster with the long side first
        places = target, torch.arange(len(target))
        logits = z.sub_(z.amax(0))[places]
        total = z.exp_().sum(0)
        z[places] -= total  # now z / total = p - onehot(target), the gradient of -log p[target]
        ctx.save_for_backward(x, weight, z, total)
        return logits - total.log()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight, z, total = ctx.saved_tensors
        scale = -gradient / total
        return scale[:, None] * (z.T @ weight), z @ (scale[:, None] * x), z @ scale, None


def log_probability(x: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
    """log softmax(weight x + bias)[target], for x (N, H) and target (N,).

    Autograd fills four arrays of (N, V) for this. On a CPU, whose memory is slow, one is reused.
    """
    if x.is_cpu and not torch.is_autocast_enabled("cpu") and not torch.compiler.is_compiling():
        return _LogProbability.apply(x, weight, bias, target)
    return -F.cross_entropy(F.linear(x, weight, bias).float(), target, reduction="none")
