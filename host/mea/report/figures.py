"""The figures of the report on a recording. What they cost does not grow with the spikes, beyond counting them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.collections import PatchCollection
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import AutoLocator, FuncFormatter, PercentFormatter
from scipy.spatial import KDTree

from spikerig.host.mea.report.summary import Culture
from spikerig.host.mea.responses import EDGES_S, Histogram
from spikerig.host.reports.drawing import draw_density
from spikerig.host.reports.figures import INK, OTHER, PALE, new_figure, short_label
from spikerig.support.arrays import Array
from spikerig.targets.mea.dose import Span
from spikerig.targets.mea.intervals import Intervals
from spikerig.targets.mea.readers.positions import columns_and_rows, well_of
from spikerig.targets.mea.recordings import SpikeRecording

MAX_TICKS = 300_000  # a raster of more spikes shows their density
MAX_LABELS = 12  # of marks, that get a row
_GREY = "#e2e6ec"
_FONT = 9  # points
_FEW_TICKS = 10_000  # up to which they are drawn wider
_TIME_BINS = 800
_MAX_DENSITY_ROWS = 256
_CHUNK_SPIKES = 2**20
_RASTER_HEIGHT_POINTS = 220
_MAX_CHANNEL_LABELS = 20
_MAX_NAMED_ON_MAP = 100
_MAX_LABEL_LENGTH = 24
_RATE_DECADES = 4  # that a map's colours span, at most


def raster(recording: SpikeRecording, span: Span | None = None, bursts: Intervals | None = None) -> Figure:
    """Plot the spikes within `span`, and below them the rate of the whole array, with any `bursts` shaded."""
    span = span or _whole_span(recording)
    shown = slice(np.searchsorted(recording.times, span.start), np.searchsorted(recording.times, span.stop, "right"))
    times = recording.times[shown]
    channels = recording.channels[shown]
    n_rows = max(len(recording.names), 1)
    figure, (raster_axes, rate_axes) = _time_figure(2, height=5.2)
    raster_axes.get_gridspec().set_height_ratios([4, 1])

    if len(times) > MAX_TICKS:
        _draw_density(raster_axes, times, channels, n_rows, span)
    else:
        width = 0.4 if len(times) > _FEW_TICKS else 0.8
        marker = {"markersize": np.clip(_RASTER_HEIGHT_POINTS / n_rows, 0.5, 12), "markeredgewidth": width}
        raster_axes.plot(times, channels, "|", color=INK, rasterized=True, **marker)
    labelled = range(0, len(recording.names), math.ceil(n_rows / _MAX_CHANNEL_LABELS))
    raster_axes.set_yticks(labelled, [_label(recording.names[channel]) for channel in labelled], parse_math=False)
    raster_axes.set(xlim=span, ylim=(n_rows - 0.5, -0.5))  # the first channel is at the top
    raster_axes.set_ylabel("Channel")

    edges = np.linspace(span.start, span.stop, _TIME_BINS + 1)
    counts = np.diff([*np.searchsorted(times, edges[:-1]), len(times)])
    rate_axes.stairs(counts / np.diff(edges), edges, fill=True, color=INK)
    if bursts is not None:
        is_shown = (bursts.stops > span.start) & (bursts.starts < span.stop)
        bars = np.column_stack([bursts.starts, bursts.stops - bursts.starts])[is_shown]
        across = rate_axes.get_xaxis_transform()
        rate_axes.broken_barh(bars, (0, 1), transform=across, color=OTHER, alpha=0.25, linewidth=0, zorder=0)
    rate_axes.set(ylabel="Spikes/s")
    return figure


def _draw_density(axes: Any, times: Array, channels: Array, n_channels: int, span: Span) -> None:
    channels_in_a_row = math.ceil(n_channels / _MAX_DENSITY_ROWS)
    n_rows = math.ceil(n_channels / channels_in_a_row)
    counts = np.zeros(n_rows * _TIME_BINS, int)
    for first in range(0, len(times), _CHUNK_SPIKES):
        chunk = slice(first, first + _CHUNK_SPIKES)
        share_of_span = (times[chunk] - span.start) / (span.stop - span.start)
        columns = np.minimum(share_of_span * _TIME_BINS, _TIME_BINS - 1).astype(int)
        counts += np.bincount(channels[chunk] // channels_in_a_row * _TIME_BINS + columns, minlength=len(counts))
    extent = (span.start, span.stop, n_rows * channels_in_a_row - 0.5, -0.5)
    draw_density(axes, counts.reshape(n_rows, _TIME_BINS), extent)


def layout(recording: SpikeRecording) -> tuple[Array, str]:
    """Return a place for each channel on the map, with y downwards, and a sentence on where the places come from."""
    if recording.positions is not None:
        return recording.positions, "Each channel is at its position, in micrometres."
    grid = columns_and_rows(recording.names)
    wells = [well_of(name) for name in recording.names]
    if grid is not None and not any(wells):
        return grid, "The file has no positions, so each name is read as a column and a row."
    if grid is not None and all(wells):
        well_grid = np.array([(int(well[1:]), ord(well[0])) for well in wells if well])
        well_size = grid.max(axis=0) + 2  # which leaves a gap between wells
        return well_grid * well_size + grid, "Each name is read as a well, and a column and a row within it."
    rows, columns = np.divmod(np.arange(len(recording.names)), math.ceil(math.sqrt(len(recording.names))))
    note = "The file has no positions, so this is not the array's layout: the channels are in their order, row by row."
    return np.column_stack([columns, rows]), note + " --positions gives a true map."


def rate_map(recording: SpikeRecording, rates: Array, places: Array) -> Figure:
    """Colour each channel's place by its rate. Silent channels are grey, and stimulated ones have an outline."""
    side = _spacing(places) * 0.92
    width, height = np.ptp(places, axis=0) + 2 * side
    figure, (axes,) = new_figure(1, 1, height=float(np.clip(7 * height / width, 2.5, 4.8)))

    def squares(chosen: Array, **style: Any) -> Any:
        shapes = [Rectangle((x - side / 2, y - side / 2), side, side) for x, y in places[chosen]]
        return axes.add_collection(PatchCollection(shapes, rasterized=len(places) > _MAX_NAMED_ON_MAP, **style))

    fires = rates > 0
    squares(~fires, facecolor=_GREY, linewidth=0)
    highest = rates[fires].max() if fires.any() else 1.0
    lowest = np.clip(rates[fires].min(initial=highest), highest / 10**_RATE_DECADES, highest / 10)
    norm = LogNorm(lowest, highest, clip=True)
    fastest_last = np.flatnonzero(fires)[np.argsort(rates[fires])]
    coloured = squares(fastest_last, array=rates[fastest_last], cmap=colormaps["viridis"], norm=norm, linewidth=0)
    plain_number = FuncFormatter(lambda rate, _: f"{rate:g}")
    bar = figure.colorbar(coloured, ax=axes, location="left", shrink=0.8, pad=0.03, format=plain_number)
    bar.set_label("Hz")
    bar.ax.tick_params(labelsize=_FONT)
    stimulated = {stimulus.electrode for stimulus in recording.stimuli}
    squares(np.array([name in stimulated for name in recording.names]), facecolor="none", edgecolor=OTHER, linewidth=2)

    if len(recording.wells) > 1:
        _name_wells(axes, recording, places, side)
    elif len(places) <= _MAX_NAMED_ON_MAP and max(width, height) / side < 14:
        for name, rate, (x, y) in zip(recording.names, rates, places, strict=True):
            colour = "white" if rate > 0 and norm(rate) < 0.6 else "black"
            axes.text(x, y, short_label(name, 8), ha="center", va="center", fontsize=6, color=colour, parse_math=False)
    low = places.min(axis=0) - side
    axes.set(xlim=(low[0], low[0] + width), ylim=(low[1] + height, low[1]), aspect="equal", anchor="W")
    axes.locator_params(axis="x", nbins="auto")  # a probe may be too narrow for the usual number of labels
    if recording.positions is None:
        axes.set_axis_off()
    return figure


