"""From a raw source to a prepared folder: the cache, the pretrained parts' names, the features."""

import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from torch import Tensor

from support import demo, pretrained
from support.console import UserError, progress, say
from support.files import cache_folder, digest, file_digest, locked, writing
from support.prepared import (
    FORMAT,
    Corpus,
    Parts,
    Preparation,
    is_prepared,
    map_file,
    open_prepared,
)
from support.readers import Record, find_source, read_records
from support.shards import Annotate, survey, write_header, write_prepared

FEATURE_BATCH = 32
DEMO = Preparation(resnet="resnet18", image_size=demo.PICTURE)


def _absolute(name: str) -> str:
    """A file's name must hold from any working directory; a model's name stays as it is."""
    return (
        str(Path(name).resolve())
        if os.path.isfile(name) or os.path.isfile(f"{name}/config.cfg")
        else name
    )


def _content(name: str) -> object:
    path = Path(name)
    if not path.is_absolute():
        return name
    return [file_digest(file) for file in sorted([path, *path.rglob("*")]) if file.is_file()]


def describe_parts(spacy: str, resnet: str, image_size: int) -> Parts:
    """Load the pretrained parts and fingerprint them. An empty `resnet` means no images."""
    vectors = pretrained.spacy_vectors(pretrained.load_spacy(spacy), ["the", "news", "Paris"])
    parts = Parts(
        spacy=spacy, vectors="", vectors_id=pretrained.fingerprint(vectors),
        resnet=resnet, resnet_id="", image_size=0, image_dim=0,
    )  # fmt: skip
    if resnet:
        parts["resnet_id"], parts["image_dim"] = pretrained.describe_resnet(resnet)
        parts["image_size"] = image_size
    return parts


def demo_source() -> Path:
    """The demo corpus, generated on first use."""
    folder = cache_folder("data") / f"demo-source-{file_digest(Path(demo.__file__))}"
    with locked(folder):
        if not folder.exists():
            demo.write_demo(folder)
    return folder


def prepare_text(
    source: Path, out: Path | None, how: Preparation, clean: Callable[[str], str],
    annotate: Callable[..., object],
) -> Corpus:  # fmt: skip
    """Everything but the image features, in `out` or else in the cache. Done work is reused."""
    how = replace(how, resnet=_absolute(how.resnet), spacy=_absolute(how.spacy))

    def records() -> Iterator[Record]:
        return islice(
            read_records(source, Path(how.images) if how.images else None), how.limit or None
        )

    seen = survey(records())
    if not seen.records:
        raise UserError(f"{find_source(source)} has no records. Check that it was copied whole.")
    resnet = how.resnet if seen.has_images else ""
    key = digest(
        FORMAT, seen.digest, _content(how.spacy), resnet and (_content(resnet), how.image_size)
    )
    key = key if how.sampling == "all" else digest(key, how.sampling)
    place = (
        source.resolve()
        if source.is_dir()
        else source.resolve().with_name(source.name.split(".")[0] or "data")
    )
    name = "demo" if seen.synthetic else place.name
    # The images' paths are in the cache's key because live features read from them.
    out = (out or cache_folder("data") / f"prepared-{digest(key, seen.paths)}").resolve()
    with locked(out):
        if not is_prepared(out):
            if out.exists() and (out.is_file() or any(out.iterdir())):
                raise UserError(f"{out} exists and is no prepared folder. Choose another --out.")
            say(f"Preparing {seen.records:,} records of {source} in {out}")
            cleaned = (
                r._replace(
                    caption=" ".join(clean(r.caption).split()),
                    article=clean(r.article),
                    headline=clean(r.headline),
                )
                for r in records()
            )
            with_spacy: Annotate = partial(annotate, spacy=how.spacy)  # type: ignore[assignment]
            parts = describe_parts(how.spacy, resnet, how.image_size)
            info, sample = {"name": name, "digest": key}, how.sampling == "visualnews"
            write_prepared(out, source, cleaned, seen, with_spacy, parts, info, sample)
    corpus = open_prepared(out)
    if corpus.info["digest"] != key:
        raise UserError(
            f"{out} was prepared from other data or with other options. "
            "Choose another --out, or delete it."
        )
    corpus.info["name"] = name  # the cache may know the same content by another name
    return corpus


def summary(corpus: Corpus) -> str:
    splits = ", ".join(f"{count:,} {name}" for name, count in corpus.info["splits"].items())
    kind = " (synthetic)" if corpus.info["synthetic"] else ""
    kind += "" if corpus.parts["resnet"] else " (text only)"
    text = f"{corpus.info['name']}{kind}: {len(corpus.samples):,} samples ({splits})"
    if skipped := corpus.info["skipped"]:
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in skipped.items())
        text += f"\nSkipped {reasons}. Each is listed in {corpus.folder}{os.sep}skipped.jsonl"
    return text


def cache_features(
    corpus: Corpus, compute: Callable[[list[np.ndarray]], Iterator[Tensor]]
) -> np.ndarray:
    """Map features.npy, first appending whatever it lacks. `compute` takes batches of indices."""
    assert corpus.folder
    path, unfinished = corpus.folder / "features.npy", corpus.folder / "features.partial"
    count, regions = len(corpus.samples), (-(-corpus.parts["image_size"] // 32)) ** 2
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
                done = (file.seek(0, os.SEEK_END) - start) // (row * FEATURE_BATCH) * FEATURE_BATCH
                file.truncate(file.seek(start + done * row))
                firsts = range(done, count, FEATURE_BATCH)
                batches = [np.arange(first, min(first + FEATURE_BATCH, count)) for first in firsts]
                for features in progress(compute(batches), "Image features", total=len(batches)):
                    file.write(features.cpu().half().numpy().tobytes())
            unfinished.rename(path)
    return map_file(path)
