"""A news page's story and headline, found with trafilatura, which is an optional extra."""

import re
from typing import Any, NamedTuple

from support.base.messages import extra
from support.reading.scraping import Figure, take_figures, text_of

MAX_PAGE = 20_000_000  # characters
_PAYWALL = r"""isAccessibleForFree["']\s*:\s*["']?false|content_tier["'] content=["']locked"""
_BARRIERS = {  # signs that count only where there is hardly any story
    "challenge page": r"just a moment|captcha|cf-chl|(verify|that) you are (a )?human",
    "paywall": r"paywall|(subscribe|log ?in|sign in) to (continue|read|keep)|subscribers only",
}


class Page(NamedTuple):
    story: str
    headline: str
    figures: list[Figure]
    url: str  # that it gives as its own, or ''
    base: str  # for its relative addresses, or ''
    problem: str  # why it is no article to collect, or ''


def _headline(tree: Any) -> str:
    """The heading that the page's title repeats, as the title often adds the site's name."""
    titles = [*tree.xpath("//meta[@property='og:title']/@content"), tree.findtext(".//title") or ""]
    headings = [text_of(heading) for heading in tree.xpath("//h1 | //h2")]
    repeated = [text for text in headings if text and any(text in title for title in titles)]
    others = [*titles[:-1], *map(text_of, tree.xpath("//h1")), titles[-1]]
    return max(repeated, key=len, default="") or " ".join(next(filter(None, others), "").split())


def _without(paragraph: str, caption: str) -> str:
    """Drop the sentences that repeat a caption. A name or a short phrase is no repeat."""
    if paragraph.rstrip(".") == caption:
        return ""
    while len(caption.split()) >= 5 and caption in paragraph:
        before, _, after = paragraph.partition(caption)
        ends = [mark.end() for mark in re.finditer(r"[.!?][”\"]? ", before)]
        rest = re.split(r"[.!?][”\"]?(?: |$)", after, maxsplit=1)[1:]
        paragraph = "".join([before[: max(ends, default=0)], *rest]).strip()
    return paragraph


def _problem(html: str, tree: Any, story: str, saved: bool) -> str:
    read_by_a_subscriber = saved and len(story) > 1000  # a fetched page may only hide its story
    if re.search(_PAYWALL, html, re.I) and not read_by_a_subscriber:
        return "paywall"
    for name, signs in _BARRIERS.items():
        if len(story) < 400 and re.search(signs, html, re.I):
            return name
    if {"archive", "blog", "search"} & set(tree.xpath("string(//body/@class)").split()):
        return "list of stories"  # as WordPress marks one
    return "" if len(story) >= 100 else "no story"


def read_page(html: str, name: object, saved: bool = True) -> Page:
    """No caption is left in the story, or a model would learn to copy it."""
    trafilatura = extra("trafilatura", "trafilatura", f"{name} is a web page. Finding its story")
    tree = trafilatura.load_html(html)
    if tree is None:
        return Page("", "", [], "", "", "no story")
    headline = _headline(tree)
    url = tree.xpath("string(//link[@rel='canonical']/@href)")
    base = tree.xpath("string(//base/@href)")
    figures = take_figures(tree)
    unwanted = ["//figcaption", "//nav", "//footer", "//select", "//h1"]
    text = trafilatura.extract(
        tree, include_comments=False, include_tables=False, prune_xpath=unwanted
    )
    paragraphs = [" ".join(line.split()) for line in (text or "").splitlines()]
    if headline and paragraphs and paragraphs[0].endswith(headline):  # or a trail of links to it
        del paragraphs[0]
    whole = " ".join([headline, *paragraphs])
    captions = sorted({figure.caption.rstrip(".") for figure in figures if figure.caption})
    for caption in filter(whole.__contains__, captions):
        paragraphs = [_without(paragraph, caption) for paragraph in paragraphs]
        headline = _without(headline, caption)
    story = "\n\n".join(filter(None, paragraphs))
    return Page(story, headline, figures, url, base, _problem(html, tree, story, saved))
