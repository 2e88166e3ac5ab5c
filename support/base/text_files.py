"""A file's bytes as text."""

import gzip
import io
import re
import zlib
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

from support.base.messages import UserError, say_once

MAX_UNZIPPED = 3 * 2**30  # bytes


class NotText(UserError):
    """A file cannot be read as text."""


def _unzipped(content: bytes, name: object, limit: int) -> bytes:
    """A megabyte at a time, as one read of up to `limit` bytes would reserve all of them."""
    read = partial(gzip.GzipFile(fileobj=io.BytesIO(content)).read, 2**20)
    try:
        content = b"".join(islice(iter(read, b""), 1 + limit // 2**20))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise NotText(f"{name} is a damaged gzip file ({error}). Copy it again.") from None
    if len(content) > limit:
        raise NotText(f"{name} holds over {limit >> 20:,} MB. Unzip it first.")
    return content


def decode(content: bytes, name: object, unzipped: int = MAX_UNZIPPED) -> str:
    """UTF-8, UTF-16 or Windows-1252 text, gzipped or not. Every line end becomes \\n."""
    import ftfy  # here, so that training from a prepared folder works without it

    if content.startswith(b"\x1f\x8b"):
        content = _unzipped(content, name, unzipped)
    with suppress(UnicodeDecodeError):
        text, encoding = ftfy.guess_bytes(content)
        if "\0" not in text:
            if not encoding.startswith("utf"):
                encoding = encoding.removeprefix("sloppy-")
                say_once(f"{name} is not all UTF-8, so it is read as {encoding}.")
            return re.sub(r"\r\n?", "\n", re.sub("\ufeff|ï»¿", "", text))  # no byte-order marks
    raise NotText(f"{name} is not a text file, or has a NUL. Save it as UTF-8 (a table as CSV).")


def fix_encoding(text: str) -> str:
    """Repair UTF-8 that was read as Windows-1252, as it is in a file that mixes the two."""
    import ftfy

    return ftfy.fix_encoding(text)


def read_bytes(path: Path) -> bytes:
    if path.is_dir() or not path.exists():
        problem = "is a folder, not a file" if path.is_dir() else "does not exist"
        raise UserError(f"{path} {problem}. Check the path.")
    return path.read_bytes()


def read_text(path: Path) -> str:
    return decode(read_bytes(path), path)
