"""The spikes that a protocol is given: a `Window` when it reads, and a `Tick` in each step of its closed loop.

Times are seconds on the rig's clock. Artefacts, which are what the recorder hears around a pulse, are left out.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from spikerig.host.mea.protocols.requests import make_mark, make_train
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError
from spikerig.targets.mea.devices import NO_EVENTS, Events
from spikerig.targets.mea.log import Record
from spikerig.targets.mea.pulses import Pulse, Train

KEPT_S = 60.0  # how far a read may reach back before the start of an earlier one


@dataclass(frozen=True, eq=False)
class Window:
    """The spikes from `start` until `stop`, in order of time.

    Attributes:
        times: The time of each spike.
        electrodes: The index of each spike's electrode, in the bench's `electrodes`.
        n_electrodes: How many electrodes the rig records.
    """

    start: float
    stop: float
    times: Array
    electrodes: Array
    n_electrodes: int

    @property
    def counts(self) -> Array:
        """The number of spikes on each electrode."""
        return np.bincount(self.electrodes, minlength=self.n_electrodes)


@dataclass(frozen=True, eq=False)
class Tick(Window):
    """One step of a closed loop. It has the spikes since the last step, and any that the recorder delivered late.

    Attributes:
        index: Its number, from 0 in each loop.
        channels: The stimulator's wired channels.
        pulse: The rig's pulse.
        marks: What `mark` has noted, which goes to the log when the function returns.
    """

    index: int
    channels: tuple[int, ...]
    pulse: Pulse
    marks: list[Record] = field(default_factory=list)

    @classmethod
    def of(cls, loop: Record, index: int, spikes: Events, n_electrodes: int) -> Tick:
        """Return a tick of the `loop`, which is the record that begins it in the log."""
        start = loop["time"] + index * loop["tick"]
        stop = loop["time"] + (index + 1) * loop["tick"]
        channels = tuple(loop["channels"])
        return cls(start, stop, spikes.times, spikes.electrodes, n_electrodes, index, channels, Pulse(**loop["pulse"]))

    def train(
        self, channels: int | Iterable[int], count: int = 1, hz: float | None = None, pulse: Pulse | None = None
    ) -> Train:
        """Return a train for the function to return. The arguments are those of `Bench.train`."""
        return make_train(channels, pulse or self.pulse, count, hz)

    def mark(self, label: str, /, **values: Any) -> None:
        """Note an event at the end of this tick, as `Bench.mark` does."""
        self.marks.append(make_mark(self.stop, label, values))


class History:
    """The spikes that a protocol may still read. Older ones are forgotten, so that a long run needs little memory."""

    def __init__(self, start: float, n_electrodes: int) -> None:
        self.n_spikes = 0  # that were ever added
        self._kept_from = start
        self._n_electrodes = n_electrodes
        self._batches: deque[Events] = deque()

    def add(self, spikes: Events) -> None:
        """Keep a copy of `spikes`."""
        if len(spikes.times):
            self._batches.append(Events(spikes.times.copy(), spikes.electrodes.copy()))
            self.n_spikes += len(spikes.times)

    def move_on(self, time: float) -> None:
        """Forget the spikes from long before `time`."""
        self._kept_from = max(self._kept_from, time - KEPT_S)
        while self._batches and self._batches[0].times.max() < self._kept_from:
            self._batches.popleft()

    def check(self, start: float, stop: float) -> None:
        """Refuse a window that makes no sense, or whose spikes are not all kept."""
        if not -math.inf < start <= stop < math.inf:
            raise InputError(f"A window needs a finite start, and a stop that is not before it: not {start} to {stop}.")
        if start < self._kept_from:
            raise InputError(
                f"The spikes before {self._kept_from:.3f} s cannot be read, so a window cannot start at {start:.3f} s. "
                f"Times are on the rig's clock, and a read reaches back at most {KEPT_S:g} s before an earlier one."
            )

    def between(self, start: float, stop: float) -> Window:
        """Return the spikes from `start` until `stop`."""
        batches = [NO_EVENTS, *self._batches]
        times = np.concatenate([batch.times for batch in batches])
        electrodes = np.concatenate([batch.electrodes for batch in batches])
        within = np.flatnonzero((start <= times) & (times < stop))
        in_order = within[np.argsort(times[within], kind="stable")]
        return Window(start, stop, times[in_order], electrodes[in_order], self._n_electrodes)
