"""Which of a table's columns is the caption, the article, the image and so on."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from metrics import Fields, TextFields, UserError
from support.corpus.images import is_address
from support.corpus.table_files import column, listed

_NAMES = {  # ours, and then the usual others, the likeliest first
    "caption": "caption captions image_caption photo_caption cutline",
    "article": "article article_text article_body body body_text content story maintext full_text "
    "paragraphs context",
    "article_path": "article_path article_file",
    "image": "image image_path file_name filename img images image_file image_name image_filename "
    "img_path photo picture photo_path file path",
    "headline": "headline title heading",
    "id": "id",
    "article_id": "article_id",
    "source": "source",
    "split": "split",
}
_PICTURE = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?|hei[cf]|avif)(\?\S*)?\s*$", re.I)


def _is_picture(value: Any) -> bool:
    value = listed(value)
    if isinstance(value, list):
        return bool(value) and _is_picture(value[0])
    if isinstance(value, dict):  # Hugging Face's: bytes and path
        return isinstance(value.get("bytes"), bytes) or _is_picture(value.get("path"))
    return isinstance(value, bytes) or (
        isinstance(value, str) and bool(_PICTURE.search(value[-500:]))
    )


class Columns:
    """Renames each row's fields to ours, and remembers what it did. `given` are OURS=THEIRS."""

    def __init__(self, given: Sequence[str] = (), captioned: bool = True) -> None:
        self._captioned = captioned
        self._given = {}
        for pair in given:
            ours, equals, theirs = pair.partition("=")
            if not equals or ours not in _NAMES:
                raise UserError(
                    f"--columns {pair} is unclear. Give OURS=THEIRS, as in article=body, where "
                    f"ours is one of {', '.join(_NAMES)}."
                )
            self._given[ours] = column(theirs)
        self._used: TextFields = {}  # theirs -> ours
        self._seen: dict[str, None] = {}
        self._pictures: dict[str, None] = {}  # columns that look like image files

    def _choose(self, names: Collection[str], pictures: Collection[str] = ()) -> TextFields:
        """Ours -> theirs."""
        chosen = {ours: theirs for ours, theirs in self._given.items() if theirs in names}
        free = set(names) - set(self._given.values())
        for ours, usual in _NAMES.items():
            wants_caption = self._captioned and "caption" not in chosen
            found = [name for name in usual.split() if name in free]
            if ours == "image":  # `file_name` or `photo` may be anything, so its value must tell
                own = [name for name in found if name in ("image", "image_path")]
                found = [name for name in found if name in pictures] + own
            if ours == "article" and found and "text" in free and not wants_caption:
                found.append("text")
            if found and ours not in self._given:
                if ours in ("caption", "article") and found[1:] and ours not in found:
                    raise UserError(
                        f"The {ours} could be in the column {' or '.join(found)}. "
                        f"Say which, as in --columns {ours}={found[-1]}."
                    )
                chosen[ours] = found[0]
        if "text" in free and "text" not in chosen.values():  # whichever is still wanted
            has_article = {"article", "article_path"} & {*chosen, *self._given}
            chosen.setdefault("caption" if has_article else "article", "text")
        return chosen

    def fits(self, names: list[str]) -> bool:
        chosen = self._choose(names)
        has_article = "article" in chosen or "article_path" in chosen
        is_nytimes = "parsed_section" in names
        return is_nytimes or (has_article and ("caption" in chosen or not self._captioned))

    def __call__(self, fields: Fields) -> Fields:
        pictures = [name for name, value in fields.items() if _is_picture(value)]
        self._pictures.update(dict.fromkeys(pictures))
        chosen = self._choose(fields, [n for n in pictures if not is_address(str(fields[n]))])
        self._seen.update(dict.fromkeys(fields))
        self._used.update({theirs: ours for ours, theirs in chosen.items()})
        return {ours: fields[theirs] for ours, theirs in chosen.items()}

    def report(self, source: object, has_images: bool) -> str:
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
        if ignored:
            text += f" Ignored: {', '.join(ignored[:30])}."
        if self._pictures and not has_images and "image" not in self._given:
            name = next(iter(self._pictures))
            text += (
                f"\nWarning: no images are used, though '{name}' seems to name some. If they are "
                f"files on this machine, give --columns image={name}."
            )
        return text
