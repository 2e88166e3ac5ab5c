"""Training what a table needs, once, and scoring it with a spread."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from tqdm import tqdm

import data
import metrics
import training
from data import Caption, Corpus, Indices
from experiments import baselines
from support.base.aliases import Fields, Numbers
from support.base.digests import digest
from support.base.files import stored_json, write_json
from support.base.flags import flag
from support.base.messages import UserError
from support.runs.checkpoints import find_checkpoint
from support.runs.descriptions import code_digests
from support.runs.evaluating import samples_to_score, write_captions
from support.runs.fingerprints import of_training_split
from support.runs.jobs import decoding_for, read_job
from support.runs.resuming import find_run
from support.runs.scores import Score, Table, over_seeds
from support.runs.stopping import is_finished
from training import AnyCaptioner

T = TypeVar("T")


def only(corpus: Corpus, indices: Indices) -> Corpus:
    """A view in which the other samples belong to no split."""
    samples = corpus.samples.copy()
    samples["split"][np.setdiff1d(np.arange(len(samples)), indices)] = len(data.SPLITS)
    key = digest(corpus.info["digest"], indices.tolist())
    info = corpus.info | {"digest": key, "source": key}  # so that it counts as another corpus
    return replace(corpus, samples=samples, info=info)


class Row(NamedTuple):
    model: AnyCaptioner | str  # or the name of a baseline that needs no training
    changes: Fields = {}  # to the preset
    decoding: Fields = {}  # for scoring only, so rows that differ in this share their runs


Plan = dict[Path, tuple[AnyCaptioner, Any, Corpus]]  # each run's folder, model, config and corpus


@dataclass
class Study:
    """A corpus and how its tables are made. Runs go where `train` would put them."""

    corpus: Corpus
    preset: str
    seeds: int = 1
    split: str = "test"
    device: str = "auto"
    features: str = "auto"
    cased: bool = False
    protocol: str = "ours"
    decoding: Fields = field(default_factory=dict)  # the flags, for validation too
    settings: Fields = field(default_factory=dict)  # for each model that has the field
    rows: Sequence[str] = ()  # the names or numbers of the only rows to work out
    plan: Plan | None = None  # if there is one, runs are noted in it and not trained

    @cached_property
    def held_out(self) -> Indices:
        return samples_to_score(self.corpus, self.split, of_training_split(self.corpus), at_least=2)

    def pick(self, rows: Mapping[str, T]) -> dict[str, T]:
        names = {str(number): name for number, name in enumerate(rows, 1)}
        wanted = [names.get(row, row) for row in self.rows or rows]
        if unknown := [row for row in wanted if row not in rows]:
            known = "; ".join(f"{number} {name}" for number, name in names.items())
            raise UserError(f"This table has no row {unknown[0]}. Give --rows some of: {known}.")
        return {name: row for name, row in rows.items() if name in wanted}

    def scores(
        self, row: Row, train_on: Corpus | None = None, test_on: Corpus | None = None
    ) -> dict[str, Score]:
        """A row's scores, after training whichever of its seeds is missing."""
        test_on = test_on or self.corpus
        indices = np.intersect1d(samples_to_score(test_on, self.split, at_least=2), self.held_out)
        runs = [self._train(row, seed, train_on or self.corpus) for seed in range(self.seeds)]
        if self.plan is not None:
            return defaultdict(lambda: Score(np.zeros(1), np.zeros(2)))
        if isinstance(row.model, str):  # it is the same for every seed
            captions = baselines.extract(row.model, test_on, indices)
            return over_seeds([self._counts(row, captions)] * self.seeds)
        seeds = []
        for folder, corpus in runs:
            view = replace(test_on, features=corpus.features)  # which training has cached
            captions = self._captions(row.model, row.decoding, folder, view, indices)
            seeds.append(self._counts(row, captions))
        return over_seeds(seeds)

    def _train(self, row: Row, seed: int, corpus: Corpus) -> tuple[Path, Corpus]:
        if isinstance(row.model, str):
            return Path(), corpus
        if varied := self.settings.keys() & row.changes.keys():
            raise UserError(f"This table's rows set {flag(min(varied))} themselves. Drop it.")
        preset = row.model.presets[self.preset]
        changes = {name: self.settings[name] for name in self.settings.keys() & vars(preset)}
        changes |= row.changes | {"seed": seed}
        settings: Fields = dict(preset=self.preset, device=self.device, features=self.features)
        settings |= changes | self.decoding
        if self.plan is None:
            return training.train_run(row.model, corpus, latest=False, **settings)
        job = read_job(row.model, corpus, **settings)
        run = find_run(job, corpus)
        self.plan[run.path] = row.model, job.config, run.corpus
        return run.path, run.corpus

    def _captions(
        self,
        captioner: AnyCaptioner,
        decoding: Fields,
        folder: Path,
        corpus: Corpus,
        indices: Indices,
    ) -> list[Caption]:
        """They are kept in the run's folder, under a digest of all that shapes them."""
        how = decoding_for(captioner, {}, **self.decoding | decoding)
        weights = find_checkpoint(folder, captioner).stat().st_mtime_ns
        code = code_digests(captioner)
        key = digest(asdict(how), self.split, corpus.info["digest"], weights, code)
        path = folder / "tables" / f"{key}.json"
        if stored := stored_json(path):
            return [Caption(*caption) for caption in stored]
        model = captioner.load(folder, self.device)
        captions = write_captions(captioner, model, corpus, indices, how)
        write_json(path, [caption[:4] for caption in captions])
        return captions

    def _counts(self, row: Row, captions: list[Caption]) -> metrics.Counts:
        references = [[one.reference] for one in captions]
        written = [one.caption for one in captions]
        spacy = self.corpus.parts["spacy"]
        has_names = row.decoding.get("insertion") != "none"
        ner_model = spacy if has_names else None
        return metrics.sample_counts(references, written, self.cased, ner_model, self.protocol)


