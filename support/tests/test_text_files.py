"""Bytes as text, in the encodings that people save in."""

import gzip
import tracemalloc

import pytest

from support.base.messages import UserError
from support.base.text_files import decode
from support.reading.cleaning import clean
from support.tests.helpers import in_scratch_folder  # noqa: F401


def test_a_line_says_when_a_file_is_read_as_windows_1252_and_cleaning_repairs_its_utf8(capsys):
    assert decode("Zoë".encode(), "clean.csv") == "Zoë" and not capsys.readouterr().err
    text = decode("“Zoë,” ".encode() + "José said.".encode("cp1252"), "mixed.csv")
    assert "mixed.csv is not all UTF-8, so it is read as windows-1252" in capsys.readouterr().err
    assert clean(text) == "“Zoë,” José said."


@pytest.mark.parametrize("text", ["£3", "“Hi”", "“It’s €5–€10,” said O’Neill… “Zoë’s won’t.”"])
def test_windows_1252_is_read_however_many_marks_it_has(text):
    assert decode(text.encode("cp1252"), "a.txt") == text


def test_a_gzipped_file_takes_only_the_memory_of_its_content():
    tracemalloc.start()
    assert decode(gzip.compress(b"Ann left."), "a.txt.gz") == "Ann left."
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert most < 2**25


@pytest.mark.parametrize(
    "text",
    [
        "One-Dimensional\xa0Motion",
        "The angle θ is 3 rad; Δθ is not.",
        "The town sold its old ferry for €40m, and bought a smaller one",
        "Ann in 北京 😀",
        "é",
        "€5",
        "©",
        "£3",
        "{}",
    ],
)
def test_utf8_is_not_taken_for_another_encoding(text):
    assert decode(text.encode(), "a.txt") == text


@pytest.mark.parametrize(
    "content", [b"a\0b", "Ann".encode("utf-16-le"), "Ann".encode("utf-16")[:-1]]
)
def test_a_nul_or_broken_utf16_is_refused(content):
    with pytest.raises(UserError, match="Save it as UTF-8"):
        decode(content, "a.csv")


def test_a_gzipped_file_has_a_limit():
    with pytest.raises(UserError, match="over 1 MB"):
        decode(gzip.compress(b"a" * 2**21), "a.json.gz", unzipped=2**20)
