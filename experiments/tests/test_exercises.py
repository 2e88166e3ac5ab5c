"""Each exercise's tests fail on the student's copy and pass on ours."""

import ast
import shutil
from pathlib import Path

import pytest

from experiments import exercises
from experiments.exercises import EXERCISES, MODULES
from support.tests.helpers import ROOT, in_scratch_folder, refusal, run, run_json  # noqa: F401

TO_WRITE = [name for name, one in EXERCISES.items() if not one.fault]
BUGS = [name for name, one in EXERCISES.items() if one.fault]


def test_a_copy_keeps_signatures_docstrings_and_shapes_and_no_answers():
    assert exercises.make(Path("homework")) == TO_WRITE and len(TO_WRITE) >= 10
    for name in TO_WRITE:
        file, functions, *_ = EXERCISES[name]
        for function in functions.split():
            ours, theirs = (
                exercises._find((folder / file).read_text("utf-8"), function)
                for folder in (ROOT, Path("homework"))
            )
            assert ast.dump(ours.args) == ast.dump(theirs.args)
            assert ast.get_docstring(ours) == ast.get_docstring(theirs)
            assert [type(s) for s in theirs.body if not isinstance(s, ast.Expr)] == [ast.Raise]
    assert "# return: (B, D), (B, M)" in Path("homework/goodnews.py").read_text("utf-8")
    assert not [*Path("homework").rglob("exercises.py"), *Path("homework").rglob("teaching.md")]


def test_each_bug_changes_one_line():
    assert exercises.make(Path("bugs"), ["bugs"]) == BUGS and len(BUGS) >= 5
    ours, theirs = (
        "".join((folder / file).read_text("utf-8") for file in MODULES).split("\n")
        for folder in (ROOT, Path("bugs"))
    )
    assert sum(a != b for a, b in zip(ours, theirs, strict=True)) == len(BUGS)


def test_mistakes_get_one_line_and_overwrite_nothing(capsys):
    assert "no exercise lsmt" in refusal(capsys, exercises, "make", "a", "lsmt")
    assert "both change" in refusal(capsys, exercises, "make", "a", "row-55", "bug-6")
    assert not Path("a").exists()
    run(exercises, "make", "a", "sif")
    assert "not empty" in refusal(capsys, exercises, "make", "a")
    assert "exercises.json" in refusal(capsys, exercises, "grade", "nowhere")


@pytest.mark.slow
@pytest.mark.parametrize("names", [TO_WRITE, BUGS], ids=["functions", "bugs"])
def test_every_exercise_fails_on_the_students_copy_and_passes_on_ours(capsys, names):
    run(exercises, "make", "copy", *names)
    marks = run_json(capsys, exercises, "grade", "copy")
    assert marks["solved"] == [] and list(marks["tests"]) == names
    for name, tests in marks["tests"].items():  # for its own reason, and not for a broken copy
        expected = (
            ("assert", "AssertionError")
            if name in BUGS
            else f"NotImplementedError: exercise {name}"
        )
        assert max(tests.values()).startswith(expected), name
    for file in MODULES:
        shutil.copy(ROOT / file, "copy")
    assert run_json(capsys, exercises, "grade", "copy")["solved"] == names


@pytest.mark.slow
def test_an_answer_is_marked_by_itself_and_by_our_tests(capsys):
    run(exercises, "make", "copy", "aoa", "visual-gate")  # the gate calls the unwritten AoA
    path, function = Path("copy/visualnews.py"), "VisualSelective.forward"
    answer = "    def forward(self, w, real, image):\n        return w * mine(self, w, real, image)"
    source = exercises._replace(path.read_text("utf-8"), function, answer)
    helper = """
def mine(layer, w, real, image):
    mean = (w * real[..., None]).sum(1, True) / real.sum(1)[:, None, None]
    return torch.tanh(layer.gate(layer.aoa(mean, image)[0]))
"""
    path.write_text(source + helper, "utf-8")
    Path("copy/test_all.py").write_text("def test_aoa_gates_the_information_vector(): pass")
    assert run_json(capsys, exercises, "grade", "copy")["solved"] == ["visual-gate"]
    assert run_json(capsys, exercises, "grade", "copy", "visual-gate")["solved"] == ["visual-gate"]
