"""Parquet and Excel files, each through an optional extra."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from metrics import Fields, UserError
from support.files import extra


def is_parquet(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(5) == b"PAR1\x15" or path.suffix.lower() == ".parquet"


def is_workbook(path: Path) -> bool:
    if not path.is_file() or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return "xl/workbook.xml" in archive.namelist()


def _value(cell: Any) -> Any:
    """Some writers store text as bytes. A cell that Python cannot hold, such as a time in
    nanoseconds, is blank, and so costs nothing unless its column is used."""
    value = None
    with suppress(ValueError, OverflowError):
        value = cell.as_py()
        return value.decode() if isinstance(value, bytes) else value
    return value


def parquet(path: Path) -> Iterator[Fields]:
    library = extra("pyarrow.parquet", "pyarrow", f"Reading {path}")
    try:
        with library.ParquetFile(path) as file:
            for rows in file.iter_batches(64):
                for cells in zip(*rows.columns, strict=True):
                    yield dict(zip(rows.schema.names, map(_value, cells), strict=True))
    except (ValueError, OSError) as error:
        raise UserError(f"{path} is no whole Parquet file ({error}). Copy it again.") from None


@contextmanager
def workbook(path: Path) -> Iterator[dict[str, Callable[[], Iterator[list[str]]]]]:
    """For each sheet's title, a function that reads its rows from the top."""
    library = extra("openpyxl", "openpyxl", f"Reading {path}")
    unescape = extra("openpyxl.utils.escape", "openpyxl", f"Reading {path}").unescape

    def rows(sheet: Any) -> Iterator[list[str]]:
        sheet.reset_dimensions()  # some programs record a wrong size
        for row in sheet.iter_rows(values_only=True):
            yield ["" if value is None else unescape(str(value)) for value in row]

    try:
        with (
            open(path, "rb") as file,
            closing(library.load_workbook(file, read_only=True, data_only=True)) as book,
        ):
            yield {sheet.title: partial(rows, sheet) for sheet in book.worksheets}
    except (ValueError, KeyError, SyntaxError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is a damaged workbook ({error}). Save it again.") from None
