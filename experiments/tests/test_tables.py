"""The tables: their scores and spreads, the reuse of runs and the votes."""

import json
import random
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import data
import goodnews
import metrics
import visualnews
from data import prepare
from experiments import baselines, plus, surnames, tables, tell
from experiments.tables import consensus, published, study
from support.base.files import write_json
from support.runs.scores import over_seeds
from support.tests.helpers import (
    SMALL_TELL,
    demo_corpus,
    in_scratch_folder,  # noqa: F401
    refusal,
    run,
    run_json,
    stories,
    text_corpus,
    tiny_roberta,
    write_rows,
)


@pytest.fixture(autouse=True)
def small_models(monkeypatch):
    """The tables train dozens of runs, so each is tiny."""
    for module in (goodnews, baselines, visualnews, plus):
        small = replace(module.PRESETS["demo"], hidden=16, max_length=8, min_count=2)
        monkeypatch.setitem(module.PRESETS, "demo", small)


def table(capsys, name, *more, corpus=None):
    how = "--data", (corpus or demo_corpus()).folder, "--preset", "demo", "--epochs", 1
    result = run_json(capsys, tables, name, *how, *more)
    return {row[0]: dict(zip(result["header"], row, strict=True)) for row in result["cells"]}


def test_a_tables_scores_are_the_metrics_and_its_spread_the_standard_error():
    rng, words = random.Random(0), "Paris Rome Monday the dog runs ran home in on".split()
    references, generations = ([" ".join(rng.choices(words, k=7)) for _ in range(80)] for _ in "ab")
    scores = over_seeds([metrics.sample_counts(references, generations)])
    expected = metrics.score(references, generations)
    expected |= expected.pop("ne_recall_by_tag")
    del expected["ne_count_by_tag"]
    assert {"n": 80} | {key: s.value for key, s in scores.items()} == pytest.approx(expected)
    each = 100 * np.array(metrics.cider_each(metrics.pair_up(references, generations)))
    assert scores["cider"].spread == pytest.approx(each.std() / 80**0.5, rel=0.15)
    assert scores["cider"].minus(scores["cider"]) == {"difference": 0}  # one seed has no interval


@pytest.mark.slow
def test_a_table_trains_each_seed_once_and_shares_runs_with_train(capsys, monkeypatch):
    monkeypatch.setitem(goodnews.PRESETS, "demo", goodnews.Config(hidden=16, epochs=1))
    rows = table(capsys, "goodnews-figure-4", "--seeds", 2)
    stamps = {path: path.stat().st_mtime_ns for path in Path("runs").glob("*/*.pt")}
    assert not Path("runs/latest-goodnews.txt").exists()
    how = "train", "--data", demo_corpus().folder, "--preset", "demo"
    recalls = [
        run_json(capsys, goodnews, *how, "--encoding", "avg", "--seed", seed)["ne_recall_by_tag"]
        for seed in (0, 1)
    ]
    assert rows == table(capsys, "goodnews-figure-4", "--seeds", 2)
    assert len(stamps) == 4
    assert stamps == {path: path.stat().st_mtime_ns for path in Path("runs").glob("*/*.pt")}
    values = [by_tag["GPE"] for by_tag in recalls]
    assert rows["GPE"]["recall"] == pytest.approx(
        {"value": np.mean(values), "spread": np.std(values, ddof=1)}
    )


@pytest.mark.slow
def test_every_table_has_the_papers_rows_with_its_figures_apart(capsys, monkeypatch):
    monkeypatch.setitem(tell.PRESETS, "demo", replace(SMALL_TELL, roberta=tiny_roberta()))
    assert not [column for column in table(capsys, "goodnews-4")["tbb + att"] if "paper" in column]
    folder = Path(shutil.copytree(demo_corpus().folder, "as-if-real"))
    write_json(folder / "corpus.json", demo_corpus().info | {"synthetic": False})
    for name in ("goodnews-2", "goodnews-3", "goodnews-4", "visualnews-3", "visualnews-4"):
        rows = table(capsys, name, corpus=prepare(folder))
        for row, figures in getattr(published, name.upper().replace("-", "_")).items():
            key, column = ("cider", "CIDEr") if "cider" in figures else ("ne_recall", "recall")
            assert rows[row][f"*paper: {column}*"] == f"*{figures[key]}*"
    # The last table's rows are the scores of the commands that they stand for, with the
    # decoding and the scoring of that table's paper.
    source = "--data", demo_corpus().folder
    how = *source, "--preset", "demo", "--epochs", 1, "--decoding", "paper"
    for row, module, flags in [
        ("TextRank", baselines, ["--model", "textrank", *source]),
        ("tbb + att", goodnews, how),
        ("+ position LSTM", visualnews, [*how, "--no-entity-tags"]),
    ]:
        if module is not baselines:
            run_json(capsys, module, "train", *flags)
        which = flags if module is baselines else []  # the others score their latest run
        cider = run_json(capsys, module, "eval", *which, "--protocol", "coco")["cider"]
        assert rows[row]["CIDEr"]["value"] == pytest.approx(cider) and cider > 0
    assert len(list(Path("runs").glob("visualnews-*"))) == 6
    assert len(table(capsys, "visualnews-2", corpus=demo_corpus(400))) == 3


