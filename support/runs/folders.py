"""A run's folder: its name, its run.json and its copy of the code.

Its name comes from the settings, so that the same command finds it again. Its run.json also has
digests of the code and of the corpus, so that a run is never mixed up with one from other code.
"""

import hashlib
import importlib.metadata
import importlib.util
import inspect
import json
import os
import platform
import shlex
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from itertools import count
from pathlib import Path

import numpy as np
import torch

import data
import metrics
from data import Corpus
from support.base.aliases import Fields, TextFields
from support.base.digests import ROOT, code_digest, digest
from support.base.files import rename, replacing, write_json
from support.base.flags import Options
from support.base.messages import UserError, say
from support.base.ranks import rank
from support.decoding import beam
from support.reading.features import features_digest
from support.runs.contract import Captioner, Config

FORMAT = 2
RUNS = Path("runs")


# The first release's fields are always part of a folder's name. A later field is part of it only if
# it is set, so that adding a field to a Config leaves every earlier run's name as it was.
FIRST_FIELDS = frozenset(
    """article_length batch_size continuation copy_unknown decay decay_after decay_every
    decoder_layers drawn_cost dropout encoder_layers encoding entity_guide entity_length entity_tags
    epochs facts feed_forward glove heads headline hidden hold_switches image learning_rate
    max_length max_words min_count patience pointer position_lstm rescale samples seed self_critical
    self_critical_after sentences sif_a splice_cost temperature templates visual_selective warmup
    weight_decay""".split()
)


def run_settings(config: Config, decoding: Options, corpus: Corpus, features: str) -> Fields:
    """What makes one run differ from another. `epochs` and `patience` only say when to stop."""
    settings = asdict(config) | dict(asdict(decoding).items() - asdict(type(decoding)()).items())
    del settings["epochs"], settings["patience"]
    return settings | {
        "data": corpus.info["digest"],
        "resnet": corpus.parts["resnet_id"],
        "vectors": corpus.parts["vectors_id"],
        "features": features,
    }


def default_folder(
    name: str, config: Config, decoding: Options, corpus: Corpus, features: str = "cached"
) -> Path:
    settings = run_settings(config, decoding, corpus, features)
    for spec in fields(config):
        if spec.name not in FIRST_FIELDS and settings[spec.name] == spec.default:
            del settings[spec.name]
    return RUNS / f"{name}-{corpus.info['name']}-{digest(settings)[:6]}"


def code_files(captioner: Captioner, decoding: Options) -> list[Path]:
    """The files of code that shape a run's results."""
    functions = captioner.build, captioner.train, captioner.predict
    files = [getattr(inspect.getmodule(function), "__file__", "") for function in functions]
    files += [str(ROOT / "training.py"), data.__file__, metrics.__file__, *captioner.also_uses]
    if getattr(decoding, "beam", 1) > 1:
        files.append(beam.__file__)
    return [Path(file) for file in dict.fromkeys(files) if os.path.isfile(file)]


def code_digests(captioner: Captioner, decoding: Options) -> TextFields:
    files = code_files(captioner, decoding)
    return {file.name: code_digest(file) for file in files}


def corpus_digests(corpus: Corpus, with_features: bool) -> TextFields:
    digests = {"corpus": text_digest(corpus)}
    if with_features and corpus.parts["resnet"]:
        corpus = with_stored_features(corpus)
        digests["features.npy"] = corpus.parts["resnet_id"]  # as it will be once they are cached
        if corpus.features is not None:
            digests["features.npy"] = features_digest(corpus)
    return digests


def describe_run(folder: Path) -> Fields:
    """Its run.json, or nothing if no training has been saved there."""
    path = folder / "run.json"
    if not path.is_file() or not (any(folder.glob("*.pt")) or (folder / "history.json").exists()):
        return {}
    try:
        stored: Fields = json.loads(path.read_bytes())
        return stored | {"model": str(stored["model"]), "settings": dict(stored["settings"])}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Restore it, or change --out.") from None


def changed(folder: Path, digests: TextFields) -> str:
    """Those of these digests that differ from the ones which the folder's run recorded."""
    before = describe_run(folder).get("digests", {})
    return " and ".join(name for name, now in digests.items() if before.get(name, now) != now)


@dataclass
class RunFolder:
    """Nothing is written before the first checkpoint, so an early failure leaves nothing."""

    path: Path
    model: str
    about: Fields  # the settings and the digests, for run.json
    code: dict[str, bytes]  # each file as it was at the start, since it may be edited meanwhile
    fresh: bool
    latest: bool  # whether `eval` and `caption` should default to this run
    claimed: bool = False

    def claim(self) -> None:
        """Write run.json, and copy the code. An edited file goes beside its first copy."""
        if self.fresh and (self.path / "run.json").is_file():
            self._set_aside()
        for leftover in self.path.glob(".*.tmp"):  # of a process that was killed while writing
            leftover.unlink()
        stored = describe_run(self.path) or self._new_description()
        digests = stored.get("digests", {}) | self.about["digests"]
        if changed(self.path, digests):  # so that it is never pooled with runs of one code only
            digests["resumed.from"] = digest(stored["digests"])
        write_json(self.path / "run.json", stored | self.about | {"digests": digests})
        for name, content in self.code.items():
            copy = self.path / name
            if copy.exists() and copy.read_bytes() != content:
                copy = copy.with_stem(f"{copy.stem}-{digest(content.hex())[:6]}")
            with replacing(copy) as target:
                target.write(content)
        self.claimed = True

    def make_latest(self) -> None:
        """A run below the working directory is noted by a relative path, so both can be moved."""
        run = self.path.resolve()
        here = Path.cwd().resolve()
        if self.latest and rank() == 0 and os.access(RUNS if RUNS.exists() else here, os.W_OK):
            with replacing(RUNS / f"latest-{self.model}.txt") as file:
                file.write(os.fsencode(run.relative_to(here) if run.is_relative_to(here) else run))
        self.latest = False

    def _new_description(self) -> Fields:
        versions = {"python": platform.python_version()}
        for package in ("torch", "torchvision", "numpy", "spacy", "pillow"):
            with suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
        command = shlex.join(sys.orig_argv)
        return {"format": FORMAT, "model": self.model, "command": command, "versions": versions}

    def _set_aside(self) -> None:
        names = (Path(f"{self.path.resolve()}.old{number}") for number in count(1))
        aside = next(name for name in names if not name.exists())
        aside.mkdir()
        for path in list(self.path.iterdir()):  # the folder itself stays, as a shell may be in it
            rename(path, aside / path.name)
        say(f"The run that was in {self.path} is now in {aside}")


def text_digest(corpus: Corpus) -> str:
    """A hash of the corpus's tokens and splits."""
    state = hashlib.sha256(json.dumps(corpus.lexicon).encode())
    state.update(corpus.tokens.view(np.uint8).data)
    for name in ("caption", "article", "headline", "split"):
        state.update(corpus.samples[name].tobytes())
    return state.hexdigest()[:16]


def with_stored_features(corpus: Corpus) -> Corpus:
    """The corpus with its cached image features, if it has any. None are computed."""
    is_cached = corpus.folder and (corpus.folder / "features.npy").exists()
    return data.with_cached_features(corpus, torch.device("cpu")) if is_cached else corpus
