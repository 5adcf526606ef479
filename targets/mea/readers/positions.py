"""Where electrodes lie: from a table of positions, or from names that give a well, a column and a row."""

from __future__ import annotations

import csv
import math
import os
import re
from collections.abc import Sequence

import numpy as np

from spikerig.support.arrays import Array
from spikerig.support.delimited import open_rows
from spikerig.support.errors import InputError
from spikerig.support.files import existing_file

PLATE_ELECTRODE = re.compile(r"(?P<well>[A-Z]\d\d?)_(?P<electrode>\d\d)")  # such as D3_31
_COLUMN_AND_ROW = re.compile(r"[1-8][1-8]")  # as on arrays of up to 8 by 8


def well_of(name: str) -> str | None:
    """Return the well of the electrode called `name`, such as "D3" for "D3_31", or None if it is on no plate."""
    match = PLATE_ELECTRODE.fullmatch(name)
    return match["well"] if match else None


def columns_and_rows(names: Sequence[str]) -> Array | None:
    """Read each name as a column and a row, as in "31" or "D3_31". Return None unless every name has that form."""
    digits = [name[-2:] if well_of(name) else name for name in names]
    if not digits or not all(_COLUMN_AND_ROW.fullmatch(pair) for pair in digits):
        return None
    return np.array([(int(pair[0]), int(pair[1])) for pair in digits])


def read_positions(path: str | os.PathLike[str], names: Sequence[str]) -> Array:
    """Return x and y for each of the `names`, from a table with the columns channel, x and y, in micrometres."""
    path = existing_file(path)
    places: dict[str, tuple[float, float]] = {}
    try:
        with open_rows(path, ["channel", "x", "y"], replace_bad_bytes=True) as rows:
            for row in rows:
                if not any(cell.strip() for cell in row):
                    continue
                name, x, y = (row[column].strip() if column < len(row) else "" for column in rows.positions)
                place = (_micrometres(x, rows.delimiter), _micrometres(y, rows.delimiter))
                if not np.isfinite(place).all() or name.upper() in places:
                    raise InputError(f"Line {rows.line} must have a channel of its own, and numbers for x and y.")
                places[name.upper()] = place
    except (InputError, csv.Error) as error:
        raise InputError(f"{path} is not a table of positions. {error}") from None
    missing = [name for name in names if name.upper() not in places]
    if missing:
        raise InputError(f"{path} lacks {len(missing):,} of the {len(names):,} channels, such as '{missing[0]}'.")
    return np.array([places[name.upper()] for name in names]).reshape(-1, 2)


def _micrometres(cell: str, delimiter: str) -> float:
    has_decimal_commas = delimiter == ";"
    try:
        return float(cell.replace(",", ".") if has_decimal_commas else cell)
    except ValueError:
        return math.nan
