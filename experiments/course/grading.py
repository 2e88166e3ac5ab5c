"""Marks for a submission's top-level modules. Nothing else in it is run or believed."""

import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from experiments.course import check, handouts, tasks
from experiments.course.check import Marks
from experiments.course.tasks import EXERCISES, MODULES, ROOT
from support.base.aliases import TextFields
from support.base.devices import cores
from support.base.messages import UserError, extra

_UNREADABLE = SyntaxError, ValueError, KeyError, RecursionError, MemoryError  # from `tasks.find`
_FUNCTIONS = sorted(
    {(one.file, name) for one in EXERCISES.values() for name in one.functions.split()}
)
_TASK_FILES = sorted({file for file, _ in _FUNCTIONS})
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


def _alone(sources: TextFields, name: str) -> tuple[str, ...]:
    """The student's modules with our answers to every other task, so that a mistake costs once."""
    sources = dict(sources)
    for file, function in _FUNCTIONS:
        if function not in EXERCISES[name].functions.split():
            ours = tasks.text_of(tasks.read(ROOT / file), function)
            with suppress(*_UNREADABLE):  # the tests will show what is broken
                fixed = tasks.replaced(sources[file], function, ours)
                tasks.find(fixed, function)  # it may not fit a class that was indented anew
                sources[file] = fixed
    return tuple(sources[file] for file in MODULES)


def _run(sources: Sequence[str], tests: list[str], timeout: float) -> TextFields:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        handouts.copy_code(folder)
        for file, source in zip(MODULES, sources, strict=True):
            (folder / file).write_text(source, "utf-8")
        return check.run_tests(folder, tests, timeout)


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
    sources = {}
    for file in MODULES:
        if not (folder / file).is_file() or (folder / file).is_symlink():
            raise UserError(f"{folder} has no {file}. Give a folder that `make` wrote, unzipped.")
        sources[file] = _compiling(tasks.read(folder / file), file)
    return sources


def grade(folder: Path, names: Sequence[str], timeout: float) -> Marks:
    """For each task, its tests with the reason for each failure, or '' for a pass."""
    extra("pytest", "pytest", "Grading")
    sources = _modules(folder)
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
    has_modules = all((folder / file).exists() for file in _TASK_FILES)
    return has_modules or (folder / "exercises.json").exists()


def submissions(places: Sequence[Path]) -> dict[str, Path]:
    """By name. A place is a submission, or a folder of them."""
    found: list[Path] = []
    for place in places:
        if not place.exists():
            raise UserError(f"{place} does not exist. Check the path. Tasks go after --tasks.")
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
                raise UserError(f"{place.name} has {len(copies)} copies of the modules.")
            _modules(copies[0])
        except Exception as error:  # a damaged archive can fail in many ways
            return {name: {"submission": str(error)} for name in names}
        return grade(copies[0], names, timeout)
