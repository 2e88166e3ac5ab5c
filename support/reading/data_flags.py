"""The flags of data.py's commands."""

import argparse

from support.base.flags import Parser
from support.base.spacy_pipelines import SPACY
from support.reading.demo import DEMO_SIZE


def add_preparation_flags(parser: argparse.ArgumentParser, captioned: bool = True) -> None:
    """A flag for each field of Preparation, less those that only matter for a corpus that is
    `captioned`. One that is not given stays None."""
    add = parser.add_argument_group("preparing a raw source").add_argument
    add("--images", metavar="DIR", help="the folder of images, if it is not beside the source")
    add("--resnet", metavar="NAME", help="a torchvision ResNet or its file (default: resnet152)")
    add("--spacy", metavar="NAME", help=f"a pipeline or its folder (default: {SPACY})")
    add("--limit", type=int, metavar="N", help="read only the first N records")
    add("--image-features", metavar="FILE", help="your own encoder's, a row each in a .npy file")
    add(
        "--columns",
        nargs="+",
        action="extend",
        metavar="OURS=THEIRS",
        help="a table's own names, as in article=body image=photo",
    )
    if not captioned:
        return
    add("--image-size", type=int, metavar="N", help="the side of the ResNet's crop (default: 224)")
    add(
        "--sampling",
        choices=("all", "visualnews"),
        help="visualnews keeps, as that paper does, captions of 5 to 31 words, images of 180 "
        "pixels or more, and equal numbers from each source (default: all)",
    )
    add(
        "--features",
        choices=("auto", "cached", "live"),
        help="keep image features on disk, or run the ResNet on a random crop while training. "
        "auto is cached, except for a new run of the paper preset on a GPU",
    )


def data_parser(description: str | None) -> Parser:
    parser = Parser(description=description)
    add = parser.add_subparsers(dest="command", required=True).add_parser
    prepare = add("prepare", help="annotate a source, and cache its image features")
    prepare.add_path("data", "SOURCE", help="a file, or the folder with it")
    prepare.add_path("--out", "DIR", help="(default: in the cache)")
    prepare.add_argument("--device", default="auto", help="for the ResNet (default: auto)")
    stats = add("stats", help="describe a corpus, as the papers' Table 1 does")
    show = add("show", help="print one sample, with its entities and template")
    show.add_argument("id", nargs="?", metavar="ID", help="(default: the first sample's)")
    demo = add("demo", help="write the synthetic demo corpus")
    demo.add_path("out", "OUT", help="a new folder")
    demo.add_argument("--size", type=int, default=DEMO_SIZE, help="(default: %(default)s)")
    demo.add_argument("--seed", type=int, default=0, help="(default: 0)")
    collect = add("collect", help="make a corpus from news pages")
    what = collect.add_mutually_exclusive_group(required=True)
    what.add_argument(
        "source",
        nargs="?",
        metavar="URLS|FOLDER",
        help="a file of addresses, a sitemap, a feed, one address, or a folder of saved pages",
    )
    what.add_argument("--nyt", metavar="FROM:TO", help="or the Times's months, with NYT_API_KEY")
    collect.add_path("--out", "DIR", required=True)
    collect.add_argument(
        "--delay", type=float, default=1.0, metavar="SECONDS", help="for each host (default: 1)"
    )
    for command in (stats, show):
        command.add_path("--data", "PATH", help="a source or a prepared folder (default: the demo)")
    for command in (prepare, stats, show):
        add_preparation_flags(command)
    for command in (prepare, stats, collect):
        command.add_json()
    return parser
