"""A file's bytes as text."""

import gzip
import io
import re
import zlib
from contextlib import suppress
from pathlib import Path

import charset_normalizer

from support.base.messages import UserError

MAX_UNZIPPED = 3 * 2**30  # bytes


class NotText(UserError):
    """A file cannot be read as text."""


def decode(content: bytes, name: object, unzipped: int = MAX_UNZIPPED) -> str:
    """UTF-8, UTF-16 or Windows-1252 text, gzipped or not. Every line end becomes \\n."""
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(unzipped + 1)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise NotText(f"{name} is a damaged gzip file ({error}). Copy it again.") from None
        if len(content) > unzipped:
            raise NotText(f"{name} holds over {unzipped >> 20:,} MB. Unzip it first.")
    # Without "ascii" in the list, the library may take valid UTF-8 for Windows-1252.
    encodings = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
    matches = charset_normalizer.from_bytes(
        content, threshold=0.1, cp_isolation=encodings, preemptive_behaviour=False
    )
    with suppress(UnicodeDecodeError):
        if (best := matches.best()) is not None:
            return re.sub(r"\r\n?", "\n", str(best).replace("\ufeff", ""))
    raise NotText(f"{name} is not a text file in one encoding. Save it as UTF-8 (a table as CSV).")


def read_bytes(path: Path) -> bytes:
    if path.is_dir() or not path.exists():
        problem = "is a folder, not a file" if path.is_dir() else "does not exist"
        raise UserError(f"{path} {problem}. Check the path.")
    return path.read_bytes()


def read_text(path: Path) -> str:
    return decode(read_bytes(path), path)
