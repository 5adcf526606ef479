"""The built-in rig: a stimulator and a recorder around an emulated culture, with a real rig's nuisances."""

from __future__ import annotations

import numpy as np

from spikerig.models.errors import InputError
from spikerig.targets.mea.culture import ELECTRODES, Culture
from spikerig.targets.mea.devices import Clock, Events, SpikeSource, Stimulator
from spikerig.targets.mea.pulses import Capabilities, Train
from spikerig.targets.mea.safety import Profile, charge_nc

CAPABILITIES = Capabilities(tuple(range(64)), {"uA": 0.01, "mV": 1}, {"uA": 100, "mV": 2000}, 20, 20)
_OFFSET_S, _RATE = 1234.5, 1 + 40e-6  # the recorder's clock, against the rig's
_ARTEFACTS_S = (0.0005, 0.002, 0.005)  # after each pulse, every electrode's amplifier crosses its threshold


class EmulatedRecorder(SpikeSource):
    """Hears the culture, the artefacts of pulses and the sync line, on a clock of its own."""

    electrodes = ELECTRODES

    def __init__(self, culture: Culture, clock: Clock) -> None:
        self.culture, self._clock, self._start = culture, clock, clock.now()
        self._artefacts: list[float] = []
        self._syncs: list[float] = []

    def read(self) -> Events:
        now = self._now()
        times, electrodes = self.culture.advance(now)
        if due := [time for time in self._artefacts if time <= now]:
            self._artefacts = [time for time in self._artefacts if time > now]
            times = np.r_[times, np.repeat(due, len(ELECTRODES))]
            electrodes = np.r_[electrodes, np.tile(np.arange(len(ELECTRODES)), len(due))]
        syncs, self._syncs = [time * _RATE + _OFFSET_S for time in self._syncs], []
        return Events(times * _RATE + _OFFSET_S, electrodes, syncs)

    def _now(self) -> float:
        return self._clock.now() - self._start


class EmulatedStimulator(Stimulator):
    """Drives a recorder's sync line, if there is one, and its culture too if it `is_wired` to that."""

    def __init__(self, profile: Profile, clock: Clock, recorder: EmulatedRecorder | None, is_wired: bool) -> None:
        super().__init__(CAPABILITIES, profile, clock)
        self._recorder, self._is_wired = recorder, is_wired
        if is_wired and (absent := set(profile.wiring.values()) - set(ELECTRODES)):
            raise InputError(f"The emulator has no electrode {min(absent)!r}: its columns and rows give 11 to 88.")

    def _start(self, train: Train | None) -> None:
        if not (recorder := self._recorder):
            return
        recorder._syncs.append(now := recorder._now())
        if train and self._is_wired:
            charge = charge_nc(train.pulse, self._profile)
            for onset in train.onsets(now):
                recorder._artefacts += [onset + delay for delay in _ARTEFACTS_S]
                for channel in train.channels:
                    recorder.culture.stimulate(onset, ELECTRODES.index(self._profile.wiring[channel]), charge)

    def _stop(self) -> None:
        if recorder := self._recorder:
            recorder.culture.cancel(now := recorder._now())
            recorder._artefacts = [time for time in recorder._artefacts if time <= now + _ARTEFACTS_S[-1]]
