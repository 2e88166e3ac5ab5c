"""Input that could be misread gives the right result or a refusal, and no file is lost."""

import gzip
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import data
import goodnews
import metrics
from experiments import baselines, closest, tables
from experiments.closest import ship
from experiments.course import exercises
from metrics import UserError
from support.app.preparing import prepare
from support.corpus import articles
from support.corpus.prepared import Preparation
from support.corpus.readers import read_records
from support.tests.helpers import (
    demo_corpus,
    in_scratch_folder,  # noqa: F401
    needs,
    refusal,
    run,
    run_json,
    trained,
    write_rows,
)

LEAD = "Mayor Ines Valdor opened the rebuilt ferry pier in Port Ansel on Tuesday, after a storm."
REST = "The pier cost $14 million and can take two boats at once, the harbour authority has said."
ROWS = [{"id": n, "caption": f"Boat {n} sails.", "article": f"Boat {n} left."} for n in range(3)]


def table(path, rows=ROWS):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return write_rows(path, rows)


def read(source):
    return list(read_records(Path(source)))


# ---- Scores ---------------------------------------------------------------------------------


def test_references_are_not_scored_against_themselves(capsys):
    table("mine.jsonl", [row | {"output": "A boat."} for row in ROWS])
    flags = "mine.jsonl", "--references", table("news.jsonl")
    assert "'generation'" in refusal(capsys, metrics, *flags)


@pytest.mark.parametrize(
    "row", ["\"['A', 'red', 'boat']\",A boat", "A red boat,['A boat']", "A boat,\"{'text': 'A'}\""]
)
def test_a_list_of_words_or_of_generations_is_refused(capsys, row):
    Path("mine.csv").write_text(f"caption,generation\n{row}\n")
    assert "line 2" in refusal(capsys, metrics, "mine.csv")


def test_a_models_special_tokens_are_named(capsys):
    table("mine.jsonl", [row | {"generation": "<start> A boat </s> [SEP]"} for row in ROWS])
    run(metrics, "mine.jsonl", "--spacy", "")
    assert "</s>, <start>, [SEP] in the generations" in capsys.readouterr().err


# ---- Tables ---------------------------------------------------------------------------------


def test_a_folder_that_is_not_read_is_named(capsys):
    for folder in ("train2017", "val2017", "eval"):
        table(f"news/{folder}/metadata.jsonl")
    assert [record.split for record in read("news")] == ["train"] * 3 + ["val"] * 3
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
        read("news")


def test_features_for_several_tables_are_refused(capsys):
    table("news/train.jsonl"), table("news/test.jsonl"), np.save("f.npy", np.ones((6, 4)))
    assert "'split' column" in refusal(capsys, data, "prepare", "news", "--image-features", "f.npy")


def test_parquet_shards_with_bytes_for_text_and_an_unreadable_unused_column():
    arrow, parquet = needs("pyarrow"), needs("pyarrow.parquet")
    for n, name in enumerate(["train/0.parquet", "train/1.parquet", "test/0.parquet"]):
        columns = dict(caption=[f"José {n}".encode()], article=["A boat left."])
        columns["seen"] = arrow.array([1_700_000_000_123_456_789], arrow.timestamp("ns"))
        parquet.write_table(arrow.table(columns), table(f"news/{name}"))
    found = [(record.caption, record.split) for record in read("news")]
    assert found == [("José 2", "test"), ("José 0", "train"), ("José 1", "train")]


def test_a_spreadsheets_errors_are_blank_and_a_spelt_out_image_is_its_path():
    image = "\"{'bytes': None, 'path': 'a.jpg'}\""
    Path("news.csv").write_text(f"caption,article,image\n#N/A,#REF!,\n#1 wins!,A boat.,{image}\n")
    first, second = read("news.csv")
    assert (first.caption, first.article, second.caption) == ("", "", "#1 wins!")
    assert second.image == str(Path("a.jpg").resolve())


@pytest.mark.parametrize("names", [("context", "text"), ("body", "content")])
def test_two_columns_that_could_be_the_article_are_refused(capsys, names):
    table("news.jsonl", [{"caption": "A boat."} | dict.fromkeys(names, "A boat left.")])
    assert "--columns article=" in refusal(capsys, data, "prepare", "news.jsonl")


def test_a_row_without_a_photo_is_captioned_only_where_the_photo_is_optional(capsys):
    photo = demo_corpus().record(0)["image"]
    table("new.jsonl", [{"id": "a", "article": LEAD, "image": photo}, {"id": "b", "article": REST}])
    for module, flags, ids in (
        (baselines, ("--model", "closest"), ["a", "b"]),
        (goodnews, ("--run", trained(goodnews)), ["a"]),
    ):
        rows = run_json(capsys, module, "caption", *flags, "--data", "new.jsonl")["captions"]
        assert [row["id"] for row in rows] == ids


