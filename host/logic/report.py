"""The gates paper's results beside ours, as tables and as a page."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from spikerig.host.logic.paper import TRUTH_TABLE, Reproduction


class Table(NamedTuple):
    """Text in rows. A header that starts with '>' is that of a column of numbers."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def tables(result: Reproduction) -> tuple[Table, Table, Table, Table]:
    """Return the truth table, the sample spike trains, Figure 3's errors and the four-bit code's messages."""

    def bits(values: Sequence[int | None]) -> str:
        return " ".join("-" if value is None else str(value) for value in values)

    def number(value: float | None) -> str:
        return "" if value is None else f"{value:.4f}"

    truth = [(name, bits(TRUTH_TABLE[name]), bits(ours)) for name, ours in result.truth_table.items()]
    trains = [(name, ", ".join(map(str, times))) for name, times in result.spike_trains.items()]
    errors = {
        node: [abs(p.spiking - p.exact) for p in result.figure3 if p.node == node] for node in ("xor", "equality")
    }
    figure = [(node, str(len(each)), number(sum(each) / len(each)), number(max(each))) for node, each in errors.items()]
    columns = ("paper", "paper_method", "in_spikes")
    messages = [(row.name, number(row.exact), *(number(getattr(row, key)) for key in columns)) for row in result.table]
    worst = (
        max(abs(getattr(row, key) - row.exact) for row in result.table if getattr(row, key) is not None)
        for key in columns
    )
    return (
        Table(["Output for 00 01 10 11", "The paper", "Here"], truth),
        Table(["Sample spike train", "Times, ms"], trains),
        Table(["Figure 3", ">Random pairs", ">Mean error", ">Worst error"], figure),
        Table(
            ["Four-bit code", ">Exact", ">The paper", ">Its method here", ">Wholly in spikes"],
            [*messages, ("worst error", "", *map(number, worst))],
        ),
    )


def write_html(result: Reproduction, target: str, path: Path) -> None:
    """Write the tables and the figures as one self-contained page."""
    from spikerig.host.figures import data_url
    from spikerig.host.logic import figures
    from spikerig.host.report import write_page

    trains, messages = (data_url(draw(result)) for draw in (figures.spike_trains, figures.messages))
    write_page(
        path, "gates", tables=tables(result), trains=trains, messages=messages, target=target, seconds=result.seconds
    )
