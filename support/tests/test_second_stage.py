"""`train --init RUN`, and sampling from the command line."""

import shutil
from pathlib import Path

import pytest
import torch

import goodnews
import visualnews
from support.tests.helpers import (
    TEXT_MODEL,
    assert_same_weights,
    both_models,
    demo_corpus,
    demo_source,
    edited,
    in_scratch_folder,  # noqa: F401
    refusal,
    run,
    run_json,
    snapshot,
    stored,
    stories,
    train_arguments,
    trained,
    weights,
    write_rows,
)

BARELY = "--learning-rate", 1e-12, "--epochs", 1


@both_models
def test_it_starts_from_the_best_weights_and_settings_with_a_new_optimiser(paper):
    before = snapshot(trained(paper))
    run(paper, "train", "--init", trained(paper), "--out", "run", "--train-size", 8, *BARELY)
    old, new = (torch.load(path / "best.pt") for path in (trained(paper), Path("run")))
    torch.testing.assert_close(new["weights"], old["weights"])
    assert new["config"] == old["config"] | {"learning_rate": 1e-12, "epochs": 1, "train_size": 8}
    assert new["fitted"]["words"] == old["fitted"]["words"]
    assert {int(state["step"]) for state in new["optimizer"].values()} == {1}
    assert snapshot(trained(paper)) == before


@pytest.mark.slow
def test_it_resumes_and_is_used_after_its_base_is_deleted(capsys):
    shutil.copytree(trained(goodnews), "base")
    goodnews.learn(init="base", out="unbroken", epochs=3)
    run(goodnews, "train", "--init", "base", "--epochs", 1)
    [folder] = Path("runs").glob("goodnews-*")
    shutil.rmtree("base")
    run(goodnews, "train", "--init", "base", "--epochs", 2)
    run(goodnews, "train", "--out", folder, "--resume", "--epochs", 3)
    assert_same_weights(folder, "unbroken")
    assert run_json(capsys, goodnews, "eval")["n"] == 6
    assert "--init was" in refusal(capsys, goodnews, *train_arguments(folder, epochs=4))
    assert "holds no checkpoint" in refusal(
        capsys, goodnews, "train", "--init", "base", "--seed", 1
    )


def test_another_base_gives_another_run_and_the_list_names_it(capsys):
    run(goodnews, *train_arguments("other", "--seed", 1, epochs=1))
    for base in (trained(goodnews), "other"):
        run(goodnews, "train", "--init", base, "--seed", 0, *BARELY)
    assert len(list(Path("runs").glob("goodnews-*"))) == 2
    run(goodnews, "runs")
    assert "--init other" in capsys.readouterr().out


@pytest.mark.parametrize(
    "paper, flags",
    [
        (goodnews, ["--hidden", 8]),
        (goodnews, ["--encoding", "avg"]),
        (goodnews, ["--no-image"]),
        (visualnews, ["--heads", 2]),
        (visualnews, ["--article-length", 400]),
        (visualnews, ["--min-count", 1]),
    ],
)
def test_a_setting_that_changes_a_weight_is_refused_by_name(capsys, paper, flags):
    message = refusal(capsys, paper, "train", "--init", trained(paper), "--out", "run", *flags)
    assert flags[0] in message and not Path("run").exists()


def test_other_image_features_and_writing_to_the_base_are_refused(capsys):
    command = "train", "--init", trained(goodnews)
    other = "--data", demo_source(), "--limit", 9, "--image-size", 32
    assert "at 32 pixels" in refusal(capsys, goodnews, *command, *other)
    for out in (trained(goodnews), trained(goodnews) / "inner"):
        assert "would write to" in refusal(capsys, goodnews, *command, "--out", out, "--fresh")


def test_a_weight_that_an_edit_added_starts_fresh_and_is_listed(capsys):
    old = "        self.dropout = "
    mine = edited(goodnews, (old, f"        self.extra = nn.LayerNorm(H)\n{old}"))
    run(mine, "train", "--init", trained(goodnews), "--out", "run", *BARELY)
    assert "start fresh: extra.weight, extra.bias" in capsys.readouterr().err
    assert weights("run")["extra.weight"].eq(1).all()


def test_what_the_base_was_trained_on_is_in_no_score(capsys):
    def corpus(name, splits):
        return write_rows(
            name, [row | {"split": s} for row, s in zip(stories(9), splits, strict=False)]
        )

    run(goodnews, "train", "--data", corpus("a.jsonl", ["train"] * 2), *TEXT_MODEL, "--out", "base")
    second = corpus("b.jsonl", ["val", "test"] * 3 + ["train"] * 3)
    assert (
        run_json(capsys, goodnews, "train", "--init", "base", "--data", second, "--out", "run")["n"]
        == 2
    )
    assert len(Path("run/val.jsonl").read_text().splitlines()) == 2
    assert stored("run/run.json")["names"]["init"] == "base"


@both_models
def test_samples_differ_and_a_score_with_a_temperature_does_not(capsys, paper):
    Path("story.txt").write_text("The nurse Ana Ruiz sailed a boat in Oslo.")
    one = (
        "caption",
        "--run",
        trained(paper),
        "--article",
        "story.txt",
        "--image",
        demo_corpus().photo(0),
    )
    result = run_json(capsys, paper, *one, "--samples", 4, "--temperature", 1)
    assert len({sample["caption"] for sample in result["captions"]}) == 4
    assert "--temperature" in refusal(capsys, paper, *one, "--samples", 4)
    assert "--beam 1" in refusal(capsys, paper, *one, "--temperature", 1, "--beam", 2)
    scores = [
        run_json(capsys, paper, "eval", "--run", trained(paper), "--temperature", t)
        for t in (1, 1, 0)
    ]
    assert scores[0] == scores[1] != scores[2]
