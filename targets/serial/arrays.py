"""A network's signals as bytes, and the layout of a RUN request and its reply. See `docs/serial.md`.

A *signal* is what a population emits, as (samples, steps, *shape). A *row* is one time step of one population.
RUN is the serial link's command to run a batch of samples. Spikes travel as bits, and all else as little-endian
numbers. No array carries its shape, since both ends have the network.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.sim.backend import Trace
from spikerig.sim.signals import Inputs, Signals, by_port, distinct_steps, encode, extent, is_constant, signal_dtype
from spikerig.support.arrays import Array, Shape
from spikerig.support.errors import InputError

_RUN_HEADER = struct.Struct("<32sIIBI")  # network hash, samples, steps, whether voltages are wanted, bytes of names
_FLOAT64 = np.dtype("<f8")
_PRESENT = b"\1"
_ABSENT = b"\0"


class RowFormat(NamedTuple):
    """How one step of a population travels.

    Attributes:
        shape: The population's shape.
        dtype: The type of its values in memory.
        size: The number of its values.
        n_bytes: The length of a row on the wire.
        is_bits: Whether it holds spikes. Those are packed lowest bit first, and padded to whole bytes.
    """

    shape: Shape
    dtype: np.dtype[np.generic]
    size: int
    n_bytes: int
    is_bits: bool = False

    @classmethod
    def of(cls, net: Network, name: str) -> RowFormat:
        """Return the format of what the population called `name` emits."""
        population = net[name]
        dtype = np.dtype(signal_dtype(net, name)).newbyteorder("<")
        if dtype == np.uint8:
            return cls(population.shape, dtype, population.size, math.ceil(population.size / 8), is_bits=True)
        return cls(population.shape, dtype, population.size, population.size * dtype.itemsize)

    @classmethod
    def of_floats(cls, shape: Shape) -> RowFormat:
        """Return the format of voltages or weights of this `shape`."""
        return cls.of_values(shape, _FLOAT64)

    @classmethod
    def of_values(cls, shape: Shape, dtype: np.dtype[np.generic]) -> RowFormat:
        """Return the format of plain numbers of this `shape` and `dtype`."""
        size = math.prod(shape)
        return cls(shape, dtype, size, size * dtype.itemsize)

    def pack(self, x: Array) -> bytes:
        """Encode the rows of `x`, which is (..., *shape)."""
        if not self.is_bits:
            return x.astype(self.dtype, copy=False).tobytes()
        if x.size == self.size and x.itemsize == 1:  # a closed loop's step, in which each NumPy call counts
            return np.packbits(x, None, "little").tobytes()
        rows = x.astype(np.uint8, copy=False).reshape(-1, self.size)
        return np.packbits(rows, axis=1, bitorder="little").tobytes()

    def unpack(self, data: bytes | memoryview, leading_shape: Shape = ()) -> Array:
        """Decode `data` into a new array of (*leading_shape, *shape)."""
        if len(data) != math.prod(leading_shape) * self.n_bytes:
            raise InputError("A message's length does not fit its network.")
        packed = np.ndarray((*leading_shape, self.n_bytes // self.dtype.itemsize), self.dtype, data)
        rows = np.unpackbits(packed, -1, self.size, "little") if self.is_bits else packed.copy()
        if len(self.shape) == 1:
            return rows
        return rows.reshape(leading_shape + self.shape)


class _MessageReader:
    """Takes a message's fields in order, and refuses a message that is too short or too long."""

    def __init__(self, data: bytes) -> None:
        self._rest = memoryview(data)

    def take(self, n_bytes: int) -> memoryview:
        if n_bytes > len(self._rest):
            raise InputError("A message ends too soon.")
        taken = self._rest[:n_bytes]
        self._rest = self._rest[n_bytes:]
        return taken

    def take_flag(self) -> bool:
        return self.take(1)[0] != 0

    def take_array(self, row: RowFormat, leading_shape: Shape) -> Array:
        return row.unpack(self.take(math.prod(leading_shape) * row.n_bytes), leading_shape)

    def check_finished(self) -> None:
        if self._rest:
            raise InputError("A message is longer than its fields.")


class ReplyArray(NamedTuple):
    """One array in the reply to a RUN: the field of `Trace` that it belongs in, its name there, and its form."""

    field: Literal["activity", "voltages", "weights"]
    name: str
    row: RowFormat
    leading_shape: Shape


