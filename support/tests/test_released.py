"""The two promises: programs written against a release work, and what they stored opens."""

import argparse
import importlib
import inspect
import json
import shutil
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import data
import goodnews
import metrics
import visualnews
from experiments import baselines, closest, plus
from support.tests.helpers import ROOT, finish, in_scratch_folder, run, start  # noqa: F401

FIXTURES = ROOT / "support" / "tests" / "fixtures"
SECOND = FIXTURES / "v1-eeb0ae2"
RELEASES = [json.loads((folder / "released.json").read_text()) for folder in (FIXTURES, SECOND)]
MODULES = [item for release in RELEASES for item in release["names"].items()]
SECOND_RUNS = json.loads((SECOND / "expected.json").read_text())
CPU = torch.device("cpu")


@pytest.fixture
def corpus():
    shutil.copytree(FIXTURES / "v1" / "prepared", "prepared")
    return data.prepare("prepared")


def batch_of(model, corpus):
    return next(data.load_batches(corpus, [np.arange(13)], model.collate(corpus), CPU))


def stored(method, name=None):
    return method.load(FIXTURES / "v1-models" / f"{name or method.name}.pt", "cpu")


# ---- Programs -------------------------------------------------------------------------------


def assert_takes(function, parameters):
    """`parameters` is as in "a b= * c=": the names in order, with = for those that may be left
    out. Tries the shortest call, the longest by position and the longest by name."""
    signature = inspect.signature(function)
    before, _, after = f" {parameters} ".partition(" * ")
    names = [name.rstrip("=") for name in parameters.split() if name[0] != "*"]
    in_order = [name.rstrip("=") for name in before.split() if name[0] != "*"]
    required = [name for name in names if name in parameters.split()]
    signature.bind(**dict.fromkeys(required))
    signature.bind(**dict.fromkeys(names))
    bound = signature.bind(*in_order, **{n: n for n in required if n in after.split()})
    assert all(name == value for name, value in bound.arguments.items())


@pytest.mark.parametrize("module, names", MODULES, ids=[module for module, _ in MODULES])
def test_every_released_name_imports_and_takes_its_old_calls(module, names):
    for name, parameters in names.items():
        found = reduce(getattr, name.split("."), importlib.import_module(module))
        if parameters is not None:
            try:
                assert_takes(found, parameters)
            except (TypeError, AssertionError):
                pytest.fail(f"{module}.{name} took ({parameters}): {inspect.signature(found)}")


def test_old_paths_import_when_nothing_else_has_been():
    program = "from support.commands import Method; import support.beam; from data import pack"
    finish(start("-c", f"{program}; print(support.beam.select)"))


class Parsed(Exception):
    pass


def test_every_released_flag_and_choice_parses(monkeypatch):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, arguments):
        raise Parsed(parse(parser, arguments))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    for module, *arguments in (line.split() for one in RELEASES for line in one["commands"]):
        with pytest.raises(Parsed):
            importlib.import_module(module).main(arguments)


@pytest.mark.parametrize("name", ["goodnews-tbb", *baselines.METHODS])
def test_a_loop_over_packed_captions_gives_the_models_loss(corpus, name):
    model = stored(baselines.METHODS.get(name, goodnews.METHOD), name)
    batch = batch_of(model, corpus)
    outputs, _ = model.follow(batch)
    targets = batch.captions.data[:, 1]
    loss = torch.nn.functional.cross_entropy(model.output(outputs), targets, reduction="sum")
    assert_close(loss, model(batch))

    packed = data.pack([["a"]] * 13, model.vocabulary)
    state, memory = model.encode(batch, torch.arange(13))
    expected = 0
    for word, following in packed.data.view(2, 13, 2).transpose(1, 2):
        output, state, _ = model.step(model.embed(word), state, memory, model.context_gates)
        expected -= model.output(output).log_softmax(1)[range(13), following].sum()
    assert_close(model(batch._replace(captions=packed)), expected)
    assert_close(model(goodnews.Batch(*batch[:3], captions=packed)), expected)


