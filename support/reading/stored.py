"""Writing and reading the files of a prepared folder, which docs/data.md describes."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from support.base.aliases import Fields
from support.base.digests import file_digest, weights_digest
from support.base.files import cache_folder, is_taken, json_line, publish, replacing, write_json
from support.base.messages import UserError, progress
from support.reading.layouts import SPLITS
from support.reading.own_features import read_own_features
from support.reading.preparation import FORMAT, OWN_FEATURES
from support.reading.shards import Annotated, read_shard


def usable(rows: list[Fields]) -> list[Fields]:
    return [row for row in rows if not row["problem"]]


def skip_repeats(rows: list[Fields], image_features: str) -> None:
    features = read_own_features(image_features) if image_features else np.zeros(len(rows))
    names = "id", "caption", "article", "headline", "image", "article_id", "source", "split"
    samples = set()
    for row, own in zip(rows, features, strict=False):  # with --limit, there are fewer rows
        if not row["problem"]:
            sample = weights_digest(own), *(row[name] for name in names)
            row["problem"] = "repeated record" if sample in samples else ""
            samples.add(sample)


def give_ids(rows: list[Fields]) -> None:
    """Each row gets one of its own, as each photo of a story may carry the story's id."""
    ids = set()
    for row in rows:
        row["id"] = row["id"] or row["where"]
        if not row["problem"]:
            row["id"] += f" ({row['where']})" * (row["id"] in ids)
            ids.add(row["id"])


_CURES = {
    "missing image": "Point --images at the pictures, or go without them by `--columns image=`.",
    "missing article": "Unpack the articles beside the source file.",
    "no caption or article field": "Name yours, as in --columns caption=alt article=body.",
    "image is a web address, and nothing is fetched": "Download the pictures first.",
    "article is a web address": "Nothing is fetched: give the text, or see `data.py collect`.",
    "not in img_splits.json": "Fix that file, or remove it to split by article.",
    "unknown split name": "Name the splits train, val and test.",
    "caption outside 5 to 31 words": "Drop --sampling visualnews.",
    "image under 180 pixels": "Drop --sampling visualnews.",
}


def write_samples(folder: Path, annotated: Annotated, sample: np.dtype, source: Path) -> Fields:
    """Write samples.npy, records.jsonl and skipped.jsonl, and return their counts."""
    rows, ends, _ = annotated
    kept = [row | {"split": row["split"] or "test"} for row in usable(rows)]
    skipped = Counter(row["problem"] for row in rows if row["problem"])
    if not kept:
        [(reason, count)] = skipped.most_common(1)
        first = next(row for row in rows if row["problem"] == reason)
        example = f"{first['where']} {first['detail'][:300]}".strip()
        raise UserError(
            f"{source} has no usable record. The likeliest cause is '{reason}', in {count} of "
            f"{len(rows)} (first: {example}). {_CURES.get(reason, 'Fix those.')}"
        )
    with replacing(folder / "skipped.jsonl") as file:
        for row in rows:
            if row["problem"]:
                entry = {name: row[name] for name in ("where", "id", "detail")}
                file.write(json_line({"reason": row["problem"]} | entry))
    sources: dict[str, int] = {}
    samples = np.zeros(len(kept), sample)
    with replacing(folder / "records.jsonl") as file:
        for index, row in enumerate(kept):
            start = file.tell()
            names = "id", "caption", "image", "article_id", "source", "story", "uncleaned"
            file.write(json_line({name: row[name] for name in names}))
            spans = [ends[number : number + 2] for number in row["texts"]]
            outlet = sources.setdefault(row["source"], len(sources))
            samples[index] = *spans, (start, file.tell()), SPLITS.index(row["split"]), outlet
    with replacing(folder / "samples.npy") as file:
        np.save(file, samples)
    splits = {name: sum(row["split"] == name for row in kept) for name in SPLITS}
    return {"splits": splits, "skipped": dict(skipped), "sources": list(sources)}


def write_header(file: IO[bytes], dtype: Any, shape: tuple[int, ...]) -> None:
    """Begin a .npy file whose rows are then appended, so that they are never all in memory."""
    descr = np.lib.format.dtype_to_descr(np.dtype(dtype))
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def write_tokens(folder: Path, annotated: Annotated, token: np.dtype) -> list[str]:
    """Write tokens.npy and lexicon.json, and return the lexicon. Each shard has a lexicon of its
    own, so its words are numbered again."""
    lexicon: dict[str, int] = {}
    with replacing(folder / "tokens.npy") as file:
        write_header(file, token, (int(annotated.ends[-1]),))
        for notes, tokens in map(read_shard, progress(annotated.shards, "Joining", unit=" shards")):
            ids = [lexicon.setdefault(word, len(lexicon)) for word in notes["lexicon"]]
            tokens = tokens.astype(token)  # a shard with no text has no type
            tokens["word"] = np.array(ids, np.int32)[tokens["word"]]
            file.write(tokens.tobytes())
    write_json(folder / "lexicon.json", list(lexicon))
    return list(lexicon)


