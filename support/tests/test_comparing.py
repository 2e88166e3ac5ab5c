"""`runs`: listing runs, and comparing variants over seeds."""

import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import goodnews
import metrics
import visualnews
from support.base.digests import digest
from support.base.files import write_json
from support.tests.helpers import (
    ROOT,
    TINY,
    demo_corpus,
    in_scratch_folder,  # noqa: F401
    needs,
    refusal,
    run,
    run_json,
    stored,
    trained,
    write_rows,
)


def with_captions(name, seed, hidden, generations, split="test"):
    """A copy of a finished run, as if it had other settings and had written these captions."""
    shutil.copytree(trained(goodnews), name)
    references = ["red boat", "old pier", "big dog", "new road"]
    rows = [dict(caption=r, generation=g) for r, g in zip(references, generations, strict=True)]
    write_rows(f"{name}/{split}.jsonl", rows)
    scores = metrics.score(references, generations, spacy=None)
    Path(name, "results.json").write_text(json.dumps({"scores": scores}))
    about = stored(f"{name}/run.json")
    about["settings"] |= dict(seed=seed, hidden=hidden)
    Path(name, "run.json").write_text(json.dumps(about))
    return name


def test_one_seed_gives_a_difference_and_asks_for_another(capsys):
    """ROUGE-L is 100 for a right caption and 0 for "x"."""
    runs = [
        with_captions("a", 0, 16, ["red boat", "x", "x", "x"]),
        with_captions("b", 0, 32, ["red boat", "old pier", "big dog", "x"]),
        with_captions("c", 1, 32, ["red boat", "old pier", "x", "x"]),
    ]
    first, second = run_json(capsys, goodnews, "runs", *runs, "--compare")["groups"]
    assert (first["name"], second["name"]) == ("--hidden 16", "--hidden 32")
    score = second["scores"]["rouge_l"]
    assert score.pop("standard_error") > 0 and second["runs"] == runs[1:]
    assert score == pytest.approx(dict(mean=62.5, std=25 / np.sqrt(2), difference=37.5))
    run(goodnews, "runs", *runs, "--compare")
    printed = capsys.readouterr().out
    assert "62.5 ± 17.7" in printed and "| +37.5 |" in printed and "three seeds" in printed
    run(goodnews, "runs", *runs, "--compare", "--csv")
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert {"hidden 32,62.5"} < {f"{row['group']},{row['mean']}" for row in rows}


def test_variants_are_compared_on_validation_without_a_test_score(capsys):
    runs = [
        with_captions("a", 0, 16, ["red boat", "x", "x", "x"], "val"),
        with_captions("b", 0, 32, ["red boat", "old pier", "x", "x"], "val"),
    ]
    for name in ("results.json", "test.jsonl"):
        Path("b", name).unlink()
    _, second = run_json(capsys, goodnews, "runs", *runs, "--compare", "--split", "val")["groups"]
    assert second["scores"]["rouge_l"]["difference"] == pytest.approx(25)


def test_val_jsonl_is_the_best_epochs_and_the_hint_makes_it_for_an_older_run(capsys):
    shutil.copytree(trained(goodnews), "run")
    written = Path("run/val.jsonl").read_text()
    Path("run/val.jsonl").unlink()
    run(goodnews, "runs", trained(goodnews), "run", "--compare", "--split", "val")
    run(goodnews, *capsys.readouterr().err.split("`")[-2].split())
    assert Path("run/val.jsonl").read_text() == written
    [group] = run_json(capsys, goodnews, "runs", "run", "--compare", "--split", "val")["groups"]
    best = max(epoch["cider"] for epoch in stored("run/history.json"))
    assert group["scores"]["cider"]["mean"] == pytest.approx(best)


def test_a_group_with_other_samples_gets_no_interval(capsys):
    runs = trained(goodnews), with_captions("other", 0, 32, ["red boat", "x", "x", "x"])
    _, other = run_json(capsys, goodnews, "runs", *runs, "--compare")["groups"]
    assert set(other["scores"]["cider"]) == {"mean", "std", "standard_error"}


