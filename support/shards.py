"""Writing a prepared folder: shard by shard on every core, keeping finished shards."""

import json
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import zipfile
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from support import pretrained, sampling
from support.console import UserError, progress
from support.devices import cores
from support.files import digest, file_digest, replacing, write_json, writing
from support.images import BadImage, open_image
from support.prepared import FORMAT, SAMPLE, TOKEN, Parts, Text
from support.readers import SPLITS, Record

SHARD = 256  # records
Annotate = Callable[[list[str]], tuple[list[str], list[Text]]]


class Survey(NamedTuple):
    """What one pass over a source tells, before any slow work."""

    records: int
    digest: str  # of the text and the images' bytes
    paths: str  # a digest of where the images are
    has_images: bool
    synthetic: bool


def survey(records: Iterable[Record]) -> Survey:
    count, content, paths, synthetic = 0, "", "", False
    for record in progress(records, "Reading", unit=" records"):
        readable = os.path.isfile(record.image) and os.access(record.image, os.R_OK)
        image = file_digest(Path(record.image)) if readable else bool(record.image)
        content = digest(content, record._replace(image="", detail=""), image)
        paths = record.image and digest(paths, record.image) or paths
        count, synthetic = count + 1, synthetic or record.synthetic
    return Survey(count, content, paths, bool(paths), synthetic)


def _screen(records: Iterable[Record], has_images: bool) -> Iterator[Record]:
    """Mark what can be seen to be unusable without opening an image."""
    for record in records:
        problems = {
            record.problem: bool(record.problem),
            "blank caption": not record.caption,
            "blank article": not record.article,
            "missing image": has_images and not os.path.isfile(record.image),
        }
        problem = next((reason for reason, holds in problems.items() if holds), "")
        detail = record.image if problem == "missing image" else record.detail
        yield record._replace(id=record.id or record.where, problem=problem, detail=detail)


def _shards(records: Iterable[Record]) -> Iterator[tuple[list[dict[str, Any]], list[str]]]:
    """Rows, and the texts they bring, which rows name by number. An article is brought once."""
    articles: dict[str, int] = {}
    rows: list[dict[str, Any]] = []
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
            earlier, rows, texts = earlier + len(texts), [], []
    if rows:
        yield rows, texts


def _write_shard(
    path: Path, rows: list[dict[str, Any]], texts: list[str], annotate: Annotate
) -> None:
    for row in rows:
        if row["image"] and not row["problem"]:
            try:
                open_image(row["image"])
            except BadImage as error:
                row.update(problem=error.reason, detail=row["image"])
    lexicon, annotated = annotate(texts) if texts else ([], [])
    notes = json.dumps({"rows": rows, "lexicon": lexicon, "lengths": [len(t) for t in annotated]})
    tokens = np.concatenate([np.zeros(0, TOKEN), *annotated])
    with replacing(path) as file:
        np.savez(file, notes=np.frombuffer(notes.encode(), np.uint8), tokens=tokens)


def _read_shard(path: Path) -> tuple[dict[str, Any], Text]:
    try:
        with np.load(path, allow_pickle=False) as shard:
            return json.loads(shard["notes"].tobytes()), shard["tokens"]
    except (ValueError, EOFError, KeyError, zipfile.BadZipFile):
        path.unlink()
        raise UserError(f"{path} was damaged and is now removed. Run the same command.") from None


def _start_worker() -> None:
    """Leave Ctrl-C to the parent, and do not outlive it, even if it is killed."""

    def leave_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=leave_with_parent, daemon=True).start()


