"""CPU, CUDA and MPS, and several of them under torchrun."""

import ctypes
import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TypeVar

import torch
import torch.distributed as dist

import data
from metrics import UserError, keep_old_names, say_once

T = TypeVar("T")


def cores() -> int:
    """How many processes may work at once: OMP_NUM_THREADS if it is set, else every core."""
    every = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if "LOCAL_WORLD_SIZE" in os.environ or not limit.isdigit():  # torchrun sets it to 1 unasked
        return every or 1
    return max(1, int(limit))


def keep_freed_memory() -> None:
    """glibc hands each large block back to the system when it is freed, so every step pays to
    have its tensors' pages zeroed again. Keeping them for reuse can halve a step on a CPU."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, -1)


@cache
def _cuda_problem(index: int) -> str:
    """PyTorch also counts GPUs that it cannot start, so try one operation."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they say the same in many lines
            torch.ones(1, device=f"cuda:{index}").add(1).item()
    except Exception as error:  # of several kinds, by what is too old
        cause = str(error).strip().partition("\n")[0][:200]
        return (
            f"torch {torch.__version__} cannot start this GPU ({cause}). Update the driver, or "
            "install torch for an older CUDA, as pytorch.org/get-started shows."
        )
    return ""


def choose_device(name: str = "auto") -> torch.device:
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    automatic = name == "auto"
    if automatic:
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
    if problem := _cuda_problem(index):
        if not automatic:
            raise UserError(f"--device {name}: {problem}")
        say_once(f"Using the CPU, as {problem}")
        return torch.device("cpu")
    torch.cuda.set_device(index)
    torch.backends.cuda.enable_cudnn_sdp(False)  # RoBERTa's: it would plan anew for each shape
    return data.pick_device(f"cuda:{index}")


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the other processes, if torchrun started this one."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield
        return
    # One process may spend hours preparing a raw source while the others wait.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(days=1))
    try:
        yield
    finally:
        dist.destroy_process_group()


def gather(value: T) -> list[T]:
    """Every process's value, in order of rank."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def joined(items: list[T]) -> list[T]:
    """Every process's items in one list."""
    return [item for part in gather(items) for item in part]


def broadcast(value: T) -> T:
    """The first process's value."""
    values = [value]
    if world_size() > 1:
        dist.broadcast_object_list(values)
    return values[0]


keep_old_names(__name__)
