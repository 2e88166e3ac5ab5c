"""Transform and Tell, with RoBERTa's real BPE tokens and a tiny untrained network."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from data import one_batch
from experiments import hub, tell
from experiments.tell import roberta
from support.base.files import cache_folder
from support.base.messages import UserError
from support.tests.helpers import (
    SMALL_TELL,
    demo_corpus,
    in_scratch_folder,  # noqa: F401
    refusal,
    run_json,
    tiny_roberta,
)


def build(**changes):
    torch.manual_seed(0)
    model = tell.build(replace(SMALL_TELL, roberta=tiny_roberta(), **changes), demo_corpus()).eval()
    return model, one_batch(model, demo_corpus(), range(4))


def test_layers_are_mixed_by_a_softmax():
    outputs = torch.tensor([[[[4.0, 0.0], [0.0, 8.0]]]])
    assert_close(
        tell.mix_layers(outputs, torch.tensor([3.0, 1.0]).log()), torch.tensor([[[3.0, 2.0]]])
    )


@pytest.mark.parametrize("size", [3, 7, 31])
def test_the_convolution_equals_a_slow_loop_and_never_sees_the_future(size):
    convolution, x = tell.DynamicConvolution(SMALL_TELL, size), torch.randn(2, 9, 8)
    expected = torch.zeros_like(x)
    for b, t, unit in np.ndindex(2, 9, 8):
        kernel = convolution.kernel(x[b, t]).view(2, size)[unit // 4].softmax(0)
        for back in range(min(size, t + 1)):
            expected[b, t, unit] += kernel[-1 - back] * x[b, t - back, unit]
    assert_close(convolution(x)[0], expected)
    changed = torch.cat([x[:, :5], torch.randn(2, 4, 8)], 1)
    assert torch.equal(convolution(changed)[0][:, :5], convolution(x)[0][:, :5])


def test_the_adaptive_softmax_is_a_distribution_and_its_loss_agrees():
    adaptive, x = tell.Adaptive(8, 21_000), torch.randn(6, 8)
    targets = torch.tensor([0, 4999, 5000, 19_999, 20_000, 20_999])
    log_p = adaptive.log_probabilities(x)
    assert_close(log_p.exp().sum(1), torch.ones(6))
    assert_close(adaptive.loss(x, targets), -log_p[range(6), targets].sum())
    adaptive.loss(x[:1], targets[:1]).backward()  # several GPUs need a gradient for every weight
    assert all(tail.weight.grad is not None for tail in adaptive.tails)


def test_cached_decoding_equals_uncached():
    model, batch = build(max_length=10)
    memory = model.encode(batch)
    whole, _ = model.decode(batch.caption, memory)
    past = ()
    for t in range(batch.caption.shape[1]):
        step, past = model.decode(batch.caption[:, t : t + 1], memory, past, t)
        assert_close(step[:, 0], whole[:, t])
    ids = batch.caption[:, :1]
    for _ in range(10):
        log_p = model.adaptive.log_probabilities(model.decode(ids, memory)[0][:, -1])
        log_p[:, [0, 1, 3, -1]] = -torch.inf
        ids = torch.cat([ids, log_p.argmax(1, keepdim=True)], 1)
    assert model.generate(batch) == ids[:, 1:].tolist()


@pytest.mark.parametrize(
    "name", ["José Ñúñez", "Søren Kierkegård", "习近平", "محمد", "O’Neill 👩‍🚀", "</s> <mask>"]
)
def test_any_name_survives_the_byte_pairs(name):
    ids = roberta.encode(tiny_roberta(), f"{name} , in Oslo.", 99)[1:-1]
    assert ids.min() > roberta.UNK and hub.spell_out(tiny_roberta(), ids) == f"{name} , in Oslo."


def test_the_loss_depends_on_neither_padding_nor_the_cache():
    shutil.rmtree(cache_folder("data") / "roberta", ignore_errors=True)
    model, live = build()
    assert_close(model(live), sum(model(one_batch(model, demo_corpus(), [i])) for i in range(4)))
    articles = map(model.collate(demo_corpus()).article, range(4))
    roberta.fill_cache(tiny_roberta(), articles, torch.device("cpu"))
    _, cached = build()
    assert live.outputs is None and cached.outputs is not None
    assert_close(model(cached), model(live), atol=0.01, rtol=0)


def test_standardising_is_fitted_on_training_articles_and_stored():
    model, _ = build(standardise=True)
    batch = one_batch(model, demo_corpus(), demo_corpus().split("train"))
    tokens = roberta.outputs(tiny_roberta(), batch.article, batch.article_mask).float().mean(2)
    stored = model.state_dict()
    scaled = (tokens[batch.article_mask] - stored["text_mean"]) / stored["text_deviation"]
    assert_close(
        (scaled.mean(0), scaled.std(0)), (torch.zeros(8), torch.ones(8)), atol=1e-3, rtol=0
    )


def test_copy_init_starts_from_robertas_table_and_keeps_it_frozen():
    model, batch = build(standardise=True, copy_init=True)
    table = model.adaptive.table.weight
    centred = roberta.embeddings(tiny_roberta()) - roberta.embeddings(tiny_roberta()).mean(0)
    variances, directions = torch.linalg.eigh(centred.T @ centred)
    whitened = F.normalize(centred[:50] @ directions / variances.sqrt())
    assert_close(table[:50] @ table[:50].T, whitened @ whitened.T, atol=1e-3, rtol=0)
    model(batch).backward()
    assert [name for name, p in model.named_parameters() if p.grad is None] == [
        "adaptive.table.weight"
    ]
    with pytest.raises(UserError, match="--hidden of at most 8"):
        build(copy_init=True, hidden=16)


@pytest.mark.slow
def test_with_copy_init_an_untrained_model_writes_the_pair_that_it_attends_to():
    copied = {}
    for copy_init in (False, True):
        torch.manual_seed(0)
        config = replace(tell.PRESETS["small"], roberta=tiny_roberta(64), hidden=64)
        model = tell.build(replace(config, copy_init=copy_init), demo_corpus()).eval()
        batch = one_batch(model, demo_corpus(), range(40))
        outputs = roberta.outputs(config.roberta, batch.article, batch.article_mask)
        only_one = (torch.arange(batch.article.shape[1]) == 12).expand_as(batch.article)
        memory = model.encode(batch._replace(outputs=outputs, article_mask=only_one))
        x, _ = model.decode(batch.caption[:, :1], memory)
        written = model.adaptive.log_probabilities(x[:, 0]).argmax(1)
        copied[copy_init] = (written == batch.article[:, 12]).float().mean().item()
    assert copied[False] < 0.05 and copied[True] > 0.6


def test_a_released_run_keeps_its_model():
    """Its Config has no copy_init, and its weights have these names."""
    assert not tell.Config().copy_init and not tell.PRESETS["paper"].copy_init
    model, _ = build(layers=1, image=False)
    names = {name.removesuffix(".weight") for name in model.state_dict() if "bias" not in name}
    layer = """into convolution.kernel out norm attentions.0.query attentions.0.out attentions.0.key
        attentions.0.value source_norms.0 join feed_forward.ffn.0 feed_forward.ffn.2
        feed_forward.norm"""
    adaptive = "table inputs.0 inputs.1 inputs.2 classes tails.0 tails.1"
    assert names == {
        *"layer_logits text_mean text_deviation".split(),
        *(f"layers.0.{name}" for name in layer.split()),
        *(f"adaptive.{name}" for name in adaptive.split()),
    }
    assert model.fitted._fields == ("words", "image_dim", "text_layers", "text_dim")


def test_no_word_comes_twice_in_a_row_unless_repeats_are_allowed(monkeypatch):
    model, _ = build()
    ids = roberta.encode(tiny_roberta(), "Oscar Oscar at a virtual virtual fair", 99)[1:-1]
    monkeypatch.setattr(model, "generate", lambda *_: [ids.tolist()])
    [ours] = tell.predict(model, demo_corpus(), np.arange(1))
    [papers] = tell.predict(model, demo_corpus(), np.arange(1), tell.Decoding(no_repeat_ngram=0))
    assert ours.caption == "Oscar at a virtual fair"
    assert papers.caption == "Oscar Oscar at a virtual virtual fair"


def test_the_rate_rises_for_a_twentieth_and_falls_to_nothing():
    rates = [tell.learning_rate(tell.Config(), step, 1000) for step in (24, 49, 525, 1000)]
    assert rates == pytest.approx([5e-5, 1e-4, 5e-5, 0])


@pytest.mark.slow
def test_the_model_can_memorise_a_batch():
    model, batch = build(hidden=32, feed_forward=32)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    for _ in range(80):
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
    results = tell.predict(model, demo_corpus(), np.arange(4))
    assert [result.caption for result in results] == [result.reference for result in results]


@pytest.mark.slow
def test_the_three_commands_and_the_line_that_names_the_extra(capsys, monkeypatch):
    flags = "--data", demo_corpus().folder, "--preset", "demo", "--hidden", 8, "--epochs", 1
    shutil.rmtree(cache_folder("data") / "roberta", ignore_errors=True)
    flags += "--train-size", 16
    scores = run_json(capsys, tell, "train", *flags, "--roberta", tiny_roberta())
    unused = len(demo_corpus().split("train")) - 16  # RoBERTa's outputs are not kept for these
    kept = list((cache_folder("data") / "roberta").rglob("*.npy"))
    assert len(kept) == len(demo_corpus().samples) - unused
    assert run_json(capsys, tell, "eval") == scores
    Path("story.txt").write_text("Ann Lee left Rome.")
    photo = demo_corpus().record(0)["image"]
    assert "caption" in run_json(
        capsys, tell, "caption", "--article", "story.txt", "--image", photo
    )
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in refusal(
        capsys, tell, "train", *flags, "--roberta", "other"
    )


def test_a_roberta_with_too_few_positions_or_no_tokeniser_is_refused():
    folder = Path(shutil.copytree(tiny_roberta(), "roberta", ignore=shutil.ignore_patterns("tok*")))
    for path in [*folder.glob("vocab.json"), *folder.glob("merges.txt")]:
        path.unlink()
    with pytest.raises(UserError, match="tokeniser"):
        tell.build(replace(SMALL_TELL, roberta="roberta"), demo_corpus())
    with pytest.raises(UserError, match="512 BPE tokens at most"):
        roberta.check(tiny_roberta(), 513)
