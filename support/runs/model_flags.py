"""The flags of `train`, `eval`, `caption` and `runs`."""

from pathlib import Path

import metrics
from support.base.flags import Parser, add_flags
from support.reading.data_flags import add_preparation_flags
from support.reading.layouts import SPLITS
from support.runs.contract import Captioner
from support.runs.jobs import Execution


def add_outputs(parser: Parser) -> None:
    parser.add_path("--predictions", "FILE", help="write the captions here, as .jsonl or .csv")
    parser.add_path("--gallery", "OUT.html", help="show them on one page")


def add_scoring_flags(parser: Parser) -> None:
    parser.add_argument(
        "--split",
        choices=[*SPLITS, "all"],
        help="(default: test, or all of a file that gives no splits, less what was trained on)",
    )
    parser.add_switch("--cased", help="keep the case when scoring")
    parser.add_argument(
        "--protocol", choices=metrics.PROTOCOLS, default="ours", help="see docs/metrics.md"
    )
    parser.add_switch("--errors", help="give a cause for each entity of the references")
    add_outputs(parser)


def model_parser(captioner: Captioner, prog: str | None) -> Parser:
    parser = Parser(prog=prog, description=captioner.description)
    add = parser.add_subparsers(dest="command", required=True).add_parser

    train = add("train", help="train, then score on the test split")
    train.add_path("--data", "PATH", help="a raw source or a prepared folder (default: the demo)")
    train.add_argument(
        "--preset", choices=list(captioner.presets), help="(default: paper with --data, else demo)"
    )
    train.add_path("--out", "RUN", help="(default: in runs/, with a name for the settings)")
    train.add_path("--init", "RUN", help="start from this run's best weights and its settings")
    train.add_switch("--fresh", help="set the run aside and start again")
    train.add_switch("--resume", help="resume the run although the code has changed")
    add_flags(train, captioner.presets, "model and training")
    add_preparation_flags(train)

    evaluate = add("eval", help="score a run on a split")
    evaluate.add_path("--data", "PATH", help="a source or a prepared folder (default: the run's)")
    add_scoring_flags(evaluate)
    evaluate.add_switch("--shuffle-images", help="give each article another's image")
    add_preparation_flags(evaluate)

    caption = add("caption", help="caption a photo, or a table")
    what = caption.add_mutually_exclusive_group(required=True).add_argument
    what("--article", type=Path, metavar="FILE", help="its text or page; - is standard input")
    what("--data", type=Path, metavar="TABLE", help="or many, in columns 'article' and 'image'")
    caption.add_argument("--image", metavar="FILE", help="the photo, unless the model is text-only")
    caption.add_argument("--headline", default="", metavar="TEXT", help="for models that read one")
    caption.add_argument("--explain", metavar="OUT", help="show attention in an .html or .png")
    caption.add_argument("--samples", type=int, default=0, metavar="N", help="with --temperature")
    add_outputs(caption)
    add_preparation_flags(caption, captioned=False)

    for command in (evaluate, caption):
        command.add_argument("--run", help="a run folder or a checkpoint (default: the latest run)")
    for command in (train, evaluate, caption):
        command.add_argument("--vectors", metavar="FILE", help="a GloVe text file, for spaCy's own")
        command.add_argument(
            "--decoding",
            choices=("ours", "paper"),
            help="paper sets the decoding flags to the paper's values; a flag overrides its field",
        )
        title = "decoding, in validation" if command is train else "decoding (by default the run's)"
        only_eval = () if command is evaluate else ("gold_templates",)
        add_flags(command, {"": captioner.decoding}, title, without=only_eval)
        only_train = () if command is train else ("compile", "checkpoint_every")
        add_flags(command, {"": Execution()}, "hardware", without=only_train)

    runs = add("runs", help="list or compare runs")
    runs.add_path("runs", "RUN", help="(default: all in runs/)", nargs="*", action="append")
    runs.add_switch("--compare", help="pool the seeds, and test each group against the first")
    runs.add_argument(
        "--group",
        nargs="+",
        action="append",
        dest="runs",
        metavar=("NAME", "RUN"),
        help="pool these runs under this name; give it once for each row",
    )
    runs.add_argument(
        "--split", choices=("test", "val"), default="test", help="to compare on (default: test)"
    )
    runs.add_path("--plot", "OUT", help="overlay their curves in a .png, .pdf or .svg")
    runs.add_switch("--csv", help="print the comparison as CSV")
    for command in (train, evaluate, caption, runs):
        command.add_json()
    return parser