def test_the_list_has_only_the_settings_that_differ(capsys):
    runs = [with_captions(name, 0, hidden, ["x"] * 4) for name, hidden in (("a", 16), ("b", 32))]
    listed = run_json(capsys, goodnews, "runs", *runs)["runs"]
    assert [one["settings"] for one in listed] == [{"hidden": 16}, {"hidden": 32}]
    assert set(listed[0]) == {
        "run",
        "settings",
        "epochs",
        "best_epoch",
        "val_cider",
        "test",
        "history",
    }
    assert "no run folder" in refusal(capsys, goodnews, "runs", ".")


def test_the_plot_spans_the_seeds_and_replaces_only_a_plot(capsys, monkeypatch):
    figure = needs("matplotlib.figure")
    runs = [with_captions(name, seed, 16, ["x"] * 4) for seed, name in enumerate("ab")]
    for name, ciders in zip(runs, ([1, 3], [5, 9]), strict=True):
        Path(name, "history.json").write_text(json.dumps([{"cider": c} for c in ciders]))
    drawn, save = [], figure.Figure.savefig
    monkeypatch.setattr(
        figure.Figure, "savefig", lambda self, *a, **k: drawn.append(self) or save(self, *a, **k)
    )
    run(goodnews, "runs", *runs, "--compare", "--plot", "plot.png")
    [panel] = drawn[0].axes
    assert list(panel.lines[0].get_ydata()) == [3, 6]
    assert set(panel.collections[0].get_paths()[0].vertices[:, 1]) == {1, 3, 5, 9}
    run(goodnews, "runs", *runs, "--plot", "plot.png")
    Path("mine.png").write_bytes(b"a photo")
    assert "something else" in refusal(capsys, goodnews, "runs", *runs, "--plot", "mine.png")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in refusal(capsys, goodnews, "runs", *runs, "--plot", "b.png")


def test_two_copies_of_one_run_differ_by_exactly_zero(capsys):
    shutil.copytree(trained(visualnews), "copy")
    _, again = run_json(capsys, visualnews, "runs", trained(visualnews), "copy", "--compare")[
        "groups"
    ]
    for key in ("cider", "bleu4", "ne_recall"):
        assert again["scores"][key]["difference"] == 0


@pytest.mark.slow
def test_two_models_are_told_apart_by_name_and_not_by_every_setting(capsys):
    runs = trained(goodnews), trained(visualnews)
    groups = run_json(capsys, goodnews, "runs", *runs, "--compare")["groups"]
    assert [group["name"] for group in groups] == ["goodnews", "visualnews"]


@pytest.mark.slow
def test_runs_of_eeb0ae2_are_compared(capsys):
    folders = sorted((ROOT / "support/tests/fixtures/v1-eeb0ae2/runs").glob("*/"))
    groups = run_json(capsys, goodnews, "runs", *folders, "--compare")["groups"]
    assert len(groups) > 1 and "difference" in groups[1]["scores"]["cider"]


@pytest.mark.slow
def test_runs_shows_what_differs_and_overlays_the_curves(capsys):
    needs("matplotlib")
    assert "no goodnews run" in refusal(capsys, goodnews, "runs")
    how = "train", "--data", demo_corpus().folder, *TINY, "--epochs", 1, "--encoding"
    scores = {name: run_json(capsys, goodnews, *how, name) for name in ("avg", "tbb")}
    found = run_json(capsys, goodnews, "runs", "--plot", "both.png")["runs"]
    assert {one["settings"].pop("encoding"): one["test"] for one in found} == scores
    assert [one["settings"] for one in found] == [{}, {}]
    run(goodnews, "runs", found[0]["run"], "--plot", "one.png")
    assert f"{found[0]['test']['cider']:.1f}" in capsys.readouterr().out

    def has_a_second_colour(name):
        return (np.array(Image.open(name).convert("RGB")) == (0xFF, 0x7F, 0x0E)).all(-1).any()

    assert has_a_second_colour("both.png") and not has_a_second_colour("one.png")
    assert "no run folder" in refusal(capsys, goodnews, "runs", "nowhere")


def edited_run(name, seed, right, code="same", data="news"):
    """A run with this many right captions, of this version of goodnews.py and this corpus."""
    right_ones = ["red boat", "old pier", "big dog", "new road"][:right]
    about = stored(with_captions(name, seed, 16, right_ones + ["x"] * (4 - right)), "run.json")
    about["digests"] |= {"goodnews.py": digest(code), "corpus": digest(data)}
    about["settings"]["data"] = digest(data)
    about["names"]["data"] = data
    write_json(Path(name, "run.json"), about)
    return name


