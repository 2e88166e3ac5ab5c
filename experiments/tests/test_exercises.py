"""Students' copies give nothing away, and the grader gives marks only for work that is right."""

import ast
import copy
import csv
import itertools
import re
import shutil
import sys
import textwrap
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch

import metrics
import test_all
from experiments.course import exercises, grading, tasks
from experiments.course.exercises import EXERCISES, MODULES
from support.tests.helpers import (
    ROOT,
    finish,
    in_scratch_folder,  # noqa: F401
    refusal,
    run,
    run_json,
    start,
)
from support.tests.test_docs import dead_links

TO_WRITE = [name for name, one in EXERCISES.items() if not one.fault]
BUGS = [name for name, one in EXERCISES.items() if one.fault]


def test_a_copy_keeps_signatures_docstrings_and_shapes_and_no_answers():
    assert exercises.make(Path("homework")) == TO_WRITE and len(TO_WRITE) >= 10
    for name in TO_WRITE:
        file, functions, *_ = EXERCISES[name]
        for function in functions.split():
            ours, theirs = (
                tasks.find((folder / file).read_text("utf-8"), function)
                for folder in (ROOT, Path("homework"))
            )
            assert ast.dump(ours.args) == ast.dump(theirs.args)
            assert ast.get_docstring(ours) == ast.get_docstring(theirs)
            assert [type(s) for s in theirs.body if not isinstance(s, ast.Expr)] == [ast.Raise]
    assert "# return: (B, D), (B, M)" in Path("homework/goodnews.py").read_text("utf-8")
    assert "Do attention, aoa first." in Path("homework/EXERCISES.md").read_text("utf-8")


def test_a_copys_pages_have_the_questions_but_no_answer_bug_or_dead_link():
    exercises.make(Path("copy"), ["lab2"])
    pages = {path.resolve(): path.read_text("utf-8") for path in Path("copy").rglob("*.md")}
    assert dead_links(pages) == []
    everything = "".join(p.read_text("utf-8") for p in Path("copy").rglob("*.py"))
    everything += "".join(pages.values())
    for secret in ("**Answer", "OldModel.py", "never used, so", "experiments.exercises", "bug-3"):
        assert secret not in everything
    for lab in ("lab1.md", "lab2.md"):
        ours = (ROOT / "docs" / lab).read_text("utf-8")
        questions = re.findall(r"^\*[^*].*", ours, re.M)
        assert len(questions) == ours.count("> **Answer") > 4
        assert all(question in pages[Path("copy/docs", lab).resolve()] for question in questions)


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
    assert "does not exist" in refusal(capsys, exercises, "grade", "nowhere")
    assert "Give --tasks" in refusal(capsys, exercises, "grade", ".")
    assert ".csv" in refusal(capsys, exercises, "grade", "a", "--csv", "a/data.py")


@pytest.mark.parametrize("names", [TO_WRITE, BUGS], ids=["functions", "bugs"])
def test_without_a_list_a_task_cut_from_the_manifest_is_still_marked(monkeypatch, names):
    monkeypatch.setattr(grading, "_run", lambda _, tests, timeout: dict.fromkeys(tests, "no"))
    exercises.make(Path("copy"), names)
    Path("copy/exercises.json").write_text(f'["{names[0]}"]')
    assert list(exercises.grade(Path("copy"))) == names


# ---- Each task's own tests, in this process -------------------------------------------------