def write_vectors(
    folder: Path, lexicon: list[str], look_up: Callable[[list[str]], np.ndarray]
) -> None:
    with replacing(folder / "vectors.npy") as file:
        write_header(file, "<f4", (len(lexicon), look_up([]).shape[1]))
        for first in progress(range(0, len(lexicon), 10_000), "Looking up vectors"):
            file.write(look_up(lexicon[first : first + 10_000]).tobytes())


def begin_folder(out: Path) -> Path:
    """The folder's temporary name, until it is whole. An earlier attempt's shards are kept."""
    if is_taken(out):
        raise UserError(f"{out} exists and is no prepared folder. Choose another --out.")
    folder = out.with_name(f".{out.name}.partial")
    (folder / "features.npy").unlink(missing_ok=True)
    return folder


def finish_folder(folder: Path, out: Path, info: Fields) -> None:
    write_json(folder / "corpus.json", info)
    shutil.rmtree(folder / "shards", ignore_errors=True)
    publish(folder, out, last="corpus.json")


def map_file(path: Path) -> np.ndarray:
    """Map an array without reading it. Pickled arrays are refused: they could run code."""
    try:
        if path.suffix == ".jsonl":
            return np.asarray(np.memmap(path, np.uint8, "r"))
        return np.asarray(np.load(path, "r", allow_pickle=False))
    except (OSError, ValueError, EOFError):
        raise _damaged(path) from None


def _damaged(path: Path) -> UserError:
    return UserError(f"{path} is missing or damaged. Delete {path.parent} and prepare it again.")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        raise _damaged(path) from None


def features_file(folder: Path) -> Path:
    """Where a folder's image features are cached: in the cache, if the folder is read-only."""
    if (folder / "features.npy").exists() or os.access(folder, os.W_OK):
        return folder / "features.npy"
    return cache_folder("data") / f"features-{file_digest(folder / 'corpus.json')}" / "features.npy"


def is_prepared(path: Path) -> bool:
    return (path / "corpus.json").is_file() and any(path.glob("*.npy"))


def check_digest(folder: Path, wanted: Fields) -> None:
    """A folder that was there already must hold the corpus that is `wanted`."""
    if read_json(folder / "corpus.json").get("digest") != wanted["digest"]:
        raise UserError(
            f"{folder} was prepared from other data or with other options. "
            "Choose another --out, or delete it."
        )


def read_folder(folder: Path, token: np.dtype, sample: np.dtype) -> Fields:
    """The fields of a Corpus. `token` and `sample` are the types that its arrays must have."""
    folder = folder.resolve()
    info = read_json(folder / "corpus.json")
    if isinstance(info, dict) and info.get("format", FORMAT) != FORMAT:
        raise UserError(f"{folder} has format version {info['format']}. Update the code.")
    needed = {"format", "parts", "digest", "name", "splits", "skipped", "sources", "synthetic"}
    if not isinstance(info, dict) or not needed <= set(info):
        raise _damaged(folder / "corpus.json")
    names = ("vectors.npy", "tokens.npy", "samples.npy", "records.jsonl")
    vectors, tokens, samples, records = (map_file(folder / name) for name in names)
    features = map_file(folder / "features.npy") if (folder / "features.npy").exists() else None
    lexicon = read_json(folder / "lexicon.json")
    if samples.dtype != sample or samples["record"].max() != len(records):
        raise _damaged(folder / "records.jsonl")
    if tokens.dtype != token or samples["caption"].max() > len(tokens):
        raise _damaged(folder / "tokens.npy")
    if len(vectors) != len(lexicon):
        raise _damaged(folder / "vectors.npy")
    parts = info["parts"].copy()
    if features is not None:
        if features.ndim != 3 or len(features) != len(samples):
            raise _damaged(folder / "features.npy")
        parts["image_dim"] = features.shape[2]  # the file may have been replaced
    elif parts["resnet"] == OWN_FEATURES:
        raise _damaged(folder / "features.npy")
    arrays = dict(vectors=vectors, tokens=tokens, samples=samples, records=records)
    return dict(lexicon=lexicon, parts=parts, info=info, features=features, folder=folder, **arrays)
