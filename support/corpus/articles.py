"""An article's text from its own file: plain text, or the story of a saved web page."""

import io
import re
import sys
from pathlib import Path
from typing import IO

from metrics import UserError, say_once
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
_MARKUP = {
    r"!\[[^\[\]]*]\([^()]*\)|^ *(?:> ?)+|^ *[-=*_]{3,}$": "",  # pictures, quotations and rules
    r"\[([^\[\]]+)]\((?:https?:|[/#])\S*?\)(?!\))": r"\1",  # links
    r"(?<![\w*])(\*{1,3}|_{1,3}|`)(?=[^\s*_])([^*_`\n]+)(?<=\S)\1(?!\w)": r"\2",  # emphasis
    r"^ *(?:#{1,6}|[•●▪◦·*+-]|\d\d?[.)])[ \t]+": r"\n\n",  # headings and bullets
    # Datelines: "OSLO, May 3 (AP) —", "Oslo (AP) —" and "(CNN) —"
    r"^(?:[A-Z][A-Z .’'-]{2,30}(?:, [\w .]{2,20}){,2}|(?:[\w .,]{,40}\([A-Z]\w+\)))"
    r" ?(?:—|–|--| - ) *(?=[A-Z“\"])": "",
}
_NOT_STORY = re.compile(
    r"""(\S+\s){,3}\S*[^\s.!?”’"')]                                   # a few words, and no sentence
    | (?i:(\w+\s)?by|updated|published):?\s[A-Z\d].{,120}[^.!?”’"']   # a byline or a date
    | (?i:(\w+\s)?by)(\s[A-Z]\S*|\sand)+
    | (Copyright\s[©\d]|©|\(Reporting\sby).{,200}""",
    re.X,
)


def names_a_file(article: str) -> bool:
    """Whether this is a file's name where an article's text was expected."""
    ends_so = re.search(r"\.(te?xt|md|html?|pdf|rtf|docx?|odt)(\.gz)?$", article[-10:], re.I)
    return bool(ends_so) and len(article) < 260 and "\n" not in article


def story_of(text: str, name: object) -> str:
    """The text itself, unless it is a whole web page."""
    return web_pages.read_page(text, name).story if web_pages.is_page(text) else text


def tidy(article: str) -> str:
    """An article to caption, as people paste one: without Markdown, the dateline, the byline and
    the page's menus. A corpus to train on is not tidied."""
    text = article
    if max(map(len, text.split("\n"))) > 100:  # the lines are not wrapped, so each is a paragraph
        text = text.replace("\n", "\n\n")
    for markup, plain in _MARKUP.items():
        text = re.sub(markup, plain, text, flags=re.M)
    paragraphs = [" ".join(part.split()) for part in re.split(r"\n\s*\n", text) if part.strip()]
    story = [paragraph for paragraph in paragraphs if not _NOT_STORY.fullmatch(paragraph)]
    if story and story != paragraphs:
        say_once("Lines such as a byline or a menu are left out of the article.")
    return "\n\n".join(story) or article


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
