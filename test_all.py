"""The papers as tests, in the papers' order: data, GoodNews, Visual News, metrics.

python test_all.py              # these and any of support/ and experiments/, but no slow ones
python test_all.py --slow       # those too
python test_all.py -k pointer   # any other option goes to pytest

Most tests hold one function to its equation. Those named "by_hand" hold how the functions are
joined: they work out a whole model slowly, one sample and one token at a time, from the paper.
"""

import doctest
import itertools
import json
import math
import random
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from pytest import approx
from torch import nn, tensor
from torch.testing import assert_close

import data
import goodnews
import metrics
import training
import visualnews
from data import BOS, EOS, FIRST_TAG, FIRST_WORD, PAD, UNK, Entity, Tag, one_batch
from support.base import spacing, stems, treebank
from support.base.messages import UserError
from support.base.resnets import load_resnet
from support.decoding import names, repeats
from support.decoding.names import close_holes, with_full_names, without_repeats
from support.decoding.repeats import block_repeats
from support.reading import cleaning

SCRATCH = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
ON_A_CPU = dict(device="cpu", latest=False)
both_models = pytest.mark.parametrize("paper", [goodnews, visualnews], ids=lambda m: m.__name__)


def write_news(rows):
    path = Path(tempfile.mkdtemp(dir=SCRATCH.name), "news.jsonl")
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def prepared(rows, **options):
    source = write_news(rows)
    return data.prepare(source, source.with_name("prepared"), "cpu", **options)


def text_corpus(*rows):
    """A corpus without images, of (article, caption, split) rows."""
    names = "article", "caption", "split"
    return prepared(dict(zip(names, row, strict=True)) for row in rows)


def invented_news(size=40):
    """Rows of short stories, each with a picture of noise. The last eight are val and test."""
    rng = random.Random(0)
    people = "Ann Smith, John Miller, Maria Garcia, David Chen, Sarah Jones".split(", ")
    deeds = "sailed a boat, planted an old oak tree, sang, ran a long race for charity".split(", ")
    for n in range(size):
        who = rng.choice(people)
        what = rng.choice(deeds)
        where = rng.choice(["Paris", "London", "Tokyo", "Chicago", "Berlin"])
        story = [f"{who} {what} in {where} on Monday.", f"The crowd was {n + 100} strong."]
        story += rng.sample(
            ["It rained all the time.", "Nobody was hurt.", "More is planned."], n % 4
        )
        image = Path(SCRATCH.name, f"{n}.png")
        Image.frombytes("RGB", (6, 4), rng.randbytes(72)).resize((120, 80)).save(image)
        split = "train" if n < size - 8 else ["val", "test"][n % 2]
        caption = f"{who} {what} in {where}{' on Monday' * (n % 2)}."
        yield dict(caption=caption, article=" ".join(story), image=str(image), split=split)


@cache
def news_corpus():
    return prepared(invented_news(), resnet="resnet18", image_size=64)


def random_corpus():
    """Random tokens and features, which need no download. Each text starts with a person. The first
    12 samples are for training, and the last 4 for validation."""
    rng = np.random.default_rng(0)
    lengths = rng.integers([4, 30, 3], [12, 70, 7], (16, 3))  # a caption, article and headline each
    ends = np.cumsum([0, *lengths.flat])
    tokens = np.zeros(ends[-1], data.TOKEN)
    tokens["word"] = 60 * rng.random(len(tokens)) ** 1.5
    tokens["space"] = True
    tokens["tag"] = rng.choice([0, 1, 2, 3], len(tokens), p=[0.65, 0.2, 0.1, 0.05])
    tokens["sentence"] = rng.random(len(tokens)) < 0.1
    tokens["sentence"][ends[:-1]] = tokens["tag"][ends[:-1]] = 1
    continues = (tokens["tag"] == np.roll(tokens["tag"], 1)) & ~tokens["sentence"]
    tokens["entity"] = (tokens["tag"] > 0) & ~continues
    records = [json.dumps({"id": f"{n:2}", "caption": f"w1 w{n:2}"}).encode() for n in range(16)]
    samples = np.zeros(16, data.SAMPLE)
    spans = np.stack([ends[:-1], ends[1:]], 1).reshape(16, 3, 2)
    samples["caption"], samples["article"], samples["headline"] = spans.transpose(1, 0, 2)
    samples["record"] = len(records[0]) * (np.arange(16)[:, None] + [0, 1])
    samples["split"][12:] = 1
    unused = dict.fromkeys(["spacy", "vectors", "vectors_id", "resnet", "resnet_id"], "")
    return data.Corpus(
        lexicon=[f"w{n}" for n in range(50)] + [f"W{n}" for n in range(10)],
        vectors=rng.standard_normal((60, 20), np.float32) + 0.5,
        tokens=tokens,
        samples=samples,
        records=np.frombuffer(b"".join(records), np.uint8),
        parts={"image_dim": 8, **unused},
        info={"name": "random", "synthetic": True, "digest": ""},
        features=rng.random((16, 4, 8)).astype(np.float16),
    )


def pieces(corpus, index, field):
    """A text as a list of its entities and its other words, each with its `words`, its `tag` or
    None, and the number of its `sentence`."""
    result, sentence = [], -1
    for word, tag, begins_entity, begins_sentence, _ in corpus.text(index, field).tolist():
        sentence += begins_sentence
        if begins_entity or not tag:
            name = Tag(f"{data.TAGS[tag - 1]}_") if tag else None
            result.append(SimpleNamespace(words=[], tag=name, sentence=sentence))
        result[-1].words.append(corpus.lexicon[word])
    return result


def commonest(words, min_count, max_words):
    counts = Counter(words)
    ranked = sorted(counts, key=lambda word: (-counts[word], word))
    return [word for word in ranked if counts[word] >= min_count][:max_words]


def ids_of(model, words):
    tokens = model.vocabulary.tokens
    return [tokens.index(word) if word in tokens else UNK for word in words]


def softmax(scores):
    return scores.exp() / scores.exp().sum()


def check(what, ours, by_hand):
    """A failure begins with the place in the paper."""
    assert_close(ours, by_hand, atol=1e-4, rtol=1e-3, msg=lambda details: f"{what}: {details}")


def with_random_weights(model):
    """An initial weight of 0 or 1 would hide a mistake in what it multiplies."""
    for name, weight in model.named_parameters():  # small gains in LayerNorm would hide it too
        weight.data = torch.randn_like(weight) * 0.4 + name.endswith("norm.weight")
    return model


@pytest.fixture
def fixed_dropout(monkeypatch):
    """In training, dropout multiplies by 1 - p, so that a test can tell where it is applied."""
    monkeypatch.setattr(nn.Dropout, "forward", lambda self, x: x * (1 - self.p * self.training))


def check_loss(what, model, batch, by_hand):
    loss, weights = model(batch), list(model.parameters())
    check(what, loss, by_hand)
    gradients = (torch.autograd.grad(x, weights, materialize_grads=True) for x in (loss, by_hand))
    check(f"The gradient of {what}", *gradients)


def decode_along(paper, model, batch, monkeypatch, **how):
    """The probabilities (B, T, W) that `generate` has at each step, if it is made to write the
    batch's own captions. Left to itself, an untrained model would repeat one word."""
    steps = []

    def force(log_probs, written, **_):
        steps.append(log_probs.exp())
        return F.one_hot(batch.caption[:, len(steps)], log_probs.shape[1]).log()

    monkeypatch.setattr(paper, "block_repeats", force)
    model.generate(batch, **how)
    return torch.stack(steps, 1)


def without(banned, P):
    return P.index_fill(0, tensor([PAD, BOS, UNK, *banned]), 0)


@pytest.fixture(autouse=True)
def seeded(tmp_path, monkeypatch):  # that folder also tells a grader that the tests have begun
    torch.manual_seed(0)
    monkeypatch.setattr(training, "draw_curves", lambda *_: None)  # which is slow


def build(paper, corpus=None, **changes):
    """A small untrained model, and a batch of six samples for it."""
    corpus = corpus or news_corpus()
    config = replace(paper.PRESETS["demo"], **{"hidden": 16, "min_count": 2} | changes)
    model = paper.build(config, corpus).eval()
    return model, one_batch(model, corpus, range(min(6, len(corpus.samples))))


def learnable(*shape):
    return torch.randn(shape, requires_grad=True)


def assert_same(results, expected, *inputs):
    """The same values, and the same gradients for these tensors and modules' weights."""
    assert_close(results, expected)
    leaves = [p for x in inputs for p in (x.parameters() if isinstance(x, nn.Module) else [x])]
    pairs = (
        [(results, expected)] if torch.is_tensor(results) else zip(results, expected, strict=True)
    )
    for ours, theirs in pairs:
        assert ours.requires_grad, "a result is detached, so no gradient flows through it"
        how = dict(grad_outputs=torch.randn_like(ours), retain_graph=True, materialize_grads=True)
        got, wanted = (torch.autograd.grad(x, leaves, **how) for x in (ours, theirs))
        assert_close(
            got, wanted, atol=1e-4, rtol=1e-3, msg="the values are right, the gradient not"
        )


def marked(*tokens):
    """A text and its lexicon, from words and (tag, word, word, ...) entities."""
    lexicon, rows = {}, []
    for token in tokens:
        tag, *words = token if isinstance(token, tuple) else (None, token)
        for i, word in enumerate(words):
            number = data.TAGS.index(tag) + 1 if tag else 0
            rows.append(
                (lexicon.setdefault(word, len(lexicon)), number, tag and not i, not rows, True)
            )
    return np.array(rows, data.TOKEN), list(lexicon)


@pytest.mark.parametrize("module", [cleaning, spacing, names, repeats, metrics, stems, treebank])
def test_examples_in_docstrings_hold(module):
    result = doctest.testmod(module)
    assert result.attempted and not result.failed


# ---- Data -----------------------------------------------------------------------------------


def test_the_papers_example_becomes_its_template():
    lexicon, [text] = data.annotate(["Albert Einstein taught in Princeton University in 1921"])
    assert data.template(text, lexicon) == ["PERSON_", "taught", "in", "ORG_", "in", "DATE_"]
    assert [e.text for e in data.entities(text, lexicon)] == [
        "Albert Einstein",
        "Princeton University",
        "1921",
    ]


def test_neighbouring_entities_stay_two_tags():
    text, lexicon = marked(("PERSON", "Ann", "Lee"), ("PERSON", "Bo"), "very", "very", "well")
    assert data.template(text, lexicon) == ["PERSON_", "PERSON_", "very", "very", "well"]
    assert data.entities(text, lexicon) == [
        Entity("Ann Lee", "PERSON", 0),
        Entity("Bo", "PERSON", 0),
    ]


def test_entities_know_their_sentence_and_their_exact_characters():
    lexicon, [text] = data.annotate(["It rained all along.\n\nThe ticket cost $4.50 in Paris."])
    assert data.entities(text, lexicon) == [Entity("4.50", "MONEY", 1), Entity("Paris", "GPE", 1)]
    assert data.spell(text, lexicon) == "It rained all along. The ticket cost $4.50 in Paris."


def test_a_paragraph_ends_a_sentence_and_a_title_is_noted():
    lexicon, [text, other] = data.annotate(
        ["Rain in Paris\nMr. Smith met Ann Lee. It rained.", "Hi"]
    )
    spelt = [data.spell(sentence, lexicon) for sentence in (*data.sentences(text), other)]
    assert spelt == ["Rain in Paris", "Mr. Smith met Ann Lee.", "It rained.", "Hi"]
    assert data.entities(text, lexicon)[1:] == [
        Entity("Smith", "PERSON", 1, titled=True),
        Entity("Ann Lee", "PERSON", 1),
    ]


@pytest.mark.parametrize(
    "text",
    ["He said 'no' and \"yes\".", "The fans' £5 (a 2% rise) cannot last.", "It — a pier — fell."],
)
def test_printing_undoes_tokenisation(text):
    lexicon, [tokens] = data.annotate([text])
    assert data.detokenize([lexicon[word] for word in tokens["word"]]) == text


def test_vocabulary_keeps_words_seen_often_enough():
    words = data.common_words(["rare", "b", "a", "top"], np.array([3, 4, 4, 9]), 4, 10)
    assert words == ["top", "a", "b"]
    ids = data.Vocabulary(words).encode(["a", "rare", Tag("PERSON_")])
    assert ids.tolist() == [FIRST_WORD + 1, UNK, FIRST_TAG]


def test_word_vectors_are_glove():
    corpus = news_corpus()
    assert corpus.vectors[corpus.lexicon.index("the"), :3] == approx([0.27204, -0.06203, -0.1884])
    table = {"Oslo": [1.0], "oslo": [2.0], "rain": [3.0], "'s": [4.0]}
    vocab = SimpleNamespace(vectors_length=1, has_vector=table.__contains__, get_vector=table.get)
    vectors = data.spacy_vectors(SimpleNamespace(vocab=vocab), ["Oslo", "Rain", "’s", "xq"])
    assert vectors.tolist() == [[1], [3], [4], [0]]
    rows = data.word_vectors(["in", "xq", "the"], corpus)
    assert not rows[:FIRST_WORD].any() and not rows[FIRST_WORD + 1].any()
    assert rows[FIRST_WORD + 2].tolist() == corpus.vectors[corpus.lexicon.index("the")].tolist()


