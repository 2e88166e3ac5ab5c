"""Writing, finding and reading checkpoints, which docs/runs.md describes."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import torch

from support.base.aliases import Fields, StrPath
from support.base.files import replacing
from support.base.flags import Options
from support.base.messages import UserError
from support.runs.contract import Captioner, Config, Model, config_class
from support.runs.earlier_releases import upgraded
from support.runs.origins import Origin, origin_of

FORMAT = 3
RUNS = Path("runs")


def as_checkpoint(name: str, model: Model, decoding: Options) -> Fields:
    """All of a checkpoint but the state of its training."""
    return origin_of(model)._asdict() | {
        "format": FORMAT,
        "model": name,
        "config": asdict(model.config),
        "decoding": asdict(decoding),
        "fitted": model.fitted._asdict(),
        "weights": model.state_dict(),
        "optimizer": {},
        "progress": {},
    }


def save_checkpoint(path: Path, checkpoint: Fields) -> None:
    with replacing(path) as file:
        torch.save(checkpoint, file)


def read_checkpoint(path: Path, captioner: Captioner) -> Fields:
    """A checkpoint of this model on the CPU, wherever it was written. No code in it is run."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load itself would take flipped bits for weights
                raise ValueError
        checkpoint: Fields = torch.load(path, map_location="cpu", weights_only=True)
        version = checkpoint["format"]
        needed = {"model", "config", "fitted", "parts", "data", "weights", "optimizer", "progress"}
        if version <= FORMAT and not needed <= set(checkpoint):
            raise ValueError
    except (PermissionError, MemoryError):
        raise
    except Exception:  # a damaged file can fail in any of the ways that unpickling can
        other = path.with_name("best.pt" if path.name == "last.pt" else "last.pt")
        cure = f"Delete it to use {other.name}" if other.exists() else "Copy it again"
        raise UserError(f"{path} is damaged, or is no checkpoint of ours. {cure}.") from None
    if version > FORMAT:
        raise UserError(f"{path} has format version {version}, past our {FORMAT}. Update the code.")
    if (theirs := checkpoint["model"]) != captioner.name:
        raise UserError(f"{path} is a {theirs} checkpoint, not {captioner.name}. Use its command.")
    return checkpoint if version == FORMAT else upgraded(checkpoint, path, captioner.decoding)


def find_checkpoint(run: StrPath | None, captioner: Captioner) -> Path:
    """The checkpoint to use, given one, or a run folder, or nothing for the latest run."""
    if run is None:
        latest = RUNS / f"latest-{captioner.name}.txt"
        if captioner.shipped and not latest.exists():
            return captioner.shipped
        if not latest.exists():
            place = RUNS.resolve()
            raise UserError(f"There is no {captioner.name} run in {place}. Train, or give --run.")
        run = os.fsdecode(latest.read_bytes())
    for path in (Path(run), Path(run, "best.pt"), Path(run, "last.pt")):
        if path.is_file():
            return path
    raise UserError(f"{run} holds no checkpoint. Name a folder that `train` wrote.")


@contextmanager
def fitting_the_code(path: Path) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError) as error:  # weights or settings that the code no longer has
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"{path} does not fit the code ({cause}). Use the code that trained it, or --fresh."
        ) from None


def stored_config(captioner: Captioner, checkpoint: Fields, path: Path) -> Config:
    with fitting_the_code(path):
        return config_class(captioner)(**checkpoint["config"])


def restore_model(captioner: Captioner, checkpoint: Fields, path: Path) -> Model:
    config = stored_config(captioner, checkpoint, path)
    with fitting_the_code(path):
        model = captioner.restore(config, checkpoint["fitted"])
        model.load_state_dict(checkpoint["weights"])
    model.origin = origin_in(checkpoint)
    return model


def origin_in(checkpoint: Fields) -> Origin:
    return Origin(*(checkpoint[name] for name in Origin._fields))


def last_checkpoint(captioner: Captioner, folder: Path, needed: bool) -> Fields:
    for path in (folder / "last.pt", folder / "best.pt"):
        if path.is_file():
            return read_checkpoint(path, captioner)
    if needed:
        raise UserError(f"{folder} holds no run to resume. Check --out, or drop --resume.")
    return {}
