"""A run's run.json: the settings and digests that tell it from any other run.

The digests are of the code and of the corpus, so that a run is never mixed up with one from other
code or other data.
"""

import hashlib
import inspect
import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

import data
from data import Corpus
from support.base.aliases import Fields, TextFields
from support.base.digests import ROOT, code_digest
from support.base.files import cache_folder, stored_json
from support.reading.features import features_digest
from support.reading.preparation import OWN_FEATURES
from support.reading.stored import features_file
from support.runs.contract import Captioner


def run_settings(job: Any, corpus: Corpus, features: str) -> Fields:
    """What makes one run differ from another. `epochs` and `patience` only say when to stop."""
    usual = asdict(type(job.decoding)())
    settings = asdict(job.config) | dict(asdict(job.decoding).items() - usual.items())
    del settings["epochs"], settings["patience"]
    return settings | {
        "data": corpus.info["digest"],
        "resnet": corpus.parts["resnet_id"],
        "vectors": corpus.parts["vectors_id"],
        "features": features,
        "init": job.init.get("digest", ""),
    }


def names_of_parts(corpus: Corpus) -> TextFields:
    """What to call the three settings above that are hashes."""
    folder = corpus.folder or cache_folder("data")
    data_name = corpus.info["name"] if folder.is_relative_to(cache_folder("data")) else folder.name
    resnet = corpus.parts["resnet"].replace(OWN_FEATURES, "own") or "none"
    vectors = corpus.parts["vectors"] or corpus.parts["spacy"]
    return {"data": data_name, "resnet": Path(resnet).name, "vectors": Path(vectors).name}


# The files that shape a run's results, beside its model's own. An edit to any other, such as a
# page or the collector, starts no new run. Those that prepare a corpus show in the corpus's digest.
RUNNING_FILES = """training.py data.py metrics.py support/decoding/*.py support/base/devices.py
    support/base/digests.py support/base/ranks.py support/base/resnets.py support/base/spacing.py
    support/base/spacy_pipelines.py support/base/stems.py support/base/treebank.py
    support/reading/photos.py support/reading/sameness.py support/runs/evaluating.py
    support/runs/fingerprints.py support/runs/stopping.py""".split()


def code_files(captioner: Captioner, patterns: Sequence[str]) -> dict[str, Path]:
    """Our files that match these patterns, and the model's own, each by its name in a copy."""
    functions = captioner.build, captioner.train, captioner.predict
    own = [getattr(inspect.getmodule(function), "__file__", "") for function in functions]
    files = [file for pattern in patterns for file in sorted(ROOT.glob(pattern))]
    files += [Path(file).resolve() for file in (*own, *captioner.also_uses) if os.path.isfile(file)]
    return {
        file.relative_to(ROOT).as_posix() if file.is_relative_to(ROOT) else file.name: file
        for file in files
    }


def code_digests(captioner: Captioner) -> TextFields:
    return {name: code_digest(file) for name, file in code_files(captioner, RUNNING_FILES).items()}


def text_digest(corpus: Corpus) -> str:
    """A hash of the corpus's tokens and splits."""
    state = hashlib.sha256(json.dumps(corpus.lexicon).encode())
    state.update(corpus.tokens.view(np.uint8).data)
    for name in ("caption", "article", "headline", "split"):
        state.update(corpus.samples[name].tobytes())
    return state.hexdigest()[:16]


def corpus_digests(corpus: Corpus, with_features: bool) -> TextFields:
    digests = {"corpus": text_digest(corpus)}
    if with_features and corpus.parts["resnet"]:
        corpus = with_stored_features(corpus)
        digests["features.npy"] = corpus.parts["resnet_id"]  # as it will be once they are cached
        if corpus.features is not None:
            digests["features.npy"] = features_digest(corpus)
    return digests


def with_stored_features(corpus: Corpus) -> Corpus:
    """The corpus with its cached image features, if it has any. None are computed."""
    is_cached = corpus.folder and features_file(corpus.folder).exists()
    return data.with_cached_features(corpus, torch.device("cpu")) if is_cached else corpus


def our_description(folder: Path) -> Fields:
    """Its run.json, or nothing if `train` did not write one. Other programs use that name too."""
    match stored := stored_json(folder / "run.json"):
        case {"format": int(), "model": str(), "settings": {"data": str(), "features": str()}}:
            return stored
    return {}


def describe_run(folder: Path) -> Fields:
    """Its run.json, or nothing if no training has been saved there."""
    has_begun = any(folder.glob("*.pt")) or (folder / "history.json").exists()
    return our_description(folder) if has_begun else {}


def changed(folder: Path, digests: TextFields) -> str:
    """Those of these digests that differ from the ones which the folder's run recorded."""
    before = describe_run(folder).get("digests", {})
    return " and ".join(name for name, now in digests.items() if before.get(name, now) != now)
