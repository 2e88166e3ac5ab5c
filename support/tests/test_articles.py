"""An article from a file, a saved page or standard input."""

import io
import sys
from pathlib import Path

import pytest

from support.base.messages import UserError
from support.reading.articles import read_article
from support.tests.helpers import (
    ENCODINGS,
    STORY,
    in_scratch_folder,  # noqa: F401
    needs,
)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_an_article_in_any_encoding(encoding):
    Path("story.txt").write_bytes("José García’s boat won.\r\n".encode(encoding))
    assert read_article(Path("story.txt")) == "José García’s boat won.\n"


PAGE = f"""<!DOCTYPE html><html><head><title>Pier Post</title></head><body>
<nav><a href="/">Home</a> <a href="/sport">Sport</a></nav><article><p>{STORY}</p></article>
<footer>All rights reserved.</footer></body></html>"""


@pytest.mark.parametrize(
    "content, kind", [(b"%PDF-1.4 Ann", "PDF"), (rb"{\rtf1 Ann}", "RTF"), (b"PK\3\4", "Word")]
)
def test_an_article_that_is_not_text_is_refused_by_name(content, kind):
    Path("story.txt").write_bytes(content)
    with pytest.raises(UserError, match=kind):
        read_article(Path("story.txt"))


def test_a_saved_page_gives_its_story_or_names_the_extra(monkeypatch):
    needs("trafilatura")
    Path("page.html").write_text(PAGE)
    assert read_article(Path("page.html")) == STORY.strip()
    monkeypatch.setitem(sys.modules, "trafilatura", None)
    with pytest.raises(UserError, match="pip install trafilatura"):
        read_article(Path("page.html"))


def test_an_article_from_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("José won.".encode("utf-16"))))
    assert read_article(Path("-")) == "José won."
