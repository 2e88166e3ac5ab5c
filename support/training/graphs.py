"""`train --graphs`: replay a model's forward and backward pass as one CUDA graph.

At the papers' batch sizes a step is hundreds of tiny kernels, and Python cannot launch them as fast
as a GPU runs them. A graph launches them all at once, but only for the shapes that it was recorded
with, so batches are padded to a few lengths. It replays kernels, not Python: a number or a choice
that `forward` takes from outside its tensors stays as it was when recorded.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
from metrics import say

_MOST_SHAPES = 200
_LENGTHS = (8, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # and then multiples of 128


def _tensors(batch: Any) -> dict[str, Tensor]:
    fields = {name: value for name, value in batch._asdict().items() if value is not None}
    if not all(isinstance(value, Tensor) for value in fields.values()):
        raise RuntimeError("its batches hold more than tensors")
    return fields


class Buckets:
    """Pads dimension 1 of all but the image with zeros, which are PAD and a false mask."""

    def __init__(self) -> None:
        self._longest: dict[str, int] = {}

    def _length(self, name: str, length: int) -> int:
        """Never past the longest so far: a model may have no position beyond it."""
        self._longest[name] = max(length, self._longest.get(name, 0))
        rounded = next((n for n in _LENGTHS if n >= length), length + -length % 128)
        return min(rounded, self._longest[name])

    def __call__(self, batch: Any) -> dict[str, Tensor]:
        """The fields that grew."""
        padded = {}
        for name, x in _tensors(batch).items():
            if name != "image" and x.ndim > 1:
                missing = self._length(name, x.shape[1]) - x.shape[1]
                if missing:
                    padded[name] = F.pad(x, (0, 0) * (x.ndim - 2) + (0, missing))
        return padded


@cache
def _stream_and_pool() -> tuple[torch.cuda.Stream, Any]:
    """PyTorch lets graphs share a pool in any order of replay, if none runs beside another or reads
    another's output. These run one at a time, and their inputs and results are outside the pool."""
    return torch.cuda.Stream(), torch.cuda.graph_pool_handle()


def _record(work: Callable[[], None]) -> Callable[[], None]:
    stream, pool = _stream_and_pool()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()  # libraries set themselves up on first use, which cannot be recorded
        torch.cuda.set_sync_debug_mode("error")  # better to fail here than in mid-recording
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    # thread_local: the loader's thread goes on pinning memory meanwhile
    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        work()
    return graph.replay


class _Step(NamedTuple):
    inputs: list[Tensor]  # the graph reads these very tensors
    used: list[nn.Parameter]  # those that get a gradient
    replay: Callable[[], None]


class Graphed:
    """Called as the model is, for a loss to call `backward` on before the next call.
    A model that cannot be recorded is run as it is, and a line says why."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._plain = False
        self._buckets = Buckets()
        self._may_pad: set[str] = set()
        self._steps: dict[tuple[torch.Size, ...], _Step] = {}
        # Every graph leaves its results here.
        self._loss = torch.zeros((), device=data.device_of(model))
        self._gradients = {p: torch.zeros_like(p) for p in model.parameters() if p.requires_grad}

    def _differentiate(self, loss: Tensor) -> tuple[Tensor | None, ...]:
        with data.full_precision(loss.device):
            return torch.autograd.grad(loss, list(self._gradients), allow_unused=True)

    def _check_padding(self, batch: Any, padded: dict[str, Tensor]) -> None:
        """By the gradients, as an untrained model's loss is much the same whatever it reads."""
        dropouts = [m for m in self._model.modules() if isinstance(m, nn.Dropout) and m.training]
        try:
            nn.ModuleList(dropouts).eval()
            with data.full_precision(self._loss.device):
                before = self._differentiate(self._model(batch))
                after = self._differentiate(self._model(batch._replace(**padded)))
        finally:
            nn.ModuleList(dropouts).train()
        pairs = [
            (a, b) for a, b in zip(before, after, strict=True) if a is not None and b is not None
        ]
        rounding = 1e-6 * max(a.norm().item() for a, _ in pairs)
        if any((a - b).norm() > 0.01 * a.norm() + rounding for a, b in pairs):
            raise RuntimeError(f"more padding in {' and '.join(padded)} changes its gradients")
        self._may_pad.update(padded)

    def _new_step(self, batch: Any) -> _Step:
        if len(self._steps) == _MOST_SHAPES:
            raise RuntimeError(f"its batches have over {_MOST_SHAPES} shapes")
        inputs = {name: x.clone() for name, x in _tensors(batch).items()}
        used: list[nn.Parameter] = []

        def work() -> None:
            loss = self._model(batch._replace(**inputs))
            torch.clear_autocast_cache()  # or a graph would go on using these copies of the weights
            found = self._differentiate(loss)
            self._loss.copy_(loss.detach())
            used.clear()
            for (parameter, kept), gradient in zip(self._gradients.items(), found, strict=True):
                if gradient is not None:
                    kept.copy_(gradient)
                    used.append(parameter)

        return _Step(list(inputs.values()), used, _record(work))

    def _replay(self, batch: Any) -> _Step:
        padded = self._buckets(batch)
        if padded.keys() - self._may_pad:
            self._check_padding(batch, padded)
        batch = batch._replace(**padded)
        tensors = _tensors(batch).values()
        shapes = tuple(x.shape for x in tensors)
        if shapes not in self._steps:
            self._steps[shapes] = self._new_step(batch)
        step = self._steps[shapes]
        for place, x in zip(step.inputs, tensors, strict=True):
            place.copy_(x)
        step.replay()
        return step

    def __call__(self, batch: Any) -> Tensor:
        if self._plain:
            return self._model(batch)
        try:
            step = self._replay(batch)
        except RuntimeError as error:
            cause = str(error).splitlines()[0]
            say(f"Training without --graphs, as this model cannot be recorded: {cause}")
            self._plain = True
            self._steps.clear()
            torch.clear_autocast_cache()
            return self._model(batch)

        def hand_over(factor: Tensor) -> None:
            """The graph's gradients are the loss's own, and the caller may have scaled it."""
            scaled = torch._foreach_mul([self._gradients[p] for p in step.used], factor)
            for parameter, gradient in zip(step.used, scaled, strict=True):
                parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient

        loss = self._loss.clone().requires_grad_()
        loss.register_hook(hand_over)
        return loss
