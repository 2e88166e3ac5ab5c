"""What a model was trained from."""

from pathlib import Path
from typing import NamedTuple

from data import Corpus, Parts
from support.base.aliases import Fields
from support.base.digests import digest
from support.reading.stored import is_prepared
from support.runs.contract import Model


class Origin(NamedTuple):
    """What a model was trained from. A checkpoint stores each field under its name."""

    parts: Parts  # another corpus must be prepared with the same ones
    data: str  # the prepared folder, if any
    source: str  # a hash of that folder's raw source
    held_out: str  # a hash of which samples were for validation and test
    synthetic: bool
    decoding: Fields  # the fields of the Decoding that it was validated with

    @property
    def folder(self) -> Path | None:
        """The prepared folder, if it is still there."""
        return Path(self.data) if self.data and is_prepared(Path(self.data)) else None


def made_from(model: Model, corpus: Corpus) -> Model:
    """Note a new model's Origin, so that it can caption without a checkpoint."""
    model.origin = Origin(
        parts=corpus.parts,
        data=str(corpus.folder or ""),
        source=corpus.info.get("source") or corpus.info.get("digest", ""),
        held_out=held_out_digest(corpus),
        synthetic=corpus.info["synthetic"],
        decoding={},
    )
    return model


def held_out_digest(corpus: Corpus) -> str:
    return digest(corpus.split("val").tolist(), corpus.split("test").tolist())


def origin_of(model: Model) -> Origin:
    origin: Origin = model.origin
    return origin
