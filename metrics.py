"""The scores that both papers report: BLEU, METEOR, ROUGE-L, CIDEr, entity precision and recall.

Each compares generated captions with one or more references, over a whole corpus. Given the same
words from `normalise`, BLEU, ROUGE-L and CIDEr equal pycocoevalcap 1.2. CIDEr runs from 0 to 10,
and the others from 0 to 1. `score` multiplies all of them by 100, as the papers print them.

    1. Words and n-grams     5. CIDEr
    2. BLEU                  6. Named entities
    3. METEOR                7. All the scores together
    4. ROUGE-L               8. Confidence intervals

A first reader can stop there. The rest is helpers that all five files use. They are here because
this file must work alone, and needs most of them itself.

    9. METEOR's stemmer      12. Files       14. spaCy
    10. COCO's tokeniser     13. Tables      15. The command line
    11. Messages

    python metrics.py predictions.jsonl     # rows of {"caption": reference, "generation": ...}
    python metrics.py new.jsonl --against old.jsonl
"""

import argparse
import ast
import csv
import gzip
import hashlib
import importlib.metadata
import importlib.util
import io
import json
import math
import multiprocessing
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
import unicodedata
import urllib.request
import zlib
from bisect import bisect
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from http.client import HTTPException
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, TYPE_CHECKING, Any, NamedTuple, NoReturn

import charset_normalizer
import filelock
import numpy as np
from tqdm import tqdm

if TYPE_CHECKING:
    from spacy.language import Language

SPACY = "en_core_web_lg"  # the pipeline that finds entities, here and in data.py
ORDERS = 4  # BLEU and CIDEr count n-grams of up to four words
# "coco" splits words as COCO's scorer does; "tell" counts entities as Transform and Tell does.
PROTOCOLS = ("ours", "coco", "tell")

# Short names for types that all the files use.
Fields = dict[str, Any]  # values by name, as in a JSON object
TextFields = dict[str, str]
Numbers = dict[str, float]
StrPath = str | Path
Argv = Sequence[str] | None  # a command's arguments, or None for those that Python was given


# ---- 1. Words and n-grams --------------------------------------------------------------------


class Sentence(NamedTuple):
    """A caption with its n-grams counted once, for every metric to share."""

    words: list[str]
    ngrams: list[dict[str, int]]  # ngrams[n - 1] counts those of n words


Pair = tuple[Sentence, list[Sentence]]  # a generation and its references


def plain(caption: str) -> str:
    """A caption with single spaces, with é as one character, and no unpaired surrogates."""
    whole = caption.encode(errors="ignore").decode()
    return " ".join(unicodedata.normalize("NFC", whole).split())


def normalise(caption: str, cased: bool = False) -> list[str]:
    """Lower-case, delete punctuation, split on white space.

    >>> normalise("José’s well-earned win.")
    ['josés', 'wellearned', 'win']
    """
    return re.sub(r"[^\w\s]", "", caption if cased else caption.lower()).split()


def sentence(caption: str, cased: bool = False, protocol: str = "ours") -> Sentence:
    """
    >>> sentence("A dog, a dog").ngrams[1]
    {'a dog': 2, 'dog a': 1}
    """
    caption = plain(caption)
    words = treebank_words(caption, cased) if protocol == "coco" else normalise(caption, cased)
    ngrams = []
    for n in range(1, ORDERS + 1):
        counts: dict[str, int] = {}
        for i in range(len(words) - n + 1):
            gram = " ".join(words[i : i + n])
            counts[gram] = counts.get(gram, 0) + 1
        ngrams.append(counts)
    return Sentence(words, ngrams)


def pair_up(
    references: Sequence[str | Sequence[str]],
    generations: Sequence[str],
    cased: bool = False,
    protocol: str = "ours",
) -> list[Pair]:
    """Each generation with its references. Mind the order: the references are given first."""
    pairs = []
    for reference, generation in zip(references, generations, strict=True):
        several = [sentence(text, cased, protocol) for text in _several(reference)]
        pairs.append((sentence(generation, cased, protocol), several))
    return pairs


def _in_any(references: list[Sentence], n: int) -> dict[str, int]:
    """The references' n-grams, each as often as any one reference has it."""
    most = dict(references[0].ngrams[n - 1])
    for reference in references[1:]:
        for gram, count in reference.ngrams[n - 1].items():
            most[gram] = max(count, most.get(gram, 0))
    return most


def _several(reference: str | Sequence[str]) -> Sequence[str]:
    return [reference] if isinstance(reference, str) else reference


# ---- 2. BLEU (Papineni et al. 2002) ----------------------------------------------------------


def bleu_counts(pairs: Sequence[Pair]) -> list[int]:
    """Returns the generations' length c, the references' length r, and for each n the matched and
    then the generated n-grams. An n-gram matches at most as often as one reference has it."""
    found = [0] * ORDERS
    written = [0] * ORDERS
    c = r = 0
    for generation, references in pairs:
        length = len(generation.words)
        lengths = sorted(len(reference.words) for reference in references)
        c += length
        r += min(lengths, key=lambda other: abs(other - length))  # the closest, or the shorter
        for n, counts in enumerate(generation.ngrams, 1):
            allowed = _in_any(references, n)
            for gram in counts.keys() & allowed.keys():
                found[n - 1] += min(counts[gram], allowed[gram])
            written[n - 1] += sum(counts.values())
    return [c, r, *found, *written]


def bleu_score(counts: Sequence[int]) -> list[float]:
    """BLEU-N = BP · (p_1 ⋯ p_N)^(1/N), where p_n is the share of generated n-grams that were found
    and the brevity penalty BP = min(1, exp(1 - r/c)) compares total lengths."""
    c, r = counts[:2]
    found = counts[2:-ORDERS]
    written = counts[-ORDERS:]
    # The two small constants are pycocoevalcap's guard against dividing by zero.
    precisions = [(f + 1e-15) / (w + 1e-9) for f, w in zip(found, written, strict=True)]
    brevity = math.exp(min(0, 1 - (r + 1e-9) / (c + 1e-15)))
    return [brevity * math.prod(precisions[:n]) ** (1 / n) for n in range(1, ORDERS + 1)]


def bleu(pairs: Sequence[Pair]) -> list[float]:
    """BLEU-1 to BLEU-4, pooled over the corpus."""
    return bleu_score(bleu_counts(pairs))


# ---- 3. METEOR (Denkowski and Lavie 2014) ----------------------------------------------------

# Articles, pronouns, prepositions, conjunctions and auxiliaries.
FUNCTION_WORDS = frozenset(
    """a about after against all also an and any are as at be because been before being between
    both but by can could did do does during each for from had has have he her hers him his how i
    if in into is it its me more most my no nor not of off on onto or other our out over s she
    should so some such than that the their them then there these they this those through to under
    up upon us was we were what when where which while who whom whose why will with would you
    your""".split()
)


def align(generation: Sequence[str], reference: Sequence[str]) -> list[tuple[int, int]]:
    """Pair words with the same stem, each at most once: exact matches first, and among those the
    longest runs first, then the nearest, so that the pairs fall into few chunks."""
    places: dict[str, list[int]] = {}
    for j, word in enumerate(reference):
        places.setdefault(stem(word), []).append(j)
    possible = []
    for i, word in enumerate(generation):
        alike = places.get(stem(word), [])
        if len(alike) > 20:  # the nearest will do, or one word repeated would take quadratic time
            first = max(0, bisect(alike, i) - 10)
            alike = alike[first : first + 20]
        possible += [(i, j) for j in alike]
    before: dict[tuple[int, int], int] = {}  # the length of the run of matches up to a pair
    for i, j in possible:
        before[i, j] = before.get((i - 1, j - 1), 0) + 1
    after: dict[tuple[int, int], int] = {}  # and from it on
    for i, j in reversed(possible):
        after[i, j] = after.get((i + 1, j + 1), 0) + 1

    def priority(pair: tuple[int, int]) -> tuple[bool, int, int]:
        i, j = pair
        inexact = generation[i] != reference[j]
        run = before[pair] + after[pair]
        return inexact, -run, abs(i - j)

    partner: dict[int, int] = {}
    taken = set()
    for i, j in sorted(possible, key=priority):
        if i not in partner and j not in taken:
            partner[i] = j
            taken.add(j)
    return sorted(partner.items())


