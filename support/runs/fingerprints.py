"""The fingerprints by which a checkpoint knows the samples that it was trained on."""

import numpy as np
import torch
from torch import Tensor

from data import Corpus, Indices
from support.base.digests import letters
from support.base.messages import progress, say
from support.reading.sameness import fingerprints, marks_of


def of_samples(corpus: Corpus, indices: Indices) -> np.ndarray:
    """A row of integers for each sample: the hash of its text before cleaning, which outlasts an
    edit to the cleaning, and then the three of `fingerprints`."""
    words = np.array([letters(word) for word in corpus.lexicon], object)
    records = [corpus.record(index) for index in indices]
    marks = [
        marks_of(record["caption"], "".join(words[corpus.text(index, "article")["word"]]))
        for index, record in zip(progress(indices, "Fingerprinting"), records, strict=True)
    ]
    pairs = zip(records, fingerprints(marks), strict=True)
    hashes = [key for one, own in pairs for key in (one.get("uncleaned", own[0]), *own)]
    return np.array([int(key[:15], 16) for key in hashes], np.int64).reshape(-1, 4)


def of_training_split(corpus: Corpus) -> Tensor:
    return torch.from_numpy(np.unique(of_samples(corpus, corpus.split("train"))))


def new_samples(corpus: Corpus, indices: Indices, trained_on: Tensor) -> Indices:
    """Those of these samples that have none of these fingerprints. A line counts the others."""
    is_known = np.isin(of_samples(corpus, indices), trained_on.numpy()).any(1)
    if is_known.any():
        say(f"{is_known.sum():,} of {len(indices):,} samples are left out: they were trained on.")
    return indices[~is_known]
