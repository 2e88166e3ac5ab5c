"""GoodNews §5.3: which of two systems people prefer, as the bar for their agreement rises."""

import unicodedata
from collections import Counter
from pathlib import Path

from support.base.messages import UserError
from support.base.tables import read_rows


def _label(value: object) -> str:
    return "" if value is None else unicodedata.normalize("NFKC", str(value)).strip().lower()


def read_votes(path: Path) -> dict[str, Counter[str]]:
    """For each image, the votes for each system. A row is one vote: `image` and `choice`."""
    votes: dict[str, Counter[str]] = {}
    for row in read_rows(
        path, {"image", "choice"}.issubset, "Give the columns 'image' and 'choice'."
    ):
        image, choice = (_label(row.fields.get(name)) for name in ("image", "choice"))
        if row.problem or not image or not choice:
            problem = row.problem or "give both an 'image' and a 'choice'"
            raise UserError(f"{path}, {row.where}: {problem}. Fix or remove it.")
        votes.setdefault(image, Counter())[choice] += 1
    if not 1 <= len(found := systems(votes)) <= 2:
        named = ", ".join(name[:30] for name in found[:5]) or "none"
        raise UserError(f"{path} must have votes between two systems, and has: {named}.")
    return votes


def systems(votes: dict[str, Counter[str]]) -> list[str]:
    return sorted({name for counts in votes.values() for name in counts})


def consensus(a: int, b: int) -> float:
    """C = 1 - min(a, b) / max(a, b): 0 for a tie, 1 if all agree."""
    return 1 - min(a, b) / max(a, b)


def curve(votes: dict[str, Counter[str]]) -> dict[float, Counter[str | None]]:
    """For each C, who has the majority on the images with that much consensus. None is a tie."""
    first, second = [*systems(votes), ""][:2]
    images = [(counts[first], counts[second]) for counts in votes.values()]
    return {
        tenths / 10: Counter(
            first if a > b else second if b > a else None
            for a, b in images
            if consensus(a, b) >= tenths / 10 - 1e-9
        )
        for tenths in range(11)
    }
