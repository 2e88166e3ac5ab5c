"""`runs --compare`: runs that differ only by seed, pooled, and each group against the first."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from data import Caption, flag
from metrics import SCORE_NAMES, Fields, UserError, json_lines, printable, say
from support.app import listing
from support.app.resampling import Sheet, score_sheet, scorer
from support.training import curves

RESAMPLES = 1000
HEADINGS = SCORE_NAMES | {
    "ne_precision": "precision",
    "ne_recall": "recall",
    "ne_partial_precision": "partial precision",
    "ne_partial_recall": "partial recall",
    "spice_spacy": "spice_spacy",
    "gain": "CIDEr gain",
}
_SHOWN = "bleu4", "rouge_l", "cider", "ne_precision", "ne_recall"
Group = Fields  # see docs/runs.md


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


def _scored(runs: list[Fields]) -> list[Fields]:
    """Those that have test scores, with the settings that only a checkpoint has."""
    for run in runs:
        if not run["test"]:
            say(f"{run['run']} is left out: its `train` command has not yet scored it.")
            continue
        path = max(Path(run["run"]).glob("*.pt"))  # last.pt, if it is there
        checkpoint = torch.load(path, "cpu", weights_only=True, mmap=True)
        run["settings"] |= {name: checkpoint["config"][name] for name in ("epochs", "patience")}
        run["spacy"] = checkpoint["parts"]["spacy"] if "ne_recall" in run["test"] else None
    if not (scored := [run for run in runs if run["test"]]):
        raise UserError("No run has test scores to compare. Let a `train` command finish.")
    return scored


def _grouped(runs: list[Fields]) -> dict[str, list[Fields]]:
    """By the model, if there are several, and the flags that set each of its groups apart. A seed
    that comes twice is not counted twice."""
    for run in runs:
        run |= {key: run["settings"].pop(key) for key in ("model", "seed")}
    models = {run["model"] for run in runs}
    for model in models:
        listing.keep_differences([run for run in runs if run["model"] == model])
    groups: dict[str, dict[int, Fields]] = {}
    for run in runs:
        flags = [f"{k} {v}" if "." in k else f"{flag(k)} {v}" for k, v in run["settings"].items()]
        name = " ".join([run["model"], *flags] if len(models) > 1 else flags) or "all"
        while run["seed"] in groups.get(name, ()):
            name += ", again"
        groups.setdefault(name, {})[run["seed"]] = run
    return {name: list(group.values()) for name, group in groups.items()}


def _sheet(run: Fields) -> Sheet:
    rows = json_lines(Path(run["run"], "test.jsonl"))
    captions = [Caption(row["generation"], "", [], row["caption"]) for _, row in rows]
    return score_sheet(captions, run["spacy"])


def _resampled(sheets: list[Sheet]) -> dict[str, np.ndarray]:
    """Each score's mean over the runs, on each bootstrap resample of the test samples. The
    resamples are the same for every group, which pairs their differences."""
    count = len(sheets[0]["references"])
    resamples = np.random.default_rng(0).integers(count, size=(RESAMPLES, count))
    runs = [list(map(scorer(sheet, cased=False), resamples)) for sheet in sheets]
    return {key: np.mean([[one[key] for one in run] for run in runs], 0) for key in runs[0][0]}


def compare_groups(runs: list[Fields], plot: Path | None) -> list[Group]:
    groups: list[Group] = []
    histories = {}
    first = None
    for name, members in _grouped(_scored(runs)).items():
        keys = [key for key in HEADINGS if all(key in run["test"] for run in members)]
        sheets = [_sheet(run) for run in members]
        references = sheets[0]["references"]
        draws = _resampled(sheets)
        scores = {}
        for key in keys:
            values = [run["test"][key] for run in members]
            deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
            scores[key] = {"mean": float(np.mean(values)), "std": deviation}
            if key in draws:
                scores[key]["standard_error"] = float(draws[key].std(ddof=1))
            if first and references == first[0] and key in first[1].keys() & draws.keys():
                low, high = np.percentile(draws[key] - first[1][key], [2.5, 97.5]).tolist()
                difference = scores[key]["mean"] - groups[0]["scores"][key]["mean"]
                scores[key] |= {"difference": difference, "low": low, "high": high}
        first = first or (references, draws)
        groups.append({"name": name, "runs": [run["run"] for run in members], "scores": scores})
        histories[f"{name}: the mean over seeds"] = [
            {key: float(np.mean([e[key] for e in epochs if key in e])) for key in epochs[0]}
            for epochs in zip(*(run["history"] for run in members), strict=False)
        ]
    if plot:
        curves.write_plot(plot, curves.overlay(histories))
    return groups


def as_markdown(groups: list[Group]) -> str:
    def table(title: str, some: list[Group], cell: Any, note: str = "") -> str:
        header = ["", "seeds", *(HEADINGS[key] for key in _SHOWN)]
        rows = [
            [group["name"], len(group["runs"])]
            + [cell(**group["scores"][key]) if key in group["scores"] else "" for key in _SHOWN]
            for group in some
        ]
        return str(Table(title, header, rows, note))

    def spread(mean: float, std: float | None, **_: float) -> str:
        return f"{mean:.1f}" if std is None else f"{mean:.1f} ± {std:.1f}"

    def interval(
        difference: float | None = None, low: float = 0, high: float = 0, **_: float
    ) -> str:
        return "" if difference is None else f"{difference:+.1f} [{low:+.1f}, {high:+.1f}]"

    scores = table("Test scores: the mean ± standard deviation over seeds.", groups, spread)
    title = "Each group less the first, with a 95% paired bootstrap interval over the test samples."
    note = (
        "An interval that has 0 in it does not show a difference. It leaves out what other seeds "
        "would change, so read it beside the ± above. A group with other test captions has none."
    )
    return f"{scores}\n\n{table(title, groups[1:], interval, note)}" if groups[1:] else scores


def as_csv(groups: list[Group]) -> str:
    text = io.StringIO()
    columns = "group seeds score mean std standard_error difference low high".split()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    for group in groups:
        name = group["name"].removeprefix("--")  # or a spreadsheet takes it for a formula
        for key, score in group["scores"].items():
            writer.writerow({"group": name, "seeds": len(group["runs"]), "score": key} | score)
    return text.getvalue().rstrip()