def test_image_features_equal_torchvisions_own_preprocessing_and_resnet():
    from torchvision import transforms

    image = Image.open(news_corpus().record(0)["image"])
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = [transforms.Resize((256, 256)), transforms.CenterCrop(224), transforms.ToTensor()]
    expected = load_resnet("resnet18").cpu()(normalise(transforms.Compose(steps)(image))[None])
    features = data.image_features(data.crop(image)[None], "resnet18")
    assert features.shape == (1, 49, 512)
    assert_close(features[0, 2 * 7 + 3].float(), expected[0, :, 2, 3], atol=0.01, rtol=0.01)


def test_live_features_equal_cached_ones_until_the_crop_is_random():
    cached, indices = news_corpus(), [np.arange(4)]
    live = replace(cached, features=None)

    def images(corpus, seed=()):
        loader = data.loader_for(build(goodnews)[0], corpus)
        return next(loader(indices, crop_seed=seed)).image

    assert_close(images(live), images(cached), atol=0.02, rtol=0.01)
    assert not torch.allclose(images(live, (0, 1)), images(live, (0, 2)), atol=0.1)
    assert torch.equal(images(live, (0, 1)), images(live, (0, 1)))


def test_a_random_crop_is_any_224_pixels_of_the_256():
    x, y = np.meshgrid(np.arange(256), np.arange(256))
    image = Image.fromarray(np.stack([y, x, x], -1).astype(np.uint8))  # a pixel tells its place
    rng = np.random.default_rng(0)
    crops = [data.crop(image, rng=rng) for _ in range(200)]
    corners = {tuple(crop[0, 0, :2].tolist()) for crop in crops}
    assert {crop.shape for crop in crops} == {(224, 224, 3)} and len(corners) > 100
    assert {top for top, _ in corners} == {left for _, left in corners} == set(range(33))


def test_a_model_that_reads_pixels_gets_the_crops():
    model, _ = build(goodnews)
    model.reads_pixels = True
    [image] = one_batch(model, news_corpus(), [1]).image
    assert image.equal(data.crop(Image.open(news_corpus().photo(1)), 64).float())


def test_padding_fills_short_rows_and_gives_empty_ones_a_position():
    assert data.pad([np.array([7]), np.array([8, 9])]).tolist() == [[7, PAD], [8, 9]]
    assert data.pad([np.zeros(0, int)] * 2).tolist() == [[PAD], [PAD]]


def test_each_sample_gets_its_own_image_unless_they_are_shuffled():
    corpus = random_corpus()
    model, _ = build(goodnews, corpus, batch_size=4)
    indices = np.array([9, 2, 5, 0, 7])
    batches = list(data.eval_batches(model, corpus, indices, beam=2))
    assert [some.tolist() for some, _ in batches] == [[9, 2], [5, 0], [7]]
    images = torch.cat([batch.image for _, batch in batches])
    assert images.tolist() == corpus.features[indices].tolist()
    shuffled = one_batch(model, corpus.with_shuffled_images(indices), indices).image.tolist()
    assert sorted(shuffled) == sorted(images.tolist())
    assert all(own != other for own, other in zip(images.tolist(), shuffled, strict=True))


def test_an_epoch_has_every_sample_once_in_batches_of_similar_length():
    lengths = np.random.default_rng(0).integers(5, 31, 2000)
    batches = data.similar_batches(np.arange(2000), lengths, 8, (0, 0))
    assert sorted(np.concatenate(batches)) == list(range(2000))
    assert sum(lengths[b].max() * len(b) for b in batches) < 1.03 * lengths.sum()
    longest = [lengths[batch].max() for batch in batches[:50]]
    assert {len(batch) for batch in batches} == {8} and longest != sorted(longest, reverse=True)
    again = data.similar_batches(np.arange(2000), lengths, 8, (0, 1))
    assert len({tuple(batch) for batch in batches + again}) > 490  # another epoch, other batches


def test_records_that_share_an_article_or_a_photo_share_a_split():
    keys = [("a", "", "x"), ("b", "", "y"), ("c", "7", "x"), ("d", "7", ""), ("e", "", "")]
    assert data.article_groups(keys) == [0, 1, 0, 0, 4]
    rng = random.Random(0)
    for _ in range(50):  # a record may bridge any groups, in any order
        keys = [rng.sample("abcdefghijklmnopqrst", rng.randint(1, 3)) for _ in range(10)]
        shares_a_key = np.array([[bool(set(a) & set(b)) for a in keys] for b in keys])
        connected = np.linalg.matrix_power(shares_a_key, 10)
        assert data.article_groups(keys) == connected.argmax(1).tolist()
    splits = data.assign_splits(["00", "e8", "e9", "f4", "00", "f4"], [""] * 6)  # of 256 hashes
    assert splits == ["train", "train", "val", "test", "train", "test"]


def test_splits_are_91_to_4_to_5_and_given_ones_are_kept():
    groups = [f"{(2 * n + 1) * 2**16 // 200:04x}" for n in range(100)]  # evenly spaced hashes
    assert data.assign_splits(groups, [""] * 100) == ["train"] * 91 + ["val"] * 4 + ["test"] * 5
    for three in (groups[:3], groups[92:95], groups[-3:]):  # no split is left empty,
        assert data.assign_splits(three, [""] * 3) == ["train", "val", "test"]
    some_given = data.assign_splits(groups[:5], ["val", "test", "", "", ""])
    assert some_given[2:] == ["train"] * 3  # but none is added to needlessly
    assert data.assign_splits(["0a", "0a", "ff"], ["test", "", "train"]) == [
        "test",
        "test",
        "train",
    ]


def test_no_article_is_on_both_sides_and_no_held_out_sample_is_trained_on():
    rows = [{"caption": f"Photo {k}", "article": f"Story {n}."} for k in "ab" for n in range(4)]
    first, second = prepared(rows).samples["split"].reshape(2, 4)
    assert first.tolist() == second.tolist() and set(first) == {0, 1, 2}
    corpus = text_corpus(("A.", "a", "train"), ("A.", "b", "train"), ("A.", "a", "test"))
    assert corpus.captions(corpus.split("train")) == ["b"]


def test_visual_news_keeps_5_to_31_words_180_pixels_and_equal_numbers_from_each_source():
    kept = [n for n in range(40) if not data.sampling_problem("word " * n, None)]
    assert kept == list(range(5, 32))
    small, large = (Image.new("RGB", size) for size in [(500, 179), (180, 180)])
    assert data.sampling_problem("a " * 9, small) and not data.sampling_problem("a " * 9, large)
    assert sorted(name[0] for name in data.balance_sources([["a1", "a2"], ["b1"]], "val")) == [
        *"ab"
    ]
    many = [list(map(str, range(10_001)))]
    assert [len(data.balance_sources(many, name)) for name in ("train", "val")] == [10_001, 10_000]


def test_a_finished_caption_lists_its_names_and_has_no_stray_comma():
    lee, oslo = Entity("Ann Lee", "PERSON", 0), Entity("Oslo", "GPE", 0)
    known = [Entity("Ann", "PERSON", 0), oslo, Entity("Os", "ORG", 1)]
    template = [DATE, ",", PERSON, "in", "Oslo", ",", DATE, "."]
    result = data.finish(template, ["", ",", lee, "in", "Oslo", ",", "", "."], known, "Ref")
    assert result[:2] == ("Ann Lee in Oslo.", "DATE_, PERSON_ in Oslo, DATE_.")
    assert result.entities == [{"text": "Ann Lee", "tag": "PERSON"}, {"text": "Oslo", "tag": "GPE"}]
    assert data.before_end(tensor([[7, EOS, 8, EOS], [7, 8, 9, 9]])) == [[7], [7, 8, 9, 9]]


def test_a_raw_row_is_cleaned_and_one_that_cannot_be_used_is_counted():
    row = {"Caption": "<b>Jos&eacute;</b> [sic] waves.", "body": "<p>He [the mayor] waved.</p>"}
    corpus = prepared([row | {"title": "A wave"}, row | {"Caption": " "}])
    texts = [corpus.spelt(0, field) for field in ("caption", "article", "headline")]
    assert texts == ["José waves.", "He the mayor waved.", "A wave"]
    assert corpus.info["skipped"] == {"blank caption": 1}


@both_models
def test_the_best_epoch_is_kept_and_training_stops_when_patience_runs_out(
    paper, tmp_path, monkeypatch
):
    ciders = iter([0.1, 0.3, 0.2, 0.25, 0.9])
    monkeypatch.setattr(metrics, "cider", lambda pairs: next(ciders))
    small = dict(preset="demo", hidden=8, max_length=3, **ON_A_CPU, no_repeat_ngram=5)
    block, widths = paper.block_repeats, set()
    monkeypatch.setattr(
        paper, "block_repeats", lambda *a, **k: widths.add(k["n"]) or block(*a, **k)
    )
    training.train_run(
        paper.CAPTIONER, random_corpus(), out=tmp_path, epochs=9, patience=2, **small
    )
    assert len(json.loads((tmp_path / "history.json").read_text())) == 4
    assert widths == {5}, "validation uses the run's own decoding"
    assert len(torch.load(tmp_path / "best.pt")["progress"]["history"]) == 2


def check_training(what, paper, out, step, lengths, **settings):
    """Compare `train` with a loop in which step(model, optimizer, step, epoch) sets the learning
    rate and edits the gradients, before each update. An epoch has batches of 5, 5 and 2."""
    corpus = random_corpus()
    settings |= dict(hidden=8, min_count=1, max_length=6, batch_size=5, dropout=0.25, seed=3)
    training.train_run(paper.CAPTIONER, corpus, preset="paper", out=out, **ON_A_CPU, **settings)
    torch.manual_seed(3)
    model = paper.build(paper.Config(**settings), corpus)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=settings.get("weight_decay", 0))
    for epoch, logged in enumerate(json.loads((out / "history.json").read_text())):
        losses = []
        for n, indices in enumerate(data.similar_batches(np.arange(12), lengths, 5, (3, epoch))):
            optimizer.zero_grad()
            loss = model.train()(one_batch(model, corpus, indices)) / len(indices)
            loss.backward()
            step(model, optimizer.param_groups[0], 3 * epoch + n, epoch)
            optimizer.step()
            losses.append(loss.item())
        check(f"{what}, the loss of epoch {epoch + 1}", logged["loss"], sum(losses) / 3)
    assert epoch + 1 == settings["epochs"]
    last = torch.load(out / "last.pt")
    check(f"{what}, the weights", last["weights"], model.state_dict())
    moments = {n: state["exp_avg"] for n, state in optimizer.state_dict()["state"].items()}
    check(
        f"{what}, Adam's gradients", {n: last["optimizer"][n]["exp_avg"] for n in moments}, moments
    )
    assert len((out / "val.jsonl").read_text().splitlines()) == 4  # the validation split


@both_models
def test_a_train_size_hides_the_later_samples_from_the_vocabulary(paper):
    rows = [("Zebras graze.", "Zebras graze.", "train"), ("It rained.", "It rained.", "train")]
    corpus = text_corpus(("A test.", "A test.", "test"), *rows).with_train_size(1)
    words = paper.fit(paper.Config(min_count=1), corpus).words
    assert "graze" in words and "rained" not in words and len(corpus.split("test")) == 1
    with pytest.raises(UserError, match="has 1 training samples"):
        corpus.with_train_size(2)


@both_models
def test_nothing_is_fitted_on_validation_or_test(paper):
    train = [
        (f"Ann sailed {word}. It rained.", f"Ann sails {word}.", "train")
        for word in ("far", "home")
    ]
    one = text_corpus(("Zebras graze. They graze far.", "Zebras graze far.", "val"), *train)
    other = text_corpus(*train, ("It rained rained. Markets fell.", "Markets fell home.", "test"))
    config = paper.Config(min_count=1)
    for a, b in zip(paper.fit(config, one), paper.fit(config, other), strict=True):
        assert torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b
    assert "graze" not in paper.fit(config, one).words


# ---- GoodNews §4.1: template generation -----------------------------------------------------


def test_additive_attention_matches_its_formula():
    attention = goodnews.AdditiveAttention(5, 4)
    features, h = learnable(2, 3, 5), learnable(2, 4)
    result, beta = attention(h, attention.source(features))
    for b in range(2):
        theta = [
            attention.score.weight[0] @ torch.tanh(attention.key(f) + attention.query.weight @ h[b])
            for f in features[b]
        ]
        expected = torch.stack(theta).exp() / torch.stack(theta).exp().sum()
        mean = sum(w * f for w, f in zip(expected, features[b], strict=True))
        assert_same((result[b], beta[b]), (mean, expected), attention, features, h)


def test_additive_attention_ignores_padding():
    attention = goodnews.AdditiveAttention(5, 4)
    features, h = learnable(1, 3, 5), learnable(1, 4)
    result, beta = attention(h, attention.source(features, tensor([[True, True, False]])))
    assert beta[0, 2] == 0
    unpadded = attention(h, attention.source(features[:, :2]))
    assert_same((result, beta[:, :2]), unpadded, features, h)
    result, beta = attention(h, attention.source(features[:, :1]))  # one sample, of one sentence
    assert_close((result, beta), (features[:, 0], torch.ones(1, 1)))


def test_sentence_attention_sums_to_one_over_an_articles_own_sentences():
    model, batch = build(goodnews)
    _, beta = model.attention(batch, [["in"] * 3] * 6)
    assert not batch.mask.all()
    assert_close((beta * batch.mask[:, None]).sum(-1), torch.ones(6, 4))
    assert (beta * ~batch.mask[:, None]).sum() == 0


