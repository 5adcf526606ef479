"""The functions of `spikerig.plot`. Each returns a matplotlib figure, which a notebook shows and `savefig` writes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from spikerig.host.reports import drawing
from spikerig.host.reports.figures import legend_above, new_figure, plain_legend, short_label
from spikerig.host.reports.graph import ROW_INCHES, count_rows, draw_graph
from spikerig.models.ir.network import Network
from spikerig.sim.conformance.diagnosis import threshold_of
from spikerig.sim.conformance.excerpts import ENGINE, MAX_POPULATIONS, spread
from spikerig.sim.conformance.verdicts import Report, Result
from spikerig.sim.recording import Recording
from spikerig.support.arrays import as_count
from spikerig.support.errors import InputError, check_choice

_PANEL_INCHES = 1.45
_DEFAULT_NEURONS = 3
_MAX_LEGEND_NEURONS = 10
_SPREAD_STEPS = 1000  # of a sample, from which the neurons to plot are chosen


def raster(
    recording: Recording | Report,
    populations: str | Iterable[str] | None = None,
    *,
    sample: int = 0,
    steps: tuple[int, int] | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Plot the spikes of one sample, with a panel for each population.

    A panel with more than 50,000 spikes, or with so many that their ticks would merge, shows their density.

    Args:
        recording: What `spikerig.run` returned. Given a report of `conform` instead, and no other argument, this draws
            the rasters of the report's page, with the mismatches marked.
        populations: One name or several. By default, up to six spiking populations, from the first to the last.
        sample: The number of the sample.
        steps: The first step and the one after the last. By default, all of them.
        ax: Your own axes to draw one population on. By default that is the last one.

    Example:
        >>> spikerig.plot.raster(spikerig.run(net, x, record="all")).savefig("spikes.png")
    """
    if isinstance(recording, Report):
        if populations is not None or sample or steps or ax:
            raise InputError("A report keeps only the spikes of its page. To choose others, plot a recording.")
        return _report_rasters(recording)
    names = _spiking_names(recording, populations)
    if ax is not None and populations is None:
        names = names[-1:]
    figure, panels = _panels(ax, len(names), height=0.6 + _PANEL_INCHES * len(names))
    for name, axes in zip(names, panels, strict=True):
        shape = recording.shape_of(name)
        window = _window(name, shape, sample, steps)
        drawing.draw_spikes(axes, recording.events_in(name, sample, window), name, window, math.prod(shape[2:]))
    panels[-1].set_xlabel(f"Step of sample {sample:,}")
    return figure


