"""Convolutions of few channels as dense dot products, on x86.

The alternative, in `gather.py`, lists the *events*, which are the source neurons that are not zero, and adds a row of
weights for each. With few channels, that row is so short that finding the event costs more than adding the row. One
instruction here multiplies a whole register of inputs, zero or not, and no events have to be listed.

A register has a 32-bit *lane* for each of several output channels. The instruction adds to each lane the products of
a *word* of adjacent input channels with that lane's weights. A word is 4 bytes of a layer or, since the network's
input is held in 16 bits, 2 numbers of that. A *tap* is one position of the kernel, and a *block* is the output channels
that are summed at once. Where the channels do not fill the last word or the last block, its spare weights are zero.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Conv
from spikerig.sim.engine.gather import has_byte_weights, may_overflow
from spikerig.sim.engine.simd import never_unroll
from spikerig.support.arrays import Array
from spikerig.support.llvm import INT32, call_by_name, cpu_has, plain_arguments, splat, vector_pointer

_HAS_AVX2 = cpu_has("avx2")
HAS_VNNI = cpu_has("avx512vnni", "avxvnni")  # the instruction that sums bytes in 32 bits. AVX2 sums them in 16.
IS_AVAILABLE = _HAS_AVX2

_WORD_BYTES = 4
SPARE_CHANNELS = _WORD_BYTES - 1  # the most that a pixel's last word reaches past the pixel
_LANES = 16 if cpu_has("avx512vnni") else 8
_REGISTER = ir.VectorType(INT32, _LANES)
_HALVES = ir.VectorType(ir.IntType(16), 2 * _LANES)  # the same register, with two numbers in each lane
PIXELS = _LANES // 2  # output pixels summed at once. At two registers each, their sums take half of the registers.

# Beyond this many output channels, events are faster, if a sixth of the neurons fire.
_MOST_CHANNELS = 4 * _LANES if HAS_VNNI else 16
# A sum of spikes is seldom silent, so it has more events.
_MOST_CHANNELS_AFTER_SUM = 8 * _MOST_CHANNELS if HAS_VNNI else 64
_MOST_INPUT_CHANNELS = 4  # an input with no more is a picture, which is all events, or has too few for a list to pay


def suits(net: Network, conv: Conv) -> bool:
    """Tell whether dot products are exact on this CPU for a convolution in a stack, and faster than events."""
    n_out, n_in, _, _ = conv.weight.shape
    if not IS_AVAILABLE:
        return False
    if conv.source in net.inputs:
        return bool(n_in <= _MOST_INPUT_CHANNELS)
    most_channels = _MOST_CHANNELS_AFTER_SUM if net.ranges[conv.source].high > 1 else _MOST_CHANNELS
    if n_out > most_channels or not has_byte_weights(net, conv):
        return False
    return HAS_VNNI or not may_overflow(net, conv)


def lay_out(net: Network, conv: Conv) -> tuple[Array, Array]:
    """Return the weights and the taps of a convolution of `net`, for `convolve`.

    The weights are in the order (block, tap, word, lane, channel), and are viewed as int16 like those of a gather. The
    taps are (output pixels, taps): the first source neuron that each reads. In the padding, that is the source's size.
    """
    n_out, n_in, _, _ = conv.weight.shape
    dtype = np.dtype(np.int16 if conv.source in net.inputs else np.int8)
    per_word = _WORD_BYTES // dtype.itemsize
    lanes = _block_lanes(n_out)
    weights = np.pad(conv.weight, [(0, -n_out % lanes), (0, -n_in % per_word), (0, 0), (0, 0)])
    weights = weights.reshape(math.ceil(n_out / lanes), lanes, math.ceil(n_in / per_word), per_word, -1)
    weights = weights.transpose(0, 4, 2, 1, 3).astype(dtype, "C")

    source = net[conv.source]
    # `convolve` rounds the number of pixels up, so it reads past the last one.
    source_pixels = np.pad(conv.taps(source.shape), [(0, PIXELS), (0, 0)], constant_values=-1)
    taps = np.where(source_pixels < 0, source.size, source_pixels * n_in)
    return weights.ravel().view(np.int16), taps.astype(np.int32)


@register_jitable
def _block_lanes(n_out: int) -> int:
    """Return the channels of a block: two registers of them, unless `n_out` fills an odd number of registers."""
    n_registers = (n_out + _LANES - 1) // _LANES
    return _LANES if n_registers % 2 else 2 * _LANES


class _Multiply(NamedTuple):
    """The arguments of a multiplier, as LLVM values. They are those of `convolve`, for PIXELS pixels of one block."""

    total: Any
    n_out: Any
    activity: Any
    taps: Any
    n_taps: Any
    n_words: Any
    weights: Any
    exponent: Any


def _multiplier(n_registers: int) -> Any:
    """Make an intrinsic that takes the arguments in `_Multiply`, for a block of `n_registers`."""

    @intrinsic
    def multiply(
        typing_context: Any,
        total: Any,
        n_out: Any,
        activity: Any,
        taps: Any,
        n_taps: Any,
        n_words: Any,
        weights: Any,
        exponent: Any,
    ) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            if IS_AVAILABLE:  # on other CPUs this is never called, but its caller must still compile
                arguments = _Multiply(*plain_arguments(context, builder, signature, args))
                _emit_multiply(builder, arguments, n_registers, takes_bytes=activity.dtype == types.uint8)
            return context.get_dummy_value()

        index = types.intp
        return types.void(total, index, activity, taps, index, index, weights, types.int32), generate

    return multiply


def _emit_multiply(builder: Any, arguments: _Multiply, n_registers: int, takes_bytes: bool) -> None:
    """Emit the loops over taps and words. The Python loops, over pixels and registers, are unrolled in them."""
    index = arguments.n_out.type
    emit_dot = _emit_dot_of_bytes if takes_bytes else _emit_dot_of_halves
    all_weights = builder.bitcast(arguments.weights, _REGISTER.as_pointer())
    sums = []  # by pixel, and then by register
    for _ in range(PIXELS):
        sums.append([cgutils.alloca_once_value(builder, _REGISTER(None)) for _ in range(n_registers)])

    with cgutils.for_range(builder, arguments.n_taps) as tap:
        sources = [_emit_source_words(builder, arguments, pixel, tap.index) for pixel in range(PIXELS)]
        with cgutils.for_range(builder, arguments.n_words) as word:
            word_number = builder.add(builder.mul(tap.index, arguments.n_words), word.index)
            word_weights = builder.gep(all_weights, [builder.mul(word_number, index(n_registers))])
            weights = [builder.load(builder.gep(word_weights, [index(i)]), align=1) for i in range(n_registers)]
            for source, pixel_sums in zip(sources, sums, strict=True):
                inputs = splat(builder, builder.load(builder.gep(source, [word.index]), align=1), _REGISTER)
                for variable, register in zip(pixel_sums, weights, strict=True):
                    builder.store(emit_dot(builder, builder.load(variable), inputs, register), variable)
            loop_body = builder.block
        never_unroll(loop_body.terminator)

    for pixel, pixel_sums in enumerate(sums):
        out = vector_pointer(builder, arguments.total, builder.mul(arguments.n_out, index(pixel)), _REGISTER)
        for i, variable in enumerate(pixel_sums):
            lane_sums = builder.load(variable)
            if takes_bytes and not HAS_VNNI:  # each lane holds two sums, which a dot product with ones adds up
                lane_sums = _emit_dot_of_halves(builder, _REGISTER(None), lane_sums, _HALVES(1))
            scaled = builder.shl(lane_sums, splat(builder, arguments.exponent, _REGISTER))
            builder.store(scaled, builder.gep(out, [index(i)]), align=1)


def _emit_source_words(builder: Any, arguments: _Multiply, pixel: int, tap: Any) -> Any:
    """Return a pointer to the words that one tap of one output pixel reads."""
    index = tap.type
    entry = builder.add(builder.mul(arguments.n_taps, index(pixel)), tap)
    first_neuron = builder.sext(builder.load(builder.gep(arguments.taps, [entry])), index)
    return builder.bitcast(builder.gep(arguments.activity, [first_neuron]), INT32.as_pointer())


def _emit_dot_of_bytes(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    """Add to each lane the products of 4 unsigned and 4 signed bytes. AVX2 keeps a lane as two sums of 16 bits."""
    if HAS_VNNI:
        return call_by_name(builder, f"llvm.x86.avx512.vpdpbusd.{32 * _LANES}", _REGISTER, sums, inputs, weights)
    as_bytes = ir.VectorType(ir.IntType(8), 4 * _LANES)
    input_bytes = builder.bitcast(inputs, as_bytes)
    weight_bytes = builder.bitcast(weights, as_bytes)
    pairs = call_by_name(builder, "llvm.x86.avx2.pmadd.ub.sw", _HALVES, input_bytes, weight_bytes)
    return builder.bitcast(builder.add(builder.bitcast(sums, _HALVES), pairs), _REGISTER)


def _emit_dot_of_halves(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    """Add to each lane the products of 2 pairs of signed 16-bit numbers."""
    name = "llvm.x86.avx2.pmadd.wd" if _LANES == 8 else "llvm.x86.avx512.pmaddw.d.512"
    input_halves = builder.bitcast(inputs, _HALVES)
    weight_halves = builder.bitcast(weights, _HALVES)
    return builder.add(sums, call_by_name(builder, name, _REGISTER, input_halves, weight_halves))


_multiply_one_register = _multiplier(1)
_multiply_two_registers = _multiplier(2)


@njit(_nrt=False)
def convolve(
    total: Array,
    n_pixels: int,
    n_out: int,
    activity: Array,
    taps: Array,
    n_taps: int,
    n_in: int,
    weights: Array,
    exponent: int,
) -> None:
    """Compute the sums of some adjacent output pixels.

    Args:
        total: Filled with the sums in int32, pixel by pixel. It needs room for one more register after the last.
        n_pixels: The number of pixels. It is rounded up to a multiple of PIXELS, so `total` needs room for those.
        n_out: The number of output channels.
        activity: The source in one step, in uint8 or int16, and then `n_in + SPARE_CHANNELS` zeros.
        taps: The taps from `lay_out`, flattened, from the first of these pixels on.
        n_taps: The number of taps of one pixel.
        n_in: The number of input channels.
        weights: The weights from `lay_out`.
        exponent: The power of two by which the sums are multiplied.
    """
    lanes = _block_lanes(n_out)
    n_words = (n_in * activity.itemsize + _WORD_BYTES - 1) // _WORD_BYTES
    # The spare lanes of the last block spill into the next pixel's first block, so that one is written later.
    for channel in range((n_out - 1) // lanes * lanes, -1, -lanes):
        block = weights[channel * n_taps * n_words * _WORD_BYTES // weights.itemsize :]
        for pixel in range(0, n_pixels, PIXELS):
            sums = total[pixel * n_out + channel :]
            pixel_taps = taps[pixel * n_taps :]
            if lanes == _LANES:
                _multiply_one_register(sums, n_out, activity, pixel_taps, n_taps, n_words, block, exponent)
            else:
                _multiply_two_registers(sums, n_out, activity, pixel_taps, n_taps, n_words, block, exponent)
