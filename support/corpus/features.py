"""features.npy: the ResNet's, cached batch by batch, or those of the user's own encoder."""

import math
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from torch import Tensor

from data import FEATURE_BATCH, Parts
from metrics import StrPath, UserError, progress
from support.corpus.prepared import OWN_FEATURES, Corpus, map_file
from support.corpus.shards import write_header
from support.files import locked, rename, writing


def cache_features(
    corpus: Corpus, compute: Callable[[list[np.ndarray]], Iterator[Tensor]]
) -> np.ndarray:
    """Map features.npy, first appending whatever it lacks. `compute` takes batches of indices."""
    assert corpus.folder
    path = corpus.folder / "features.npy"
    unfinished = path.with_suffix(".partial")
    count = len(corpus.samples)
    regions = math.ceil(corpus.parts["image_size"] / 32) ** 2
    row = regions * corpus.parts["image_dim"] * 2  # bytes
    with locked(path):
        if not path.exists():
            unfinished.touch()
            needed = count * row - unfinished.stat().st_size
            if needed > (free := shutil.disk_usage(corpus.folder).free):
                raise UserError(
                    f"{path} needs {needed / 1e9:.1f} GB and the disk has {free / 1e9:.1f} GB. "
                    "Free some space, or give --features live."
                )
            with writing(unfinished, "r+b") as file:
                write_header(file, np.dtype("<f2"), (count, regions, corpus.parts["image_dim"]))
                start = file.tell()
                done = (file.seek(0, os.SEEK_END) - start) // row
                done -= done % FEATURE_BATCH
                file.truncate(file.seek(start + done * row))
                firsts = range(done, count, FEATURE_BATCH)
                batches = [np.arange(first, min(first + FEATURE_BATCH, count)) for first in firsts]
                for features in progress(compute(batches), "Image features", total=len(batches)):
                    file.write(features.cpu().half().numpy().tobytes())
            rename(unfinished, path)
    return map_file(path)


def read_own(path: StrPath, records: int | None = None) -> np.ndarray:
    """A user's .npy file as (records, K, C). Without a number of `records`, it is one image's."""
    try:
        array = np.lib.format.open_memmap(path, "r")
    except ValueError:
        raise UserError(f"{path} is no .npy file of numbers. Write it with np.save.") from None
    rows = array if records or array.ndim == 3 else array[None]
    if rows.ndim not in (2, 3) or len(rows) != (records or 1) or not rows.size:
        each = f"each of the {records:,} records" if records else "the image"
        raise UserError(f"{path} has shape {array.shape}. Give (K, C) or (C) for {each}.")
    if rows.dtype.kind not in "fiu" or not -65504 <= rows.min() <= rows.max() <= 65504:
        raise UserError(f"{path} has values that are no finite float16. Mend or rescale them.")
    return rows.reshape(len(rows), -1, rows.shape[-1])


def describe_own(parts: Parts, features: np.ndarray) -> None:
    """Name these features in `parts`. Nothing tells two encoders of one shape apart."""
    _, K, C = features.shape
    parts.update({"resnet": OWN_FEATURES, "resnet_id": f"{K} x {C}", "image_dim": C})


def write_own(folder: Path, features: np.ndarray, rows: list[int]) -> None:
    with writing(folder / "features.npy") as file:
        write_header(file, np.dtype("<f2"), (len(rows), *features.shape[1:]))
        for row in rows:
            file.write(features[row].astype("<f2").tobytes())
