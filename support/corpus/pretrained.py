"""Downloading spaCy's pipeline and the ResNet, and reading word vectors from a GloVe file."""

import hashlib
import re
import shutil
import sys
from collections.abc import Sequence
from functools import cache
from http.client import HTTPException
from importlib import metadata
from pathlib import Path
from subprocess import DEVNULL, call
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np
import torch

from data import read_resnet
from metrics import (
    SPACY,
    NoSpacy,
    UserError,
    cache_folder,
    keep_old_names,
    load_spacy_without,
    progress,
    say,
)
from support.files import locked, locked_unless_done, open_text, rename

if TYPE_CHECKING:
    from spacy.language import Language


_WHEEL = "https://github.com/explosion/spacy-models/releases/download/{0}/{0}-py3-none-any.whl"


def fetch_spacy(name: str) -> None:
    """Into the cache: the wheel that `spacy download` takes, unzipped so that no pip is needed.
    Where that cannot be reached, the same pipeline from conda-forge."""
    folder = cache_folder("models") / name
    with locked_unless_done(folder, folder.exists()):
        if folder.exists():
            return
        say(f"Fetching spaCy's {name}")
        release = re.sub(r"(\d+\.\d+).*", rf"{name}-\1.0", metadata.version("spacy"))
        with TemporaryDirectory(dir=folder.parent) as scratch:
            wheel = f"{scratch}/wheel.zip"
            unpacked = Path(scratch, "pipeline")
            try:
                torch.hub.download_url_to_file(
                    _WHEEL.format(release), wheel, progress=sys.stderr.isatty()
                )
                shutil.unpack_archive(wheel, unpacked)
            except (OSError, HTTPException) as error:
                say(f"That failed ({error}). Trying conda-forge, if conda or mamba is installed.")
                for tool in filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))):
                    create = f"create spacy-model-{name} -y --no-deps -c conda-forge -p".split()
                    if not call([tool, *create, unpacked], stdout=DEVNULL, stderr=DEVNULL):
                        break
                    shutil.rmtree(unpacked, ignore_errors=True)
            if any(unpacked.rglob("config.cfg")):
                rename(unpacked, folder)


@cache
def load_parser(name: str = SPACY) -> "Language":
    """The rest of the pipeline: parts of speech, lemmas and dependencies."""
    nlp = load_spacy_without(name, ["ner", "senter"])
    if "parser" not in nlp.pipe_names:
        raise NoSpacy(f"{name} has no parser. Give --spacy a whole pipeline, such as {SPACY}.")
    return nlp


def file_vectors(path: Path, words: Sequence[str]) -> tuple[np.ndarray, str]:
    """As `data.spacy_vectors`, but from a GloVe text file, and a fingerprint of the file's text."""
    plain = [word.replace("’", "'") for word in words]
    wanted = {*plain, *map(str.lower, plain)}
    found: dict[str, np.ndarray] = {}
    state = hashlib.sha256()
    width = 0
    with open_text(path) as file:
        lines = iter(lambda: file.readline(1 << 20), "")
        for number, line in enumerate(progress(lines, "Reading vectors"), 1):
            line = line.replace("\t", " ").strip(" \n")
            if not line or (number == 1 and re.fullmatch(r"\d+ \d+", line)):
                continue  # word2vec's text format begins with its two sizes
            state.update(line.encode())
            width = width or line.count(" ")
            try:
                if not 0 < width <= line.count(" "):
                    raise ValueError
                if line[: line.index(" ")] in wanted:
                    word, *values = line.rsplit(" ", width)  # a few GloVe words hold spaces
                    if not np.isfinite(found.setdefault(word, np.array(values, np.float32))).all():
                        raise ValueError
            except ValueError:
                raise UserError(
                    f"{path}, line {number}: expected a word and {width or 'its'} numbers, as in "
                    "a GloVe text file. Download it again."
                ) from None
    if not found:
        raise UserError(f"{path} has a vector for no word of this text. Give a GloVe text file.")
    table = np.zeros((len(words), width), np.float32)
    for row, word in zip(table, plain, strict=True):
        row[:] = found.get(word, found.get(word.lower(), 0))
    return table, state.hexdigest()[:16]


def _resnet_urls(name: str) -> list[str]:
    from torchvision.models import get_model_weights

    mirror = f"https://huggingface.co/timm/{name}.tv_in1k/resolve/main/pytorch_model.bin"
    return [get_model_weights(name)["IMAGENET1K_V1"].url, mirror]


def fetch_resnet(name: str) -> Path:
    path = cache_folder("models") / f"{name}.pt"
    urls = _resnet_urls(name)
    failures = []
    in_hub = Path(torch.hub.get_dir()) / "checkpoints" / Path(urls[0]).name
    if path.exists() or in_hub.exists():
        return path if path.exists() else in_hub
    with locked(path):
        partial = path.with_suffix(".partial")
        for url in urls:
            if not path.exists():
                say(f"Fetching {url}")
                try:
                    torch.hub.download_url_to_file(url, str(partial), progress=sys.stderr.isatty())
                    read_resnet(partial)  # torch.hub takes half a download for a whole one
                    rename(partial, path)
                except (OSError, HTTPException, UserError) as error:
                    failures.append(str(error))
                finally:
                    partial.unlink(missing_ok=True)
    if not path.exists():
        raise UserError(
            f"Cannot fetch {name} ({'; '.join(failures)}). Run `curl -Lo {name}.pt {urls[0]}` "
            f"where that works and give --resnet {name}.pt, or choose another --resnet."
        )
    return path


keep_old_names(__name__)
