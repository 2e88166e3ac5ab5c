"""--predictions and --gallery: the files that `eval` and `caption` write."""

import re
from argparse import Namespace

from data import SPLITS, Caption
from metrics import PROTOCOLS, Parser, UserError
from support.app import gallery, pipeline
from support.corpus.prepared import Corpus
from support.files import check_ours


def add_outputs(parser: Parser) -> None:
    parser.add_path("--predictions", "FILE", "write the captions here")
    parser.add_path("--gallery", "OUT.html", "show them on one page")


def add_scoring_flags(parser: Parser) -> None:
    parser.add_argument("--split", choices=[*SPLITS, "all"], default="test", help="(default: test)")
    parser.add_argument("--cased", action="store_true", help="keep the case when scoring")
    parser.add_argument("--protocol", choices=PROTOCOLS, default="ours", help="see docs/metrics.md")
    add_outputs(parser)


def check_outputs(args: Namespace) -> None:
    """Before the slow work."""
    if args.gallery:
        if args.gallery.suffix.lower() not in (".html", ".htm"):
            raise UserError(f"Cannot write the gallery to {args.gallery}. Name an .html file.")
        check_ours(args.gallery, "--gallery", gallery.MARK)
    if args.predictions:
        if re.search(r"\.([ct]sv|xlsx?|parquet|gz|html?)$", args.predictions.name, re.I):
            raise UserError(f"{args.predictions} would be JSON Lines. Name a .jsonl file.")
        check_ours(args.predictions, "--predictions", rb'^{"id": .*"generation": .*"template": ')


def write_outputs(
    args: Namespace, corpus: Corpus, split: str, captions: list[Caption], spacy: str
) -> None:
    if args.predictions:
        pipeline.write_predictions(args.predictions, corpus, split, captions)
    if args.gallery:
        run = args.run.parent.name if "run" in args else ""  # not the path, as pages are shared
        title = f"{run or 'Captions'} on {corpus.title}, {split}"
        gallery.write(args.gallery, title, corpus, corpus.split(split), captions, spacy)
