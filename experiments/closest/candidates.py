"""What `closest` chooses from: a sample's headline and sentences, each cut and with its clues."""

import math
import re
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data import Corpus, Text
from experiments.closest import matching
from experiments.closest.passages import Breaks, prose, whole_sentences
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


# Each clue in words. Of "more|less", the first is for a candidate with more of it than another.
_IN_WORDS = {
    "photo": "is more|less like the photo",
    "photo_word": "has a word that is more|less like the photo",
    "photo_nearby": "stands among sentences that are more|less like the photo",
    "photo_person": "agrees more|less with the photo on whether to name a person",
    "photo_length": "has a length that suits the photo more|less",
    "headline": "is|isn't the headline",
    "first": "is|isn't the story's first sentence",
    "place": "comes later|earlier in the story",
    "length": "is less|more like a caption in length",
    "capitals": "has a larger|smaller share of words with capitals",
    "person": "names somebody|nobody",
    "overlap": "has more|fewer of the words that a caption is likely to use",
    "in_headline": "has a larger|smaller share of its words in the headline",
}


def reasons(winner: Tensor, other: Tensor, weights: Tensor) -> list[str]:
    """In words, the three clues that add most to the winner's lead over the other, or fewer."""
    ahead = dict(zip(Clues._fields, (winner > other).tolist(), strict=True))
    gains = dict(zip(Clues._fields, ((winner - other) * weights).tolist(), strict=True))
    gains["place"] += gains.pop("place_squared")
    best = sorted((name for name in gains if gains[name] > 0), key=lambda name: -gains[name])
    choice = r"(\S+)\|(\S+)"
    return [re.sub(choice, r"\1" if ahead[name] else r"\2", _IN_WORDS[name]) for name in best[:3]]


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

    def __call__(
        self, index: int, seen: matching.Seen, only_prose: bool = False
    ) -> tuple[list[Text], Tensor]:
        """The texts, headline first, and their clues (texts, Clues), given the photo's `seen`."""
        title = self.corpus.text(index, "headline")
        sentences = whole_sentences(self.corpus.text(index, "article"), self.corpus.lexicon)
        if only_prose:  # before they are numbered, or a byline would count as the first sentence
            sentences = prose(sentences, self.corpus.lexicon)
        sentences = [self._cut(sentence) for sentence in sentences]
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
