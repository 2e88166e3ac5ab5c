"""`runs`: listing runs, and comparing variants over seeds."""

import csv
import json
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import goodnews
import metrics
import visualnews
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


def test_the_paired_interval_matches_a_case_worked_by_hand(capsys, monkeypatch):
    # ROUGE-L is 100 for a right caption and 0 for "x". Both of the second group's seeds get the
    # second sample right, which the first group does not, and they split the third. So the
    # samples' differences are 0, 100, 50, 0, and a resample's is the mean of four drawn from those.
    # It is 0 in (1/2)^4 = 6.3% of resamples. It is 87.5 or more in (1 + 4) / 256 = 2.0%, and 75 or
    # more in (1 + 4 + 6 + 8) / 256 = 7.4%. So the 95% interval is from 0 to 75.
    runs = [
        with_captions("a", 0, 16, ["red boat", "x", "x", "x"]),
        with_captions("b", 0, 32, ["red boat", "old pier", "big dog", "x"]),
        with_captions("c", 1, 32, ["red boat", "old pier", "x", "x"]),
    ]
    with monkeypatch.context() as patch:
        patch.setattr(metrics, "bootstrap", partial(metrics.bootstrap, resamples=6000))
        first, second = run_json(capsys, goodnews, "runs", *runs, "--compare")["groups"]
    assert (first["name"], second["name"], second["runs"]) == (
        "--hidden 16",
        "--hidden 32",
        runs[1:],
    )
    expected = dict(mean=62.5, std=25 / np.sqrt(2), difference=37.5, low=0, high=75)
    assert {key: second["scores"]["rouge_l"][key] for key in expected} == pytest.approx(expected)
    run(goodnews, "runs", *runs, "--compare")
    assert "62.5 ± 17.7" in capsys.readouterr().out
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
    assert set(listed[0]) == {"run", "settings", "epochs", "val_cider", "test", "history"}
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
        assert [again["scores"][key][part] for part in ("difference", "low", "high")] == [0, 0, 0]


@pytest.mark.slow
def test_two_models_are_told_apart_by_name_and_not_by_every_setting(capsys):
    runs = trained(goodnews), trained(visualnews)
    groups = run_json(capsys, goodnews, "runs", *runs, "--compare")["groups"]
    assert [group["name"] for group in groups] == ["goodnews", "visualnews"]


@pytest.mark.slow
def test_runs_of_eeb0ae2_are_compared(capsys):
    folders = sorted((ROOT / "support/tests/fixtures/v1-eeb0ae2/runs").glob("*/"))
    groups = run_json(capsys, goodnews, "runs", *folders, "--compare")["groups"]
    assert len(groups) > 1 and "low" in groups[1]["scores"]["cider"]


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
