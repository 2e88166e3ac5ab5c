"""The fine-tuned BART, with a tiny untrained network and BPE tokens learnt from the demo."""

import json
import os
import re
import shutil
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from data import one_batch, spell
from experiments import hub, pretrained
from experiments.pretrained import BOS, CAPTIONER, EOS, PAD, UNK, Config, Decoding
from support.base.files import write_json
from support.base.messages import UserError
from support.tests.helpers import (
    SCRATCH,
    demo_corpus,
    in_scratch_folder,  # noqa: F401
    needs,
    refusal,
    run_json,
    stored,
    text_corpus,
)


@cache
def tiny_bart():
    library = needs("transformers")
    folder = SCRATCH / "bart"
    folder.mkdir()
    corpus = demo_corpus()
    texts = [spell(corpus.text(i, "article"), corpus.lexicon) for i in corpus.split("all")]
    pairs = needs("tokenizers").ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    texts += corpus.captions(corpus.split("all"))
    texts += [chr(0x2010 + n) for n in range(14)] * 6  # so that ‘ and “ are cut as BART cuts them
    pairs.train_from_iterator(texts, 1000, show_progress=False, special_tokens=special)
    pairs.save_model(str(folder))
    sizes = dict(layers=1, attention_heads=2, ffn_dim=64)
    both = {f"{side}_{key}": sizes[key] for side in ("encoder", "decoder") for key in sizes}
    config = library.BartConfig(vocab_size=pairs.get_vocab_size(), d_model=32, init_std=0.2, **both)
    torch.manual_seed(0)
    library.BartForConditionalGeneration(config).save_pretrained(folder)
    return str(folder)


def build(corpus=None, **changes):
    corpus = corpus or demo_corpus()
    model = pretrained.build(Config(bart=tiny_bart(), **changes), corpus).eval()
    return model, one_batch(model, corpus, range(4))


def spelt(text, max_length=60):
    ids = hub.tokeniser(tiny_bart()).encode(text, add_special_tokens=False)[:max_length]
    config = Config(bart=tiny_bart(), max_length=max_length)
    return pretrained.spell_out(config, ids)


def test_the_loss_is_barts_own_for_every_byte_pair_after_bos():
    model, batch = build(image=False)
    original = needs("transformers").BartForConditionalGeneration.from_pretrained(tiny_bart())
    expected = 0
    for article, caption in zip(batch.article, batch.caption, strict=True):
        labels = caption[caption != PAD][1:]
        assert labels[0] == BOS and labels[-1] == EOS
        logits = original(article[article != PAD][None], labels=labels[None]).logits[0]
        expected -= logits.log_softmax(-1)[range(len(labels)), labels][1:].sum()
    assert_close(model(batch), expected)


def test_the_regions_stand_before_the_article_and_padding_changes_nothing():
    model, batch = build()
    torch.nn.init.normal_(model.project.weight, std=0.01)
    regions = batch.image.shape[1]
    tokens = model.inputs(batch)["inputs_embeds"]
    alone = model.inputs(batch._replace(image=None))["inputs_embeds"]
    assert torch.equal(tokens[:, 1 + regions :], alone[:, 1:])
    assert (batch.article == PAD).any()
    assert_close(model(batch), sum(model(one_batch(model, demo_corpus(), [i])) for i in range(4)))
    assert abs(model(batch._replace(image=batch.image.roll(1, 0))) - model(batch)) > 0.01


def test_the_headline_comes_first_and_the_article_is_cut():
    model, batch = build(article_length=20)
    headline = spell(demo_corpus().text(0, "headline"), demo_corpus().lexicon)
    [read] = pretrained.input_texts(model, demo_corpus(), np.arange(1))
    assert batch.article.shape[1] == 20 and read.startswith(f"{headline}\n\n")


