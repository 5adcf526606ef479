"""Read and write tables, as people and spreadsheets save them.

A table has one row for each sample. A column is either a *feature*, an input, or *carried*: kept as text and not used
as an input, as the label is. The *label* is what is to be predicted: a class, or a real *target*.

Reading goes through these modules: `table_files` gives the rows as text, `table_cells` finds the header and the data,
`table_columns` turns each column into numbers, and `table_roles` decides which are features.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from spikerig.host.data import table_columns, table_roles
from spikerig.host.data.table_cells import find_cells
from spikerig.host.data.table_columns import NUMBERS, Column, are_missing, folded, one_spelling, read_columns
from spikerig.host.data.table_dates import DATE_ORDERS
from spikerig.host.data.table_files import read_sheet
from spikerig.host.data.table_numbers import bare_numbers
from spikerig.host.data.table_roles import FEATURE, LEFT_OUT, Treatment
from spikerig.support.arrays import Array
from spikerig.support.delimited import defuse_formula
from spikerig.support.errors import InputError, check_choice
from spikerig.support.file_kinds import FEATURES_TABLE
from spikerig.support.files import atomic_write, existing_file
from spikerig.support.text import counted

TASKS = ("classify", "regress")
_MOST_NUMBERED_CLASSES = 10  # a label with no more numbers than this holds classes
_MOST_COLUMNS_LISTED = 30

_FORMULA_WITHIN_A_CELL = re.compile(
    r"""
    (?<= [,;\t\r\n] )                                # after anything at which a spreadsheet may split the cell
    (?= [ "]* (?:
        [=@]                                         # comes the start of a formula,
      | [+-] (?! [\d.]* (?: $ | [,;\t\r\n] ) )       # or a sign that is not merely a number's
    ))
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class Table:
    """A table as it was read.

    Attributes:
        values: The features, as (rows, columns), with NaN for a missing cell and a code for a category.
        columns: The name of each feature.
        label: The name of the column that holds each row's class or target, if there is one.
        text: The columns that are only carried along, by name. The label and the `row_numbers` are among them.
        row_numbers: The names of the columns that were found to do no more than number the rows.
        labels: Each row's class, or "" if it has none. Or each row's real target, or NaN if it has none.
        groups: Each row's group, if a column of groups was named.
        categories: For each feature that holds categories, what its codes stand for.
        treatments: What is done with each column of the file.
        remarks: What else a user should know about how the table was read.
    """

    values: Array
    columns: Sequence[str]
    label: str | None = None
    text: Mapping[str, Array] = field(default_factory=dict)
    row_numbers: Sequence[str] = ()
    labels: Array | None = None
    groups: Array | None = None
    categories: Mapping[str, Sequence[str]] = field(default_factory=dict)
    treatments: Sequence[Treatment] = ()
    remarks: Sequence[str] = ()

    @property
    def is_regression(self) -> bool:
        """Whether the labels are real targets, and not classes."""
        return self.labels is not None and self.labels.dtype.kind == "f"

    @property
    def labelled_rows(self) -> Array:
        """The positions of the rows that have a label."""
        return np.empty(0, int) if self.labels is None else np.flatnonzero(_have_labels(self.labels))


