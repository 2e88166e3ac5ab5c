"""The scores that both papers report: BLEU, METEOR, ROUGE-L, CIDEr, entity precision and recall.

Each compares generated captions with one or more references, over a whole corpus. Given the same
words from `normalise`, BLEU, ROUGE-L and CIDEr equal pycocoevalcap 1.2. CIDEr runs from 0 to 10,
and the others from 0 to 1. `score` multiplies all of them by 100, as the papers print them.

    1. Words and n-grams     4. ROUGE-L           7. All the scores together
    2. BLEU                  5. CIDEr             8. Confidence intervals
    3. METEOR                6. Named entities    9. The command line

    python metrics.py predictions.jsonl     # rows of {"caption": reference, "generation": ...}
    python metrics.py new.jsonl --against old.jsonl
"""

import json
import math
import re
from bisect import bisect
from collections import Counter, deque
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from support.base.aliases import Argv, Fields, Numbers
from support.base.flags import Parser
from support.base.messages import UserError, printable, progress, run_command, say
from support.base.spacing import plain
from support.base.spacy_pipelines import SPACY, NoSpacy, load_spacy
from support.base.stems import stem
from support.base.treebank import treebank_words
from support.reading.predictions import in_order_of, read_predictions, sides, warn_of_form

ORDERS = 4  # BLEU and CIDEr count n-grams of up to four words
# "coco" splits words as COCO's scorer does; "tell" counts entities as Transform and Tell does.
PROTOCOLS = ("ours", "coco", "tell")


# ---- 1. Words and n-grams --------------------------------------------------------------------


class Sentence(NamedTuple):
    """A caption with its n-grams counted once, for every metric to share."""

    words: list[str]
    ngrams: list[Counter[str]]  # ngrams[n - 1] counts those of n words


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
    Counter({'a dog': 2, 'dog a': 1})
    """
    caption = plain(caption)
    words = treebank_words(caption, cased) if protocol == "coco" else normalise(caption, cased)
    ngrams = []
    for n in range(1, ORDERS + 1):
        starts = range(len(words) - n + 1)
        ngrams.append(Counter(" ".join(words[i : i + n]) for i in starts))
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
    most = dict(references[0].ngrams[n - 1])  # Counter's `|` would take quadratic time here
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
    """The entities of each caption as printed: case and punctuation are the NER model's features.
    The style of quotation marks is none, so they are all made straight first."""
    docs = load_spacy(spacy).pipe((_straight(plain(text)) for text in captions), batch_size=128)
    docs = iter(progress(docs, "Finding entities", total=len(captions)))
    return [[(entity.text, entity.label_) for entity in doc.ents] for doc in docs]


def _straight(text: str) -> str:
    """O’Neill and O'Neill are one name."""
    return text.translate(str.maketrans("‘’“”", "''\"\""))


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
    each = iter(found)
    written = [next(each) for _ in generations]
    wanted = []
    for reference in references:  # several references want each entity as often as any one has it
        most: Counter[Mention] = Counter()
        for _ in _several(reference):
            most |= Counter(next(each))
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


def interval_over_seeds(ours: np.ndarray, theirs: np.ndarray, resampled: np.ndarray) -> Numbers:
    """The difference of two methods, from each one's score with every seed. Other seeds would
    change it as well as other samples, so this is Welch's 95% t-interval with both variances.
    Two seeds estimate their variance too poorly for it to cover 95%, so it needs three."""
    difference = float(ours.mean() - theirs.mean())
    if min(len(ours), len(theirs)) < 3:
        return {"difference": difference}
    of_seeds = np.array([scores.var(ddof=1) / len(scores) for scores in (ours, theirs)])
    variance = of_seeds.sum() + resampled.var()
    # A few seeds give their variance only roughly: few degrees of freedom, and a wide interval.
    welch_denominator = of_seeds[0] ** 2 / (len(ours) - 1) + of_seeds[1] ** 2 / (len(theirs) - 1)
    degrees_of_freedom = min(1000, variance**2 / welch_denominator) if welch_denominator else 1000
    t = np.quantile(abs(np.random.default_rng(0).standard_t(degrees_of_freedom, 200_000)), 0.95)
    margin = float(t * math.sqrt(variance))
    return {"difference": difference, "low": difference - margin, "high": difference + margin}


def compare(ours: Counts, theirs: Counts) -> dict[str, Numbers]:
    """Our scores minus theirs, on the same samples in the same order."""
    a, b = scores_of(ours), scores_of(theirs)
    draws_a, draws_b = bootstrap(ours), bootstrap(theirs)
    names = [name for name in SCORE_NAMES | ENTITY_SCORE_NAMES if name in a]
    return {name: interval(a[name] - b[name], draws_a[name] - draws_b[name]) for name in names}


# ---- 9. The command line ---------------------------------------------------------------------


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
        warn_of_form(sides(theirs)[1], f"generations of {args.against}")
    references, generations = sides(ours)
    warn_of_form([several[0] for several in references], "references")
    warn_of_form(generations, "generations")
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
