"""All that is needed to use the checkpoints of earlier releases, in formats 1 and 2."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from data import Corpus
from support.base.aliases import Fields
from support.base.digests import digest
from support.base.flags import Options
from support.base.messages import UserError
from support.runs.descriptions import describe_run
from support.runs.fingerprints import of_samples


def upgraded(checkpoint: Fields, path: Path, decoding: Options) -> Fields:
    """In format 3. Before that, a checkpoint had no fingerprints, but only hashes of its source and
    of which samples were held out. Those take their place, for `recover_fingerprints`."""
    if checkpoint["format"] == 1:
        checkpoint = _from_format_1(checkpoint, path, decoding)
    clues = {name: checkpoint.get(name, "") for name in ("data", "source", "held_out")}
    clues["train_size"] = checkpoint["config"].get("train_size", 0)
    return checkpoint | {"trained_on": clues}


def _from_format_1(checkpoint: Fields, path: Path, default: Options) -> Fields:
    """Format 1 kept the copy bias in the Config. There, a no_repeat_ngram of 0 also turned off that
    bias and the rules for names."""
    decoding = checkpoint.get("decoding", {})
    decoding["copy_bias"] = checkpoint["config"].pop("copy_bias", 0.0)
    if decoding.get("no_repeat_ngram") == 0:
        decoding |= {"tidy_names": False, "copy_bias": 0.0}
    decoding = {name: decoding[name] for name in decoding.keys() & vars(default)}
    source = describe_run(path.parent).get("settings", {}).get("data", "")
    missing = {"source": source, "synthetic": "-demo-" in path.parent.name}
    return missing | checkpoint | {"decoding": decoding}


def recover_fingerprints(clues: Fields, own: Corpus | None, corpus: Corpus) -> Tensor:
    """From the run's `own` prepared folder. If that is gone, from the `corpus` at hand, as long as
    it has the same source and is split as it was."""

    def has_the_source(one: Corpus) -> bool:
        return clues["source"] in (one.info.get("source"), one.info["digest"])

    def has_the_splits(one: Corpus) -> bool:
        if clues["held_out"]:
            return clues["held_out"] == digest(
                one.split("val").tolist(), one.split("test").tolist()
            )
        # Format 1 did not record them. A folder with no "source" is as old, and kept its own.
        return one is own or "source" not in one.info or one.info["gives_splits"]

    for one in filter(None, (own, corpus)):
        if (has_the_source(one) or (one is own and not clues["source"])) and has_the_splits(one):
            trained = of_samples(one, one.with_train_size(clues["train_size"]).split("train"))
            held_out = of_samples(one, np.append(one.split("val"), one.split("test")))
            ends = np.setdiff1d(trained[:, 2:], held_out)  # so that its own splits stay whole
            return torch.from_numpy(np.union1d(trained[:, :2], ends))
    if has_the_source(corpus):
        raise UserError(
            f"{corpus.title} is no longer split as it was for this run, which may have trained on "
            f"its test samples. Put {clues['data']} back as it was, or train with --fresh."
        )
    if clues["data"]:  # shipped weights have none
        raise UserError(
            f"{clues['data']} is gone or changed, so this run cannot tell which samples it was "
            "trained on. Put it back, or give --split all to score every sample."
        )
    return torch.zeros(0, dtype=torch.long)
