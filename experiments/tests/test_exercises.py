"""Students' copies give nothing away, and the grader gives marks only for work that is right."""

import ast
import builtins
import csv
import importlib
import itertools
import json
import keyword
import re
import shutil
import sys
import textwrap
from functools import cache, reduce
from pathlib import Path

import numpy as np
import pytest
import torch

import metrics
import test_all
from experiments import exercises
from experiments.course import check, grading, handouts, marks, tasks
from experiments.course.tasks import EXERCISES, MODULES
from support.base.messages import UserError
from support.tests.helpers import (
    ROOT,
    dead_links,
    demo_corpus,
    finish,
    in_scratch_folder,  # noqa: F401
    refusal,
    run,
    run_json,
    start,
)

TO_WRITE = [name for name, one in EXERCISES.items() if not one.fault]
BUGS = [name for name, one in EXERCISES.items() if one.fault]


def test_a_copy_keeps_signatures_docstrings_and_shapes_and_no_answers():
    assert handouts.make(Path("homework")) == TO_WRITE and len(TO_WRITE) >= 10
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
    handouts.make(Path("copy"), ["lab2"])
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
    assert handouts.make(Path("bugs"), ["bugs"]) == BUGS and len(BUGS) >= 5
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
    assert "no exercise lsmt" in refusal(capsys, exercises, "grade", "a", "--tasks", "lsmt")


# ---- No answer is given away ----------------------------------------------------------------

NOT_VARIABLES = {*keyword.kwlist, *dir(builtins)}


@cache
def runs_of_tokens(text, renamed):
    """Each run of 7 tokens. To find a copy whose variables are `renamed`, all variables are made
    alike, and the runs have 12 tokens."""
    tokens = re.findall(r"\w+\(?|[^\w\s]", text)
    if renamed:
        tokens = ["x" if t.isidentifier() and t not in NOT_VARIABLES else t for t in tokens]
    return list(zip(*(tokens[n:] for n in range(12 if renamed else 7)), strict=False))


def gives_away(text, name):
    """Whether this text has a bug's right line, or over 40% of a task's code. Common idioms, such
    as masking before a softmax, make up a third at most."""
    file, functions, _, _, fault = EXERCISES[name]
    source = tasks.read(ROOT / file)
    if fault:
        [line] = [one for one in tasks.text_of(source, functions).split("\n") if fault[0] in one]
        return line.partition("#")[0].strip() in text
    nodes = [tasks.find(source, function) for function in functions.split()]
    lines = [line for node in nodes for line in node.body[bool(ast.get_docstring(node)) :]]
    for renamed in (False, True):
        theirs = set(runs_of_tokens(text, renamed))
        ours = runs_of_tokens("\n".join(map(ast.unparse, lines)), renamed)
        size = len(ours[0])
        shared = {i + j for i, one in enumerate(ours) if one in theirs for j in range(size)}
        if len(shared) > 0.4 * (len(ours) + size - 1):
            return True
    return False


def texts_in(folder):
    """Every file but the binary ones. Of a notebook, its cells and what they print."""
    for path in folder.rglob("*"):
        if path.suffix == ".ipynb":
            cells = json.loads(tasks.read(path))["cells"]
            parts = [part for cell in cells for part in (cell, *cell.get("outputs", []))]
            yield path, "\n".join("".join(p.get("source") or p.get("text", "")) for p in parts)
        elif path.is_file() and path.suffix not in (".png", ".pt"):
            yield path, tasks.read(path)


@pytest.mark.parametrize("name", EXERCISES)
def test_no_file_of_a_handout_gives_its_task_away(name):
    handouts.make(Path("copy"), [name])
    assert gives_away(tasks.read(ROOT / EXERCISES[name].file), name)
    assert [str(path) for path, text in texts_in(Path("copy")) if gives_away(text, name)] == []


def test_a_cell_is_left_out_only_of_the_handouts_that_it_would_spoil():
    handouts.make(Path("other"), ["sif"])
    handouts.make(Path("spoilt"), ["lstm", "aoa"])
    other, spoilt = (
        dict(texts_in(Path(n)))[Path(n, "docs/tour.ipynb")] for n in ("other", "spoilt")
    )
    assert gives_away(other, "aoa") and "σ(forget)" in other and "σ(forget)" not in spoilt
    ours = tasks.text_of(tasks.read(ROOT / "goodnews.py"), "lstm_step")
    assert gives_away(re.sub(r"\b(\w+_gate|candidate|c)\b", r"my_\1", ours), "lstm")


