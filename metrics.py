"""The scores that both papers report: BLEU, METEOR, ROUGE-L, CIDEr, entity precision and recall.

Each compares generated captions with one or more references, over a whole corpus. Given the same
words from `normalise`, BLEU, ROUGE-L and CIDEr equal pycocoevalcap 1.2. They and METEOR run from 0
to 1, CIDEr to 10. `score` gives all × 100, as the papers print them. SPICE is in experiments/.

This file needs no other, so it ends with the few helpers that all four files share.

    python metrics.py predictions.jsonl     # rows of {"caption": reference, "generation": ...}
"""

import argparse
import importlib.util
import io
import json
import math
import os
import re
import sys
import unicodedata
from bisect import bisect
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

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


class Sentence(NamedTuple):
    """A caption with its n-grams counted once, for every metric to share."""

    words: list[str]
    ngrams: list[dict[str, int]]  # ngrams[n - 1] counts those of n words


Pair = tuple[Sentence, list[Sentence]]  # a generation and its references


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
    counts = references[0].ngrams[n - 1]
    for reference in references[1:]:
        counts = Counter(counts) | Counter(reference.ngrams[n - 1])
    return counts


def _several(reference: str | Sequence[str]) -> Sequence[str]:
    return [reference] if isinstance(reference, str) else reference


# ---- BLEU (Papineni et al. 2002) ------------------------------------------------------------


def bleu_counts(pairs: Sequence[Pair]) -> list[int]:
    """The lengths c and r, then for each n the generated n-grams found, then those written. An
    n-gram is found no more often than one reference has it."""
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


# ---- METEOR (Denkowski and Lavie 2014) ------------------------------------------------------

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
    longest runs first, then the nearest, so that the pairs fall into few chunks. `stem`
    is near the end of this file."""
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
    """Weighted matches and length on each side, then the chunks and the plain matches."""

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
    alpha = 0.85  # METEOR 1.5's three, for English
    beta = 0.2
    gamma = 0.6
    precision = found / written
    recall = recalled / wanted
    f_mean = precision * recall / (alpha * precision + (1 - alpha) * recall)
    return f_mean * (1 - gamma * math.pow(chunks / matches, beta))


def meteor(pairs: Sequence[Pair]) -> float:
    """METEOR = PR / (αP + (1 - α)R) · (1 - γ (chunks / matches)^β), pooled over the corpus."""
    # Differs from the paper: no synonyms or paraphrases, so it reads lower than the Java scorer.
    best = [
        max((meteor_counts(generation.words, ref.words) for ref in references), key=meteor_score)
        for generation, references in pairs
    ]
    return meteor_score([sum(column) for column in zip(*best, strict=True)])


# ---- ROUGE-L (Lin 2004) ---------------------------------------------------------------------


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


# ---- CIDEr (Vedantam et al. 2015) -----------------------------------------------------------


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


# ---- Named entities (GoodNews §5.2) ---------------------------------------------------------

Mention = tuple[str, str]  # an entity's text and its tag


def find_entities(captions: Sequence[str], spacy: str = SPACY) -> list[list[Mention]]:
    """The entities of each caption as printed: case and punctuation are the recogniser's clues."""
    docs = load_spacy(spacy).pipe(captions, batch_size=128)
    docs = iter(progress(docs, "Finding entities", total=len(captions)))
    return [[(entity.text, entity.label_) for entity in doc.ents] for doc in docs]


def _straight(name: str) -> str:
    """O’Neill and O'Neill are one name."""
    return name.replace("’", "'").replace("‘", "'")


def _telling_tokens(name: str) -> set[str]:
    """A name's tokens, without stop words. "US" is none, although "us" is."""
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


def entity_scores(
    references: Sequence[Sequence[Mention]], generations: Sequence[Sequence[Mention]]
) -> Fields:
    """Precision and recall × 100, pooled over the corpus."""
    exact: Counter[str] = Counter()
    wanted: Counter[str] = Counter()
    partial = written = 0
    for reference, generation in zip(references, generations, strict=True):
        generated = [text for text, _ in generation]
        names = [text for text, _ in reference]
        tags = [tag for _, tag in reference]
        exact.update(tags[j] for j in match_entities(generated, names, partial=False))
        wanted.update(tags)
        partial += len(match_entities(generated, names, partial=True))
        written += len(generation)
    return {
        "ne_precision": 100 * exact.total() / max(1, written),
        "ne_recall": 100 * exact.total() / max(1, wanted.total()),
        "ne_partial_precision": 100 * partial / max(1, written),
        "ne_partial_recall": 100 * partial / max(1, wanted.total()),
        "ne_recall_by_tag": {tag: 100 * exact[tag] / count for tag, count in wanted.most_common()},
    }


