"""Which pages to collect: from a list, a sitemap, a feed, or the New York Times Archive API."""

import html
import json
import os
import re
from datetime import datetime
from pathlib import Path
from urllib.parse import quote

from support.base.aliases import TextFields
from support.base.files import write_json
from support.base.messages import UserError, progress
from support.collecting.visiting import Refused, Skip, Visitor

NYT_ARCHIVE = "https://api.nytimes.com/svc/archive/v1/{year}/{month}.json"
NYT_DELAY = 12.0  # seconds: it allows 5 calls a minute, and 500 a day
_LIST = r"\s*(<[?!][^>]*>\s*)*<(urlset|sitemapindex|rss|feed|rdf:RDF)\b"
_LINK = r"""(?xs) (?: <loc> | <item\b (?:(?!</item).)*? <link> ) \s* (?:<!\[CDATA\[)? ([^<>\s\]]+)
    | <entry\b (?:(?!</entry).)*? <link\b (?![^>]*rel=.(?!alternate)) [^>]* href=.([^"']+)"""
Known = dict[str, TextFields]  # address -> fields that its page need not be asked for


def listed_in(text: str) -> list[str]:
    """The addresses of a sitemap, an RSS or Atom feed, or a text with one on each line."""
    if text.lstrip().startswith("<"):
        found = re.findall(_LINK, text) if re.match(_LIST, text) else []
        return [html.unescape("".join(parts)) for parts in found]
    lines = (line.strip().strip('"') for line in text.splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def _months(span: str) -> list[tuple[int, int]]:
    month = r"(\d{4})-(0?[1-9]|1[0-2])"
    if found := re.fullmatch(f"{month}:{month}", span if ":" in span else f"{span}:{span}"):
        first, last = (12 * int(found[i]) + int(found[i + 1]) - 1 for i in (1, 3))
        if first <= last:
            return [(n // 12, n % 12 + 1) for n in range(first, last + 1)]
    raise UserError(f"--nyt {span} is unclear. Give FROM:TO, as in 2010-01:2018-06.")


def from_nyt(span: str, folder: Path) -> Known:
    """Each month is kept in `folder`. It is asked for again only if it was not over at the time."""
    months = _months(span)
    if not (key := os.environ.get("NYT_API_KEY", "").strip()):
        raise UserError("--nyt needs a key from developer.nytimes.com. Put it in NYT_API_KEY.")
    visitor = Visitor(NYT_DELAY, [NYT_ARCHIVE])
    known: Known = {}
    for year, month in progress(months, "Listing", unit=" months"):
        path = folder / f"{year}-{month:02}.json"
        over = datetime(year + month // 12, month % 12 + 1, 3)  # with time for the last stories
        if not path.exists() or datetime.fromtimestamp(path.stat().st_mtime) < over:
            url = f"{NYT_ARCHIVE.format(year=year, month=month)}?api-key={quote(key)}"
            try:
                docs = json.loads(visitor.get(url, robots=False)[1])["response"]["docs"]
                listed = {
                    doc["web_url"]: {
                        "article_id": doc["_id"].rpartition("/")[2],
                        "headline": (doc.get("headline") or {}).get("main") or "",
                    }
                    for doc in docs
                    if doc.get("web_url")
                }
            except Refused:
                raise UserError("The Archive API refused the key. Check NYT_API_KEY.") from None
            except (Skip, ValueError, KeyError, TypeError) as error:
                cause = error if isinstance(error, Skip) else "not the expected JSON"
                message = f"The Archive API gave no {path.stem} ({cause}). Try again later."
                raise UserError(message) from None
            write_json(path, listed)
        known |= json.loads(path.read_bytes())
    return known
