"""What a model was trained from."""

from pathlib import Path
from typing import Any, NamedTuple, cast

from torch import Tensor

import data
from data import Corpus, Parts
from support.base.aliases import Fields
from support.reading.stored import is_prepared
from support.runs.contract import Model
from support.runs.earlier_releases import recover_fingerprints
from support.runs.fingerprints import of_training_split


class Origin(NamedTuple):
    """What a model was trained from. A checkpoint stores each field under its name."""

    parts: Parts  # another corpus must be prepared with the same ones
    data: str  # the prepared folder, if any
    synthetic: bool
    decoding: Fields  # the fields of the Decoding that it was validated with
    trained_on: Any  # its training samples' fingerprints, which `trained_on` below gives

    @property
    def folder(self) -> Path | None:
        """The prepared folder, if it is still there."""
        return Path(self.data) if self.data and is_prepared(Path(self.data)) else None


def made_from(model: Model, corpus: Corpus) -> Model:
    """Note a model's Origin, so that it can caption without a checkpoint."""
    model.origin = Origin(
        parts=corpus.parts,
        data=str(corpus.folder or ""),
        synthetic=corpus.info["synthetic"],
        decoding={},
        trained_on=of_training_split(corpus),
    )
    return model


def origin_of(model: Model) -> Origin:
    return cast(Origin, model.origin)


def trained_on(model: Model, corpus: Corpus) -> Tensor:
    """The fingerprints of the samples that a model was trained on, to be looked for in a corpus."""
    origin = origin_of(model)
    if isinstance(origin.trained_on, Tensor):
        return origin.trained_on
    own = data.open_prepared(origin.folder) if origin.folder else None
    return recover_fingerprints(origin.trained_on, own, corpus)
