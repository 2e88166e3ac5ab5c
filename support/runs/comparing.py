"""The `runs` command: runs side by side, or pooled over seeds and tested against the first."""

import argparse
import csv
import io
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import metrics
from support.base.aliases import Fields
from support.base.files import check_ours, replacing
from support.base.messages import UserError, extra, printable, quoted, say
from support.reading.predictions import Predictions, in_order_of, read_predictions, sides

HEADINGS = metrics.SCORE_NAMES | metrics.ENTITY_SCORE_NAMES
_SHOWN = "bleu4", "rouge_l", "cider", "ne_precision", "ne_recall"
_MARK = "news-captioning"  # in each plot, so that we replace only our own


class Table(NamedTuple):
    """Its str() is Markdown."""

    title: str
    header: list[str]
    cells: Sequence[Sequence[object]]
    note: str = ""

    def __str__(self) -> str:
        rows: list[Sequence[object]] = [self.header, ["---"] * len(self.header), *self.cells]
        cells = [[printable(cell).replace("|", "/") for cell in row] for row in rows]
        body = "\n".join(f"| {' | '.join(row)} |" for row in cells)
        return f"{self.title}\n\n{body}\n\n{self.note}".rstrip()


def report(runs: dict[Path, Fields], defaults: Fields, args: argparse.Namespace) -> str:
    """`runs` has each folder's run.json, with its other two JSON files as "history" and "results".
    A run that does not record one of the `defaults` had that value."""
    if args.plot:
        extra("matplotlib", "matplotlib", "--plot")
        if args.plot.suffix.lower() != ".png":
            raise UserError(f"Cannot draw in {args.plot}. Give --plot a .png file.")
        check_ours(args.plot, "--plot", f"Software\0{_MARK}".encode())
    summaries = [_summary(folder, about, defaults) for folder, about in runs.items()]
    if not args.compare:
        _keep_differences(summaries)
        if args.plot:
            _plot(args.plot, {f"{run['run']} {_flags(run)}": [run] for run in summaries})
        return json.dumps({"runs": summaries}) if args.json else _as_list(summaries)
    members = _grouped([run for run in summaries if _is_ready(run, args.split)])
    groups = _compared(members, args.split)
    if args.plot:
        _plot(args.plot, members)
    if args.json:
        return json.dumps({"groups": groups})
    return _as_csv(groups) if args.csv else _as_markdown(groups, args.split)


def _summary(folder: Path, about: Fields, defaults: Fields) -> Fields:
    digests = {name: value[:6] for name, value in about.get("digests", {}).items()}
    history = about["history"] or []
    return {
        "run": str(folder),
        "settings": defaults | {"model": about["model"]} | about["settings"] | digests,
        "epochs": len(history),
        "val_cider": max((epoch["cider"] for epoch in history), default=None),
        "test": (about["results"] or {}).get("scores"),
        "history": history,
    }


def _keep_differences(runs: list[Fields]) -> None:
    """Leave out of each run's settings those that all runs share."""
    shared = set.intersection(*(set(run["settings"].items()) for run in runs))
    for run in runs:
        run["settings"] = dict(item for item in run["settings"].items() if item not in shared)


def _flags(run: Fields) -> str:
    """A digest, which is named for a file or the corpus, is no flag."""
    words = []
    for name, value in run["settings"].items():
        is_digest = "." in name or name == "corpus"
        words.append(f"{name} {value}" if is_digest else f"--{name.replace('_', '-')} {value}")
    return " ".join(words)


def _as_list(runs: list[Fields]) -> str:
    width = max(len(run["run"]) for run in runs)
    lines = [f"{'run':<{width}}  epochs  val CIDEr  test CIDEr  test recall  differs in"]
    for run in runs:
        test = run["test"] or {}
        scores = run["val_cider"], test.get("cider"), test.get("ne_recall")
        val, cider, recall = ("-" if score is None else f"{score:.1f}" for score in scores)
        cells = f"{run['run']:<{width}}{run['epochs']:>8}{val:>11}{cider:>12}{recall:>13}"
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
    if not run["test"] and (split == "test" or not checkpoint["progress"].get("finished")):
        say(f"{folder} is left out, until its `train` command has finished and scored it.")
        return False
    if not captions.is_file():
        command = f"eval --run {quoted(folder)} --split {split} --predictions {quoted(captions)}"
        say(f"{folder} is left out, as it has no {captions.name}. To write that, run `{command}`")
    return captions.is_file()


