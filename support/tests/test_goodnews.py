"""GoodNews is right under a student's edits. Its equations are in test_all.py."""

import random
from pathlib import Path

import pytest
import torch

import data
import goodnews
from data import one_batch
from support.tests.helpers import (
    AVERAGE,
    demo_corpus,
    edited,
    in_scratch_folder,  # noqa: F401
    refusal,
    run,
    train_arguments,
)


@pytest.mark.parametrize("seed", range(10))
def test_insertion_fills_with_the_right_tag_and_repeats_only_when_it_must(seed):
    rng, tags = random.Random(seed), data.TAGS[:3]
    for _ in range(50):
        entities = [
            data.Entity(f"{t}{rng.randrange(3)}", t, n)
            for n, t in enumerate(rng.choices(tags, k=rng.randrange(7)))
        ]
        template = rng.choices(
            ["in", "PERSON_", *(data.Tag(f"{t}_") for t in tags)], k=rng.randrange(9)
        )
        filled = goodnews.insert(template, entities, goodnews.random_scores(entities, rng))
        slots = list(zip(template, filled, strict=True))
        assert all(new == old for old, new in slots if not isinstance(old, data.Tag))
        for tag in tags:
            names = {e.text for e in entities if e.tag == tag}
            used = [
                new and new.text
                for old, new in slots
                if isinstance(old, data.Tag) and old.name == tag
            ]
            assert set(used) <= (names or {""}) and len(set(used)) == min(
                len(used), max(1, len(names))
            )


CONTEXT = "self.context_gates(torch.cat([*context, h], -1))"


CHOICES = '"tbb", "none")', '"tbb", "none", "max")'


MAX_POOLING = (
    '    if config.encoding == "avg":',
    (
        '    if config.encoding == "max":\n        return vectors.amax(0)\n'
        '    if config.encoding == "avg":'
    ),
)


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
