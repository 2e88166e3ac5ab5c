"""The ideas beyond the papers."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import data
import metrics
from data import BOS, EOS, UNK, one_batch
from experiments import plus
from experiments.closest.passages import Breaks
from experiments.plus import reranking
from support.base.messages import UserError
from support.runs.captioning import prepare_one
from support.runs.jobs import decoding_for
from support.tests.helpers import (
    demo_corpus,
    in_scratch_folder,  # noqa: F401
    refusal,
    run,
    run_json,
    text_corpus,
    train_arguments,
    weights,
)

IDEAS = "copy_unknown", "facts", "continuation", "glove", "headline", "entity_guide"


def build(corpus=None, indices=range(4), **changes):
    torch.manual_seed(0)
    corpus = corpus or demo_corpus()
    config = replace(plus.PRESETS["demo"], hidden=16, min_count=5, **{"max_length": 12} | changes)
    model = plus.Plus(config, plus.fit(config, corpus)).eval()
    return model, one_batch(model, corpus, indices)


def spelt(model, corpus, ids):
    return model.collate(corpus).words_and_entities(0, ids)[0]


def test_a_word_outside_the_vocabulary_is_copied_under_an_id_of_its_own():
    corpus = text_corpus(("quokkas met wombats", "wombats met numbats", "train"))
    model, batch = build(corpus, [0])
    _, wombats, _, numbats, _ = batch.caption[0].tolist()
    assert wombats == batch.article[0, 2] >= len(model.vocabulary) and numbats == UNK
    model.decoding = plus.Decoding(block_repeats=False)
    model.switches[0].bias.data[:] = 50  # always copy
    assert set(plus.predict(model, corpus, np.arange(1))[0].words) <= {"quokkas", "met", "wombats"}
    assert spelt(model, corpus, [wombats]) == ["wombats"]


def test_copy_clues_match_a_worked_example():
    words, source = tensor([1, 2, 3]), tensor([1, 2, 3, 4, 2, 3, 5, 3, 6])
    clues = plus.copy_clues((words[:, None] == source)[None])[0, -1]
    places = [clue.nonzero()[:, 0].tolist() for clue in clues.T]
    assert places == [[3, 6, 8], [3, 6], [3], [0, 1, 2, 4, 5, 7]]


def test_repeats_are_blocked_but_not_function_words():
    may_repeat = tensor([False] * 4 + [True, True, True, False])  # 7 and the unknown 8 have content
    log_p = plus.block_repeats(torch.zeros(1, 10), tensor([[BOS, 4, 5, 7, 8, 6, 4]]), may_repeat)
    assert log_p[0, 2:].isinf().nonzero()[:, 0].add(2).tolist() == [5, 7, 8]  # 5 has followed 4


def test_the_headline_is_read_first_and_only_if_asked():
    (model, titled), (_, plain) = build(indices=[0]), build(indices=[0], headline=False)
    length = len(demo_corpus().text(0, "headline")) + 1
    assert model.vocabulary.tokens[titled.article[0, length - 1]] == "."  # which it lacked
    assert titled.article.shape[1] == plain.article.shape[1] + length > length > 0
    assert_close(titled.vectors[0, length : length + 9], plain.vectors[0, :9])


@pytest.mark.parametrize("without", [None, *IDEAS])
def test_decoding_takes_distributions_whose_product_is_the_likelihood(monkeypatch, without):
    model, batch = build(**{without: False} if without else {})
    seen, mixture = [], plus.visualnews.mixture

    def record(*parts):
        seen.append(mixture(*parts)[:, -1])
        return mixture(*parts)

    monkeypatch.setattr(plus.visualnews, "mixture", record)
    one = one_batch(model, demo_corpus(), [0])
    [ids] = model.generate(one)
    ids = [*ids, EOS][:12]
    assert_close(torch.cat(seen).sum(1), torch.ones(len(ids)))
    expected = sum(P[0, word].log() for P, word in zip(seen, ids, strict=True))
    assert_close(model.log_likelihoods(tensor([[BOS, *ids]]), model._encode(one))[0], expected)
    assert_close(model(batch), sum(model(one_batch(model, demo_corpus(), [i])) for i in range(4)))
    assert all(g.abs().max() > 0 for g in torch.autograd.grad(model(batch), [*model.parameters()]))


@pytest.mark.parametrize("guide", [True, False])
def test_a_cut_article_and_padding_leave_every_word_within_reach(guide):
    model, batch = build(article_length=60, max_length=30, entity_guide=guide)
    together = model.log_likelihoods(batch.caption, model._encode(batch))
    assert_close(
        together, -torch.stack([model(one_batch(model, demo_corpus(), [i])) for i in range(4)])
    )
    model, batch = build(article_length=8, entity_guide=guide)
    assert model(batch) < 1000 and len(model.generate(batch)) == 4


def test_the_reward_favours_the_better_draw(monkeypatch):
    model, _ = build(self_critical_after=0, samples=2)
    batch, corpus = one_batch(model, demo_corpus(), [0]), demo_corpus()
    references = [[metrics.sentence(text)] for text in corpus.captions(corpus.split("train"))]
    model.rarity = metrics.inverse_document_frequency(references)
    model.config = replace(model.config, max_length=30)
    good, bad = batch.caption[0, 1:4].tolist(), batch.caption[0, 1:2].tolist()
    [[high, low]] = model.rewards(batch, [good, bad])
    assert (reward := high - low) > 0
    monkeypatch.setattr(model, "_search", lambda *_: [good, bad])
    captions = batch.caption[0], *(tensor([BOS, *ids, EOS]) for ids in (good, bad))
    gold, better, worse = (
        model.log_likelihoods(c[None], model._encode(batch))[0] for c in captions
    )
    assert_close(model(batch), -gold - model.config.self_critical * reward / 4 * (better - worse))


def test_a_drawn_caption_that_runs_out_of_room_earns_nothing(monkeypatch):
    model, batch = build(indices=[0], samples=2, max_length=6)
    monkeypatch.setattr(
        metrics, "cider_each", lambda pairs, rarity: [len(g.words) for g, _ in pairs]
    )
    words = batch.caption[0, 1:6].tolist()
    [[ended, forced]] = model.rewards(batch, [words[:4], words])
    assert ended > forced == 0


STORY = "we saw red boats, then we all left after dark. They said “go, row home now” as it rained."


def story(**changes):
    corpus = text_corpus((STORY, "we saw . . . . .", "train"))
    model, batch = build(corpus, [0], **changes)
    return model, batch, corpus, spelt(model, corpus, batch.article[0].tolist())


def test_a_sentence_may_be_cut_before_a_clause_but_not_inside_a_quotation():
    _, batch, _, words = story()
    marked = [
        f"{'|' * kind}{word}" for word, kind in zip([*words, ""], batch.breaks[0], strict=True)
    ]
    assert " ".join(marked[:12]) == "||we saw red boats |, then we all left |after dark |."
    assert " ".join(marked[12:]) == "||They said “ go , row home now ” |as it rained |. ||"


@pytest.mark.parametrize(
    "sentence",
    [
        "When the old pier sank, the town wept",
        "The town sold its boats, nets, and old rope",
        "The old pier was known as Long Tom",
        "The old town pier (1901) sank",
        "The old pier sank |, which upset the town |, leaving it very poor |because nobody came",
        "The pier has been shut |since before the war",
    ],
)
def test_no_cut_leaves_an_opening_phrase_half_a_list_or_a_dangling_word(sentence):
    corpus = text_corpus((sentence.replace(" |,", ",").replace("|", ""), "a", "train"))
    text = corpus.text(0, "article")
    cuts = np.flatnonzero(Breaks(corpus.lexicon)(text) == 1)
    assert [corpus.lexicon[word] for word in text["word"][cuts]] == re.findall(r"\|(\S+)", sentence)


@pytest.mark.parametrize(
    "caption, expected",
    [
        ("we saw red boats , then we all left after dark .", 0),
        ("we saw red boats . They said “ go , row home now ” .", 0),
        ("we saw red boats . ” .", 1),
        ("They said “ go , row home now ” as it rained .", 0),
        ("we all left .", 1),  # the second "we" is not the one that was being copied
        ("red boats .", 1),
        ("we saw red .", 2.5),
        ("we saw red boats", 2.5),
        ("we saw red boats . .", 2.5),
    ],
)
def test_splices_match_worked_examples(caption, expected):
    _, batch, _, words = story()
    ids = dict(zip(words, batch.article[0].tolist(), strict=True))
    article, ahead, total = torch.nn.functional.pad(batch.article, (0, 1)), batch.breaks == 2, 0
    for word in [*map(ids.get, caption.split()), EOS]:
        count, free = plus.splices(ahead, article, batch.breaks, ids["."], 100)
        ahead = plus.follow_passage(tensor([[word]]), article, batch.breaks, ids["."], free)
        total += count[0, word]
    assert total == expected


def test_the_splice_cost_makes_even_an_untrained_model_write_whole_clauses():
    model, _, corpus, _ = story(splice_cost=25, max_length=30)

    def sentences(share):
        how = plus.Decoding(splice_share=share)
        return plus.predict(model, corpus, np.arange(1), how)[0].caption.split(".")

    clauses = {
        "we saw red boats",
        "we saw red boats, then we all left",
        STORY.split(".")[0],
        "They said “go, row home now”",
        "They said “go, row home now” as it rained",
    }
    *whole, rest = sentences(1)
    assert whole and not rest and {text.strip() for text in whole} <= clauses
    assert sentences(0)[0] not in clauses


def test_reranking_chooses_the_expected_words_and_length_but_never_a_splice():
    model, batch, _, words = story(splice_cost=25, max_length=30)
    word_of = dict(zip(batch.article[0].tolist(), words, strict=True))

    def written(wanted, length):
        chance = {word.lower(): 0.9 if word in wanted else 0.001 for word in words}
        rarity = {word: float(word.isalpha()) for word in chance}
        expected = reranking.Expected(chance, rarity, np.array([length]))
        [ids] = model.generate(batch._replace(expected=[expected]), beam=3)
        return data.detokenize([word_of[i] for i in ids])

    assert written({"boats"}, 4) == "we saw red boats."
    assert written({"rained"}, 9) == "They said “go, row home now” as it rained."
    assert written({"left"}, 3) == "we saw red boats, then we all left."  # and not "we all left."


@pytest.mark.parametrize("article", ["boats hit boats.", "boats sank at night", "Who sank?"])
def test_an_article_of_one_sentence_is_a_caption(article):
    corpus = text_corpus((article, "we saw", "train"))
    model, _ = build(corpus, [0], splice_cost=25)
    assert plus.predict(model, corpus, np.arange(1))[0].caption == article


@pytest.mark.parametrize("headline, stop", [("Boat sinks", "."), ("“We lost it!”", "")])
def test_a_headline_ends_once_and_hides_no_quotation(headline, stop):
    article = "“We lost the old boat, the nets and hope,” she said."
    corpus = prepare_one(article, None, text_corpus(("a", "b", "train")).parts, headline)
    config = replace(plus.PRESETS["demo"], image=False)
    model = plus.Plus(config, plus.Fitted(["."], 0, data.word_vectors(["."], corpus)))
    batch = one_batch(model, corpus, [0])
    words = spelt(model, corpus, batch.article[0].tolist())
    assert data.detokenize(words) == f"{headline}{stop} {article}"
    assert batch.breaks[0, words.index(",")] == 0


@pytest.mark.slow
def test_plus_trains_with_its_reward_resumes_and_captions(capsys):
    more = "--self-critical-after", 1, "--max-length", 20, "--photo-match"
    run(plus, *train_arguments("whole", *more))
    for epochs in (1, 2):
        run(plus, *train_arguments("parts", *more, epochs=epochs))
    assert_close(weights("parts"), weights("whole"), atol=0, rtol=0)
    assert run_json(capsys, plus, "eval", "--beam", 2, "--length-penalty", 0.5)["n"] == 6
    Path("story.txt").write_text("Ana Ruiz sailed a boat in Oslo.")
    more = (
        "--article",
        "story.txt",
        "--image",
        demo_corpus().record(0)["image"],
        "--headline",
        "Ahoy",
    )
    assert run_json(capsys, plus, "caption", *more)["caption"]


@pytest.mark.slow
def test_with_the_photo_match_the_pictured_event_is_read_first():
    corpus = demo_corpus(400)
    model, _ = build(corpus, photo_match=True)

    def hits(corpus):
        """How often the first sentence after the headline has the caption's person."""
        count = 0
        for index in corpus.split("test"):
            text, _ = model.collate(corpus)._article(index)
            first = data.spell(data.sentences(text)[0], corpus.lexicon)
            names = data.entities(corpus.text(index, "caption"), corpus.lexicon)
            count += all(name.text in first for name in names)
        return count / 40

    shuffled = corpus.with_shuffled_images(corpus.split("test"))
    assert hits(corpus) > 0.7 and hits(shuffled) < 0.5
    own, other = (one_batch(model, c, corpus.split("test")[:1]) for c in (corpus, shuffled))
    assert own.facts.shape[2] == 8 and not torch.equal(own.facts[..., 6:], other.facts[..., 6:])


