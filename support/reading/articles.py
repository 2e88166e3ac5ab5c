"""An article's text, from a text file or a saved web page."""

import re
import sys
from pathlib import Path

from support.base.text_files import NotText, decode, read_bytes
from support.reading.web_pages import read_page

MAX_ARTICLE = 500_000  # characters

BYLINE = re.compile(r"\s*(?:By|BY)(?: (?:[A-ZÀ-Þ][\w’'-]+|[A-Z]\.|and)){2,7} *\n\s*(?=[^a-z\s])")


def names_a_file(article: str) -> bool:
    """Whether this is a file's name where an article's text was expected."""
    ends_so = re.search(r"\.(te?xt|md|html?|pdf|rtf|docx?|odt)(\.gz)?$", article[-10:], re.I)
    return bool(ends_so) and len(article) < 260 and "\n" not in article


def story_of(text: str, name: object) -> str:
    """The text itself, unless it is a whole web page. Then only the page's story."""
    if not re.match(r"(?is)\s*(?=<).{0,5000}?<(!doctype html|html|head)[\s>]", text):
        return text
    return read_page(text, name).story


def read_article(path: Path) -> str:
    """From a text file or a saved web page. The path - is standard input."""
    content = sys.stdin.buffer.read() if str(path) == "-" else read_bytes(path)
    if re.match(rb"\s*(%PDF-|{\\rtf|PK\x03\x04|From: <Saved by|MIME-Version:)", content):
        raise NotText(f"{path} is PDF, RTF, Word or a web archive. Save it as plain text.")
    return story_of(decode(content, path), path)
