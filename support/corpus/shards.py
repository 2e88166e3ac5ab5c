"""The pieces of a prepared folder: records cut into shards, and annotated shards joined."""

import json
import os
import sys
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from data import SAMPLE, SPLITS, TOKEN, Text, article_groups, assign_splits, digest
from metrics import Fields, TextFields, UserError, progress
from support.corpus.readers import Record
from support.files import file_digest, json_line, replacing, write_json, writing

SHARD = 256  # records
Rows = list[Fields]  # the fields of Records, with numbers in the place of their texts


class Survey(NamedTuple):
    """What one pass over a source tells, before any slow work."""

    records: int
    digest: str  # of the text and the images' bytes
    paths: str  # a digest of where the images are
    has_images: bool
    synthetic: bool


def survey(records: Iterable[Record]) -> Survey:
    count = 0
    content = paths = ""
    synthetic = False
    for record in progress(records, "Reading", unit=" records"):
        readable = os.path.isfile(record.image) and os.access(record.image, os.R_OK)
        image = file_digest(Path(record.image)) if readable else bool(record.image)
        content = digest(content, record._replace(image="", detail=""), image)
        if record.image:
            paths = digest(paths, record.image)
        count += 1
        synthetic |= record.synthetic
    return Survey(count, content, paths, bool(paths), synthetic)


def screen(record: Record, has_images: bool, captioned: bool) -> Record:
    """Mark what can be seen to be unusable without opening an image."""
    record = record._replace(id=record.id or record.where)
    if record.problem:
        return record
    if captioned and not record.caption:
        return record._replace(problem="blank caption")
    if not record.article:
        return record._replace(problem="blank article")
    if has_images and (captioned or record.image) and not os.path.isfile(record.image):
        return record._replace(problem="missing image", detail=record.image)
    return record


def cut(records: Iterable[Record]) -> Iterator[tuple[Rows, list[str]]]:
    """Rows, and the texts they bring, which rows name by number. An article is brought once."""
    articles: dict[str, int] = {}
    rows: Rows = []
    texts: list[str] = []
    earlier = 0

    def bring(text: str) -> int:
        texts.append(text)
        return earlier + len(texts) - 1

    for record in records:
        row = record._asdict() | {"article": digest(record.article), "headline": ""}
        if not record.problem:
            if row["article"] not in articles:
                articles[row["article"]] = bring(record.article)
            row["texts"] = bring(record.caption), articles[row["article"]], bring(record.headline)
        rows.append(row)
        if len(rows) == SHARD or sum(map(len, texts)) > 2_000_000:
            yield rows, texts
            earlier += len(texts)
            rows, texts = [], []
    if rows:
        yield rows, texts


def write(path: Path, rows: Rows, lexicon: list[str], annotated: list[Text]) -> None:
    notes = json.dumps({"rows": rows, "lexicon": lexicon, "lengths": [len(t) for t in annotated]})
    tokens = np.concatenate([np.zeros(0, TOKEN), *annotated])
    with replacing(path) as file:
        np.savez(file, notes=notes.encode(), tokens=tokens)


def _read_shard(path: Path) -> tuple[Fields, Text]:
    try:
        with np.load(path, allow_pickle=False) as shard:
            return json.loads(shard["notes"].tobytes()), shard["tokens"]
    except (ValueError, EOFError, KeyError, zipfile.BadZipFile):
        path.unlink()
        raise UserError(f"{path} was damaged and is now removed. Run the same command.") from None


def write_header(file: IO[bytes], dtype: np.dtype, shape: tuple[int, ...]) -> None:
    """Begin a .npy file whose rows are then appended, so that they are never all in memory."""
    header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


