"""metrics.py beside pycocoevalcap, on random captions and on real ones."""

import gzip
import json
import random
import time
import unicodedata

import numpy as np
import pytest
from pytest import approx

import metrics
from support.tests.helpers import (
    in_scratch_folder,  # noqa: F401
    needs,
    output,
    real_data,
    run_json,
    write_rows,
)

WORDS = "the a Dog dog dogs José ran, running in on Rome. Rome 3 well-known ’s — fast".split()


KEYS = ("bleu1", "bleu2", "bleu3", "bleu4", "rouge_l", "cider")


def random_pairs(seed):
    rng = random.Random(seed)

    def caption(shortest):
        return " ".join(
            rng.choices(WORDS[: rng.randint(3, len(WORDS))], k=rng.randint(shortest, 14))
        )

    references = [[caption(1) for _ in range(rng.choice((1, 1, 2, 4)))] for _ in range(40)]
    return references, ["", references[1][0], "—", *(caption(0) for _ in range(37))]


@pytest.mark.parametrize("seed", range(20))
def test_scores_equal_pycocoevalcap(seed):
    needs("pycocoevalcap")
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    (references, generations), cased = random_pairs(seed), bool(seed % 2)

    def table(rows):
        return {
            i: [" ".join(metrics.normalise(t, cased)) for t in row] for i, row in enumerate(rows)
        }

    both = table(references), table([generation] for generation in generations)
    theirs = [
        *Bleu(4).compute_score(*both, verbose=0)[0],
        Rouge().compute_score(*both)[0],
        Cider().compute_score(*both)[0],
    ]
    ours = metrics.score(references, generations, cased, spacy=None)
    assert [ours[key] for key in KEYS] == approx([100 * x for x in theirs], abs=1e-6, rel=0)


@pytest.mark.parametrize("seed", range(10))
def test_scores_are_bounded_ignore_order_and_peak_at_the_reference(seed):
    references, generations = random_pairs(seed)
    scores = metrics.score(references, generations, spacy=None)
    assert scores == approx(metrics.score(references[::-1], generations[::-1], spacy=None))
    assert all(0 <= value <= (1000 if key == "cider" else 100) for key, value in scores.items())
    same = [f"{reference[0]} number {i} of them" for i, reference in enumerate(references)]
    perfect = metrics.score(same, same, spacy=None)
    assert perfect == approx(dict.fromkeys(perfect, 100) | {"n": 40, "cider": 1000})
    assert set(metrics.score(same, [""] * 40, spacy=None).values()) == {0, 40}


@pytest.mark.parametrize("seed", range(10))
def test_entity_matches_are_bounded_and_partial_includes_exact(seed):
    rng, names = random.Random(seed), ["Ann Lee", "Lee", "Bo Lee", "the US", "US", "Ann", "the"]
    for _ in range(50):
        generated, wanted = (rng.choices(names, k=rng.randint(0, 5)) for _ in range(2))
        exact, partial = (len(metrics.match_entities(generated, wanted, p)) for p in (False, True))
        assert exact == sum(min(generated.count(name), wanted.count(name)) for name in names)
        assert exact <= partial <= min(len(generated), len(wanted))


def test_the_function_and_the_command_score_untidy_text_as_they_do_tidy_text(capsys):
    tidy = ["José García won in Málaga today.", "Zoë sails to Oslo at last."]
    untidy = [unicodedata.normalize("NFD", text).replace(" ", "\xa0 ") + "\ud83d" for text in tidy]
    rows = [{"caption": a, "generation": b} for a, b in zip(tidy, untidy, strict=True)]
    scores = run_json(capsys, metrics, write_rows("p.jsonl", rows))
    assert scores == metrics.score(tidy, untidy) == metrics.score(tidy, tidy)
    assert (scores["cider"], scores["ne_recall"]) == approx((1000, 100))


def test_the_time_grows_as_the_number_of_references_does():
    def seconds(count):
        references = [f"boat {n} left pier {n + 1} on day {n + 2}" for n in range(count)]
        started = time.process_time()
        metrics.score([references, "a pier"], ["boat 1 left", "a pier"], spacy=None)
        return time.process_time() - started

    assert seconds(3000) < 30 * seconds(300)  # it would be 100 times if the time were quadratic