def test_an_interval_has_the_seeds_in_it(capsys):
    """Every run of the second group is as good or better on each sample, yet seeds differ more."""
    runs = [edited_run(f"a{seed}", seed, right) for seed, right in enumerate([0, 0, 0])]
    runs += [edited_run(f"b{seed}", seed, right, "mine") for seed, right in enumerate([0, 4, 4])]
    first, second = run_json(capsys, goodnews, "runs", *runs, "--compare")["groups"]
    assert (first["name"], second["name"]) == ("goodnews.py v1", "goodnews.py v2")
    score = second["scores"]["rouge_l"]  # each sample gains as much, so they add no variance
    margin = 4.303 * 100 / 3  # Student's t for two degrees of freedom
    assert (score["difference"], score["high"] - 200 / 3) == pytest.approx(
        (200 / 3, margin), rel=0.01
    )
    _, of_two = run_json(capsys, goodnews, "runs", *runs[:5], "--compare")["groups"]
    assert "low" not in of_two["scores"]["rouge_l"]


def test_the_runs_given_first_are_the_baseline(capsys):
    edited_run("a", 0, 1), edited_run("b", 0, 3, "mine")
    for how, gain in (("a --compare --group mine b", 50), ("--group mine b --compare a", -50)):
        _, second = run_json(capsys, goodnews, "runs", *how.split())["groups"]
        assert second["scores"]["rouge_l"]["difference"] == pytest.approx(gain)


def test_a_run_that_was_extended_and_stopped_is_left_out_and_best_epochs_are_shown(capsys):
    edited_run("a", 0, 1), edited_run("b", 1, 2)
    torch.save(torch.load("b/last.pt") | {"config": {"epochs": 6, "patience": 0}}, "b/last.pt")
    write_json(Path("a/history.json"), [{"cider": 1}, {"cider": 5}, {"cider": 2}])
    [group] = run_json(capsys, goodnews, "runs", "a", "b", "--compare")["groups"]
    assert (group["runs"], group["best_epochs"]) == (["a"], [2])


def test_named_groups_pool_other_code_and_say_so(capsys):
    edited_run("a", 0, 1), edited_run("b", 1, 2, "a branch more"), edited_run("c", 0, 3, "mine")
    how = "runs", "--group", "baseline", "a", "b", "--group", "=_mine $1$", "c"
    run(goodnews, *how)
    printed = capsys.readouterr()
    assert "| baseline | 2 |" in printed.out and "| =_mine $1$ | 1 |" in printed.out
    assert printed.err.endswith("their seed: a has goodnews.py v1; b has goodnews.py v2\n")
    run(goodnews, *how, "--csv")
    rows = csv.DictReader(capsys.readouterr().out.splitlines())
    assert {row["group"] for row in rows} == {"baseline", "'=_mine $1$"}
    assert "seed twice" in refusal(capsys, goodnews, "runs", "--group", "both", "a", "c")
    assert "two groups" in refusal(capsys, goodnews, *how, "a")
    assert "Give a name" in refusal(capsys, goodnews, "runs", "--group", "a", "b")


def test_another_corpus_is_shown_by_its_name(capsys):
    runs = edited_run("a", 0, 1), edited_run("b", 0, 1, data="with-siglip")
    groups = run_json(capsys, goodnews, "runs", *runs, "--compare")["groups"]
    assert [group["name"] for group in groups] == ["--data news", "--data with-siglip"]


@pytest.mark.slow
@pytest.mark.parametrize("name, start", [("a.pdf", b"%PDF"), ("a.svg", b"<?xml")])
def test_the_plot_can_be_a_pdf_or_an_svg(capsys, name, start):
    needs("matplotlib")
    how = "runs", "--group", "_mine", trained(goodnews), "--plot", name
    run(goodnews, *how), run(goodnews, *how)  # it replaces its own
    assert Path(name).read_bytes().startswith(start)
    assert b"/Type3" not in Path(name).read_bytes()
    assert name == "a.pdf" or "_mine" in Path(name).read_text()
    Path(name).write_bytes(start)
    assert "something else" in refusal(capsys, goodnews, *how)
