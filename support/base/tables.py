"""The rows of a table: a CSV, TSV, JSON Lines, JSON, Parquet or Excel file."""

import ast
import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from support.base.aliases import Fields
from support.base.messages import UserError, extra
from support.base.sheets import read_parquet, read_workbook
from support.base.text_files import read_text

MAX_CAPTION = 5_000  # characters
MAX_RECORD = 16 * 2**20  # characters in one JSON Lines or CSV record
_HEADER_WITHIN = 50  # lines
# How R, pandas, databases and spreadsheets write a missing value.
_MISSING = r"N/?A|<NA>|NaN|nan|None|NULL|null|\\N|#(N/A|NAME\?|(DIV/0|REF|VALUE|NUM|NULL|SPILL)!)"
Fits = Callable[[list[str]], bool]  # whether a header has the columns that are needed


class Row(NamedTuple):
    where: str  # "line 7", for messages
    fields: Fields
    problem: str = ""  # why the row could not be read; it then has no fields
    key: str = ""  # its key, where the file is one JSON object of rows


@lru_cache(maxsize=1000)
def column(name: str) -> str:
    """'Article ID ' and 'articleId' both name the column article_id. MongoDB's _id stays itself."""
    name = re.sub(r"(?<=[a-z])(?=I[dD]$|Path$)", "_", name.strip())
    return name if name == "_id" else re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def listed(value: Any) -> Any:
    """The list of texts that a cell spells out, such as ['a', 'b'], or else the cell itself."""
    text = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
    if isinstance(value, str) and re.fullmatch(rf"\s*\[\s*(?:(?:{text})[,\s]*)*]\s*", value, re.S):
        with suppress(ValueError):
            return json.loads(value, strict=False)
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item) for item in re.findall(text, value, re.S)]
    return value


def _row(where: str, values: Any, key: str = "") -> Row:
    if not isinstance(values, dict):
        return Row(where, {}, "broken line", key)
    fields: Fields = {}
    for name, value in values.items():
        if column(name) in fields:
            return Row(where, {}, f"two keys that both mean '{column(name)}'", key)
        is_missing = isinstance(value, str) and re.fullmatch(_MISSING, value.strip())
        fields[column(name)] = "" if is_missing else value
    return Row(where, fields, key=key)


def _lines(text: str, path: Path) -> Iterator[str]:
    for number, line in enumerate(re.finditer(r".*\n|.+", text), 1):
        if len(line[0]) > MAX_RECORD:
            raise UserError(f"{path}, line {number} is over {MAX_RECORD >> 20} MB. Remove it.")
        yield line[0]


def _json_lines(text: str, path: Path) -> Iterator[Row]:
    for number, line in enumerate(_lines(text, path), 1):
        try:
            if line.strip():
                yield _row(f"line {number}", json.loads(line, strict=False))
        except RecursionError:
            yield Row(f"line {number}", {}, "JSON nested too deep")
        except ValueError:
            yield Row(f"line {number}", {}, "broken line")


def json_document(text: str, path: Path) -> Any:
    try:
        return json.loads(text, strict=False)
    except RecursionError:
        raise UserError(f"{path}: JSON nested too deep. Flatten it.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Fix it there.") from None


def _records_in(document: Fields, path: Path, fits: Fits, needed: str) -> list[Any] | None:
    """The list of records that a JSON object holds. None if each of its values is a record."""
    values = list(document.values())
    lists = [value for value in values if isinstance(value, list)]
    if fits([column(name) for name in document]):
        if len(lists) == len(values) and len(set(map(len, lists))) == 1:  # a list for each column
            return [dict(zip(document, row, strict=True)) for row in zip(*lists, strict=True)]
        if all(isinstance(cells, dict) for cells in values):  # pandas's default: by column
            keys = dict.fromkeys(key for cells in values for key in cells)
            return [{name: cells.get(key) for name, cells in document.items()} for key in keys]
        return [document]
    if isinstance(document.get("annotations"), list):  # COCO's
        return document["annotations"]
    if len(lists) == len(values) and set(document) - {"index"} == {"columns", "data"}:  # pandas's
        names = list(map(str, document["columns"]))
        rows = [row if isinstance(row, list) else [] for row in document["data"]]
        return [dict(zip(names, row, strict=False)) for row in rows]
    are_records = len(lists) == 1 and not all(isinstance(item, str) for item in lists[0])
    are_captions = all(isinstance(value, list | str) for value in values) and not are_records
    if fits(["caption"]) and are_captions:  # {id: "caption"}, or pycocoevalcap's {id: ["caption"]}
        return [
            {"image_id": key} | (item if isinstance(item, dict) else {"caption": item})
            for key, items in document.items()
            for item in (items if isinstance(items, list) else [items])
        ]
    if len(lists) > 1:
        raise UserError(f"{path} is ambiguous: it has {len(lists)} lists. Keep one. {needed}")
    return lists[0] if lists else None


def _json_rows(document: Any, path: Path, fits: Fits, needed: str) -> Iterator[Row]:
    records = _records_in(document, path, fits, needed) if isinstance(document, dict) else document
    if isinstance(records, list):
        return (_row(f"item {number}", record) for number, record in enumerate(records, 1))
    if isinstance(document, dict):
        return (_row(f"key {key}", record, key) for key, record in document.items())
    raise UserError(f"{path} holds no records. Give a JSON list of objects.")


def _header(cells: Iterable[str], where: str, fits: Fits) -> list[str]:
    """The names of the columns, if these cells are the header. Otherwise an empty list."""
    names = [column(cell[:100]) for cell in islice(cells, 1000)]
    if not fits(names):
        return []
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{where} is ambiguous: two columns are called '{twice[0]}'. Rename one.")
    return names


