"""The references and generations that metrics.py scores: from files, and checked."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from metrics import UserError, keep_old_names, say
from support.corpus.readers import MAX_CAPTION
from support.corpus.table_files import Row, listed, read_rows

_SPECIAL = r"<[/|]?\w+\|?>|\[(?:CLS|SEP|PAD|UNK|[BSE]OS)]|\b(?:start|end)seq\b"  # a model's tokens


def _texts(path: Path, row: Row, name: str, several: bool) -> list[str]:
    """A score over some rows would mislead, so one bad row stops it."""
    where = f"{path}, {row.where}"
    if row.problem:
        raise UserError(f"{where}: {row.problem}. Mend or remove it.")
    value = listed(row.fields.get(name))
    texts: list[Any] = value if several and isinstance(value, list) else [value]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise UserError(
            f"{where}: give 'caption' (a text or a list of texts) and 'generation' (a text). "
            "With COCO's two files, give --references."
        )
    if len(texts) > 2 and all(len(text.split()) < 2 for text in texts):
        raise UserError(f"{where}: '{name}' is a list of words. Join them into one text.")
    if any(len(text) > MAX_CAPTION for text in texts):
        raise UserError(f"{where}: over {MAX_CAPTION:,} characters. Shorten it.")
    if several and not all(text.strip() for text in texts):
        raise UserError(f"{where}: a reference is blank. Fill it in, or remove it.")
    return [" ".join(unicodedata.normalize("NFC", text).split()) for text in texts]


def _id(row: Row) -> str:
    value = row.fields.get("image_id", row.fields.get("id", row.key))
    return "" if value is None else str(value).strip().removesuffix(".0")


def _from_one_file(path: Path) -> list[tuple[list[str], str]]:
    """Rows with one id and one generation are one sample with several references."""
    samples: dict[tuple[str, str], list[str]] = {}
    for row in read_rows(path, ("caption", "generation")):
        references = _texts(path, row, "caption", several=True)
        [generation] = _texts(path, row, "generation", several=False)
        samples.setdefault((_id(row) or row.where, generation), []).extend(references)
    if (extra := len(samples) - len({name for name, _ in samples})) > 0:
        say(f"Warning: {extra} rows repeat an id with another generation, and are scored apart.")
    return [(references, generation) for (_, generation), references in samples.items()]


def _from_two_files(path: Path, references: Path) -> list[tuple[list[str], str]]:
    wanted: dict[str, list[str]] = {}
    for row in read_rows(references, ("caption",)):
        wanted.setdefault(_id(row), []).extend(_texts(references, row, "caption", several=True))
    samples = {}
    for row in read_rows(
        path, ("caption",), lambda names: bool({"caption", "generation"} & {*names})
    ):
        column = "generation" if "generation" in row.fields else "caption"
        sentences = [value for value in row.fields.values() if re.search(r"\w \w", str(value))]
        if column == "caption" and len(sentences) > 1:  # 'caption' may well be the reference
            raise UserError(f"{path} has several texts in a row. Name the model's 'generation'.")
        [generation] = _texts(path, row, column, several=False)
        name = _id(row)
        if not name or name not in wanted or name in samples:
            raise UserError(
                f"{path}, {row.where}: the id '{name}' is repeated, or is not in {references}. "
                "Give each generation one 'image_id' or 'id' of that file."
            )
        samples[name] = wanted[name], generation
    if len(samples) < len(wanted):
        say(f"Warning: only {len(samples):,} of the {len(wanted):,} images have a generation.")
    return list(samples.values())


def read_predictions(
    path: Path, references: Path | None = None
) -> tuple[list[list[str]], list[str]]:
    """The references and the generation of each sample."""
    samples = _from_two_files(path, references) if references else _from_one_file(path)
    if not samples:
        raise UserError(f"{path} has no rows. Give one for each caption.")
    return [wanted for wanted, _ in samples], [written for _, written in samples]


def warn_of_form(references: Sequence[Sequence[str]], generations: Sequence[str]) -> None:
    """Other systems often print tokens, or lower case."""
    sides = {"references": [several[0] for several in references], "generations": generations}
    for side, texts in sides.items():
        apart = sum(bool(re.search(r"\w ([.,]( |$)|['’]s\b|n['’]t\b)", text)) for text in texts)
        if apart > len(texts) / 3:
            say(f"Warning: the {side} look tokenised, which changes scores. Give them as printed.")
        if marks := sorted(set(re.findall(_SPECIAL, " ".join(texts)))):
            say(f"Warning: {', '.join(marks[:9])} in the {side} count as words. Remove them.")
        if sum(text.islower() for text in texts) > len(texts) / 2:
            say(f"Warning: the {side} are in lower case, and entities are found by their capitals.")


keep_old_names(__name__)