def meteor_counts(generation: list[str], reference: list[str]) -> list[float]:
    """Six numbers: the generation's weighted matches and length, the reference's, the chunks, and
    the matches. A chunk is a run of matches that are adjacent on both sides."""

    def weight(word: str) -> float:
        return 0.25 if word.lower() in FUNCTION_WORDS else 0.75  # 1 - δ and δ

    pairs = align(generation, reference)
    worth = {(i, j): 1.0 if generation[i] == reference[j] else 0.6 for i, j in pairs}
    found = sum(weight(generation[i]) * worth[i, j] for i, j in pairs)
    recalled = sum(weight(reference[j]) * worth[i, j] for i, j in pairs)
    written = sum(weight(word) for word in generation)
    wanted = sum(weight(word) for word in reference)
    chunks = sum((i - 1, j - 1) not in worth for i, j in pairs)  # pairs that follow no other
    if chunks == 1 and len(pairs) == len(generation) == len(reference):
        chunks = 0  # a perfect match pays no penalty
    return [found, written, recalled, wanted, chunks, len(pairs)]


def meteor_score(counts: Sequence[float]) -> float:
    found, written, recalled, wanted, chunks, matches = counts
    if not matches:
        return 0.0
    alpha = 0.85  # α, β and γ are METEOR 1.5's parameters for English
    beta = 0.2
    gamma = 0.6
    precision = found / written
    recall = recalled / wanted
    f_mean = precision * recall / (alpha * precision + (1 - alpha) * recall)
    return f_mean * (1 - gamma * math.pow(chunks / matches, beta))


def _best_meteor_counts(pair: Pair) -> list[float]:
    generation, references = pair
    return max((meteor_counts(generation.words, ref.words) for ref in references), key=meteor_score)


def meteor(pairs: Sequence[Pair]) -> float:
    """METEOR = PR / (αP + (1 - α)R) · (1 - γ (chunks / matches)^β), pooled over the corpus."""
    # Differs from the paper: no synonyms or paraphrases, so it reads lower than the Java scorer.
    best = map(_best_meteor_counts, pairs)
    return meteor_score([sum(column) for column in zip(*best, strict=True)])


# ---- 4. ROUGE-L (Lin 2004) -------------------------------------------------------------------


def longest_common_subsequence(a: Sequence[str], b: Sequence[str]) -> int:
    """After each word of a, row[j] is the length of the longest subsequence that the words so far
    have in common with b[:j].

    >>> longest_common_subsequence("a c e b".split(), "a b c d e".split())
    3
    """
    others = np.array(b, object)
    row = np.zeros(len(b) + 1, int)
    for word in a:
        if word in b:
            paired = row[:-1] + (others == word)  # one longer, where it can pair with b[j - 1]
            best = np.maximum(row[1:], paired)  # or this word goes unused
            row[1:] = np.maximum.accumulate(best)  # or the last words of b[:j] do
    return int(row[-1])


def rouge_l(pairs: Sequence[Pair], beta: float = 1.2) -> float:
    """The mean of (1 + β²)PR / (R + β²P), where P and R are the longest common subsequence's
    share of the generation and of the reference. With several references, each is the highest."""
    total = 0.0
    for generation, references in pairs:
        precision = recall = 0.0
        for reference in references:
            a = generation.words or [""]  # two blanks are equal
            b = reference.words or [""]
            common = longest_common_subsequence(a, b)
            precision = max(precision, common / len(a))
            recall = max(recall, common / len(b))
        if precision:
            total += (1 + beta**2) * precision * recall / (recall + beta**2 * precision)
    return total / len(pairs)


# ---- 5. CIDEr (Vedantam et al. 2015) ---------------------------------------------------------


class Idf(NamedTuple):
    """How rare each n-gram is. Most are in the references of one image or none, and share one
    weight."""

    common: list[Numbers]  # common[n - 1] has the n-grams in the references of two images or more
    rarest: float


def inverse_document_frequency(references: Sequence[list[Sentence]]) -> Idf:
    """idf(g) = log(images / images whose references have g)."""
    rarest = math.log(max(1, len(references)))
    common = []
    for n in range(1, ORDERS + 1):
        images = Counter(gram for several in references for gram in _in_any(several, n))
        common.append({gram: rarest - math.log(k) for gram, k in images.items() if k > 1})
    return Idf(common, rarest)


Vector = dict[str, float]  # a coordinate for each n-gram; those left out are 0


def tf_idf(caption: Sentence, n: int, idf: Idf) -> Vector:
    """Each of the caption's n-grams, with its count times its idf."""
    weights = idf.common[n - 1]
    counts = caption.ngrams[n - 1]
    return {gram: count * weights.get(gram, idf.rarest) for gram, count in counts.items()}


def norm(vector: Vector) -> float:
    return math.hypot(*vector.values())


def clipped_cosine(g: Vector, r: Vector) -> float:
    """min(g, r) · r / (|g| |r|). The min is CIDEr-D's: repeating an n-gram earns nothing."""
    dot = sum(min(g[gram], r[gram]) * r[gram] for gram in g if gram in r)
    return dot / (norm(g) * norm(r)) if dot else 0.0


def cider_each(pairs: Sequence[Pair], sigma: float = 6.0, rarity: Idf | None = None) -> list[float]:
    """CIDEr-D for each pair: 10 × the mean, over n and references, of a cosine between tf-idf
    vectors of n-grams. A rare n-gram, such as a name, counts for most.

    A Gaussian penalises a difference in length. The idf is that of these pairs' references,
    unless `rarity` gives another.
    """
    idf = rarity or inverse_document_frequency([references for _, references in pairs])
    scores = []
    for generation, references in pairs:
        total = 0.0
        for reference in references:
            gap = len(generation.words) - len(reference.words)
            penalty = math.exp(-(gap**2) / (2 * sigma**2))
            for n in range(1, ORDERS + 1):
                g = tf_idf(generation, n, idf)
                r = tf_idf(reference, n, idf)
                total += penalty * clipped_cosine(g, r)
        scores.append(10 * total / (ORDERS * len(references)))
    return scores


def cider(pairs: Sequence[Pair]) -> float:
    return sum(cider_each(pairs)) / max(1, len(pairs))


# ---- 6. Named entities (GoodNews §5.2) -------------------------------------------------------

Mention = tuple[str, str]  # an entity's text and its tag


def find_entities(captions: Sequence[str], spacy: str = SPACY) -> list[list[Mention]]:
    """The entities of each caption as printed: case and punctuation are the recogniser's clues."""
    docs = load_spacy(spacy).pipe(map(plain, captions), batch_size=128)
    docs = iter(progress(docs, "Finding entities", total=len(captions)))
    return [[(entity.text, entity.label_) for entity in doc.ents] for doc in docs]


def _straight(name: str) -> str:
    """O’Neill and O'Neill are one name."""
    return name.replace("’", "'").replace("‘", "'")


def _telling_tokens(name: str) -> set[str]:
    """A name's tokens, without stop words. Capitals tell "US" from the stop word "us"."""
    name = re.sub(r"'s\b", "", _straight(name))
    tokens = re.findall(r"\w+(?:[.,']\w+)*", name)  # U.S. is one token
    return {t for t in tokens if t.lower() not in FUNCTION_WORDS or (t.isupper() and len(t) > 1)}


