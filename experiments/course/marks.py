"""The class's table of marks: a CSV file, which each `grade --csv` adds to."""

import csv
import io
from operator import truediv
from pathlib import Path

from experiments.course.check import Marks, counts, solved
from experiments.course.tasks import EXERCISES
from support.base.aliases import Numbers, TextFields
from support.base.files import replacing
from support.base.messages import UserError, say
from support.base.sheets import as_cell


def shares(marks: Marks) -> Numbers:
    """For each task, the share of its own tests that passed."""
    return {name: truediv(*counts(tests)) for name, tests in marks.items()}


def read_table(path: Path, names: list[str]) -> list[TextFields]:
    """The rows so far. Any file but our own marks for these tasks is refused."""
    text = path.read_text("utf-8-sig", "replace") if path.is_file() else ""
    reader = csv.DictReader(io.StringIO(text), restval="")
    columns = reader.fieldnames or []
    is_ours = "submission" in columns and [name for name in EXERCISES if name in columns] == names
    rows = list(reader) if is_ours else []
    if path.is_dir() or (text and not is_ours) or any(None in row for row in rows):
        raise UserError(f"{path} is no table of marks for these tasks. Give --csv another name.")
    if "\ufffd" in text:
        raise UserError(f"{path} is no longer UTF-8. Save it as CSV UTF-8.")
    return rows


def add_row(path: Path, student: str, marks: Marks) -> None:
    """Other students' rows stay, and so do any columns that the teacher has added."""
    student = student.encode(errors="replace").decode()  # a folder's name need not be UTF-8
    rows = read_table(path, list(marks))
    row = next((row for row in rows if row["submission"].removeprefix("'") == student), {})
    if row:
        say(f"{student} had {row.get('solved')} solved in {path}. That row is replaced.")
    else:
        rows.append(row)
    row |= {"submission": student, "solved": str(len(solved(marks))), "of": str(len(marks))}
    notes = []
    for name, share in shares(marks).items():
        row |= {name: str(int(name in solved(marks))), f"{name} share": f"{share:.2f}"}
        notes += [f"{name}: {reason}" for reason in marks[name].values() if reason][:1]
    row["notes"] = "; ".join(notes)

    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0] | row), quoting=csv.QUOTE_ALL)
    writer.writeheader()
    for one in rows:  # all of them, as a spreadsheet may have taken their apostrophes off
        name = one["submission"] if one is row else one["submission"].removeprefix("'")
        writer.writerow(one | {"submission": as_cell(name)})
    with replacing(path) as file:
        file.write(text.getvalue().encode("utf-8-sig", "replace"))
