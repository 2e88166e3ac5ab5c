"""Checkpoints: whole or absent, checked when read, and never executed. See docs/runs.md."""

import os
import zipfile
from pathlib import Path
from typing import Any

import torch

from data import FORMAT, Checkpoint, Parts
from metrics import StrPath, UserError, keep_old_names
from support.corpus.prepared import OWN_FEATURES
from support.files import replacing

RUNS = Path("runs")
_KEYS = {"model", "config", "fitted", "parts", "data", "weights", "optimizer", "progress"}
Config = Any  # a model file's own dataclass


def save(path: Path, checkpoint: Checkpoint) -> None:
    with replacing(path) as file:
        torch.save({"format": FORMAT, **checkpoint}, file)


def read(path: Path, model: str) -> Checkpoint:
    """A checkpoint on the CPU, wherever it was written. `model` is the kind it must be."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load itself would take flipped bits for weights
                raise ValueError
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = checkpoint["format"]
        if version == FORMAT and not set(checkpoint) >= _KEYS:
            raise ValueError
    except (PermissionError, MemoryError):
        raise
    except Exception:  # a damaged file can fail in any of the ways that unpickling can
        other = path.with_name("best.pt" if path.name == "last.pt" else "last.pt")
        cure = f"Delete it to use {other.name}" if other.exists() else "Copy it again"
        raise UserError(f"{path} is damaged, or is no checkpoint of ours. {cure}.") from None
    if version != FORMAT:
        raise UserError(
            f"{path} has format version {version}, and this code reads {FORMAT}. Update the code."
        )
    if checkpoint["model"] != model:
        theirs = checkpoint["model"]
        raise UserError(f"{path} is a {theirs} checkpoint, not {model}. Use that model's command.")
    return checkpoint


def remember_latest(run: Path, model: str) -> None:
    """Note which run `eval` and `caption` default to. Runs below here stay movable with it."""
    run = run.resolve()
    here = Path.cwd().resolve()
    name = run.relative_to(here) if run.is_relative_to(here) else run
    if os.access(RUNS if RUNS.exists() else ".", os.W_OK):
        with replacing(RUNS / f"latest-{model}.txt") as file:
            file.write(os.fsencode(name))


def find(run: StrPath | None, model: str, shipped: Path | None = None) -> Path:
    """The checkpoint to use, given one, or a run folder, or nothing for the latest run.
    Where there is no run, any weights that are `shipped` with the model serve."""
    if run is None:
        latest = RUNS / f"latest-{model}.txt"
        if shipped and not latest.exists():
            return shipped
        if not latest.exists():
            raise UserError(
                f"There is no {model} run in {RUNS.resolve()}. Train one, or give --run."
            )
        run = os.fsdecode(latest.read_bytes())
    for path in (Path(run), Path(run) / "best.pt", Path(run) / "last.pt"):
        if path.is_file():
            return path
    raise UserError(f"{run} holds no checkpoint. Give --run a folder that `train` wrote.")


def _encoder(parts: Parts) -> str:
    if parts["resnet"] == OWN_FEATURES:
        return f"{OWN_FEATURES} of shape {parts['resnet_id']}"
    return f"{parts['resnet']} at {parts['image_size']} pixels ({parts['image_dim']} channels)"


def check_parts(trained: Parts, found: Parts, data: str, images: bool, vectors: bool) -> None:
    """Refuse features or word vectors that are not the ones a model was trained on."""
    if images and not found["resnet"]:
        raise UserError(f"The model was trained with images, and {data} has none. Give it some.")
    if images and any(
        trained[key] != found[key] for key in ("resnet_id", "image_size", "image_dim")
    ):
        raise UserError(
            f"The model was trained on features from {_encoder(trained)}, and {data} has those of "
            f"{_encoder(found)}. Use the model's --resnet and --image-size, or {OWN_FEATURES}."
        )
    if vectors and trained["vectors_id"] != found["vectors_id"]:
        ours, theirs = (
            f"{p['vectors'] or p['spacy']} ({p['vectors_id'][:6]})" for p in (trained, found)
        )
        raise UserError(
            f"The model was trained on the word vectors of {ours}, and {data} has those of "
            f"{theirs}. Use the model's --spacy or --vectors."
        )


keep_old_names(__name__)
