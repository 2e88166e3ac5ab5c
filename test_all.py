"""The papers as tests, in the papers' order: data, GoodNews, Visual News, metrics.

python test_all.py              # these and any of support/ and experiments/, but no slow ones
python test_all.py --slow       # those too
python test_all.py -k pointer   # any other option goes to pytest
"""

import doctest
import itertools
import json
import math
import random
import sys
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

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
    """Random tokens and features, which need no download. Each text starts with a person."""
    rng = np.random.default_rng(0)
    lengths = [*rng.integers(4, 12, 12), *rng.integers(30, 90, 12)]  # captions, then articles
    ends = np.cumsum([0, *lengths])
    tokens = np.zeros(ends[-1], data.TOKEN)
    tokens["word"] = rng.integers(60, size=len(tokens))
    tokens["space"] = True
    tokens["sentence"] = rng.random(len(tokens)) < 0.1
    tokens["tag"] = rng.integers(1, 4, len(tokens)) * (rng.random(len(tokens)) < 0.2)
    tokens["sentence"][ends[:-1]] = tokens["tag"][ends[:-1]] = 1
    tokens["entity"] = tokens["tag"] > 0
    record = json.dumps({"id": "", "caption": "w1 w2"}).encode()
    samples = np.zeros(12, data.SAMPLE)
    samples["caption"], samples["article"] = np.stack([ends[:-1], ends[1:]], 1).reshape(2, 12, 2)
    samples["record"] = 0, len(record)
    return data.Corpus(
        lexicon=[f"w{n}" for n in range(60)],
        vectors=rng.standard_normal((60, 20), np.float32),
        tokens=tokens,
        samples=samples,
        records=np.frombuffer(record, np.uint8),
        parts={"image_dim": 8, "resnet": ""},
        info={"name": "random", "synthetic": True},
        features=rng.random((12, 4, 8)).astype(np.float16),
    )


@pytest.fixture(autouse=True)
def seeded(tmp_path):  # that folder also tells a course's grader that the tests have begun
    torch.manual_seed(0)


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


def test_an_epoch_has_every_sample_once_in_batches_of_similar_length():
    lengths = np.random.default_rng(0).integers(5, 31, 2000)
    batches = data.similar_batches(np.arange(2000), lengths, 8, (0, 0))
    assert sorted(np.concatenate(batches)) == list(range(2000))
    assert sum(lengths[b].max() * len(b) for b in batches) < 1.03 * lengths.sum()


def test_records_that_share_an_article_or_a_photo_share_a_split():
    keys = [("a", "", "x"), ("b", "", "y"), ("c", "7", "x"), ("d", "7", ""), ("e", "", "")]
    assert data.article_groups(keys) == [0, 1, 0, 0, 4]
    splits = data.assign_splits(["00", "e8", "e9", "f4", "00", "f4"], [""] * 6)  # of 256 hashes
    assert splits == ["train", "train", "val", "test", "train", "test"]


def test_a_raw_row_is_cleaned_and_one_that_cannot_be_used_is_counted():
    row = {"Caption": "<b>Jos&eacute;</b> [sic] waves.", "body": "<p>He [the mayor] waved.</p>"}
    corpus = prepared([row | {"title": "A wave"}, row | {"Caption": " "}])
    texts = [corpus.spelt(0, field) for field in ("caption", "article", "headline")]
    assert texts == ["José waves.", "He the mayor waved.", "A wave"]
    assert corpus.info["skipped"] == {"blank caption": 1}


def train(captioner, out, **settings):
    """The `train` command on the invented news. Returns the run's history."""
    small = dict(preset="demo", hidden=16, min_count=2, max_length=12, device="cpu", latest=False)
    training.train_run(captioner, news_corpus().folder, out=out, **small | settings)
    return json.loads((out / "history.json").read_text())


