"""Looking at results: warnings, the gallery, tables without captions, `show` and `runs`."""

import json
import re
from html import unescape
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import data
import goodnews
from data import Caption, one_batch
from support.runs.cautions import warn_about_scores, warn_about_text
from support.showing import gallery
from support.tests.helpers import (
    TINY,
    both_models,
    demo_corpus,
    in_scratch_folder,  # noqa: F401
    needs,
    refusal,
    run,
    run_json,
    text_corpus,
    trained,
    write_rows,
)

ENGLISH = "Ana Ruiz opened the new pier in Oslo on Monday, and said that it was worth the wait."


def article(index):
    return demo_corpus().spelt(index, "article")


def warnings(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]


# ---- Warnings -------------------------------------------------------------------------------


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


# ---- The gallery ----------------------------------------------------------------------------

MARKUP = '</script><img src=x onerror="alert(1)"> & more'


def cards_of(*captions):
    """A gallery's page, and the marked names on each of its cards."""
    indices = np.arange(len(captions))
    gallery.write(Path("a.html"), MARKUP, demo_corpus(), indices, list(captions), "en_core_web_lg")
    page = Path("a.html").read_text("utf-8")
    cards = page.split("<article")[1:]
    return page, [re.findall('<mark class="(.*?)">(.*?)<', card) for card in cards]


def test_the_gallery_marks_names_and_keeps_text_as_text():
    page, [marks, _] = cards_of(
        Caption("Albert Einstein in Berlin.", "", [], "Albert Einstein in Paris."),
        Caption(MARKUP, MARKUP, [], "Some more snow."),
    )
    assert marks == [
        ("right", "Albert Einstein"),
        ("wrong", "Berlin"),
        ("right", "Albert Einstein"),
        ("missed", "Paris"),
    ]
    assert MARKUP not in page and MARKUP in unescape(page)
    assert set(re.findall('src="(.{10})', page)) == {"data:image"} and page.count("<img") == 2


def test_a_name_written_twice_is_not_both_right_and_wrong():
    _, [marks] = cards_of(Caption("Rain in Paris, and snow in Paris.", "", [], "Sun in Paris."))
    assert marks == [("right", "Paris"), ("repeated", "Paris"), ("right", "Paris")]


def test_a_bounded_gallery_keeps_the_worst_and_the_best_and_says_so(monkeypatch):
    monkeypatch.setattr(gallery, "MOST_CARDS", 4)
    captions = [Caption(f"Boat {n} sails", "", [], f"Boat {n} sails far") for n in range(60)]
    captions[7] = captions[7]._replace(caption="Nothing alike")
    captions[9] = captions[9]._replace(caption=captions[9].reference)
    page, _ = cards_of(*captions)
    assert "story00007_0" in page and "story00009_0" in page and "the best 1 by CIDEr" in page


def test_the_gallery_shows_the_photos_that_the_model_saw_and_no_path():
    photos = []
    for flags in ([], ["--shuffle-images"]):
        run(goodnews, "eval", "--run", trained(goodnews), "--gallery", "a.html", *flags)
        page = Path("a.html").read_text("utf-8")
        photos.append(re.findall('base64,(.*?)"', page))
        assert str(trained(goodnews).parent) not in page
    assert sorted(photos[0]) == sorted(photos[1])
    assert all(own != other for own, other in zip(*photos, strict=True))


def test_eval_scores_every_split_and_shows_a_bounded_gallery(capsys, monkeypatch):
    monkeypatch.setattr(gallery, "MOST_CARDS", 7)
    how = "eval", "--run", trained(goodnews), "--split", "all", "--gallery"
    assert run_json(capsys, goodnews, *how, "a.html", "--errors")["n"] == 60
    page = Path("a.html").read_text("utf-8")
    assert page.count("<article") == 7 and '<option value=".no_slot">' in page
    Path("mine.html").write_text("<p>Notes")
    assert "something else" in refusal(capsys, goodnews, *how, "mine.html")
    assert ".html" in refusal(capsys, goodnews, *how, "a.csv")


# ---- Captioning -----------------------------------------------------------------------------


@both_models
def test_a_table_without_captions_gets_those_of_its_rows_one_by_one(capsys, paper):
    rows = [{"id": f"n{i}", "article": article(i), "image": demo_corpus().photo(i)} for i in (1, 2)]
    how = "caption", "--run", trained(paper), "--data", write_rows("new.jsonl", rows)
    found = run_json(capsys, paper, *how, "--predictions", "out.jsonl", "--gallery", "a.html")
    model = paper.load(trained(paper))
    Path("story.txt").write_text(article(2))
    expected = [
        paper.caption(model, article(1), rows[0]["image"]).caption,
        paper.caption(
            model, Path("story.txt"), Image.open(rows[1]["image"]), explain="b.html"
        ).caption,
    ]
    assert [(row["id"], row["caption"]) for row in found["captions"]] == [
        ("n1", expected[0]),
        ("n2", expected[1]),
    ]
    written = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert [row["generation"] for row in written] == expected
    assert "Reference:" not in Path("a.html").read_text("utf-8")
    assert "something else" in refusal(capsys, paper, *how, "--predictions", "new.jsonl")
    assert "caption" in refusal(capsys, paper, "eval", *how[1:])


def test_show_follows_a_sample_to_its_ids(capsys):
    rows = [("Albert Einstein lived in Paris. It rained.", "Albert Einstein in snow", "test")]
    corpus = text_corpus(*rows, *[("Rain.", "in", "train")] * 4)
    run(data, "show", "--data", corpus.folder)
    shown = dict(re.findall(r"^ *(\w+(?: \w+)?)  +(.*)", capsys.readouterr().out, re.M))
    assert shown["sentence 2"] == "It rained." and shown["template"] == "PERSON_ in snow"
    assert shown["ids"].startswith(
        str([data.BOS, data.FIRST_TAG, data.FIRST_WORD, data.UNK, data.EOS])
    )
    assert "no sample 'x'" in refusal(capsys, data, "show", "x", "--data", corpus.folder)


# ---- Runs -----------------------------------------------------------------------------------


@both_models
def test_the_validation_loss_is_recorded(paper):
    model = paper.load(trained(paper) / "last.pt")
    batch = one_batch(model, demo_corpus(), demo_corpus().split("val"))
    history = json.loads((trained(paper) / "history.json").read_text())
    assert history[-1]["val_loss"] == pytest.approx(model(batch).item() / 6, rel=1e-5)


@pytest.mark.slow
def test_runs_shows_what_differs_and_overlays_the_curves(capsys):
    needs("matplotlib")
    assert "no goodnews run" in refusal(capsys, goodnews, "runs")
    how = "train", "--data", demo_corpus().folder, *TINY, "--epochs", 1, "--encoding"
    scores = {name: run_json(capsys, goodnews, *how, name) for name in ("avg", "tbb")}
    found = run_json(capsys, goodnews, "runs", "--plot", "both.png")["runs"]
    assert {one["settings"].pop("encoding"): one["test"] for one in found} == scores
    assert [one["settings"] for one in found] == [{}, {}]
    run(goodnews, "runs", found[0]["run"], "--plot", "one.png")
    assert f"{found[0]['test']['cider']:.1f}" in capsys.readouterr().out

    def has_a_second_colour(name):
        return (np.array(Image.open(name).convert("RGB")) == (0xFF, 0x7F, 0x0E)).all(-1).any()

    assert has_a_second_colour("both.png") and not has_a_second_colour("one.png")
    assert "no run folder" in refusal(capsys, goodnews, "runs", "nowhere")
