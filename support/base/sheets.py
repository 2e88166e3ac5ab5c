"""Files for spreadsheets. Parquet and Excel need optional packages, and raise ValueError."""

import csv
import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

# A spreadsheet takes these texts for formulas, numbers or dates, unless an apostrophe comes first.
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NOT_TEXT = re.compile(rf"\s*[=+\-@']|[\W\de]*\d\W*$|{_MONTH}\W?\d+$|(true|false)$", re.I)


def as_cell(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _NOT_TEXT.match(value) else value


def as_csv(rows: list[dict[str, Any]], columns: list[str]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: as_cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _value(cell: Any) -> Any:
    """Some writers store text as bytes. A cell that Python cannot hold, such as a time in
    nanoseconds, is blank, and so costs nothing unless its column is used."""
    value = None
    with suppress(ValueError, OverflowError):
        value = cell.as_py()
        return value.decode() if isinstance(value, bytes) else value
    return value


def read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            for rows in file.iter_batches(64):
                for cells in zip(*rows.columns, strict=True):
                    yield dict(zip(rows.schema.names, map(_value, cells), strict=True))
    except OSError as error:
        raise ValueError(error) from None


def read_workbook(path: Path) -> dict[str, list[list[str]]]:
    """Each sheet's rows of cells, by its title."""
    from openpyxl import load_workbook
    from openpyxl.utils.escape import unescape

    def rows(sheet: Any) -> list[list[str]]:
        sheet.reset_dimensions()  # some programs record a wrong size
        cells = [
            ["" if value is None else unescape(str(value)) for value in row]
            for row in sheet.iter_rows(values_only=True)
        ]
        width = max(map(len, cells), default=0)
        return [row + [""] * (width - len(row)) for row in cells]

    try:
        with closing(load_workbook(path, read_only=True, data_only=True)) as book:
            return {sheet.title: rows(sheet) for sheet in book.worksheets}
    except (KeyError, SyntaxError, zipfile.BadZipFile) as error:
        raise ValueError(error) from None
