"""The driver of the Stimjim, by Open Ephys: two channels, driven by lines of ASCII.

The device stores trains in numbered *slots*, and plays them on two timers, T and U. These commands are used:

    S<slot>,...      define a slot; the device reads it back
    T<slot>          play a slot on timer T
    T-1, U-1         stop a timer
    R<input>,-1      detach a trigger input
    M<channel>,3     ground an output
    D                print the calibration offsets

A *train* is a series of equal pulses, and a *stage* is a part of a pulse with one amplitude. The firmware checks
almost nothing and drops a stage that it cannot parse, so a train starts only after the device has read it back
correctly. The connectors IN0 and IN1 are high while their channel plays, which gives the recorder its *sync* pulse.
It needs the firmware of 9 April 2025 (commit d3ee6ad) or later.

Timer U is never used to overlap two trains. The firmware gives a train's first pulse from its main loop, where the
other timer can interrupt it. That would lengthen one phase, and leave the charge unbalanced.
"""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from spikerig.support.errors import TargetError
from spikerig.targets.mea.devices import SYNC_US, Clock, Stimulator
from spikerig.targets.mea.pulses import Capabilities, Train, Unit
from spikerig.targets.mea.safety import Profile, UnsafeError
from spikerig.targets.serial.port import Port

CAPABILITIES = Capabilities(
    channels=(0, 1),
    amplitude_steps={"uA": 1, "mV": 1},  # it takes whole numbers only
    max_amplitudes={"uA": 3300, "mV": 14900},  # past these the DAC's code can overflow, and reverse the polarity
    time_step_us=1,
    min_time_us=20,
    guard_us=1000,
)

_BAUD = 112500
_FIRMWARE = "the firmware of 9 April 2025 (commit d3ee6ad of open-ephys/stimjim) or later"
_MODE_OF_UNIT: dict[Unit, int] = {"mV": 0, "uA": 1}
_GROUNDED = 3  # the mode of an output that is not in use
_DAC_STEPS: dict[Unit, float] = {"uA": 0.1017, "mV": 0.4574}  # one step of its digital-to-analogue converter
_OFFSET_NAMES: dict[Unit, str] = {"uA": "current", "mV": "voltage"}

_EMPTY_SLOT = 0  # it stays empty, since stray text can start it
_TRAIN_SLOT = 1
_SYNC_SLOT = 2

# What the device prints.
_TRAIN_SUMMARY = re.compile(r"Train complete\. Delivered (?P<n_pulses>\d+) pulses\.")
_READ_BACK_SETTING = re.compile(r"(?:mode\[ch\d\]|period|duration): (\d+) .*")
_READ_BACK_STAGE = re.compile(r"\d+ (\d+) usec (-?\d+)\w\w (-?\d+)\w\w")  # its length, and each channel's amplitude
_READ_BACK_END = "-" * 34
_ONLY_IN_NEW_FIRMWARE = ("Forcing U train to stop", "Programming IN0", "Programming IN1")


class _Stage(NamedTuple):
    """A part of a pulse, in which each of the two channels holds one amplitude."""

    amplitudes: tuple[int, ...]
    length_us: int


class _StoredTrain(NamedTuple):
    """A train as a slot holds it. The `stages` are played once in each period, and each channel has a mode."""

    modes: tuple[int, ...]
    period_us: int
    duration_us: int
    stages: tuple[_Stage, ...] = ()

    def command(self, slot: int) -> str:
        """Return the line that puts it into `slot`, such as "S1,1,3,1400,700;-2,0,200;2,0,200"."""
        groups = [_with_commas(slot, *self.modes, self.period_us, self.duration_us)]
        groups += [_with_commas(*stage.amplitudes, stage.length_us) for stage in self.stages]
        return "S" + ";".join(groups)

    def read_back(self) -> list[int]:
        """Return its numbers in the order in which the device prints them."""
        numbers = [*self.modes, self.period_us, self.duration_us]
        for stage in self.stages:
            numbers += [stage.length_us, *stage.amplitudes]
        return numbers


