"""Turn the text of a table's cells into numbers, as they are written in any locale.

`1,234.5`, `1.234,5` and `1 234,5` are all the same number. One table has one decimal mark throughout.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from spikerig.support.arrays import Array
from spikerig.support.errors import InputError

_MINUS_SIGN = "\u2212"  # what a word processor puts for a hyphen
_THOUSANDS_MARKS = ".,' \u00a0\u202f\u2019"  # the last three are two no-break spaces and a curly apostrophe
_EXPONENT = r"(?:[eE][-+]?\d+)?"

_ONE_DOUBTFUL_MARK = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # 1,234 may be more than a thousand, or less than two
_ONLY_THOUSANDS_MARKS = r"[-+]?\d{1,3}((\.\d{3}){2,}|(,\d{3}){2,})"  # 1,234,567
# A number with a point or a comma before its last digits. The group captures that mark: the comma in 1.234,5.
_LAST_MARK = "^[-+\u2212]?" + "(?:[\\d.,' \u00a0\u202f]*\\d)?" + r"([.,])\d+" + _EXPONENT + "$"
_CURRENCY = "[$€£¥₹]"
_UNIT = rf"[%‰]|{_CURRENCY}|°?[^\W\d_]{{1,4}}(?:/[^\W\d_]{{1,3}})?|°"
_WITH_UNIT = rf"^(?P<sign>[-+]?)(?P<before>{_CURRENCY}?) ?(?P<number>[-+]?[\d.,' ]*\d{_EXPONENT}) ?(?P<after>{_UNIT})?$"

# What is meant as a number, even if it cannot be read as one.
LIKE_A_NUMBER = re.compile(rf"[-+{_MINUS_SIGN}]?(?:[\d{_THOUSANDS_MARKS}]*\d[.,]?{_EXPONENT}|(?i:inf|infinity))")


def plain_numbers(text: pd.Series[str]) -> Array | None:
    """Return the numbers of a column that has only finite ones, as Python writes them. This is the quick way."""
    try:
        values = text.to_numpy(object).astype(float)
    except ValueError:
        return None
    has_underscores = "_" in "".join(text.to_numpy(object))  # Python reads the code 3_1 as 31
    return values if np.isfinite(values).all() and not has_underscores else None


def bare_numbers(text: pd.Series[str]) -> tuple[pd.Series[str], str]:
    """Rewrite accountants' negatives, (5) and 5-, as -5, and remove a unit that every cell has. Return that too."""
    text = text.str.normalize("NFKC").str.replace(_MINUS_SIGN, "-")
    text = text.str.replace(r"^\(([^-+]*\d[^-+]*)\)$", r"-\1", regex=True)
    text = text.str.replace(r"^([\d.,]+)-$", r"-\1", regex=True)
    parts = text.str.extract(_WITH_UNIT).fillna("")
    units = (parts["before"] + parts["after"]).unique()
    if len(units) == 1 and units[0]:
        return parts["sign"] + parts["number"], str(units[0])
    return text, ""


def parse_numbers(text: pd.Series[str], decimal: str) -> pd.Series[float]:
    """Return a column's numbers, with NaN for each cell that is not one."""
    point = f"[{decimal}]"
    thousands_mark = f"[{_THOUSANDS_MARKS.replace(decimal, '')}]"

    has_thousands_marks = text.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({thousands_mark}\d{{3}})+({point}\d*)?")
    text = text.mask(has_thousands_marks, text.str.replace(thousands_mark, "", regex=True))

    is_number = text.str.fullmatch(rf"[-+]?(\d+{point}?\d*|{point}\d+){_EXPONENT}")
    return text.str.replace(",", ".").where(is_number).astype(float)


def find_decimal_mark(path: Path, columns: Mapping[str, pd.Series[str]]) -> str:
    """Infer the decimal mark, by a majority of the numbers that can be read in only one way.

    For example, 0,5 and 1.234,5 vote for the comma. 1,234 is ambiguous and 1,234,567 has no decimals, so neither votes.
    """
    cells = pd.concat(columns)
    is_doubtful = cells.str.fullmatch(_ONE_DOUBTFUL_MARK)
    telling = cells[~is_doubtful & ~cells.str.fullmatch(_ONLY_THOUSANDS_MARKS)]
    marks = telling.str.extract(_LAST_MARK, expand=False).dropna()
    if not marks.empty:
        return str(marks.mode().iloc[0])

    doubtful_commas = cells[is_doubtful & cells.str.contains(",")]
    if not doubtful_commas.empty:
        column, row = doubtful_commas.index[0]
        raise InputError(
            f"{path}, row {row}, column '{column}': the comma in {doubtful_commas.iloc[0]} could mark decimals or "
            "thousands. Pass --decimal , or --decimal ."
        )
    return "."