def test_own_features_keep_the_photos_for_the_gallery():
    photo = demo_corpus().record(0)["image"]
    table("news.jsonl", [row | {"image": photo} for row in ROWS]), np.save("f.npy", np.eye(3))
    assert prepare("news.jsonl", how=Preparation(image_features="f.npy")).photo(2) == photo


def test_an_extract_loads_no_resnet(capsys, monkeypatch):
    photo = demo_corpus().record(0)["image"]
    monkeypatch.setattr(data, "load_resnet", None)
    table("news.jsonl", [row | {"image": photo} for row in ROWS])
    flags = "--model", "lead", "--data", "news.jsonl", "--split", "all"
    assert run_json(capsys, baselines, "eval", *flags)["n"] == 3


# ---- Pasted articles ------------------------------------------------------------------------


@pytest.mark.parametrize(
    "pasted",
    [
        f"By Jo Marsh and Peter Lind, Ansel Post staff writers\n\n{LEAD}\n\n{REST}",
        f"Words by Jo Marsh.\n\nUpdated 3 May 2026 at 10:15 in the morning\n\n{LEAD}\n\n{REST}",
        f"PORT ANSEL, Maine (AP) — {LEAD}\n\n{REST}",
        f"Oslo (Reuters) - {LEAD}\n\n{REST}",
        f"Skip to main content\nHome\n{LEAD} {REST}\nADVERTISEMENT\n© 2026 Ansel Post. Reserved.",
        f"• {LEAD}\n• {REST}",
        f"![pier](a.jpg)\n\n> {LEAD}\n\n{REST}".replace("Valdor", "[Valdor](https://a.test/b_(c))"),
        f"## {LEAD}\n\n{REST}".replace("ferry pier", "**ferry pier**").replace("two", "_two_"),
    ],
)
def test_a_pasted_article_is_its_story(pasted):
    assert articles.tidy(pasted).split() == f"{LEAD} {REST}".split()


@pytest.mark.parametrize(
    "story",
    [
        "By Christmas Eve, the pier had reopened.\n\nNASA said 2*3*4 and snake_case_name.",
        "The pier in Port\nAnsel reopened\non Tuesday.",
        "Pier opens",
    ],
)
def test_a_story_that_only_looks_like_those_is_kept(story):
    assert articles.tidy(story).split() == story.split()


@pytest.mark.parametrize("marks", ["“”", '""'])
def test_an_extract_has_both_of_its_quotation_marks(marks):
    story = f"{marks[0]}We did it. It has been a long wait,{marks[1]} {LEAD}"
    caption = closest.caption(closest.load(), story).caption
    assert re.fullmatch(f'{marks[0]}[^“”"]+{marks[1]}[^“”"]*', caption)


# ---- Outputs --------------------------------------------------------------------------------


def test_no_flag_that_names_an_output_replaces_another_file(capsys):
    model = "--run", trained(goodnews)
    Path("story.txt").write_text(LEAD)
    Path("class/empty").mkdir(parents=True)
    one = "caption", *model, "--article", "story.txt", "--image", demo_corpus().record(0)["image"]
    ready = "--data", demo_corpus().folder
    commands = [
        ("a.jsonl", goodnews, "eval", *model, "--predictions"),
        ("a.html", goodnews, "eval", *model, "--gallery"),
        ("a.html", goodnews, *one, "--explain"),
        ("a.png", goodnews, *one, "--explain"),
        ("a.png", goodnews, "runs", model[1], "--plot"),
        ("a.png", goodnews, "runs", model[1], "--compare", "--plot"),
        ("a.png", tables, "scaling", *ready, "--plot"),
        ("a.jsonl", baselines, "eval", "--model", "lead", *ready, "--predictions"),
        ("a.csv", exercises, "grade", "class", "--tasks", "sif", "--csv"),
        ("a.pt", ship, "photos", "news"),
        ("a.txt", goodnews, "train", *ready, "--out"),
        ("a.txt", data, "prepare", table("news.jsonl"), "--out"),
        ("a.txt", data, "collect", "story.txt", "--out"),
        ("a.txt", data, "demo"),
        ("a.txt", exercises, "make"),
    ]
    theirs = json.dumps({"id": 1, "caption": "a", "generation": "by another program"})
    for name, module, *arguments in commands:
        Path(name).write_text(theirs)
        assert name in refusal(capsys, module, *arguments, name)
        assert Path(name).read_text() == theirs
    shutil.rmtree("class")
    for name, module, *arguments in commands[:5]:  # but its own file, it does replace
        Path(name).unlink()
        run(module, *arguments, name), run(module, *arguments, name)
    assert "JSON Lines" in refusal(capsys, goodnews, "eval", *model, "--predictions", "new.csv")
