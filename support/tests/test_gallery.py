"""The gallery, as a file and in Chromium."""

import re
from dataclasses import replace
from html import unescape
from pathlib import Path

import numpy as np
import pytest

import goodnews
from data import Caption
from support.base.spacy_pipelines import SPACY
from support.showing import gallery
from support.showing.errors import CAUSES
from support.tests.helpers import (
    at_both_widths,
    demo_corpus,
    in_scratch_folder,  # noqa: F401
    needs_chromium,
    refusal,
    run,
    run_json,
    text_corpus,
    trained,
)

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
        ("chosen", "Berlin"),  # in the article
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


@needs_chromium
@pytest.mark.slow
def test_the_gallery_finds_filters_sorts_and_opens():
    captions = [Caption(f"Boat {n} sails", "", [], f"Boat {n} sails far") for n in range(30)]
    captions[7] = Caption("José O’Neill", "PERSON_", [], "Nothing alike")
    captions[8] = captions[8]._replace(caption="Boat 8 sails " + f"{'W' * 90} " * 55)
    captions[9] = captions[9]._replace(caption=captions[9].reference)
    causes = [[] for _ in captions]
    causes[3] = [{"text": "Oslo", "tag": "GPE", "cause": "no_slot"}]
    causes[4] = [{"text": "Oslo", "tag": "GPE", "cause": "another_name"}]
    corpus = replace(demo_corpus())
    corpus.photo = lambda index: "moved.jpg" if index == 5 else demo_corpus().photo(index)
    gallery.write(
        Path("a.html"), "W" * 80, corpus, np.arange(30), captions, "en_core_web_lg", causes
    )
    script = """
        const number = card => +card.dataset.id.slice(5, 10), scrolls = [];
        const shown = (id, value) => {
            scrollTo(0, 900);
            one(id).value = value;
            one(id).dispatchEvent(new Event("input", {bubbles: true}));
            scrolls.push(scrollY);
            return all("article").filter(card => card.offsetHeight).map(number) };
        const card = all("article")[7], inside = card.querySelector("details > p");
        const open = [inside.checkVisibility()];
        card.querySelector("summary").click();
        open.push(inside.checkVisibility());
        const typed = ["jose o'neill", "alike", "story00002_0", "story", "ails", "cider", "news"];
        typed.push("jose o’n", "jose nothing");
        return {open, inside: card.querySelector("details").textContent,
                found: typed.map(words => shown("#find", words)), all: shown("#find", "").length,
                best: shown("#order", "-1")[0], worst: shown("#order", "1").slice(0, 2).sort(),
                cause: shown("#having", ".no_slot"), scrolls: [...new Set(scrolls)],
                photoless: all("article:has(.no-photo)").map(number)}"""
    for found in at_both_widths("a.html", script):
        inside = found.pop("inside")
        assert "PERSON_" in inside and corpus.spelt(7, "article") in inside
        assert found == {
            "sideways": False,
            "open": [False, True],
            "found": [[7], [7], [2], [], [], [], [], [7], []],
            "all": 30,
            "best": 9,
            "worst": [7, 8],
            "cause": [3],
            "scrolls": [0],
            "photoless": [5],
        }


@needs_chromium
@pytest.mark.slow
def test_a_card_shows_each_cause_and_marks_its_names_even_in_a_long_article(monkeypatch):
    monkeypatch.setattr(gallery, "LONGEST_ARTICLE", 600)
    rain = "It rained on the fair. " * 60
    corpus = text_corpus(
        (f"{rain}Marie Curie swam. {rain}Albert Einstein’s boat sank. {rain}", "a")
    )
    count = gallery.MOST_CARDS + 20
    captions = [Caption("Marie Curie sails.", "", [], "Albert Einstein sails.")] * count
    wrong = [cause for cause in CAUSES if cause != "right"]
    causes = [[dict(text="Albert Einstein", tag="PERSON", cause=c) for c in wrong] * 4] * count
    gallery.write(Path("a.html"), "A", corpus, np.zeros(count, int), captions, SPACY, causes)
    script = """
        const card = one("article");
        card.querySelector("summary").click();
        const marks = [...card.querySelectorAll(".story mark")];
        const scrolls = box => box.scrollHeight > box.clientHeight + 1 && box.clientHeight;
        return {marks: marks.map(mark => [mark.className, mark.textContent]),
                boxes: [...card.querySelectorAll("*")].filter(scrolls).length,
                short: card.querySelector(".story").textContent.length < 1000,
                menu: all("optgroup option").map(option => option.textContent),
                cards: all("article").length, photos: all("img, .no-photo").length,
                opening: one("h1 + p").textContent.slice(0, 19)}"""
    expected = {
        "sideways": False,
        "marks": [["chosen", "Marie Curie"], ["missed", "Albert Einstein"]],
        "boxes": 0,
        "short": True,
        "menu": [f"{CAUSES[cause]} (300)" for cause in wrong],
        "cards": 300,
        "photos": 0,
        "opening": "300 of 320 captions",
    }
    assert at_both_widths("a.html", script) == [expected] * 2


@needs_chromium
@pytest.mark.slow
def test_each_cause_filters_to_its_own_card_and_an_empty_result_says_so():
    wrong = [cause for cause in CAUSES if cause != "right"]
    captions = [Caption("Brian Adler and Ann Walsh", "", [], "Bo Walsh")] * len(wrong)
    causes = [[dict(text="Bo Walsh", tag="PERSON", cause=cause)] for cause in wrong]
    gallery.write(Path("a.html"), "A", demo_corpus(), np.arange(5), captions, SPACY, causes)
    script = f"""
        const shown = (id, value) => {{
            one(id).value = value;
            one(id).dispatchEvent(new Event("input", {{bubbles: true}}));
            return all("article li").filter(li => li.offsetHeight).map(li => li.textContent) }};
        const cards = {wrong}.map(cause => shown("#having", "." + cause));
        const notes = [one("#none").checkVisibility()];
        const found = shown("#find", "Brian Walsh");
        return {{cards, found, notes: [...notes, one("#none").checkVisibility()]}}"""
    cards = [[f"Bo Walsh PERSON: {CAUSES[cause]}"] for cause in wrong]
    expected = {"sideways": False, "cards": cards, "found": [], "notes": [False, True]}
    assert at_both_widths("a.html", script) == [expected] * 2