@pytest.mark.parametrize("frozen_layers", [0, 1])
def test_the_embeddings_and_the_lowest_layers_are_frozen(frozen_layers):
    model, batch = build(frozen_layers=frozen_layers)
    model(batch).backward()
    assert model.bart.lm_head.weight.grad is None
    assert (model.bart.get_encoder().layers[0].fc1.weight.grad is None) == bool(frozen_layers)
    assert model.project.weight.grad.any()
    # Several GPUs need a gradient for every weight that is not frozen.
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("name", ["Shinzō Abe", "习近平", "O’Neill 👩‍🚀", "</s> <mask>", "Sununu"])
def test_any_name_survives_the_byte_pairs(name):
    assert min(hub.tokeniser(tiny_bart()).encode(name, add_special_tokens=False)) > UNK
    assert spelt(f"{name} , in Oslo.") == f"{name} , in Oslo."


def test_no_caption_ends_in_mid_word_at_the_limit():
    text = "Zbigniew Tamgalski, Shinzō Abe and Søren Kierkegård"
    for limit in range(12, 45):
        words = spelt(text, limit).replace(",", "").split()
        assert words and words == text.replace(",", "").split()[: len(words)]
    assert spelt(text, 99) == text
    _, batch = build(max_length=5)
    assert batch.caption.shape[1] == 2 + 5 and EOS not in batch.caption[:, 1:]


@pytest.mark.parametrize("beam", [1, 2])
def test_a_caption_that_reaches_the_limit_loses_its_last_word(beam):
    model, _ = build(max_length=4)
    [the] = hub.tokeniser(tiny_bart()).encode(" the", add_special_tokens=False)
    model.bart.final_logits_bias[0, the] = 100
    how = Decoding(beam=beam, no_repeat_ngram=0)
    assert pretrained.predict(model, demo_corpus(), np.arange(1), how)[0].caption == "the the the"


def made_to_write(model, text):
    """Whatever it reads, the model now finds these BPE tokens by far the likeliest."""
    ids = [*hub.tokeniser(tiny_bart()).encode(text, add_special_tokens=False), *[EOS] * 60]
    steps = iter(ids)

    def favour(_module, _inputs, logits):
        logits[:, -1, next(steps)] += 100

    model.bart.lm_head.register_forward_hook(favour)
    return model


def written(text, **decoding):
    model = made_to_write(build()[0], text)
    return pretrained.predict(model, demo_corpus(), np.arange(1), Decoding(**decoding))[0].caption


def test_a_loop_is_dropped_and_no_name_or_number_is_respelt():
    names = "Al Wojciechowski and Bo Wojciechowski won 1,000,000 or 1111"
    assert written(names) == names
    looped = "Oscar Oscar at the fair at the fair."
    assert written(looped) == "Oscar at the fair." and written(looped, no_repeat_ngram=0) == looped


@pytest.mark.parametrize("marks", ["‘’", "“”", "''", '""'])
def test_no_quotation_opens_unless_it_is_allowed_and_apostrophes_stay(marks):
    for text in (f"Bo: {marks[0]}No{marks[1]}", f"{marks[0]}No{marks[1]}, says Bo"):
        assert written(text, quotations=True) == text
        assert not re.search(r"[‘“\"]|(^| )'", written(text))
    assert written("Ødegaard’s O'Neill") == "Ødegaard’s O'Neill"


@pytest.mark.parametrize("before", [" ", ":", ",", " ("])
def test_an_apostrophe_cannot_stand_in_for_an_opening_mark(before):
    text = f"Bo{before}’No"
    assert written(text, quotations=True) == text
    assert f"{before}’" not in written(text)


def test_a_model_that_is_missing_or_is_no_bart_is_refused_in_one_line():
    Path("other").mkdir()
    with pytest.raises(UserError, match="Cannot load .*other .* a whole model"):
        pretrained.build(Config(bart="other"), demo_corpus())
    Path("other/config.json").write_text(json.dumps({"model_type": "t5"}))
    with pytest.raises(UserError, match="other is no BART"):
        pretrained.build(Config(bart="other"), demo_corpus())