def match_entities(generated: Sequence[str], wanted: Sequence[str], partial: bool) -> set[int]:
    """Which reference entities are matched. Exact: the same characters. Partial: also a shared
    token that is no stop word. An entity has one partner, so repeating a name earns nothing."""

    def keys(name: str) -> list[str]:
        """Two names are alike if they share one of these."""
        return [_straight(name), *(sorted(_telling_tokens(name)) if partial else ())]

    having: dict[str, list[int]] = {}  # the reference entities with each key
    for j, name in enumerate(wanted):
        for key in keys(name):
            having.setdefault(key, []).append(j)
    keys_of = [keys(name) for name in generated]
    partner: dict[int, int] = {}  # reference entity -> generated entity

    def place(newcomer: int) -> None:
        """Find it a partner, moving earlier entities to others if need be."""
        queue: deque[tuple[int, dict[int, int]]] = deque([(newcomer, {})])
        tried = set()
        while queue:
            i, moves = queue.popleft()  # i must go elsewhere if these moves are made
            for key in keys_of[i]:
                if key in tried:
                    continue
                tried.add(key)
                for j in having.get(key, []):
                    if j not in partner:
                        return partner.update(moves | {j: i})
                    queue.append((partner[j], moves | {j: i}))

    for i in range(len(generated)):
        place(i)
    return set(partner)


Ratios = dict[str, tuple[int, int]]  # for each score, its numerator and its denominator


def entity_counts(
    reference: Sequence[Mention], generation: Sequence[Mention], protocol: str = "ours"
) -> Ratios:
    """One sample's part in each entity score, and in the exact recall of each tag."""
    wanted = [text for text, _ in reference]
    written = [text for text, _ in generation]
    recalled = match_entities(written, wanted, partial=False)
    right = len(recalled)
    if protocol == "tell":  # Transform and Tell compares the tags too, and counts every repeat
        recalled = {j for j, mention in enumerate(reference) if mention in generation}
        right = sum(mention in reference for mention in generation)
    partly_right = len(match_entities(written, wanted, partial=True))
    counts = {
        "ne_precision": (right, len(written)),
        "ne_recall": (len(recalled), len(wanted)),
        "ne_partial_precision": (partly_right, len(written)),
        "ne_partial_recall": (partly_right, len(wanted)),
    }
    recalled_tags = Counter(reference[j][1] for j in recalled)
    wanted_tags = Counter(tag for _, tag in reference)
    return counts | {tag: (recalled_tags[tag], count) for tag, count in wanted_tags.items()}


Mentions = Sequence[Sequence[Mention]]  # those of each sample


def entity_scores(references: Mentions, generations: Mentions, protocol: str = "ours") -> Fields:
    """Precision and recall × 100, pooled over the corpus."""
    parts: Counter[str] = Counter()
    wholes: Counter[str] = Counter()
    for reference, generation in zip(references, generations, strict=True):
        for name, (part, whole) in entity_counts(reference, generation, protocol).items():
            parts[name] += part
            wholes[name] += whole
    shares = {name: 100 * parts[name] / max(1, wholes[name]) for name in wholes}
    tags = [name for name, _ in wholes.most_common() if not name.startswith("ne_")]
    scores: Fields = {name: shares[name] for name in shares if name not in tags}
    scores["ne_recall_by_tag"] = {tag: shares[tag] for tag in tags}
    scores["ne_count_by_tag"] = {tag: wholes[tag] for tag in tags}
    return scores


# ---- 7. All the scores together --------------------------------------------------------------

References = Sequence[str | Sequence[str]]  # one for each sample, or several


def _check(references: Any, generations: Any, protocol: str) -> None:
    if protocol not in PROTOCOLS:
        raise ValueError(f"The protocol is {protocol!r}. Choose from {', '.join(PROTOCOLS)}.")
    # Python would go through a dict's keys or a text's letters as if they were captions.
    wrong = any(isinstance(x, str | bytes | Mapping | Set) for x in (references, generations))
    if wrong or any(isinstance(reference, Mapping) for reference in references):
        raise TypeError(
            "Give a list of references and a list of generations, in one order. "
            "For COCO's dicts: [refs[i] for i in refs], [gens[i][0] for i in refs]."
        )
    if not len(references):
        raise ValueError("There are no captions to score.")
    for number, texts in enumerate(map(_several, references)):
        if not len(texts) or not all(text.strip() for text in texts):
            raise ValueError(f"Reference {number} is blank. Fill it in, or remove that pair.")
        if len(texts) > 2 and all(len(text.split()) < 2 for text in texts):
            raise ValueError(f"Reference {number} is a list of words. Join them into one text.")


def mentions_of(
    references: References, generations: Sequence[str], spacy: str | None
) -> tuple[Mentions, Mentions] | None:
    """The entities that are wanted and those that were written, or None without spaCy."""
    if not spacy:
        return None
    texts = [text for reference in references for text in _several(reference)]
    try:
        found = find_entities([*generations, *texts], spacy)
    except NoSpacy as error:
        say(f"Entity scores are left out: {error}")
        return None
    each = ([(_straight(text), tag) for text, tag in one] for one in found)
    written = [next(each) for _ in generations]
    wanted = []
    for reference in references:  # several references want each entity as often as any one has it
        most: Counter[Mention] = Counter()
        for _ in _several(reference):
            for mention, count in Counter(next(each)).items():
                most[mention] = max(count, most[mention])
        wanted.append(list(most.elements()))
    return wanted, written


def score(
    references: References,
    generations: Sequence[str],
    cased: bool = False,
    spacy: str | None = SPACY,
    protocol: str = "ours",
) -> Fields:
    """Every score × 100. Entity scores are left out if `spacy` is None or cannot be loaded."""
    _check(references, generations, protocol)
    pairs = pair_up(references, generations, cased, protocol)
    if len(pairs) == 1:
        say("CIDEr of a single pair is 0: each n-gram is in every reference, so its idf is 0.")
    fractions = {f"bleu{n}": value for n, value in enumerate(bleu(pairs), 1)}
    fractions |= {"meteor": meteor(pairs), "rouge_l": rouge_l(pairs), "cider": cider(pairs)}
    scores = {"n": len(pairs)} | {name: 100 * value for name, value in fractions.items()}
    if mentions := mentions_of(references, generations, spacy):
        scores |= entity_scores(*mentions, protocol)
    return scores


SCORE_NAMES = {
    **{f"bleu{n}": f"BLEU-{n}" for n in range(1, ORDERS + 1)},
    "meteor": "METEOR",
    "rouge_l": "ROUGE-L",
    "cider": "CIDEr",
}
ENTITY_SCORE_NAMES = {
    "ne_precision": "precision",
    "ne_recall": "recall",
    "ne_partial_precision": "partial precision",
    "ne_partial_recall": "partial recall",
}


def format_scores(scores: Fields) -> str:
    lines = ["  ".join(f"{name} {scores[key]:.1f}" for key, name in SCORE_NAMES.items())]
    if "ne_recall" in scores:
        exact = "precision {ne_precision:.1f}, recall {ne_recall:.1f}"
        partial = "precision {ne_partial_precision:.1f}, recall {ne_partial_recall:.1f}"
        lines.append(f"Entities  exact: {exact}  partial: {partial}".format(**scores))
    if counts := scores.get("ne_count_by_tag"):
        recalls = scores["ne_recall_by_tag"]
        by_tag = [f"{tag} {recalls[tag]:.1f} (of {count:,})" for tag, count in counts.items()]
        lines.append("  ".join(["Recall by tag", *by_tag]))
    return "\n".join(lines)


# ---- 8. Confidence intervals: the paired bootstrap (Koehn 2004) ------------------------------
# Other test samples would give other scores. To see by how much, we draw as many samples as there
# are, with replacement, score those, and repeat.

Counts = dict[str, np.ndarray]  # for each score, a row of numbers for each sample, to be summed


