"""Writing files so that neither a crash nor a second process loses any."""

import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import filelock

from support.base.messages import UserError, say


def rename(old: Path, new: Path) -> None:
    """Windows refuses to rename a file while a virus scanner has it open, so try a few times."""
    for pause in (0.05, 0.2, 1, 2):
        with suppress(PermissionError):
            return os.replace(old, new)
        time.sleep(pause)
    os.replace(old, new)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write under a temporary name and then rename, so that a crash leaves no half-written file.
    A symbolic link is followed, and a pipe is written to directly."""
    if path.exists() and not path.is_file():
        with open(path, "wb") as pipe:
            yield pipe
        return
    path = path.resolve()
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(temporary, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        rename(temporary, path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps it
        if not isinstance(cause, OSError):
            raise
        cure = "Free some space, or choose another place"
        raise UserError(f"Cannot write {path}: {cause.strerror}. {cure}.") from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def json_line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def stored_json(path: Path) -> Any:
    """None if the file is not there yet, or is damaged."""
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())


def publish(scratch: Path, out: Path, last: str) -> None:
    """Move a finished folder into place. If `out` exists it is kept, as a shell may be in it. The
    files are then moved one by one, ending with the one that marks the folder as whole."""
    if not out.exists():
        return rename(scratch, out)
    for path in sorted(scratch.iterdir(), key=lambda path: path.name == last):
        rename(path, out / path.name)
    scratch.rmdir()


def is_taken(folder: Path) -> bool:
    """Whether this is anything but a new or an empty folder."""
    return folder.is_file() or any(folder.glob("*"))


def check_ours(path: Path, flag: str, mark: bytes) -> None:
    """A command may replace only a file of its own kind, which it knows by the pattern `mark`."""
    holds_something = path.is_file() and path.stat().st_size > 0
    if path.is_dir() or (holds_something and not re.search(mark, path.read_bytes())):
        raise UserError(f"{path} holds something else. Give {flag} another name.")


@contextmanager
def locked(target: Path, wait: bool = True) -> Iterator[None]:
    """Keep other processes away from `target`. The system frees the lock if this one dies."""
    target = target.resolve()
    lock = filelock.FileLock(target.with_name(f".{target.name}.lock"))
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        if not wait:
            message = f"{target} is in use by another process. Wait, or change --out."
            raise UserError(message) from None
        say(f"Waiting for another process to finish with {target}")
        held = lock.acquire()
    with held:
        yield


def cache_folder(kind: str) -> Path:
    """Where `models` or `data` are kept, unless NEWS_CAPTIONING_MODELS or _DATA names a place."""
    default = Path.home() / ".cache" / "news-captioning" / kind
    return Path(os.environ.get(f"NEWS_CAPTIONING_{kind.upper()}") or default).resolve()


@contextmanager
def locked_unless(is_done: Callable[[], bool], target: Path) -> Iterator[bool]:
    """For work that only one process should do. Yields whether this one should. Once the work is
    done no lock is taken, as a cache may be read-only."""
    with nullcontext() if is_done() else locked(target):
        yield not is_done()
