"""Where a source's tables are, and the releases whose rows are articles with several photos."""

import re
from collections.abc import Iterator
from pathlib import Path

from data import SPLITS
from metrics import Fields, UserError, say_once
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
_TABLE = re.compile(  # but not one of the files that stand beside a table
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


def _choose(source: Path, folders: list[Path]) -> dict[Path, str]:
    tables = _tables(source)
    names = [path.name.removesuffix(".gz") for path in tables]
    splits = [folder for folder in folders if _split_of(folder)]
    if any(source.glob("*.arrow")) or "dataset_dict.json" in names:
        raise UserError(f"{source} was written by save_to_disk. Export it with to_parquet.")
    if len(set(names)) == len(names) and not (tables and splits):
        for name in _RELEASE_FILES.split():
            if name in names:
                return {tables[names.index(name)]: ""}
        if splits:  # train/metadata.jsonl
            return {table: _split_of(one) for one in splits for table in find_tables(one)}
        named = all(map(_split_of, tables)) and len({Path(name).suffix for name in names}) == 1
        shards = _split_of(source) and len({re.sub(r"\d+", "0", name) for name in names}) == 1
        if len(tables) == 1 or named or shards:
            return {path: _split_of(path) for path in tables}
    if tables:
        held = ", ".join(path.name for path in (tables + splits)[:5])
        raise UserError(f"{source} is ambiguous: it holds {held}. Name the one to read.")
    for folder in folders:
        if folder.name in ("origin", "data"):
            return find_tables(folder)
    raise UserError(f"{source} holds no JSON, CSV, TSV, Parquet or xlsx file. Check the path.")


def find_tables(source: Path) -> dict[Path, str]:
    """The files that list the records, each with the split that its name gives, or ''."""
    if not source.is_dir():
        return {source: ""}
    folders = [path for path in sorted(source.glob("[!.]*")) if path.is_dir() and _tables(path)]
    found = _choose(source, folders)
    used = {*found, *(path.parent for path in found)}
    if others := [path.name for path in _tables(source) + folders if path not in used]:
        say_once(f"Warning: in {source}, these are left out: {', '.join(others)}.")
    return found if len(set(found.values())) > 1 else dict.fromkeys(found, "")


def read_splits(folder: Path) -> Fields | None:
    """GoodNews's img_splits.json, if there is one."""
    path = folder / "img_splits.json"
    splits = read_json(path) if path.is_file() else None
    if splits is not None and not isinstance(splits, dict):
        raise UserError(f'{path} must map names to splits, as in {{"abc_0": "train"}}.')
    return splits


def goodnews_samples(row: Row, splits: Fields | None) -> Iterator[Row]:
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