def test_with_the_photo_match_a_caption_starts_at_the_headline_or_the_best_sentence():
    model, batch = build(indices=range(24), photo_match=True, splice_cost=25.0, max_length=30)

    def starts():
        """For each caption, the first sentence read that opens with its first four words."""
        for ids, text, breaks in zip(
            model.generate(batch), batch.article, batch.breaks, strict=True
        ):
            places = (breaks == 2).nonzero()[:, 0]
            yield [text[i : i + 4].tolist() for i in places].index(ids[:4])

    assert set(starts()) == {0, 1} and len(batch.expected) == 24
    model.fitted = model.fitted._replace(chooser=None)
    assert max(starts()) > 1


def test_settings_that_only_visual_news_follows_are_refused(capsys):
    with pytest.raises(UserError, match="are for Visual News"):
        plus.Config(headline_length=24)
    assert "--copy-bias" in refusal(capsys, plus, "eval", "--copy-bias", 1)


def test_no_word_comes_twice_in_a_row_unless_the_decoding_is_the_papers():
    model, _, corpus, _ = story()
    model.output.bias.data[model.vocabulary.encode(["."])] = 50

    def doubled(decoding):
        how = decoding_for(plus.CAPTIONER, {}, decoding, block_repeats=False)
        words = plus.predict(model, corpus, np.arange(1), how)[0].words
        return any(a == b for a, b in zip(words, words[1:], strict=False))

    assert doubled("paper") and not doubled("ours")


def test_the_part_that_it_reads_is_the_headline_and_the_articles_opening():
    corpus = demo_corpus()
    model, _ = build(article_length=30, entity_guide=False)
    [read] = plus.CAPTIONER.reads(model, corpus, [0])
    opening = read.removeprefix(f"{corpus.spelt(0, 'headline')} .").strip()
    article = corpus.spelt(0, "article")
    assert opening != read and article.startswith(opening) and 0 < len(opening) < len(article)
