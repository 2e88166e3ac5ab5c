"""Short hashes of values, files and code."""

import ast
import hashlib
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from support.base.aliases import StrPath


def digest(*values: Any) -> str:
    """A short hash of anything that JSON can write."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    state = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(2**20):
            state.update(chunk)
    return state.hexdigest()[:16]


def fingerprint(values: ArrayLike) -> str:
    """Tells one set of pretrained numbers from another, whatever its file is called."""
    return hashlib.sha256(np.asarray(values, dtype="<f4").tobytes()).hexdigest()[:16]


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


def code_digest(path: StrPath, only: Collection[str] = ()) -> str:
    """A hash of a Python file, or `only` of these names in it and all that they use there.
    Comments, docstrings, help texts and layout make no difference."""
    tree = ast.parse(Path(path).read_bytes())
    if only:
        tree.body = _needed_by(only, tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = node.body[bool(ast.get_docstring(node)) :]
        elif isinstance(node, ast.Call):
            node.keywords = [keyword for keyword in node.keywords if keyword.arg != "help"]
            if ast.unparse(node.func) in ("option", "training.option"):
                del node.args[1:2]
    return digest(re.sub(r", \w+=\[\]|\w+=\[\](, )?", "", ast.dump(tree)))  # Pythons differ in []
