"""The innermost loops of Winograd's convolution, written in LLVM's portable vector types.

A *vector* is 16 float32 numbers, one for each of 16 channels, and a *square* is 16 consecutive vectors.
A *tile* is a small patch of an image. Winograd's transform turns it into *points*, and a *plane* is scratch memory
that holds one point of many tiles. A *pair* is two bfloat16 numbers in the place of one float32. Some CPUs multiply
pairs, and add up both products, as quickly as they multiply single numbers.

Each function here is, or makes, a Numba intrinsic: a function for compiled code to call, whose body is emitted
instruction by instruction. An intrinsic has two parts. The outer one takes the types of the arguments, and returns
the signature. The inner one, `generate`, takes their values and emits the code. An array comes with an offset
into its flat data, named `..._at`, since making a view of the array would cost more than the work.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from spikerig.support.arrays import Array
from spikerig.support.llvm import call_by_name, cpu_has, pointers, splat

LANES = 16  # numbers in a vector
SQUARE = LANES * LANES  # numbers in a square
# The rows of a product that are computed at once. Their sums fill 8 registers, which keeps two multipliers busy.
ROWS = 8 if cpu_has("avx512f") else 4
MULTIPLIES_PAIRS = cpu_has("avx512bf16")
PAIRED_ROWS = 16  # the same for pairs, whose products take longer to arrive

_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_WORDS = ir.VectorType(ir.IntType(32), LANES)
_HALF_BITS = 16  # a bfloat16 is the upper half of a float32
_FLOAT_BYTES = 4
_MAY_FUSE = ("contract",)  # lets LLVM join a multiplication and an addition into one instruction


def make_tile_transform(matrix: Array, to_planes: bool, accumulates: bool = False) -> Any:
    """Make an intrinsic that takes one vector of channels of a tile X to `matrix @ X @ matrix.T`.

    The intrinsic is `transform(images, image_at, pixels, tile, planes, plane_at, plane_size, spare)`. In the images,
    entry k of the tile is at `image_at + pixels[tile, k]`, or in the padding if that table has a negative number. In
    the planes, it is at `plane_at + k * plane_size`. `spare` stands in for the padding: it has a vector of zeros to
    read, and then a vector to write to.

    Args:
        matrix: The transform in one dimension.
        to_planes: Whether to read the images and write the planes. If not, it is the other way round.
        accumulates: Whether to add to what is there, instead of replacing it.
    """
    target_side, source_side = matrix.shape
    pixels_per_tile = (source_side if to_planes else target_side) ** 2
    padding_at = 0 if to_planes else LANES

    def transform(
        _: Any, images: Any, image_at: Any, pixels: Any, tile: Any, planes: Any, plane_at: Any, size: Any, spare: Any
    ) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            _, image_at, _, tile, _, plane_at, plane_size, _ = args
            images, pixels, planes, spare = _array_pointers(context, builder, signature, args)
            index = image_at.type
            tile_pixels = builder.gep(pixels, [builder.mul(tile, index(pixels_per_tile))])

            def address_in_images(k: int) -> Any:
                pixel = builder.sext(builder.load(builder.gep(tile_pixels, [index(k)])), index)
                padding = builder.gep(spare, [index(padding_at)])
                is_padding = builder.icmp_signed("<", pixel, index(0))
                return builder.select(is_padding, padding, builder.gep(images, [builder.add(image_at, pixel)]))

            def address_in_planes(k: int) -> Any:
                return builder.gep(planes, [builder.add(plane_at, builder.mul(plane_size, index(k)))])

            source_address = address_in_images if to_planes else address_in_planes
            target_address = address_in_planes if to_planes else address_in_images

            columns = []  # of `matrix @ X`
            for j in range(source_side):
                column = [_load(builder, source_address(i * source_side + j)) for i in range(source_side)]
                columns.append(_multiply_by_constants(builder, matrix, column))
            for i in range(target_side):
                row = _multiply_by_constants(builder, matrix, [column[i] for column in columns])
                for j, value in enumerate(row):
                    address = target_address(i * target_side + j)
                    if accumulates:
                        value = builder.fadd(value, _load(builder, address), flags=_MAY_FUSE)
                    _store(builder, value, address)
            return context.get_dummy_value()

        offset = types.intp
        return types.void(images, offset, pixels, offset, planes, offset, offset, spare), generate

    return intrinsic(transform)


def make_multiplier(transposed: bool, in_pairs: bool = False) -> Any:
    """Make an intrinsic that computes `ROWS` rows of the matrix product `c = a @ b`. Each row is one vector.

    The intrinsic is `multiply(a, a_at, a_stride, b, b_at, c, c_at, n_squares, accumulates)`. `b` is `n_squares`
    consecutive squares. `a` has as many, `a_stride` numbers apart. With `accumulates`, it adds to `c`.

    Args:
        transposed: Whether each square of `a` is stored transposed.
        in_pairs: Whether `a` and `b` hold pairs. It then computes `PAIRED_ROWS` rows.
    """
    n_rows = PAIRED_ROWS if in_pairs else ROWS
    add_product = _add_products_of_pairs if in_pairs else _add_product
    row_stride = 1 if transposed else LANES
    column_stride = LANES if transposed else 1

    def multiply(
        _: Any, a: Any, a_at: Any, a_stride: Any, b: Any, b_at: Any, c: Any, c_at: Any, n_squares: Any, accumulates: Any
    ) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            _, a_at, a_stride, _, b_at, _, c_at, n_squares, accumulates = args
            a, b, c = _array_pointers(context, builder, signature, args)
            index = a_at.type
            a_start = builder.gep(a, [a_at])
            b_start = builder.gep(b, [b_at])
            c_start = builder.gep(c, [c_at])
            c_rows = [builder.gep(c_start, [index(row * LANES)]) for row in range(n_rows)]

            # LLVM keeps these variables in registers. They start at zero.
            sums = [cgutils.alloca_once_value(builder, _VECTOR(None)) for _ in c_rows]
            with builder.if_then(accumulates):
                for total, c_row in zip(sums, c_rows, strict=True):
                    builder.store(_load(builder, c_row), total)

            with cgutils.for_range(builder, n_squares) as loop:
                a_square = builder.gep(a_start, [builder.mul(loop.index, a_stride)])
                b_square = builder.gep(b_start, [builder.mul(loop.index, index(SQUARE))])
                for k in range(LANES):
                    b_row = _load(builder, builder.gep(b_square, [index(k * LANES)]))
                    for row, total in enumerate(sums):
                        a_entry = builder.load(builder.gep(a_square, [index(row * row_stride + k * column_stride)]))
                        add_product(builder, total, splat(builder, a_entry, _VECTOR), b_row)

            for total, c_row in zip(sums, c_rows, strict=True):
                _store(builder, builder.load(total), c_row)
            return context.get_dummy_value()

        offset = types.intp
        return types.void(a, offset, offset, b, offset, c, offset, offset, types.boolean), generate

    return intrinsic(multiply)


@intrinsic
def pair_squares(_: Any, source: Any, first_at: Any, second_at: Any, target: Any, target_at: Any) -> Any:
    """Round two squares of `source` to bfloat16, and store them in `target` as one square of pairs."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _, first_at, second_at, _, target_at = args
        source, target = _array_pointers(context, builder, signature, args)
        half_bits = _WORDS([_HALF_BITS] * LANES)

        def rounded(at: Any) -> Any:
            bits = builder.bitcast(_load(builder, builder.gep(source, [at])), _WORDS)
            return builder.lshr(builder.add(bits, _WORDS([1 << (_HALF_BITS - 1)] * LANES)), half_bits)

        for row in range(LANES):
            row_at = first_at.type(row * LANES)
            lower = rounded(builder.add(first_at, row_at))
            upper = builder.shl(rounded(builder.add(second_at, row_at)), half_bits)
            pairs = builder.bitcast(builder.or_(lower, upper), _VECTOR)
            _store(builder, pairs, builder.gep(target, [builder.add(target_at, row_at)]))
        return context.get_dummy_value()

    return types.void(source, types.intp, types.intp, target, types.intp), generate


