"""The `runs` command: runs side by side, with the settings that tell them apart."""

import json
import os
from pathlib import Path
from typing import Any

from metrics import Fields, UserError
from support.training import curves, folders
from support.training.checkpoints import RUNS


def stored(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}  # the run has not got so far


def _summary(folder: Path, defaults: Fields) -> Fields:
    if not (folder / "run.json").is_file():
        raise UserError(f"{folder} is no run folder. Name ones that `train` wrote.")
    about = folders.describe(folder)
    digests = {name: value[:6] for name, value in about.get("digests", {}).items()}
    history = stored(folder / "history.json") or []
    return {
        "run": str(folder),
        "settings": defaults | {"model": about["model"]} | about["settings"] | digests,
        "epochs": len(history),
        "val_cider": max((epoch["cider"] for epoch in history), default=None),
        "test": stored(folder / "results.json").get("scores"),
        "history": history,
    }


def summaries(model: str, chosen: list[Path], defaults: Fields) -> list[Fields]:
    """The `chosen` runs, or all of this model's, oldest first. A run that does not record one of
    the `defaults` had that value."""
    found = [path.parent for path in sorted(RUNS.glob("*/run.json"), key=os.path.getmtime)]
    runs = [_summary(folder, defaults) for folder in chosen or found]
    runs = [run for run in runs if chosen or run["settings"]["model"] == model]
    if not runs:
        raise UserError(f"There is no {model} run in {RUNS.resolve()}. Train one, or name some.")
    return runs


def keep_differences(runs: list[Fields]) -> None:
    """Leave out of each run's settings those that all runs share."""
    shared = set.intersection(*(set(run["settings"].items()) for run in runs))
    for run in runs:
        run["settings"] = dict(item for item in run["settings"].items() if item not in shared)


def compare(
    model: str, chosen: list[Path], plot: Path | None, defaults: Fields | None = None
) -> list[Fields]:
    runs = summaries(model, chosen, defaults or {})
    keep_differences(runs)
    if plot:
        histories = {f"{run['run']}  {_settings(run)}": run["history"] for run in runs}
        curves.write_plot(plot, curves.overlay(histories))
    return runs


def _settings(run: Fields) -> str:
    return " ".join(f"{name}={value}" for name, value in run["settings"].items())


def as_text(runs: list[Fields]) -> str:
    width = max(len(run["run"]) for run in runs)
    lines = [f"{'run':<{width}}  epochs  val CIDEr  test CIDEr  test recall  differs in"]
    for run in runs:
        test = run["test"] or {}
        scores = run["val_cider"], test.get("cider"), test.get("ne_recall")
        val, cider, recall = ("-" if score is None else f"{score:.1f}" for score in scores)
        cells = f"{run['run']:<{width}}{run['epochs']:>8}{val:>11}{cider:>12}{recall:>13}"
        lines.append(f"{cells}  {_settings(run)}".rstrip())
    return "\n".join(lines)
