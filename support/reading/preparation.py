"""The options of `prepare`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support.base.aliases import Fields, StrPath
from support.base.messages import UserError, quoted
from support.base.spacy_pipelines import SPACY

OWN_FEATURES = "--image-features"  # stands in the place of a ResNet's name


@dataclass(frozen=True)
class Preparation:
    """How a raw source becomes a prepared folder. `add_preparation_flags` describes each field."""

    images: str = ""
    resnet: str = "resnet152"  # empty to prepare the text alone, without opening any image
    spacy: str = SPACY
    limit: int = 0
    sampling: str = "all"
    image_size: int = 224
    features: str = "auto"
    image_features: str = ""
    columns: Sequence[str] = ()
    captioned: bool = True  # false for a table that is only to be captioned

    def __post_init__(self) -> None:
        if self.limit < 0:
            raise UserError(f"--limit is {self.limit}. Give a number of 0 or more.")
        if not 32 <= self.image_size <= 1024:
            raise UserError(f"--image-size is {self.image_size}. Give a number from 32 to 1024.")
        if self.sampling not in ("all", "visualnews"):
            raise UserError(f"--sampling is {self.sampling!r}. Choose from all, visualnews.")
        if self.features not in ("auto", "cached", "live"):
            raise UserError(f"--features is {self.features!r}. Choose from auto, cached, live.")


def refuse_other_options(corpus: Any, source: Path, out: StrPath | None, given: Fields) -> None:
    if out and Path(out).resolve() != corpus.folder:
        raise UserError(f"{source} is prepared already. Copy it to {out}, or drop --out.")
    if path := given.get("image_features"):
        command = f"data.py prepare {quoted(source)} --image-features {quoted(path)} --out NEW"
        raise UserError(f"{source} is prepared already. For a copy with those features: {command}")
    for name in given.keys() - {"features", "images", "captioned"}:
        if given[name] and given[name] != (before := corpus.parts.get(name)):
            raise UserError(
                f"{source} is prepared already{f' with {before}' if before else ''}, so "
                f"--{name.replace('_', '-')} {given[name]} cannot apply. "
                "Drop it, or give the raw source."
            )


FORMAT = 1
