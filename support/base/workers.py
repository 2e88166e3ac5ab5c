"""Worker processes, which load batches while a GPU works."""

import ast
import inspect
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from support.base.devices import cores
from support.base.messages import UserError, say_once

Request = tuple[np.ndarray, tuple[int, ...]]  # a batch's samples, and any seed for its crops


def can_start_workers(method: str) -> bool:
    """A worker that is not forked, as on macOS and Windows, runs the main script again. That is
    safe only if this call comes from under the script's `if __name__ == "__main__":`."""
    main = sys.modules["__main__"]
    script = getattr(main, "__file__", "")  # a notebook has none
    if method == "fork" or not script or script.endswith("__main__.py"):  # which is not run again
        return True
    lines = [call.lineno for call in inspect.stack(0) if call.frame.f_locals is vars(main)]
    for node in ast.parse(inspect.getsource(main)).body:
        is_a_guard = isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
        if is_a_guard and lines and node.lineno <= lines[-1] <= (node.end_lineno or 0):
            return True
    say_once(f'No workers start, as {script} has no `if __name__ == "__main__":` around its work.')
    return False


def default_workers(batch: Any) -> int:
    """As many as there are spare cores and shared memory for. Each worker keeps about three batches
    in /dev/shm, to which Docker gives only 64 MB."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))  # under torchrun
    workers = min(15, cores() // processes - 1)
    if os.path.isdir("/dev/shm"):
        size = sum(value.nbytes for value in batch if isinstance(value, Tensor))
        room = shutil.disk_usage("/dev/shm").free // processes // 2  # half, as batches vary in size
        workers = min(workers, room // (3 * size))
    return max(0, workers)


class Reader(Dataset[Any]):
    def __init__(self, read: Callable[[Request], Any]) -> None:
        self._read = read

    def __getitem__(self, request: Any) -> Any:
        try:
            return self._read(request)
        except UserError as error:  # raised in a worker, it would arrive with a traceback
            return str(error)

    def __getstate__(self) -> bytes:
        """PyTorch would hand each tensor to a new worker as an open file, and run out of files."""
        return pickle.dumps(self._read)

    def __setstate__(self, state: bytes) -> None:
        self._read = pickle.loads(state)


def unchanged(batch: Any) -> Any:
    return batch


def leave_signals_to_parent(_: int) -> None:
    """Ctrl-C and Slurm's SIGTERM reach the workers too. The parent first saves the run, and then
    stops its workers with a SIGTERM of its own."""

    def wait_for_parent(pid: int | None) -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != pid:
            pass
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if hasattr(os, "setpgrp"):
        os.setpgrp()
    if sys.platform == "linux" and (parent := multiprocessing.parent_process()):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=wait_for_parent, args=[parent.pid], daemon=True).start()


def data_loader(
    read: Callable[[Request], Any], requests: list[Request], workers: int, device: torch.device
) -> DataLoader[Any]:
    """Each pass over it gives read(request) for the `requests` that the list then holds, or an
    error as text. With -1 `workers`, their number is chosen here."""
    if workers < 0:
        # A CPU has no cores to spare, and workers take seconds to start on Windows and macOS.
        worthwhile = device.type != "cpu" and len(requests) > 50
        workers = default_workers(read(requests[0])) if worthwhile else 0
    if workers and not can_start_workers(multiprocessing.get_start_method()):
        workers = 0
    return DataLoader(
        Reader(read),
        sampler=requests,
        batch_size=None,
        collate_fn=unchanged,
        num_workers=workers,
        persistent_workers=workers > 0,
        worker_init_fn=leave_signals_to_parent,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # else it would draw from the generator that dropout uses
    )
