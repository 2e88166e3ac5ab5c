"""An article's text from its own file: plain text, or the story of a saved web page."""

import io
import re
import sys
from pathlib import Path
from typing import IO

from metrics import UserError
from support.corpus import web_pages
from support.files import as_text, open_bytes

MAX_ARTICLE = 500_000  # characters
_KINDS = {
    rb"\s*%PDF-": "a PDF",
    rb"\s*{\\rtf": "an RTF document",
    rb"PK\x03\x04": "a Word or other zipped document",
    rb"\xd0\xcf\x11\xe0": "a Word document",
    rb"bplist|From: <Saved by|MIME-Version:": "a web archive",
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|\0...ftyp": "an image",
}


def names_a_file(article: str) -> bool:
    """Whether this is a file's name where an article's text was expected."""
    ends_so = re.search(r"\.(te?xt|md|html?|pdf|rtf|docx?|odt)(\.gz)?$", article[-10:], re.I)
    return bool(ends_so) and len(article) < 260 and "\n" not in article


def story_of(text: str, name: object) -> str:
    """The text itself, unless it is a whole web page."""
    return web_pages.read_page(text, name).story if web_pages.is_page(text) else text


def _read(raw: IO[bytes], name: Path | str) -> str:
    start = raw.read(64)
    raw.seek(0)
    for signature, kind in _KINDS.items():
        if re.match(signature, start, re.S):
            raise UserError(f"{name} is {kind}. Save the story as plain text, and give that.")
    with as_text(raw, name) as file:
        text = file.read(web_pages.MAX_PAGE)
    if len(re.findall("[\0-\x08\x0e-\x19]", text[:2000])) > 2 + len(text[:2000]) / 50:
        raise UserError(f"{name} is not text. Save the story as plain text, and give that.")
    return story_of(text, name)


def read_story(path: Path) -> str:
    """Of any length. The path - is standard input."""
    if str(path) == "-":
        return _read(io.BytesIO(sys.stdin.buffer.read(web_pages.MAX_PAGE)), "Standard input")
    with open_bytes(path) as raw:
        return _read(raw, path)


def read_article(path: Path) -> str:
    article = read_story(path)
    if not article.strip() or len(article) > MAX_ARTICLE:
        raise UserError(f"{path} is blank or too long. Give 1 to {MAX_ARTICLE:,} characters.")
    return article
