"""Word vectors from a GloVe text file, for `--vectors`."""

import gzip
import hashlib
import re
from pathlib import Path
from typing import Any

import numpy as np

from support.base.messages import UserError, progress


def read_vectors(path: Path, lexicon: list[str]) -> tuple[np.ndarray, str]:
    """Each word's vector, else its lower case's, else zeros; and a hash of the whole file."""
    if not path.is_file():
        raise UserError(f"{path} does not exist. Give --vectors a GloVe text file.")
    words = [word.replace("’", "'") for word in lexicon]
    wanted = {*words, *map(str.lower, words)}
    found: dict[str, np.ndarray] = {}
    state = hashlib.sha256()
    width = 0
    opener: Any = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(progress(file, "Reading vectors"), 1):
            line = line.replace("\t", " ").rstrip(" \n")
            if not line or line[0] == " ":  # a blank line, or the vector of a space
                continue
            if number == 1 and re.fullmatch(r"\d+ \d+", line):  # word2vec's two sizes
                continue
            state.update(line.encode())
            width = width or line.count(" ")
            try:
                if not 0 < width <= line.count(" "):
                    raise ValueError
                if line[: line.index(" ")] in wanted:
                    word, *values = line.rsplit(" ", width)  # a few GloVe words hold spaces
                    if not np.isfinite(found.setdefault(word, np.array(values, np.float32))).all():
                        raise ValueError
            except ValueError:
                raise UserError(
                    f"{path}, line {number}: expected a word and {width or 'its'} numbers. "
                    "Give a whole GloVe text file, in UTF-8."
                ) from None
    if not found:
        raise UserError(f"{path} has a vector for no word of this text. Give a GloVe text file.")
    table = np.zeros((len(words), width), np.float32)
    for row, word in zip(table, words, strict=True):
        row[:] = found.get(word, found.get(word.lower(), 0))
    return table, state.hexdigest()[:16]