def read_table(
    path: str | os.PathLike[str],
    label: str | None = None,
    keep: Sequence[str] = (),
    decimal: str | None = None,
    use: Sequence[str] = (),
    *,
    group: str | None = None,
    categories: Sequence[str] = (),
    task: str | None = None,
    dates: str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Table:
    """Read a CSV or TSV file, which may be gzipped, or an .xlsx workbook.

    Columns are named in any letter case, or by their places: "1", "2" and so on, or "first" and "last".

    Args:
        path: The file.
        label: The column that holds each row's class or real target.
        keep: Further columns to carry along.
        decimal: The decimal mark, for a table whose numbers do not show which it is.
        use: Columns that are features even if they seem only to identify the rows.
        group: The column that holds each row's group, such as its patient.
        categories: Columns that are features and hold categories, even if those are numbers.
        task: "classify" or "regress". By default, the labels decide.
        dates: "dmy" or "mdy", for a table whose dates do not show whether days or months come first.
        header: Whether the table has a header. By default, its first row decides.
        encoding: The text's encoding, if it is not UTF-8.
        sheet: The workbook's sheet. By default, the first.

    Example:
        >>> table = read_table("iris.csv", label="species")
        >>> table.values.shape, table.labels.shape
        ((150, 4), (150,))
    """
    path = existing_file(path)
    _check_options(label, decimal, task, dates)
    named = [name for name in (label, group, *keep, *use, *categories) if name is not None]
    cells, remarks = find_cells(path, read_sheet(path, encoding, sheet), label, named, header)
    names = cells.columns.tolist()

    def find(name: str) -> str:
        return _find_column(path, names, name)

    label = None if label is None else find(label)
    group = None if group is None else find(group)
    categorical = set(map(find, categories))
    used = set(map(find, use)) | categorical
    carried = {*map(find, keep), label, group, ""}  # a column with no name holds the rows' names
    if both := sorted(used & carried):
        raise InputError(f"The column '{both[0]}' cannot be both a feature and the label, the group or a kept column.")
    if label is not None and label == group:
        raise InputError(f"The column '{label}' cannot be both the label and the group.")

    # Real targets are read with the features, since one decimal mark holds for all of them.
    has_targets = label is not None and _holds_targets(cells[label], task)
    parsed = [name for name in names if name not in carried or (name == label and has_targets)]
    columns = read_columns(path, cells[parsed], decimal, dates, categorical)
    treatments = {name: _carried(name, cells[name]) for name in names}
    treatments |= {name: table_roles.treat(name, columns[name], name in used) for name in parsed if name != label}
    features = {name: columns[name] for name in names if treatments[name].role == FEATURE}
    if not features:
        reasons = [f" '{each.name}': {each.action}" for each in treatments.values() if each.role == LEFT_OUT]
        raise InputError(f"{path} has no feature.{''.join(reasons[:_MOST_COLUMNS_LISTED])}")

    labels = groups = None
    if label is not None:
        labels = _targets(path, label, columns[label]) if has_targets else _classes(cells[label])
        treatments[label] = _label_treatment(label, labels)
        remarks = [*remarks, *_label_remarks(path, cells[label], labels, features)]
    if group is not None:
        groups = _groups(path, cells[group])
        action = f"No fold divides one of its {counted(len(np.unique(groups)), 'group')}."
        treatments[group] = Treatment(group, "groups", "group", 0, action)
    left_out = [name for name in names if treatments[name].role == LEFT_OUT]
    return Table(
        values=np.column_stack([column.values for column in features.values()]),
        columns=list(features),
        label=label,
        text={name: cells[name].to_numpy(object) for name in names if name not in features},
        row_numbers=[name for name in left_out if table_roles.only_numbers_the_rows(name, columns[name])],
        labels=labels,
        groups=groups,
        categories={name: column.names for name, column in features.items() if column.names},
        treatments=list(treatments.values()),
        remarks=remarks,
    )


def write_table(path: str | os.PathLike[str], columns: Mapping[str, Array]) -> None:
    """Write named `columns` to `path` as CSV, or as TSV if its name ends in `.tsv`.

    Text that a spreadsheet would take for a formula gets a `'` in front.
    """
    cells: dict[int, Array | list[str]] = {}
    for position, column in enumerate(columns.values()):
        is_text = column.dtype.kind in "UO"
        cells[position] = [_defused(cell) for cell in column] if is_text else column
    header = [_defused(name) for name in columns]
    delimiter = "\t" if Path(path).suffix.lower() == ".tsv" else ","
    with atomic_write(path, FEATURES_TABLE) as file:
        pd.DataFrame(cells).to_csv(file, sep=delimiter, header=header, index=False, lineterminator="\r\n")


def _defused(cell: str) -> str:
    """Put a `'` before a formula at the start of a cell, and before one that follows a delimiter within the cell.

    A spreadsheet may split rows at another delimiter than ours, which would make a formula of the `=1` in `a;=1`.
    """
    return _FORMULA_WITHIN_A_CELL.sub("'", defuse_formula(cell))


def _find_column(path: Path, names: Sequence[str], wanted: str) -> str:
    """Return the one of `names` that the user means by `wanted`."""
    if wanted in names:
        return wanted
    matches = [name for name in names if folded(name) in (folded(wanted), f"column {wanted}")]
    places = {str(place): name for place, name in enumerate(names, start=1)} | {"first": names[0], "last": names[-1]}
    if not matches and folded(wanted) in places:
        return places[folded(wanted)]
    if len(matches) != 1:
        listed = ", ".join(names[:_MOST_COLUMNS_LISTED])
        raise InputError(f"{path} has {len(matches) or 'no'} columns called '{wanted}'. It has: {listed}.")
    return matches[0]


def _check_options(label: str | None, decimal: str | None, task: str | None, dates: str | None) -> None:
    if decimal not in (None, ".", ","):
        raise InputError(f"The decimal mark is '.' or ',', not '{decimal}'.")
    if dates is not None:
        check_choice("order of dates", dates, DATE_ORDERS)
    if task is not None:
        check_choice("task", task, TASKS)
        if label is None:
            raise InputError("--task needs --label, which names the column to predict.")


def _carried(name: str, text: pd.Series[str]) -> Treatment:
    action = "Carried along unread." if name else "Carried along unread, as the rows' names."
    return Treatment(name, table_columns.TEXT, "kept", int((text == "").sum()), action)


def _holds_targets(text: pd.Series[str], task: str | None) -> bool:
    """Tell whether labels are real targets: many different numbers, which have fractions or do not all recur."""
    if task is not None:
        return task == "regress"
    filled = table_columns.filled_cells(text)
    counts = filled.value_counts()
    if len(counts) <= _MOST_NUMBERED_CLASSES:
        return False
    bare, unit = bare_numbers(filled)
    if not table_columns.holds_numbers(bare):
        return False
    return bool(unit or counts.min() == 1 or bare.str.contains(r"[.,]\d*[1-9]").any())


def _targets(path: Path, name: str, column: Column) -> Array:
    if column.kind != NUMBERS:
        raise InputError(f"{path}, column '{name}': real targets must be numbers, but it holds {column.kind}.")
    return column.values


def _classes(text: pd.Series[str]) -> Array:
    return one_spelling(text.mask(are_missing(text), "").to_numpy(str))


def _have_labels(labels: Array) -> Array:
    return np.asarray(~np.isnan(labels) if labels.dtype.kind == "f" else labels != "")


def _label_treatment(name: str, labels: Array) -> Treatment:
    known = labels[_have_labels(labels)]
    n_missing = len(labels) - len(known)
    if labels.dtype.kind == "f":
        return Treatment(name, NUMBERS, "label", n_missing, "The real target. --task classify takes it for classes.")
    return Treatment(name, "classes", "label", n_missing, f"The label, with {len(np.unique(known)):,} classes.")


def _label_remarks(path: Path, text: pd.Series[str], labels: Array, features: Mapping[str, Column]) -> list[str]:
    """Point out the rows that have no label, and any column of categories that is as good as the label."""
    has_label = _have_labels(labels)
    if not has_label.any():
        raise InputError(f"{path}, column '{text.name}': every label is missing.")
    remarks = []
    unlabelled = text[~has_label]
    if len(unlabelled):
        remark = (
            f"The label is missing in {counted(len(unlabelled), 'row')}, first in row {unlabelled.index[0]}. "
            "Such rows get features, but are not scored."
        )
        if labels.dtype.kind != "f" and (spellings := [cell for cell in unlabelled.unique() if cell]):
            remark += f" If '{spellings[0]}' is a class, give it another name."
        remarks.append(remark)

    for name, column in features.items():
        has_categories = column.names or column.kind == table_columns.BOOLEANS
        if has_categories and pd.Series(labels[has_label]).groupby(column.values[has_label]).nunique().max() == 1:
            remarks.append(
                f"Each category of '{name}' has only one label, so that column gives the label away. "
                "If it names a source, such as a patient, pass it as --group."
            )
    return remarks


def _groups(path: Path, text: pd.Series[str]) -> Array:
    is_missing = are_missing(text)
    if is_missing.any():
        raise InputError(
            f"{path}, row {is_missing.idxmax()}, column '{text.name}': the group is missing. "
            "Fill it in, or remove the row."
        )
    # Spellings are merged even where they are short, since a group that is split in two would leak.
    return text.map(folded).to_numpy(str)
