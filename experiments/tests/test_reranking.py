"""The CIDEr that a caption can expect."""

import math

import numpy as np
import pytest

from experiments import closest
from experiments.closest import matching
from experiments.plus import reranking
from support.tests.helpers import text_corpus

EXPECTED = reranking.Expected(
    chance={"pier": 0.5, "oslo": 0.25, "the": 0.9},
    rarity={"pier": 2.0, "oslo": 4.0, "the": 0.0},
    lengths=np.array([3.0, 9.0]),
)


def test_expected_cider_matches_a_worked_example():
    words = ["Pier", ",", "the", "pier", "."]  # 3 words, and g r = (4, 0) against p r = (1, 1)
    cosine = 0.5 * 2**2 / (4 * math.sqrt(2))
    penalty = (1 + math.exp(-0.5)) / 2
    assert EXPECTED.log_cider(words) == pytest.approx(math.log(cosine * penalty))


def test_a_caption_with_no_word_of_the_article_expects_least():
    assert -20 < EXPECTED.log_cider([]) == EXPECTED.log_cider(["the", "quay"]) < -10


def test_a_photo_that_calls_for_a_long_caption_stretches_the_lengths():
    corpus = text_corpus(("The Pier sank.", "a b", "train"), ("It sank.", "a b c d", "train"))
    lengths = reranking.caption_lengths(corpus)
    assert 2 < min(lengths) < 2.1 and 3.9 < max(lengths) < 4
    model = closest.build(closest.Config(), corpus)
    seen = matching.see(model.match, corpus, [0])[0]._replace(length=1.0)
    expected = reranking.expect(model.candidates(corpus), 0, seen, [2, 8])
    assert expected.lengths == pytest.approx([4, 16])  # one standard deviation is a factor of 2
    assert expected.chance["pier"] == 0.5 and expected.rarity["pier"] > expected.rarity["the"] == 0
