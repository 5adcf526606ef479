"""Read delimited text, such as CSV and TSV, as people and spreadsheets save it, plain or gzipped.

This module finds the delimiter and, if the caller knows some of the columns' names, the header below any title.
The `csv` module does the parsing. What the cells mean is the caller's business.
For code that writes such files, `defuse_formula` keeps a spreadsheet from running a cell as a formula.
"""

from __future__ import annotations

import codecs
import csv
import gzip
import itertools
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from spikerig.support.errors import InputError

HEAD_ROWS = 200  # how far down the delimiter and the header are looked for
DELIMITERS = "\t;|,"  # in order of preference: the comma is last, since it may also be a decimal mark
LONGEST_HEAD_LINE = 2**16  # characters, so that a binary file with no line break is not read whole
GZIP_START = b"\x1f\x8b"
_FORMULA_START = re.compile(r"\s*[=+\-@]")
_SIGNED_NUMBER = re.compile(r"[+-][\d.,]*([eE][+-]?\d+)?")


class NoHeaderError(InputError):
    """No line near the top of a file names the columns that were asked for."""


class Rows:
    """The rows of an open file. Iterating gives each row once, as a list of cells, which is empty for an empty line.

    Attributes:
        delimiter: The character between cells.
        positions: The index in a row of each column that was asked for.
    """

    def __init__(self, file: TextIO, columns: Sequence[str], strict: bool) -> None:
        if columns:
            self._n_title_lines, self.delimiter = _find_header(file, columns)
        else:
            self._n_title_lines, self.delimiter = 0, _commonest_delimiter(file)
        file.seek(0)
        lines = itertools.islice(file, self._n_title_lines, None)

        self._is_past_the_end = False
        lines_to_the_end = itertools.chain(lines, self._note_the_end())
        self._reader = csv.reader(lines_to_the_end, delimiter=self.delimiter, skipinitialspace=True, strict=strict)
        self.positions = self._read_header(columns) if columns else []

    def __iter__(self) -> Iterator[list[str]]:
        for row in self._reader:
            # The parser looks past the last line for the rest of a row only if a quote is still open.
            if self._is_past_the_end:
                raise csv.Error("a quote is never closed")
            yield row

    @property
    def line(self) -> int:
        """The number of the file's line on which the latest row ended, counting from 1."""
        return self._n_title_lines + self._reader.line_num

    def _note_the_end(self) -> Iterator[str]:
        """Yield nothing, but set a flag when the parser asks for a line after the file's last."""
        self._is_past_the_end = True
        yield from ()

    def _read_header(self, columns: Sequence[str]) -> list[int]:
        titles = [_simplified(cell) for cell in next(self._reader)]
        wanted = [_simplified(column) for column in columns]
        if any(titles.count(name) != 1 for name in wanted):
            raise InputError(f"Line {self.line} must name the columns {' and '.join(columns)}, once each.")
        return [titles.index(name) for name in wanted]


@contextmanager
def open_rows(
    path: Path,
    columns: Sequence[str] = (),
    *,
    encoding: str | None = None,
    strict_quotes: bool = False,
    replace_bad_bytes: bool = False,
) -> Iterator[Rows]:
    """Open a text file whose cells are split by tabs, semicolons, bars or commas. It may be gzipped.

    Args:
        path: The file.
        columns: Names that the header must have, in any letter case and spacing. The rows then start below that
            header. Without any, they start at the first line.
        encoding: Python's name for the file's encoding. By default, it is UTF-8.
        strict_quotes: Whether it is an error for a cell to go on after its closing quote.
        replace_bad_bytes: Whether to pass over bytes that cannot be decoded. It suits a caller that reads no free text.

    Raises:
        NoHeaderError: If no line near the top has the `columns`.
        InputError: If the encoding is unknown, or a gzipped file is damaged.
        UnicodeError: If the file is not in the encoding. `encoding_advice` says what to do.
        csv.Error: If its quotes are not well formed.

    Example:
        >>> with open_rows(Path("spikes.csv"), ["Time (s)"]) as rows:
        ...     times = [row[rows.positions[0]] for row in rows]
    """
    with open_text(path, encoding, replace_bad_bytes) as file:
        yield Rows(file, columns, strict_quotes)


@contextmanager
def open_text(path: Path, encoding: str | None = None, replace_bad_bytes: bool = False) -> Iterator[TextIO]:
    """Open a text file, which may be gzipped. The arguments and the errors are those of `open_rows`."""
    with path.open("rb") as start:
        is_gzipped = start.read(len(GZIP_START)) == GZIP_START
    opener = gzip.open if is_gzipped else open
    errors = "replace" if replace_bad_bytes else "strict"
    try:
        with opener(path, "rt", encoding=_codec(encoding), errors=errors) as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"The gzipped file {path.name} is damaged or cut short ({error}).") from None


def encoding_advice(encoding: str | None) -> str:
    """Return the end of a sentence about a file that could not be decoded: "is not UTF-8 text...", and what to do."""
    return (
        f"is not {encoding or 'UTF-8'} text. Name its encoding with --encoding, such as cp1252 or utf-16, "
        "or save it as 'CSV UTF-8'."
    )


def defuse_formula(cell: str) -> str:
    """Put a `'` before a `cell` that a spreadsheet would take for a formula. A signed number stays as it is."""
    if _FORMULA_START.match(cell) and not _SIGNED_NUMBER.fullmatch(cell):
        return "'" + cell
    return cell


def _codec(encoding: str | None) -> str:
    """Return the codec that reads `encoding`. That for UTF-8 drops a byte order mark."""
    try:
        name = codecs.lookup(encoding or "utf-8").name
        "".encode(name)  # this fails for a codec that is not for text, such as base64
    except LookupError:
        raise InputError(f"There is no text encoding called '{encoding}'. Usual ones are cp1252 and utf-16.") from None
    return "utf-8-sig" if name == "utf-8" else name


def _commonest_delimiter(file: TextIO) -> str:
    """Return the first delimiter that splits most of the top rows. A file of one column counts as split by commas."""
    for delimiter in DELIMITERS:
        file.seek(0)
        head = itertools.islice(csv.reader(file, delimiter=delimiter), HEAD_ROWS)
        widths = [len(row) for row in head if any(row)]
        n_split = sum(width > 1 for width in widths)
        if n_split > len(widths) / 2:
            return delimiter
    return ","


def _find_header(file: TextIO, columns: Sequence[str]) -> tuple[int, str]:
    """Find the header, the first line that names all the `columns`. Return its index from 0, and its delimiter."""
    wanted = {_simplified(column) for column in columns}
    for n_lines_above in range(HEAD_ROWS):
        line = file.readline(LONGEST_HEAD_LINE)
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if wanted <= {_simplified(cell) for cell in cells}:
                return n_lines_above, delimiter
    raise NoHeaderError(f"No line near its top names the columns {' and '.join(columns)}.")


def _simplified(name: str) -> str:
    """Return a column's name in lower case and without spaces."""
    return "".join(name.lower().split())
