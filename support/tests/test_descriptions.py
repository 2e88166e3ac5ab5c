"""Which edits to the code make another run."""

from pathlib import Path

import pytest

import goodnews
import visualnews
from support.runs import descriptions
from support.runs.descriptions import code_digests
from support.tests.helpers import (
    files_run_by,
    in_scratch_folder,  # noqa: F401
    program_copy,
    run,
    stored,
    train_arguments,
)


@pytest.mark.parametrize(
    "file, old, new, is_new",
    [
        ("training.py", "cider = 100 *", "cider = 10 *", True),
        ("support/decoding/names.py", '"ORG_", "GPE_")]', '"ORG_")]', True),
        ("support/decoding/beam.py", "penalty: float = 1.0", "penalty: float = 0.5", True),
        ("support/base/spacing.py", "a an and but", "a an and", True),
        ("training.py", "Stopped in epoch", "Halted in epoch", False),
        ("support/runs/evaluating.py", "Choose another --split.", "Try another --split.", False),
        ("support/base/messages.py", "delay=1", "delay=2", False),
        ("support/showing/gallery.py", "MOST_CARDS = 300", "MOST_CARDS = 30", False),
        ("support/collecting/pages.py", "SIDE = 256", "SIDE = 300", False),
    ],
)
def test_only_an_edit_that_can_change_a_result_makes_a_new_run(monkeypatch, file, old, new, is_new):
    monkeypatch.setattr(descriptions, "ROOT", program_copy())
    before = code_digests(goodnews.CAPTIONER)
    program_copy((file, old, new))
    assert (code_digests(goodnews.CAPTIONER) != before) == is_new


@pytest.mark.slow
def test_every_file_that_train_runs_is_hashed_or_only_keeps_the_books():
    arguments = train_arguments("run", "--beam", 2, "--features", "live", epochs=1)
    ran = files_run_by(lambda: run(visualnews, *arguments))
    others = {Path(name).stem for name in ran - set(stored("run/run.json")["digests"])}
    base = "messages flags files signals workers"
    reading = "data_flags preparation sources stored stats"  # the corpus has a digest of its own
    runs = "cautions checkpoints commands contract corpora descriptions earlier_releases folders"
    runs += " jobs model_flags origins resuming"
    assert others <= {*base.split(), *reading.split(), *runs.split()}
