"""Sharing out work among the processes that torchrun starts, one for each GPU."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from support.base.aliases import T


def rank() -> int:
    """Which of torchrun's processes this is."""
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def joined(items: list[T]) -> list[T]:
    """Every process's items in one list. Each process waits here for the others."""
    lists = [items] * world_size()
    if world_size() > 1:
        dist.all_gather_object(lists, items)
    return [item for one in lists for item in one]


def on_first_process(work: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T:
    """Only the first process does this work. The others wait for its result, or stop with it."""
    results: list[Any] = [None]
    try:
        if rank() == 0:
            results = [work(*arguments, **keywords)]
    finally:
        if world_size() > 1:
            dist.broadcast_object_list(results)
    if results[0] is None:
        sys.exit(2)  # the first process says why
    return cast(T, results[0])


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