def _annotate_shards(
    records: Iterable[Record], total: int, folder: Path, annotate: Annotate, spacy: str
) -> list[Path]:
    workers = min(cores(), -(-total // SHARD), 61)  # Windows allows no more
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
            for rows, texts in _shards(records):
                images = [
                    file_digest(Path(r["image"])) for r in rows if r["image"] and "texts" in r
                ]
                # Named for its content, a shard left by an earlier attempt cannot be stale.
                paths.append(folder / f"{digest(FORMAT, spacy, rows, texts, images)}.npz")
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
                "A worker died, most likely for lack of memory. Run the same command to go on, "
                "with OMP_NUM_THREADS set to fewer workers."
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)
    return paths


def assign_splits(groups: list[str], given: list[str]) -> list[str]:
    """Keep given splits. Split the rest 91/4/5 by their group, a hex hash of the article."""
    known = {group: split for group, split in zip(groups, given, strict=True) if split}
    free = sorted(set(groups) - set(known))  # in order of hash: train, then val, then test
    test = sum(int(group, 16) >= 0.95 * 16 ** len(group) for group in free)
    val = sum(int(group, 16) >= 0.91 * 16 ** len(group) for group in free) - test
    if len(free) >= 3:  # neither is left empty, and nor is train
        test = min(max(test, "test" not in given), len(free) - 2)
        val = min(max(val, "val" not in given), len(free) - 1 - test)
    else:
        test = val = 0
    names = ["train"] * (len(free) - val - test) + ["val"] * val + ["test"] * test
    known.update(zip(free, names, strict=True))
    return [split or known[group] for group, split in zip(groups, given, strict=True)]


def write_header(file: IO[bytes], dtype: np.dtype, shape: tuple[int, ...]) -> None:
    """Begin a .npy file whose rows are then appended, so that they are never all in memory."""
    header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


_CURES = {
    "missing image": "Point --images at the folder that holds the pictures.",
    "missing article": "Unpack the articles beside the source file.",
    "no caption or article field": "Give each record the fields 'caption' and 'article'.",
    "unknown split name": "Name the splits train, val and test.",
    **dict.fromkeys((sampling.LENGTH, sampling.SMALL), "Drop --sampling visualnews."),
}


def _join_records(
    shards: list[Path], folder: Path, source: Path, chosen: dict[str, str] | None = None
) -> tuple[int, dict[str, Any]]:
    """Write samples.npy, records.jsonl and skipped.jsonl. Returns the token count and a summary.
    If there is a `chosen`, it has the only ids to keep, and their splits."""
    ends, samples, groups, given = [0], [], [], []
    skipped: Counter[str] = Counter()
    example: dict[str, str] = {}
    sources: dict[str, int] = {}
    ids: set[str] = set()
    group_of: dict[tuple[str, str], str] = {}
    with writing(folder / "records.jsonl") as kept, writing(folder / "skipped.jsonl") as listed:
        for path in shards:
            notes, _ = _read_shard(path)
            ends += (ends[-1] + np.cumsum(notes["lengths"], dtype=np.int64)).tolist()
            part = []
            for row in notes["rows"]:
                surplus = sampling.SURPLUS * (chosen is not None and row["id"] not in chosen)
                if reason := row["problem"] or "repeated id" * (row["id"] in ids) or surplus:
                    skipped[reason] += 1
                    example.setdefault(reason, f"{row['where']} {row['detail'][:300]}".strip())
                    entry = {name: row[name] for name in ("where", "id", "detail")}
                    listed.write(json.dumps({"reason": reason} | entry).encode() + b"\n")
                    continue
                entry = {n: row[n] for n in ("id", "caption", "image", "article_id", "source")}
                ids.add(row["id"])
                start = kept.tell()
                kept.write(json.dumps(entry).encode() + b"\n")
                spans = [ends[number : number + 2] for number in row["texts"]]
                outlet = sources.setdefault(row["source"], len(sources))
                part.append((*spans, (start, kept.tell()), 0, outlet))
                # The same text or the same article_id is the same article.
                text, name = ("text", row["article"]), ("id", row["article_id"] or row["article"])
                group = group_of.get(text) or group_of.get(name) or row["article"]
                group_of[text] = group_of[name] = group
                groups.append(group)
                given.append(sys.intern(chosen[row["id"]] if chosen else row["split"]))
            samples.append(np.array(part, SAMPLE))
    if not groups:
        reason, count = skipped.most_common(1)[0]
        raise UserError(
            f"{source} has no usable record. The likeliest cause is '{reason}', in {count} of "
            f"{skipped.total()} (first: {example[reason]}). {_CURES.get(reason, 'Mend those.')}"
        )
    table, splits = np.concatenate(samples), assign_splits(groups, given)
    table["split"] = [SPLITS.index(split) for split in splits]
    with writing(folder / "samples.npy") as file:
        np.save(file, table)
    counts = {name: splits.count(name) for name in SPLITS}
    return ends[-1], {"splits": counts, "skipped": dict(skipped), "sources": list(sources)}


def _join_tokens(shards: list[Path], folder: Path, count: int) -> list[str]:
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


def write_prepared(
    out: Path, source: Path, records: Iterable[Record], seen: Survey, annotate: Annotate,
    parts: Parts, info: dict[str, Any], sample: bool = False,
) -> None:  # fmt: skip
    """Build the folder under a temporary name, then rename it. The caller holds its lock."""
    folder = out.with_name(f".{out.name}.partial")
    nlp = pretrained.load_spacy(parts["spacy"])
    records = _screen(records, seen.has_images)
    records = map(sampling.screen, records) if sample else records
    shards = _annotate_shards(records, seen.records, folder / "shards", annotate, parts["spacy"])
    count, summary = _join_records(shards, folder, source)
    if sample:  # sources can be evened out only once the usable records and their splits are known
        count, summary = _join_records(shards, folder, source, sampling.balanced(folder))
    lexicon = _join_tokens(shards, folder, count)
    with writing(folder / "vectors.npy") as file:
        write_header(file, np.dtype("<f4"), (len(lexicon), nlp.vocab.vectors_length))
        for first in progress(range(0, len(lexicon), 10_000), "Looking up vectors"):
            file.write(pretrained.spacy_vectors(nlp, lexicon[first : first + 10_000]).tobytes())
    info = {"format": FORMAT, **info, "synthetic": seen.synthetic, "parts": parts, **summary}
    write_json(folder / "corpus.json", info)
    if out.exists():
        out.rmdir()  # the caller has seen that it is empty
    folder.rename(out)
    shutil.rmtree(out / "shards")
