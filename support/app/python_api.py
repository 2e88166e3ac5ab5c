"""`learn` and `evaluate`: the commands as Python calls, with their flags as keywords."""

from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from data import SPLITS, Captioner, Model, decoding_for
from metrics import Fields, StrPath, UserError, say
from support.app import pipeline
from support.app.pipeline import Scores
from support.corpus.prepared import OWN_FEATURES, Corpus, Preparation
from support.training import devices, folders
from support.training.runs import Execution


def _share_out(settings: Fields, *kinds: Any) -> list[Fields]:
    """For each dataclass, the settings that are its fields."""
    names = [[field.name for field in fields(kind)] for kind in kinds]
    known = [name for own in names for name in own]
    if unknown := [name for name in settings if name not in known]:
        raise UserError(f"There is no setting {unknown[0]}. Choose from {', '.join(known)}.")
    return [{name: settings[name] for name in own if name in settings} for own in names]


def point_to_a_smaller_preset(samples: int) -> str:
    """Name the one that suits a CPU and this many training samples."""
    preset = "medium" if samples >= 30_000 else "small"
    say(f"The paper preset is meant for a GPU. On a CPU, try --preset {preset}.")
    return preset


def train_run(
    captioner: Captioner,
    data: Path | None,
    preset: str | None,
    out: Path | None,
    fresh: bool,
    vectors: str,
    settings: Fields,
) -> tuple[Path, Corpus, bool]:
    """Returns the run's folder, its corpus, and whether this is torchrun's first process."""
    preset = preset or ("paper" if data else "demo")
    if preset not in captioner.presets:
        raise UserError(f"There is no preset {preset}. Choose from {', '.join(captioner.presets)}.")
    config = captioner.presets[preset]
    kinds = config, captioner.decoding, Execution, Preparation
    changes, decoding, hardware, preparation = _share_out(settings, *kinds)
    captioner = captioner._replace(decoding=replace(captioner.decoding, **decoding))
    config = replace(config, **changes)
    execution = Execution(**hardware)
    device = devices.choose_device(execution.device)
    large = preset == "paper" and captioner.presets["paper"] != captioner.presets.get("small")
    slow = large and device.type == "cpu"
    live = large and not slow
    if not config.image:
        preparation["features"] = "live"  # so that none are cached
    with devices.process_group(device):
        if devices.rank() > 0:
            devices.gather(None)  # wait while the first process prepares the data
        corpus = pipeline.open_corpus(data, preparation, execution.device, vectors, live)
        if devices.rank() == 0:
            devices.gather(None)
        if settings.get("features") == "live" and corpus.parts["resnet"] == OWN_FEATURES:
            raise UserError(f"There is no ResNet to run with {OWN_FEATURES}. Drop --features live.")
        folder = out or folders.for_digests(
            folders.default_folder(
                captioner.name, config, corpus, pipeline.decoding_changes(captioner)
            ),
            pipeline.digests(captioner, config, corpus),
        )
        hint = ""
        if slow:
            smaller = point_to_a_smaller_preset(config.train_size or len(corpus.split("train")))
            hint = f"With --preset {smaller} it is many times faster."
        pipeline.train(captioner, config, corpus, folder, execution, hint, fresh=fresh)
        return folder, corpus, devices.rank() == 0


def learn(captioner: Captioner, data: StrPath | None, settings: Fields) -> Model:
    out = settings.pop("out", None)
    folder, *_ = train_run(
        captioner,
        Path(data) if data else None,
        preset=settings.pop("preset", None),
        out=Path(out) if out else None,
        fresh=settings.pop("fresh", False),
        vectors=str(settings.pop("vectors", "")),
        settings=settings,
    )
    return pipeline.load(captioner, folder, settings.get("device", "auto"))


def evaluate(
    captioner: Captioner,
    model: Model,
    data: StrPath | None,
    split: str,
    settings: Fields,
) -> Scores:
    if split not in (*SPLITS, "all"):
        raise UserError(f"There is no split {split}. Choose from {', '.join(SPLITS)}, all.")
    shuffle_images = settings.pop("shuffle_images", False)
    cased = settings.pop("cased", False)
    if protocol := settings.pop("protocol", ""):
        captioner = captioner._replace(score=partial(captioner.score, protocol=protocol))
    changes, preparation = _share_out(settings, captioner.decoding, Preparation)
    corpus = pipeline.corpus_for(model, Path(data) if data else None, preparation, model.parts)
    decoding = decoding_for(model, captioner.decoding, changes)
    return pipeline.evaluate(captioner, model, corpus, split, decoding, shuffle_images, cased)[0]
