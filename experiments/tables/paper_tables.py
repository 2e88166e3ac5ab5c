"""The papers' tables on any corpus, as Markdown. Missing runs are trained, finished ones reused.

goodnews-2          templates against templates
goodnews-3          captions
goodnews-4          entity precision and recall
goodnews-figure-4   recall by tag
consensus           GoodNews §5.3, from a class's --votes
visualnews-2        train on one source, test on another
visualnews-3        the ablations, beside that paper's figures on the GoodNews data set
visualnews-4        the same runs, beside its figures on the Visual News data set
visualnews-5        parameters
plus                what each idea of experiments.plus adds

  python -m experiments.tables goodnews-3 --seeds 3
  python -m experiments.tables visualnews-4 --data news.jsonl --preset small
"""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import data
import goodnews
import visualnews
from experiments import baselines, plus, tell
from experiments.tables import consensus, published, study
from experiments.tables.study import Score, Study
from experiments.tell import roberta
from metrics import SCORE_NAMES, Parser, UserError, printable, say
from support.app import pipeline
from support.corpus.prepared import Preparation
from support.files import MissingExtra
from support.training import devices

_NAMES = SCORE_NAMES | {
    "ne_precision": "precision",
    "ne_recall": "recall",
    "ne_partial_precision": "partial precision",
    "ne_partial_recall": "partial recall",
    "spice_spacy": "spice_spacy",
    "gain": "CIDEr gain",
}
_TEXT = "bleu1", "bleu4", "meteor", "rouge_l", "cider", "spice_spacy"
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
Rows = dict[str, dict[str, Score]]


class Table(NamedTuple):
    title: str
    header: list[str]
    cells: Sequence[Sequence[object]]
    note: str = ""

    def __str__(self) -> str:
        rows: list[Sequence[object]] = [self.header, ["---"] * len(self.header), *self.cells]
        cells = [[printable(cell).replace("|", "/") for cell in row] for row in rows]
        body = "\n".join(f"| {' | '.join(row)} |" for row in cells)
        return f"{self.title}\n\n{body}\n\n{self.note}".rstrip()


def _where(how: Study) -> str:
    spread = f"the standard deviation over {how.seeds} seeds"
    spread = spread if how.seeds > 1 else "a bootstrap standard error, for one seed"
    epochs = f", {how.epochs} epochs" if how.epochs else ""
    return f"{how.corpus.title}, {how.split} split, preset `{how.preset}`{epochs}; ± is {spread}."


def _repeats(how: Study) -> str:
    if how.no_repeat_ngram == 0:
        return "Decoding is the papers'."
    n = how.no_repeat_ngram or goodnews.Decoding.no_repeat_ngram
    return f"Ours are decoded with `--no-repeat-ngram` {n}; the papers' is 0."


def _table(
    title: str,
    how: Study,
    rows: Rows,
    keys: Sequence[str],
    paper: published.Figures,
    paper_data: str = "GoodNews",
) -> Table:
    if how.corpus.info["synthetic"]:  # the papers' figures stand beside real data only
        paper = {}
    ours = [key for key in keys if any(key in row for row in rows.values())]
    theirs = [key for key in keys if any(key in row for row in paper.values())]
    header = ["", *(_NAMES[key] for key in ours), *(f"*paper: {_NAMES[key]}*" for key in theirs)]
    cells: list[list[object]] = []
    for name, row in rows.items():
        given = paper.get(name, {})
        printed = [f"*{given[key]}*" if key in given else "" for key in theirs]
        cells.append([name, *(row.get(key, "") for key in ours), *printed])
    notes = []
    if paper:
        notes.append(f"*Paper* columns are its own figures, on the full {paper_data} data set.")
        notes.append(_repeats(how))
    if "meteor" in theirs:
        notes.append("Our METEOR has no synonyms, and reads lower.")
        if not how.cased:
            notes.append("GoodNews keeps the case, which `--cased` would too.")
    if not how.corpus.parts["resnet"] and paper:
        notes.append(
            "This corpus has no images, so rows that differ only in their use are left out."
        )
        if any(name.startswith(_PLAIN) for name in rows):
            notes.append(f"{_PLAIN} is then a language model with no input.")
    if "spice_spacy" in ours:
        notes.append("spice_spacy is not comparable with SPICE.")
    return Table(f"{title}: {_where(how)}", header, cells, " ".join(notes))


def _two_stage(how: Study, name: str, insertion: str) -> dict[str, Score]:
    """A row of GoodNews's tables: an encoding or a visual baseline, and an insertion."""
    if name in _VISUAL:
        return how.trained(baselines.CAPTIONERS[_VISUAL[name]], {}, {"insertion": insertion})
    changes = {"encoding": "none" if name == _PLAIN else name}
    return how.trained(goodnews.CAPTIONER, changes, {"insertion": insertion})


