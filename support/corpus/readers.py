"""Sources to records: the GoodNews release, the Visual News release and users' own tables."""

import hashlib
import os
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from data import SPLITS
from metrics import UserError, cache_folder
from support.corpus import articles, layouts
from support.corpus.articles import MAX_ARTICLE as MAX_ARTICLE
from support.corpus.columns import Columns
from support.corpus.images import is_address
from support.corpus.table_files import Row, listed, read_rows
from support.files import MissingExtra, replacing

MAX_CAPTION = 5_000  # characters


class Record(NamedTuple):
    where: str  # its place in the source, for messages
    id: str = ""
    caption: str = ""
    article: str = ""
    image: str = ""  # an absolute path; empty if the record names none
    article_id: str = ""
    headline: str = ""
    source: str = ""
    split: str = ""  # one of SPLITS; empty if the record names none
    synthetic: bool = False
    problem: str = ""  # why it must be skipped
    detail: str = ""


def find_source(source: Path) -> Path:
    """The file that lists the records, or the first such, given that file or its folder."""
    return next(iter(layouts.find_tables(source)))


def _text(value: object) -> str:
    """A field as text: numbers are fine as ids, and a list of paragraphs as an article."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    if isinstance(value, dict | list | bool):
        raise TypeError(f"expected text, found {type(value).__name__}")
    if isinstance(value, float):  # pandas writes NaN for a blank and 7.0 for 7
        return "" if value != value else str(value).removesuffix(".0")
    return "" if value is None else str(value).strip()


def _optional(value: Any) -> str:
    """Such a field never costs a record. NewsAPI, the Times and MongoDB keep some in an object."""
    if isinstance(value, dict):
        value = value.get("name") or value.get("main") or value.get("$oid")
    with suppress(TypeError):
        return _text(value)[:MAX_CAPTION]
    return ""


def _locate(name: str, folders: list[Path]) -> str:
    """Where a named file is, or where it was first looked for."""
    name = name.replace("\\", "/")
    spellings = [name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
    places = [os.path.join(folder, spelling) for folder in folders for spelling in spellings]
    return os.path.abspath(next(filter(os.path.isfile, places), places[0]))


def _unpacked(image: bytes) -> str:
    """An image that a table holds becomes a file in the cache, named for its bytes."""
    name = hashlib.sha256(image).hexdigest()[:32]
    path = cache_folder("data") / "images" / name[:2] / name
    if not path.exists():
        with replacing(path) as file:
            file.write(image)
    return str(path)


def _image(value: Any, folders: list[Path]) -> str:
    value = listed(value)
    if isinstance(value, list):
        if len(value) > 1:
            raise TypeError("several images; give each its own record")
        value = value[0] if value else None
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return _unpacked(value)
    name = _text(value)
    return name if not name or is_address(name) else _locate(name, folders)


def _with_story(record: Record, named: str, home: Path) -> Record:
    """The article may be a whole web page, or in a file of its own."""
    if articles.names_a_file(record.article):
        exists = os.path.isfile(_locate(record.article, [home]))
        named = record.article if exists or " " not in record.article else ""
    elif record.article:
        named = ""
    if is_address(named or record.article):
        return record._replace(problem="article is a web address", detail=named or record.article)
    if not named:
        return record._replace(
            article=articles.story_of(record.article, f"The article of {record.where}")
        )
    path = Path(_locate(named, [home]))
    try:
        return record._replace(article=articles.read_story(path))
    except MissingExtra:
        raise
    except (UserError, OSError) as error:
        if os.path.isfile(path):
            return record._replace(problem="unreadable article", detail=str(error))
        return record._replace(problem="missing article", detail=str(path))


def _record(row: Row, columns: Columns, home: Path, folders: list[Path], captioned: bool) -> Record:
    fields = columns(row.fields)
    optional = {n: _optional(fields.get(n)) for n in ("id", "article_id", "headline", "source")}
    optional["id"] = optional["id"] if "id" in fields else row.key
    record = Record(row.where, synthetic=row.fields.get("synthetic") is True, **optional)
    try:
        caption = listed(fields.get("caption"))
        if isinstance(caption, list) and len(caption) > 1:
            raise TypeError("several captions; give each its own record")
        record = record._replace(
            caption=_text(caption),
            article=_text(listed(fields.get("article"))),
            image=_image(fields.get("image"), folders),
            split=layouts.split_name(_text(fields.get("split"))),
        )
        record = _with_story(record, _text(fields.get("article_path")), home)
    except TypeError as error:
        return record._replace(problem="field of the wrong type", detail=str(error))
    if record.problem:
        return record
    if (captioned and "caption" not in fields) or not {"article", "article_path"} & set(fields):
        return record._replace(problem="no caption or article field", detail=", ".join(row.fields))
    if len(record.article) > MAX_ARTICLE:
        return record._replace(article="", problem=f"article over {MAX_ARTICLE:,} characters")
    if len(record.caption) > MAX_CAPTION:
        return Record(row.where, record.id, problem=f"caption over {MAX_CAPTION:,} characters")
    if record.split and record.split not in SPLITS:
        return record._replace(problem="unknown split name", detail=record.split)
    if is_address(record.image):
        return record._replace(problem="image is a web address", detail=record.image)
    return record if captioned else record._replace(article=articles.tidy(record.article))


def _read_table(
    path: Path, images: Path | None, captioned: bool, columns: Columns
) -> Iterator[Record]:
    home = path.parent
    usual = [home / n for n in ("images", "resized", "images_processed") if (home / n).is_dir()]
    splits = layouts.read_splits(home)
    for row in read_rows(path, ("caption", "article") if captioned else ("article",), columns.fits):
        folders = [*usual, home]
        is_article = row.key or (row.fields.get("id") and "caption" not in row.fields)
        if is_article and isinstance(row.fields.get("images"), dict):
            samples = layouts.goodnews_samples(row, splits)
        elif isinstance(row.fields.get("parsed_section"), list):
            samples = layouts.nytimes_samples(row)
        else:
            samples = iter([row])
            folders = [home, *usual]
        for sample in samples:
            if sample.problem:
                yield Record(
                    sample.where, _optional(sample.fields.get("id")), problem=sample.problem
                )
            else:
                yield _record(sample, columns, home, [images] if images else folders, captioned)


def read_records(
    source: Path, images: Path | None = None, captioned: bool = True, columns: Columns | None = None
) -> Iterator[Record]:
    """Every record of a source, in order. Those that cannot be used carry a `problem`.
    Unless it is `captioned`, a table needs no captions."""
    tables = layouts.find_tables(source)
    if images and not images.is_dir():
        raise UserError(f"{images} is not a folder. Point --images at the one with the pictures.")
    columns = columns or Columns((), captioned)
    first_in: dict[str, Path] = {}
    for path, split in tables.items():
        for record in _read_table(path, images, captioned, columns):
            if len(tables) > 1:
                name = path.relative_to(source).as_posix()
                if record.id and first_in.setdefault(record.id, path) != path:
                    record = record._replace(id=f"{name} {record.id}")  # each may count from 0
                record = record._replace(
                    where=f"{name}, {record.where}", split=record.split or split
                )
            yield record
