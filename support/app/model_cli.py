"""The command line that every model shares."""

import json
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from data import Caption, Captioner, Model, add_flags, decoding_for, format_report, given
from metrics import Argv, Parser, TextFields, UserError, printable, say
from support import options
from support.app import comparing, listing, pipeline, python_api
from support.app.outputs import add_outputs, add_scoring_flags, check_outputs, write_outputs
from support.app.pipeline import Scores
from support.corpus.prepared import OWN_FEATURES, Corpus, Preparation
from support.training import checkpoints, folders, runs


def _parser(captioner: Captioner, prog: str | None) -> Parser:
    parser = Parser(prog=prog, description=captioner.description)
    choices = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, example: str) -> Parser:
        sub = options.add_command(choices, name, purpose, example)
        sub.add_json()
        sub.add_argument("--vectors", metavar="FILE", help="a GloVe text file, in place of spaCy's")
        execution = () if name == "train" else ("device",)
        add_flags(sub, {"": runs.Execution()}, "hardware", execution)
        if name != "train":
            sub.add_argument("--run", help="a run folder or a checkpoint (default: the latest run)")
        fields = [f for f in vars(captioner.decoding) if name == "eval" or "gold" not in f]
        title = (
            "decoding, in validation" if name == "train" else "decoding (defaults are the run's)"
        )
        add_flags(sub, {"": captioner.decoding}, title, fields)
        return sub

    data = "a raw source or a prepared folder"
    train = command(
        "train", "train, then score on the test split", "--data news.jsonl --preset small"
    )
    train.add_path("--data", "PATH", f"{data} (default: the demo)")
    train.add_argument(
        "--preset", choices=list(captioner.presets), help="(default: paper with --data, else demo)"
    )
    train.add_path("--out", "RUN", "(default: runs/ and a name for the settings)")
    train.add_argument("--fresh", action="store_true", help="set the run aside and start again")
    add_flags(train, captioner.presets, "model and training")
    add_flags(train, {"": Preparation()}, "preparing a raw source")

    evaluate = command("eval", "score a run on a split", "--split val --beam 3")
    evaluate.add_path("--data", "PATH", f"{data} (default: the run's)")
    add_scoring_flags(evaluate)
    evaluate.add_argument(
        "--shuffle-images", action="store_true", help="give each article another's image"
    )
    add_flags(evaluate, {"": Preparation()}, "preparing a raw source (defaults are the run's)")

    caption = command(
        "caption", "caption a photo, or a table", "--image photo.jpg --article story.txt"
    )
    what = caption.add_mutually_exclusive_group(required=True)
    what.add_argument(
        "--article",
        type=Path,
        metavar="FILE",
        help="its text or page; - is stdin",
    )
    what.add_argument("--data", type=Path, metavar="TABLE", help="or many: 'article' and 'image'")
    caption.add_argument("--images", metavar="DIR", help="the table's, if they are not beside it")
    add_flags(caption, {"": Preparation()}, "reading a table", ["columns"])
    add_outputs(caption)
    caption.add_argument("--image", metavar="FILE", help="the photo, unless the model is text-only")
    caption.add_argument(
        OWN_FEATURES, metavar="FILE", help="the photo's, if the model was trained with your own"
    )
    caption.add_argument("--headline", default="", metavar="TEXT", help="for models that read one")
    if captioner.explains:
        caption.add_argument("--explain", metavar="OUT", help="show attention in an .html or .png")
    for part in ("resnet", "spacy"):
        caption.add_argument(f"--{part}", metavar="NAME", help="where the run's own has moved to")

    compare = options.add_command(choices, "runs", "compare runs", "--plot curves.png")
    compare.add_path("runs", "RUN", "(default: all in runs/)", nargs="*")
    compare.add_path("--plot", "OUT.png", "overlay their curves")
    compare.add_argument(
        "--compare",
        action="store_true",
        help="pool the seeds, and test each group against the first",
    )
    compare.add_argument("--csv", action="store_true", help="print the comparison as CSV")
    compare.add_json()
    return parser


def report(
    args: Namespace, corpus: Corpus, split: str, scores: Scores, captions: list[Caption]
) -> None:
    print(json.dumps(scores) if args.json else format_report(corpus, split, scores, captions))


def _train(captioner: Captioner, args: Namespace) -> None:
    kinds = captioner.presets["paper"], captioner.decoding, runs.Execution, Preparation
    settings = {name: value for kind in kinds for name, value in given(args, kind).items()}
    folder, corpus, first = python_api.train_run(
        captioner, args.data, args.preset, args.out, args.fresh, args.vectors, settings
    )
    if not first:
        return
    if len(corpus.split("test")):
        device = args.device or "auto"
        report(args, corpus, "test", *pipeline.results(captioner, folder, corpus, device))
    else:
        say("The test split is empty, so nothing is scored. Try `eval --split val`.")
        print(json.dumps({"n": 0}) if args.json else folder)


