"""Find the few values of a long array that pass a test, with vector instructions.

A *mask* is an unsigned number with one bit for each of `MASK_WIDTH` adjacent values, and the lowest bit for the first.
Numba does not vectorise a loop that stops at what it finds, so a kernel searches by masks.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from spikerig.sim.engine.structs import unsigned
from spikerig.support.llvm import plain_arguments, vector_pointer

MASK_WIDTH = 64
_MASK = ir.IntType(MASK_WIDTH)


@intrinsic
def nonzero_mask(typing_context: Any, values: Any, first: Any) -> Any:
    """Return the mask of those among the whole numbers `values[first : first + MASK_WIDTH]` that are not zero."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data, start = plain_arguments(context, builder, signature, args)
        loaded = _load(builder, data, start, context.get_value_type(values.dtype))
        return builder.bitcast(builder.icmp_unsigned("!=", loaded, loaded.type(None)), _MASK)

    return types.uint64(values, types.intp), generate


@intrinsic
def greater_mask(typing_context: Any, values: Any, levels: Any, first: Any) -> Any:
    """Return the mask of those among the floats `values[first : first + MASK_WIDTH]` that exceed their `levels`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values_data, levels_data, start = plain_arguments(context, builder, signature, args)
        element = context.get_value_type(values.dtype)
        loaded = _load(builder, values_data, start, element)
        return builder.bitcast(builder.fcmp_ordered(">", loaded, _load(builder, levels_data, start, element)), _MASK)

    return types.uint64(values, levels, types.intp), generate


def _load(builder: Any, data: Any, start: Any, element: Any) -> Any:
    return builder.load(vector_pointer(builder, data, start, ir.VectorType(element, MASK_WIDTH)), align=1)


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
