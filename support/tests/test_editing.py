"""The code that a student reads is the code that runs, and an edit is never passed over."""

import importlib
import json
import re
import shutil
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch

import data
import goodnews
import visualnews
from data import one_batch, prepare
from support.base.digests import code_digest
from support.reading.sources import preparing_code
from support.runs.evaluating import evaluate_source
from support.tests.helpers import (
    ROOT,
    SMALL_IMAGES,
    TINY,
    both_models,
    demo_corpus,
    demo_source,
    edited,
    in_scratch_folder,  # noqa: F401
    refusal,
    run,
    run_json,
    train_arguments,
    trained,
    weights,
    write_rows,
)
from training import option

CONTEXT = "self.context_gates(torch.cat([*context, h], -1))"
CHOICES = '"tbb", "none")', '"tbb", "none", "max")'
MAX_POOLING = (
    '    if config.encoding == "avg":',
    (
        '    if config.encoding == "max":\n        return vectors.amax(0)\n'
        '    if config.encoding == "avg":'
    ),
)
AVERAGE = "return vectors.mean(0)"


def train(capsys, paper, *more, data=None):
    """Train without --out. Returns the scores, and what was said."""
    capsys.readouterr()
    run(
        paper,
        "train",
        "--data",
        data or demo_corpus().folder,
        *TINY,
        "--epochs",
        1,
        "--json",
        *more,
    )
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


def run_folders():
    return sorted(path.parent for path in Path("runs").glob("*/run.json"))


# ---- Three ordinary edits -------------------------------------------------------------------


@pytest.mark.parametrize("edit", [f"{CONTEXT} / 2", f"F.layer_norm({CONTEXT}, [64])"])
def test_an_edited_lstm_has_the_gradient_of_finite_differences(edit):
    in_float64 = ("gates.float()", "gates"), ("logits.float()", "logits")
    mine = edited(goodnews, (CONTEXT, edit), *in_float64)
    torch.manual_seed(0)
    model = mine.build(mine.Config(hidden=16, min_count=2), demo_corpus()).double().eval()
    batch = one_batch(model, demo_corpus(), range(4))
    batch = batch._replace(image=batch.image.double(), sentences=batch.sentences.double())
    weight = model.context_gates.weight
    [gradient] = torch.autograd.grad(model(batch), weight)
    direction = 1e-7 * torch.randn_like(weight)
    weight.data += direction
    above = model(batch)
    weight.data -= 2 * direction
    expected = (above - model(batch)).item() / 2
    assert (gradient * direction).sum().item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("encoding", ["avg", "wavg", "tbb"])
def test_training_fails_if_average_does(encoding):
    mine = edited(goodnews, (AVERAGE, "raise NotImplementedError"))
    with pytest.raises(NotImplementedError):
        run(mine, *train_arguments("run", "--encoding", encoding))


def test_an_encoding_that_the_code_does_not_know_is_an_error(capsys):
    message = refusal(capsys, edited(goodnews, CHOICES), *train_arguments("a", "--encoding", "max"))
    assert "no encoding max" in message
    run(edited(goodnews, CHOICES, MAX_POOLING), *train_arguments("a", "--encoding", "max"))
    assert Path("a/best.pt").exists() and "changed" not in capsys.readouterr().err


def test_changed_code_starts_a_new_run_and_undoing_it_returns_to_the_old(capsys):
    scores, _ = train(capsys, edited(goodnews), "--encoding", "avg")
    [old] = run_folders()
    commented = edited(
        goodnews,
        (AVERAGE, f"# Mine.\n    {AVERAGE}"),
        ("A_avg =", "A_mine ="),
        ("for Adam", "reworded"),
    )
    assert "has finished" in train(capsys, commented, "--encoding", "avg")[1]

    pooling = edited(goodnews, (AVERAGE, "return vectors.amax(0)"))
    _, said = train(capsys, pooling, "--encoding", "avg")
    [line] = [line for line in said.splitlines() if "a new run" in line]
    assert "goodnews.py changed" in line and f"--out {old}" in line
    _, new = run_folders()
    assert not torch.equal(weights(old)["output.weight"], weights(new)["output.weight"])
    _, said = train(capsys, pooling, "--encoding", "avg")
    assert f"{new} has finished" in said and "a new run" not in said

    again, said = train(capsys, edited(goodnews), "--encoding", "avg")
    assert again == scores and f"{old} has finished" in said


