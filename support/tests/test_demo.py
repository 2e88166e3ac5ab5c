"""The papers' ideas show on the whole demo, with the presets as users get them."""

from pathlib import Path

import pytest

import data
import goodnews
import visualnews
from support.tests.helpers import (  # noqa: F401
    demo_corpus,
    demo_source,
    in_scratch_folder,
    refusal,
    run,
    run_json,
)


@pytest.mark.slow
def test_goodnews_finds_the_pictured_event(capsys):
    def recall(*flags):
        return run_json(capsys, goodnews, "eval", "--insertion", *flags)["ne_recall"]

    with_attention = run_json(capsys, goodnews, "train", "--encoding", "tbb")
    assert with_attention["ne_recall"] >= recall("rand") + 15
    with_mean = recall("att-mean")
    assert with_mean >= 80
    assert recall("att-mean", "--shuffle-images") <= with_mean - 25


@pytest.mark.slow
def test_visual_news_finds_the_pictured_event(capsys):
    recall = run_json(capsys, visualnews, "train")["ne_recall"]
    assert recall >= 70
    assert run_json(capsys, visualnews, "eval", "--shuffle-images")["ne_recall"] <= recall - 25


def test_the_demo_comes_from_its_seed_and_tests_on_unseen_names(capsys):
    run(data, "demo", "again", "--size", 60)
    name = "captioning_dataset.json"
    assert Path("again", name).read_bytes() == (demo_source() / name).read_bytes()
    assert "not empty" in refusal(capsys, data, "demo", "again")
    corpus = demo_corpus()

    def people(split):
        found = (
            data.entities(corpus.text(i, "article"), corpus.lexicon) for i in corpus.split(split)
        )
        return {e.text for entities in found for e in entities if e.tag == "PERSON"}

    assert people("test") and not people("test") & people("train")
