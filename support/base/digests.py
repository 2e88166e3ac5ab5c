"""Short hashes of values, files and code."""

import ast
import hashlib
import json
import re
import unicodedata
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

ROOT = Path(__file__).resolve().parents[2]  # the folder of the top-level modules


def digest(*values: Any) -> str:
    """A short hash of anything that JSON can write."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    state = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(2**20):
            state.update(chunk)
    return state.hexdigest()[:16]


def weights_digest(values: ArrayLike) -> str:
    """Tells one set of pretrained numbers from another, whatever its file is called."""
    return hashlib.sha256(np.asarray(values, dtype="<f4").tobytes()).hexdigest()[:16]


def code_digest(path: Path) -> str:
    """A hash of a Python file. Its layout, and the text that only people read, make no difference:
    comments, docstrings, help texts and messages."""
    return _source_digest(path.read_bytes())


@cache  # parsing is slow
def _source_digest(source: bytes) -> str:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = node.body[bool(ast.get_docstring(node)) :]
        elif isinstance(node, ast.Call):
            name = getattr(node.func, "id", getattr(node.func, "attr", ""))
            node.keywords = [keyword for keyword in node.keywords if keyword.arg != "help"]
            if name in ("option", "progress"):
                del node.args[1:2]
            elif name == "say" or name.endswith("Error"):
                node.args = []
    return digest(re.sub(r", \w+=\[\]|\w+=\[\](, )?", "", ast.dump(tree)))  # Pythons differ in []


def array_digest(array: np.ndarray) -> str:
    """Past 256 MB, only evenly spaced rows are read."""
    rows = array[:: 1 + array.nbytes // 2**28]
    return digest(rows.shape, hashlib.sha256(rows.tobytes()).hexdigest())


def letters(text: str) -> str:
    """What is the same in copies of a text that differ only in spacing, case or punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold())
