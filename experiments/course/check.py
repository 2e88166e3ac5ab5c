"""Check your work: `python check.py` runs every task's tests, and `python check.py NAME` one's."""

import json
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, Popen, TimeoutExpired
from xml.etree import ElementTree

Marks = dict[str, dict[str, str]]  # task -> test -> why it failed, or '' if it passed
HANGS_AT_IMPORT = "the modules never finish importing"


def _reasons(report: Path) -> dict[str, str]:
    reasons: dict[str, str] = {}
    for case in ElementTree.parse(report).iter("testcase"):
        test = case.attrib["name"].partition("[")[0]
        if not reasons.get(test):
            messages = (part.get("message") or part.tag for part in case)
            reasons[test] = next(messages, "").partition("\n")[0][:100]
    return reasons


def run_tests(folder: Path, tests: Sequence[str], timeout: float) -> dict[str, str]:
    """These tests of the folder's test_all.py. For each, why it failed, or '' if it passed."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        report = Path(scratch, "report.xml")
        work = Path(scratch, "work")  # pytest makes it when the first test begins
        command = [sys.executable, "-m", "pytest", "-s", "-p", "no:cacheprovider"]
        command += [f"--junitxml={report}", f"--basetemp={work}"]
        command += [f"test_all.py::{test}" for test in tests]
        settings = dict(PYTHONPATH=str(folder), PYTEST_ADDOPTS="", OMP_NUM_THREADS="1")
        process = Popen(
            command,
            cwd=folder,
            env=os.environ | settings,
            stdin=DEVNULL,
            stdout=DEVNULL,
            stderr=DEVNULL,
            start_new_session=True,
        )
        try:
            status = process.wait(timeout)
        except TimeoutExpired:
            late = f"took over {timeout:g} s" if work.exists() else HANGS_AT_IMPORT
            return dict.fromkeys(tests, late)
        finally:
            process.kill()
            process.wait()
            if hasattr(os, "killpg"):  # and whatever it started
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
        reasons = _reasons(report) if status in (0, 1) and report.exists() else {}
        other = "Python stopped in a test" if work.exists() else "the modules cannot be imported"
    return {test: reasons.get(test, other) for test in tests}


def solved(marks: Marks) -> list[str]:
    return [name for name, tests in marks.items() if not any(tests.values())]


def counts(tests: dict[str, str]) -> tuple[int, int]:
    """How many of a task's own tests passed, and how many it has. The grader also tries the whole
    model, which can fail a task but earns it nothing."""
    own = [reason for test, reason in tests.items() if not test.endswith("_as_a_whole")]
    reasons = own or list(tests.values())  # `together` has no others
    return reasons.count(""), len(reasons)


def rows(marks: Marks) -> list[str]:
    lines = []
    for name, tests in marks.items():
        failures = [reason for reason in tests.values() if reason]
        passed = "{}/{}".format(*counts(tests))
        lines.append(
            f"{name:<20}" + (f"FAIL  {passed}  {failures[0]}" if failures else f"pass  {passed}")
        )
    return lines


def main(names: Sequence[str]) -> None:
    folder = Path(__file__).resolve().parent
    checks = json.loads((folder / "checks.json").read_bytes())  # name -> its tests, and `after`
    if not set(names) <= set(checks):
        sys.exit(f"{__doc__} The names are {', '.join(checks)}.")
    wanted = {name: checks[name]["tests"] for name in names or checks}
    print("Checking, which takes up to a minute.", file=sys.stderr)
    reasons = run_tests(folder, sorted({test for tests in wanted.values() for test in tests}), 300)
    marks = {name: {test: reasons[test] for test in tests} for name, tests in wanted.items()}
    failed = [name for name in marks if name not in solved(marks)]
    print("\n".join(rows(marks)))
    for name in failed:
        if first := [other for other in checks[name]["after"] if other not in solved(marks)]:
            print(f"{name} can pass only after {', '.join(first)}.")
        else:
            claims = [test[5:].replace("_", " ") for test, why in marks[name].items() if why]
            print(f"{name} must make this true: {claims[0]}.")
    if failed:
        test = next(test for test, reason in marks[failed[0]].items() if reason)
        sys.exit(f"To see the first failure in full: python -m pytest test_all.py::{test}")


if __name__ == "__main__":
    main(sys.argv[1:])