WRONG = {  # plausible answers, as changes to ours
    "sif": [("a / (a + tf)", "1e-3 / (1e-3 + tf)"), ("[:, None] * vectors", " * vectors")],
    "row-55": [(".mean(0,", ".sum(0,"), ("rows - 1", "54"), ("[rows - 1 :]", "[rows:]")],
    "component": [("[:, -1]", "[:, 0]"), ("[:, -1]", "[-1]"), ("[..., None]", "[:, None]")],
    "lstm": [("write, keep,", "keep, write,"), ("c.tanh()", "c"), ("(), c", "(), c.detach()")],
    "additive-attention": [("-torch.inf", "0"), ("torch.tanh", ""), ("is not None", "is None")],
    "tag-cleaning": [
        ("counts[entity.text, entity.tag]", "entities.count(entity)"),
        ("isinstance(word, Tag)", "word.endswith('_')"),
        ("max(candidates", "max(candidates[::-1]"),
    ],
    "attention": [(" / math.sqrt(d)", " / d"), ("source.mask is not None", "True")],
    "aoa": [
        (", weights  # Eq. 3b", ", None  #"),
        ("source, weigh)", "source)"),
        (", weights  # Eq. 3b", ", weigh and weights.detach()  #"),
        ("[v, q]", "[q, v]"),
    ],
    "visual-gate": [
        ("share[:, None] @ w", "w.mean(1, keepdim=True)"),
        ("real.sum(1, keepdim=True)", "real.sum()"),
        (".tanh()", ".sigmoid()"),
    ],
    "insertion": [
        ("if mean:", "if False:"),
        (  # no repeats by position, where it should be by name
            "if entities[j].text not in used]",
            "if not any(entities[j] is earlier for earlier in filled)]",
        ),
        ("unused or candidates", "candidates"),
        (".expand(len(template), -1)", ""),
        ("min(entity.sentence, last_row)", "entity.sentence"),
    ],
    "pointer": [
        ("scatter_add", "scatter"),
        ("(total + 1e-37).log()", "total.log()"),
        (".expand_as(weights)", ""),
        ("(1, 0)", "(0, 1)"),
    ],
    "cider": [
        ("min(g[gram], r[gram])", "g[gram]"),
        (" if dot else 0.0", ""),
        ("rarity or ", ""),
        ("2 * sigma**2", "72"),
    ],
    "bug-1": [("softmax(-1)", "sigmoid()"), ("-torch.inf", "0")],
    "bug-2": [
        ("w = self.visual_selective(", "gated = self.visual_selective("),
        ("if self.visual_selective:", "if False:"),
    ],
    "bug-3": [("log_softmax", "softmax"), ("log_softmax(-1)", "log_softmax(1)")],
    "bug-4": [
        ("(self.heads, -1)).transpose(1, 2)", "(-1, self.heads)).movedim(3, 1)"),
        ("(1, 2)", "(0, 2)"),
    ],
    "bug-5": [
        ('count_words(corpus, "article")', 'np.bincount(corpus.tokens["word"]).clip(max=99)'),
        ('count_words(corpus, "article")', "np.ones(len(corpus.lexicon))"),
    ],
    "bug-6": [(".mean(0,", ".sum(0,"), ("[rows - 1 :].mean", ".mean")],
}


def put_in(monkeypatch, name, change):
    """Replace a task's functions by change(their text)."""
    file, functions, *_ = EXERCISES[name]
    module = sys.modules[file.removesuffix(".py")]
    changed = False
    for function in functions.split():
        text = textwrap.dedent(tasks.text_of(tasks.read(ROOT / file), function))
        changed |= change(text) != text
        *owner, last = function.split(".")
        made = {}
        exec(change(text), vars(module), made)
        monkeypatch.setattr(reduce(getattr, owner, module), last, made[last])
    assert changed


def passes(name):
    for test in (getattr(test_all, one) for one in tasks.own_tests(name)):
        marks = [mark.args for mark in getattr(test, "pytestmark", [])]
        for values in itertools.product(*(values for _, values in marks)):
            torch.manual_seed(0)
            try:
                test(*values)
            except Exception:
                return False
    return True


@pytest.mark.parametrize("name", EXERCISES)
def test_our_answer_passes_and_plausible_wrong_ones_fail(monkeypatch, name):
    assert passes(name) and len(WRONG[name]) >= 2
    for old, new in WRONG[name]:
        with monkeypatch.context() as patch:
            put_in(patch, name, lambda text, old=old, new=new: text.replace(old, new))
            assert not passes(name), new


def changes_to(node):
    """Other code for one node: a term dropped, a value detached, an axis or an index moved."""
    if isinstance(node, ast.BinOp):
        yield from (node.left, node.right)
        swapped = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult}
        if type(node.op) in swapped:
            yield ast.BinOp(node.left, swapped[type(node.op)](), node.right)
    if isinstance(node, ast.BoolOp):
        yield from node.values
    if isinstance(node, ast.Constant) and type(node.value) is int:
        yield from (ast.Constant(node.value + 1), ast.Constant(node.value - 1))
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and not node.args:
        yield node.func.value  # x.tanh() becomes x
    is_value = isinstance(node, ast.Call | ast.BinOp | ast.Name | ast.Attribute | ast.Subscript)
    if is_value and not isinstance(getattr(node, "ctx", None), ast.Store):
        yield ast.Call(ast.Name("detached"), [node], [])


def mutants(text):
    """Each version of a function with one such change in its body."""
    for place in range(len(list(ast.walk(ast.parse(text))))):
        tree = ast.parse(text)
        [function] = tree.body
        old = list(ast.walk(tree))[place]
        annotations = [n.annotation for n in ast.walk(tree) if isinstance(n, ast.AnnAssign)]
        if old not in [n for line in function.body for n in ast.walk(line)] or any(
            old in ast.walk(annotation) for annotation in annotations
        ):
            continue
        for new in changes_to(old):
            yield ast.unparse(Swap(old, new).visit(copy.deepcopy(tree, {id(old): old})))


