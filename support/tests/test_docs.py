"""The docs name only what exists, and their examples run."""

import importlib
import json
import re
import shlex
import shutil
from functools import reduce
from glob import glob
from pathlib import Path

import numpy as np
import pytest
import torch

import data
import goodnews
import training
import visualnews
from experiments import plus, pretrained, tell
from support.reading.data_flags import data_parser
from support.runs.model_flags import model_parser
from support.tests.helpers import (
    ROOT,
    TINY,
    assert_same_weights,
    both_models,
    dead_links,
    demo_corpus,
    edited,
    finish,
    in_scratch_folder,  # noqa: F401
    needs,
    needs_hub,
    run,
    start,
    trained,
    weights,
    write_rows,
)

PAGES = {path: path.read_text("utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
TEXT = "\n".join(PAGES.values())
EXTENDING = PAGES[ROOT / "docs/extending.md"]
OWN_MODEL = re.search("```python\n(from functools.*?)```", EXTENDING, re.S)[1]
OTHERS = TEXT.replace(EXTENDING, "")  # whose examples stand alone


@both_models
def test_each_row_from_paper_to_code_names_code_and_tests_that_exist(paper):
    section = PAGES[ROOT / f"docs/{paper.__name__}.md"].split("to the code\n")[1].split("\n\n")[1]
    rows = [line.split("|") for line in section.splitlines() if line.startswith("|")][2:]
    tests = (ROOT / "test_all.py").read_text("utf-8")
    assert len(rows) > 10
    for *_, code, test, _ in rows:
        names, checks = (re.findall("`(.*?)`", cell) for cell in (code, test))
        assert names and checks and all(f"def {check}(" in tests for check in checks), test
        for module, *path in (name.split(".") for name in names):
            assert callable(reduce(getattr, path, importlib.import_module(module)))


def test_the_python_examples_run():
    shutil.copy(demo_corpus().record(0)["image"], "photo.jpg")
    for example in re.findall("```python\n(.*?)```", OTHERS, re.S):
        exec(example, {})


def test_a_model_of_ones_own_gets_every_command(capsys, monkeypatch):
    def command(*arguments):
        monkeypatch.setattr("sys.argv", ["mine.py", *map(str, arguments), "--json"])
        exec(OWN_MODEL, {"__name__": "__main__"})
        return json.loads(capsys.readouterr().out)

    assert len(OWN_MODEL.splitlines()) <= 70
    folder = demo_corpus().folder
    capsys.readouterr()
    scores = command("train", "--data", folder, "--epochs", 40)
    [listed] = command("runs")["runs"]
    assert listed["history"][-1]["loss"] < listed["history"][0]["loss"] / 3
    assert command("eval") == scores and scores["bleu1"] > 10
    Path("story.txt").write_text("Ann sailed.")
    assert len(command("caption", "--article", "story.txt")["caption"].split()) > 3


@pytest.mark.slow
def test_mypy_accepts_that_model_and_refuses_one_that_breaks_the_contract():
    needs("mypy")
    Path("good.py").write_text(OWN_MODEL)
    Path("no_collate.py").write_text(OWN_MODEL.replace("def collate", "def batches"))
    Path("no_image_dim.py").write_text(OWN_MODEL.replace("image_dim: int", "channels: int"))
    mypy = "-m", "mypy", "--follow-imports=silent", "--ignore-missing-imports", *Path().glob("*.py")
    out, _ = finish(start(*mypy, env={"MYPYPATH": str(ROOT), "PYTHONPATH": ""}), status=1)
    assert set(re.findall(r"^(\w+)\.py:\d+: error", out, re.M)) == {"no_collate", "no_image_dim"}


def edits_of(diff):
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        yield ["".join(line[1:] for line in lines if line[0] != other) for other in "+-"]


def commands_of(block):
    """The words of each command, as a shell would give them: loops run, and `?` is expanded."""
    loop = r"(?s)for seed in (.*?); do\n(.*?)done\n"
    block = re.sub(loop, lambda m: "".join(m[2].replace("$seed", n) for n in m[1].split()), block)
    for words in map(shlex.split, block.splitlines()):
        yield [one for word in words for one in sorted(glob(word)) or [word]]


def test_the_coverage_loss_also_works_without_sentences():
    [diff] = [
        diff for diff in re.findall("```diff\n(.*?)```", EXTENDING, re.S) if "coverage" in diff
    ]
    mine = edited(goodnews, *edits_of(diff))
    model = mine.build(mine.Config(hidden=8, encoding="none", coverage=1.0), demo_corpus())
    assert model(data.one_batch(model, demo_corpus(), range(2))) > 0


@pytest.mark.slow
def test_the_page_on_extending_works_from_top_to_bottom(capsys):
    captions = ["a red boat", "the old pier"] * 6
    needs_hub("google/siglip-base-patch16-224")
    shutil.copy(demo_corpus().photo(0), "photo.jpg")
    rows = [
        dict(caption=text, article=f"Ann saw {text} on day {day}.", image="photo.jpg")
        for day, text in enumerate(captions)
    ]
    splits = ["train"] * 8 + ["val"] * 2 + ["test"] * 2
    write_rows("news.jsonl", [row | {"split": s} for row, s in zip(rows, splits, strict=True)])
    Path("story.txt").write_text("Ann sailed.")
    modules = {"data.py": data, "visualnews.py": visualnews}
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", EXTENDING, re.S):
        if kind == "diff":
            paper = visualnews if "self_critical" in block else goodnews
            modules[f"{paper.__name__}.py"] = edited(paper, *edits_of(block))
            assert len(block.splitlines()) <= 30
        elif kind == "python":
            exec(block.replace(OWN_MODEL, ""), {})
        else:
            for _, file, *arguments in commands_of(block):
                if arguments[0] == "train" and "--init" not in arguments:  # small and brief
                    arguments[1:1] = "--data", demo_corpus().folder, *TINY, "--epochs", 1
                run(modules[file], *arguments)
    every = [torch.load(path)["weights"] for path in Path("runs").glob("*/best.pt")]
    assert len(every) == 17 and np.load("features.npy").shape == (12, 768)
    assert any(one["gate_norm.bias"].any() for one in every if "gate_norm.bias" in one)
    assert "val_coverage" in Path("runs/cover2/history.json").read_text()
    assert not weights("runs/scst0")["output.bias"].equal(weights("runs/base")["output.bias"])
    printed = capsys.readouterr().out
    assert re.search(r"\| coverage \| 3 \| .*\[", printed) and Path("curves.png").exists()
    assert "| self-critical | 3 |" in printed
    assert float(printed.splitlines()[-1]) > 100  # the loop has learnt its batch


@pytest.mark.slow
def test_the_tuned_encoder_learns_resumes_exactly_and_captions_from_its_checkpoint():
    [diff] = [one for one in re.findall("```diff\n(.*?)```", EXTENDING, re.S) if "resnet" in one]
    mine = edited(goodnews, *edits_of(diff))
    for out, epochs in (("unbroken", 2), ("run", 1), ("run", 2)):
        run(mine, "train", "--init", trained(goodnews), "--out", out, "--epochs", epochs)
    assert_same_weights("run", "unbroken")
    model = mine.load(shutil.move("run/best.pt", "alone.pt"))
    original = data.load_resnet("resnet18").state_dict()
    tuned = {
        name[0] for name, w in model.resnet.state_dict().items() if not w.equal(original[name])
    }
    assert tuned == {"7"}  # the last block
    seen = []
    model.resnet.register_forward_hook(lambda *_: seen.append(True))
    assert mine.caption(model, "Ann Lee sailed.", demo_corpus().photo(0)).template and seen


def test_commands_have_only_flags_that_exist():
    models = {module.__name__: module for module in (goodnews, visualnews, plus, pretrained, tell)}
    parsers = {name: model_parser(model.CAPTIONER, None) for name, model in models.items()}
    parsers["data"] = data_parser(None)
    commands = re.findall(rf"^python (?:-m )?({'|'.join(parsers)})(?:\.py)? (.*)", OTHERS, re.M)
    assert len(commands) > 10
    for name, flags in commands:
        parsers[name].parse_args(shlex.split(flags, comments=True))


def test_links_lead_somewhere():
    assert dead_links(PAGES) == []


@both_models
@pytest.mark.parametrize("command", ["train", "eval", "caption"])
def test_help_gives_defaults(capsys, paper, command):
    with pytest.raises(SystemExit, match="0"):
        run(paper, command, "--help")
    text = " ".join(capsys.readouterr().out.split())
    assert "(default: auto)" in text


@both_models
def test_every_setting_has_its_origin_and_the_default_that_the_page_gives(paper):
    page = PAGES[ROOT / f"docs/{paper.__name__}.md"]
    table = page.split("## Whose defaults they are")[1].split("\n\n")[1].split("---")[-1]
    given = dict(re.findall(r"`(\w+)`(?: ([\d,.]*\d))?", table))
    config = vars(paper.Config())
    switches = {name for name in config if config[name] is True}
    assert set(config) - set(given) - switches <= set(vars(training.Settings()))
    for name, value in given.items():
        assert not value or float(value.replace(",", "")) == config[name], name