@pytest.mark.slow
def test_the_plus_table_changes_one_thing_in_each_row(capsys):
    rows = table(capsys, "plus")
    assert {"`--no-headline`", "`--self-critical 0`", "`--beam 1`"} < set(rows)
    assert len(list(Path("runs").glob("plus-*"))) == 7  # decoding flags reuse the whole model


def test_a_view_of_one_source_trains_and_tests_on_it_alone(capsys):
    corpus = demo_corpus()
    name, indices = next(iter(corpus.sources().items()))
    view = study.only(corpus, indices)
    kept = np.concatenate([view.split(split) for split in ("train", "val", "test")])
    assert sorted(kept) == list(indices) and {view.record(i)["source"] for i in kept} == {name}
    assert view.info["digest"] != corpus.info["digest"] and len(corpus.split("train")) == 48
    assert "source" in refusal(
        capsys, tables, "visualnews-2", "--data", text_corpus(("a", "b")).folder
    )


@pytest.mark.slow
def test_transform_and_tell_has_its_row_or_one_line_without_its_extra(capsys, monkeypatch):
    monkeypatch.setitem(tell.PRESETS, "paper", tell.Config(roberta=tiny_roberta()))
    name, count, paper = run_json(capsys, tables, "visualnews-5")["cells"][-1]
    assert (name, paper) == ("Transform and Tell", "*200M*")
    assert 140e6 < int(count.replace(",", "")) < 160e6
    monkeypatch.setitem(sys.modules, "transformers", None)
    run(tables, "visualnews-5")
    printed = capsys.readouterr()
    assert "Tell" not in printed.out and "pip install transformers" in printed.err
    assert printed.err.count("\n") == 1


def test_the_position_lstms_have_the_papers_4m_parameters(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)  # so that nothing is fetched
    whole, without, *_ = tables.visualnews_5("paper").cells
    counts = [int(row[1].replace(",", "")) for row in (whole, without)]
    assert counts[0] - counts[1] == 2 * 4 * 512 * (2 * 512 + 2)


def test_unknown_surnames_are_counted_as_whole_words(capsys):
    pairs = ("Ann Bardorsen sails.", "Bardorsen won."), ("Bo Fengalski rows.", "Fengalskis row.")
    rows = [{"caption": caption, "generation": written} for caption, written in pairs]
    run(surnames, write_rows("p.jsonl", rows))
    assert "1 of 2 unknown surnames" in capsys.readouterr().out


def test_the_consensus_curve_matches_a_worked_example(capsys):
    votes = {"a": "TTTT", "b": "TTTV", "c": "VVT", "d": "TV"}  # C = 1, 2/3, 1/2, 0
    lines = [f"{image};{choice}" for image, choices in votes.items() for choice in choices]
    Path("votes.csv").write_text("\r\n".join(["Image;Choice", *lines]), "utf-16")
    curve = consensus.curve(consensus.read_votes(Path("votes.csv")))
    assert curve[0] == {"t": 2, "v": 1, None: 1} and curve[0.5] == {"t": 2, "v": 1}
    assert curve[0.6] == {"t": 2} and curve[0.7] == curve[1] == {"t": 1}
    run(tables, "consensus", "--votes", "votes.csv")
    assert "| 0.5 | 3 | 2 | 1 | 0 |" in capsys.readouterr().out


@pytest.mark.parametrize("rows, cause", [("1,a\n2,b\n3,c", "two systems"), ("1,a\n2,", "line 3")])
def test_unclear_votes_are_refused(capsys, rows, cause):
    Path("votes.csv").write_text(f"image,choice\n{rows}\n")
    assert cause in refusal(capsys, tables, "consensus", "--votes", "votes.csv")
    assert "--votes" in refusal(capsys, tables, "consensus")


