"""The host's end of a board's commands, which `docs/serial.md` specifies and `board/firmware/service.c` answers.

The host stores a packed network on the board, and opens a *stream*. For each step, the stream takes a row of each
input, and gives a row of each recorded population and then any voltages. A *row* is one step of one population.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.sim.backend import Link, StepCost, Trace, empty_trace
from spikerig.sim.signals import Inputs, Signals, extent, signal_dtype
from spikerig.support import progress
from spikerig.support.arrays import Array
from spikerig.support.errors import TargetError
from spikerig.targets.board import boards, program
from spikerig.targets.serial.arrays import RowFormat, encode_steps
from spikerig.targets.serial.protocol import Command

_SURVEY = struct.Struct("<III32s32s")  # the fields of `Survey`
_OFFSET = struct.Struct("<I")
_OPEN = struct.Struct("<?I")  # whether the network is the built-in one, and the steps in a sample
_TIMING = struct.Struct("<IIQ")  # steps, the longest one's ticks, and the ticks of all
_WANTS_ROWS = 1
_WANTS_VOLTAGES = 2
_VOLTAGE = np.dtype("<i4")
_MESSAGES_IN_A_PIECE = 64  # a batch is cut into pieces of about this many messages, to show progress
_MAX_PIECE_BYTES = 2**24


class Channel(Protocol):
    """What carries requests to a board's service: a session on a serial line, or a call into the compiled C.

    Attributes:
        target: The board's name.
        max_message: The limit on the bytes of a request with its command, and of a reply with its status.
    """

    target: str
    max_message: int

    def call(self, command: Command, body: bytes = b"") -> bytes:
        """Run `command`, and return the body of its reply."""


class Survey(NamedTuple):
    """What a board says of itself. A hash is all zeros if there is no such network."""

    format: int
    ram: int  # the bytes that are free for a network and its state
    ticks_per_second: int
    stored_hash: bytes
    built_in_hash: bytes


def survey(channel: Channel) -> Survey:
    """Ask the board for its memory, its clock and the networks that it holds."""
    found = Survey(*_unpack(_SURVEY, channel.call(Command.SURVEY)))
    if found.format != program.FORMAT:
        raise TargetError(
            f"The firmware on {channel.target} is of another release: flash one from `spikerig firmware`."
        )
    return found


def obstacles(channel: Channel, net: Network) -> list[str]:
    """List why the board cannot run `net` as it is flashed. This leaves the board as it was."""
    if reasons := program.obstacles(net) or boards.population_obstacles(net, channel.max_message):
        return reasons
    packed = program.pack(net)
    board = survey(channel)
    needed = packed.board_ram(is_built_in=packed.hash == board.built_in_hash)
    if needed <= board.ram:
        return []
    too_big = f"it needs {needed:,} bytes of RAM, and {channel.target} has {board.ram:,} free"
    if packed.board_ram(is_built_in=True) <= board.ram:
        return [f"{too_big}: build it into the image with `spikerig firmware NET --board {channel.target}`"]
    return [too_big]


class _Field(NamedTuple):
    """One population's rows, or its voltages, within the bytes that a step gives."""

    name: str
    is_voltage: bool
    row: RowFormat


