"""Reading a model's captions and their references, for metrics.py."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from support.base.messages import UserError, say
from support.base.spacing import plain
from support.base.tables import MAX_CAPTION, NoHeader, Row, listed, read_rows
from support.base.text_files import fix_encoding, read_text

Predictions = dict[str, tuple[list[str], str]]  # for each id, the references and the generation
_PICTURE_COLUMN = "(image|img|photo|picture|pic|coco)_?(id|name|file|filename|path|url)?|file_?name"
_SPECIAL = r"<[/|]?\w+\|?>|\[(?:CLS|SEP|PAD|UNK|[BSE]OS)]|\b(?:start|end)seq\b"  # a model's tokens


def _first_cell(row: Row, columns: str) -> str:
    """Of the columns whose names match this pattern, the first by name with a value, or ''."""
    values = [row.fields[name] for name in sorted(row.fields) if re.fullmatch(columns, name)]
    given = [str(value).strip() for value in values if isinstance(value, str | int | float)]
    return fix_encoding(next(filter(None, given), "")).removesuffix(".0")


def _photo(row: Row) -> str:
    return _first_cell(row, "image") or _first_cell(row, _PICTURE_COLUMN)


def _id(row: Row) -> str:
    """In COCO's annotations, `id` is only that of one caption."""
    return _first_cell(row, "image_id") or _first_cell(row, "id") or _photo(row) or row.key


def _texts(path: Path, row: Row, name: str, cure: str) -> list[str]:
    """A cell's text, or its list of texts. One bad row stops the scoring, as a score over only
    some of the rows would mislead."""
    where = f"{path}, {row.where}"
    if row.problem:
        raise UserError(f"{where}: {row.problem}. Fix or remove it.")
    value = listed(row.fields.get(name))
    texts: list[Any] = value if isinstance(value, list) else [value]
    spelt_out = re.compile(r"""(\[?{|c\()['"]""")  # a Python dict, or an R vector
    if not texts or not all(isinstance(text, str) and not spelt_out.match(text) for text in texts):
        raise UserError(f"{where} has no plain text in '{name}'. {cure}")
    if any(len(text) > MAX_CAPTION for text in texts):
        raise UserError(f"{where}: over {MAX_CAPTION:,} characters. Shorten it.")
    return [fix_encoding(text) for text in texts]


def _references(path: Path, row: Row, cure: str) -> list[str]:
    texts = _texts(path, row, "caption", cure)
    if not all(text.strip() for text in texts):
        raise UserError(f"{path}, {row.where}: a reference is blank. Fill it in, or remove it.")
    return texts


def _generation(path: Path, row: Row, name: str, cure: str) -> str:
    generation, *others = _texts(path, row, name, cure)
    if others:
        raise UserError(f"{path}, {row.where}: '{name}' is a list. Give one text.")
    return generation


def _from_one_file(path: Path) -> Predictions:
    """Rows with one id, or with one photo and one generation, are one sample with several
    references. A row with neither is known by its number."""
    cure = "Give the columns caption and generation, or with COCO's two files give --references."
    samples: Predictions = {}
    first_id: dict[tuple[str, str], str] = {}  # of each photo with its generation
    rows = read_rows(path, lambda names: {"caption", "generation"} <= set(names), cure)
    for number, row in enumerate(rows, 1):
        references = _references(path, row, cure)
        generation = _generation(path, row, "generation", cure)
        key = _id(row) or f"row {number}"
        if photo := _photo(row):
            key = first_id.setdefault((photo, generation), key)
        earlier, first = samples.setdefault(key, ([], generation))
        if generation != first:
            raise UserError(
                f"{path}, {row.where}: '{key}' already has another generation. "
                "Give each sample an id of its own."
            )
        earlier.extend(references)
    return samples