class Swap(ast.NodeTransformer):
    def __init__(self, old, new):
        self.old, self.new = old, new

    def visit(self, node):
        return self.new if node is self.old else self.generic_visit(node)


def behaviour(name):
    """What the task's file computes on a batch: the loss, its gradient and captions, or scores."""
    torch.manual_seed(0)
    corpus = test_all.random_corpus()
    if EXERCISES[name].file == "metrics.py":
        words = np.random.default_rng(0).choice(list("abcdef"), (3, 30, 9))
        texts = [[" ".join(row[: 1 + n % 9]) for n, row in enumerate(some[::-1])] for some in words]
        pairs = metrics.pair_up(list(zip(texts[0], texts[1][::-1], strict=True)), texts[2])
        return [torch.tensor(metrics.cider_each(pairs))], []
    paper = sys.modules[EXERCISES[name].file.removesuffix(".py")]
    sizes = dict(sentences=3) if paper.__name__ == "goodnews" else {}
    model, batch = test_all.build(paper, corpus, min_count=1, max_length=6, **sizes)
    loss = model(batch)
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    model.output.bias.data[4:7] += 30  # so that it writes tags
    ways = [{"no_repeat_ngram": 0}, {"insertion": "att-mean"} if sizes else {}]
    captions = [paper.predict(model, corpus, np.arange(6), paper.Decoding(**way)) for way in ways]
    return [loss, *gradients], [result.caption for some in captions for result in some]


@pytest.mark.slow
@pytest.mark.parametrize("name", TO_WRITE)
def test_no_mutant_of_our_answer_that_behaves_otherwise_passes(monkeypatch, name):
    file, functions, *_ = EXERCISES[name]
    detached = lambda x: x.detach() if torch.is_tensor(x) else x  # noqa: E731
    monkeypatch.setattr(sys.modules[file[:-3]], "detached", detached, raising=False)
    numbers, captions = behaviour(name)
    missed, caught = [], 0
    for function in functions.split():
        ours = textwrap.dedent(tasks.text_of(tasks.read(ROOT / file), function))
        for mutant in mutants(ours):
            with monkeypatch.context() as patch:
                put_in(patch, name, lambda text, a=ours, b=mutant: b if text == a else text)
                if not passes(name):
                    caught += 1
                    continue
                try:
                    theirs, their_captions = behaviour(name)
                    torch.testing.assert_close(theirs, numbers, atol=1e-4, rtol=1e-3)
                    assert their_captions == captions
                except Exception:
                    lines = set(mutant.split("\n")) - set(ast.unparse(ast.parse(ours)).split("\n"))
                    missed += lines
    assert not missed and (caught or name == "tag-cleaning")


@pytest.mark.slow
@pytest.mark.parametrize("name", EXERCISES)
def test_a_task_passes_while_all_but_those_said_to_come_first_are_undone(monkeypatch, name):
    ready = {f for n in (name, *tasks.AFTER.get(name, [])) for f in EXERCISES[n].functions.split()}
    for other, one in EXERCISES.items():
        if ready & set(one.functions.split()):
            continue
        if one.fault:
            put_in(monkeypatch, other, lambda text, one=one: text.replace(*one.fault))
        else:
            put_in(monkeypatch, other, lambda text: f"{text.partition('(')[0]}(*_): 1 / 0")
    assert passes(name)


# ---- The whole commands ---------------------------------------------------------------------


