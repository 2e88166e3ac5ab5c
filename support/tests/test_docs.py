"""The docs name only what exists, and their examples run."""

import importlib
import re
import shlex
import shutil
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch

import data
import goodnews
import visualnews
from experiments import plus
from experiments.course import exercises
from support.app import data_cli, model_cli
from support.tests.helpers import (
    ROOT,
    TINY,
    both_models,
    demo_corpus,
    demo_source,
    edited,
    in_scratch_folder,  # noqa: F401
    needs,
    run,
    trained,
    write_rows,
)
from support.training import checkpoints

PAGES = {path: path.read_text("utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
TEXT = "\n".join(PAGES.values())
EXTENDING = PAGES[ROOT / "docs/extending.md"]
OTHERS = TEXT.replace(EXTENDING, "")  # whose examples stand alone


@both_models
def test_each_row_from_paper_to_code_names_code_and_tests_that_exist(paper):
    section = PAGES[ROOT / f"docs/{paper.__name__}.md"].split("to the code\n")[1].split("```")[0]
    rows = [line.split("|") for line in section.splitlines() if line.startswith("|")][2:]
    tests = (ROOT / "test_all.py").read_text("utf-8")
    assert len(rows) > 10
    for *_, code, test, _ in rows:
        names, checks = (re.findall("`(.*?)`", cell) for cell in (code, test))
        assert names and checks and all(f"def {check}(" in tests for check in checks), test
        for module, *path in (name.split(".") for name in names):
            assert callable(reduce(getattr, path, importlib.import_module(module)))


@pytest.mark.parametrize("example", re.findall("```python\n(.*?)```", OTHERS, re.S))
def test_a_python_example_runs(example):
    shutil.copy(demo_corpus().record(0)["image"], "photo.jpg")
    checkpoints.remember_latest(trained(goodnews), "goodnews")
    exec(example, {})


def edits_of(diff):
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        yield ["".join(line[1:] for line in lines if line[0] != other) for other in "+-"]


@pytest.mark.slow
def test_the_page_on_extending_works_from_top_to_bottom(capsys):
    captions = ["a red boat", "the old pier"] * 6
    needs("transformers")
    shutil.copy(demo_corpus().photo(0), "photo.jpg")
    rows = [dict(caption=text, article=f"Ann saw {text}.", image="photo.jpg") for text in captions]
    splits = ["train"] * 8 + ["val"] * 2 + ["test"] * 2
    write_rows("news.jsonl", [row | {"split": s} for row, s in zip(rows, splits, strict=True)])
    Path("story.txt").write_text("Ann sailed.")
    modules = {"data.py": data, "visualnews.py": visualnews}
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", EXTENDING, re.S):
        if kind == "diff":
            modules["goodnews.py"] = edited(goodnews, *edits_of(block))
        elif kind == "python":
            exec(block, {})
        else:
            for _, file, *arguments in map(shlex.split, block.splitlines()):
                if arguments[0] == "train":  # on a small demo, and briefly
                    arguments[1:1] = "--data", demo_corpus().folder, *TINY, "--epochs", 1
                run(modules[file], *arguments)
    weights = [torch.load(path)["weights"] for path in Path("runs").glob("*/best.pt")]
    assert len(weights) == 7 and np.load("features.npy").shape == (12, 768)
    assert any(one["gate_norm.bias"].any() for one in weights if "gate_norm.bias" in one)
    assert (
        "val_coverage" in checkpoints.find(None, "goodnews").with_name("history.json").read_text()
    )
    printed = capsys.readouterr().out
    assert re.search(r"--coverage 1.0 .*\| 2 \| .*\[", printed) and Path("curves.png").exists()
    assert float(printed.splitlines()[-1]) > 100  # the loop has learnt its batch


def test_commands_have_only_flags_that_exist():
    methods = {"goodnews": goodnews, "visualnews": visualnews, "experiments.plus": plus}
    pattern = r"^python (?:-m )?(goodnews|visualnews|experiments\.plus|data)(?:\.py)? (.*)"
    commands = re.findall(pattern, OTHERS, re.M)
    assert len(commands) > 10
    for name, flags in commands:
        parser = (
            model_cli._parser(methods[name].CAPTIONER, None)
            if name in methods
            else data_cli._parser()
        )
        parser.parse_args(shlex.split(flags, comments=True))


def dead_links(pages):
    dead = []
    for path, text in pages.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            page = (path.parent / target).resolve() if target else path
            titles = re.findall("^#+ (.*)", pages.get(page, ""), re.M)
            anchors = [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
            if not page.exists() or anchor not in ["", *anchors]:
                dead.append(f"{path.name}: {target}#{anchor}")
    return dead


def test_links_lead_somewhere():
    assert dead_links(PAGES) == []


@both_models
@pytest.mark.parametrize("command", ["train", "eval", "caption"])
def test_help_gives_defaults_and_an_example(capsys, paper, command):
    with pytest.raises(SystemExit, match="0"):
        run(paper, command, "--help")
    text = " ".join(capsys.readouterr().out.split())
    assert "example:" in text and "(default: auto)" in text


@pytest.mark.slow
def test_the_notebook_shows_its_outputs_and_runs_in_a_students_copy(monkeypatch):
    notebook = needs("nbformat").read(ROOT / "docs/tour.ipynb", 4)
    assert (ROOT / "docs/tour.ipynb").stat().st_size < 10**6
    assert sum("image/png" in str(cell.get("outputs")) for cell in notebook.cells) >= 4
    exercises.make(Path("copy"), ["lab1"])
    for file in exercises.MODULES:  # its tasks are done
        shutil.copy(ROOT / file, "copy")
    monkeypatch.setenv("TOUR_EPOCHS", "1")
    monkeypatch.setenv("PYTHONPATH", "")
    small = "from support.app import preparing\npreparing.demo_source = lambda: Path({!r})"
    notebook.cells[2].source += "\n" + small.format(str(demo_source(200)))
    needs("nbclient").execute(notebook, cwd="copy/docs", timeout=900)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("<iframe" in str(output) for output in outputs) == 2
    printed = [output["text"] for output in outputs if output.get("name") == "stdout"]
    assert printed[-1].startswith("The pilot Ana Ruiz")
