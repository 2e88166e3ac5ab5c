"""A frozen RoBERTa and its BPE tokens, from the optional `transformers`, and a cache of outputs."""

import shutil
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import data
from data import pad
from experiments import hub
from support.base.digests import digest
from support.base.files import cache_folder, replacing
from support.base.messages import UserError, progress, say

BOS, PAD, EOS, UNK = range(4)  # RoBERTa's own, which are not data.py's


@cache
def _network(name: str) -> Any:
    return hub.network("AutoModel", name, add_pooling_layer=False)


def check(name: str, length: int) -> None:
    """Refuse, before any training, a model that is damaged or cannot read so many BPE tokens."""
    if length > (positions := hub.sizes(name).max_position_embeddings - 2):
        raise UserError(f"{name} reads {positions} BPE tokens at most. Lower --article-length.")
    _network(name)


def shape(name: str) -> tuple[int, int]:
    """How many outputs a token has, its embedding among them, and their width."""
    config = hub.sizes(name)
    return config.num_hidden_layers + 1, config.hidden_size


def encode(name: str, text: str, length: int) -> np.ndarray:
    """BOS, the text's BPE tokens and EOS: `length` ids at most."""
    ids = hub.tokeniser(name).encode(text[: 50 * length], add_special_tokens=False)
    return np.array([BOS, *ids[: length - 2], EOS])


def embeddings(name: str) -> Tensor:
    """Its vector for each BPE token, before any layer: (V, D)."""
    return _network(name).get_input_embeddings().weight.cpu()


@torch.no_grad()
def outputs(name: str, ids: Tensor, mask: Tensor) -> Tensor:
    """Of every layer, for ids (B, S): (B, S, L, D), in float16 as the cached ones are."""
    network = _network(name).to(ids.device)
    with data.autocast(ids.device, frozen=True):
        result = network(ids.masked_fill(~mask, PAD), mask.long(), output_hidden_states=True)
    return torch.stack(result.hidden_states, 2).half()


def mask(texts: Sequence[np.ndarray]) -> Tensor:
    """True where `data.pad(texts)` has a text's own ids."""
    return pad([np.ones(len(ids)) for ids in texts]) > 0


def _place(name: str, ids: np.ndarray) -> Path:
    key = digest(name, ids.tolist())
    return cache_folder("data") / "roberta" / key[:2] / f"{key}.npy"


def cached(name: str, texts: Sequence[np.ndarray]) -> Tensor | None:
    """The `outputs` for these texts, if all are on the disk."""
    try:
        return pad([np.load(_place(name, ids), mmap_mode="r") for ids in texts])
    except (OSError, ValueError, EOFError):
        return None


def fill_cache(name: str, texts: Iterable[np.ndarray], device: torch.device) -> None:
    """Unless that would take over half of the free disk."""
    missing = {path: ids for ids in texts if not (path := _place(name, ids)).exists()}
    paths = sorted(missing, key=lambda path: len(missing[path]))
    layers, width = shape(name)
    size = 2 * layers * width * sum(map(len, missing.values()))
    folder = cache_folder("data") / "roberta"
    folder.mkdir(parents=True, exist_ok=True)
    if size > shutil.disk_usage(folder).free / 2:
        return say(f"RoBERTa will run at every step, as its outputs need {size / 1e9:,.0f} GB.")
    if paths:
        say(f"Keeping {size / 1e9:.1f} GB of RoBERTa's outputs in {folder}")
    for first in progress(range(0, len(paths), 16), "RoBERTa"):
        some = [missing[path] for path in paths[first : first + 16]]
        rows = outputs(name, pad(some).to(device), mask(some).to(device)).cpu().numpy()
        for ids, row in zip(some, rows, strict=True):
            with replacing(_place(name, ids)) as file:
                np.save(file, row[: len(ids)])