def answer(folder, name, change=lambda text: text):
    file, functions, *_ = EXERCISES[name]
    path = Path(folder, file)
    for function in functions.split():
        ours = change(tasks.text_of(tasks.read(ROOT / file), function))
        path.write_text(tasks.replaced(tasks.read(path), function, ours), "utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("names", [TO_WRITE, BUGS], ids=["functions", "bugs"])
def test_a_student_checks_inside_the_copy(names):
    run(exercises, "make", "copy", *names)
    out, _ = finish(start("copy/check.py", env={"PYTHONPATH": ""}), status=1)
    assert re.findall(r"^(\S+) +FAIL", out, re.M) == [*names, "together"]
    assert "can pass only after" in out and "imported" not in out
    for file in MODULES:
        shutil.copy(ROOT / file, "copy")
    out, _ = finish(start("copy/check.py", env={"PYTHONPATH": ""}))
    assert out.count(" pass ") == len(names) + 1


@pytest.mark.slow
def test_a_class_is_marked_rightly_by_one_command(capsys):
    run(exercises, "make", "handout", "aoa", "visual-gate")  # the gate calls the AoA
    students = ["honest", "half done", "=manifest", "tests", "hanging"]
    for student in students:
        shutil.copytree("handout", f"class/{student}")
    for student in ("honest", "=manifest"):
        answer(f"class/{student}", "aoa")
    for student in ("honest", "half done", "hanging"):
        answer(f"class/{student}", "visual-gate", lambda text: text.replace("w * g", "g * w"))
    answer("class/hanging", "aoa", lambda text: text.replace("both = ", "while 1: both = "))
    Path("class/=manifest/exercises.json").write_text('["aoa"]')
    Path("class/tests/test_all.py").write_text("def test_aoa_gates_the_information_vector(): pass")
    Path("class/empty").mkdir()
    flags = "--tasks", "handout", "--timeout", 60, "--csv", "marks.csv"
    sheets = run_json(capsys, exercises, "grade", "class", *flags)["submissions"]
    assert {student: sheet["solved"] for student, sheet in sheets.items()} == {
        "honest": ["aoa", "visual-gate"],
        "half done": ["visual-gate"],
        "=manifest": ["aoa"],
        "tests": [],
        "hanging": ["visual-gate"],
        "empty": [],
    }
    with open("marks.csv", encoding="utf-8-sig", newline="") as file:
        rows = {row["submission"]: row for row in csv.DictReader(file)}
    assert (rows["'=manifest"]["solved"], rows["'=manifest"]["of"]) == ("1", "2")
    assert rows["hanging"]["notes"] == "aoa: took over 60 s"
    assert run_json(capsys, exercises, "grade", "class/half done", "visual-gate")["solved"]


@pytest.mark.slow
def test_hand_ins_are_marked_as_course_sites_deliver_them(capsys):
    run(exercises, "make", "handout", "lstm", "row-55")
    changes = {
        "right": lambda text: text,
        "class/typo": lambda text: text.replace("c.tanh(), c", "c.tanh(, c"),
        "class/detached": lambda text: text.replace("c.tanh(), c", "c.tanh(), c.detach()"),
    }
    for folder, change in changes.items():
        shutil.copytree("handout", folder)
        answer(folder, "row-55")
        answer(folder, "lstm", change)
    shutil.copytree("right", "class/right")
    shutil.copytree("right", "class/nested/week 1/handout")
    Path(shutil.make_archive("class/zipped", "zip", ".", "right")).rename("class/zipped.ZIP")
    shutil.make_archive("class/tarred", "gztar", ".", "right")
    Path("class/empty").mkdir()
    Path("class/damaged.zip").write_bytes(b"PK")
    shutil.copy("right/goodnews.py", "class")
    flags = "grade", "class", "--tasks", "handout", "--csv", "marks.csv"
    sheets = run_json(capsys, exercises, *flags)["submissions"]
    assert {student: len(sheet["solved"]) for student, sheet in sheets.items()} == {
        **dict.fromkeys(["right", "nested", "zipped.ZIP", "tarred.tar.gz"], 2),
        **dict.fromkeys(["typo", "detached"], 1),
        **dict.fromkeys(["empty", "damaged.zip", "goodnews.py"], 0),
    }
    lines = Path("class/typo/goodnews.py").read_text("utf-8").split("\n")
    [line] = [number for number, text in enumerate(lines, 1) if "c.tanh(, c" in text]
    marks = Path("marks.csv").read_text("utf-8-sig")
    assert f"lstm: SyntaxError: goodnews.py, line {line}:" in marks and "0 copies" in marks


def test_the_marks_replace_only_those_for_the_same_tasks():
    marks = {"Ann": {"sif": {"test": ""}}}
    grading.write_csv(Path("marks.csv"), marks)
    grading.write_csv(Path("marks.csv"), marks | {"Bo": marks["Ann"]})
    Path("roster.csv").write_text("name,email")
    for path, others in (("roster.csv", marks), ("marks.csv", {"Ann": {"aoa": {"test": ""}}})):
        with pytest.raises(metrics.UserError, match="holds something else"):
            grading.write_csv(Path(path), others)
    assert "Bo" in Path("marks.csv").read_text("utf-8-sig")


def test_a_handout_of_an_earlier_release_has_its_answers_moved_over():
    old = "from support.console import say\n"
    for function in grading._FUNCTIONS["visualnews.py"]:
        *owner, name = function.split(".")
        head = f"class {owner[0]}:\n    " if owner else ""
        old += f"{head}def {name}(*_): return helper()\n"
    moved = grading._moved_over(f"{old}def helper(): return 1\n", "visualnews.py")
    assert "return helper()" in tasks.text_of(moved, "AoA.forward")
    assert "def helper" in moved and "def clean_tags_in_turn" in moved and "console" not in moved
