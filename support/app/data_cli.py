"""The command line of data.py."""

import argparse
import json
from dataclasses import replace
from functools import partial

import data
from metrics import Argv, Parser, UserError
from support import options
from support.app import preparing, showing, stats
from support.corpus import collecting, demo
from support.corpus.prepared import Preparation


def _parser() -> Parser:
    parser = Parser(description=data.__doc__)
    command = partial(options.add_command, parser.add_subparsers(dest="command", required=True))
    example = "news.jsonl --out prepared --resnet resnet50"
    prepare = command("prepare", "annotate a source and cache its image features", example)
    prepare.add_path("data", "SOURCE", "a file, or the folder with it")
    prepare.add_path("--out", "DIR", "(default: in the cache)")
    prepare.add_argument("--device", default="auto", help="for the ResNet (default: auto)")
    table = command("stats", "describe a corpus, as the papers' Table 1 does", "--data prepared")
    what = "a raw source or a prepared folder (default: the demo)"
    show = command("show", "follow one sample from its text to ids", "story00002_0")
    show.add_argument("id", nargs="?", metavar="ID", help="(default: the first sample's)")
    for sub in (table, show):
        sub.add_path("--data", "PATH", what)
    prepare.add_json()
    table.add_json()
    for sub in (prepare, table, show):
        data.add_flags(sub, {"": Preparation()}, "preparing a raw source")
    write = command("demo", "write the synthetic demo corpus", "my-demo --size 100")
    write.add_path("out", "OUT", "a new folder")
    write.add_argument("--size", type=int, default=demo.SIZE, help="(default: %(default)s)")
    write.add_argument("--seed", type=int, default=0, help="(default: 0)")
    collect = command("collect", "make a corpus from news pages", "addresses.txt --out news")
    pages = collect.add_mutually_exclusive_group(required=True)
    what = (
        "a file of addresses, a sitemap, a feed or the address of one, or a folder of saved pages"
    )
    pages.add_argument("source", nargs="?", metavar="URLS|FOLDER", help=what)
    pages.add_argument("--nyt", metavar="FROM:TO", help="or the Times's months, with NYT_API_KEY")
    collect.add_path("--out", "DIR", required=True)
    collect.add_argument(
        "--delay", type=float, default=1.0, metavar="SECONDS", help="for each host (default: 1)"
    )
    collect.add_json()
    return parser


def _collect(args: argparse.Namespace) -> None:
    result = collecting.collect(args.source or "", args.out, args.delay, args.nyt or "")
    reasons = [f"{reason}: {count:,}" for reason, count in result["skipped"].items()]
    text = f"{result['kept']:,} captioned photos from {result['pages']:,} pages, in {result['out']}"
    if reasons:
        text += "\n  ".join(["\nSkipped, as skipped.txt there lists:", *reasons])
    if not result["kept"]:
        raise UserError(f"Nothing was collected ({', '.join(reasons)}). See skipped.txt in --out.")
    print(json.dumps(result) if args.json else text)


def main(argv: Argv = None) -> None:
    args = _parser().parse_args(argv)
    if args.command == "collect":
        return _collect(args)
    if args.command == "demo":
        demo.write_demo(args.out, args.size, args.seed)
        print(f"Wrote {args.size:,} synthetic articles to {args.out}")
        return
    how = Preparation() if args.data else preparing.DEMO
    how = replace(how, **data.given(args, Preparation))
    if args.command != "prepare":
        source = args.data or preparing.demo_source()
        corpus = preparing.prepare(source, None, replace(how, features="live"))
        if args.command == "show":
            return print(showing.show(corpus, args.id))
        result = stats.describe(corpus)
        text = f"{preparing.summary(corpus)}\n\n{stats.as_text(result)}"
    else:
        corpus = preparing.prepare(args.data, args.out, how, args.device)
        result = {"out": str(corpus.folder), "kept": len(corpus.samples)}
        result |= {key: corpus.info[key] for key in ("skipped", "splits")}
        text = f"{preparing.summary(corpus)}\nPrepared in {corpus.folder}"
    print(json.dumps(result) if args.json else text)
