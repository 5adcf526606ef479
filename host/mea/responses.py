"""What stimulation did: the spikes around each pulse, and the dose on each electrode.

A *site* is the set of electrodes that give a pulse at the same instant. The recorder is *blind* around each pulse.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spikerig.support.arrays import Array
from spikerig.targets.mea.intervals import Intervals
from spikerig.targets.mea.readers.trains import Stimulus
from spikerig.targets.mea.recordings import SpikeRecording

EDGES_S = np.arange(-100, 301, 5) / 1000  # of the histogram's bins, from the start of a pulse
_LEAST_HEARD_SHARE = 0.1  # of a bin. With less, as just after a pulse, its rate is unknown.
_CHUNK_PULSES = 10_000


@dataclass(frozen=True)
class Histogram:
    """The spikes of all channels around some pulses, in the bins that `EDGES_S` gives.

    Attributes:
        n_pulses: How many pulses it adds up.
        counts: The spikes in each bin.
        rates: Those over the time in which the bin was heard, in Hz for each channel. It is NaN where that is blind.
    """

    n_pulses: int
    counts: Array
    rates: Array


@dataclass(frozen=True)
class ElectrodeDose:
    """What one electrode was given.

    Attributes:
        electrode: Its name.
        pulses: The number of pulses.
        most_in_a_second: The most that began within one second.
        largest_ua: The largest amplitude of a pulse of current, or None if there was none.
        largest_mv: The same for pulses of voltage.
        charge_nc: The charge of all the first phases, which the second phases return. It is None if some pulse was
            of voltage, since its charge depends on the electrode's impedance.
    """

    electrode: str
    pulses: int
    most_in_a_second: int
    largest_ua: float | None
    largest_mv: float | None
    charge_nc: float | None


def onsets_by_site(stimuli: Sequence[Stimulus]) -> dict[tuple[str, ...], Array]:
    """Return the times of each site's pulses, with the most used site first. The `stimuli` are in order."""
    onsets: dict[tuple[str, ...], list[float]] = {}
    for time, at_once in itertools.groupby(stimuli, key=lambda stimulus: stimulus.time):
        site = tuple(sorted({stimulus.electrode for stimulus in at_once}))
        onsets.setdefault(site, []).append(time)
    sites = sorted(onsets, key=lambda site: (-len(onsets[site]), site))
    return {site: np.array(onsets[site]) for site in sites}


def histograms(recording: SpikeRecording, onset_sets: Sequence[Array]) -> list[Histogram]:
    """Return the peri-stimulus time histogram around each set of times. Blind time counts in no rate."""
    times = recording.times[recording.is_observed] if onset_sets else np.empty(0)
    invalid = Intervals(recording.invalid)
    groups = [(observed.without(invalid), len(channels)) for observed, channels in recording.observed_groups()]
    results = []
    for onsets in onset_sets:
        counts = np.zeros(len(EDGES_S) - 1, int)
        channel_seconds = np.zeros(len(counts))
        for first in range(0, len(onsets), _CHUNK_PULSES):
            edges = onsets[first : first + _CHUNK_PULSES, None] + EDGES_S
            counts += np.diff(np.searchsorted(times, edges)).sum(axis=0)
            for heard, n_channels in groups:
                channel_seconds += n_channels * np.diff(heard.seconds_before(edges)).sum(axis=0)
        if_never_blind = len(onsets) * len(recording.names) * np.diff(EDGES_S)
        is_known = channel_seconds > _LEAST_HEARD_SHARE * if_never_blind
        results.append(Histogram(len(onsets), counts, counts / np.where(is_known, channel_seconds, np.nan)))
    return results


def doses(stimuli: Sequence[Stimulus]) -> list[ElectrodeDose]:
    """Add up the `stimuli`, which are in order, for each electrode."""
    by_electrode: dict[str, list[Stimulus]] = {}
    for stimulus in stimuli:
        by_electrode.setdefault(stimulus.electrode, []).append(stimulus)
    return [_dose(electrode, by_electrode[electrode]) for electrode in sorted(by_electrode)]


def _dose(electrode: str, stimuli: Sequence[Stimulus]) -> ElectrodeDose:
    times = np.array([stimulus.time for stimulus in stimuli])
    just_under_a_second = 1 - 1e-6  # so that 20 Hz gives 20, however the times were rounded
    in_a_second = np.searchsorted(times, times + just_under_a_second) - np.arange(len(times))
    currents = [stimulus.pulse for stimulus in stimuli if stimulus.pulse.unit == "uA"]
    voltages = [stimulus.pulse for stimulus in stimuli if stimulus.pulse.unit == "mV"]
    picocoulombs = sum(abs(pulse.amplitude) * pulse.width_us for pulse in currents)
    return ElectrodeDose(
        electrode=electrode,
        pulses=len(stimuli),
        most_in_a_second=int(in_a_second.max()),
        largest_ua=max((abs(pulse.amplitude) for pulse in currents), default=None),
        largest_mv=max((abs(pulse.amplitude) for pulse in voltages), default=None),
        charge_nc=None if voltages else picocoulombs / 1000,
    )
