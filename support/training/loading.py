"""Loading batches in other processes, ahead of a GPU."""

import os
import pickle
import signal
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import data
from data import Corpus, Indices, Load
from metrics import UserError, keep_old_names
from support.training.devices import cores


class _Jobs(Dataset[Any]):
    def __init__(self, load: Callable[[Any], Any]) -> None:
        self._load = load

    def __getstate__(self) -> bytes:
        """PyTorch would hand each tensor to a new worker as an open file, and run out of those."""
        return pickle.dumps(self._load)

    def __setstate__(self, state: bytes) -> None:
        self._load = pickle.loads(state)

    def __getitem__(self, job: Any) -> Any:
        try:
            return self._load(job)
        except UserError as error:  # raised in a worker, it would arrive with a traceback
            return str(error)


def _as_it_is(batch: Any) -> Any:
    return batch


def _leave_signals_to_the_parent(_: int) -> None:
    """It saves the run, and then stops its workers."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "setpgrp"):
        os.setpgrp()


def spare_workers(device: torch.device, batches: int) -> int:
    """On a GPU, spare cores load the next batches while it works. A CPU has none to spare."""
    spare = cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - 1
    worthwhile = batches > {"cuda": 8, "mps": 500}.get(device.type, np.inf)
    return max(0, min(15, spare)) if worthwhile else 0


class Loader:
    """Calls load(job) for each job, in worker processes that last as long as it does."""

    _lasting = True

    def __init__(self, load: Callable[[Any], Any], device: torch.device, workers: int) -> None:
        self._jobs: list[Any] = []
        self._loader = DataLoader(
            _Jobs(load),
            sampler=self._jobs,
            batch_size=None,
            collate_fn=_as_it_is,
            num_workers=workers,
            persistent_workers=self._lasting and workers > 0,
            worker_init_fn=_leave_signals_to_the_parent,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # else it would draw from the generator that dropout uses
        )

    def __call__(self, jobs: Sequence[Any]) -> Iterator[Any]:
        self._jobs[:] = jobs
        for item in self._loader:
            if isinstance(item, str):
                raise UserError(item)
            yield item


class _UsedOnce(Loader):
    _lasting = False  # torch 2.6 to 2.9 never close the files of lasting workers that pin memory


def load_ahead(
    load: Load, batches: Sequence[Any], device: torch.device, workers: int | None = None
) -> Iterator[Any]:
    """load(indices) for each batch, in workers that end with the last one."""
    workers = spare_workers(device, len(batches)) if workers is None else workers
    return _UsedOnce(load, device, workers)(batches)


class Batches:
    """`data.batches_of` for many calls, whose workers start only once."""

    def __init__(
        self,
        corpus: Corpus,
        collate: Load | None,
        device: torch.device,
        with_images: bool,
        workers: int,
    ) -> None:
        self._send = partial(data.send_batch, corpus=corpus, device=device, with_images=with_images)
        self._read = Loader(partial(data.read_batch, corpus, collate, with_images), device, workers)

    def __call__(
        self, batches: Sequence[Indices], crop_seed: tuple[int, ...] = ()
    ) -> Iterator[Any]:
        return map(self._send, self._read([(indices, crop_seed) for indices in batches]))


keep_old_names(__name__)
