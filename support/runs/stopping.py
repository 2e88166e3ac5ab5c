"""When a run has finished."""

from dataclasses import replace

import numpy as np

from data import Corpus
from support.base.aliases import Numbers
from support.runs.contract import Config


def is_finished(config: Config, history: list[Numbers]) -> bool:
    """After `epochs` epochs, or after `patience` epochs in a row with no better CIDEr."""
    scores = [epoch["cider"] for epoch in history]
    waited = len(scores) - 1 - int(np.argmax(scores)) if scores else 0
    return len(scores) >= config.epochs or 0 < config.patience <= waited


def stopping_rule(config: Config, corpus: Corpus) -> Config:
    """With fewer than two validation samples CIDEr is always 0, so patience would mean nothing."""
    return config if len(corpus.split("val")) > 1 else replace(config, patience=0)


def went_too_far(history: list[Numbers], config: Config) -> bool:
    """Whether a run has trained for longer than this config allows."""
    return any(is_finished(config, history[:done]) for done in range(len(history)))
