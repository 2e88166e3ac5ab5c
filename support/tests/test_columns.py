"""Which column is which."""

from pathlib import Path

import pytest

import data
from support.base.messages import UserError
from support.tests.helpers import (
    RESNET,
    ROW,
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
    write_rows(
        "a.jsonl", [{"caption": "A pier", "words": "Ann left.", "snap": photo("a.jpg"), "page": 3}]
    )
    assert "--columns" in refusal(capsys, data, "prepare", "a.jsonl", *RESNET)
    run(data, "prepare", "a.jsonl", "--columns", "article=words", "image=")
    said = capsys.readouterr().err
    assert "Columns used: words as article, caption. Ignored: snap, page." in said
    run(data, "prepare", "a.jsonl", *RESNET, "--columns", "article=words", "image=snap")
    assert "text only" not in capsys.readouterr().out
    wrong = "--columns", "article=words", "image=pic"
    assert "no column 'pic'" in refusal(capsys, data, "prepare", "a.jsonl", *wrong)


@pytest.mark.parametrize("names", [("context", "text"), ("body", "content")])
def test_two_columns_that_could_be_the_article_are_refused(capsys, names):
    table("news.jsonl", [{"caption": "A boat."} | dict.fromkeys(names, "A boat left.")])
    assert "--columns article=" in refusal(capsys, data, "prepare", "news.jsonl")


def test_the_one_column_of_picture_files_is_the_image_whatever_its_name():
    rows = [ROW | {"id": "a.png", "Snap": name} for name in ("", photo("a.jpg"), "b.jpg", "c")]
    assert fields_in(write_rows("a.jsonl", rows), "image")[:2] == [("",), (here("a.jpg"),)]
    rows = [ROW | {"image": name, "thumb": "small.jpg"} for name in ("a.jpg", "")]
    assert fields_in(write_rows("a.jsonl", rows), "image") == [(here("a.jpg"),), ("",)]


@pytest.mark.parametrize("cells", [[("a.jpg", "b.jpg")], [("a.jpg", ""), ("", "b.jpg")]])
def test_two_columns_of_picture_files_are_refused_until_one_is_named(cells):
    source = write_rows("a.jsonl", [ROW | {"photo": a, "thumb": b} for a, b in cells])
    with pytest.raises(UserError, match="photo or thumb"):
        fields_in(source)
    assert fields_in(source, "image", columns=["image=photo"])[0] == (here("a.jpg"),)
    assert fields_in(source, "image", columns=["image="])[0] == ("",)


def test_two_columns_of_picture_files_do_not_matter_where_no_image_is_used():
    source = write_rows("a.jsonl", [ROW | {"photo": "a.jpg", "thumb": "b.jpg"}])
    assert data.prepare(source, resnet="").photo(0) == ""


def test_a_row_without_the_named_column_takes_no_picture_from_another():
    rows = [ROW | {"avatar": "b.jpg"}, ROW | {"image": "a", "avatar": "b.jpg"}]
    assert fields_in(write_rows("a.jsonl", rows), "image") == [("",), (here("a"),)]
