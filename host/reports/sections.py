"""A report as plain data, which the command line prints and a page shows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from spikerig.support.printout import Table as Table


class Section(NamedTuple):
    """One part of a report.

    Attributes:
        heading: Its title.
        text: A remark, which is shown below the table.
        table: Its figures, if it has any.
        image: A data URL from `figures.py`. Only a page shows it.
        legend: The colour that each name has in the image.
    """

    heading: str
    text: str = ""
    table: Table | None = None
    image: str = ""
    legend: Mapping[str, str] | None = None
