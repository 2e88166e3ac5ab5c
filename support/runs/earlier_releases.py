"""Reading the checkpoints that earlier releases wrote."""

from pathlib import Path

from support.base.aliases import Fields
from support.runs.contract import Captioner
from support.runs.descriptions import describe_run
from support.runs.origins import Origin


def from_format_1(checkpoint: Fields, path: Path, captioner: Captioner) -> Fields:
    """Format 1 kept the copy bias in the Config. There, a no_repeat_ngram of 0 also turned off that
    bias and the rules for names."""
    decoding = checkpoint.get("decoding", {})
    decoding["copy_bias"] = checkpoint["config"].pop("copy_bias", 0.0)
    if decoding.get("no_repeat_ngram") == 0:
        decoding |= {"tidy_names": False, "copy_bias": 0.0}
    decoding = {name: decoding[name] for name in decoding.keys() & vars(captioner.decoding)}
    source = describe_run(path.parent).get("settings", {}).get("data", "")
    missing = {"source": source, "synthetic": "-demo-" in path.parent.name}
    return missing | checkpoint | {"decoding": decoding}


def origin_in(checkpoint: Fields) -> Origin:
    stored: Fields = {"held_out": ""} | checkpoint  # format 1 did not record it
    return Origin(*(stored[name] for name in Origin._fields))
