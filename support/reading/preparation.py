"""The options of `prepare`, and the flags of data.py's commands."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support.base.aliases import Fields, StrPath
from support.base.messages import UserError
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
    for name in given.keys() - {"features", "images", "captioned"}:
        if given[name] and given[name] != (before := corpus.parts.get(name)):
            raise UserError(
                f"{source} is prepared already{f' with {before}' if before else ''}, so "
                f"--{name.replace('_', '-')} {given[name]} cannot apply. "
                "Drop it, or give the raw source."
            )


def add_preparation_flags(parser: argparse.ArgumentParser) -> None:
    """A flag for each field of Preparation. One that is not given stays None."""
    add = parser.add_argument_group("preparing a raw source").add_argument
    add("--images", metavar="DIR", help="the folder of images, if it is not beside the source")
    add("--resnet", metavar="NAME", help="a torchvision ResNet or its file (default: resnet152)")
    add("--spacy", metavar="NAME", help=f"a pipeline or its folder (default: {SPACY})")
    add("--limit", type=int, metavar="N", help="read only the first N records")
    add("--image-size", type=int, metavar="N", help="the side of the ResNet's crop (default: 224)")
    add("--image-features", metavar="FILE", help="your own encoder's, as .npy: a row a record")
    add(
        "--sampling",
        choices=("all", "visualnews"),
        help="visualnews keeps, as that paper does, captions of 5 to 31 words, images of 180 "
        "pixels or more, and equal numbers from each source (default: all)",
    )
    add(
        "--features",
        choices=("auto", "cached", "live"),
        help="keep image features on disk, or run the ResNet on a random crop while training. "
        "auto is cached, except for a new run of the paper preset on a GPU",
    )
    add(
        "--columns",
        nargs="+",
        action="extend",
        metavar="OURS=THEIRS",
        help="a table's own names, as in article=body image=photo",
    )
