"""Where a source keeps its samples: its folders of tables, and the papers' own releases."""

import re
from collections.abc import Iterator
from pathlib import Path

from support.base.aliases import Fields
from support.base.messages import UserError, say_once
from support.base.tables import Row, json_document
from support.base.text_files import read_text
from support.reading.columns import optional_text

SPLITS = ("train", "val", "test")

_SPLIT_NAMES = {"training": "train", "restval": "train", "testing": "test"}
_SPLIT_NAMES |= dict.fromkeys(["valid", "validation", "dev", "development"], "val")
_RELEASE_FILES = "captioning_dataset.json article+caption.json article_caption.json data.json"
_TABLE = re.compile(  # a table, but not one of the files that stand beside one
    r"(?![.~]|(img_splits|image_urls|dataset_infos?)\.json)"
    r".*\.(jsonl?|ndjson|[ct]sv|parquet|xlsx)(\.gz)?",
    re.I,
)


def split_name(name: str) -> str:
    return _SPLIT_NAMES.get(name.lower(), name.lower())


def _tables(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _TABLE.fullmatch(path.name))


def _split_of(path: Path) -> str:
    """That of news_train.csv, test-00000-of-00002.parquet or val2017, or ''."""
    named = {split_name(word) for word in re.findall("[A-Za-z]+", path.name)} & set(SPLITS)
    return named.pop() if len(named) == 1 else ""


def find_tables(source: Path) -> dict[Path, str]:
    """The files that list the records, each with the split that its name gives, or ''."""
    if not source.is_dir():
        return {source: ""}
    if any(source.glob("*.arrow")) or (source / "dataset_dict.json").exists():
        raise UserError(f"{source} was written by save_to_disk. Export it with to_parquet.")
    tables = _tables(source)
    folders = [path for path in sorted(source.glob("[!.]*")) if path.is_dir() and _tables(path)]
    split_folders = [folder for folder in folders if _split_of(folder)]
    inner = [folder for folder in folders if folder.name in ("origin", "data")]
    if tables and not split_folders:
        found = _choose_tables(source, tables)
    elif split_folders and not tables:  # train/metadata.jsonl
        found = {table: _split_of(one) for one in split_folders for table in find_tables(one)}
    elif inner and not tables:
        found = find_tables(inner[0])
    elif not tables:
        raise UserError(f"{source} holds no JSON, CSV, TSV, Parquet or xlsx file. Check the path.")
    else:
        found = {}
    if not found:
        held = ", ".join(path.name for path in (tables + split_folders)[:5])
        raise UserError(f"{source} is ambiguous: it holds {held}. Name the one to read.")
    used = {*found, *(path.parent for path in found)}
    if others := [path.name for path in tables + folders if path not in used]:
        say_once(f"In {source}, these are left out: {', '.join(others)}.")
    return found if len(set(found.values())) > 1 else dict.fromkeys(found, "")


def _choose_tables(folder: Path, tables: list[Path]) -> dict[Path, str]:
    """A release's own file, a table for each split, or numbered shards. Else nothing."""
    names = [path.name.removesuffix(".gz") for path in tables]
    if len(set(names)) < len(names):
        return {}
    for name in _RELEASE_FILES.split():
        if name in names:
            return {tables[names.index(name)]: ""}
    by_split = all(map(_split_of, tables)) and len({Path(name).suffix for name in names}) == 1
    are_numbered = len({re.sub(r"\d+", "0", name) for name in names}) == 1
    shards = are_numbered and (_split_of(folder) or re.match(r"(part|shard)[-_]?\d", names[0]))
    if len(tables) == 1 or by_split or shards:
        return {path: _split_of(path) for path in tables}
    return {}


def read_splits(path: Path) -> Fields | None:
    """GoodNews's img_splits.json, if there is one."""
    splits = json_document(read_text(path), path) if path.is_file() else None
    if splits is not None and not isinstance(splits, dict):
        raise UserError(f'{path} must map names to splits, as in {{"abc_0": "train"}}.')
    return splits


def goodnews_samples(row: Row, splits: Fields | None) -> Iterator[Row]:
    """GoodNews keeps an article with the captions of all its images."""
    key = row.key or optional_text(row.fields.get("id") or row.fields["_id"])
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
    key = optional_text(article.get("id") or article.get("_id")) or row.key or row.where
    article["article"] = [
        part.get("text") or "" for part in parts if part.get("type") == "paragraph"
    ]
    captions = [(n, part) for n, part in enumerate(parts) if part.get("type") == "caption"]
    for number, part in captions:
        sample = {"id": f"{key}_{number}", "article_id": key, "caption": part.get("text")}
        yield Row(row.where, article | sample | {"image": f"{part.get('hash')}.jpg"})
    if not captions:
        yield Row(row.where, {}, "article without photos")
