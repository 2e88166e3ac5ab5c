"""Folders of tables, and the papers' releases."""

import gzip
import json
from pathlib import Path

import pytest

import data
from support.base.messages import UserError
from support.tests.helpers import (
    RECORDS,
    ROW,
    all_records,
    fields_in,
    here,
    in_scratch_folder,  # noqa: F401
    needs,
    photo,
    real_data,
    refusal,
    run_prepare,
    table,
    write_rows,
)


def test_a_folder_with_two_tables_is_ambiguous(capsys):
    write_rows("a.jsonl", RECORDS), write_rows("b.jsonl", RECORDS)
    assert "ambiguous: it holds a.jsonl, b.jsonl" in refusal(capsys, data, "prepare", ".")


def test_the_goodnews_layout_with_its_splits_and_one_annotation_an_article(capsys):
    article = {
        "article": "Ann left Rome.",
        "headline": {"main": "Gone"},
        "images": {"0": "One", "1": "Two", "2": "\n"},
    }
    Path("article+caption.json").write_text(json.dumps({"abc": article}))
    Path("img_splits.json").write_text('{"abc_0": "test", "abc_1": "train", "abc_2": "val"}')
    for key in "012":
        photo(f"resized/abc_{key}.jpg")
    result = run_prepare(capsys, ".", "--out", "out")
    assert result == {
        "out": str(Path("out").resolve()),
        "kept": 2,
        "skipped": {"blank caption": 1},
        "splits": {"train": 1, "val": 0, "test": 1},
    }
    corpus = data.prepare("out")
    assert data.spell(corpus.text(1, "headline"), corpus.lexicon) == "Gone"
    assert corpus.tokens["word"].tolist().count(corpus.lexicon.index("Rome")) == 1


def test_the_visual_news_layout_keeps_images_of_the_same_name_apart(capsys):
    rows = []
    for n, colour in enumerate(("red", "blue", "green")):
        Path(f"{n}.txt").write_text(f"Story {n}.")
        image = photo(f"{colour}/001.jpg", colour).replace("/", "\\")
        rows.append(
            {
                "id": n,
                "caption": "A wall",
                "source": colour,
                "image_path": image,
                "article_path": f"./{n}.txt",
            }
        )
    Path("2.txt").unlink()
    Path("data.json").write_text(json.dumps(rows))
    assert run_prepare(capsys, "data.json", "--out", "out")["skipped"] == {"missing article": 1}
    corpus = data.prepare("out")
    assert (
        corpus.info["sources"] == ["red", "blue"]
        and (corpus.features[0] != corpus.features[1]).any()
    )


@pytest.mark.slow
def test_real_excerpts_of_both_releases(capsys):
    result = run_prepare(capsys, real_data("goodnews-excerpt"))
    assert (result["kept"], result["skipped"]) == (10, {"blank caption": 2})
    result = run_prepare(capsys, real_data("visualnews-excerpt/origin"))
    assert (result["kept"], result["skipped"]) == (1, {"missing article": 3})


def test_splits_from_the_names_of_folders_and_of_files():
    Path("flat").mkdir()
    for split in ("train", "validation"):
        photo(f"hub/{split}/0.jpg")
        write_rows(f"hub/{split}/metadata.jsonl", [ROW | {"file_name": "0.jpg"}])
        write_rows(f"flat/news_{split}.jsonl", [ROW])
    assert fields_in("flat", "split") == [("train",), ("val",)]
    assert fields_in("hub", "split", "image") == [
        ("train", here("hub/train/0.jpg")),
        ("val", here("hub/validation/0.jpg")),
    ]


def test_transform_and_tells_files_and_an_image_that_has_no_split():
    article = {"article": "Ann left.", "images": {"0": "One", "1": "Two"}}
    photo("good/images_processed/abc_0.jpg")
    Path("good/article_caption.json").write_text(json.dumps({"abc": article}))
    Path("good/img_splits.json").write_text('{"abc_0": "val"}')
    assert fields_in("good", "split", "image") == [
        ("val", here("good/images_processed/abc_0.jpg")),
        "not in img_splits.json",
    ]
    parts = [
        {"type": "paragraph", "text": "Ann left."},
        {"type": "caption", "text": "A pier", "hash": "ff"},
        {"type": "paragraph", "text": "Bo came."},
    ]
    write_rows("times.json", [{"_id": "x", "split": "valid", "parsed_section": parts}])
    assert fields_in("times.json", *ROW, "split", "image") == [
        ("A pier", "Ann left.\n\nBo came.", "val", here("ff.jpg"))
    ]


def test_a_folder_that_is_not_read_is_named(capsys):
    for folder in ("train2017", "val2017", "eval"):
        table(f"news/{folder}/metadata.jsonl")
    assert [record.split for record in all_records("news")] == ["train"] * 3 + ["val"] * 3
    assert "left out: eval." in capsys.readouterr().err


@pytest.mark.parametrize(
    "files, cause",
    [
        ("sample.jsonl train/a.jsonl test/a.jsonl", "ambiguous"),
        ("news.jsonl news.jsonl.gz", "ambiguous"),
        ("train/a.jsonl train/b.jsonl test/a.jsonl", "ambiguous"),
        ("dataset_dict.json train/state.json", "to_parquet"),
        ("state.json data-0.arrow", "to_parquet"),
    ],
)
def test_a_folder_that_can_be_read_two_ways_is_refused(files, cause):
    for file in files.split():
        path = table(f"news/{file}")
        if path.suffix == ".gz":
            path.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(UserError, match=cause):
        all_records("news")


def test_parquet_shards_with_bytes_for_text_and_an_unreadable_unused_column():
    arrow, parquet = needs("pyarrow"), needs("pyarrow.parquet")
    for n, name in enumerate(["train/0.parquet", "train/1.parquet", "test/0.parquet"]):
        columns = dict(caption=[f"José {n}".encode()], article=["A boat left."])
        columns["seen"] = arrow.array([1_700_000_000_123_456_789], arrow.timestamp("ns"))
        parquet.write_table(arrow.table(columns), table(f"news/{name}"))
    found = [(record.caption, record.split) for record in all_records("news")]
    assert found == [("José 2", "test"), ("José 0", "train"), ("José 1", "train")]


def test_numbered_parts_are_one_table_and_other_numbered_files_are_not():
    table("news/part-0.jsonl"), table("news/part-1.jsonl")
    assert [record.split for record in all_records("news")] == [""] * 6
    table("drafts/news-v1.jsonl"), table("drafts/news-v2.jsonl")
    with pytest.raises(UserError, match="ambiguous"):
        all_records("drafts")
