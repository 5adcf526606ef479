"""The numbers that describe a recording, as `--json` gives them. A *culture* is one well, or else the whole array."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from spikerig.host.mea import responses
from spikerig.host.mea.bursts import GAP_S, NetworkBursts, find_bursts
from spikerig.support.arrays import Array
from spikerig.targets.mea.intervals import Intervals
from spikerig.targets.mea.recordings import ACTIVE_HZ, SpikeRecording, well_of

MAX_SITES = 11  # that get a histogram of their own, beside that of all pulses
EVOKED_S = 0.1  # a burst that begins this soon after a pulse is counted as following it
BLIND_WINDOW_S = 5.0  # as the rig's limit on blind time has it


@dataclass(frozen=True)
class Culture:
    """The `bursts` of one `well`, or of the whole array if that is None, and the `summary` of it for `--json`."""

    well: str | None
    bursts: NetworkBursts
    summary: dict[str, Any]


@dataclass(frozen=True)
class Analysis:
    """All that a report shows.

    Attributes:
        recording: What was analysed.
        cultures: Each well of a plate, or else the one culture.
        histograms: The spikes around pulses, by the electrodes that gave them. The empty tuple stands for all pulses.
        summary: The answer for `--json`.
    """

    recording: SpikeRecording
    cultures: list[Culture]
    histograms: dict[tuple[str, ...], responses.Histogram]
    summary: dict[str, Any]


def analyse(recording: SpikeRecording, burst_gap_s: float = GAP_S) -> Analysis:
    """Find a recording's rates, bursts, responses, blind time and doses, and count its marks."""
    onsets = np.unique([stimulus.time for stimulus in recording.stimuli])
    is_plate = all(map(well_of, recording.names))
    cultures = [_culture(well, recording.well(well), burst_gap_s) for well in recording.wells] if is_plate else []
    cultures = cultures or [_culture(None, recording, burst_gap_s)]

    by_site = responses.onsets_by_site(recording.stimuli)
    shown = dict(list(by_site.items())[:MAX_SITES])
    if len(by_site) > 1:
        shown = {(): onsets} | shown
    histograms = dict(zip(shown, responses.histograms(recording, list(shown.values())), strict=True))

    summary = counts_and_rates(recording) | {
        "burst_gap_s": burst_gap_s,
        "cultures": [culture.summary for culture in cultures],
        "sites": len(by_site),
        "histogram_edges_s": responses.EDGES_S.tolist(),
        "histograms": [_histogram_summary(site, histogram) for site, histogram in histograms.items()],
        "blind": _blind_time(recording),
        "dose": [asdict(dose) for dose in responses.doses(recording.stimuli)],
        "marks": [{"time_s": mark.time, "label": mark.label, "values": mark.values} for mark in recording.marks],
    }
    return Analysis(recording, cultures, histograms, summary)


def counts_and_rates(recording: SpikeRecording) -> dict[str, Any]:
    """Return the part of the summary that `mea info` gives too."""
    counts = recording.counts.tolist()
    rates = recording.rates.tolist()
    observed_seconds = recording.observed_seconds.tolist()
    # A channel that was never observed has no rate. It is left out of the averages, unless that leaves none.
    known_rates = [rate for rate in rates if not math.isnan(rate)] if any(observed_seconds) else rates
    spikes_by_well: Counter[str] = Counter()
    for name, count in zip(recording.names, counts, strict=True):
        if well := well_of(name):
            spikes_by_well[well] += count
    active_rates = [rate for rate in rates if rate >= ACTIVE_HZ]
    return {
        "format": recording.format,
        "spikes": len(recording.times),
        "channels": len(recording.names),
        "active_channels": len(active_rates),
        "start_s": recording.start,
        "duration_s": recording.duration,
        "observed_s": float(np.mean(observed_seconds or [0])),
        "mean_rate_hz": float(np.mean(known_rates or [0])),
        "median_rate_hz": float(np.median(known_rates or [0])),
        "spikes_by_well": dict(spikes_by_well),
        "by_channel": [
            {"name": name, "spikes": count, "rate_hz": rate}
            for name, count, rate in zip(recording.names, counts, rates, strict=True)
        ],
    }


def _culture(well: str | None, recording: SpikeRecording, burst_gap_s: float) -> Culture:
    bursts = find_bursts(recording, burst_gap_s)
    activity = counts_and_rates(recording)
    # Blind time is not taken off, since a burst is far longer than a blank, and shows on either side of it.
    recorded_s = Intervals(np.concatenate(recording.observed)).seconds if recording.observed else recording.duration
    n_spikes = int(recording.is_observed.sum())
    onsets = np.array([stimulus.time for stimulus in recording.stimuli])
    after_pulses = Intervals(np.column_stack([onsets, onsets + EVOKED_S]))
    summary = {
        "well": well,
        **{key: activity[key] for key in ("spikes", "channels", "active_channels", "mean_rate_hz")},
        "network_spikes": len(bursts.network_spikes),
        "bursts": len(bursts.starts),
        "bursts_after_a_pulse": int(after_pulses.holds(bursts.starts).sum()),
        "bursts_per_minute": 60 * len(bursts.starts) / recorded_s if recorded_s else None,
        "median_burst_s": _median(bursts.stops - bursts.starts),
        "median_peak_channels": _median(bursts.peak_channels),
        "share_of_spikes_in_bursts": int(bursts.spikes.sum()) / n_spikes if n_spikes else None,
        "burst_times_s": np.column_stack([bursts.starts, bursts.stops]).round(6).tolist(),
    }
    return Culture(well, bursts, summary)


def _histogram_summary(site: tuple[str, ...], histogram: responses.Histogram) -> dict[str, Any]:
    return {
        "electrodes": list(site) or None,
        "pulses": histogram.n_pulses,
        "spikes": histogram.counts.tolist(),
        "rate_hz": histogram.rates.tolist(),
    }


def _blind_time(recording: SpikeRecording) -> dict[str, float]:
    whole = Intervals([[recording.start, recording.end]])
    blind = whole.without(whole.without(Intervals(recording.invalid)))  # the invalid time within the recording
    # The blindest window can always be taken to begin where a blind stretch does.
    in_windows = blind.seconds_before(blind.starts + BLIND_WINDOW_S) - blind.seconds_before(blind.starts)
    return {
        "seconds": blind.seconds,
        "share": blind.seconds / recording.duration if recording.duration else 0.0,
        "stretches": len(blind.starts),
        "longest_s": float(np.max(blind.stops - blind.starts, initial=0)),
        "worst_share_of_5_s": float(np.max(in_windows, initial=0)) / BLIND_WINDOW_S,
    }


def _median(values: Array) -> float | None:
    return float(np.median(values)) if len(values) else None
