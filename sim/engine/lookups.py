"""Convolutions of few channels, computed by looking up sums that were made in advance.

Eight spikes have only 256 patterns. So the weighted sum of each pattern is stored, as a *row* with a 16-bit *lane* for
each output channel, and adding one row does the work of eight input channels.

First the source is *encoded*: each *word* of adjacent channels becomes one byte, its *code*, whose digits are their
values. A word is eight spikes, or fewer sums of spikes. The codes form an image that includes the padding. So every
output pixel finds its codes at the same *offsets* from its own *origin*, and each offset has its own rows.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Conv
from spikerig.sim.engine.gather import may_overflow
from spikerig.sim.engine.simd import never_unroll
from spikerig.sim.engine.structs import unsigned
from spikerig.support.arrays import Array, Shape
from spikerig.support.llvm import INT32, plain_arguments, splat, vector_pointer

WORD_BYTES = 8  # that are read for each code, even if its word has fewer channels
_TOP_BYTE_SHIFT = 56
_N_CODES = 256
# The rows of one offset are followed by unused ones. Otherwise the commonest rows of all offsets would lie a power of
# two apart, and push each other out of the cache.
_SPARE_ROWS = 11

_NARROW = 16  # lanes
_WIDE = 32
_LANES_AT_ONCE = 128  # of adjacent pixels, whose sums take half of the registers of AVX2
PIXELS = _LANES_AT_ONCE // _NARROW  # the most output pixels that are summed at once

_LARGEST_VALUE = 3  # beyond this, a word has so few channels that dot products are faster
_MOST_ROWS = 12_000  # with more, too few of them stay in the cache
_LEAST_READS = 3  # of an average code, below which encoding does not pay


class Lookups(NamedTuple):
    """A convolution that is laid out for `encode` and `convolve`.

    Attributes:
        rows: The sums, as (offsets, rows, lanes) in int16, without the exponent.
        words: For each code, the first source neuron of its word. In the padding, that is the source's size.
        multiplier: What a word is multiplied by, as one 64-bit number, to get its code in the top byte.
        origins: Each output pixel's first code.
        offsets: The codes that an output pixel reads, counted from its origin.
    """

    rows: Array
    words: Array
    multiplier: int
    origins: Array
    offsets: Array


class _Words(NamedTuple):
    """How the channels of a source pixel are split into `per_pixel` words of `length` digits in the base `base`."""

    base: int
    length: int
    per_pixel: int


def suits(net: Network, conv: Conv) -> bool:
    """Tell whether lookups are exact for a convolution of one group in a stack, and faster than events."""
    if conv.source in net.inputs or len(conv.weight) > _WIDE or net.ranges[conv.source].high > _LARGEST_VALUE:
        return False
    words = _split_channels(net, conv)
    n_taps = math.prod(conv.weight.shape[2:])
    n_pixels_read = n_taps * math.prod(net[conv.target].shape[1:])
    n_pixels_encoded = math.prod(_padded_sides(conv, net[conv.source].shape))
    n_rows = n_taps * words.per_pixel * words.base**words.length
    return n_rows <= _MOST_ROWS and n_pixels_read >= _LEAST_READS * n_pixels_encoded and not may_overflow(net, conv)


def lay_out(net: Network, conv: Conv) -> Lookups:
    """Lay out a convolution of `net` that `suits` lookups."""
    source = net[conv.source]
    channels, height, width = source.shape
    words = _split_channels(net, conv)
    first_neurons = np.arange(0, source.size, channels).reshape(height, width, 1)
    first_neurons = first_neurons + words.length * np.arange(words.per_pixel)
    margins = [(padding, padding) for padding in conv.padding]
    first_neurons = np.pad(first_neurons, [*margins, (0, 0)], constant_values=source.size)

    # Without its padding, the convolution reads the image of codes as it would read the source.
    padded_shape = (channels, *_padded_sides(conv, source.shape))
    first_codes = replace(conv, padding=(0, 0)).taps(padded_shape) * words.per_pixel
    return Lookups(
        rows=_sum_patterns(conv, words),
        words=first_neurons.ravel(),
        multiplier=sum(words.base**digit << (_TOP_BYTE_SHIFT - 8 * digit) for digit in range(words.length)),
        origins=np.pad(first_codes[:, 0], (0, PIXELS)),  # `convolve` rounds the number of pixels up
        offsets=(first_codes[0, :, None] + np.arange(words.per_pixel)).ravel(),
    )


def _split_channels(net: Network, conv: Conv) -> _Words:
    """Use as few words as a byte for each code allows, and then as few digits as those words need."""
    channels = net[conv.source].shape[0]
    base = max(int(net.ranges[conv.source].high), 1) + 1
    longest = max(length for length in range(1, WORD_BYTES + 1) if base**length <= _N_CODES)
    per_pixel = math.ceil(channels / longest)
    return _Words(base, math.ceil(channels / per_pixel), per_pixel)


def _padded_sides(conv: Conv, source_shape: Shape) -> Shape:
    return tuple(side + 2 * padding for side, padding in zip(source_shape[1:], conv.padding, strict=True))


def _sum_patterns(conv: Conv, words: _Words) -> Array:
    """Return the weighted sum of every pattern of every word, as (offsets, rows, lanes)."""
    n_out, n_in, _, _ = conv.weight.shape
    lanes = _lanes(n_out)
    spare_channels = words.per_pixel * words.length - n_in  # they belong to the next pixel, and get weights of zero
    weights = np.pad(conv.weight, [(0, lanes - n_out), (0, spare_channels), (0, 0), (0, 0)])
    weights = weights.transpose(2, 3, 1, 0).reshape(-1, words.length, lanes)

    rows = np.zeros((len(weights), words.base**words.length + _SPARE_ROWS, lanes), np.int16)
    for digit in range(words.length):
        place = words.base**digit
        for first in range(place, words.base * place, place):  # the codes in which this digit is one higher
            rows[:, first : first + place] = rows[:, first - place : first] + weights[:, digit, None]
    return rows


@register_jitable
def _lanes(n_out: int) -> int:
    return _NARROW if n_out <= _NARROW else _WIDE


@intrinsic
def _read_word(typing_context: Any, activity: Any, first: Any) -> Any:
    """Read the 8 bytes from `activity[first]` on as one number, whose lowest byte is the first."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data, index = plain_arguments(context, builder, signature, args)
        return builder.load(vector_pointer(builder, data, index, ir.IntType(64)), align=1)

    return types.uint64(activity, types.intp), generate


