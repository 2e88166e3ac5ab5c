"""Homework, made from the current source: functions to write, and planted bugs to find.

python -m experiments.exercises list
python -m experiments.exercises make homework                 # every function to write
python -m experiments.exercises make week2 aoa pointer bugs   # bugs and lab1 to lab3 are groups
python -m experiments.exercises grade class --tasks week2 --csv marks.csv   # runs students' code
"""

import argparse
import json
from pathlib import Path

from experiments.course import check, grading, handouts, marks, tasks
from experiments.course.tasks import EXERCISES
from support.base.aliases import Argv
from support.base.flags import Parser
from support.base.messages import UserError, printable, run_command, say


def _parser() -> Parser:
    parser = Parser(prog="python -m experiments.exercises", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="name the exercises")
    maker = commands.add_parser("make", help="write a student's copy")
    maker.add_path("folder", "DIR")
    maker.add_argument("names", nargs="*", metavar="NAME", help="(default: every function, no bug)")
    grader = commands.add_parser("grade", help="run our tests on students' copies")
    grader.add_path("places", "DIR", "a copy, or a folder of them", nargs="+")
    grader.add_argument(
        "--tasks", nargs="+", default=[], metavar="NAME", help="what is marked, or your own handout"
    )
    grader.add_argument(
        "--timeout", type=float, default=120, metavar="SECONDS", help="for one task (default: 120)"
    )
    grader.add_path("--csv", "OUT.csv", "add a row for each submission to this table")
    grader.add_json()
    return parser


def _grade(args: argparse.Namespace) -> None:
    names: list[str] = []
    for word in args.tasks:
        is_handout = word not in EXERCISES and grading.is_submission(Path(word))
        names += grading.listed_in(Path(word)) if is_handout else [word]
    if not 0 < args.timeout < 1e6:
        raise UserError(f"--timeout is {args.timeout}. Give a number of seconds.")
    if args.csv and args.csv.suffix.lower() != ".csv":
        raise UserError(f"Cannot write the marks to {args.csv}. Name a .csv file.")
    found = grading.submissions(args.places)
    alone = len(args.places) == 1 and grading.is_submission(args.places[0])
    if not names:
        raise UserError("Work is marked by your own list. Give --tasks its names or handout.")
    names = tasks.chosen(names)
    if args.csv:
        marks.read_table(args.csv, names)  # to refuse another table before the slow work
    sheets = {}
    for student, place in found.items():
        say(f"Grading {printable(student)}")
        result = (grading.grade if alone else grading.grade_or_fail)(place, names, args.timeout)
        if args.csv:  # after each student, so that stopping loses no marks
            marks.add_row(args.csv, student, result)
        solved = check.solved(result)
        sheets[student] = {"solved": solved, "shares": marks.shares(result), "tests": result}
        if not args.json:
            print(f"{printable(student)}: {len(solved)} of {len(result)} solved")
            print("".join(f"  {printable(row)}\n" for row in check.rows(result)))
    if args.json:
        print(json.dumps(sheets[student] if alone else {"submissions": sheets}))


def main(argv: Argv = None) -> None:
    args = _parser().parse_args(argv)
    if args.command == "list":
        for name, one in EXERCISES.items():
            print(f"{name:<20}{one.file:<15}{one.task if one.fault else one.functions}")
    elif args.command == "make":
        names = handouts.make(args.folder, args.names)
        start = args.folder / ("EXERCISES.md" if names else "docs/lab3.md")
        print(f"Wrote {', '.join(names) or 'lab3'}. Students start at {start}")
    else:
        _grade(args)


if __name__ == "__main__":
    run_command(main)
