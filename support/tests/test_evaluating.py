"""Which samples `eval` scores."""

import shutil
from contextlib import suppress
from functools import cache

import pytest

import data
import goodnews
from data import prepare
from support.base.digests import letters
from support.runs.evaluating import evaluate_source
from support.runs.fingerprints import new_samples
from support.runs.origins import origin_of
from support.tests.helpers import (
    LEAD,
    SCRATCH,
    TEXT_MODEL,
    in_scratch_folder,  # noqa: F401
    patch_everywhere,
    refusal,
    run,
    run_json,
    stored,
    stories,
    write_rows,
)

ROWS = [
    {"caption": f"Ann Lee’s boat {n} (left)", "article": f"Boat {n} left. {LEAD} It took {n} days."}
    for n in range(30)
]
COPIES = {
    "the same": ROWS,
    "reversed": ROWS[::-1],
    "spacing": [{k: f"<p>{v.upper()}</p>".replace(" ", "  ") for k, v in r.items()} for r in ROWS],
    "a word": [row | {"article": row["article"].replace("took", "lasted")} for row in ROWS],
    "a byline": [row | {"article": f"By Jo Marsh. {row['article']}"} for row in ROWS],
}


@cache
def on_own_file():
    """A run whose prepared folder is gone, and the captions that it held out."""
    source = write_rows(SCRATCH / "own.jsonl", ROWS)
    run(goodnews, "train", "--data", source, *TEXT_MODEL, "--out", SCRATCH / "own-run")
    corpus = prepare(source)
    held_out = corpus.captions([*corpus.split("val"), *corpus.split("test")])
    shutil.rmtree(corpus.folder)
    return SCRATCH / "own-run", held_out


@pytest.mark.parametrize("name", COPIES)
def test_no_copy_of_the_training_file_has_its_training_samples_scored(capsys, name):
    folder, held_out = on_own_file()
    source = write_rows("copy.jsonl", [*COPIES[name], *stories(2)])
    model = goodnews.load(shutil.copy(folder / "best.pt", "alone.pt"))
    result = evaluate_source(goodnews.CAPTIONER, model, source)
    references = {letters(caption.reference) for caption in result.captions}
    assert references == {letters(text) for text in held_out + [r["caption"] for r in stories(2)]}
    assert result.scores["n_trained_on"] == 30 - len(held_out) > 20
    assert f"{30 - len(held_out)} of 32 samples are left out" in capsys.readouterr().err


def test_only_a_split_named_train_or_all_scores_training_samples(capsys):
    folder, held_out = on_own_file()
    command = "eval", "--run", folder, "--data"
    source = write_rows("a.jsonl", ROWS)
    assert run_json(capsys, goodnews, *command, source, "--split", "all")["n"] == 30
    assert run_json(capsys, goodnews, *command, source, "--limit", 20)["n"] <= len(held_out)
    as_test = [row | {"split": "test"} for row in ROWS]
    assert run_json(capsys, goodnews, *command, write_rows("b.jsonl", as_test))["n"] == len(
        held_out
    )
    only_known = write_rows("c.jsonl", [row for row in ROWS if row["caption"] not in held_out])
    assert "--split all" in refusal(capsys, goodnews, *command, only_known)


def test_a_known_article_with_another_caption_is_scored_and_so_is_the_reverse():
    rows = [row | {"caption": f"Another photo {n}"} for n, row in enumerate(ROWS)]
    rows += [row | {"article": f"Another story {n}."} for n, row in enumerate(ROWS)]
    assert (
        goodnews.evaluate(goodnews.load(on_own_file()[0]), write_rows("a.jsonl", rows))["n"] == 60
    )


def test_new_cleaning_and_new_splits_never_bring_a_trained_sample_into_a_score(capsys, monkeypatch):
    folder, held_out = on_own_file()
    shutil.copytree(folder, "run")
    assign = data.assign_splits  # as if a student had edited these
    monkeypatch.setattr(data, "assign_splits", lambda *given: assign(*given)[::-1])
    monkeypatch.setattr(data, "clean_caption", lambda text: text.replace(" (left)", ""))
    patch_everywhere(monkeypatch, "preparing_code", lambda: "edited")
    source = write_rows("a.jsonl", ROWS)
    command = "eval", "--run", "run", "--data", source
    assert run_json(capsys, goodnews, *command)["n"] == len(held_out)

    corpus = prepare(source)
    with suppress(SystemExit):  # at the end, its new test split may have nothing new in it
        run(goodnews, "train", "--data", source, "--out", "run", "--resume", "--epochs", 2)
    assert len(stored("run/history.json")) == 2
    known = origin_of(goodnews.load("run/last.pt")).trained_on
    left = corpus.captions(new_samples(corpus, corpus.split("all"), known))
    newly_trained = corpus.captions(corpus.split("train"))
    assert set(left) == {text.replace(" (left)", "") for text in held_out} - set(newly_trained)