@njit(_nrt=False)
def encode(codes: Array, activity: Array, words: Array, multiplier: int) -> None:
    """Fill `codes` from one step of `activity`, which is followed by WORD_BYTES zeros. The rest is from `lay_out`.

    The product's top byte is the sum of each channel times its digit's place. No lower byte carries into it, since
    none can be more than the largest code.
    """
    for i in range(unsigned(len(words))):
        codes[i] = (_read_word(activity, words[i]) * unsigned(multiplier)) >> unsigned(_TOP_BYTE_SHIFT)


class _AddRows(NamedTuple):
    """The arguments of an adder, as LLVM values. They are those of `convolve`, for the pixels of one call."""

    total: Any
    n_out: Any
    codes: Any
    origins: Any
    offsets: Any
    n_offsets: Any
    rows: Any
    n_rows: Any
    exponent: Any


def _adder(lanes: int) -> Any:
    """Make an intrinsic that takes the arguments in `_AddRows`, for rows of `lanes`."""

    @intrinsic
    def add_rows(
        typing_context: Any,
        total: Any,
        n_out: Any,
        codes: Any,
        origins: Any,
        offsets: Any,
        n_offsets: Any,
        rows: Any,
        n_rows: Any,
        exponent: Any,
    ) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            _emit_add_rows(builder, _AddRows(*plain_arguments(context, builder, signature, args)), lanes)
            return context.get_dummy_value()

        index = types.intp
        return types.void(total, index, codes, origins, offsets, index, rows, index, types.int32), generate

    return add_rows


def _emit_add_rows(builder: Any, arguments: _AddRows, lanes: int) -> None:
    """Emit the loop over offsets. The Python loop, over pixels, is unrolled in it."""
    index = arguments.n_out.type
    row_type = ir.VectorType(ir.IntType(16), lanes)
    wide_type = ir.VectorType(INT32, lanes)

    def read_index(array: Any, i: Any) -> Any:
        return builder.zext(builder.load(builder.gep(array, [i])), index)

    pixels = range(_LANES_AT_ONCE // lanes)
    windows = [builder.gep(arguments.codes, [read_index(arguments.origins, index(pixel))]) for pixel in pixels]
    sums = [cgutils.alloca_once_value(builder, row_type(None)) for _ in pixels]
    all_rows = builder.bitcast(arguments.rows, row_type.as_pointer())
    with cgutils.for_range(builder, arguments.n_offsets) as loop:
        offset = read_index(arguments.offsets, loop.index)
        rows = builder.gep(all_rows, [builder.mul(loop.index, arguments.n_rows)])
        for window, variable in zip(windows, sums, strict=True):
            row = builder.load(builder.gep(rows, [read_index(window, offset)]), align=1)
            builder.store(builder.add(builder.load(variable), row), variable)
        loop_body = builder.block
    never_unroll(loop_body.terminator)

    exponent = splat(builder, arguments.exponent, wide_type)
    for pixel, variable in enumerate(sums):  # each overwrites the spare lanes of the pixel before
        out = vector_pointer(builder, arguments.total, builder.mul(arguments.n_out, index(pixel)), wide_type)
        builder.store(builder.shl(builder.sext(builder.load(variable), wide_type), exponent), out, align=1)


_add_narrow_rows = _adder(_NARROW)
_add_wide_rows = _adder(_WIDE)


@njit(_nrt=False)
def convolve(
    total: Array,
    n_pixels: int,
    n_out: int,
    codes: Array,
    origins: Array,
    offsets: Array,
    rows: Array,
    n_rows: int,
    exponent: int,
) -> None:
    """Compute the sums of some adjacent output pixels.

    Args:
        total: Filled with the sums in int32, pixel by pixel. It needs room for one more row after the last.
        n_pixels: The number of pixels. It is rounded up to a multiple of PIXELS, so `total` needs room for those.
        n_out: The number of output channels.
        codes: The source in one step, from `encode`.
        origins: The origins from `lay_out`, from the first of these pixels on.
        offsets: The offsets from `lay_out`.
        rows: The rows from `lay_out`, flattened.
        n_rows: The number of rows of one offset.
        exponent: The power of two by which the sums are multiplied.
    """
    lanes = _lanes(n_out)
    for pixel in range(0, n_pixels, _LANES_AT_ONCE // lanes):
        sums = total[pixel * n_out :]
        if lanes == _NARROW:
            _add_narrow_rows(sums, n_out, codes, origins[pixel:], offsets, len(offsets), rows, n_rows, exponent)
        else:
            _add_wide_rows(sums, n_out, codes, origins[pixel:], offsets, len(offsets), rows, n_rows, exponent)
