"""The training loop's bookkeeping, and training that is stopped and goes on."""

import json
import random
import shutil
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import data
import goodnews
import metrics
import training
import visualnews
from data import one_batch
from support.base.messages import UserError
from support.showing.curves import draw_curves
from support.tests.helpers import (
    assert_same_weights,
    both_models,
    demo_corpus,
    edited,
    finish,
    in_scratch_folder,  # noqa: F401
    needs,
    posix_only,
    refusal,
    run,
    run_json,
    snapshot,
    start,
    stored,
    train_arguments,
    trained,
    wait_for,
)

DRAW_CURVES = draw_curves


def progress(path):
    return torch.load(path, weights_only=True)["progress"]


@pytest.mark.slow
def test_a_run_draws_its_curves(monkeypatch):
    needs("matplotlib")
    monkeypatch.setattr(training, "draw_curves", DRAW_CURVES)
    run(goodnews, *train_arguments("run", "--train-size", 8, epochs=1))
    assert Image.open("run/curves.png").size == (650, 480)  # the two losses and CIDEr


@pytest.mark.slow
def test_the_paper_preset_on_a_cpu_gives_its_time_and_names_the_preset_that_suits(capsys):
    run(goodnews, "train", "--data", demo_corpus().folder, "--epochs", 1, "--device", "cpu")
    lines = capsys.readouterr().err.splitlines()
    assert "--preset small" in lines[2] and any("An epoch will take" in line for line in lines[:6])


@both_models
@pytest.mark.slow
def test_more_epochs_go_on_to_the_weights_of_an_unbroken_run(paper):
    run(paper, *train_arguments("run", epochs=1))
    run(paper, *train_arguments("run"))
    assert_same_weights("run", trained(paper))


@pytest.mark.parametrize("paper, kind", [(goodnews, signal.SIGINT), (visualnews, signal.SIGTERM)])
@pytest.mark.slow
def test_a_signal_saves_part_way_and_the_same_command_goes_on(monkeypatch, paper, kind):
    record, unbroken = training.Run.record, trained(paper)

    def record_and_signal(self, loss):
        if self.step == 8:
            signal.raise_signal(kind)
        return record(self, loss)

    monkeypatch.setattr(training.Run, "record", record_and_signal)
    with pytest.raises(SystemExit) as stopped:
        run(paper, *train_arguments("run"))
    assert stopped.value.code == 128 + kind
    assert progress("run/last.pt")["batch"] == 3
    run(paper, *train_arguments("run"))
    assert_same_weights("run", unbroken)


