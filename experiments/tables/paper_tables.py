"""The papers' tables on any corpus, as Markdown. Missing runs are trained, finished ones reused.

goodnews-2            templates against templates
goodnews-3            captions
goodnews-4            entity precision and recall
goodnews-figure-4     recall by tag
goodnews-ablations    each encoding and insertion, with its gain beside the paper's
consensus             GoodNews §5.3, from a class's --votes
visualnews-2          train on one source, test on another
visualnews-3          the ablations, beside that paper's figures on the GoodNews data set
visualnews-4          the same runs, beside its figures on the Visual News data set
visualnews-5          parameters
visualnews-ablations  each addition, with its gain beside the paper's
scaling               both models at 10,000, 30,000 and 100,000 captions
plus                  what each idea of experiments.plus adds

  python -m experiments.tables goodnews-3 --seeds 3
  python -m experiments.tables visualnews-4 --data news.jsonl --preset small --dry-run
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

import data
import goodnews
import metrics
import visualnews
from data import Corpus, Preparation
from experiments import baselines, hub, plus, tell
from experiments.tables import consensus, published, study
from experiments.tables.study import Row, Study
from support.base.aliases import Argv, Fields, TextFields
from support.base.devices import pick_device
from support.base.flags import Parser, add_flags, flag, given
from support.base.messages import UserError, say
from support.reading.data_flags import add_preparation_flags
from support.reading.stats import summary
from support.runs.contract import count_parameters
from support.runs.corpora import without_features
from support.runs.scores import ABOUT_INTERVALS, HEADINGS, Score, Table, as_gain

_HEADINGS = HEADINGS | {"gain": "CIDEr gain"}
_TEXT = "bleu1", "bleu4", "meteor", "rouge_l", "cider"
_ENCODINGS = "avg", "wavg", "tbb"
_VISUAL = {"Att2in2": "att2in2", "Up-Down": "up-down", "Adaptive": "adaptive"}
_PLAIN = "Show, Attend and Tell"
_LADDER = {
    "+ entity guide": "entity_guide",
    "+ pointer": "pointer",
    "+ visual selective": "visual_selective",
    "+ position LSTM": "position_lstm",
    "+ tag-cleaning": "entity_tags",
}
_PLUS = {
    "headline": False,
    "copy_unknown": False,
    "facts": False,
    "continuation": False,
    "glove": False,
    "photo_match": False,
    "self_critical": 0.0,
    "rerank": 0.0,
    "splice_share": 0.0,
    "block_repeats": False,
    "beam": 1,
    "length_penalty": 0.5,
}
_SIZES = 10_000, 30_000, 100_000
Rows = dict[str, Row]


def _where(how: Study) -> str:
    spread = f"the standard deviation over {how.seeds} seeds"
    spread = spread if how.seeds > 1 else "a bootstrap standard error, for one seed"
    epochs = f", {how.settings['epochs']} epochs" if "epochs" in how.settings else ""
    return f"{how.corpus.title}, {how.split} split, preset `{how.preset}`{epochs}; ± is {spread}."


def _protocol(how: Study) -> str:
    decoding = " ".join(f"{flag(name)} {value}" for name, value in how.decoding.items())
    scoring = f"--protocol {how.protocol} --{'' if how.cased else 'no-'}cased"
    return f"Ours are with `{decoding} {scoring}`."


def _gain(key: str, name: str, below: str, rows: Rows, scores: Mapping[str, Fields]) -> str:
    same_runs = rows[name]._replace(decoding={}) == rows[below]._replace(decoding={})
    return as_gain(scores[name][key].minus(scores[below][key], same_runs))


def _table(
    title: str,
    how: Study,
    wanted: Rows,
    keys: Sequence[str],
    paper: published.Figures,
    paper_data: str = "GoodNews",
    gains_over: TextFields | None = None,
) -> Table:
    rows: dict[str, Fields] = {name: how.scores(row) for name, row in how.pick(wanted).items()}
    for name, below in (gains_over or {}).items():
        if name in rows and below in rows:
            rows[name]["gain"] = _gain("cider", name, below, wanted, rows)
    if how.corpus.info["synthetic"]:  # the papers' figures stand beside real data only
        paper = {}
    ours = [key for key in keys if any(key in row for row in rows.values())]
    theirs = [key for key in keys if any(key in row for row in paper.values())]
    header = ["", *(_HEADINGS[key] for key in ours)]
    header += [f"*paper: {_HEADINGS[key]}*" for key in theirs]
    cells: list[list[object]] = []
    for name, row in rows.items():
        given = paper.get(name, {})
        printed = [f"*{given[key]}*" if key in given else "" for key in theirs]
        cells.append([name, *(row.get(key, "") for key in ours), *printed])
    notes = [ABOUT_INTERVALS] if "gain" in ours else []
    if paper:
        notes.append(f"*Paper* columns are its own figures, on the full {paper_data} data set.")
        notes.append(_protocol(how))
    if "meteor" in theirs:
        notes.append("Our METEOR has no synonyms, and reads lower.")
    if not how.corpus.parts["resnet"] and paper:
        notes.append("This corpus has no images, so the rows that need them are left out.")
        if any(name.startswith(_PLAIN) for name in rows):
            notes.append(f"{_PLAIN} is then a language model with no input.")
    return Table(f"{title}: {_where(how)}", header, cells, " ".join(notes))


def _two_stage(name: str, insertion: str) -> Row:
    """A row of GoodNews's tables: an encoding or a visual baseline, and an insertion."""
    if name in _VISUAL:
        return Row(baselines.CAPTIONERS[_VISUAL[name]], {}, {"insertion": insertion})
    encoding = "none" if name == _PLAIN else name
    return Row(goodnews.CAPTIONER, {"encoding": encoding}, {"insertion": insertion})


