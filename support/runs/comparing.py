"""The `runs` command: runs side by side, or pooled over seeds and tested against the first."""

import argparse
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

import metrics
from support.base.aliases import Fields
from support.base.files import stored_json
from support.base.flags import flag
from support.base.messages import UserError, printable, quoted, say
from support.base.sheets import as_csv
from support.reading.predictions import Predictions, in_order_of, read_predictions, sides
from support.runs.checkpoints import RUNS
from support.runs.contract import Captioner
from support.runs.descriptions import describe_run
from support.runs.jobs import default_settings
from support.runs.scores import ABOUT_INTERVALS, HEADINGS, Score, Table, as_gain, over_seeds
from support.runs.stopping import is_finished
from support.showing.curves import check_plot, draw_curves

_SHOWN = "bleu4", "rouge_l", "cider", "ne_precision", "ne_recall"


def runs_command(captioner: Captioner, args: argparse.Namespace) -> None:
    named = _named(args.runs)
    compare = args.compare or any(named.values())
    if args.csv and (args.json or not compare):
        raise UserError("--csv goes with --compare, and in place of --json.")
    if args.plot:
        check_plot(args.plot)
    runs = [_summary(folder, captioner) for folder in named or _own_runs(captioner.name)]
    _label_digests(runs)
    if compare:
        members = _grouped([run for run in runs if _is_ready(run, args.split)], named)
        groups = _compared(members, args.split)
        text = _as_csv(groups).rstrip() if args.csv else _as_markdown(groups, args.split)
        result = {"groups": groups}
    else:
        _keep_differences(runs)
        members = {f"{run['run']} {_flags(run)}": [run] for run in runs}
        text = _as_list(runs)
        result = {"runs": [{key: run[key] for key in run if key != "names"} for run in runs]}
    if args.plot:
        histories = {name: [run["history"] for run in some] for name, some in members.items()}
        draw_curves(args.plot, histories)
    print(json.dumps(result) if args.json else text)


def _named(arguments: list[list[Any]]) -> dict[Path, str]:
    """Each run, in the order given, with the name of its --group or ''. The parser gives a list of
    strings for each --group, and one of Paths for the other runs."""
    named: dict[Path, str] = {}
    for some in filter(None, arguments):
        name, *folders = ["", *some] if isinstance(some[0], Path) else some
        if name == some[0] and (not folders or not name.strip() or describe_run(Path(name))):
            raise UserError(
                f"--group {name} is unclear. Give a name that is no run, then the runs."
            )
        for folder in map(Path, folders):
            if name and named.get(folder) not in (None, "", name):
                raise UserError(f"{folder} is in two groups. Give each run to one.")
            named[folder] = name or named.get(folder, "")
    return named


def _own_runs(model: str) -> list[Path]:
    found = [path.parent for path in sorted(RUNS.glob("*/run.json"), key=os.path.getmtime)]
    if own := [folder for folder in found if describe_run(folder).get("model") == model]:
        return own
    raise UserError(f"There is no {model} run in {RUNS.resolve()}. Train one, or name some.")


def _summary(folder: Path, captioner: Captioner) -> Fields:
    if not (about := describe_run(folder)):
        raise UserError(f"{folder} is no run folder. Name ones that `train` wrote.")
    digests = {name: value[:6] for name, value in about.get("digests", {}).items()}
    history = stored_json(folder / "history.json") or []
    ciders = [epoch["cider"] for epoch in history]
    settings = default_settings(captioner) | {"model": about["model"]} | about["settings"]
    return {
        "run": str(folder),
        "settings": settings | digests,
        "epochs": len(history),
        "best_epoch": ciders.index(max(ciders)) + 1 if ciders else None,
        "val_cider": max(ciders, default=None),
        "test": (stored_json(folder / "results.json") or {}).get("scores"),
        "history": history,
        "names": {"init": "none"} | about.get("names", {}),
    }


def _is_digest(key: str) -> bool:
    """Those of the code and the features are named for their file."""
    return "." in key or key == "corpus"


