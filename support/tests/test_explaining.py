"""What is gathered to explain a caption."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import data
import goodnews
import visualnews
from data import Entity, Tag, one_batch
from support.showing import explaining
from support.tests.helpers import (
    ARTICLE,
    TAGGED,
    demo_corpus,
    explained,
    in_scratch_folder,  # noqa: F401
    trained,
)


def test_goodnews_shows_beta_and_the_sentence_that_a_name_came_from():
    (_, steps, [sentences], *_), model, corpus = explained(goodnews, TAGGED)
    assert [step.name for step in steps] == ["Zygmunt Quill", "", "", ""]
    assert "Zygmunt Quill" in sentences[steps[0].sentence]
    _, beta = model.attention(one_batch(model, corpus, [0]), [TAGGED])
    assert np.array([step.texts[0] for step in steps]) == pytest.approx(
        beta[0, :4].detach().numpy()
    )
    assert sum(steps[0].image) == pytest.approx(1)


@pytest.mark.parametrize(
    "lit, ending",
    [
        (1, "“Albert Einstein”. It is from sentence 2 (outlined)."),
        (0, "Sentence 1 has the most attention, but it has no name of this type."),
        (2, "Sentence 3 has the most attention, but its PERSON is used already, or --insertion"),
    ],
)
def test_goodnews_says_why_a_name_is_not_from_the_lit_sentence(lit, ending):
    article = "It rained in Oslo. Albert Einstein sailed. Marie Curie swam."
    explanation, model, corpus = explained(goodnews, TAGGED[:1], article)
    model.attention = lambda *_: (None, torch.eye(3)[None, None, lit])
    [step] = explaining.by_sentence(model, corpus, explanation.caption).steps
    assert ending in step.note and ("most attention" in step.note) == (lit != 1)


def test_each_change_to_a_word_has_its_reason():
    oslo = Entity("Oslo", "GPE", 0)
    for word, filled, name, reason in [
        (Tag("LAW_"), "", "", "no name of this type"),
        (Tag("GPE_"), "", "", "repeat a name"),
        (Tag("PERSON_"), oslo, "Oslo", "takes another type"),
        ("with", "", "", "was dropped"),
        ("’s", "the", "the", "became “the”"),
    ]:
        found, note = explaining._outcome(word, filled, [oslo])
        assert found == name and reason in note


def test_visual_news_splits_a_words_probability_by_its_source():
    (_, steps, texts, *_), model, corpus = explained(visualnews, TAGGED)
    assert "Zygmunt Quill " in texts[0]  # one tag, shown as the whole name
    assert "".join(texts[1]).splitlines()[:3] == ["Zygmunt Quill", "Oslo", "Monday"]
    assert steps[2].shares == pytest.approx([1, 0, 0])  # "the" is in neither text
    assert steps[1].shares[1] > 0 == steps[1].shares[2]
    batch = one_batch(model, corpus, [0])
    with torch.no_grad():
        out = model.follow(batch.caption[:, :1], memory := model.encode(batch))
        whole = model.probabilities(out, memory)[0, 0, data.FIRST_TAG]
    copied = out.switches[0, 0, 1] * steps[0].texts[0][texts[0].index("Zygmunt Quill ")]
    assert steps[0].shares[1] == pytest.approx(float(copied / whole), rel=1e-4)
    assert [sum(weights) for weights in steps[0].texts] == pytest.approx([1, 1])


def test_a_headline_that_visual_news_reads_is_on_its_page():
    model, photo = visualnews.load(trained(visualnews), "cpu"), demo_corpus().record(0)["image"]
    model.config = replace(model.config, headline_length=24)
    visualnews.caption(model, ARTICLE, photo, headline="A wet race", explain="page.html")
    assert "A wet race It rained." in re.sub("<.*?>", "", Path("page.html").read_text("utf-8"))


def test_a_word_is_said_to_be_copied_only_from_a_place_that_has_it():
    (_, steps, texts, *_), *_ = explained(visualnews, TAGGED)
    assert texts[0][steps[1].copied[0]] == "in " and steps[1].copied[1] is None
    assert steps[2].copied == [None, None]
