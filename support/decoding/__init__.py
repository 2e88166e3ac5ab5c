"""What we add to the papers' greedy decoding."""

# ruff: noqa: F401
from support.decoding.beam import beam_search
from support.decoding.names import (
    close_holes,
    with_fillable_opening,
    with_full_names,
    without_repeats,
)
from support.decoding.repeats import block_name_bigrams, block_repeats, find_name_bigrams
