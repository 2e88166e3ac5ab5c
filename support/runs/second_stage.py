"""`train --init RUN`: a new run that starts from another's best weights."""

import os
from dataclasses import asdict, replace
from pathlib import Path

from data import Corpus
from support.base.aliases import Fields
from support.base.digests import file_digest
from support.base.flags import flag
from support.base.messages import UserError, say
from support.runs import checkpoints
from support.runs.checkpoints import RUNS, find_checkpoint, read_checkpoint
from support.runs.contract import Captioner, Config, Model
from support.runs.descriptions import describe_run


def describe_init(captioner: Captioner, init: Path, out: Path | None) -> Fields:
    """What the new run's run.json keeps of RUN, so that it resumes when RUN is gone."""
    if out and (out.is_relative_to(init) or init.is_relative_to(out)):
        raise UserError(f"--out {out} would write to --init {init}. Choose another --out.")
    if not init.exists():
        for folder in [out] if out else sorted(RUNS.glob("*"), key=os.path.getmtime)[::-1]:
            if (kept := describe_run(folder).get("init")) and kept["path"] == str(init):
                return dict(kept)
    path = find_checkpoint(init, captioner)
    checkpoint = read_checkpoint(path, captioner)
    kept = {name: checkpoint[name] for name in ("config", "decoding", "data", "parts", "synthetic")}
    return kept | {"trained_on": None, "path": str(init), "digest": file_digest(path)}


def initial_model(captioner: Captioner, init: Path, config: Config, corpus: Corpus) -> Model:
    """RUN's weights and `fitted`, with the new run's Config."""
    path = find_checkpoint(init, captioner)
    checkpoint = read_checkpoint(path, captioner)
    before = checkpoints.stored_config(captioner, checkpoint, path)

    def shapes(some: Config) -> set[tuple[str, tuple[int, ...]]]:
        weights = captioner.restore(some, checkpoint["fitted"]).state_dict()
        return {(name, weight.shape) for name, weight in weights.items()}

    def changes_a_weight(name: str) -> bool:
        changed = replace(before, **{name: getattr(config, name)})
        return name in captioner.init_keeps or not shapes(before) <= shapes(changed)

    with checkpoints.fitting_the_code(path):
        for name, was in asdict(before).items():
            if (now := getattr(config, name)) != was and changes_a_weight(name):
                raise UserError(f"{flag(name)} {now} does not fit {init}'s weights. Give {was}.")
        model = captioner.restore(config, checkpoint["fitted"])
        added, removed = model.load_state_dict(checkpoint["weights"], strict=False)
    had_images = bool(before.image and checkpoint["parts"]["resnet"])
    if had_images != bool(config.image and corpus.parts["resnet"]):
        cure = "Give --data with images, and no --no-image" if had_images else "Give --no-image"
        raise UserError(f"Only one of {init} and this run has images. {cure}.")
    for names, fate in ((added, "are new, and start fresh"), (removed, "are not in the model")):
        if names:
            more = f" and {len(names) - 10} more" * (len(names) > 10)
            say(f"These weights {fate}: {', '.join(names[:10])}{more}")
    model.origin = checkpoints.origin_in(checkpoint)
    return model