def _filled(names: Sequence[str], insertions: Sequence[str]) -> Rows:
    return {f"{name} + {way}": _two_stage(name, way) for way in insertions for name in names}


def _visual(how: Study) -> list[str]:
    return [_PLAIN, *(_VISUAL if how.corpus.parts["resnet"] else ())]


def goodnews_2(how: Study) -> Table:
    rows = {name: _two_stage(name, "none") for name in (*_visual(how), *_ENCODINGS)}
    return _table("GoodNews Table 2, templates", how, rows, _TEXT, published.GOODNEWS_2)


def goodnews_3(how: Study) -> Table:
    words: Fields = {"templates": False, "encoding": "none"}
    rows: Rows = {f"{_PLAIN}, no templates": Row(goodnews.CAPTIONER, words)}
    rows |= _filled(_visual(how), ("rand", "ctx"))
    rows["BreakingNews, no templates"] = Row(baselines.CAPTIONERS["breakingnews"], words)
    rows |= _filled(["tbb"], ["rand"]) | _filled(_ENCODINGS, ("ctx", "att", "att-mean"))
    return _table("GoodNews Table 3, captions", how, rows, _TEXT, published.GOODNEWS_3)


def goodnews_4(how: Study) -> Table:
    rows = _filled([_PLAIN], ["ctx"]) | _filled(_ENCODINGS, ("ctx", "att", "att-mean"))
    keys = list(metrics.ENTITY_SCORE_NAMES)
    return _table("GoodNews Table 4, entities", how, rows, keys, published.GOODNEWS_4)


def goodnews_figure_4(how: Study) -> Table:
    [row] = how.pick(_filled(["avg"], ["att"])).values()
    scores = how.scores(row)
    names = (name for i in how.corpus.split("train") for name in how.corpus.entities(i, "caption"))
    seen = Counter(name.tag for name in names)
    tags = sorted((tag for tag in data.TAGS if tag in scores), key=lambda tag: -seen[tag])
    cells = [[tag, seen[tag], scores[tag]] for tag in tags]
    counts = np.log1p([seen[tag] for tag in tags])
    recalls = [scores[tag].value for tag in tags]
    note = ""
    if len(tags) > 4 and np.ptp(counts) and np.ptp(recalls):
        note = f"Recall and log count correlate at {np.corrcoef(counts, recalls)[0, 1]:.2f}."
    title = f"GoodNews Figure 4, avg + att: {_where(how)}"
    return Table(title, ["tag", "in training captions", "recall"], cells, note)


def visualnews_2(how: Study) -> Table:
    corpus = how.corpus
    sources = corpus.sources()
    if not 2 <= len(sources) <= 8 or not corpus.parts["resnet"]:
        raise UserError(f"This table needs images and 2 to 8 sources. See {corpus.title}.")
    train = {name: np.intersect1d(some, corpus.split("train")) for name, some in sources.items()}
    share = min(map(len, train.values()))  # every source trains on the same number
    views = {
        name: study.only(corpus, np.setdiff1d(some, train[name][share:]))
        for name, some in sources.items()
    }
    row = Row(baselines.CAPTIONERS["show-and-tell"], {"templates": False})
    cells = [
        [name, *(how.scores(row, train_on, test_on)["cider"] for test_on in views.values())]
        for name, train_on in how.pick(views).items()
    ]
    within, across = published.VISUALNEWS_2
    note = f"*The paper, on its own four outlets, has {within} within one and {across} across two.*"
    note = "" if corpus.info["synthetic"] else f"{note} {_protocol(how)}"
    title = f"Visual News Table 2, CIDEr of Show and Tell without templates: {_where(how)}"
    return Table(title, ["trained on", *(f"tested on {name}" for name in views)], cells, note)


