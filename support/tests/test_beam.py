"""Beam search, on a toy model whose next word depends on the sample and on the whole prefix."""

import itertools
from functools import partial

import pytest
import torch

from support.decoding.beam import beam_search
from support.decoding.repeats import block_repeats

END, WORDS, LENGTH, SAMPLES = 0, 3, 4, 40
TABLE = torch.randn(SAMPLES, WORDS**LENGTH * 2, WORDS, generator=torch.Generator().manual_seed(0))
TABLE = (1.5 * TABLE).log_softmax(-1)


def search(seen=None, **options):
    def step(t, words, prefix, sample):
        prefix = prefix * WORDS + words  # the words so far, as one number
        if seen is not None:
            seen.append(len(words))
        return TABLE[sample, prefix], prefix

    start = torch.ones(SAMPLES, dtype=torch.long)
    return beam_search(
        step, start, start * 0, torch.arange(SAMPLES), end=END, max_length=LENGTH, **options
    )


def test_beam_1_equals_greedy():
    for sample, found in enumerate(search(beam=1)):
        prefix, words = 1, []
        while len(words) < LENGTH and (word := int(TABLE[sample, prefix].argmax())) != END:
            prefix, words = prefix * WORDS + word, [*words, word]
        assert found == words


EVERY = [list(c) for n in range(LENGTH + 1) for c in itertools.product((1, 2), repeat=n)]


def score(sample, words, penalty):
    prefix, total, written = 1, 0, [*words, END][:LENGTH]
    for word in written:
        prefix, total = prefix * WORDS + word, total + TABLE[sample, prefix, word]
    return total / len(written) ** penalty


@pytest.mark.parametrize("penalty", [0, 1])
def test_a_wide_beam_equals_exhaustive_search(penalty):
    expected = [max(EVERY, key=lambda words: score(s, words, penalty)) for s in range(SAMPLES)]
    assert search(beam=30, length_penalty=penalty) == expected != search(beam=1)


@pytest.mark.parametrize("n", [1, 2, 3])
def test_blocking_finds_the_best_caption_that_repeats_no_ngram_and_doubles_no_word(n):
    def repeats(words):
        grams = [tuple(words[i : i + n]) for i in range(len(words) - n + 1)]
        return len(set(grams)) < len(grams) or any(a == b for a, b in itertools.pairwise(words))

    block = partial(block_repeats, n=n)
    allowed = [words for words in EVERY if not repeats(words)]
    expected = [max(allowed, key=lambda words: score(s, words, 1)) for s in range(SAMPLES)]
    assert search(beam=30, block=block) == expected != search(beam=30)
    assert not any(map(repeats, search(beam=1, block=block)))


def test_reranking_finds_the_best_sum_of_both_scores():
    def rerank(sample, words):
        return -abs(sum(words) - sample % 7)

    expected = [
        max(EVERY, key=lambda words: score(s, words, 1) + rerank(s, words)) for s in range(SAMPLES)
    ]
    assert search(beam=30, rerank=rerank) == expected != search(beam=30)


def test_finished_samples_leave_the_batch():
    seen = []
    captions = search(seen)
    assert seen == [sum(len(caption) >= t for caption in captions) for t in range(LENGTH)]
