"""Which samples `eval` scores."""

import shutil
from pathlib import Path

import torch

import data
import goodnews
from data import prepare
from support.tests.helpers import (
    TEXT_MODEL,
    in_scratch_folder,  # noqa: F401
    patch_everywhere,
    refusal,
    run,
    run_json,
    stories,
    write_rows,
)


def test_eval_scores_all_of_a_file_without_splits_unless_it_is_the_runs_own(capsys):
    own, other = write_rows("own.jsonl", stories(30)), write_rows("new.jsonl", stories(20, "saw"))
    tested = run_json(capsys, goodnews, "train", "--data", own, *TEXT_MODEL)["n"]
    run(goodnews, "eval", "--data", other)
    printed = capsys.readouterr()
    assert (
        printed.out.startswith("new, every sample, 20 captions\n") and " val, " not in printed.err
    )
    assert goodnews.evaluate(goodnews.load(), other)["n"] == 20
    shutil.rmtree(prepare(own).folder)
    assert run_json(capsys, goodnews, "eval", "--data", shutil.copy(own, "b.jsonl"))["n"] == tested
    assert tested < 10


def test_new_splits_of_the_same_source_never_reach_a_trained_model(capsys, monkeypatch):
    source = write_rows("news.jsonl", stories(30, "met"))
    arguments = "train", "--data", source, *TEXT_MODEL, "--out", "run"
    run(goodnews, *arguments)
    first, tested = prepare(source).folder, Path("run/test.jsonl").read_text()
    assign = data.assign_splits  # as if a student had edited it
    monkeypatch.setattr(data, "assign_splits", lambda *given: assign(*given)[::-1])
    patch_everywhere(monkeypatch, "preparing_code", lambda: "edited")
    assert set(prepare(source).split("test")) & set(prepare(first).split("train"))

    run(goodnews, "eval", "--data", source, "--predictions", "scored.jsonl")
    assert Path("scored.jsonl").read_text() == tested
    assert "corpus changed" in refusal(capsys, goodnews, *arguments, "--epochs", 2)
    run(goodnews, *arguments, "--epochs", 2, "--resume")
    assert torch.load("run/last.pt", weights_only=True)["data"] == str(first)
    shutil.rmtree(first)
    for command in (["eval", "--data", source], [*arguments, "--epochs", 3, "--resume"]):
        assert "no longer split as it was" in refusal(capsys, goodnews, *command)