def _entity_scores_of_tell(
    references: Sequence[Sequence[Mention]], generations: Sequence[Sequence[Mention]]
) -> Fields:
    """Transform and Tell's exact scores: a mention is right if the other caption has one with the
    same text and tag, however often it is repeated."""
    recalled: Counter[str] = Counter()
    wanted: Counter[str] = Counter()
    right = written = 0
    for reference, generation in zip(references, generations, strict=True):
        recalled.update(tag for text, tag in reference if (text, tag) in generation)
        wanted.update(tag for _, tag in reference)
        right += sum(mention in reference for mention in generation)
        written += len(generation)
    return {
        "ne_precision": 100 * right / max(1, written),
        "ne_recall": 100 * recalled.total() / max(1, wanted.total()),
        "ne_recall_by_tag": {tag: 100 * recalled[tag] / n for tag, n in wanted.most_common()},
    }


# ---- All together ---------------------------------------------------------------------------


def check_lists(references: Any, generations: Any) -> None:
    """Python would go through a dict's keys or a text's letters as if they were captions."""
    wrong = any(isinstance(x, str | bytes | Mapping | Set) for x in (references, generations))
    if wrong or any(isinstance(reference, Mapping) for reference in references):
        raise TypeError(
            "Give a list of references and a list of generations, in one order. "
            "For COCO's dicts: [refs[i] for i in refs], [gens[i][0] for i in refs]."
        )
    for number, reference in enumerate(references):
        texts = [reference] if isinstance(reference, str) else reference
        if not len(texts) or not all(text.strip() for text in texts):
            raise ValueError(f"Reference {number} is blank. Fill it in, or remove that pair.")


def score(
    references: Sequence[str | Sequence[str]],
    generations: Sequence[str],
    cased: bool = False,
    spacy: str | None = SPACY,
    protocol: str = "ours",
) -> Fields:
    """Every score × 100. Entity scores are left out if `spacy` is None or cannot be had."""
    if protocol not in PROTOCOLS:
        raise ValueError(f"The protocol is {protocol!r}. Choose from {', '.join(PROTOCOLS)}.")
    check_lists(references, generations)
    pairs = pair_up(references, generations, cased, protocol)
    if not pairs:
        raise ValueError("There are no captions to score.")
    if len(pairs) == 1:
        say("CIDEr of a single pair is 0: each n-gram is in every reference, so its idf is 0.")
    fractions = {f"bleu{n}": value for n, value in enumerate(bleu(pairs), 1)}
    fractions |= {"meteor": meteor(pairs), "rouge_l": rouge_l(pairs), "cider": cider(pairs)}
    scores = {"n": len(pairs)} | {name: 100 * value for name, value in fractions.items()}
    if not spacy:
        return scores
    try:
        texts = [text for reference in references for text in _several(reference)]
        found = find_entities([*generations, *texts], spacy)
    except NoSpacy as error:
        say(f"Entity scores are left out: {error}")
        return scores
    each = ([(_straight(text), tag) for text, tag in one] for one in found)
    written = [next(each) for _ in generations]
    wanted = []
    for reference in references:  # several references want each entity as often as any one has it
        mentions: Counter[Mention] = Counter()
        for _ in _several(reference):
            mentions |= Counter(next(each))
        wanted.append(list(mentions.elements()))
    scores |= entity_scores(wanted, written)
    if protocol == "tell":
        scores |= _entity_scores_of_tell(wanted, written)
    return scores


SCORE_NAMES = {
    **{f"bleu{n}": f"BLEU-{n}" for n in range(1, ORDERS + 1)},
    "meteor": "METEOR",
    "rouge_l": "ROUGE-L",
    "cider": "CIDEr",
}


def format_scores(scores: Fields) -> str:
    lines = ["  ".join(f"{name} {scores[key]:.1f}" for key, name in SCORE_NAMES.items())]
    if "ne_recall" in scores:
        exact = "precision {ne_precision:.1f}, recall {ne_recall:.1f}"
        partial = "precision {ne_partial_precision:.1f}, recall {ne_partial_recall:.1f}"
        lines.append(f"Entities  exact: {exact}  partial: {partial}".format(**scores))
    if scores.get("ne_recall_by_tag"):
        by_tag = [f"{tag} {recall:.1f}" for tag, recall in scores["ne_recall_by_tag"].items()]
        lines.append("  ".join(["Recall by tag", *by_tag]))
    return "\n".join(lines)


# ---- METEOR's stemmer: Snowball English (Porter 2001) ----------------------------------------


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


# ---- `--protocol coco`: words as COCO's scorer splits them -----------------------------------
# It runs Stanford's Java PTBTokenizer. docs/metrics.md says how closely this follows it.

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


# ---- What the four files share: messages, the way to support/, and spaCy ---------------------


class UserError(Exception):
    """A problem the user can mend. The message gives the file, the cause and the cure."""


