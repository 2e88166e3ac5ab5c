"""Choosing a device, and the precision and speed of the work on it."""

import ctypes
import os
import platform
import re
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from support.base.messages import UserError


def cores() -> int:
    """How many processes may work at once: OMP_NUM_THREADS if it is set, else every core."""
    every = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if "LOCAL_WORLD_SIZE" in os.environ or not limit.isdigit():  # torchrun sets it to 1 unasked
        return every or 1
    return max(1, int(limit))


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]


def pick_device(name: str = "auto") -> torch.device:
    """By its name. For "auto", CUDA if there is a GPU, else Apple's MPS, else the CPU."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if name == "auto":
        name = next((kind for kind, count in counts.items() if count), "cpu")
    kind, _, number = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or not (number.isdigit() or name == kind):
        raise UserError(f"--device {name} is unknown. Give cpu, cuda, cuda:N or mps.")
    index = int(number or (os.environ.get("LOCAL_RANK", "0") if kind == "cuda" else 0))
    if kind != "cpu" and index >= counts[kind]:
        raise UserError(
            f"--device {name}: PyTorch finds {counts[kind] or 'no'} {kind.upper()} device here. "
            "Give --device cpu, or check the driver and the build of torch."
        )
    if kind != "cuda":
        return torch.device(kind)
    try:  # PyTorch also counts GPUs that it cannot use, so try one operation
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they say the same as the error, in many lines
            torch.ones(1, device=f"cuda:{index}").add(1).item()
    except Exception as error:  # of several kinds
        raise UserError(
            f"GPU {index} cannot be used ({_cause(error)}). If it is busy, free it. If it or its "
            "driver is old, install torch for an older CUDA. Or give --device cpu, which is slow."
        ) from None
    torch.cuda.set_device(index)
    torch.set_float32_matmul_precision("high")  # TF32
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew for each length of text
    return torch.device("cuda", index)


def device_of(model: Any) -> torch.device:
    return next(model.parameters()).device


def autocast(device: torch.device, frozen: bool = False) -> AbstractContextManager[object]:
    """Mixed precision. bfloat16 needs no loss scaling, so it is used on the GPUs that have it."""
    if device.type != "cuda":
        return nullcontext()
    if torch.cuda.get_device_capability(device)[0] >= 8:
        return torch.autocast("cuda", torch.bfloat16)
    # A frozen network has no gradients to scale, so it can use float16. Other cards of the same age
    # as these two, such as the GTX 1660, are known to give NaN with it.
    if frozen and re.search(r"\bT4\b|V100", torch.cuda.get_device_name(device)):
        return torch.autocast("cuda", torch.float16)
    return nullcontext()


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Switch autocast off for a while."""
    if device.type in ("cpu", "cuda"):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def to_device(batch: Any, device: torch.device) -> Any:
    """Move a named tuple's tensors. From pinned memory, CUDA copies while it computes."""
    moved = {
        name: value.to(device, non_blocking=device.type == "cuda")
        for name, value in batch._asdict().items()
        if hasattr(value, "to")
    }
    return batch._replace(**moved)


def compile_for_training(network: nn.Module, method: str) -> None:
    """Shapes are dynamic, so that a new length needs no new compilation. Validation runs the plain
    method, as its other shapes and modes would use up PyTorch's limit of 8 compilations."""
    try:
        torch.compile(torch.neg)(torch.ones(2, device=device_of(network)))
    except Exception as error:  # of several kinds: a GPU needs Triton, and a CPU a C++ compiler
        raise UserError(f"--compile does not work here ({_cause(error)}). Drop it.") from None
    plain = getattr(network, method)
    compiled = torch.compile(plain, dynamic=True)
    vars(network)[method] = lambda *inputs: (compiled if network.training else plain)(*inputs)


def keep_freed_memory() -> None:
    """glibc hands each large block back to the system when it is freed, so every step pays to
    have its tensors' pages zeroed again. Keeping them for reuse can halve a step on a CPU."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
