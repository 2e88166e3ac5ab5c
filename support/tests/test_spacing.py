"""Tokens are joined as they were written."""

import gzip
import json

import pytest

import data
from support.reading.cleaning import clean
from support.tests.helpers import (
    in_scratch_folder,  # noqa: F401
    real_data,
)


def round_trips(captions):
    lexicon, texts = data.annotate(captions)
    spelt = [data.detokenize([lexicon[word] for word in text["word"]]) for text in texts]
    return [one == other for one, other in zip(spelt, captions, strict=True)]


def test_detokenising_gives_back_what_was_written():
    captions = [
        "A £2.5m pier opens at 7pm, in the style of the ’60s.",
        "It rained - and the girls' team cannot play.",
        "“We’d go,” she said of the 'hit-and-run' (above).",
        "The pier — once a ruin — opens.",
        "The pier – once a ruin – opens -- at last.",
        "It cost A$5m, C$20, NZ$3m, HK$40 or ¥900, and rose 40cm.",
        "It was 41°C, with a 360° view, and then 30°F.",
        "Vitamin C and 5 Fs in Group A cost $2.",
    ]
    assert round_trips(captions) == [True] * len(captions)


@pytest.mark.slow
def test_detokenising_gives_back_99_percent_of_real_captions():
    with gzip.open(real_data("guardian/news.jsonl.gz")) as file:
        captions = [" ".join(clean(json.loads(line)["caption"]).split()) for line in file]
    assert sum(round_trips(captions)) >= 0.99 * len(captions)