def _filled(how: Study, names: Sequence[str], insertions: Sequence[str]) -> Rows:
    return {f"{name} + {way}": _two_stage(how, name, way) for way in insertions for name in names}


def _visual(how: Study) -> list[str]:
    return [_PLAIN, *(_VISUAL if how.corpus.parts["resnet"] else ())]


def goodnews_2(how: Study) -> Table:
    rows = {name: _two_stage(how, name, "none") for name in (*_visual(how), *_ENCODINGS)}
    return _table("GoodNews Table 2, templates", how, rows, _TEXT, published.GOODNEWS_2)


def goodnews_3(how: Study) -> Table:
    words: dict[str, Any] = {"templates": False, "encoding": "none"}
    rows = {f"{_PLAIN}, no templates": how.trained(goodnews.CAPTIONER, words)}
    rows |= _filled(how, _visual(how), ("rand", "ctx"))
    rows["BreakingNews, no templates"] = how.trained(baselines.CAPTIONERS["breakingnews"], words)
    rows |= _filled(how, ["tbb"], ["rand"]) | _filled(how, _ENCODINGS, ("ctx", "att", "att-mean"))
    return _table("GoodNews Table 3, captions", how, rows, _TEXT, published.GOODNEWS_3)


def goodnews_4(how: Study) -> Table:
    rows = _filled(how, [_PLAIN], ["ctx"]) | _filled(how, _ENCODINGS, ("ctx", "att", "att-mean"))
    keys = [key for key in _NAMES if key.startswith("ne_")]
    return _table("GoodNews Table 4, entities", how, rows, keys, published.GOODNEWS_4)


def goodnews_figure_4(how: Study) -> Table:
    scores = _two_stage(how, "avg", "att")
    seen = Counter[str]()
    for index in how.corpus.split("train"):
        caption = how.corpus.text(index, "caption")
        seen.update(entity.tag for entity in data.entities(caption, how.corpus.lexicon))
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
        raise UserError(
            f"This table needs images and 2 to 8 values of 'source'; see {corpus.title}."
        )
    training = {name: np.intersect1d(some, corpus.split("train")) for name, some in sources.items()}
    share = min(map(len, training.values()))  # every source trains on the same number
    views = {
        name: study.only(corpus, np.setdiff1d(some, training[name][share:]))
        for name, some in sources.items()
    }
    scores = partial(how.trained, baselines.CAPTIONERS["show-and-tell"], {"templates": False}, None)
    cells = [[a, *(scores(views[a], views[b])["cider"] for b in views)] for a in views]
    within, across = published.VISUALNEWS_2
    note = f"*The paper, on its own four outlets, has {within} within one and {across} across two.*"
    note = "" if corpus.info["synthetic"] else f"{note} {_repeats(how)}"
    title = f"Visual News Table 2, CIDEr of Show and Tell without templates: {_where(how)}"
    return Table(title, ["trained on", *(f"tested on {name}" for name in views)], cells, note)


def _can_tell() -> bool:
    try:
        roberta.library()
    except MissingExtra as error:
        say(f"A row is left out, as {error}")
        return False
    return True


def visualnews_ladder(number: int, how: Study) -> Table:
    rows = {"TextRank": how.extracted("textrank"), "first 18 words": how.extracted("lead")}
    if how.corpus.lengths("headline")[how.corpus.split(how.split)].any():
        rows["headline"] = how.extracted("headline")
    rows |= _filled(how, [_PLAIN, "avg"], ["ctx"]) | _filled(how, ["tbb"], ["att"])
    switches = dict.fromkeys(_LADDER.values(), False)
    below = rows["Transformer"] = how.trained(visualnews.CAPTIONER, switches)
    for name, switch in _LADDER.items():
        switches[switch] = True
        if switch != "visual_selective" or how.corpus.parts["resnet"]:
            row = how.trained(visualnews.CAPTIONER, switches)
            below = rows[name] = row | {"gain": row["cider"].minus(below["cider"])}
    keys = "bleu4", "meteor", "rouge_l", "cider", "gain", "spice_spacy", "ne_precision", "ne_recall"
    if number == 3:
        if _can_tell():
            rows[published.TELL] = how.trained(tell.CAPTIONER, {})
        return _table("Visual News Table 3", how, rows, keys, published.VISUALNEWS_3)
    return _table("Visual News Table 4", how, rows, keys, published.VISUALNEWS_4, "Visual News")


