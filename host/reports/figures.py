"""The style that all figures share, and the figures of the reports on training and evolving.

A page is one self-contained file, so it holds each figure as an SVG image in a data URL.
"""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from spikerig.support.text import printable

INK = "#1f5fa8"  # the main series
OTHER = "#d1561d"  # a series that is set against it
PALE = "#9db7d5"  # a series in the background

SMALL_FONT = 9  # points

_PAGE_WIDTH = 8.6  # inches
_TITLE_FONT = 10
_MAX_LABEL_LENGTH = 40
_NOTEBOOK_DPI = 110


class NotebookFigure(Figure):
    """A figure that a notebook shows without pyplot, which would keep every figure in memory until it is closed."""

    def _repr_png_(self) -> bytes:
        return _image(self, format="png", dpi=_NOTEBOOK_DPI)


def training(history: Sequence[Mapping[str, float]]) -> str:
    """Plot the loss and the validation accuracy by epoch, from a run's `history` of training."""
    accuracies = {"validation_accuracy": "integer network"}
    return _learning_curves(history, "epoch", "loss", "Training loss", accuracies)


def evolution(history: Sequence[Mapping[str, float]]) -> str:
    """Plot the best member's loss, and the population's accuracy, by generation, from a run's `history` of evolving."""
    accuracies = {"best_accuracy": "best member", "mean_accuracy": "mean"}
    return _learning_curves(history, "generation", "best_loss", "Best member's validation loss", accuracies)


def _learning_curves(
    history: Sequence[Mapping[str, float]],
    time_key: str,
    loss_key: str,
    loss_title: str,
    accuracy_labels: Mapping[str, str],
) -> str:
    """Plot a loss on the left, and one or two accuracies on the right. The keys are those of the history's rows."""
    figure, (loss_axes, accuracy_axes) = new_figure(1, 2, height=2.5)
    times = [row[time_key] for row in history]

    loss_axes.plot(times, [row[loss_key] for row in history], ".-", color=INK)
    loss_axes.set_xlabel(time_key.capitalize())
    loss_axes.set_title(loss_title, loc="left", fontsize=_TITLE_FONT)

    for (key, label), colour in zip(accuracy_labels.items(), (INK, PALE), strict=False):
        layer = 3 if colour == INK else 2  # the main series stays visible where the two coincide
        accuracy_axes.plot(times, [row[key] for row in history], ".-", color=colour, label=label, zorder=layer)
    accuracy_axes.set_xlabel(time_key.capitalize())
    accuracy_axes.set_title("Validation accuracy", loc="left", fontsize=_TITLE_FONT)
    accuracy_axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    plain_legend(accuracy_axes.legend(loc="lower right"))
    return data_url(figure)


def new_figure(rows: int, columns: int, height: float, sharex: bool = False) -> tuple[Figure, list[Any]]:
    """Return a figure as wide as the page, and a flat list of its panels.

    Args:
        rows: The number of rows of panels.
        columns: The number of panels in a row.
        height: The figure's height in inches.
        sharex: Whether all panels have the same horizontal axis.
    """
    figure = NotebookFigure((_PAGE_WIDTH, height), layout="constrained")
    panels = list(figure.subplots(rows, columns, sharex=sharex, squeeze=False).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        axes.tick_params(labelsize=SMALL_FONT)
    return figure, panels


def plain_legend(legend: Legend) -> None:
    """Make a `legend` small and frameless, and show its text as it is, even if that has dollar signs."""
    legend.set_frame_on(False)
    for text in legend.get_texts():
        text.set(fontsize=SMALL_FONT, parse_math=False)
    for handle in legend.legend_handles:
        if isinstance(handle, Line2D) and handle.get_marker() == "|":  # a raster's ticks may be too small to see
            handle.set(markersize=8, markeredgewidth=2)


def legend_above(figure: Figure) -> None:
    """Give a `figure` one legend, in which each label of its panels stands once."""
    handles = {}
    for axes in figure.axes:
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            handles[label] = handle
    legend = figure.legend(handles.values(), handles.keys(), loc="outside upper right", ncols=len(handles))
    plain_legend(legend)


def short_label(text: str, length: int = _MAX_LABEL_LENGTH) -> str:
    """Make a user's `text` one line of at most `length` characters. A page's tables have it whole."""
    line = " ".join(printable(text).split())
    return line if len(line) <= length else line[: length - 1] + "\N{HORIZONTAL ELLIPSIS}"


def data_url(figure: Figure) -> str:
    """Return a `figure` as a URL that holds the whole image, for the `src` of a page's `img`."""
    svg = _image(figure, format="svg", dpi=200, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()


def _image(figure: Figure, **options: Any) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings():
        # A name in a script that the figures' font lacks is still whole in the tables.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(file, **options)
    return file.getvalue()
