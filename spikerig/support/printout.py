"""Lines and tables that describe a result, and their two forms: plain text, and HTML for a notebook."""

from __future__ import annotations

import html
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from spikerig.support.text import printable

_MAX_ROWS = 40  # of a table that is shortened
_COLUMN_GAP = "  "


class Table(NamedTuple):
    """A `header` of column titles, over `rows` of cells. A title that starts with '>' aligns its column to the right.

    Example:
        >>> Table(["Network", ">Accuracy"], [["Evolved", "98.6%"]])
    """

    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def shortened(self) -> Table:
        """Return the table with one row in place of its middle, if it is too long to take in at a glance."""
        if len(self.rows) <= _MAX_ROWS:
            return self
        n_at_each_end = _MAX_ROWS // 4
        blanks = [""] * (len(self.header) - 1)
        gap = [f"({len(self.rows) - 2 * n_at_each_end:,} more)", *blanks]
        return Table(self.header, [*self.rows[:n_at_each_end], gap, *self.rows[-n_at_each_end:]])


class Line(NamedTuple):
    """Some sentences. Only a terminal shows their `style`, which is one of Rich's, such as "bold red"."""

    text: str
    style: str = ""


Part: TypeAlias = Line | Table


class Printable(ABC):
    """A result that prints as its `printout`, and that a notebook shows as HTML."""

    @abstractmethod
    def printout(self) -> list[Part]:
        """Return the lines and the tables that describe this object."""

    def __str__(self) -> str:
        return as_text(self.printout())

    def __repr__(self) -> str:
        return str(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython calls this for the plain text of a result."""
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return as_html(self.printout())


def format_cell(cell: object) -> str:
    """Return a cell's text. A whole number gets commas between its thousands."""
    return f"{cell:,}" if type(cell) is int else printable(str(cell))


def format_shape(shape: Sequence[int]) -> str:
    """Return a shape as in "3x32x32"."""
    return "x".join(map(str, shape))


def as_text(parts: Iterable[Part]) -> str:
    """Join the `parts`, with an empty line on each side of a table."""
    text = ""
    for part in parts:
        if isinstance(part, Table):
            text = f"{text.rstrip()}\n\n{_table_as_text(part)}\n\n"
        else:
            text += printable(part.text) + "\n"
    return text.strip("\n")


def as_html(parts: Iterable[Part]) -> str:
    """Return the `parts` as a fragment of HTML, in which all text is escaped."""
    elements = []
    for part in parts:
        if isinstance(part, Table):
            elements.append(_table_as_html(part))
        else:
            elements.append(f'<p style="white-space: pre-wrap">{html.escape(printable(part.text))}</p>')
    # The two classes keep MathJax from reading a name with dollar signs as a formula.
    return '<div class="tex2jax_ignore mathjax_ignore">\n' + "\n".join(elements) + "\n</div>"


def _cells(table: Table) -> list[list[str]]:
    """Return the text of every cell, with the titles as the first row."""
    titles = [title.removeprefix(">") for title in table.header]
    return [[format_cell(cell) for cell in row] for row in [titles, *table.rows]]


def _table_as_text(table: Table) -> str:
    rows = _cells(table)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = []
    for row in rows:
        padded = []
        for title, width, cell in zip(table.header, widths, row, strict=True):
            padded.append(cell.rjust(width) if title.startswith(">") else cell.ljust(width))
        lines.append(_COLUMN_GAP.join(padded).rstrip())
    return "\n".join(lines)


def _table_as_html(table: Table) -> str:
    sides = ["right" if title.startswith(">") else "left" for title in table.header]

    def html_row(tag: str, cells: Sequence[str]) -> str:
        elements = [
            f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>'
            for side, cell in zip(sides, cells, strict=True)
        ]
        return f"<tr>{''.join(elements)}</tr>"

    titles, *rows = _cells(table)
    body = "\n".join(html_row("td", row) for row in rows)
    return f"<table>\n<thead>{html_row('th', titles)}</thead>\n<tbody>\n{body}\n</tbody>\n</table>"
