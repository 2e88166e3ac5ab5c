"""Scores of any selection of a split's samples, quickly enough for a bootstrap."""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from data import Caption, Indices
from metrics import (
    Fields,
    Mention,
    NoSpacy,
    Numbers,
    bleu_counts,
    bleu_score,
    cider_each,
    entity_scores,
    find_entities,
    meteor_counts,
    meteor_score,
    pair_up,
    rouge_l,
    say,
)

Sheet = Fields  # references and generations, and perhaps their entities and spice
_Mentions = list[list[Mention]]  # of each caption


@lru_cache(maxsize=2)  # every row has the same references
def _entities(captions: tuple[str, ...], spacy: str) -> _Mentions:
    return find_entities(captions, spacy)


def score_sheet(captions: list[Caption], spacy: str | None) -> Sheet:
    """All that scoring needs, in a form to keep: finding entities takes longer than the rest."""
    texts = tuple(c.reference for c in captions), tuple(c.caption for c in captions)
    sheet: Sheet = {"references": texts[0], "generations": texts[1]}
    try:
        return sheet | ({"entities": [_entities(some, spacy) for some in texts]} if spacy else {})
    except NoSpacy as error:
        say(f"Entity scores are left out: {error}")
        return sheet


def _entity_counts(references: _Mentions, generations: _Mentions) -> dict[str, np.ndarray]:
    """For each entity score, each sample's numerator and denominator."""
    tags = entity_scores(references, generations)["ne_recall_by_tag"]
    counts = defaultdict(list)
    for wanted, written in zip(references, generations, strict=True):
        scores = entity_scores([wanted], [written])
        by_tag = scores.pop("ne_recall_by_tag")
        for key, score in scores.items():
            whole = len(written if "precision" in key else wanted)
            counts[key].append((score * whole / 100, whole))
        for tag in tags:
            whole = sum(kind == tag for _, kind in wanted)
            counts[tag].append((by_tag.get(tag, 0) * whole / 100, whole))
    return {key: np.array(rows) for key, rows in counts.items()}


def scorer(sheet: Sheet, cased: bool, protocol: str = "ours") -> Callable[[np.ndarray], Numbers]:
    """Every score of any selection of the samples. CIDEr keeps the idf of the whole split."""
    pairs = pair_up(sheet["references"], sheet["generations"], cased, protocol)
    bleu = np.array([bleu_counts([pair]) for pair in pairs])
    meteor = np.array([meteor_counts(g.words, r.words) for g, [r] in pairs])
    each = {"rouge_l": [rouge_l([p]) for p in pairs], "cider": cider_each(pairs)}
    each |= {"spice_spacy": sheet["spice"]} if "spice" in sheet else {}
    ratios = {key: np.array([(x, 1) for x in values]) for key, values in each.items()}
    ratios |= _entity_counts(*sheet["entities"]) if "entities" in sheet else {}

    def scores(chosen: Indices) -> Numbers:
        orders = bleu_score(bleu[chosen].sum(0).tolist())
        result = {f"bleu{n}": value for n, value in enumerate(orders, 1)}
        result["meteor"] = meteor_score(meteor[chosen].sum(0).tolist())
        for key, rows in ratios.items():
            part, whole = rows[chosen].sum(0)
            result[key] = part / max(1, whole)
        return {key: 100 * float(value) for key, value in result.items()}

    return scores