def _is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def printable(text: object) -> str:
    """Users' text on one line, with nothing in it that a terminal would obey."""
    return re.sub("[\0-\x1f\x7f-\x9f\u2028\u2029]", lambda mark: ascii(mark[0])[1:-1], str(text))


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


def run_command(command: Callable[[], None]) -> None:
    """Run a command, turning what is no fault of the program into a line and an exit status."""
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
            "error: out of memory. Lower --batch-size (which starts a new run) or --beam. "
            "Or free some memory, and run the same command to go on.",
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

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print one JSON object")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def json_lines(path: Path) -> list[tuple[str, Fields]]:
    """Each object of a JSON Lines file, after its place in the file, such as 'line 3'."""
    rows = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            if line.strip():
                rows.append((f"line {number}", {**json.loads(line)}))
        except (ValueError, TypeError):
            raise UserError(
                f"{path}, line {number} is no JSON object in UTF-8. Other formats need support/."
            ) from None
    if not rows:
        raise UserError(f"{path} has no rows. Give one for each caption.")
    return rows


def from_support(module: str, needed_for: str = "") -> Any:
    """A module of the optional support/ folder. This is the four files' only way to it.
    Without that folder the result is None, or an error if it is `needed_for` something."""
    if Path(__file__).with_name("support").joinpath("released.py").exists():
        return importlib.import_module(f"support.{module}")
    if needed_for:
        raise UserError(f"{needed_for} needs support/. Copy that folder here from the project.")
    return None


def keep_old_names(module: str) -> None:
    """Let programs that were written for earlier releases go on using this module."""
    if released := from_support("released"):
        released.keep(module)


def cache_folder(kind: str) -> Path:
    """Where `models` or `data` are kept, unless NEWS_CAPTIONING_MODELS or _DATA names a place."""
    default = Path.home() / ".cache" / "news-captioning" / kind
    return Path(os.environ.get(f"NEWS_CAPTIONING_{kind.upper()}") or default).resolve()


class NoSpacy(UserError):
    """spaCy or its pipeline cannot be had here. Work from a prepared folder goes on without."""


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
    if downloads := from_support("corpus.pretrained"):
        downloads.fetch_spacy(name)  # into the cache, unless it is there
    for config in (cache_folder("models") / name).rglob("config.cfg"):
        return config.parent
    raise NoSpacy(
        f"spaCy's {name} is not installed. Run `python -m spacy download {name}` or "
        f"`conda install -c conda-forge spacy-model-{name}`, or give --spacy a folder."
    )


def load_spacy_without(name: str, pipes: list[str]) -> "Language":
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
    nlp = load_spacy_without(name, ["tok2vec", "tagger", "parser", "attribute_ruler", "lemmatizer"])
    if "senter" in nlp.disabled:
        nlp.enable_pipe("senter")
    elif not {"senter", "sentencizer"} & set(nlp.pipe_names):
        nlp.add_pipe("sentencizer", first=True)
    return nlp


# ---- The command line ------------------------------------------------------------------------


def _read_pairs(path: Path) -> tuple[list[str], list[str]]:
    """The references and the generations of a JSON Lines file."""
    rows = json_lines(path)
    for where, row in rows:
        reference = row.get("caption")
        has_reference = isinstance(reference, str) and reference.strip()
        if not has_reference or not isinstance(row.get("generation"), str):
            raise UserError(f"{path}, {where}: give 'caption' and 'generation', each as one text.")
    ids = [str(row.get("id", where)) for where, row in rows]
    if len(set(ids)) < len(ids):
        raise UserError(f"{path} repeats an id. Several references for one sample need support/.")
    return [row["caption"] for _, row in rows], [row["generation"] for _, row in rows]


def main(argv: Argv = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_path("file", "FILE", "a table of 'caption' and 'generation'")
    parser.add_path("--references", "FILE", "apart, as COCO has them")
    parser.add_argument("--protocol", choices=PROTOCOLS, default="ours", help="see docs/metrics.md")
    parser.add_argument("--cased", action="store_true", help="keep the case, as GoodNews does")
    parser.add_argument("--spacy", default=SPACY, help="(default: %(default)s)")
    parser.add_json()
    args = parser.parse_args(argv)
    if reader := from_support("corpus.predictions", "--references" if args.references else ""):
        references, generations = reader.read_predictions(args.file, args.references)
        reader.warn_of_form(references, generations)
    else:
        references, generations = _read_pairs(args.file)
    scores = score(references, generations, args.cased, args.spacy, args.protocol)
    print(json.dumps(scores) if args.json else format_scores(scores))


def _command() -> None:
    run_command(main)


if __name__ == "__main__":
    sys.modules["metrics"] = sys.modules[__name__]  # so that support/ raises this file's UserError
    _command()
else:
    keep_old_names(__name__)
