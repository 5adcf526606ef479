"""How every command answers: with one JSON object or a page of text on stdout, and everything else on stderr.

A command does its work inside `with command(as_json) as output:`, and fills in both forms of its answer.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import typer

from spikerig.host.cli import interrupts
from spikerig.host.learning import cluster
from spikerig.host.reports.sections import Section
from spikerig.support.errors import InputError, SpikerigError
from spikerig.support.notices import collect_notices
from spikerig.support.printout import Line, Part, format_cell
from spikerig.support.text import printable

_WIDTH_IF_NO_TERMINAL = 160  # so that a table in a pipe or a log is not folded
_INDICES_SHOWN = 12


@dataclass
class Output:
    """A command's answer, both for programs and for people.

    Attributes:
        data: The object that is printed with `--json`.
        page: The lines and tables that are printed without it.
        exit_code: 0 if the command did its job, and 1 if a check failed.
    """

    data: dict[str, Any] = field(default_factory=dict)
    page: list[Any] = field(default_factory=list)
    exit_code: int = 0

    def say(self, line: str, style: str = "") -> None:
        """Add a `line`, which is never read as markup. `style` is one of Rich's, such as "bold red"."""
        from rich.text import Text

        self.page.append(Text(printable(line), style))

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Add a table with the titles in `header`. A title that starts with '>' aligns its column to the right."""
        from rich import box
        from rich.table import Table
        from rich.text import Text

        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for title in header:
            text = Text(printable(title.removeprefix(">")))
            table.add_column(text, justify="right" if title.startswith(">") else "left", overflow="fold")
        for row in rows:
            cells = [Text(format_cell(cell)) for cell in row]
            table.add_row(*cells)
        self.page.append(table)

    def printout(self, parts: Iterable[Part]) -> None:
        """Add the lines and the tables with which a result describes itself."""
        for part in parts:
            if isinstance(part, Line):
                self.say(part.text, part.style)
            else:
                self.table(part.header, part.rows)

    def sections(self, sections: Iterable[Section]) -> None:
        """Add the tables and the remarks of a report."""
        for section in sections:
            if section.table:
                self.table(section.table.header, section.table.rows)
            if section.text:
                self.say(section.text)

    def conclude(self, passes: bool, if_passed: str, if_failed: str) -> None:
        """Add the line for a check that `passes` or fails, and set the exit code."""
        if passes:
            self.say(if_passed, "green")
        else:
            self.say(if_failed, "red")
            self.exit_code = 1


@contextlib.contextmanager
def command(as_json: bool) -> Iterator[Output]:
    """Show progress while a command works, then print its answer and exit.

    An expected error becomes one line on stderr and an exit code. With `as_json`, it is also the key "error".
    """
    output = Output()
    try:
        with _stdout_to_stderr(), _progress_bars(), collect_notices() as notices:
            yield output
        _show_notices(output, notices)
    except (Exception, KeyboardInterrupt) as error:
        failure = _explain(error)
        if failure is None:
            raise
        output = failure
    interrupts.answered.set()
    if cluster.rank() == 0:  # under torchrun, the first process answers for all
        if as_json:
            _print_json(output.data)
        else:
            _print_page(output.page)
    raise typer.Exit(output.exit_code)


def _show_notices(output: Output, notices: list[str]) -> None:
    """Put the notices before the rest of the page, so that a verdict stays last. In JSON they are the key "notices"."""
    if not notices:
        return
    output.data = output.data | {"notices": notices}
    answer = output.page
    output.page = []
    for notice in notices:
        output.say(notice, "yellow")
    output.page += answer


def list_indices(indices: Sequence[int]) -> str:
    """Join `indices` for a line of text, and cut a long list short. `--json` has them all."""
    shown = ", ".join(map(str, indices[:_INDICES_SHOWN]))
    n_left_out = len(indices) - _INDICES_SHOWN
    return f"{shown} and {n_left_out} more" if n_left_out > 0 else shown


def _print_json(data: dict[str, Any]) -> None:
    """Print one line. JSON has no NaN or infinity, which a faulty backend can still produce, so those become null."""
    text = json.dumps(data, default=str)
    finite = json.loads(text, parse_constant=lambda _: None)
    print(json.dumps(finite))


def _print_page(page: list[Any]) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console(width=None if sys.stdout.isatty() else _WIDTH_IF_NO_TERMINAL)
    for item in page:
        console.print(item, soft_wrap=isinstance(item, Text))


def _explain(error: BaseException) -> Output | None:
    """Report an expected error and return the answer for it. Return None for a fault in the code."""
    # Numba and some imports turn a KeyboardInterrupt into an error of their own.
    if isinstance(error, KeyboardInterrupt) or interrupts.pressed.is_set():
        return _failure(interrupts.MESSAGE, interrupts.EXIT_CODE)
    if isinstance(error, SpikerigError):
        return _failure(str(error), error.exit_code)
    if isinstance(error, OSError):
        message = f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
        return _failure(message, InputError.exit_code)
    torch_lacks_memory = isinstance(error, RuntimeError) and re.search("out of memory|can't allocate", str(error))
    if isinstance(error, MemoryError) or torch_lacks_memory:
        message = "There is not enough memory: use fewer samples, a smaller batch or a smaller network."
        return _failure(message, InputError.exit_code)
    return None


def _failure(message: str, exit_code: int) -> Output:
    print(f"spikerig: {printable(message)}", file=sys.stderr)
    return Output({"error": message}, exit_code=exit_code)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Point descriptor 1 at descriptor 2, so that what libraries print, from C++ too, stays out of the answer."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


@contextlib.contextmanager
def _progress_bars() -> Iterator[None]:
    """Give `spikerig.support.progress` a display on stderr. The bars show only on a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    from spikerig.support.progress import display

    console = Console(stderr=True, quiet=cluster.rank() > 0)
    with Progress(console=console, transient=True, disable=not console.is_terminal, refresh_per_second=4) as bars:
        token = display.set(bars)
        try:
            yield
        finally:
            display.reset(token)