def test_lstm_step_equals_pytorchs_cell():
    cell, x, h, c = nn.LSTMCell(3, 7), learnable(2, 3), learnable(2, 7), learnable(2, 7)
    gates = F.linear(x, cell.weight_ih, cell.bias_ih) + F.linear(h, cell.weight_hh, cell.bias_hh)
    assert_same(goodnews.lstm_step(gates, c), cell(x, (h, c)), x, h, c)
    assert_close(goodnews.lstm_step(gates[:1], c[:1]), cell(x[:1], (h[:1], c[:1])))  # one sample


def goodnews_by_hand(model, I_f, A_f, words):
    """For each of these words: the next word's probabilities, α and β."""

    def attend(layer, h, rows):
        W_f, b, W_h, v = layer.key.weight, layer.key.bias, layer.query.weight, layer.score.weight[0]
        shares = softmax(torch.stack([v @ (W_f @ f + b + W_h @ h).tanh() for f in rows]))  # Eq. 7
        return sum(share * f for share, f in zip(shares, rows, strict=True)), shares  # Eq. 6

    H = model.config.hidden
    cell = nn.LSTMCell(H, H)  # PyTorch's, which is given the model's weights below
    state = torch.zeros(2 * H) if I_f is None else model.initial_state(sum(I_f) / len(I_f))
    h, c = state[:H], state[H:]
    for word in words:
        I_t, alpha = (tensor([]), None) if I_f is None else attend(model.image_attention, h, I_f)
        A_t, beta = (tensor([]), None) if A_f is None else attend(model.sentence_attention, h, A_f)
        W_x, W_rest = model.word_gates.weight, model.context_gates.weight
        weights = dict(weight_ih=torch.cat([W_x, W_rest[:, :-H]], 1), weight_hh=W_rest[:, -H:])
        weights |= dict(bias_ih=model.word_gates.bias, bias_hh=torch.zeros(4 * H))
        inputs = torch.cat([model.embedding.weight[word], I_t, A_t])  # Eq. 1
        h, c = torch.func.functional_call(cell, weights, (inputs, (h, c)))
        yield softmax(model.output(h * (1 - model.config.dropout * model.training))), alpha, beta


def goodnews_sample(batch, b):
    """I_f, A_f and the caption of a batch's sample, without padding."""
    I_f = None if batch.image is None else batch.image[b]
    A_f = None if batch.sentences is None else batch.sentences[b][batch.mask[b]]
    return I_f, A_f, [word for word in batch.caption[b].tolist() if word != PAD]


GOODNEWS_VARIANTS = [{}, {"encoding": "none"}, {"image": False}, {"templates": False}]


@pytest.mark.parametrize("variant", GOODNEWS_VARIANTS, ids=str)
def test_goodnews_loss_attention_and_decoding_by_hand(variant, fixed_dropout, monkeypatch):
    model, batch = build(goodnews, random_corpus(), hidden=8, max_length=6, dropout=0.25, **variant)
    assert (batch.image is None) == ("image" in variant)
    samples = [goodnews_sample(batch, b) for b in range(6)]
    with_random_weights(model).train()
    loss = 0
    for I_f, A_f, words in samples:
        steps = goodnews_by_hand(model, I_f, A_f, words[:-1])
        loss -= sum(P[target].log() for (P, _, _), target in zip(steps, words[1:], strict=True))
    check_loss("Eq. 1, the loss", model, batch, loss)

    model.eval()
    banned = [] if model.config.templates else data.TAG_IDS
    in_decoding = decode_along(goodnews, model, batch, monkeypatch)
    attention = model.attention(batch, [model.vocabulary.decode(w[1:-1]) for *_, w in samples])
    for b, (I_f, A_f, words) in enumerate(samples):
        for t, (P, *by_hand) in enumerate(goodnews_by_hand(model, I_f, A_f, words[:-1])):
            if t < 6:
                check("Eq. 1 in decoding", in_decoding[b, t], without(banned, P))
            for name, ours, weights in zip(["α", "β"], attention, by_hand, strict=True):
                if weights is not None:
                    check(f"Eq. 2 and 7, {name}_t", ours[b, t, : len(weights)], weights)
                    assert not ours[b, len(words) - 1 :].any(), "there is none past the end"


def test_without_an_encoding_the_article_is_not_read():
    model, batch = build(goodnews, encoding="none")
    assert batch.sentences is None and model.sentence_attention is None
    assert model(batch) != model(batch._replace(image=batch.image.flip(0)))


def test_without_templates_names_are_words_and_no_tag_is_written():
    model, _ = build(goodnews, templates=False)
    assert "Monday" in model.fitted.words and "Monday" not in build(goodnews)[0].fitted.words
    model.output.bias.data[FIRST_TAG:FIRST_WORD] = 50
    assert "_" not in goodnews.predict(model, news_corpus(), np.arange(1))[0].template


# ---- GoodNews §4.2: article encoding --------------------------------------------------------


def test_average_and_sif_match_a_worked_example():
    vectors, tf = tensor([[2.0, 0.0], [0.0, 8.0]]), tensor([0.001, 0.003])
    assert goodnews.average(vectors).tolist() == [1, 4]
    assert_close(goodnews.sif_weight(tf), tensor([0.5, 0.25]))
    assert_close(goodnews.weighted_average(vectors, tf), tensor([0.5, 1.0]))
    three = tensor([[6.0, 6.0], [0.0, 12.0], [3.0, 0.0]])  # with weights of 1/2, 1/4 and 1
    assert_close(goodnews.weighted_average(three, tensor([1.0, 3.0, 0.0]), a=1), tensor([2.0, 2.0]))
    unseen = goodnews.weighted_average(tensor([[2.0, 4.0]]), tensor([0.0]))  # one word, with no tf
    assert_close(unseen, tensor([2.0, 4.0]))
    vectors, tf = learnable(3, 2), torch.rand(3, requires_grad=True)
    expected = sum(w / (1 + share) for w, share in zip(vectors, tf, strict=True)) / 3
    assert_same(goodnews.weighted_average(vectors, tf, a=1), expected, vectors, tf)


@pytest.mark.parametrize("encoding", ["avg", "wavg"])
def test_an_article_has_a_row_for_each_sentence(encoding):
    text = np.concatenate([marked("a", "b", "a")[0], marked("a", "b")[0][1:]])
    text["sentence"][3] = True  # "a b a", then "b"
    glove, tf = tensor([[3.0, 0.0], [0.0, 12.0]]), tensor([0.001, 0.003])
    expected = {"avg": [[2.0, 4.0], [0.0, 12.0]], "wavg": [[1.0, 1.0], [0.0, 3.0]]}[encoding]
    assert_close(
        goodnews.encode_text(text, glove, tf, goodnews.Config(encoding=encoding)), tensor(expected)
    )


def test_tf_is_the_relative_frequency_with_each_article_counted_once():
    corpus = text_corpus(
        ("rain rain sun", "a", "train"), ("rain rain sun", "b", "train"), ("snow", "c", "train")
    )
    assert goodnews.fit(goodnews.Config(), corpus).tf == {"rain": 0.5, "sun": 0.25, "snow": 0.25}


def test_tf_ignores_case_as_the_vectors_do():
    corpus = text_corpus(("The cat saw the dog", "a", "train"), ("THE Cat ran", "b", "test"))
    model, _ = build(goodnews, corpus)
    assert model.fitted.tf == {"the": 0.4, "cat": 0.2, "saw": 0.2, "dog": 0.2}
    tf = dict(zip(corpus.lexicon, model.collate(corpus).tf.tolist(), strict=True))
    assert [tf["the"], tf["The"], tf["THE"], tf["Cat"]] == approx([0.4, 0.4, 0.4, 0.2])
    assert tf["ran"] == 0  # no training article has it, so its weight is 1


def test_first_component_is_the_first_singular_vector():
    A = torch.randn(40, 6) + 2
    assert abs(goodnews.first_component(A.T @ A) @ torch.linalg.svd(A).Vh[0]) == approx(1)


def test_removing_the_first_component_matches_a_worked_example():
    result = goodnews.remove_first_component(tensor([[5.0, 0.0], [3.0, 4.0]]), tensor([0.6, 0.8]))
    assert_close(result, tensor([[3.2, -2.4], [0.0, 0.0]]))
    assert_close(goodnews.remove_first_component(tensor([5.0, 0.0]), tensor([0.6, 0.8])), result[0])
    for rows in (torch.zeros(1, 2), torch.zeros(0, 2)):  # no known word, and no sentence
        assert goodnews.remove_first_component(rows, tensor([0.6, 0.8])).equal(rows)
    A, u = learnable(4, 3), learnable(3)
    assert_same(goodnews.remove_first_component(A, u), A @ (torch.eye(3) - u.outer(u)), A, u)


@pytest.mark.parametrize(
    "variant",
    [{"encoding": "avg"}, {"encoding": "wavg"}, {}, {"rescale": False}, {"templates": False}],
    ids=str,
)
def test_goodnews_vocabulary_and_batches_by_hand(variant):
    corpus = random_corpus()
    limits = dict(sentences=4, max_length=5, sif_a=0.02, min_count=2, max_words=12)
    model, _ = build(goodnews, corpus, **limits, **variant)
    config = model.config

    def sentences(index):
        by_number = itertools.groupby(pieces(corpus, index, "article"), lambda one: one.sentence)
        return [[word for one in some for word in one.words] for _, some in by_number]

    def template(index):
        parts = pieces(corpus, index, "caption")
        return [w for p in parts for w in ([p.tag] if p.tag and config.templates else p.words)]

    counted = [word for i in range(12) for word in template(i) if not isinstance(word, Tag)]
    assert model.fitted.words == commonest(counted, 2, 12), "§4.4, the vocabulary"
    larger = goodnews.fit(replace(config, max_words=99), corpus)
    assert larger.words == commonest(counted, 2, 99), "§4.4, the vocabulary"
    counts = Counter(word.lower() for i in range(12) for words in sentences(i) for word in words)

    def row(words):  # Eq. 3 and 4
        tf = [counts[word.lower()] / counts.total() for word in words]
        p = [1 if config.encoding == "avg" else 0.02 / (0.02 + share) for share in tf]
        w = [tensor(corpus.vectors[corpus.lexicon.index(word)]) for word in words]
        return sum(p_i * w_i for p_i, w_i in zip(p, w, strict=True)) / len(words)

    articles = [torch.stack([row(words) for words in sentences(i)]) for i in range(16)]
    if config.encoding == "tbb":  # Eq. 5
        u = torch.linalg.svd(torch.cat(articles[:12])).Vh[0]
        articles = [A - A @ u.outer(u) for A in articles]
    deviation = torch.cat(articles[:12]).std(correction=0) if config.rescale else 1
    batch = one_batch(model, corpus, range(16))
    assert not batch.mask.all() and max(map(len, articles)) > 5
    for b, A in enumerate(articles):
        _, A_f, caption = goodnews_sample(batch, b)
        A = torch.vstack([A[:3], A[3:].mean(0)]) if len(A) > 4 else A
        check("Eq. 3 to 6 and §4.4's limit of rows, A_f", A_f, A / deviation)
        assert caption == [BOS, *ids_of(model, template(b)[:5]), EOS], "§4, the template"


def test_the_encoding_is_fitted_on_every_article_of_a_larger_corpus():
    corpus = random_corpus()
    corpus.samples = np.resize(corpus.samples[:1], 300)
    corpus.samples["article"] = np.arange(300)[:, None] + [0, 4]
    corpus.tokens["sentence"] = True
    model, _ = build(goodnews, corpus, encoding="wavg", rescale=False, image=False)
    counts = Counter(w for i in range(300) for w in corpus.spelt(i, "article").lower().split())
    assert model.fitted.tf == approx({word: count / 1200 for word, count in counts.items()})
    A = one_batch(model, corpus, range(300)).sentences.flatten(0, 1)
    fitted, u = goodnews.fit(goodnews.Config(), corpus), torch.linalg.svd(A).Vh[0]
    check("Eq. 5, u", fitted.component.outer(fitted.component), u.outer(u))
    check("The scale", fitted.scale, 1 / (A - A @ u.outer(u)).std(correction=0).item())


def test_row_55_is_the_mean_of_the_rest():
    sentences = learnable(60, 4)
    limited = goodnews.limit_sentences(sentences)
    assert limited.shape == (55, 4) and torch.equal(limited[:54], sentences[:54])
    expected = torch.vstack([sentences[:54], sum(sentences[54:]) / 6])
    assert_same(limited, expected, sentences)
    assert_same(goodnews.limit_sentences(sentences[:3]), sentences[:3], sentences)
    assert torch.equal(goodnews.limit_sentences(sentences[:55]), sentences[:55])
    assert torch.equal(goodnews.limit_sentences(sentences[:1]), sentences[:1])
    assert_close(goodnews.limit_sentences(sentences, rows=1), sentences.mean(0)[None])
    assert_close(goodnews.limit_sentences(sentences[:3], rows=2)[1], sentences[1:3].mean(0))


# ---- GoodNews §4.3: insertion ---------------------------------------------------------------

PERSON, GPE, DATE = Tag("PERSON_"), Tag("GPE_"), Tag("DATE_")
ANN, ROME, BO, CY = (
    Entity("Ann", "PERSON", 0),
    Entity("Rome", "GPE", 0),
    Entity("Bo", "PERSON", 1),
    Entity("Cy", "PERSON", 1),
)
ENTITIES = [ANN, ROME, BO, CY]


