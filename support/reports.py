"""Captions and scores, and how they are printed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

SCORE_NAMES = {
    "bleu1": "BLEU-1", "bleu2": "BLEU-2", "bleu3": "BLEU-3", "bleu4": "BLEU-4",
    "meteor": "METEOR", "rouge_l": "ROUGE-L", "cider": "CIDEr",
}  # fmt: skip


class Caption(NamedTuple):
    caption: str
    template: str  # before the names went in
    entities: list[dict[str, str]]  # the article's entities in the caption: text and tag
    reference: str = ""  # what it is scored against
    words: Sequence[str] = ()  # the template's, as the model wrote them
    filled: Sequence[Any] = ()  # the same, with a data.Entity or "" in the place of each tag


def format_scores(scores: dict[str, Any]) -> str:
    lines = ["  ".join(f"{name} {scores[key]:.1f}" for key, name in SCORE_NAMES.items())]
    if "ne_recall" in scores:
        lines.append(
            "Entities  exact: precision {ne_precision:.1f}, recall {ne_recall:.1f}  "
            "partial: precision {ne_partial_precision:.1f}, recall {ne_partial_recall:.1f}".format(
                **scores
            )
        )
        by_tag = "  ".join(f"{tag} {x:.1f}" for tag, x in scores["ne_recall_by_tag"].items())
        lines += [f"Recall by tag  {by_tag}"] if by_tag else []
    return "\n".join(lines)


def format_examples(captions: Sequence[Caption]) -> str:
    return "\n\n".join(f"reference  {c.reference}\ngenerated  {c.caption}" for c in captions)
