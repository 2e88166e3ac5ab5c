"""Short names for types that all the files use."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

Fields = dict[str, Any]  # values by name, as in a JSON object
TextFields = dict[str, str]
Numbers = dict[str, float]
StrPath = str | Path
Argv = Sequence[str] | None  # a command's arguments, or None for those that Python was given

T = TypeVar("T")
