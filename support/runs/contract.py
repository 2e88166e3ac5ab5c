"""What this folder needs of a model's file. training.py, which imports it, declares the types."""

from typing import Any

Captioner = Any  # a training.Captioner
Model = Any  # a training.Model
Config = Any  # a training.Settings


def config_class(captioner: Captioner) -> type[Config]:
    return type(next(iter(captioner.presets.values())))


def count_parameters(model: Model) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
