"""A file's bytes as text."""

import gzip
import io
import re
import zlib
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import charset_normalizer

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
    if content.startswith(b"\x1f\x8b"):
        content = _unzipped(content, name, unzipped)
    # Without "ascii" in the list, the library may stop at Windows-1252 and never try UTF-8.
    # The threshold passes any text, however odd, but not UTF-16 that is read a byte at a time.
    encodings = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
    matches = charset_normalizer.from_bytes(
        content, threshold=3, cp_isolation=encodings, preemptive_behaviour=False
    )
    preferred = (
        m for one in ("utf_8", "cp1252") for m in matches if one in m.could_be_from_charset
    )
    with suppress(UnicodeDecodeError):
        if (match := next(preferred, matches.best())) is not None:
            if match.encoding == "cp1252":
                say_once(f"{name} is not UTF-8, so all of it is read as Windows-1252.")
            return re.sub(r"\r\n?", "\n", str(match).replace("\ufeff", ""))
    raise NotText(f"{name} is not a text file in one encoding. Save it as UTF-8 (a table as CSV).")


def read_bytes(path: Path) -> bytes:
    if path.is_dir() or not path.exists():
        problem = "is a folder, not a file" if path.is_dir() else "does not exist"
        raise UserError(f"{path} {problem}. Check the path.")
    return path.read_bytes()


def read_text(path: Path) -> str:
    return decode(read_bytes(path), path)