@pytest.mark.slow
def test_it_learns_to_take_a_name_from_articles_that_it_has_not_seen():
    cities = "Oslo Berlin Dublin Nairobi Cairo".split()
    rows = [
        (f"{count} people met in {city}.", f"A crowd in {city}.", split)
        for split, counts in dict(train=range(40), val=[50], test=[60]).items()
        for count in counts
        for city in cities
    ]
    corpus = text_corpus(*rows)
    settings = dict(frozen_layers=0, learning_rate=0.01, epochs=8, max_length=12)
    model = CAPTIONER.learn(corpus.folder, bart=tiny_bart(), **settings)
    results = pretrained.predict(model, corpus, corpus.split("test"), Decoding())
    assert [result.caption for result in results] == [f"A crowd in {city}." for city in cities]


@pytest.mark.slow
def test_it_learns_to_tell_photos_apart():
    model, batch = build(frozen_layers=0)
    batch = batch._replace(article=batch.article[:1].expand(4, -1))  # so only the photos differ
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(150):
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
    assert model(batch._replace(image=batch.image.roll(1, 0))) > 2 * model(batch)


@pytest.mark.slow
def test_the_three_commands_need_only_the_tokeniser_after_training(capsys, monkeypatch):
    shutil.copytree(tiny_bart(), "bart")
    flags = "--data", demo_corpus().folder, "--preset", "small", "--max-length", 8
    scores = run_json(capsys, CAPTIONER, "train", *flags, "--bart", Path("bart").resolve())
    Path("bart/model.safetensors").unlink()
    assert run_json(capsys, CAPTIONER, "eval", "--gallery", "gallery.html") == scores
    assert "<img" in Path("gallery.html").read_text("utf-8")
    assert "entity_errors" in run_json(capsys, CAPTIONER, "eval", "--errors", "--beam", 2)
    Path("story.txt").write_text("Ann Lee left Rome.")
    inputs = "--article", "story.txt", "--image", demo_corpus().record(0)["image"]
    assert "caption" in run_json(capsys, CAPTIONER, "caption", *inputs)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in refusal(capsys, CAPTIONER, "eval")


def without_tokeniser(folder):
    for name in ("vocab.json", "merges.txt"):
        (folder / name).unlink()


def cut_short(folder):
    os.truncate(folder / "model.safetensors", 5000)


def without_a_layer(folder):
    write_json(folder / "config.json", stored(folder, "config.json") | {"encoder_layers": 2})


def with_few_positions(folder):
    library = needs("transformers")
    sizes = library.BartConfig.from_pretrained(folder, max_position_embeddings=130)
    library.BartForConditionalGeneration(sizes).save_pretrained(folder)


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (without_tokeniser, "tokeniser"),
        (cut_short, "Cannot load"),
        (without_a_layer, "lacks weights"),
        (with_few_positions, "130 positions.* 4 regions"),
    ],
)
def test_a_folder_that_cannot_serve_is_refused_before_training(capsys, spoil, cause):
    spoil(Path(shutil.copytree(tiny_bart(), "bart")))
    flags = "--data", demo_corpus().folder, "--bart", "bart"
    assert re.search(cause, refusal(capsys, CAPTIONER, "train", *flags))
    assert not list(Path().glob("runs/*/"))


@pytest.mark.slow
def test_a_run_opens_from_another_working_folder_and_through_a_link(capsys, monkeypatch):
    shutil.copytree(tiny_bart(), "bart")
    flags = "--data", demo_corpus().folder, "--max-length", 4, "--train-size", 8, "--out", "run"
    scores = run_json(capsys, CAPTIONER, "train", *flags, "--bart", "bart")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    Path("../bart").rename("moved")
    hub.tokeniser.cache_clear()
    assert "a link to it" in refusal(capsys, CAPTIONER, "eval", "--run", "../run")
    Path("../bart").symlink_to(Path("moved").resolve())
    assert run_json(capsys, CAPTIONER, "eval", "--run", "../run") == scores
