"""Fetching and loading spaCy's pipelines."""

import importlib.metadata
import importlib.util
import re
import shutil
import subprocess
import urllib.request
from functools import cache
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from support.base.aliases import StrPath
from support.base.files import cache_folder, locked_unless, rename
from support.base.messages import UserError, say

if TYPE_CHECKING:
    from spacy.language import Language

SPACY = "en_core_web_lg"  # the pipeline that finds entities

_WHEEL = "https://github.com/explosion/spacy-models/releases/download/{0}/{0}-py3-none-any.whl"


class NoSpacy(UserError):
    """spaCy or its pipeline is not available. Work from a prepared folder does without it."""


def _fetch_spacy(name: str, folder: Path) -> None:
    """Unzip the wheel that `spacy download` takes, which needs no pip. If that cannot be reached,
    take the same pipeline from conda-forge."""
    say(f"Fetching spaCy's {name}")
    release = re.sub(r"(\d+\.\d+).*", rf"{name}-\1.0", importlib.metadata.version("spacy"))
    with TemporaryDirectory(dir=folder.parent) as scratch:
        unpacked = Path(scratch, "pipeline")
        try:
            wheel, _ = urllib.request.urlretrieve(_WHEEL.format(release), f"{scratch}/wheel.zip")
            shutil.unpack_archive(wheel, unpacked)
        except (OSError, HTTPException) as error:
            say(f"That failed ({error}). Trying conda-forge, if conda or mamba is installed.")
            create = f"create spacy-model-{name} -y --no-deps -c conda-forge -p".split()
            for tool in filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))):
                if subprocess.run([tool, *create, unpacked], capture_output=True).returncode == 0:
                    break
                shutil.rmtree(unpacked, ignore_errors=True)
        if any(unpacked.rglob("config.cfg")):
            rename(unpacked, folder)


def find_spacy(name: str) -> StrPath:
    """What spacy.load needs for this package name or folder."""
    if importlib.util.find_spec("spacy") is None:
        raise NoSpacy("spaCy is not installed. Run `pip install spacy`.")
    if (Path(name) / "config.cfg").is_file():
        return Path(name)
    if not name.isidentifier():
        raise NoSpacy(f"{name} is no spaCy pipeline. Give --spacy a package name or its folder.")
    if importlib.util.find_spec(name):
        return name
    folder = cache_folder("models") / name
    with locked_unless(folder.exists, folder) as is_missing:
        if is_missing:
            _fetch_spacy(name, folder)
    for config in folder.rglob("config.cfg"):
        return config.parent
    raise NoSpacy(
        f"spaCy's {name} is not installed. Run `python -m spacy download {name}` or "
        f"`conda install -c conda-forge spacy-model-{name}`, or give --spacy a folder."
    )


def _load_without(name: str, pipes: list[str]) -> "Language":
    place = find_spacy(name)
    import spacy
    from thinc.api import use_ops

    try:  # NumPy multiplies the matrices, as spaCy's own BLIS is slow on many newer processors
        with use_ops("numpy", use_blis=False):
            return spacy.load(place, exclude=pipes)
    except (OSError, ValueError, EOFError) as error:
        raise NoSpacy(f"Cannot load {place} ({error}). Delete it and fetch it again.") from None


@cache
def load_spacy(name: str = SPACY) -> "Language":
    """Only the NER model and a sentence splitter: twice as fast as the whole pipeline."""
    nlp = _load_without(name, ["tok2vec", "tagger", "parser", "attribute_ruler", "lemmatizer"])
    if "senter" in nlp.disabled:
        nlp.enable_pipe("senter")
    elif not {"senter", "sentencizer"} & set(nlp.pipe_names):
        nlp.add_pipe("sentencizer", first=True)
    return nlp


@cache
def load_tagger(name: str = SPACY) -> "Language":
    """The part of the pipeline that tags parts of speech."""
    return _load_without(name, ["ner", "senter", "parser", "lemmatizer"])
