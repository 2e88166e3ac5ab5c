"""The parts of the benchmark that time whole commands, each in a process of its own."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import data
import goodnews
import visualnews
from experiments.bench import generated
from metrics import Fields, UserError
from support.corpus import demo
from support.training import devices

WORDS = 35_000
Figures = Fields


def _watch(
    arguments: Sequence[object], folder: Path, until: Path | None = None, env: Any = None
) -> tuple[float, float | None]:
    """Run a top-level module to its end, or `until` a file appears. Returns the seconds, and on
    Linux the most gigabytes that the process or a worker held, mapped files aside."""
    command = [sys.executable, *map(str, arguments)]
    started = time.perf_counter()
    most = 0
    with open(folder / "log.txt", "wb") as log:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
        while process.poll() is None and not (until and until.exists()):
            time.sleep(0.1)
            try:
                children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
                for pid in [process.pid, *children.split()]:
                    status = Path(f"/proc/{pid}/status").read_text()
                    most = max(most, int(status.split("RssAnon:")[1].split()[0]))
            except (OSError, IndexError):
                pass  # not Linux, or the process has just ended
        if process.poll():
            raise UserError(
                f"{' '.join(command)} failed: {(folder / 'log.txt').read_text()[-300:]}"
            )
        process.kill()
        process.wait()
    return time.perf_counter() - started, most * 1024 / 1e9 if most else None


def time_prepare(folder: Path, device: torch.device) -> Figures:
    """The whole command on the demo's short articles and ResNet-18, at two sizes."""
    figures: Figures = {}
    for size in (500, 5000):
        demo.write_demo(folder / f"demo{size}", size)
        how = ["--resnet", "resnet18", "--image-size", demo.PICTURE, "--device", device]
        taken, memory = _watch(
            [data.__file__, "prepare", f"demo{size}", "--out", f"out{size}", *how], folder
        )
        figures |= {f"prepare_{size}_seconds": taken, f"prepare_{size}_gigabytes": memory}
    ratio = figures["prepare_5000_seconds"] / figures["prepare_500_seconds"]
    return figures | {"prepare_time_ratio": ratio}


def time_scale(folder: Path, device: torch.device) -> Figures:
    """From the command to the first step's checkpoint, for the paper preset on text alone."""
    figures: Figures = {}
    for size in (46_600, 466_000):
        corpus = generated.write_corpus(folder / f"text{size}", size, words=500_000)
        for paper in (goodnews, visualnews):
            name = f"{paper.__name__}_{size}"
            how = ["--data", corpus.folder, "--out", name, "--checkpoint-every", 0]
            command = [paper.__file__, "train", *how, "--max-words", WORDS, "--device", device]
            taken, memory = _watch(command, folder, until=folder / name / "last.pt")
            figures |= {f"{name}_start_seconds": taken, f"{name}_gigabytes": memory}
    return figures


def time_threads(folder: Path) -> Figures:
    """The demo's second epoch on an idle machine, and with other programs on half of the cores."""
    folder.mkdir()
    unset = {name: value for name, value in os.environ.items() if "OMP_" not in name}

    def epoch(**settings: str) -> float:
        command = [goodnews.__file__, "train", "--device", "cpu", "--out", "run", "--fresh"]
        _watch([*command, "--epochs", 2], folder, env=unset | settings)
        return json.loads((folder / "run" / "history.json").read_bytes())[-1]["seconds"]

    figures = {
        "demo_epoch_seconds": epoch(),
        "demo_epoch_seconds_one_thread": epoch(OMP_NUM_THREADS="1"),
        "demo_epoch_seconds_spinning": epoch(OMP_WAIT_POLICY="ACTIVE"),
    }
    loop = [sys.executable, "-c", "while True: pass"]
    others = [subprocess.Popen(loop) for _ in range(max(1, devices.cores() // 2))]
    try:
        return figures | {"demo_epoch_seconds_busy": epoch()}
    finally:
        for process in others:
            process.kill()
            process.wait()