def test_a_handout_has_no_other_model_no_collector_and_only_its_own_lab():
    def pages(folder):
        return {path.stem for path in Path(folder, "docs").iterdir()}

    handouts.make(Path("homework"), ["lstm", "attention", "cider"])
    assert pages("homework") == {"goodnews", "visualnews", "problems", "tour"}
    assert not [*Path("homework").glob("experiments"), *Path("homework").rglob("visiting.py")]
    handouts.make(Path("week1"), ["lab1"])
    assert pages("week1") - pages("homework") == {"lab1", "data"}


@pytest.mark.slow
def test_the_copy_for_lab_3_runs_its_baseline_and_has_no_answers(capsys):
    assert "lab3 alone" in refusal(capsys, exercises, "make", "week3", "lab3", "sif")
    run(exercises, "make", "week3", "lab3")
    assert "**Answer" not in Path("week3/docs/lab3.md").read_text("utf-8")
    inside = dict(cwd="week3", env={"PYTHONPATH": ""})
    lead = "eval", "--model", "lead", "--data", demo_corpus().folder
    assert "CIDEr" in finish(start("-m", "experiments.baselines", *lead, **inside))[0]
    _, err = finish(start("data.py", "collect", "pages", "--out", "news", **inside), status=2)
    assert "no collector" in err


# ---- Each task's own tests, in this process -------------------------------------------------

