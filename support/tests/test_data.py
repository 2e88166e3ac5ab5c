"""Splits, sampling and annotation. The pieces from the papers are in test_all.py."""

import re
from types import SimpleNamespace

import pytest

import data
import goodnews
import metrics
from data import prepare
from support.base.digests import digest
from support.tests.helpers import (
    LEAD,
    ROW,
    SMALL_IMAGES,
    in_scratch_folder,  # noqa: F401
    patch_everywhere,
    photo,
    refusal,
    run,
    stories,
    table,
    text_corpus,
    write_rows,
)


def test_splits_follow_the_article_and_are_never_empty():
    groups = [digest(n) for n in range(5000)]
    splits = data.assign_splits(groups * 2, [""] * 10_000)
    assert splits[:5000] == splits[5000:]
    assert [splits.count(name) / 100 for name in ("train", "val", "test")] == pytest.approx(
        [91, 4, 5], abs=1
    )
    for first in range(200):
        assert set(data.assign_splits(groups[first : first + 3], [""] * 3)) == {
            "train",
            "val",
            "test",
        }
    assert data.assign_splits(["0a", "0a"], ["test", ""]) == ["test", "test"]


def test_one_article_id_or_one_text_stays_on_one_side():
    rows = [
        {"caption": "c", "article": f"Part {n} of {n // 4}.", "article_id": n // 4}
        for n in range(12)
    ]
    rows += [row | {"article_id": f"copy {n}"} for n, row in enumerate(rows)]
    splits = data.prepare(write_rows("a.jsonl", rows)).samples["split"].reshape(2, 3, 4)
    assert sorted(sorted(set(splits[:, n].flat)) for n in range(3)) == [[0], [1], [2]]


def test_words_that_look_like_tags_or_special_tokens_stay_words():
    words = ["PERSON_", "<unk>", "<eos>", "<pad>"]
    vocabulary = data.Vocabulary(words)
    ids = vocabulary.encode(words)
    assert (
        ids.min() == data.FIRST_WORD
        and data.Vocabulary([]).encode(words).tolist() == [data.UNK] * 4
    )
    ann = data.Entity("Ann", "PERSON", 0)
    assert goodnews.insert(vocabulary.decode(ids), [ann], goodnews.torch.ones(4, 1)) == words


def test_a_chain_of_shared_texts_ids_and_photos_stays_in_one_split():
    rows = []
    for n in range(3):
        own = [photo(f"{n}{k}.png", (n, k, 0)) for k in range(3)]
        chain = zip("abbc", "wwxy", [own[0], own[1], own[2], own[2]], strict=True)
        rows += [
            {"caption": "c", "article": f"{text} {n}", "article_id": f"{key}{n}", "image": image}
            for text, key, image in chain
        ]
    splits = data.prepare(write_rows("a.jsonl", rows), **SMALL_IMAGES).samples["split"]
    assert sorted(splits.reshape(3, 4).tolist()) == [[0] * 4, [1] * 4, [2] * 4]


def test_sampling_keeps_equal_numbers_of_long_enough_captions_from_each_source():
    outlets = ["post"] * 4 + ["herald"] * 2
    rows = [
        {"caption": f"A pier at sea {n}", "article": "Ann left.", "source": name, "split": "train"}
        for n, name in enumerate(outlets)
    ]
    corpus = data.prepare(write_rows("a.jsonl", [*rows, ROW]), sampling="visualnews")
    assert [len(indices) for indices in corpus.sources().values()] == [2, 2]
    assert corpus.info["skipped"]["caption outside 5 to 31 words"] == 1


def test_copies_of_a_story_stay_in_one_split():
    rows = []
    for n in range(30):
        story = f"Ann's boat {n} left, at last. It rained."
        copies = [story, story.replace("'", "’"), story.replace(". ", ".\n\n"), story.upper()]
        copies += [story.replace(",", " —"), f"<p>{story}</p>"]
        rows += [{"caption": f"Photo {k}", "article": copy} for k, copy in enumerate(copies)]
    splits = data.prepare(table("news.jsonl", rows)).samples["split"].reshape(30, 6)
    assert (splits == splits[:, :1]).all() and set(splits.flat) == {0, 1, 2}


def test_a_training_sample_that_is_also_held_out_is_skipped_and_counted():
    corpus = text_corpus(
        ("Ann's boat left.", "A boat.", "train"),
        ("ANN’S BOAT LEFT", "A boat", "test"),
        ("Bo came.", "Bo.", "val"),
        ("Bo came.", "Bo.", "train"),
        ("Bo came.", "Another photo of Bo.", "train"),  # as in GoodNews's own splits
    )
    assert corpus.captions(corpus.split("train")) == ["Another photo of Bo."]
    assert corpus.info["skipped"] == {"also in validation or test": 2}
    assert corpus.info["splits"] == {"train": 1, "val": 1, "test": 1}


@pytest.mark.slow
def test_spacy_is_given_a_long_paragraph_in_pieces_and_no_word_is_lost(monkeypatch):
    pipe, lengths = metrics.load_spacy().pipe, []

    def measured(pieces, **options):
        lengths.extend(len(piece) for piece, _ in pieces)
        return pipe(pieces, **options)

    patch_everywhere(monkeypatch, "load_spacy", lambda _: SimpleNamespace(pipe=measured))
    story = " ".join([LEAD] * 130)
    lexicon, [text] = data.annotate([story])
    assert data.spell(text, lexicon) == story and len(data.sentences(text)) == 130
    assert max(lengths) <= 10_001 < len(story)


def test_show_follows_a_sample_to_its_template(capsys):
    rows = [("Albert Einstein lived in Paris. It rained.", "Albert Einstein in snow", "test")]
    corpus = text_corpus(*rows)
    run(data, "show", "--data", corpus.folder)
    shown = dict(re.findall(r"^ *(\w+(?: \w+)?)  +(.*)", capsys.readouterr().out, re.M))
    assert shown["sentence 2"] == "It rained." and shown["template"] == "PERSON_ in snow"
    assert shown["entity set"] == "Albert Einstein Paris"
    assert "no sample 'x'" in refusal(capsys, data, "show", "x", "--data", corpus.folder)


def test_sampling_warns_of_a_copy_with_one_outlet(capsys):
    prepare(write_rows("a.jsonl", stories(3, source="post")), sampling="visualnews")
    assert "one outlet" in capsys.readouterr().err
