"""--predictions, --gallery and --explain: files that a command writes, never over an input."""

import argparse
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from data import SPLITS, Caption
from metrics import PROTOCOLS, Parser, UserError
from support.app import gallery, pipeline
from support.corpus.layouts import find_tables
from support.corpus.prepared import Corpus, is_prepared
from support.corpus.table_files import read_rows
from support.files import same_file


def add_outputs(parser: Parser) -> None:
    parser.add_argument("--predictions", type=Path, metavar="FILE", help="write the captions here")
    parser.add_argument("--gallery", type=Path, metavar="OUT.html", help="show them on one page")


def add_scoring_flags(parser: Parser) -> None:
    parser.add_argument("--split", choices=[*SPLITS, "all"], default="test", help="(default: test)")
    parser.add_argument("--cased", action="store_true", help="keep the case when scoring")
    parser.add_argument("--protocol", choices=PROTOCOLS, default="ours", help="see docs/metrics.md")
    add_outputs(parser)


def _inputs(args: argparse.Namespace) -> Iterator[str | Path]:
    for name in ("article", "image", "image_features", "vectors", "resnet", "run"):
        yield getattr(args, name, None) or ""
    if args.data and not is_prepared(args.data):
        yield from find_tables(args.data)


def _holds_predictions(path: Path) -> bool:
    rows = []
    with suppress(UserError):
        rows = [row.fields for row in islice(read_rows(path, ("generation",)), 20) if row.fields]
    if not rows:
        return path.suffix == ".jsonl"
    return all("generation" in row and "article" not in row for row in rows)


def check_outputs(args: argparse.Namespace) -> None:
    """A corpus also reads files that no flag names, such as its articles and photos. So
    --predictions and --gallery replace nothing but an earlier file of their own kind."""
    if args.gallery and args.gallery.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"Cannot write the gallery to {args.gallery}. Name an .html file.")
    if args.gallery and args.predictions and args.gallery.resolve() == args.predictions.resolve():
        raise UserError(f"{args.gallery} is named twice. Give --predictions another name.")
    ours = {"predictions": _holds_predictions, "gallery": gallery.is_gallery, "explain": bool}
    for name, is_ours in ours.items():
        path = getattr(args, name, None)
        if not path or not os.path.isfile(path) or not os.path.getsize(path):
            continue
        if any(same_file(path, source) for source in _inputs(args)):
            raise UserError(f"{path} is itself an input. Give --{name} another name.")
        if not is_ours(Path(path)):
            raise UserError(f"{path} holds something else. Give --{name} another name.")


def write_outputs(
    args: argparse.Namespace, corpus: Corpus, split: str, captions: list[Caption], spacy: str
) -> None:
    if args.predictions:
        pipeline.write_predictions(args.predictions, corpus, split, captions)
    if args.gallery:
        title = f"{getattr(args, 'run', 'Captions')} on {corpus.title}, {split}"
        gallery.write(args.gallery, title, corpus, corpus.split(split), captions, spacy)
