"""A vector of 64 float32 values, called a *block*, as a type for compiled kernels.

A block stays in the CPU's vector registers, which Numba's own loops over short rows do not manage. LLVM splits it into
as many registers as the CPU needs. Blocks take `+`, `-`, `*` and `/`, lane by lane. A row may have any length:
in its last block, the lanes past its end are read as zero and are not written.

Every function here can be called only from compiled code.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from spikerig.support import llvm

WIDTH = 64

_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_BITS = ir.IntType(WIDTH)
_MASK = ir.VectorType(ir.IntType(1), WIDTH)
_ALIGNMENT = 4  # in bytes


class _BlockType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Block")


@register_model(_BlockType)
class _BlockModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


_BLOCK = _BlockType()


def _locate(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, Any, Any]:
    """Return a block's address, whether it is all within its row, and a mask of the lanes that are.

    The intrinsic's first two arguments must be the row and the block's start.
    """
    row = context.make_array(signature.args[0])(context, builder, args[0])
    (length,) = cgutils.unpack_tuple(builder, row.shape)
    n_left = builder.sub(length, args[1])
    is_whole = builder.icmp_signed(">=", n_left, n_left.type(WIDTH))
    low_bits = builder.sub(builder.shl(_BITS(1), n_left), _BITS(1))
    return llvm.vector_pointer(builder, row.data, args[1], _FLOATS), is_whole, builder.bitcast(low_bits, _MASK)


@intrinsic
def load(typing_context: Any, row: Any, start: Any) -> Any:
    """Return the block of a contiguous float32 `row` that begins at `start`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, is_whole, mask = _locate(context, builder, signature, args)
        result = cgutils.alloca_once(builder, _FLOATS)
        with builder.if_else(is_whole, likely=True) as (whole, partial):
            with whole:
                builder.store(builder.load(address, align=_ALIGNMENT, typ=_FLOATS), result)
            with partial:
                name = f"llvm.masked.load.v{WIDTH}f32.p0"
                lanes = llvm.call_by_name(builder, name, _FLOATS, address, llvm.INT32(_ALIGNMENT), mask, _FLOATS(None))
                builder.store(lanes, result)
        return builder.load(result)

    return _BLOCK(row, types.intp), generate


@intrinsic
def store(typing_context: Any, row: Any, start: Any, block: Any) -> Any:
    """Write a block into a contiguous float32 `row`, from `start` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, is_whole, mask = _locate(context, builder, signature, args)
        with builder.if_else(is_whole, likely=True) as (whole, partial):
            with whole:
                builder.store(args[2], address, align=_ALIGNMENT)
            with partial:
                name = f"llvm.masked.store.v{WIDTH}f32.p0"
                llvm.call_by_name(builder, name, ir.VoidType(), args[2], address, llvm.INT32(_ALIGNMENT), mask)

    return types.none(row, types.intp, _BLOCK), generate


@intrinsic
def splat(typing_context: Any, value: Any) -> Any:
    """Return a block that has `value` in every lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return llvm.splat(builder, args[0], _FLOATS)

    return _BLOCK(types.float32), generate


@intrinsic
def multiply_add(typing_context: Any, left: Any, right: Any, addend: Any) -> Any:
    """Return `left * right + addend`, in one instruction where the CPU has one."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return llvm.call_by_name(builder, f"llvm.fmuladd.v{WIDTH}f32", _FLOATS, *args)

    return _BLOCK(_BLOCK, _BLOCK, _BLOCK), generate


@intrinsic
def where_above(typing_context: Any, values: Any, limits: Any, if_above: Any, otherwise: Any) -> Any:
    """Return `if_above` in the lanes where a value is greater than its limit, and `otherwise` in the rest."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", args[0], args[1]), args[2], args[3])

    return _BLOCK(_BLOCK, _BLOCK, _BLOCK, _BLOCK), generate


@intrinsic
def nonzero_lanes(typing_context: Any, block: Any) -> Any:
    """Return a 64-bit integer in which bit i is set if lane i is not zero."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.fcmp_unordered("!=", args[0], _FLOATS(None)), _BITS)

    return types.int64(_BLOCK), generate


@intrinsic
def lowest_lane(typing_context: Any, lanes: Any) -> Any:
    """Return the position of the lowest bit that is set in `lanes`, which must not be 0."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.int64(types.int64), generate


@intrinsic
def magnitude(typing_context: Any, block: Any) -> Any:
    """Return the absolute value of each lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return llvm.call_by_name(builder, f"llvm.fabs.v{WIDTH}f32", _FLOATS, *args)

    return _BLOCK(_BLOCK), generate


def _define_operator(python_operator: Callable[..., Any], instruction: str) -> None:
    """Make a Python operator act on two blocks, by the LLVM `instruction` of that name."""

    @type_callable(python_operator)
    def result_type(typing_context: Any) -> Any:
        return lambda left, right: _BLOCK if left == right == _BLOCK else None

    @lower_builtin(python_operator, _BlockType, _BlockType)
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*args)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