def _can_tell() -> bool:
    try:
        hub.library()
    except UserError as error:
        say(f"A row is left out, as {error}")
        return False
    return True


def _ladder(how: Study) -> Rows:
    """The Transformer, and then each of Visual News's additions in turn."""
    switches: Fields = dict.fromkeys(_LADDER.values(), False)
    as_in_the_paper = {"headline_length": 0, "glove_init": False}  # whatever the preset has
    switches |= {name: off for name, off in as_in_the_paper.items() if name not in how.settings}
    rows = {"Transformer": Row(visualnews.CAPTIONER, switches)}
    for name, switch in _LADDER.items():
        switches = switches | {switch: True}
        if switch != "visual_selective" or how.corpus.parts["resnet"]:
            rows[name] = Row(visualnews.CAPTIONER, switches)
    return rows


def _ablations(
    title: str, how: Study, wanted: Rows, over: TextFields, paper: published.Figures, note: str = ""
) -> Table:
    """Each row's gains `over` another, with the paper's own gains for the same change."""
    rows = {name: how.scores(row) for name, row in how.pick(wanted).items()}
    paper = {} if how.corpus.info["synthetic"] else paper
    keys = "cider", "ne_precision", "ne_recall"

    def gain(name: str, key: str) -> str:
        if over.get(name) not in rows or key not in rows[name]:  # entities need spaCy
            return ""
        ours = _gain(key, name, over[name], wanted, rows)
        below = "+ visual selective" if name == "+ position LSTM" else over[name]  # in the paper
        if key in paper.get(name, {}) and key in paper.get(below, {}):
            return f"{ours} *{paper[name][key] - paper[below][key]:+.1f}*"
        return ours

    def gains(name: str) -> list[str]:
        return [gain(name, "cider"), gain(name, "ne_recall")]

    header = ["", *(_HEADINGS[key] for key in keys), "over", "CIDEr gain", "recall gain"]
    cells = [
        [name, *(row.get(key, "") for key in keys), over.get(name, ""), *gains(name)]
        for name, row in rows.items()
    ]
    theirs = "*Gains in italics are the paper's own, on its full data set.*" if paper else ""
    notes = ABOUT_INTERVALS, theirs, _protocol(how), note
    return Table(f"{title}: {_where(how)}", header, cells, " ".join(filter(None, notes)))


def goodnews_ablations(how: Study) -> Table:
    rows = _filled(["none", *_ENCODINGS], ("rand", "ctx")) | _filled(
        _ENCODINGS, ("att", "att-mean")
    )
    over = {"none + ctx": "none + rand"}
    for encoding in _ENCODINGS:
        simpler = "none" if encoding == "avg" else "avg"
        over |= {f"{encoding} + {way}": f"{simpler} + {way}" for way in ("rand", "ctx")}
        over[f"{encoding} + att"] = f"{encoding} + ctx"
        over[f"{encoding} + att-mean"] = f"{encoding} + att"
    paper = {
        name.replace(_PLAIN, "none"): figures | published.GOODNEWS_4.get(name, {})
        for name, figures in published.GOODNEWS_3.items()
    }
    return _ablations("GoodNews's encodings and insertions", how, rows, over, paper)


def visualnews_ablations(how: Study) -> Table:
    rows = _ladder(how)
    rows["+ our decoding"] = ours = rows["+ tag-cleaning"]._replace(decoding={"decoding": "ours"})
    if how.corpus.lengths("headline").any():
        rows["+ headline"] = ours = ours._replace(changes=ours.changes | {"headline_length": 24})
    rows["+ GloVe"] = ours._replace(changes=ours.changes | {"glove_init": True})
    over = {name: lower for lower, name in pairwise(rows)}
    note = "" if how.corpus.parts["resnet"] else "The visual gate cannot be tried without photos."
    return _ablations("Visual News's additions", how, rows, over, published.VISUALNEWS_4, note)


