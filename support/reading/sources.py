"""A raw source as a whole: the hashes that tell whether it has been prepared already."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, reduce
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from support.base.aliases import Fields
from support.base.digests import ROOT, code_digest, digest, file_digest
from support.base.files import cache_folder
from support.base.messages import UserError, progress, say
from support.reading.columns import Columns
from support.reading.own_features import check_own_features
from support.reading.photos import photo_digest
from support.reading.preparation import FORMAT, Preparation
from support.reading.records import Record, read_records

# The files whose work a prepared folder keeps. Those that read a source are not among them, because
# the records that they give are hashed themselves.
PREPARING_FILES = """data.py support/base/digests.py support/base/resnets.py
    support/base/spacy_pipelines.py support/reading/cleaning.py support/reading/features.py
    support/reading/own_features.py support/reading/photos.py support/reading/sameness.py
    support/reading/shards.py support/reading/stored.py""".split()


@cache
def preparing_code() -> str:
    """After an edit to any of those files, the cache prepares a source again."""
    return digest([code_digest(ROOT / name) for name in PREPARING_FILES])


class RawSource(NamedTuple):
    path: Path
    how: Preparation  # with no ResNet if the source names no image
    size: int  # the number of its records
    info: Fields  # the start of its corpus.json
    place_in_cache: Path
    columns: Columns

    def records(self) -> Iterator[Record]:
        return islice(read_records(self.path, self.how.images, self.columns), self.size)


def survey(path: Path, how: Preparation) -> RawSource:
    """One pass over the records, which tells whether a folder has them already."""
    columns = Columns(how.columns, how.captioned, bool(how.resnet) and not how.image_features)
    records = islice(read_records(path, how.images, columns), how.limit or None)
    size = 0
    content = ""  # a hash of the text and the images' bytes
    image_paths = ""  # and one of where the images are
    synthetic = False
    for record in progress(records, "Reading", unit=" records"):
        image = "" if how.image_features else record.image  # such a photo is only for the gallery
        photo = photo_digest(image) or bool(image)
        content = digest(content, record._replace(image="", detail=""), photo)
        image_paths = digest(image_paths, image) if image else image_paths
        synthetic |= record.synthetic
        size += 1
    if not size:
        raise UserError(f"{path} has no records. Check that it was copied whole.")
    if not synthetic:
        say(columns.report(path))
    if how.image_features:
        check_own_features(path, how.image_features, columns)

    resnet = _absolute(how.resnet) if image_paths else ""
    how = replace(how, resnet=resnet, spacy=_absolute(how.spacy))
    name = path.resolve().name if path.is_dir() else path.name.split(".")[0] or "data"
    info = {"format": FORMAT, "name": "demo" if synthetic else name, "synthetic": synthetic}
    info |= {"digest": _with_options(content, how), "source": content, "code": preparing_code()}
    # The images' paths are part of the folder's name, because live features are read from them.
    folder = f"prepared-{digest(info['digest'], image_paths, info['code'])}"
    return RawSource(path, how, size, info, cache_folder("data") / folder, columns)


def _with_options(content: str, how: Preparation) -> str:
    """A hash of a source's content and of the options that shape its corpus. Stored runs know
    their corpus by it, so an option adds to it only when it is set."""
    encoder = how.resnet and (_part_digest(how.resnet), how.image_size)
    options = (
        how.sampling != "all" and how.sampling,
        not how.captioned and "captions and images may be blank",
        how.image_features and file_digest(Path(how.image_features)),
    )
    first = digest(FORMAT, content, _part_digest(how.spacy), encoder)
    return reduce(digest, filter(None, options), first)


def _absolute(name: str) -> str:
    """A file's name must hold from any working directory; a model's name stays as it is."""
    is_local = os.path.isfile(name) or os.path.isfile(f"{name}/config.cfg")
    return str(Path(name).resolve()) if is_local else name


def _part_digest(name: str) -> object:
    """A pretrained part's name, or the hashes of its files if it is a local one."""
    path = Path(name)
    if not path.is_absolute():
        return name
    return [file_digest(file) for file in sorted([path, *path.rglob("*")]) if file.is_file()]
