"""The built-in rig: a stimulator and a recorder around an emulated culture.

It has a real rig's nuisances. Pulses leave artefacts, and the recorder's clock is offset and drifts.
The *sync line* is the cable by which the stimulator tells the recorder of each pulse train, to align their clocks.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spikerig.support.errors import InputError
from spikerig.targets.mea.artefacts import ArtefactKind, Artefacts, draw_artefacts
from spikerig.targets.mea.culture import ELECTRODES, STEP_S, Culture
from spikerig.targets.mea.devices import Clock, Events, SpikeSource, Stimulator
from spikerig.targets.mea.pulses import Capabilities, Train
from spikerig.targets.mea.safety import Profile, charge_nc

CAPABILITIES = Capabilities(
    channels=tuple(range(len(ELECTRODES))),
    amplitude_steps={"uA": 0.01, "mV": 1},
    max_amplitudes={"uA": 100, "mV": 2000},
    time_step_us=20,
    min_time_us=20,
    can_overlap=True,
)
# The recorder's clock, against the rig's.
_CLOCK_OFFSET_S = 1234.5
_CLOCK_RATE = 1 + 40e-6


@dataclass(frozen=True)
class _Disturbance:
    """The artefacts of a pulse at `onset`, which are over at `end`."""

    onset: float
    end: float
    artefacts: Artefacts


class EmulatedRecorder(SpikeSource):
    """Hears a culture, the artefacts of its pulses and the sync line.

    Args:
        culture: What it records. Its time is zero when the recorder is made.
        clock: The rig's clock.
        artefacts: What a pulse does to the amplifiers.
        seed: For the artefacts, and for the spikes' times within a step.
    """

    electrodes = ELECTRODES

    def __init__(self, culture: Culture, clock: Clock, artefacts: ArtefactKind = "brief", seed: int = 0) -> None:
        self.culture = culture
        self._clock = clock
        self._opened_at = clock.now()
        self._artefact_kind = artefacts
        self._spike_rng, self._artefact_rng = np.random.default_rng([seed, 1]).spawn(2)
        self._disturbances: list[_Disturbance] = []
        self._unread_syncs: list[float] = []
        self._read_at = 0.0

    def read(self) -> Events:
        now = self._culture_time()
        times, electrodes = self.culture.advance(now)
        times = times + self._spike_rng.uniform(0, STEP_S, len(times))  # real spikes do not lie on a grid

        begun = [disturbance for disturbance in self._disturbances if disturbance.onset <= now]
        for disturbance in begun:  # a saturated amplifier misses spikes
            since_onset = times - disturbance.onset
            is_heard = (since_onset < 0) | (since_onset >= disturbance.artefacts.deaf_s[electrodes])
            times = times[is_heard]
            electrodes = electrodes[is_heard]
        for disturbance in begun:  # and artefacts look like spikes
            crossings = disturbance.onset + disturbance.artefacts.delays
            is_due = (self._read_at < crossings) & (crossings <= now)
            times = np.concatenate([times, crossings[is_due]])
            electrodes = np.concatenate([electrodes, disturbance.artefacts.electrodes[is_due]])
        self._disturbances = [disturbance for disturbance in self._disturbances if disturbance.end > now]
        self._read_at = now

        syncs = [time * _CLOCK_RATE + _CLOCK_OFFSET_S for time in self._unread_syncs]
        self._unread_syncs = []
        return Events(times * _CLOCK_RATE + _CLOCK_OFFSET_S, electrodes, syncs)

    def _culture_time(self) -> float:
        return self._clock.now() - self._opened_at

    # The next three stand for the cables from the stimulator. They are private, so that only the stimulator uses them.

    def _receive_sync(self) -> float:
        now = self._culture_time()
        self._unread_syncs.append(now)
        return now

    def _receive_pulse(self, onset: float, electrodes: Sequence[int], charge: float) -> None:
        artefacts = draw_artefacts(self._artefact_kind, electrodes, charge, self._artefact_rng)
        self._disturbances.append(_Disturbance(onset, onset + artefacts.delays.max(), artefacts))
        for electrode in electrodes:
            self.culture.stimulate(onset, electrode, charge)

    def _cancel_future_pulses(self) -> None:
        now = self._culture_time()
        self.culture.cancel(now)
        self._disturbances = [disturbance for disturbance in self._disturbances if disturbance.onset <= now]


class EmulatedStimulator(Stimulator):
    """A stimulator without hardware.

    Args:
        profile: The rig's wiring and limits.
        clock: The rig's clock.
        recorder: The recorder whose sync line it drives, if there is one.
        is_wired: Whether its pulses reach that recorder's culture. If not, they are only logged.
    """

    def __init__(self, profile: Profile, clock: Clock, recorder: EmulatedRecorder | None, is_wired: bool) -> None:
        super().__init__(CAPABILITIES, profile, clock)
        self._recorder = recorder
        self._is_wired = is_wired
        absent = set(profile.wiring.values()) - set(ELECTRODES)
        if is_wired and absent:
            raise InputError(f"The emulator has no electrode {min(absent)!r}: its columns and rows give 11 to 88.")

    def _start(self, train: Train | None) -> None:
        if not self._recorder:
            return
        start = self._recorder._receive_sync()
        if train and self._is_wired:
            charge = charge_nc(train.pulse, self._profile)
            electrodes = [ELECTRODES.index(self._profile.wiring[channel]) for channel in train.channels]
            for onset in train.onsets(start):
                self._recorder._receive_pulse(onset, electrodes, charge)

    def _stop(self) -> None:
        if self._recorder:
            self._recorder._cancel_future_pulses()
