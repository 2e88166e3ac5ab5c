"""What must not matter in a table: its other columns, their order, and its encoding.

Each test generates its tables from a seed. NEWS_CAPTIONING_SEEDS=20 tries more seeds than two.
"""

import csv
import io
import json
import os
import random
from pathlib import Path

import pytest

import data
from support.reading.columns import Columns
from support.reading.predictions import read_predictions
from support.reading.preparation import Preparation
from support.reading.records import read_records
from support.tests.helpers import in_scratch_folder  # noqa: F401

SEEDS = range(int(os.environ.get("NEWS_CAPTIONING_SEEDS", 2)))
pytestmark = pytest.mark.parametrize("seed", SEEDS)
NAMES = ["José Muñoz", "Zoë O’Neill", "Jürgen Groß", "Ann Lee", "Renée Søgaard"]
OTHER_COLUMNS = ["alt", "logo", "author_photo", "thumb", "url", "notes"]
CONTENTS = {
    "picture files": lambda n: f"others/{n}.jpg",
    "one picture file": lambda n: "logo.png",
    "addresses": lambda n: f"https://example.org/{n}.jpg",
    "prose": lambda n: f'She said, "Café {n} is shut".\nIt rained; nobody came.',
    "blanks": lambda n: "",
}


def source_rows(rng):
    image = rng.choice(["image", "image_path"])
    rows = []
    for n in range(8):
        name = rng.choice(NAMES)
        file = rng.choice([f"p/{n}.jpg", f"p/{n}", f"p/café{n}.png", ""])
        if file:
            Path("p").mkdir(exist_ok=True)
            Path(file).touch()
        rows.append(
            {
                "id": f"café-{n}",
                "caption": f"{name} at pier {n} – “at last”.",
                "article": f"{name} paid £{n}, and left.",
                "headline": f"{name} leaves",
                "source": "El País",
                image: file,
            }
        )
    return rows


def score_rows(rng):
    """Two rows with one photo and one generation are one sample, so some rows are made alike."""
    return [
        {
            "id": f"café-{n}",
            "caption": f"{rng.choice(NAMES)} at pier {n} – “at last”.",
            "generation": f"{NAMES[n // 2]} at a pier.",
        }
        for n in range(8)
    ]


def records(path):
    found = read_records(path, columns=Columns())
    return [data._cleaned(record, Preparation())._replace(where="") for record in found]


both_kinds = pytest.mark.parametrize(
    "make, read", [(source_rows, records), (score_rows, read_predictions)], ids=["source", "scores"]
)


def as_lines(rows, suffix):
    """The header's text, and then each row's."""
    if suffix == ".jsonl":
        return ["", *(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)]
    lines = []
    for cells in (rows[0], *(row.values() for row in rows)):
        text = io.StringIO()
        csv.writer(text, delimiter="," if suffix == ".csv" else "\t").writerow(cells)
        lines.append(text.getvalue())
    return lines


def saved(rows, rng):
    path = Path("table").with_suffix(rng.choice([".jsonl", ".csv", ".tsv"]))
    path.write_bytes("".join(as_lines(rows, path.suffix)).encode())
    return path


def shuffled_columns(rows, rng):
    names = rng.sample(list(rows[0]), len(rows[0]))
    return [{name: row[name] for name in names} for row in rows]


@both_kinds
def test_another_column_changes_nothing_whatever_it_holds(seed, make, read):
    rng = random.Random(seed)
    rows = make(rng)
    expected = read(saved(rows, rng))
    assert len(expected) == len(rows)
    for kind, cell in CONTENTS.items():
        name = rng.choice(OTHER_COLUMNS)
        wider = shuffled_columns([row | {name: cell(n)} for n, row in enumerate(rows)], rng)
        assert read(saved(wider, rng)) == expected, kind


@both_kinds
def test_one_cell_of_another_column_changes_nothing(seed, make, read):
    rng = random.Random(seed)
    rows = [row | {"alt": "a pier", "logo": "herald.png"} for row in make(rng)]
    expected = read(saved(rows, rng))
    for kind, cell in CONTENTS.items():
        for n, row in enumerate(rows):
            edited = [*rows[:n], row | {rng.choice(["alt", "logo"]): cell(n)}, *rows[n + 1 :]]
            assert read(saved(edited, rng)) == expected, kind


@both_kinds
def test_the_order_of_the_columns_changes_nothing(seed, make, read):
    rng = random.Random(seed)
    rows = [
        row | {"img_id": f"{n}", "photo_url": "https://example.org/a.jpg"}
        for n, row in enumerate(make(rng))
    ]
    expected = read(saved(rows, rng))
    for _ in range(10):
        assert read(saved(shuffled_columns(rows, rng), rng)) == expected


@both_kinds
@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_another_encoding_for_the_file_or_some_rows_changes_nothing(seed, make, read, suffix):
    rng = random.Random(seed)
    header, *lines = as_lines(make(rng), suffix)

    def read_back(content):
        Path(f"table{suffix}").write_bytes(content)
        return read(Path(f"table{suffix}"))

    text = header + "".join(lines)
    expected = read_back(text.encode())
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        assert read_back(text.encode(encoding)) == expected, encoding
    for first in ("utf-8", "utf-8-sig"):
        odd = rng.sample(range(len(lines)), rng.randint(1, len(lines) - 1))
        mixed = [line.encode("cp1252" if n in odd else "utf-8") for n, line in enumerate(lines)]
        assert read_back(header.encode(first) + b"".join(mixed)) == expected, first


@pytest.mark.parametrize("name", ["image", "snap"])
def test_the_order_of_the_rows_does_not_choose_the_columns(seed, name):
    """Some rows leave the photo blank, and one has a picture file in another column."""
    rng = random.Random(seed)
    rows = [
        {"caption": f"Pier {n}", "article": "Ann left.", name: f"{n}.jpg" * (n > 2), "alt": "a"}
        for n in range(8)
    ]
    rows[0]["alt"] = "IMG_7.JPG"
    expected = {row["caption"]: row[name] and os.path.abspath(row[name]) for row in rows}
    for _ in range(10):
        found = records(saved(rng.sample(rows, len(rows)), rng))
        assert {record.caption: record.image for record in found} == expected
