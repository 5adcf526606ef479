"""Find out what each column of a table holds, and turn it into numbers.

Nothing here looks at the labels, or learns a value from the rows. Missing cells stay NaN and categories get a code
each: filling and encoding them is left to each fold of a cross-validation.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from spikerig.host.data import table_dates, table_numbers
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError

NUMBERS = "numbers"
BOOLEANS = "booleans"
DATES = "dates"
TIMES = "times of day"
CATEGORIES = "categories"
TEXT = "text"
EMPTY = "nothing"

MOST_OF_A_COLUMN = 0.8  # with this share of numbers or dates, a column's other cells are mistakes
_FEW_VALUES = 10  # a column with no more than these, such as 0, 1, 2 and 3+, may mix numbers and words
_LONGEST_CASED_NAME = 3  # characters; in names this short, such as the genotypes Aa and AA, letter case matters
_BOOLEAN_WORDS = (("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t"))

# What R, pandas, SQL, Stata, Weka and spreadsheets write for no value. "None" and "Na" are likelier to be classes.
_MISSING = r"|NA|na|NaT|(?i:<na>|n/a|n\.a\.|#n/a|#nv|#[a-z]+(/0)?[!?]|nan|null|\\n)|\?|\."
_MISSING_AMONG_NUMBERS = "(?i)none|na"
_PLUSES = r"\++"
_DASHES = "[-\u2013\u2014]+"


@dataclass(frozen=True)
class Column:
    """A column as it was understood.

    Attributes:
        kind: What it holds: one of this module's constants, from `NUMBERS` to `EMPTY`.
        values: A number for each row, or NaN where the cell is missing. For categories and text, it is a code.
        names: For categories and text, the cell that each code stands for.
        unit: For numbers, the unit that stood beside each.
    """

    kind: str
    values: Array
    names: Sequence[str] = ()
    unit: str = ""

    @property
    def filled(self) -> Array:
        """The values of the cells that are not missing."""
        return np.asarray(self.values[~np.isnan(self.values)])


def read_columns(
    path: Path, cells: pd.DataFrame, decimal: str | None, dates: str | None, categories: Collection[str] = ()
) -> dict[str, Column]:
    """Read each column of `cells`, or refuse the first cell that does not fit its column.

    Args:
        path: The table's file, to name in an error.
        cells: Text, under the columns' names and the rows' numbers.
        decimal: The decimal mark. By default, it is inferred from the numbers.
        dates: Whether days or months come first, if the dates do not show it.
        categories: Columns that hold categories, whatever their cells look like.
    """
    columns = {}
    numeric = {}  # the filled cells of each column of numbers, which must wait for the table's decimal mark
    units = {}
    for name in cells.columns:
        text = cells[name]
        if name in categories:
            columns[name] = _as_categories(text, CATEGORIES)
        elif table_numbers.plain_numbers(text) is not None:
            numeric[name] = text
        else:
            filled = filled_cells(text)
            bare, units[name] = table_numbers.bare_numbers(filled)
            if column := _as_booleans_or_times(path, text, filled, dates):
                columns[name] = column
            elif holds_numbers(bare):
                numeric[name] = bare
            else:
                columns[name] = _as_categories(text)

    for name, numbers in _parse_numbers(path, numeric, decimal).items():
        values = _checked(path, cells[name], numbers, "a finite number")
        columns[name] = Column(NUMBERS, values, unit=units.get(name, ""))
    return {name: columns[name] for name in cells.columns}


def are_missing(text: pd.Series[str]) -> pd.Series[bool]:
    """Tell which cells of a column stand for no value."""
    is_missing = text.str.fullmatch(_MISSING)
    if not text.str.fullmatch(_PLUSES).any():  # "-" means missing, unless "+" is a value too
        is_missing |= text.str.fullmatch(_DASHES)
    return is_missing.astype(bool)


def filled_cells(text: pd.Series[str]) -> pd.Series[str]:
    """Return the cells that have a value, if the column is one of numbers or dates. There, "None" is missing too."""
    return text[~(are_missing(text) | text.str.fullmatch(_MISSING_AMONG_NUMBERS))]


def one_spelling(names: Array) -> Array:
    """Give their commonest spelling to the `names` that differ only in letter case, spacing or a final full stop.

    Very short names are left as they are.
    """
    spellings, spelling_of_row, counts = np.unique(names, return_inverse=True, return_counts=True)
    commonest: dict[str, str] = {}
    chosen = spellings.copy()
    for i in np.argsort(-counts, kind="stable"):
        spelling = spellings[i]
        key = folded(spelling).removesuffix(".") if len(spelling) > _LONGEST_CASED_NAME else spelling
        chosen[i] = commonest.setdefault(key, spelling)
    return chosen[spelling_of_row]


def folded(name: str) -> str:
    """Return a form of `name` for comparing, in which letter case, spacing and the like make no difference."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _match(text: pd.Series[str], pattern: re.Pattern[str]) -> pd.Series[bool]:
    return text.map(pattern.fullmatch).notna()


