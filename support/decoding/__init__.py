"""What we add to the papers' greedy decoding."""

from support.decoding.beam import search
from support.decoding.names import close_holes, with_a_subject, with_full_names, without_repeats
from support.decoding.repeats import block_repeats

__all__ = [
    "block_repeats",
    "close_holes",
    "search",
    "with_a_subject",
    "with_full_names",
    "without_repeats",
]