def sample_counts(
    references: References,
    generations: Sequence[str],
    cased: bool = False,
    spacy: str | None = SPACY,
    protocol: str = "ours",
) -> Counts:
    """BLEU's and METEOR's rows are their counts. The others' are a numerator and a denominator.
    CIDEr keeps the idf of all the samples, whichever of them are drawn."""
    _check(references, generations, protocol)
    pairs = pair_up(references, generations, cased, protocol)
    rows: dict[str, Sequence[Sequence[float]]] = {
        "bleu": [bleu_counts([pair]) for pair in pairs],
        "meteor": [_best_meteor_counts(pair) for pair in pairs],
        "rouge_l": [(rouge_l([pair]), 1) for pair in pairs],
        "cider": [(value, 1) for value in cider_each(pairs)],
    }
    if mentions := mentions_of(references, generations, spacy):
        each = [entity_counts(*sample, protocol) for sample in zip(*mentions, strict=True)]
        for name in dict.fromkeys(name for counts in each for name in counts):
            rows[name] = [counts.get(name, (0, 0)) for counts in each]
    return {name: np.array(values, float) for name, values in rows.items()}


def scores_of(counts: Counts, chosen: np.ndarray | slice = slice(None)) -> Numbers:
    """Each score × 100, over the chosen samples."""
    totals = {name: rows[chosen].sum(0).tolist() for name, rows in counts.items()}
    scores = {f"bleu{n}": value for n, value in enumerate(bleu_score(totals.pop("bleu")), 1)}
    scores["meteor"] = meteor_score(totals.pop("meteor"))
    scores |= {name: part / max(1, whole) for name, (part, whole) in totals.items()}
    return {name: 100 * value for name, value in scores.items()}


def bootstrap(counts: Counts, resamples: int = 1000) -> dict[str, np.ndarray]:
    """Each score on every resample. The seed is fixed, so two systems get the same resamples, and
    their scores can be subtracted in pairs."""
    rng = np.random.default_rng(0)
    size = len(counts["bleu"])
    draws = [scores_of(counts, rng.integers(size, size=size)) for _ in range(resamples)]
    return {name: np.array([draw[name] for draw in draws]) for name in draws[0]}


def interval(difference: float, resampled: np.ndarray) -> Numbers:
    """A difference, with the range that holds 95% of its resampled values."""
    low, high = np.percentile(resampled, [2.5, 97.5]).tolist()
    return {"difference": difference, "low": low, "high": high}


def compare(ours: Counts, theirs: Counts) -> dict[str, Numbers]:
    """Our scores minus theirs, on the same samples in the same order."""
    a, b = scores_of(ours), scores_of(theirs)
    draws_a, draws_b = bootstrap(ours), bootstrap(theirs)
    names = [name for name in SCORE_NAMES | ENTITY_SCORE_NAMES if name in a]
    return {name: interval(a[name] - b[name], draws_a[name] - draws_b[name]) for name in names}


# ---- 9. METEOR's stemmer: Snowball English (Porter 2001) -------------------------------------


def _pairs(text: str) -> TextFields:
    return {old: new for old, _, new in (item.partition(">") for item in text.split())}


_IRREGULAR = _pairs(
    "skis>ski skies>sky dying>die lying>lie tying>tie idly>idl gently>gentl ugly>ugli early>earli "
    "only>onli singly>singl sky>sky news>news howe>howe atlas>atlas cosmos>cosmos bias>bias "
    "andes>andes"
)
_WHOLE = "inning outing canning herring earring proceed exceed succeed".split()
_STEP_2 = _pairs(
    "tional>tion enci>ence anci>ance abli>able entli>ent izer>ize ization>ize ational>ate "
    "ation>ate ator>ate alism>al aliti>al alli>al fulness>ful ousli>ous ousness>ous iveness>ive "
    "iviti>ive biliti>ble bli>ble ogi>og fulli>ful lessli>less li"
)
_STEP_3 = _pairs("tional>tion ational>ate alize>al icate>ic iciti>ic ical>ic ful ness ative")
_STEP_4 = _pairs("al ance ence er ic able ible ant ement ment ent ism ate iti ous ive ize ion")
_MUST_FOLLOW = {"ogi": "l", "li": "cdeghkmnrt", "ion": "st"}
_VOWEL = re.compile("[aeiouy]")
_SYLLABLE = re.compile("[aeiouy][^aeiouy]")
_SHORT_ENDING = re.compile("([^aeiouy][aeiouy][^aeiouywxY]|^[aeiouy][^aeiouy])$")


def _region(word: str, start: int) -> int:
    match = _SYLLABLE.search(word, start)
    return match.end() if match else len(word)


def _strip_inflection(word: str, r1: int) -> str:
    if match := re.search("eed(ly)?$", word):
        return word[: match.start()] + "ee" if match.start() >= r1 else word
    match = re.search("(ed|ing)(ly)?$", word)
    if not match or not _VOWEL.search(word, 0, match.start()):
        return word
    word = word[: match.start()]
    if re.search(r"([bdfgmnprt])\1$", word):
        return word[:-1]
    short = len(word) <= r1 and _SHORT_ENDING.search(word)
    return word + "e" if short or word.endswith(("at", "bl", "iz")) else word


@lru_cache(maxsize=200_000)
def stem(word: str) -> str:
    """Martin Porter's second algorithm, for a word without apostrophes.

    >>> stem("running"), stem("generously"), stem("ponies")
    ('run', 'generous', 'poni')
    """
    if len(word) <= 2 or word in _IRREGULAR:
        return _IRREGULAR.get(word, word)
    word = re.sub("(^|[aeiouy])y", r"\1Y", word)  # Y is y as a consonant
    prefix = re.match("gener|commun|arsen", word)
    r1 = prefix.end() if prefix else _region(word, 0)  # suffixes go only if they lie past r1 or r2
    r2 = _region(word, r1)
    if word.endswith("sses"):
        word = word[:-2]
    elif word.endswith(("ied", "ies")):
        word = word[:-2] if len(word) > 4 else word[:-1]
    elif re.search("[aeiouy].*[^us]s$", word):
        word = word[:-1]
    if word in _WHOLE:
        return word
    word = re.sub("(?<=.[^aeiouy])[yY]$", "i", _strip_inflection(word, r1))
    for rules, region in ((_STEP_2, r1), (_STEP_3, r1), (_STEP_4, r2)):
        if suffix := max(filter(word.endswith, rules), key=len, default=""):
            rest = word[: -len(suffix)]
            far_enough = len(rest) >= (r2 if suffix == "ative" else region)
            if far_enough and rest[-1] in _MUST_FOLLOW.get(suffix, rest[-1]):
                word = rest + rules[suffix]
    rest = word[:-1]
    silent_e = len(rest) >= r2 or (len(rest) >= r1 and not _SHORT_ENDING.search(rest))
    if (word.endswith("e") and silent_e) or (word.endswith("ll") and len(rest) >= r2):
        word = rest
    return word.replace("Y", "y")


# ---- 10. COCO's tokeniser, for `--protocol coco` ---------------------------------------------
# COCO's scorer runs Stanford's Java PTBTokenizer. docs/metrics.md says how closely this follows it.

