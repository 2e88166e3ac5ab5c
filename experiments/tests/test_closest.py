"""The photo chooses a sentence."""

import itertools
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import data
from data import prepare
from experiments import baselines, closest
from experiments.closest import matching, ship
from experiments.closest.candidates import Clues, reasons
from experiments.closest.passages import prose
from experiments.closest.salience import Salience, WordClues
from support.runs.descriptions import code_digests
from support.tests.helpers import (
    demo_corpus,
    demo_source,
    in_scratch_folder,  # noqa: F401
    needs,
    patch_everywhere,
    real_data,
    run,
    run_json,
    text_corpus,
    write_rows,
)

STORY = (
    "Ana Ruiz opened the new pier in Oslo on Monday after a year of delays, because storms had "
    "twice washed away the scaffolding that the builders had put up along the whole sea wall. "
    "Nobody was hurt."
)


def test_ridge_regression_equals_least_squares_with_rows_added():
    torch.manual_seed(0)
    X, Y = 3 * torch.randn(20, 4) + 1, torch.randn(20, 2)
    Z = (X - X.mean(0)) / X.std(0, correction=0)
    W = torch.linalg.lstsq(torch.cat([Z, 3 * torch.eye(4)]), torch.cat([Y, torch.zeros(4, 2)]))[0]
    weight, bias = matching._ridge(X, Y, penalty=9)
    assert_close(X @ weight + bias, Z @ W)


def test_a_held_out_photo_is_seen_by_a_match_that_never_met_it():
    corpus = demo_corpus()
    indices = corpus.split("train")
    match, held_out = matching.fit(corpus, penalty=1e-2)  # enough to memorise 48 photos
    captions = matching.meanings(match, [corpus.text(i, "caption") for i in indices], corpus)
    known = torch.stack([seen.meaning for seen in matching.see(match, corpus, indices)])
    assert (captions * known).sum(1).min() > 0.99
    assert (captions * torch.stack([held_out[i].meaning for i in indices])).sum(1).mean() < 0.5


def test_frequencies_ignore_case_but_the_shipped_weights_keep_their_own():
    match, _ = matching.fit(demo_corpus(), 1.0, images=False)
    assert match.frequency("The") == match.frequency("the") > 0.01
    shipped = matching.Match(**torch.load(closest.CAPTIONER.shipped)["fitted"]["match"])
    assert shipped.frequency("The") < shipped.frequency("the") / 2


def test_a_photo_tells_its_captions_length():
    corpus = demo_corpus()
    indices = corpus.split("train")
    seen = matching.see(matching.fit(corpus, penalty=1e-2)[0], corpus, indices)
    lengths = np.log(corpus.lengths("caption")[indices])
    assert np.corrcoef([one.length for one in seen], lengths)[0, 1] > 0.99


def test_expected_overlap_matches_a_worked_example():
    corpus = text_corpus(("Piers and piers sank. The boat.", "a b c", "train"))
    match = matching.fit(corpus, penalty=1)[0]._replace(tf={})  # so all content words are as rare
    salience = Salience(match, corpus)
    words = salience.words(0, matching.see(match, corpus, [0])[0])
    weights = torch.zeros(len(WordClues._fields))
    weights[WordClues._fields.index("mentions")] = 1  # p = 2/3 for "piers", 1/2 for the others
    overlaps = salience.overlaps(words, data.sentences(corpus.text(0, "article")), weights)
    expected = torch.tensor([(2 / 3 + 1 / 2) / math.hypot(2, 1), 1 / 2])
    assert_close(overlaps, math.log(1001) * expected)


def test_it_learns_which_words_captions_use():
    rows = [
        (f"Storms hit {a}. Locals call {b} home. Visitors love {b}.", f"A view of {b}.", "train")
        for a, b in itertools.permutations(("Oslo", "Lima", "Perth"), 2)
    ]
    corpus = text_corpus(*rows)
    model = closest.build(closest.Config(), corpus)
    closest.learn(model, corpus, corpus.split("train"))
    salience = Salience(model.match, corpus)
    words = salience.words(0, matching.see(model.match, corpus, [0])[0])
    likely = words.ids[(words.clues @ model.word_weights > 0) & (words.rarity > 0)]
    assert [corpus.lexicon[i] for i in likely] == ["Lima"]


