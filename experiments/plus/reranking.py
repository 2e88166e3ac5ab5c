"""The CIDEr that a caption can expect, by which plus.py chooses among its beam's captions.

Training makes a caption likely word by word, which says little about the words that CIDEr pays for
or about how long to go on. So a finished caption also scores the log of

    the cosine that it can expect with the reference × the mean of exp(-(l - length)² / 2·6²)

The first is salience.py's, over single words. The second is CIDEr's penalty for l words, averaged
over the lengths of training captions, stretched to the length that the photo calls for.
"""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

import metrics
from data import Corpus
from experiments.closest import matching
from experiments.closest.candidates import Candidates
from support.base.aliases import Numbers


class Expected(NamedTuple):
    """Of one sample's reference. Words are the article's, in lower case."""

    chance: Numbers  # p, that it has the word
    rarity: Numbers  # r
    lengths: np.ndarray  # that it may have, all as likely

    def _norm(self, counts: Mapping[str, float]) -> float:
        """|g r|, for the counts g."""
        return metrics.norm({word: g * self.rarity[word] for word, g in counts.items()})

    def cosine(self, words: list[str]) -> float:
        """Σ p r² / (|g r| |p r|) over the words, whose counts are g. It is at most 1."""
        counts = Counter(word.lower() for word in words if word.lower() in self.rarity)
        shared = sum(self.chance[word] * self.rarity[word] ** 2 for word in counts)
        return shared / (self._norm(counts) * self._norm(self.chance)) if shared else 0.0

    def log_cider(self, words: list[str]) -> float:
        length = sum(word[0].isalnum() for word in words)
        penalty = np.exp(-((length - self.lengths) ** 2) / (2 * 6**2)).mean()
        return math.log(max(self.cosine(words) * penalty, 1e-6))


def caption_lengths(corpus: Corpus) -> list[float]:
    """In words: 50 that are spread as the training captions' are."""
    captions = corpus.captions(corpus.split("train")[:50_000])
    lengths = [max(1, len(metrics.normalise(caption))) for caption in captions]
    return np.quantile(lengths, np.linspace(0.01, 0.99, 50)).tolist()


def expect(
    candidates: Candidates, index: int, seen: matching.Seen, lengths: list[float]
) -> Expected:
    words = candidates.salience.words(index, seen)
    spelt = [candidates.corpus.lexicon[number].lower() for number in words.ids]
    chances = (words.clues @ candidates.word_weights).sigmoid()
    stretch = math.exp(seen.length * np.log(lengths).std())
    return Expected(
        chance=dict(zip(spelt, chances.tolist(), strict=True)),
        rarity=dict(zip(spelt, words.rarity.tolist(), strict=True)),
        lengths=stretch * np.array(lengths),
    )