_SPELLINGS = str.maketrans(
    {"’": "'", "‘": " ", "“": " ", "”": " ", "…": " ", "–": " ", "—": " ", "£": " # ", "€": " $ "}
)
_BRACKETS = dict(zip("()[]{}", "-lrb- -rrb- -lsb- -rsb- -lcb- -rcb-".split(), strict=True))
_ABBREVIATIONS = (
    "mr mrs ms dr prof st mt ft jr sr inc ltd co corp bros vs etc gen gov sen rep rev lt col sgt "
    "capt jan feb aug sept oct nov dec ph.d al hon mo reps"
)
_CLITIC = r"(?:n't|'(?:s|re|ve|ll|d|m))\b"
_WORD = r"(?:[dlo]'(?=\w\w))?(?:(?!n't\b)\w)+"
_TOKEN = re.compile(
    rf"""
      {_CLITIC} | 'n' | '\d0s | '\d\d(?=\s) | '(?:em|cause)\b
    | can(?=not\b) | (?:gon|wan)(?=na\b) | got(?=ta\b)
    | (?:{"|".join(map(re.escape, _ABBREVIATIONS.split()))})\. | (?:no|ca|fig)\.(?=\ ?\d)
    | (?:[a-z]\.)+(?!\w)(?:-\w+)*                # u.s.
    | [a-z]{{0,3}}\$ | [\#@][a-z]\w*
    | \d+(?:[.,:]\d+)+(?:[a-z]*(?:-\w+)+)?       # 3.5, 1,000-year-old
    | (?-i:[A-Z]+(?:[&+][A-Z]+)+)                # R&B
    | [a-z]\w*(?:[.!?][a-z]\w*)+                 # example.com
    | (?-i:[A-HJ-XZ])'[a-z]{{3,}} | [a-z]+[aeiouy]'[aeiou][a-z]*  # N'Golo, Shi'ite
    | {_WORD}(?:[-/]{_WORD})*
    | [?!]+ | \*+ | \S
    """,
    re.I | re.X,
)


def treebank_words(caption: str, cased: bool = False) -> list[str]:
    """Clitics come off, hyphens stay, and most punctuation is dropped.

    >>> treebank_words("José’s well-earned win (U.S. Open).")
    ['josé', "'s", 'well-earned', 'win', '-lrb-', 'u.s.', 'open', '-rrb-']
    """
    tokens = _TOKEN.findall(unicodedata.normalize("NFC", caption).translate(_SPELLINGS))
    kept = [_BRACKETS.get(token, token) for token in tokens if token not in set("\"'`.?!,:;-")]
    return kept if cased else [token.lower() for token in kept]


# ---- 11. Messages ----------------------------------------------------------------------------


class UserError(Exception):
    """A problem the user can mend. The message gives the file, the cause and the cure."""


def _is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def printable(text: object) -> str:
    """Users' text on one line, with nothing in it that a terminal would obey."""
    return re.sub("[\0-\x1f\x7f-\x9f\u2028\u2029]", lambda mark: ascii(mark[0])[1:-1], str(text))


def quoted(argument: object) -> str:
    """For a hint that the user may paste into a shell."""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([str(argument)])


def say(message: str) -> None:
    """Print a line of progress, once however many processes torchrun started."""
    if _is_first_process():
        tqdm.write("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


say_once = cache(say)


def progress(items: Iterable[Any] | None, label: str, **options: Any) -> "tqdm[Any]":
    """A bar with the time left. Short work shows none, and a log file gets few updates."""
    interval = 0.2 if sys.stderr.isatty() else 30
    quiet = not _is_first_process()
    return tqdm(items, label, leave=False, delay=1, mininterval=interval, disable=quiet, **options)


def run_command(command: Callable[[], object]) -> None:
    """Run a command. A failure that the user can mend gives one line, not a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a Windows pipe cannot encode every name
            stream.reconfigure(errors="backslashreplace")
    try:
        command()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has all it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        print("error:", printable(" ".join(str(error).splitlines())), file=sys.stderr)
        raise SystemExit(2) from None
    except (RuntimeError, MemoryError) as error:  # PyTorch's is a RuntimeError, on any device
        if not re.search("MemoryError|out of memory|DefaultCPUAllocator", repr(error)):
            raise
        print(
            "error: out of memory. Free some, and run the same command to go on. "
            "In training, a lower --batch-size or --beam needs less, and starts a new run.",
            file=sys.stderr,
        )
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        print("\nStopped. Run the same command to go on.", file=sys.stderr)
        raise SystemExit(130) from None


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **settings)

    def add_path(self, name: str, metavar: str, help: str = "", **more: Any) -> None:
        self.add_argument(name, type=Path, metavar=metavar, help=help, **more)

    def add_switch(self, name: str, help: str) -> None:
        self.add_argument(name, action="store_true", help=help)

    def add_json(self) -> None:
        self.add_switch("--json", help="print one JSON object")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def extra(module: str, packages: str, purpose: str) -> Any:
    """Import an optional package, or name it in one line."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(f"{purpose} needs an extra. Run `pip install {packages}`.") from None


# ---- 12. Files -------------------------------------------------------------------------------

MAX_UNZIPPED = 3 * 2**30  # bytes


class NotText(UserError):
    """A file cannot be read as text."""


def decode(content: bytes, name: object, unzipped: int = MAX_UNZIPPED) -> str:
    """UTF-8, UTF-16 or Windows-1252 text, gzipped or not. Every line end becomes \\n."""
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(unzipped + 1)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise NotText(f"{name} is a damaged gzip file ({error}). Copy it again.") from None
        if len(content) > unzipped:
            raise NotText(f"{name} holds over {unzipped >> 20:,} MB. Unzip it first.")
    # Without "ascii" in the list, the library may take valid UTF-8 for Windows-1252.
    encodings = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
    matches = charset_normalizer.from_bytes(
        content, threshold=0.1, cp_isolation=encodings, preemptive_behaviour=False
    )
    with suppress(UnicodeDecodeError):
        if (best := matches.best()) is not None:
            return re.sub(r"\r\n?", "\n", str(best).replace("\ufeff", ""))
    raise NotText(f"{name} is not a text file in one encoding. Save it as UTF-8 (a table as CSV).")


def read_bytes(path: Path) -> bytes:
    if path.is_dir() or not path.exists():
        problem = "is a folder, not a file" if path.is_dir() else "does not exist"
        raise UserError(f"{path} {problem}. Check the path.")
    return path.read_bytes()


def read_text(path: Path) -> str:
    return decode(read_bytes(path), path)


def rename(old: Path, new: Path) -> None:
    """Windows refuses to rename a file while a virus scanner has it open, so try a few times."""
    for pause in (0.05, 0.2, 1, 2):
        with suppress(PermissionError):
            return os.replace(old, new)
        time.sleep(pause)
    os.replace(old, new)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write under a temporary name and then rename, so that a crash leaves no half-written file.
    A symbolic link is followed, and a pipe is written to directly."""
    if path.exists() and not path.is_file():
        with open(path, "wb") as pipe:
            yield pipe
        return
    path = path.resolve()
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(temporary, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        rename(temporary, path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps it
        if not isinstance(cause, OSError):
            raise
        cure = "Free some space, or choose another place"
        raise UserError(f"Cannot write {path}: {cause.strerror}. {cure}.") from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def json_line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def is_taken(folder: Path) -> bool:
    """Whether this is anything but a new or an empty folder."""
    return folder.is_file() or any(folder.glob("*"))


def check_ours(path: Path, flag: str, mark: bytes) -> None:
    """A command may replace only a file of its own kind, which it knows by the pattern `mark`."""
    holds_something = path.is_file() and path.stat().st_size > 0
    if path.is_dir() or (holds_something and not re.search(mark, path.read_bytes())):
        raise UserError(f"{path} holds something else. Give {flag} another name.")


@contextmanager
def locked(target: Path, wait: bool = True) -> Iterator[None]:
    """Keep other processes away from `target`. The system frees the lock if this one dies."""
    target = target.resolve()
    lock = filelock.FileLock(target.with_name(f".{target.name}.lock"))
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        is_child = multiprocessing.current_process().name != "MainProcess"
        if is_child and not multiprocessing.parent_process():
            # A spawned worker is running its parent's script again, and the parent has the lock.
            raise SystemExit(1) from None
        if not wait:
            message = f"{target} is in use by another process. Wait, or change --out."
            raise UserError(message) from None
        say(f"Waiting for another process to finish with {target}")
        held = lock.acquire()
    with held:
        yield


def digest(*values: Any) -> str:
    """A short hash of anything that JSON can write."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def cache_folder(kind: str) -> Path:
    """Where `models` or `data` are kept, unless NEWS_CAPTIONING_MODELS or _DATA names a place."""
    default = Path.home() / ".cache" / "news-captioning" / kind
    return Path(os.environ.get(f"NEWS_CAPTIONING_{kind.upper()}") or default).resolve()


# ---- 13. Tables: the rows of a JSON Lines, JSON, CSV or TSV file -----------------------------

MAX_CAPTION = 5_000  # characters
MAX_RECORD = 16 * 2**20  # characters in one JSON Lines or CSV record
MAX_DEPTH = 100  # levels of JSON nesting
_HEADER_WITHIN = 50  # lines
# How R, pandas, databases and spreadsheets write a missing value.
_MISSING = r"N/?A|<NA>|NaN|nan|None|NULL|null|\\N|#(N/A|NAME\?|(DIV/0|REF|VALUE|NUM|NULL|SPILL)!)"
Fits = Callable[[list[str]], bool]  # whether a header has the columns that are needed


class Row(NamedTuple):
    where: str  # "line 7", for messages
    fields: Fields
    problem: str = ""  # why the row could not be read; it then has no fields
    key: str = ""  # its key, where the file is one JSON object of rows


@lru_cache(maxsize=1000)
def column(name: str) -> str:
    """'Article ID ' and 'articleId' both name the column article_id. MongoDB's _id stays itself."""
    name = re.sub(r"(?<=[a-z])(?=I[dD]$|Path$)", "_", name.strip())
    return name if name == "_id" else re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def listed(value: Any) -> Any:
    """The list of texts that a cell spells out, such as ['a', 'b'], or else the cell itself."""
    text = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
    if isinstance(value, str) and re.fullmatch(rf"\s*\[\s*(?:(?:{text})[,\s]*)*]\s*", value, re.S):
        with suppress(ValueError):
            return json.loads(value, strict=False)
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item) for item in re.findall(text, value, re.S)]
    return value