_EMPTY_TRAIN = _StoredTrain(modes=(_GROUNDED, _GROUNDED), period_us=SYNC_US, duration_us=SYNC_US // 2)
# Without stages, this raises IN0 and IN1 and drives no output.
_SYNC_TRAIN = _EMPTY_TRAIN._replace(modes=(_MODE_OF_UNIT["uA"], _MODE_OF_UNIT["uA"]))


class Stimjim(Stimulator):
    """A Stimjim. Opening it stops both timers, grounds both outputs, and detaches the trigger inputs.

    Args:
        port: Its serial port.
        profile: The rig's wiring and limits.
        clock: The rig's clock.
    """

    def __init__(self, port: str, profile: Profile, clock: Clock) -> None:
        super().__init__(CAPABILITIES, profile, clock)
        self._port = Port(port, _BAUD, "Stimjim")
        self._loaded: Train | None = None
        self._pulses_playing = 0  # the pulses of the last train, until the device reports that it is complete
        self._offsets: dict[Unit, tuple[int, ...]] = {}  # each channel's calibration, in steps of its DAC
        try:
            self._make_safe()
        except BaseException:
            self._port.close()
            raise

    def _make_safe(self) -> None:
        self._port.write(b"-1\n")  # ends any half-sent line, and makes a lone T a stop, not a start
        # Every firmware answers the last of these commands, so an old one is not taken for a lost cable.
        commands = ["T-1", "U-1", "R0,-1", "R1,-1", f"M0,{_GROUNDED}", f"M1,{_GROUNDED}"]
        heard = self._ask("\n".join(commands), f"Set channel 1 to mode {_GROUNDED}")
        if not all(answer in heard for answer in _ONLY_IN_NEW_FIRMWARE):
            raise TargetError(f"{self._port.name} has old firmware: install {_FIRMWARE}.")
        self._read_offsets()
        self._store(_EMPTY_SLOT, _EMPTY_TRAIN)
        self._store(_SYNC_SLOT, _SYNC_TRAIN)

    def _read_offsets(self) -> None:
        """Read the calibration, once and while nothing can play.

        D overruns a buffer in the firmware. So a harmless command follows, whose answer shows the device survived.
        """
        heard = self._ask(f"D\nM0,{_GROUNDED}", f"Set channel 0 to mode {_GROUNDED}")
        for unit, name in _OFFSET_NAMES.items():
            match = re.search(rf"{name} offsets: (-?\d+), (-?\d+)", heard)
            if not match:
                raise TargetError(f"{self._port.name} does not tell its {name} offsets: install {_FIRMWARE}.")
            self._offsets[unit] = tuple(int(offset) for offset in match.groups())

    def _check(self, train: Train) -> None:
        unit = train.pulse.unit
        size = round(abs(train.pulse.amplitude))
        for channel in train.channels:
            offset = self._offsets[unit][channel]
            balanced_size = size
            while not _is_balanced(balanced_size, unit, offset):
                balanced_size += 1
            if balanced_size != size:
                raise UnsafeError(
                    f"On channel {channel}, the Stimjim's calibration offset of {offset} steps would leave a pulse of "
                    f"{size} {unit} unbalanced: {_dac_steps(size, unit, offset):+d} steps against "
                    f"{_dac_steps(-size, unit, offset):+d}. Use {balanced_size} {unit}, with a shorter width for the "
                    "same charge."
                )

    def _load(self, train: Train | None) -> None:
        # Wait for the last train to end: redefining its slot would change it as it plays, and could restart it.
        if self._pulses_playing:
            self._read_until("Train complete")
        if train and train != self._loaded:
            self._loaded = None  # in case the next line fails
            self._store(_TRAIN_SLOT, _as_stored(train))
            self._loaded = train

    def _start(self, train: Train | None) -> None:
        slot = _TRAIN_SLOT if train else _SYNC_SLOT
        self._ask(f"T{slot}", f"Started T train with parameters of PulseTrain {slot}")
        self._pulses_playing = train.count if train else 1

    def _stop(self) -> None:
        self._pulses_playing = 0
        self._ask("T-1\nU-1", "Forcing U train to stop")

    def _close(self) -> None:
        self._port.close()

    def _store(self, slot: int, train: _StoredTrain) -> None:
        """Put `train` into a `slot`, and check what the device reads back."""
        self._ask(train.command(slot), f"Parameters for PulseTrain[{slot}]")
        numbers = []
        for line in self._port.lines():
            if line == _READ_BACK_END:
                break
            if match := _READ_BACK_SETTING.fullmatch(line) or _READ_BACK_STAGE.fullmatch(line):
                numbers += [int(number) for number in match.groups()]
        if numbers != train.read_back():
            raise TargetError(f"{self._port.name} stored another train than it was sent, so it was not started.")

    def _ask(self, command: str, answer: str) -> str:
        self._port.write(f"{command}\n".encode())
        return self._read_until(answer)

    def _read_until(self, answer: str) -> str:
        """Read up to the line that starts with `answer`, and return all that was read."""
        heard = []
        for line in self._port.lines():
            heard.append(line)
            self._check_unprompted(line)
            if line.startswith(answer):
                break
        return "\n".join(heard)

    def _check_unprompted(self, line: str) -> None:
        """Look out for the two things that the device says by itself: that it boots, and that a train is over."""
        is_set_up = bool(self._offsets)
        if line.startswith("Booting") and is_set_up:
            raise TargetError(f"{self._port.name} restarted, and has forgotten its trains.")
        summary = _TRAIN_SUMMARY.fullmatch(line)
        if summary and self._pulses_playing:
            asked = self._pulses_playing
            self._pulses_playing = 0
            delivered = int(summary["n_pulses"])
            if delivered != asked:
                raise TargetError(f"{self._port.name} delivered {delivered} pulses instead of {asked}.")


def _with_commas(*numbers: int) -> str:
    return ",".join(f"{number:d}" for number in numbers)


def _dac_steps(amplitude: int, unit: Unit, offset: int) -> int:
    """Return the steps from zero that reach the output. The firmware adds the offset first, and truncates after."""
    return math.trunc(amplitude / _DAC_STEPS[unit] + offset) - offset


def _is_balanced(size: int, unit: Unit, offset: int) -> bool:
    return _dac_steps(size, unit, offset) == -_dac_steps(-size, unit, offset)


def _as_stored(train: Train) -> _StoredTrain:
    pulse = train.pulse
    mode = _MODE_OF_UNIT[pulse.unit]
    modes = tuple(mode if channel in train.channels else _GROUNDED for channel in CAPABILITIES.channels)
    phases = [(pulse.amplitude, pulse.width_us), (0, pulse.gap_us), (-pulse.amplitude, pulse.width_us)]
    stages = []
    for amplitude, length_us in phases:
        if length_us:
            amplitudes = [round(amplitude) if channel in train.channels else 0 for channel in CAPABILITIES.channels]
            stages.append(_Stage(tuple(amplitudes), round(length_us)))
    period_us = round(train.period_us if train.count > 1 else pulse.duration_us + CAPABILITIES.guard_us)
    # The device starts pulses until the duration is up. End half way between two, so jitter cannot change the count.
    duration_us = period_us * train.count - period_us // 2
    return _StoredTrain(modes, period_us, duration_us, tuple(stages))
