"""A corpus in figures: a line of summary, and Table 1 of both papers."""

import math
import os
from collections import Counter
from typing import Any

import numpy as np

from support.base.aliases import Fields, Numbers
from support.base.messages import printable, progress, say
from support.base.spacy_pipelines import NoSpacy, load_tagger

Corpus = Any  # data.Corpus
Indices = np.ndarray
TAGGED = 2000  # captions of each source, evenly spaced, whose parts of speech are counted
_PARTS_OF_SPEECH = {
    "nouns": ("NOUN",),
    "proper_nouns": ("PROPN",),
    "verbs": ("VERB", "AUX"),
    "adjectives": ("ADJ",),
    "pronouns": ("PRON",),
}


def _parts_of_speech(corpus: Corpus, indices: Indices) -> Numbers:
    captions = corpus.captions(indices[:: math.ceil(len(indices) / TAGGED)])
    try:
        docs = load_tagger(corpus.parts["spacy"]).pipe(captions)
    except NoSpacy as error:
        say(f"Parts of speech are left out: {error}")
        return {}
    counts = Counter(t.pos_ for doc in docs for t in doc if any(map(str.isalnum, t.text)))
    return {
        f"caption_{name}": 100 * sum(counts[tag] for tag in tags) / max(1, counts.total())
        for name, tags in _PARTS_OF_SPEECH.items()
    }


def _column(corpus: Corpus, indices: Indices) -> Fields:
    stats: Fields = {"samples": len(indices)}
    is_word = np.array([any(map(str.isalnum, word)) for word in corpus.lexicon])
    for field in ("caption", "article"):
        spans = np.unique(corpus.samples[field][indices], axis=0)
        totals = np.zeros(4)  # words, those in entities, sentences, those with an entity
        for start, end in progress(spans, f"Counting {field}s"):
            text = corpus.tokens[start:end]
            words = text[is_word[text["word"]]]
            sentence = np.cumsum(text["sentence"])
            named = len(np.unique(sentence[text["entity"]]))
            totals += np.array([len(words), np.count_nonzero(words["tag"]), sentence[-1], named])
        stats[f"{field}s"] = len(spans)
        stats[f"{field}_length"] = totals[0] / len(spans)
        stats[f"{field}_words_in_entities"] = 100 * totals[1] / max(1, totals[0])
        stats[f"{field}_sentences_with_entities"] = 100 * totals[3] / totals[2]
    found: Counter[bool] = Counter()  # this share bounds the recall of any insertion method
    for i in progress(indices, "Comparing entities"):
        names = {e.text for e in corpus.entities(i, "article")}
        wanted = corpus.entities(i, "caption")
        found.update(e.text in names for e in wanted)
    stats["caption_entities_in_article"] = 100 * found[True] / max(1, found.total())
    return stats | _parts_of_speech(corpus, indices)


def describe(corpus: Corpus) -> Fields:
    """The figures of the whole corpus and, if it has 2 to 8 sources, of each.
    Lengths are in words, and shares in percent."""
    stats = _column(corpus, np.arange(len(corpus.samples)))
    sources = corpus.sources()
    shown = sources if 2 <= len(sources) <= 8 else {}
    by_source = {name: _column(corpus, indices) for name, indices in shown.items()}
    return stats | {"splits": corpus.info["splits"], "sources": by_source}


def as_text(stats: Fields) -> str:
    sources = {printable(name) or "(none)": one for name, one in stats["sources"].items()}
    columns = {"all": stats} | sources
    width = max(10, 2 + max(map(len, columns)))
    lines = [" " * 36 + "".join(f"{name:>{width}}" for name in columns)]
    for key in [key for key in stats if key not in ("splits", "sources")]:
        whole = isinstance(stats[key], int)
        label = key.replace("_", " ") + ("" if whole else ", words" if "length" in key else ", %")
        cells = (f"{one[key]:>{width}{',' if whole else '.1f'}}" for one in columns.values())
        lines.append(f"{label:<36}{''.join(cells)}")
    return "\n".join(lines)


def summary(corpus: Any) -> str:
    splits = ", ".join(f"{count:,} {name}" for name, count in corpus.info["splits"].items())
    kind = "" if corpus.parts["resnet"] else " (text only)"
    text = f"{corpus.title}{kind}: {len(corpus.samples):,} samples ({splits})"
    if skipped := corpus.info["skipped"]:
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in skipped.items())
        text += f"\nSkipped {reasons}. Each is listed in {corpus.folder}{os.sep}skipped.jsonl"
    return text
