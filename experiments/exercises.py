"""Homework, made from the current source: functions to write, and planted bugs to find.

python -m experiments.exercises list
python -m experiments.exercises make homework                # every function to write
python -m experiments.exercises make lab2 aoa pointer bugs   # `bugs` is all of them
python -m experiments.exercises grade homework               # this runs the student's code
"""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from support import options
from support.console import UserError, progress, run_command
from support.files import write_json

ROOT = Path(__file__).resolve().parent.parent
MODULES = "data.py", "goodnews.py", "visualnews.py", "metrics.py"
_ANSWERS = "exercises.py", "test_exercises.py", "teaching.md", "test_docs.py", "__pycache__"
_TIME_LIMIT = 300  # seconds for one exercise's tests


class Exercise(NamedTuple):
    file: str
    functions: str  # separated by spaces, as are the tests
    tests: str  # in test_all.py, without their test_
    task: str
    fault: tuple[str, str] | None = None  # the right code and the wrong; else the bodies go


EXERCISES = {  # from easy to hard, then the bugs
    "sif": Exercise(
        "goodnews.py",
        "sif_weight weighted_average",
        "average_and_sif_match_a_worked_example",
        "Weigh each word by its rarity, then average the sentence.",
    ),
    "row-55": Exercise(
        "goodnews.py",
        "limit_sentences",
        "row_55_is_the_mean_of_the_rest",
        "Cut sentences (M, D) to at most (rows, D), without losing the article's end.",
    ),
    "component": Exercise(
        "goodnews.py",
        "first_component remove_first_component",
        "first_component_is_the_first_singular_vector "
        "removing_the_first_component_matches_a_worked_example",
        "Find the direction that all sentences share, and project it out.",
    ),
    "lstm": Exercise(
        "goodnews.py",
        "lstm_step",
        "lstm_step_equals_pytorchs_cell",
        "One LSTM step. The gates come in PyTorch's order: input, forget, candidate, output.",
    ),
    "additive-attention": Exercise(
        "goodnews.py",
        "AdditiveAttention.forward",
        "additive_attention_matches_its_formula additive_attention_ignores_padding",
        "From h (B, H) and a Source, return the result and β. The source's mask may be None.",
    ),
    "tag-cleaning": Exercise(
        "visualnews.py",
        "clean_tags",
        "tag_cleaning_picks_the_most_frequent_entity_of_the_type",
        "A word that is a Tag becomes an Entity or ''. Other words stay.",
    ),
    "attention": Exercise(
        "visualnews.py",
        "attention",
        "multi_head_attention_equals_pytorchs_own",
        "Queries are (B, heads, T, H / heads). The source's mask may be None.",
    ),
    "aoa": Exercise(
        "visualnews.py",
        "AoA.forward",
        "aoa_gates_the_information_vector",
        "Eq. 3, for q (B, T, H). Return the gated result, and the attention's weights unchanged.",
    ),
    "visual-gate": Exercise(
        "visualnews.py",
        "VisualSelective.forward",
        "visual_gate_comes_from_the_mean_of_the_real_tokens",
        "Eq. 4 to 6, for w (B, S, H). `real` (B, S) is false on padding. Return (B, S, H).",
    ),
    "insertion": Exercise(
        "goodnews.py",
        "attention_scores insert",
        "attention_insertion_follows_beta_at_the_step_that_wrote_the_tag "
        "insertion_goes_in_order_then_to_the_next_sentence_and_repeats_only_at_last "
        "entities_past_the_last_row_share_its_attention",
        "Score entities by β (or its mean over t), giving (T, entities), then fill the tags. "
        "Repeat a name only when no other is left. A tag with no entity becomes ''.",
    ),
    "pointer": Exercise(
        "visualnews.py",
        "switch mixture",
        "pointer_mixture_matches_a_worked_example pointer_output_is_a_distribution_for_any_gates "
        "with_one_source_the_switch_is_the_papers_sigmoid",
        "Eq. 16 to 18 in log space. The switches (..., 3) are a softmax over 0 and the two logits, "
        "in which a source that is not `filled` gets nothing.",
    ),
    "cider": Exercise(
        "metrics.py",
        "inverse_document_frequency tf_idf clipped_cosine cider_each",
        "cider_matches_a_worked_example cider_clips_counts_and_averages_over_references",
        "The length penalty is exp(-gap² / 2σ²). Clip only in the dot product, not in the norms.",
    ),
    "bug-1": Exercise(
        "goodnews.py",
        "AdditiveAttention.forward",
        "additive_attention_matches_its_formula additive_attention_ignores_padding",
        "A photo's caption depends on which other photos are in its batch.",
        (
            "theta.softmax(-1)  # over the sentences of each article, never over the batch",
            "theta.clamp(min=-1e9).softmax(0)",
        ),
    ),
    "bug-2": Exercise(
        "visualnews.py",
        "EncoderLayer.forward",
        "the_encoder_depends_on_the_image_only_through_the_visual_gate",
        "--no-visual-selective changes the number of parameters, and nothing that is computed.",
        ("w = self.visual_selective(w, real, image)", "self.visual_selective(w, real, image)"),
    ),
    "bug-3": Exercise(
        "visualnews.py",
        "VisualNews.log_probabilities",
        "the_loss_equals_that_of_the_whole_mixed_distribution",
        "The loss falls below zero, and the captions seldom copy a word.",
        (".float().log_softmax(-1)", ".float()"),
    ),
    "bug-4": Exercise(
        "visualnews.py",
        "MultiHead._split",
        "multi_head_attention_equals_pytorchs_own",
        "Every shape is right, yet the attention is not PyTorch's.",
        (
            "x.unflatten(-1, (self.heads, -1)).transpose(1, 2)",
            "x.reshape(len(x), self.heads, x.shape[1], -1)",
        ),
    ),
    "bug-5": Exercise(
        "goodnews.py",
        "fit",
        "nothing_is_fitted_on_validation_or_test",
        "Changing the test split changes the trained model.",
        ('data.count_words(corpus, "article")', 'np.bincount(corpus.tokens["word"])'),
    ),
    "bug-6": Exercise(
        "goodnews.py",
        "limit_sentences",
        "row_55_is_the_mean_of_the_rest",
        "What a very long article says near its end makes almost no difference.",
        (".mean(0, keepdim=True)", ".mean().expand_as(sentences[:1])"),
    ),
}


