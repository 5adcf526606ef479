"""Read a text table that has a row for each spike: an Axion spike list, or any table of times and channels."""

from __future__ import annotations

import math
import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from spikerig.support.arrays import Array
from spikerig.support.delimited import HEAD_ROWS, Rows, encoding_advice, open_rows, open_text
from spikerig.support.errors import InputError
from spikerig.support.notices import notify
from spikerig.targets.mea.readers.positions import PLATE_ELECTRODE
from spikerig.targets.mea.readers.table_header import Header, find_header, spaced_header, ticks_per_second
from spikerig.targets.mea.readers.trains import FORMATS, SpikeTrains

UNIT_CHOICES = "s, ms, us, ns, min, or a sampling rate such as 20kHz"
_MAX_QUOTED = 40  # characters of a bad cell that an error shows
_NO_NAME = {"", "NA", "N/A", "#N/A", "NAN", "NULL", "NONE", "-", "?"}
_WHOLE_DECIMAL = re.compile(r"\d+[.,]0+|\d\.\d+E\+\d\d")  # a channel's number as a float, such as 3.0 or 3.00e+00
_GROUPED_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
# Digits whose grouping cannot be mistaken, as in 1 204.5, 1'204.5 and 1.204,5.
_GROUPED_BY_SPACES = re.compile(r"[1-9]\d{0,2}([ ']\d{3})+([.,]\d*)?")
_GROUPED_BY_POINTS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+,\d*")
_SPREADSHEET_ERROR = re.compile(r"#N/A|#NV|#\S+[!?]")  # such as #DIV/0!
_WITH_UNIT = re.compile(r"(?P<number>.*\d) ?(?P<unit>[^\W\d]+)")  # such as 0.25 s
# Times of unknown unit cannot be milliseconds if that would put this share of a channel's spikes within 1 ms of the
# one before, which a cell's refractory period forbids.
_IMPOSSIBLE_SHARE = 0.2


def read_table(path: Path, time_unit: str | None, encoding: str | None) -> SpikeTrains:
    """Read the table at `path`. `time_unit` is needed if neither its header nor its times show their unit."""
    # An Axion list has free text only in its settings, which are not read, so bad bytes there do not matter.
    with open_text(path, encoding, replace_bad_bytes=True) as file:
        header = find_header(file)
    if header and "\0" in "".join(header.titles):  # as in UTF-16 that is read as UTF-8
        raise InputError(f"It {encoding_advice(encoding)}")
    columns = [header.titles[header.time], header.titles[header.channel]] if header else []
    with open_rows(path, columns, encoding=encoding, strict_quotes=bool(header), replace_bad_bytes=True) as rows:
        if header:
            table = _Table(header, rows, encoding)
            table.add_all(rows)
        else:
            table = _read_bare(path, rows, encoding)

    names = sorted(table.trains, key=_natural_order)
    trains = [np.frombuffer(table.trains[name]) for name in names]
    ticks = _ticks_per_second(table.unit, time_unit, trains)
    for train in trains:
        train /= ticks
    return SpikeTrains("Axion spike list" if table.is_axion else "Table of spikes", trains, names)