def test_a_model_that_overrides_the_old_methods_trains_through_them(corpus):
    from support import cli, commands, explaining

    class Halved(goodnews.GoodNews):
        def encode(self, batch, rows):
            state, memory = super().encode(batch, rows)
            return tuple(2 * part for part in state), memory

        def generate(self, batch, beam=1):
            return super().generate(batch, beam)

        def step(self, x, state, memory, W):
            return super().step(x, state, memory, lambda inputs: W(inputs) / 2)

    method = commands.Method(
        "halved",
        "",
        goodnews.PRESETS,
        goodnews.Decoding(),
        goodnews.fit,
        goodnews.Fitted,
        Halved,
        goodnews.train,
        goodnews.predict,
        data,
        metrics.score,
        explaining.by_sentence,
    )
    assert goodnews.METHOD._replace(name="halved", description="", model=Halved) == method
    cli.main(method, "train --data prepared --preset demo --hidden 8 --epochs 1".split())
    model = method.load()
    plain = goodnews.GoodNews(model.config, model.fitted).eval()
    plain.load_state_dict(model.state_dict())
    plain.context_gates.weight.data /= 2
    for weights in plain.initial_state.parameters():
        weights.data *= 2
    batch = batch_of(model, corpus)
    assert_close(model(batch), plain(batch))
    assert model.generate(batch) == plain.generate(batch)


def test_a_students_own_names_win_over_the_old_methods(corpus):
    class Mine(goodnews.GoodNews):
        def __init__(self, config, fitted):
            super().__init__(config, fitted)
            self.embed = torch.nn.Linear(2, 2)
            self.step = torch.nn.Parameter(torch.ones(1))

        def encode(self, text):
            return self.vocabulary.encode(text.split())

        def follow(self, batch):
            raise AssertionError("a helper that nothing calls")

    plain = stored(goodnews.METHOD, "goodnews-tbb")
    model = Mine(plain.config, plain.fitted).eval()
    model.load_state_dict(plain.state_dict(), strict=False)
    assert isinstance(model.embed, torch.nn.Linear) and model.step.item() == 1
    assert len(model.encode("two words")) == 2
    assert_close(model(batch_of(model, corpus)), plain(batch_of(plain, corpus)))


def test_no_class_of_the_papers_files_has_a_member_from_elsewhere():
    for paper in (goodnews, visualnews):
        for kind in vars(paper).values():
            if isinstance(kind, type) and kind.__module__ == paper.__name__:
                homes = {getattr(member, "__module__", "") for member in vars(kind).values()}
                assert "support.released" not in homes, kind


def test_a_collate_that_overrides_words_still_spells_the_captions(corpus):
    class Shouting(visualnews.Collate):
        def words(self, index, ids):
            return [f"{index}", *super().words(index, ids)]

    model = stored(visualnews.METHOD)
    [plain] = visualnews.predict(model, corpus, np.array([3]))
    model.collate = lambda corpus: Shouting(model.config, model.vocabulary, corpus)
    assert visualnews.predict(model, corpus, np.array([3]))[0].words == ["3", *plain.words]


def test_visual_news_takes_and_gives_its_old_batches(corpus):
    model = stored(visualnews.METHOD)
    batch = batch_of(model, corpus)
    old = data.TextCollate(model.config, model.vocabulary, corpus)(np.arange(13))
    _, article, entities, caption, real = old
    assert_close(real, batch.real)
    assert_close(model(data.TextBatch(batch.image, article, entities, caption, real)), model(batch))


def test_the_old_helpers_give_their_old_values(corpus):
    from support import speed

    text, glove = corpus.text(0, "article"), torch.from_numpy(corpus.vectors)
    first = text["word"][: np.flatnonzero(text["sentence"])[1]].tolist()
    weights = torch.rand(len(glove))
    assert_close(goodnews.sentence_vectors(text, glove)[0], glove[first].mean(0))
    weighted = goodnews.sentence_vectors(text, glove, weights)
    assert_close(weighted[0], weights[first] @ glove[first] / len(first))

    x, weight, bias, target = torch.randn(2, 3), torch.randn(4, 3), torch.randn(4), torch.arange(2)
    log_p = (x @ weight.T + bias).log_softmax(1)
    assert_close(speed.log_probability(x, weight, bias, target), log_p.diag())
    pointer = torch.randn(2, 2).log_softmax(1), [torch.ones(2, 1)], [torch.zeros(2, 1).long()]
    assert_close(
        visualnews.mixture_at(target, log_p.diag(), *pointer),
        visualnews.mixture(log_p, *pointer).diag(),
    )


