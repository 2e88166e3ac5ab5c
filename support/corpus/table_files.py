"""Rows from JSON Lines, JSON, CSV, TSV, Parquet and xlsx files, as people save them."""

import ast
import csv
import json
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from metrics import Fields, UserError, say_once
from support.corpus import sheets
from support.files import open_text

MAX_RECORD = 16 * 2**20  # characters in one JSON Lines or CSV record
MAX_JSON = 3 * 2**30  # characters in a whole JSON document, after gunzip
MAX_DEPTH = 100  # levels of JSON nesting
_HEADER_WITHIN = 50  # lines
_EXCEL_ERROR = re.compile(r"^#(N/A|NAME\?|DIV/0!|[A-Z]+!)$")  # such a cell counts as blank
Fits = Callable[[list[str]], bool]  # whether these columns are the ones wanted


class Row(NamedTuple):
    where: str  # "line 7", for messages
    fields: Fields
    problem: str = ""  # why the row could not be read; it then has no fields
    key: str = ""  # its key, where the file is one JSON object of rows


def column(name: str) -> str:
    """'Article ID ' and 'articleId' both name the column article_id."""
    name = re.sub(r"(?<=[a-z])(?=I[dD]$|Path$)", "_", name.strip())
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def listed(value: Any) -> Any:
    """The list or dict that a cell spells out, as JSON, Python or NumPy prints it, or the cell."""
    quoted = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
    a_list = rf"\s*\[\s*(?:(?:{quoted})[,\s]*)*]\s*"
    if isinstance(value, str) and re.fullmatch(rf"""{a_list}|\[?{{['"].*""", value, re.S):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
        with suppress(ValueError, SyntaxError, TypeError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about escapes that Python does not know
            if "{" in value[:2]:
                return ast.literal_eval(value)
            return [ast.literal_eval(item) for item in re.findall(quoted, value, re.S)]
    return value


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
    fields = {column(name): field for name, field in value.items()}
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
        size = 0
        while size <= MAX_JSON and (chunk := file.read(2**24)):  # counted before any is kept
            size += len(chunk)
        file.seek(0)
        try:
            if size <= MAX_JSON:
                return _parse(file.read())
            cause = f"is over the limit of {MAX_JSON >> 30} GB for one JSON document"
        except MemoryError:
            cause = "does not fit in memory"
        except RecursionError:
            raise UserError(f"{path}: JSON nested over {MAX_DEPTH} deep. Flatten it.") from None
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON ({error}). Mend it there.") from None
    raise UserError(f"{path} {cause}. Save it as JSON Lines.")


def _by_columns(document: Fields, path: Path) -> list[Fields] | None:
    """The rows of {"caption": {"0": ...}, ...}, as pandas saves them, or of {"caption": [...]}."""
    columns = list(document.values())
    if all(isinstance(cells, dict) for cells in columns):
        keys = dict.fromkeys(key for cells in columns for key in cells)
        return [{name: cells.get(key) for name, cells in document.items()} for key in keys]
    if not all(isinstance(cells, list) for cells in columns):
        return None
    if len(set(map(len, columns))) > 1:
        raise UserError(f"{path} has columns of different lengths. Give each record every field.")
    return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]


def _json_document(path: Path, required: Sequence[str], fits: Fits) -> Iterator[Row]:
    document = read_json(path)
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list)]
        names = [column(name) for name in document]
        if fits(names) or set(names) & set(required):
            document = _by_columns(document, path) or [document]
        elif isinstance(document.get("annotations"), list):  # COCO's
            document = document["annotations"]
        elif len(lists) == len(names) and set(names) - {"index"} == {"columns", "data"}:  # pandas's
            names = list(map(str, document["columns"]))
            rows = (row if isinstance(row, list) else [] for row in document["data"])
            document = [dict(zip(names, row, strict=False)) for row in rows]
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


def _names(cells: Iterable[str], where: str, fits: Fits) -> list[str]:
    """The columns, if these cells are the header."""
    names = [column(cell[:100]) for cell in islice(cells, 1000)]
    if not fits(names):
        return []
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{where} is ambiguous: two columns are called '{twice[0]}'. Rename one.")
    return names


def _no_header(path: Path, required: Sequence[str]) -> UserError:
    cure = ", or give yours as in --columns article=text" if "article" in required else ""
    return UserError(
        f"{path} has no header with the columns {' and '.join(required)} in its first "
        f"{_HEADER_WITHIN} lines. Name them so{cure}."
    )


