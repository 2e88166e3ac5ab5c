"""Which words of an article its caption will have, and so how much of it a sentence holds.

A logistic regression on each word's clues gives the probability p that the caption has it. With r
the words' rarity and g a sentence's counts of them, its expected overlap with the caption is
Σ p r² / |g r| over its words. That is CIDEr's cosine of single words, but for the caption's norm.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import data
from data import Corpus, Text
from experiments.closest import matching
from metrics import FUNCTION_WORDS


class WordClues(NamedTuple):
    """Each has a number for each distinct word of a headline and its article."""

    photo: np.ndarray  # its cosine with what the match sees in the photo
    photo_person: np.ndarray  # if it is in a person's name, how much the photo calls for one
    photo_length: np.ndarray  # how long a caption the photo calls for
    mentions: np.ndarray  # on a log scale
    place: np.ndarray  # of the first, from 0 to under 1
    capital: np.ndarray
    name: np.ndarray
    person: np.ndarray
    rarity: np.ndarray
    bias: np.ndarray


class Words(NamedTuple):
    ids: np.ndarray  # (words,) in rising order, with one id for "Pier" and "pier"
    rarity: Tensor  # (words,)
    clues: Tensor  # (words, WordClues)


class Salience:
    """Its arrays have a row for each word of the corpus's lexicon."""

    def __init__(self, match: matching.Match, corpus: Corpus) -> None:
        lexicon = corpus.lexicon
        self.corpus = corpus
        self.directions = matching.directions(match, torch.tensor(corpus.vectors))
        self.capital = np.array([word[0].isupper() for word in lexicon])
        self.content = np.array([w.isalnum() and w.lower() not in FUNCTION_WORDS for w in lexicon])
        lowered = {word.lower(): i for i, word in enumerate(lexicon)}
        self._uncased = np.array([lowered[word.lower()] for word in lexicon])
        tf = np.array([match.frequency(word) for word in lexicon], np.float32)
        self._rarity = self.content * np.log1p(0.02 / (tf + 2e-5))  # from 0 to 7, much as an idf

    def words(self, index: int, seen: matching.Seen) -> Words:
        text = np.concatenate([self.corpus.text(index, part) for part in ("headline", "article")])
        uncased = self._uncased[text["word"]]
        ids, first, counts = np.unique(uncased, return_index=True, return_counts=True)
        word = text["word"][first]
        tag = text["tag"][first]
        person = tag == data.TAGS.index("PERSON") + 1
        clues = WordClues(
            photo=(self.directions[word.tolist()] @ seen.meaning).numpy(),
            photo_person=person * seen.person,
            photo_length=np.full(len(ids), seen.length),
            mentions=np.log(counts),
            place=first / len(text),
            capital=self.capital[word],
            name=tag > 0,
            person=person,
            rarity=self._rarity[word] / 7,
            bias=np.ones(len(ids)),
        )
        rows = np.stack(clues, 1, dtype=np.float32)
        return Words(ids, torch.from_numpy(self._rarity[word]), torch.from_numpy(rows))

    def counts(self, words: Words, text: Text) -> Tensor:
        """(words,): how often the text has each."""
        return torch.from_numpy((words.ids[:, None] == self._uncased[text["word"]]).sum(1))

    def overlaps(self, words: Words, texts: Sequence[Text], weights: Tensor) -> Tensor:
        """(texts,): each one's expected overlap with the caption."""
        p = (words.clues @ weights).sigmoid()
        g = torch.stack([self.counts(words, text) for text in texts])  # (texts, words)
        shared = ((g > 0) * p * words.rarity**2).sum(1)
        return shared / (g * words.rarity).norm(dim=1).clamp(min=1e-6)