def _seconds_for_a_sample(
    captioner: AnyCaptioner, config: Any, corpus: Corpus, device: torch.device
) -> float:
    """From two steps of a model that is then thrown away. The first is slow, and is not timed."""
    train = corpus.split("train")
    corpus = corpus.with_train_size(min(len(train), 10_000))  # enough for a vocabulary
    model = captioner.build(config, corpus).to(device)
    some = train[: config.batch_size]
    for _ in range(2):
        started = time.perf_counter()
        with data.autocast(device):
            loss = training.loss_and_terms(model(data.one_batch(model, corpus, some)))["loss"]
        loss.backward()
        loss.item()  # which waits for the device
    return (time.perf_counter() - started) / len(some)


def plan_table(plan: Plan, preset: str, device: torch.device) -> Table:
    """For --dry-run: the runs that a table needs, and about how long the unfinished ones take."""
    rates: Numbers = {}  # for each kind of model
    cells = []
    total = 0.0
    for folder, (captioner, config, corpus) in plan.items():
        history = stored_json(folder / "history.json") or []
        left = "finished"
        if not is_finished(config, history):
            if captioner.name not in rates:
                rates[captioner.name] = _seconds_for_a_sample(captioner, config, corpus, device)
            samples = len(corpus.split("train")) * (config.epochs - len(history))
            total += (seconds := rates[captioner.name] * samples)
            left = tqdm.format_interval(seconds)
        changes = vars(config).items() - vars(captioner.presets[preset]).items()
        flags = " ".join(f"{flag(name)} {value}" for name, value in sorted(changes))
        cells.append([str(folder), flags, f"{len(history)} of {config.epochs}", left])
    note = (
        f"About {tqdm.format_interval(total)} in all, from one timed step of each kind of model. "
        "Validation adds to that, and --patience may end a run sooner."
    )
    return Table("The runs that this table needs.", ["run", "flags", "epochs", "left"], cells, note)
