"""The gallery and the attention pages in Chromium, at a phone's width and a laptop's."""

import html
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import goodnews
import visualnews
from data import Caption
from experiments import closest
from support.app import gallery
from support.tests.helpers import (
    demo_corpus,
    in_chromium,
    in_scratch_folder,  # noqa: F401
    run,
    trained,
)

in_a_browser = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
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


@in_a_browser
@pytest.mark.parametrize("module", [goodnews, visualnews, closest], ids=lambda m: m.__name__)
def test_an_attention_page_fits_scrolls_to_the_text_and_holds_a_word(module):
    model = closest.load() if module is closest else module.load(trained(module))
    module.caption(model, STORY, demo_corpus().photo(0), explain="page.html")
    script = """
        const [first, second] = all("button"), text = one(".text");
        second.click(); first.dispatchEvent(new Event("mouseenter"));
        const held = second.getAttribute("aria-pressed");
        first.click();
        const weights = steps[0].texts[0], top = weights.indexOf(Math.max(...weights));
        const place = text.children[steps[0].sentence ?? top].offsetTop - text.scrollTop;
        return {held, bar: one("nav").offsetHeight, seen: 0 <= place && place < text.clientHeight,
                marked: text.children[top].matches(".origin")}"""
    for found in at_both_widths("page.html", script):
        assert not found["sideways"] and found["held"] == "true" and found["seen"]
        assert found["bar"] < 700 / 2.5 and (found["marked"] or module is not closest)


def write_gallery(count):
    captions = [Caption(f"Boat {n} sails", "", [], f"Boat {n} sails far") for n in range(count)]
    captions[7] = Caption("José O’Neill", "", [], "Nothing alike")
    captions[9] = captions[9]._replace(caption=captions[9].reference)
    gallery.write(Path("a.html"), "W" * 80, demo_corpus(), np.arange(count), captions, "")
    return Path("a.html").read_text("utf-8")


def test_a_bounded_gallery_keeps_the_worst_and_the_best_and_says_so(monkeypatch):
    monkeypatch.setattr(gallery, "_MOST", 4)
    page = write_gallery(60)
    assert "story00007_0" in page and "story00009_0" in page and "the best 1 by CIDEr" in page


@in_a_browser
def test_the_gallery_fits_and_finds_words_however_they_are_typed():
    write_gallery(12)
    script = """
        const shown = words => { one("#find").value = words; update();
                                 return all("article").filter(card => !card.hidden).length };
        return {counts: ["jose o'neill", "reference", "cider", ""].map(shown)}"""
    assert at_both_widths("a.html", script) == [{"sideways": False, "counts": [1, 0, 0, 12]}] * 2


def test_the_gallery_shows_the_photos_that_the_model_saw_and_no_path():
    photos = []
    for flags in ([], ["--shuffle-images"]):
        run(goodnews, "eval", "--run", trained(goodnews), "--gallery", "a.html", *flags)
        page = Path("a.html").read_text("utf-8")
        photos.append(re.findall('base64,(.*?)"', page))
        assert str(trained(goodnews).parent) not in page
    assert sorted(photos[0]) == sorted(photos[1])
    assert all(own != other for own, other in zip(*photos, strict=True))