@both_models
def test_the_best_epoch_is_kept_and_training_stops_when_patience_runs_out(
    paper, tmp_path, monkeypatch
):
    ciders = iter([0.1, 0.3, 0.2, 0.25, 0.9])
    monkeypatch.setattr(metrics, "cider", lambda pairs: next(ciders))
    assert len(train(paper.CAPTIONER, tmp_path, epochs=9, patience=2)) == 4
    assert len(torch.load(tmp_path / "best.pt")["progress"]["history"]) == 2


@both_models
def test_training_minimises_the_mean_loss_of_a_caption(paper, tmp_path):
    corpus = news_corpus().with_train_size(5)
    model, _ = build(paper, corpus, dropout=0.0, max_length=12)
    loss = model(one_batch(model, corpus, range(5))) / 5  # the epoch is one batch
    [gradient] = torch.autograd.grad(loss, model.output.bias)
    [epoch] = train(paper.CAPTIONER, tmp_path, epochs=1, dropout=0.0, train_size=5)
    assert epoch["loss"] == approx(loss.item())
    place = [name for name, _ in model.named_parameters()].index("output.bias")
    adam = torch.load(tmp_path / "last.pt")["optimizer"][place]
    assert_close(adam["exp_avg"], 0.1 * gradient)  # after one step, (1 - β1) times the gradient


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


def test_goodnews_loss_and_gradients_equal_the_equations_one_word_at_a_time():
    model, batch = build(goodnews)
    collate, expected = model.collate(news_corpus()), 0
    for b in range(6):
        I_f, A_f = batch.image[b : b + 1], collate.article(b)[None]
        h, c = model.initial_state(I_f.mean(1)).chunk(2, -1)
        words = [BOS, *model.vocabulary.encode(collate.target(b)).tolist(), EOS]
        for word, following in itertools.pairwise(words):
            I_t, _ = model.image_attention(h, model.image_attention.source(I_f))
            A_t, _ = model.sentence_attention(h, model.sentence_attention.source(A_f))
            W = torch.cat([model.word_gates.weight, model.context_gates.weight], 1)
            inputs = torch.cat([model.embedding.weight[word][None], I_t, A_t, h], 1)
            h, c = goodnews.lstm_step(inputs @ W.T + model.word_gates.bias, c)
            expected -= model.output(h)[0].softmax(0)[following].log()
    loss, weights = model(batch), list(model.parameters())
    assert_close(loss, expected)
    assert_close(
        torch.autograd.grad(loss, weights),
        torch.autograd.grad(expected, weights),
        atol=1e-4,
        rtol=1e-3,
    )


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
    corpus = text_corpus(("The cat saw the dog", "a", "train"), ("THE Cat", "b", "test"))
    model, _ = build(goodnews, corpus)
    assert model.fitted.tf == {"the": 0.4, "cat": 0.2, "saw": 0.2, "dog": 0.2}
    tf = dict(zip(corpus.lexicon, model.collate(corpus).tf.tolist(), strict=True))
    assert [tf["the"], tf["The"], tf["THE"], tf["Cat"]] == approx([0.4, 0.4, 0.4, 0.2])


def test_first_component_is_the_first_singular_vector():
    A = torch.randn(40, 6) + 2
    assert abs(goodnews.first_component(A.T @ A) @ torch.linalg.svd(A).Vh[0]) == approx(1)


def test_removing_the_first_component_matches_a_worked_example():
    result = goodnews.remove_first_component(tensor([[5.0, 0.0], [3.0, 4.0]]), tensor([0.6, 0.8]))
    assert_close(result, tensor([[3.2, -2.4], [0.0, 0.0]]))
    assert_close(goodnews.remove_first_component(tensor([5.0, 0.0]), tensor([0.6, 0.8])), result[0])
    A, u = learnable(4, 3), learnable(3)
    assert_same(goodnews.remove_first_component(A, u), A @ (torch.eye(3) - u.outer(u)), A, u)


def training_sentences(**changes):
    collate = build(goodnews, **changes)[0].collate(news_corpus())
    return torch.cat([collate.article(i) for i in news_corpus().split("train")])


