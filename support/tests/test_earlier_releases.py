"""What earlier releases stored still opens, scores the same, and trains on."""

import shutil
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

import data
import goodnews
import training
import visualnews
from experiments import baselines, closest, plus
from experiments.closest.matching import Match
from support.decoding import repeats
from support.runs.checkpoints import read_checkpoint
from support.runs.evaluating import write_captions
from support.runs.fingerprints import new_samples
from support.runs.jobs import decoding_for
from support.runs.origins import origin_of, trained_on
from support.tests.helpers import (
    ROOT,
    both_models,
    in_scratch_folder,  # noqa: F401
    patch_everywhere,
    refusal,
    run,
    run_json,
    stored,
    write_rows,
)

FIXTURES = ROOT / "support" / "tests" / "fixtures"
SECOND = FIXTURES / "v1-eeb0ae2"
THIRD = FIXTURES / "v1-e5b49e7"
FOURTH = FIXTURES / "v2-659303a"
FIFTH = FIXTURES / "v3-ccfeac3"
CAPTIONERS = {m.CAPTIONER.name: m.CAPTIONER for m in (goodnews, visualnews, plus, closest)}
CAPTIONERS |= baselines.CAPTIONERS
COMMANDS = dict(goodnews=goodnews, visualnews=visualnews, plus=plus, closest=baselines)
EVERY = np.arange(13)


SECOND_RUNS = stored(SECOND, "expected.json")
THIRD_RUNS = stored(THIRD, "expected.json")


@pytest.fixture
def corpus():
    shutil.copytree(FIXTURES / "v1" / "prepared", "prepared")
    return data.prepare("prepared")


def plain_captions(captioner, model, corpus, **changes):
    """With the first release's decoding."""
    how = replace(captioner.decoding, no_repeat_ngram=0, tidy_names=False, **changes)
    return [result.caption for result in captioner.predict(model, corpus, EVERY, how)]


def count_kept(old_templates, results):
    """Blocking repeats now also blocks a word twice in a row. A template may change only where it
    had one, and this counts those that had none."""
    kept = 0
    for old, new in zip(old_templates, results, strict=True):
        words = old.replace(".", " .").replace(",", " ,").split()
        if not any(a == b and not a.endswith("_") for a, b in pairwise(words)):
            assert new.template == old
            kept += 1
    return kept


# ---- 42b1f75 --------------------------------------------------------------------------------


@both_models
def test_a_first_run_gives_the_same_captions_and_trains_on(corpus, paper):
    shutil.copytree(FIXTURES / "v1" / paper.__name__, "run")
    expected = stored(FIXTURES, "v1", "captions.json")[paper.__name__]
    assert plain_captions(paper.CAPTIONER, paper.load("run", "cpu"), corpus) == expected["captions"]
    checkpoint = read_checkpoint(Path("run/best.pt"), paper.CAPTIONER)
    epochs = len(checkpoint["progress"]["history"])
    arguments = "train", "--data", "prepared", "--out", "run", *expected["flags"]
    run(paper, *arguments, "--epochs", epochs + 1)
    assert len(stored("run/history.json")) == epochs + 1


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("v1-models/*.pt")), ids=lambda p: p.stem)
def test_a_first_checkpoint_gives_the_loss_gradient_and_captions_that_it_gave(corpus, path):
    checkpoint = torch.load(path, weights_only=True)
    captioner, expected = CAPTIONERS[checkpoint["model"]], checkpoint["expected"]
    model = captioner.load(path, "cpu")
    assert [name for name, _ in model.named_parameters()] == expected["parameters"]
    loss = training.loss_and_terms(model(data.one_batch(model, corpus, EVERY)))["loss"]
    assert loss.item() == pytest.approx(expected["loss"], rel=1e-5)
    gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*model.parameters()])])
    assert (gradient - expected["gradient"]).norm() < 1e-4 * gradient.norm()
    for beam, captions in expected["captions"].items():
        assert plain_captions(captioner, model, corpus, beam=beam) == captions


