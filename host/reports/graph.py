"""Draw a network's graph: a row for each population, in the order in which a step updates them.

A projection to the next row is a straight arrow. Any other is an arc to the left of the rows. The text stands to their
right, so that nothing is drawn over it however deep the network is.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch
from matplotlib.path import Path

from spikerig.host.reports.figures import INK, OTHER, PALE, SMALL_FONT, plain_legend, short_label
from spikerig.models.ir.network import Network
from spikerig.support.printout import format_shape
from spikerig.support.text import counted

ROW_INCHES = 0.36
_GREY = "#5a6575"
_WIDEST_ARC = 0.2  # as a share of the width of the axes
_MAX_NAME_LENGTH = 28
_MAX_DETAIL_LENGTH = 64


class _Row(NamedTuple):
    name: str
    detail: str
    colour: str


def count_rows(net: Network, max_rows: int) -> int:
    """Return the number of rows that `draw_graph` uses."""
    return min(len(net.populations), max_rows)


def draw_graph(axes: Axes, net: Network, max_rows: int) -> None:
    """Draw `net`. If it has more than `max_rows` populations, one row stands for those in its middle."""
    rows, row_of = _lay_out(net, max_rows)
    for index, row in enumerate(rows):
        axes.plot(0, index, "o", markersize=9, color=row.colour, markeredgecolor=_GREY, markeredgewidth=0.6)
        axes.text(0.025, index, row.name, va="center", fontsize=SMALL_FONT, parse_math=False)
        axes.text(0.27, index, row.detail, va="center", fontsize=SMALL_FONT - 1, color=_GREY, parse_math=False)

    edges = set()
    for projection in net.projections:
        source = row_of[projection.source]
        target = row_of[projection.target]
        is_within_the_gap = source == target and projection.source != projection.target
        if not is_within_the_gap:
            edges.add((source, target))
    for source, target in sorted(edges):
        axes.add_artist(_arrow(source, target))
    axes.set(xlim=(-_WIDEST_ARC, 1 - _WIDEST_ARC), ylim=(len(rows) - 0.5, -0.5))
    axes.set_axis_off()
    _add_legend(axes, has_feedback=any(target <= source for source, target in edges))


def _lay_out(net: Network, max_rows: int) -> tuple[list[_Row], dict[str, int]]:
    """Return the rows, and the number of each population's row."""
    names = list(net.populations)
    n_hidden = len(names) - max_rows + 1 if len(names) > max_rows else 0
    first_hidden = max_rows // 2
    hidden = names[first_hidden : first_hidden + n_hidden]
    rows = []
    row_of = {}
    for index, name in enumerate(names):
        if not first_hidden <= index < first_hidden + n_hidden:
            rows.append(_describe(net, name))
        elif index == first_hidden:
            n_neurons = sum(net[each].size for each in hidden)
            rows.append(_Row(f"({n_hidden:,} more)", counted(n_neurons, "neuron"), _GREY))
        row_of[name] = len(rows) - 1
    return rows, row_of


def _describe(net: Network, name: str) -> _Row:
    population = net[name]
    detail = f"{type(population).__name__} {format_shape(population.shape)}"
    kinds = []
    for projection in net.incoming[name]:
        delay = f" (delay {projection.longest_delay:,})" if projection.longest_delay else ""
        kinds.append(type(projection).__name__ + delay)
    if kinds:
        detail += f", through {', '.join(dict.fromkeys(kinds))}"
    if name == net.output:
        detail = f"Output: {detail}"
    colour = INK if population.emits_spikes else PALE
    return _Row(short_label(name, _MAX_NAME_LENGTH), short_label(detail, _MAX_DETAIL_LENGTH), colour)


def _arrow(source: int, target: int) -> FancyArrowPatch:
    """Return the arrow between two rows. One that leads back, or to its own row, has another colour."""
    colour = _GREY if target > source else OTHER
    style: dict[str, Any] = {"arrowstyle": "-|>", "mutation_scale": 8, "color": colour, "linewidth": 0.9}
    if target == source + 1:
        return FancyArrowPatch((0, source), (0, target), shrinkA=5, shrinkB=5, **style)
    distance = abs(target - source)
    reach = -0.05 - (_WIDEST_ARC - 0.05) * distance / (distance + 6)
    # An arc leaves a little below its source and arrives a little above its target, so that a loop is open.
    points = [(-0.01, source + 0.1), (reach, source + 0.4), (reach, target - 0.4), (-0.01, target - 0.1)]
    return FancyArrowPatch(path=Path(points, [Path.MOVETO, Path.CURVE4, Path.CURVE4, Path.CURVE4]), **style)


def _add_legend(axes: Axes, has_feedback: bool) -> None:
    handles = [
        Line2D([], [], marker="o", linestyle="", color=INK, label="emits spikes"),
        Line2D([], [], marker="o", linestyle="", color=PALE, label="emits values"),
    ]
    if has_feedback:
        handles.append(Line2D([], [], color=OTHER, label="feedback"))
    plain_legend(axes.legend(handles=handles, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(handles)))