class _Table:
    """Gathers the spikes of a table's rows.

    Attributes:
        header: Where the table keeps what.
        trains: Each channel's times, in the table's own unit.
        unit: The unit that the header, a row below it or the cells state. It may be unknown or empty.
        is_axion: Whether the first spike was on an electrode such as D3_31, in a table with Axion's titles.
    """

    def __init__(self, header: Header, rows: Rows, encoding: str | None) -> None:
        self.header = header
        self.trains: dict[str, array[float]] = {}
        self.unit = header.unit
        self.is_axion = header.titles[header.channel].strip().lower() == "electrode" and header.unit.lower() == "s"
        self._rows = rows
        self._encoding = encoding
        self._has_decimal_commas = rows.delimiter == ";"  # as a spreadsheet that separates by semicolons writes
        self._train_of_cells: dict[object, array[float]] = {}  # by the cells that name the channel, as they are written
        self._spellings: dict[str, str] = {}  # the first spelling of each name, by the name in capitals

    def add_all(self, rows: Iterable[list[str]]) -> None:
        """Add the `rows`. There can be tens of millions, so a plain row on a known channel takes a short path."""
        time_column = self.header.time
        channel_column = self.header.channel
        well_column = self.header.well
        width = len(self.header.titles)
        for row in rows:
            try:
                time = float(row[time_column])
                cells = row[channel_column] if well_column is None else (row[well_column], row[channel_column])
                if 0 <= time < math.inf and len(row) == width:
                    self._train_of_cells[cells].append(time)
                    continue
            except (ValueError, LookupError):
                pass
            if row and row[0].strip().lower() == "well information":  # a table of treatments ends an Axion list
                break
            self._add_with_checks(row)

    def _add_with_checks(self, row: list[str]) -> None:
        header = self.header
        width = len(header.titles)
        row = row + [""] * (width - len(row))
        time_cell = unicodedata.normalize("NFKC", row[header.time]).strip()
        is_blank = not time_cell and not row[header.channel].strip()
        if is_blank or (_is_comment(row) and (header.time == 0 or not time_cell)):
            return
        if not self.trains and ticks_per_second(time_cell.strip("()[]")):  # a row of units below the header
            self._take_unit(time_cell.strip("()[]"))
            return
        time = self._time(self._without_unit(time_cell))
        if header.well is None:
            cells: object = row[header.channel]
            name = self._name(row[header.channel])
        else:
            cells = (row[header.well], row[header.channel])
            name = self._name(row[header.channel], row[header.well])
        if not self.is_axion and any(cell.strip() for cell in row[width:]):
            raise InputError(f"Line {self._rows.line} has more cells than the table's {width} columns.")
        self._train_of_cells[cells] = self.trains.setdefault(name, array("d"))
        self.trains[name].append(time)

    def _without_unit(self, cell: str) -> str:
        match = _WITH_UNIT.fullmatch(cell)
        if not match or not ticks_per_second(match["unit"]):
            return cell
        self._take_unit(match["unit"])
        return match["number"]

    def _take_unit(self, unit: str) -> None:
        if self.unit and ticks_per_second(self.unit) != ticks_per_second(unit):
            raise InputError(f"Line {self._rows.line} has the unit '{unit}', but the times above are in '{self.unit}'.")
        self.unit = unit

    def _time(self, cell: str) -> float:
        number = cell
        if _GROUPED_BY_SPACES.fullmatch(cell):
            number = re.sub("[ ']", "", cell)
        elif _GROUPED_BY_POINTS.fullmatch(cell):
            number = cell.replace(".", "")
        if "," in cell and (self._has_decimal_commas or not _GROUPED_THOUSANDS.fullmatch(cell)):
            number = number.replace(",", ".")
            self._has_decimal_commas = True
        elif "," in cell:
            if cell.count(",") == 1 and "." not in cell:
                raise InputError(
                    f"Line {self._rows.line} has the time '{cell}', whose comma may mark decimals or thousands: "
                    "save the table with decimal points, and no separator of thousands."
                )
            number = cell.replace(",", "")
        try:
            time = float(number)
        except ValueError:
            time = math.nan
        if not 0 <= time < math.inf:
            raise self._misplaced(cell, "a time of 0 or more")
        return time

    def _name(self, channel: str, well: str = "") -> str:
        """Return the name of the channel in a row. Letter case and the form of a number do not tell channels apart."""
        name = unicodedata.normalize("NFKC", channel).strip()
        if "\N{REPLACEMENT CHARACTER}" in name + well:
            raise InputError(f"Line {self._rows.line} {encoding_advice(self._encoding)}")
        if _WHOLE_DECIMAL.fullmatch(name.upper()) and float(name.replace(",", ".")).is_integer():
            name = str(int(float(name.replace(",", "."))))

        is_on_plate = PLATE_ELECTRODE.fullmatch(name.upper()) is not None
        if not self.trains and not is_on_plate:
            self.is_axion = False
        if self.is_axion and not is_on_plate:
            raise self._misplaced(name.upper(), "an electrode such as D3_31")
        if name.upper() in _NO_NAME:
            raise self._misplaced(name, "a channel")

        if self.header.well is not None and not is_on_plate:
            if well.strip().upper() in _NO_NAME:
                raise self._misplaced(well, "a well")
            name = f"{well.strip()}_{name}"
        if PLATE_ELECTRODE.fullmatch(name.upper()):
            return name.upper()
        return self._spellings.setdefault(name.upper(), name)

    def _misplaced(self, cell: str, expected: str) -> InputError:
        return InputError(f"Line {self._rows.line} has '{cell[:_MAX_QUOTED]}' where {expected} belongs.")


