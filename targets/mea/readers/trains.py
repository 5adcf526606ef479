"""What every reader of spikes returns. All times are in seconds, on the file's own clock."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from spikerig.support.arrays import Array
from spikerig.targets.mea.pulses import Pulse

FORMATS = (
    "an Axion spike list, a table of times and channels, Eglen or Multi Channel Systems HDF5, NWB with a units table, "
    "a log of spikerig, or a file of spikes that Neo or SpikeInterface recognises"
)


class Stimulus(NamedTuple):
    """One `pulse` on one `electrode`, which began at `time` and came through the stimulator's `channel`."""

    time: float
    channel: int
    electrode: str
    pulse: Pulse


class Mark(NamedTuple):
    """An event that a protocol noted at `time`, with a `label` and any further `values`."""

    time: float
    label: str
    values: Mapping[str, Any]


@dataclass(frozen=True)
class SpikeTrains:
    """What a file holds.

    Attributes:
        format: The name of the file's format.
        trains: The spike times of each channel.
        names: The name of each channel.
        known_times: Times at which the file says that it was recording, such as its start and its end.
        observed: For each channel, the start and stop of each stretch in which it was recorded, if the file says.
        invalid: The start and stop of each stretch in which no channel could be heard.
        positions: A row of x and y for each channel, in micrometres, if the file says.
        stimuli: The pulses that were given, in order.
        marks: The events that were marked, in order.
    """

    format: str
    trains: Sequence[Array | Sequence[float]]
    names: Sequence[str]
    known_times: Sequence[float] = ()
    observed: tuple[Array, ...] = ()
    invalid: Array = field(default_factory=lambda: np.empty((0, 2)))
    positions: Array | None = None
    stimuli: Sequence[Stimulus] = ()
    marks: Sequence[Mark] = ()


def split_by_channel(times: Array, channels: Array, n_channels: int) -> list[Array]:
    """Return the `times` of each channel, in their order. `channels` has an index for each time."""
    narrow = channels.astype(np.min_scalar_type(n_channels))  # NumPy sorts 16 bits in linear time
    grouped = times[np.argsort(narrow, kind="stable")]
    ends = np.cumsum(np.bincount(narrow, minlength=n_channels))
    return np.split(grouped, ends)[:n_channels]