WRONG = {  # plausible answers, as changes to ours
    "sif": [("a / (a + tf)", "1e-3 / (1e-3 + tf)"), ("[:, None] * vectors", " * vectors")],
    "row-55": [(".mean(0,", ".sum(0,"), ("rows - 1", "54"), ("[rows - 1 :]", "[rows:]")],
    "component": [("[:, -1]", "[:, 0]"), ("[:, -1]", "[-1]"), ("[..., None]", "[:, None]")],
    "lstm": [
        ("input_gate, forget_gate,", "forget_gate, input_gate,"),
        ("c.tanh()", "c"),
        ("(), c", "(), c.detach()"),
    ],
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
        ("weights[:, None] @ w", "w.mean(1, keepdim=True)"),
        ("mask.sum(1, keepdim=True)", "mask.sum()"),
        (".tanh()", ".sigmoid()"),
    ],
    "insertion": [
        ("if mean:", "if False:"),
        (  # it fails on an article with no entity
            "beta[:, [min(entity.sentence, last_row) for entity in entities]]",
            "torch.stack([beta[:, min(entity.sentence, last_row)] for entity in entities], 1)",
        ),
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
        ("generate * P", "P.clone()"),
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
    "bug-3": [("softmax(-1)", "sigmoid()"), ("softmax(-1)", "softmax(1)")],
    "bug-4": [
        ("(self.heads, -1)).transpose(1, 2)", "(-1, self.heads)).movedim(3, 1)"),
        ("(1, 2)", "(0, 2)"),
    ],
    "bug-5": [
        ('data.count_words(corpus, "article")', 'np.bincount(corpus.tokens["word"]).clip(max=99)'),
        ('data.count_words(corpus, "article")', "np.ones(len(corpus.lexicon))"),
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


def failure(test):
    """Why a test of test_all.py fails in this process, or '' if it passes."""
    parameters = [mark.args[1] for mark in getattr(test, "pytestmark", [])]
    for values in itertools.product(*parameters):
        torch.manual_seed(0)
        try:
            test(*values)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
    return ""


def passes(name):
    return not any(failure(getattr(test_all, test)) for test in tasks.own_tests(name))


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


def mutants(node):
    """Changes the tree in place, and yields once for each single change below this node."""
    for field, value in ast.iter_fields(node):
        if field in ("annotation", "returns") or isinstance(value, ast.arguments):
            continue
        is_list = isinstance(value, list)
        for place, old in enumerate(value) if is_list else [(field, value)]:
            if isinstance(old, ast.AST):
                holder = value if is_list else vars(node)
                for new in changes_to(old):
                    holder[place] = new
                    yield
                holder[place] = old
                yield from mutants(old)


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
        tree = ast.parse(ours)
        for mutant in [ast.unparse(tree) for _ in mutants(tree.body[0])]:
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


ABOVE_METRICS = (
    r"test_all|goodnews|visualnews|training|data|metrics|support\.(runs|showing|decoding).*"
)


@pytest.fixture
def in_this_process(monkeypatch):
    """The grader imports each submission here, as starting Python with PyTorch takes seconds."""

    def run_tests(folder, tests, timeout):
        with monkeypatch.context() as patch:
            patch.syspath_prepend(folder)
            for name in [name for name in sys.modules if re.fullmatch(ABOVE_METRICS, name)]:
                patch.delitem(sys.modules, name)
            theirs = importlib.import_module("test_all")
            assert Path(theirs.goodnews.__file__).parent == folder
            return {test: failure(getattr(theirs, test)) for test in tests}

    monkeypatch.setattr(check, "run_tests", cache_by_code(run_tests))
    monkeypatch.setattr(grading, "cores", lambda: 1)


def cache_by_code(run_tests):
    """Several hand-ins have the same code, and it need be tested only once."""
    known = {}

    def cached(folder, tests, timeout):
        key = *(tasks.read(folder / file) for file in (*MODULES, "test_all.py")), *tests
        if key not in known:
            known[key] = run_tests(folder, tests, timeout)
        return known[key]

    return cached


def table(path="marks.csv"):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return {row["submission"]: row for row in csv.DictReader(file)}


@pytest.mark.slow
def test_a_student_checks_inside_the_copy():
    """A real pytest, on a copy that has every task. Only `lstm` is done."""
    handouts.make(Path("copy"))
    answer("copy", "lstm")
    out, _ = finish(start("copy/check.py", env={"PYTHONPATH": ""}), status=1)
    assert re.findall(r"^(\S+) +pass", out, re.M) == ["lstm"]
    assert re.findall(r"^(\S+) +FAIL", out, re.M) == [
        name for name in (*TO_WRITE, "together") if name != "lstm"
    ]
    assert "aoa can pass only after attention." in out and "imported" not in out
    assert "FAIL  0/3  NotImplementedError: exercise cider" in out


def test_a_check_ends_well_once_every_test_passes(monkeypatch, capsys):
    handouts.make(Path("copy"), ["lab2"])
    monkeypatch.setattr(check, "__file__", "copy/check.py")
    monkeypatch.setattr(check, "run_tests", lambda _, tests, timeout: dict.fromkeys(tests, ""))
    check.main([])
    assert capsys.readouterr().out.count(" pass ") == len(tasks.GROUPS["lab2"]) + 1


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_fails_its_tests(monkeypatch, name):
    put_in(monkeypatch, name, lambda text: text.replace(*EXERCISES[name].fault))
    assert not passes(name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "code, timeout, reason",
    [
        ("import time; time.sleep(99)", 1, check.HANGS_AT_IMPORT),
        ("import no_such_module", 60, "the modules cannot be imported"),
        ("def test_it(tmp_path): import os; os._exit(0)", 60, "Python stopped in a test"),
        ("def test_it(tmp_path): import time; time.sleep(99)", 10, "took over 10 s"),
    ],
)
def test_a_hang_or_a_crash_is_a_failure_with_its_reason(code, timeout, reason):
    Path("test_all.py").write_text(code)
    assert check.run_tests(Path.cwd(), ["test_it"], timeout) == {"test_it": reason}


def test_modules_that_hang_at_import_are_waited_for_once(monkeypatch):
    calls = []

    def hang(_, tests, timeout):
        calls.append(timeout)
        return dict.fromkeys(tests, check.HANGS_AT_IMPORT)

    monkeypatch.setattr(check, "run_tests", hang)
    monkeypatch.setattr(grading, "cores", lambda: 1)
    names = handouts.make(Path("copy"), ["lab1"])
    assert check.solved(grading.grade(Path("copy"), names, 7)) == [] and calls == [7]


@pytest.mark.slow
def test_a_class_is_marked_rightly_by_one_command(capsys, in_this_process):
    run(exercises, "make", "handout", "aoa", "visual-gate")  # the gate calls the AoA
    for student in ("honest", "half done", "=manifest", "tests"):
        shutil.copytree("handout", f"class/{student}")
    for student in ("honest", "=manifest"):
        answer(f"class/{student}", "aoa")
    for student in ("honest", "half done"):
        answer(f"class/{student}", "visual-gate", lambda text: text.replace("w * g", "g * w"))
    Path("class/=manifest/exercises.json").write_text('["aoa"]')
    Path("class/tests/test_all.py").write_text("def test_aoa_gates_the_information_vector(): pass")
    Path("class/empty").mkdir()
    flags = "--tasks", "handout", "--csv", "marks.csv"
    sheets = run_json(capsys, exercises, "grade", "class", *flags)["submissions"]
    assert {student: sheet["solved"] for student, sheet in sheets.items()} == {
        "honest": ["aoa", "visual-gate"],
        "half done": ["visual-gate"],
        "=manifest": ["aoa"],
        "tests": [],
        "empty": [],
    }
    before = table()
    assert (before["'=manifest"]["solved"], before["'=manifest"]["of"]) == ("1", "2")

    shutil.copytree("class/honest", "late/tardy")
    answer("late/tardy", "aoa", lambda text: text.replace("[v, q]", "[q, v]"))  # it still trains
    sheet = run_json(capsys, exercises, "grade", "late/tardy", *flags)
    assert sheet["solved"] == ["visual-gate"] and sheet["shares"] == {"aoa": 0, "visual-gate": 1}
    after = table()
    assert after.pop("tardy")["aoa share"] == "0.00" and after == before


@pytest.mark.slow
def test_hand_ins_are_marked_as_course_sites_deliver_them(capsys, in_this_process):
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
    assert table()["typo"]["notes"].startswith(f"lstm: SyntaxError: goodnews.py, line {line}:")
    assert "0 copies" in table()["empty"]["notes"]


# ---- The table of marks ---------------------------------------------------------------------

MARKS = Path("marks.csv")
RIGHT = {"sif": {"a": "", "b": ""}}
HALF = {"sif": {"a": "", "b": "no"}}


def test_the_marks_give_the_share_of_tests_passed_beside_pass_or_fail():
    reasons = {"sif": ["", "", "", "", "no"], "lstm": ["no"] * 5, "aoa": [""]}
    graded = {name: dict(zip("abcde", some, strict=False)) for name, some in reasons.items()}
    marks.add_row(MARKS, "Ann", graded)
    assert MARKS.read_text("utf-8-sig").replace('"', "").splitlines() == [
        "submission,solved,of,sif,sif share,lstm,lstm share,aoa,aoa share,notes",
        "Ann,1,3,0,0.80,0,0.00,1,1.00,sif: no; lstm: no",
    ]


def test_late_marks_join_a_table_of_an_earlier_release_that_the_teacher_has_edited(capsys):
    MARKS.write_text("submission,solved,of,sif,notes,email\nAnn,1,1,1,,a@b\nBo,0,1,0,sif: no,c@d\n")
    marks.add_row(MARKS, "Cy", HALF)
    marks.add_row(MARKS, "Bo", RIGHT)
    assert [
        (name, row["sif"], row["sif share"], row["email"]) for name, row in table().items()
    ] == [
        ("Ann", "1", "", "a@b"),
        ("Bo", "1", "1.00", "c@d"),
        ("Cy", "0", "0.50", ""),
    ]
    assert capsys.readouterr().err == "Bo had 0 solved in marks.csv. That row is replaced.\n"


def test_names_stay_text_in_a_spreadsheet_however_often_the_table_is_added_to():
    changed = ["=1+1", " @Bo", "-x", "007", "3-4", "1e5", "jan5", "TRUE", "'t Hooft", "'=1+1"]
    plain = ["José", "李", "ann2", "123_bo.zip", "May", "e", 'a;=b,"c"']
    for name in (*changed, *plain) * 2:
        marks.add_row(MARKS, name, RIGHT)
    assert list(table()) == [f"'{name}" for name in changed] + plain
    assert len(MARKS.read_text("utf-8").splitlines()) == 1 + len(changed + plain)


@pytest.mark.parametrize(
    "content",
    [
        b"name,email",
        b"submission,solved,of,aoa,notes\nAnn,1,1,1,",
        b"submission,solved,of,sif,notes\nAnn,1,1,1,,a cell with no column",
        b"submission,solved,of,sif,notes\nJos\xe9,1,1,1,",
    ],
)
def test_any_other_table_is_refused_and_left_as_it_is(content):
    MARKS.write_bytes(content)
    with pytest.raises(UserError, match="marks.csv"):
        marks.add_row(MARKS, "Bo", RIGHT)
    assert MARKS.read_bytes() == content


@pytest.mark.parametrize("own, whole, count", [("no", "", 0), ("", "no", 1)])
def test_the_whole_models_test_can_fail_a_task_but_is_not_counted(own, whole, count):
    graded = {"lstm": {tasks.own_tests("lstm")[0]: own, tasks.whole_test("lstm"): whole}}
    assert marks.shares(graded) == {"lstm": count} and f"FAIL  {count}/1" in check.rows(graded)[0]
    marks.add_row(MARKS, "Ann", graded)
    assert table()["Ann"]["lstm"] == "0"
