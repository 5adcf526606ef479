"""Helpers for the kernels that write LLVM's vector instructions by hand, in the engine and in training.

Such a kernel is a Numba *intrinsic*: a function that is given the types of its arguments, and returns a signature and
a `generate(context, builder, signature, args)` function. That function emits the instructions through `builder`.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

INT32 = ir.IntType(32)
# Numba compiles for this machine, unless NUMBA_CPU_FEATURES names other features. Each is "+name" or "-name".
_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
# The options of `llvm.prefetch`.
_FOR_READING = INT32(0)
_SECOND_LEVEL = INT32(2)
_DATA_CACHE = INT32(1)


def cpu_has(*features: str) -> bool:
    """Tell whether the CPU that Numba compiles for has any of the `features`, by LLVM's names, such as "avx2"."""
    return any(f"+{feature}" in _FEATURES for feature in features)


def pointers(context: Any, builder: Any, signature: Any, args: Any, *positions: int) -> list[Any]:
    """Return the addresses of the data of the arrays at some `positions` among an intrinsic's arguments.

    The first four arguments are those of the intrinsic's `generate` function.
    """
    return [context.make_array(signature.args[i])(context, builder, args[i]).data for i in positions]


def plain_arguments(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """Return an intrinsic's arguments as C would have them: an array as the address of its data, and None as None.

    It takes the arguments of the intrinsic's `generate` function.
    """
    plain = []
    for position, numba_type in enumerate(signature.args):
        if isinstance(numba_type, types.Array):
            plain.extend(pointers(context, builder, signature, args, position))
        elif numba_type == types.none:
            plain.append(None)
        else:
            plain.append(args[position])
    return plain


def splat(builder: Any, value: Any, vector: Any) -> Any:
    """Return a vector of the type `vector` that has `value` in every lane."""
    in_first_lane = builder.insert_element(vector(None), value, INT32(0))
    always_first_lane = ir.VectorType(INT32, vector.count)(None)
    return builder.shuffle_vector(in_first_lane, in_first_lane, always_first_lane)


def vector_pointer(builder: Any, address: Any, offset: Any, vector: Any) -> Any:
    """Return a pointer to a vector of the type `vector` that begins `offset` elements after `address`."""
    return builder.bitcast(builder.gep(address, [offset]), vector.as_pointer())


def call_by_name(builder: Any, name: str, result_type: Any, *args: Any) -> Any:
    """Call the function `name`, of LLVM or of the C library, and return its result."""
    function_type = ir.FunctionType(result_type, [argument.type for argument in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


@intrinsic
def prefetch(typing_context: Any, array: Any, at: Any) -> Any:
    """Ask the CPU to bring `array.flat[at]` into its second-level cache. Any `at` is safe, even past the end."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data, offset = plain_arguments(context, builder, signature, args)
        address = builder.bitcast(builder.gep(data, [offset]), cgutils.voidptr_t)
        call_by_name(builder, "llvm.prefetch.p0", ir.VoidType(), address, _FOR_READING, _SECOND_LEVEL, _DATA_CACHE)
        return context.get_dummy_value()

    return types.void(array, types.intp), generate
