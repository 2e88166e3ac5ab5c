"""Imports point one way, and the wheel works."""

import ast
import graphlib
import shutil
import zipfile
from pathlib import Path

import pytest

from support.tests.helpers import (
    ROOT,
    finish,
    in_scratch_folder,  # noqa: F401
    start,
)

LAYERS = [  # each imports only those after it
    "experiments",
    "goodnews visualnews",
    "training",
    "support.runs",
    "support.showing",
    "support.decoding",
    "data",
    "support.collecting",
    "metrics",
    "support.reading",
    "support.base",
]


def layer(module):
    name = ".".join(module.split(".")[: 1 + module.startswith("support")])
    return next(number for number, names in enumerate(LAYERS) if name in names.split())


def imports(root):
    """For each module of a project, those of the project that it imports."""
    paths = [*root.glob("*.py"), *root.glob("support/**/*.py"), *root.glob("experiments/**/*.py")]
    names = {".".join(path.relative_to(root).with_suffix("").parts): path for path in paths}
    files = {name.removesuffix(".__init__"): p for name, p in names.items() if "test" not in name}
    graph = {module: set() for module in files if module != "support"}
    for module in graph:
        for node in ast.walk(ast.parse(files[module].read_bytes())):
            assert not getattr(node, "level", 0), f"{module} has a relative import"
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                source = getattr(node, "module", alias.name)
                source = f"{source}.{alias.name}" if f"{source}.{alias.name}" in files else source
                if source.split(".")[0] in files:
                    assert not node.col_offset, f"{module} imports {source} inside a block"
                    graph[module].add(source)
    return graph


def test_imports_follow_the_order_of_the_folders_with_no_circle():
    graph = imports(ROOT)
    graphlib.TopologicalSorter(graph).prepare()  # which raises for a circle
    for module, used in graph.items():
        assert [other for other in used if layer(other) < layer(module)] == [], module
    for paper in ("goodnews", "visualnews"):
        assert graph[paper] == {
            "data",
            "training",
            "support.decoding",
            "support.showing.explaining",
        }


@pytest.mark.slow
def test_metrics_does_not_import_torch():
    finish(start("-c", "import sys, metrics; assert 'torch' not in sys.modules"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    "baselines bench closest.ship exercises plus pretrained surnames tables tell".split(),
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
    assert {"support/showing/attention_page.html", "experiments/closest/closest.pt"} < set(names)
    modules = {name.removesuffix(".py").removesuffix("/__init__") for name in names}
    assert {module.replace(".", "/") for module in imports(ROOT)} < modules
    assert not [name for name in names if "test" in name]
    finish(start(*pip, "install", "--no-deps", "--no-index", "--target", "site", wheel))
    for name in ("data.py", "metrics.py"):
        Path(name).write_text("raise SystemExit('the wrong module')")
    for script in ("goodnews", "visualnews", "news-data", "news-metrics"):
        [path] = Path("site/bin").glob(f"{script}*")
        out, _ = finish(start(path, "--help", env={"PYTHONPATH": str(Path("site").resolve())}))
        assert out.startswith(f"usage: {script}")
