"""Marks for a submission's four modules. Nothing else in it is run or believed."""

import ast
import csv
import importlib.util
import io
import json
import re
import shutil
import tempfile
import textwrap
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from experiments.course import check, handouts, tasks
from experiments.course.check import Marks
from experiments.course.tasks import EXERCISES, MODULES, ROOT
from metrics import TextFields, UserError, say
from support.files import check_ours, replacing
from support.training.devices import cores

TIMEOUT = 120.0  # seconds for one task's tests
_UNREADABLE = SyntaxError, ValueError, KeyError, RecursionError, MemoryError  # from `tasks.find`
_FUNCTIONS = {  # of all tasks
    file: {name for one in EXERCISES.values() if one.file == file for name in one.functions.split()}
    for file in MODULES
}
_NO_HAND_IN = re.compile(r"\.|__|.*\.csv$")
# From a def to the next one that is not inside it, or to two blank lines and an unindented line.
_FUNCTION = re.compile(r"(?ms)^( *)def (\w+).*?(?=\n(?!\1 ) *(def|class) |\n\n\n\S|\Z)")


def listed_in(folder: Path) -> list[str]:
    """The tasks that a copy says it was made with."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        listed = json.loads(tasks.read(folder / "exercises.json"))
        if names := [name for name in EXERCISES if name in listed]:
            return names
    raise UserError(f"{folder} has no readable exercises.json. Name the exercises with --tasks.")


def _guess_tasks(folder: Path, listed: list[str], sources: TextFields) -> list[str]:
    """Those listed, and any other that is still blank or still has its bug."""
    names = []
    for name, one in EXERCISES.items():
        sign = one.fault[1] if one.fault else f'NotImplementedError("exercise {name}")'
        if sign in sources[one.file] and not (one.fault and one.fault[0] in sources[one.file]):
            names.append(name)
    say(f"Warning: these tasks are read from {folder} itself. For marks that count, give --tasks.")
    return tasks.chosen([*listed, *names])


def _alone(sources: TextFields, name: str) -> tuple[str, ...]:
    """The student's modules with our answers to every other task, so that a mistake costs once."""
    sources = dict(sources)
    for file, functions in _FUNCTIONS.items():
        ours = tasks.read(ROOT / file)
        for function in functions - set(EXERCISES[name].functions.split()):
            with suppress(*_UNREADABLE):  # the tests will show what is broken
                mended = tasks.replaced(sources[file], function, tasks.text_of(ours, function))
                tasks.find(mended, function)  # it may not fit a class that was indented anew
                sources[file] = mended
    return tuple(sources.values())


def _run(sources: Sequence[str], tests: list[str], timeout: float) -> TextFields:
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
        for function in _FUNCTIONS[file]:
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


def _compiling(source: str, file: str) -> str:
    """The module, in which each function that has a syntax error raises it when it is called."""
    for _ in range(30):
        try:
            compile(source, file, "exec")
            break
        except SyntaxError as error:
            message = f"{file}, line {error.lineno}: {error.msg}"
            at = len("\n".join(source.split("\n")[: error.lineno]))
        found = [part for part in _FUNCTION.finditer(source) if part.start() < at <= part.end()]
        if not found:
            raise UserError(message)
        [part] = found
        stub = f"{part[1]}def {part[2]}(*_, **__): raise SyntaxError({message!r})"
        source = source.replace(part[0], stub + "\n" * part[0].count("\n"))
    return source


def _modules(folder: Path) -> TextFields:
    for file in MODULES:
        if not (folder / file).is_file() or (folder / file).is_symlink():
            raise UserError(f"{folder} has no {file}. Give a folder that `make` wrote, unzipped.")
    sources = {file: _compiling(tasks.read(folder / file), file) for file in MODULES}
    if "\nfrom support.console import" in sources["data.py"]:  # as both releases did
        return {file: _moved_over(source, file) for file, source in sources.items()}
    return sources


def grade(
    folder: Path, names: Sequence[str] = (), timeout: float = TIMEOUT
) -> dict[str, TextFields]:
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

    def run(modules: tuple[str, ...]) -> TextFields:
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
    return (folder / "exercises.json").exists() or all((folder / file).exists() for file in MODULES)


def submissions(places: Sequence[Path]) -> dict[str, Path]:
    """By name. A place is a submission, or a folder of them."""
    found: list[Path] = []
    for place in places:
        if not place.exists():
            raise UserError(f"{place} does not exist. Check the path, or the exercise's name.")
        if place.is_dir() and not is_submission(place):
            found += [path for path in sorted(place.iterdir()) if not _NO_HAND_IN.match(path.name)]
        else:
            found.append(place)
    if not found:
        raise UserError(f"{places[0]} holds no submissions. Give a folder for each student.")
    names = [path.resolve().name for path in found]
    clash = len(set(names)) < len(names)
    return {str(path) if clash else name: path for name, path in zip(names, found, strict=True)}


def grade_or_fail(place: Path, names: Sequence[str], timeout: float) -> Marks:
    """One of a class, whose faults cost only itself: a folder or an archive, nested or not."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            if zipfile.is_zipfile(place):
                shutil.unpack_archive(place, scratch, "zip")
            elif place.is_file():
                shutil.unpack_archive(place, scratch, "tar", filter="data")
            inside = (Path(scratch) if place.is_file() else place).rglob("goodnews.py")
            copies = [path.parent for path in inside if is_submission(path.parent)]
            if len(copies) != 1:
                raise UserError(f"{place.name} has {len(copies)} copies of the four modules.")
            _modules(copies[0])
        except Exception as error:  # a damaged archive can fail in many ways
            return {name: {"submission": str(error)} for name in tasks.chosen(names)}
        return grade(copies[0], names, timeout)


def _as_text(cell: str) -> str:
    """A spreadsheet would run a name that begins like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def write_csv(path: Path, results: dict[str, Marks]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    names = list(next(iter(results.values())))
    writer.writerow(["submission", "solved", "of", *names, "notes"])
    header = re.escape(text.getvalue().strip().encode())
    check_ours(path, "--csv", header)  # so no roster is lost, nor the marks for other tasks
    for student, marks in results.items():
        solved = check.solved(marks)
        notes = [f"{n}: {next(filter(None, marks[n].values()))}" for n in names if n not in solved]
        each = [int(name in solved) for name in names]
        writer.writerow([_as_text(student), len(solved), len(names), *each, "; ".join(notes)])
    with replacing(path) as file:
        file.write(text.getvalue().encode("utf-8-sig", "replace"))