class NoHeader(UserError):
    def __init__(self, path: Path, needed: str) -> None:
        super().__init__(f"{path} has no header in its first {_HEADER_WITHIN} lines. {needed}")


Cells = tuple[int, list[str]]  # a row's number and its cells


def _rows_below(names: list[str], rows: Iterable[Cells], unit: str) -> Iterator[Row]:
    """Blank rows are passed over, and so is the header if it comes again."""
    for number, cells in rows:
        if not "".join(cells).strip() or [column(cell[:100]) for cell in cells] == names:
            continue
        if "".join(cells[len(names) :]).strip():
            yield Row(f"{unit} {number}", {}, "more cells than the header has")
        else:
            yield _row(f"{unit} {number}", dict(zip(names, cells, strict=False)))


def _is_several_rows(cells: list[str], width: int, delimiter: str) -> bool:
    """Whether two stray quotation marks have made one row out of several. Each of its lines then
    has as many delimiters as a row needs. A comma in a sentence or in a number does not count."""
    lines = "\0".join(cells).split("\n")
    separator = rf"""\0|{re.escape(delimiter)}(?![ "'”’)]|(?<=\d,)\d{{3}}(?!\d))"""
    counts = (len(re.findall(separator, line)) + 1 for line in lines)
    return width > 1 and all(count == width for count in counts)


def _split_cells(
    lines: list[str], first: int, width: int, delimiter: str, quoting: Any
) -> list[Cells]:
    """Raises csv.Error with the number of the line, if the quotation marks are not CSV's."""
    reader = csv.reader(
        lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True
    )
    rows = []
    number = first
    try:
        for cells in reader:
            if quoting == csv.QUOTE_NONE and len(cells) not in (0, width):
                raise csv.Error
            rows.append((number, cells))
            number = first + reader.line_num
    except csv.Error:
        raise csv.Error(number) from None
    tall = {number: cells for number, cells in rows if any("\n" in cell for cell in cells)}
    merged = [n for n, cells in tall.items() if _is_several_rows(cells, width, delimiter)]
    if len(merged) > len(tall) / 10:  # a rare one among many is an article with a typing slip
        raise csv.Error(merged[0])
    return rows


def _delimited(text: str, path: Path, fits: Fits, needed: str) -> Iterator[Row]:
    """CSV or TSV. A title may stand above the header."""
    csv.field_size_limit(MAX_RECORD)
    lines = list(_lines(text, path))
    headers = (
        (number, delimiter, names)
        for number, line in enumerate(lines[:_HEADER_WITHIN], 1)
        for delimiter in ",;\t|"
        for cells in csv.reader([line], delimiter=delimiter)
        if (names := _header(cells, f"{path}, line {number}", fits))
    )
    if not (header := next(headers, None)):
        raise NoHeader(path, needed)
    number, delimiter, names = header
    body = lines[number:]
    readings: list[tuple[list[str], int]] = [(body, csv.QUOTE_MINIMAL)]
    if '\\"' in text:  # Spark and R's write.table put a backslash before a quotation mark
        readings.append(([line.replace('\\"', '""') for line in body], csv.QUOTE_MINIMAL))
    if delimiter == "\t":  # TSV often quotes nothing
        readings.append((body, csv.QUOTE_NONE))
    failures = []
    for some, quoting in readings:
        try:
            rows = _split_cells(some, number + 1, len(names), delimiter, quoting)
            return _rows_below(names, rows, "line")
        except csv.Error as line:
            failures.append(str(line))
    raise UserError(
        f"{path}, line {failures[0]}: a quotation mark leaves it unclear where this row ends, or "
        f"the row is over {MAX_RECORD >> 20} MB. Double each mark that is text, or use JSON Lines."
    )


def _workbook(path: Path, fits: Fits, needed: str) -> Iterator[Row]:
    """The rows of the one sheet that has the columns."""
    found = {}
    for title, cells in read_workbook(path).items():
        rows = list(enumerate(cells, 1))
        for number, header in rows[:_HEADER_WITHIN]:
            if names := _header(header, f"{path}, row {number}", fits):
                found[title] = _rows_below(names, rows[number:], "row")
                break
    if len(found) > 1:
        titles = ", ".join(found)
        raise UserError(f"{path} is ambiguous: the sheets {titles} have records. Keep one.")
    if not found:
        raise NoHeader(path, needed)
    return found.popitem()[1]


def _binary_rows(path: Path, fits: Fits, needed: str) -> Iterator[Row]:
    """Parquet or xlsx, each through an optional package."""
    is_parquet = path.suffix.lower() == ".parquet"
    package = "pyarrow" if is_parquet else "openpyxl"
    extra(package, package, f"Reading {path}")
    try:
        if is_parquet:
            yield from (_row(f"row {n}", row) for n, row in enumerate(read_parquet(path), 1))
        else:
            yield from _workbook(path, fits, needed)
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Save it again.") from None


def read_rows(path: Path, fits: Fits, needed: str) -> Iterator[Row]:
    """Each row of a table. `needed` tells the user which columns to give, if no header `fits`."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".parquet", ".xlsx") and path.is_file():
        return _binary_rows(path, fits, needed)
    text = read_text(path)
    if not text or text.isspace():
        raise UserError(f"{path} is empty. Check that it was copied whole.")
    if re.match(r"\s*{.*}[ \t]*\n\s*{", text):  # an object on each of the first two lines
        return _json_lines(text, path)
    if suffix in (".jsonl", ".ndjson") and not re.match(r"\s*(\[|{\s*\n)", text):
        return _json_lines(text, path)
    if suffix == ".json" or re.match(r"\s*({|\[\s*[{\]])", text):
        return _json_rows(json_document(text, path), path, fits, needed)
    return _delimited(text, path, fits, needed)
