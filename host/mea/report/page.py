"""Word the report on a recording, and write it as one self-contained page."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from spikerig.host.mea import bursts
from spikerig.host.mea.report import figures
from spikerig.host.mea.report.summary import BLIND_WINDOW_S, EVOKED_S, MAX_SITES, Analysis, analyse
from spikerig.host.reports.figures import data_url
from spikerig.host.reports.pages import write_sections
from spikerig.host.reports.sections import Section, Table
from spikerig.support.text import counted, printable
from spikerig.targets.mea.dose import Span
from spikerig.targets.mea.intervals import Intervals
from spikerig.targets.mea.recordings import SpikeRecording

_MARGIN_S = 1.0  # on either side of the largest burst, in its figure
_MARKS_LISTED = 50
_MAX_CELL_LENGTH = 200  # characters


def write_report(
    recording: SpikeRecording,
    path: str | os.PathLike[str],
    title: str = "Recording",
    notes: Sequence[str] = (),
    burst_gap_s: float = bursts.GAP_S,
) -> dict[str, Any]:
    """Write the report on a `recording` to `path`, and return its numbers.

    Args:
        recording: What `read_spikes` returned.
        path: The page to write.
        title: Its heading.
        notes: Sentences to show at its top.
        burst_gap_s: The longest gap within one network burst.

    Example:
        >>> write_report(read_spikes("experiment.jsonl"), "report.html")["blind"]["seconds"]
    """
    analysis = analyse(recording, burst_gap_s)
    sections = [
        Section("Overview", " ".join(notes), overview(analysis.summary)),
        *_activity(analysis),
        *_bursts(analysis),
        *_stimulation(analysis),
        *_marks(recording),
    ]
    write_sections(path, printable(title), sections)
    return analysis.summary


def overview(summary: dict[str, Any]) -> Table:
    """Return the main figures of a report's `summary`."""
    rows = [
        ("Format", summary["format"]),
        ("Duration", f"{summary['duration_s']:,.2f} s, from {summary['start_s']:,.2f} s"),
        ("Spikes", f"{summary['spikes']:,}"),
        ("Channels", f"{summary['channels']:,}, of which {summary['active_channels']:,} fire 5 times a minute or more"),
        (
            "Rate of a channel",
            f"mean {_number(summary['mean_rate_hz'])} Hz, median {_number(summary['median_rate_hz'])} Hz",
        ),
        ("Network bursts", f"{sum(culture['bursts'] for culture in summary['cultures']):,}"),
        ("Pulses", f"{sum(dose['pulses'] for dose in summary['dose']):,}"),
        ("Blind time", f"{summary['blind']['seconds']:,.2f} s ({summary['blind']['share']:.1%})"),
        ("Marks", f"{len(summary['marks']):,}"),
    ]
    return Table(["Figure", "Value"], rows)


def _activity(analysis: Analysis) -> list[Section]:
    recording = analysis.recording
    if not recording.names:
        return []
    if len(recording.times) > figures.MAX_TICKS:
        text = "There are too many spikes to draw each, so darker means more of them."
    else:
        text = "Each tick is a spike."
    rates = np.array([channel["rate_hz"] for channel in analysis.summary["by_channel"]])
    places, origin = figures.layout(recording)
    map_text = f"{origin} Rates count only the time that was observed and not blind. Grey channels were silent."
    if len(np.unique(places, axis=0)) < len(places):
        map_text += " Where channels share a place, the fastest is shown."
    if recording.stimuli:
        map_text += " Those with an outline were stimulated."
    return [
        Section("Raster", f"{text} Below is the rate of the whole array.", image=data_url(figures.raster(recording))),
        Section("Rates", map_text, image=data_url(figures.rate_map(recording, rates, places))),
    ]


def _bursts(analysis: Analysis) -> list[Section]:
    recording = analysis.recording
    header = [
        "Culture",
        ">Active",
        ">Mean Hz",
        ">Bursts",
        ">A minute",
        ">Median s",
        ">Median peak",
        ">Spikes in bursts",
    ]
    rows = []
    for culture in analysis.summary["cultures"]:
        share = culture["share_of_spikes_in_bursts"]
        rows.append(
            [
                culture["well"] or "Whole array",
                f"{culture['active_channels']:,} of {culture['channels']:,}",
                _number(culture["mean_rate_hz"]),
                f"{culture['bursts']:,}",
                *(_number(culture[key]) for key in ("bursts_per_minute", "median_burst_s", "median_peak_channels")),
                "" if share is None else f"{share:.0%}",
            ]
        )
    text = (
        f"In a burst, at least {bursts.LEAST_CHANNELS} channels fire within {bursts.BIN_S * 1000:g} ms, and more than "
        f"the background explains. Its peak is the most that do. "
        f"Gaps of up to {analysis.summary['burst_gap_s']:g} s are bridged, and --burst-gap changes that."
    )
    if recording.stimuli:
        n_evoked = sum(culture["bursts_after_a_pulse"] for culture in analysis.summary["cultures"])
        text += f" Of these bursts, {n_evoked:,} began within {EVOKED_S * 1000:g} ms after a pulse."
    culture = max(analysis.cultures, key=lambda culture: culture.bursts.spikes.max(initial=0))
    found = culture.bursts
    if not len(found.starts):
        return [Section("Network bursts", text, Table(header, rows))]

    largest = np.argmax(found.spikes)
    largest_start = found.starts[largest]
    span = Span(max(largest_start - _MARGIN_S, recording.start), min(found.stops[largest] + _MARGIN_S, recording.end))
    if span.stop <= span.start:  # the whole recording is one instant
        span = Span(largest_start, found.stops[largest])
    shaded = Intervals(np.column_stack([found.starts, found.stops]))
    close_up = figures.raster(recording.well(culture.well) if culture.well else recording, span, shaded)
    where = f" in well {culture.well}" if culture.well else ""
    return [
        Section("Network bursts", text, Table(header, rows), data_url(figures.bursts(recording, analysis.cultures))),
        Section(
            "The largest burst",
            f"It began at {largest_start:,.2f} s{where}, and has {found.spikes.max():,} spikes. Bursts are shaded.",
            image=data_url(close_up),
        ),
    ]


