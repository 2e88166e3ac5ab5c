"""`data.py stats`."""

import pytest

import data
from support.tests.helpers import (
    in_scratch_folder,  # noqa: F401
    run_json,
    text_corpus,
)


@pytest.mark.slow
def test_stats_match_a_worked_example(capsys):
    corpus = text_corpus(
        ("Albert Einstein lived in Paris. It rained.", "Albert Einstein in Berlin.")
    )
    stats = run_json(capsys, data, "stats", "--data", corpus.folder)
    assert (stats["caption_length"], stats["article_length"]) == (4, 7)
    assert (stats["caption_words_in_entities"], stats["article_sentences_with_entities"]) == (
        75,
        50,
    )
    assert stats["caption_entities_in_article"] == 50
