"""Turn the text of a table's dates and times of day into numbers. pandas does the parsing."""

from __future__ import annotations

import re

import pandas as pd

from spikerig.support.errors import InputError

DATE_ORDERS = ("dmy", "mdy")

_CLOCK = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?"
_AFTER_THE_DAY = rf"(?:(?:t|,? ){_CLOCK}(?: ?(?:z|utc|gmt|[-+]\d\d(?::?\d\d)?))?)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d{4}-(?:0[1-9]|1[0-2])"
_YEAR_LAST = r"\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d"
_MONTH_NAMED = rf"\d\d?[-. ]+{_MONTH}[-, ]+(?:\d\d)?\d\d|{_MONTH} (?:\d\d?,? )?\d{{4}}"

DATE = re.compile(rf"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_MONTH_NAMED}){_AFTER_THE_DAY}", re.IGNORECASE)
TIME_OF_DAY = re.compile(r"(?:[01]?\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?(?: ?[ap]m)?", re.IGNORECASE)
_DAY_AND_MONTH = r"^(\d\d?)([-/.])(\d\d?)([-/.]\d.*)"
_N_MONTHS = 12
_EPOCH = pd.Timestamp("1970-01-01", tz="UTC")


def parse_dates(text: pd.Series[str], order: str | None, where: str) -> pd.Series[float]:
    """Return the days since 1970, with NaN for each cell that is not a date. A time without a zone counts as UTC.

    Args:
        text: A column's filled cells, under their rows' numbers.
        order: One of `DATE_ORDERS`, for dates such as 01/02/2024. By default, the column must show which it is.
        where: The file and the column, to name in an error.
    """
    text = text.where(text.map(DATE.fullmatch).notna(), "")
    parts = text.str.extract(_DAY_AND_MONTH).dropna()
    if len(parts):
        first, mark, second, rest = (parts[column] for column in parts)
        is_day_first = (order or _find_order(parts, where)) == "dmy"
        month, day = (second, first) if is_day_first else (first, second)
        # pandas reads the month first, but would silently swap the two where that fails.
        text.loc[parts.index] = (month + mark + day + rest).where(month.astype(int) <= _N_MONTHS, "")
    times = pd.to_datetime(text, format="mixed", utc=True, errors="coerce")
    return (times - _EPOCH) / pd.Timedelta(days=1)


def parse_times_of_day(text: pd.Series[str]) -> pd.Series[float]:
    """Return the hours since midnight, with NaN for each cell that is not a time of day."""
    on_the_first_day = ("1970-01-01 " + text).where(text.map(TIME_OF_DAY.fullmatch).notna(), "")
    times = pd.to_datetime(on_the_first_day, format="mixed", utc=True, errors="coerce")
    return (times - _EPOCH) / pd.Timedelta(hours=1)


def _find_order(parts: pd.DataFrame, where: str) -> str:
    """Tell from any number above 12 whether days or months come first. With dots, it is always days."""
    first = parts[0].astype(int)
    second = parts[2].astype(int)
    n_day_first = (first > _N_MONTHS).sum()
    n_month_first = (second > _N_MONTHS).sum()
    if n_day_first or n_month_first:
        return "dmy" if n_day_first >= n_month_first else "mdy"
    is_doubtful = (first != second) & (parts[1] != ".")
    if is_doubtful.any():
        doubtful = parts[is_doubtful].iloc[0]
        raise InputError(
            f"{where}, row {doubtful.name}: in {''.join(doubtful)}, the day or the month could come first. "
            "Pass --dates dmy or --dates mdy."
        )
    return "dmy"
