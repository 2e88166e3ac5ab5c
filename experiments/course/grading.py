"""Marks for a submission's four modules. Nothing else in it is run or believed."""

import ast
import csv
import importlib.util
import io
import json
import re
import tempfile
import textwrap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from experiments.course import check, handouts, tasks
from experiments.course.check import Marks
from experiments.course.tasks import EXERCISES, MODULES, ROOT
from metrics import UserError, say
from support.files import replacing
from support.training.devices import cores

TIMEOUT = 120.0  # seconds for one task's tests
_UNREADABLE = SyntaxError, ValueError, KeyError, RecursionError, MemoryError  # from `tasks.find`


def listed_in(folder: Path) -> list[str]:
    """The tasks that a copy says it was made with."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        listed = json.loads(tasks.read(folder / "exercises.json"))
        if names := [name for name in EXERCISES if name in listed]:
            return names
    raise UserError(f"{folder} has no readable exercises.json. Name the exercises with --tasks.")


def _guess_tasks(folder: Path, listed: list[str], sources: dict[str, str]) -> list[str]:
    """Those listed, and any other that is still blank or still has its bug."""
    names = []
    for name, one in EXERCISES.items():
        sign = one.fault[1] if one.fault else f'NotImplementedError("exercise {name}")'
        with suppress(*_UNREADABLE):
            texts = [tasks.text_of(sources[one.file], part) for part in one.functions.split()]
            mended = one.fault and one.fault[0] in texts[0]
            if not mended and any(sign in text for text in texts):
                names.append(name)
    say(f"Warning: these tasks are read from {folder} itself. For marks that count, give --tasks.")
    return tasks.chosen([*listed, *names])


def _alone(sources: dict[str, str], name: str) -> tuple[str, ...]:
    """The student's modules with our answers to every other task, so that a mistake costs once."""
    sources = dict(sources)
    for file, functions, *_ in EXERCISES.values():
        ours = tasks.read(ROOT / file)
        for function in set(functions.split()) - set(EXERCISES[name].functions.split()):
            with suppress(*_UNREADABLE):  # the tests will show what is broken
                mended = tasks.replaced(sources[file], function, tasks.text_of(ours, function))
                tasks.find(mended, function)  # it may not fit a class that was indented anew
                sources[file] = mended
    return tuple(sources.values())


def _run(sources: Sequence[str], tests: list[str], timeout: float) -> dict[str, str]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        handouts.copy_code(folder)
        for file, source in zip(MODULES, sources, strict=True):
            (folder / file).write_text(source, "utf-8")
        return check.run_tests(folder, tests, timeout)


def _moved_over(source: str, file: str) -> str:
    """A handout of an earlier release does not fit today's tests. So its answers, and any helpers
    and imports that today's module lacks, are put into today's module."""
    moved = tasks.read(ROOT / file)
    try:
        for function in {
            f for one in EXERCISES.values() if one.file == file for f in one.functions.split()
        }:
            answer = ast.unparse(tasks.find(source, function))
            indent = " " * tasks.find(moved, function).col_offset
            moved = tasks.replaced(moved, function, textwrap.indent(answer, indent))
    except _UNREADABLE:
        return source  # the tests will show what is broken
    for line in map(ast.unparse, ast.parse(source).body):
        defined = re.match(r"(?:def|class) \w+|\w+(?= = )|(?:import|from) (?!support).*", line)
        if defined and not re.search(rf"^{re.escape(defined[0])}\b", moved, re.M):
            moved += f"{line}\n"
    return moved


def _modules(folder: Path) -> dict[str, str]:
    for file in MODULES:
        if not (folder / file).is_file() or (folder / file).is_symlink():
            raise UserError(f"{folder} has no {file}. Give a folder that `make` wrote, unzipped.")
    sources = {file: tasks.read(folder / file) for file in MODULES}
    if "\nfrom support.console import" in sources["data.py"]:  # as both releases did
        return {file: _moved_over(source, file) for file, source in sources.items()}
    return sources


def grade(
    folder: Path, names: Sequence[str] = (), timeout: float = TIMEOUT
) -> dict[str, dict[str, str]]:
    """For each task, its tests with the reason for each failure, or '' for a pass."""
    if not importlib.util.find_spec("pytest"):
        raise UserError("Grading needs pytest. Run `pip install pytest`.")
    listed = tasks.chosen(names) if names else listed_in(folder)
    sources = _modules(folder)
    names = listed if names else _guess_tasks(folder, listed, sources)
    tests = {name: [*tasks.own_tests(name), tasks.whole_test(name)] for name in names}
    alone = {name: _alone(sources, name) for name in names}
    wanted: dict[tuple[str, ...], set[str]] = {}  # tasks with the same modules share a process
    for name in names:
        wanted.setdefault(alone[name], set()).update(tests[name])
    hung = False

    def run(modules: tuple[str, ...]) -> dict[str, str]:
        nonlocal hung
        if hung:  # once is enough to know
            return dict.fromkeys(wanted[modules], check.HANGS_AT_IMPORT)
        reasons = _run(modules, sorted(wanted[modules]), timeout)
        hung |= check.HANGS_AT_IMPORT in reasons.values()
        return reasons

    with ThreadPoolExecutor(min(cores(), 4)) as pool:
        reasons = dict(zip(wanted, pool.map(run, wanted), strict=True))
    return {name: {test: reasons[alone[name]][test] for test in tests[name]} for name in names}


def is_submission(folder: Path) -> bool:
    return any((folder / file).exists() for file in (*MODULES, "exercises.json"))


def submissions(places: Sequence[Path]) -> dict[str, Path]:
    """By name. A place is a submission, or a folder of them."""
    found: list[Path] = []
    for place in places:
        if not place.exists():
            raise UserError(f"{place} does not exist. Check the path, or the exercise's name.")
        if place.is_dir() and not is_submission(place):
            inside = [
                path for path in sorted(place.iterdir()) if not path.name.startswith((".", "__"))
            ]
            found += [path for path in inside if path.is_dir() or path.suffix == ".zip"]
        else:
            found.append(place)
    if not found:
        raise UserError(f"{places[0]} holds no submissions. Give a folder for each student.")
    names = [path.resolve().name for path in found]
    clash = len(set(names)) < len(names)
    return {str(path) if clash else name: path for name, path in zip(names, found, strict=True)}


def grade_or_fail(place: Path, names: Sequence[str], timeout: float) -> Marks:
    """One of a class, whose faults cost only itself. Unzipping often adds a level of folders."""
    try:
        if place.is_dir() and not is_submission(place):
            inner = [path for path in place.iterdir() if path.is_dir() and is_submission(path)]
            place = inner[0] if len(inner) == 1 else place
        _modules(place)
    except (UserError, OSError) as error:
        return {name: {"submission": str(error)} for name in tasks.chosen(names)}
    return grade(place, names, timeout)


def _as_text(cell: str) -> str:
    """A spreadsheet would run a name that begins like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def write_csv(path: Path, results: dict[str, Marks]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    names = list(next(iter(results.values())))
    writer.writerow(["submission", "solved", "of", *names, "notes"])
    for student, marks in results.items():
        solved = check.solved(marks)
        notes = [f"{n}: {next(filter(None, marks[n].values()))}" for n in names if n not in solved]
        each = [int(name in solved) for name in names]
        writer.writerow([_as_text(student), len(solved), len(names), *each, "; ".join(notes)])
    with replacing(path) as file:
        file.write(text.getvalue().encode("utf-8-sig", "replace"))
