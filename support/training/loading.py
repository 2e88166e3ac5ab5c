"""The order of an epoch's batches, and loading them ahead of a GPU."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from support.console import UserError
from support.training.devices import cores

Load = Callable[[np.ndarray], Any]  # from samples' indices to any model's batch


def similar_batches(
    indices: np.ndarray, lengths: np.ndarray, size: int, seed: Sequence[int]
) -> list[np.ndarray]:
    """One epoch in random order, in batches of similar length, so that little is padding."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(indices)
    batches = []
    for first in range(0, len(order), 50 * size):  # sorting only within a pool keeps it random
        pool = order[first : first + 50 * size]
        pool = pool[np.argsort(-lengths[pool], kind="stable")]
        batches += [pool[start : start + size] for start in range(0, len(pool), size)]
    return [batches[i] for i in rng.permutation(len(batches))]


def _load_or_explain(load: Load, indices: np.ndarray) -> Any:
    try:
        return load(indices)
    except UserError as error:  # raised in a worker, it would arrive with a traceback
        return str(error)


def load_ahead(
    load: Load, batches: Sequence[np.ndarray], device: torch.device, workers: int | None = None
) -> Iterator[Any]:
    """load(indices) for each batch. On a GPU, spare cores load the next while it works on one;
    on a CPU there are none to spare."""
    if workers is None:
        spare = cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - 1
        worthwhile = len(batches) > {"cuda": 8, "mps": 500}.get(device.type, np.inf)
        workers = max(0, min(8, spare)) if worthwhile else 0
    loader: DataLoader[Any] = DataLoader(
        batches,  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=partial(_load_or_explain, load),
        num_workers=workers,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # else it would draw from the generator that dropout uses
    )
    for item in loader:
        if isinstance(item, str):
            raise UserError(item)
        yield item
