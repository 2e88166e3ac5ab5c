"""GloVe text files."""

from dataclasses import replace
from pathlib import Path

import pytest

import data
from support.base.messages import UserError
from support.tests.helpers import (
    in_scratch_folder,  # noqa: F401
    text_corpus,
)


def vectors(content, *words):
    Path("v.txt").write_bytes(content)
    corpus = replace(text_corpus(("a", "b")), lexicon=list(words))
    return data.with_vectors(corpus, Path("v.txt")).vectors.tolist()


def test_a_vector_file_with_a_header_and_words_that_are_or_hold_spaces():
    text = "\ufeff2 2\r\ncafé 1 2\r\n  7 7\r\n\xa0 8 8\r\n. . . 9 9\r\n. 3 4\r\n\r\n"
    assert vectors(text.encode(), "Café", "zzz", ".") == [[1, 2], [0, 0], [3, 4]]


@pytest.mark.parametrize("line", [b"cat 1", b"cat 1 x", b"cat 1 nan"])
def test_a_broken_vector_file_names_its_line(line):
    with pytest.raises(UserError, match="line 2"):
        vectors(b"dog 1 2\n" + line, "cat")
