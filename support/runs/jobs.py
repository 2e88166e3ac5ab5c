"""From a preset and flags to the settings that a command works with."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from support.base.aliases import Fields, StrPath
from support.base.flags import Options, option, share_out
from support.base.messages import UserError, say
from support.runs.checkpoints import fitting_the_code, last_checkpoint
from support.runs.contract import Captioner, Config, config_class
from support.runs.earlier_releases import origin_in
from support.runs.origins import Origin


@dataclass(frozen=True)
class Execution(Options):
    """How the work is carried out. A run can be resumed with any of these changed."""

    device: str = option("auto", "cpu, cuda, cuda:N or mps; auto takes the best there is")
    workers: int = option(
        -1,
        "processes that load batches; -1 suits the cores and the shared memory",
        low=-1,
        high=256,
    )
    compile: bool = option(False, "run the model through torch.compile")
    checkpoint_every: float = option(300.0, "seconds between checkpoints within an epoch", low=0)


class Job(NamedTuple):
    """What one `train` command asks for."""

    captioner: Captioner
    config: Config
    decoding: Options
    execution: Execution
    device: torch.device
    out: StrPath | None
    fresh: bool
    resume: bool
    is_large: bool  # whether the preset is meant for a GPU


def decoding_for(
    captioner: Captioner, stored: Fields, decoding: str | None = None, **changes: Any
) -> Any:
    """Start from a run's `stored` decoding, then apply `--decoding`, and then the other flags."""
    if decoding not in (None, "ours", "paper"):
        raise UserError(f"--decoding is {decoding!r}. Choose from ours, paper.")
    share_out(changes, captioner.decoding)  # which refuses an unknown name
    paper = captioner.paper_decoding
    ours = {name: getattr(captioner.decoding, name) for name in paper}
    chosen = {None: {}, "ours": ours, "paper": paper}[decoding]
    known = {name: stored[name] for name in stored.keys() & vars(captioner.decoding)}
    return replace(captioner.decoding, **known | chosen | changes)


def default_settings(captioner: Captioner) -> Fields:
    """A run that does not record one of these had this value."""
    return asdict(config_class(captioner)()) | asdict(captioner.decoding)


def stored_run(captioner: Captioner, folder: Path) -> tuple[Any, Origin]:
    checkpoint = last_checkpoint(captioner, folder, needed=True)
    say(f"{folder} goes on with its own settings, in place of a preset's.")
    with fitting_the_code(folder):
        return config_class(captioner)(**checkpoint["config"]), origin_in(checkpoint)
