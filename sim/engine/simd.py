"""The two inner loops of a gather, written in LLVM's portable vector types. `gather_kernel.py` calls them.

A *gather* computes a convolution from *events*, which are the source neurons that are not zero. One loop lists the
events. The other adds a row of weights, one for each output channel, for each event in an output pixel's *runs*, which
are the stretches of adjacent source pixels that the output pixel reads.

Numba widens small integers, and keeps the sums of arrays in memory. Here 16-bit sums stay in registers, which is
several times faster, and LLVM still picks the instructions for the CPU at hand.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from spikerig.support.arrays import Array
from spikerig.support.llvm import INT32, plain_arguments, splat, vector_pointer

SCAN_WIDTH = 8  # values that `append_nonzero` tests at once
RUN_FIELDS = 3
RUN_FIRST_PIXEL, RUN_STOP_PIXEL, RUN_ROW_SHIFT = range(RUN_FIELDS)
_LOW_BYTE_OFFSET = 128  # makes a signed byte unsigned


def _set_bit_positions() -> Array:
    """Return a row for each byte, which begins with the positions of its set bits: 0, 2, ... for 0b101."""
    all_bytes = np.arange(256, dtype=np.uint8)[:, None]
    bits = np.unpackbits(all_bytes, axis=1, bitorder="little")
    return np.argsort(1 - bits, stable=True).astype(np.int32)


SET_BITS = _set_bit_positions()


def pack(rows: Array) -> Array:
    """Pack rows of signed bytes, two to an int16.

    Word i has weight i of the row's first half, plus 128, as its low byte, and weight i of the second half as its high
    byte. So the row [a, b, c, d] becomes [256 c + (a + 128), 256 d + (b + 128)]. One shift then separates the two,
    where widening each byte would take a slower shuffle.
    """
    low, high = np.split(rows.astype(np.int16), 2, axis=-1)
    return np.asarray(high * 256 + (low + _LOW_BYTE_OFFSET))


@intrinsic
def append_nonzero(
    typing_context: Any, activity: Any, first: Any, level: Any, neurons: Any, n_listed: Any, set_bits: Any
) -> Any:
    """List the neurons among `activity[first : first + 8]` that are not zero, and return the list's new length.

    The list is `neurons[:n_listed]`. It must have room for 8 more, since that many are always written. Of bytes, only
    those above `level` are listed. `set_bits` is `SET_BITS`.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        activity_data, start, least, listed, length, table = plain_arguments(context, builder, signature, args)
        values_type = ir.VectorType(context.get_value_type(activity.dtype), SCAN_WIDTH)
        neurons_type = ir.VectorType(INT32, SCAN_WIDTH)

        values = builder.load(vector_pointer(builder, activity_data, start, values_type), align=1)
        if activity.dtype == types.uint8:
            levels = splat(builder, builder.trunc(least, values_type.element), values_type)
            hits = builder.icmp_unsigned(">", values, levels)
        elif activity.dtype == types.float64:
            hits = builder.fcmp_unordered("!=", values, values_type(None))
        else:
            hits = builder.icmp_signed("!=", values, values_type(None))

        # The eight answers make a byte, whose row of the table has the offsets of the hits.
        mask = builder.zext(builder.bitcast(hits, ir.IntType(SCAN_WIDTH)), length.type)
        table_rows = builder.bitcast(table, neurons_type.as_pointer())
        offsets = builder.load(builder.gep(table_rows, [mask]), align=1)
        found = builder.add(offsets, splat(builder, builder.trunc(start, INT32), neurons_type))
        builder.store(found, vector_pointer(builder, listed, length, neurons_type), align=1)
        return builder.add(length, builder.ctpop(mask))

    return types.intp(activity, types.intp, types.intp, neurons, types.intp, set_bits), generate


class _AddRows(NamedTuple):
    """The arguments of a row adder, as LLVM values. An array is the address of its data.

    Attributes:
        total: The sums, one for each weight of a row. They start from zero if `first_event` is 0.
        weights: The rows of weights, as floats or packed. Floats are summed in float64. Packed ones are summed in 16
            bits, and the caller sees to it that this cannot overflow.
        runs: The runs of one output pixel.
        n_runs: Their number.
        starts: Each source pixel's first event.
        neurons: Each event's neuron.
        values: Each event's value, or None if all are 1.
        first_event: Events before this one are left out.
        stop_event: This event and those after it are left out.
        scale: What the sums are multiplied by.
    """

    total: Any
    weights: Any
    runs: Any
    n_runs: Any
    starts: Any
    neurons: Any
    values: Any
    first_event: Any
    stop_event: Any
    scale: Any


