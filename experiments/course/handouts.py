"""A student's copy: the code with its tasks, the tests, and the docs without answers."""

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

_FOR_TEACHERS = "course", "exercises.py", "teaching.md", "answers.md", "changelog.md", "tests"
_NEVER_COPIED = *_FOR_TEACHERS, "__pycache__", ".*"
# The files of experiments/ that hold much of a task's answer. A copy with that task goes without.
_GIVEN_AWAY_BY = {"lstm": ["baselines.py"]}
_SHEET = """# Exercises

Work in this folder, and change only its top-level modules. `python check.py` checks every
task, and `python check.py NAME` one. The last row, `together`, trains your model for a few steps,
and can pass only after the others. In marking, one wrong task does not cost you another.

Training and [the notebook](docs/tour.ipynb) run on your code, so they work once the tasks are done.
If you are set a lab, its page is in docs/, as are [the written problems](docs/problems.md)."""


def copy_code(to: Path) -> None:
    """All that test_all.py needs."""
    if not (ROOT / "test_all.py").exists():
        raise UserError("Exercises are made from the tests too. Run this in a clone of the code.")
    for name in (*MODULES, "test_all.py", "requirements.txt", "pyproject.toml"):
        copy(ROOT / name, to)
    copytree(ROOT / "support", to / "support", ignore=ignore_patterns(*_NEVER_COPIED))


def _without_answers(page: str) -> str:
    """A lab's answers are its quotations. The planted bugs are those of the released code."""
    page = re.sub(r"(^>.*\n)+\n?", "", page, flags=re.M)
    page = re.sub(r"(?s)\n## (Where the released|The demo \(|Development).*?(?=\n## |\Z)", "", page)
    page = re.sub(r"^\|.*teaching\.md.*\n", "", page, flags=re.M)
    return re.sub(r"\[([^]]*)\]\([\w/]*(teaching|changelog)\.md[^)]*\)", r"\1", page)  # no link


def _copy_the_rest(to: Path, names: list[str]) -> None:
    """The experiments and the docs, less whatever gives these tasks away."""
    left_out = [file for name in names for file in _GIVEN_AWAY_BY.get(name, [])]
    for folder in ("experiments", "docs"):
        copytree(ROOT / folder, to / folder, ignore=ignore_patterns(*_NEVER_COPIED, *left_out))
    start = "**This is a course copy: start with [the exercises](EXERCISES.md).**\n\n"
    start += "".join(f"It has no `{file}`, which holds an answer.\n\n" for file in left_out)
    (to / "README.md").write_text(start + tasks.read(ROOT / "README.md"), "utf-8")
    for page in to.rglob("*.md"):
        page.write_text(_without_answers(tasks.read(page)), "utf-8")
    # A cell of the notebook is tagged with the tasks that it works out.
    tour = json.loads(tasks.read(ROOT / "docs/tour.ipynb"))
    hidden = set(names)
    tour["cells"] = [c for c in tour["cells"] if hidden.isdisjoint(c["metadata"].get("tags", []))]
    write_json(to / "docs/tour.ipynb", tour)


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
    names = tasks.chosen(names)
    folder = folder.resolve()
    if is_taken(folder):
        raise UserError(f"{folder} exists and is not empty. Choose another folder.")
    if any(folder.is_relative_to(ROOT / name) for name in ("support", "experiments", "docs")):
        raise UserError(f"{folder} is inside a folder that is copied. Choose another.")
    sources = _with_tasks(names)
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
    folder.mkdir(parents=True, exist_ok=True)
    copy_code(folder)
    _copy_the_rest(folder, names)
    copy(check.__file__, folder)
    for file, source in (sources | {"EXERCISES.md": "\n\n".join(sheet) + "\n"}).items():
        (folder / file).write_text(source, "utf-8")
    write_json(folder / "exercises.json", names)
    write_json(folder / "checks.json", checks)
    return names
