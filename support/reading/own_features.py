"""Reading `--image-features`: the output of a user's own image encoder."""

from pathlib import Path
from typing import Any

import numpy as np

from support.base.aliases import StrPath
from support.base.messages import UserError
from support.reading.columns import Columns
from support.reading.layouts import find_tables
from support.reading.preparation import OWN_FEATURES
from support.reading.records import read_records


def read_own_features(path: StrPath, one_image: bool = False) -> np.ndarray:
    """A user's .npy file, as (records, K, C)."""
    try:
        array = np.lib.format.open_memmap(path, "r")
    except ValueError:
        raise UserError(f"{path} is no .npy file of numbers. Write it with np.save.") from None
    rows = array[None] if one_image and array.ndim < 3 else array
    if rows.ndim not in (2, 3) or not rows.size or (one_image and len(rows) > 1):
        each = "the image" if one_image else "each record"
        raise UserError(f"{path} has shape {array.shape}. Give (K, C) or (C) for {each}.")
    if rows.dtype.kind not in "fiu" or not -65504 <= rows.min() <= rows.max() <= 65504:
        raise UserError(f"{path} has values that are no finite float16. Fix or rescale them.")
    return rows.reshape(len(rows), -1, rows.shape[-1])


def describe_own_features(parts: Any, features: np.ndarray) -> None:
    """Name these features in `parts`. Nothing tells two encoders of one shape apart."""
    _, K, C = features.shape
    parts.update({"resnet": OWN_FEATURES, "resnet_id": f"{K} x {C}", "image_dim": C})


def check_own_features(source: Path, path: str, columns: Columns) -> None:
    if len(find_tables(source)) > 1:
        raise UserError(
            f"{source} has several tables, so the order of {path}'s rows is unclear. "
            "Join them into one table with a 'split' column, in that order."
        )
    records = sum(1 for _ in read_records(source, columns=columns))
    if (rows := len(read_own_features(path))) != records:
        raise UserError(f"{path} has {rows:,} rows. Give one for each of the {records:,} records.")
