"""`--sampling visualnews`: which records the Visual News paper keeps (its §3 and §5.1)."""

import json
from pathlib import Path

import numpy as np

from support.corpus.images import shorter_side
from support.corpus.readers import SPLITS, Record
from support.files import digest

LENGTH, SMALL = "caption outside 5 to 31 words", "image under 180 pixels"
SURPLUS = "more than its source's share"
_MOST = {"train": 100_000, "val": 10_000, "test": 10_000}  # from each source


def screen(record: Record) -> Record:
    if record.problem:
        return record
    if not 5 <= len(record.caption.split()) <= 31:
        return record._replace(problem=LENGTH)
    if record.image and 0 < shorter_side(record.image) < 180:
        return record._replace(problem=SMALL, detail=record.image)
    return record


def balanced(folder: Path) -> dict[str, str]:
    """Ids with their splits. In a split, each source gives as many as its smallest one has."""
    samples = np.load(folder / "samples.npy")
    with open(folder / "records.jsonl", "rb") as file:
        ids = [json.loads(line)["id"] for line in file]
    chosen: dict[str, str] = {}
    for number, split in enumerate(SPLITS):
        sources: dict[int, list[str]] = {}
        for i in np.flatnonzero(samples["split"] == number):
            sources.setdefault(samples["source"][i], []).append(ids[i])
        share = min([_MOST[split], *map(len, sources.values())])
        for some in sources.values():  # by a hash: at random, and the same every time
            chosen |= dict.fromkeys(sorted(some, key=digest)[:share], split)
    return chosen
