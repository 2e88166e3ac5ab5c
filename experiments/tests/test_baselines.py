"""Each baseline has its defining property, and learns."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import data
import goodnews
from data import one_batch, prepare
from experiments import baselines
from support.tests.helpers import (
    BOATS,
    TINY,
    demo_corpus,
    in_scratch_folder,  # noqa: F401
    real_data,
    refusal,
    run,
    run_json,
    table,
    text_corpus,
    write_rows,
)

every_decoder = pytest.mark.parametrize("name", baselines.CAPTIONERS)


def build(name):
    torch.manual_seed(0)
    config = replace(baselines.PRESETS["demo"], hidden=8, min_count=2)
    model = baselines.CAPTIONERS[name].build(config, demo_corpus()).eval()
    return model, one_batch(model, demo_corpus(), range(4))


def inputs(model, batch):
    """An embedded word, a random state and the memory, for one step."""
    state, memory = model.start(batch)
    return model.embedding(torch.arange(30, 34)), tuple(map(torch.randn_like, state)), memory


def test_show_and_tell_sees_the_pooled_image_once():
    model, batch = build("show-and-tell")
    state, memory = model.start(batch)
    cell = nn.LSTMCell(8, 8)
    cell.weight_ih.data, cell.bias_ih.data = model.word_gates.weight, model.word_gates.bias
    cell.bias_hh.data.zero_()
    assert_close(state, cell(model.first_input(batch.image.mean(1))))
    assert memory == (None, None)


def test_att2in2_lets_the_image_into_the_cell_and_into_no_gate():
    model, batch = build("att2in2")
    x, state, memory = inputs(model, batch)
    other = inputs(model, batch._replace(image=batch.image.flip(0)))[2]
    (h1, c1), (h2, c2) = (model.advance(x, state, m)[1] for m in (memory, other))
    assert not torch.allclose(c1, c2, atol=1e-3)
    assert_close(h1 / c1.tanh(), h2 / c2.tanh())  # the output gate
    model.word_gates.bias.data[:8] = -50  # with the input gate shut, the image has no way in
    assert_close(*(model.advance(x, state, m)[1] for m in (memory, other)))


def test_up_down_attends_with_the_first_lstm_and_writes_with_the_second():
    model, batch = build("up-down")
    x, state, memory = inputs(model, batch)
    output, (h1, _, h2, c2), (alpha, _) = model.advance(x, state, memory)
    attended, expected = model.attend(h1, memory[0])
    gates = model.language_gates(torch.cat([attended, h1, state[2]], 1))
    assert_close((alpha, (output, c2)), (expected, goodnews.lstm_step(gates, state[3])))
    fed_back = model.advance(x, (*state[:2], -state[2], state[3]), memory)
    assert not torch.allclose(fed_back[1][0], h1)


def test_adaptive_gives_the_sentinel_what_the_image_does_not_get():
    model, batch = build("adaptive")
    x, state, memory = inputs(model, batch)
    model.word_gates.bias.data[32:] = 50  # the sentinel's gate, wide open
    output, (h, c), (alpha, _) = model.advance(x, state, memory)
    beta = 1 - alpha.sum(1, keepdim=True)
    assert ((beta > 0.01) & (beta < 1)).all()
    assert_close(output, h + beta * c.tanh() + (1 - beta) * model.attend(h, memory[0])[0])


def test_breakingnews_finds_a_phrase_wherever_it_stands():
    model, batch = build("breakingnews")
    phrase, article = batch.sentences[0, :6], torch.zeros(4, 40, 300)
    article[0, 5:11], article[1, 25:31], article[2, 5:11] = phrase, phrase, phrase.flip(0)
    summary = model.summary(goodnews.Batch(None, article, torch.ones(4, 40), None))
    assert_close(summary[0], summary[1])
    assert not torch.allclose(summary[0], summary[2])


@every_decoder
def test_every_weight_has_a_gradient_that_padding_does_not_change(name):
    model, batch = build(name)
    weights = list(model.parameters())
    together = torch.autograd.grad(model(batch), weights)
    assert all(gradient.abs().max() > 0 for gradient in together)
    alone = sum(model(one_batch(model, demo_corpus(), [i])) for i in range(4))
    assert_close(together, torch.autograd.grad(alone, weights), atol=1e-4, rtol=1e-3)


@pytest.mark.slow
@every_decoder
def test_a_decoder_trains_with_and_without_templates(capsys, name):
    train = "train", "--model", name, "--data", demo_corpus().folder, *TINY, "--epochs", 1
    assert run_json(capsys, baselines, *train, "--no-templates")["n"] == 6
    assert "no templates" in refusal(
        capsys, baselines, "eval", "--model", name, "--insertion", "ctx"
    )
    run(baselines, *train)
    for insertion in ("rand", "ctx"):
        more = "--insertion", insertion, "--beam", 2, "--gold-templates"
        assert run_json(capsys, baselines, "eval", "--model", name, *more)["ne_recall"] > 0


@pytest.mark.slow
@every_decoder
def test_a_decoder_learns_to_name_the_pictured_activity(name):
    """Chance is one in eight."""
    corpus, method = demo_corpus(400), baselines.CAPTIONERS[name]
    more = "--preset", "demo", "--batch-size", 8, "--epochs", 8
    run(baselines, "train", "--model", name, "--data", corpus.folder, *more)
    captions = method.predict(method.load(), corpus, corpus.split("test"), method.decoding)
    assert np.mean([c.caption.split()[0] == c.reference.split()[0] for c in captions]) > 0.6


def test_textrank_solves_its_equation():
    scores = baselines.textrank([["boat", "sail"], ["boats", "race"], ["racing", "cars"], ["tea"]])
    # The ends vote only for the middle, m = 0.15 + 0.85 · 2e, which splits its vote.
    middle = (0.15 + 1.7 * 0.15) / (1 - 0.85**2)
    end = 0.15 + 0.85 * middle / 2
    assert scores.tolist() == pytest.approx([end, middle, end, 0.15], rel=1e-5)


def test_extracts_are_the_central_sentence_the_lead_and_the_headline(capsys):
    article = (
        "It rained. The boat won the race. The boat was red. The race was long. We all just left."
    )
    rows = [
        {"article": article, "caption": "A boat.", "headline": "Red boat wins", "split": "test"}
    ]
    corpus = prepare(write_rows("news.jsonl", rows))
    assert [baselines.extract(n, corpus, [0])[0].caption for n in baselines.EXTRACTS] == [
        "The boat won the race.",
        article.removesuffix(" left."),
        "Red boat wins",
    ]
    scores = run_json(capsys, baselines, "eval", "--model", "headline", "--data", "news.jsonl")
    assert scores["bleu1"] == pytest.approx(100 / 3)


def test_an_extract_is_scored_on_every_row_of_a_file_that_gives_no_splits(capsys):
    rows = [{"article": f"Boat {n} sank.", "caption": f"Boat {n}."} for n in range(30)]
    how = "--model", "lead", "--data", write_rows("news.jsonl", rows)
    assert run_json(capsys, baselines, "eval", *how)["n"] == 30
    in_test = len(prepare("news.jsonl").split("test"))
    assert run_json(capsys, baselines, "eval", *how, "--split", "test")["n"] == in_test < 30


@pytest.mark.parametrize("name, not_read", [("lead", 1), ("headline", 1), ("textrank", 0)])
def test_an_extracts_errors_count_the_names_past_the_part_that_it_reads(capsys, name, not_read):
    opening = (
        "A boat sank off Oslo after it had been hit by a very large wave in the dark of night."
    )
    row = {"article": f"{opening} It came from Lima.", "headline": "Boat sinks off Oslo"}
    rows = [row | {"caption": "The boat left Lima and Paris for Oslo."}]
    how = "eval", "--model", name, "--data", write_rows("news.jsonl", rows), "--errors"
    causes = run_json(capsys, baselines, *how)["entity_errors"]
    assert (causes["right"], causes["not_read"], causes["not_in_article"]) == (1, not_read, 1)


def test_without_templates_a_decoder_reads_only_what_its_network_does():
    def read(name, templates):
        model, _ = build(name)
        model.config = replace(model.config, templates=templates)
        return baselines.CAPTIONERS[name].reads(model, demo_corpus(), [0])

    whole = [demo_corpus().spelt(0, "article")]
    assert read("up-down", True) == read("breakingnews", False) == whole
    assert read("up-down", False) == [""]


def test_a_baseline_without_its_input_is_refused(capsys):
    folder = text_corpus(("a b", "c", "train"), ("d", "e", "test")).folder
    assert "images" in refusal(capsys, baselines, "train", "--model", "adaptive", "--data", folder)
    assert "headline" in refusal(capsys, baselines, "eval", "--model", "headline", "--data", folder)
    assert "--model" in refusal(capsys, baselines, "train")


@pytest.mark.slow
@pytest.mark.parametrize("name, cider", [("lead", 26.0), ("headline", 29.0)])
def test_extracts_on_the_guardian_corpus(capsys, name, cider):
    scores = run_json(capsys, baselines, "eval", "--model", name, "--data", real_data("guardian"))
    assert scores["cider"] == pytest.approx(cider, abs=0.15)


def test_an_extract_loads_no_resnet(capsys, monkeypatch):
    photo = demo_corpus().record(0)["image"]
    monkeypatch.setattr(data, "load_resnet", None)
    table("news.jsonl", [row | {"image": photo} for row in BOATS])
    flags = "--model", "lead", "--data", "news.jsonl", "--split", "all"
    assert run_json(capsys, baselines, "eval", *flags)["n"] == 3
