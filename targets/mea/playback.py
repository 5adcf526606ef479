"""A recording as a rig's source of spikes. It does not answer stimulation."""

from __future__ import annotations

import numpy as np

from spikerig.targets.mea.devices import Clock, Events, SpikeSource
from spikerig.targets.mea.recordings import SpikeRecording


class Playback(SpikeSource):
    """Gives each spike when the rig's clock has passed it. The recording starts when it is opened."""

    shares_clock = True

    def __init__(self, recording: SpikeRecording, clock: Clock) -> None:
        self.electrodes, self.end = recording.names, clock.now() + recording.duration + 1e-6  # past the last spike
        self._times, self._channels = recording.times - recording.start + clock.now(), recording.channels
        self._clock, self._next = clock, 0

    def read(self) -> Events:
        due = slice(self._next, int(np.searchsorted(self._times, self._clock.now())))
        self._next = due.stop
        return Events(self._times[due], self._channels[due])
