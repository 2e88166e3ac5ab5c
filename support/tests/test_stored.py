"""A prepared folder's files: skipped records, accidents and damage."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

import data
import goodnews
from data import prepare
from support.tests.helpers import (
    LEAD,
    RECORDS,
    RESNET,
    ROW,
    assert_same_weights,
    demo_corpus,
    demo_source,
    in_scratch_folder,  # noqa: F401
    lines,
    photo,
    refusal,
    run,
    run_json,
    run_prepare,
    snapshot,
    table,
    train_arguments,
    trained,
    write_rows,
)


def test_each_bad_record_is_skipped_counted_and_listed(capsys):
    good = {
        "caption": "A wall",
        "article": "It stands.",
        "image": photo("good.jpg", size=(300, 300)),
    }
    Path("empty.jpg").touch()
    Path("cut.jpg").write_bytes(Path("good.jpg").read_bytes()[:-400])
    Image.new("1", (10_001, 10_000)).save("huge.png")
    bad = {
        "repeated record": {"id": 0},
        "missing image": {"image": "gone.jpg"},
        "empty image": {"image": "empty.jpg"},
        "truncated or unreadable image": {"image": "cut.jpg"},
        "image over 100 megapixels": {"image": "huge.png"},
        "blank caption": {"caption": " <br> [3] "},
        "blank article": {"article": None},
        "article over 500,000 characters": {"article": "a" * 500_001},
        "caption over 5,000 characters": {"caption": "a" * 5001},
        "unknown split name": {"split": "holdout"},
        "field of the wrong type": {"caption": {"text": "a"}},
    }
    rows = [good | {"id": n} | change for n, change in enumerate([{}, *bad.values()])]
    Path("a.jsonl").write_text(
        lines(rows) + '{"caption": "cut sh\n' + '{"a":' * 10**5 + "1" + "}" * 10**5
    )
    reasons = [*bad, "broken line", "JSON nested too deep"]
    result = run_prepare(capsys, "a.jsonl")
    assert (result["kept"], result["skipped"]) == (1, dict.fromkeys(reasons, 1))
    listed = map(json.loads, Path(result["out"], "skipped.jsonl").read_text().splitlines())
    assert [(row["where"], row["reason"]) for row in listed] == [
        (f"line {n}", r) for n, r in enumerate(reasons, 2)
    ]


def test_a_bad_record_does_not_use_up_its_id(capsys):
    Path("empty.jpg").touch()
    write_rows(
        "a.jsonl", [RECORDS[0] | {"image": name} for name in ("empty.jpg", photo("good.jpg"))]
    )
    assert run_prepare(capsys, "a.jsonl")["skipped"] == {"empty image": 1}


def test_a_wrong_image_folder_is_named_and_nothing_is_written(capsys):
    shutil.copytree(demo_source(), "demo")
    Path("demo/images").rename("elsewhere")
    message = refusal(capsys, data, "prepare", "demo", "--out", "out", *RESNET)
    assert "'missing image', in 60 of 60" in message and "--images" in message
    assert not Path("out").exists()
    assert run_prepare(capsys, "demo", "--images", "elsewhere", "--limit", 5)["kept"] == 5


def test_photos_that_share_their_storys_id_are_all_kept_under_ids_of_their_own():
    rows = [{"id": "s", "caption": caption, "article": LEAD} for caption in ("A", "B", "C", "C")]
    corpus = data.prepare(table("news.jsonl", rows))
    assert corpus.captions(corpus.split("all")) == ["A", "B", "C"]
    assert len({corpus.record(index)["id"] for index in range(3)}) == 3
    assert corpus.info["skipped"] == {"repeated record": 1}


def test_a_full_disk_during_prepare_leaves_no_half_folder(capsys, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    source = write_rows("a.jsonl", [{"caption": "c", "article": "a"}])
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "No space left" in refusal(capsys, data, "prepare", source, "--out", "out")
    assert not Path("out").exists()
    assert run_json(capsys, data, "prepare", source, "--out", "out")["kept"] == 1


@pytest.mark.parametrize(
    "name", ["corpus.json", "lexicon.json", "tokens.npy", "records.jsonl", "features.npy"]
)
def test_a_damaged_prepared_folder_is_refused(capsys, name):
    shutil.copytree(demo_corpus().folder, "copy")
    os.truncate(f"copy/{name}", 200)
    assert f"{name} is missing or damaged" in refusal(capsys, goodnews, "train", "--data", "copy")


def test_identical_rows_without_ids_are_kept_once():
    corpus = prepare(write_rows("a.jsonl", [ROW, ROW | {"caption": "Another"}, ROW]))
    assert [corpus.record(index)["id"] for index in corpus.split("all")] == ["line 1", "line 2"]
    assert corpus.info["skipped"] == {"repeated record": 1}


@pytest.mark.parametrize("column", ["headline", "source"])
def test_rows_that_differ_in_one_optional_column_are_both_kept(column):
    rows = [ROW | {column: value} for value in ("Dawn", "Dusk", "Dawn")]
    corpus = prepare(write_rows("a.jsonl", rows))
    assert [corpus.record(index)["id"] for index in corpus.split("all")] == ["line 1", "line 2"]


def test_a_read_only_folder_keeps_its_image_features_in_the_cache(monkeypatch):
    shutil.copytree(demo_corpus().folder, "input", ignore=shutil.ignore_patterns("features.*"))
    before, access = snapshot("input"), os.access  # root could write in spite of a chmod
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK and access(path, mode))
    run(goodnews, *train_arguments("run", "--data", "input"))
    assert snapshot("input") == before
    assert_same_weights("run", trained(goodnews))
    run(goodnews, *train_arguments("run", "--data", "input", epochs=3))  # it is still the same run


def test_no_array_is_mapped_copy_on_write():
    """Windows would commit all of it in each worker."""
    assert not demo_corpus().vectors.flags.writeable
