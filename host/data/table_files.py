"""Read the rows of a table's file as text, from delimited text or from an Excel workbook."""

from __future__ import annotations

import csv
import datetime
import unicodedata
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from spikerig.support.delimited import encoding_advice, open_rows
from spikerig.support.errors import InputError

MAX_BYTES = 500_000_000  # of text, once it is unpacked
_MAX_CELLS = MAX_BYTES // 2
_ZIP_START = b"PK\x03\x04"
_OLD_EXCEL_START = b"\xd0\xcf\x11\xe0"


class Sheet(NamedTuple):
    """The rows of a file that have any text, under the numbers that a spreadsheet would show for them.

    Attributes:
        cells: Their text. Short rows are filled with "".
        widths: The number of cells that each row had in the file.
        remarks: What a user should know about how the file was read.
    """

    cells: pd.DataFrame
    widths: pd.Series[int]
    remarks: Sequence[str] = ()


def read_sheet(path: Path, encoding: str | None = None, sheet: str | None = None) -> Sheet:
    """Read a file of delimited text in the given `encoding`, or one `sheet` of a workbook, by default the first."""
    if path.stat().st_size > MAX_BYTES:
        raise _too_large(path)
    with path.open("rb") as file:
        start = file.read(len(_ZIP_START))
    if start == _OLD_EXCEL_START:
        raise InputError(f"{path} is an old .xls workbook, or has a password: save it as plain .xlsx or as CSV.")
    if start == _ZIP_START:
        return _read_workbook(path, sheet)
    if sheet is not None:
        raise InputError(f"--sheet is for an .xlsx workbook, but {path} is text.")
    try:
        with open_rows(path, encoding=encoding) as rows:
            return _collect(path, rows)
    except UnicodeError:
        raise InputError(f"{path} {encoding_advice(encoding)}") from None
    except csv.Error as error:
        raise InputError(f"{path} is not a well-formed table ({error}).") from None


def _collect(path: Path, rows: Iterable[list[str]]) -> Sheet:
    kept_rows = {}
    n_characters = 0
    for number, row in enumerate(rows, start=1):
        text = "".join(row)
        n_characters += len(text) + len(row) + 1
        if n_characters > MAX_BYTES:
            raise _too_large(path)
        if "\0" in text:  # as in UTF-16 that is read as UTF-8
            raise UnicodeError
        if not text.isascii():  # an accented letter can be stored as one character or as two
            row = [unicodedata.normalize("NFC", cell) for cell in row]
        if text.strip():
            kept_rows[number] = [cell.strip() for cell in row]

    widths = pd.Series([len(row) for row in kept_rows.values()], index=list(kept_rows), dtype=int)
    width = max(widths, default=1)
    if width * len(kept_rows) > _MAX_CELLS:
        raise _too_large(path)
    for row in kept_rows.values():
        row.extend([""] * (width - len(row)))
    return Sheet(pd.DataFrame(list(kept_rows.values()), list(kept_rows), range(width), dtype=object), widths)


def _read_workbook(path: Path, wanted: str | None) -> Sheet:
    """Read a sheet's values. A formula gives the result that was saved with it."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise _too_large(path)
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # they are about styles and such, which are not read
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {each.title: each for each in workbook.worksheets}
            shown = [name for name, each in sheets.items() if each.sheet_state == "visible"]
            name = shown[0] if wanted is None else _find_sheet(path, list(sheets), wanted)
            sheets[name].reset_dimensions()  # some programs state a wrong size, which would cut the table short
            cells = _collect(path, _as_text(sheets[name].iter_rows(values_only=True))).cells
    except (InputError, MemoryError):
        raise
    except Exception as error:  # noqa: BLE001 - openpyxl lets through whatever the ZIP and XML parsers raise
        raise InputError(f"{path} is a ZIP file, but not a readable .xlsx workbook ({error!s:.100}).") from None

    remarks = []
    if wanted is None and len(shown) > 1:
        remarks.append(f"The sheet '{name}' was read. --sheet names another: {', '.join(shown[1:])}.")
    return Sheet(cells, pd.Series(cells.shape[1], index=cells.index), remarks)


def _find_sheet(path: Path, names: list[str], wanted: str) -> str:
    for name in names:
        if name.casefold() == wanted.casefold():
            return name
    raise InputError(f"{path} has no sheet called '{wanted}'. It has: {', '.join(names)}.")


def _as_text(rows: Iterable[Sequence[object]]) -> Iterator[list[str]]:
    for row in rows:
        yield [_cell_text(value) for value in row]


def _cell_text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if isinstance(value, datetime.timedelta):
        return str(value.total_seconds())
    return str(value)


def _too_large(path: Path) -> InputError:
    return InputError(f"{path} holds more than {MAX_BYTES // 10**6} MB: split it, or use the Python API.")