def _rows_or_lines(path: Path, columns: set[str], cure: str, wanted: int = 0) -> list[Row]:
    """A .txt file with no header and no tab has a caption on each line, which is its id. Blank
    lines at its end count only if so many lines are `wanted`."""
    try:
        return list(read_rows(path, lambda names: bool(columns & set(names)), cure))
    except NoHeader:
        if path.suffix.lower() != ".txt" or "\t" in (text := read_text(path)):
            raise
    count = max(wanted, text.rstrip().count("\n") + 1)
    lines = enumerate(text.removesuffix("\n").split("\n")[:count], 1)
    return [Row(f"line {n}", {"caption": line}, key=f"line {n}") for n, line in lines]


def _from_two_files(path: Path, references: Path) -> Predictions:
    cure = "Give rows of image_id and caption, or two .txt files with only a caption on each line."
    given = _rows_or_lines(references, {"caption"}, cure)
    written = _rows_or_lines(path, {"caption", "generation"}, cure, len(given))
    if len(given) != len(written) and any(row.key == row.where for row in given + written):
        lengths = f"{path} has {len(written):,} lines and {references} has {len(given):,}"
        raise UserError(f"{lengths}. Give both a line for each sample.")
    wanted: dict[str, list[str]] = {}
    for row in given:
        wanted.setdefault(_id(row), []).extend(_references(references, row, cure))
    samples: Predictions = {}
    for row in written:
        name = "generation" if "generation" in row.fields else "caption"
        sentences = [value for value in row.fields.values() if re.search(r"\w \w", str(value))]
        if name == "caption" and len(sentences) > 1:  # 'caption' may well be the reference
            raise UserError(f"{path} has several texts in a row. Name the model's 'generation'.")
        generation = _generation(path, row, name, cure)
        if not (key := _id(row)) or key not in wanted or key in samples:
            raise UserError(
                f"{path}, {row.where}: the id '{key}' is repeated, or is not in {references}. "
                "Give each generation one 'image_id' or 'id' of that file."
            )
        samples[key] = wanted[key], generation
    if len(samples) < len(wanted):
        say(f"Scoring the {len(samples):,} of the {len(wanted):,} images that have a generation.")
    return samples


def read_predictions(path: Path, references: Path | None = None) -> Predictions:
    samples = _from_two_files(path, references) if references else _from_one_file(path)
    if not samples:
        raise UserError(f"{path} has no rows. Give one for each caption.")
    return samples


def sides(samples: Predictions) -> tuple[list[list[str]], list[str]]:
    """The references and the generations, as `score` takes them."""
    return [wanted for wanted, _ in samples.values()], [text for _, text in samples.values()]


def in_order_of(ours: Predictions, theirs: Predictions, name: object) -> Predictions:
    """Their samples in our order. Both must have the same ids, with the same references."""
    if unmatched := sorted(ours.keys() ^ theirs.keys()):
        raise UserError(
            f"{name} has other ids: {len(unmatched):,} are on one side only, such as "
            f"'{unmatched[0]}'. Compare two outputs for the same samples."
        )
    for key, (references, _) in ours.items():
        if sorted(map(plain, references)) != sorted(map(plain, theirs[key][0])):
            raise UserError(f"{name} has another reference for '{key}'. Give both the same ones.")
    return {key: theirs[key] for key in ours}


def warn_of_form(texts: Sequence[str], side: str) -> None:
    """Other systems often print tokens, or lower case. The text is scored as it is given."""
    apart = sum(bool(re.search(r"\w ([.,]( |$)|['’]s\b|n['’]t\b)", text)) for text in texts)
    if apart > len(texts) / 3:
        say(f"Warning: the {side} look tokenised, which changes scores. Give them as printed.")
    if marks := sorted(set(re.findall(_SPECIAL, " ".join(texts)))):
        say(f"Warning: {', '.join(marks[:9])} in the {side} count as words. Remove them.")
    if sum(text.islower() for text in texts) > len(texts) / 2:
        say(f"Warning: the {side} are in lower case, and entities are found by their capitals.")