def voltages(
    recording: Recording,
    population: str = "output",
    neurons: int | Iterable[int] | None = None,
    *,
    sample: int = 0,
    steps: tuple[int, int] | None = None,
    threshold: float | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Plot some neurons' voltages in one sample, with their threshold, and a mark on it for each spike.

    Args:
        recording: What `spikerig.run` returned with `voltages=True`.
        population: Its name. For units that emit values and have no voltage, those values are plotted.
        neurons: One neuron's number or several, in C order. By default, the three whose voltages vary most.
        sample: The number of the sample.
        steps: The first step and the one after the last. By default, all of them.
        threshold: The threshold to draw. By default it is the network's, which a recording from a file does not have.
        ax: Your own axes to draw on.

    Example:
        >>> spikerig.plot.voltages(spikerig.run(net, x, record="all", voltages=True), "hidden", neurons=[0, 7])
    """
    name = _recorded_name(recording, population)
    is_spiking = recording.has_spikes(name)
    if is_spiking and name not in recording.voltages:
        raise InputError(f"The voltages of '{name}' were not recorded: run the network with voltages=True.")
    values = recording.voltages[name] if name in recording.voltages else recording[name]
    window = _window(name, values.shape, sample, steps)
    values = values[sample, window.start : window.stop].reshape(len(window), -1)
    chosen = _choose_neurons(name, values, neurons)

    figure, (axes,) = _panels(ax, 1, height=2.8)
    colours = [drawing.draw_voltage(axes, window, values[:, neuron], f"neuron {neuron:,}") for neuron in chosen]
    thresholds = [threshold] * len(chosen)
    if threshold is None and recording.network is not None:
        thresholds = [threshold_of(recording.network[name], neuron) for neuron in chosen]
    fired = _spike_steps(recording, name, sample, window, chosen) if is_spiking else [[] for _ in chosen]
    _draw_thresholds(axes, thresholds, fired, colours)

    if name in recording.voltages:
        axes.set_ylabel("Voltage after reset" if is_spiking else "Voltage")
    else:
        axes.set_ylabel("Value")
    axes.set_xlabel(f"Step of sample {sample:,}")
    drawing.set_title(axes, short_label(name))
    if len(chosen) <= _MAX_LEGEND_NEURONS:
        plain_legend(axes.legend(loc="upper left", bbox_to_anchor=(1, 1)))
    return figure


def mismatch(report: Report, against: str | None = None, *, ax: Axes | None = None) -> Figure:
    """Plot the first mismatch of a check: the spikes around it, and that neuron's voltage on both sides.

    Args:
        report: What `spikerig.conform` returned.
        against: The name of the backend or the recording that differs. By default, the first that does.
        ax: Your own axes, on which only the voltage is drawn.

    Example:
        >>> spikerig.plot.mismatch(spikerig.conform(net, x, against="board.npz"))
    """
    result = _differing_result(report, against)
    first = result.first_mismatch
    if first is None:
        raise InputError(f"There is no mismatch to plot. {result.summary}")
    peer = short_label(result.backend)
    excerpt = report.excerpts.get(result.backend)
    if ax is None and excerpt and first.population in excerpt.rasters:
        figure, (raster_axes, axes) = new_figure(2, 1, height=4.8)
        drawing.draw_excerpt(raster_axes, excerpt, first.population, peer, first)
        plain_legend(raster_axes.legend(loc="upper left", bbox_to_anchor=(1, 1)))
    else:
        figure, (axes,) = _panels(ax, 1, height=2.6)
    drawing.draw_mismatch(axes, peer, first, result.diagnosis)
    plain_legend(axes.legend(loc="upper left", bbox_to_anchor=(1, 1)))
    return figure


def graph(net: Network, *, max_rows: int = 60, ax: Axes | None = None) -> Figure:
    """Plot a network's populations, from its inputs down to its output, with an arrow for each projection.

    Args:
        net: The network.
        max_rows: The most rows to draw. In a deeper network, one row stands for the populations in the middle.
        ax: Your own axes to draw on.

    Example:
        >>> spikerig.plot.graph(spikerig.load("model.snn")).savefig("graph.svg")
    """
    _check_type(net, Network, "spikerig.load")
    max_rows = as_count(max_rows, "max_rows", least=3)
    figure, (axes,) = _panels(ax, 1, height=0.5 + ROW_INCHES * count_rows(net, max_rows))
    draw_graph(axes, net, max_rows)
    return figure


def _report_rasters(report: Report) -> Figure:
    """Plot the engine's spikes against one peer's. Prefer a peer that differs, as it has more to show."""
    if ENGINE not in report.excerpts:
        raise InputError("This report has no spikes to plot.")
    with_spikes = [result for result in report.results if result.backend in report.excerpts]
    shown = min(with_spikes, key=lambda result: result.first_mismatch is None, default=None)
    peer = shown.backend if shown else ENGINE
    first = shown.first_mismatch if shown else None
    excerpt = report.excerpts[peer]
    n_panels = len(excerpt.rasters)
    figure, panels = new_figure(n_panels, 1, height=0.8 + _PANEL_INCHES * n_panels, sharex=True)
    for name, axes in zip(excerpt.rasters, panels, strict=True):
        drawing.draw_excerpt(axes, excerpt, name, short_label(peer), first)
        axes.label_outer()
    legend_above(figure)
    return figure


def _panels(ax: Axes | None, n_panels: int, height: float) -> tuple[Figure, list[Any]]:
    """Return a new figure and its panels, or else the user's axes and their figure."""
    if ax is None:
        return new_figure(n_panels, 1, height, sharex=True)
    if n_panels > 1:
        raise InputError(f"One set of axes can show one population, not {n_panels}.")
    return ax.figure.figure, [ax]


def _check_type(given: object, wanted: type, maker: str) -> None:
    if not isinstance(given, wanted):
        raise InputError(f"This plots a {wanted.__name__}, such as {maker} returns, and not a {type(given).__name__}.")


def _recorded_name(recording: Recording, name: str) -> str:
    _check_type(recording, Recording, "spikerig.run")
    if name not in recording:
        raise InputError(f"'{name}' was not recorded: pass record='all', or plot one of: {', '.join(recording)}.")
    return recording.output_name if name == "output" else name


def _spiking_names(recording: Recording, populations: str | Iterable[str] | None) -> list[str]:
    _check_type(recording, Recording, "spikerig.run")
    if populations is None:
        names = spread([name for name in recording if recording.has_spikes(name)], MAX_POPULATIONS)
    else:
        asked = [populations] if isinstance(populations, str) else populations
        names = [_recorded_name(recording, name) for name in asked]
    if not names:
        raise InputError("There is no spiking population to plot. Run the network with record='all'.")
    for name in names:
        if not recording.has_spikes(name):
            raise InputError(f"'{name}' emits values, not spikes: plot them with spikerig.plot.voltages.")
    return names


def _window(name: str, shape: Sequence[int], sample: int, steps: tuple[int, int] | None) -> range:
    """Check the `sample` and the `steps` of an array of `shape`, and return the steps that it has of them."""
    if len(shape) < 3 or 0 in shape:
        raise InputError(f"'{name}' must have the shape (samples, steps, neurons), not {tuple(shape)}.")
    n_samples, n_steps = shape[:2]
    as_count(sample, "The sample", most=n_samples - 1)
    if steps is None:
        return range(n_steps)
    if not isinstance(steps, tuple | list) or len(steps) != 2:
        raise InputError("steps is the first step and the one after the last, as in steps=(100, 200).")
    start = as_count(steps[0], "The first step", most=n_steps - 1)
    stop = as_count(steps[1], "The step after the last", least=start + 1)
    return range(start, min(stop, n_steps))


def _choose_neurons(name: str, values: Any, neurons: int | Iterable[int] | None) -> list[int]:
    """Check the `neurons` that were asked for, or else choose those whose `values` of (steps, neurons) vary most."""
    if neurons is None:
        variation = np.ptp(values[:: math.ceil(len(values) / _SPREAD_STEPS)].astype(float), axis=0)
        return sorted(np.argsort(-variation, kind="stable")[:_DEFAULT_NEURONS].tolist())
    asked = neurons if isinstance(neurons, Iterable) else [neurons]
    chosen = [as_count(neuron, f"A neuron of '{name}'", most=values.shape[1] - 1) for neuron in asked]
    if not chosen:
        raise InputError("There is no neuron to plot.")
    return chosen


def _spike_steps(recording: Recording, name: str, sample: int, window: range, neurons: list[int]) -> list[list[int]]:
    fired: list[list[int]] = [[] for _ in neurons]
    for events in recording.events_in(name, sample, window):
        for neuron, own_steps in zip(neurons, fired, strict=True):
            own_steps += events.steps[events.neurons == neuron].tolist()
    return fired


def _draw_thresholds(axes: Axes, thresholds: list[float | None], fired: list[list[int]], colours: list[Any]) -> None:
    """Draw one line if the neurons share a threshold, and otherwise one in each neuron's colour."""
    is_shared = len(set(thresholds)) == 1
    for index, (threshold, spike_steps, colour) in enumerate(zip(thresholds, fired, colours, strict=True)):
        if threshold is None:
            continue
        if not is_shared:
            drawing.draw_threshold(axes, threshold, colour, label="threshold" if index == 0 else "")
        elif index == 0:
            drawing.draw_threshold(axes, threshold)
        drawing.draw_firing(axes, spike_steps, threshold, colour)


def _differing_result(report: Report, against: str | None) -> Result:
    _check_type(report, Report, "spikerig.conform")
    if against is not None:
        by_name = {result.backend: result for result in report.results}
        check_choice("peer", against, by_name)
        return by_name[against]
    for result in report.results:
        if result.first_mismatch:
            return result
    raise InputError(f"There is no mismatch to plot. The report says: {report.headline}.")
