"""The seven files stand alone, imports point one way, and the wheel works."""

import ast
import graphlib
import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

import metrics
import test_all
from support.app.preparing import prepare
from support.corpus.prepared import Preparation
from support.tests.helpers import (
    ROOT,
    TINY,
    both_models,
    finish,
    in_scratch_folder,  # noqa: F401
    run_json,
    start,
    weights,
    write_rows,
)

BASE = ["metrics", "data"]
PAPERS = ["goodnews", "visualnews"]
SEVEN = [*(f"{name}.py" for name in BASE + PAPERS), "test_all.py", "README.md", "requirements.txt"]


def imports():
    """For each module of the project, those of the project that it imports anywhere."""
    paths = [*ROOT.glob("*.py"), *ROOT.glob("support/**/*.py"), *ROOT.glob("experiments/**/*.py")]
    names = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}
    files = {name.removesuffix(".__init__"): p for name, p in names.items() if "test" not in name}
    graph = {module: set() for module in files}
    for module, path in files.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                source = getattr(node, "module", alias.name)
                source = f"{source}.{alias.name}" if f"{source}.{alias.name}" in files else source
                if source.split(".")[0] in files:
                    assert source in files, f"{module} imports {source}, which is an old path"
                    graph[module].add(source)
    return graph


def test_imports_point_one_way_with_no_circle():
    graph = imports()
    graphlib.TopologicalSorter(graph).prepare()  # which raises for a circle
    allowed = {"metrics": [], "data": ["metrics"], "support": [*BASE, "support"]}
    allowed |= dict.fromkeys(PAPERS, BASE)
    assert graph["goodnews"] == {"data", "metrics"}
    for module, used in graph.items():
        if (package := module.split(".")[0]) != "experiments":
            assert {name.split(".")[0] for name in used} <= set(allowed[package]), module


def test_importing_a_paper_loads_only_the_old_names_of_support():
    program = "import goodnews, sys; print(*sorted(m for m in sys.modules if m[:7] == 'support'))"
    assert finish(start("-c", program))[0].split() == ["support", "support.released"]


def alone(*arguments, status=0, files=SEVEN):
    Path("alone").mkdir(exist_ok=True)
    for name in files:
        shutil.copy(ROOT / name, "alone")
    return finish(start(*arguments, cwd="alone", env={"PYTHONPATH": ""}), status)


@pytest.mark.slow
@both_models
@pytest.mark.parametrize("photos", [False, True])
def test_the_seven_files_alone_give_what_the_whole_project_gives(capsys, paper, photos):
    rows = [row | {"split": ""} for row in test_all.invented_news(24)]
    rows.append(rows[0] | {"caption": "Its second  caption."})
    rows = rows if photos else [row | {"image": ""} for row in rows]
    source = write_rows("news.jsonl", rows).resolve()
    train = "train", "--data", source, *TINY, "--resnet", "resnet18", "--epochs", 2, "--out", "run"
    file = f"{paper.__name__}.py"
    assert json.loads(alone(file, *train, "--json")[0]) == run_json(capsys, paper, *train)
    torch.testing.assert_close(
        weights("alone/run", "best.pt"), weights("run", "best.pt"), atol=0, rtol=0
    )
    histories = (json.loads(Path(run, "history.json").read_text()) for run in ("alone/run", "run"))
    for ours, theirs in zip(*histories, strict=True):
        assert ours | {"seconds": 0} == theirs | {"seconds": 0}
    if photos:
        Path("story.txt").write_text(rows[1]["article"])
        caption = "caption", "--article", Path("story.txt").resolve(), "--image", rows[1]["image"]
        assert json.loads(alone(file, *caption, "--json")[0]) == run_json(capsys, paper, *caption)
        assert "exists" in alone(file, *train, status=2)[1]
    else:
        whole = run_json(capsys, paper, "eval", "--run", "alone/run", "--split", "all")
        assert json.loads(alone(file, "eval", "--split", "all", "--json")[0]) == whole
        assert "--beam needs support/" in alone(file, "eval", "--beam", 2, status=2)[1]


def test_a_json_lines_file_is_split_and_annotated_the_same_with_and_without_support():
    rows = [row | {"split": "", "image": ""} for row in test_all.invented_news(30)]
    source = write_rows("news.jsonl", rows)
    plain, whole = test_all.data.read_corpus(source), prepare(source, how=Preparation())
    assert plain.samples["split"].tolist() == whole.samples["split"].tolist()
    for index in range(30):
        assert plain.record(index)["id"] == whole.record(index)["id"]


@pytest.mark.slow
def test_the_tests_pass_alone():
    out, _ = alone("test_all.py", "-p", "no:cacheprovider")
    assert " passed" in out and "skipped" not in out


def test_metrics_needs_no_other_file(capsys):
    rows = [("Ann Lee opens the pier", "Ann Lee at a pier"), ("Boats in Oslo", "Two boats race")]
    path = write_rows("a.jsonl", [dict(caption=a, generation=b) for a, b in rows]).resolve()
    out, _ = alone("metrics.py", path, "--json", files=["metrics.py"])
    assert json.loads(out) == run_json(capsys, metrics, path)


@pytest.mark.parametrize(
    "name", ["gpu", "exercises", "spice", "surnames", "ship", "plus", "tables"]
)
@pytest.mark.slow
def test_a_released_module_still_runs_as_a_command(name):
    assert finish(start("-m", f"experiments.{name}", "--help"))[0].startswith("usage: python -m")


@pytest.mark.slow
def test_the_wheel_has_no_tests_and_its_commands_work_beside_a_users_own_modules():
    sources = [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md"]
    for name in ("support", "experiments"):
        shutil.copytree(ROOT / name, Path("source", name))
    for path in sources:
        shutil.copy(path, "source")
    pip = "-m", "pip", "--disable-pip-version-check"
    finish(start(*pip, "wheel", "--no-deps", "--no-index", "--no-build-isolation", "./source"))
    [wheel] = Path().glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"support/app/attention_page.html", "experiments/closest/closest.pt"} < set(names)
    assert not [name for name in names if "test" in name]
    finish(start(*pip, "install", "--no-deps", "--no-index", "--target", "site", wheel))
    for name in ("data.py", "metrics.py"):
        Path(name).write_text("raise SystemExit('the wrong module')")
    for script in ("goodnews", "visualnews", "news-data", "news-metrics"):
        [path] = Path("site/bin").glob(f"{script}*")
        out, _ = finish(start(path, "--help", env={"PYTHONPATH": str(Path("site").resolve())}))
        assert out.startswith(f"usage: {script}")
