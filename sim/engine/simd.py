"""The inner loop of every convolution, in LLVM's portable vector types.

Numba widens small integers and keeps array sums in memory. Here 16-bit sums stay in registers, which is
several times faster, and LLVM still picks the instructions for the CPU at hand.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

VECTOR_BYTES = 32


def row_adder(n_vectors: int) -> Any:
    """Make `add(total, weights, offset, rows, values, start, stop)` for rows of `n_vectors` vectors.

    It adds `values[k] * weights[offset + rows[k]]` to `total` for k from `start` to `stop`. The sum is formed
    in the type of `values`, and the caller sees to it that this cannot overflow.
    """

    def typer(
        _: Any, total: Any, weights: Any, offset: Any, rows: Any, values: Any, start: Any, stop: Any
    ) -> tuple[Any, Any]:
        lanes = n_vectors * VECTOR_BYTES * 8 // values.dtype.bitwidth
        is_float = isinstance(values.dtype, types.Float)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            total_at, weights_at, rows_at, values_at = (
                context.make_array(signature.args[i])(context, builder, args[i]).data for i in (0, 1, 3, 4)
            )
            wide, stored, summed = (
                ir.VectorType(context.get_value_type(array.dtype), lanes)
                for array in (total, weights, values)
            )
            add, multiply = (builder.fadd, builder.fmul) if is_float else (builder.add, builder.mul)
            first_lane = ir.Constant(ir.VectorType(ir.IntType(32), lanes), None)
            weights_at = builder.gep(builder.bitcast(weights_at, stored.as_pointer()), [args[2]])
            running = cgutils.alloca_once_value(builder, ir.Constant(summed, None))
            with cgutils.for_range(builder, args[6], start=args[5]) as loop:
                row = builder.sext(builder.load(builder.gep(rows_at, [loop.index])), args[2].type)
                weight = builder.load(builder.gep(weights_at, [row]), align=1)
                value = builder.load(builder.gep(values_at, [loop.index]))
                value = builder.insert_element(ir.Constant(summed, None), value, ir.IntType(32)(0))
                value = builder.shuffle_vector(value, value, first_lane)
                term = multiply(weight if is_float else builder.sext(weight, summed), value)
                builder.store(add(builder.load(running), term), running)
            total_at, result = builder.bitcast(total_at, wide.as_pointer()), builder.load(running)
            result = add(builder.load(total_at, align=1), result if is_float else builder.sext(result, wide))
            builder.store(result, total_at, align=1)
            return context.get_dummy_value()

        return types.void(total, weights, types.intp, rows, values, types.intp, types.intp), generate

    return intrinsic(typer)