def test_attention_insertion_follows_beta_at_the_step_that_wrote_the_tag():
    beta = tensor([[0.4, 0.6], [1.0, 0.0], [0.7, 0.3]])
    scores = goodnews.attention_scores(beta, ENTITIES)
    assert goodnews.insert([PERSON, "met", PERSON], ENTITIES, scores) == [BO, "met", ANN]
    scores = goodnews.attention_scores(beta, ENTITIES, mean=True)  # 0.7 and 0.3
    assert goodnews.insert([PERSON, "met", PERSON], ENTITIES, scores) == [ANN, "met", BO]


def test_insertion_goes_in_order_then_to_the_next_sentence_and_repeats_only_at_last():
    template = [PERSON, PERSON, PERSON, PERSON, GPE, DATE]
    scores = tensor([[0.1, 0.1, 0.9, 0.9]]).expand(6, -1)
    assert goodnews.insert(template, ENTITIES, scores) == [BO, CY, ANN, BO, ROME, ""]
    twice = [ANN, ANN._replace(sentence=1), BO._replace(sentence=2)]  # one name, in two sentences
    names = goodnews.insert([PERSON, PERSON], twice, tensor([3.0, 2.0, 1.0]))
    assert [entity.text for entity in names] == [ANN.text, BO.text]


def test_insertion_takes_an_article_with_no_entity_and_an_empty_template():
    for mean in (False, True):
        scores = goodnews.attention_scores(torch.rand(2, 3), [], mean)
        assert scores.shape == (2, 0) and goodnews.insert([PERSON, "wins"], [], scores) == [
            "",
            "wins",
        ]
        scores = goodnews.attention_scores(torch.rand(0, 3), ENTITIES, mean)
        assert goodnews.insert([], ENTITIES, scores) == []


def test_entities_past_the_last_row_share_its_attention():
    late = [ANN, Entity("Di", "PERSON", 70)]
    assert goodnews.attention_scores(torch.arange(55.0)[None], late).tolist() == [[0, 54]]


def test_context_insertion_ranks_by_cosine_not_by_length():
    template, sentences = tensor([[0.0, 0.0], [3.0, 4.0]]), tensor([[100.0, 0.0], [0.0, 1.0]])
    assert_close(goodnews.context_scores(template, sentences, [ANN, BO]), tensor([0.6, 0.8]))


def test_random_insertion_picks_every_entity_of_the_tag_and_no_other():
    draws = (goodnews.random_scores(ENTITIES, random.Random(seed)) for seed in range(50))
    assert {goodnews.insert([PERSON], ENTITIES, scores)[0] for scores in draws} == {ANN, BO, CY}


@pytest.mark.parametrize("gold", [False, True])
@pytest.mark.parametrize("insertion", ["auto", "att", "att-mean", "ctx"])
def test_goodnews_insertion_by_hand(insertion, gold, monkeypatch):
    corpus = random_corpus()
    model, _ = build(goodnews, corpus, hidden=8, max_length=6, sentences=5, batch_size=5)
    with_random_weights(model).output.bias.data[FIRST_TAG : FIRST_TAG + 2] += 3
    how = goodnews.Decoding(insertion, gold, tidy_names=False, close_holes=False)
    batch = one_batch(model, corpus, range(16))
    fill, given = goodnews.fill, []  # the β that each sample's insertion is given
    monkeypatch.setattr(goodnews, "fill", lambda *a: given.append(a[4]) or fill(*a))

    def mean_vector(words):
        known = [corpus.vectors[corpus.lexicon.index(w)] for w in words if not isinstance(w, Tag)]
        return sum(known, np.zeros(20)) / max(1, len(known))

    for b, result in enumerate(goodnews.predict(model.train(), corpus, np.arange(16), how)):
        template = [one.tag or one.words[0] for one in pieces(corpus, b, "caption")]
        if not gold:
            template = model.vocabulary.decode(model.generate(batch, no_repeat_ngram=2)[b])
        assert result.words == template and result.reference == corpus.record(b)["caption"]
        I_f, A_f, _ = goodnews_sample(batch, b)
        steps = goodnews_by_hand(model, I_f, A_f, [BOS, *ids_of(model, template)][:-1])
        betas = [beta for _, _, beta in steps]
        for t, beta in enumerate(betas if insertion != "ctx" else []):
            check("§4.3, the β_t of the template's own words", given[b][t, : len(beta)], beta)
        article = pieces(corpus, b, "article")

        def rank(name, t, article=article, template=template, betas=betas):
            if insertion == "ctx":
                words = [w for one in article if one.sentence == name.sentence for w in one.words]
                sentence, caption = mean_vector(words), mean_vector(template)
                return sentence @ caption / np.linalg.norm(sentence)
            return (sum(betas) if insertion == "att-mean" else betas[t])[min(name.sentence, 4)]

        filled = []
        for t, word in enumerate(template):
            names = sorted((one for one in article if one.tag == word), key=lambda n: -rank(n, t))
            names = [" ".join(name.words) for name in names]
            earlier = [f for f, w in zip(filled, template, strict=False) if isinstance(w, Tag)]
            choices = [name for name in names if name not in earlier] + names + [""]
            filled.append(choices[0] if isinstance(word, Tag) else word)
        assert result.caption == " ".join(filter(None, filled)), f"§4.3, {insertion}"


def test_random_insertion_differs_between_samples_and_seeds_but_not_between_calls():
    corpus, how = random_corpus(), goodnews.Decoding("rand", gold_templates=True)
    corpus.samples["article"] = corpus.samples["article"][0]
    corpus.samples["caption"] = corpus.samples["caption"][0]
    results = [
        goodnews.predict(build(goodnews, corpus, seed=seed)[0], corpus, np.arange(9), how)
        for seed in (0, 0, 1)
    ]
    assert results[0] == results[1] != results[2] and len({r.caption for r in results[0]}) > 2


def test_a_model_that_reads_no_article_inserts_by_context():
    corpus = random_corpus()
    model, _ = build(goodnews, corpus, encoding="none")
    auto, ctx = (goodnews.Decoding(name, gold_templates=True) for name in ("auto", "ctx"))
    predict = partial(goodnews.predict, model, corpus, np.arange(6))
    assert predict(auto) == predict(ctx)
    with pytest.raises(UserError, match="no attention over sentences"):
        predict(goodnews.Decoding("att"))


def test_gold_templates_and_no_insertion_give_back_the_references_template():
    model, _ = build(goodnews)
    [result] = goodnews.predict(model, news_corpus(), np.arange(1), goodnews.Decoding("none", True))
    assert result.caption == result.reference and "PERSON_" in result.caption


def test_a_model_without_templates_cannot_be_given_the_reference():
    model, _ = build(goodnews, templates=False)
    with pytest.raises(UserError, match="writes no templates"):
        goodnews.predict(model, news_corpus(), np.arange(1), goodnews.Decoding(gold_templates=True))


def test_learning_rate_falls_by_a_fifth_every_8_epochs_after_the_10th():
    rates = [goodnews.learning_rate(goodnews.Config(), epoch) for epoch in (0, 17, 18, 25, 26)]
    assert rates == approx([0.002, 0.002, 0.0016, 0.0016, 0.00128])


def test_goodnews_training_by_hand(tmp_path, fixed_dropout):
    def step(model, group, _, epoch):
        group["lr"] = [0.01, 0.01, 0.01, 0.005][epoch]

    schedule = dict(learning_rate=0.01, decay=0.5, decay_after=1, decay_every=2, epochs=4)
    lengths = random_corpus().lengths("caption").clip(max=6)
    check_training("§4.4, training", goodnews, tmp_path, step, lengths, **schedule)


def test_goodnews_defaults_are_those_of_the_paper_and_its_code():
    config = goodnews.PRESETS["paper"]
    assert (config.sif_a, config.sentences, config.max_length, config.min_count) == (
        1e-3,
        55,
        31,
        4,
    )
    assert (config.hidden, config.dropout, config.batch_size, config.epochs) == (512, 0.2, 32, 150)
    assert config.encoding == "tbb" and config.templates and config.rescale and config.image


# ---- Visual News §4.2: the text encoder -----------------------------------------------------

VN = visualnews.Config(hidden=8, heads=2, feed_forward=8, dropout=0)


def test_embedding_adds_the_lstm_of_the_positions():
    embedding, tokens = visualnews.Embedding(VN, 30, 5), tensor([[7, 9, 7]])
    cell = nn.LSTMCell(8, 8)
    cell.load_state_dict({k.removesuffix("_l0"): v for k, v in embedding.lstm.state_dict().items()})
    result, state = embedding(tokens, embedding.positions(3)), None
    for i in range(3):
        state = cell(embedding.position.weight[i], state)
        assert_close(result[0, i], embedding.word.weight[tokens[0, i]] + state[0])
    plain = visualnews.Embedding(replace(VN, position_lstm=False), 30, 5)
    assert torch.equal(plain.positions(3), plain.position.weight[:3])


@pytest.mark.parametrize("mask", [None, torch.ones(3, 5).tril(2) > 0, torch.arange(5) < 2])
def test_attention_equals_pytorchs_own_with_any_mask(mask):
    q, k, v = learnable(2, 4, 3, 6), learnable(2, 4, 5, 6), learnable(2, 4, 5, 6)
    result, weights = visualnews.attention(q, visualnews.KeysValues(k, v, mask))
    wide = None if mask is None else mask.expand(3, 5)
    expected = F.scaled_dot_product_attention(q, k, v, wide)
    assert_same((result, weights @ v), (expected, expected), q, k, v)
    q, k, v = q[:1, :1, :1], k[:1, :1, :1], v[:1, :1, :1]  # one of everything, as in an empty text
    assert_close(
        visualnews.attention(q, visualnews.KeysValues(k, v, None)), (v, torch.ones(1, 1, 1, 1))
    )


def test_multi_head_attention_equals_pytorchs_own():
    ours, theirs = visualnews.MultiHead(8, 2, 8), nn.MultiheadAttention(8, 2, batch_first=True)
    theirs.in_proj_weight.data = torch.cat([ours.query.weight, ours.key.weight, ours.value.weight])
    theirs.in_proj_bias.data = torch.cat([ours.query.bias, torch.zeros(8), ours.value.bias])
    theirs.out_proj.load_state_dict(ours.out.state_dict())
    q, x, mask = learnable(2, 3, 8), learnable(2, 5, 8), torch.arange(5) < tensor([[5], [2]])
    result, weights = ours(q, ours.source(x, mask[:, None, None]), weigh=True)
    expected, expected_weights = theirs(q, x, x, key_padding_mask=~mask)
    assert_same((result, weights), (expected, expected_weights), q, x)


def test_aoa_gates_the_information_vector():
    aoa, q = visualnews.AoA(8, 2), learnable(2, 3, 8)
    source = aoa.source(torch.randn(2, 4, 8))
    v, weights = aoa.attention(q, source, weigh=True)
    both = torch.cat([v[1, 2], q[1, 2]])
    gate = 1 / (1 + torch.exp(-(aoa.gate.weight @ both + aoa.gate.bias)))
    expected = gate * (aoa.information.weight @ both + aoa.information.bias)
    assert_same(aoa(q, source)[0][1, 2], expected, aoa, q)
    passed_on = aoa(q, source, weigh=True)[1]
    assert passed_on is not None and passed_on.requires_grad, "the pointer learns from the weights"
    assert_same(passed_on, weights, aoa, q)
    assert aoa(q[:1, :1], aoa.source(q[:1, :1]))[0].shape == (1, 1, 8)  # one sample, of one token


def test_visual_gate_comes_from_the_mean_of_the_real_tokens():
    layer, w = visualnews.VisualSelective(8, 2, 6), learnable(2, 3, 8)
    image = layer.aoa.source(torch.randn(2, 4, 6))
    means = torch.stack([w[0, :2].mean(0), w[1].mean(0)])[:, None]
    g = torch.tanh(layer.gate(layer.aoa(means, image)[0]))
    assert_same(layer(w, torch.arange(3) < tensor([[2], [3]]), image), w * g, layer, w)
    one = w[:1, :1], tensor([[True]]), layer.aoa.source(torch.randn(1, 4, 6))  # an empty text's
    assert layer(*one).shape == (1, 1, 8)


def test_feed_forward_has_a_relu_a_residual_and_a_norm():
    layer, x = visualnews.FeedForward(VN), torch.randn(8)
    y = x + layer.ffn[2](layer.ffn[0](x).clamp(min=0))
    assert_close(layer(x), (y - y.mean()) / (y.var(correction=0) + 1e-5).sqrt())


@pytest.mark.parametrize("gated", [True, False])
def test_the_encoder_depends_on_the_image_only_through_the_visual_gate(gated):
    model, batch = build(visualnews, visual_selective=gated)
    texts = batch.article, batch.entities
    for a, b in zip(
        model.encoder(texts, batch.image), model.encoder(texts, batch.image.flip(0)), strict=True
    ):
        assert torch.allclose(a, b, atol=1e-4) != gated


def test_one_encoder_serves_the_article_and_the_entities():
    model, batch = build(visualnews)
    assert_close(*model.encoder((batch.entities, batch.entities), batch.image))


def test_entity_set_has_each_entity_once_in_order_of_first_mention():
    text, lexicon = marked(
        ("GPE", "Rome"), "saw", ("PERSON", "Ann", "Lee"), ("GPE", "Rome"), ("PERSON", "Lee")
    )
    assert [lexicon[i] for i in data.entity_set(text, text["word"])] == [
        "Rome",
        "Ann",
        "Lee",
        "Lee",
    ]


