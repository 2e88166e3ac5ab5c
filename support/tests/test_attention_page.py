"""`caption --explain`, as a file and in Chromium."""

import json
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from PIL import Image

import goodnews
import visualnews
from data import Caption, Tag
from experiments import closest
from support.base.messages import UserError
from support.showing import attention_page, figures
from support.showing.explaining import Explanation, Step
from support.tests.helpers import (
    ARTICLE,
    LEAD,
    TAGGED,
    at_both_widths,
    both_models,
    by_hand,
    demo_corpus,
    explained,
    in_scratch_folder,  # noqa: F401
    needs,
    needs_chromium,
    refusal,
    run,
    trained,
)

LONG_STORY = " ".join(f"It rained on day {n} of the fair." for n in range(40))
LONG_STORY += f" The nurse José O’Neill sailed a boat in Oslo, as {'W' * 80} reports."


@needs_chromium
@pytest.mark.slow
@pytest.mark.parametrize("module", [goodnews, visualnews, closest], ids=lambda m: m.__name__)
def test_an_attention_page_fits_scrolls_to_the_text_and_holds_a_word(module):
    model = closest.load() if module is closest else module.load(trained(module))
    module.caption(model, LONG_STORY, demo_corpus().photo(0), explain="page.html")
    script = """
        const first = one("button"), last = all("button").at(-1), text = one(".text");
        last.click(); first.dispatchEvent(new Event("mouseenter"));
        const held = last.getAttribute("aria-pressed");
        first.click();
        const weights = steps[0].texts[0], top = weights.indexOf(Math.max(...weights));
        const piece = text.children[steps[0].sentence ?? steps[0].copied[0] ?? top];
        const place = piece.offsetTop - text.scrollTop, nav = one("nav");
        const bar = getComputedStyle(nav).position === "sticky" ? nav.offsetHeight : 0;
        return {held, bar, seen: 0 <= place && place < text.clientHeight,
                marked: text.children[top].matches(".origin"), note: one("#note").textContent}"""
    for found in at_both_widths("page.html", script):
        assert not found["sideways"] and found["held"] == "true" and found["seen"]
        assert found["bar"] < 700 * 0.6 and (found["marked"] or module is not closest)
        assert ("beats the runner-up" in found["note"]) == (module is closest)


@needs_chromium
@pytest.mark.slow
def test_a_word_shows_its_own_attention_and_a_dropped_tag_says_why():
    explanation, *_ = explained(goodnews, TAGGED)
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


@needs_chromium
def test_a_long_caption_without_a_photo_fits_and_only_the_source_of_a_word_is_lit():
    texts = [["Ann ", "Lee ", "left ", "Oslo"], ["Ann ", "Lee\n", "Oslo\n"]]
    copied = Step("Oslo", None, [], [[1, 0, 0, 0], [0, 0, 1]], [0, 0, 1], copied=[None, 2])
    steps = [copied, *[copied._replace(word="W" * 60)] * 80]
    caption = Caption(" ".join(step.word for step in steps), "PERSON_ " * 80, [], "", [Tag("X_")])
    Path("page.html").write_bytes(
        attention_page.render(Explanation(caption, steps, texts, False, ""))
    )
    script = """
        const lit = all(".text span").filter(span => !span.style.background.endsWith(", 0)"));
        const isWhole = box => getComputedStyle(box).overflowY === "visible";
        const lines = element => { const range = new Range(); range.selectNodeContents(element);
            const boxes = [...range.getClientRects()];
            return boxes.every(box => box.top < boxes[0].bottom) ? 1 : 2 };
        return {lit: lit.map(span => [all(".text").indexOf(span.parentNode), span.textContent]),
                underlined: all(".most").map(span => all(".text").indexOf(span.parentNode)),
                names: all(".text")[1].textContent, note: one("#note").textContent.trim(),
                keys: all(".key").map(lines), photos: all("figure").length,
                fits: getComputedStyle(one("nav")).position === "static"
                    && all("h1, #template, nav *").every(isWhole)}"""
    shares = "0% generated, 0% copied from the article, 100% copied from the entities"
    expected = {
        "sideways": False,
        "lit": [[1, "Oslo"]],
        "underlined": [1],
        "names": "Ann Lee · Oslo",
        "note": f"“Oslo” was {shares}.",
        "keys": [1, 1, 1],
        "photos": 0,
        "fits": True,
    }
    assert at_both_widths("page.html", script) == [expected] * 2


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


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("word", ["</script><b>" + "x" * 5000, r"$\nothing{$ 北京"], ids=len)
def test_markup_formulas_and_empty_captions_break_neither_drawing(word):
    needs("matplotlib")
    for one in (by_hand(word), by_hand("")._replace(steps=[])):
        tags = [tag for tag, _ in Contents(attention_page.render(one).decode()).tags]
        assert "b" not in tags and tags.count("script") == 2
        assert tags.count("button") == len(one.steps)
        assert figures.draw(one).startswith(b"\x89PNG")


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