@pytest.mark.slow
def test_ctrl_c_during_validation_saves_the_epochs_steps(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt  # a test that runs in the background ignores the signal itself

    unbroken = trained(goodnews)
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:
        patch.setattr(metrics, "cider", interrupt)
        run(goodnews, *train_arguments("run"))
    assert stopped.value.code == 130 and progress("run/last.pt")["batch"] == 6
    run(goodnews, *train_arguments("run"))
    assert_same_weights("run", unbroken)


def test_the_loop_knows_the_samples_of_its_batch(monkeypatch):
    seen, batches = [], training.Run.batches

    def checked(self, *lengths):
        for batch in batches(self, *lengths):
            seen.extend(self.indices)
            assert batch.caption.equal(self.model.collate(self.corpus)(self.indices).caption)
            yield batch

    monkeypatch.setattr(training.Run, "batches", checked)
    run(goodnews, *train_arguments("run", epochs=1))
    assert sorted(seen) == demo_corpus().split("train").tolist()


@both_models
@pytest.mark.slow
def test_learn_and_evaluate_are_the_commands_from_python(capsys, paper):
    settings = dict(preset="demo", hidden=16, min_count=2, batch_size=8, epochs=2, device="cpu")
    model = paper.learn(demo_corpus().folder, out="run", **settings)
    assert_same_weights("run", trained(paper))
    expected = run_json(capsys, paper, "eval", "--split", "val", "--beam", 2, "--shuffle-images")
    assert paper.evaluate(model, split="val", beam=2, shuffle_images=True) == expected
    with pytest.raises(UserError, match="no setting epoch\\."):
        paper.learn(epoch=2)


SPAWNING = """
import multiprocessing, os, sys, goodnews, training

def record(self, loss):
    if self.step == 1:
        [worker] = multiprocessing.active_children()
        for pid in (worker.pid, os.getpid()):  # from outside, as Slurm sends it
            os.system(f"kill -TERM {pid}; sleep 0.5")
    return loss

if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    training.Run.record = record
    training.run_command(lambda: goodnews.main([*sys.argv[2:], "--workers", "1"]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, a worker stops at any SIGTERM")
@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_signal_to_the_workers_too_saves_the_run(method):
    Path("script.py").write_text(SPAWNING)
    process = start("script.py", method, *train_arguments("run"), start_new_session=True)
    _, err = finish(process, 143)
    assert "Traceback" not in err
    assert progress("run/last.pt")["batch"] == 2


@pytest.mark.slow
def test_a_script_with_no_main_guard_trains_where_workers_are_spawned():
    script = f"""
import multiprocessing, goodnews
multiprocessing.set_start_method("spawn", force=True)
for _ in range(1):
    goodnews.main({train_arguments("run", "--workers", 1)})
"""
    Path("script.py").write_text(script)
    assert "No workers start" in finish(start("script.py"))[1]
    assert_same_weights("run", trained(goodnews))


@posix_only
@pytest.mark.slow
def test_killing_train_at_random_moments_loses_nothing():
    paper = visualnews

    def arguments(out):
        return train_arguments(out, "--checkpoint-every", 0, "--dropout", 0.1, epochs=6)

    run(paper, *arguments("unbroken"))
    duration = sum(
        epoch["seconds"] for epoch in json.loads(Path("unbroken/history.json").read_text())
    )
    rng = random.Random(0)
    for attempt in map(str, range(2)):
        process = start(paper.__file__, *arguments(attempt))
        wait_for(Path(attempt, "last.pt").exists, process)
        time.sleep(rng.uniform(0, duration / 3))  # well before it ends, even if it is now faster
        process.kill()
        finish(process, -signal.SIGKILL)
        run(paper, *arguments(attempt))
        assert_same_weights(attempt, "unbroken")
        assert not list(Path(attempt).glob(".*.tmp"))


@both_models
def test_a_loss_that_is_not_finite_stops_before_any_checkpoint_is_overwritten(
    capsys, monkeypatch, paper
):
    shutil.copytree(trained(paper), "run")
    monkeypatch.setattr(paper, "learning_rate", lambda *_: float("inf"))
    for every in (0, 300):
        assert "not finite" in refusal(
            capsys, paper, *train_arguments("run", "--checkpoint-every", every, epochs=3)
        )
        assert snapshot("run") == snapshot(trained(paper))


@both_models
def test_a_model_from_build_can_be_evaluated_and_can_caption(paper):
    corpus = demo_corpus()
    model = paper.build(replace(paper.PRESETS["demo"], hidden=8, max_length=6), corpus)
    assert paper.evaluate(model)["n"] == 6
    [expected] = paper.predict(model, corpus, np.array([2]))
    article = data.spell(corpus.text(2, "article"), corpus.lexicon)
    assert paper.caption(model, article, corpus.photo(2)).caption == expected.caption


LOSS = 'return F.cross_entropy(logits.float(), targets, ignore_index=PAD, reduction="sum")'


def test_named_terms_are_logged_and_do_not_change_training(capsys):
    returned = LOSS + ', {"two": torch.tensor(2.0 * len(batch.caption))}'
    run(edited(goodnews, (LOSS, returned)), *train_arguments("run"))
    assert "two 2.00" in capsys.readouterr().err
    ours, plain = stored("run/history.json")[-1], stored(trained(goodnews) / "history.json")[-1]
    assert (ours["two"], ours["val_two"], ours["loss"]) == (2, 2, plain["loss"])


@pytest.mark.parametrize("returned", [f"{LOSS}, logits.sum()", "return logits", "return None"])
def test_a_wrong_return_value_is_refused_at_the_first_step(capsys, returned):
    wrong = edited(goodnews, (LOSS, returned))
    assert "forward must return" in refusal(capsys, wrong, *train_arguments("run"))
    assert not list(Path("run").glob("*.pt"))


@pytest.mark.slow
def test_validation_takes_the_decoding_flags_and_eval_then_does_too(capsys, monkeypatch):
    used, generate = set(), goodnews.GoodNews.generate

    def noting(model, batch, *how):
        used.add(how)
        return generate(model, batch, *how)

    monkeypatch.setattr(goodnews.GoodNews, "generate", noting)
    run(goodnews, *train_arguments("run", "--no-repeat-ngram", 0, "--beam", 2, epochs=1))
    scores = run_json(capsys, goodnews, "eval", "--protocol", "coco", "--predictions", "p.jsonl")
    assert used == {(2, 0, 0.0)}  # beam, n-gram size and temperature
    assert scores == run_json(capsys, metrics, "p.jsonl", "--protocol", "coco")
    assert "--beam was 2" in refusal(capsys, goodnews, *train_arguments("run"))


@pytest.mark.slow
def test_out_of_memory_is_one_line_before_the_first_epoch_and_costs_no_step(capsys, monkeypatch):
    def failing(after):
        calls, generate = iter(range(after)), goodnews.GoodNews.generate

        def fail(*arguments):
            if next(calls, None) is None:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
            return generate(*arguments)

        return fail

    for after, size in ((0, 16), (1, 8)):  # in the trial batch, and then after an epoch
        with monkeypatch.context() as patch:
            patch.setattr(goodnews.GoodNews, "generate", failing(after))
            arguments = train_arguments("run", "--batch-size", size)
            assert "a lower --batch-size" in refusal(capsys, goodnews, *arguments)
        assert Path("run/last.pt").exists() == bool(after)
    run(goodnews, *arguments)
    assert "Resuming at step 6" in capsys.readouterr().err


@both_models
def test_the_validation_loss_is_recorded(paper):
    model = paper.load(trained(paper) / "last.pt")
    batch = one_batch(model, demo_corpus(), demo_corpus().split("val"))
    history = json.loads((trained(paper) / "history.json").read_text())
    assert history[-1]["val_loss"] == pytest.approx(model(batch).item() / 6, rel=1e-5)