def visualnews_ladder(number: int, how: Study) -> Table:
    rows = {"TextRank": Row("textrank"), "first 18 words": Row("lead")}
    if how.corpus.lengths("headline")[how.corpus.split(how.split)].any():
        rows["headline"] = Row("headline")
    rows |= _filled([_PLAIN, "avg"], ["ctx"]) | _filled(["tbb"], ["att"])
    ladder = _ladder(how)
    rows |= ladder
    below = {name: lower for lower, name in pairwise(ladder)}
    keys = "bleu4", "meteor", "rouge_l", "cider", "gain", "ne_precision", "ne_recall"
    title = f"Visual News Table {number}"
    if number == 4:
        return _table(title, how, rows, keys, published.VISUALNEWS_4, "Visual News", below)
    if _can_tell():
        rows[published.TELL] = Row(tell.CAPTIONER)
    return _table(title, how, rows, keys, published.VISUALNEWS_3, "GoodNews", below)


def visualnews_5(preset: str, fitted: visualnews.Fitted | None = None) -> Table:
    config = visualnews.PRESETS[preset]
    cells = []
    fitted = fitted or visualnews.Fitted([str(n) for n in range(config.max_words)], 2048)
    for switch, millions in published.VISUALNEWS_5.items():
        changes: Fields = {switch: False} if switch else {}
        with torch.device("meta"):
            model = visualnews.VisualNews(replace(config, **changes), fitted)
        name = f"`{flag('no_' + switch)}`" if switch else "the whole model"
        cells.append([name, f"{count_parameters(model):,}", f"*{millions}M*"])
    note = ""
    if _can_tell():
        sizes = tell.PRESETS[preset]
        with torch.device("meta"):
            other = tell.Tell(sizes, tell.describe(sizes, fitted.image_dim))
        count = count_parameters(other)
        cells.append([published.TELL, f"{count:,}", f"*{published.TELL_MILLIONS}M*"])
        note = f"Our {published.TELL} has no face or object streams. Frozen parts are not counted."
    inputs = f"{len(fitted.words):,} words, {fitted.image_dim:,} image channels"
    title = f"Visual News Table 5: preset `{preset}`, {inputs}."
    return Table(title, ["", "parameters", "*paper*"], cells, note)


def plus_ideas(how: Study) -> Table:
    """Each row changes one thing in the whole model."""
    rows = {"the paper's model": Row(visualnews.CAPTIONER), "plus": Row(plus.CAPTIONER)}
    has_match = how.corpus.parts["resnet"] and plus.PRESETS[how.preset].photo_match
    for name, value in _PLUS.items():
        if name in ("photo_match", "rerank") and not has_match:
            continue
        label = flag(f"no_{name}") if value is False else f"{flag(name)} {value:g}"
        if hasattr(plus.Config, name):
            rows[f"`{label}`"] = Row(plus.CAPTIONER, changes={name: value})
        else:
            rows[f"`{label}`"] = Row(plus.CAPTIONER, decoding={name: value})
    keys = "bleu4", "rouge_l", "cider", "gain", "ne_precision", "ne_recall"
    below = dict.fromkeys(list(rows)[2:], "plus")
    return _table("Beyond the papers", how, rows, keys, {}, gains_over=below)


def scaling(how: Study) -> Table:
    total = len(how.corpus.split("train"))
    sizes = [size for size in _SIZES if size < total]
    rows = {
        "Visual News": Row(visualnews.CAPTIONER),
        "GoodNews": Row(goodnews.CAPTIONER),
        "GoodNews, --encoding none": Row(goodnews.CAPTIONER, {"encoding": "none"}),
    }
    if how.corpus.lengths("headline").any():
        rows["The article's headline"] = Row("headline")
    cells = []
    for name, row in how.pick(rows).items():
        each = [row._replace(changes=row.changes | {"train_size": n}) for n in (*sizes, 0)]
        cells.append([name, *(how.scores(one)["cider"] for one in each)])  # a size of 0 is all
    title = f"CIDEr by the number of training captions: {_where(how)}"
    return Table(title, ["", *(f"{size:,}" for size in (*sizes, total))], cells)


def votes_table(path: Path) -> Table:
    votes = consensus.read_votes(path)
    names = consensus.systems(votes)
    total = sum(votes.values(), Counter[str]())
    cells = [
        [bar, won.total(), *(won[name] for name in names), won[None]]
        for bar, won in consensus.curve(votes).items()
    ]
    shares = ", ".join(f"{name} {total[name] / total.total():.0%}" for name in names)
    note = f"Of {total.total():,} votes: {shares}. *In the paper, 53% preferred visual+textual.*"
    header = ["consensus of at least", "images", *(f"majority for {n}" for n in names), "ties"]
    return Table(f"GoodNews §5.3, from {path.name}.", header, cells, note)


