"""The prepared folder: annotated text and image features, memory-mapped. See docs/data.md."""

import copy
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import data
from data import FORMAT, SAMPLE, TOKEN, option
from metrics import SPACY, Fields, TextFields, UserError, keep_old_names
from support.corpus import pretrained
from support.corpus.images import open_image
from support.training.loading import load_ahead

OWN_FEATURES = "--image-features"


@dataclass(frozen=True)
class Preparation(data.Checked):
    """How a raw source becomes a prepared folder."""

    images: str = option("", "the folder of images, if it is not beside the source")
    resnet: str = option("resnet152", "a torchvision ResNet, or a file of its weights")
    spacy: str = option(SPACY, "a spaCy pipeline, or its folder")
    limit: int = option(0, "read only the first N records; 0 reads all", low=0)
    sampling: str = option(
        "all",
        "visualnews keeps, as that paper does, captions of 5 to 31 words, images of 180 pixels "
        "or more, and equal numbers from each source",
        choices=("all", "visualnews"),
    )
    image_size: int = option(224, "side of the crop that the ResNet sees", low=32, high=1024)
    features: str = option(
        "auto",
        "keep image features on disk, or run the ResNet while training, with a random crop; "
        "auto is cached, except for the paper preset on a GPU",
        choices=("auto", "cached", "live"),
    )
    image_features: str = option(
        "", "a .npy file of your own encoder's features, (K, C) or (C) for each record"
    )
    _: KW_ONLY
    columns: Sequence[str] = option((), "a table's own names, as in article=body image=photo")


@dataclass
class Corpus(data.Corpus):
    """A corpus whose arrays are mapped from its folder. Only the lexicon is in memory."""

    _images_moved: tuple[int, str] | None = None  # each path's folders to drop, and the new one
    _device: torch.device = torch.device("cpu")  # for a ResNet that runs outside any model

    def record(self, index: int) -> TextFields:
        record = super().record(index)
        if self._images_moved:
            depth, folder = self._images_moved
            record["image"] = os.path.join(folder, *re.split(r"[/\\]", record["image"])[depth:])
        return record

    def image(self, index: int) -> Image.Image:
        return open_image(self.photo(index))

    def load_each(self, load: Callable[[Any], Any], jobs: list[Any], device: torch.device) -> Any:
        return load_ahead(load, jobs, device)

    def find_images(self, folder: str) -> None:
        """Look for the photos in the folder that they have moved to."""
        some = np.linspace(0, len(self.samples) - 1, 50).astype(int)
        self._images_moved = None
        first = self.record(0)["image"]
        for depth in range(1, len(re.split(r"[/\\]", first))):
            self._images_moved = depth, os.path.abspath(folder)
            if all(os.path.isfile(self.record(index)["image"]) for index in some):
                return
        raise UserError(f"{folder} lacks images such as {first or 'any'}. Check --images.")

    def sources(self) -> dict[str, np.ndarray]:
        """The samples of each outlet that has any."""
        numbers = self.samples["source"]
        return {self.info["sources"][n]: np.flatnonzero(numbers == n) for n in np.unique(numbers)}

    def use_vectors(self, path: Path) -> None:
        """Take word vectors from a GloVe text file in place of the prepared ones."""
        self.vectors, self.parts["vectors_id"] = pretrained.file_vectors(path, self.lexicon)
        self.parts["vectors"] = str(path.resolve())

    def __getstate__(self) -> Fields:
        """A loader process maps the files again; pickling them would copy the whole corpus."""
        return {
            name: Path(str(value.base.filename))
            if isinstance(getattr(value, "base", None), np.memmap) and name != "folder"
            else value
            for name, value in vars(self).items()
        }

    def __setstate__(self, state: Fields) -> None:
        for name, value in state.items():
            is_file = isinstance(value, Path) and name != "folder"
            setattr(self, name, map_file(value) if is_file else value)


def map_file(path: Path) -> np.ndarray:
    """Map an array without reading it. Pickled arrays are refused: they could run code."""
    try:
        if path.suffix == ".jsonl":
            return np.asarray(np.memmap(path, np.uint8, "r"))
        writable = path.name == "vectors.npy"  # torch wants to be able to, though it never does
        return np.asarray(np.load(path, "c" if writable else "r", allow_pickle=False))
    except (OSError, ValueError, EOFError):
        raise _damaged(path) from None


def _damaged(path: Path) -> UserError:
    return UserError(f"{path} is missing or damaged. Delete {path.parent} and prepare it again.")


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        raise _damaged(path) from None


def is_prepared(path: Path) -> bool:
    return (path / "corpus.json").is_file() and any(path.glob("*.npy"))


def open_prepared(folder: Path) -> Corpus:
    folder = folder.resolve()
    info = _read_json(folder / "corpus.json")
    if not isinstance(info, dict) or "format" not in info:
        raise _damaged(folder / "corpus.json")
    if info["format"] != FORMAT:
        raise UserError(
            f"{folder} has format version {info['format']}, and this code reads {FORMAT}. "
            "Update the code."
        )
    if not {"parts", "digest", "name", "splits", "skipped", "sources", "synthetic"} <= set(info):
        raise _damaged(folder / "corpus.json")
    names = ("vectors.npy", "tokens.npy", "samples.npy", "records.jsonl")
    vectors, tokens, samples, records = (map_file(folder / name) for name in names)
    features = map_file(folder / "features.npy") if (folder / "features.npy").exists() else None
    lexicon = _read_json(folder / "lexicon.json")
    if samples.dtype != SAMPLE or samples["record"].max() != len(records):
        raise _damaged(folder / "records.jsonl")
    if tokens.dtype != TOKEN or samples["caption"].max() > len(tokens):
        raise _damaged(folder / "tokens.npy")
    if len(vectors) != len(lexicon):
        raise _damaged(folder / "vectors.npy")
    parts = copy.copy(info["parts"])
    if features is not None:
        if features.ndim != 3 or len(features) != len(samples):
            raise _damaged(folder / "features.npy")
        parts["image_dim"] = features.shape[2]  # the file may have been replaced
    elif parts["resnet"] == OWN_FEATURES:
        raise _damaged(folder / "features.npy")
    return Corpus(lexicon, vectors, tokens, samples, records, parts, info, features, folder)


keep_old_names(__name__)
