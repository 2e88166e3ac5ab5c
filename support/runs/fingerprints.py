"""Fingerprints of samples, by which a checkpoint knows those that it was trained on.

A sample is a caption together with its article. Only letters and digits count, so spacing, case and
punctuation make no difference, and neither does the sample's place in its file.
"""

import numpy as np
import torch
from torch import Tensor

from data import Corpus, Indices
from support.base.digests import digest, letters
from support.base.messages import progress, say

_END = 60  # letters of an article's opening, and of its close


def _fingerprints(corpus: Corpus, indices: Indices) -> np.ndarray:
    """Four for each sample. The first is of its cleaned text, and the second of its text before
    cleaning. The others have only one end of the article, so they outlast an edit to the rest."""
    words = np.array([letters(word) for word in corpus.lexicon], object)
    rows = []
    for index in progress(indices, "Fingerprinting"):
        record = corpus.record(index)
        caption = letters(record["caption"])
        article = "".join(words[corpus.text(index, "article")["word"]])
        whole, *ends = (
            digest(caption, part) for part in (article, article[:_END], article[-_END:])
        )
        rows.append([int(key[:15], 16) for key in (whole, record.get("uncleaned", whole), *ends)])
    return np.array(rows, np.int64).reshape(-1, 4)


def of_training_split(corpus: Corpus) -> Tensor:
    """An end that a held-out sample has too tells nothing, as it may be an outlet's sign-off."""
    held_out = np.concatenate([corpus.split("val"), corpus.split("test")])
    every = _fingerprints(corpus, np.concatenate([held_out, corpus.split("train")]))
    others, own = np.split(every, [len(held_out)])
    return torch.from_numpy(np.union1d(own[:, :2], np.setdiff1d(own[:, 2:], others)))


def new_samples(corpus: Corpus, indices: Indices, trained_on: Tensor) -> Indices:
    """Those of these samples that have none of these fingerprints. A line counts the others."""
    is_known = np.isin(_fingerprints(corpus, indices), trained_on.numpy()).any(1)
    if is_known.any():
        say(
            f"{is_known.sum():,} of {len(indices):,} samples are left out, as they were trained on."
        )
    return indices[~is_known]
