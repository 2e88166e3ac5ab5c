"""Homework, made from the current source: functions to write, and planted bugs to find.

python -m experiments.exercises list
python -m experiments.exercises make homework                 # every function to write
python -m experiments.exercises make week2 aoa pointer bugs   # bugs, lab1 and lab2 are groups
python -m experiments.exercises grade class --tasks week2 --csv marks.csv   # runs students' code
"""

import argparse
import json
from pathlib import Path

from experiments.course import check, grading, tasks
from experiments.course.grading import grade as grade
from experiments.course.handouts import make as make
from experiments.course.tasks import EXERCISES as EXERCISES
from experiments.course.tasks import MODULES as MODULES
from experiments.course.tasks import ROOT as ROOT
from experiments.course.tasks import Exercise as Exercise
from metrics import Argv, Parser, UserError, printable, run_command, say


def _parser() -> Parser:
    parser = Parser(prog="python -m experiments.exercises", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="name the exercises")
    maker = commands.add_parser("make", help="write a student's copy")
    maker.add_path("folder", "DIR")
    maker.add_argument("names", nargs="*", metavar="NAME", help="(default: every function, no bug)")
    grader = commands.add_parser("grade", help="run our tests on students' copies")
    grader.add_argument("places", nargs="+", metavar="DIR", help="a copy, or a folder of them")
    grader.add_argument(
        "--tasks", nargs="+", default=[], metavar="NAME", help="what is marked, or your own handout"
    )
    grader.add_argument(
        "--timeout",
        type=float,
        default=grading.TIMEOUT,
        metavar="SECONDS",
        help="for one task (default: %(default)s)",
    )
    grader.add_path("--csv", "OUT.csv", "a row for each submission")
    grader.add_json()
    return parser


def _grade(args: argparse.Namespace) -> None:
    names = [word for word in args.places[1:] if word in (*EXERCISES, "bugs")]  # DIR NAME...
    places = [Path(args.places[0]), *(Path(word) for word in args.places[1:] if word not in names)]
    for word in args.tasks:
        is_handout = word not in EXERCISES and grading.is_submission(Path(word))
        names += grading.listed_in(Path(word)) if is_handout else tasks.chosen([word])
    if not 0 < args.timeout < 1e6:
        raise UserError(f"--timeout is {args.timeout}. Give a number of seconds.")
    if args.csv and args.csv.suffix.lower() != ".csv":
        raise UserError(f"Cannot write the marks to {args.csv}. Name a .csv file.")
    found = grading.submissions(places)
    alone = len(places) == 1 and grading.is_submission(places[0])
    if not alone and not names:
        raise UserError("A class is marked by your own list. Give --tasks its names or handout.")
    results = {}
    for student, place in found.items():
        say(f"Grading {printable(student)}")
        results[student] = (grade if alone else grading.grade_or_fail)(place, names, args.timeout)
        if args.csv:  # after each, so that stopping loses none
            grading.write_csv(args.csv, results)
    sheets = {
        who: {"solved": check.solved(marks), "tests": marks} for who, marks in results.items()
    }
    if args.json:
        return print(json.dumps(next(iter(sheets.values())) if alone else {"submissions": sheets}))
    for student, marks in results.items():
        print(f"{printable(student)}: {len(check.solved(marks))} of {len(marks)} solved")
        print("".join(f"  {printable(row)}\n" for row in check.rows(marks)))


def main(argv: Argv = None) -> None:
    args = _parser().parse_args(argv)
    if args.command == "list":
        for name, one in EXERCISES.items():
            print(f"{name:<20}{one.file:<15}{one.task if one.fault else one.functions}")
    elif args.command == "make":
        names = make(args.folder, args.names)
        print(f"Wrote {', '.join(names)}. The tasks are in {args.folder / 'EXERCISES.md'}")
    else:
        _grade(args)


if __name__ == "__main__":
    run_command(main)