def _row(where: str, values: Any, key: str = "") -> Row:
    if not isinstance(values, dict):
        return Row(where, {}, "broken line", key)
    fields: Fields = {}
    for name, value in values.items():
        if column(name) in fields:
            return Row(where, {}, f"two keys that both mean '{column(name)}'", key)
        is_missing = isinstance(value, str) and re.fullmatch(_MISSING, value.strip())
        fields[column(name)] = "" if is_missing else value
    return Row(where, fields, key=key)


def _lines(text: str, path: Path) -> Iterator[str]:
    for number, line in enumerate(re.finditer(r".*\n|.+", text), 1):
        if len(line[0]) > MAX_RECORD:
            raise UserError(f"{path}, line {number} is over {MAX_RECORD >> 20} MB. Remove it.")
        yield line[0]


def _parse_json(text: str) -> Any:
    """Raises RecursionError if the value is nested too deep."""
    level = [value := json.loads(text, strict=False)]
    for _ in range(MAX_DEPTH + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return value
        level = [v for item in level for v in (item.values() if isinstance(item, dict) else item)]
    raise RecursionError


def _json_lines(text: str, path: Path) -> Iterator[Row]:
    for number, line in enumerate(_lines(text, path), 1):
        try:
            if line.strip():
                yield _row(f"line {number}", _parse_json(line))
        except RecursionError:
            yield Row(f"line {number}", {}, f"JSON nested over {MAX_DEPTH} deep")
        except ValueError:
            yield Row(f"line {number}", {}, "broken line")


def json_document(text: str, path: Path) -> Any:
    try:
        return _parse_json(text)
    except RecursionError:
        raise UserError(f"{path}: JSON nested over {MAX_DEPTH} deep. Flatten it.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Mend it there.") from None


def _records_in(document: Fields, path: Path, fits: Fits) -> list[Any] | None:
    """The list of records that a JSON object holds. None if each of its values is a record."""
    values = list(document.values())
    lists = [value for value in values if isinstance(value, list)]
    if fits([column(name) for name in document]):
        if len(lists) == len(values) and len(set(map(len, lists))) == 1:  # a list for each column
            return [dict(zip(document, row, strict=True)) for row in zip(*lists, strict=True)]
        if all(isinstance(cells, dict) for cells in values):  # pandas's default: by column
            keys = dict.fromkeys(key for cells in values for key in cells)
            return [{name: cells.get(key) for name, cells in document.items()} for key in keys]
        return [document]
    if isinstance(document.get("annotations"), list):  # COCO's
        return document["annotations"]
    if len(lists) == len(values) and set(document) - {"index"} == {"columns", "data"}:  # pandas's
        names = list(map(str, document["columns"]))
        rows = [row if isinstance(row, list) else [] for row in document["data"]]
        return [dict(zip(names, row, strict=False)) for row in rows]
    if len(lists) > 1:
        raise UserError(f"{path} is ambiguous: it has {len(lists)} lists of records. Keep one.")
    return lists[0] if lists else None


def _json_rows(document: Any, path: Path, fits: Fits) -> Iterator[Row]:
    records = _records_in(document, path, fits) if isinstance(document, dict) else document
    if isinstance(records, list):
        return (_row(f"item {number}", record) for number, record in enumerate(records, 1))
    if isinstance(document, dict):
        return (_row(f"key {key}", record, key) for key, record in document.items())
    raise UserError(f"{path} holds no records. Give a JSON list of objects.")


def _header(cells: Iterable[str], where: str, fits: Fits) -> list[str]:
    """The names of the columns, if these cells are the header. Otherwise an empty list."""
    names = [column(cell[:100]) for cell in islice(cells, 1000)]
    if not fits(names):
        return []
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{where} is ambiguous: two columns are called '{twice[0]}'. Rename one.")
    return names


def _no_header(path: Path, needed: str) -> UserError:
    return UserError(f"{path} has no header in its first {_HEADER_WITHIN} lines. {needed}")


Cells = tuple[int, list[str]]  # a row's number and its cells


def _rows_below(names: list[str], rows: Iterable[Cells], unit: str) -> Iterator[Row]:
    """Blank rows are passed over, and so is the header if it comes again."""
    for number, cells in rows:
        if not "".join(cells).strip() or [column(cell[:100]) for cell in cells] == names:
            continue
        if "".join(cells[len(names) :]).strip():
            yield Row(f"{unit} {number}", {}, "more cells than the header has")
        else:
            yield _row(f"{unit} {number}", dict(zip(names, cells, strict=False)))


def _is_several_rows(cells: list[str], width: int, delimiter: str) -> bool:
    """Whether two stray quotation marks have made one row out of several. Each of its lines then
    has as many delimiters as a row needs. A comma in a sentence or in a number does not count."""
    lines = "\0".join(cells).split("\n")
    separator = rf"""\0|{re.escape(delimiter)}(?![ "'”’)]|(?<=\d,)\d{{3}}(?!\d))"""
    counts = (len(re.findall(separator, line)) + 1 for line in lines)
    return width > 1 and all(count == width for count in counts)


def _split_cells(
    lines: list[str], first: int, width: int, delimiter: str, quoting: Any
) -> list[Cells]:
    """Raises csv.Error with the number of the line, if the quotation marks are not CSV's."""
    reader = csv.reader(
        lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True
    )
    rows = []
    number = first
    try:
        for cells in reader:
            if quoting == csv.QUOTE_NONE and len(cells) not in (0, width):
                raise csv.Error
            rows.append((number, cells))
            number = first + reader.line_num
    except csv.Error:
        raise csv.Error(number) from None
    tall = {number: cells for number, cells in rows if any("\n" in cell for cell in cells)}
    merged = [n for n, cells in tall.items() if _is_several_rows(cells, width, delimiter)]
    if len(merged) > len(tall) / 10:  # a rare one among many is an article with a typing slip
        raise csv.Error(merged[0])
    return rows


def _delimited(text: str, path: Path, fits: Fits, needed: str) -> Iterator[Row]:
    """CSV or TSV. A title may stand above the header."""
    csv.field_size_limit(MAX_RECORD)
    lines = list(_lines(text.replace("\0", ""), path))
    headers = (
        (number, delimiter, names)
        for number, line in enumerate(lines[:_HEADER_WITHIN], 1)
        for delimiter in ",;\t|"
        for cells in csv.reader([line], delimiter=delimiter)
        if (names := _header(cells, f"{path}, line {number}", fits))
    )
    if not (header := next(headers, None)):
        raise _no_header(path, needed)
    number, delimiter, names = header
    body = lines[number:]
    readings: list[tuple[list[str], int]] = [(body, csv.QUOTE_MINIMAL)]
    if '\\"' in text:  # Spark and R's write.table put a backslash before a quotation mark
        readings.append(([line.replace('\\"', '""') for line in body], csv.QUOTE_MINIMAL))
    if delimiter == "\t":  # TSV often quotes nothing
        readings.append((body, csv.QUOTE_NONE))
    failures = []
    for some, quoting in readings:
        try:
            rows = _split_cells(some, number + 1, len(names), delimiter, quoting)
            return _rows_below(names, rows, "line")
        except csv.Error as line:
            failures.append(str(line))
    raise UserError(
        f"{path}, line {failures[0]}: a quotation mark leaves it unclear where this row ends, or "
        f"the row is over {MAX_RECORD >> 20} MB. Double each mark that is text, or use JSON Lines."
    )


def _workbook(path: Path, fits: Fits, needed: str) -> Iterator[Row]:
    """The rows of the one sheet that has the columns."""
    from support.sheets import read_workbook

    found = {}
    for title, cells in read_workbook(path).items():
        rows = list(enumerate(cells, 1))
        for number, header in rows[:_HEADER_WITHIN]:
            if names := _header(header, f"{path}, row {number}", fits):
                found[title] = _rows_below(names, rows[number:], "row")
                break
    if len(found) > 1:
        titles = ", ".join(found)
        raise UserError(f"{path} is ambiguous: the sheets {titles} have records. Keep one.")
    if not found:
        raise _no_header(path, needed)
    return found.popitem()[1]


def _binary_rows(path: Path, fits: Fits, needed: str) -> Iterator[Row]:
    """Parquet or xlsx, each through an optional package."""
    from support.sheets import read_parquet

    is_parquet = path.suffix.lower() == ".parquet"
    package = "pyarrow" if is_parquet else "openpyxl"
    extra(package, package, f"Reading {path}")
    try:
        if is_parquet:
            yield from (_row(f"row {n}", row) for n, row in enumerate(read_parquet(path), 1))
        else:
            yield from _workbook(path, fits, needed)
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Save it again.") from None


def read_rows(path: Path, fits: Fits, needed: str) -> Iterator[Row]:
    """Each row of a table. `needed` tells the user which columns to give, if no header `fits`."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".parquet", ".xlsx") and path.is_file():
        return _binary_rows(path, fits, needed)
    text = read_text(path)
    if not text or text.isspace():
        raise UserError(f"{path} is empty. Check that it was copied whole.")
    if re.match(r"\s*{.*}[ \t]*\n\s*{", text):  # an object on each of the first two lines
        return _json_lines(text, path)
    if suffix in (".jsonl", ".ndjson") and not re.match(r"\s*(\[|{\s*\n)", text):
        return _json_lines(text, path)
    if suffix == ".json" or re.match(r"\s*({|\[\s*[{\]])", text):
        return _json_rows(json_document(text, path), path, fits)
    return _delimited(text, path, fits, needed)


# ---- 14. spaCy -------------------------------------------------------------------------------

_WHEEL = "https://github.com/explosion/spacy-models/releases/download/{0}/{0}-py3-none-any.whl"


class NoSpacy(UserError):
    """spaCy or its pipeline is not available. Work from a prepared folder goes on without it."""


def _fetch_spacy(name: str, folder: Path) -> None:
    """Unzip the wheel that `spacy download` takes, which needs no pip. If that cannot be reached,
    take the same pipeline from conda-forge."""
    say(f"Fetching spaCy's {name}")
    release = re.sub(r"(\d+\.\d+).*", rf"{name}-\1.0", importlib.metadata.version("spacy"))
    with TemporaryDirectory(dir=folder.parent) as scratch:
        unpacked = Path(scratch, "pipeline")
        try:
            wheel, _ = urllib.request.urlretrieve(_WHEEL.format(release), f"{scratch}/wheel.zip")
            shutil.unpack_archive(wheel, unpacked)
        except (OSError, HTTPException) as error:
            say(f"That failed ({error}). Trying conda-forge, if conda or mamba is installed.")
            create = f"create spacy-model-{name} -y --no-deps -c conda-forge -p".split()
            for tool in filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))):
                if subprocess.run([tool, *create, unpacked], capture_output=True).returncode == 0:
                    break
                shutil.rmtree(unpacked, ignore_errors=True)
        if any(unpacked.rglob("config.cfg")):
            rename(unpacked, folder)


def find_spacy(name: str) -> StrPath:
    """What spacy.load needs for this package name or folder."""
    if importlib.util.find_spec("spacy") is None:
        raise NoSpacy("spaCy is not installed. Run `pip install spacy`.")
    if (Path(name) / "config.cfg").is_file():
        return Path(name)
    if not name.isidentifier():
        raise NoSpacy(f"{name} is no spaCy pipeline. Give --spacy a package name or its folder.")
    if importlib.util.find_spec(name):
        return name
    folder = cache_folder("models") / name
    if not folder.exists():
        with locked(folder):
            if not folder.exists():  # another process may have fetched it meanwhile
                _fetch_spacy(name, folder)
    for config in folder.rglob("config.cfg"):
        return config.parent
    raise NoSpacy(
        f"spaCy's {name} is not installed. Run `python -m spacy download {name}` or "
        f"`conda install -c conda-forge spacy-model-{name}`, or give --spacy a folder."
    )


def _load_without(name: str, pipes: list[str]) -> "Language":
    place = find_spacy(name)
    import spacy
    from thinc.api import use_ops

    try:  # NumPy multiplies the matrices, as spaCy's own BLIS is slow on many newer processors
        with use_ops("numpy", use_blis=False):
            return spacy.load(place, exclude=pipes)
    except (OSError, ValueError, EOFError) as error:
        raise NoSpacy(f"Cannot load {place} ({error}). Delete it and fetch it again.") from None


@cache
def load_spacy(name: str = SPACY) -> "Language":
    """Only the entity recogniser and a sentence splitter: twice as fast as the whole pipeline."""
    nlp = _load_without(name, ["tok2vec", "tagger", "parser", "attribute_ruler", "lemmatizer"])
    if "senter" in nlp.disabled:
        nlp.enable_pipe("senter")
    elif not {"senter", "sentencizer"} & set(nlp.pipe_names):
        nlp.add_pipe("sentencizer", first=True)
    return nlp


@cache
def load_parser(name: str = SPACY) -> "Language":
    """The rest of the pipeline: parts of speech, lemmas and dependencies."""
    nlp = _load_without(name, ["ner", "senter"])
    if "parser" not in nlp.pipe_names:
        raise NoSpacy(f"{name} has no parser. Give --spacy a whole pipeline, such as {SPACY}.")
    return nlp


# ---- 15. The command line --------------------------------------------------------------------

Predictions = dict[str, tuple[list[str], str]]  # for each id, the references and the generation
_PICTURE_COLUMN = "(image|img|photo|picture|pic|file|coco)_?(id|name|file|filename|path|url)?|url"
_SPECIAL = r"<[/|]?\w+\|?>|\[(?:CLS|SEP|PAD|UNK|[BSE]OS)]|\b(?:start|end)seq\b"  # a model's tokens


def _first_cell(row: Row, columns: str) -> str:
    """The first value in a column whose name matches this pattern, or ''."""
    values = [value for name, value in row.fields.items() if re.fullmatch(columns, name)]
    given = [str(value).strip() for value in values if value not in (None, "")]
    return given[0].removesuffix(".0") if given else ""


def _id(row: Row) -> str:
    """In COCO's annotations, `id` is only that of one caption."""
    ids = (_first_cell(row, columns) for columns in ("image_id", "id", _PICTURE_COLUMN))
    return next(filter(None, ids), row.key)


def _texts(path: Path, row: Row, name: str, cure: str) -> list[str]:
    """A cell's text, or its list of texts. One bad row stops the scoring, as a score over only
    some of the rows would mislead."""
    where = f"{path}, {row.where}"
    if row.problem:
        raise UserError(f"{where}: {row.problem}. Mend or remove it.")
    value = listed(row.fields.get(name))
    texts: list[Any] = value if isinstance(value, list) else [value]
    spelt_out = re.compile(r"""(\[?{|c\()['"]""")  # a Python dict, or an R vector
    if not texts or not all(isinstance(text, str) and not spelt_out.match(text) for text in texts):
        raise UserError(f"{where} has no plain text in '{name}'. {cure}")
    if any(len(text) > MAX_CAPTION for text in texts):
        raise UserError(f"{where}: over {MAX_CAPTION:,} characters. Shorten it.")
    return texts


def _references(path: Path, row: Row, cure: str) -> list[str]:
    texts = _texts(path, row, "caption", cure)
    if not all(text.strip() for text in texts):
        raise UserError(f"{path}, {row.where}: a reference is blank. Fill it in, or remove it.")
    return texts


def _generation(path: Path, row: Row, name: str, cure: str) -> str:
    generation, *others = _texts(path, row, name, cure)
    if others:
        raise UserError(f"{path}, {row.where}: '{name}' is a list. Give one text.")
    return generation


def _from_one_file(path: Path) -> Predictions:
    """Rows with one id, or with one photo and one generation, are one sample with several
    references. A row with neither is known by its number."""
    cure = "Give the columns caption and generation, or with COCO's two files give --references."
    samples: Predictions = {}
    first_id: dict[tuple[str, str], str] = {}  # of each photo with its generation
    rows = read_rows(path, lambda names: {"caption", "generation"} <= set(names), cure)
    for number, row in enumerate(rows, 1):
        references = _references(path, row, cure)
        generation = _generation(path, row, "generation", cure)
        key = _id(row) or f"row {number}"
        if photo := _first_cell(row, _PICTURE_COLUMN):
            key = first_id.setdefault((photo, generation), key)
        earlier, first = samples.setdefault(key, ([], generation))
        if generation != first:
            raise UserError(
                f"{path}, {row.where}: '{key}' already has another generation. "
                "Give each sample an id of its own."
            )
        earlier.extend(references)
    return samples


def _from_two_files(path: Path, references: Path) -> Predictions:
    cure = "Give a row of image_id and caption for each caption, as in COCO's annotations."
    wanted: dict[str, list[str]] = {}
    for row in read_rows(references, lambda names: "caption" in names, cure):
        wanted.setdefault(_id(row), []).extend(_references(references, row, cure))
    samples: Predictions = {}
    for row in read_rows(path, lambda names: "caption" in names or "generation" in names, cure):
        name = "generation" if "generation" in row.fields else "caption"
        sentences = [value for value in row.fields.values() if re.search(r"\w \w", str(value))]
        if name == "caption" and len(sentences) > 1:  # 'caption' may well be the reference
            raise UserError(f"{path} has several texts in a row. Name the model's 'generation'.")
        generation = _generation(path, row, name, cure)
        if not (key := _id(row)) or key not in wanted or key in samples:
            raise UserError(
                f"{path}, {row.where}: the id '{key}' is repeated, or is not in {references}. "
                "Give each generation one 'image_id' or 'id' of that file."
            )
        samples[key] = wanted[key], generation
    if len(samples) < len(wanted):
        say(f"Scoring the {len(samples):,} of the {len(wanted):,} images that have a generation.")
    return samples


def read_predictions(path: Path, references: Path | None = None) -> Predictions:
    samples = _from_two_files(path, references) if references else _from_one_file(path)
    if not samples:
        raise UserError(f"{path} has no rows. Give one for each caption.")
    return samples


def sides(samples: Predictions) -> tuple[list[list[str]], list[str]]:
    """The references and the generations, as `score` takes them."""
    return [wanted for wanted, _ in samples.values()], [text for _, text in samples.values()]


def in_order_of(ours: Predictions, theirs: Predictions, name: object) -> Predictions:
    """Their samples in our order. Both must have the same ids, with the same references."""
    if unmatched := sorted(ours.keys() ^ theirs.keys()):
        raise UserError(
            f"{name} has other ids: {len(unmatched):,} are on one side only, such as "
            f"'{unmatched[0]}'. Compare two outputs for the same samples."
        )
    for key, (references, _) in ours.items():
        if sorted(map(plain, references)) != sorted(map(plain, theirs[key][0])):
            raise UserError(f"{name} has another reference for '{key}'. Give both the same ones.")
    return {key: theirs[key] for key in ours}


def _warn_of_form(texts: Sequence[str], side: str) -> None:
    """Other systems often print tokens, or lower case. The text is scored as it is given."""
    apart = sum(bool(re.search(r"\w ([.,]( |$)|['’]s\b|n['’]t\b)", text)) for text in texts)
    if apart > len(texts) / 3:
        say(f"Warning: the {side} look tokenised, which changes scores. Give them as printed.")
    if marks := sorted(set(re.findall(_SPECIAL, " ".join(texts)))):
        say(f"Warning: {', '.join(marks[:9])} in the {side} count as words. Remove them.")
    if sum(text.islower() for text in texts) > len(texts) / 2:
        say(f"Warning: the {side} are in lower case, and entities are found by their capitals.")


def format_differences(differences: dict[str, Numbers]) -> str:
    names = SCORE_NAMES | ENTITY_SCORE_NAMES
    row = "{name:<18}{difference:+8.1f}   {low:+.1f} to {high:+.1f}"
    rows = [row.format(name=names[key], **values) for key, values in differences.items()]
    note = "An interval that has 0 in it does not show a difference."
    return "\n".join([f"{'':<16}difference   95% interval", *rows, note])


def main(argv: Argv = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_path("file", "FILE", help="a table of 'caption' and 'generation'")
    parser.add_path("--against", "OTHER", help="also give FILE's scores minus this file's")
    parser.add_path("--references", "FILE", help="in a file of their own, as COCO has them")
    parser.add_argument("--protocol", choices=PROTOCOLS, default="ours", help="see docs/metrics.md")
    parser.add_switch("--cased", help="keep the case, as GoodNews does")
    parser.add_argument("--spacy", default=SPACY, help="(default: %(default)s)")
    parser.add_json()
    args = parser.parse_args(argv)
    options = args.cased, args.spacy, args.protocol
    ours = read_predictions(args.file, args.references)
    theirs = ours
    if args.against:
        theirs = in_order_of(ours, read_predictions(args.against, args.references), args.against)
        _warn_of_form(sides(theirs)[1], f"generations of {args.against}")
    references, generations = sides(ours)
    _warn_of_form([several[0] for several in references], "references")
    _warn_of_form(generations, "generations")
    try:
        scores = score(references, generations, *options)
    except ValueError as error:
        raise UserError(f"{args.file}: {error}") from None
    text = format_scores(scores)
    if args.against:
        counts = [sample_counts(*sides(samples), *options) for samples in (ours, theirs)]
        scores["against"] = compare(*counts)
        text += f"\n\n{printable(args.file)} minus {printable(args.against)}\n"
        text += format_differences(scores["against"])
    print(json.dumps(scores) if args.json else text)


def command() -> None:
    run_command(main)


if __name__ == "__main__":
    command()
