"""`data.py collect`: news pages to a table of captions, articles and photos (GoodNews §3)."""

import base64
import hashlib
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from PIL.Image import Image

from support.base.aliases import Fields, TextFields
from support.base.digests import digest
from support.base.files import is_taken, json_line, locked, replacing, write_json
from support.base.messages import UserError, extra, printable, progress, say
from support.base.text_files import decode, read_text
from support.collecting.addresses import from_nyt, listed_in
from support.collecting.visiting import (
    MAX_BYTES,
    PACKAGES,
    Later,
    Skip,
    Visitor,
    as_declared,
    joined,
)
from support.reading import web_pages
from support.reading.photos import decode_image
from support.reading.scraping import Figure

SIDE = 256  # pixels, on a picture's short side
_STATE = ".collected"  # a file for each page that is done


def _is_address(name: str) -> bool:
    return bool(re.match("https?://", name, re.I))


class Saved:
    """A folder of pages, read as if it were a site. Nothing outside it is opened."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._hosts = [path.name for path in self.folder.glob("*.*") if path.is_dir()]  # wget's

    def pages(self) -> list[str]:
        names = []
        for path in self.folder.rglob("*"):
            is_page = path.suffix.lower() in (".html", ".htm") and path.is_file()
            if is_page and not path.is_symlink() and not path.parent.name.endswith("_files"):
                names.append(quote(bytes(path.relative_to(self.folder))).replace("%5C", "/"))
        return [f"/{name}" for name in sorted(names)]

    def get(self, url: str) -> tuple[str, bytes]:
        with suppress(ValueError, OSError):
            parts = urlsplit(url)
            name = unquote(parts.path).lstrip("/")
            names = [name, f"{name}?{parts.query}", *(f"{host}/{name}" for host in self._hosts)]
            if name.count("/") > 1:  # the site may have stood in a folder of its host
                names.append(name.partition("/")[2])
            for one in names if parts.scheme in ("", "http", "https") else []:
                path = (self.folder / one).resolve()
                if path.is_relative_to(self.folder) and path.is_file():
                    with open(path, "rb") as file:
                        return url, as_declared(file.read(MAX_BYTES))
        raise Later("not in the folder")


def _store(image: Image, out: Path) -> str:
    width, height = (round(side * SIDE / min(image.size)) for side in image.size)
    stored = io.BytesIO()
    image.resize((width, height)).save(stored, "JPEG", quality=92)
    name = f"images/{hashlib.sha256(stored.getvalue()).hexdigest()[:20]}.jpg"
    with replacing(out / name) as file:
        file.write(stored.getvalue())
    return name


def _photo(figure: Figure, base: str, site: Visitor | Saved, out: Path) -> str:
    """The first of its addresses that gives a photo."""
    if not figure.caption:
        raise Skip("no caption, or only a credit")
    if figure.addresses == [""]:
        raise Skip("caption with no photo that is surely its own")
    reasons: list[Skip] = []
    for address in figure.addresses[: 4 if isinstance(site, Visitor) else None]:
        try:
            if address.startswith("data:"):
                image = decode_image(base64.b64decode(address.partition(",")[2] + "=="), "")
            else:
                image = decode_image(site.get(joined(base, address))[1], "")
        except Skip as reason:
            reasons.append(reason)
        except (UserError, ValueError) as error:
            reasons.append(Skip(getattr(error, "reason", "truncated or unreadable image")))
        else:
            if min(image.size) >= 100 and max(image.size) <= 4 * min(image.size):
                return _store(image, out)
            reasons.append(Skip("icon or banner"))
    raise reasons[0] if reasons else Skip("logo or icon")


def _visit(url: str, known: TextFields, site: Visitor | Saved, out: Path) -> Fields:
    """A page's article, its photos, and what was skipped. Or what a sitemap or feed lists."""
    result: Fields = {"url": url, "photos": [], "skipped": [], "again": False}

    def skip(what: str, reason: Exception) -> None:
        result["skipped"].append(f"{what}: {reason if isinstance(reason, Skip) else 'not text'}")
        result["again"] |= isinstance(reason, Later)

    try:
        place, content = site.get(url)
        text = decode(content, url, MAX_BYTES).lstrip()
        if text.startswith("<") and (listed := listed_in(text)):
            return {"listed": [joined(place, address) for address in listed]}
        page = web_pages.read_page(text[: web_pages.MAX_PAGE], url, isinstance(site, Saved))
        if page.problem or not page.figures:
            raise Skip(page.problem or "no captioned photo")
        base = joined(place, page.base)
        if isinstance(site, Saved):
            place = page.url if _is_address(page.url) else unquote(url).lstrip("/")
        source = urlsplit(place).hostname or getattr(site, "folder", out).name
    except (Skip, UserError, ValueError) as reason:
        skip("page", reason)
        return result
    article = {"article": page.story, "headline": page.headline, "url": place}
    article |= {"source": source.removeprefix("www.")}
    result["article"] = article | {name: value for name, value in known.items() if value}
    for figure in page.figures:
        try:
            photo = {"caption": figure.caption, "credit": figure.credit}
            result["photos"].append(photo | {"image": _photo(figure, base, site, out)})
        except Skip as reason:
            skip("photo", reason)
    return result