def test_a_long_sentence_is_cut_at_the_clause_nearest_a_captions_length():
    corpus = text_corpus((STORY, "a b c d e f g h i j k l m n", "train"))
    model = closest.build(closest.Config(), corpus)
    model.weights.data[Clues._fields.index("first")] = 1
    [result] = closest.predict(model, corpus, np.arange(1))
    assert result.caption == STORY.split(",")[0]
    assert [entity["text"] for entity in result.entities][:3] == ["Ana Ruiz", "Oslo", "Monday"]


def test_a_sentence_that_repeats_itself_is_passed_over():
    corpus = text_corpus(
        ("The red boat hit the red boat. It sank at once in the bay.", "a b c d e f g h", "train")
    )
    model = closest.build(closest.Config(), corpus)
    model.weights.data[Clues._fields.index("first")] = 1
    chosen = [closest.predict(model, corpus, [0], closest.Decoding(n))[0].caption for n in (0, 3)]
    assert chosen == ["The red boat hit the red boat.", "It sank at once in the bay."]


LEAD = "The new pier was opened by the mayor on Monday."


def prose_of(article):
    lexicon, [text] = data.annotate([article])
    return [data.spell(sentence, lexicon) for sentence in prose(data.sentences(text), lexicon)]


@pytest.mark.parametrize(
    "top",
    [
        "By Ana Ruiz, who is our chief political correspondent\n\n",
        "Home | News | Sport\n\nTue 5 Mar 2019 10.15 GMT\n\n",
        "© 2019 Harbour Media Limited. All rights reserved.\n\n",
        "Reporting by Ana Ruiz in Oslo; editing by Bo Keller.\n\n",
        "OSLO — ",
        "OSLO, March 5 (AP) -- ",
        "Oslo (Reuters) - ",
        "OSLO/NEW DELHI: ",
    ],
)
def test_bylines_menus_and_datelines_are_not_prose(top):
    assert prose_of(top + LEAD) == [LEAD]


@pytest.mark.parametrize(
    "article",
    [
        "NASA - Europe's partner in the project - sent a team to Oslo.",
        "NATO said one thing – Russia said the opposite to us.",
        "NHS England – Britain's largest employer – has paid for the pier.",
        "US–China talks were held on the pier.",
        "COVID-19 has closed the pier for a year.",
        "BP – which built the pier, and paid for it.",
        "“We have waited for this pier for years!”",
        "Pier opens",  # there is nothing better
    ],
)
def test_a_story_that_only_looks_like_those_is_kept(article):
    assert prose_of(article) == [article]


def test_the_first_sentence_is_the_first_of_the_story_unless_that_is_switched_off():
    byline = "Ana Ruiz, Political Editor"
    corpus = text_corpus((f"{byline}\n\n{LEAD} It took a year to build it.", "a b c", "train"))
    model = closest.build(closest.Config(), corpus)
    model.weights.data[Clues._fields.index("first")] = 1
    for only_prose, expected in ((True, LEAD), (False, byline)):
        [result] = closest.predict(model, corpus, [0], closest.Decoding(only_prose=only_prose))
        assert result.caption == expected


@pytest.mark.parametrize("marks", ["“”", '""'])
def test_an_extract_has_both_of_its_quotation_marks(marks):
    story = f"{marks[0]}We did it. It has been a very long wait,{marks[1]} the mayor said."
    caption = closest.caption(closest.load(), story).caption
    assert re.fullmatch(f'{marks[0]}[^“”"]+{marks[1]}[^“”"]*', caption)


def test_the_reasons_are_the_clues_that_add_most_to_the_lead():
    def clues(**values):
        return torch.tensor([float(values.get(name, 0)) for name in Clues._fields])

    winner = clues(photo=0.5, person=1, capitals=1, overlap=0.1)
    other = clues(place=0.5, place_squared=0.25, length=1)
    weights = clues(photo=2, person=3, capitals=-9, overlap=1, place=1, place_squared=-10)
    assert reasons(winner, other, weights) == [  # by 3, 2.5 - 0.5 and 1
        "names somebody",
        "comes earlier in the story",
        "is more like the photo",
    ]
    for name in set(Clues._fields) - {"place_squared"}:  # each clue has words, either way round
        more, less = (reasons(clues(**{name: s}), clues(), clues(**{name: s})) for s in (1, -1))
        assert more != less and "|" not in more[0] + less[0]


