"""What `closest` chooses from: a sample's headline and sentences, each cut and with its clues."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import data
from data import Corpus, Text
from experiments.closest import matching
from experiments.closest.passages import Breaks
from experiments.closest.salience import Salience


class Clues(NamedTuple):
    """The first three are cosines with what the match sees in the photo."""

    photo: float  # the whole candidate's
    photo_word: float  # its closest word's
    photo_nearby: float  # the candidates' before and after it
    photo_person: float  # if it names a person, how much the photo calls for one
    photo_length: float  # how much longer it is than a caption, times how long the photo calls for
    headline: bool
    first: bool
    place: float  # in the article, from 0 to under 1, on a log scale
    place_squared: float
    length: float  # how far it is from a caption's, on a log scale
    capitals: float  # the share of its words after the first that have one
    person: bool
    overlap: float  # that it can expect with the caption (salience.py), on a log scale
    in_headline: float  # the share of its content words that the headline has


class Candidates:
    def __init__(
        self, match: matching.Match, word_weights: Tensor, length: float, corpus: Corpus
    ) -> None:
        self.match = match
        self.word_weights = word_weights
        self.length = length  # a caption's, in tokens
        self.corpus = corpus
        self.salience = Salience(match, corpus)
        self._breaks = Breaks(corpus.lexicon)

    def _cut(self, sentence: Text) -> Text:
        """At the clause that leaves it nearest a caption's length."""
        ends = np.flatnonzero(self._breaks(sentence))[1:]
        end = ends[np.abs(ends - self.length).argmin()]
        return sentence if end >= len(sentence) - 1 else sentence[:end]

    def __call__(self, index: int, seen: matching.Seen) -> tuple[list[Text], Tensor]:
        """The texts, headline first, and their clues (texts, Clues), given the photo's `seen`."""
        title = self.corpus.text(index, "headline")
        article = self.corpus.text(index, "article")
        sentences = [self._cut(sentence) for sentence in data.sentences(article)]
        texts = [title, *sentences] if len(title) else sentences
        photo = (matching.meanings(self.match, texts, self.corpus) @ seen.meaning).numpy()
        around = np.pad(photo, 1, "edge")
        salience = self.salience
        overlaps = salience.overlaps(salience.words(index, seen), texts, self.word_weights)
        rows = []
        for i, text in enumerate(texts):
            number = i - (len(texts) - len(sentences))  # -1 for the headline
            place = math.log1p(max(0, number)) / math.log1p(len(sentences))
            content = text["word"][salience.content[text["word"]]].tolist() or text["word"].tolist()
            longer = math.log(len(text) / self.length)
            clues = Clues(
                photo=photo[i],
                photo_word=float((salience.directions[content] @ seen.meaning).max()),
                photo_nearby=(around[i] + around[i + 2]) / 2,
                photo_person=matching.names_person(text) * seen.person,
                photo_length=longer * seen.length,
                headline=number < 0,
                first=number == 0,
                place=place,
                place_squared=place**2,
                length=abs(longer),
                capitals=salience.capital[text["word"][1:]].sum() / len(text),
                person=matching.names_person(text),
                overlap=math.log(overlaps[i] + 0.02),
                in_headline=len(set(content) & set(title["word"])) / len(content) * (number >= 0),
            )
            rows.append(clues)
        return texts, torch.from_numpy(np.array(rows, np.float32))