class Stream:
    """`net`, loaded and at rest on the board at the far end of `channel`. It replaces any other stream there.

    Args:
        channel: The way to the board.
        net: A network for which the board has no `obstacles`.
        record: The populations whose rows to get.
        voltages: Whether to get their voltages too.
        steps_in_sample: The network returns to rest after this many steps. With 0, it runs on.

    Attributes:
        inputs: The format of each input, in the order in which the stream takes them.
        input_bytes: The bytes that a step takes.
        output_bytes: The bytes that a step gives.
    """

    def __init__(
        self, channel: Channel, net: Network, record: Sequence[str], voltages: bool = False, steps_in_sample: int = 0
    ) -> None:
        self._channel = channel
        packed = program.pack(net)
        merged = packed.net
        self._places = packed.places
        self.inputs = {name: RowFormat.of(merged, name) for name in merged.inputs}
        wanted_names = {packed.places[name].name for name in record}
        recorded = [name for name in merged.populations if name in wanted_names]
        with_voltage = [name for name in recorded if voltages and name in merged.with_voltage]
        self._fields = [_Field(name, False, RowFormat.of(merged, name)) for name in recorded]
        self._fields += [_Field(name, True, RowFormat.of_values(merged[name].shape, _VOLTAGE)) for name in with_voltage]
        self.input_bytes = sum(row.n_bytes for row in self.inputs.values())
        self.output_bytes = sum(field.row.n_bytes for field in self._fields)

        board = survey(channel)
        self._ticks_per_second = board.ticks_per_second
        is_built_in = packed.hash == board.built_in_hash
        if not is_built_in and packed.hash != board.stored_hash:
            _store(channel, packed)
        wanted = []
        for name in merged.populations:
            rows_flag = _WANTS_ROWS if name in recorded else 0
            voltages_flag = _WANTS_VOLTAGES if name in with_voltage else 0
            wanted.append(rows_flag | voltages_flag)
        self._open_request = _OPEN.pack(is_built_in, steps_in_sample) + bytes(wanted)
        self.reset()

    def reset(self) -> None:
        """Bring the network to rest, and clear the board's count of time."""
        self._channel.call(Command.OPEN, self._open_request)

    def advance(self, signals: Signals, trace: Trace) -> None:
        """Run the steps of `signals`, one sample after another, and fill in `trace`."""
        n_samples, n_steps = extent(signals)
        n_rows = n_samples * n_steps
        rows = [np.frombuffer(row.pack(signals[name]), np.uint8) for name, row in self.inputs.items()]
        given = np.hstack([each.reshape(n_rows, -1) for each in rows])
        answer = np.frombuffer(self.feed(given.tobytes()), np.uint8).reshape(n_rows, self.output_bytes)
        start = 0
        for field in self._fields:
            data = answer[:, start : start + field.row.n_bytes].tobytes()
            values = field.row.unpack(data, (n_samples, n_steps)).reshape(n_samples, n_steps, -1)
            self._share_out(field.name, values, trace.voltages if field.is_voltage else trace.activity)
            start += field.row.n_bytes

    def _share_out(self, merged_name: str, values: Array, arrays: Signals) -> None:
        """Copy the `values` of one packed population into those `arrays` whose populations were merged into it."""
        for name, array in arrays.items():
            place = self._places[name]
            if place.name == merged_name:
                size = array[0, 0].size
                array[...] = values[:, :, place.start : place.start + size].reshape(array.shape)

    def feed(self, given: bytes) -> bytes:
        """Send the bytes of a whole number of steps, and return all the bytes that those steps give."""
        room = self._channel.max_message - 1
        n_wanted = len(given) // self.input_bytes * self.output_bytes
        answer = bytearray()
        n_sent = 0
        while len(answer) < n_wanted:
            # The board takes a step's input only once it has given all of the step before.
            n_steps_taken = (len(answer) + room) // self.output_bytes + 1
            stop = min(n_sent + room, n_steps_taken * self.input_bytes, len(given))
            n_due = min(stop // self.input_bytes * self.output_bytes - len(answer), room)
            reply = self._channel.call(Command.FEED, given[n_sent:stop])
            if len(reply) != n_due:
                raise _bad_reply()
            answer += reply
            n_sent = stop
        return bytes(answer)

    def cost(self) -> StepCost | None:
        """Return the board's own count of the time that the steps took since the last `reset`, if it has a clock."""
        n_steps, longest_ticks, total_ticks = _unpack(_TIMING, self._channel.call(Command.TIMING))
        if not (n_steps and self._ticks_per_second):
            return None
        return StepCost(
            n_steps, total_ticks / self._ticks_per_second, longest_ticks / self._ticks_per_second, "seconds"
        )


def run(
    channel: Channel, net: Network, signals: Signals, record: Sequence[str], voltages: bool
) -> tuple[Trace, StepCost | None]:
    """Run a batch on a board, from the arguments of `Backend.run`. Return the trace, and what the steps cost."""
    n_samples, n_steps = extent(signals)
    stream = Stream(channel, net, record, voltages, steps_in_sample=n_steps)
    trace = empty_trace(net, n_samples, n_steps, record, voltages)
    piece_bytes = min(_MESSAGES_IN_A_PIECE * channel.max_message, _MAX_PIECE_BYTES)
    steps_in_piece = max(piece_bytes // (stream.input_bytes + stream.output_bytes), 1)
    samples_in_piece = max(steps_in_piece // n_steps, 1)
    pieces = [
        (slice(sample, sample + samples_in_piece), slice(step, step + steps_in_piece))
        for sample in range(0, n_samples, samples_in_piece)
        for step in range(0, n_steps, steps_in_piece)
    ]
    for samples, steps in progress.track(pieces, f"Running on {channel.target}"):
        stream.advance({name: signal[samples, steps] for name, signal in signals.items()}, trace.of(samples, steps))
    return trace, stream.cost()


class BoardLink(Link):
    """A closed loop on a board. The board answers at once, so the host holds each output back for `latency` steps."""

    def __init__(self, net: Network, channel: Channel) -> None:
        super().__init__(net)
        self._stream = Stream(channel, net, [net.output])
        self._output = RowFormat.of(net, net.output)
        self._forget_answers()

    def steps(self, x: Inputs) -> Array:
        """Feed `x`, which is (steps, *shape), and return what `step` would have for each step."""
        self._check_open()
        signals = encode_steps(self.net, x)
        _, n_steps = extent(signals)
        trace = empty_trace(self.net, 1, n_steps, [self.net.output], voltages=False)
        self._stream.advance(signals, trace)
        self._answers.extend(trace.activity[self.net.output][0])
        return np.stack([self._answers.popleft() for _ in range(n_steps)])

    def _step(self, signals: Signals) -> Array:
        given = b"".join([row.pack(signals[name]) for name, row in self._stream.inputs.items()])
        self._answers.append(self._output.unpack(self._stream.feed(given)))
        return self._answers.popleft()

    def _reset(self) -> None:
        self._stream.reset()
        self._forget_answers()

    def _forget_answers(self) -> None:
        silence = np.zeros((self.latency, *self._output.shape), signal_dtype(self.net, self.net.output))
        self._answers: deque[Array] = deque(silence)


def _store(channel: Channel, packed: program.Program) -> None:
    part_bytes = channel.max_message - 1 - _OFFSET.size
    offsets = range(0, len(packed.data), part_bytes)
    is_long = len(offsets) >= _MESSAGES_IN_A_PIECE
    for offset in progress.track(offsets, "Sending the network") if is_long else offsets:
        channel.call(Command.STORE, _OFFSET.pack(offset) + packed.data[offset : offset + part_bytes])


def _unpack(layout: struct.Struct, reply: bytes) -> tuple[Any, ...]:
    if len(reply) != layout.size:
        raise _bad_reply()
    return layout.unpack(reply)


def _bad_reply() -> TargetError:
    return TargetError("The board's reply does not follow the protocol in docs/serial.md.")
