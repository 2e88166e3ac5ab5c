"""Writing a prepared folder: data.annotate on every core, keeping finished shards."""

import json
import math
import multiprocessing
import os
import shutil
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np

import data
import metrics
from data import FORMAT, SPLITS, Parts, Text, digest
from metrics import TextFields, UserError, progress, say
from support.corpus import features, shards
from support.corpus.images import BadImage, allow_heic, open_image
from support.corpus.readers import Record
from support.files import file_digest, rename, write_json, writing
from support.training.devices import cores

Annotate = Callable[[list[str]], tuple[list[str], list[Text]]]


def _write_shard(path: Path, rows: shards.Rows, texts: list[str], annotate: Annotate) -> None:
    for row in rows:
        if row["image"] and not row["problem"]:
            try:
                open_image(row["image"])
            except BadImage as error:
                row.update(problem=error.reason, detail=row["image"])
    shards.write(path, rows, *annotate(texts))


def _start_worker() -> None:
    """Leave Ctrl-C to the parent, and do not outlive it, even if it is killed."""

    def leave_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=leave_with_parent, daemon=True).start()


def _annotate_shards(
    records: Iterable[Record], total: int, folder: Path, annotate: Annotate, made_by: object
) -> list[Path]:
    workers = min(cores(), math.ceil(total / shards.SHARD), 61)  # Windows allows no more
    # Forked workers share one loaded spaCy; elsewhere forking is unsafe and each loads its own.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    paths = []
    pending: deque[tuple[Future[None], int]] = deque()
    pool = ProcessPoolExecutor(workers, context, _start_worker)
    with pool, progress(None, "Annotating", total=total, unit=" records") as bar:

        def finish(leaving: int) -> None:
            while len(pending) > leaving:
                job, size = pending.popleft()
                job.result()
                bar.update(size)

        try:
            for rows, texts in shards.cut(records):
                for row in rows:
                    if row["image"] and "texts" in row:
                        row["photo"] = file_digest(Path(row["image"]))
                # Named for its content, a shard left by an earlier attempt cannot be stale.
                paths.append(folder / f"{digest(FORMAT, made_by, rows, texts)}.npz")
                if paths[-1].exists():
                    bar.update(len(rows))
                elif workers == 1 or not texts:
                    _write_shard(paths[-1], rows, texts, annotate)
                    bar.update(len(rows))
                else:
                    job = pool.submit(_write_shard, paths[-1], rows, texts, annotate)
                    pending.append((job, len(rows)))
                    finish(leaving=2 * workers)  # a short queue keeps memory flat
            finish(leaving=0)
        except BrokenProcessPool:
            raise UserError(
                "A worker died. In a script, put the work under `if __name__ == '__main__':`. "
                "Otherwise memory ran out: run the same command with OMP_NUM_THREADS set lower."
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)
    return paths


def screen_sample(record: Record) -> Record:
    allow_heic()
    if record.problem or not (problem := data.sampling_problem(record.caption, record.image)):
        return record
    return record._replace(problem=problem, detail=record.image)


def balanced(folder: Path) -> TextFields:
    """The ids that `data.balance_sources` keeps, with their splits."""
    groups: dict[str, dict[int, list[str]]] = {split: {} for split in SPLITS}
    with open(folder / "records.jsonl", "rb") as file:
        for line, sample in zip(file, np.load(folder / "samples.npy"), strict=True):
            sources = groups[SPLITS[sample["split"]]]
            sources.setdefault(sample["source"], []).append(json.loads(line)["id"])
    if len({source for sources in groups.values() for source in sources}) == 1:
        say("Warning: this corpus has one source, so --sampling visualnews has none to balance.")
    return {
        one: split
        for split in SPLITS
        for one in data.balance_sources(groups[split].values(), split)
    }


def write_prepared(
    out: Path,
    source: Path,
    records: Iterable[Record],
    seen: shards.Survey,
    annotate: Annotate,
    parts: Parts,
    info: TextFields,
    sample: bool = False,
    own: np.ndarray | None = None,
    captioned: bool = True,
) -> None:
    """Build the folder under a temporary name, then rename it. The caller holds its lock.
    `own` has the user's image features, a row for each record."""
    folder = out.with_name(f".{out.name}.partial")
    nlp = metrics.load_spacy(parts["spacy"])
    records = (shards.screen(record, seen.has_images, captioned) for record in records)
    records = map(screen_sample, records) if sample else records
    made_by = parts["spacy"], info.get("code")
    paths = _annotate_shards(records, seen.records, folder / "shards", annotate, made_by)
    count, kept, summary = shards.join_records(paths, folder, source)
    if sample:  # sources can be evened out only once the usable records and their splits are known
        count, kept, summary = shards.join_records(paths, folder, source, balanced(folder))
    lexicon = shards.join_tokens(paths, folder, count)
    with writing(folder / "vectors.npy") as file:
        shards.write_header(file, np.dtype("<f4"), (len(lexicon), nlp.vocab.vectors_length))
        for first in progress(range(0, len(lexicon), 10_000), "Looking up vectors"):
            file.write(data.spacy_vectors(nlp, lexicon[first : first + 10_000]).tobytes())
    (folder / "features.npy").unlink(missing_ok=True)  # an earlier attempt's
    if own is not None:
        features.write_own(folder, own, kept)
        features.describe_own(parts, own)
    about = {"format": FORMAT, **info, "synthetic": seen.synthetic, "parts": parts, **summary}
    write_json(folder / "corpus.json", about)
    if out.exists():
        out.rmdir()  # the caller has seen that it is empty
    rename(folder, out)
    shutil.rmtree(out / "shards")
