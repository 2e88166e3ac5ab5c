"""Which column is which."""

from pathlib import Path

import pytest

import data
from support.tests.helpers import (
    RESNET,
    as_csv,
    fields_in,
    here,
    in_scratch_folder,  # noqa: F401
    photo,
    refusal,
    run,
    table,
    write_rows,
)


@pytest.mark.parametrize("name", ["img", "file_name", "Filename", "Image Path", "photo", "images"])
def test_the_usual_names_for_a_column_are_known(name):
    row = {"Title": "Gone", "caption": "A pier", "body": "Ann left.", name: photo("a.jpg")}
    Path("a.csv").write_text(as_csv([row]))
    assert fields_in("a.csv", "headline", "article", "image") == [
        ("Gone", "Ann left.", here("a.jpg"))
    ]


def test_columns_are_reported_and_can_be_named(capsys):
    write_rows("a.jsonl", [{"caption": "A pier", "words": "Ann left.", "snap": photo("a.jpg")}])
    assert "--columns" in refusal(capsys, data, "prepare", "a.jsonl")
    run(data, "prepare", "a.jsonl", "--columns", "article=words")
    said = capsys.readouterr().err
    assert "Columns used: words as article, caption. Ignored: snap." in said
    run(data, "prepare", "a.jsonl", *RESNET, "--columns", "article=words", "image=snap")
    assert "text only" not in capsys.readouterr().out
    wrong = "--columns", "article=words", "image=pic"
    assert "no column 'pic'" in refusal(capsys, data, "prepare", "a.jsonl", *wrong)


@pytest.mark.parametrize("names", [("context", "text"), ("body", "content")])
def test_two_columns_that_could_be_the_article_are_refused(capsys, names):
    table("news.jsonl", [{"caption": "A boat."} | dict.fromkeys(names, "A boat left.")])
    assert "--columns article=" in refusal(capsys, data, "prepare", "news.jsonl")
