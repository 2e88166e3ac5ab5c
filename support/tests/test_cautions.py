"""Warnings about text and scores."""

import pytest

from data import Caption
from support.runs.cautions import warn_about_scores, warn_about_text
from support.tests.helpers import (
    article,
    both_models,
    demo_corpus,
    in_scratch_folder,  # noqa: F401
    text_corpus,
    trained,
)

ENGLISH = "Ana Ruiz opened the new pier in Oslo on Monday, and said that it was worth the wait."


def warnings(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]


@both_models
def test_a_model_of_the_demo_warns_of_other_text_only(capsys, paper):
    model, photo = paper.load(trained(paper)), demo_corpus().photo(0)
    capsys.readouterr()
    paper.caption(model, article(0), photo)
    assert warnings(capsys) == []
    paper.caption(model, ENGLISH, photo)
    [line] = warnings(capsys)
    assert "synthetic demo" in line


@pytest.mark.parametrize(
    "text, words",
    [
        (ENGLISH, None),
        ("Pier opens", None),
        (ENGLISH.lower(), "one case"),
        (ENGLISH.upper(), "one case"),
        (
            "Ana Ruiz abrió el lunes el nuevo muelle de Oslo y dijo que la espera valió la pena.",
            "English",
        ),
        (
            "Ana Ruiz hat am Montag in Oslo den neuen Pier eröffnet und war mit dem Bau zufrieden.",
            "English",
        ),
        ("北京下雨了。", "English"),
    ],
)
def test_text_that_is_not_english_or_has_no_capitals_gets_a_line(capsys, text, words):
    warn_about_text(text_corpus((text, "a")))
    assert [words in line for line in warnings(capsys)] == ([True] if words else [])


@pytest.mark.parametrize(
    "count, template, words",
    [
        (200, "Ann sails boat {n}", None),
        (199, "Ann sails boat {n}", "only 199 samples"),
        (200, "Ann sails", "200 of 200 captions are the same"),
        (200, "Ann, and the Ann{dots}", "nothing but names"),
    ],
)
def test_scores_of_few_or_empty_captions_get_a_line(capsys, count, template, words):
    texts = [template.format(n=n, dots="." * n) for n in range(count)]
    warn_about_scores([Caption(t, t, [{"text": "Ann", "tag": "PERSON"}]) for t in texts])
    assert [words in line for line in warnings(capsys)] == ([True] if words else [])
