"""What a photo is about, as a vector that can be compared with a sentence's.

A ridge regression maps the pooled image features to the meaning of the photo's caption: its SIF
vector (GoodNews §4.2), less the captions' mean, at length 1. That needs only a few thousand photos.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import data
import goodnews
from support.app.batches import load_batches
from support.corpus.prepared import Corpus, Text

_MOST = 50_000  # training samples that are fitted on
_FOLDS = 5


class Match(NamedTuple):
    tf: dict[str, float]  # of the commonest words; the SIF weight of any other is nearly 1
    centre: Tensor  # (D,)
    weight: Tensor  # (C, D), with C = 0 if there were no photos
    bias: Tensor  # (D,)


def _sif(text: Text, corpus: Corpus, tf: dict[str, float]) -> Tensor:
    shares = torch.tensor([tf.get(corpus.lexicon[word], 0.0) for word in text["word"]])
    return goodnews.weighted_average(torch.from_numpy(corpus.vectors[text["word"]]), shares)


def meanings(match: Match, texts: Sequence[Text], corpus: Corpus) -> Tensor:
    """(texts, D)."""
    return F.normalize(torch.stack([_sif(text, corpus, match.tf) for text in texts]) - match.centre)


def _pooled(corpus: Corpus, indices: np.ndarray) -> Tensor:
    groups = np.array_split(indices, 1 + len(indices) // 64)
    batches = load_batches(corpus, groups, None, torch.device("cpu"))
    return torch.cat([batch.image.mean(1) for batch in batches])  # (samples, C)


def see(match: Match, corpus: Corpus, indices: np.ndarray) -> Tensor:
    """(samples, D): the meaning of each sample's photo, or zeros without photos."""
    if not len(match.weight) or not corpus.parts["resnet"]:
        return torch.zeros(len(indices), len(match.centre))
    return F.normalize(_pooled(corpus, indices) @ match.weight + match.bias)


def regions(match: Match, corpus: Corpus) -> Tensor:
    """(K, D): the match is linear, so it can be asked about each region of the first photo."""
    if not len(match.weight) or not corpus.parts["resnet"]:
        return torch.zeros(0, len(match.centre))
    [batch] = load_batches(corpus, [np.array([0])], None, torch.device("cpu"))
    each = batch.image[0] @ match.weight + match.bias
    return each / each.mean(0).norm()


def _ridge(X: Tensor, Y: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """W = (ZᵀZ + λI)⁻¹ ZᵀY for the standardised Z of X, as a weight and bias for X itself."""
    mean = X.mean(0)
    deviation = X.std(0, correction=0).clamp(min=1e-6)
    Z = (X - mean) / deviation
    W = torch.linalg.solve(Z.T @ Z + penalty * torch.eye(len(mean)), Z.T @ Y) / deviation[:, None]
    return W, -mean @ W


def fit(corpus: Corpus, penalty: float, images: bool = True) -> tuple[Match, dict[int, Tensor]]:
    """The match, and for each sample that it was fitted on, what a match fitted without that sample
    sees. It knows those photos too well, so whatever learns to weigh it must learn from these."""
    counts = data.count_words(corpus, "article")
    tf = {corpus.lexicon[i]: float(counts[i] / counts.sum()) for i in np.argsort(-counts)[:2000]}
    indices = corpus.split("train")[:_MOST]
    vectors = torch.stack([_sif(corpus.text(index, "caption"), corpus, tf) for index in indices])
    centre = vectors.mean(0)
    if not images or not corpus.parts["resnet"] or len(indices) < _FOLDS:
        return Match(tf, centre, torch.zeros(0, len(centre)), 0 * centre), {}
    X = _pooled(corpus, indices)
    Y = F.normalize(vectors - centre)
    held_out: dict[int, Tensor] = {}
    fold = torch.arange(len(X)) * _FOLDS // len(X)  # in runs, as neighbours share an article
    for k in range(_FOLDS):
        weight, bias = _ridge(X[fold != k], Y[fold != k], penalty)
        seen = F.normalize(X[fold == k] @ weight + bias)
        held_out.update(zip(indices[(fold == k).numpy()].tolist(), seen, strict=True))
    return Match(tf, centre, *_ridge(X, Y, penalty)), held_out
