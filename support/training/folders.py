"""Which folder a run has, and what run.json records of it. See docs/runs.md."""

import hashlib
import json
import platform
import shlex
import sys
from contextlib import suppress
from dataclasses import asdict, fields
from importlib import metadata
from itertools import count
from pathlib import Path

import data
from data import FORMAT, digest
from metrics import Fields, TextFields, UserError, say
from support import released
from support.corpus.prepared import Corpus
from support.files import code_digest, is_taken, rename, replacing, write_json
from support.training.checkpoints import RUNS, Config

_MAY_CHANGE = ("epochs", "patience")  # they say when to stop, not how to train
Digests = TextFields  # of each file of code, and of features.npy


def _settings(config: Config, corpus: Corpus) -> dict[str, object]:
    """What makes one run differ from another, under the names of the flags."""
    settings = {name: value for name, value in asdict(config).items() if name not in _MAY_CHANGE}
    live = config.image and corpus.parts["resnet"] and corpus.features is None
    return settings | {
        "data": corpus.info["digest"],
        "resnet": corpus.parts["resnet_id"],
        "vectors": corpus.parts["vectors_id"],
        "features": "live" if live else "cached",
    }


def default_folder(
    model: str, config: Config, corpus: Corpus, decoding: Fields | None = None
) -> Path:
    """The same settings give the same folder, so that the same command goes on."""
    stem = f"{model}-{corpus.info['name']}"
    settings = _settings(config, corpus) | (decoding or {})
    every = RUNS / f"{stem}-{digest(settings)[:6]}"
    for spec in fields(config):  # a field added since the first release counts only if it is set
        if spec.name not in released.FIRST_FIELDS and settings[spec.name] == spec.default:
            del settings[spec.name]
    return every if every.exists() else RUNS / f"{stem}-{digest(settings)[:6]}"


def features_digest(config: Config, corpus: Corpus) -> Digests:
    """Of the cached features, if they are used: past 256 MB, of evenly spaced rows."""
    if not config.image or corpus.features is None:
        return {}
    rows = corpus.features[:: 1 + corpus.features.nbytes // 2**28]
    return {"features.npy": digest(rows.shape, hashlib.sha256(rows.tobytes()).hexdigest())}


def describe(folder: Path) -> Fields:
    """run.json."""
    path = folder / "run.json"
    try:
        stored = json.loads(path.read_bytes())
        return stored | {"model": str(stored["model"]), "settings": dict(stored["settings"])}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Restore it, or change --out.") from None


def changed(folder: Path, digests: Digests) -> str:
    """Those of these files that are not what they were when the folder's run began, if any."""
    begun = (folder / "run.json").is_file() and any(folder.glob("*.pt"))
    before = describe(folder).get("digests", {}) if begun else {}
    return " and ".join(name for name, now in digests.items() if before.get(name, now) != now)


def for_digests(folder: Path, digests: Digests, cure: str = "") -> Path:
    """`folder`, or one beside it if its run began with other code or features."""
    if not (files := changed(folder, digests)):
        return folder
    other = folder.with_name(f"{folder.name}-{digest(digests)[:6]}")
    if not other.exists():
        cure = cure or f"To go on with the old one, give --out {folder}"
        say(f"{files} changed since {folder} began, so a new run starts. {cure}")
    return other


def record_digests(folder: Path, digests: Digests) -> None:
    """A run that began with others keeps those, and goes on under a warning."""
    stored = describe(folder)
    if files := changed(folder, digests):
        say(f"Warning: {files} changed since {folder} began. It goes on; --fresh starts again.")
    elif stored.get("digests") != digests:
        write_json(folder / "run.json", stored | {"digests": digests})


def keep_code(folder: Path, files: list[str]) -> None:
    """Copy the code that trains a run into its folder, and note the command and the packages'
    versions in run.json. A file that is edited later is copied beside the first."""
    for file in map(Path, files):
        copy = folder / file.name
        if copy.exists() and code_digest(str(copy)) != code_digest(str(file)):
            copy = copy.with_stem(f"{file.stem}-{code_digest(str(file))[:6]}")
        if not copy.exists():
            with replacing(copy) as target:
                target.write(file.read_bytes())
    if "command" not in (stored := describe(folder)):
        versions = {"python": platform.python_version()}
        for package in ("torch", "torchvision", "numpy", "spacy", "pillow"):
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        command = shlex.join(sys.orig_argv)
        write_json(folder / "run.json", stored | {"command": command, "versions": versions})


def set_aside(folder: Path) -> None:
    if (folder / "run.json").is_file():
        names = (Path(f"{folder.resolve()}.old{number}") for number in count(1))
        aside = next(name for name in names if not name.exists())
        rename(folder.resolve(), aside)
        say(f"The run that was in {folder} is now in {aside}")


def claim(
    folder: Path, model: str, config: Config, corpus: Corpus, decoding: Fields | None = None
) -> None:
    """Make `folder` this run's, unless it holds anything else."""
    description = folder / "run.json"
    settings = _settings(config, corpus) | (decoding or {})
    for leftover in folder.glob(".*.tmp"):  # of a process that was killed while writing
        if description.exists() or leftover.name.startswith(".run.json."):
            leftover.unlink()
    if not description.exists() and is_taken(folder):
        raise UserError(f"{folder} exists and is no run folder. Choose another --out.")
    if not any(folder.glob("*.pt")) and not (folder / "history.json").exists():  # nothing to lose
        write_json(description, {"format": FORMAT, "model": model, "settings": settings})
    stored = describe(folder)
    if stored["model"] != model:
        raise UserError(f"{folder} is a {stored['model']} run, not {model}. Choose another --out.")
    before = _settings(type(config)(), corpus) | stored["settings"]
    changes = [
        f"{data.flag(name)} was {before.get(name, 'unset')}, now {settings.get(name, 'unset')}"
        for name in before | settings
        if before.get(name) != settings.get(name)
    ]
    if changes:
        raise UserError(f"{folder} has other settings: {'; '.join(changes)}. Choose another --out.")
