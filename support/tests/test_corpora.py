"""A model gets only a corpus that suits it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import data
import goodnews
from data import prepare
from support.base.resnets import fetch_resnet
from support.tests.helpers import (
    SMALL_IMAGES,
    TEXT_MODEL,
    both_models,
    demo_corpus,
    demo_source,
    in_scratch_folder,  # noqa: F401
    refusal,
    run,
    run_json,
    stories,
    text_corpus,
    train_arguments,
    trained,
    write_rows,
)


@both_models
@pytest.mark.slow
def test_a_checkpoint_brings_its_own_vocabulary_to_another_corpus(capsys, paper):
    articles = json.loads((demo_source() / "captioning_dataset.json").read_text())
    backwards = dict(reversed(list(articles.items())[:20]))  # so that its lexicon differs
    shutil.copytree(demo_source(), "other")
    Path("other/captioning_dataset.json").write_text(json.dumps(backwards))
    model, other = paper.load(trained(paper)), prepare("other", **SMALL_IMAGES)
    assert other.lexicon[:20] != demo_corpus().lexicon[:20]
    assert paper.predict(model, other, np.arange(20))[::-1] == paper.predict(
        model, demo_corpus(), np.arange(20)
    )
    assert run_json(capsys, paper, "eval", "--run", trained(paper), "--data", "other")["n"] == 2


@both_models
@pytest.mark.slow
def test_features_from_another_resnet_are_refused_by_name(capsys, paper):
    state = torch.load(fetch_resnet("resnet18"), weights_only=True)
    state["layer4.1.bn2.bias"] += 1
    torch.save(state, "tuned.pt")
    other = prepare(demo_source(), "other", resnet="tuned.pt", image_size=64, limit=3)
    message = refusal(capsys, paper, "eval", "--run", trained(paper), "--data", other.folder)
    assert "from resnet18" in message and "tuned.pt" in message
    text_only = text_corpus(("a", "b", "test")).folder
    assert "has none" in refusal(
        capsys, paper, "eval", "--run", trained(paper), "--data", text_only
    )
    assert "cannot apply" in refusal(capsys, paper, *train_arguments("run", "--resnet", "resnet50"))


@pytest.mark.slow
def test_other_word_vectors_are_refused_by_name(capsys):
    for name, scale in (("mine.txt", 1), ("other.txt", 2)):
        Path(name).write_text(
            "".join(f"{w} {scale * n % 7} {n % 3}\n" for n, w in enumerate(demo_corpus().lexicon))
        )
    run(goodnews, *train_arguments("run", "--vectors", "mine.txt"))
    scores = run_json(capsys, goodnews, "eval")
    message = refusal(capsys, goodnews, "eval", "--vectors", "other.txt")
    assert "mine.txt" in message and "other.txt" in message
    Path("mine.txt").rename("moved.txt")
    assert "Give --vectors" in refusal(capsys, goodnews, "eval")
    assert run_json(capsys, goodnews, "eval", "--vectors", "moved.txt") == scores
    Path("story.txt").write_text("Ana Ruiz sailed a boat in Oslo.")
    caption = "caption", "--article", "story.txt", "--image", demo_corpus().record(0)["image"]
    assert "mine.txt" in refusal(capsys, goodnews, *caption)
    assert run_json(capsys, goodnews, *caption, "--vectors", "moved.txt")["caption"]


def test_a_text_only_model_needs_no_image_and_no_resnet(capsys, monkeypatch):
    monkeypatch.setattr(data, "load_resnet", lambda *_: pytest.fail("a ResNet was loaded"))
    source = write_rows("news.jsonl", stories(8, "lost", image="missing.jpg"))
    run(goodnews, "train", "--data", source, *TEXT_MODEL, "--no-image")
    assert run_json(capsys, goodnews, "eval", "--data", source, "--split", "all")["n"] == 8
    assert len(run_json(capsys, goodnews, "caption", "--data", source)["captions"]) == 8