def test_the_visual_news_sampling_keeps_equal_numbers_of_usable_records(capsys):
    Image.new("RGB", (180, 400)).save("fine.png")
    Image.new("RGB", (400, 179)).save("small.png")
    cases = [("a", 5, "fine")] * 4 + [("b", 31, "fine")] * 2
    cases += [("b", 4, "fine"), ("b", 32, "fine"), ("b", 9, "small")]
    rows = [
        dict(source=s, caption="word " * n, image=f"{i}.png", article=f"{split} {k}.", split=split)
        for split in ("train", "test")
        for k, (s, n, i) in enumerate(cases)
    ]
    how = "prepare", write_rows("news.jsonl", rows), "--resnet", "resnet18", "--features", "live"
    result = run_json(capsys, data, *how, "--sampling", "visualnews")
    assert result["splits"] == {"train": 4, "val": 0, "test": 4}
    assert sorted(result["skipped"].values()) == [2, 4, 4]
    kept = Path(result["out"], "records.jsonl").read_text().splitlines()
    assert sorted(json.loads(line)["source"] for line in kept) == [*"aaaabbbb"]
    assert run_json(capsys, data, *how)["kept"] == 18


def test_beside_a_papers_figures_the_runs_and_the_captions_have_its_decoding(capsys):
    corpus = text_corpus(
        *((f"Ann sailed boat {n}.", f"Boat {n}.", split) for n, split in enumerate(data.SPLITS * 2))
    )
    how = "goodnews-4", "--data", corpus.folder, "--preset", "demo", "--epochs", 1, "--hidden", 8
    for more, flags in (((), "--decoding paper"), (("--decoding", "ours"), "--decoding ours")):
        result = run_json(capsys, tables, *how, "--rows", "avg + ctx", *more)
        assert f"`{flags} --protocol ours --cased`" in result["note"]
    runs = [json.loads(path.read_text())["settings"] for path in Path("runs").glob("*/run.json")]
    assert sorted(run.get("tidy_names", True) for run in runs) == [False, True]


@pytest.mark.slow
def test_a_dry_run_lists_what_is_left_and_flags_reach_the_models(capsys):
    how = "--rows", "avg + att", "--seeds", 2, "--hidden", 8
    assert len(table(capsys, "goodnews-4", *how, "--dry-run")) == 2 and not Path("runs").exists()
    assert list(table(capsys, "goodnews-4", *how, "--seeds", 1)) == ["avg + att"]
    done, waiting = table(capsys, "goodnews-4", *how, "--dry-run").values()
    assert (done["left"], done["epochs"], waiting["epochs"]) == ("finished", "1 of 1", "0 of 1")
    assert goodnews.load(done["run"]).config.hidden == 8
    command = "goodnews-4", "--data", demo_corpus().folder, "--preset", "demo"
    assert "no row 99" in refusal(capsys, tables, *command, "--rows", 99)
    assert "has --heads" in refusal(capsys, tables, *command, "--heads", 2)
    assert "set --encoding themselves" in refusal(capsys, tables, *command, "--encoding", "avg")


@pytest.mark.slow
def test_scaling_trains_at_each_size(capsys, monkeypatch):
    monkeypatch.setattr(tables.paper_tables, "_SIZES", (20, 100))
    rows = table(capsys, "scaling", "--hidden", 8, "--max-length", 4)
    assert len(rows) == 4 and list(rows["GoodNews"]) == ["", "20", "48"]
    runs = [json.loads(path.read_text())["settings"] for path in Path("runs").glob("*/run.json")]
    assert sorted(run["train_size"] for run in runs) == [0, 0, 0, 20, 20, 20]


@pytest.mark.slow
def test_the_ablations_give_each_gain_beside_the_papers_on_a_text_only_corpus(capsys):
    splits = ["train"] * 6 + ["val", "test"] * 2
    rows = [row | {"split": s} for row, s in zip(stories(10, headline="Gone"), splits, strict=True)]
    corpus = prepare(write_rows("news.jsonl", rows))
    rows = table(capsys, "visualnews-ablations", "--hidden", 8, corpus=corpus)
    assert list(rows)[2:] == [
        *("+ pointer", "+ position LSTM", "+ tag-cleaning"),
        *("+ our decoding", "+ headline", "+ GloVe"),
    ]
    assert re.fullmatch(r"\S+ \*\+0.6\*", rows["+ position LSTM"]["CIDEr gain"])  # 49.2 - 48.6
    assert len(list(Path("runs").glob("visualnews-*"))) == 7
    how = "--hidden", 8, "--seeds", 3, "--rows", "avg + ctx", "avg + att"
    gain = table(capsys, "goodnews-ablations", *how, corpus=corpus)["avg + att"]["recall gain"]
    assert re.fullmatch(r"\S+ \[.*\] \*\+1.0\*", gain)  # 8.21 - 7.23
