"""Files: text in the common encodings, writes that are whole or absent, locks and digests."""

import ast
import errno
import gzip
import hashlib
import importlib
import io
import json
import multiprocessing
import os
import re
import time
import warnings
import zlib
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import charset_normalizer
from charset_normalizer.utils import any_specified_encoding
from filelock import FileLock, Timeout

from data import digest
from metrics import StrPath, UserError, keep_old_names, say, say_once

_ENCODINGS = "utf_8 cp1252 utf_16 utf_16_le utf_16_be utf_32".split()
_HEAD = 2**22  # bytes from which a file's encoding is told: the rest is only streamed


class MissingExtra(UserError):
    """An optional package is needed."""


def extra(module: str, package: str, purpose: str) -> Any:
    """Import an optional package, or name it in one line."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about extras of its own
            return importlib.import_module(module)
    except ImportError:
        raise MissingExtra(f"{purpose} needs an extra. Run `pip install {package}`.") from None


def _encoding(stream: IO[bytes]) -> tuple[str, str]:
    """And what to do with a byte that does not fit it."""
    head = bytearray(stream.read(_HEAD))
    while head[-1:] > b"\x7f" and len(head) < 2 * _HEAD and (more := stream.read(2)):
        head += more  # to end on a whole character
    matches = charset_normalizer.from_bytes(
        head, threshold=1, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    # Its own first choice can be Windows-1252 for UTF-8 that has Greek letters in it.
    names = [match.encoding for match in matches]
    if "utf_8" in names:
        return "utf-8-sig", "strict"
    if re.match(rb"\W*<", head) and (declared := any_specified_encoding(bytes(head))):
        return declared.replace("latin_1", "cp1252"), "replace"  # as a browser reads a web page
    return names[0] if names else "utf-8-sig", "strict"


@contextmanager
def as_text(raw: IO[bytes], name: Path | str) -> Iterator[IO[str]]:
    """Read UTF-8, UTF-16 or Windows-1252 text, gzipped or not. Every line end reads as \\n."""
    zipped = raw.read(2) == b"\x1f\x8b"
    raw.seek(0)
    stream: Any = gzip.GzipFile(fileobj=raw) if zipped else raw
    try:
        encoding, errors = _encoding(stream)
        if encoding == "cp1252":
            say_once(f"{name} is not UTF-8, and is read as Windows-1252.")
        stream.seek(0)
        with io.TextIOWrapper(stream, encoding, errors) as text:
            yield text
    except UnicodeDecodeError:
        raise UserError(
            f"{name} is not a text file in one encoding. Save it as UTF-8 (a table as CSV)."
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{name} is a damaged gzip file ({error}). Copy it again.") from None


def open_bytes(path: Path) -> IO[bytes]:
    if not os.path.isfile(path):
        problem = "is a folder, not a file" if os.path.isdir(path) else "does not exist"
        raise UserError(f"{path} {problem}. Check the path.")
    return open(path, "rb")


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    with open_bytes(path) as raw, as_text(raw, path) as text:
        yield text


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


def is_taken(folder: Path) -> bool:
    """Whether this is anything but a new or an empty folder."""
    return folder.is_file() or any(folder.glob("*"))


def check_ours(path: Path, flag: str, mark: bytes) -> None:
    """A command may replace only a file of its own, which it knows by the pattern `mark`."""
    if path.is_file() and path.stat().st_size and not re.search(mark, path.read_bytes()):
        raise UserError(f"{path} holds something else. Give {flag} another name.")


def same_file(a: StrPath, b: StrPath) -> bool:
    """Under any name: through a link, or in another case where the disk ignores case."""
    return os.path.exists(a) and os.path.exists(b) and os.path.samefile(a, b)


def rename(old: Path, new: Path) -> None:
    """Windows refuses for as long as a virus scanner or an indexer has either one open."""
    for pause in (0.05, 0.1, 0.2, 0.5, 1, 2):
        with suppress(PermissionError):
            return os.replace(old, new)
        time.sleep(pause)
    os.replace(old, new)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write under a temporary name, then rename: `path` is the old file or the whole new one."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with writing(temporary) as file:
            yield file
        rename(temporary, path)
    finally:
        if temporary.exists():
            temporary.unlink()


def json_line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


@contextmanager
def locked(target: Path, wait: bool = True) -> Iterator[None]:
    """Keep other processes away from `target`. The system frees the lock if this one dies."""
    target = target.resolve()
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        is_child = multiprocessing.current_process().name != "MainProcess"
        if is_child and not multiprocessing.parent_process():
            # A spawned worker is running its parent's script again, and the parent has the lock.
            raise SystemExit(1) from None
        if not wait:
            message = f"{target} is in use by another process. Wait, or change --out."
            raise UserError(message) from None
        say(f"Waiting for another process to finish with {target}")
        held = lock.acquire()
    with held:
        yield


def locked_unless_done(target: Path, done: bool) -> AbstractContextManager[None]:
    """Finished work needs no lock, and a read-only cache has no room for one."""
    return nullcontext() if done else locked(target)


def file_digest(path: Path) -> str:
    state = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(2**20):
            state.update(chunk)
    return state.hexdigest()[:16]


def _needed_by(names: Collection[str], tree: ast.Module) -> list[ast.stmt]:
    """The top-level statements that define these names, or any name that those use."""
    defining: dict[str, list[ast.stmt]] = {}
    for node in tree.body:
        targets = getattr(node, "targets", [getattr(node, "target", node)])
        for target in targets:
            defining.setdefault(getattr(target, "name", getattr(target, "id", "")), []).append(node)
    needed: list[ast.stmt] = []
    waiting = list(names)
    while waiting:
        for node in defining.pop(waiting.pop(), []):
            needed.append(node)
            waiting += [part.id for part in ast.walk(node) if isinstance(part, ast.Name)]
    return sorted(needed, key=lambda node: node.lineno)


def code_digest(path: str, only: Collection[str] = ()) -> str:
    """Of a Python file, or `only` of these names in it and all that they use there. Comments,
    docstrings, help texts and layout make no difference."""
    tree = ast.parse(Path(path).read_bytes())
    if only:
        tree.body = _needed_by(only, tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = node.body[bool(ast.get_docstring(node)) :]
        elif isinstance(node, ast.Call):
            node.keywords = [keyword for keyword in node.keywords if keyword.arg != "help"]
            if ast.unparse(node.func) in ("option", "data.option"):
                del node.args[1:2]
    return digest(re.sub(r", \w+=\[\]|\w+=\[\](, )?", "", ast.dump(tree)))  # Pythons differ in []


keep_old_names(__name__)