def _header(
    lines: Iterator[tuple[int, str]], path: Path, required: Sequence[str], fits: Fits
) -> tuple[str, list[str]]:
    """Read past any title, up to the header. Returns the delimiter and the column names."""
    for number, line in islice(lines, _HEADER_WITHIN):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line.replace("\0", "")], delimiter=delimiter), [])
            if names := _names(cells, f"{path}, line {number}", fits):
                return delimiter, names
    raise _no_header(path, required)


def _row(where: str, names: list[str], cells: list[str]) -> Iterator[Row]:
    """None for a blank line, or for the header again."""
    blank = not any(cell.strip(" \t\n\xa0\x1a") for cell in cells)
    if blank or [column(cell[:100]) for cell in cells] == names:
        return
    if any(cell.strip() for cell in cells[len(names) :]):
        yield Row(where, {}, "broken line")
    else:
        cells = [_EXCEL_ERROR.sub("", cell) for cell in cells]
        yield Row(where, dict(zip(names, cells, strict=False)))


def _delimited(file: IO[str], path: Path, required: Sequence[str], fits: Fits) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD + 1))
    lines = _lines(file, path)
    delimiter, names = _header(lines, path, required, fits)
    taken: list[tuple[int, str]] = []  # the lines of the record being read
    again: deque[tuple[int, str]] = deque()  # lines that a stray quote swallowed

    def record_lines() -> Iterator[str]:
        size = 0
        while item := again.popleft() if again else next(lines, None):
            taken.append(item)
            if (size := size + len(item[1])) > MAX_RECORD:
                raise _too_long(path, taken[0][0])
            yield item[1].replace("\0", "")
            if again:  # that quote would have ended at any that opens a real cell
                return

    doubts = 0
    while True:
        taken.clear()
        broken = False
        reader = csv.reader(record_lines(), delimiter=delimiter, strict=True, skipinitialspace=True)
        try:
            cells = next(reader, None)
        except csv.Error:
            cells = []
            broken = True
        if cells is None:
            return
        where = f"line {taken[0][0]}"
        unquoted = [line.rstrip("\n").split(delimiter) for _, line in taken]
        merged = len(taken) > 1 and len(names) > 1 and {*map(len, unquoted)} == {len(names)}
        if broken or (merged and (delimiter == "\t" or len(cells) != len(names))):
            again.extendleft(reversed(taken[1:]))
            cells = unquoted[0]
            if delimiter != "\t" or len(cells) != len(names):  # TSV often quotes nothing
                yield Row(where, {}, "broken line")
                continue
        elif merged and (doubts := doubts + 1) <= 5:
            say_once(
                f"Warning: {path}, lines {taken[0][0]} to {taken[-1][0]} look like rows, but "
                "quotation marks make them one. If those are text, double them, as CSV requires."
            )
        yield from _row(where, names, cells)


def _workbook(path: Path, required: Sequence[str], fits: Fits) -> Iterator[Row]:
    """The one sheet that has the columns."""
    with sheets.workbook(path) as book:
        found = []
        for title, rows in book.items():
            for number, cells in enumerate(islice(rows(), _HEADER_WITHIN), 1):
                if names := _names(cells, f"{path}, row {number}", fits):
                    found.append((title, number, names))
                    break
        if not found:
            raise _no_header(path, required)
        if len(found) > 1:
            titles = ", ".join(title for title, _, _ in found)
            raise UserError(f"{path} is ambiguous: the sheets {titles} have records. Keep one.")
        [(title, header, names)] = found
        for number, cells in islice(enumerate(book[title](), 1), header, None):
            yield from _row(f"row {number}", names, cells + [""] * (len(names) - len(cells)))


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


def read_rows(path: Path, required: Sequence[str], fits: Fits | None = None) -> Iterator[Row]:
    """Each row of a table in any supported format. `required` names columns it must have,
    unless `fits` accepts others in their place."""
    fits = fits or (lambda names: set(required) <= set(names))
    if sheets.is_parquet(path):
        yield from (_json_row(f"row {n}", row) for n, row in enumerate(sheets.parquet(path), 1))
    elif sheets.is_workbook(path):
        yield from _workbook(path, required, fits)
    else:
        with open_text(path) as file:
            kind = _format(file, path)
            if kind == "lines":
                yield from _json_lines(file, path)
            elif kind == "delimited":
                yield from _delimited(file, path, required, fits)
            else:
                yield from _json_document(path, required, fits)
