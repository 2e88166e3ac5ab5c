"""The `runs` command: runs side by side, with the settings that tell them apart."""

import json
from pathlib import Path
from typing import Any

from data import digest
from metrics import UserError
from support.files import replacing
from support.training import curves, folders
from support.training.checkpoints import RUNS


def _stored(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}  # the run has not got so far


def _summary(folder: Path) -> dict[str, Any]:
    if not (folder / "run.json").is_file():
        raise UserError(f"{folder} is no run folder. Name ones that `train` wrote.")
    about = folders.describe(folder)
    digests = {name: digest(value)[:6] for name, value in about.get("digests", {}).items()}
    history = _stored(folder / "history.json") or []
    results = _stored(folder / "results.json")
    best = folder / "best.pt"
    current = best.exists() and results.get("checkpoint", [0, 0])[1] == best.stat().st_mtime_ns
    return {
        "run": str(folder),
        "settings": {"model": about["model"]} | about["settings"] | digests,
        "epochs": len(history),
        "val_cider": max((epoch["cider"] for epoch in history), default=None),
        "test": results["scores"] if current else None,
        "history": history,
    }


def compare(model: str, chosen: list[Path], plot: Path | None) -> list[dict[str, Any]]:
    """The `chosen` runs, or all of this model's. Settings that they all share are left out."""
    runs = [
        _summary(folder) for folder in chosen or sorted(p.parent for p in RUNS.glob("*/run.json"))
    ]
    runs = [run for run in runs if chosen or run["settings"]["model"] == model]
    if not runs:
        raise UserError(f"There is no {model} run in {RUNS.resolve()}. Train one, or name some.")
    every = [run["settings"] for run in runs]
    differing = {
        name
        for one in every
        for name in one
        if any(o.get(name, one[name]) != one[name] for o in every)
    }
    for run in runs:
        run["settings"] = {name: v for name, v in run["settings"].items() if name in differing}
    if plot:
        if plot.suffix.lower() != ".png":
            raise UserError(f"Cannot draw the curves in {plot}. Name a .png file.")
        with replacing(plot) as file:
            file.write(curves.overlay({f"{r['run']}  {_settings(r)}": r["history"] for r in runs}))
    return runs


def _settings(run: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in run["settings"].items())


def as_text(runs: list[dict[str, Any]]) -> str:
    width = max(len(run["run"]) for run in runs)
    lines = [f"{'run':<{width}}  epochs  val CIDEr  test CIDEr  test recall  differs in"]
    for run in runs:
        test = run["test"] or {}
        scores = run["val_cider"], test.get("cider"), test.get("ne_recall")
        val, cider, recall = ("-" if score is None else f"{score:.1f}" for score in scores)
        cells = f"{run['run']:<{width}}{run['epochs']:>8}{val:>11}{cider:>12}{recall:>13}"
        lines.append(f"{cells}  {_settings(run)}".rstrip())
    return "\n".join(lines)