def _grouped(runs: list[Fields]) -> dict[str, list[Fields]]:
    """Runs that differ only by seed form a group. It is named by its model, if there are several,
    and by the flags that set it apart. A seed that comes twice starts another group."""
    if not runs:
        raise UserError("No run is ready to be compared. Mend what the lines above say.")
    for run in runs:
        run |= {key: run["settings"].pop(key) for key in ("model", "seed")}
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
    """Each group's scores, and their differences from the first group's on the same resamples."""
    groups: list[Fields] = []
    first: Predictions = {}
    first_draws: dict[str, np.ndarray] = {}
    for name, runs in members.items():
        samples = [read_predictions(Path(run["run"], f"{split}.jsonl")) for run in runs]
        first = first or samples[0]
        is_paired = False
        with suppress(UserError):  # a group with other samples than the first's gets no interval
            samples = [in_order_of(first, one, name) for one in samples]
            is_paired = True
        counts = [
            metrics.sample_counts(*sides(one), spacy=run["spacy"])
            for run, one in zip(runs, samples, strict=True)
        ]
        by_seed = [metrics.scores_of(one) for one in counts]
        resampled = [metrics.bootstrap(one) for one in counts]
        scores = {}
        for key in [key for key in HEADINGS if all(key in one for one in by_seed)]:
            values = [one[key] for one in by_seed]
            draws = np.mean([one[key] for one in resampled], 0)  # the seeds' mean on each resample
            scores[key] = {
                "mean": float(np.mean(values)),
                "std": float(np.std(values, ddof=1)) if len(values) > 1 else None,
                "standard_error": float(draws.std(ddof=1)),
            }
            if not groups:
                first_draws[key] = draws
            elif is_paired and key in first_draws:
                difference = scores[key]["mean"] - groups[0]["scores"][key]["mean"]
                scores[key] |= metrics.interval(difference, draws - first_draws[key])
        groups.append({"name": name, "runs": [run["run"] for run in runs], "scores": scores})
    return groups


def _as_markdown(groups: list[Fields], split: str) -> str:
    def table(title: str, some: list[Fields], cell: Callable[[Fields], str], note: str = "") -> str:
        rows = []
        for group in some:
            cells = [cell(group["scores"][key]) if key in group["scores"] else "" for key in _SHOWN]
            rows.append([group["name"], len(group["runs"]), *cells])
        return str(Table(title, ["", "seeds", *(HEADINGS[key] for key in _SHOWN)], rows, note))

    def spread(score: Fields) -> str:
        return ("{mean:.1f}" if score["std"] is None else "{mean:.1f} ± {std:.1f}").format(**score)

    def interval(score: Fields) -> str:
        text = "{difference:+.1f} [{low:+.1f}, {high:+.1f}]"
        return text.format(**score) if "difference" in score else ""

    scores = table(f"On {split}: the mean ± standard deviation over seeds.", groups, spread)
    title = "Each group minus the first, with a 95% paired bootstrap interval over the samples."
    note = (
        "An interval that has 0 in it does not show a difference. It leaves out what other seeds "
        "would change, so read it beside the ± above. A group with other samples has none."
    )
    return f"{scores}\n\n{table(title, groups[1:], interval, note)}" if groups[1:] else scores


def _as_csv(groups: list[Fields]) -> str:
    text = io.StringIO()
    columns = "group seeds score mean std standard_error difference low high".split()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    for group in groups:
        name = group["name"].removeprefix("--")  # or a spreadsheet takes it for a formula
        for key, score in group["scores"].items():
            writer.writerow({"group": name, "seeds": len(group["runs"]), "score": key} | score)
    return text.getvalue().rstrip()


def _plot(path: Path, groups: dict[str, list[Fields]]) -> None:
    """A panel for each logged value. A line is a group's mean, in a band that spans its seeds."""
    from matplotlib.figure import Figure

    epochs = [epoch for runs in groups.values() for run in runs for epoch in run["history"]]
    keys = sorted({key for epoch in epochs for key in epoch} - {"seconds"}) or ["cider"]
    figure = Figure(figsize=(4 * len(keys), 3.4 + 0.25 * len(groups)), layout="constrained")
    for panel, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
        for name, runs in groups.items():
            length = min(run["epochs"] for run in runs)  # the epochs that every seed has
            histories = [run["history"][:length] for run in runs]
            values = np.array([[epoch.get(key, np.nan) for epoch in one] for one in histories])
            steps = np.arange(1, length + 1)
            panel.plot(steps, values.mean(0), "o-", label=name.replace("$", r"\$"))
            panel.fill_between(steps, values.min(0), values.max(0), alpha=0.2)
        panel.set(title="validation CIDEr" if key == "cider" else key, xlabel="epoch")
        panel.locator_params(axis="x", integer=True)
    figure.legend(handles=panel.lines, loc="outside lower left", frameon=False)
    with replacing(path) as file:
        figure.savefig(file, format="png", metadata={"Software": _MARK})
