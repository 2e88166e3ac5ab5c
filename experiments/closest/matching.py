"""What a photo is about, as a vector that can be compared with a sentence's.

A ridge regression maps the pooled image features to the meaning of the photo's caption: its SIF
vector (GoodNews §4.2), as `directions` moves it. It also predicts whether the caption names a
person, and its length. That needs only a few thousand photos.
"""

import math
from collections.abc import Callable, Sequence
from heapq import nlargest
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import data
import goodnews
from data import Corpus, Indices, Text
from support.base.aliases import Numbers

_MOST = 50_000  # training samples that are fitted on
_FOLDS = 5
_CPU = torch.device("cpu")


class Match(NamedTuple):
    tf: Numbers  # of the commonest words; the SIF weight of any other is nearly 1
    centre: Tensor  # (D,)
    whitening: Tensor  # (D, D)
    weight: Tensor  # (C, D + 2), with C = 0 if there were no photos
    bias: Tensor  # (D + 2,)
    ignore_case: bool = False  # in `tf`, as in goodnews.Fitted

    def frequency(self, word: str) -> float:
        return self.tf.get(word.lower() if self.ignore_case else word, 0.0)


class Seen(NamedTuple):
    """What a photo says of its caption. The last two are in standard deviations from the usual."""

    meaning: Tensor  # (D,)
    person: float
    length: float


def _sif(text: Text, corpus: Corpus, frequency: Callable[[str], float]) -> Tensor:
    shares = torch.tensor([frequency(corpus.lexicon[word]) for word in text["word"]])
    return goodnews.weighted_average(corpus.glove(text), shares)


def directions(match: Match, vectors: Tensor) -> Tensor:
    """Word or sentence vectors (N, D), ready to be compared by a dot product."""
    centred = vectors - match.centre  # subtract the mean of the training captions
    whitened = centred @ match.whitening  # partly, so that the broad topic does not dominate
    return F.normalize(whitened)  # to length 1


def meanings(match: Match, texts: Sequence[Text], corpus: Corpus) -> Tensor:
    """(texts, D)."""
    return directions(match, torch.stack([_sif(text, corpus, match.frequency) for text in texts]))


def names_person(text: Text) -> bool:
    return data.TAGS.index("PERSON") + 1 in text["tag"]


def pooled(corpus: Corpus, indices: Indices, device: torch.device = _CPU) -> Tensor:
    """Each photo's mean feature: (samples, C). A ResNet's work is kept, so that it runs once."""
    kept = vars(corpus).setdefault("_pooled", {}) if corpus.features is None else {}
    photos = indices if corpus.image_of is None else corpus.image_of[indices]
    new = np.flatnonzero([photo not in kept for photo in photos])
    groups = [indices[new[first : first + 64]] for first in range(0, len(new), 64)]
    batches = data.Loader(corpus, data.no_text, device, with_images=True)(groups)
    means = (row for batch in batches for row in batch.image.mean(1).cpu())
    kept.update(zip(photos[new], means, strict=True))
    return torch.stack([kept[photo] for photo in photos])


def _seen(rows: Tensor) -> list[Seen]:
    return [Seen(F.normalize(row[:-2], dim=0), float(row[-2]), float(row[-1])) for row in rows]


def see(match: Match, corpus: Corpus, indices: Indices, device: torch.device = _CPU) -> list[Seen]:
    """For each sample's photo; all zeros where there is none."""
    rows = torch.zeros(len(indices), len(match.bias))
    has_photo = np.array([corpus.features is not None or corpus.photo(i) != "" for i in indices])
    if len(match.weight) and corpus.parts["resnet"] and has_photo.any():
        rows[has_photo] = pooled(corpus, indices[has_photo], device) @ match.weight + match.bias
    return _seen(rows)


def regions(match: Match, corpus: Corpus) -> Tensor:
    """(K, D): the match is linear, so it can be asked about each region of the first photo."""
    if not len(match.weight) or not corpus.parts["resnet"]:
        return torch.zeros(0, len(match.centre))
    [batch] = data.Loader(corpus, data.no_text, _CPU, with_images=True)([np.array([0])])
    each = (batch.image[0] @ match.weight + match.bias)[:, :-2]
    return each / each.mean(0).norm()


def _ridge(X: Tensor, Y: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """W = (ZᵀZ + λI)⁻¹ ZᵀY for the standardised Z of X, as a weight and bias for X itself."""
    mean = X.mean(0)
    deviation = X.std(0, correction=0).clamp(min=1e-6)
    Z = (X - mean) / deviation
    W = torch.linalg.solve(Z.T @ Z + penalty * torch.eye(len(mean)), Z.T @ Y) / deviation[:, None]
    return W, -mean @ W


def fit(corpus: Corpus, penalty: float, images: bool = True) -> tuple[Match, dict[int, Seen]]:
    """The regression, and its out-of-fold prediction for each training sample. The ranker trains on
    those predictions, so that it does not learn to over-trust the photo."""
    tf = dict(nlargest(2000, goodnews.word_frequencies(corpus).items(), key=lambda pair: pair[1]))
    D = corpus.vectors.shape[1]
    no_photos = torch.zeros(0, D + 2), torch.zeros(D + 2)
    match = Match(tf, torch.zeros(D), torch.eye(D), *no_photos, ignore_case=True)
    indices = corpus.split("train")[:_MOST]
    captions = [corpus.text(index, "caption") for index in indices]
    vectors = torch.stack([_sif(caption, corpus, match.frequency) for caption in captions])
    match = match._replace(centre=vectors.mean(0))
    if not images or not corpus.parts["resnet"] or len(indices) < _FOLDS:
        return match, {}
    variances, axes = torch.linalg.eigh(vectors.T.cov())
    floor = 0.1 * variances.mean() + 1e-9  # or noise would be blown up
    match = match._replace(whitening=axes * (variances + floor) ** -0.25)
    form = torch.tensor([[names_person(text), math.log(len(text))] for text in captions])
    form = (form - form.mean(0)) / form.std(0).clamp(min=1e-6)
    X = pooled(corpus, indices)
    Y = torch.cat([directions(match, vectors), form], 1)
    held_out: dict[int, Seen] = {}
    fold = torch.arange(len(X)) * _FOLDS // len(X)  # neighbours may share an article
    for k in range(_FOLDS):
        weight, bias = _ridge(X[fold != k], Y[fold != k], penalty)
        seen = _seen(X[fold == k] @ weight + bias)
        held_out.update(zip(indices[(fold == k).numpy()].tolist(), seen, strict=True))
    weight, bias = _ridge(X, Y, penalty)
    return match._replace(weight=weight, bias=bias), held_out