def test_with_out_changed_code_is_refused_unless_resumed_and_is_then_scored_anew(capsys):
    scores, _ = train(capsys, edited(goodnews), "--out", "run")
    mute = edited(goodnews, ("[PAD, BOS, UNK]] = -torch.inf", "[EOS]] = 99"))
    message = refusal(capsys, mute, *train_arguments("run"))
    assert "goodnews.py changed" in message and "--resume" in message and "--fresh" in message
    changed, _ = train(capsys, mute, "--out", "run", "--resume")
    assert changed["cider"] == 0 < scores["cider"]
    run(mute, "eval")
    said = capsys.readouterr().err
    assert f"Loaded {Path('run/best.pt')}" in said and "Warning: goodnews.py changed" in said
    wider = edited(goodnews, ("nn.Embedding(V, H)", "nn.Embedding(V + 1, H)"))
    assert "--fresh" in refusal(capsys, wider, "eval")


@both_models
@pytest.mark.parametrize("shape", [(4, 512), (3, 7)])
def test_changed_features_start_a_new_run(capsys, paper, shape):
    shutil.copytree(demo_corpus().folder, "copy")
    train(capsys, paper, data="copy")
    [old] = run_folders()
    np.save("copy/features.npy", np.random.default_rng(0).random((60, *shape)).astype("f2"))
    _, said = train(capsys, paper, data="copy")
    assert "features.npy changed" in said and len(run_folders()) == 2
    assert paper.load().fitted.image_dim == shape[1]
    if shape[1] == 512:
        assert "features.npy" in refusal(capsys, paper, "eval", "--run", old)
    else:
        assert "7 channels" in refusal(capsys, paper, "eval", "--run", old, "--data", "copy")


def test_an_edit_to_what_prepare_runs_is_not_hidden_by_the_cache(capsys):
    before = prepare(demo_source(), limit=4, **SMALL_IMAGES)
    mine = edited(data, ("x = network(x)", "x = 2 * network(x)"))
    after = mine.prepare(demo_source(), limit=4, **SMALL_IMAGES)
    assert np.allclose(after.features, 2 * before.features, atol=1e-3)
    assert "other code" not in capsys.readouterr().err
    assert np.array_equal(mine.prepare(before.folder).features, before.features)
    assert "was prepared by other code" in capsys.readouterr().err


@pytest.mark.parametrize(
    "edit",
    [
        ('"""PERSON NORP', '"""NORP PERSON'),
        ("<= 31:", "<= 30:"),  # in sampling_problem
        ("fraction >= 0.95", "fraction >= 0.9"),  # in assign_splits
        ('normalize("NFC", _INVISIBLE', 'normalize("NFKC", _INVISIBLE'),  # in clean
    ],
)
def test_an_edit_to_cleaning_annotation_or_splits_prepares_again(edit):
    source = write_rows("a.jsonl", [{"caption": "Ann Lee", "article": "Ann Lee left Rome."}])
    assert edited(data, edit).prepare(source).folder != prepare(source).folder


def test_an_edit_to_anything_else_does_not():
    mine = edited(data, ("50 * size):", "40 * size):"))  # in similar_batches
    assert mine.preparing_code() == preparing_code()


@both_models
def test_a_model_from_build_can_be_evaluated_and_can_caption(paper):
    corpus = demo_corpus()
    model = paper.build(replace(paper.PRESETS["demo"], hidden=8, max_length=6), corpus)
    assert paper.evaluate(model)["n"] == 6
    [expected] = paper.predict(model, corpus, np.array([2]))
    article = data.spell(corpus.text(2, "article"), corpus.lexicon)
    assert paper.caption(model, article, corpus.photo(2)).caption == expected.caption


