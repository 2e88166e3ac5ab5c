"""A user's own image features."""

from pathlib import Path

import numpy as np
import pytest

import data
import goodnews
from data import prepare
from support.runs.descriptions import text_digest
from support.tests.helpers import (
    BOATS,
    both_models,
    demo_corpus,
    in_scratch_folder,  # noqa: F401
    patch_everywhere,
    refusal,
    run,
    run_json,
    snapshot,
    table,
    train_by_default,
    trained,
    write_rows,
)


def test_features_for_several_tables_are_refused(capsys):
    table("news/train.jsonl"), table("news/test.jsonl"), np.save("f.npy", np.ones((6, 4)))
    assert "'split' column" in refusal(capsys, data, "prepare", "news", "--image-features", "f.npy")


def test_own_features_keep_the_photos_for_the_gallery():
    photo = demo_corpus().record(0)["image"]
    table("news.jsonl", [row | {"image": photo} for row in BOATS]), np.save("f.npy", np.eye(3))
    assert data.prepare("news.jsonl", image_features="f.npy").photo(2) == photo


ROWS = [
    {"caption": f"Boat {n}" * (n != 1), "article": f"Ann sailed {n} boats.", "split": split}
    for n, split in enumerate(["train"] * 4 + ["val"] * 2 + ["test"] * 2)
]


@both_models
@pytest.mark.parametrize("shape", [(3, 5), (5,)])
def test_own_features_train_evaluate_and_caption(capsys, paper, shape):
    features = np.random.default_rng(0).standard_normal((8, *shape))
    np.save("all.npy", features)
    source = write_rows("a.jsonl", [row | {"image": "absent.jpg"} for row in ROWS])
    run(data, "prepare", source, "--image-features", "all.npy", "--out", "out")
    corpus = prepare("out")
    kept = np.delete(features, 1, 0)  # the record with the blank caption
    assert np.allclose(corpus.features, kept.reshape(7, -1, 5), atol=2e-3)
    assert len(prepare(source, image_features="all.npy", limit=3).features) == 2

    scores, _ = train_by_default(capsys, paper, data="out")
    assert (
        run_json(capsys, paper, "eval", "--data", source, "--image-features", "all.npy") == scores
    )
    assert "--image-features" in refusal(capsys, paper, "eval", "--data", source)
    Path("story.txt").write_text(ROWS[7]["article"])
    np.save("one.npy", features[7])
    [expected] = paper.predict(paper.load(), corpus, np.array([6]))
    how = "caption", "--article", "story.txt"
    result = run_json(capsys, paper, *how, "--image-features", "one.npy", "--explain", "a.html")
    assert result["caption"] == expected.caption
    assert "--image-features" in refusal(capsys, paper, *how, "--image", "photo.jpg")
    assert "shape" in refusal(capsys, paper, *how, "--image-features", "all.npy")
    assert "resnet18" in refusal(
        capsys, paper, *how, "--image-features", "one.npy", "--run", trained(paper)
    )


@pytest.mark.parametrize(
    "array, words",
    [
        (np.ones((7, 5)), "has 7 rows. Give one for each of the 8 records"),
        (np.ones(8), "shape (8,)"),
        (np.ones((8, 2, 2, 5)), "shape (8, 2, 2, 5)"),
        (np.ones((8, 0)), "shape (8, 0)"),
        (np.full((8, 5), np.nan), "no finite float16"),
        (np.full((8, 5), 1e6), "no finite float16"),
        (np.full((8, 5), "a"), "no finite float16"),
        (np.full((8, 5), None), "no .npy file of numbers"),
    ],
)
def test_features_of_a_wrong_shape_or_kind_are_refused_in_one_line(capsys, array, words):
    np.save("all.npy", array)
    how = write_rows("a.jsonl", ROWS), "--image-features", "all.npy", "--out", "out"
    assert words in refusal(capsys, data, "prepare", *how) and not Path("out").exists()


def test_a_prepared_folder_takes_other_features_without_being_annotated_again(capsys, monkeypatch):
    old = demo_corpus()
    before = snapshot(old.folder)
    patch_everywhere(monkeypatch, "load_spacy", None)
    np.save("f.npy", np.arange(60 * 5).reshape(60, 5))
    how = "prepare", old.folder, "--image-features", "f.npy"
    assert "--out NEW" in refusal(capsys, data, *how)
    run(data, *how, "--out", "new"), run(data, *how, "--out", "new")
    new = prepare("new")
    assert new.features.tolist() == np.load("f.npy")[:, None].tolist()
    assert text_digest(new) == text_digest(old) and new.record(7) == old.record(7)
    assert new.info["digest"] != old.info["digest"]
    assert goodnews.build(goodnews.Config(hidden=8), new).fitted.image_dim == 5

    np.save("f.npy", np.ones((60, 5)))
    for out in ("new", old.folder):
        assert "other data" in refusal(capsys, data, *how, "--out", out)
    np.save("f.npy", np.ones((59, 5)))
    assert "60 lines" in refusal(capsys, data, *how, "--out", "short")
    assert snapshot(old.folder) == before and not Path("short").exists()


def test_rows_that_differ_only_in_their_features_are_no_repeats():
    np.save("f.npy", [[0.0, 1], [1, 0], [0, 1]])
    corpus = prepare(table("news.jsonl", [BOATS[0]] * 3), image_features="f.npy")
    assert corpus.features.tolist() == [[[0, 1]], [[1, 0]]]
    assert corpus.info["skipped"] == {"repeated record": 1}
