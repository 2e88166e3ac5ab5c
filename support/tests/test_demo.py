"""The papers' ideas show on the whole demo, with the presets as users get them."""

import pytest

import goodnews
import visualnews
from support.tests.helpers import in_scratch_folder, run_json  # noqa: F401

pytestmark = pytest.mark.slow


def test_goodnews_finds_the_pictured_event(capsys):
    def recall(*flags):
        return run_json(capsys, goodnews, "eval", "--insertion", *flags)["ne_recall"]

    with_attention = run_json(capsys, goodnews, "train", "--encoding", "tbb")
    assert with_attention["ne_recall"] >= recall("rand") + 15
    with_mean = recall("att-mean")
    assert with_mean >= 80
    assert recall("att-mean", "--shuffle-images") <= with_mean - 25


def test_visual_news_finds_the_pictured_event(capsys):
    recall = run_json(capsys, visualnews, "train")["ne_recall"]
    assert recall >= 70
    assert run_json(capsys, visualnews, "eval", "--shuffle-images")["ne_recall"] <= recall - 25