def test_a_first_run_stopped_in_mid_epoch_resumes_in_its_folder(corpus):
    shutil.copytree(FIXTURES / "v1-models" / "runs", "runs")
    expected = stored(FIXTURES, "v1-models", "resumed.json")
    [folder] = Path("runs").glob("goodnews-*")
    run(goodnews, *expected["arguments"].split(), "--out", folder)
    losses = [epoch["loss"] for epoch in stored(folder, "history.json")]
    assert losses == pytest.approx(expected["losses"], rel=1e-4)


# ---- eeb0ae2 --------------------------------------------------------------------------------


@pytest.mark.parametrize("name", SECOND_RUNS)
def test_a_run_of_eeb0ae2_writes_what_it_wrote(corpus, name):
    expected = SECOND_RUNS[name]
    captioner = CAPTIONERS[expected["model"]]
    model = captioner.load(SECOND / "runs" / name, "cpu")
    with pytest.MonkeyPatch.context() as patch:  # as then, any word may stand twice in a row
        patch.setattr(repeats, "FIRST_TAG", 0)
        patch.setattr(repeats, "FIRST_WORD", 999)
        results = write_captions(captioner, model, corpus, EVERY, captioner.decoding)
    assert [result.template for result in results] == expected["templates"]
    if expected["model"] in ("plus", "closest"):  # the papers' models now choose names better
        assert [result.caption for result in results] == expected["captions"]