@needs_chromium
@pytest.mark.slow
@both_models
def test_a_tap_on_a_name_brings_its_place_into_view(paper):
    explanation, *_ = explained(paper, TAGGED, LONG_STORY.replace("José O’Neill", "Zygmunt Quill"))
    steps = explanation.steps
    if paper is visualnews:  # as if the cleaned tag had surely been copied
        steps[0] = steps[0]._replace(shares=[0, 0, 1], copied=[None, len(explanation.texts[1]) - 2])
    tall = Image.new("RGB", (300, 900))
    Path("page.html").write_bytes(attention_page.render(explanation._replace(photo=tall)))
    script = """
        all("button")[1].click();
        const still = scrollY;
        all("button")[0].click();
        const box = one(".origin, span.most").getBoundingClientRect();
        const top = one("nav").getBoundingClientRect().bottom;
        return {still, seen: top <= box.top && box.bottom <= innerHeight,
                tags: all("button").map(button => button.textContent)}"""
    for found in at_both_widths("page.html", script):
        assert found["seen"] and (found["still"] == 0 or paper is visualnews)
        assert found["tags"][::3] == ["Zygmunt QuillPERSON_", "(dropped)LAW_"]


@needs_chromium
@pytest.mark.slow
def test_closests_page_shows_its_runner_up_and_its_cuts_and_no_attention():
    tail = "as the harbour authority said it would after the long and very costly winter storms"
    story = f"{LEAD[:-1]}, {tail}. {LONG_STORY}"
    closest.caption(closest.load(), story, demo_corpus().photo(0), explain="page.html")
    script = """
        const text = one(".text"), second = text.children[1];
        return {seen: second.offsetTop + second.offsetHeight - text.scrollTop <= text.clientHeight,
                first: text.children[0].matches(".origin"), page: document.body.innerText}"""
    for found in at_both_widths("page.html", script):
        assert found["seen"] and found["first"] and "runner-up, number 2" in found["page"]
        assert "[cut here, before" in found["page"] and "attention" not in found["page"].lower()


@needs_chromium
@pytest.mark.slow
def test_a_word_that_the_model_copies_from_the_entity_set_is_lit_there_and_can_be_held():
    explanation, model, corpus = explained(visualnews, TAGGED)
    model.switches[1].bias.data[:] = 50  # q, the switch of the entity set
    explanation = visualnews.CAPTIONER.explain(model, corpus, explanation.caption)
    Path("page.html").write_bytes(attention_page.render(explanation))
    script = """
        const [name, other] = all("button"), states = [];
        const point = () => { other.dispatchEvent(new Event("mouseenter"));
            states.push([all(".held").length, name.getAttribute("aria-pressed")]) };
        name.click();
        point();
        const underlined = all(".text").map(text => text.querySelector(".most")?.textContent ?? "");
        const note = one("#note").textContent, headings = all("h2").map(h => h.textContent);
        dispatchEvent(new KeyboardEvent("keydown", {key: "Escape"}));
        point();
        return {states, underlined, note, headings}"""
    for found in at_both_widths("page.html", script):
        assert found["underlined"] == ["", "Zygmunt Quill"]
        assert "100% copied from the entities" in found["note"]
        assert found["headings"][1:] == ["Copied from the article", "Copied from the entity set"]
        assert found["states"] == [[1, "true"], [0, "false"]]
