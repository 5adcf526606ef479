"""A rig at the far end of the serial link, and the service that `serve` offers one with. See `docs/serial.md`.

A rig file's driver "spikerig" is `RemoteRecorder(port)` or `RemoteStimulator(port, profile, clock)`. Two on one
port share its session. Each end has its own safety layer, and a *train* of pulses must pass both.

The near end is the *host*. The far end is the *agent*, and runs a `RigService`. A *sync pulse* goes by cable from the
stimulator to the recorder, to align their clocks. The last part of this module encodes the messages between the ends.
"""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass

import numpy as np
from pydantic import TypeAdapter, ValidationError

from spikerig.support.errors import InputError, TargetError
from spikerig.targets.mea.devices import Clock, Events, Journal, Retraction, SpikeSource, Stimulator
from spikerig.targets.mea.pulses import Capabilities, Pulse, Train, Unit
from spikerig.targets.mea.safety import LateError, Profile, UnsafeError
from spikerig.targets.serial.agent import Service
from spikerig.targets.serial.client import Lease
from spikerig.targets.serial.line import Address
from spikerig.targets.serial.protocol import Command

WATCHDOG_S = 2.0  # the silence after which the far end stops its stimulator
_ASK_TIME_EVERY_S = 10.0
_MAX_DRIFT = 2e-4  # of one computer's clock against another's, in seconds per second

# The bodies of STIMULATE.
_UNITS: tuple[Unit, ...] = ("uA", "mV")
_TRAIN = struct.Struct("<BddddI")  # index of the unit, amplitude, width, gap, period, count; the channels follow
_CHANNEL_BYTES = 2
_MAX_CHANNELS = 2**16
_SYNC_ALONE = bytes(_TRAIN.size)  # about as long as a train, so that both take the same time on the wire
_HAS_DEADLINE = b"\x80"  # starts a request whose deadline comes before its train
_WITHHELD = b"\x01"  # the reply to such a request, if the deadline had passed
_TIME = struct.Struct("<d")
# The body of DESCRIBE that asks for the far end's time, and not for its description.
_ASK_TIME = b"\x01"
# The reply to READ: a count of spikes, the spikes, and then the times of the sync edges.
_COUNT = struct.Struct("<I")
_SPIKE = np.dtype([("time", "<f8"), ("electrode", "<u2")])


@dataclass(frozen=True)
class Description:
    """What an agent says of its rig: its electrodes, which is wired to each channel, and what it can deliver."""

    electrodes: tuple[str, ...]
    wiring: dict[int, str]
    capabilities: Capabilities

    def __post_init__(self) -> None:
        device = self.capabilities
        positive = [*device.amplitude_steps.values(), *device.max_amplitudes.values(), device.time_step_us]
        not_negative = [device.min_time_us, device.guard_us]
        has_same_units = device.amplitude_steps.keys() == device.max_amplitudes.keys()
        is_finite = math.isfinite(sum(positive + not_negative))
        if not has_same_units or not is_finite or min(positive) <= 0 or min(not_negative) < 0:
            raise ValueError("steps and limits must be positive and finite")


_DESCRIPTION = TypeAdapter(Description)


