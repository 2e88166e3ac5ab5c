"""What the tests share: a scratch cache, tiny corpora and ways to run the commands."""

import atexit
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest
import torch

import goodnews
import training
import visualnews
from data import prepare
from support.base.messages import run_command
from support.reading.demo import write_demo

ROOT = Path(__file__).resolve().parents[2]
SCRATCH = Path(tempfile.mkdtemp(prefix="news-captioning-"))
atexit.register(shutil.rmtree, SCRATCH, ignore_errors=True)
os.environ["NEWS_CAPTIONING_DATA"] = str(SCRATCH / "cache")  # pretrained parts stay where they are

SMALL_IMAGES = dict(resnet="resnet18", image_size=64)
TINY = ["--preset", "demo", "--hidden", "16", "--min-count", "2", "--batch-size", "8"]
both_models = pytest.mark.parametrize(
    "paper", [goodnews, visualnews], ids=["goodnews", "visualnews"]
)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """It also leaves out curves.png, which takes longer to draw than these tiny models train."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(training, "draw_curves", lambda *_: None)


def demo_source(size=60, seed=0):
    folder = SCRATCH / f"demo-{size}-{seed}"
    if not folder.exists():
        write_demo(folder, size, seed)
    return folder


@cache
def demo_corpus(size=60, seed=0):
    return prepare(demo_source(size, seed), **SMALL_IMAGES)


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return Path(path)


def text_corpus(*rows):
    """A prepared text-only corpus of (article, caption, split) rows."""
    rows = [dict(zip(("article", "caption", "split"), row, strict=False)) for row in rows]
    return prepare(write_rows(Path(tempfile.mkdtemp(dir=SCRATCH)) / "news.jsonl", rows))


def run(module, *arguments):
    """A command, in this process."""
    run_command(lambda: module.main([str(argument) for argument in arguments]))


def run_json(capsys, module, *arguments):
    capsys.readouterr()
    run(module, *arguments, "--json")
    return json.loads(capsys.readouterr().out)


def refusal(capsys, module, *arguments):
    """The one line with which a command exits with status 2."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stopped:
        run(module, *arguments)
    printed = capsys.readouterr()
    assert stopped.value.code == 2 and printed.out == ""
    [message] = printed.err.split("error: ", 1)[1].splitlines()
    return message


def train_arguments(out, *more, epochs=2):
    arguments = ["train", "--data", demo_corpus().folder, *TINY, "--epochs", epochs, "--out", out]
    return [str(argument) for argument in [*arguments, "--device", "cpu", *more]]


@cache
def trained(paper):
    """A finished run on the tiny demo, for tests that leave it unchanged."""
    run(paper, *train_arguments(SCRATCH / paper.__name__))
    return SCRATCH / paper.__name__


def start(*arguments, **options):
    """Python in a process of its own, with the repository importable."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | options.pop("env", {})
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8")
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=environment, **pipes, **options
    )


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=900)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err


def needs(module):
    """An optional package. Its tests skip without it, except in CI."""
    return importlib.import_module(module) if os.environ.get("CI") else pytest.importorskip(module)


def real_data(name):
    """A corpus that cannot be distributed with the code. Tests on it skip where it is absent."""
    folder = os.environ.get("NEWS_CAPTIONING_CORPORA")
    if not folder or not (ROOT / folder / name).exists():
        pytest.skip(f"NEWS_CAPTIONING_CORPORA names no folder with {name}")
    return ROOT / folder / name


def weights(folder, name="last.pt"):
    return torch.load(Path(folder, name), weights_only=True)["weights"]


def edited(module, *edits):
    """A copy of a top-level module with these (old, new) edits, as a student would leave it."""
    source = Path(module.__file__).read_text("utf-8")
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    path = Path(tempfile.mkdtemp(dir=SCRATCH), f"{module.__name__}.py")
    path.write_text(source, "utf-8")
    spec = importlib.util.spec_from_file_location(path.parent.name, path)
    copy = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    return copy


def in_chromium(page):
    """The page's document, once its scripts have run."""
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom user-data-dir=profile"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), Path(page).resolve().as_uri()]
    return subprocess.run(command, capture_output=True, timeout=120, encoding="utf-8").stdout