def _label_digests(runs: list[Fields]) -> None:
    """A hash tells a reader nothing, so it is shown as its file's name. Where several hashes have
    one name, they are numbered as v1, v2 and so on, in the order of the runs."""
    versions: dict[tuple[str, str], list[str]] = {}
    for run in runs:
        code = sorted(item for item in run["settings"].items() if item[0].endswith(".py"))
        for key, value in [*run["settings"].items(), ("code", str(code))]:
            if _is_digest(key) or key in ("code", "data", "resnet", "vectors", "init"):
                name = run["names"].get(key, "")
                seen = versions.setdefault((key, name), [])
                seen += [value] * (value not in seen)
                run["names"][key] = name, seen, value
    for run in runs:
        for key, (name, seen, value) in run["names"].items():
            version = f"v{seen.index(value) + 1}" if len(seen) > 1 or not name else ""
            run["names"][key] = f"{name} {version}".strip()


def _keep_differences(runs: list[Fields]) -> None:
    """Leave out of each run's settings those that all runs share."""
    shared = set.intersection(*(set(run["settings"].items()) for run in runs))
    for run in runs:
        run["settings"] = dict(item for item in run["settings"].items() if item not in shared)


def _flags(run: Fields) -> str:
    """What sets a run apart, once `_keep_differences` has left only that."""
    keys = list(run["settings"])
    if "data" in keys:  # which explains these too
        keys = [key for key in keys if key not in ("corpus", "features.npy")]
    if len(files := [key for key in keys if key.endswith(".py")]) > 2:
        keys = [*(key for key in keys if key not in files), "code"]
    words = [key if _is_digest(key) or key == "code" else flag(key) for key in keys]
    values = [run["names"].get(key, run["settings"].get(key)) for key in keys]
    return " ".join(f"{word} {value}" for word, value in zip(words, values, strict=True))


def _as_list(runs: list[Fields]) -> str:
    width = max(len(run["run"]) for run in runs)
    lines = [f"{'run':<{width}}  epochs  best  val CIDEr  test CIDEr  test recall  differs in"]
    for run in runs:
        test = run["test"] or {}
        scores = run["val_cider"], test.get("cider"), test.get("ne_recall")
        val, cider, recall = ("-" if score is None else f"{score:.1f}" for score in scores)
        epochs = f"{run['epochs']:>8}{run['best_epoch'] or '-':>6}"
        cells = f"{run['run']:<{width}}{epochs}{val:>11}{cider:>12}{recall:>13}"
        lines.append(printable(f"{cells}  {_flags(run)}".rstrip()))
    return "\n".join(lines)


def _is_ready(run: Fields, split: str) -> bool:
    """Whether it has finished and has this split's captions. Adds what only its checkpoint has."""
    folder = Path(run["run"])
    try:
        checkpoint = torch.load(max(folder.glob("*.pt")), "cpu", weights_only=True, mmap=True)
    except Exception:  # a damaged file can fail in any of the ways that unpickling can
        raise UserError(f"{folder} has no whole checkpoint. Name the other runs.") from None
    run["settings"] |= {name: checkpoint["config"][name] for name in ("epochs", "patience")}
    has_names = not run["test"] or "ne_recall" in run["test"]
    run["spacy"] = checkpoint["parts"]["spacy"] if has_names else None
    captions = folder / f"{split}.jsonl"
    has_finished = is_finished(SimpleNamespace(**checkpoint["config"]), run["history"])
    if not has_finished or (split == "test" and not run["test"]):
        say(f"{folder} is left out, until its `train` command has finished and scored it.")
        return False
    if not captions.is_file():
        command = f"eval --run {quoted(folder)} --split {split} --predictions {quoted(captions)}"
        say(f"{folder} is left out, as it has no {captions.name}. To write that, run `{command}`")
    return captions.is_file()


def _grouped(runs: list[Fields], named: dict[Path, str]) -> dict[str, list[Fields]]:
    if not runs:
        raise UserError("No run is ready to be compared. Fix what the lines above say.")
    for run in runs:
        run["seed"] = run["settings"].pop("seed")
    groups = {
        name: _pooled(name, [run for run in runs if named.get(Path(run["run"])) == name])
        for name in dict.fromkeys(filter(None, named.values()))
    }
    others = _by_settings([run for run in runs if not named.get(Path(run["run"]))])
    groups |= {name + ", again" * (name in groups): some for name, some in others.items()}
    return dict(sorted(groups.items(), key=lambda group: runs.index(group[1][0])))  # as given


