"""Decide whether a column is a feature, and say in words what is done with it.

A column that only identifies or orders the rows is no feature. In a table that is sorted by class, it would give the
class away, and a score would be high for nothing.
"""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from spikerig.host.data.table_columns import BOOLEANS, CATEGORIES, DATES, EMPTY, NUMBERS, TEXT, TIMES, Column
from spikerig.support.arrays import Array, is_whole

MOST_CATEGORIES = 30  # the inputs that one column may become; its rarest categories share the last

FEATURE = "feature"
LEFT_OUT = "left out"

_ID_NAME = r"(?i: (.*[\W_])? id | id [\W_] .* ) | .*[a-z] (Id|ID)"  # id, sample_id, id_sample, PassengerId
_COUNTER_NAME = r"""
    (?i:
        (.*[\W_])? (id|index|idx|row|no|nr|\#) \.?   # index, Sample No.
      | row .? (id|num.*)                            # RowNumber
      | unnamed:[ ]0                                 # what pandas calls an index that has no name
    )
"""
_IDENTIFIER = re.compile(_ID_NAME, re.VERBOSE)
_IDENTIFIER_OR_COUNTER = re.compile(f"{_ID_NAME} | {_COUNTER_NAME}", re.VERBOSE)
# The fewest rows with which a column is taken for an ID by its name, and by its values alone.
_FEWEST_IDENTIFIED_ROWS = 3
_FEWEST_COUNTED_ROWS = 10  # in fewer, measurements can be consecutive by chance


class Treatment(NamedTuple):
    """What is done with one column.

    Attributes:
        name: The column's name.
        holds: What it was found to hold, such as "numbers" or "dates".
        role: "feature", "left out", "label", "group" or "kept".
        missing: The number of its cells that are missing.
        action: What is done with it, in words.
    """

    name: str
    holds: str
    role: str
    missing: int
    action: str


def treat(name: str, column: Column, must_use: bool) -> Treatment:
    """Decide on a column that the user has given no other role. With `must_use`, only an empty one is left out."""
    n_missing = len(column.values) - len(column.filled)
    if not len(column.filled):
        return Treatment(name, EMPTY, LEFT_OUT, n_missing, "Left out, as it is empty.")
    if not must_use and (reason := _reason_to_leave_out(name, column)):
        return Treatment(name, column.kind, LEFT_OUT, n_missing, f"Left out, as {reason}. --use makes it a feature.")
    return Treatment(name, column.kind, FEATURE, n_missing, _describe_feature(column, n_missing))


def only_numbers_the_rows(name: str, column: Column) -> bool:
    """Tell whether a column is an ID: distinct whole numbers, which have an ID's name or are nearly consecutive."""
    values = column.filled
    n_rows = len(values)
    if column.kind != NUMBERS or n_rows < _FEWEST_IDENTIFIED_ROWS or not is_whole(values):
        return False
    if len(np.unique(values)) < n_rows:
        return False
    if _IDENTIFIER_OR_COUNTER.fullmatch(name):
        return True
    if n_rows < _FEWEST_COUNTED_ROWS or "rank" in name.lower():
        return False

    # Since they were numbered, the rows may have been shuffled (3, 1, 2), or up to half of them removed (1, 3, 4, 6).
    span = np.ptp(values) + 1
    has_no_gaps = span == n_rows
    return bool(has_no_gaps or (_is_ordered(values) and span <= 2 * n_rows))


def _reason_to_leave_out(name: str, column: Column) -> str | None:
    if only_numbers_the_rows(name, column):
        return "it only numbers the rows"
    if _IDENTIFIER.fullmatch(name) and (column.kind == CATEGORIES or is_whole(column.filled)):
        return "its name is an ID's. To keep the rows that share an ID in one fold, pass it as --group"
    if column.kind == TEXT:
        return f"its {len(column.names):,} values, such as '{column.names[-1]:.20}', seldom recur"
    if column.kind in (DATES, TIMES) and len(column.filled) >= _FEWEST_COUNTED_ROWS and _is_ordered(column.filled):
        return "it only puts the rows in order"
    return None


def _is_ordered(values: Array) -> bool:
    steps = np.diff(values)
    return bool((steps > 0).all() or (steps < 0).all())


def _describe_feature(column: Column, n_missing: int) -> str:
    if column.names:
        n_categories = len(column.names)
        action = f"One input for each category, of which it has {n_categories:,}."
        if n_categories + bool(n_missing) > MOST_CATEGORIES:
            action += f" All but the {MOST_CATEGORIES - 1} commonest share one."
        return action + (" Missing cells are a category too." if n_missing else "")
    actions = {
        NUMBERS: f"Used without the unit {column.unit}." if column.unit else "Used as it is.",
        BOOLEANS: "Used as 0 and 1.",
        DATES: "Used as days since 1970.",
        TIMES: "Used as hours since midnight.",
    }
    return actions[column.kind] + (" Missing cells get the median." if n_missing else "")
