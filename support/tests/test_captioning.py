"""Captioning one new article."""

import codecs
import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import data
import goodnews
import visualnews
from data import prepare
from support.base.messages import UserError
from support.runs.captioning import prepare_one
from support.tests.helpers import (
    LEAD,
    REST,
    SMALL_IMAGES,
    STORY,
    both_models,
    demo_corpus,
    demo_source,
    in_scratch_folder,  # noqa: F401
    photo,
    refusal,
    run,
    run_json,
    text_corpus,
    train_arguments,
    trained,
    write_rows,
)


@pytest.mark.slow
@both_models
@pytest.mark.parametrize(
    "article",
    [
        "nothing is named here",
        "Rain.",
        "😀 北京 <eos> PERSON_",
        " ".join(f"Ann Lee left on day {n}." for n in range(200)),
    ],
    ids=["no entities", "one sentence", "other scripts", "200 sentences"],
)
def test_unusual_articles_are_captioned(paper, article):
    model = paper.load(trained(paper))
    model.output.bias.data[data.FIRST_TAG] += 3  # so that tags are written and must be dealt with
    result = paper.caption(model, article, demo_source() / "images" / "story00000_0.jpg")
    assert result.template and "PERSON_" not in result.caption
    assert all(entity["text"] in article for entity in result.entities)


@pytest.mark.slow
@both_models
def test_caption_refuses_bad_files_in_one_line(capsys, paper):
    Path("story.txt").write_text("Ann left.")
    Path("blank.txt").write_bytes(codecs.BOM_UTF8 + b" \n")
    Path("long.txt").write_text("a " * 300_000)
    good = photo("good.jpg")
    for article, image, words in [
        ("gone.txt", good, "gone.txt does not exist"),
        ("blank.txt", good, "is blank"),
        ("long.txt", good, "500,000"),
        ("story.txt", "story.txt", "unreadable image"),
        ("story.txt", "gone.jpg", "missing image"),
        ("story.txt", "", "Give --image"),
    ]:
        assert words in refusal(
            capsys,
            paper,
            "caption",
            "--run",
            trained(paper),
            "--article",
            article,
            "--image",
            image,
        )


@pytest.mark.slow
def test_an_article_that_is_named_by_a_string():
    model = goodnews.load(trained(goodnews))
    model.output.bias.data[data.FIRST_TAG] += 30  # a caption of names
    image = photo("a.jpg")
    with pytest.raises(UserError, match="story.txt does not exist"):
        goodnews.caption(model, "story.txt", image)
    Path("story.txt").write_text(STORY)
    assert "Bo Lind" in goodnews.caption(model, "story.txt", image).caption


def as_read(article):
    return prepare_one(article, None, text_corpus((LEAD, "A pier.")).parts).spelt(0, "article")


@pytest.mark.parametrize(
    "story",
    [
        f"By Christmas Eve, the pier had reopened (at last)\n\nNASA - its owner - said so. {REST}",
        f"By Friday\nthe pier was open. {REST}",
        "The winners were:\n\n- Ana Ruiz\n- Bo Keller\n\nOslo",
        f"The pier in Port\nAnsel reopened\non Tuesday.\n{LEAD}\nAna Ruiz",
        f"{LEAD}\n\nBy Jo Marsh\n\nCopyright lawyers met in Oslo.",
        "Pier opens",
    ],
)
def test_every_word_of_a_pasted_story_is_read(story):
    assert as_read(story).split() == story.split()


def test_a_byline_at_the_very_top_is_left_out_and_named(capsys):
    assert as_read(f"By Jo Marsh and Peter Lind\n\n{LEAD}") == LEAD
    assert "left out: By Jo Marsh and Peter Lind" in capsys.readouterr().err


@both_models
@pytest.mark.slow
def test_caption_needs_only_the_run_folder_and_matches_evaluation(capsys, paper):
    shutil.copytree(demo_source(), "source")
    corpus = prepare("source", "prepared", **SMALL_IMAGES)
    run(paper, *train_arguments("run", "--data", "prepared"))
    [expected] = paper.predict(paper.load("run"), corpus, np.array([2]))
    Path("story.txt").write_text(data.spell(corpus.text(2, "article"), corpus.lexicon))
    shutil.copy(corpus.record(2)["image"], "photo.jpg")
    del corpus
    for old, new in (("run", "moved"), ("prepared", "gone"), ("source", "gone too")):
        Path(old).rename(new)
    result = run_json(
        capsys, paper, "caption", "--run", "moved", "--image", "photo.jpg", "--article", "story.txt"
    )
    assert result == {
        "caption": expected.caption,
        "template": expected.template,
        "entities": expected.entities,
    }
    assert "Give --data" in refusal(capsys, paper, "eval", "--run", "moved")


def test_a_model_that_reads_headlines_says_when_it_has_none(capsys):
    corpus = text_corpus(("It rained in Oslo.", "Rain", "train"))
    model = visualnews.build(replace(visualnews.PRESETS["demo"], headline_length=5), corpus)
    for headline, is_said in (("", True), ("Rain in Oslo", False)):
        visualnews.caption(model, "It rained in Oslo.", headline=headline)
        assert ("was given none" in capsys.readouterr().err) == is_said


def test_a_table_of_captions_names_each_photo_and_can_be_a_safe_csv(capsys):
    image = demo_corpus().photo(0)
    source = write_rows("a.jsonl", [{"id": "=1+1", "image": image, "article": "Zoë left Rome."}])
    command = "caption", "--run", trained(goodnews), "--data", source, "--predictions"
    [shown] = run_json(capsys, goodnews, *command, "out.jsonl")["captions"]
    assert shown["image"] == json.loads(Path("out.jsonl").read_text())["image"] == image
    run(goodnews, *command, "out.csv"), run(goodnews, *command, "out.csv")  # it replaces its own
    [row] = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert (row["id"], row["image"], row["generation"]) == ("'=1+1", image, shown["caption"])
    Path("mine.csv").write_text("id,caption\n1,Mine\n")
    assert "something else" in refusal(capsys, goodnews, *command, "mine.csv")
