"""The gallery and the attention pages in Chromium, at a phone's width and a laptop's."""

import html
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import goodnews
import visualnews
from data import Caption, Tag
from experiments import closest
from support.showing import attention_page, gallery
from support.showing.explaining import Explanation, Step
from support.tests.helpers import (
    demo_corpus,
    in_chromium,
    in_scratch_folder,  # noqa: F401
    trained,
)
from support.tests.test_explain import WORDS, explained

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
STORY = " ".join(f"It rained on day {n} of the fair." for n in range(40))
STORY += f" The nurse José O’Neill sailed a boat in Oslo, as {'W' * 80} reports."


def at_both_widths(page, script):
    """What the script returns inside the page, 390 and 1280 pixels wide."""
    text = html.escape(Path(page).read_text("utf-8"))
    frames = [f'<iframe width={w} height=700 srcdoc="{text}"></iframe>' for w in (390, 1280)]
    probe = f"""(() => {{ const one = q => document.querySelector(q), root = one("html");
        const all = q => [...document.querySelectorAll(q)];
        const sideways = root.scrollWidth > root.clientWidth;
        return {{sideways, ...(() => {{ {script} }})()}} }})()"""
    report = f"""<script>onload = () => document.body.textContent =
        JSON.stringify([0, 1].map(n => frames[n].eval({json.dumps(probe)})))</script>"""
    Path("frames.html").write_text(f"<meta charset=utf-8>{report}{''.join(frames)}", "utf-8")
    return json.loads(re.search("<body>(.*)</body>", in_chromium("frames.html"), re.S)[1])


@pytest.mark.slow
@pytest.mark.parametrize("module", [goodnews, visualnews, closest], ids=lambda m: m.__name__)
def test_an_attention_page_fits_scrolls_to_the_text_and_holds_a_word(module):
    model = closest.load() if module is closest else module.load(trained(module))
    module.caption(model, STORY, demo_corpus().photo(0), explain="page.html")
    script = """
        const first = one("button"), last = all("button").at(-1), text = one(".text");
        last.click(); first.dispatchEvent(new Event("mouseenter"));
        const held = last.getAttribute("aria-pressed");
        first.click();
        const weights = steps[0].texts[0], top = weights.indexOf(Math.max(...weights));
        const place = text.children[steps[0].sentence ?? top].offsetTop - text.scrollTop;
        return {held, bar: one("nav").offsetHeight, seen: 0 <= place && place < text.clientHeight,
                marked: text.children[top].matches(".origin"), note: one("#note").textContent}"""
    for found in at_both_widths("page.html", script):
        assert not found["sideways"] and found["held"] == "true" and found["seen"]
        assert found["bar"] < 700 / 2.5 and (found["marked"] or module is not closest)
        assert ("beats the runner-up" in found["note"]) == (module is closest)


@pytest.mark.slow
def test_a_word_shows_its_own_attention_and_a_dropped_tag_says_why():
    explanation, *_ = explained(goodnews, WORDS)
    Path("page.html").write_bytes(attention_page.render(explanation))
    script = """
        const read = () => ({pressed: all("button").map(b => b.getAttribute("aria-pressed")),
            weights: all(".text p").map(p => +p.dataset.weight), note: one("#note").textContent});
        all("button")[1].dispatchEvent(new Event("focus"));
        const focused = read();
        all("button")[3].dispatchEvent(new Event("mouseenter"));
        return {1: focused, 3: read(), last: all("button")[3].textContent}"""
    for found in at_both_widths("page.html", script):
        for t in (1, 3):
            shown = found[str(t)]
            assert shown["pressed"] == [json.dumps(i == t) for i in range(4)]
            assert shown["weights"] == pytest.approx(explanation.steps[t].texts[0], abs=0.006)
        assert found["last"] == "(dropped)LAW_" and "no name of this type" in found["3"]["note"]


def test_a_long_caption_without_a_photo_fits_and_only_the_source_of_a_word_is_lit():
    texts = [["Ann ", "Lee ", "left ", "Oslo"], ["Ann ", "Lee\n", "Oslo\n"]]
    copied = Step("Oslo", None, [], [[1, 0, 0, 0], [0, 0, 1]], [0, 0, 1])
    steps = [copied, *[copied._replace(word="W" * 60)] * 80]
    caption = Caption(" ".join(step.word for step in steps), "PERSON_ " * 80, [], "", [Tag("X_")])
    Path("page.html").write_bytes(
        attention_page.render(Explanation(caption, steps, texts, False, ""))
    )
    script = """
        const lit = all(".text span").filter(span => !span.style.background.endsWith(", 0)"));
        const lines = element => { const range = new Range(); range.selectNodeContents(element);
            const boxes = [...range.getClientRects()];
            return boxes.every(box => box.top < boxes[0].bottom) ? 1 : 2 };
        return {lit: lit.map(span => [all(".text").indexOf(span.parentNode), span.textContent]),
                names: all(".text")[1].textContent, note: one("#note").textContent.trim(),
                keys: all(".key").map(lines), photos: all("figure").length,
                fits: one("nav").offsetHeight < 700 / 2.5 && one("nav").offsetTop < 700}"""
    shares = "0% generated, 0% copied from the article, 100% copied from the entities"
    expected = {
        "sideways": False,
        "lit": [[1, "Oslo"]],
        "names": "Ann Lee · Oslo",
        "note": f"“Oslo” was {shares}.",
        "keys": [1, 1, 1],
        "photos": 0,
        "fits": True,
    }
    assert at_both_widths("page.html", script) == [expected] * 2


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
            "found": [[7], [7], [2], [], [], [], []],
            "all": 30,
            "best": 9,
            "worst": [7, 8],
            "cause": [3],
            "scrolls": [0],
            "photoless": [5],
        }