@pytest.mark.slow
@pytest.mark.parametrize("name", SECOND_RUNS)
def test_a_command_of_eeb0ae2_trains_to_the_same_losses(monkeypatch, corpus, name):
    def cased(corpus):  # as they were counted then
        counts = data.count_words(corpus, "article")
        return dict(zip(corpus.lexicon, (counts / counts.sum()).tolist(), strict=True))

    frequencies = goodnews._frequencies
    monkeypatch.setattr(goodnews, "word_frequencies", cased)
    monkeypatch.setattr(goodnews, "_frequencies", lambda *given: frequencies(*given[:2], False))
    monkeypatch.setattr(Match, "frequency", lambda match, word: match.tf.get(word, 0.0))
    expected = SECOND_RUNS[name]
    run(COMMANDS[expected["model"]], *expected["arguments"].split(), "--out", "run")
    then, now = stored(SECOND, "runs", name, "history.json"), stored("run/history.json")
    for old, new in zip(then, now, strict=True):
        for key in {"loss", "val_loss"} & set(old):
            assert new[key] == pytest.approx(old[key], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", SECOND_RUNS)
def test_a_run_of_eeb0ae2_is_scored_and_goes_on_if_told_to(capsys, corpus, name):
    expected = SECOND_RUNS[name]
    module = COMMANDS[expected["model"]]
    model = ["--model", "closest"] if module is baselines else []
    shutil.copytree(SECOND / "runs" / name, "run")
    assert run_json(capsys, module, "eval", *model, "--run", "run")["n"] == 2
    epochs = len(stored("run/history.json")) + 1
    more = "--out", "run", "--epochs", epochs
    assert "--resume" in refusal(capsys, module, *expected["arguments"].split(), *more)
    run(module, "train", *model, *more, "--resume")
    assert len(stored("run/history.json")) == epochs


def test_a_cached_folder_of_eeb0ae2_opens_with_its_own_text(capsys):
    [folder] = (SECOND / "cache").iterdir()
    old = data.prepare(folder)
    assert old.record(0)["caption"] == stored(SECOND, "news.jsonl")["caption"]
    assert "is used as it is" in capsys.readouterr().err
    assert data.prepare(SECOND / "news.jsonl").info["digest"] == old.info["digest"]


# ---- e5b49e7 --------------------------------------------------------------------------------


@pytest.mark.parametrize("name", THIRD_RUNS)
def test_a_run_of_e5b49e7_keeps_its_decoding(corpus, name):
    expected = THIRD_RUNS[name]
    captioner = CAPTIONERS[expected["model"]]
    model = captioner.load(THIRD / "runs" / name, "cpu")
    own = decoding_for(captioner, origin_of(model).decoding)
    results = captioner.predict(model, corpus, EVERY, own)
    if name == "copy-bias":
        assert own == replace(captioner.decoding, copy_bias=1.0)
        assert count_kept(expected["templates"], results) == 12
        same = [new.caption == old for new, old in zip(results, expected["captions"], strict=True)]
        assert sum(same) == 12
    else:
        assert own == replace(captioner.decoding, no_repeat_ngram=0, tidy_names=False)
        assert [result.caption for result in results] == expected["captions"]
    assert captioner.predict(model, corpus, EVERY, captioner.decoding) != results


@pytest.mark.parametrize("name", THIRD_RUNS)
def test_a_run_of_e5b49e7_scores_the_same_and_resumes_to_the_same_loss(capsys, corpus, name):
    expected = THIRD_RUNS[name]
    module = COMMANDS[expected["model"]]
    shutil.copytree(THIRD / "runs" / name, "run")
    before = origin_of(module.load("run", "cpu")).decoding
    scores = run_json(capsys, module, "eval", "--run", "run")
    for key, old in stored("run/results.json")["scores"].items():
        assert scores[key] == pytest.approx(old)
    run(module, "train", "--out", "run", "--epochs", 7, "--resume")
    assert stored("run/history.json")[-1]["loss"] == pytest.approx(expected["next_loss"], rel=1e-4)
    last = read_checkpoint(Path("run/last.pt"), module.CAPTIONER)
    assert last["format"] == 3 and before.items() <= last["decoding"].items()


# ---- 659303a and ccfeac3 --------------------------------------------------------------------


@both_models
@pytest.mark.parametrize("release", [FOURTH, FIFTH], ids=lambda folder: folder.name)
def test_a_later_run_writes_and_scores_the_same_and_resumes(capsys, corpus, paper, release):
    expected = stored(release, "expected.json")[paper.__name__]
    own_source = FOURTH / "news.jsonl" if release is FOURTH else FIFTH / "updated"
    source = "prepared" if paper is goodnews else own_source
    shutil.copytree(release / "runs" / paper.__name__, "run")
    model, own = paper.load("run", "cpu"), data.prepare(source)
    every = own.split("all")
    assert model(data.one_batch(model, own, every)).item() == pytest.approx(expected["loss"], 1e-4)
    assert [result.caption for result in paper.predict(model, own, every)] == expected["captions"]
    scores = run_json(capsys, paper, "eval", "--run", "run", "--data", source, "--split", "test")
    for key, old in stored("run/results.json")["scores"].items():
        assert scores[key] == pytest.approx(old)
    run(paper, "train", "--data", source, "--out", "run", "--epochs", 7, "--resume")
    assert stored("run/history.json")[-1]["loss"] == pytest.approx(expected["next_loss"], rel=1e-3)


def test_a_run_of_659303a_takes_its_fingerprints_from_its_prepared_folder(corpus):
    rows = [corpus.record(i) | {"article": corpus.spelt(i, "article")} for i in EVERY[::-1]]
    copy = data.prepare(write_rows("a.jsonl", rows), resnet="")
    known = trained_on(goodnews.load(FOURTH / "runs/goodnews"), copy)
    held_out = corpus.captions([*corpus.split("val"), *corpus.split("test")])
    assert set(copy.captions(new_samples(copy, EVERY, known))) == set(held_out)


def test_without_that_folder_it_still_knows_its_own_file(capsys, monkeypatch):
    command = "eval", "--run", FOURTH / "runs/visualnews", "--data", FOURTH / "news.jsonl"
    assert run_json(capsys, visualnews, *command)["n_trained_on"] == 17
    assign = data.assign_splits
    monkeypatch.setattr(data, "assign_splits", lambda *given: assign(*given)[::-1])
    patch_everywhere(monkeypatch, "preparing_code", lambda: "split anew")
    assert "no longer split as it was" in refusal(capsys, visualnews, *command)


def test_an_old_run_that_cannot_tell_its_training_rows_scores_only_with_split_all(capsys):
    rows = (FOURTH / "news.jsonl").read_text().splitlines()
    Path("edited.jsonl").write_text("\n".join(rows[1:]))
    command = "eval", "--run", FOURTH / "runs/visualnews", "--data", "edited.jsonl"
    assert "--split all" in refusal(capsys, visualnews, *command)
    assert run_json(capsys, visualnews, *command, "--split", "all")["n"] == 19
