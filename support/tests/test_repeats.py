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
    ],
)
def test_what_only_looks_like_a_loop_stays(caption):
    assert without_loops(caption, 8, "In Bora Bora, or New York, New York") == caption


def test_a_loop_inside_a_loop_goes_too():
    assert without_loops("A big big boat, a big boat.", 8, "") == "A big boat."
    assert without_loops("A big boat a big boat.", 2, "") == "A big boat a big boat."
