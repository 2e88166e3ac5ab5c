"""From a preset and flags to the settings that a command works with."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from data import Corpus
from support.base.aliases import Fields, StrPath
from support.base.devices import pick_device
from support.base.flags import Options, option, share_out
from support.base.messages import UserError, say
from support.reading.preparation import Preparation
from support.runs.checkpoints import last_checkpoint, origin_in, stored_config
from support.runs.contract import Captioner, Config, config_class
from support.runs.corpora import own_folder, own_parts, without_features
from support.runs.descriptions import describe_run
from support.runs.second_stage import describe_init


@dataclass(frozen=True)
class Execution(Options):
    """How the work is carried out. A run can be resumed with any of these changed."""

    device: str = option("auto", "cpu, cuda, cuda:N or mps; auto takes the best there is")
    workers: int = option(-1, "DataLoader processes; -1 suits the machine", low=-1, high=256)
    compile: bool = option(False, "run the model through torch.compile")
    checkpoint_every: float = option(300.0, "seconds between checkpoints within an epoch", low=0)


class Job(NamedTuple):
    """What one `train` command asks for."""

    captioner: Captioner
    config: Config
    decoding: Options
    execution: Execution
    device: torch.device
    source: Any  # a raw source, a prepared folder, a Corpus, or None for the demo
    preparation: Fields  # the keywords for data.prepare
    features: str  # auto, cached or live
    vectors: StrPath | None
    out: StrPath | None
    init: Fields  # the run to start from, if any, as `describe_init` gives it
    fresh: bool
    resume: bool
    latest: bool  # whether `eval` and `caption` should default to this run
    is_large: bool  # whether the preset is meant for a GPU


def read_job(
    captioner: Captioner,
    source: StrPath | Corpus | None = None,
    *,
    preset: str | None = None,
    out: StrPath | None = None,
    init: StrPath | None = None,
    fresh: bool = False,
    resume: bool = False,
    vectors: StrPath | None = None,
    decoding: str | None = None,
    latest: bool = True,
    **settings: Any,
) -> Job:
    """The `settings` are fields of the Config, the Decoding, Execution and Preparation."""
    kinds = config_class(captioner), captioner.decoding, Execution, Preparation
    changes, how, hardware, preparation = share_out(settings, *kinds)
    if preset and preset not in captioner.presets:
        raise UserError(f"There is no preset {preset}. Give {' or '.join(captioner.presets)}.")
    if fresh and resume:
        raise UserError("--fresh starts again, and --resume continues. Give only one of them.")
    folder = Path(out).resolve() if out else None
    earlier = start = describe_init(captioner, Path(init).resolve(), folder) if init else {}
    if resume and folder:  # a preset or the demo may have changed too, so take the run's own
        earlier = last_checkpoint(captioner, folder, needed=True)
        start = start or describe_run(folder).get("init", {})
        preset = None
        say(f"{out} resumes with its own settings, in place of a preset's.")
    if earlier and not preset:
        config = stored_config(captioner, earlier, Path(init or out or ""))
    else:
        preset = preset or ("paper" if source else "demo")
        config = captioner.presets[preset]
    is_large = preset == "paper" and config != captioner.presets.get("small", config)
    if earlier:
        origin = origin_in(earlier)
        source = source or (origin.folder if origin.synthetic else own_folder(origin))
        vectors = vectors or origin.parts["vectors"]
        preparation = own_parts(origin.parts, source) | preparation
    config = replace(config, **changes)
    execution = Execution(**hardware)
    return Job(
        captioner=captioner,
        config=config,
        decoding=decoding_for(captioner, earlier.get("decoding", {}), decoding, **how),
        execution=execution,
        device=pick_device(execution.device),
        source=source,
        preparation=without_features(source, preparation, config.image),
        features=preparation.get("features", "auto"),
        vectors=vectors,
        out=out,
        init=start,
        fresh=fresh,
        resume=resume,
        latest=latest,
        is_large=is_large,
    )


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
    return asdict(config_class(captioner)()) | asdict(captioner.decoding) | {"init": ""}