def _find(source: str, name: str) -> ast.FunctionDef:
    node: ast.AST = ast.parse(source)
    for part in name.split("."):
        node = {getattr(child, "name", ""): child for child in ast.iter_child_nodes(node)}[part]
    assert isinstance(node, ast.FunctionDef)
    return node


def _text(source: str, name: str) -> str:
    node = _find(source, name)
    return "\n".join(source.split("\n")[node.lineno - 1 : node.end_lineno])


def _replace(source: str, name: str, text: str) -> str:
    node = _find(source, name)
    lines = source.split("\n")
    return "\n".join([*lines[: node.lineno - 1], text, *lines[node.end_lineno :]])


def _emptied(source: str, function: str, name: str) -> str:
    """The function's signature and docstring, the task, and the shapes that its comments gave."""
    node = _find(source, function)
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


def _read(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace")


def _copy(to: Path) -> None:
    if not (ROOT / "test_all.py").exists():
        raise UserError("Exercises are made from the tests too. Run this in a clone of the code.")
    for name in (*MODULES, "test_all.py", "README.md", "requirements.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, to)
    for name in ("support", "experiments", "docs"):
        shutil.copytree(ROOT / name, to / name, ignore=shutil.ignore_patterns(*_ANSWERS))


def _tests(name: str) -> list[str]:
    return [f"test_{test}" for test in EXERCISES[name].tests.split()]


def _chosen(names: Sequence[str]) -> list[str]:
    if unknown := [name for name in names if name not in (*EXERCISES, "bugs")]:
        raise UserError(f"There is no exercise {unknown[0]}. Choose from {', '.join(EXERCISES)}.")
    return [
        name
        for name, one in EXERCISES.items()
        if name in names or ("bugs" in names if one.fault else not names)
    ]


def make(folder: Path, names: Sequence[str] = ()) -> list[str]:
    """Write a student's copy. Without names it has every function to write, and no bug."""
    names = _chosen(names)
    folder = folder.resolve()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not empty. Choose another folder.")
    if any(folder.is_relative_to(ROOT / name) for name in ("support", "experiments", "docs")):
        raise UserError(f"{folder} is inside a folder that is copied. Choose another.")
    sources = {file: _read(ROOT / file) for file in MODULES}
    taken: dict[tuple[str, str], str] = {}
    sheet = ["# Exercises\n\nWork in this folder, and change only its four top-level modules."]
    for name in names:
        file, functions, _, task, fault = EXERCISES[name]
        for function in functions.split():
            if (other := taken.setdefault((file, function), name)) != name:
                raise UserError(f"{other} and {name} both change {function}. Leave one out.")
            text = _text(sources[file], function)
            assert not fault or text.count(fault[0]) == 1, f"{name} no longer fits {function}"
            text = text.replace(*fault) if fault else _emptied(sources[file], function, name)
            sources[file] = _replace(sources[file], function, text)
        what = "Find the bug" if fault else f"Write `{'` and `'.join(functions.split())}`"
        command = f'python test_all.py -k "{" or ".join(_tests(name))}"'
        sheet.append(f"## {name}\n\n{what} in `{file}`. {task}\n\n    {command}")
    folder.mkdir(parents=True, exist_ok=True)
    _copy(folder)
    for file, source in (sources | {"EXERCISES.md": "\n\n".join(sheet) + "\n"}).items():
        (folder / file).write_text(source, "utf-8")
    write_json(folder / "exercises.json", names)
    return names


def _alone(folder: Path, name: str, names: Sequence[str]) -> tuple[str, ...]:
    """The student's modules, with our answers to the other exercises: each is marked by itself."""
    sources = {file: _read(folder / file) for file in MODULES}
    for file, functions, *_ in map(EXERCISES.__getitem__, names):
        for function in set(functions.split()) - set(EXERCISES[name].functions.split()):
            try:
                answer = _text(_read(ROOT / file), function)
                sources[file] = _replace(sources[file], function, answer)
            except (SyntaxError, ValueError, KeyError, AssertionError):
                pass  # the student broke the file or removed the function, as the tests will show
    return tuple(sources.values())


def _run(sources: Sequence[str], tests: list[str]) -> dict[str, str]:
    """Our tests on these modules. For each, why it failed, or '' if it passed."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        _copy(folder := Path(scratch))
        for file, source in zip(MODULES, sources, strict=True):
            (folder / file).write_text(source, "utf-8")
        command = [sys.executable, "-m", "pytest", "--junitxml", "report.xml"]
        command += [f"test_all.py::{test}" for test in tests]
        environment = os.environ | {"PYTHONPATH": scratch, "PYTEST_ADDOPTS": ""}
        try:
            done = subprocess.run(
                command,
                cwd=folder,
                env=environment,
                timeout=_TIME_LIMIT,
                capture_output=True,
                stdin=subprocess.DEVNULL,
            )
        except subprocess.TimeoutExpired:
            return dict.fromkeys(tests, f"took over {_TIME_LIMIT} s")
        if b"No module named pytest" in done.stderr:
            raise UserError("Grading needs pytest. Run `pip install pytest`.")
        report = folder / "report.xml"
        reasons: dict[str, str] = {}
        for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
            test = case.attrib["name"].partition("[")[0]
            if not reasons.get(test):
                messages = (part.get("message") or part.tag for part in case)
                reasons[test] = next(messages, "").partition("\n")[0][:70]
    return {test: reasons.get(test, "the modules cannot be imported") for test in tests}


def grade(folder: Path, names: Sequence[str] = ()) -> dict[str, dict[str, str]]:
    """For each exercise, its tests with the reason for each failure, or '' for a pass. The tests
    are ours, so editing the copy's makes no difference."""
    try:
        made = [name for name in EXERCISES if name in json.loads(_read(folder / "exercises.json"))]
    except (OSError, ValueError, TypeError):
        made = []
    if not (names := _chosen(names) if names else made):
        raise UserError(f"{folder} has no readable exercises.json. Name the exercises.")
    if missing := [file for file in MODULES if not (folder / file).is_file()]:
        raise UserError(f"{folder} has no {missing[0]}. Give a folder that `make` wrote.")
    alike: dict[tuple[str, ...], list[str]] = {}
    for name in names:
        alike.setdefault(_alone(folder, name, [*made, *names]), []).append(name)
    marks: dict[str, dict[str, str]] = {}
    for sources, some in progress(alike.items(), "Grading"):
        reasons = _run(sources, sorted({test for name in some for test in _tests(name)}))
        marks |= {name: {test: reasons[test] for test in _tests(name)} for name in some}
    return {name: marks[name] for name in names}


def main(argv: Sequence[str] | None = None) -> None:
    parser = options.Parser(prog="python -m experiments.exercises", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="name the exercises")
    maker = commands.add_parser("make", help="write a student's copy")
    grader = commands.add_parser("grade", help="run our tests on a student's copy")
    for sub, default in ((maker, "every function, no bug"), (grader, "those it was made with")):
        sub.add_argument("folder", type=Path, metavar="DIR")
        sub.add_argument("names", nargs="*", metavar="NAME", help=f"(default: {default})")
    grader.add_json()
    args = parser.parse_args(argv)
    if args.command == "list":
        for name, one in EXERCISES.items():
            print(f"{name:<20}{one.file:<15}{one.task if one.fault else one.functions}")
    elif args.command == "make":
        names = make(args.folder, args.names)
        print(f"Wrote {', '.join(names)}. The tasks are in {args.folder / 'EXERCISES.md'}")
    else:
        marks = grade(args.folder, args.names)
        solved = [name for name, tests in marks.items() if not any(tests.values())]
        lines = [
            f"{name:<20}{'pass' if name in solved else 'FAIL'}  "
            f"{[*tests.values()].count('')}/{len(tests)}  {max(tests.values())}".rstrip()
            for name, tests in marks.items()
        ]
        text = "\n".join([*lines, f"\n{len(solved)} of {len(marks)} solved"])
        print(json.dumps({"solved": solved, "tests": marks}) if args.json else text)


if __name__ == "__main__":
    run_command(main)
