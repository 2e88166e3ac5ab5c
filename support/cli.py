"""The command line that every model shares."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from support import commands, demo, devices, options, runs
from support.commands import Method
from support.console import UserError, say
from support.files import read_text
from support.options import add_flags, given
from support.prepared import Corpus, Preparation
from support.readers import MAX_ARTICLE, SPLITS
from support.reports import format_examples, format_scores


def _parser(method: Method) -> argparse.ArgumentParser:
    parser = options.Parser(description=method.description)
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
    for part in ("resnet", "spacy"):
        caption.add_argument(f"--{part}", metavar="NAME", help="where the run's own has moved to")
    return parser


def data_parser(description: str | None) -> argparse.ArgumentParser:
    parser = options.Parser(description=description)
    choices = parser.add_subparsers(dest="command", required=True)
    example = "example:\n  %(prog)s news.jsonl --out prepared --resnet resnet50"
    prepare = choices.add_parser(
        "prepare", help="annotate a source and cache its image features", epilog=example
    )
    prepare.add_argument("data", type=Path, metavar="SOURCE", help="a file, or the folder with it")
    prepare.add_argument("--out", type=Path, metavar="DIR", help="(default: in the cache)")
    prepare.add_argument("--device", default="auto", help="for the ResNet (default: auto)")
    stats = choices.add_parser(
        "stats",
        help="describe a corpus, as the papers' Table 1 does",
        epilog="example:\n  %(prog)s --data prepared",
    )
    stats.add_argument(
        "--data",
        type=Path,
        metavar="PATH",
        help="a raw source or a prepared folder (default: the demo)",
    )
    for sub in (prepare, stats):
        sub.add_argument("--json", action="store_true", help="print one JSON object")
        add_flags(sub, {"": Preparation()}, "preparing a raw source")
    write = choices.add_parser(
        "demo",
        help="write the synthetic demo corpus",
        epilog="example:\n  %(prog)s my-demo --size 100",
    )
    write.add_argument("out", type=Path, metavar="OUT", help="a new folder")
    write.add_argument(
        "--size", type=int, default=demo.SIZE, help="articles (default: %(default)s)"
    )
    write.add_argument("--seed", type=int, default=0, help="(default: 0)")
    return parser


def _report(
    args: argparse.Namespace,
    corpus: Corpus,
    split: str,
    scores: dict[str, Any],
    captions: list[Any],
) -> None:
    name = corpus.info["name"] + " (synthetic)" * corpus.info["synthetic"]
    heading = f"{name}, {split} split, {scores['n']:,} captions"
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
        _report(args, corpus, "test", *commands.results(method, folder, corpus, execution.device))
    else:
        say("The test split is empty, so nothing is scored. Try `eval --split val`.")
        print(json.dumps({"n": 0}) if args.json else folder)


def _use(method: Method, args: argparse.Namespace) -> None:
    decoding = replace(method.decoding, **given(args, method.decoding))
    model = commands.load(method, args.run, args.device or "auto")
    moved = {name: getattr(args, name) for name in ("resnet", "spacy", "vectors")}
    parts = model.parts | {name: value for name, value in moved.items() if value}
    if args.command == "eval":
        corpus = commands.corpus_for(method, model, args.data, given(args, Preparation), parts)
        how = args.shuffle_images, args.cased, parts["spacy"]
        scores, captions = commands.evaluate(method, model, corpus, args.split, decoding, *how)
        if args.predictions:
            commands.write_predictions(args.predictions, corpus, args.split, captions)
        _report(args, corpus, args.split, scores, captions)
        return
    article = read_text(args.article, MAX_ARTICLE)
    if not article.strip() or len(article) > MAX_ARTICLE:
        raise UserError(
            f"{args.article} is blank or too long. Give 1 to {MAX_ARTICLE:,} characters."
        )
    corpus = commands.one_sample(method, model, article, args.image, args.headline, parts)
    [result] = method.predict(model, corpus, np.arange(1), decoding)
    fields = {name: getattr(result, name) for name in ("caption", "template", "entities")}
    print(json.dumps(fields) if args.json else result.caption)


def main(method: Method, argv: Sequence[str] | None = None) -> None:
    args = _parser(method).parse_args(argv)
    (_train if args.command == "train" else _use)(method, args)
