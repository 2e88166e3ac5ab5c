"""Flags: a parser, and dataclasses whose fields become its flags."""

import argparse
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NoReturn

from support.base.aliases import Fields, T
from support.base.messages import UserError


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **settings)

    def add_path(self, name: str, metavar: str, help: str = "", **more: Any) -> None:
        self.add_argument(name, type=Path, metavar=metavar, help=help, **more)

    def add_switch(self, name: str, help: str) -> None:
        self.add_argument(name, action="store_true", help=help)

    def add_json(self) -> None:
        self.add_switch("--json", help="print one JSON object")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


_LARGEST = 2**31 - 1


def option(
    default: T, help: str, low: float = 1, high: float = _LARGEST, choices: Sequence[str] = ()
) -> T:
    """A dataclass field that is also a flag. A number must lie from `low` to `high`, and a text
    must be one of any `choices`."""
    return field(default=default, metadata=dict(help=help, low=low, high=high, choices=choices))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Options:
    """A dataclass of options. It refuses a value out of range, from a flag or from Python."""

    def __post_init__(self) -> None:
        for spec in fields(self):
            name = flag(spec.name)
            value = getattr(self, spec.name)
            low = spec.metadata.get("low", -math.inf)
            high = spec.metadata.get("high", _LARGEST)
            if (choices := spec.metadata.get("choices")) and value not in choices:
                raise UserError(f"{name} is {value!r}. Choose from {', '.join(choices)}.")
            if type(value) in (int, float) and not low <= value <= high:
                has_top = high < _LARGEST or value > high
                bounds = f"from {low} to {high}" if has_top else f"of {low} or more"
                kind = "a number" if math.isfinite(value) else "a finite number"
                raise UserError(f"{name} is {value}. Give {kind} {bounds}.")


def add_flags(
    parser: argparse.ArgumentParser,
    presets: Mapping[str, Options],
    title: str,
    without: Sequence[str] = (),
) -> None:
    """A flag for each field of the presets' dataclass. A flag that is not given stays None."""
    group = parser.add_argument_group(title)
    for spec in fields(next(iter(presets.values()))):
        if spec.name in without:
            continue
        values = {name: getattr(preset, spec.name) for name, preset in presets.items()}
        shown = ", ".join(f"{name} {value}" for name, value in values.items())
        if len(distinct := set(values.values())) == 1:
            shown = str(*distinct)
        settings: Fields = {"type": type(spec.default)}
        if isinstance(spec.default, bool):
            settings = {"action": argparse.BooleanOptionalAction}
        elif spec.metadata.get("choices"):
            settings["choices"] = spec.metadata["choices"]
        else:
            settings["metavar"] = {int: "N", float: "X", str: "NAME"}[type(spec.default)]
        text = f"{spec.metadata.get('help', '')} (default: {shown})"
        group.add_argument(flag(spec.name), help=text.replace("%", "%%"), **settings)


def share_out(settings: Fields, *kinds: Any) -> list[Fields]:
    """For each dataclass, the settings that are its fields."""
    names = [[spec.name for spec in fields(kind)] for kind in kinds]
    known = [name for own in names for name in own]
    if unknown := [name for name in settings if name not in known]:
        raise UserError(f"There is no setting {unknown[0]}. Choose from {', '.join(known)}.")
    return [{name: settings[name] for name in own if name in settings} for own in names]


def given(args: argparse.Namespace, *kinds: Any) -> Fields:
    """The fields of these dataclasses that the user set with a flag."""
    values = {spec.name: getattr(args, spec.name, None) for kind in kinds for spec in fields(kind)}
    return {name: value for name, value in values.items() if value is not None}