class RemoteStimulator(Stimulator):
    """The far end's stimulator. If the link is lost, the far end's watchdog stops it.

    Each train goes with its deadline on the far end's clock, so that the far end can withhold a late train.

    Args:
        port: The agent's address, as for the `serial` target.
        profile: This end's wiring and limits. The wiring must agree with the far end's.
        clock: This end's clock.
    """

    def __init__(self, port: str, profile: Profile, clock: Clock) -> None:
        self._lease, rig = _connect(port)
        for channel, electrode in profile.wiring.items():
            theirs = rig.wiring.get(channel)
            if theirs != electrode:
                self._close()
                raise InputError(
                    f"Channel {channel} goes to electrode {electrode} in this rig file, and to {theirs or 'none'} "
                    f"at the far end of {port}: make the two agree."
                )
        super().__init__(rig.capabilities, profile, clock)
        self._offset: float | None = None  # the far end's time less ours, or None if it does not tell its time
        self._asked_time_at = -math.inf

    def _arm(self) -> None:
        self._call(Command.ARM)
        self._ask_time()

    def _load(self, train: Train | None) -> None:
        # Asking takes a round trip, so it is best done before a sync pulse, which has no deadline.
        max_age = _ASK_TIME_EVERY_S if train else _ASK_TIME_EVERY_S / 2
        is_armed = self._journal is not None
        if is_armed and self._clock.now() > self._asked_time_at + max_age:
            self._ask_time()

    def _ask_time(self) -> None:
        """Update `_offset`, the far end's time less ours.

        The far end read its clock before the reply arrived, so the result is a lower bound. A deadline that is
        converted with it can come early at the far end, but never late.
        """
        try:
            reply = self._lease.client.call(Command.DESCRIBE, _ASK_TIME)
        except InputError:  # release 0.1.0's protocol lets an agent refuse a DESCRIBE that has a body
            reply = b""
        now = self._clock.now()
        if len(reply) == _TIME.size:  # an older agent answers with its description instead
            (their_time,) = _TIME.unpack(reply)
            offset = their_time - now
            if self._offset is not None:  # a slow reply gives a worse bound than the one that we have
                old_bound = self._offset - _MAX_DRIFT * (now - self._asked_time_at)
                offset = max(offset, old_bound)
            self._offset = offset
        self._asked_time_at = now

    def _start(self, train: Train | None) -> None:
        body = pack_train(train)
        if train and self._offset is not None:
            body = _HAS_DEADLINE + _TIME.pack(self._deadline + self._offset) + body
        if self._call(Command.STIMULATE, body) == _WITHHELD:
            self._ask_time()  # in case a poor bound was the cause
            raise LateError(
                "A pulse was withheld at the far end, since the link made it late: "
                "use a faster link, or raise 'lateness' under [limits]."
            )

    def _stop(self) -> None:
        self._call(Command.STOP)

    def _close(self) -> None:
        self._lease.release()

    def _call(self, command: Command, body: bytes = b"") -> bytes:
        try:
            return self._lease.client.call(command, body)
        except InputError as error:  # the far end's safety layer refused
            raise UnsafeError(str(error)) from None


class RemoteRecorder(SpikeSource):
    """The recorder at the far end of `port`, whose clock is aligned by sync pulses like any other's."""

    def __init__(self, port: str) -> None:
        self._lease, rig = _connect(port)
        self.electrodes = rig.electrodes

    def read(self) -> Events:
        return unpack_events(self._lease.client.call(Command.READ), len(self.electrodes))

    def close(self) -> None:
        self._lease.release()


class RigService(Service):
    """Offers a rig's two devices to a host.

    Args:
        name: What the host is told that it has reached.
        stimulator: The rig's stimulator, with this end's safety layer.
        source: The rig's recorder.
        journal: Is told of each train before it is sent. Without one, the rig records but cannot be armed.
        retract: Is told of a train that was journalled and then withheld.
    """

    max_watchdog = WATCHDOG_S

    def __init__(
        self,
        name: str,
        stimulator: Stimulator,
        source: SpikeSource,
        journal: Journal | None,
        retract: Retraction | None = None,
    ) -> None:
        self.name = name
        self._stimulator = stimulator
        self._source = source
        self._journal = journal
        self._retract = retract
        self._host_is_reading = False
        self._unread_syncs: list[float] = []
        self.commands = {
            Command.DESCRIBE: self._describe,
            Command.ARM: self._arm,
            Command.STIMULATE: self._stimulate,
            Command.STOP: self._stop,
            Command.READ: self._read,
        }

    def tend(self) -> None:
        if not self._host_is_reading:  # drop the spikes, so that no backlog builds up for the next host
            self._read_source()

    def release(self) -> None:
        self._host_is_reading = False
        self._stimulator.stop()

    def _describe(self, body: bytes) -> bytes:
        stimulator = self._stimulator
        if body == _ASK_TIME:
            return _TIME.pack(stimulator.clock.now())
        rig = Description(self._source.electrodes, dict(stimulator.profile.wiring), stimulator.capabilities)
        return _DESCRIPTION.dump_json(rig)

    def _arm(self, body: bytes) -> bytes:
        if self._journal is None:
            raise UnsafeError("This rig may not stimulate: start `spikerig serve` with --arm and --log.")
        self._stimulator.arm(self._journal, self._retract)
        return b""

    def _stimulate(self, body: bytes) -> bytes:
        due = None
        if body.startswith(_HAS_DEADLINE):
            deadline, body = _split_deadline(body)
            due = deadline - self._stimulator.profile.limits.lateness_s  # so that the host's limit holds here too
        train = unpack_train(body)
        try:
            if train:
                start, _ = self._stimulator.fire(train, due)
            else:
                start = self._stimulator.sync()
        except LateError:
            if due is None:  # a host that sends no deadline would mistake `_WITHHELD` for success
                raise
            return _WITHHELD
        if self._source.shares_clock:  # such a source has no sync input, so report the sync edge for it
            self._unread_syncs.append(start)
        return b""

    def _stop(self, body: bytes) -> bytes:
        self._stimulator.stop()
        return b""

    def _read(self, body: bytes) -> bytes:
        self._host_is_reading = True
        return pack_events(self._read_source())

    def _read_source(self) -> Events:
        try:
            times, electrodes, syncs = self._source.read()
        except TargetError:
            self._stimulator.stop()
            raise
        all_syncs = [*syncs, *self._unread_syncs]
        self._unread_syncs = []
        return Events(times, electrodes, all_syncs)