_CURES = {
    "missing image": "Point --images at the folder that holds the pictures.",
    "missing article": "Unpack the articles beside the source file.",
    "no caption or article field": "Name yours, as in --columns caption=alt article=body.",
    "image is a web address": "Nothing is fetched: download the pictures, and give their files.",
    "article is a web address": "Nothing is fetched: give the text, or see `data.py collect`.",
    "not in img_splits.json": "Mend that file, or remove it to split by article.",
    "unknown split name": "Name the splits train, val and test.",
    "caption outside 5 to 31 words": "Drop --sampling visualnews.",
    "image under 180 pixels": "Drop --sampling visualnews.",
}


def join_records(
    shards: list[Path], folder: Path, source: Path, chosen: TextFields | None = None
) -> tuple[int, list[int], Fields]:
    """Write samples.npy, records.jsonl and skipped.jsonl. Returns the token count, the places in
    the source of the records kept, and a summary. If there is a `chosen`, it has the only ids to
    keep, and their splits."""
    ends = [0]
    samples, places, given = [], [], []
    keys = []
    skipped: Counter[str] = Counter()
    example: TextFields = {}
    sources: dict[str, int] = {}
    ids: set[str] = set()
    with writing(folder / "records.jsonl") as kept, writing(folder / "skipped.jsonl") as listed:
        for path in shards:
            notes, _ = _read_shard(path)
            ends += (ends[-1] + np.cumsum(notes["lengths"], dtype=np.int64)).tolist()
            part = []
            for row in notes["rows"]:
                reason = row["problem"]
                if not reason and row["id"] in ids:
                    reason = "repeated id"
                if not reason and chosen is not None and row["id"] not in chosen:
                    reason = "more than its source's share"
                if reason:
                    skipped[reason] += 1
                    example.setdefault(reason, f"{row['where']} {row['detail'][:300]}".strip())
                    entry = {name: row[name] for name in ("where", "id", "detail")}
                    listed.write(json_line({"reason": reason} | entry))
                    continue
                entry = {n: row[n] for n in ("id", "caption", "image", "article_id", "source")}
                entry["image"] = row["image"] or row["detail"]  # see `preparing.prepare_text`
                places.append(len(ids) + skipped.total())
                ids.add(row["id"])
                start = kept.tell()
                kept.write(json_line(entry))
                spans = [ends[number : number + 2] for number in row["texts"]]
                outlet = sources.setdefault(row["source"], len(sources))
                part.append((*spans, (start, kept.tell()), 0, outlet))
                keys.append((row["article"], row["article_id"], row.get("photo", "")))
                given.append(sys.intern(chosen[row["id"]] if chosen else row["split"]))
            samples.append(np.array(part, SAMPLE))
    if not given:
        reason, count = skipped.most_common(1)[0]
        raise UserError(
            f"{source} has no usable record. The likeliest cause is '{reason}', in {count} of "
            f"{skipped.total()} (first: {example[reason]}). {_CURES.get(reason, 'Mend those.')}"
        )
    table = np.concatenate(samples)
    splits = assign_splits(article_groups(keys), given)
    table["split"] = [SPLITS.index(split) for split in splits]
    with writing(folder / "samples.npy") as file:
        np.save(file, table)
    counts = {name: splits.count(name) for name in SPLITS}
    return ends[-1], places, {"splits": counts, "skipped": dict(skipped), "sources": list(sources)}


def join_tokens(shards: list[Path], folder: Path, count: int) -> list[str]:
    """Write tokens.npy, moving each shard's words from its own lexicon to the corpus's."""
    lexicon: dict[str, int] = {}
    with writing(folder / "tokens.npy") as file:
        write_header(file, TOKEN, (count,))
        for path in progress(shards, "Joining", unit=" shards"):
            notes, tokens = _read_shard(path)
            ids = [lexicon.setdefault(word, len(lexicon)) for word in notes["lexicon"]]
            tokens["word"] = np.array(ids, np.int32)[tokens["word"]]
            file.write(tokens.tobytes())
    write_json(folder / "lexicon.json", list(lexicon))
    return list(lexicon)
