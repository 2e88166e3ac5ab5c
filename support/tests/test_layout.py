"""The top-level files stand alone, imports point one way, and the wheel works."""

import ast
import graphlib
import json
import shutil
import zipfile
from pathlib import Path

import pytest

import metrics
from support.tests.helpers import (
    ROOT,
    TINY,
    both_models,
    demo_source,
    finish,
    in_scratch_folder,  # noqa: F401
    run_json,
    start,
    write_rows,
)

LAYERS = {"metrics": 0, "data": 1, "training": 2, "goodnews": 3, "visualnews": 3, "experiments": 4}


def imports(root):
    """For each module of a project, those of the project that it imports, inside functions too."""
    paths = [*root.glob("*.py"), *root.glob("support/**/*.py"), *root.glob("experiments/**/*.py")]
    names = {".".join(path.relative_to(root).with_suffix("").parts): path for path in paths}
    files = {name.removesuffix(".__init__"): p for name, p in names.items() if "test" not in name}
    graph = {module: set() for module in files}
    for module, path in files.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            assert not getattr(node, "level", 0), f"{module} has a relative import"
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                source = getattr(node, "module", alias.name)
                source = f"{source}.{alias.name}" if f"{source}.{alias.name}" in files else source
                if source.split(".")[0] in files:
                    assert source in files, f"{module} imports {source}, which does not exist"
                    graph[module].add(source)
    return graph


def test_imports_point_one_way_with_no_circle():
    graph = imports(ROOT)
    graphlib.TopologicalSorter(graph).prepare()  # which raises for a circle
    for module, used in graph.items():
        package = module.split(".")[0]
        for other in {name.split(".")[0] for name in used} - {package, "support"}:
            assert LAYERS[other] < LAYERS.get(package, 3), f"{module} imports {other}"


def test_a_circle_through_an_import_inside_a_function_is_found():
    Path("support").mkdir()
    Path("support/__init__.py").touch()
    Path("support/extra.py").write_text("import data")
    Path("data.py").write_text("def f():\n    from support import extra")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports(Path())).prepare()


def test_no_import_of_ours_is_hidden_from_that_check():
    for path in [*ROOT.glob("[!t]*.py"), ROOT / "training.py", *ROOT.glob("support/*.py")]:
        source = path.read_text("utf-8")
        assert source.count("import_module(") == (path.name == "metrics.py")  # for optional extras
        assert "__import__" not in source and 'extra("support' not in source


def alone(*arguments, files="*.py"):
    Path("alone").mkdir(exist_ok=True)
    for path in ROOT.glob(files):
        shutil.copy(path, "alone")
    return finish(start(*arguments, cwd="alone", env={"PYTHONPATH": ""}))[0]


@pytest.mark.slow
@both_models
def test_the_top_level_files_alone_give_what_the_whole_project_gives(capsys, paper):
    train = "train", "--data", demo_source(), "--resnet", "resnet18", "--image-size", 64, *TINY
    scores = json.loads(alone(f"{paper.__name__}.py", *train, "--epochs", 2, "--json"))
    assert scores == run_json(capsys, paper, *train, "--epochs", 2) and scores["bleu1"] > 0


@pytest.mark.slow
def test_the_tests_pass_alone():
    out = alone("test_all.py", "-p", "no:cacheprovider")
    assert " passed" in out and "skipped" not in out


@pytest.mark.slow
def test_metrics_needs_no_other_file(capsys):
    rows = [("Ann Lee opens the pier", "Ann Lee at a pier"), ("Boats in Oslo", "Two boats race")]
    path = write_rows("a.jsonl", [dict(caption=a, generation=b) for a, b in rows]).resolve()
    out = alone("metrics.py", path, "--json", files="metrics.py")
    assert json.loads(out) == run_json(capsys, metrics, path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    "baselines bench closest.ship exercises plus pretrained spice surnames tables tell".split(),
)
def test_an_experiment_runs_as_a_command(name):
    assert finish(start("-m", f"experiments.{name}", "--help"))[0].startswith("usage: ")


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
    assert {"support/attention_page.html", "experiments/closest/closest.pt"} < set(names)
    assert not [name for name in names if "test" in name]
    finish(start(*pip, "install", "--no-deps", "--no-index", "--target", "site", wheel))
    for name in ("data.py", "metrics.py"):
        Path(name).write_text("raise SystemExit('the wrong module')")
    for script in ("goodnews", "visualnews", "news-data", "news-metrics"):
        [path] = Path("site/bin").glob(f"{script}*")
        out, _ = finish(start(path, "--help", env={"PYTHONPATH": str(Path("site").resolve())}))
        assert out.startswith(f"usage: {script}")