def _pooled(name: str, runs: list[Fields]) -> list[Fields]:
    """The runs that the user says belong together."""
    if not runs:
        raise UserError(f"No run of {name} is ready to be compared. Fix what the lines above say.")
    if len({run["seed"] for run in runs}) < len(runs):
        raise UserError(f"{name} has a seed twice, which hides its spread. Give each seed once.")
    _keep_differences(runs)
    if differences := [f"{run['run']} has {_flags(run)}" for run in runs if run["settings"]]:
        say(f"The runs of {name} differ in more than their seed: {'; '.join(differences)}")
    return runs


def _by_settings(runs: list[Fields]) -> dict[str, list[Fields]]:
    """Runs that differ only by seed form a group. It is named by its model, if there are several,
    and by the flags that set it apart. A seed that comes twice starts another group."""
    for run in runs:
        run["model"] = run["settings"].pop("model")
    models = {run["model"] for run in runs}
    for model in models:
        _keep_differences([run for run in runs if run["model"] == model])
    groups: dict[str, dict[int, Fields]] = {}
    for run in runs:
        name = f"{run['model'] if len(models) > 1 else ''} {_flags(run)}".strip() or "all"
        while run["seed"] in groups.get(name, ()):
            name += ", again"
        groups.setdefault(name, {})[run["seed"]] = run
    return {name: list(group.values()) for name, group in groups.items()}


def _compared(members: dict[str, list[Fields]], split: str) -> list[Fields]:
    """Each group's scores, and their differences from the first group's."""
    groups = []
    first: Predictions = {}
    first_scores: dict[str, Score] = {}
    for name, runs in members.items():
        samples = [read_predictions(Path(run["run"], f"{split}.jsonl")) for run in runs]
        first = first or samples[0]
        order, baseline = samples[0], {}
        with suppress(UserError):  # a group with other samples than the first's gets no difference
            order, baseline = in_order_of(first, samples[0], name), first_scores
        counts = [
            metrics.sample_counts(*sides(in_order_of(order, one, run["run"])), spacy=run["spacy"])
            for run, one in zip(runs, samples, strict=True)
        ]
        own = {key: score for key, score in over_seeds(counts).items() if key in HEADINGS}
        first_scores = first_scores or own
        scores = {key: score.summary() for key, score in own.items()}
        for key in own.keys() & baseline.keys():
            scores[key] |= own[key].minus(baseline[key])
        each = {f"{key}s": [run[key] for run in runs] for key in ("run", "best_epoch")}
        groups.append({"name": name, **each, "scores": scores})
    return groups


def _as_markdown(groups: list[Fields], split: str) -> str:
    def table(title: str, some: list[Fields], cell: Callable[[Fields], str], note: str = "") -> str:
        rows = []
        for group in some:
            cells = [cell(group["scores"][key]) if key in group["scores"] else "" for key in _SHOWN]
            best = ", ".join(map(str, group["best_epochs"]))
            rows.append([group["name"], len(group["runs"]), *cells, best])
        header = ["", "seeds", *(HEADINGS[key] for key in _SHOWN), "best epochs"]
        return str(Table(title, header, rows, note))

    def spread(score: Fields) -> str:
        return ("{mean:.1f}" if score["std"] is None else "{mean:.1f} ± {std:.1f}").format(**score)

    title = f"On {split}: the mean ± standard deviation over seeds."
    scores = table(title, groups, spread, "Precision and recall are of entities.")
    title = "Each group minus the first."
    note = f"{ABOUT_INTERVALS} A row is blank if its samples are not the first group's."
    return f"{scores}\n\n{table(title, groups[1:], as_gain, note)}" if groups[1:] else scores


def _as_csv(groups: list[Fields]) -> str:
    rows = [
        {"group": group["name"].removeprefix("--"), "seeds": len(group["runs"]), "score": key} | one
        for group in groups
        for key, one in group["scores"].items()
    ]
    return as_csv(rows, "group seeds score mean std standard_error difference low high".split())