class Batch(NamedTuple):
    """What a RUN asks for, in the terms of `Backend.run`. With the network, it fixes the layout of the reply."""

    n_samples: int
    n_steps: int
    record: Sequence[str]
    voltages: bool

    def reply_arrays(self, net: Network) -> list[ReplyArray]:
        """List the arrays of the reply, in the order in which they travel."""
        samples_and_steps = (self.n_samples, self.n_steps)
        arrays = [ReplyArray("activity", name, RowFormat.of(net, name), samples_and_steps) for name in self.record]
        with_voltage = net.with_voltage if self.voltages else {}
        for name in self.record:
            if name in with_voltage:
                arrays.append(ReplyArray("voltages", name, RowFormat.of_floats(net[name].shape), samples_and_steps))
        for name, projection in sorted(net.plastic.items()):
            row = RowFormat.of_floats((len(projection.weight),))
            arrays.append(ReplyArray("weights", name, row, (self.n_samples,)))
        return arrays

    def n_bytes(self, net: Network) -> int:
        """Bound the size of the request and the reply together, as they are in memory."""
        arrays = [(array.row, array.leading_shape) for array in self.reply_arrays(net)]
        arrays += [(row, (self.n_samples, self.n_steps)) for row in input_formats(net).values()]
        name_bytes = sum(len(name.encode()) + 1 for name in self.record)
        flag_bytes = len(arrays)
        value_bytes = sum(math.prod(leading_shape) * row.size * row.dtype.itemsize for row, leading_shape in arrays)
        return _RUN_HEADER.size + name_bytes + flag_bytes + value_bytes


def input_formats(net: Network) -> dict[str, RowFormat]:
    """Return the format of each input of `net`, in the order in which they travel."""
    return {name: RowFormat.of(net, name) for name in sorted(net.inputs)}


def encode_steps(net: Network, x: Inputs) -> Signals:
    """Check several steps of a closed loop's input, given as (steps, *shape), and encode them as one sample."""
    by_name = by_port(net, x)
    for name, array in by_name.items():
        shape = net[name].shape
        if array.shape[1:] != shape:
            raise InputError(f"Each step of '{name}' has shape {shape}, not {array.shape[1:]}.")
    return encode(net, {name: array[None] for name, array in by_name.items()})


def pack_run(net: Network, signals: Signals, record: Sequence[str], voltages: bool) -> bytes:
    """Encode a RUN request, from the arguments of `Backend.run`.

    An input that is constant in time, such as an image, travels once. A flag before each input says so.
    """
    names = ",".join(record).encode()
    n_samples, n_steps = extent(signals)
    parts = [_RUN_HEADER.pack(bytes.fromhex(net.digest), n_samples, n_steps, voltages, len(names)), names]
    for name, row in input_formats(net).items():
        parts.append(bytes([is_constant(signals[name])]))
        parts.append(row.pack(distinct_steps(signals[name])))
    return b"".join(parts)


def unpack_run(net: Network, body: bytes, max_bytes: int) -> tuple[Batch, Signals]:
    """Decode the `body` of a RUN request for `net`, unless the run would take `max_bytes` or more."""
    reader = _MessageReader(body)
    _, n_samples, n_steps, voltages, name_bytes = _RUN_HEADER.unpack(reader.take(_RUN_HEADER.size))
    record = str(reader.take(name_bytes), "utf-8", "replace").split(",")
    are_distinct_neurons = len(net.neurons.keys() & record) == len(record)
    if n_samples == 0 or n_steps == 0 or not are_distinct_neurons:
        raise InputError("A run needs samples, steps, and populations of neurons to record, each named once.")
    batch = Batch(n_samples, n_steps, record, bool(voltages))
    needed = batch.n_bytes(net)
    if needed >= max_bytes:
        raise InputError(f"This run takes {needed:,} bytes, and the limit is {max_bytes:,}: record less.")

    signals = {}
    for name, row in input_formats(net).items():
        is_sent_once = reader.take_flag()
        signal = reader.take_array(row, (n_samples, 1 if is_sent_once else n_steps))
        check_values(net, name, signal)
        signals[name] = np.broadcast_to(signal, (n_samples, n_steps, *row.shape))
    reader.check_finished()
    return batch, signals


def check_values(net: Network, name: str, signal: Array) -> None:
    """Refuse a `signal` for the input called `name`, if it has floats that are not finite, or integers out of range.

    An integer network is proved free of overflow only for inputs within their declared ranges.
    """
    if signal.dtype.kind == "i":
        declared = net.ranges[name]
        if signal.min() < declared.low or signal.max() > declared.high:
            raise InputError(f"The input '{name}' is outside its declared range.")
    if signal.dtype.kind == "f" and not np.isfinite(signal).all():
        raise InputError(f"The input '{name}' holds NaN or infinite values.")


def pack_trace(net: Network, batch: Batch, trace: Trace) -> bytes:
    """Encode the `trace` of a `batch` as a RUN reply. A flag before each array says whether the target gave it."""
    fields: Mapping[str, Mapping[str, Array]] = trace._asdict()
    parts = []
    for array in batch.reply_arrays(net):
        given = fields[array.field]
        if array.name in given:
            parts.append(_PRESENT + array.row.pack(given[array.name]))
        else:
            parts.append(_ABSENT)
    return b"".join(parts)


def unpack_trace(net: Network, batch: Batch, body: bytes) -> Trace:
    """Decode the `body` of the reply to a `batch`."""
    reader = _MessageReader(body)
    fields: dict[str, dict[str, Array]] = {"activity": {}, "voltages": {}, "weights": {}}
    for array in batch.reply_arrays(net):
        is_present = reader.take_flag()
        if is_present:
            fields[array.field][array.name] = reader.take_array(array.row, array.leading_shape)
        elif array.field == "activity":
            raise InputError(f"The reply lacks '{array.name}'.")
    reader.check_finished()
    return Trace(**fields)
