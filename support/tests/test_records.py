"""From a table's rows to records."""

import json
from pathlib import Path

import pytest

import data
from support.tests.helpers import (
    BOATS,
    LEAD,
    RESNET,
    ROW,
    all_records,
    fields_in,
    in_scratch_folder,  # noqa: F401
    lines,
    records_in,
    refusal,
    table,
    write_rows,
)


def test_numeric_ids_and_other_names_for_splits():
    names = ["Train", "valid", "validation", " dev", "TEST", None]
    rows = [
        {"id": i or 0.0, "caption": "c", "article": "a", "split": s} for i, s in enumerate(names)
    ]
    found = records_in("a.jsonl", lines(rows))
    assert [row["id"] for row in found] == list("012345")
    assert [row["split"] for row in found] == ["train", "val", "val", "val", "test", ""]


@pytest.mark.parametrize(
    "document",
    [
        {"caption": {"0": "A pier"}, "article": {"0": "Ann left Rome."}},
        {"caption": ["A pier"], "article": ["Ann left Rome."]},
        {"columns": list(ROW), "index": [0], "data": [list(ROW.values())]},
        [ROW | {"source": {"id": None, "name": "Post"}, "headline": [1]}],
        [ROW | {"article": "['Ann left Rome.']"}],
        [ROW | {"article": "story.txt"}],
        [{"caption": "A pier", "article_path": "story.txt"}],
    ],
)
def test_other_shapes_of_one_record(document):
    Path("story.txt").write_text("Ann left Rome.")
    Path("a.json").write_text(json.dumps(document))
    assert fields_in("a.json") == [tuple(ROW.values())]


def test_addresses_are_called_addresses(capsys):
    write_rows("a.jsonl", [ROW | {"image": "https://post.invalid/a.jpg"}])
    assert "nothing is fetched" in refusal(capsys, data, "prepare", "a.jsonl", *RESNET)


def test_mongodbs_ids():
    own = {"_id": {"$oid": "ff"}, "article_id": {"$numberInt": "7"}}
    rows = [BOATS[1] | own, {"caption": "A boat.", "article": LEAD} | own]
    assert [(r.id, r.article_id) for r in all_records(table("a.jsonl", rows))] == [
        ("1", "7"),
        ("ff", "7"),
    ]
