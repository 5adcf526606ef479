"""Find a table's header and its rows of data, among titles, units, totals and notes.

A *measured* column is one that holds numbers or dates. A row of names or of units has words in such a column, and that
is how it is told from a row of data.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from spikerig.host.data.table_columns import MOST_OF_A_COLUMN, are_missing, folded
from spikerig.host.data.table_dates import DATE
from spikerig.host.data.table_files import Sheet
from spikerig.host.data.table_numbers import LIKE_A_NUMBER
from spikerig.support.delimited import HEAD_ROWS
from spikerig.support.errors import InputError
from spikerig.support.text import counted

_SUMMARY = re.compile(r"(?i)(grand )?(totals?|sum|mean|average):?")
_FEWEST_COLUMNS_WITH_NOTES = 3  # in a narrower table, a row with one cell is likelier to be data


class Cells(NamedTuple):
    """A table's data.

    Attributes:
        text: The cells, under the columns' names and the row numbers that a spreadsheet would show. Only the first
            name may be empty.
        remarks: What a user should know about how they were found.
    """

    text: pd.DataFrame
    remarks: Sequence[str]


def find_cells(path: Path, sheet: Sheet, label: str | None, named: Sequence[str], header: bool | None) -> Cells:
    """Return the data in `sheet`.

    Args:
        path: The table's file, to name in an error.
        sheet: Its rows.
        label: The name of the label column, which helps to find the header.
        named: All the columns that the user has named. A row that has one of these names is no data.
        header: Whether the table has a header. By default, its first row decides.
    """
    cells = sheet.cells
    if len(cells) < 2:
        raise InputError(f"{path} needs a header and rows below it, or several rows of data.")
    names_given = {folded(name) for name in named if not _is_position(name, cells)}
    label_name = folded(label) if label is not None and folded(label) in names_given and header is not False else None
    top, has_header = _find_top(cells.iloc[:HEAD_ROWS], label_name, names_given, header)
    body = cells.iloc[top + has_header :]
    remarks = list(sheet.remarks)
    if top:
        remarks.append(f"The table starts in row {cells.index[top]}. What is above it was passed over.")

    if has_header:
        titles = cells.iloc[top]
        body = body.loc[:, (titles != "") | (body != "").any()]
        names = titles[body.columns].tolist()
        _check_header(path, names, body)
    else:
        body = body.loc[:, (body != "").any()]
        names = [f"column {int(position) + 1}" for position in body.columns]
        remarks.append(
            f"Row {cells.index[top]} was read as data, and the columns are named by their places. "
            "If it is a header, pass --header."
        )

    for what, rows in _rows_without_data(body, names if has_header else None).items():
        if len(rows):
            remarks.append(f"{_listed(rows)} passed over, as {what}.")
            body = body.drop(rows, errors="ignore")
    if body.empty:
        raise InputError(f"{path} has no rows below its header.")
    short_rows = body.index[sheet.widths[body.index] <= int(body.columns[-1])]
    if len(short_rows):
        remarks.append(f"{_listed(short_rows)} short of cells. The last ones count as missing: check that this is so.")
    return Cells(body.set_axis(names, axis=1), remarks)


def _is_position(name: str, cells: pd.DataFrame) -> bool:
    return name.isascii() and name.isdigit() and len(name) < 10 and int(name) <= cells.shape[1]


def _listed(rows: pd.Index[int]) -> str:
    if len(rows) == 1:
        return f"Row {rows[0]} was"
    return f"{counted(len(rows), 'row')}, of which the first is row {rows[0]}, were"


def _find_top(head: pd.DataFrame, label: str | None, names: set[str], header: bool | None) -> tuple[int, bool]:
    """Return the position of the table's first row, and whether that is a header.

    It is the first row that names the `label`, or else the first full row. A row is full if it has text in every column
    that is in use, apart from the first. A column is in use if most of the top rows fill it.
    """
    if label is not None:  # the label finds the header even below a title row that is full too
        contains_label = head.map(folded).eq(label).any(axis=1)
        if contains_label.any():
            return int(contains_label.argmax()), True

    is_filled = head != ""
    is_filled = is_filled.loc[:, is_filled.mean() > 0.5]
    is_half_full = is_filled.mean(axis=1) >= 0.5
    if is_filled.shape[1] > 1:
        is_filled = is_filled.iloc[:, 1:]  # a first column that holds the rows' names may have no name itself
    top = int(is_filled.all(axis=1).argmax())  # a title leaves cells empty, and a header does not

    def is_data(position: int) -> bool:
        row = head.iloc[position]
        return not names & set(row.map(folded)) and _looks_like_data(row, head.iloc[position + 1 :])

    if header or not (header is False or is_data(top)):
        return top, True
    # Rows of data with missing cells may come before the first full one, and so may a header that lacks a name.
    while top and (head.iloc[top - 1].map(_is_measurement).any() or is_half_full.iloc[top - 1]):
        if not is_data(top - 1):
            is_header = header is None and (head.iloc[top - 1] != "").sum() > 1 and is_half_full.iloc[top - 1]
            return (top - 1, True) if is_header else (top, False)
        top -= 1
    return top, False


def _is_measurement(cell: str) -> bool:
    return bool(LIKE_A_NUMBER.fullmatch(cell) or DATE.fullmatch(cell))


def _measured_columns(rows: pd.DataFrame) -> list[int]:
    columns = []
    for column in rows.columns:
        filled = rows[column][~are_missing(rows[column])]
        if len(filled) and filled.map(_is_measurement).mean() >= MOST_OF_A_COLUMN:
            columns.append(int(column))
    return columns


def _looks_like_data(row: pd.Series[str], below: pd.DataFrame) -> bool:
    """Tell whether `row` is like the rows `below` it. The names 0, 1, 2... are not, as they are pandas' default."""
    filled = row[~are_missing(row)]
    if filled.tolist() == [str(number) for number in range(len(filled))]:
        return False
    measured = filled.index.intersection(_measured_columns(below))
    if not filled[measured].map(_is_measurement).all():
        return False

    # Names may be numbers too, such as years or wavelengths. Then a column of categories tells.
    recurs = []
    for column in filled.index.difference(measured):
        counts = below[column].value_counts()
        if len(counts) and counts.min() > 1 and filled[column] not in counts:
            return False
        recurs.append(filled[column] in counts)
    return len(measured) > 0 or all(recurs)


