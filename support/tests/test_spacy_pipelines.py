"""Fetching spaCy's pipeline."""

import shutil
from pathlib import Path

import pytest

import metrics
from support.base.messages import UserError
from support.tests.helpers import (
    in_scratch_folder,  # noqa: F401
    needs,
    patch_everywhere,
)


def test_spacys_pipeline_is_fetched_without_pip_or_the_cure_is_given(capfd, monkeypatch):
    monkeypatch.setenv("NEWS_CAPTIONING_MODELS", "models")
    patch_everywhere(monkeypatch, "_WHEEL", Path("site").resolve().as_uri() + "/{0}.zip")
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(UserError, match="python -m spacy download en_tiny"):
        metrics.load_spacy("en_tiny")
    assert not Path("models/en_tiny").exists()
    spacy = needs("spacy")
    Path("wheel/en_tiny").mkdir(parents=True)
    spacy.blank("en").to_disk("wheel/en_tiny/en_tiny-1")
    shutil.make_archive(f"site/en_tiny-{spacy.__version__.rpartition('.')[0]}.0", "zip", "wheel")
    capfd.readouterr()
    assert len(metrics.load_spacy("en_tiny")("Ann sailed")) == 2
    assert capfd.readouterr() == ("", "Fetching spaCy's en_tiny\n")
