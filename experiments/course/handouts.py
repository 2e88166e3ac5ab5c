"""A student's copy: the code with its tasks, their tests, and the pages that they need."""

import ast
import json
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from shutil import copy, copytree, ignore_patterns

from experiments.course import check, tasks
from experiments.course.tasks import EXERCISES, MODULES, ROOT
from support.base.aliases import TextFields
from support.base.files import is_taken, write_json
from support.base.messages import UserError

_PAGES = "docs/goodnews.md docs/visualnews.md docs/problems.md"
_FOR_A_LAB = {
    "lab1": "docs/lab1.md docs/data.md",
    "lab2": "docs/lab1.md docs/lab2.md docs/data.md",
    "lab3": "docs/lab3.md docs/data.md docs/metrics.md docs/runs.md experiments/__init__.py "
    "experiments/baselines.py experiments/closest/*.p[yt]",
}
_SHEET = """# Exercises

Run `pip install -r requirements.txt`. Work in this folder, and change only its top-level modules.
`python check.py` checks every task, and `python check.py NAME` one. The last row, `together`,
trains your model for a few steps, and can pass only after the others. In marking, one wrong task
does not cost you another.

Training and [the notebook](docs/tour.ipynb) run on your code, so they work once the tasks are done.
If you are set a lab, its page is in docs/, as are [the written problems](docs/problems.md)."""
_NO_COLLECTOR = '''"""A course copy goes without the collector."""

from support.base.messages import UserError


def collect(*_: object) -> None:
    raise UserError("A course copy has no collector. Use the whole project for that.")
'''


def copy_code(to: Path) -> None:
    """All that test_all.py needs."""
    if not (ROOT / "test_all.py").exists():
        raise UserError("Exercises are made from the tests too. Run this in a clone of the code.")
    for name in (*MODULES, "test_all.py", "requirements.txt"):
        copy(ROOT / name, to)
    left_out = ignore_patterns("tests", "collecting", "__pycache__", ".*")
    copytree(ROOT / "support", to / "support", ignore=left_out)
    (to / "support/collecting.py").write_text(_NO_COLLECTOR, "utf-8")


def _for_students(page: Path) -> str:
    """A lab's answers are its quotations, and the planted bugs are those of the released code.
    A link to a page that the copy lacks becomes plain text."""

    def if_copied(link: re.Match[str]) -> str:
        return link[0] if (page.parent / link[2]).exists() else link[1]

    text = re.sub(r"(^>.*\n)+\n?", "", tasks.read(page), flags=re.M)
    text = re.sub(r"(?s)\n## Where the released.*?(?=\n## |\Z)", "", text)
    return re.sub(r"\[([^]]*)\]\((?!http)([^)#]+)[^)]*\)", if_copied, text)


def _copy_pages(to: Path, names: list[str], labs: list[str]) -> None:
    """What the tasks and these labs need beside the code, less whatever gives a task away."""
    for pattern in " ".join([_PAGES, *(_FOR_A_LAB[lab] for lab in labs)]).split():
        for path in ROOT.glob(pattern):
            (to / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
            copy(path, to / path.relative_to(ROOT))
    # A cell of the notebook is tagged with the tasks that it works out, or with what else it needs.
    tour = json.loads(tasks.read(ROOT / "docs/tour.ipynb"))
    hidden = {*names, "experiments"}
    tour["cells"] = [c for c in tour["cells"] if hidden.isdisjoint(c["metadata"].get("tags", []))]
    write_json(to / "docs/tour.ipynb", tour)
    for page in to.glob("docs/*.md"):
        page.write_text(_for_students(page), "utf-8")


def _emptied(source: str, function: str, name: str) -> str:
    """The function's signature and docstring, the task, and the shapes that its comments gave."""
    node = tasks.find(source, function)
    lines = source.split("\n")
    documented = ast.get_docstring(node) is not None
    end = (node.body[0].end_lineno or 0) if documented else node.body[0].lineno - 1
    notes = textwrap.wrap(f"Exercise {name}: {EXERCISES[name].task}", 88)
    for line in lines[end : node.end_lineno]:
        if shape := re.match(r" *(return|\w+(?= =)).*#.*?(\([A-Z1][\w, /]*\)(, \(.*\))?)", line):
            notes.append(f"{shape[1]}: {shape[2]}")
    body = [*(f"# {note}" for note in notes), f'raise NotImplementedError("exercise {name}")']
    indent = " " * node.body[0].col_offset
    return "\n".join([*lines[node.lineno - 1 : end], *(indent + line for line in body)])


def _with_tasks(names: Sequence[str]) -> TextFields:
    sources = {file: tasks.read(ROOT / file) for file in MODULES}
    taken: dict[tuple[str, str], str] = {}
    for name in names:
        file, functions, _, _, fault = EXERCISES[name]
        for function in functions.split():
            if (other := taken.setdefault((file, function), name)) != name:
                raise UserError(f"{other} and {name} both change {function}. Leave one out.")
            text = tasks.text_of(sources[file], function)
            assert not fault or text.count(fault[0]) == 1, f"{name} no longer fits {function}"
            text = text.replace(*fault) if fault else _emptied(sources[file], function, name)
            sources[file] = tasks.replaced(sources[file], function, text)
    return sources


def make(folder: Path, names: Sequence[str] = ()) -> list[str]:
    """Write a student's copy. Without names it has every function to write, and no bug."""
    if "lab3" in names and len(names) > 1:
        raise UserError("Lab 3 needs working code, so its copy has no tasks. Give lab3 alone.")
    names = tasks.chosen(names)
    labs = [lab for lab in ("lab1", "lab2") if set(tasks.GROUPS[lab]) <= set(names)]
    folder = folder.resolve()
    if is_taken(folder):
        raise UserError(f"{folder} exists and is not empty. Choose another folder.")
    if folder.is_relative_to(ROOT / "support"):
        raise UserError(f"{folder} is inside a folder that is copied. Choose another.")
    sources = _with_tasks(names)
    folder.mkdir(parents=True, exist_ok=True)
    copy_code(folder)
    _copy_pages(folder, names, labs if names else ["lab3"])
    if names:
        _set_tasks(folder, names, sources)
    return names


def _set_tasks(folder: Path, names: list[str], sources: TextFields) -> None:
    sheet = [_SHEET]
    checks = {}
    for name in names:
        file, functions, _, task, fault = EXERCISES[name]
        after = [other for other in tasks.AFTER.get(name, []) if other in names]
        checks[name] = {"tests": tasks.own_tests(name), "after": after}
        what = "Find the bug" if fault else f"Write `{'` and `'.join(functions.split())}`"
        order = f" Do {', '.join(after)} first." if after else ""
        sheet.append(
            f"## {name}\n\n{what} in `{file}`. {task}{order}\n\n    python check.py {name}"
        )
    checks["together"] = {"tests": sorted(set(map(tasks.whole_test, names))), "after": names}
    copy(check.__file__, folder)
    for file, source in (sources | {"EXERCISES.md": "\n\n".join(sheet) + "\n"}).items():
        (folder / file).write_text(source, "utf-8")
    write_json(folder / "exercises.json", names)
    write_json(folder / "checks.json", checks)