def _check_header(path: Path, names: list[str], body: pd.DataFrame) -> None:
    if "" in names[1:]:
        column = names.index("", 1)
        row = (body.iloc[:, column] != "").idxmax()
        raise InputError(f"{path}, row {row}, column {column + 1}: the header has no name for this cell.")
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{path} has two columns called '{name}'.")


def _rows_without_data(body: pd.DataFrame, names: list[str] | None) -> dict[str, pd.Index[int]]:
    """Return the numbers of the rows that are no data, under what they are."""
    if len(body) < 2:
        return {}
    found = {}
    if names is not None:
        suspects = body[body.iloc[:, -1] == names[-1]]
        found["a repeat of the header"] = suspects.index[(suspects == names).all(axis=1)]
        units = body.iloc[0][_measured_columns(body.iloc[1:HEAD_ROWS])]
        units = units[~are_missing(units)]
        has_only_dashes = are_missing(body.iloc[0]).all() and (body.iloc[0] == "-").any()
        if has_only_dashes or (len(units) > 1 and not units.str.contains(r"^\W*\d").any()):
            found["the columns' units"] = body.index[:1]

    end = len(body)
    while end > 1 and _is_note(body.iloc[end - 1]):
        end -= 1
    found["notes below the table"] = body.index[end:]

    last = body.iloc[end - 1]
    for column, cell in last[last != ""].head(1).items():
        if _SUMMARY.fullmatch(cell) and (body[column] == cell).sum() == 1:
            found["a summary of the others"] = body.index[end - 1 : end]
    return found


def _is_note(row: pd.Series[str]) -> bool:
    """Tell whether a row has only words in its first cell."""
    return len(row) >= _FEWEST_COLUMNS_WITH_NOTES and not any(row.iloc[1:]) and not _is_measurement(row.iloc[0])