def _write_table(out: Path) -> Fields:
    """Add new photos to news.jsonl, whose rows may have been corrected or deleted by hand.
    A photo is added once, unless it is in so many stories as to be the site's own."""

    def visited() -> Iterator[Fields]:
        return (json.loads(path.read_bytes()) for path in paths)

    paths = sorted((out / _STATE).glob("*.json"))
    shown = {(p["image"], one["article"]["headline"]) for one in visited() for p in one["photos"]}
    uses = Counter(image for image, _ in shown)
    rows = added = b""
    with suppress(FileNotFoundError):
        added = rows = (out / "news.jsonl").read_bytes()
        added += (out / _STATE / "added").read_bytes()
    earlier = set(re.findall(r"images/\w+\.jpg", added.decode(errors="replace")))
    kept: set[str] = set()
    skipped: Counter[str] = Counter()
    with replacing(out / "news.jsonl") as table, replacing(out / "skipped.txt") as listed:
        table.write(rows.rstrip() + b"\n" if rows else b"")
        for page in visited():
            for photo in page["photos"]:
                if photo["image"] in kept or uses[photo["image"]] > max(2, len(paths) / 10):
                    page["skipped"].append("photo: repeated")
                    continue
                kept.add(photo["image"])
                if photo["image"] not in earlier:
                    record = {"id": Path(photo["image"]).stem} | photo | page["article"]
                    table.write(json_line(record))
            skipped.update(page["skipped"])
            for reason in page["skipped"]:
                listed.write(f"{reason}\t{printable(page['url'])}\n".encode(errors="replace"))
    write_json(out / _STATE / "added", sorted(earlier | kept))
    counts = {"pages": len(paths), "kept": len(kept), "skipped": dict(skipped.most_common())}
    return {"out": str(out), **counts}


def _plan(source: str, nyt: str, out: Path, delay: float) -> tuple[Visitor | Saved, Fields]:
    """Where the pages come from, and what is already known of each."""
    if nyt:
        return Visitor(delay), from_nyt(nyt, out / _STATE / "months")
    if not _is_address(source) and Path(source).is_dir():
        saved = Saved(Path(source))
        return saved, {url: {} for url in saved.pages()}
    listed = [source]
    if not _is_address(source):
        listed = listed_in(read_text(Path(source)))
    return Visitor(delay, listed), {url.partition("#")[0]: {} for url in listed}


def collect(source: str, out: Path, delay: float, nyt: str) -> Fields:
    """Resume from wherever an earlier run into `out` stopped. Returns counts of all so far."""
    extra("trafilatura", PACKAGES, "Collecting")
    out = out.resolve()
    if not 0 <= delay < 1e6:
        raise UserError(f"--delay is {delay}. Give a number of seconds.")
    if is_taken(out) and not (out / _STATE).is_dir():
        raise UserError(f"{out} exists and holds something else. Choose another --out.")
    with locked(out, wait=False):
        site, known = _plan(source, nyt, out, delay)
        if not known:
            raise UserError(f"{source or nyt} lists no pages. Give addresses or saved .html files.")
        (out / _STATE).mkdir(parents=True, exist_ok=True)
        later = 0
        try:
            waiting = list(known)  # it grows with each sitemap or feed
            for url in progress(iter(waiting), "Collecting", unit=" pages"):
                # A saved page goes by its folder and its content, as file names are used again.
                name = f"{site.folder}{site.get(url)}" if isinstance(site, Saved) else url
                path = out / _STATE / f"{digest(name)}.json"
                before = json.loads(path.read_bytes()) if path.exists() else {}
                if not before.get("again", True):
                    continue
                fields = {"article_id": path.stem} | known.get(url, {})
                result = _visit(url, fields, site, out)
                if "listed" in result:
                    waiting += sorted(set(result["listed"]) - set(waiting))
                    continue
                earlier = before.get("photos", [])
                result["photos"] += [photo for photo in earlier if photo not in result["photos"]]
                write_json(path, before | result)  # a page that has gone keeps what it gave
                later += result["again"]
        finally:  # so that what there is can be used, even after Ctrl-C
            counts = _write_table(out)
    if later:
        say(f"{later:,} pages had a temporary problem. The same command tries them again.")
    if not counts["kept"]:
        reasons = ", ".join(counts["skipped"])
        raise UserError(f"Nothing was collected ({reasons}). See {out / 'skipped.txt'}.")
    return counts


def as_text(result: Fields) -> str:
    lines = ["{kept:,} captioned photos from {pages:,} pages, in {out}".format(**result)]
    lines += [f"Skipped {reason}: {count:,}" for reason, count in result["skipped"].items()]
    return "\n".join(lines)
