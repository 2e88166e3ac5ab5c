"""Tidying loops changes no name and no number."""

import pytest

from support.decoding.repeats import without_loops


@pytest.mark.parametrize(
    "caption",
    [
        "An Ann in in-store theatre, on the theme of 1111",
        "Ann Lee, Lee Marvin and Bo Lee",
        "From 1 1,000 and 2, 2.5 to 20 2020",
        "Bora Bora and New York, New York.",
        "Fans at AT&T Stadium and at at&t’s shop.",
        "Ana Ruiz in In the Heights, with Ann Ann’s friend",
    ],
)
def test_what_only_looks_like_a_loop_stays(caption):
    assert without_loops(caption, 8, "In Bora Bora, or New York, New York") == caption


def test_a_loop_inside_a_loop_goes_too():
    assert without_loops("On a big big boat, a big boat.", 8, "") == "On a big boat."
    assert without_loops("On a big boat a big boat.", 2, "") == "On a big boat a big boat."


def test_a_repeated_sentence_is_kept_once_however_long_it_is():
    long = "Dr. Ann Lee opens the new pier in Oslo before a large crowd on Monday."
    assert without_loops(f"At last. {long} {long} {long}", 8, "") == f"At last. {long}"
