"""The driver of the Pulse Pal 2, by Sanworks: four voltage outputs, driven by binary messages without a checksum.

It boots ready to give +5 V on a trigger input, and reports neither the start nor the end of a train. One output
is reserved for the *sync* pulse, which tells the recorder when a train starts. The device counts time in *cycles* of
50 us, and voltage in *steps* of its 16-bit converter.

Trains never overlap. The firmware reads messages in the routine that times the pulses, so loading a second train
could lengthen a phase of the first, and leave the charge unbalanced.
"""

from __future__ import annotations

import struct
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from spikerig.support.errors import InputError, TargetError
from spikerig.targets.mea.devices import SYNC_US, Clock, Stimulator
from spikerig.targets.mea.pulses import Capabilities, Train
from spikerig.targets.mea.safety import Profile
from spikerig.targets.serial.port import Port

_BAUD = 115200
_CYCLE_US = 50
_STEP_MV = 20_000 / 65535
_ZERO_VOLTS = 32768  # as a code of the converter, whose code 0 is -10 V
_SYNC_MV = 3300  # high to both 3.3 V and 5 V logic
_MESSAGE_START = 213
_ACKNOWLEDGED = b"\x01"
_HANDSHAKE_REPLY = b"K"  # four bytes with the firmware's version follow it
_FIRMWARE_VERSIONS = range(20, 30)
_STALL_S = 0.5  # after this long, the device takes the missing bytes of a message for zeros, and still acknowledges
_TRIGGER_SETTINGS_BYTES = 10  # which outputs follow each of the two trigger inputs, and each input's mode

CAPABILITIES = Capabilities(
    channels=(1, 2, 3, 4),
    amplitude_steps={"mV": _STEP_MV},
    max_amplitudes={"mV": 9999},
    time_step_us=_CYCLE_US,
    min_time_us=2 * _CYCLE_US,
    guard_us=2000,  # a trigger acts a cycle after it is read, and an abort needs time for its way over USB
)


class _Opcode(IntEnum):
    HANDSHAKE = 72
    SET_ALL = 73
    TRIGGER = 77
    ABORT = 80
    CONTINUOUS = 82


class _Output(NamedTuple):
    """What one output plays when it is triggered. Times are in cycles. By default it stays at 0 V."""

    level: int = 0  # of the first phase, in steps from 0 V
    width: int = 2  # of each phase
    gap: int = 0  # between the phases
    pause: int = 20  # between pulses
    length: int = 10  # of the whole train
    is_biphasic: bool = True


_SILENT_OUTPUT = _Output()
_SYNC_CYCLES = SYNC_US // _CYCLE_US
_SYNC_OUTPUT = _Output(
    level=round(_SYNC_MV / _STEP_MV),
    width=_SYNC_CYCLES,
    pause=_SYNC_CYCLES,
    length=_SYNC_CYCLES + 2,
    is_biphasic=False,
)


@dataclass
class _Playing:
    """A train that began between `sent_at`, when its trigger was sent, and `confirmed_at`, when the device replied."""

    train: Train
    sent_at: float
    confirmed_at: float | None = None


