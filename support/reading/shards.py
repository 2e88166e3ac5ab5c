"""Annotating records on every core, in shards, so that an interrupted `prepare` can resume."""

import json
import math
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from support.base.aliases import Fields
from support.base.devices import cores
from support.base.digests import digest
from support.base.files import replacing
from support.base.messages import UserError, progress
from support.base.workers import can_start_workers
from support.reading.photos import BadImage, open_image, photo_digest
from support.reading.preparation import Preparation
from support.reading.records import Record
from support.reading.sameness import marks_of
from support.reading.sources import RawSource, preparing_code

SHARD = 256  # records

Shard = tuple[list[Fields], list[str]]  # a row for each record, and the texts to annotate
Annotate = Callable[[list[str], str], tuple[list[str], list[np.ndarray]]]  # data.annotate
Sampling = Callable[[str, Image.Image | None], str]  # data.sampling_problem


class Annotated(NamedTuple):
    rows: list[Fields]  # each Record's fields, with its three `texts` as numbers
    ends: np.ndarray  # text number i lies between ends[i] and ends[i + 1] of all the tokens
    shards: list[Path]  # the files with those tokens


def _shards(records: Iterable[Record], clean: Callable[[Record], Record]) -> Iterator[Shard]:
    """A row names its texts by number. An article with several photos is annotated only once."""
    articles: dict[str, int] = {}  # the number of each distinct article
    rows: list[Fields] = []
    texts: list[str] = []
    earlier = 0  # texts in the shards before this one

    def add(text: str) -> int:
        texts.append(text)
        return earlier + len(texts) - 1

    for raw in records:
        record = clean(raw)
        row = record._asdict()
        row |= {"article": digest(record.article), "headline": digest(record.headline)}
        if not record.problem:
            if row["article"] not in articles:
                articles[row["article"]] = add(record.article)
            row["texts"] = add(record.caption), articles[row["article"]], add(record.headline)
            row["marks"] = marks = marks_of(record.caption, record.article)
            row["story"] = marks.story
            row["uncleaned"] = marks_of(raw.caption, raw.article).whole
            row["photo"] = photo_digest(record.image)
        rows.append(row)
        if len(rows) == SHARD or sum(map(len, texts)) > 1_000_000:
            yield rows, texts
            earlier += len(texts)
            rows, texts = [], []
    if rows:
        yield rows, texts


def _write_shard(
    path: Path, shard: Shard, how: Preparation, annotate: Annotate, sampling_problem: Sampling
) -> None:
    """The slow part: try every image, and run spaCy on every text."""
    rows, texts = shard
    for row in [row for row in rows if not row["problem"]]:
        try:
            needs_image = how.resnet and (how.captioned or row["image"])
            image = open_image(row["image"]) if needs_image else None
            if how.sampling == "visualnews":
                row["problem"] = sampling_problem(row["caption"], image)
        except BadImage as error:
            row.update(problem=error.reason, detail=error.detail)
    lexicon, annotated = annotate(texts, how.spacy)
    notes = {"rows": rows, "lexicon": lexicon, "lengths": [len(text) for text in annotated]}
    tokens = np.concatenate(annotated) if annotated else np.zeros(0)
    with replacing(path) as file:
        np.savez(file, notes=json.dumps(notes).encode(), tokens=tokens)


def read_shard(path: Path) -> tuple[Fields, np.ndarray]:
    with np.load(path, allow_pickle=False) as shard:
        return json.loads(shard["notes"].tobytes()), shard["tokens"]


def _start_worker() -> None:
    """A worker leaves Ctrl-C to its parent, and ends when the parent does."""

    def leave_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=leave_with_parent, daemon=True).start()


def annotate_in_shards(
    source: RawSource,
    folder: Path,
    clean: Callable[[Record], Record],
    annotate: Annotate,
    sampling_problem: Sampling,
) -> Annotated:
    how = source.how
    write = partial(_write_shard, how=how, annotate=annotate, sampling_problem=sampling_problem)
    workers = min(cores(), math.ceil(source.size / SHARD), 61)  # Windows allows no more
    # Forked workers share one loaded spaCy. Elsewhere forking is unsafe, and each loads its own.
    method = "fork" if sys.platform == "linux" else "spawn"
    workers = workers if workers > 1 and can_start_workers(method) else 1
    made_by = preparing_code(), how.spacy, how.sampling, bool(how.resnet), how.captioned
    paths = []
    pending: deque[Future[None]] = deque()
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context(method), _start_worker)
    try:
        records = progress(source.records(), "Annotating", total=source.size, unit=" records")
        for shard in _shards(records, clean):
            # A shard is named for its content, so one left by an earlier attempt cannot be stale.
            paths.append(path := folder / "shards" / f"{digest(made_by, shard)}.npz")
            if workers == 1 and not path.exists():
                write(path, shard)
            elif not path.exists():
                pending.append(pool.submit(write, path, shard))
            if len(pending) > 2 * workers:  # a short queue keeps the memory small
                pending.popleft().result()
        for job in pending:
            job.result()
    except BrokenProcessPool:
        cure = "Run the same command with OMP_NUM_THREADS set lower."
        raise UserError(f"A worker died, probably as memory ran out. {cure}") from None
    finally:
        pool.shutdown(cancel_futures=True)
    rows, lengths = [], [0]
    for notes, _ in map(read_shard, paths):
        rows += notes["rows"]
        lengths += notes["lengths"]
    return Annotated(rows, np.cumsum(lengths), paths)
