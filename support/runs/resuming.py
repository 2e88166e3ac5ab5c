"""Finding the run that a `train` command means: to resume it, to start it, or to refuse."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import data
from data import Corpus
from support.base.aliases import Fields
from support.base.digests import digest
from support.base.files import is_taken, locked, stored_json
from support.base.flags import flag
from support.base.messages import UserError, quoted, say
from support.base.ranks import joined, on_first_process
from support.reading.preparation import OWN_FEATURES
from support.reading.stats import summary
from support.runs.cautions import warn_about_text
from support.runs.checkpoints import RUNS, last_checkpoint, stored_config
from support.runs.contract import Captioner
from support.runs.descriptions import (
    changed,
    code_digests,
    corpus_digests,
    describe_run,
    names_of_parts,
    our_description,
    run_settings,
)
from support.runs.folders import RunFolder
from support.runs.jobs import Job, default_settings
from support.runs.stopping import stopping_rule, went_too_far


class Found(NamedTuple):
    path: Path
    corpus: Corpus  # with only the first --train-size samples in its training split
    about: Fields  # the settings and the digests, for run.json
    checkpoint: Fields  # the last one, or nothing for a new run


@contextmanager
def open_run(job: Job, corpus: Corpus) -> Iterator[RunFolder]:
    """The run's folder, which no other command can train in meanwhile."""
    with ExitStack() as locks:
        folder = RunFolder(job, *on_first_process(_take_run, job, corpus, locks))
        if folder.has_finished:
            say(f"{folder.path} has finished.")
            folder.make_latest()
        yield folder
        joined([])  # under torchrun, no process leaves before the first has saved the run


def _take_run(job: Job, corpus: Corpus, locks: ExitStack) -> Found:
    if not isinstance(job.source, Corpus):
        warn_about_text(corpus)
        say(summary(corpus))
    if job.vectors:
        corpus = data.with_vectors(corpus, Path(job.vectors))
    run = find_run(job, corpus)
    locks.enter_context(locked(run.path, wait=False))
    if job.config.image and run.about["settings"]["features"] == "cached":
        corpus = data.with_cached_features(run.corpus, job.device, job.execution.workers)
        return run._replace(corpus=corpus)
    return run


def find_run(job: Job, corpus: Corpus) -> Found:
    """This writes nothing. A folder that holds anything but this run is refused."""
    features = choose_features(job, corpus)
    about = _describe(job, corpus, features)
    path = Path(job.out) if job.out else _default_folder(job, corpus, about)
    checkpoint = _checkpoint_in(path, job)
    if checkpoint:
        _refuse_another_run(job, path, corpus, about, checkpoint)
    return Found(path, corpus.with_train_size(job.config.train_size), about, checkpoint)


def choose_features(job: Job, corpus: Corpus) -> str:
    """Cached or live. A run that has begun keeps its kind, on whichever device it resumes."""
    if job.features == "live" and corpus.parts["resnet"] == OWN_FEATURES:
        raise UserError(f"There is no ResNet to run with {OWN_FEATURES}. Drop --features live.")
    if not job.config.image or corpus.parts["resnet"] in ("", OWN_FEATURES):
        return "cached"
    if job.features != "auto":
        return job.features
    has_photos = os.path.isfile(corpus.record(0)["image"])  # a folder may come without them
    prefers_live = job.is_large and job.device.type != "cpu" and has_photos
    preferred = ["live", "cached"] if prefers_live else ["cached", "live"]
    for features in [] if job.fresh else preferred:
        settings = run_settings(job, corpus, features)
        begun = describe_run(Path(job.out or named_for(job.captioner, corpus, settings)))
        if begun and begun["settings"].get("features") == features:
            return features
    return preferred[0]


def _describe(job: Job, corpus: Corpus, features: str) -> Fields:
    with_features = job.config.image and features == "cached"
    return {
        "settings": run_settings(job, corpus, features),
        "names": names_of_parts(corpus) | {"init": Path(job.init.get("path", "none")).name},
        "init": job.init,
        "digests": code_digests(job.captioner) | corpus_digests(corpus, with_features),
    }


def named_for(captioner: Captioner, corpus: Corpus, settings: Fields) -> Path:
    """The same command finds this folder again. A setting that has its default is no part of the
    name, so that adding a field to a Config leaves every run's name as it was."""
    changes = dict(settings.items() - default_settings(captioner).items())
    return RUNS / f"{captioner.name}-{corpus.info['name']}-{digest(changes)[:6]}"


def _default_folder(job: Job, corpus: Corpus, about: Fields) -> Path:
    """The folder named for the settings, or one beside it if the run there cannot be this one."""
    folder = named_for(job.captioner, corpus, about["settings"])
    reason = ""
    beside = folder.with_name(f"{folder.name}-{digest(about['digests'])[:6]}")
    if (files := changed(folder, about["digests"])) and (beside.exists() or not job.resume):
        reason = f"{files} changed since {folder} began, so a new run starts. "
        reason += f"To resume the old one, give --out {quoted(folder)} --resume"
        folder = beside
    config = stopping_rule(job.config, corpus)
    if went_too_far(stored_json(folder / "history.json") or [], config):
        reason = f"{folder} has trained for longer than this, so a new run starts."
        patience = f"-patience{config.patience}" if config.patience else ""
        folder = folder.with_name(f"{folder.name}-epochs{config.epochs}{patience}")
    if reason and not folder.exists():
        say(reason)
    return folder


def _checkpoint_in(path: Path, job: Job) -> Fields:
    """The checkpoint to resume from, or nothing for a new run."""
    if is_taken(path) and not our_description(path):
        raise UserError(f"{path} is no run folder, or its run.json is damaged. Change --out.")
    if job.fresh:
        return {}
    name = job.captioner.name
    if (begun := describe_run(path)) and begun["model"] != name:
        raise UserError(f"{path} is a {begun['model']} run, not {name}. Choose another --out.")
    checkpoint = last_checkpoint(job.captioner, path, needed=job.resume)
    if begun and not checkpoint:
        raise UserError(f"{path} has lost its checkpoints. Give --fresh, or choose another --out.")
    return checkpoint


def _refuse_another_run(
    job: Job, path: Path, corpus: Corpus, about: Fields, checkpoint: Fields
) -> None:
    """The folder's run must have these settings and this code, and must not be past its end."""
    defaults = default_settings(job.captioner)
    before = defaults | describe_run(path)["settings"] | checkpoint["decoding"]
    before |= asdict(stored_config(job.captioner, checkpoint, path))
    before |= {name: defaults[name] for name in ("epochs", "patience")}  # these may change
    differences = "; ".join(
        f"{flag(name)} was {before.get(name, 'unset')}, now {now}"
        for name, now in (defaults | about["settings"]).items()
        if before.get(name) != now
    )
    if differences:
        raise UserError(f"{path} has other settings: {differences}. Choose another --out.")
    if not job.resume and (files := changed(path, about["digests"])):
        raise UserError(
            f"{files} changed since {path} began. Give --fresh to set that run aside and "
            "start again, or --resume to continue it."
        )
    if went_too_far(checkpoint["progress"]["history"], stopping_rule(job.config, corpus)):
        raise UserError(
            f"{path} has trained for longer than --epochs {job.config.epochs} and --patience "
            f"{job.config.patience} allow. Raise them, choose another --out, or give --fresh."
        )