class PulsePal(Stimulator):
    """A Pulse Pal 2. Opening it stops every output, ends continuous play, and unlinks the trigger inputs.

    Args:
        port: Its serial port.
        sync_output: The output, from 1 to 4, that is wired to the recorder's sync input.
        profile: The rig's wiring and limits.
        clock: The rig's clock.
    """

    def __init__(self, port: str, sync_output: int, profile: Profile, clock: Clock) -> None:
        if sync_output in profile.wiring or sync_output not in CAPABILITIES.channels:
            raise InputError(f"The sync output gives {_SYNC_MV / 1000} V, so it must be one without an electrode.")
        channels = tuple(channel for channel in CAPABILITIES.channels if channel != sync_output)
        super().__init__(replace(CAPABILITIES, channels=channels), profile, clock)
        self._port = Port(port, _BAUD, "Pulse Pal")
        self._sync_channel = sync_output
        self._playing: _Playing | None = None
        try:
            self._make_safe()
        except BaseException:
            self._port.close()
            raise

    def _make_safe(self) -> None:
        self._port.discard_input()  # the vendor's client leaves replies unread
        self._handshake()
        self._stop()
        for channel in CAPABILITIES.channels:
            self._send_acknowledged(_Opcode.CONTINUOUS, bytes([channel, 0]))  # 0 turns it off
        self._load(None)
        self._stop()  # a new resting voltage reaches the pin on an abort

    def _load(self, train: Train | None) -> None:
        # Set everything every time: a device that restarted or stalled is back at +5 V, and does not say so.
        outputs = dict.fromkeys(CAPABILITIES.channels, _SILENT_OUTPUT)
        outputs[self._sync_channel] = _SYNC_OUTPUT
        if train:
            for channel in train.channels:
                outputs[channel] = _output_for(train)
        sent_at = time.monotonic()
        self._send_acknowledged(_Opcode.SET_ALL, _pack_settings(list(outputs.values())))
        if time.monotonic() - sent_at >= _STALL_S:
            raise TargetError(f"{self._port.name} stalled, and its settings may be wrong: see its display.")

    def _start(self, train: Train | None) -> None:
        channels = [self._sync_channel]
        self._playing = None
        if train:
            channels += train.channels
            self._playing = _Playing(train, sent_at=self._clock.now())
        mask = sum(1 << (channel - 1) for channel in channels)
        # A trigger has no reply, and USB may delay it. So a handshake follows, whose reply proves the trigger arrived.
        self._port.write(_message(_Opcode.TRIGGER, bytes([mask])) + _message(_Opcode.HANDSHAKE))
        self._read_handshake()
        if self._playing:
            self._playing.confirmed_at = self._clock.now()

    def _stop(self) -> None:
        try:
            self._wait_for_pause()
        finally:
            self._playing = None
            self._send(_Opcode.ABORT)
            self._handshake()
            self._send(_Opcode.ABORT)  # a trigger that met a busy output is remembered, and survives one abort

    def _close(self) -> None:
        self._port.close()

    def _wait_for_pause(self) -> None:
        """Wait for a moment between pulses, since an abort cuts a pulse even between its phases."""
        playing = self._playing
        if not playing:
            return
        if playing.confirmed_at is None:  # the wait was interrupted, so the trigger may still be on its way
            with suppress(TargetError):
                self._read_handshake()
            playing.confirmed_at = self._clock.now()

        # The train's start is uncertain, so a pulse may be playing for this long after its earliest onset.
        train = playing.train
        unsafe_s = train.pulse.duration_us / 1e6 + playing.confirmed_at - playing.sent_at
        margin_s = CAPABILITIES.guard_us / 1e6
        if train.count > 1:
            pause_s = max(train.period_us / 1e6 - unsafe_s, 0)
            margin_s = min(margin_s, pause_s / 2)
        now = self._clock.now()
        for onset in train.onsets(playing.sent_at):
            safe_at = onset + unsafe_s + margin_s
            if onset - margin_s < now < safe_at:
                self._clock.wait_until(safe_at)

    def _handshake(self) -> None:
        self._send(_Opcode.HANDSHAKE)
        self._read_handshake()

    def _read_handshake(self) -> None:
        if self._port.read(1) == _HANDSHAKE_REPLY:
            version = int.from_bytes(self._port.read(4), "little")
            if version in _FIRMWARE_VERSIONS:
                return
        raise TargetError(f"{self._port.name} does not answer as a Pulse Pal 2, whose firmware is 20 to 29.")

    def _send_acknowledged(self, opcode: _Opcode, payload: bytes) -> None:
        self._send(opcode, payload)
        if self._port.read(1) != _ACKNOWLEDGED:
            raise TargetError(f"{self._port.name} did not acknowledge a command.")

    def _send(self, opcode: _Opcode, payload: bytes = b"") -> None:
        self._port.write(_message(opcode, payload))


def _message(opcode: _Opcode, payload: bytes = b"") -> bytes:
    return bytes([_MESSAGE_START, opcode]) + payload


def _output_for(train: Train) -> _Output:
    width = round(train.pulse.width_us / _CYCLE_US)
    gap = round(train.pulse.gap_us / _CYCLE_US)
    pulse_length = 2 * width + gap
    period = round(train.period_us / _CYCLE_US) if train.count > 1 else pulse_length + _SILENT_OUTPUT.pause
    pause = period - pulse_length
    # The end of a train cuts a pulse wherever it is, so it is put in the middle of the last pause.
    length = train.count * period - pause // 2
    return _Output(round(train.pulse.amplitude / _STEP_MV), width, gap, pause, length)


def _pack_settings(outputs: list[_Output]) -> bytes:
    """Lay out the payload of SET_ALL: the times of all four outputs, then their voltages, then their modes."""
    times = b""
    voltages = b""
    modes = b""
    for output in outputs:
        times += struct.pack("<4I", output.width, output.gap, output.width, output.pause)
        times += struct.pack("<4I", 0, 0, output.length, 0)  # the zeros turn off bursts, and a delay before the train
        first_phase = _ZERO_VOLTS + output.level
        second_phase = _ZERO_VOLTS - output.level
        voltages += struct.pack("<3H", first_phase, second_phase, _ZERO_VOLTS)  # the last is the resting voltage
        modes += bytes([output.is_biphasic, 0, 0, 0])  # the zeros turn off custom trains
    return times + voltages + modes + bytes(_TRIGGER_SETTINGS_BYTES)  # no output follows a trigger input
