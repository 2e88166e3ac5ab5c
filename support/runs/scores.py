"""Scores over several seeds, their differences, and Markdown tables of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import metrics
from support.base.aliases import Fields, Numbers
from support.base.messages import printable

HEADINGS = metrics.SCORE_NAMES | metrics.ENTITY_SCORE_NAMES


class Table(NamedTuple):
    """Its str() is Markdown."""

    title: str
    header: list[str]
    cells: Sequence[Sequence[object]]
    note: str = ""

    def __str__(self) -> str:
        rows: list[Sequence[object]] = [self.header, ["---"] * len(self.header), *self.cells]
        cells = [[printable(cell).replace("|", "/") for cell in row] for row in rows]
        body = "\n".join(f"| {' | '.join(row)} |" for row in cells)
        return f"{self.title}\n\n{body}\n\n{self.note}".rstrip()


ABOUT_INTERVALS = (
    "A 95% interval covers other seeds and other samples. If it has 0 in it, it does not show a "
    "difference. An interval needs three seeds on each side."
)


class Score(NamedTuple):
    seeds: np.ndarray  # its value with each seed
    resampled: np.ndarray  # their mean on each resample of the samples

    @property
    def value(self) -> float:
        return float(self.seeds.mean())

    @property
    def spread(self) -> float:
        """The standard deviation over seeds or, with one seed, the standard error over samples."""
        return float((self.seeds if len(self.seeds) > 1 else self.resampled).std(ddof=1))

    def summary(self) -> Fields:
        std = self.spread if len(self.seeds) > 1 else None
        return {"mean": self.value, "std": std, "standard_error": float(self.resampled.std(ddof=1))}

    def minus(self, other: "Score", same_runs: bool = False) -> Numbers:
        """Two decodings of the same runs are compared seed by seed."""
        shared = other.seeds if same_runs else 0
        resampled = self.resampled - other.resampled
        return metrics.interval_over_seeds(self.seeds - shared, other.seeds - shared, resampled)

    def __str__(self) -> str:
        return f"{self.value:.1f} ± {self.spread:.1f}"


def over_seeds(seeds: list[metrics.Counts]) -> dict[str, Score]:
    """Each score that all these seeds have."""
    each = [metrics.scores_of(counts) for counts in seeds]
    resampled = [metrics.bootstrap(counts) for counts in seeds]
    return {
        key: Score(
            np.array([one[key] for one in each]), np.mean([one[key] for one in resampled], 0)
        )
        for key in each[0]
        if all(key in one for one in each)
    }


def as_gain(score: Fields) -> str:
    gain = "{difference:+.1f}" * ("difference" in score)
    return (gain + " [{low:+.1f}, {high:+.1f}]" * ("low" in score)).format(**score)
