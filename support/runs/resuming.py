"""Finding the run that a `train` command means: to resume it, to start it, or to refuse."""

import os
from pathlib import Path

from data import Corpus
from support.base.aliases import Fields, TextFields
from support.base.digests import digest
from support.base.files import is_taken, stored_json
from support.base.flags import flag
from support.base.messages import UserError, quoted, say
from support.reading.preparation import OWN_FEATURES
from support.runs.checkpoints import last_checkpoint
from support.runs.contract import Captioner
from support.runs.corpora import with_own_splits
from support.runs.earlier_releases import origin_in
from support.runs.folders import (
    RunFolder,
    changed,
    code_digests,
    code_files,
    corpus_digests,
    default_folder,
    describe_run,
    run_settings,
)
from support.runs.jobs import Job, default_settings
from support.runs.stopping import stopping_rule, went_too_far


def _first_choice(job: Job, corpus: Corpus, features: str) -> Path:
    default = default_folder(job.captioner.name, job.config, job.decoding, corpus, features)
    return Path(job.out or default)


def choose_features(job: Job, corpus: Corpus, asked: str) -> str:
    """Cached or live. A run that has begun keeps its kind, on whichever device it goes on."""
    if asked == "live" and corpus.parts["resnet"] == OWN_FEATURES:
        raise UserError(f"There is no ResNet to run with {OWN_FEATURES}. Drop --features live.")
    if not job.config.image or corpus.parts["resnet"] in ("", OWN_FEATURES):
        return "cached"
    if asked != "auto":
        return asked
    has_photos = os.path.isfile(corpus.record(0)["image"])  # a folder may come without them
    prefers_live = job.is_large and job.device.type != "cpu" and has_photos
    preferred = ["live", "cached"] if prefers_live else ["cached", "live"]
    for features in [] if job.fresh else preferred:
        begun = describe_run(_first_choice(job, corpus, features))
        if begun and begun["settings"].get("features") == features:
            return features
    return preferred[0]


def _digests(job: Job, corpus: Corpus, features: str) -> TextFields:
    with_features = job.config.image and features == "cached"
    return code_digests(job.captioner, job.decoding) | corpus_digests(corpus, with_features)


def _choose_folder(job: Job, corpus: Corpus, features: str) -> Path:
    """--out, or the default folder, or one beside that if the run in it cannot be this one."""
    folder = _first_choice(job, corpus, features)
    if job.out or not describe_run(folder):
        return folder
    reason = ""
    digests = _digests(job, corpus, features)
    beside = folder.with_name(f"{folder.name}-{digest(digests)[:6]}")
    if (files := changed(folder, digests)) and (beside.exists() or not job.resume):
        reason = f"{files} changed since {folder} began, so a new run starts. "
        reason += f"To go on with the old one, give --out {quoted(folder)} --resume"
        folder = beside
    config = stopping_rule(job.config, corpus)
    if went_too_far(stored_json(folder / "history.json") or [], config):
        reason = f"{folder} has trained for longer than this, so a new run starts."
        patience = f"-patience{config.patience}" if config.patience else ""
        folder = folder.with_name(f"{folder.name}-epochs{config.epochs}{patience}")
    if reason and not folder.exists():
        say(reason)
    return folder


def open_run(
    job: Job, corpus: Corpus, features: str, latest: bool
) -> tuple[RunFolder, Corpus, Fields]:
    """The run's folder, its corpus, and its last checkpoint if it has one. A folder that holds
    anything but this run is refused."""
    name = job.captioner.name
    path = _choose_folder(job, corpus, features)
    if not (path / "run.json").is_file() and is_taken(path):
        raise UserError(f"{path} exists and is no run folder. Choose another --out.")
    begun = {} if job.fresh else describe_run(path)
    if begun and begun["model"] != name:
        raise UserError(f"{path} is a {begun['model']} run, not {name}. Choose another --out.")
    checkpoint = {} if job.fresh else last_checkpoint(job.captioner, path, needed=job.resume)
    if checkpoint and (job.resume or "digests" not in begun):
        corpus = with_own_splits(origin_in(checkpoint), corpus)
    settings = run_settings(job.config, job.decoding, corpus, features)
    about = {"settings": settings, "digests": _digests(job, corpus, features)}
    if checkpoint:
        stored = begun["settings"] | checkpoint["decoding"]
        _refuse_other_settings(job.captioner, path, stored, settings)
        if not job.resume and (files := changed(path, about["digests"])):
            raise UserError(
                f"{files} changed since {path} began. Give --fresh to set that run aside and "
                "start again, or --resume to go on with it."
            )
        if went_too_far(checkpoint["progress"]["history"], stopping_rule(job.config, corpus)):
            raise UserError(
                f"{path} has trained for longer than --epochs {job.config.epochs} and --patience "
                f"{job.config.patience} allow. Raise them, choose another --out, or give --fresh."
            )
    elif begun:
        raise UserError(f"{path} has lost its checkpoints. Give --fresh, or choose another --out.")
    code = {file.name: file.read_bytes() for file in code_files(job.captioner, job.decoding)}
    return RunFolder(path, name, about, code, job.fresh, latest), corpus, checkpoint


def _refuse_other_settings(captioner: Captioner, path: Path, old: Fields, new: Fields) -> None:
    defaults = default_settings(captioner)
    before = defaults | old
    differences = "; ".join(
        f"{flag(name)} was {before.get(name, 'unset')}, now {now}"
        for name, now in (defaults | new).items()
        if before.get(name) != now
    )
    if differences:
        raise UserError(f"{path} has other settings: {differences}. Choose another --out.")
