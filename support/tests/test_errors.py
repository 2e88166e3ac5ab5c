"""`eval --errors`: each entity of the references gets one cause."""

import json
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

import data
import goodnews
import metrics
import visualnews
from data import Caption, Tag
from support.base.messages import UserError
from support.base.spacy_pipelines import SPACY
from support.showing import errors
from support.tests.helpers import (
    both_models,
    demo_corpus,
    in_scratch_folder,  # noqa: F401
    refusal,
    run,
    run_json,
    text_corpus,
    trained,
    write_rows,
)

OPENING = "Albert Einstein met Marie Curie. She had come from Paris."
ARTICLE = f"{OPENING} They saw the Boston Red Sox play. Later they spoke with José O’Neill."
MADE_FOR = {  # a reference, and the template that was written for it
    "right": ("Albert Einstein smiles.", "PERSON_ smiles ."),
    "not_in_article": ("Isaac Newton smiles.", "PERSON_ smiles ."),
    "recogniser": ("A street in Boston.", "A street in GPE_ ."),  # only part of a name there
    "not_read": ("José O'Neill smiles.", "PERSON_ smiles ."),
    "no_slot": ("A street in Paris.", "PERSON_ smiles ."),
    "another_name": ("Marie Curie smiles.", "PERSON_ smiles ."),
}
TWO_PEOPLE = "Marie Curie and Albert Einstein smile."


@cache
def corpus():
    references = [*(reference for reference, _ in MADE_FOR.values()), TWO_PEOPLE]
    return text_corpus(*[(ARTICLE, reference, "test") for reference in references])


def written(index, template):
    """A caption whose tags are filled with the article's first names of their types."""
    words = [Tag(word) if word.endswith("_") else word for word in template.split()]
    entities = corpus().entities(index, "article")
    filled = goodnews.insert(words, entities, torch.zeros(len(entities)))
    return data.finish(words, filled, entities, corpus().record(index)["caption"])


def causes_of(index, caption, source=None, **options):
    [found], _ = errors.find_causes(source or corpus(), [index], [caption], SPACY, **options)
    return [entity["cause"] for entity in found]


def test_a_sample_made_for_each_cause_gets_it():
    captions = [written(i, template) for i, (_, template) in enumerate(MADE_FOR.values())]
    causes, totals = errors.find_causes(corpus(), np.arange(6), captions, SPACY, [OPENING] * 6)
    assert [entity["cause"] for [entity] in causes] == list(MADE_FOR)
    assert causes[0] == [{"text": "Albert Einstein", "tag": "PERSON", "cause": "right"}]
    assert totals["entity_errors"] == dict.fromkeys(MADE_FOR, 1)
    assert totals["ne_not_in_reference"] == pytest.approx(100 * 5 / 6)
    assert errors.format_causes(totals).count("16.7%") == 6
    assert causes_of(3, captions[3]) == ["another_name"]  # for a model that reads it all


def test_a_slot_holds_one_name_and_a_right_name_takes_it_first():
    assert causes_of(6, written(6, "PERSON_ smiles .")) == ["no_slot", "right"]


@pytest.mark.parametrize(
    "text, cause",
    [
        ("Marie Curie waves.", "right"),
        ("Isaac Newton waves.", "another_name"),
        ("A wave.", "no_slot"),
    ],
)
def test_without_tags_a_written_name_is_a_slot(text, cause):
    assert causes_of(5, Caption(text, text, [], MADE_FOR["another_name"][0])) == [cause]


@pytest.mark.parametrize("protocol, right", [("ours", 1), ("tell", 2)])
def test_the_right_names_are_those_that_the_protocol_counts(protocol, right):
    row = {"article": "Albert Einstein left.", "image": demo_corpus().photo(0)}
    row["caption"] = "Albert Einstein smiles. Albert Einstein waves."  # we insert a name only once
    how = dict(gold_templates=True, errors=True, protocol=protocol)
    model = goodnews.load(trained(goodnews), "cpu")
    scores = goodnews.evaluate(model, write_rows("twice.jsonl", [row]), **how)
    assert scores["entity_errors"]["right"] == right == scores["ne_recall"] / 50


def test_a_name_that_was_inserted_but_that_the_scorer_misses_is_the_recognisers(monkeypatch):
    wanted = [[("Albert Einstein", "PERSON")]]
    monkeypatch.setattr(metrics, "mentions_of", lambda *_: (wanted, [[]]))
    assert causes_of(0, written(0, "PERSON_ smiles .")) == ["recogniser"]


@pytest.mark.parametrize("tag", [0, 1 + data.TAGS.index("ORG")], ids=["missed", "mistagged"])
def test_a_gold_template_lacks_no_slot_where_the_corpus_and_the_scorer_disagree(tag):
    other = replace(corpus(), tokens=corpus().tokens.copy())
    text = other.text(5, "caption")
    text["tag"][:2] = tag
    text["entity"][0] = bool(tag)
    gold = data.template(text, other.lexicon)
    caption = data.finish(gold, ["", *gold[1:]], [], other.record(5)["caption"])
    assert causes_of(5, caption, other) == ["recogniser"]


def test_a_name_in_the_headline_counts_only_for_a_model_that_reads_it():
    other = replace(corpus(), samples=corpus().samples.copy())
    other.samples["headline"][1] = other.samples["caption"][1]
    caption = written(1, "PERSON_ smiles .")
    assert causes_of(1, caption, other) == ["not_in_article"]
    assert causes_of(1, caption, other, reads=[f"Isaac Newton {ARTICLE}"]) == ["another_name"]


def test_without_the_recogniser_it_is_refused():
    with pytest.raises(UserError, match="--errors needs spaCy"):
        errors.find_causes(corpus(), [0], [written(0, "PERSON_")], "./no-such-pipeline")


@both_models
def test_the_share_that_is_right_is_the_recall_and_predictions_keep_the_causes(capsys, paper):
    how = "--split", "all", "--errors", "--predictions", "out.jsonl"
    gold = ["--gold-templates"] if paper is goodnews else []
    scores = run_json(capsys, paper, "eval", "--run", trained(paper), *how, *gold)
    counts = scores["entity_errors"]
    assert sum(counts.values()) == sum(scores["ne_count_by_tag"].values())
    assert 100 * counts["right"] / sum(counts.values()) == scores["ne_recall"]
    rows = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert Counter(entity["cause"] for row in rows for entity in row["causes"]) == Counter(counts)
    if gold:
        assert counts["no_slot"] == 0 < min(counts["right"], counts["another_name"])


def test_visual_news_does_not_read_past_its_opening_and_its_entity_set():
    model = visualnews.load(trained(visualnews), "cpu")
    model.config = replace(model.config, article_length=3, entity_length=2)
    short = visualnews.evaluate(model, errors=True)["entity_errors"]
    model.config = replace(model.config, entity_length=100)
    whole = visualnews.evaluate(model, errors=True)["entity_errors"]
    assert short["not_read"] > 0 == whole["not_read"]


def test_the_table_is_printed_and_templates_are_refused(capsys):
    how = "eval", "--run", trained(goodnews), "--errors"
    run(goodnews, *how)
    assert f"the {3 * len(demo_corpus().split('test'))} entities" in capsys.readouterr().out
    assert "--insertion none" in refusal(capsys, goodnews, *how, "--insertion", "none")
