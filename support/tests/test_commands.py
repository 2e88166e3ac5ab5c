"""The commands of a model, and the files that they write."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import data
import goodnews
import metrics
import visualnews
from experiments import baselines, exercises
from experiments.closest import ship
from support.tests.helpers import (
    LEAD,
    REST,
    ROW,
    TINY,
    article,
    both_models,
    demo_corpus,
    finish,
    in_scratch_folder,  # noqa: F401
    photo,
    refusal,
    run,
    run_json,
    snapshot,
    start,
    table,
    text_corpus,
    train_arguments,
    trained,
    write_rows,
)


@pytest.mark.slow
def test_no_output_replaces_an_input(capsys):
    Path("story.html").write_text("Ann left.")
    write_rows("mine.jsonl", [ROW | {"article": "story.html", "image": photo("a.png")}])
    os.link("mine.jsonl", "alias.jsonl")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for arguments in (
        "eval --data mine.jsonl --predictions mine.jsonl",
        "eval --data mine.jsonl --predictions alias.jsonl",
        "eval --data mine.jsonl --predictions a.png",
        "caption --data mine.jsonl --gallery story.html",
        "caption --article story.html --image a.png --explain story.html",
        "caption --article story.html --image a.png --explain a.png",
    ):
        line = refusal(capsys, goodnews, *arguments.split(), "--run", trained(goodnews))
        assert "another name" in line
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.slow
def test_a_row_without_a_photo_is_captioned_only_where_the_photo_is_optional(capsys):
    photo = demo_corpus().record(0)["image"]
    table("new.jsonl", [{"id": "a", "article": LEAD, "image": photo}, {"id": "b", "article": REST}])
    for module, flags, ids in (
        (baselines, ("--model", "closest"), ["a", "b"]),
        (goodnews, ("--run", trained(goodnews)), ["a"]),
    ):
        rows = run_json(capsys, module, "caption", *flags, "--data", "new.jsonl")["captions"]
        assert [row["id"] for row in rows] == ids


@pytest.mark.slow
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
    assert ".jsonl" in refusal(capsys, goodnews, "eval", *model, "--predictions", "new.xlsx")


@both_models
def test_train_prints_scores_and_eval_finds_the_latest_run(capsys, paper):
    arguments = ["train", "--data", demo_corpus().folder, *TINY, "--epochs", 1]
    run(paper, *arguments)
    printed = capsys.readouterr().out
    assert "(synthetic)" in printed and "CIDEr" in printed and printed.count("reference ") == 3
    [folder] = Path("runs").glob(f"{paper.__name__}-*")
    before = snapshot(folder)
    scores = run_json(capsys, paper, *arguments)  # finished: it only prints
    assert snapshot(folder) == before
    assert (
        scores
        == run_json(capsys, paper, "eval")
        == run_json(capsys, metrics, folder / "test.jsonl")
    )
    assert run_json(capsys, paper, "eval", "--split", "train", "--beam", 2, "--cased")["n"] == 48


@pytest.mark.slow
def test_a_prepared_folder_trains_and_evaluates_without_spacy_or_matplotlib():
    script = (
        "import sys; sys.modules['spacy'] = sys.modules['matplotlib'] = None;"
        "import goodnews, visualnews; goodnews.main(); visualnews.main([*sys.argv[1:], '--out=b'])"
    )
    out, err = finish(start("-c", script, *train_arguments("run", "--json", epochs=1)))
    both = [json.loads(line) for line in out.splitlines()]
    assert [("cider" in scores, "ne_recall" in scores) for scores in both] == [(True, False)] * 2
    assert "Entity scores are left out: spaCy is not installed" in err


@both_models
def test_flags_out_of_range_get_one_line(capsys, monkeypatch, paper):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    wrong = "--epochs=0 --dropout=1.5 --learning-rate=nan --batch-size=-1 --seed=-1 --limit=-1"
    for flag in [*wrong.split(), "--hidden=wide", "--preset=huge", "--device=cuda", "--device=tpu"]:
        assert flag.split("=")[0] in refusal(capsys, paper, "train", flag)
    assert "--beam" in refusal(capsys, paper, "eval", "--beam", 0)
    assert "Train, or give --run" in refusal(capsys, paper, "eval")
    assert "must divide" in refusal(capsys, visualnews, "train", "--heads", 7)


@both_models
@pytest.mark.slow
def test_splits_that_are_too_small_get_one_line(capsys, paper):
    corpus = text_corpus(("It rained.", "Rain", "train"), ("It snowed.", "Snow", "val"))
    run(paper, "train", "--data", corpus.folder, *TINY, "--epochs", 2)
    err = capsys.readouterr().err
    assert err.count("too small to validate") == 1 and err.count("test split is empty") == 1
    assert "too small to score" in refusal(capsys, paper, "eval")
    assert "no training samples" in refusal(
        capsys, paper, "train", "--data", text_corpus(("a", "b", "test")).folder
    )


def test_caption_takes_a_prepared_folder(capsys):
    where = "--run", trained(goodnews), "--data", demo_corpus().folder
    rows = run_json(capsys, goodnews, "caption", *where)["captions"]
    assert [row["id"] for row in rows] == [demo_corpus().record(i)["id"] for i in range(60)]
    tested = map(json.loads, (trained(goodnews) / "test.jsonl").read_text().splitlines())
    assert {(row["id"], row["generation"]) for row in tested} < {
        (row["id"], row["caption"]) for row in rows
    }


@both_models
def test_a_table_without_captions_gets_those_of_its_rows_one_by_one(capsys, paper):
    rows = [{"id": f"n{i}", "article": article(i), "image": demo_corpus().photo(i)} for i in (1, 2)]
    how = "caption", "--run", trained(paper), "--data", write_rows("new.jsonl", rows)
    found = run_json(capsys, paper, *how, "--predictions", "out.jsonl", "--gallery", "a.html")
    model = paper.load(trained(paper))
    Path("story.txt").write_text(article(2))
    expected = [
        paper.caption(model, article(1), rows[0]["image"]).caption,
        paper.caption(
            model, Path("story.txt"), Image.open(rows[1]["image"]), explain="b.html"
        ).caption,
    ]
    assert [(row["id"], row["caption"]) for row in found["captions"]] == [
        ("n1", expected[0]),
        ("n2", expected[1]),
    ]
    written = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert [row["generation"] for row in written] == expected
    assert "Reference:" not in Path("a.html").read_text("utf-8")
    assert "something else" in refusal(capsys, paper, *how, "--predictions", "new.jsonl")
    assert "caption" in refusal(capsys, paper, "eval", *how[1:])


def test_every_row_of_a_table_is_captioned_whatever_its_split(capsys):
    row = {"article": LEAD, "image": demo_corpus().photo(0)}
    rows = [row | {"split": split} for split in ("train", "test", "new", "new")]
    how = "caption", "--run", trained(goodnews), "--data", write_rows("new.jsonl", rows)
    assert len(run_json(capsys, goodnews, *how)["captions"]) == 4