def test_the_article_is_cut_but_its_entity_set_is_not():
    model, whole = build(visualnews)
    model.config = replace(model.config, article_length=2)
    cut = one_batch(model, news_corpus(), range(6))
    assert torch.equal(cut.article, whole.article[:, :2])
    assert torch.equal(cut.entities, whole.entities)


# ---- Visual News §4.3: the decoder and the pointer ------------------------------------------


def decoded(model, batch, tokens):
    memory = model.encode(batch)
    return model.decode(
        model.embedding(tokens, model.embedding.positions(tokens.shape[1])), memory
    ), memory


def visualnews_by_hand(model, article, entities, V, words, seen=None):
    """P* after each of these words, and the switches (1 - p - q, p, q). `seen` collects each
    layer's outputs under the layer's name."""
    config, seen = model.config, {} if seen is None else seen
    keep = 1 - config.dropout * model.training

    def norm(layer, x):
        return (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt() * layer.weight + layer.bias

    def ffn(layer, x):  # Eq. 7 and 14
        return norm(layer.norm, x + keep * layer.ffn[2](layer.ffn[0](x).clamp(min=0)))

    def embed(layer, ids):  # Eq. 1 and 2
        p = layer.position.weight[: len(ids)]
        return keep * (layer.word.weight[ids] + (layer.lstm(p)[0] if config.position_lstm else p))

    def aoa(layer, q, rows):  # Eq. 3, and the heads' mean weights
        inner, d = layer.attention, config.hidden // config.heads
        query, K, values = inner.query(q), inner.key(rows), inner.value(rows)
        heads = [slice(first, first + d) for first in range(0, config.hidden, d)]
        shares = [softmax(K[:, head] @ query[head] / d**0.5) for head in heads]
        v = inner.out(torch.cat([a @ values[:, h] for a, h in zip(shares, heads, strict=True)]))
        openness = 1 / (1 + torch.exp(-layer.gate(torch.cat([v, q]))))
        return openness * layer.information(torch.cat([v, q])), sum(shares) / config.heads

    def encode(ids):
        w = embed(model.encoder.embedding, ids)
        for layer in model.encoder.layers:
            w = torch.stack([norm(layer.norm, w_i + keep * aoa(layer.aoa, w_i, w)[0]) for w_i in w])
            if config.visual_selective and V is not None:  # Eq. 4 to 6
                selective = layer.visual_selective
                w = w * torch.tanh(selective.gate(aoa(selective.aoa, sum(w) / len(w), V)[0]))
            w = torch.stack([ffn(layer.feed_forward, w_i) for w_i in w])
        return w

    texts = [article, entities] if config.entity_guide else [article]
    seen["A and E"] = [encode(ids) if ids else None for ids in texts]
    sources = seen["A and E"] + ([] if V is None else [model.resize_image(V)])
    X = embedded = embed(model.embedding, words)
    for layer in model.layers:
        outputs, reads = [], []
        for t, x in enumerate(X):
            x_a = norm(layer.masked_norm, x + keep * aoa(layer.masked, x, X[: t + 1])[0])  # Eq. 8
            pairs = zip(layer.multi_modal, sources, strict=True)  # Eq. 9 to 11
            reads.append([(0 * x, None) if S is None else aoa(one, x_a, S) for one, S in pairs])
            C = sum(vector for vector, _ in reads[t])  # Eq. 12
            outputs.append(ffn(layer.feed_forward, norm(layer.context_norm, x_a + keep * C)))
        X = seen["x*"] = torch.stack(outputs)
    for x_t, x_star, read in zip(embedded, X, reads, strict=True):
        terms, odds = [softmax(model.output(x_star))], [tensor(1.0)]  # Eq. 15
        for n, ids in enumerate(texts if config.pointer else []):
            image = [] if V is None else [read[-1][0]]
            logit = model.switches[n](torch.cat([x_t, read[n][0], *image]))[0]  # Eq. 16 and 17
            odds.append(logit.exp() * bool(ids))
            places = torch.eye(len(terms[0]))[ids]
            terms.append(read[n][1] @ places if ids else 0 * terms[0])
        shares = torch.stack(odds) / sum(odds)
        yield shares @ torch.stack(terms), shares, terms  # Eq. 18


def visualnews_sample(batch, b):
    """The article, the entity set, V and the caption of a batch's sample, without padding."""
    texts = batch.article, batch.entities, batch.caption
    article, entities, caption = ([i for i in text[b].tolist() if i != PAD] for text in texts)
    return article, entities, None if batch.image is None else batch.image[b], caption


ABLATIONS = [
    {},
    *({name: False} for name in "entity_guide pointer visual_selective position_lstm".split()),
    {"image": False, "entity_tags": False},
]
SMALL = dict(hidden=8, heads=2, feed_forward=12, encoder_layers=2, decoder_layers=2, dropout=0.25)
SMALL |= dict(article_length=9, entity_length=5, max_length=4, max_words=30)


def small_visualnews(**changes):
    """A model with random weights, and a batch of three samples. The last has no entities."""
    model, _ = build(visualnews, random_corpus(), **SMALL | changes)
    batch = one_batch(model, random_corpus(), range(3))
    batch.article[1, 6:] = batch.entities[1, 3:] = batch.entities[2] = PAD
    batch.caption[0, 3:] = tensor([EOS, PAD, PAD])
    return with_random_weights(model), batch


@pytest.mark.parametrize("ablation", ABLATIONS, ids=str)
def test_visualnews_loss_by_hand(ablation, fixed_dropout):
    model, batch = small_visualnews(**ablation)
    assert (batch.image is None) == ("image" in ablation)
    assert len(model.encoder.layers) == len(model.layers) == 2
    assert model.layers[0].feed_forward.ffn[0].out_features == 12
    memory = model.train().encode(batch)
    encoded = model.encoder(memory.tokens, batch.image)
    out = model.follow(batch.caption[:, :-1], memory)
    ours, loss = model.probabilities(out, memory), 0
    for b in range(3):
        *inputs, words = visualnews_sample(batch, b)
        steps = list(visualnews_by_hand(model, *inputs, words[:-1], seen := {}))
        for text, by_hand in zip(encoded, seen["A and E"], strict=True):
            if by_hand is not None:
                check("Eq. 1 to 7, the encoder", text[b, : len(by_hand)], by_hand)
        check("Eq. 8 to 14, the decoder", out.x[b, : len(steps)], seen["x*"])
        for t, (P_star, switches, _) in enumerate(steps):
            if model.config.pointer:
                check("Eq. 16 and 17, the switches", out.switches[b, t], switches)
            check("Eq. 15 and 18, P*", ours[b, t], P_star)
            loss -= P_star[words[t + 1]].log()
    check_loss("Eq. 19, the loss", model, batch, loss)


@pytest.mark.parametrize("tags, copy_bias", [(True, 0.0), (True, 1.5), (False, 0.0)])
@torch.no_grad()
def test_visualnews_decoding_by_hand(tags, copy_bias, monkeypatch):
    model, batch = small_visualnews(entity_tags=tags, encoder_layers=1)
    ours = decode_along(visualnews, model, batch, monkeypatch, copy_bias=copy_bias)
    for b in range(3):
        *inputs, words = visualnews_sample(batch, b)
        for t, (_, shares, terms) in enumerate(visualnews_by_hand(model, *inputs, words[:-1][:4])):
            odds = shares * tensor([0, copy_bias, copy_bias]).exp()
            P_star = without([] if tags else data.TAG_IDS, odds / odds.sum() @ torch.stack(terms))
            check("Eq. 18 in decoding, with the cache", ours[b, t], P_star)


@pytest.mark.parametrize("tags, headline", [(True, 0), (False, 0), (True, 2)])
def test_visualnews_vocabulary_and_batches_by_hand(tags, headline):
    corpus = random_corpus()
    limits = dict(article_length=20, entity_length=9, max_length=7, min_count=3, max_words=25)
    model, _ = build(visualnews, corpus, entity_tags=tags, headline_length=headline, **limits)

    def first(count, index, field):
        """The pieces within the first `count` tokens."""
        parts = pieces(corpus, index, field)
        starts = itertools.accumulate([0, *(len(part.words) for part in parts)])
        for part, start in zip(parts, starts, strict=False):
            part.words = part.words[: max(0, count - start)]
        return [part for part in parts if part.words]

    def as_ids(part):  # §4.4
        ids = ids_of(model, part.words)
        return ids_of(model, [part.tag]) if tags and part.tag and UNK in ids else ids

    texts = [pieces(corpus, i, "caption") + first(20, i, "article") for i in range(12)]
    counted = [word for text in texts for part in text for word in part.words]
    assert model.fitted.words == commonest(counted, 3, 25), "the vocabulary"
    larger = visualnews.fit(replace(model.config, max_words=99), corpus)
    assert larger.words == commonest(counted, 3, 99), "the vocabulary"
    batch = one_batch(model, corpus, range(16))
    for b in range(16):
        article, entities, _, caption = visualnews_sample(batch, b)
        text = first(headline, b, "headline") + pieces(corpus, b, "article")
        places = [(as_ids(part) + [None] * 9)[: len(part.words)] for part in text]
        assert article == [i for i in sum(places, [])[:20] if i], "§4.2, the article"
        names = {}
        for part in text:
            names.setdefault(tuple(part.words), as_ids(part)) if part.tag else None
        assert entities == sum(names.values(), [])[:9], "§4.2, the entity set"
        target = sum(map(as_ids, pieces(corpus, b, "caption")), [])
        assert caption == [BOS, *target[:7], EOS], "§4.4, the caption"


def test_no_position_sees_the_future():
    model, batch = build(visualnews, decoder_layers=2)
    changed = batch.caption.clone()
    changed[:, 4:] = FIRST_WORD
    a, b = decoded(model, batch, batch.caption)[0], decoded(model, batch, changed)[0]
    assert_close((a.x[:, :4], a.switches[:, :4]), (b.x[:, :4], b.switches[:, :4]))
    assert not torch.allclose(a.x[:, 4:], b.x[:, 4:])


def test_pointer_mixture_matches_a_worked_example():
    P, switches = tensor([[0.5, 0.25, 0.25]]), tensor([[0.2, 0.5, 0.3]])
    weights, tokens = (
        [tensor([[0.1, 0.6, 0.3]]), tensor([[1.0]])],
        [tensor([[1, 2, 1]]), tensor([[2]])],
    )
    expected = tensor([0.2 * 0.5, 0.2 * 0.25 + 0.5 * 0.4, 0.2 * 0.25 + 0.5 * 0.6 + 0.3])
    assert_close(visualnews.mixture(P, switches, weights, tokens)[0], expected)


def test_pointer_mixes_every_step_at_once():
    logits, scores, places = learnable(2, 3, 2), learnable(2, 3, 9), learnable(2, 3, 9)
    filled = tensor([[[True, True]], [[True, False]]])
    switches = visualnews.switch(logits, filled)
    odds = torch.cat([torch.ones(2, 3, 1), logits.exp() * filled], -1)
    assert_same(switches, odds / odds.sum(-1, keepdim=True), logits)
    P = scores.softmax(-1)
    a = [part.softmax(-1) for part in places.split([4, 5], -1)]
    ids = [torch.randint(9, (2, 1, n)) for n in (4, 5)]  # the same at each of the 3 steps
    shares = switches.split(1, -1)
    copied = [
        weights @ F.one_hot(words[:, 0], 9).float() for weights, words in zip(a, ids, strict=True)
    ]
    expected = shares[0] * P + shares[1] * copied[0] + shares[2] * copied[1]
    assert_same(visualnews.mixture(P, switches, a, ids), expected, logits, scores, places)
    assert not shares[2][1].any()  # the second sample has no entities
    switches = visualnews.switch(logits[..., :1], filled[..., :1])  # without the entity guide
    expected = switches[..., :1] * P + switches[..., 1:] * copied[0]
    assert_close(visualnews.mixture(P, switches, a[:1], ids[:1]), expected)


@pytest.mark.parametrize("logits", list(itertools.product((-100.0, 0.0, 3.0, 100.0), repeat=2)))
def test_pointer_output_is_a_distribution_for_any_gates(logits):
    logits = tensor([logits], requires_grad=True)
    switches, P = visualnews.switch(logits, tensor([True, True])), torch.randn(1, 9).softmax(-1)
    weights, tokens = [torch.rand(1, 4).softmax(-1)] * 2, [torch.randint(5, (1, 4)) for _ in "AE"]
    mixed = visualnews.mixture(P, switches, weights, tokens)
    assert mixed.min() >= 0 and mixed.sum().item() == approx(1)
    assert_close(mixed[0, 8], switches[0, 0] * P[0, 8])  # a word that neither text has
    loss = -visualnews.safe_log(mixed).sum()
    loss.backward()
    assert loss.isfinite() and logits.grad.isfinite().all()


def test_the_literal_equation_18_goes_negative_where_ours_does_not():
    logits, P = tensor([[2.0, 2.0]]), tensor([[0.5, 0.5]])
    (p, q), a = logits[0].sigmoid(), tensor([[1.0, 0.0]])  # both sources point at word 0
    assert (p * a + q * a + (1 - p - q) * P)[0, 1] < 0
    switches = visualnews.switch(logits, tensor([True, True]))
    ours = visualnews.mixture(P, switches, [a, a], [tensor([[0, 1]])] * 2)
    assert ours[0, 1].item() == approx(0.5 / (1 + 2 * math.exp(2)))


def test_with_one_source_the_switch_is_the_papers_sigmoid():
    p = torch.sigmoid(tensor(0.7)).item()
    assert visualnews.switch(tensor([0.7, 5.0]), tensor([True, False])).tolist() == approx(
        [1 - p, p, 0]
    )


@pytest.mark.parametrize(
    "paper, ablation",
    [(visualnews, change) for change in ABLATIONS] + [(goodnews, v) for v in GOODNEWS_VARIANTS],
)
def test_every_parameter_gets_a_gradient(paper, ablation):
    model, batch = build(paper, random_corpus(), **ablation)
    model(batch).backward()
    unused = [name for name, p in model.named_parameters() if p.grad is None or not p.grad.any()]
    assert unused == []


def test_the_vocabularys_distribution_is_a_softmax_and_the_mixture_sums_to_one():
    for pointer in (True, False):
        model, batch = build(visualnews, random_corpus(), pointer=pointer)
        out, memory = decoded(model, batch, batch.caption[:, :-1])
        P = model.probabilities(out, memory)
        assert_close(P.sum(-1), torch.ones(P.shape[:2]))
    assert_close(P[0, 1], softmax(model.output(out.x[0, 1])))


@pytest.mark.parametrize("beam", [1, 3])
def test_two_capitalised_words_are_joined_only_as_the_story_or_a_training_caption_has_them(beam):
    corpus = text_corpus(
        ("Bo Lind left.", "Ann Lee left Rome.", "train"), ("Ann Lind met Bo.", "Bo Lee", "test")
    )
    model, batch = build(visualnews, corpus, min_count=1, max_length=2, pointer=False)
    ann, bo, lee, lind = model.vocabulary.encode(["Ann", "Bo", "Lee", "Lind"]).tolist()
    assert model.fitted.name_bigrams.tolist() == [[ann, lee]]
    model.output.weight.data[:] = 0
    for wanted, allowed in {
        (ann, lind): [False, True],
        (bo, lee): [False] * 2,
        (ann, lee): [True] * 2,
    }.items():
        model.output.bias.data[:] = 0
        model.output.bias.data[list(wanted)] = tensor([9.0, 8.0])
        written = model.generate(batch, beam, no_repeat_ngram=1, name_bigrams=True)
        assert [tuple(ids) == wanted for ids in written] == allowed
        assert all(
            set(ids) == set(wanted) for ids in model.generate(batch, beam, no_repeat_ngram=1)
        )
    model.output.bias.data[[ann, bo, lee]] = tensor([0.0, 9.0, 8.0])
    for text in ("article", "entities"):  # either text may have the pair
        with_pair = batch._replace(**{text: tensor([[bo, lee]] * 2)})
        assert model.generate(with_pair, beam, 1, name_bigrams=True) == [[bo, lee]] * 2


def test_an_empty_entity_set_gets_no_probability():
    model, batch = build(visualnews)
    out, _ = decoded(model, batch._replace(entities=torch.full((6, 1), PAD)), batch.caption)
    assert (out.switches[..., 2] == 0).all()


# ---- Visual News §4.4: tags -----------------------------------------------------------------


def test_an_entity_with_any_unknown_word_becomes_one_tag():
    text, lexicon = marked(
        ("PERSON", "Ann", "Xq"), ("PERSON", "Ann"), "zzz", ("FAC", "Yq", "Arena")
    )
    vocabulary = data.Vocabulary(["Ann", "Arena"])
    ids = data.tag_unknown_entities(text, vocabulary.encode(lexicon)[text["word"]])
    assert vocabulary.decode(ids[ids != PAD]) == ["PERSON_", "Ann", "<unk>", "FAC_"]


def test_the_part_that_visual_news_reads_is_the_opening_and_the_entity_set():
    corpus = text_corpus(("It rained on Ann Smith in Paris, as Ann Smith left.", "Rain", "train"))
    for guide, entity_set in ((True, ["Ann Smith", "Paris"]), (False, [])):
        model, _ = build(visualnews, corpus, article_length=2, entity_guide=guide)
        assert visualnews.input_texts(model, corpus, [0]) == ["\n".join(["It rained", *entity_set])]


def test_tag_cleaning_takes_names_from_the_headline_only_if_the_model_reads_it():
    corpus = random_corpus()
    for length, fields in ((0, ["article"]), (99, ["headline", "article"])):
        collate = build(visualnews, corpus, headline_length=length)[0].collate(corpus)
        names = [entity.text for field in fields for entity in corpus.entities(3, field)]
        assert [entity.text for entity in collate.words_and_entities(3, [])[1]] == names


def test_tag_cleaning_picks_the_most_frequent_entity_of_the_type():
    entities = [ANN, ROME, ROME, ROME, BO, CY, BO._replace(sentence=4)]
    assert visualnews.clean_tags([PERSON, "in", GPE, DATE], entities) == [BO, "in", ROME, ""]
    assert visualnews.clean_tags([PERSON], [CY, ANN]) == [CY]  # a tie goes to the first mention
    assert visualnews.clean_tags([PERSON], []) == [""] and visualnews.clean_tags([], [ANN]) == []
    assert visualnews.clean_tags(["PERSON_"], [ANN]) == ["PERSON_"]  # a word, not a Tag


def test_by_default_each_tag_takes_the_next_most_frequent_name():
    entities = [ANN, BO, BO, BO, CY, CY, ROME]
    assert visualnews.clean_tags_in_turn([PERSON] * 4, entities) == [BO, CY, ANN, ""]
    assert visualnews.clean_tags_in_turn([PERSON, "met", "Bo"], entities) == [CY, "met", "Bo"]


def test_a_surname_counts_as_its_full_name_and_is_not_written_beside_it():
    names = "Bo Ng", "Bo Ng", "Ann Lee", "Lee", "Lee’s"
    entities = [Entity(name, "PERSON", 0) for name in names]
    filled = visualnews.clean_tags_in_turn([PERSON] * 3, entities)
    assert filled == [entities[2], entities[0], ""]


@pytest.mark.parametrize(
    "mentions",
    [
        [Entity("Paris Hilton", "PERSON", 0), Entity("Paris", "GPE", 1)],
        [Entity("Paris Hilton", "PERSON", 0), Entity("Hilton", "ORG", 1)],
        [Entity("McDonald’s", "ORG", 0), Entity("McDonald’s", "PERSON", 1)],
        [Entity(name, "PERSON", 0) for name in ("Ann Jones", "Jones", "Bo Jones")],
        [Entity("Bo Jones", "PERSON", 0), Entity("Jones", "PERSON", 1, titled=True)],
    ],
)
def test_a_name_stays_itself_if_there_is_any_doubt(mentions):
    assert with_full_names(mentions) == mentions


def test_an_opening_tag_that_cannot_be_filled_takes_another_kind_of_name():
    assert visualnews.clean_tags_in_turn([PERSON, "wins"], [ROME]) == [ROME, "wins"]
    assert visualnews.clean_tags([PERSON, "wins"], [ROME]) == ["", "wins"]


@pytest.mark.parametrize(
    "template, caption",
    [
        ("PERSON_ shakes hands with PERSON_ in GPE_ .", "Ann shakes hands in Rome."),
        ("PERSON_ , the chancellor , and PERSON_ .", "Ann, the chancellor."),
        ("PERSON_ , head of the ORG_ , in GPE_ .", "Ann, head, in Rome."),
        ("PERSON_ at the ORG_ awards in GPE_ , GPE_ .", "Ann at the awards in Rome."),
        ("PERSON_ in ORG_ ’s hall on DATE_ .", "Ann in the hall."),
        ("ORG_ and PERSON_ , a CARDINAL_ - time winner .", "Ann, a winner."),
        ("Di , PERSON_ and PERSON_ in GPE_ .", "Di and Ann in Rome."),
        ("PERSON_ and PERSON_ watch a parade .", "Ann watch a parade."),
        ("The mayor and ORG_ watch .", "The mayor watch."),
        ("PERSON_ and CARDINAL_ friends watch .", "Ann and friends watch."),
        ("GPE_ ’s ORG_ wins .", "Rome wins."),
        ("‘ No , ’ says ORG_ .", "‘No’."),
    ],
)
def test_a_tag_that_cannot_be_filled_leaves_no_hole(template, caption):
    words = [Tag(word) if word[-1] == "_" else word for word in template.split()]
    filled = without_repeats(goodnews.insert(words, [ANN, ROME], torch.zeros(2)))
    assert data.finish(words, close_holes(words, filled), [], "").caption == caption


def test_without_tag_cleaning_tags_are_dropped():
    model, batch = build(visualnews, max_length=1, pointer=False)
    model.output.bias.data[FIRST_TAG] = 50
    assert model.generate(batch, copy_bias=9.0) == [[FIRST_TAG]] * 6  # there is nothing to copy
    cleaned, dropped = (
        visualnews.predict(model, news_corpus(), np.arange(1), visualnews.Decoding(on))[0]
        for on in (True, False)
    )
    assert (cleaned.template, dropped.caption) == ("PERSON_", "")
    assert cleaned.entities == [{"text": cleaned.caption, "tag": "PERSON"}]


# ---- Visual News: initialisation, and §5.1's training ----------------------------------------


@pytest.mark.parametrize("lstm", [True, False])
def test_the_initialisation_is_what_section_7_says(lstm):
    model, _ = build(visualnews, random_corpus(), hidden=64, heads=4, position_lstm=lstm)
    words = model.embedding.word.weight
    assert words.equal(model.encoder.embedding.word.weight)
    assert words.std().item() == approx(0.3, rel=0.05)
    waves = [
        [(math.sin, math.cos)[n % 2](i / 100 ** (n // 2 / 32)) for n in range(64)] for i in (0, 9)
    ]
    for embedding in (model.embedding, model.encoder.embedding):
        check(
            "Positions", embedding.position.weight[[0, 9]], tensor(waves) * (1.4 if lstm else 0.75)
        )
        if lstm:
            assert embedding.lstm.weight_ih_l0[128:192].equal(torch.eye(64))
            assert embedding.lstm.bias_ih_l0[::64].tolist() == [3, -3, 0, 3]
    [encoder], [decoder] = model.encoder.layers, model.layers
    query, key = encoder.aoa.attention.query.weight, encoder.aoa.attention.key.weight
    check("Local attention", query @ key.T, 16 / math.sqrt(16) * torch.eye(64))
    selective = encoder.visual_selective
    for aoa in (encoder.aoa, selective.aoa, decoder.masked, *decoder.multi_modal):
        for layer in (aoa.attention.out, aoa.information, aoa.attention.value):
            xavier = 1.5 * math.sqrt(6 / sum(layer.weight.shape))
            bound = 1 / math.sqrt(8) if layer is selective.aoa.attention.value else xavier
            assert layer.weight.abs().max().item() == approx(bound, rel=0.02)
    assert selective.gate.bias.eq(1).all() and not any(p.any() for p in model.switches.parameters())


@pytest.mark.parametrize("hidden", [8, 24])  # the random corpus's vectors have 20 dimensions
def test_glove_init_gives_words_their_principal_components_and_the_bias_their_frequency(hidden):
    corpus = random_corpus()
    corpus.vectors[:5] = 0  # words that GloVe lacks
    models = []
    for glove_init in (False, True):
        torch.manual_seed(0)
        models += build(visualnews, corpus, hidden=hidden, glove_init=glove_init)[:1]
    plain, model = models
    glove = data.word_vectors(model.fitted.words, corpus)
    known = glove.norm(dim=1) > 0
    unit = glove[known] / glove[known].norm(dim=1, keepdim=True)
    axes = torch.linalg.eigh(unit.T.cov()).eigenvectors.flip(1)[:, :hidden]
    components = (unit - unit.mean(0)) @ axes
    components *= 0.3 / components.std(0, correction=0)
    for name, scale in {"encoder.embedding.word": 1, "embedding.word": 1, "output": 0.25}.items():
        ours, random_ones = (one.get_submodule(name).weight for one in (model, plain))
        signs = (ours[known, :20] * components).sum(0).sign()  # an axis may point either way
        assert_close(ours[known, :20] * signs, scale * components, atol=1e-3, rtol=0)
        assert ours[~known].equal(random_ones[~known]) and ours[:, 20:].equal(random_ones[:, 20:])
    targets = one_batch(model, corpus, range(12)).caption[:, 1:]
    counts = 1 + targets[targets != PAD].bincount(minlength=len(glove))
    assert_close(model.output.bias.exp(), counts / counts.sum())


def test_glove_init_leaves_the_embeddings_random_if_the_corpus_has_no_vectors():
    corpus = replace(random_corpus(), vectors=np.zeros((60, 0), np.float32))
    model, batch = build(visualnews, corpus, glove_init=True)
    assert model.embedding.word.weight.std().item() == approx(0.3, abs=0.03) and model(batch) > 0


def test_learning_rate_warms_up_to_the_papers():
    config = visualnews.Config()
    rates = [visualnews.learning_rate(config, step, 3, 10_000) for step in (0, 1999, 3999, 9000)]
    assert rates == approx([0.0005 / 4000, 0.00025, 0.0005, 0.0005])
    falling = replace(config, linear_fall=True)
    assert visualnews.learning_rate(falling, 9000, 3, 10_000) == approx(0.00005)


@pytest.mark.parametrize("ours", [False, True])
def test_visualnews_training_by_hand(ours, tmp_path, fixed_dropout):
    def step(model, group, step, epoch):
        group["lr"] = 0.01 * min(1, (step + 1) / 4)
        if ours:
            group["lr"] *= [1, 1, 0.5][epoch] * (1 - step / 9)
            for weight in model.switches.parameters() if epoch == 0 else []:
                weight.grad = None
            gradients = [p.grad for p in model.parameters() if p.grad is not None]
            norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
            for gradient in gradients:
                gradient *= min(1, 2 / norm)

    settings = dict(learning_rate=0.01, warmup=4, epochs=3, heads=2, article_length=60)
    if ours:  # all that is off in the paper preset
        settings |= dict(decay=0.5, decay_after=1, linear_fall=True, weight_decay=0.5)
        settings |= dict(hold_switches=1, clip=2.0)
    corpus = random_corpus()
    lengths = corpus.lengths("article").clip(max=60) + corpus.lengths("caption") / 100
    check_training("§5.1, training", visualnews, tmp_path, step, lengths, **settings)


def test_visualnews_defaults_are_those_of_the_paper_and_its_code():
    config = visualnews.PRESETS["paper"]
    assert (config.article_length, config.hidden, config.dropout) == (300, 512, 0.1)
    assert (config.batch_size, config.patience, config.heads, config.feed_forward) == (
        64,
        20,
        8,
        512,
    )
    assert (config.encoder_layers, config.decoder_layers) == (1, 2)
    assert all(getattr(config, name) for ablation in ABLATIONS for name in ablation)
    assert not (config.headline_length or config.glove_init or config.weight_decay or config.clip)


# ---- Both models ----------------------------------------------------------------------------


@both_models
@pytest.mark.parametrize("beam", [1, 3])
def test_a_caption_does_not_depend_on_its_batch_or_padding(paper, beam):
    (model, batch), corpus = build(paper, max_length=10), news_corpus()
    alone = [one_batch(model, corpus, [i]) for i in range(6)]
    assert_close(model(batch), sum(map(model, alone)))
    model.output.weight.data *= 10  # an untrained model has near ties, which rounding would decide
    together = paper.predict(model, corpus, np.arange(6), paper.Decoding(beam=beam))
    assert together == [
        paper.predict(model, corpus, np.array([i]), paper.Decoding(beam=beam))[0] for i in range(6)
    ]
    assert len({result.caption for result in together}) > 1


@both_models
@pytest.mark.parametrize(
    "decoding, caption",
    [
        ({}, "Ann Lee meets Bo in Rome."),
        ({"close_holes": False}, "Ann Lee meets Bo and in Rome on."),
        ({"tidy_names": False}, "Lee meets Ann Lee and Bo in Rome."),
    ],
)
def test_our_rules_for_names_switch_on_and_off(paper, decoding, caption, monkeypatch):
    """The article names "Ann Lee", and then "Lee" more often."""
    names = [("PERSON", "Ann", "Lee"), ("PERSON", "Bo"), ("PERSON", "Lee"), ("PERSON", "Lee")]
    text, lexicon = marked(*names, ("GPE", "Rome"), "meets", "and", "in", "on", ".")
    corpus = replace(random_corpus(), lexicon=lexicon, tokens=text)
    corpus.samples["caption"] = corpus.samples["article"] = 0, len(text)
    corpus.vectors = corpus.vectors[: len(lexicon)]
    model, _ = build(paper, corpus, min_count=1)
    words = [PERSON, "meets", PERSON, "and", PERSON, "in", GPE, "on", DATE, "."]
    monkeypatch.setattr(model, "generate", lambda *_: [ids_of(model, words)])
    if "tidy_names" in decoding:  # each paper's own choice of names
        own = "Ann Lee meets Bo and Lee" if paper is goodnews else "Lee meets Lee and Lee"
        caption = f"{own} in Rome."
    [result] = paper.predict(model, corpus, np.arange(1), paper.Decoding(**decoding))
    assert result.caption == caption
    words[0] = DATE  # an opening tag that the article cannot fill
    [result] = paper.predict(model, corpus, np.arange(1), paper.Decoding(**decoding))
    assert result.caption.startswith("meets" if "tidy_names" in decoding else "Ann Lee meets")


@both_models
def test_predict_decodes_as_it_is_told_and_the_papers_decoding_has_nothing_of_ours(paper):
    corpus = random_corpus()
    model, batch = build(paper, corpus, max_length=8, dropout=0.5)
    with_random_weights(model).output.bias.data[EOS] = -20
    ways = [{}, {"beam": 3}, {"no_repeat_ngram": 0}, {"temperature": 2.0}]
    usual = {"no_repeat_ngram": 2}
    if paper is visualnews:
        model.vocabulary.capitalised[FIRST_WORD:] = usual["name_bigrams"] = True
        ways += [{"copy_bias": 20.0}, {"name_bigrams": False}]
        for switch in model.switches:
            switch.bias.data -= 9  # so that it copies little without that
    written = []
    for way in ways:
        torch.manual_seed(0)
        results = paper.predict(model.train(), corpus, np.arange(6), paper.Decoding(**way))
        torch.manual_seed(0)
        written.append(model.eval().generate(batch, **usual | way))
        assert [ids_of(model, result.words) for result in results] == written[-1], way
    assert all(other != written[0] for other in written[1:])
    plain = vars(replace(paper.Decoding(beam=2), **paper.CAPTIONER.paper_decoding))
    assert {name for name in plain if plain[name]} <= {"beam", "insertion", "tag_cleaning"}
    assert plain["beam"] == 1
    with pytest.raises(UserError, match="--beam 1"):
        paper.Decoding(beam=2, temperature=1.0)


def with_word_probabilities(paper, **changes):
    """A model for which the first three words have probabilities 0.6, 0.3 and 0.1 at every step."""
    no_pointer = {"pointer": False} if paper is visualnews else {}
    model, _ = build(paper, random_corpus(), **no_pointer, **changes)
    model.output.weight.data[:] = 0
    model.output.bias.data[:] = -50
    model.output.bias.data[FIRST_WORD : FIRST_WORD + 3] = tensor([0.6, 0.3, 0.1]).log()
    return model


@both_models
def test_sampling_draws_each_word_in_proportion_to_p_to_the_power_of_1_over_t(paper):
    model = with_word_probabilities(paper, max_length=20, hidden=4)
    batch = one_batch(model, random_corpus(), [0] * 100)
    counts = tensor(model.generate(batch, temperature=0.5)).flatten().bincount()[FIRST_WORD:]
    assert (counts / 2000).tolist() == approx([36 / 46, 9 / 46, 1 / 46], abs=0.025)


@both_models
def test_a_wide_beam_finds_the_caption_with_the_best_log_probability_per_token(paper):
    no_tags = {"templates": False} if paper is goodnews else {"entity_tags": False}
    model, _ = build(paper, random_corpus(), max_length=2, max_words=3, **no_tags)
    words = range(FIRST_WORD, FIRST_WORD + 3)
    captions = [[EOS], *([first, second] for first in words for second in (EOS, *words))]
    for index in range(3):
        batch = one_batch(with_random_weights(model), random_corpus(), [index])
        losses = [
            model(batch._replace(caption=tensor([[BOS, *ids]]))) / len(ids) for ids in captions
        ]
        best = captions[torch.stack(losses).argmin()]
        assert model.generate(batch, beam=4) == [[word for word in best if word != EOS]]


def test_a_word_is_blocked_only_where_it_would_repeat_an_ngram():
    written = FIRST_TAG + tensor([[1, 2, 3, 1], [1, 2, 3, 4]])
    blocked = block_repeats(torch.zeros(2, FIRST_WORD), written, 2)
    assert blocked.isinf().nonzero().tolist() == [[0, FIRST_TAG + 2]]  # 1 was followed by 2 before


def test_a_word_cannot_come_twice_in_a_row_but_a_tag_can():
    written, log_p = tensor([[FIRST_WORD], [FIRST_TAG]]), torch.zeros(2, FIRST_WORD + 1)
    assert block_repeats(log_p, written, 3).isinf().nonzero().tolist() == [[0, FIRST_WORD]]
    assert block_repeats(log_p, written, 0).isfinite().all()


def test_a_name_cannot_begin_twice_but_two_people_can_share_a_surname():
    vocabulary = data.Vocabulary("Ann Bo Lee Oslo and in".split())

    def blocked(*words):
        written = tensor(vocabulary.encode(words))[None]
        log_p = block_repeats(torch.zeros(1, len(vocabulary)), written, 2, vocabulary.capitalised)
        return set(vocabulary.decode(log_p[0].isinf().nonzero()[:, 0]))

    assert blocked("Ann", "Lee", "and") == {"Ann", "and"}
    assert blocked("Ann", "Lee", "and", "Bo") == {"Ann", "Bo"}
    assert blocked(PERSON, PERSON, "in", "Oslo", "and") == {"and"}


@both_models
@pytest.mark.parametrize("beam", [1, 3])
def test_our_decoding_splices_no_names(paper, beam):
    word_by_word = {"templates": False} if paper is goodnews else {"pointer": False}
    model, batch = build(paper, max_length=3, **word_by_word)
    ann, smith = model.vocabulary.encode(["Ann", "Smith"])
    model.output.bias.data[[ann, smith]] = tensor([30.0, 25.0])  # so it wants "Ann Smith Ann"
    for ids in model.generate(batch, beam, no_repeat_ngram=2):
        assert ann in ids and ids != [ann, smith, ann]


@both_models
def test_greedy_decoding_goes_on_until_every_caption_of_the_batch_has_ended(paper, monkeypatch):
    script = tensor([[EOS, 30, 30, 30, 30], [31, 32, 33, EOS, 30], [34, EOS, 30, EOS, 30]])
    steps = []

    def scripted(log_probs, written, **_):
        steps.append(written)
        return F.one_hot(script[:, len(steps) - 1], log_probs.shape[1]) - 5.0  # just the likeliest

    monkeypatch.setattr(paper, "block_repeats", scripted)
    model, _ = build(paper, random_corpus())
    assert model.generate(one_batch(model, random_corpus(), range(3))) == [[], [31, 32, 33], [34]]
    assert steps[-1].equal(script[:, :3])  # it stops there, and blocks by the words without BOS


@both_models
def test_a_model_that_never_ends_a_caption_still_returns_one(paper):
    model, batch = build(paper, max_length=7)
    model.output.bias.data[[EOS, UNK, PAD, BOS]] = tensor([-1e4, 20, 20, 20])
    for beam in [1, 3]:
        for ids in model.generate(batch, beam):
            assert len(ids) == 7 and min(ids) >= FIRST_TAG
    assert not {"<", "_"} & set(paper.predict(model, news_corpus(), np.arange(1))[0].caption)


@both_models
@pytest.mark.parametrize("beam", [1, 3])
def test_a_model_that_loops_does_so_only_with_the_papers_decoding(paper, beam):
    model = with_word_probabilities(paper, max_length=4)
    batch = one_batch(model, random_corpus(), [0])
    [looped], [blocked] = (model.generate(batch, beam, no_repeat_ngram=n) for n in (0, 2))
    assert looped == [FIRST_WORD] * 4
    assert len({pair for pair in itertools.pairwise(blocked) if pair[0] != pair[1]}) == 3


@both_models
@pytest.mark.parametrize("bfloat16", [False, True])
def test_no_nan_with_no_entities_or_a_one_word_article(paper, bfloat16):
    corpus = text_corpus(
        ("rain", "wet", "train"),
        ("it was calm. nobody came.", "calm", "train"),
        ("Ann Lee left Rome.", "Ann Lee", "train"),
    )
    for model, batch in (build(paper, corpus, min_count=1), build(paper)):
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            loss = model.train()(batch)
            captions = model.eval().generate(batch, 3)
        loss.backward()
        assert loss.isfinite() and all(p.grad.isfinite().all() for p in model.parameters())
        assert len(captions) in (3, 6) and loss.item() == approx(model(batch).item(), rel=0.2)


def works_as_a_whole(paper, **changes):
    """On random text and features, which need no download: every weight learns, the loss falls,
    and the captions come out with names for their tags."""
    corpus = random_corpus()
    model, batch = build(paper, corpus, min_count=1, **changes)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    first = model(batch).item()
    for _ in range(10):
        optimizer.zero_grad()
        model(batch).backward()
        for name, p in model.named_parameters():
            assert p.grad is not None and p.grad.isfinite().all() and p.grad.any(), name
        optimizer.step()
    assert 0 < model(batch).item() < 0.9 * first
    model.output.bias.data[FIRST_TAG] += 30
    corpus.text(0, "article")[["tag", "entity"]] = 0, False  # an article with no entity
    for beam in [1, 3]:
        results = paper.predict(model, corpus, np.arange(6), paper.Decoding(beam=beam))
        assert any(r.entities for r in results) and not any("_" in r.caption for r in results)


def test_goodnews_works_as_a_whole():
    works_as_a_whole(goodnews, sentences=12)


def test_visualnews_works_as_a_whole():
    works_as_a_whole(visualnews, article_length=40)


# ---- Metrics --------------------------------------------------------------------------------


def test_bleu_clips_counts_and_penalises_brevity():
    pairs = metrics.pair_up(["the cat sat on a mat"], ["the the cat sat"])
    brevity = math.exp(1 - 6 / 4)
    expected = [3 / 4, (3 / 4 * 2 / 3) ** (1 / 2), (3 / 4 * 2 / 3 * 1 / 2) ** (1 / 3)]
    assert metrics.bleu(pairs)[:3] == approx([brevity * p for p in expected])


def random_captions():
    """Twenty generations with three references each, of so few words that n-grams repeat."""
    rng = random.Random(0)
    texts = [" ".join(rng.choices("abcd", k=rng.randint(2, 9))) for _ in range(80)]
    return [texts[20 + i :: 20] for i in range(20)], texts[:20]


def grams(text, n):
    return [tuple(text.split()[i : i + n]) for i in range(len(text.split()) - n + 1)]


def test_bleu_by_hand():
    c = r = 0
    found, written = np.zeros((2, 4))
    for references, generation in zip(*random_captions(), strict=True):
        length = len(generation.split())
        c += length
        r += min((abs(len(one.split()) - length), len(one.split())) for one in references)[1]
        for n in range(1, 5):
            for gram, count in Counter(grams(generation, n)).items():
                found[n - 1] += min(count, max(grams(one, n).count(gram) for one in references))
                written[n - 1] += count
    pairs = metrics.pair_up(*random_captions())
    assert metrics.bleu_counts(pairs) == [c, r, *found, *written]
    means = np.cumprod(found / written) ** (1 / np.arange(1, 5))
    assert metrics.bleu(pairs) == approx(min(1, math.exp(1 - r / c)) * means)
    assert metrics.bleu(metrics.pair_up(["a b"], ["a b c d"]))[0] == approx(0.5)  # no bonus


def test_meteor_matches_a_worked_example():
    # the (0.25) and dog (0.75) match exactly, runs by its stem (0.6 × 0.75), in two chunks.
    precision, recall = 1.45 / 1.75, 1.45 / 2.75
    f_mean = precision * recall / (0.85 * precision + 0.15 * recall)
    pairs = metrics.pair_up(["the dog was running home"], ["the dog runs"])
    assert metrics.meteor(pairs) == approx(f_mean * (1 - 0.6 * (2 / 3) ** 0.2))


def test_meteor_pools_the_counts_of_each_best_reference_and_a_perfect_match_has_no_penalty():
    assert metrics.meteor(metrics.pair_up([["cats", "red boat"]], ["red boat"])) == approx(1)
    assert metrics.meteor(metrics.pair_up(["cats"], ["dogs"])) == 0
    pairs = metrics.pair_up(["red boat", "old pier"], ["red boat", "old pier now"])
    f_mean = 0.8 / (0.85 * 0.8 + 0.15)  # precision 4/5 and recall 1, with one chunk in all
    assert metrics.meteor(pairs) == approx(f_mean * (1 - 0.6 * (1 / 4) ** 0.2))


def test_meteor_aligns_in_few_chunks():
    assert metrics.align("the dog".split(), "the cat saw the dog".split()) == [(0, 3), (1, 4)]
    assert metrics.align(["dog"], ["dogs", "x", "dog"]) == [(0, 2)]  # an exact match comes first
    assert metrics.align(["x", "x", "a"], ["a", "y", "y", "a"]) == [(2, 3)]  # then the nearest
    assert metrics.align(["a", "a"], ["a"]) == [(0, 0)]
    assert metrics.align(["a", "dog"], ["a", "dogs", "dog"]) == [(0, 0), (1, 2)]  # even over a run
    for generation, reference in itertools.permutations([["a", "b"], ["a", "b", "c"]]):
        assert metrics.meteor_counts(generation, reference)[4] == 1  # only a perfect match has none


def test_rouge_l_matches_a_worked_example():
    precision, recall = 3 / 4, 3 / 5
    expected = 2.44 * precision * recall / (recall + 1.44 * precision)
    assert metrics.rouge_l(metrics.pair_up(["a b c d e"], ["a c e b"])) == approx(expected)
    several = metrics.pair_up([["a b c d e f", "a", "x y"], "dog"], ["a b", "cat"])
    assert metrics.rouge_l(several) == approx((1 + 0) / 2)  # the best precision and the best recall
    assert metrics.longest_common_subsequence(list("aabab"), list("baaba")) == 4


def test_cider_matches_a_worked_example():
    # "a" is in both references, so its idf is 0; every other n-gram has log 2. In the first pair
    # the cosine is 1/√2 for single words and for pairs of words, and the lengths differ by 1.
    pairs = metrics.pair_up(["a red boat", "a dog"], ["a red", "cats"])
    assert metrics.cider_each(pairs) == approx([10 * 2 / math.sqrt(2) / 4 * math.exp(-1 / 72), 0])
    five_words = "a big old red boat"  # so the cosine is 1 for each n, were it 5 too
    pairs = metrics.pair_up([five_words, "one dog"], [five_words, "one dog"])
    assert metrics.cider_each(pairs) == approx([10, 5])


def test_cider_clips_counts_and_averages_over_references():
    # Every idf is log 2. Against "red boat", "red red" has counts (2, 0) and (1, 1), whose clipped
    # dot product is 1, and no pair of words in common. It shares nothing with "ship".
    pairs = metrics.pair_up([["red boat", "ship"], "dog"], ["red red", "dog"])
    assert metrics.cider_each(pairs) == approx([10 / (2 * math.sqrt(2)) / 4 / 2, 10 / 4])


def test_cider_takes_another_sigma_or_idf_and_a_blank_caption():
    pairs = metrics.pair_up(["dog dog", "cat"], ["dog", ""])
    assert metrics.cider_each(pairs, sigma=1) == approx([10 / 4 * math.exp(-1 / 2), 0])
    rarity = metrics.inverse_document_frequency([references for _, references in pairs])
    assert metrics.cider_each(pairs[:1], rarity=rarity) == metrics.cider_each(pairs)[:1]
    assert metrics.cider_each([]) == [] and metrics.cider_each(metrics.pair_up(["."], ["a"])) == [0]


def test_cider_by_hand():
    references, generations = random_captions()

    def vector(text, n):
        every = list(itertools.product("abcd", repeat=n))
        images = Counter(g for some in references for g in {g for r in some for g in grams(r, n)})
        return np.array([grams(text, n).count(g) * math.log(20 / max(1, images[g])) for g in every])

    expected = np.zeros(20)
    for i, n in itertools.product(range(20), range(1, 5)):
        for reference in references[i]:
            g, r = vector(generations[i], n), vector(reference, n)
            cosine = np.minimum(g, r) @ r / (np.linalg.norm(g) * np.linalg.norm(r) or 1)
            gap = len(generations[i].split()) - len(reference.split())
            expected[i] += 10 / 4 / 3 * cosine * math.exp(-(gap**2) / 72)
    pairs = metrics.pair_up(references, generations)
    assert metrics.cider_each(pairs) == approx(expected)
    assert metrics.cider(pairs) == approx(expected.mean())


REFERENCES = [["Ann Lee sails to Oslo.", "Ann Lee in Oslo and Rome."], "The Boat is in Paris now."]
GENERATIONS = ["Ann Lee sails to Rome, and to Rome.", "the boat is in Berlin"]


@pytest.mark.parametrize("cased", [False, True])
def test_score_gives_each_metric_times_100_and_the_bootstrap_resamples_the_same(cased):
    pairs = metrics.pair_up(REFERENCES, GENERATIONS, cased)
    assert pairs[1][1][0].words[:2] == (["The", "Boat"] if cased else ["the", "boat"])
    assert pairs[0][0].words[0] == ("Ann" if cased else "ann")
    text = [
        *metrics.bleu(pairs),
        metrics.meteor(pairs),
        metrics.rouge_l(pairs),
        metrics.cider(pairs),
    ]
    expected = dict(zip(metrics.SCORE_NAMES, 100 * np.array(text), strict=True))
    expected |= {"ne_precision": 100 * 2 / 4, "ne_recall": 100 * 2 / 4}  # each wanted name, once
    resampled = metrics.scores_of(metrics.sample_counts(REFERENCES, GENERATIONS, cased))
    for scores in (metrics.score(REFERENCES, GENERATIONS, cased), resampled):
        assert {name: scores[name] for name in expected} == approx(expected)


def test_the_paired_bootstrap_gives_the_95_percent_interval_of_a_mean():
    """Each caption is perfect or blank, so its ROUGE-L is 1 or 0, and the normal law applies."""
    rng = np.random.default_rng(1)
    ours = rng.random(300) < 0.6
    theirs = ours ^ (rng.random(300) < 0.2)
    sides = ([["", "a"][int(one)] for one in right] for right in (ours, theirs))
    counts = [metrics.sample_counts(["a"] * 300, side, spacy=None) for side in sides]
    gains = 100 * (ours.astype(int) - theirs)
    mean, margin = gains.mean(), 1.96 * gains.std() / 300**0.5
    expected = {"difference": mean, "low": mean - margin, "high": mean + margin}
    assert metrics.compare(*counts)["rouge_l"] == approx(expected, abs=0.5)
    assert metrics.interval(1, np.arange(201)) == {"difference": 1, "low": 5, "high": 195}


def test_the_interval_over_seeds_is_welchs_and_needs_three_seeds():
    ours, theirs, same = np.array([4.0, 5, 6]), np.array([1.0, 2, 3]), np.zeros(2)
    margin = 2.776 * math.sqrt(2 / 3)  # Student's t for 4 degrees of freedom
    expected = {"difference": 3, "low": 3 - margin, "high": 3 + margin}
    assert metrics.interval_over_seeds(ours, theirs, same) == approx(expected, abs=0.02)
    assert metrics.interval_over_seeds(ours, theirs[:2], same) == {"difference": 3.5}
    only_samples = metrics.interval_over_seeds(0 * ours, 0 * theirs, np.array([-2.0, 2.0]))
    assert only_samples["high"] == approx(1.96 * 2, abs=0.03)


def test_metrics_works_as_a_whole():
    captions = ["Ann opens the new pier", "the boats leave the bay", "Bo flies the red kite"]
    assert metrics.score(captions, captions, spacy=None)["cider"] == approx(1000)
    assert metrics.score(captions, ["the"] * 3, spacy=None)["cider"] == 0  # it is in them all


def test_cider_of_a_single_pair_is_zero_and_says_why(capsys):
    assert metrics.score(["a dog"], ["a dog"], spacy=None)["cider"] == 0
    assert "single pair" in capsys.readouterr().err


def test_entity_scores_match_a_worked_example():
    reference = [("JoAnn Falletta", "PERSON"), ("Buffalo", "GPE"), ("the Met", "ORG")]
    generation = [
        ("Falletta", "PERSON"),
        ("Buffalo", "ORG"),
        ("Buffalo", "GPE"),
        ("the Louvre", "ORG"),
    ]
    scores = metrics.entity_scores([reference, [("Rome", "GPE")]], [generation, [("Rome", "GPE")]])
    assert scores == {
        "ne_precision": 40,
        "ne_recall": 50,
        "ne_partial_precision": 60,
        "ne_partial_recall": 75,
        "ne_recall_by_tag": {"GPE": 100, "PERSON": 0, "ORG": 0},
        "ne_count_by_tag": {"GPE": 2, "PERSON": 1, "ORG": 1},
    }


def test_entity_precision_and_recall_have_their_own_denominators_and_tell_counts_repeats():
    reference = [("Ann Lee", "PERSON"), ("Oslo", "GPE"), ("O’Neill", "PERSON"), ("US", "GPE")]
    generation = [("Oslo", "GPE")] * 2 + [("O'Neill", "ORG"), ("Lee", "PERSON"), ("the US", "GPE")]
    ours, tell = (metrics.entity_counts(reference, generation, name) for name in ("ours", "tell"))
    assert list(ours.values()) == [(2, 5), (2, 4), (4, 5), (4, 4), (1, 2), (1, 2)]
    assert (tell["ne_precision"], tell["ne_recall"]) == ((2, 5), (1, 4))


def test_a_name_counts_each_time_that_a_reference_has_it():
    counts = metrics.entity_counts([("Oslo", "GPE")] * 3, [("Oslo", "GPE")] * 2)
    assert list(counts.values()) == [(2, 2), (2, 3), (2, 2), (2, 3), (2, 3)]


@pytest.mark.parametrize("protocol, precision, bleu", [("tell", 100, 4 / 7), ("coco", 50, 5 / 8)])
def test_the_protocol_reaches_every_score(protocol, precision, bleu):
    sides = ["Paris is well-known, isn't it"], ["Paris is well-known, isn't far from Paris"]
    resampled = metrics.scores_of(metrics.sample_counts(*sides, protocol=protocol))
    for scores in (metrics.score(*sides, protocol=protocol), resampled):
        assert (scores["ne_precision"], scores["bleu1"]) == approx((precision, 100 * bleu))


def test_partial_matching_takes_whole_tokens():
    wanted = ["U.K.", "9 p.m.", "10,000", "O’Brien", "Ann Lee"]
    assert metrics.match_entities(
        ["U.S.", "7 a.m.", "5,000", "O’Neill", "Lee’s"], wanted, True
    ) == {4}


def test_partial_matching_does_not_depend_on_order():
    for written in itertools.permutations(["Lee", "Ann"]):
        assert metrics.match_entities(written, ["Ann Lee", "Bo Lee"], partial=True) == {0, 1}


if __name__ == "__main__":
    arguments = [argument for argument in sys.argv[1:] if argument != "--slow"]
    quick = [] if "--slow" in sys.argv else ["-m", "not slow"]
    places = [__file__, *map(str, sorted(Path(__file__).parent.glob("*/tests")))]
    sys.exit(pytest.main([*places, "-q", *quick, *arguments]))
