"""Files: text in any common encoding, writes that are whole or absent, locks and digests."""

import codecs
import errno
import gzip
import hashlib
import io
import json
import os
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from support.console import UserError, say

_CHUNK = 1 << 20


def cache_folder(kind: str) -> Path:
    """Where `models` or `data` are kept, unless NEWS_CAPTIONING_MODELS or _DATA names a place."""
    default = Path.home() / ".cache" / "news-captioning" / kind
    return Path(os.environ.get(f"NEWS_CAPTIONING_{kind.upper()}") or default).resolve()


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("as-windows-1252", _as_windows_1252)


def _encoding(head: bytes, path: Path) -> tuple[str, str]:
    """The codec and the error handler for a file that begins with these bytes."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32", "replace"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16", "replace"
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 > 4 * min(even, odd):  # UTF-16 without its mark
        return "utf-16-le" if odd > even else "utf-16-be", "replace"
    if sum(byte < 9 for byte in head[:256]) > 4:  # text has a stray control code at most
        raise UserError(f"{path} is not a text file. Save it as UTF-8 text (a table as CSV).")
    text = head.decode("utf-8", "replace")
    invalid = text.count("\ufffd") - head.count("\ufffd".encode())
    non_ascii = len(text) - len(text.encode("ascii", "ignore"))
    if invalid > non_ascii / 2 and invalid > 1:
        return "cp1252", "replace"
    return "utf-8-sig", "as-windows-1252"  # a stray byte must not garble the rest of the file


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open UTF-8, UTF-16 or Windows-1252 text, gzipped or not. Every line end reads as \\n."""
    if not path.is_file():
        problem = "is a folder, not a file" if path.is_dir() else "does not exist"
        raise UserError(f"{path} {problem}. Check the path.")
    with open(path, "rb") as raw:
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            encoding, errors = _encoding(stream.read(_CHUNK), path)
            stream.seek(0)
            with io.TextIOWrapper(stream, encoding, errors) as text:
                yield text
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None


def read_text(path: Path, limit: int) -> str:
    """The file's text, cut one character past `limit` so that a huge file costs nothing."""
    with open_text(path) as file:
        return file.read(limit + 1)


@contextmanager
def writing(path: Path, mode: str = "wb") -> Iterator[IO[bytes]]:
    """Write to a file and flush it to the disk, with a clear error if that fails."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, mode) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps it
        if not isinstance(cause, OSError):
            raise
        full = cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = "Free some space and run the same command" if full else "Choose another place"
        raise UserError(f"Cannot write {path}: {cause.strerror}. {cure}.") from None


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write under a temporary name, then rename: `path` is the old file or the whole new one."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with writing(temporary) as file:
            yield file
        os.replace(temporary, path)
    finally:
        if temporary.exists():
            temporary.unlink()


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def _try_lock(file: IO[bytes]) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # forked workers do not inherit it
    except (BlockingIOError, PermissionError):
        return False
    return True


@contextmanager
def locked(target: Path, wait: bool = True) -> Iterator[None]:
    """Keep other processes away from `target`. The system frees the lock if this one dies."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(target.with_name(f".{target.name}.lock"), "ab") as file:
        if not _try_lock(file):
            if not wait:
                raise UserError(f"{target} is in use by another process. Wait, or change --out.")
            say(f"Waiting for another process to finish with {target}")
            while not _try_lock(file):
                time.sleep(0.2)
        yield


def digest(*values: Any) -> str:
    """A short name for anything that JSON can write."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    state = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK):
            state.update(chunk)
    return state.hexdigest()[:16]