def _spacing(places: Array) -> float:
    """Return the usual distance between neighbours, but no less than can be seen on the page."""
    distinct = np.unique(places, axis=0)
    if len(distinct) < 2:
        return 1.0
    distances, _ = KDTree(distinct).query(distinct, k=2)  # the nearest is the place itself
    return float(max(np.quantile(distances[:, 1], 0.25), np.ptp(places, axis=0).max() / 150))


def _name_wells(axes: Any, recording: SpikeRecording, places: Array, side: float) -> None:
    wells = np.array([well_of(name) for name in recording.names])
    for well in recording.wells:
        left, top = places[wells == well].min(axis=0) - side / 2
        axes.text(left, top, well, va="bottom", fontsize=7)


def bursts(recording: SpikeRecording, cultures: Sequence[Culture]) -> Figure:
    """Plot when the bursts came: for one culture with the channels at each one's peak, for a plate in a row a well."""
    if len(cultures) > 1:
        figure = _event_rows(recording, {str(culture.well): culture.bursts.starts for culture in cultures}, INK)
        for row, culture in enumerate(cultures):
            bars = np.column_stack([culture.bursts.starts, culture.bursts.stops - culture.bursts.starts])
            figure.axes[0].broken_barh(bars.tolist(), (row - 0.3, 0.6), color=PALE, linewidth=0, rasterized=True)
        return figure
    figure, (axes,) = _time_figure(1, height=1.9)
    found = cultures[0].bursts
    axes.vlines(found.starts, 0, found.peak_channels, color=INK, linewidth=0.8, rasterized=True)
    axes.set(xlim=_whole_span(recording), ylim=(0, None), ylabel="Peak channels")
    return figure


