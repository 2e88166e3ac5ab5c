"""The command line that every model shares."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from support import commands, devices, options, runs
from support.commands import Method
from support.console import UserError, say
from support.files import read_text
from support.options import add_flags, given
from support.prepared import Corpus, Preparation
from support.readers import MAX_ARTICLE, SPLITS
from support.reports import format_examples, format_scores


def _parser(method: Method, prog: str | None) -> argparse.ArgumentParser:
    parser = options.Parser(prog=prog, description=method.description)
    choices = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, example: str) -> argparse.ArgumentParser:
        epilog = f"example:\n  %(prog)s {example}"
        sub = choices.add_parser(name, help=purpose, description=purpose, epilog=epilog)
        sub.add_argument("--json", action="store_true", help="print one JSON object")
        sub.add_argument("--vectors", metavar="FILE", help="a GloVe text file, in place of spaCy's")
        execution = () if name == "train" else ("device",)
        add_flags(sub, {"": runs.Execution()}, "hardware", execution)
        if name != "train":
            sub.add_argument("--run", help="a run folder or a checkpoint (default: the latest run)")
            fields = [f for f in vars(method.decoding) if name == "eval" or "gold" not in f]
            add_flags(sub, {"": method.decoding}, "decoding", fields)
        return sub

    data = "a raw source or a prepared folder"
    train = command(
        "train", "train, then score on the test split", "--data news.jsonl --preset small"
    )
    train.add_argument("--data", type=Path, metavar="PATH", help=f"{data} (default: the demo)")
    train.add_argument(
        "--preset", choices=list(method.presets), help="(default: paper with --data, else demo)"
    )
    train.add_argument(
        "--out", type=Path, metavar="RUN", help="(default: runs/ and a name for the settings)"
    )
    add_flags(train, method.presets, "model and training")
    add_flags(train, {"": Preparation()}, "preparing a raw source")

    evaluate = command("eval", "score a run on a split", "--split val --beam 3")
    evaluate.add_argument("--data", type=Path, metavar="PATH", help=f"{data} (default: the run's)")
    evaluate.add_argument("--split", choices=SPLITS, default="test", help="(default: test)")
    evaluate.add_argument(
        "--shuffle-images", action="store_true", help="give each article another's image"
    )
    evaluate.add_argument("--cased", action="store_true", help="keep the case when scoring")
    evaluate.add_argument(
        "--predictions", type=Path, metavar="FILE", help="also write the captions here"
    )
    add_flags(evaluate, {"": Preparation()}, "preparing a raw source (defaults are the run's)")

    caption = command("caption", "caption one photo", "--image photo.jpg --article story.txt")
    caption.add_argument("--article", type=Path, required=True, metavar="FILE", help="its text")
    caption.add_argument("--image", metavar="FILE", help="the photo, unless the model is text-only")
    caption.add_argument("--headline", default="", metavar="TEXT", help="for models that read one")
    if method.explain:
        caption.add_argument("--explain", metavar="OUT", help="show attention in an .html or .png")
    for part in ("resnet", "spacy"):
        caption.add_argument(f"--{part}", metavar="NAME", help="where the run's own has moved to")
    return parser


def report(
    args: argparse.Namespace, corpus: Corpus, split: str, scores: dict[str, Any], captions: Any
) -> None:
    heading = f"{corpus.title}, {split} split, {scores['n']:,} captions"
    text = f"{heading}\n{format_scores(scores)}\n\n{format_examples(captions[:3])}"
    print(json.dumps(scores) if args.json else text)


def _train(method: Method, args: argparse.Namespace) -> None:
    preset = args.preset or ("paper" if args.data else "demo")
    config = replace(method.presets[preset], **given(args, method.presets[preset]))
    execution = runs.Execution(**given(args, runs.Execution))
    device = devices.choose_device(execution.device)
    slow = preset == "paper" and device.type == "cpu"
    live = preset == "paper" and not slow
    preparation = given(args, Preparation) | ({} if config.image else {"features": "live"})
    if slow:
        say("The paper preset is meant for a GPU. On a CPU, try --preset small.")
    with devices.process_group(device):
        if devices.rank() > 0:
            devices.gather(None)  # wait while the first process prepares the data
        corpus = commands.open_corpus(
            method, args.data, preparation, execution.device, args.vectors, live
        )
        if devices.rank() == 0:
            devices.gather(None)
        folder = args.out or runs.default_folder(method.name, config, corpus)
        hint = "With --preset small it is many times faster." if slow else ""
        commands.train(method, config, corpus, folder, execution, hint)
        if devices.rank() > 0:
            return
    if len(corpus.split("test")):
        report(args, corpus, "test", *commands.results(method, folder, corpus, execution.device))
    else:
        say("The test split is empty, so nothing is scored. Try `eval --split val`.")
        print(json.dumps({"n": 0}) if args.json else folder)


def _use(method: Method, args: argparse.Namespace) -> None:
    decoding = replace(method.decoding, **given(args, method.decoding))
    model = method.load(args.run, args.device or "auto")
    moved = {name: path for name in ("resnet", "spacy", "vectors") if (path := getattr(args, name))}
    if args.command == "eval":
        parts = model.parts | moved
        corpus = commands.corpus_for(method, model, args.data, given(args, Preparation), parts)
        how = args.shuffle_images, args.cased, parts["spacy"]
        scores, captions = commands.evaluate(method, model, corpus, args.split, decoding, *how)
        if args.predictions:
            commands.write_predictions(args.predictions, corpus, args.split, captions)
        report(args, corpus, args.split, scores, captions)
        return
    article = read_text(args.article, MAX_ARTICLE)
    if not article.strip() or len(article) > MAX_ARTICLE:
        raise UserError(
            f"{args.article} is blank or too long. Give 1 to {MAX_ARTICLE:,} characters."
        )
    more = {"headline": args.headline, "explain": getattr(args, "explain", None), **vars(decoding)}
    result = method.caption(model, article, args.image, moved=moved, **more)
    fields = {name: getattr(result, name) for name in ("caption", "template", "entities")}
    print(json.dumps(fields) if args.json else result.caption)


def main(method: Method, argv: Sequence[str] | None = None, prog: str | None = None) -> None:
    args = _parser(method, prog).parse_args(argv)
    (_train if args.command == "train" else _use)(method, args)