def visualnews_5(preset: str, fitted: visualnews.Fitted | None = None) -> Table:
    config = visualnews.PRESETS[preset]
    cells = []
    fitted = fitted or visualnews.Fitted([str(n) for n in range(config.max_words)], 2048)
    for switch, millions in published.VISUALNEWS_5.items():
        changes: dict[str, Any] = {switch: False} if switch else {}
        with torch.device("meta"):
            model = visualnews.VisualNews(replace(config, **changes), fitted)
        name = f"`--no-{switch.replace('_', '-')}`" if switch else "the whole model"
        cells.append([name, f"{sum(p.numel() for p in model.parameters()):,}", f"*{millions}M*"])
    note = ""
    if _can_tell():
        with torch.device("meta"):
            other = tell.Tell(
                tell.PRESETS[preset], tell.describe(tell.PRESETS[preset], fitted.image_dim)
            )
        count = sum(p.numel() for p in other.parameters())
        cells.append([published.TELL, f"{count:,}", f"*{published.TELL_MILLIONS}M*"])
        note = f"Our {published.TELL} has no face or object streams. Frozen parts are not counted."
    sizes = f"{len(fitted.words):,} words, {fitted.image_dim:,} image channels"
    title = f"Visual News Table 5: preset `{preset}`, {sizes}."
    return Table(title, ["", "parameters", "*paper*"], cells, note)


def plus_ideas(how: Study) -> Table:
    """Each row changes one thing in the whole model."""
    whole = how.trained(plus.CAPTIONER, {})
    rows = {"the paper's model": how.trained(visualnews.CAPTIONER, {}), "plus": whole}
    has_match = how.corpus.parts["resnet"] and plus.PRESETS[how.preset].photo_match
    for name, value in _PLUS.items():
        if name in ("photo_match", "rerank") and not has_match:
            continue
        if hasattr(plus.Config, name):
            row = how.trained(plus.CAPTIONER, {name: value})
        else:
            row = how.trained(plus.CAPTIONER, {}, decoding={name: value})
        flag = data.flag(f"no_{name}") if value is False else f"{data.flag(name)} {value:g}"
        rows[f"`{flag}`"] = row | {"gain": row["cider"].minus(whole["cider"])}
    keys = "bleu4", "rouge_l", "cider", "gain", "spice_spacy", "ne_precision", "ne_recall"
    return _table("Beyond the papers", how, rows, keys, {})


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
    "visualnews-2": visualnews_2,
    "visualnews-3": partial(visualnews_ladder, 3),
    "visualnews-4": partial(visualnews_ladder, 4),
    "plus": plus_ideas,
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(prog="python -m experiments.tables", description=__doc__)
    add = parser.add_argument
    add("name", choices=[*_TRAINED, "visualnews-5", "consensus"], metavar="NAME", help="as above")
    add("--data", type=Path, metavar="PATH", help="raw or prepared (default: the demo)")
    add("--preset", choices=list(goodnews.PRESETS), help="(default: paper with --data, else demo)")
    add("--seeds", type=int, default=1, metavar="N", help="runs for each row (default: 1)")
    add("--split", choices=("val", "test"), help="(default: test, but val for plus)")
    add("--epochs", type=int, default=0, metavar="N", help="(default: each preset's)")
    add("--device", default="auto", help="(default: auto)")
    add("--no-repeat-ngram", type=int, metavar="N", help="0 is the papers' (default: each model's)")
    add("--cased", action="store_true", help="keep the case when scoring, as GoodNews does")
    add("--spice", action="store_true", help="add spice_spacy, which is not comparable with SPICE")
    add("--votes", type=Path, metavar="FILE", help="a row for each vote: 'image' and 'choice'")
    parser.add_json()
    data.add_flags(parser, {"": Preparation()}, "preparing a raw source")
    args = parser.parse_args(argv)
    if args.seeds < 1 or args.epochs < 0:
        raise UserError("Give --seeds and --epochs of 1 or more.")
    if (args.name == "consensus") != bool(args.votes):
        raise UserError("The consensus table needs --votes FILE, and no other table reads one.")
    preset = args.preset or ("paper" if args.data or args.name == "visualnews-5" else "demo")
    if args.votes:
        table = votes_table(args.votes)
    elif args.name == "visualnews-5" and not args.data:
        table = visualnews_5(preset)
    else:
        given = data.given(args, Preparation)
        live = preset == "paper" and devices.choose_device(args.device).type != "cpu"  # as in train
        corpus = pipeline.open_corpus(args.data, given, args.device, "", live)
        if args.name == "visualnews-5":
            table = visualnews_5(preset, visualnews.fit(visualnews.PRESETS[preset], corpus))
        else:
            if preset == "paper":
                say("The paper preset is meant for a GPU. On a CPU, try --preset small.")
            split = args.split or ("val" if args.name == "plus" else "test")
            how = Study(
                corpus,
                preset,
                args.seeds,
                split,
                args.device,
                args.epochs,
                args.spice,
                args.cased,
                args.no_repeat_ngram,
            )
            table = _TRAINED[args.name](how)
    cells = [
        [{"value": c.value, "spread": c.spread} if isinstance(c, Score) else c for c in row]
        for row in table.cells
    ]
    print(json.dumps(table._asdict() | {"cells": cells}) if args.json else table)
