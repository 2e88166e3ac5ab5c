"""Training what a table needs, once, and scoring it with a spread."""

import copy
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import metrics
from data import Caption, Captioner, digest
from experiments import baselines
from experiments.tables import spice
from metrics import UserError, say
from support.app import pipeline
from support.corpus.prepared import Corpus
from support.files import code_digest, write_json
from support.training import checkpoints, folders, runs

RESAMPLES = 200
_Sheet = dict[str, Any]  # references and generations, and perhaps their entities and spice
_Mentions = list[list[metrics.Mention]]  # of each caption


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


@lru_cache(maxsize=2)  # every row has the same references
def _entities(captions: tuple[str, ...], spacy: str) -> _Mentions:
    return metrics.find_entities(captions, spacy)


def _sheet(captions: list[Caption], spacy: str | None) -> _Sheet:
    """All that scoring needs, in a form to keep: finding entities takes longer than the rest."""
    texts = tuple(c.reference for c in captions), tuple(c.caption for c in captions)
    sheet: _Sheet = {"references": texts[0], "generations": texts[1]}
    try:
        return sheet | ({"entities": [_entities(some, spacy) for some in texts]} if spacy else {})
    except metrics.NoSpacy as error:
        say(f"Entity scores are left out: {error}")
        return sheet


def _entity_counts(references: _Mentions, generations: _Mentions) -> dict[str, np.ndarray]:
    """For each entity score, each sample's numerator and denominator."""
    tags = [tag for tag, _ in Counter(tag for some in references for _, tag in some).most_common()]
    counts: dict[str, list[tuple[int, int]]] = {}
    for wanted, written in zip(references, generations, strict=True):
        names = [text for text, _ in written], [text for text, _ in wanted]
        exact, partial = (metrics.match_entities(*names, partial) for partial in (False, True))
        for prefix, found in (("ne", len(exact)), ("ne_partial", len(partial))):
            counts.setdefault(f"{prefix}_precision", []).append((found, len(written)))
            counts.setdefault(f"{prefix}_recall", []).append((found, len(wanted)))
        for tag in tags:
            places = {j for j, mention in enumerate(wanted) if mention[1] == tag}
            counts.setdefault(tag, []).append((len(places & exact), len(places)))
    return {key: np.array(rows) for key, rows in counts.items()}


def scorer(sheet: _Sheet, cased: bool) -> Callable[[np.ndarray], dict[str, float]]:
    """Every score of any selection of the samples. CIDEr keeps the idf of the whole split."""
    pairs = metrics.pair_up(sheet["references"], sheet["generations"], cased)
    bleu = np.array([metrics.bleu_counts([pair]) for pair in pairs])
    meteor = np.array([metrics.meteor_counts(g.words, r.words) for g, [r] in pairs])
    each = {"rouge_l": [metrics.rouge_l([p]) for p in pairs], "cider": metrics.cider_each(pairs)}
    each |= {"spice_spacy": sheet["spice"]} if "spice" in sheet else {}
    ratios = {key: np.array([(x, 1) for x in values]) for key, values in each.items()}
    ratios |= _entity_counts(*sheet["entities"]) if "entities" in sheet else {}

    def scores(chosen: np.ndarray) -> dict[str, float]:
        orders = metrics.bleu_score(bleu[chosen].sum(0).tolist())
        result = {f"bleu{n}": value for n, value in enumerate(orders, 1)}
        result["meteor"] = metrics.meteor_score(meteor[chosen].sum(0).tolist())
        for key, rows in ratios.items():
            part, whole = rows[chosen].sum(0)
            result[key] = part / max(1, whole)
        return {key: 100 * float(value) for key, value in result.items()}

    return scores


def summarise(sheets: list[_Sheet], cased: bool = False) -> dict[str, Score]:
    count = len(sheets[0]["references"])
    scorers = [scorer(sheet, cased) for sheet in sheets]
    values = draws = [scores(np.arange(count)) for scores in scorers]
    if len(sheets) == 1:
        resamples = np.random.default_rng(0).integers(count, size=(RESAMPLES, count))
        draws = [scorers[0](chosen) for chosen in resamples]
    return {
        key: Score(float(np.mean([v[key] for v in values])), np.array([d[key] for d in draws]))
        for key in values[0]
        if all(key in v for v in values)
    }


def only(corpus: Corpus, indices: np.ndarray) -> Corpus:
    """A view in which the other samples belong to no split."""
    view = copy.copy(corpus)
    view.samples = np.array(corpus.samples)
    view.samples["split"][np.setdiff1d(np.arange(len(view.samples)), indices)] = 255
    view.info = corpus.info | {"digest": digest(corpus.info["digest"], indices.tolist())}
    return view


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
    no_repeat_ngram: int | None = None  # in place of each model's default

    def _indices(self, corpus: Corpus) -> np.ndarray:
        if len(indices := corpus.split(self.split)) < 2:
            raise UserError(f"The {self.split} split of {corpus.title} is too small to score.")
        return indices

    def _kept(self, path: Path, make: Callable[[], _Sheet], entities: bool) -> _Sheet:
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
        changes: dict[str, Any],
        decoding: dict[str, Any] | None = None,
        train_on: Corpus | None = None,
        test_on: Corpus | None = None,
    ) -> dict[str, Score]:
        """The scores of the preset with these changes, training whichever seed is missing."""
        train_on = train_on or self.corpus
        test_on = test_on or self.corpus
        how = replace(method.decoding, **decoding or {})
        if self.no_repeat_ngram is not None:
            how = replace(how, no_repeat_ngram=self.no_repeat_ngram)
        indices = self._indices(test_on)
        spacy = None if getattr(how, "insertion", "") == "none" else test_on.parts["spacy"]
        changes = changes | ({"epochs": self.epochs} if self.epochs else {})

        def sheet(seed: int) -> _Sheet:
            config = replace(method.presets[self.preset], **changes, seed=seed)
            folder = folders.default_folder(method.name, config, train_on)
            folder = folder.with_name(f"{folder.name}-{self.epochs}") if self.epochs else folder
            folder = folders.for_digests(folder, pipeline.digests(method, config, train_on))
            pipeline.train(
                method, config, train_on, folder, runs.Execution(self.device), remember=False
            )
            if (done := len(json.loads((folder / "history.json").read_bytes()))) > config.epochs:
                raise UserError(f"{folder} has {done} epochs, not {config.epochs}. Move it away.")
            best = checkpoints.find(folder, method.name).stat()
            key = digest(asdict(how), self.split, test_on.info["digest"], best.st_mtime_ns)

            def make() -> _Sheet:
                model = pipeline.load(method, folder, self.device)
                return _sheet(method.predict(model, test_on, indices, how), spacy)

            return self._kept(folder / "tables" / f"{key}.json", make, bool(spacy))

        return summarise([sheet(seed) for seed in range(self.seeds)], self.cased)

    def extracted(self, name: str) -> dict[str, Score]:
        """The scores of a baseline that needs no training, and so is the same for every seed."""
        corpus = self.corpus
        indices = self._indices(corpus)
        key = digest(code_digest(baselines.__file__), corpus.info["digest"], self.split)
        path = checkpoints.RUNS / name / f"{key}.json"

        def make() -> _Sheet:
            return _sheet(baselines.extract(name, corpus, indices), corpus.parts["spacy"])

        return summarise([self._kept(path, make, True)] * self.seeds, self.cased)
