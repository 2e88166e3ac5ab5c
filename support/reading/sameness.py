"""The one rule for when two samples are the same, for the splits and for a run's checkpoint.

They are the same if they have the same caption, and articles that are equal or have the same
opening or ending, as a story and its update do. Only letters and digits count.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from support.base.digests import digest, letters

_END = 60  # letters in an opening or an ending
_MANY = 5  # an opening or ending that so many stories share is an outlet's boilerplate


class Marks(NamedTuple):
    """What the rule needs of a sample, without the whole of its article."""

    caption: str
    story: str  # a hash of the article
    whole: str  # and one of the caption with the article
    ends: tuple[str, str]


def marks_of(caption: str, article: str) -> Marks:
    caption, article = letters(caption), letters(article)
    ends = article[:_END], article[-_END:]
    return Marks(caption, digest(article), digest(caption, article), ends)


def fingerprints(samples: Sequence[Marks]) -> list[list[str]]:
    """For each sample, hashes of its caption with its article, its opening and its ending. Samples
    that share a hash are the same. An end that is boilerplate gives the first hash again."""
    # Versions of one story have the same captions, so we count each story by one of its captions.
    caption_of = {story: caption for caption, story, _, _ in sorted(samples)}
    distinct = {(end, caption_of[story]) for _, story, _, ends in samples for end in ends}
    stories = Counter(end for end, _ in distinct)
    return [
        [whole, *(digest(caption, end) if stories[end] < _MANY else whole for end in ends)]
        for caption, _, whole, ends in samples
    ]
