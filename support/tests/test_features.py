"""Cached image features."""

import os
import shutil
from pathlib import Path

import numpy as np
import torch

import data
from data import prepare
from support.tests.helpers import (
    demo_corpus,
    in_scratch_folder,  # noqa: F401
    refusal,
)


def test_image_features_go_on_from_where_they_stopped(monkeypatch):
    whole, compute, batches = demo_corpus(), data.image_features, []
    shutil.copytree(whole.folder, "copy")
    Path("copy/features.npy").rename("copy/features.partial")
    os.truncate("copy/features.partial", whole.features[:40].nbytes + 7)
    monkeypatch.setattr(
        data, "image_features", lambda x, name: batches.append(len(x)) or compute(x, name)
    )
    assert np.array_equal(prepare("copy").features, whole.features)
    assert batches == [60 - 32]


def test_features_that_would_not_fit_are_refused_first(capsys, monkeypatch):
    shutil.copytree(demo_corpus().folder, "copy", ignore=shutil.ignore_patterns("features.npy"))
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "--features live" in refusal(capsys, data, "prepare", "copy")


def test_a_feature_that_is_not_finite_is_never_stored(capsys, monkeypatch):
    shutil.copytree(demo_corpus().folder, "copy", ignore=shutil.ignore_patterns("features.*"))
    with monkeypatch.context() as patch:
        patch.setattr(data, "image_features", lambda x, _: torch.full((len(x), 4, 512), torch.nan))
        assert "not finite" in refusal(capsys, data, "prepare", "copy")
    assert not Path("copy/features.npy").exists()
    assert np.array_equal(data.prepare("copy").features, demo_corpus().features)