@pytest.mark.parametrize(
    "first, note",
    [
        (LEAD, "1 (outlined) beats the runner-up, number 2: it is the story's first sentence."),
        (
            "The red boat hit the red boat.",
            "1 (outlined) beats the runner-up, number 2: it does not repeat itself.",
        ),
    ],
)
def test_the_page_says_why_the_winner_beat_the_runner_up(first, note):
    corpus = text_corpus((f"{first} It took a year to build it.", "a b c d e f g h", "train"))
    model = closest.build(closest.Config(), corpus)
    model.weights.data[Clues._fields.index("first")] = 1
    [result] = closest.predict(model, corpus, [0])
    page = closest.explain(model, corpus, result)
    [step] = page.steps
    assert step.note == f"Number {note}" and page.texts[0][step.sentence] == result.caption


@pytest.mark.slow
def test_an_edit_to_the_words_that_allow_a_cut_starts_a_new_run(capsys, monkeypatch):
    how = "train", "--model", "closest", "--data", demo_corpus().folder
    run(baselines, *how)
    digests = code_digests
    patch_everywhere(
        monkeypatch,
        "code_digests",
        lambda *a: digests(*a) | {"experiments/closest/passages.py": "new"},
    )
    run(baselines, *how)
    assert "passages.py changed since" in capsys.readouterr().err
    assert len(list(Path("runs").glob("closest-*"))) == 2


@pytest.mark.slow
def test_it_learns_to_choose_the_pictured_event(capsys):
    model = "--model", "closest"
    trained = run_json(capsys, baselines, "train", *model, "--data", demo_corpus(400).folder)
    shuffled = run_json(capsys, baselines, "eval", *model, "--shuffle-images")
    assert trained["ne_recall"] > shuffled["ne_recall"] + 25


@pytest.mark.slow
def test_the_shipped_weights_caption_with_or_without_a_photo_and_explain(capsys, monkeypatch):
    assert closest.CAPTIONER.shipped.stat().st_size < 2e6
    Path("story.txt").write_text(STORY)
    shutil.copy(demo_corpus().record(0)["image"], "photo.jpg")
    how = "caption", "--model", "closest", "--article", "story.txt"
    assert run_json(capsys, baselines, *how)["caption"] == STORY.split(",")[0]
    needs("matplotlib")
    for page in ("page.html", "page.png"):
        run(baselines, *how, "--image", "photo.jpg", "--explain", page)
    assert "is the only candidate" in Path("page.html").read_text("utf-8")
    assert Image.open("page.png").width > 200
    rows = [{"article": STORY, "caption": STORY.split(",")[0], "split": "test"}]
    how = "eval", "--model", "closest"
    assert (
        run_json(capsys, baselines, *how, "--data", write_rows("a.jsonl", rows))["rouge_l"] == 100
    )
    patch_everywhere(monkeypatch, "demo_source", demo_source)
    assert run_json(capsys, baselines, *how)["n"] == 6


def test_shipping_takes_the_photos_weight_from_one_corpus_and_the_rest_from_the_other():
    rows = [
        {"article": f"It rained. {caption}", "caption": caption, "split": "val"}
        for caption in ("Ann sailed home.", "Bo flew south.", "Cy walked far.")
    ]
    run(ship, demo_corpus().folder, write_rows("news.jsonl", rows), "mine.pt")
    weights = dict(zip(Clues._fields, closest.load("mine.pt").weights, strict=True))
    on_photos = closest.build(closest.Config(), demo_corpus())
    closest.learn(on_photos, demo_corpus(), demo_corpus().split("train"))
    assert weights["photo"] == on_photos.weights[0] != 0 and weights["first"] < 0
    assert closest.load("mine.pt").fitted.length == 4


@pytest.mark.slow
def test_the_shipped_weights_are_level_with_the_lead_on_the_guardian_corpus(capsys):
    folder = prepare(real_data("guardian")).folder
    assert run_json(capsys, baselines, "eval", "--model", "closest", "--data", folder)["cider"] > 26


@pytest.mark.parametrize("rank", ["Det. Sgt.", "Supt.", "Lt. Col.", "Insp."])
def test_a_caption_does_not_end_at_a_title(rank):
    found = "Two stolen kites were found in the old market on Friday morning by"
    story = f"{found} {rank} Bo Lind of the Leeds police. All is well."
    assert f"{rank} Bo Lind" in closest.caption(closest.load(), story).caption
