"""Network bursts: the moments at which many of a culture's channels fire together. See `docs/mea-report.md`.

A channel is *active* in a bin of 10 ms if it fires in it. A *network spike*, after Eytan and Marom (2006), is a run of
bins with active channels whose peak reaches a threshold. A *network burst* is a series of close network spikes.

On a large array some channels are active in every bin. So a run must stay above the usual number of active channels,
and the threshold rises with the background. On a quiet well neither has any effect, and the rule is that of meaRtools.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from spikerig.support.arrays import Array
from spikerig.support.errors import InputError
from spikerig.targets.mea.intervals import Intervals
from spikerig.targets.mea.recordings import SpikeRecording

BIN_S = 0.01
LEAST_CHANNELS = 4  # at the peak of a network spike
GAP_S = 0.1  # by default, network spikes with no more than this between them are one burst
MAX_DAYS = 7
_MAX_GAP_S = 60
_CHANCE = 1e-5  # that independent channels reach the threshold in a bin: at most once in 17 minutes, on average
_BLOCK_BINS = 3000  # the background is measured anew in each 30 s, since it drifts
_WINDOW_BINS = 20  # it is the median of the means over 200 ms, which bursts hardly raise
_SUDDEN_CHANNELS = 1  # a background that is this much higher in a neighbouring block has changed suddenly
_EDGE_TOLERANCE = 1e-6  # of a bin, so that a time on an edge is in the later bin, however it was rounded
_CHUNK_SPIKES = 2**20


@dataclass(frozen=True)
class NetworkBursts:
    """The network bursts of one culture. Times are in seconds.

    Attributes:
        starts: When each burst begins.
        stops: When it ends.
        peak_channels: The most channels that are active in one of its bins.
        spikes: How many spikes it has.
        network_spikes: The start of the peak bin of each network spike. A burst has one or more.
    """

    starts: Array
    stops: Array
    peak_channels: Array
    spikes: Array
    network_spikes: Array


def find_bursts(recording: SpikeRecording, gap_s: float = GAP_S) -> NetworkBursts:
    """Find the network bursts in a `recording` of one culture. For a plate, give each `well` by itself.

    Network spikes with up to `gap_s` seconds between them are one burst.
    """
    if not 0 <= gap_s <= _MAX_GAP_S:
        raise InputError(f"--burst-gap takes 0 to {_MAX_GAP_S} seconds, not {gap_s:g}.")
    edges, active = active_channels(recording)
    floor, threshold = _floor_and_threshold(active, _is_heard(recording, edges))

    is_raised = np.concatenate([[False], active > floor, [False]])
    first_bins, end_bins = np.flatnonzero(np.diff(is_raised)).reshape(-1, 2).T
    n_reached_before = np.concatenate([[0], np.cumsum(active >= threshold, dtype=np.int32)])
    is_network_spike = n_reached_before[end_bins] > n_reached_before[first_bins]
    runs = np.column_stack([first_bins, end_bins])[is_network_spike]
    peak_bins = np.array([first + np.argmax(active[first:end]) for first, end in runs], int)

    merge_bins = round(gap_s / BIN_S)
    merged = Intervals(runs + np.array([0, merge_bins]))  # lengthened, so that near runs touch
    first_bins = merged.starts.astype(int)
    end_bins = merged.stops.astype(int) - merge_bins
    n_spikes_before = _spikes_before(recording.times[recording.is_observed], edges)
    return NetworkBursts(
        starts=edges[first_bins],
        stops=edges[end_bins],
        peak_channels=np.array([active[first:end].max() for first, end in zip(first_bins, end_bins, strict=True)], int),
        spikes=n_spikes_before[end_bins] - n_spikes_before[first_bins],
        network_spikes=edges[peak_bins],
    )


def active_channels(recording: SpikeRecording) -> tuple[Array, Array]:
    """Return the edges of bins of 10 ms that cover the `recording`, and how many channels are active in each."""
    if recording.duration > MAX_DAYS * 86_400:
        raise InputError(
            f"The recording spans {recording.duration / 86_400:,.1f} days, and bursts are found in up to {MAX_DAYS}. "
            "If that span is a surprise, check the unit of its times."
        )
    first = math.floor(recording.start / BIN_S)
    last = math.floor(recording.end / BIN_S + _EDGE_TOLERANCE)
    edges = np.arange(first, last + 2) * BIN_S
    n_spikes_before = _spikes_before(recording.times, edges)
    n_channels = len(recording.names)
    active = np.zeros(len(edges) - 1, np.int32)

    # Whole bins are taken about a million spikes at a time, to keep the temporary arrays small.
    cuts = np.searchsorted(n_spikes_before, np.arange(0, len(recording.times), _CHUNK_SPIKES))
    for first_bin, end_bin in itertools.pairwise(np.unique([*cuts, len(active)])):
        spikes = slice(n_spikes_before[first_bin], n_spikes_before[end_bin])
        bins = np.repeat(np.arange(end_bin - first_bin), np.diff(n_spikes_before[first_bin : end_bin + 1]))
        pairs = np.sort((bins * n_channels + recording.channels[spikes])[recording.is_observed[spikes]])
        distinct_pairs = pairs[np.diff(pairs, prepend=-1) > 0]
        active[first_bin:end_bin] = np.bincount(distinct_pairs // n_channels, minlength=end_bin - first_bin)
    return edges, active


def _spikes_before(times: Array, edges: Array) -> Array:
    counts = np.searchsorted(times, edges - _EDGE_TOLERANCE * BIN_S)
    counts[0] = 0  # the bins hold every spike, however the outer edges were rounded
    counts[-1] = len(times)
    return counts


def _is_heard(recording: SpikeRecording, edges: Array) -> Array:
    """Tell which bins say something of the background: those that were observed, and have no invalid time."""
    middles = edges[:-1] + BIN_S / 2
    observed = np.concatenate(recording.observed) if recording.observed else [[recording.start, recording.end]]
    touched_by_invalid = Intervals(recording.invalid + np.array([-BIN_S / 2, BIN_S / 2]))
    return np.asarray(Intervals(observed).holds(middles) & ~touched_by_invalid.holds(middles))


def _floor_and_threshold(active: Array, is_heard: Array) -> tuple[Array, Array]:
    """Return, for each bin, the number of active channels that a run must exceed, and that its peak must reach."""
    from scipy.ndimage import maximum_filter1d
    from scipy.stats import poisson

    n_blocks = max(round(len(active) / _BLOCK_BINS), 1)
    block_edges = np.linspace(0, len(active), n_blocks + 1).astype(int)
    floors = np.zeros(n_blocks)
    backgrounds = np.zeros(n_blocks)
    for block, (first, end) in enumerate(itertools.pairwise(block_edges)):
        heard = active[first:end][is_heard[first:end]]
        n_windows = len(heard) // _WINDOW_BINS
        if n_windows:
            floors[block] = np.median(heard)
            backgrounds[block] = np.median(heard[: n_windows * _WINDOW_BINS].reshape(n_windows, -1).mean(axis=1))
        elif len(heard):
            floors[block] = backgrounds[block] = np.median(heard)
        else:  # every bin is partly blind
            floors[block] = backgrounds[block] = np.median(active[first:end])
    # A block that holds a sudden change, such as a pause in the recording, must not take its busier part for bursts.
    busiest_nearby = maximum_filter1d(backgrounds, size=3)
    is_beside_a_change = busiest_nearby - backgrounds > _SUDDEN_CHANNELS
    floors = np.where(is_beside_a_change, maximum_filter1d(floors, size=3), floors)
    backgrounds = np.where(is_beside_a_change, busiest_nearby, backgrounds)
    thresholds = np.fmax(poisson.isf(_CHANCE, backgrounds) + 1, LEAST_CHANNELS)
    sizes = np.diff(block_edges)
    return np.repeat(floors.astype(np.int32), sizes), np.repeat(thresholds.astype(np.int32), sizes)
