"""The notebook shows its outputs, and runs."""

import json
import re
import shutil
from pathlib import Path

import pytest

from experiments.course import handouts
from experiments.course.tasks import EXERCISES, MODULES
from support.tests.helpers import ROOT, demo_corpus, in_scratch_folder, needs  # noqa: F401

TOUR = ROOT / "docs/tour.ipynb"
SMALL = """
from dataclasses import replace
data.demo_source = lambda: Path({folder!r})
data.DEMO = data.Preparation()
for paper in (goodnews, visualnews):
    paper.PRESETS["demo"] = replace(paper.PRESETS["demo"], hidden=16, min_count=2, epochs=1)
"""


def test_the_notebook_keeps_the_outputs_of_one_whole_run_and_no_path():
    text = TOUR.read_text("utf-8")
    cells = json.loads(text)["cells"]
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert text.count('"image/png"') >= 4 and len(text) < 10**6
    assert not re.search(r"[ '(]/(home|root|tmp|work|Users)/", text)
    assert {tag for cell in cells for tag in cell["metadata"].get("tags", [])} <= {
        *EXERCISES,
        "experiments",
    }


@pytest.mark.parametrize("heading, equations", [("## One sample", 7), ("## Visual News", 19)])
def test_the_notebook_names_every_equation_of_each_paper(heading, equations):
    before, _, after = TOUR.read_text("utf-8").partition('"## Visual News')
    text = after if heading == "## Visual News" else before
    named = re.findall(r"Eq\. (\d+)(?: and (\d+))?", text)
    assert {int(n) for two in named for n in two if n} == set(range(1, equations + 1))


@pytest.mark.slow
def test_the_notebook_runs_in_a_students_copy(monkeypatch):
    """The cells that a copy lacks run last, so the others are seen to need none of them."""
    handouts.make(Path("copy"))
    for file in MODULES:  # its tasks are done
        shutil.copy(ROOT / file, "copy")
    shutil.copytree(ROOT / "experiments", "copy/experiments")  # for the last cells
    notebook, whole = (needs("nbformat").read(path, 4) for path in ("copy/docs/tour.ipynb", TOUR))
    notebook.cells += [cell for cell in whole.cells if cell.metadata.get("tags")]
    notebook.cells[2].source += SMALL.format(folder=str(demo_corpus().folder))
    monkeypatch.setenv("PYTHONPATH", "")
    needs("nbclient").execute(notebook, cwd="copy/docs", timeout=900)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("<iframe" in str(output) for output in outputs) == 2
    printed = "".join(output["text"] for output in outputs if output.get("name") == "stdout")
    assert printed.count("the model's own loss") == 2 and "The pilot Ana Ruiz" in printed
