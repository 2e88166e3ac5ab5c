"""Holding back Ctrl-C until a training step is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from support.base.ranks import world_size


@contextmanager
def held_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM in a list, so that the step can finish and be saved first. A second
    signal does not wait. Under torchrun, which stops all its processes at once, none does."""
    caught: list[int] = []

    def note(kind: int, _: object) -> None:
        if caught:
            raise KeyboardInterrupt
        caught.append(kind)

    alone = world_size() == 1 and threading.current_thread() is threading.main_thread()
    kinds = (signal.SIGINT, signal.SIGTERM) if alone else ()
    before = {kind: signal.signal(kind, note) for kind in kinds}
    try:
        yield caught
    finally:
        for kind, handler in before.items():
            signal.signal(kind, handler)
    if caught:  # it came while the epoch's last step was being saved
        raise KeyboardInterrupt
