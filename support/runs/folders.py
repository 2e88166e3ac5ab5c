"""A run's folder while it trains: its run.json, its checkpoints and its copy of the code."""

import importlib.metadata
import importlib.util
import os
import platform
import shlex
import sys
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path

import torch

import data
from data import Caption, Corpus
from support.base.aliases import Fields
from support.base.devices import keep_freed_memory
from support.base.digests import digest
from support.base.files import rename, replacing, write_json
from support.base.messages import say
from support.base.ranks import rank
from support.runs.checkpoints import FORMAT, RUNS, as_checkpoint, restore_model, save_checkpoint
from support.runs.contract import Captioner, Model, count_parameters
from support.runs.corpora import check_parts
from support.runs.descriptions import changed, code_files, describe_run
from support.runs.evaluating import write_predictions
from support.runs.fingerprints import new_samples
from support.runs.jobs import Job
from support.runs.origins import made_from, origin_of, trained_on
from support.runs.second_stage import initial_model
from support.runs.stopping import is_finished, stopping_rule

_PROGRAM = """goodnews.py visualnews.py training.py data.py metrics.py support/*.py
    support/*/*.py support/*/*.html""".split()


def _whole_program(captioner: Captioner) -> dict[str, bytes]:
    """Every file that the run's command needs, so that it can be given again in the copy."""
    files = code_files(captioner, _PROGRAM)
    if any(name.startswith("experiments/") for name in files):
        files |= code_files(captioner, ["experiments/**/*.py"])
    return {name: file.read_bytes() for name, file in files.items() if "/tests/" not in name}


class RunFolder:
    """Nothing is written before the first checkpoint, so an early failure leaves nothing."""

    def __init__(
        self, job: Job, path: Path, corpus: Corpus, about: Fields, checkpoint: Fields
    ) -> None:
        self.job = job
        self.path = path
        self.corpus = corpus
        self.stopping = stopping_rule(job.config, corpus)
        self.progress: Fields = checkpoint.get("progress", {})  # how far the run had got
        self.has_finished = is_finished(self.stopping, self.progress.get("history", []))
        self.checkpoint = checkpoint  # `Run.start` empties it, as it is large
        self._about = about  # the settings and the digests, for run.json
        self._code = _whole_program(job.captioner)  # now, since it may be edited meanwhile
        self._is_claimed = False

    def restore(self) -> Model | None:
        """The model of the last checkpoint, or else of --init, or else None."""
        job = self.job
        if self.checkpoint:
            checkpoint = self.checkpoint | {"config": asdict(job.config)}  # its epochs may differ
            model = restore_model(job.captioner, checkpoint, self.path)
        elif job.init:
            model = initial_model(job.captioner, Path(job.init["path"]), job.config, self.corpus)
        else:
            return None
        check_parts(job.captioner, model, self.corpus)
        before = trained_on(model, self.corpus)  # the corpus may be another, or split anew
        origin = origin_of(made_from(model, self.corpus))
        model.origin = origin._replace(trained_on=torch.cat([before, origin.trained_on]).unique())
        return model

    def begin(self, model: Model) -> Corpus:
        """Move the model to its device and try it. Returns the corpus to train it on."""
        job, corpus = self.job, self.corpus
        if not hasattr(model, "origin"):
            made_from(model, corpus)
        model.to(job.device).eval()
        step = self.progress.get("step", 0)
        verb = f"Resuming at step {step:,}" if step else "Training"
        size = count_parameters(model) / 1e6
        say(f"{verb} in {self.path}: {size:.1f}M parameters, on {job.device}")
        self.validation = new_samples(corpus, corpus.split("val"), trained_on(model, corpus))
        if (samples := len(self.validation)) < 2:
            say(f"The val split is too small to validate on ({samples}). The last epoch is kept.")
        if job.device.type == "cpu":
            keep_freed_memory()
        if hint := self.slow_hint():
            say(f"The paper preset is meant for a GPU. {hint}")
        if samples:  # so that any failure in decoding comes now, and not after an epoch
            trial = self.validation[: job.config.batch_size]
            job.captioner.predict(model, corpus, trial, job.decoding)
        return replace(corpus, loader=data.loader_for(model, corpus, job.execution.workers))

    def slow_hint(self) -> str:
        """The preset to try instead, if this one is too large for the device."""
        smaller = "medium" if len(self.corpus.split("train")) >= 30_000 else "small"
        is_slow = self.job.is_large and self.job.device.type == "cpu"
        return f"On a CPU, --preset {smaller} is many times faster." if is_slow else ""

    def save(self, name: str, model: Model, optimizer: Fields, progress: Fields) -> None:
        if not self._is_claimed:
            self._claim()
        checkpoint = as_checkpoint(self.job.captioner.name, model, self.job.decoding)
        progress = progress | {"finished": is_finished(self.stopping, progress["history"])}
        save_checkpoint(self.path / name, checkpoint | dict(optimizer=optimizer, progress=progress))
        if not self._is_claimed:
            self.make_latest()
        self._is_claimed = True
        write_json(self.path / "history.json", progress["history"])

    def save_validation(self, captions: list[Caption]) -> None:
        """For new best weights. The test scores of the earlier ones go."""
        (self.path / "results.json").unlink(missing_ok=True)
        write_predictions(self.path / "val.jsonl", self.corpus, self.validation, captions)

    def make_latest(self) -> None:
        """A run below the working directory is noted by a relative path, so both can be moved."""
        run = self.path.resolve()
        here = Path.cwd().resolve()
        if self.job.latest and rank() == 0 and os.access(RUNS if RUNS.exists() else here, os.W_OK):
            with replacing(RUNS / f"latest-{self.job.captioner.name}.txt") as file:
                file.write(os.fsencode(run.relative_to(here) if run.is_relative_to(here) else run))

    def _claim(self) -> None:
        """Write run.json, and copy the code. An edited file goes beside its first copy."""
        if self.job.fresh and (self.path / "run.json").is_file():
            self._set_aside()
        for leftover in self.path.rglob(".*.tmp"):  # of a process that was killed while writing
            leftover.unlink()
        stored = describe_run(self.path) or self._new_description()
        digests = stored.get("digests", {}) | self._about["digests"]
        if changed(self.path, digests):  # so that it is never pooled with runs of one code only
            digests["resumed.from"] = digest(stored["digests"])
        write_json(self.path / "run.json", stored | self._about | {"digests": digests})
        for name, content in self._code.items():
            copy = self.path / name
            if copy.exists() and copy.read_bytes() != content:
                copy = copy.with_stem(f"{copy.stem}-{digest(content.hex())[:6]}")
            if not copy.exists():
                with replacing(copy) as target:
                    target.write(content)

    def _new_description(self) -> Fields:
        versions = {"python": platform.python_version()}
        for package in ("torch", "torchvision", "numpy", "spacy", "pillow"):
            with suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
        model, command = self.job.captioner.name, shlex.join(sys.orig_argv)
        return {"format": FORMAT, "model": model, "command": command, "versions": versions}

    def _set_aside(self) -> None:
        names = (Path(f"{self.path.resolve()}.old{number}") for number in count(1))
        aside = next(name for name in names if not name.exists())
        aside.mkdir()
        for path in list(self.path.iterdir()):  # the folder itself stays, as a shell may be in it
            rename(path, aside / path.name)
        say(f"The run that was in {self.path} is now in {aside}")