def test_tbb_is_wavg_less_its_rank_one_approximation():
    wavg = training_sentences(encoding="wavg", rescale=False)
    U, gamma, V = torch.linalg.svd(wavg, full_matrices=False)
    expected = wavg - gamma[0] * torch.outer(U[:, 0], V[0])
    assert_close(training_sentences(encoding="tbb", rescale=False), expected)


@pytest.mark.parametrize("encoding", ["avg", "wavg", "tbb"])
def test_each_encoding_is_scaled_to_unit_variance(encoding):
    assert training_sentences(encoding=encoding).var().item() == approx(1, abs=1e-3)


def test_row_55_is_the_mean_of_the_rest():
    sentences = learnable(60, 4)
    limited = goodnews.limit_sentences(sentences)
    assert limited.shape == (55, 4) and torch.equal(limited[:54], sentences[:54])
    expected = torch.vstack([sentences[:54], sum(sentences[54:]) / 6])
    assert_same(limited, expected, sentences)
    assert_same(goodnews.limit_sentences(sentences[:3]), sentences[:3], sentences)
    assert torch.equal(goodnews.limit_sentences(sentences[:55]), sentences[:55])
    assert torch.equal(goodnews.limit_sentences(sentences[:3]), sentences[:3])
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


def test_entities_past_the_last_row_share_its_attention():
    late = [ANN, Entity("Di", "PERSON", 70)]
    assert goodnews.attention_scores(torch.arange(55.0)[None], late).tolist() == [[0, 54]]


def test_context_insertion_ranks_by_cosine_not_by_length():
    template, sentences = tensor([[0.0, 0.0], [3.0, 4.0]]), tensor([[100.0, 0.0], [0.0, 1.0]])
    assert_close(goodnews.context_scores(template, sentences, [ANN, BO]), tensor([0.6, 0.8]))


def test_random_insertion_picks_every_entity_of_the_tag_and_no_other():
    draws = (goodnews.random_scores(ENTITIES, random.Random(seed)) for seed in range(50))
    assert {goodnews.insert([PERSON], ENTITIES, scores)[0] for scores in draws} == {ANN, BO, CY}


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


def test_visual_gate_comes_from_the_mean_of_the_real_tokens():
    layer, w = visualnews.VisualSelective(8, 2, 6), learnable(2, 3, 8)
    image = layer.aoa.source(torch.randn(2, 4, 6))
    means = torch.stack([w[0, :2].mean(0), w[1].mean(0)])[:, None]
    g = torch.tanh(layer.gate(layer.aoa(means, image)[0]))
    assert_same(layer(w, torch.arange(3) < tensor([[2], [3]]), image), w * g, layer, w)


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


def test_decoder_layer_matches_equations_8_to_14():
    layer, x = visualnews.DecoderLayer(VN, 3), torch.randn(1, 4, 8)
    sources = [aoa.source(torch.randn(1, 5, 8)) for aoa in layer.multi_modal]
    result, _, _ = layer(x, None, sources, torch.ones(1, 3, dtype=torch.bool), True)
    x_t = x[:, 2:3]
    x_a = layer.masked_norm(x_t + layer.masked(x_t, layer.masked.source(x[:, :3]))[0])
    C = sum(aoa(x_a, source)[0] for aoa, source in zip(layer.multi_modal, sources, strict=True))
    assert_close(result[:, 2:3], layer.feed_forward(layer.context_norm(x_a + C)))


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


ABLATIONS = [{}] + [
    {name: False}
    for name in (
        "entity_guide",
        "pointer",
        "visual_selective",
        "position_lstm",
        "entity_tags",
        "image",
    )
]
ABLATIONS.append(
    {name: False for change in ABLATIONS[:-1] for name in change}
)  # the plain Transformer