def _read_bare(path: Path, rows: Rows, encoding: str | None) -> _Table:
    """Read a table whose cells only spaces keep apart, or one of two columns with no header."""
    with open_rows(path, encoding=encoding, replace_bad_bytes=True) as first_rows:
        head = [row for _, row in zip(range(HEAD_ROWS), first_rows, strict=False)]
    for index, row in enumerate(head):
        header = spaced_header(row[0]) if len(row) == 1 else None
        if header:
            n_lines_above = index + 1
            break
    else:
        header = _header_from_values(list(_split_at_spaces(head)), encoding)
        n_lines_above = 0
    table = _Table(header, rows, encoding)
    body = (row for index, row in enumerate(rows) if index >= n_lines_above)
    table.add_all(_split_at_spaces(body))
    return table


def _split_at_spaces(rows: Iterable[list[str]]) -> Iterator[list[str]]:
    """Yield the `rows` that are neither empty nor comments. A row of one cell is split at its spaces."""
    for row in rows:
        if any(cell.strip() for cell in row) and not _is_comment(row):
            yield row[0].split() if len(row) == 1 else row


def _is_comment(row: list[str]) -> bool:
    """Tell whether a row begins with "#". A spreadsheet's error does too, but it stands for a spike's lost time."""
    return row[0].startswith("#") and not _SPREADSHEET_ERROR.match(row[0])


def _header_from_values(rows: Sequence[list[str]], encoding: str | None) -> Header:
    """Tell the times from the channels in two columns without titles. Only the times have fractions."""
    if any("\0" in cell for row in rows for cell in row):
        raise InputError(f"It is not {FORMATS}. If it is a table, it {encoding_advice(encoding)}")
    fractional = []
    if rows and all(len(row) == 2 for row in rows):
        fractional = [column for column in (0, 1) if _has_fractions(row[column] for row in rows)]
    if len(fractional) != 1:
        raise InputError(f"It is not {FORMATS}. A table needs a header with titles such as 'Time (s)' and 'Channel'.")
    (time,) = fractional
    notify(f"The table has no header. Its column {time + 1} is taken for the times, and the other for the channels.")
    return Header(["", ""], time, channel=1 - time)


def _has_fractions(cells: Iterable[str]) -> bool:
    """Tell whether all the `cells` are numbers, and some are not whole."""
    try:
        numbers = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        return False
    return not all(number.is_integer() for number in numbers)


def _ticks_per_second(stated: str, given: str | None, trains: Sequence[Array]) -> float:
    """Settle the unit of time, from the one that the header has `stated`, the one that was `given`, or the times."""
    stated_ticks = ticks_per_second(stated)
    given_ticks = ticks_per_second(given) if given else None
    if given and not given_ticks:
        raise InputError(f"--time-unit takes {UNIT_CHOICES}, not '{given}'.")
    if stated_ticks and given_ticks and stated_ticks != given_ticks:
        raise InputError(f"It says that its times are in '{stated}', but --time-unit says '{given}'.")
    ticks = stated_ticks or given_ticks
    if ticks:
        return ticks
    if not trains:
        return 1.0

    advice = f"Give --time-unit ({UNIT_CHOICES}), or put the unit in the header, as in 'Time (ms)'."
    if stated:
        raise InputError(f"Its times are in '{stated[:_MAX_QUOTED]}', whose length is unknown. {advice}")
    intervals = np.concatenate([np.diff(np.unique(train)) for train in trains])
    if not len(intervals) or np.mean(intervals < 1) < _IMPOSSIBLE_SHARE:
        raise InputError(f"It does not say what unit its times are in, and they could be in several. {advice}")
    notify(
        "The table does not say what unit its times are in. They are read as seconds, since in milliseconds "
        "or less a channel would fire faster than a cell can. --time-unit sets the unit."
    )
    return 1.0


def _natural_order(name: str) -> list[tuple[int, str]]:
    """Return a key that sorts "ch2" before "ch10": a run of digits sorts by its length first."""
    parts = re.split(r"(\d+)", name)
    return [(len(part) if part.isdigit() else 0, part) for part in parts]
