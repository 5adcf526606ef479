"""Draw spikes and voltages on matplotlib's axes. The pages and `spikerig.plot` both draw with these functions.

A *peer* is a backend or a recording that a conformance check compared with the engine.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, PowerNorm
from matplotlib.ticker import MaxNLocator

from spikerig.host.reports.figures import INK, OTHER, SMALL_FONT, short_label
from spikerig.sim.conformance.excerpts import Excerpt
from spikerig.sim.conformance.verdicts import Diagnosis, Mismatch
from spikerig.sim.recording.events import Events
from spikerig.support.arrays import Array
from spikerig.support.text import counted

_MAX_TICKS = 50_000  # a panel with more spikes shows their density
_DENSITY_COLUMNS = 800
_DENSITY_ROWS = 128
_MAX_POINTS = 4000  # of a curve
_MAX_SAMPLE_LABELS = 20
_PANEL_POINTS = 80  # about the height of a raster's panel
_GREY = "#5a6575"
_EXTRA = "#7b2fa8"  # a spike that only the peer has


def draw_spikes(axes: Axes, pieces: Iterable[Events], name: str, steps: range, n_neurons: int) -> None:
    """Draw a tick for each spike of the population `name` in one sample or, if they would merge, their density.

    The spikes come in `pieces`, and only a bounded number of them is held at once.
    """
    steps_in_a_column = math.ceil(len(steps) / _DENSITY_COLUMNS)
    neurons_in_a_row = math.ceil(n_neurons / _DENSITY_ROWS)
    n_columns = math.ceil(len(steps) / steps_in_a_column)
    n_rows = math.ceil(n_neurons / neurons_in_a_row)
    counts = np.zeros(n_rows * n_columns, int)
    ticks = [np.zeros((2, 0), int)]
    n_spikes = 0
    for events in pieces:
        cells = events.neurons // neurons_in_a_row * n_columns + (events.steps - steps.start) // steps_in_a_column
        counts += np.bincount(cells, minlength=len(counts))
        n_spikes += len(cells)
        if n_spikes <= _MAX_TICKS:
            ticks.append(np.stack([events.steps, events.neurons]))

    title = f"{short_label(name)}: {counted(n_spikes, 'spike')} of {counted(n_neurons, 'neuron')}"
    if n_spikes <= min(_MAX_TICKS, len(counts)):
        spike_steps, neurons = np.concatenate(ticks, axis=1)
        _draw_ticks(axes, spike_steps, neurons, n_neurons, len(steps), color=INK)
    else:
        left = steps.start - 0.5
        extent = (left, left + n_columns * steps_in_a_column, n_rows * neurons_in_a_row - 0.5, -0.5)
        draw_density(axes, counts.reshape(n_rows, n_columns), extent)
        title += ", darker for more"
    _label_raster(axes, steps, range(n_neurons))
    set_title(axes, title)


def draw_density(axes: Axes, counts: Array, extent: tuple[float, float, float, float]) -> None:
    """Draw `counts` of spikes as an image, in which darker means more. `extent` is (left, right, bottom, top)."""
    axes.imshow(
        counts,
        cmap=LinearSegmentedColormap.from_list("ink", ["white", INK, "#12263f"]),
        norm=PowerNorm(0.7, vmin=0, vmax=float(np.quantile(counts[counts > 0], 0.995))),
        extent=extent,
        aspect="auto",
        interpolation="none",
    )


def draw_excerpt(axes: Axes, excerpt: Excerpt, population: str, peer: str, first: Mismatch | None) -> None:
    """Draw one population's raster from a conformance check, and mark where the `peer` differs from the engine.

    The samples stand side by side. The `first` mismatch gets a ring, if it is in this population.
    """
    raster = excerpt.rasters[population]
    n_steps = len(excerpt.steps)
    columns = range(excerpt.steps.start, excerpt.steps.start + len(excerpt.samples) * n_steps)

    def places(marks: Array) -> tuple[Array, Array]:
        column, row = np.nonzero(marks.reshape(len(columns), -1))
        return columns.start + column, raster.neurons.start + row

    if raster.differs is None:
        _draw_ticks(axes, *places(raster.expected), len(raster.neurons), len(columns), color=INK, label="engine")
    else:
        agreed = places(raster.expected & ~raster.differs)
        fades = 0.45 if raster.differs.any() else 1.0
        _draw_ticks(
            axes, *agreed, len(raster.neurons), len(columns), color=INK, alpha=fades, label=f"engine and {peer}"
        )
        only_engine = raster.differs & raster.expected
        only_peer = raster.differs & ~raster.expected
        for marks, marker, colour, side in (only_engine, "x", OTHER, "engine"), (only_peer, "+", _EXTRA, peer):
            if marks.any():
                axes.plot(*places(marks), marker, color=colour, markersize=4, rasterized=True, label=f"only {side}")
    if first and first.population == population:
        column = (first.sample - excerpt.samples.start) * n_steps + first.step
        ring: dict[str, Any] = {"markersize": 12, "markerfacecolor": "none", "clip_on": False}
        axes.plot(column, first.neuron, "o", color="black", label="first mismatch", **ring)

    _label_raster(axes, columns, raster.neurons)
    _label_samples(axes, excerpt)
    if len(raster.neurons) < raster.size:
        set_title(axes, f"{short_label(population)}: {len(raster.neurons)} of {raster.size:,} neurons")
    else:
        set_title(axes, f"{short_label(population)}: {counted(raster.size, 'neuron')}")


def draw_mismatch(axes: Axes, peer: str, mismatch: Mismatch, diagnosis: Diagnosis | None) -> None:
    """Draw the voltage of the neuron that differs first, on the engine and on the `peer`, with its threshold.

    For a neuron without a voltage, draw the two values that differ.
    """
    if diagnosis and diagnosis.expected_voltage:
        axes.plot(diagnosis.steps, diagnosis.expected_voltage, "o-", color=INK, label="engine")
        if diagnosis.actual_voltage:
            axes.plot(diagnosis.steps, diagnosis.actual_voltage, "x--", color=OTHER, label=peer)
        if diagnosis.threshold is not None:
            draw_threshold(axes, diagnosis.threshold)
        axes.set_ylabel("Voltage after reset")
    else:
        axes.plot(mismatch.step, mismatch.expected, "o", color=INK, label="engine")
        axes.plot(mismatch.step, mismatch.actual, "x", color=OTHER, label=peer)
        axes.set(xlim=(mismatch.step - 1.5, mismatch.step + 1.5), ylabel=mismatch.quantity.capitalize())
    label = "first mismatch"
    if mismatch.quantity == "spike" and mismatch.actual in (0, 1):
        label = f"only {peer if mismatch.actual else 'engine'} fires"
    axes.axvline(mismatch.step, color=OTHER, alpha=0.2, linewidth=8, zorder=0, label=label)
    axes.set_xlabel(f"Step of sample {mismatch.sample:,}")
    set_title(axes, f"{short_label(mismatch.population)}: neuron {mismatch.neuron:,}")


def draw_voltage(axes: Axes, steps: range, voltage: Array, label: str) -> Any:
    """Draw one neuron's `voltage` at `steps`, and return its colour. A long curve keeps each stretch's extremes."""
    times: Array = np.arange(steps.start, steps.stop)
    if len(times) > _MAX_POINTS:
        starts = np.linspace(0, len(times), _MAX_POINTS // 2, endpoint=False).astype(int)
        voltage = np.column_stack([np.minimum.reduceat(voltage, starts), np.maximum.reduceat(voltage, starts)]).ravel()
        times = times[starts].repeat(2)
    (line,) = axes.plot(times, voltage, linewidth=1, label=label)
    return line.get_color()


def draw_threshold(axes: Axes, threshold: float, colour: Any = _GREY, label: str = "threshold") -> None:
    """Draw a `threshold` as a dashed line."""
    axes.axhline(threshold, color=colour, linestyle="--", linewidth=0.9, label=label)


def draw_firing(axes: Axes, spike_steps: Sequence[int] | Array, threshold: float, colour: Any) -> None:
    """Mark a neuron's spikes on its `threshold`, since a voltage that is recorded after the reset never shows them."""
    axes.plot(spike_steps, np.full(len(spike_steps), threshold), "v", color=colour, markersize=4, rasterized=True)


