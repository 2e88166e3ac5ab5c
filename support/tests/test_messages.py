"""What reaches a terminal or a shell."""

import os
import shlex

import pytest

import data
from support.base.messages import quoted
from support.tests.helpers import (
    ROW,
    in_scratch_folder,  # noqa: F401
    run,
    start,
    text_corpus,
    write_rows,
)


@pytest.mark.slow
def test_a_terminal_is_sent_no_codes_from_a_file(capsys):
    write_rows("a.jsonl", [ROW | {"source": name, "\x1b": 1} for name in ("A\x1b[31mB", "C\nD")])
    run(data, "stats", "--data", "a.jsonl")
    printed = "".join(capsys.readouterr())
    assert "\x1b" not in printed and r"C\nD" in printed


@pytest.mark.skipif(os.name == "nt", reason="Windows quotes in another way")
def test_a_hint_can_be_pasted_into_a_shell():
    assert shlex.split(f"--run {quoted('my $run; 2')}") == ["--run", "my $run; 2"]


@pytest.mark.slow
def test_a_closed_pipe_ends_quietly():
    process = start("-m", "data", "show", "--data", text_corpus(("Ann left.", "Ann")).folder)
    process.stdout.close()
    assert "Broken" not in process.stderr.read() and process.wait() == 0
