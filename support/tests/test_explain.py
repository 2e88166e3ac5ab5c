"""`caption --explain`: what is gathered, and the files. test_pages.py opens them in a browser."""

import io
import re
import shutil
import sys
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
from data import Caption, Entity, Tag, one_batch
from support.base.messages import UserError
from support.decoding.names import close_holes
from support.runs.captioning import prepare_one
from support.showing import attention_page, explaining, figures
from support.tests.helpers import (
    both_models,
    demo_corpus,
    in_scratch_folder,  # noqa: F401
    needs,
    refusal,
    run,
    trained,
)

MARKUP = 'She typed &lt;/script&gt;&lt;img src=x onerror="alert(1)"&gt; twice.'
ARTICLE = f"It rained. Zygmunt Quill sailed a boat in Oslo on Monday. {MARKUP}"


def explained(paper, words, article=ARTICLE):
    """The explanation of a caption chosen here."""
    model = paper.load(trained(paper), "cpu")
    corpus = prepare_one(article, demo_corpus().photo(0), demo_corpus().parts)
    entities = corpus.entities(0, "article")
    filled = close_holes(words, visualnews.clean_tags(words, entities))
    result = data.finish(words, filled, entities, "")
    return paper.CAPTIONER.explain(model, corpus, result), model, corpus


WORDS = [Tag("PERSON_"), "in", "the", Tag("LAW_")]


def test_goodnews_shows_beta_and_the_sentence_that_a_name_came_from():
    (_, steps, [sentences], *_), model, corpus = explained(goodnews, WORDS)
    assert [step.name for step in steps] == ["Zygmunt Quill", "", "", ""]
    assert "Zygmunt Quill" in sentences[steps[0].sentence]
    _, beta = model.attention(one_batch(model, corpus, [0]), [WORDS])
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
    explanation, model, corpus = explained(goodnews, WORDS[:1], article)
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
    (_, steps, texts, *_), model, corpus = explained(visualnews, WORDS)
    assert "Zygmunt Quill " in texts[0]  # one tag, shown as the whole name
    assert "".join(texts[1]).splitlines()[:3] == ["Zygmunt Quill", "Oslo", "Monday"]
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


@pytest.mark.slow
@both_models
def test_the_command_writes_a_page_that_keeps_markup_as_text_and_a_picture(capsys, paper):
    needs("matplotlib")
    Path("story.txt").write_text(ARTICLE)
    shutil.copy(demo_corpus().record(0)["image"], "photo.png")
    how = "caption", "--run", trained(paper), "--article", "story.txt", "--image", "photo.png"
    run(paper, *how, "--explain", "out.html")
    contents = Contents(Path("out.html").read_text("utf-8"))
    assert '</script><img src=x onerror="alert(1)">' in contents.text
    [source] = [at[key] for _, at in contents.tags for key in ("src", "href") if key in at]
    assert source.startswith("data:image/jpeg")
    run(paper, *how, "--explain", "out.png")
    assert Image.open("out.png").width >= 1000
    assert ".html" in refusal(capsys, paper, *how, "--explain", "page.txt")
    assert "the photo itself" in refusal(capsys, paper, *how, "--explain", "photo.png")
    assert Path("story.txt").read_text() == ARTICLE


def by_hand(word="a", image=(), photo=""):
    step = explaining.Step(word, None, list(image), [[1.0], []], [0.5, 0.5, 0.0], note=word)
    return explaining.Explanation(Caption(word, word, []), [step], [[word], []], False, photo)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("word", ["</script><b>" + "x" * 5000, r"$\nothing{$ 北京"], ids=len)
def test_markup_formulas_and_empty_captions_break_neither_drawing(word):
    needs("matplotlib")
    for one in (by_hand(word), by_hand("")._replace(steps=[])):
        tags = [tag for tag, _ in Contents(attention_page.render(one).decode()).tags]
        assert "b" not in tags and tags.count("script") == 2
        assert tags.count("button") == len(one.steps)
        assert figures.draw(one).startswith(b"\x89PNG")


def test_a_picture_keeps_the_photos_shape_and_is_brightest_where_the_attention_is():
    needs("matplotlib")
    drawn = figures.draw(by_hand(image=[0, 1, 0, 0], photo=Image.new("RGB", (400, 200), "red")))
    pixels = np.array(Image.open(io.BytesIO(drawn)).convert("RGB"))
    is_red = (pixels[..., 0] > 100) & (pixels[..., 1:] == 0).all(-1)
    red = pixels[is_red.any(1)][:, is_red.any(0), 0]
    assert red.shape[1] / red.shape[0] == pytest.approx(2, abs=0.05)
    corners = red[[2, 2, -3, -3], [2, -3, 2, -3]]
    assert corners.tolist() == pytest.approx([128, 255, 128, 128], abs=2)


def test_without_matplotlib_a_picture_is_refused_and_a_page_is_written(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(UserError, match="pip install matplotlib"):
        attention_page.write_explanation(Path("a.png"), by_hand(), None)
    attention_page.write_explanation(Path("a.html"), by_hand(), None)
    assert [path.name for path in Path().iterdir()] == ["a.html"]


@pytest.mark.parametrize("name", ["a.html", "a.png"])
def test_only_a_file_of_our_own_is_replaced(name):
    needs("matplotlib")
    path = Path(name)
    for word in ("first", "second"):
        before = path.exists() and path.read_bytes()
        attention_page.write_explanation(path, by_hand(word), None)
        assert path.read_bytes() != before
    Image.new("RGB", (4, 4)).save(path, "PNG")
    with pytest.raises(UserError, match="holds something else"):
        attention_page.write_explanation(path, by_hand(), None)
    assert Image.open(path).size == (4, 4)