def test_fresh_sets_the_run_aside_and_starts_again(capsys):
    shutil.copytree(trained(goodnews), "run")
    for seed in (1, 2):
        run(goodnews, *train_arguments("run", "--fresh", "--seed", seed, epochs=1))
    torch.testing.assert_close(weights("run.old1"), weights(trained(goodnews)))
    assert [goodnews.load(name).config.seed for name in ("run.old2", "run")] == [1, 2]
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    assert "no run folder" in refusal(capsys, goodnews, *train_arguments("mine", "--fresh"))


def test_a_new_config_field_changes_the_folder_only_once_it_is_set():
    @dataclass(frozen=True, kw_only=True)
    class Later(goodnews.Config):
        clip: float = option(0.0, "", low=0)

    old, unset, given = (
        default_folder("goodnews", config, goodnews.Decoding(), demo_corpus())
        for config in (goodnews.Config(), Later(), Later(clip=1.0))
    )
    assert old == unset != given


def test_indentation_changes_a_digest_and_layout_does_not():
    digests = []
    for source in ("if a:\n b\n c", "if (a):\n    b  # !\n\n    c\n", "if a:\n b\nc"):
        Path("a.py").write_text(source)
        digests.append(code_digest("a.py"))
    assert digests[0] == digests[1] != digests[2]


# ---- Every equation is run ------------------------------------------------------------------


def equations(paper):
    page = (ROOT / f"docs/{paper.__name__}.md").read_text("utf-8")
    rows = page.split("to the code\n")[1].split("\n\n")[1]
    return [(paper, name) for name in dict.fromkeys(re.findall(r"`(\w+\.[\w.]+)`", rows))]


def spoil(value):
    """Something of the same type and shape that is not the same."""
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return (value + 1) * -2 - torch.arange(value.numel()).view(value.shape) % 3
    if isinstance(value, list) and value and isinstance(value[0], data.Entity):
        return [value[0]._replace(text="Nobody"), *value[1:]]
    if isinstance(value, dict):
        return {key: spoil(one) for key, one in value.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(spoil, value))
    if isinstance(value, list) and value and type(value[0]) in (torch.Tensor, float, tuple):
        return list(map(spoil, value))
    if isinstance(value, list | np.ndarray):
        return np.roll(value, 1) if isinstance(value, np.ndarray) else value[1:] + value[:1]
    return 2 * value + 0.01 if isinstance(value, float) else value


def outcome(paper, name):
    """What `train` and `eval` give, or enough of it to show this function."""
    folder = Path(f"run{len(list(Path().glob('run*')))}")
    features = "live" if name == "data.image_features" else "cached"
    small = dict(preset="demo", hidden=8, min_count=2, max_length=12, epochs=1, features=features)
    model = paper.learn(demo_corpus().folder, out=folder, device="cpu", **small)
    result = weights(folder)["output.bias"].tolist()
    model.output.bias.data[data.FIRST_TAG] += 9  # so that names are put in
    insertion = {"goodnews.random_scores": "rand", "goodnews.context_scores": "ctx"}.get(name)
    decoding = {"insertion": insertion} if insertion else {}
    evaluation = evaluate_source(paper.CAPTIONER, model, **decoding)
    return result, evaluation.scores, evaluation.captions


@pytest.mark.slow
@pytest.mark.parametrize("paper, name", equations(goodnews) + equations(visualnews))
def test_spoiling_a_function_of_the_equation_tables_changes_the_result(monkeypatch, paper, name):
    before = outcome(paper, name)
    if name.endswith(".train"):  # it returns nothing to spoil, so its source is edited
        assert outcome(edited(paper), name) == before
        assert outcome(edited(paper, ("loss.backward()", "(-loss).backward()")), name) != before
        return
    module, *path, last = name.split(".")
    owner = reduce(getattr, path, importlib.import_module(module))
    if isinstance(getattr(owner, last), type):
        owner, last = getattr(owner, last), "forward"
    function = getattr(owner, last)
    monkeypatch.setattr(owner, last, lambda *args, **named: spoil(function(*args, **named)))
    assert outcome(paper, name) != before
    monkeypatch.setattr(owner, last, function)
    assert outcome(paper, name) == before  # so it was the spoiling that showed


# ---- Your own image features ----------------------------------------------------------------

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

    scores, _ = train(capsys, paper, data="out")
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
