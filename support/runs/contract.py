"""What this folder needs of a model's file. training.py, which imports it, describes each field."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from data import Caption
from support.base.aliases import Fields, StrPath

Model = Any  # a training.Model
Config = Any  # a training.Settings


@dataclass(frozen=True, kw_only=True)
class Captioner(Protocol):
    name: str
    presets: Mapping[str, Config]
    decoding: Any
    build: Callable[..., Model]
    restore: Callable[..., Model]
    train: Callable[..., None]
    predict: Callable[..., list[Caption]]
    description: str | None
    paper_decoding: Fields
    needs_vectors: bool
    needs_image: bool
    reads_headline: Callable[..., bool]
    reads: Callable[..., list[str]] | None
    explain: Callable[..., Any] | None
    also_uses: tuple[str, ...]
    shipped: Path | None

    def load(self, run: StrPath | None, device: str) -> Model: ...
    def caption(self, *inputs: Any, **options: Any) -> Caption: ...


def config_class(captioner: Captioner) -> type[Config]:
    return type(next(iter(captioner.presets.values())))


def count_parameters(model: Model) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