def _stimulation(analysis: Analysis) -> list[Section]:
    if not analysis.recording.stimuli:
        absent = Section("Stimulation", "The file records no pulses, so there is no histogram around them and no dose.")
        return [absent, *_blind_time(analysis)]
    text = (
        "The rate of all channels around each pulse, by the electrodes that gave it. Each bin counts only the time "
        "in which it was heard, and is grey if it was blind. Within a train, a window also holds the other pulses."
    )
    if analysis.summary["sites"] > MAX_SITES:
        text += f" Of {analysis.summary['sites']:,} sets of electrodes, the {MAX_SITES} most used are shown."
    histograms = Section("Spikes around each stimulus", text, image=data_url(figures.histograms(analysis.histograms)))
    return [histograms, *_blind_time(analysis), _dose(analysis)]


def _blind_time(analysis: Analysis) -> list[Section]:
    blind = analysis.summary["blind"]
    if not blind["stretches"]:
        return []
    text = (
        f"No channel could be heard for {blind['seconds']:,.2f} s, which is {blind['share']:.1%} of the recording. "
        f"The longest stretch lasted {blind['longest_s'] * 1000:,.1f} ms, and the worst {BLIND_WINDOW_S:g} s were "
        f"{blind['worst_share_of_5_s']:.1%} blind."
    )
    return [Section("Blind time", text, image=data_url(figures.blind_time(analysis.recording, BLIND_WINDOW_S)))]


def _dose(analysis: Analysis) -> Section:
    rows = []
    for dose in analysis.summary["dose"]:
        largest = {"µA": dose["largest_ua"], "mV": dose["largest_mv"]}
        rows.append(
            [
                _cell(dose["electrode"]),
                f"{dose['pulses']:,}",
                f"{dose['most_in_a_second']:,}",
                ", ".join(f"{amplitude:g} {unit}" for unit, amplitude in largest.items() if amplitude is not None),
                "unknown" if dose["charge_nc"] is None else f"{dose['charge_nc']:,.1f}",
            ]
        )
    table = Table(["Electrode", ">Pulses", ">Most in 1 s", ">Largest", ">Charge (nC)"], rows)
    text = (
        "The charge is that of all the first phases, which the second phases return. It is unknown for voltage pulses."
    )
    return Section("Dose", text, table, data_url(figures.pulses(analysis.recording)))


def _marks(recording: SpikeRecording) -> list[Section]:
    if not recording.marks:
        return []
    counts = Counter(mark.label for mark in recording.marks)
    commonest = counts.most_common(figures.MAX_LABELS)
    text = f"The protocol made {counted(len(recording.marks), 'mark')}, with {counted(len(counts), 'label')}."
    if len(counts) > len(commonest):
        text += f" These are the {len(commonest)} commonest."
    by_label = Table(["Label", ">Marks"], [[_cell(label), f"{count:,}"] for label, count in commonest])
    image = data_url(figures.marks(recording, [label for label, _ in commonest]))

    rows = []
    for mark in recording.marks[:_MARKS_LISTED]:
        values = ", ".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in mark.values.items())
        rows.append([f"{mark.time:,.3f}", _cell(mark.label), _cell(values)])
    is_cut = len(recording.marks) > _MARKS_LISTED
    list_text = f"These are the first {_MARKS_LISTED}, and --json has them all." if is_cut else ""
    return [
        Section("Marks", text, by_label, image),
        Section("Marks in order", list_text, Table([">Time (s)", "Label", "Values"], rows)),
    ]


def _number(value: float | None) -> str:
    if value is None or np.isnan(value):
        return "\N{EN DASH}"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _cell(text: str) -> str:
    """Make a user's `text` fit for a table. The template then escapes it."""
    text = printable(text)
    return text if len(text) <= _MAX_CELL_LENGTH else text[:_MAX_CELL_LENGTH] + "\N{HORIZONTAL ELLIPSIS}"
