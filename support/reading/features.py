"""A prepared folder's features.npy: the ResNet's, or a user's own."""

import math
import os
import shutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from support.base.digests import array_digest, digest, file_digest
from support.base.files import locked_unless, rename, replacing, write_json
from support.base.messages import UserError, progress
from support.reading import stored
from support.reading.own_features import describe_own_features, read_own_features

_TEXT_FILES = "lexicon.json vectors.npy tokens.npy samples.npy records.jsonl skipped.jsonl"


def write_features(path: Path, count: int, parts: Any, loader: Any, batch_size: int = 32) -> None:
    """`loader` is a data.Loader of `count` photos. Its batches are appended to a .partial file, so
    an interrupted run keeps what it has done."""
    unfinished = path.with_suffix(".partial")
    shape = math.ceil(parts["image_size"] / 32) ** 2, parts["image_dim"]  # K, C
    row = 2 * math.prod(shape)  # bytes
    unfinished.touch()
    needed = count * row - unfinished.stat().st_size
    if needed > (free := shutil.disk_usage(path.parent).free):
        raise UserError(
            f"{path} needs {needed / 1e9:.1f} GB and the disk has {free / 1e9:.1f} GB. "
            "Free some space, or give --features live."
        )
    with open(unfinished, "r+b") as file:
        stored.write_header(file, "<f2", (count, *shape))
        start = file.tell()
        done = (file.seek(0, os.SEEK_END) - start) // row // batch_size * batch_size
        file.truncate(file.seek(start + done * row))
        firsts = range(done, count, batch_size)
        groups = [np.arange(first, min(first + batch_size, count)) for first in firsts]
        for batch in progress(loader(groups), "Image features", total=len(groups)):
            features = batch.image.cpu().half()
            if not features.isfinite().all():
                raise UserError(
                    f"{parts['resnet']} gives features that are not finite on this device, "
                    "so they are not stored. Check its weights, or prepare with --device cpu."
                )
            file.write(features.numpy().tobytes())
        file.flush()
        os.fsync(file.fileno())
    write_json(path.with_suffix(".json"), array_digest(stored.map_file(unfinished)))
    rename(unfinished, path)


def features_digest(corpus: Any) -> str:
    """The ResNet's features differ in their last bits from one device to another. So unless the
    file has been replaced since we wrote it, the ResNet's own hash stands for them."""
    assert corpus.folder and corpus.features is not None
    found = array_digest(corpus.features)
    written = stored.features_file(corpus.folder).with_suffix(".json")
    is_ours = written.exists() and stored.read_json(written) == found
    return corpus.parts["resnet_id"] if is_ours else found


def write_own_features(folder: Path, path: str, places: Iterable[int], parts: Any) -> None:
    """Keep these rows of a user's .npy file as the folder's features, and name them in `parts`."""
    own = read_own_features(path)
    describe_own_features(parts, own)
    rows = [own[place] for place in places]
    with replacing(folder / "features.npy") as file:
        stored.write_header(file, "<f2", (len(rows), *own.shape[1:]))
        file.writelines(row.astype("<f2").tobytes() for row in rows)


def copy_with_features(corpus: Any, path: str, out: Path) -> None:
    """Write a data.Corpus as a new prepared folder that has the image features of a .npy file. The
    text and splits are copied, so nothing is annotated again."""
    samples = len(corpus.samples)
    if (rows := len(read_own_features(path))) != samples:
        raise UserError(
            f"{path} has {rows:,} rows. Give one for each of the {samples:,} lines of "
            f"{corpus.folder / 'records.jsonl'}, in their order."
        )
    info = corpus.info | {"digest": digest(corpus.info["digest"], file_digest(Path(path)))}
    info["parts"] = corpus.parts | {"image_size": 0}
    with locked_unless(partial(stored.is_prepared, out), out) as is_missing:
        if is_missing:
            folder = stored.begin_folder(out)
            folder.mkdir(exist_ok=True)
            for name in _TEXT_FILES.split():
                shutil.copyfile(corpus.folder / name, folder / name)
            write_own_features(folder, path, range(samples), info["parts"])
            stored.finish_folder(folder, out, info)
    stored.check_digest(out, info)