@pytest.mark.parametrize("ablation", ABLATIONS, ids=str)
def test_the_loss_equals_that_of_the_whole_mixed_distribution(ablation):
    model, batch = build(visualnews, **ablation)
    expected = 0
    for t in range(1, batch.caption.shape[1]):
        log_p, target = (
            model.probabilities(*decoded(model, batch, batch.caption[:, :t]))[:, -1].log(),
            batch.caption[:, t],
        )
        assert_close(log_p.exp().sum(1), torch.ones(6))
        expected += F.nll_loss(log_p, target, ignore_index=PAD, reduction="sum")
    assert_close(model(batch), expected)


@pytest.mark.parametrize(
    "paper, ablation",
    [(visualnews, change) for change in ABLATIONS]
    + [
        (goodnews, change)
        for change in ({}, {"encoding": "none"}, {"image": False}, {"templates": False})
    ],
)
def test_every_parameter_gets_a_gradient(paper, ablation):
    model, batch = build(
        paper, **ablation, **({"decoder_layers": 2} if paper is visualnews else {})
    )
    model(batch).backward()
    assert [
        name
        for name, p in model.named_parameters()
        if p.grad is None or not p.grad.abs().max() > 1e-7
    ] == []


def test_cached_decoding_equals_uncached():
    model, batch = build(visualnews, decoder_layers=2, max_length=8)
    tokens = batch.caption[:, :1]
    for _ in range(8):
        log_p = model.probabilities(*decoded(model, batch, tokens))[:, -1].log()
        log_p[:, [PAD, BOS, UNK]] = -torch.inf
        tokens = torch.cat([tokens, log_p.argmax(1, keepdim=True)], 1)
    assert model.generate(batch) == [
        list(itertools.takewhile(EOS.__ne__, row)) for row in tokens[:, 1:].tolist()
    ]
    (whole, memory), cache = decoded(model, batch, tokens), ()
    for t in range(9):
        step = model.decode(
            model.embedding(tokens[:, t : t + 1], model.embedding.positions(9)[t:]), memory, cache
        )
        assert_close((step.x[:, 0], step.switches[:, 0]), (whole.x[:, t], whole.switches[:, t]))
        cache = step.cache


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


@pytest.mark.parametrize("tags", [True, False])
def test_without_entity_tags_unknown_names_are_unk(tags):
    _, batch = build(visualnews, entity_tags=tags, min_count=12)
    for ids in (batch.article, batch.entities, batch.caption):
        assert ((ids >= FIRST_TAG) & (ids < FIRST_WORD)).any() == tags
    assert (batch.entities == UNK).any() != tags


def test_the_headline_is_read_before_the_article_only_if_asked_for():
    rows = [row | {"headline": "Jane Brown wins in Madrid again"} for row in invented_news()]
    corpus = prepared(row | {"image": ""} for row in rows)
    texts = {}
    for length in (0, 3, 99):
        model, batch = build(visualnews, corpus, headline_length=length)
        texts[length] = model.vocabulary.decode(batch.article[0][batch.article[0] != PAD])
        _, entities = model.collate(corpus).read_back(0, [])
        assert ("Madrid" in [entity.text for entity in entities]) == (length == 99)
    assert texts[3][:1] == [PERSON] and texts[3][2:] == texts[0]  # the unknown name is one tag
    assert texts[99][-len(texts[0]) :] == texts[0] and len(texts[99]) == len(texts[0]) + 5


def test_a_copy_bias_makes_the_model_copy():
    model, batch = build(visualnews, max_length=4)
    model.output.bias.data[-1] = 50  # a word to generate at any cost
    copied = model.generate(batch, copy_bias=30.0)
    for ids, *texts in zip(copied, batch.article, batch.entities, strict=True):
        assert set(ids) <= set(torch.cat(texts).tolist())
    assert model.generate(batch) == [[len(model.vocabulary) - 1] * 4] * 6 != copied


