"""`caption --explain`, and a run's curves."""

import io
import json
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import data
import goodnews
import visualnews
from data import Caption, one_batch
from support.app import attention_page, explaining, figures
from support.tests.helpers import (
    both_models,
    demo_corpus,
    in_chromium,
    in_scratch_folder,  # noqa: F401
    refusal,
    run,
    trained,
)
from support.training.curves import curves

MARKUP = 'She typed &lt;/script&gt;&lt;img src=x onerror="alert(1)"&gt; twice.'
ARTICLE = f"It rained. Zygmunt Quill sailed a boat in Oslo on Monday. {MARKUP}"


def explained(paper, words):
    """The explanation of a caption chosen here."""
    model, photo = paper.load(trained(paper), "cpu"), demo_corpus().record(0)["image"]
    corpus = data.prepare_one(ARTICLE, photo, model.parts)
    entities = data.entities(corpus.text(0, "article"), corpus.lexicon)
    result = data.finish(words, visualnews.clean_tags(words, entities), entities, "")
    explain = explaining.by_sentence if paper is goodnews else explaining.by_token
    return explain(model, corpus, result), model, corpus


WORDS = [data.Tag("PERSON_"), "in", "the", data.Tag("LAW_")]


def test_goodnews_shows_beta_and_the_sentence_that_a_name_came_from():
    (_, steps, [sentences], *_), model, corpus = explained(goodnews, WORDS)
    assert [step.name for step in steps] == ["Zygmunt Quill", "", "", ""]
    assert "Zygmunt Quill" in sentences[steps[0].sentence]
    _, beta = model.attention(one_batch(model, corpus, [0]), [WORDS])
    assert np.array([step.texts[0] for step in steps]) == pytest.approx(
        beta[0, :4].detach().numpy()
    )
    assert sum(steps[0].image) == pytest.approx(1)


def test_visual_news_splits_a_words_probability_by_its_source():
    (_, steps, texts, *_), model, corpus = explained(visualnews, WORDS)
    assert all("Zygmunt Quill " in pieces for pieces in texts)  # one tag, shown as the whole name
    assert steps[2].shares == pytest.approx([1, 0, 0])  # "the" is in neither text
    assert steps[1].shares[1] > 0 == steps[1].shares[2]
    batch = one_batch(model, corpus, [0])
    with torch.no_grad():
        out = model.follow(batch.caption[:, :1], memory := model.encode(batch))
        whole = model.log_probabilities(out, memory)[0, 0, data.FIRST_TAG].exp()
    copied = out.switches[0, 0, 1].exp() * steps[0].texts[0][texts[0].index("Zygmunt Quill ")]
    assert steps[0].shares[1] == pytest.approx(float(copied / whole), rel=1e-4)
    assert [sum(weights) for weights in steps[0].texts] == pytest.approx([1, 1])


def test_a_headline_that_visual_news_reads_is_on_its_page():
    model, photo = visualnews.load(trained(visualnews), "cpu"), demo_corpus().record(0)["image"]
    model.config = replace(model.config, headline_length=24)
    visualnews.caption(model, ARTICLE, photo, headline="A wet race", explain="page.html")
    assert "A wet race It rained." in re.sub("<.*?>", "", Path("page.html").read_text("utf-8"))


class Contents(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


@both_models
def test_the_command_writes_a_page_that_keeps_markup_as_text_and_a_picture(capsys, paper):
    Path("story.txt").write_text(ARTICLE)
    shutil.copy(demo_corpus().record(0)["image"], "photo.png")
    how = "caption", "--run", trained(paper), "--article", "story.txt", "--image", "photo.png"
    run(paper, *how, "--explain", "out.html")
    contents = Contents(Path("out.html").read_text("utf-8"))
    assert '</script><img src=x onerror="alert(1)">' in contents.text
    [source] = [at[key] for _, at in contents.tags for key in ("src", "href") if key in at]
    assert source.startswith("data:image/jpeg")
    run(paper, *how, "--explain", "out.png")
    assert Image.open("out.png").width > 1000
    assert ".html" in refusal(capsys, paper, *how, "--explain", "page.txt")
    assert "the photo itself" in refusal(capsys, paper, *how, "--explain", "photo.png")
    assert Path("story.txt").read_text() == ARTICLE


def test_copied_markup_and_empty_captions_break_neither_drawing():
    word = "</script><b>" + "x" * 5000
    step = explaining.Step(word, None, [], [[1.0], []], [0.5, 0.5, 0.0])
    for steps in ([step], []):
        one = explaining.Explanation(Caption(word, word, []), steps, [[word], []], False, "")
        tags = [tag for tag, _ in Contents(attention_page.render(one).decode()).tags]
        assert "b" not in tags and tags.count("script") == 2 and tags.count("button") == len(steps)
        assert figures.attention(one).startswith(b"\x89PNG")


def test_a_picture_is_brightest_where_the_attention_is():
    lit = np.array(figures._lit(Image.new("RGB", (40, 40), "white"), [0, 1, 0, 0]))[..., 0]
    assert lit[0, -1] == 255 and lit[0, 0] == lit[-1, -1] == lit[-1, 0] == 128


def test_a_picture_keeps_the_photos_shape():
    step = explaining.Step("a", None, [1.0] * 4, [[1.0]], [])
    photo = Image.new("RGB", (400, 200), "red")
    drawn = figures.attention(
        explaining.Explanation(Caption("a", "a", []), [step], [["a"]], True, photo)
    )
    red = (np.array(Image.open(io.BytesIO(drawn))) == (255, 0, 0)).all(-1)
    assert red.any(0).sum() / red.any(1).sum() == pytest.approx(2, abs=0.05)


def test_a_run_folder_has_a_picture_of_its_history():
    history = json.loads((trained(goodnews) / "history.json").read_text())
    drawn = (trained(goodnews) / "curves.png").read_bytes()
    title = "goodnews on demo (synthetic)"
    assert drawn == curves(history, title) != curves(history[::-1], title)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium")
@pytest.mark.parametrize("act", ["focus()", 'dispatchEvent(new Event("mouseenter"))'])
def test_in_a_browser_a_word_shows_its_own_attention(tmp_path, act):
    explanation, *_ = explained(goodnews, WORDS)
    script = f"<script>document.querySelectorAll('button')[1].{act}</script>"
    (tmp_path / "page.html").write_bytes(attention_page.render(explanation) + script.encode())
    html = in_chromium(tmp_path / "page.html")
    assert re.findall('aria-pressed="(.*?)"', html) == ["false", "true", "false", "false"]
    shown = [float(weight) for weight in re.findall(' data-weight="(.*?)"', html)]
    assert shown == pytest.approx(explanation.steps[1].texts[0], abs=0.006)
