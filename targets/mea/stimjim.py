"""The Stimjim, by Open Ephys: two channels, driven by lines of ASCII.

Its firmware checks almost nothing and drops a stage that it cannot parse, so a train starts only after the
device has read it back correctly. Its connectors IN0 and IN1 are high while their channel plays: they are the sync.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from spikerig.models.errors import TargetError
from spikerig.targets.mea.devices import SYNC_US, Clock, Stimulator
from spikerig.targets.mea.port import Port
from spikerig.targets.mea.pulses import Capabilities, Train
from spikerig.targets.mea.safety import Profile

# It takes whole numbers only. Past these amplitudes a code can wrap round, and reverse the polarity.
CAPABILITIES = Capabilities((0, 1), {"uA": 1, "mV": 1}, {"uA": 3300, "mV": 14900}, 1, 20, guard_us=1000)
_MODES, _GROUNDED = {"mV": 0, "uA": 1}, 3
_TRAIN_SLOT, _SYNC_SLOT = 1, 2  # slot 0 stays empty, since stray text can start it
_RULE = "-" * 34
_SUMMARY = re.compile(r"Train complete\. Delivered (\d+) pulses\.")
_NUMBERS = re.compile(r"(?:mode\[ch\d\]|period|duration): (\d+) .*|\d+ (\d+) usec (-?\d+)\w\w (-?\d+)\w\w")


class _Slot(NamedTuple):
    """A train as the device stores it. A stage is the two channels' amplitudes, and a length in us."""

    modes: tuple[int, ...]
    period: int
    duration: int
    stages: tuple[tuple[int, ...], ...] = ()


_EMPTY = _Slot((_GROUNDED, _GROUNDED), SYNC_US, SYNC_US // 2)
_SYNC = _EMPTY._replace(modes=(_MODES["uA"],) * 2)  # without stages, it raises IN0 and IN1 and drives no output


class Stimjim(Stimulator):
    """Opening it stops both timers, grounds both outputs, and detaches the trigger inputs."""

    def __init__(self, port: str, profile: Profile, clock: Clock) -> None:
        super().__init__(CAPABILITIES, profile, clock)
        self._port = Port(port, 112500, "Stimjim")
        self._loaded: Train | None = None
        self._playing = 0  # the pulses of a train whose summary has not been read
        try:
            self._make_safe()
        except BaseException:
            self._port.close()
            raise

    def _make_safe(self) -> None:
        self._port.write(b"-1\n")  # ends any half-sent line, and makes a lone T a stop, not a start
        self._stop()
        for channel in CAPABILITIES.channels:
            self._ask(f"R{channel},-1", f"Programming IN{channel}")
            self._ask(f"M{channel},{_GROUNDED}", f"Set channel {channel} to mode {_GROUNDED}")
        self._define(0, _EMPTY)
        self._define(_SYNC_SLOT, _SYNC)

    def _load(self, train: Train | None) -> None:
        # To define a slot that is playing would change it live, and could revive it.
        if self._playing:
            self._await("Train complete")
        if train and train != self._loaded:
            self._loaded = None
            self._define(_TRAIN_SLOT, _slot(train))
            self._loaded = train

    def _start(self, train: Train | None) -> None:
        slot = _TRAIN_SLOT if train else _SYNC_SLOT
        self._ask(f"T{slot}", f"Started T train with parameters of PulseTrain {slot}")
        self._playing = train.count if train else 1

    def _stop(self) -> None:
        self._playing = 0
        self._ask("T-1\nU-1", "Forcing U train to stop")

    def _close(self) -> None:
        self._port.close()

    def _define(self, number: int, slot: _Slot) -> None:
        parts = [(number, *slot.modes, slot.period, slot.duration), *slot.stages]
        line = "S" + ";".join(",".join(f"{value:d}" for value in part) for part in parts)
        self._ask(line, f"Parameters for PulseTrain[{number}]")
        stored = []
        for reply in self._port.lines():
            if reply == _RULE:
                break
            if match := _NUMBERS.fullmatch(reply):
                stored += [int(value) for value in match.groups() if value]
        expected = [*parts[0][1:], *(value for *amplitudes, us in slot.stages for value in (us, *amplitudes))]
        if stored != expected:
            raise TargetError(f"{self._port.name} stored another train than it was sent, so it was not started.")

    def _ask(self, line: str, answer: str) -> None:
        self._port.write(f"{line}\n".encode())
        self._await(answer)

    def _await(self, answer: str) -> None:
        """Read up to the line that starts with `answer`. The summary of a train may come unprompted on the way."""
        for line in self._port.lines():
            if line.startswith("Booting") and self._journal:
                raise TargetError(f"{self._port.name} restarted, and has forgotten its trains.")
            if (summary := _SUMMARY.fullmatch(line)) and self._playing:
                asked, self._playing = self._playing, 0
                if int(summary[1]) != asked:
                    raise TargetError(f"{self._port.name} delivered {summary[1]} pulses instead of {asked}.")
            if line.startswith(answer):
                return


def _slot(train: Train) -> _Slot:
    pulse, wired = train.pulse, [channel in train.channels for channel in CAPABILITIES.channels]
    phases = [(pulse.amplitude, pulse.width_us), (0, pulse.gap_us), (-pulse.amplitude, pulse.width_us)]
    stages = tuple((*(round(level) * on for on in wired), round(us)) for level, us in phases if us)
    period = round(train.period_us if train.count > 1 else pulse.duration_us + CAPABILITIES.guard_us)
    # It plays while less than the duration has passed, so end half way between two pulses, whatever the jitter.
    duration = period * train.count - period // 2
    return _Slot(tuple(_MODES[pulse.unit] if on else _GROUNDED for on in wired), period, duration, stages)