def _array_pointers(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """Return the address of the data of each argument that is an array."""
    positions = [i for i, argument_type in enumerate(signature.args) if isinstance(argument_type, types.Array)]
    return pointers(context, builder, signature, args, *positions)


def _multiply_by_constants(builder: Any, matrix: Array, vectors: Sequence[Any]) -> list[Any]:
    """Emit `matrix @ vectors` for a matrix that is known now, so that its zeros cost nothing."""
    results = []
    for factors in matrix.tolist():
        used = [k for k, factor in enumerate(factors) if factor != 0]
        # Start with a factor of 1, which needs no multiplication. Each later term is then one fused multiply-add.
        order = [k for k in used if factors[k] == 1] + [k for k in used if factors[k] != 1]
        terms = [builder.fmul(vectors[k], _VECTOR([factors[k]] * LANES), flags=_MAY_FUSE) for k in order]
        total = terms[0]
        for term in terms[1:]:
            total = builder.fadd(total, term, flags=_MAY_FUSE)
        results.append(total)
    return results


def _add_product(builder: Any, variable: Any, left: Any, right: Any) -> None:
    """Emit `variable += left * right`."""
    before = builder.load(variable)
    product = builder.fmul(left, right, flags=_MAY_FUSE)
    builder.store(builder.fadd(before, product, flags=_MAY_FUSE), variable)


def _add_products_of_pairs(builder: Any, variable: Any, left: Any, right: Any) -> None:
    """Emit `variable += left[0] * right[0] + left[1] * right[1]`, where each lane of both holds a pair."""
    # llvmlite has no type for bfloat16. LLVM also reads this call in its first form, which took the pairs as integers.
    factors = [builder.bitcast(vector, _WORDS) for vector in (left, right)]
    total = call_by_name(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _VECTOR, builder.load(variable), *factors)
    builder.store(total, variable)


def _load(builder: Any, address: Any) -> Any:
    """Emit the load of the vector that starts at the address of a float."""
    return builder.load(builder.bitcast(address, _VECTOR.as_pointer()), align=_FLOAT_BYTES)


def _store(builder: Any, vector: Any, address: Any) -> None:
    """Emit the store of a vector at the address of a float."""
    builder.store(vector, builder.bitcast(address, _VECTOR.as_pointer()), align=_FLOAT_BYTES)