# ---- What users have stored -----------------------------------------------------------------


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("v1-models/*.pt")), ids=lambda p: p.stem)
def test_a_format_1_checkpoint_gives_the_loss_gradient_and_captions_that_it_gave(corpus, path):
    checkpoint = torch.load(path, weights_only=True)
    methods = {m.METHOD.name: m.METHOD for m in (goodnews, visualnews, plus)} | baselines.METHODS
    method, expected = methods[checkpoint["model"]], checkpoint["expected"]
    model = method.load(path, "cpu")
    assert [name for name, _ in model.named_parameters()] == expected["parameters"]
    loss = model(batch_of(model, corpus))
    assert loss.item() == pytest.approx(expected["loss"], rel=1e-5)
    gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*model.parameters()])])
    assert (gradient - expected["gradient"]).norm() < 1e-4 * gradient.norm()
    for beam, captions in expected["captions"].items():
        decoding = replace(method.decoding, beam=beam, no_repeat_ngram=0)
        results = method.predict(model, corpus, np.arange(13), decoding)
        assert [result.caption for result in results] == captions


def test_a_format_1_run_stopped_in_mid_epoch_resumes_in_its_folder(corpus):
    shutil.copytree(FIXTURES / "v1-models" / "runs", "runs")
    expected = json.loads((FIXTURES / "v1-models" / "resumed.json").read_text())
    run(goodnews, *expected["arguments"].split())
    [folder] = Path("runs").glob("goodnews-*")
    history = json.loads((folder / "history.json").read_text())
    assert [epoch["loss"] for epoch in history] == pytest.approx(expected["losses"], rel=1e-4)


@pytest.mark.parametrize("name", SECOND_RUNS)
def test_a_run_of_eeb0ae2_writes_what_it_wrote(corpus, name):
    expected = SECOND_RUNS[name]
    module = dict(goodnews=goodnews, visualnews=visualnews, plus=plus, closest=closest)
    module = module[expected["model"]]
    results = module.predict(module.load(SECOND / "runs" / name, "cpu"), corpus, np.arange(13))
    assert [result.template for result in results] == expected["templates"]
    if module in (plus, closest):  # the papers' models now choose their names better
        assert [result.caption for result in results] == expected["captions"]


@pytest.mark.parametrize("name", SECOND_RUNS)
def test_a_command_of_eeb0ae2_trains_in_the_same_folder_to_the_same_losses(corpus, name):
    expected = SECOND_RUNS[name]
    module = dict(goodnews=goodnews, visualnews=visualnews, plus=plus, closest=baselines)
    run(module[expected["model"]], *expected["arguments"].split())
    then, now = (
        json.loads(Path(root, "runs", name, "history.json").read_text()) for root in (SECOND, ".")
    )
    for old, new in zip(then, now, strict=True):
        for key in {"loss", "val_loss"} & set(old):
            assert new[key] == pytest.approx(old[key], rel=1e-4)


def test_a_finished_run_of_eeb0ae2_goes_on(corpus):
    name, expected = next(iter(SECOND_RUNS.items()))
    shutil.copytree(SECOND / "runs" / name, "run")
    run(goodnews, *expected["arguments"].split(), "--out", "run", "--epochs", 3)
    assert len(json.loads(Path("run/history.json").read_text())) == 3


def test_the_cache_of_eeb0ae2_is_still_used(capsys, monkeypatch):
    """If this fails after an edit that changes no result, update `released.SAME_CODE`."""
    shutil.copytree(SECOND / "cache", "cache")
    monkeypatch.setenv("NEWS_CAPTIONING_DATA", "cache")
    [folder] = Path("cache").resolve().iterdir()
    assert data.prepare(SECOND / "news.jsonl").folder == folder
    assert "Prepar" not in capsys.readouterr().err