def test_tag_cleaning_picks_the_most_frequent_entity_of_the_type():
    entities = [ANN, ROME, ROME, ROME, BO, CY, BO._replace(sentence=4)]
    assert visualnews.clean_tags([PERSON, "in", GPE, DATE], entities) == [BO, "in", ROME, ""]
    assert visualnews.clean_tags([PERSON], [CY, ANN]) == [CY]  # a tie goes to the first mention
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
    model, _ = build(visualnews, max_length=1, pointer=False)
    model.output.bias.data[FIRST_TAG] = 50
    cleaned, dropped = (
        visualnews.predict(model, news_corpus(), np.arange(1), visualnews.Decoding(on))[0]
        for on in (True, False)
    )
    assert (cleaned.template, dropped.caption) == ("PERSON_", "")
    assert cleaned.entities == [{"text": cleaned.caption, "tag": "PERSON"}]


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
def test_a_model_that_never_ends_a_caption_still_returns_one(paper):
    model, batch = build(paper, max_length=7)
    model.output.bias.data[[EOS, UNK, PAD, BOS]] = tensor([-1e4, 20, 20, 20])
    for beam in [1, 3]:
        for ids in model.generate(batch, beam):
            assert len(ids) == 7 and min(ids) >= FIRST_TAG
    assert not {"<", "_"} & set(paper.predict(model, news_corpus(), np.arange(1))[0].caption)


@both_models
def test_a_model_that_loops_does_so_only_with_the_papers_decoding(paper):
    model, _ = build(paper, max_length=12)
    model.output.bias.data[[EOS, FIRST_WORD]] = tensor([-1e4, 50])

    def different_trigrams(**decoding):
        [result] = paper.predict(model, news_corpus(), np.arange(1), paper.Decoding(**decoding))
        return len({tuple(result.words[i : i + 3]) for i in range(10)})

    assert different_trigrams(no_repeat_ngram=0) == 1 and different_trigrams() == 10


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
    for beam in [1, 3]:
        results = paper.predict(model, corpus, np.arange(6), paper.Decoding(beam=beam))
        assert any(r.entities for r in results) and not any("_" in r.caption for r in results)


def test_goodnews_works_as_a_whole():
    works_as_a_whole(goodnews, sentences=12)


def test_visualnews_works_as_a_whole():
    works_as_a_whole(visualnews, article_length=40)


@both_models
def test_the_model_can_memorise_a_batch(paper):
    model, batch = build(paper, hidden=32, min_count=1)
    optimizer = torch.optim.Adam(model.parameters(), 0.004)
    for _ in range(300):
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
    decoding = goodnews.Decoding("none") if paper is goodnews else visualnews.Decoding()
    results = paper.predict(
        model, news_corpus(), np.array([0, 3, 4, 5]), decoding
    )  # the train split's
    assert [result.caption for result in results] == [result.reference for result in results]


# ---- Metrics --------------------------------------------------------------------------------


def test_bleu_clips_counts_and_penalises_brevity():
    pairs = metrics.pair_up(["the cat sat on a mat"], ["the the cat sat"])
    brevity = math.exp(1 - 6 / 4)
    expected = [3 / 4, (3 / 4 * 2 / 3) ** (1 / 2), (3 / 4 * 2 / 3 * 1 / 2) ** (1 / 3)]
    assert metrics.bleu(pairs)[:3] == approx([brevity * p for p in expected])


def test_meteor_matches_a_worked_example():
    # the (0.25) and dog (0.75) match exactly, runs by its stem (0.6 × 0.75), in two chunks.
    precision, recall = 1.45 / 1.75, 1.45 / 2.75
    f_mean = precision * recall / (0.85 * precision + 0.15 * recall)
    pairs = metrics.pair_up(["the dog was running home"], ["the dog runs"])
    assert metrics.meteor(pairs) == approx(f_mean * (1 - 0.6 * (2 / 3) ** 0.2))


def test_meteor_aligns_in_few_chunks():
    assert metrics.align("the dog".split(), "the cat saw the dog".split()) == [(0, 3), (1, 4)]


def test_rouge_l_matches_a_worked_example():
    precision, recall = 3 / 4, 3 / 5
    expected = 2.44 * precision * recall / (recall + 1.44 * precision)
    assert metrics.rouge_l(metrics.pair_up(["a b c d e"], ["a c e b"])) == approx(expected)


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