def pack_train(train: Train | None) -> bytes:
    """Encode `train` as a STIMULATE request. None is a sync pulse alone."""
    if train is None:
        return _SYNC_ALONE
    pulse = train.pulse
    unit_index = _UNITS.index(pulse.unit)
    fields = _TRAIN.pack(unit_index, pulse.amplitude, pulse.width_us, pulse.gap_us, train.period_us, train.count)
    return fields + struct.pack(f"<{len(train.channels)}H", *train.channels)


def unpack_train(body: bytes) -> Train | None:
    """Decode the `body` of a STIMULATE request. Whether the train is safe is for the safety layer to say."""
    if body == _SYNC_ALONE:
        return None
    n_channels, spare_bytes = divmod(len(body) - _TRAIN.size, _CHANNEL_BYTES)
    if spare_bytes or not 0 < n_channels <= _MAX_CHANNELS:
        raise UnsafeError("That is not a train.")
    unit_index, amplitude, width_us, gap_us, period_us, count = _TRAIN.unpack_from(body)
    if unit_index >= len(_UNITS):
        raise UnsafeError("That is not a train.")
    channels = struct.unpack_from(f"<{n_channels}H", body, _TRAIN.size)
    return Train(channels, Pulse(amplitude, _UNITS[unit_index], width_us, gap_us), count, period_us)


def _split_deadline(body: bytes) -> tuple[float, bytes]:
    """Return the deadline of a timed STIMULATE request, and the train that follows it."""
    train_at = len(_HAS_DEADLINE) + _TIME.size
    if len(body) > train_at:
        (deadline,) = _TIME.unpack_from(body, len(_HAS_DEADLINE))
        if math.isfinite(deadline):
            return deadline, body[train_at:]
    raise UnsafeError("That is not a deadline and a train.")


def pack_events(events: Events) -> bytes:
    """Encode `events` as a READ reply."""
    spikes = np.empty(len(events.times), _SPIKE)
    spikes["time"] = events.times
    spikes["electrode"] = events.electrodes
    return _COUNT.pack(len(spikes)) + spikes.tobytes() + np.array(events.syncs, "<f8").tobytes()


def unpack_events(body: bytes, n_electrodes: int) -> Events:
    """Decode the `body` of a READ reply, from a rig with `n_electrodes`."""
    try:
        (n_spikes,) = _COUNT.unpack_from(body)
        spikes = np.frombuffer(body, _SPIKE, n_spikes, offset=_COUNT.size)
        syncs = np.frombuffer(body[_COUNT.size + spikes.nbytes :], "<f8")
    except (struct.error, ValueError):
        raise TargetError("The agent's list of spikes does not follow the protocol.") from None
    times = spikes["time"].astype(np.float64)
    electrodes = spikes["electrode"].astype(np.int64)
    if (electrodes >= n_electrodes).any() or not np.isfinite(times).all() or not np.isfinite(syncs).all():
        raise TargetError("The agent sent a spike with no valid time or electrode.")
    return Events(times, electrodes, syncs.tolist())


def _connect(port: str) -> tuple[Lease, Description]:
    lease = Lease(Address.parse(port), [Command.DESCRIBE], "is not a rig", WATCHDOG_S)
    try:
        return lease, _DESCRIPTION.validate_json(lease.client.call(Command.DESCRIBE))
    except ValidationError as error:
        lease.release()
        problem = error.errors()[0]["msg"]
        raise TargetError(f"The agent on {port} describes its rig wrongly: {problem}.") from None