def histograms(by_site: Mapping[tuple[str, ...], Histogram]) -> Figure:
    """Plot the rate around the pulses of each site, on one scale. Bins that were blind are grey."""
    n_columns = min(len(by_site), 3)
    n_rows = math.ceil(len(by_site) / n_columns)
    figure, panels = new_figure(n_rows, n_columns, height=0.6 + 1.6 * n_rows)
    edges_ms = EDGES_S * 1000
    highest = max(np.nan_to_num(histogram.rates).max() for histogram in by_site.values())
    for axes, (site, histogram) in zip(panels, by_site.items(), strict=False):
        axes.stairs(np.nan_to_num(histogram.rates), edges_ms, fill=True, color=INK)
        is_blind = np.isnan(histogram.rates)
        axes.stairs(is_blind * 1.0, edges_ms, fill=True, color=_GREY, transform=axes.get_xaxis_transform())
        axes.axvline(0, color=OTHER, linewidth=0.8)
        title = f"{_label(', '.join(site)) or 'All pulses'} (n = {histogram.n_pulses:,})"
        axes.set_title(title, loc="left", fontsize=_FONT, parse_math=False)
        axes.set(xlim=(edges_ms[0], edges_ms[-1]), ylim=(0, 1.05 * highest or 1), xticks=edges_ms[::20])
    for unused in panels[len(by_site) :]:
        unused.set_axis_off()
    figure.supxlabel("Time from the pulse (ms)", fontsize=10)
    figure.supylabel("Hz a channel", fontsize=10)
    return figure


def blind_time(recording: SpikeRecording, window_s: float) -> Figure:
    """Plot the share of time that was blind, in windows of `window_s` or, for a long recording, longer."""
    span = _whole_span(recording)
    n_windows = int(np.clip((span.stop - span.start) // window_s, 1, _TIME_BINS))
    edges = np.linspace(span.start, span.stop, n_windows + 1)
    shares = np.diff(Intervals(recording.invalid).seconds_before(edges)) / np.diff(edges)
    figure, (axes,) = _time_figure(1, height=1.7)
    axes.stairs(shares, edges, fill=True, color=PALE)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlim=span, ylabel="Blind")
    return figure


def pulses(recording: SpikeRecording) -> Figure:
    """Plot each electrode's pulses over time."""
    times: dict[str, list[float]] = {}
    for stimulus in recording.stimuli:
        times.setdefault(stimulus.electrode, []).append(stimulus.time)
    figure = _event_rows(recording, dict(sorted(times.items())), OTHER)
    figure.axes[0].set_ylabel("Electrode")
    return figure


def marks(recording: SpikeRecording, labels: Sequence[str]) -> Figure:
    """Plot when the marks with each of the `labels` were made."""
    times = {label: [mark.time for mark in recording.marks if mark.label == label] for label in labels}
    return _event_rows(recording, times, INK)


def _event_rows(recording: SpikeRecording, times: Mapping[str, Array | Sequence[float]], colour: str) -> Figure:
    """Plot a row of ticks for each name in `times`."""
    row_inches = 0.22 if len(times) <= 24 else 0.13
    figure, (axes,) = _time_figure(1, height=0.8 + row_inches * len(times))
    for row, events in enumerate(times.values()):
        rows = np.full(len(events), row)
        axes.plot(events, rows, "|", color=colour, markersize=55 * row_inches, rasterized=True, clip_on=False)
    axes.set_yticks(range(len(times)), [_label(name) for name in times], parse_math=False)
    axes.set(xlim=_whole_span(recording), ylim=(len(times) - 0.4, -0.6))
    return figure


def _time_figure(n_panels: int, height: float) -> tuple[Figure, list[Any]]:
    figure, panels = new_figure(n_panels, 1, height=height, sharex=True)
    panels[-1].xaxis.set_major_locator(AutoLocator())
    panels[-1].set_xlabel("Time (s)")
    return figure, panels


def _whole_span(recording: SpikeRecording) -> Span:
    return Span(recording.start, recording.start + (recording.duration or 1))


def _label(text: str) -> str:
    return short_label(text, _MAX_LABEL_LENGTH)
