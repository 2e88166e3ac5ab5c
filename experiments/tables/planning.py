"""`tables --dry-run`: the runs that a table needs, and about how long the unfinished ones take."""

import time
from pathlib import Path

import torch
from tqdm import tqdm

import data
from experiments.tables.study import Planned
from metrics import Numbers
from support.app import listing
from support.app.comparing import Table


def _seconds_for_a_sample(run: Planned, device: torch.device) -> float:
    """From two steps of a model that is then thrown away. The first is slow, and is not timed."""
    train = run.corpus.split("train")
    corpus = run.corpus.with_train_size(min(len(train), 10_000))  # enough for a vocabulary
    model = run.method.build(run.config, corpus).to(device)
    some = train[: run.config.batch_size]
    for _ in range(2):
        started = time.perf_counter()
        with data.autocast(device):
            loss = data.loss_and_terms(model(data.one_batch(model, corpus, some)))["loss"]
        loss.backward()
        loss.item()  # which waits for the device
    return (time.perf_counter() - started) / len(some)


def plan_table(plan: dict[Path, Planned], preset: str, device: torch.device) -> Table:
    rates: Numbers = {}  # for each kind of model
    cells = []
    total = 0.0
    for folder, run in plan.items():
        history = listing.stored(folder / "history.json") or []
        seconds = 0.0
        if not data.is_finished(run.config, history):
            name = run.method.name
            rates[name] = rates.get(name) or _seconds_for_a_sample(run, device)
            samples = run.config.train_size or len(run.corpus.split("train"))
            seconds = rates[name] * samples * (run.config.epochs - len(history))
        total += seconds
        changes = vars(run.config).items() - vars(run.method.presets[preset]).items()
        flags = " ".join(f"{data.flag(name)} {value}" for name, value in sorted(changes))
        left = tqdm.format_interval(seconds) if seconds else "finished"
        cells.append([str(folder), flags, f"{len(history)} of {run.config.epochs}", left])
    note = (
        f"About {tqdm.format_interval(total)} in all, from one timed step of each kind of model. "
        "Validation adds to that, and --patience may end a run sooner."
    )
    return Table("The runs that this table needs.", ["run", "flags", "epochs", "left"], cells, note)
