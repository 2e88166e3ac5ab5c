"""No write loses a file."""

import os
from pathlib import Path

import pytest

import data
from support.base.files import replacing, write_json
from support.tests.helpers import (
    ROW,
    in_scratch_folder,  # noqa: F401
    run,
    write_rows,
)


@pytest.mark.skipif(os.name == "nt", reason="needs symbolic links and named pipes")
def test_an_output_is_written_through_a_link_or_into_a_pipe():
    Path("link.json").symlink_to("elsewhere/real.json")
    write_json(Path("link.json"), 1)
    assert Path("link.json").is_symlink() and Path("elsewhere/real.json").read_text() == "1\n"
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_json(Path("pipe"), 2)
        assert reader.read() == b"2\n" and Path("pipe").is_fifo()


def test_a_write_that_fails_leaves_the_old_file_and_no_other():
    Path("a.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(Path("a.txt")) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert os.listdir() == ["a.txt"] and Path("a.txt").read_text() == "old"


@pytest.mark.parametrize(
    "arguments, written",
    [
        ("prepare ../a.jsonl --out .", "corpus.json"),
        ("demo . --size 3", "captioning_dataset.json"),
    ],
)
def test_the_shells_own_folder_can_be_the_output(monkeypatch, arguments, written):
    write_rows("a.jsonl", [ROW])
    os.mkdir("empty")
    monkeypatch.chdir("empty")
    run(data, *arguments.split())
    assert written in os.listdir()  # which fails in a folder that was removed and made again


def test_a_replace_that_is_refused_for_a_moment_is_tried_again(monkeypatch):
    refusals = [PermissionError(), PermissionError()]
    replace = os.replace

    def busy(old, new):
        if refusals:
            raise refusals.pop()
        replace(old, new)

    monkeypatch.setattr(os, "replace", busy)
    write_json(Path("a.json"), 1)
    assert Path("a.json").read_text() == "1\n" and not refusals
