"""The inner loops of every convolution, in LLVM's portable vector types.

Numba widens small integers and keeps array sums in memory. Here 16-bit sums stay in registers, which is
several times faster, and LLVM still picks the instructions for the CPU at hand.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from spikerig.models.arrays import Array

# For each byte, the positions of its set bits, first.
SET_BITS = np.argsort(
    1 - np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"), stable=True
).astype(np.int32)
_INT32 = ir.IntType(32)


def pack(rows: Array) -> Array:
    """Pack rows of int8 weights two to an int16: the first half, plus 128, low, and the second half high.

    One shift then separates the two, where widening each byte would take a slower shuffle.
    """
    low, high = np.split(rows.astype(np.int16), 2, axis=-1)
    return np.asarray(high * 256 + (low + 128))


def row_adder(width: int) -> Any:
    """Make `add(total, weights, offset, rows, values, start, stop)` for rows of `width` bytes.

    It adds `values[k] * weights[offset + rows[k]]` to `total` for k from `start` to `stop`. Weights are float64,
    or packed. Packed ones are summed in 16 bits, and the caller sees to it that this cannot overflow. If `values`
    is None, each is 1.
    """

    def typer(_: Any, total: Any, weights: Any, offset: Any, rows: Any, values: Any, start: Any, stop: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            total_at, weights_at, rows_at = _data(context, builder, signature, args, 0, 1, 3)
            values_at = None if values == types.none else _data(context, builder, signature, args, 4)[0]
            vector = ir.VectorType(context.get_value_type(weights.dtype), width * 8 // weights.dtype.bitwidth)
            sums = (_FloatSums if weights.dtype == types.float64 else _PackedSums)(builder, vector)
            first = builder.gep(builder.bitcast(weights_at, vector.as_pointer()), [args[2]])
            with cgutils.for_range(builder, args[6], start=args[5]) as loop:
                row = builder.sext(builder.load(builder.gep(rows_at, [loop.index])), args[2].type)
                value = builder.load(builder.gep(values_at, [loop.index])) if values_at else vector.element(1)
                sums.add(builder.load(builder.gep(first, [row]), align=1), value)
            sums.flush(total_at)
            return context.get_dummy_value()

        return types.void(total, weights, types.intp, rows, values, types.intp, types.intp), generate

    return intrinsic(typer)


@intrinsic
def append_nonzero(_: Any, x: Any, at: Any, level: Any, places: Any, n: Any, set_bits: Any) -> Any:
    """Write the places of the non-zero values among `x[at : at + 8]` from `places[n]` on, and return the new n.

    Of bytes, it takes only those above `level`. It always writes 8 places, so there must be room for them.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x_at, places_at, table_at = _data(context, builder, signature, args, 0, 3, 5)
        eight, places = ir.VectorType(context.get_value_type(x.dtype), 8), ir.VectorType(_INT32, 8)
        values = builder.load(builder.bitcast(builder.gep(x_at, [args[1]]), eight.as_pointer()), align=1)
        if x.dtype == types.uint8:
            hits = builder.icmp_unsigned(">", values, _splat(builder, builder.trunc(args[2], eight.element), eight))
        else:
            hits = (builder.fcmp_unordered if x.dtype == types.float64 else builder.icmp_signed)(
                "!=", values, eight(None)
            )
        mask = builder.zext(builder.bitcast(hits, ir.IntType(8)), args[4].type)
        found = builder.load(builder.gep(builder.bitcast(table_at, places.as_pointer()), [mask]), align=1)
        found = builder.add(found, _splat(builder, builder.trunc(args[1], _INT32), places))
        builder.store(found, builder.bitcast(builder.gep(places_at, [args[4]]), places.as_pointer()), align=1)
        return builder.add(args[4], builder.ctpop(mask))

    return types.intp(x, types.intp, types.intp, places, types.intp, set_bits), generate


class _FloatSums:
    def __init__(self, builder: Any, vector: Any) -> None:
        self.builder, self.vector, self.sum = (
            builder,
            vector,
            cgutils.alloca_once_value(builder, vector(None)),
        )

    def add(self, weights: Any, value: Any) -> None:
        b = self.builder
        b.store(b.fadd(b.load(self.sum), b.fmul(weights, _splat(b, value, self.vector))), self.sum)

    def flush(self, total_at: Any) -> None:
        b = self.builder
        total_at = b.bitcast(total_at, self.vector.as_pointer())
        b.store(b.fadd(b.load(total_at, align=1), b.load(self.sum)), total_at, align=1)


class _PackedSums:
    """Sums the packed words and their high halves, modulo 2^16. The low halves follow from the difference."""

    def __init__(self, builder: Any, vector: Any) -> None:
        self.builder, self.vector = builder, vector
        self.sums = [
            cgutils.alloca_once_value(builder, zero) for zero in (vector(None), vector(None), vector.element(0))
        ]

    def add(self, words: Any, value: Any) -> None:
        b, spread = self.builder, _splat(self.builder, value, self.vector)
        terms = b.mul(words, spread), b.mul(b.ashr(words, self.vector(8)), spread), value
        for running, term in zip(self.sums, terms, strict=True):
            b.store(b.add(b.load(running), term), running)

    def flush(self, total_at: Any) -> None:
        b, wide = self.builder, ir.VectorType(_INT32, self.vector.count)
        words, high, values = map(b.load, self.sums)
        excess = _splat(b, b.mul(values, self.vector.element(128)), self.vector)
        low = b.sub(b.sub(words, b.shl(high, self.vector(8))), excess)
        for i, half in enumerate((low, high)):
            at = b.gep(b.bitcast(total_at, wide.as_pointer()), [_INT32(i)])
            b.store(b.add(b.load(at, align=1), b.sext(half, wide)), at, align=1)


def _data(context: Any, builder: Any, signature: Any, args: Any, *which: int) -> list[Any]:
    return [context.make_array(signature.args[i])(context, builder, args[i]).data for i in which]


def _splat(builder: Any, value: Any, vector: Any) -> Any:
    first = builder.insert_element(vector(None), value, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, vector.count)(None))
