"""The same command goes on with its run, and never with another."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch

import data
import goodnews
from support.base.files import locked
from support.base.messages import quoted
from support.runs.jobs import read_job
from support.runs.resuming import choose_features, find_run
from support.tests.helpers import (
    AVERAGE,
    TINY,
    assert_same_weights,
    both_models,
    demo_corpus,
    edited,
    in_scratch_folder,  # noqa: F401
    patch_everywhere,
    refusal,
    run,
    run_json,
    snapshot,
    train_arguments,
    train_by_default,
    trained,
    weights,
    write_rows,
)
from training import option


def test_a_second_process_is_kept_out_of_a_run(capsys):
    with locked(Path("run")):
        assert "in use by another process" in refusal(capsys, goodnews, *train_arguments("run"))
    assert not Path("run").exists()


@both_models
def test_other_settings_or_a_strangers_folder_are_never_overwritten(capsys, paper):
    before = snapshot(trained(paper))
    message = refusal(capsys, paper, *train_arguments(trained(paper), "--seed", 5, "--no-image"))
    assert "--seed was 0, now 5" in message and "--image was True, now False" in message
    other = demo_corpus(30, 1).folder
    assert "--data was" in refusal(capsys, paper, *train_arguments(trained(paper), "--data", other))
    assert snapshot(trained(paper)) == before
    Path("mine").mkdir(), Path("mine/notes.txt").write_text("mine")
    assert "no run folder" in refusal(capsys, paper, *train_arguments("mine"))
    assert "no prepared folder" in refusal(
        capsys,
        data,
        "prepare",
        write_rows("a.jsonl", [{"caption": "c", "article": "a"}]),
        "--out",
        "mine",
    )
    assert snapshot("mine") == {"notes.txt": b"mine"}


FASTER = "learning_rate(config, epoch)\n", "2 * learning_rate(config, epoch)\n"


def history(folder):
    return json.loads(Path(folder, "history.json").read_text())


def in_default_folder(*more):
    return "train", "--data", demo_corpus().folder, *TINY, "--epochs", 1, *more


def test_after_an_edit_out_is_refused_until_resume_or_fresh_says_what_is_meant(capsys):
    shutil.copytree(trained(goodnews), "run")
    changed = edited(goodnews, FASTER)
    for epochs in (2, 3):
        message = refusal(capsys, changed, *train_arguments("run", epochs=epochs))
        assert "goodnews.py changed" in message and "--fresh" in message and "--resume" in message
    assert snapshot("run") == snapshot(trained(goodnews))
    run(changed, "train", "--out", "run", "--resume", "--epochs", 3)
    assert history("run")[:2] == history(trained(goodnews)) and len(history("run")) == 3
    assert len(list(Path("run").glob("goodnews*.py"))) == 2
    resumed = snapshot("run")
    run(changed, *train_arguments("run", "--fresh", epochs=1))
    assert snapshot("run.old1") == resumed and len(history("run")) == 1


def test_after_an_edit_a_new_run_starts_and_the_hint_can_be_pasted(capsys):
    shutil.copytree(demo_corpus().folder, "copy")
    info = json.loads(Path("copy/corpus.json").read_text())
    Path("copy/corpus.json").write_text(json.dumps(info | {"name": "my news"}))
    arguments = in_default_folder("--data", "copy")
    run(goodnews, *arguments)
    [first] = Path("runs").glob("goodnews-*")
    run(edited(goodnews, FASTER), *arguments)
    assert f"--out {quoted(first)} --resume" in capsys.readouterr().err
    assert quoted(first) != str(first) and len(list(Path("runs").glob("goodnews-*"))) == 2
    run(edited(goodnews, ("Names are too rare", "Names are far too rare")), *arguments)
    assert f"{first} has finished" in capsys.readouterr().err


def test_a_finished_run_that_is_resumed_is_scored_again_by_the_new_code(capsys):
    shutil.copytree(trained(goodnews), "run")
    assert run_json(capsys, goodnews, *train_arguments("run"))["cider"] > 0
    silent = edited(goodnews, ("filled, entities, record[", "[], entities, record["))
    assert run_json(capsys, silent, *train_arguments("run", "--resume"))["cider"] == 0
    assert_same_weights("run", trained(goodnews))


def test_resume_needs_a_run(capsys):
    Path("empty").mkdir()
    for arguments in (train_arguments("empty"), train_arguments("absent"), in_default_folder()):
        assert "holds no run to resume" in refusal(capsys, goodnews, *arguments, "--resume")
    assert "only one" in refusal(capsys, goodnews, *train_arguments("run", "--resume", "--fresh"))


def test_fewer_epochs_never_give_the_scores_of_more(capsys):
    assert "trained for longer" in refusal(
        capsys, goodnews, *train_arguments(trained(goodnews), epochs=1)
    )
    for epochs in (2, 1):
        run(goodnews, *in_default_folder("--epochs", epochs))
    assert [len(history(folder)) for folder in sorted(Path("runs").glob("goodnews-*"))] == [2, 1]


def test_a_refused_train_leaves_nothing_and_eval_still_finds_the_latest_run(capsys):
    run(goodnews, *train_arguments(trained(goodnews)))
    before = sorted(Path().rglob("*"))
    for wrong in (["--train-size", 999], ["--encoding", "none", "--insertion", "att"]):
        refusal(capsys, goodnews, *in_default_folder(*wrong))
    assert [path for path in sorted(Path().rglob("*")) if path.suffix != ".lock"] == before
    assert run_json(capsys, goodnews, "eval")["n"] == 6


def run_folders():
    return sorted(path.parent for path in Path("runs").glob("*/run.json"))


def test_changed_code_starts_a_new_run_and_undoing_it_returns_to_the_old(capsys):
    scores, _ = train_by_default(capsys, edited(goodnews), "--encoding", "avg")
    [old] = run_folders()
    commented = edited(
        goodnews,
        (AVERAGE, f"# Mine.\n    {AVERAGE}"),
        ("A_avg =", "A_mine ="),
        ("for Adam", "reworded"),
    )
    assert "has finished" in train_by_default(capsys, commented, "--encoding", "avg")[1]

    pooling = edited(goodnews, (AVERAGE, "return vectors.amax(0)"))
    _, said = train_by_default(capsys, pooling, "--encoding", "avg")
    [line] = [line for line in said.splitlines() if "a new run" in line]
    assert "goodnews.py changed" in line and f"--out {old}" in line
    _, new = run_folders()
    assert not torch.equal(weights(old)["output.weight"], weights(new)["output.weight"])
    _, said = train_by_default(capsys, pooling, "--encoding", "avg")
    assert f"{new} has finished" in said and "a new run" not in said

    again, said = train_by_default(capsys, edited(goodnews), "--encoding", "avg")
    assert again == scores and f"{old} has finished" in said


def test_with_out_changed_code_is_refused_unless_resumed_and_is_then_scored_anew(capsys):
    scores, _ = train_by_default(capsys, edited(goodnews), "--out", "run")
    mute = edited(goodnews, ("[PAD, BOS, UNK]] = -torch.inf", "[EOS]] = 99"))
    message = refusal(capsys, mute, *train_arguments("run"))
    assert "goodnews.py changed" in message and "--resume" in message and "--fresh" in message
    changed, _ = train_by_default(capsys, mute, "--out", "run", "--resume")
    assert changed["cider"] == 0 < scores["cider"]
    run(mute, "eval")
    said = capsys.readouterr().err
    assert f"Loaded {Path('run/best.pt')}" in said and "Warning: goodnews.py changed" in said
    wider = edited(goodnews, ("nn.Embedding(V, H)", "nn.Embedding(V + 1, H)"))
    assert "--fresh" in refusal(capsys, wider, "eval")


@both_models
@pytest.mark.parametrize("shape", [(4, 512), (3, 7)])
def test_changed_features_start_a_new_run(capsys, paper, shape):
    shutil.copytree(demo_corpus().folder, "copy")
    train_by_default(capsys, paper, data="copy")
    [old] = run_folders()
    np.save("copy/features.npy", np.random.default_rng(0).random((60, *shape)).astype("f2"))
    _, said = train_by_default(capsys, paper, data="copy")
    assert "features.npy changed" in said and len(run_folders()) == 2
    assert paper.load().fitted.image_dim == shape[1]
    if shape[1] == 512:
        assert "features.npy" in refusal(capsys, paper, "eval", "--run", old)
    else:
        assert "7 channels" in refusal(capsys, paper, "eval", "--run", old, "--data", "copy")


def test_fresh_sets_the_run_aside_and_starts_again(capsys):
    shutil.copytree(trained(goodnews), "run")
    for seed in (1, 2):
        run(goodnews, *train_arguments("run", "--fresh", "--seed", seed, epochs=1))
    torch.testing.assert_close(weights("run.old1"), weights(trained(goodnews)))
    assert [goodnews.load(name).config.seed for name in ("run.old2", "run")] == [1, 2]
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    assert "no run folder" in refusal(capsys, goodnews, *train_arguments("mine", "--fresh"))


def test_a_new_config_field_changes_the_folder_only_once_it_is_set():
    @dataclass(frozen=True, kw_only=True)
    class Later(goodnews.Config):
        clip: float = option(0.0, "", low=0)

    def folder(config):
        captioner = replace(goodnews.CAPTIONER, presets={"paper": config})
        return find_run(read_job(captioner, demo_corpus()), demo_corpus()).path

    old, unset, given = map(folder, (goodnews.Config(), Later(), Later(clip=1.0)))
    assert old == unset != given


@pytest.mark.parametrize("first, second", [("gpu", "cpu"), ("cpu", "gpu")])
def test_the_same_command_goes_on_in_the_same_run_on_another_device(monkeypatch, first, second):
    """The paper preset starts with live features on a GPU, and with cached ones on a CPU."""
    shutil.copytree(demo_corpus().folder, "copy", ignore=shutil.ignore_patterns("features.*"))
    choose = choose_features
    for epochs, device in enumerate((first, second), 1):
        pretend = torch.device("cuda" if device == "gpu" else "cpu")

        def choose_there(job, *rest, pretend=pretend):
            return choose(job._replace(device=pretend), *rest)

        patch_everywhere(monkeypatch, "choose_features", choose_there)
        goodnews.learn("copy", hidden=8, max_length=4, train_size=4, epochs=epochs, device="cpu")
    [folder] = Path("runs").glob("goodnews-*")
    assert len(json.loads((folder / "history.json").read_text())) == 2
    assert Path("copy/features.npy").exists() == (first == "cpu")


@pytest.mark.parametrize("description", ['{"my": "notes"}', '{"model": "a", "settings": {}}', "[]"])
def test_another_programs_run_json_does_not_make_a_folder_ours(capsys, description):
    Path("runs/mine").mkdir(parents=True)
    for name in ("run.json", "results.json", "test.jsonl"):
        Path("runs/mine", name).write_text(description)
    before = snapshot("runs/mine")
    for more in ([], ["--fresh"]):
        assert "no run folder" in refusal(capsys, goodnews, *train_arguments("runs/mine", *more))
    assert snapshot("runs/mine") == before