def row_adder(row_bytes: int) -> Any:
    """Make an intrinsic that sums a row of weights, of `row_bytes`, for each event. `_AddRows` lists its arguments."""

    @intrinsic
    def add_rows(
        typing_context: Any,
        total: Any,
        weights: Any,
        runs: Any,
        n_runs: Any,
        starts: Any,
        neurons: Any,
        values: Any,
        first_event: Any,
        stop_event: Any,
        scale: Any,
    ) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            row_type = ir.VectorType(context.get_value_type(weights.dtype), row_bytes * 8 // weights.dtype.bitwidth)
            sums_class = _PackedSums if weights.dtype == types.int16 else _FloatSums
            arguments = _AddRows(*plain_arguments(context, builder, signature, args))
            _emit_add_rows(builder, arguments, sums_class(builder, row_type))
            return context.get_dummy_value()

        index = types.intp
        return types.void(total, weights, runs, index, starts, neurons, values, index, index, total.dtype), generate

    return add_rows


def _emit_add_rows(builder: Any, arguments: _AddRows, sums: _FloatSums | _PackedSums) -> None:
    """Emit the loops that add `weights[run's shift + neurons[k]] * values[k]` for each event k of each run."""
    index = arguments.first_event.type

    def read_index(array: Any, i: Any) -> Any:
        return builder.sext(builder.load(builder.gep(array, [i])), index)

    with cgutils.for_range(builder, arguments.n_runs) as run_loop:
        run = builder.gep(arguments.runs, [builder.mul(run_loop.index, index(RUN_FIELDS))])
        first_pixel = read_index(run, index(RUN_FIRST_PIXEL))
        stop_pixel = read_index(run, index(RUN_STOP_PIXEL))
        row_shift = read_index(run, index(RUN_ROW_SHIFT))

        start = read_index(arguments.starts, first_pixel)
        stop = read_index(arguments.starts, stop_pixel)
        start = builder.select(builder.icmp_signed(">", start, arguments.first_event), start, arguments.first_event)
        stop = builder.select(builder.icmp_signed("<", stop, arguments.stop_event), stop, arguments.stop_event)

        rows = builder.gep(builder.bitcast(arguments.weights, sums.row_type.as_pointer()), [row_shift])
        with cgutils.for_range(builder, stop, start=start) as event_loop:
            if arguments.values is None:
                value = sums.one
            else:
                value = builder.load(builder.gep(arguments.values, [event_loop.index]))
            neuron = read_index(arguments.neurons, event_loop.index)
            sums.add(builder.load(builder.gep(rows, [neuron]), align=1), value)
            loop_body = builder.block
        never_unroll(loop_body.terminator)

    starts_from_zero = builder.icmp_signed("==", arguments.first_event, index(0))
    with builder.if_else(starts_from_zero, likely=True) as (then, otherwise):
        with then:
            sums.flush(arguments.total, arguments.scale, overwrite=True)
        with otherwise:
            sums.flush(arguments.total, arguments.scale, overwrite=False)


def never_unroll(back_edge: Any) -> None:
    """Keep a short loop as it is. Each further loop over a remainder would be one more mispredicted branch."""
    module = back_edge.module
    option = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    unique_name = ir.MetaDataString(module, f"loop {len(module.metadata)}")  # llvmlite would merge equal nodes
    loop = module.add_metadata([option, unique_name])
    loop.operands = (loop, option)  # LLVM requires a loop's metadata to have itself as its first operand
    back_edge.set_metadata("llvm.loop", loop)


class _FloatSums:
    """Emits the sum of rows of float32 or float64 weights, in float64."""

    def __init__(self, builder: Any, row_type: Any) -> None:
        self.builder = builder
        self.row_type = row_type
        self.one = ir.DoubleType()(1)
        self.sum_type = ir.VectorType(ir.DoubleType(), row_type.count)
        self.sum = cgutils.alloca_once_value(builder, self.sum_type(None))

    def add(self, row: Any, value: Any) -> None:
        """Add `row * value` to the sum."""
        builder = self.builder
        widened = row if self.row_type == self.sum_type else builder.fpext(row, self.sum_type)
        product = builder.fmul(widened, splat(builder, value, self.sum_type))
        builder.store(builder.fadd(builder.load(self.sum), product), self.sum)

    def flush(self, total: Any, scale: Any, overwrite: bool) -> None:
        """Add the sum times `scale` to the array `total`, or `overwrite` the array with it."""
        builder = self.builder
        address = builder.bitcast(total, self.sum_type.as_pointer())
        result = builder.fmul(builder.load(self.sum), splat(builder, scale, self.sum_type))
        if not overwrite:
            result = builder.fadd(builder.load(address, align=1), result)
        builder.store(result, address, align=1)


class _PackedSums:
    """Emits the sum of rows of packed bytes.

    It sums the whole words and their high bytes, modulo 2^16. The sum of the low bytes follows from the difference.
    """

    def __init__(self, builder: Any, row_type: Any) -> None:
        self.builder = builder
        self.row_type = row_type
        self.one = row_type.element(1)
        self.words = cgutils.alloca_once_value(builder, row_type(None))
        self.high_bytes = cgutils.alloca_once_value(builder, row_type(None))
        self.values = cgutils.alloca_once_value(builder, row_type.element(0))

    def add(self, row: Any, value: Any) -> None:
        """Add `row * value` to the sum."""
        builder = self.builder
        in_every_lane = splat(builder, value, self.row_type)
        high_bytes = builder.ashr(row, self.row_type(8))
        self._add_to(self.words, builder.mul(row, in_every_lane))
        self._add_to(self.high_bytes, builder.mul(high_bytes, in_every_lane))
        self._add_to(self.values, value)

    def flush(self, total: Any, scale: Any, overwrite: bool) -> None:
        """Add the sum times `scale` to the int32 array `total`, or `overwrite` the array with it."""
        builder = self.builder
        high_sums = builder.load(self.high_bytes)
        offset_low_sums = builder.sub(builder.load(self.words), builder.shl(high_sums, self.row_type(8)))
        offset = builder.mul(builder.load(self.values), self.row_type.element(_LOW_BYTE_OFFSET))
        low_sums = builder.sub(offset_low_sums, splat(builder, offset, self.row_type))

        wide_type = ir.VectorType(INT32, self.row_type.count)
        for half, sums in enumerate((low_sums, high_sums)):
            address = builder.gep(builder.bitcast(total, wide_type.as_pointer()), [INT32(half)])
            result = builder.mul(builder.sext(sums, wide_type), splat(builder, scale, wide_type))
            if not overwrite:
                result = builder.add(builder.load(address, align=1), result)
            builder.store(result, address, align=1)

    def _add_to(self, variable: Any, term: Any) -> None:
        self.builder.store(self.builder.add(self.builder.load(variable), term), variable)