def _as_booleans_or_times(path: Path, text: pd.Series[str], filled: pd.Series[str], order: str | None) -> Column | None:
    """Read a column whose `filled` cells are booleans, dates or times of day, or which has none."""
    if filled.empty:
        return Column(EMPTY, np.full(len(text), np.nan)) if are_missing(text).all() else None
    words = filled.str.lower()
    distinct_words = set(words.unique())
    for false, true in _BOOLEAN_WORDS:
        if distinct_words <= {false, true}:
            return Column(BOOLEANS, (words == true).astype(float).reindex(text.index).to_numpy())
    if _match(filled, table_dates.DATE).mean() >= MOST_OF_A_COLUMN:
        days = table_dates.parse_dates(filled, order, f"{path}, column '{text.name}'")
        return Column(DATES, _checked(path, text, days, "a date like the column's others"))
    if _match(filled, table_dates.TIME_OF_DAY).all():
        return Column(TIMES, _checked(path, text, table_dates.parse_times_of_day(filled), "a time of day"))
    return None


def holds_numbers(filled: pd.Series[str]) -> bool:
    """Tell whether a column is meant to hold numbers, though a few of its cells may be mistakes."""
    is_like_a_number = _match(filled, table_numbers.LIKE_A_NUMBER)
    if not any(table_numbers.parse_numbers(filled[is_like_a_number], mark).notna().any() for mark in ".,"):
        return False  # it holds words, or codes such as 1.2.3
    if is_like_a_number.all():
        return True
    has_few_values = filled.nunique() <= min(_FEW_VALUES, len(filled) / 2)
    words_recur = filled[~is_like_a_number].value_counts().min() > 1
    return bool(is_like_a_number.mean() >= MOST_OF_A_COLUMN and not (has_few_values and words_recur))


def _parse_numbers(
    path: Path, columns: Mapping[str, pd.Series[str]], decimal: str | None
) -> dict[str, pd.Series[float]]:
    """Parse all the columns of numbers, with one decimal mark. A cell that is no number becomes NaN."""
    plain = {name: table_numbers.plain_numbers(text) for name, text in columns.items()}
    if decimal is None and any(values is None for values in plain.values()):
        decimal = table_numbers.find_decimal_mark(path, columns)
    numbers = {}
    for name, text in columns.items():
        if plain[name] is None or decimal == ",":
            numbers[name] = table_numbers.parse_numbers(text, decimal or ".")
        else:
            numbers[name] = pd.Series(plain[name], text.index)
    return numbers


def _checked(path: Path, text: pd.Series[str], parsed: pd.Series[float], expected: str) -> Array:
    """Refuse the first filled cell that could not be `parsed`. Return a value for every row, NaN for a missing one."""
    faults = parsed.index[~np.isfinite(parsed)]
    if len(faults):
        raise InputError(
            f"{path}, row {faults[0]}, column '{text.name}': '{text[faults[0]]:.40}' is not {expected}. "
            "Correct it or empty it, or name the column with --category or --keep."
        )
    return parsed.reindex(text.index).to_numpy(float)


def _as_categories(text: pd.Series[str], kind: str | None = None) -> Column:
    """Give each distinct cell a code. Unless the `kind` is given, a column whose cells seldom recur is mere text."""
    is_filled = ~are_missing(text).to_numpy()
    names, codes = np.unique(one_spelling(text.to_numpy(object)[is_filled]), return_inverse=True)
    values = np.full(len(text), np.nan)
    values[is_filled] = codes
    seldom_recur = len(names) > max(len(codes) / 2, 2)
    return Column(kind or (TEXT if seldom_recur else CATEGORIES), values, names.tolist())