def _warn_if_changed(checkpoint: Path, digests: folders.Digests) -> None:
    if files := folders.changed(checkpoint.parent, digests):
        say(f"Warning: {files} changed since this run began.")


def _evaluate(captioner: Captioner, model: Model, decoding: Any, args: Namespace) -> None:
    parts = model.parts | _moved(args)
    corpus = pipeline.corpus_for(model, args.data, given(args, Preparation), parts)
    if not args.data:
        _warn_if_changed(args.run, folders.features_digest(model.config, corpus))
    if args.protocol != "ours":
        captioner = captioner._replace(score=partial(captioner.score, protocol=args.protocol))
    scores, captions = pipeline.evaluate(
        captioner,
        model,
        corpus,
        args.split,
        decoding,
        args.shuffle_images,
        args.cased,
        parts["spacy"],
    )
    if args.shuffle_images:  # the gallery shows the photos that the model saw
        corpus = corpus.with_shuffled_images(corpus.split(args.split))
    write_outputs(args, corpus, args.split, captions, parts["spacy"])
    report(args, corpus, args.split, scores, captions)


def _fields(result: Caption) -> dict[str, object]:
    return {name: getattr(result, name) for name in ("caption", "template", "entities")}


def _caption_table(captioner: Captioner, model: Model, decoding: Any, args: Namespace) -> None:
    if args.image or args.headline or getattr(args, "explain", None):
        raise UserError("--image, --headline and --explain are for one --article. Drop them.")
    parts = model.parts | _moved(args)
    corpus = pipeline.corpus_for(model, args.data, given(args, Preparation), parts, captioned=False)
    if corpus.features is None and model.fitted.image_dim and getattr(model, "needs_image", True):
        blank = [index for index in corpus.split("all") if not corpus.photo(index)]
        if 0 < len(blank) < len(corpus.samples):
            say(f"Skipped {len(blank):,} rows with no image, as this model needs one.")
            corpus.samples = np.delete(corpus.samples, blank)
    indices = corpus.split("all")
    captions = pipeline.predict(captioner, model, corpus, indices, decoding)
    write_outputs(args, corpus, "all", captions, parts["spacy"])
    rows = [{"id": corpus.record(i)["id"]} | _fields(captions[i]) for i in indices]
    text = "\n".join(f"{printable(row['id'])}\t{row['caption']}" for row in rows)
    print(json.dumps({"captions": rows}) if args.json else text)


def _caption(captioner: Captioner, model: Model, decoding: Any, args: Namespace) -> None:
    if args.predictions or args.gallery or args.images:
        raise UserError("--predictions, --gallery and --images are for a table. Give --data.")
    result = captioner.caption(
        model,
        args.article,
        args.image,
        headline=args.headline,
        explain=getattr(args, "explain", None),
        moved=_moved(args),
        image_features=args.image_features,
        **vars(decoding),
    )
    print(json.dumps(_fields(result)) if args.json else result.caption)


def _moved(args: Namespace) -> TextFields:
    return {name: path for name in ("resnet", "spacy", "vectors") if (path := getattr(args, name))}


def _runs(captioner: Captioner, args: Namespace) -> None:
    if args.csv and (args.json or not args.compare):
        raise UserError("--csv goes with --compare, and in place of --json.")
    defaults = vars(type(captioner.presets["paper"])()) | vars(captioner.decoding)
    if not args.compare:
        found = listing.compare(captioner.name, args.runs, args.plot, defaults)
        return print(json.dumps({"runs": found}) if args.json else listing.as_text(found))
    found = listing.summaries(captioner.name, args.runs, defaults)
    groups = comparing.compare_groups(found, args.plot)
    as_text = comparing.as_csv if args.csv else comparing.as_markdown
    print(json.dumps({"groups": groups}) if args.json else as_text(groups))


def main(captioner: Captioner, argv: Argv = None, prog: str | None = None) -> None:
    args = _parser(captioner, prog).parse_args(argv)
    if args.command == "train":
        return _train(captioner, args)
    if args.command == "runs":
        return _runs(captioner, args)
    check_outputs(args)
    changes = given(args, captioner.decoding)
    replace(captioner.decoding, **changes)  # which checks them, before the slow loading
    args.run = checkpoints.find(args.run, captioner.name, captioner.shipped)
    model = pipeline.load(captioner, args.run, args.device or "auto")
    say(f"Loaded {args.run}")
    _warn_if_changed(args.run, pipeline.code_digests(captioner))
    use = _evaluate if args.command == "eval" else _caption_table if args.data else _caption
    use(captioner, model, decoding_for(model, captioner.decoding, changes), args)
