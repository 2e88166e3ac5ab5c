"""Which column of a table holds the caption, the article and the rest."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

from support.base.aliases import Fields, TextFields
from support.base.messages import UserError
from support.base.tables import MAX_CAPTION, column, listed
from support.reading.photos import is_address

_COLUMNS = {  # each of our fields, with the names that tables give it, the likeliest first
    "caption": "caption captions image_caption photo_caption cutline",
    "article": "article article_text article_body body body_text content story maintext full_text "
    "paragraphs context",
    "article_path": "article_path article_file",
    "image": "image image_path",  # or else the column that holds picture files
    "headline": "headline title heading",
    "id": "id _id",
    "article_id": "article_id",
    "source": "source",
    "split": "split",
}
_PICTURE_FILE = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?|hei[cf]|avif)(\?\S*)?\s*$", re.I)
_PICTURE_BYTES = re.compile(rb"(?s)\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II\*\0|MM\0\*|....ftyp")


def _is_picture(value: Any) -> bool:
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, dict):  # Hugging Face's
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str):
        return bool(_PICTURE_FILE.search(value[-500:])) and not is_address(value)
    return isinstance(value, bytes) and bool(_PICTURE_BYTES.match(value))


def _unclear(ours: str, found: list[str]) -> UserError:
    return UserError(
        f"The {ours} could be in the column {' or '.join(found)}. "
        f"Say which, as in --columns {ours}={found[-1]}."
    )


class Columns:
    """Renames each row's fields to ours, and remembers what it did. `given` are OURS=THEIRS."""

    def __init__(
        self, given: Sequence[str] = (), captioned: bool = True, uses_images: bool = True
    ) -> None:
        self.captioned = captioned
        self._uses_images = uses_images
        self._given = {}
        for pair in given:
            ours, equals, theirs = pair.partition("=")
            if not equals or ours not in _COLUMNS:
                raise UserError(
                    f"--columns {pair} is unclear. Give OURS=THEIRS, as in article=body, where "
                    f"ours is one of {', '.join(_COLUMNS)}."
                )
            self._given[ours] = column(theirs)
        self._used: TextFields = {}  # theirs -> ours
        self._seen: dict[str, None] = {}
        self._pictures: str | None = None  # what `_picture_column` found

    def _choose(self, names: Collection[str]) -> TextFields:
        """For each of our fields, the column that holds it."""
        chosen = {ours: theirs for ours, theirs in self._given.items() if theirs in names}
        free = set(names) - set(self._given.values())
        for ours, usual in _COLUMNS.items():
            wants_caption = self.captioned and "caption" not in chosen
            found = [name for name in usual.split() if name in free]
            if ours == "article" and found and "text" in free and not wants_caption:
                found.append("text")
            if found and ours not in self._given:
                if ours in ("caption", "article") and found[1:] and ours not in found:
                    raise _unclear(ours, found)
                chosen[ours] = found[0]
        if "text" in free and "text" not in chosen.values():  # whichever is still wanted
            has_article = {"article", "article_path"} & {*chosen, *self._given}
            chosen.setdefault("caption" if has_article else "article", "text")
        return chosen

    def suffice(self, ours: Collection[str]) -> bool:
        has_article = "article" in ours or "article_path" in ours
        return has_article and ("caption" in ours or not self.captioned)

    def fits(self, theirs: list[str]) -> bool:
        return "parsed_section" in theirs or self.suffice(self._choose(theirs))  # NYTimes800k's

    def _picture_column(self, table: Iterable[Fields]) -> str:
        """If no row has an image by name: the one column whose cells are mostly picture files."""
        votes: Counter[str] = Counter()  # 1 for a picture file, and -1 for any other value
        for row in table:
            if "image" in (chosen := self._choose(row)):
                return ""
            for name in row.keys() - chosen.values():
                if (cell := listed(row[name])) and str(cell).strip() not in ("", "nan"):
                    votes[name] += 1 if _is_picture(cell) else -1
        found = sorted(name for name in votes if votes[name] > 0)
        if len(found) > 1 and self._uses_images:
            raise _unclear("image", found)
        return found[0] if len(found) == 1 else ""

    def __call__(self, row: Fields, table: Callable[[], Iterable[Fields]]) -> Fields:
        """`table` reads all the rows again, which is needed once at most."""
        chosen = self._choose(row)
        if "image" not in {*chosen, *self._given}:
            if self._pictures is None:
                self._pictures = self._picture_column(table())
            if self._pictures and self._pictures in row:
                chosen["image"] = self._pictures
        self._seen.update(dict.fromkeys(row))
        self._used.update({theirs: ours for ours, theirs in chosen.items()})
        return {ours: row[theirs] for ours, theirs in chosen.items()}

    def report(self, source: object) -> str:
        """Once every row is read: what was used and what was not."""
        for ours, theirs in self._given.items():
            if theirs and theirs not in self._seen:
                raise UserError(
                    f"{source} has no column '{theirs}' for --columns {ours}. "
                    f"Choose from {', '.join(list(self._seen)[:30])}."
                )
        used = [name if name == ours else f"{name} as {ours}" for name, ours in self._used.items()]
        ignored = [name for name in self._seen if name and name not in {*self._used, "synthetic"}]
        text = f"Columns used: {', '.join(used) or 'none'}."
        return f"{text} Ignored: {', '.join(ignored[:30])}." if ignored else text


def as_text(value: object) -> str:
    """A field as text: numbers are fine as ids, and a list of paragraphs as an article."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    if isinstance(value, dict | list | bool):
        raise TypeError(f"expected text, found {type(value).__name__}")
    if isinstance(value, float):  # pandas writes NaN for a blank and 7.0 for 7
        return "" if value != value else str(value).removesuffix(".0")
    return "" if value is None else str(value).strip()


def optional_text(value: Any) -> str:
    """An id, a headline or a source. NewsAPI, the Times and MongoDB keep some in an object."""
    if isinstance(value, dict):
        keys = "name", "main", "$oid", "$numberInt", "$numberLong"
        value = next((value[key] for key in keys if value.get(key)), None)
    with suppress(TypeError):
        return as_text(value)[:MAX_CAPTION]
    return ""
