"""From the rows of a source's tables to Records, one for each sample."""

import hashlib
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from support.base.aliases import Fields
from support.base.files import cache_folder, replacing
from support.base.messages import UserError
from support.base.tables import MAX_CAPTION, Row, listed, read_rows
from support.base.text_files import NotText, fix_encoding
from support.reading.articles import MAX_ARTICLE, names_a_file, read_article, story_of
from support.reading.columns import Columns, as_text, optional_text
from support.reading.layouts import (
    SPLITS,
    find_tables,
    goodnews_samples,
    nytimes_samples,
    read_splits,
    split_name,
)
from support.reading.photos import is_address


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


def _locate(name: str, folders: list[Path]) -> str:
    """Where a named file is, or where it was first looked for."""
    name = name.replace("\\", "/")
    forms = (unicodedata.normalize(form, fix_encoding(name)) for form in ("NFC", "NFD"))
    spellings = [name, *forms]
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
    name = as_text(value)
    return name if not name or is_address(name) else _locate(name, folders)


def _with_article(record: Record, file_name: str, home: Path) -> Record:
    """The article may be a whole web page, or be in a file of its own."""
    if names_a_file(record.article):
        exists = os.path.isfile(_locate(record.article, [home]))
        file_name = record.article if exists or " " not in record.article else ""
    elif record.article:
        file_name = ""
    if is_address(address := file_name or record.article):
        return record._replace(problem="article is a web address", detail=address)
    if not file_name:
        return record._replace(article=story_of(record.article, f"The article of {record.where}"))
    if not os.path.isfile(path := _locate(file_name, [home])):
        return record._replace(problem="missing article", detail=path)
    try:
        return record._replace(article=read_article(Path(path)))
    except (NotText, OSError) as error:
        return record._replace(problem="unreadable article", detail=str(error))


def _record(row: Row, values: Fields, columns: Columns, home: Path, folders: list[Path]) -> Record:
    """`values` are the row's fields, under our names."""
    if row.problem:
        return Record(row.where, optional_text(row.fields.get("id")), problem=row.problem)
    record = Record(
        where=row.where,
        id=fix_encoding(optional_text(values.get("id", row.key))),
        article_id=fix_encoding(optional_text(values.get("article_id"))),
        headline=optional_text(values.get("headline")),
        source=fix_encoding(optional_text(values.get("source"))),
        synthetic=row.fields.get("synthetic") is True,
    )
    try:
        caption = listed(values.get("caption"))
        if isinstance(caption, list) and len(caption) > 1:
            raise TypeError("several captions; give each its own record")
        record = record._replace(
            caption=as_text(caption),
            article=as_text(listed(values.get("article"))),
            image=_image(values.get("image"), folders),
            split=split_name(as_text(values.get("split"))) if columns.captioned else "",
        )
        record = _with_article(record, as_text(values.get("article_path")), home)
    except TypeError as error:
        return record._replace(problem="field of the wrong type", detail=str(error))
    if record.problem:
        return record
    if not columns.suffice(values):
        return record._replace(problem="no caption or article field", detail=", ".join(row.fields))
    if len(record.article) > MAX_ARTICLE:
        return record._replace(article="", problem=f"article over {MAX_ARTICLE:,} characters")
    if len(record.caption) > MAX_CAPTION:
        return Record(row.where, record.id, problem=f"caption over {MAX_CAPTION:,} characters")
    if record.split and record.split not in SPLITS:
        return record._replace(problem="unknown split name", detail=record.split)
    return record


def _samples(path: Path, columns: Columns) -> Iterator[tuple[Row, list[Path]]]:
    """A row for each sample of a table, with the folders in which to look for its image."""
    home = path.parent
    usual = [home / n for n in ("images", "resized", "images_processed") if (home / n).is_dir()]
    splits = read_splits(home / "img_splits.json") if columns.captioned else None
    needed = "Name the columns caption and article, or give yours as in --columns article=text."
    for row in read_rows(path, columns.fits, needed):
        has_id = row.key or row.fields.get("id") or row.fields.get("_id")
        if has_id and "caption" not in row.fields and isinstance(row.fields.get("images"), dict):
            yield from ((sample, [*usual, home]) for sample in goodnews_samples(row, splits))
        elif isinstance(row.fields.get("parsed_section"), list):
            yield from ((sample, [*usual, home]) for sample in nytimes_samples(row))
        else:
            yield row, [home, *usual]


def read_records(
    source: Path, images: str = "", columns: Columns | None = None
) -> Iterator[Record]:
    """Every record of a source, in order. Those that cannot be used carry a `problem`."""

    tables = find_tables(source)
    columns = columns or Columns()
    if images and not os.path.isdir(images):
        raise UserError(f"{images} is not a folder. Point --images at the one with the pictures.")

    def every_row() -> Iterator[Fields]:
        return (row.fields for path in tables for row, _ in _samples(path, columns))

    first_in: dict[str, Path] = {}  # the first table that has each id
    for path, split in tables.items():
        for row, folders in _samples(path, columns):
            values = {} if row.problem else columns(row.fields, every_row)
            folders = [Path(images)] if images else folders
            record = _record(row, values, columns, path.parent, folders)
            if len(tables) > 1:
                name = path.relative_to(source).as_posix()
                if record.id and first_in.setdefault(record.id, path) != path:
                    record = record._replace(id=f"{name} {record.id}")  # each may count from 0
                where = f"{name}, {record.where}"
                record = record._replace(where=where, split=record.split or split)
            yield record
