"""Training what a table needs, once, and scoring it with a spread."""

import copy
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data import Captioner, Indices, digest, flag
from experiments import baselines
from experiments.tables import spice
from metrics import Fields, UserError
from support.app import listing, pipeline
from support.app.resampling import Sheet, score_sheet, scorer
from support.corpus.prepared import Corpus
from support.files import code_digest, write_json
from support.training import checkpoints, folders, runs

RESAMPLES = 200


class Score(NamedTuple):
    value: float
    draws: np.ndarray  # the value for each seed or, with one seed, for each bootstrap resample

    @property
    def spread(self) -> float:
        return float(self.draws.std(ddof=1))

    def __str__(self) -> str:
        return f"{self.value:.1f} ± {self.spread:.1f}"

    def minus(self, other: "Score") -> "Score":
        """Rows share their seeds and resamples, so the difference is a paired one."""
        return Score(self.value - other.value, self.draws - other.draws)


def summarise(sheets: list[Sheet], cased: bool = False, protocol: str = "ours") -> dict[str, Score]:
    count = len(sheets[0]["references"])
    scorers = [scorer(sheet, cased, protocol) for sheet in sheets]
    values = draws = [scores(np.arange(count)) for scores in scorers]
    if len(sheets) == 1:
        resamples = np.random.default_rng(0).integers(count, size=(RESAMPLES, count))
        draws = [scorers[0](chosen) for chosen in resamples]
    return {
        key: Score(float(np.mean([v[key] for v in values])), np.array([d[key] for d in draws]))
        for key in values[0]
        if all(key in v for v in values)
    }


def only(corpus: Corpus, indices: Indices) -> Corpus:
    """A view in which the other samples belong to no split."""
    view = copy.copy(corpus)
    view.samples = np.array(corpus.samples)
    view.samples["split"][np.setdiff1d(np.arange(len(view.samples)), indices)] = 255
    view.info = corpus.info | {"digest": digest(corpus.info["digest"], indices.tolist())}
    return view


class Planned(NamedTuple):
    """A run that a table needs."""

    method: Captioner
    config: Any
    corpus: Corpus


def _no_scores() -> dict[str, Score]:
    return defaultdict(lambda: Score(0, np.zeros(2)))


@dataclass
class Study:
    """A corpus and how its tables are made. Runs go where `train` would put them, unless
    `epochs` sets them apart."""

    corpus: Corpus
    preset: str
    seeds: int = 1
    split: str = "test"
    device: str = "auto"
    epochs: int = 0  # in place of the presets', unless 0
    spice: bool = False
    cased: bool = False
    no_repeat_ngram: int | None = None  # in place of each model's default, in validation too
    protocol: str = "ours"
    settings: Fields = field(default_factory=dict)  # for each model that has the field
    rows: Sequence[str] = ()  # the names or numbers of the only rows to work out
    plan: dict[Path, "Planned"] | None = None  # if there is one, runs are noted in it, not trained

    def pick(self, rows: Fields) -> Fields:
        names = {str(number): name for number, name in enumerate(rows, 1)}
        wanted = [names.get(row, row) for row in self.rows or rows]
        if unknown := [row for row in wanted if row not in rows]:
            known = "; ".join(f"{number} {name}" for number, name in names.items())
            raise UserError(f"This table has no row {unknown[0]}. Give --rows some of: {known}.")
        return {name: row for name, row in rows.items() if name in wanted}

    def _indices(self, corpus: Corpus) -> np.ndarray:
        if len(indices := corpus.split(self.split)) < 2:
            raise UserError(f"The {self.split} split of {corpus.title} is too small to score.")
        return indices

    def _kept(self, path: Path, make: Callable[[], Sheet], entities: bool) -> Sheet:
        try:
            sheet = json.loads(path.read_bytes())
            sheet["entities" if entities else "generations"]
        except (OSError, ValueError, KeyError, TypeError):
            write_json(path, sheet := make())
        if self.spice and "spice" not in sheet:
            references = [[text] for text in sheet["references"]]
            spacy = self.corpus.parts["spacy"]
            sheet["spice"] = spice.spice_each(references, sheet["generations"], spacy)
            write_json(path, sheet)
        return {key: value for key, value in sheet.items() if self.spice or key != "spice"}

    def trained(
        self,
        method: Captioner,
        changes: Fields,
        decoding: Fields | None = None,
        train_on: Corpus | None = None,
        test_on: Corpus | None = None,
    ) -> dict[str, Score]:
        """The scores of the preset with these changes, training whichever seed is missing."""
        train_on = train_on or self.corpus
        test_on = test_on or self.corpus
        if self.no_repeat_ngram is not None:
            validation = replace(method.decoding, no_repeat_ngram=self.no_repeat_ngram)
            method = method._replace(decoding=validation)
        how = replace(method.decoding, **decoding or {})
        indices = self._indices(test_on)
        spacy = None if getattr(how, "insertion", "") == "none" else test_on.parts["spacy"]
        preset = method.presets[self.preset]
        if varied := self.settings.keys() & changes.keys():
            raise UserError(f"This table's rows set {flag(min(varied))} themselves. Drop it.")
        changes = changes | {
            name: self.settings[name] for name in self.settings.keys() & vars(preset)
        }
        changes |= {"epochs": self.epochs} if self.epochs else {}

        def sheet(seed: int) -> Sheet:
            config = replace(preset, **changes, seed=seed)
            validation = pipeline.decoding_changes(method)
            folder = folders.default_folder(method.name, config, train_on, validation)
            folder = folder.with_name(f"{folder.name}-{self.epochs}") if self.epochs else folder
            digests = pipeline.digests(method, config, train_on)
            folder = folders.for_digests(folder, digests, "Undo the change to use the old one.")
            if (done := len(listing.stored(folder / "history.json"))) > config.epochs:
                raise UserError(f"{folder} has {done} epochs, not {config.epochs}. Move it away.")
            if self.plan is not None:
                self.plan[folder] = Planned(method, config, train_on)
                return {}
            execution = runs.Execution(self.device)
            pipeline.train(method, config, train_on, folder, execution, remember=False)
            best = checkpoints.find(folder, method.name).stat()
            key = digest(asdict(how), self.split, test_on.info["digest"], best.st_mtime_ns)

            def make() -> Sheet:
                model = pipeline.load(method, folder, self.device)
                return score_sheet(method.predict(model, test_on, indices, how), spacy)

            return self._kept(folder / "tables" / f"{key}.json", make, bool(spacy))

        sheets = [sheet(seed) for seed in range(self.seeds)]
        return summarise(sheets, self.cased, self.protocol) if all(sheets) else _no_scores()

    def extracted(self, name: str) -> dict[str, Score]:
        """The scores of a baseline that needs no training, and so is the same for every seed."""
        if self.plan is not None:
            return _no_scores()
        corpus = self.corpus
        indices = self._indices(corpus)
        key = digest(code_digest(baselines.__file__), corpus.info["digest"], self.split)
        path = checkpoints.RUNS / name / f"{key}.json"

        def make() -> Sheet:
            return score_sheet(baselines.extract(name, corpus, indices), corpus.parts["spacy"])

        return summarise([self._kept(path, make, True)] * self.seeds, self.cased, self.protocol)
