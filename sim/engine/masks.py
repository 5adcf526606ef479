"""Find the few values of a long array that are above a level, with vector instructions.

A *mask* is an unsigned number with one bit for each of `MASK_WIDTH` adjacent values, and the lowest bit for the first.
Numba does not vectorise a loop that stops at what it finds, so a kernel searches by masks.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from spikerig.sim.engine.structs import unsigned
from spikerig.support.llvm import plain_arguments, splat, vector_pointer

MASK_WIDTH = 64


@intrinsic
def mask_above(typing_context: Any, values: Any, first: Any, level: Any) -> Any:
    """Return the mask of those among `values[first : first + MASK_WIDTH]` that are above `level`. They are bytes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data, start, common_level = plain_arguments(context, builder, signature, args)
        vector = ir.VectorType(context.get_value_type(values.dtype), MASK_WIDTH)
        loaded = builder.load(vector_pointer(builder, data, start, vector), align=1)
        is_above = builder.icmp_unsigned(">", loaded, splat(builder, common_level, vector))
        return builder.bitcast(is_above, ir.IntType(MASK_WIDTH))

    return types.uint64(values, types.intp, values.dtype), generate


@intrinsic
def lowest_bit(typing_context: Any, mask: Any) -> Any:
    """Return the number of the lowest bit that is set in a `mask` that is not zero."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.intp(types.uint64), generate


@njit(inline="always")
def without_lowest_bit(mask: int) -> int:
    """Clear the lowest bit that is set in a `mask`."""
    return mask & (mask - unsigned(1))