def set_title(axes: Axes, title: str) -> None:
    """Give a panel a small `title`, which is never read as a formula."""
    axes.set_title(title, loc="left", fontsize=SMALL_FONT, parse_math=False)


def _draw_ticks(axes: Axes, steps: Array, neurons: Array, n_neurons: int, n_steps: int, **style: Any) -> None:
    height = float(np.clip(0.8 * _PANEL_POINTS / n_neurons, 1.6, 8))
    width = float(np.clip(240 / n_steps, 0.9, 3))
    axes.plot(steps, neurons, "|", markersize=height, markeredgewidth=width, rasterized=True, **style)


def _label_raster(axes: Axes, steps: range, neurons: range) -> None:
    axes.set(xlim=(steps.start - 0.5, steps.stop - 0.5), ylim=(neurons.start - 0.5, neurons.stop - 0.5))
    axes.set_ylabel("Neuron")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.ticklabel_format(axis="y", style="plain", useOffset=False)


def _label_samples(axes: Axes, excerpt: Excerpt) -> None:
    """Label the horizontal axis with one sample's steps, or else with the samples that stand side by side."""
    if len(excerpt.samples) == 1:
        axes.set_xlabel(f"Step of sample {excerpt.samples.start:,}")
        return
    n_steps = len(excerpt.steps)
    edges = np.arange(len(excerpt.samples)) * n_steps - 0.5
    for edge in edges[1:]:
        axes.axvline(edge, color="#dddddd", linewidth=0.6, zorder=0)
    labelled = slice(None, None, math.ceil(len(edges) / _MAX_SAMPLE_LABELS))
    axes.set_xticks(edges[labelled] + n_steps / 2, [f"{sample:,}" for sample in excerpt.samples[labelled]])
    axes.tick_params(axis="x", length=0)
    axes.set_xlabel(f"Sample, with its {counted(n_steps, 'step')} from left to right")
