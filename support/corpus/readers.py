"""Sources to records: the GoodNews release, the Visual News release and users' own tables."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from support.console import UserError
from support.corpus.tables import Row, read_json, read_rows
from support.files import read_text

MAX_ARTICLE = 500_000  # characters
MAX_CAPTION = 5_000
SPLITS = ("train", "val", "test")
_SPLIT_NAMES = dict(
    training="train",
    restval="train",
    valid="val",
    validation="val",
    dev="val",
    development="val",
    testing="test",
)
_RELEASE_FILES = ("captioning_dataset.json", "article+caption.json", "data.json")
_TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")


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
    """The file that lists the records, given that file or its folder."""
    if not source.is_dir():
        return source
    found = {path.name.removesuffix(".gz"): path for path in sorted(source.iterdir())}
    for name in _RELEASE_FILES:
        if name in found:
            return found[name]
    tables = [
        path
        for name, path in found.items()
        if name.lower().endswith(_TABLE_SUFFIXES) and name != "img_splits.json" and name[0] != "."
    ]
    if len(tables) == 1:
        return tables[0]
    if tables:
        names = ", ".join(path.name for path in tables[:5])
        raise UserError(f"{source} is ambiguous: it holds {names}. Name the file to read.")
    if (source / "origin" / "data.json").is_file():
        return source / "origin" / "data.json"
    raise UserError(f"{source} holds no JSON, JSON Lines, CSV or TSV file. Check the path.")


def _text(value: object) -> str:
    """A field as text: numbers are fine as ids, and a list of paragraphs as an article."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    if isinstance(value, dict | list | bool):
        raise TypeError(f"expected text, found {type(value).__name__}")
    if isinstance(value, float):  # pandas writes NaN for a blank and 7.0 for 7
        return "" if value != value else str(value).removesuffix(".0")
    return "" if value is None else str(value).strip()


def _locate(name: str, folders: list[Path]) -> str:
    """Where a named file is, or where it was first looked for."""
    name = name.replace("\\", "/")
    spellings = [name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
    places = [os.path.join(folder, spelling) for folder in folders for spelling in spellings]
    return os.path.abspath(next(filter(os.path.isfile, places), places[0]))


def _record(where: str, fields: dict[str, Any], home: Path, folders: list[Path]) -> Record:
    record = Record(where, synthetic=fields.get("synthetic") is True)
    try:
        record = record._replace(id=_text(fields.get("id")))
        headline = fields.get("headline")
        image = _text(fields.get("image") or fields.get("image_path"))
        article_path = _text(fields.get("article_path"))
        if isinstance(fields.get("caption"), list) and len(fields["caption"]) > 1:
            raise TypeError("several captions; give each its own record")
        record = record._replace(
            image=image and _locate(image, folders),
            headline=_text(headline.get("main") if isinstance(headline, dict) else headline),
            **{
                name: _text(fields.get(name))  # type: ignore[arg-type]
                for name in ("caption", "article", "article_id", "source", "split")
            },
        )
    except TypeError as error:
        return record._replace(problem="field of the wrong type", detail=str(error))
    if article_path and not record.article:
        path = Path(_locate(article_path, [home]))
        try:
            record = record._replace(article=read_text(path, MAX_ARTICLE))
        except (UserError, OSError):
            problem = "unreadable article" if os.path.isfile(path) else "missing article"
            return record._replace(problem=problem, detail=str(path))
    if "caption" not in fields or not ("article" in fields or article_path):
        return record._replace(problem="no caption or article field", detail=", ".join(fields))
    if len(record.article) > MAX_ARTICLE:
        return record._replace(article="", problem=f"article over {MAX_ARTICLE:,} characters")
    if max(len(record.caption), len(record.headline)) > MAX_CAPTION:
        what = "caption" if len(record.caption) > MAX_CAPTION else "headline"
        return Record(where, record.id, problem=f"{what} over {MAX_CAPTION:,} characters")
    split = _SPLIT_NAMES.get(record.split.lower(), record.split.lower())
    if split and split not in SPLITS:
        return record._replace(problem="unknown split name", detail=record.split)
    return record._replace(split=split)


def _goodnews_samples(row: Row, splits: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """An article of the GoodNews release has one sample for each of its images."""
    for key, caption in row.fields["images"].items():
        name = f"{row.key}_{key}"
        sample = {"id": name, "article_id": row.key, "caption": caption, "image": f"{name}.jpg"}
        yield row.fields | sample | {"split": splits.get(name, splits.get(f"{name}.jpg"))}


def read_records(
    source: Path, images: Path | None = None, captioned: bool = True
) -> Iterator[Record]:
    """Every record of a source, in order. Those that cannot be used carry a `problem`.
    Unless it is `captioned`, a table needs no captions."""
    path = find_source(source)
    home = path.parent
    if images and not images.is_dir():
        raise UserError(f"{images} is not a folder. Point --images at the one with the pictures.")
    usual = [folder for folder in (home / "images", home / "resized") if folder.is_dir()]
    folders = [images] if images else [home, *usual]
    splits_file = home / "img_splits.json"
    splits = read_json(splits_file) if splits_file.is_file() else {}
    if not isinstance(splits, dict):
        raise UserError(f'{splits_file} must map names to splits, as in {{"abc_0": "train"}}.')
    for row in read_rows(path, ("caption", "article") if captioned else ("article",)):
        if row.problem:
            yield Record(row.where, problem=row.problem)
        elif row.key and isinstance(row.fields.get("images"), dict):
            for fields in _goodnews_samples(row, splits):
                yield _record(row.where, fields, home, folders if images else [*usual, home])
        else:
            defaults = {"id": row.key} if captioned else {"id": row.key, "caption": ""}
            yield _record(row.where, defaults | row.fields, home, folders)


def read_predictions(path: Path) -> tuple[list[list[str]], list[str]]:
    """The references and the generation of each row. A score over some rows would mislead,
    so one bad row stops it."""
    references, generations = [], []
    for row in read_rows(path, ("caption", "generation")):
        caption = row.fields.get("caption")
        generation = row.fields.get("generation")
        captions = caption if isinstance(caption, list) else [caption]
        if row.problem:
            raise UserError(f"{path}, {row.where}: {row.problem}. Mend or remove it.")
        if not captions or not all(isinstance(text, str) for text in [*captions, generation]):
            raise UserError(
                f"{path}, {row.where}: give 'caption' (a text or a list of texts) and "
                "'generation' (a text)."
            )
        if any(len(str(text)) > MAX_CAPTION for text in [*captions, generation]):
            raise UserError(f"{path}, {row.where}: over {MAX_CAPTION:,} characters. Shorten it.")
        *wanted, written = (
            " ".join(unicodedata.normalize("NFC", str(text)).split())
            for text in [*captions, generation]
        )
        references.append(wanted)
        generations.append(written)
    if not generations:
        raise UserError(f"{path} has no rows. Give one for each caption.")
    return references, generations


def read_article(path: Path) -> str:
    article = read_text(path, MAX_ARTICLE)
    if not article.strip() or len(article) > MAX_ARTICLE:
        raise UserError(f"{path} is blank or too long. Give 1 to {MAX_ARTICLE:,} characters.")
    return article
