"""Rows from JSON Lines, JSON, CSV and TSV files, as people and spreadsheets save them."""

import csv
import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from support.console import UserError
from support.files import open_text

MAX_RECORD = 16 * 2**20  # characters in one JSON Lines or CSV record
MAX_DEPTH = 100  # levels of JSON nesting
_HEADER_WITHIN = 50  # lines


class Row(NamedTuple):
    where: str  # "line 7", for messages
    fields: dict[str, Any]
    problem: str = ""  # why the row could not be read; it then has no fields
    key: str = ""  # its key, where the file is one JSON object of rows


def _column(name: str) -> str:
    """'Article ID ' and 'articleId' both name the column article_id."""
    name = re.sub(r"(?<=[a-z])(?=I[dD]$|Path$)", "_", name.strip())
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return False
        level = [v for item in level for v in (item.values() if isinstance(item, dict) else item)]
    return True


def _parse(text: str) -> Any:
    value = json.loads(text, strict=False)
    if _too_deep(value):
        raise RecursionError
    return value


def _json_row(where: str, value: Any, key: str = "") -> Row:
    if not isinstance(value, dict):
        return Row(where, {}, "broken line", key)
    fields = {_column(name): field for name, field in value.items()}
    if len(fields) < len(value):
        return Row(where, {}, "ambiguous keys that differ only in case or spacing", key)
    return Row(where, fields, key=key)


def _too_long(path: Path, number: int) -> UserError:
    return UserError(
        f"{path}, line {number}: a record is over the limit of {MAX_RECORD >> 20} MB. "
        "Remove it, or look there for a missing line end or closing quote."
    )


def _lines(file: IO[str], path: Path) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise _too_long(path, number)
        yield number, line.lstrip("\ufeff")  # joined files keep their byte-order marks


def _json_lines(file: IO[str], path: Path) -> Iterator[Row]:
    for number, line in _lines(file, path):
        if line.strip(" \t\n\x1a"):
            try:
                yield _json_row(f"line {number}", _parse(line))
            except RecursionError:
                yield Row(f"line {number}", {}, f"JSON nested over {MAX_DEPTH} deep")
            except ValueError:
                yield Row(f"line {number}", {}, "broken line")


def read_json(path: Path) -> Any:
    """A whole JSON document."""
    with open_text(path) as file:
        try:
            return _parse(file.read())
        except RecursionError:
            raise UserError(f"{path}: JSON nested over {MAX_DEPTH} deep. Flatten it.") from None
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON ({error}). Mend it there.") from None


def _json_document(path: Path, required: Sequence[str]) -> Iterator[Row]:
    document = read_json(path)
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list)]
        if any(_column(name) in required for name in document):
            document = [document]
        elif len(lists) == 1:  # {"data": [...]}
            document = lists[0]
        elif lists:
            raise UserError(f"{path} is ambiguous: it has {len(lists)} lists of records. Keep one.")
        else:
            yield from (_json_row(f"key {key}", value, key) for key, value in document.items())
            return
    if not isinstance(document, list):
        raise UserError(f"{path} holds no records. Give a JSON list of objects.")
    yield from (_json_row(f"item {n}", value) for n, value in enumerate(document, 1))


def _header(
    lines: Iterator[tuple[int, str]], path: Path, required: Sequence[str]
) -> tuple[str, list[str]]:
    """Read past any title, up to the header. Returns the delimiter and the column names."""
    for number, line in islice(lines, _HEADER_WITHIN):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line.replace("\0", "")], delimiter=delimiter), [])
            names = [_column(cell[:100]) for cell in cells[:1000]]
            if set(required) <= set(names):
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise UserError(
                        f"{path}, line {number} is ambiguous: two columns are called "
                        f"'{twice[0]}'. Rename one."
                    )
                return delimiter, names
    raise UserError(
        f"{path} has no header with the columns {' and '.join(required)} in its first "
        f"{_HEADER_WITHIN} lines. Name them so, in a CSV, TSV, JSON or JSON Lines file."
    )


def _delimited(file: IO[str], path: Path, required: Sequence[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD + 1))
    lines = _lines(file, path)
    delimiter, names = _header(lines, path, required)
    taken: list[tuple[int, str]] = []  # the lines of the record being read
    again: deque[tuple[int, str]] = deque()  # lines that a stray quote swallowed

    def record_lines() -> Iterator[str]:
        size = 0
        while item := again.popleft() if again else next(lines, None):
            taken.append(item)
            if (size := size + len(item[1])) > MAX_RECORD:
                raise _too_long(path, taken[0][0])
            yield item[1].replace("\0", "")

    while True:
        taken.clear()
        reader = csv.reader(record_lines(), delimiter=delimiter, strict=True, skipinitialspace=True)
        try:
            cells = next(reader, None)
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            cells = taken[0][1].rstrip("\n").split(delimiter)
            if delimiter != "\t" or len(cells) != len(names):  # TSV often quotes nothing
                yield Row(f"line {taken[0][0]}", {}, "broken line")
                continue
        if cells is None:
            return
        blank = not any(cell.strip(" \t\n\xa0\x1a") for cell in cells)
        if blank or [_column(cell[:100]) for cell in cells] == names:
            continue
        if any(cell.strip() for cell in cells[len(names) :]):
            yield Row(f"line {taken[0][0]}", {}, "broken line")
        else:
            yield Row(f"line {taken[0][0]}", dict(zip(names, cells, strict=False)))


def _format(file: IO[str], path: Path) -> str:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    first, _, rest = file.read(MAX_RECORD + 1).lstrip().partition("\n")
    if not first:
        raise UserError(f"{path} is empty. Check that it was copied whole.")
    file.seek(0)
    if re.match(r"\[\s*($|[\[\]{])", first) and not rest.lstrip().startswith('{"'):
        return "document"
    if first[0] == "[" and (suffix == ".json" or first.strip() == "["):
        return "document"
    if suffix in (".jsonl", ".ndjson") and first.strip() != "{":
        return "lines"
    if first[0] == "{":
        return (
            "lines" if first.rstrip().endswith("}") and rest.lstrip("\n")[:1] == "{" else "document"
        )
    return "document" if suffix == ".json" else "delimited"


def read_rows(path: Path, required: Sequence[str]) -> Iterator[Row]:
    """Each row of a table in any supported format. `required` names columns it must have."""
    with open_text(path) as file:
        kind = _format(file, path)
        if kind == "lines":
            yield from _json_lines(file, path)
        elif kind == "delimited":
            yield from _delimited(file, path, required)
        else:
            yield from _json_document(path, required)