@pytest.mark.parametrize(
    "references, generations, error",
    [
        ({1: ["a dog"]}, {1: ["a cat"]}, TypeError),
        ("a dog", "a cat", TypeError),
        (["a dog", " "], ["a dog", ""], ValueError),
        ([["a dog", ""]], ["a dog"], ValueError),
    ],
)
def test_score_refuses_what_it_would_misread(references, generations, error):
    with pytest.raises(error):
        metrics.score(references, generations, spacy=None)


def test_the_longest_pair_allowed_is_scored_in_seconds():
    started = time.process_time()
    scores = metrics.score(["a b " * 1250], ["b a " * 1250], spacy=None)
    assert scores["rouge_l"] == approx(100 * 2499 / 2500)
    assert len(metrics.match_entities(["X b"] * 1250, ["X c", "b"] * 600, partial=True)) == 1200
    assert time.process_time() - started < 5


def test_a_file_against_itself_in_another_order_differs_by_exactly_0(capsys):
    generations = ["Ann Lee sails boat 0.", "Bo sails to Oslo.", "A boat.", "Ann Lee in Rome."]
    files = output("a.jsonl", generations), output("b.jsonl", generations, ids=[2, 0, 3, 1])
    against = run_json(capsys, metrics, files[0], "--against", files[1])["against"]
    assert against == dict.fromkeys(against, {"difference": 0, "low": 0, "high": 0})
    assert {"bleu4", "meteor", "cider", "ne_recall"} < set(against)


@pytest.mark.parametrize("protocol", metrics.PROTOCOLS)
def test_the_bootstrap_resamples_the_same_scores_that_are_printed(protocol):
    pairs = random_pairs(0)
    printed = metrics.score(*pairs, protocol=protocol)
    summed = metrics.scores_of(metrics.sample_counts(*pairs, protocol=protocol))
    for name in metrics.SCORE_NAMES | metrics.ENTITY_SCORE_NAMES:
        assert summed[name] == approx(printed[name])


def known(scores):
    return [scores[key] for key in ("bleu1", "bleu4", "rouge_l", "cider")]


def test_pycocoevalcaps_values_on_real_generations(capsys):
    path = real_data("tell-generations/generations.jsonl")
    assert known(run_json(capsys, metrics, path)) == approx(
        [26.520593, 7.898333, 23.906860, 41.289774], abs=1e-6
    )
    assert known(run_json(capsys, metrics, path, "--cased")) == approx(
        [25.379923, 7.224016, 23.036610, 40.730652], abs=1e-6
    )


@pytest.mark.slow
def test_pycocoevalcaps_values_on_the_guardian_corpus():
    with gzip.open(real_data("guardian/news.jsonl.gz")) as file:
        rows = [row for row in map(json.loads, file) if row["split"] == "test"]
    references = [row["caption"] for row in rows]
    lead = metrics.score(
        references, [" ".join(row["article"].split()[:18]) for row in rows], spacy=None
    )
    headline = metrics.score(references, [row["headline"] for row in rows], spacy=None)
    # pycocoevalcap was given the text with its accents composed, which changes two captions.
    assert known(lead) == approx([16.576617, 2.495466, 13.432440, 26.053641], abs=1e-6)
    assert known(headline) == approx([11.046856, 1.589876, 12.940720, 28.981874], abs=1e-6)
    coco = metrics.score(references, [row["headline"] for row in rows], spacy=None, protocol="coco")
    assert coco["cider"] == approx(30.86, abs=0.01)


def test_the_style_of_quotation_marks_changes_no_entity():
    curly = ["Petra D’Arcy holds the children’s prize.", "Ann Farrant’s fans sing “Hey Jude”."]
    straight = [text.replace("’", "'").replace("“", '"').replace("”", '"') for text in curly]
    assert metrics.find_entities(curly) == metrics.find_entities(straight)
    assert metrics.score(curly, straight)["ne_recall"] == 100


def test_an_interval_over_seeds_seldom_shows_a_difference_where_there_is_none():
    rng = np.random.default_rng(0)
    found = [
        metrics.interval_over_seeds(*rng.normal(20, 3, (2, 3)), np.zeros(2)) for _ in range(100)
    ]
    assert 1 <= sum(not one["low"] < 0 < one["high"] for one in found) <= 9
