"""One rule says when two samples are the same, for the splits and for the checkpoint."""

import pytest

import goodnews
from support.reading.sameness import fingerprints, marks_of
from support.tests.helpers import LEAD, REST, in_scratch_folder, text_corpus, write_rows  # noqa: F401

SIGN_OFF = "Follow the Post on social media, and sign up for our free morning newsletter today."


def story(n):
    return f"Boat {n} left. {LEAD} {REST} It took {n} days."


def are_the_same(samples):
    """Whether the first two of these (caption, article) pairs are."""
    first, second, *_ = fingerprints([marks_of(*sample) for sample in samples])
    return bool(set(first) & set(second))


@pytest.mark.parametrize("version", ["{} Update {}.", "Update {1}. {0}"])
def test_a_story_is_the_same_as_its_updates_however_many_versions_and_photos_it_has(version):
    samples = [(f"Photo {k}", version.format(story(0), n)) for k in range(9) for n in range(9)]
    assert are_the_same(samples) and not are_the_same(samples[::9])


@pytest.mark.parametrize("signed", [f"{{}} {SIGN_OFF}", f"{SIGN_OFF} {{}}"])
def test_an_end_that_many_stories_share_is_no_evidence(signed):
    captions = ["File photo."] * 2 + [f"Boat {n}" for n in range(4)]
    samples = [(caption, signed.format(story(n))) for n, caption in enumerate(captions)]
    assert not are_the_same(samples) and are_the_same([samples[0], *samples])


def test_a_story_and_its_update_share_a_split():
    rows = [(story(n) + more, f"Boat {n}") for more in ("", " It was updated.") for n in range(40)]
    first, updated = text_corpus(*rows).samples["split"].reshape(2, 40)
    assert (first == updated).all() and set(first) == {0, 1, 2}


def test_a_training_sample_whose_update_is_held_out_is_skipped():
    rows = [(story(0), "A boat", "train"), (f"By Jo Marsh. {story(0)}", "A boat", "test")]
    corpus = text_corpus(*rows, (story(0), "Another photo", "train"))
    assert corpus.captions(corpus.split("train")) == ["Another photo"]


def test_a_checkpoint_knows_an_update_and_takes_no_sign_off_for_one():
    rows = [(f"{story(n)} {SIGN_OFF}", f"Boat {n}" if n else "File photo.") for n in range(6)]
    corpus = text_corpus(*((*row, "train") for row in rows))
    model = goodnews.build(goodnews.Config(hidden=8), corpus)
    new = [{"article": f"{story(n)} {SIGN_OFF}", "caption": "File photo."} for n in (7, 8)]
    update = {"article": f"{story(1)} It was updated.", "caption": "Boat 1"}
    scores = goodnews.evaluate(model, write_rows("new.jsonl", [*new, update]))
    assert (scores["n"], scores["n_trained_on"]) == (2, 1)
