"""Bytes as text, in the encodings that people save in."""

import gzip

import pytest

from support.base.messages import UserError
from support.base.text_files import decode
from support.tests.helpers import (
    FORMS,
    RECORDS,
    as_csv,
    in_scratch_folder,  # noqa: F401
    records_in,
)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_file_in_two_encodings_is_refused(name):
    first = FORMS[name]([RECORDS[0] | {"article": "Zoë Muñoz met André in Malmö."}])
    with pytest.raises(UserError, match="not a text file in one encoding"):
        records_in(name, first.encode() + FORMS[name](RECORDS[1:]).encode("cp1252"))


@pytest.mark.parametrize(
    "text",
    [
        "One-Dimensional\xa0Motion",
        "The angle θ is 3 rad; Δθ is not.",
        "The town sold its old ferry for €40m, and bought a smaller one",
        "Ann in 北京 😀",
        "é",
        "£3",
        "{}",
    ],
)
def test_utf8_is_not_taken_for_another_encoding(text):
    assert decode(text.encode(), "a.txt") == text


def test_a_stray_nul_does_not_make_a_file_binary():
    assert records_in("a.csv", as_csv().replace("train", "train\0")) == RECORDS


def test_a_gzipped_file_has_a_limit():
    with pytest.raises(UserError, match="over 1 MB"):
        decode(gzip.compress(b"a" * 2**21), "a.json.gz", unzipped=2**20)