_TRAINED: dict[str, Callable[[Study], Table]] = {
    "goodnews-2": goodnews_2,
    "goodnews-3": goodnews_3,
    "goodnews-4": goodnews_4,
    "goodnews-figure-4": goodnews_figure_4,
    "goodnews-ablations": goodnews_ablations,
    "visualnews-ablations": visualnews_ablations,
    "visualnews-2": visualnews_2,
    "visualnews-3": partial(visualnews_ladder, 3),
    "visualnews-4": partial(visualnews_ladder, 4),
    "plus": plus_ideas,
    "scaling": scaling,
}
_MODELS = goodnews, visualnews, plus, tell


def _parser() -> Parser:
    parser = Parser(prog="python -m experiments.tables", description=__doc__)
    add = parser.add_argument
    add("name", choices=[*_TRAINED, "visualnews-5", "consensus"], metavar="NAME", help="as above")
    parser.add_path("--data", "PATH", "raw or prepared (default: the demo)")
    add("--preset", choices=list(goodnews.PRESETS), help="(default: paper with --data, else demo)")
    add("--seeds", type=int, default=1, metavar="N", help="runs for each row (default: 1)")
    add("--split", choices=("val", "test"), help="(default: test, but val for plus)")
    add("--device", default="auto", help="(default: auto)")
    add("--rows", nargs="+", default=(), metavar="ROW", help="only these, by name or number")
    add("--dry-run", action="store_true", help="list the runs and their time, and train nothing")
    theirs = "(default: the paper's, beside its figures)"
    add("--decoding", choices=("ours", "paper"), help=theirs)
    add("--no-repeat-ngram", type=int, metavar="N", help="overrides that field of --decoding")
    add("--cased", action=argparse.BooleanOptionalAction, help=theirs)
    add("--protocol", choices=metrics.PROTOCOLS, help=theirs)
    parser.add_path("--votes", "FILE", "a row for each vote: 'image' and 'choice'")
    parser.add_json()
    add_preparation_flags(parser)
    taken = {"seed"}
    for model in _MODELS:  # a flag is passed to every model that has its field
        add_flags(parser, model.PRESETS, model.CAPTIONER.name, without=list(taken))
        taken |= vars(model.Config()).keys()
    return parser


def _corpus(args: argparse.Namespace) -> Corpus:
    """As `train` opens it, so that the two share their runs."""
    options = without_features(args.data, given(args, Preparation), args.image is not False)
    corpus = data.prepare(args.data, **options)
    say(summary(corpus))
    return corpus


def _trained_table(args: argparse.Namespace, preset: str, settings: Fields) -> Table:
    corpus = _corpus(args)
    paper = "" if corpus.info["synthetic"] else args.name.partition("-")[0]
    usual = "paper" if paper in ("goodnews", "visualnews") else "ours"
    decoding = {"decoding": args.decoding or usual} | given(args, goodnews.Decoding)
    how = Study(
        corpus,
        preset,
        args.seeds,
        split=args.split or ("val" if args.name == "plus" else "test"),
        device=args.device,
        features=args.features or "auto",
        cased=paper == "goodnews" if args.cased is None else args.cased,
        protocol=args.protocol or ("coco" if paper == "visualnews" else "ours"),
        decoding=decoding,
        settings=settings,
        rows=args.rows,
    )
    make = _TRAINED[args.name]
    plan: study.Plan = {}
    make(replace(how, plan=plan))  # which finds any mistake before the first run
    for name in settings:
        if plan and not any(hasattr(config, name) for _, config, _ in plan.values()):
            raise UserError(f"No model of this table has {flag(name)}. Drop it.")
    if args.dry_run:
        return study.plan_table(plan, preset, pick_device(args.device))
    return make(how)


def main(argv: Argv = None) -> None:
    args = _parser().parse_args(argv)
    if args.seeds < 1:
        raise UserError("Give --seeds of 1 or more.")
    if (args.name == "consensus") != bool(args.votes):
        raise UserError("The consensus table needs --votes FILE, and no other table reads one.")
    settings = given(args, *(model.Config for model in _MODELS))
    if args.name not in _TRAINED and (settings or args.rows):
        raise UserError(f"{args.name} trains nothing. Drop --rows and any flags of a model.")
    usual = "medium" if args.name == "scaling" else "paper"
    preset = args.preset or (usual if args.data or args.name == "visualnews-5" else "demo")
    if args.votes:
        table = votes_table(args.votes)
    elif args.name == "visualnews-5":
        fitted = args.data and visualnews.fit(visualnews.PRESETS[preset], _corpus(args))
        table = visualnews_5(preset, fitted)
    else:
        table = _trained_table(args, preset, settings)
    cells = [
        [{"value": c.value, "spread": c.spread} if isinstance(c, Score) else c for c in row]
        for row in table.cells
    ]
    print(json.dumps(table._asdict() | {"cells": cells}) if args.json else table)
