"""Where a source's tables are, and the releases whose rows are articles with several photos."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data import SPLITS
from metrics import UserError
from support.corpus.table_files import Row, read_json

_SPLIT_NAMES = dict(
    training="train",
    restval="train",
    valid="val",
    validation="val",
    dev="val",
    development="val",
    testing="test",
)
_RELEASE_FILES = "captioning_dataset.json article+caption.json article_caption.json data.json"
_BESIDE = ("img_splits.json", "image_urls.json", "dataset_info.json", "dataset_infos.json")
_TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx")


def split_name(name: str) -> str:
    return _SPLIT_NAMES.get(name.lower(), name.lower())


def _tables(folder: Path) -> dict[str, Path]:
    found = {path.name.removesuffix(".gz"): path for path in sorted(folder.iterdir())}
    return {
        name: path
        for name, path in found.items()
        if name.lower().endswith(_TABLE_SUFFIXES) and name not in _BESIDE and name[0] not in ".~"
    }


def _split_of(path: Path) -> str:
    """That of news_train.csv or test-00000-of-00002.parquet, or ''."""
    named = {split_name(word) for word in re.findall("[A-Za-z]+", path.name)} & set(SPLITS)
    return named.pop() if len(named) == 1 else ""


def find_tables(source: Path) -> dict[Path, str]:
    """The files that list the records, each with the split that its name gives, or ''."""
    if not source.is_dir():
        return {source: ""}
    tables = _tables(source)
    for name in _RELEASE_FILES.split():
        if name in tables:
            return {tables[name]: ""}
    by_name = {path: _split_of(path) for path in tables.values()}
    if len(by_name) == 1:
        return dict.fromkeys(by_name, "")
    formats = {path.name.removesuffix(".gz").rpartition(".")[2] for path in by_name}
    if len(formats) == 1 and all(by_name.values()):
        return by_name if len(set(by_name.values())) > 1 else dict.fromkeys(by_name, "")
    if by_name:
        names = ", ".join(path.name for path in list(by_name)[:5])
        raise UserError(f"{source} is ambiguous: it holds {names}. Name the file to read.")
    folders = [path for path in sorted(source.iterdir()) if path.is_dir()]
    splits = [path for path in folders if split_name(path.name) in SPLITS and _tables(path)]
    if splits:  # train/metadata.jsonl
        return {
            table: split_name(folder.name) if len(splits) > 1 else ""
            for folder in splits
            for table in find_tables(folder)
        }
    for folder in folders:
        if folder.name in ("origin", "data") and _tables(folder):
            return find_tables(folder)
    raise UserError(f"{source} holds no JSON, CSV, TSV, Parquet or xlsx file. Check the path.")


def read_splits(folder: Path) -> dict[str, Any] | None:
    """GoodNews's img_splits.json, if there is one."""
    path = folder / "img_splits.json"
    splits = read_json(path) if path.is_file() else None
    if splits is not None and not isinstance(splits, dict):
        raise UserError(f'{path} must map names to splits, as in {{"abc_0": "train"}}.')
    return splits


def goodnews_samples(row: Row, splits: dict[str, Any] | None) -> Iterator[Row]:
    key = row.key or row.fields["id"]  # the second in a MongoDB export
    article = {name: value for name, value in row.fields.items() if name != "images"}
    for number, caption in row.fields["images"].items():
        name = f"{key}_{number}"
        split = splits and splits.get(name, splits.get(f"{name}.jpg"))
        sample = {"id": name, "article_id": key, "caption": caption, "image": f"{name}.jpg"}
        problem = "" if split or splits is None else "not in img_splits.json"
        yield Row(row.where, article | sample | {"split": split}, problem)


def nytimes_samples(row: Row) -> Iterator[Row]:
    """NYTimes800k keeps an article as a list of paragraphs and captions."""
    article = dict(row.fields)
    parts = [part for part in article.pop("parsed_section") if isinstance(part, dict)]
    key = article.get("id") or row.key or row.where
    article["article"] = [
        part.get("text") or "" for part in parts if part.get("type") == "paragraph"
    ]
    captions = [(n, part) for n, part in enumerate(parts) if part.get("type") == "caption"]
    for number, part in captions:
        sample = {"id": f"{key}_{number}", "article_id": key, "caption": part.get("text")}
        yield Row(row.where, article | sample | {"image": f"{part.get('hash')}.jpg"})
    if not captions:
        yield Row(row.where, {}, "article without photos")
