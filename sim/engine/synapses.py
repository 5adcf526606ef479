"""Projections, computed from events: the cost follows the spikes, and integer sums are exact on any CPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np
from numba import njit

from spikerig.models.arrays import Array
from spikerig.models.network import Network
from spikerig.models.projections import Conv, Dense, OneToOne, Projection
from spikerig.sim.engine import layout
from spikerig.sim.engine.simd import SET_BITS, append_nonzero, pack, row_adder

# Adds the effect of (rows, source size) activity to a (rows, target size) drive.
Synapses: TypeAlias = Callable[[Array, Array], None]

_INT16_MAX = 2**15 - 1
_EVENTS_AT_ONCE = 2**16  # keeps a group of rows' events in the second-level cache
_REPEATS = 1.7  # the mean value up to which an event is repeated rather than multiplied
_ROW_BYTES = (16, 32, 64, 128)  # the widest takes half of the registers of AVX2
_add_16, _add_32, _add_64, _add_128 = map(row_adder, _ROW_BYTES)


def compile_projection(net: Network, projection: Projection) -> Synapses:
    """Lay a projection's weights out for the kernel that suits it."""
    source, target = net[projection.source].shape, net[projection.target].shape
    if isinstance(projection, OneToOne) and projection.weight.size == 1 and source == target:
        weight = projection.weight.item() * 2**projection.exponent
        return partial(_scale, np.int32(weight) if net.integer else float(weight))
    if isinstance(projection, Dense):
        weights = projection.weight[layout.order(target)][:, layout.order(source)]
        return Gather(net, projection, weights, np.array([[[0, 1, 0]]], np.int32), weights.shape[1])
    if isinstance(projection, Conv) and projection.groups == 1:
        weights = projection.weight.transpose(0, 2, 3, 1).reshape(target[0], -1)
        return Gather(net, projection, weights, _runs(projection, source), source[0])
    matrix = layout.fan_out(net, projection)
    weights = matrix.data.astype(np.int32 if net.integer else np.float64)
    return partial(_scatter, matrix.indptr.astype(np.int64), matrix.indices.astype(np.uint32), weights)


def _runs(conv: Conv, source: tuple[int, ...]) -> Array:
    """List, for each output pixel, the runs of adjacent source pixels that it reads.

    A run is (first pixel, last pixel + 1, shift), where the shift turns a source neuron's number into its
    row of weights. One kernel row is one run, unless the kernel is dilated.
    """
    taps = conv.taps(source)
    taps = taps.reshape(len(taps), -1, conv.weight.shape[3] if conv.dilation[1] == 1 else 1)
    inside = taps >= 0
    skipped = inside.argmax(axis=2)
    first = np.maximum(np.take_along_axis(taps, skipped[..., None], axis=2)[..., 0], 0)
    shift = (np.arange(taps.shape[1]) * taps.shape[2] + skipped - first) * source[0]
    return np.stack([first, first + inside.sum(axis=2), shift], axis=2).astype(np.int32)


class Gather:
    """A convolution, or a dense layer as a convolution of one pixel: each event adds one row of weights."""

    def __init__(self, net: Network, projection: Projection, weights: Array, runs: Array, channels: int) -> None:
        self.runs, self.channels, self.peak = runs, channels, max(float(np.abs(weights).max()), 1)
        self.narrow = (
            net.integer
            and weights.min() >= -128
            and weights.max() <= 127
            and self.peak * net.ranges[projection.source].magnitude <= _INT16_MAX
        )
        self.value_type = np.int16 if self.narrow else np.float64
        self.scale = np.int32(2**projection.exponent) if self.narrow else 2.0**projection.exponent
        size = 1 if self.narrow else 8
        self.lanes = next((n for n in _ROW_BYTES if n >= len(weights) * size), _ROW_BYTES[-1]) // size
        padded = np.pad(weights.astype(self.value_type), [(0, -len(weights) % self.lanes), (0, 0)])
        blocks = padded.reshape(-1, self.lanes, weights.shape[1]).transpose(0, 2, 1)
        self.blocks = _aligned(pack(blocks) if self.narrow else blocks)

    def __call__(self, x: Array, drive: Array) -> None:
        n_rows, size = min(max(_EVENTS_AT_ONCE // x.shape[1], 1), len(x)), x.shape[1]
        starts = np.empty((n_rows, size // self.channels + 1), np.int32)
        largest = max(int(x.max()), -int(x.min()) if x.dtype.kind == "i" else 0, 1) if self.narrow else 1
        # Adding a row twice costs less than multiplying it, so spikes and the sums of a few need no values.
        is_few = largest == 1 or (largest <= 32 and x[-1].sum() < _REPEATS * np.count_nonzero(x[-1]))
        if self.narrow and x.dtype == np.uint8 and is_few:
            levels, largest, values = largest, 1, None
        else:
            levels, values = 1, np.empty(n_rows * size, self.value_type)
        neurons = np.empty(n_rows * size * levels + 8, np.int32)
        # This many events can be summed before 16 bits might overflow.
        burst = int(_INT16_MAX / (self.peak * largest)) if self.narrow else size
        total = np.zeros(self.lanes, type(self.scale))
        _gather(x, drive, self.blocks, self.runs, self.scale, burst, levels, starts, neurons, values, total)


def _aligned(array: Array) -> Array:
    """Copy an array to the start of a cache line, so that no row of weights straddles two."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@njit(nogil=True, cache=True)
def _list_events(x: Array, levels: int, starts: Array, neurons: Array, values: Array | None) -> None:
    """List the non-zero entries of `x`. Those of row r and pixel p begin at `starts[r, p]`.

    With more `levels` than 1, an entry is listed as many times as its value.
    """
    n_pixels = starts.shape[1] - 1
    channels, n = x.shape[1] // n_pixels, 0
    for r in range(len(x)):
        row = x[r]
        for pixel in range(n_pixels):
            starts[r, pixel], end = n, (pixel + 1) * channels
            for level in range(levels):
                before = n
                for at in range(end - channels, end - 7, 8):
                    n = append_nonzero(row, at, level, neurons, n, SET_BITS)
                for at in range(end - channels % 8, end):
                    neurons[n] = at
                    n += abs(row[at]) > level
                if n == before:
                    break
        starts[r, n_pixels] = n
        if values is not None:
            for k in range(np.uint64(starts[r, 0]), np.uint64(n)):
                values[k] = row[np.uint32(neurons[k])]


@njit(nogil=True, cache=True)
def _gather(
    x: Array,
    drive: Array,
    blocks: Array,
    runs: Array,
    scale: float,
    burst: int,
    levels: int,
    starts: Array,
    neurons: Array,
    values: Array | None,
    total: Array,
) -> None:
    n_blocks, n_weight_rows, lanes = len(blocks), blocks.shape[1], len(total)
    row_bytes, channels = blocks.shape[2] * blocks.itemsize, drive.shape[1] // len(runs)
    for first_row in range(0, len(x), len(starts)):
        rows = x[first_row : first_row + len(starts)]
        _list_events(rows, levels, starts, neurons, values)
        for block in range(n_blocks):
            width = min(lanes, channels - block * lanes)
            for r in range(len(rows)):
                out = drive[first_row + r]
                for pixel in range(len(runs)):
                    for run in range(runs.shape[1]):
                        start, end = starts[r, runs[pixel, run, 0]], starts[r, runs[pixel, run, 1]]
                        offset = block * n_weight_rows + runs[pixel, run, 2]
                        while start < end:
                            stop = min(start + burst, end)
                            if row_bytes == 128:
                                _add_128(total, blocks, offset, neurons, values, start, stop)
                            elif row_bytes == 64:
                                _add_64(total, blocks, offset, neurons, values, start, stop)
                            elif row_bytes == 32:
                                _add_32(total, blocks, offset, neurons, values, start, stop)
                            else:
                                _add_16(total, blocks, offset, neurons, values, start, stop)
                            start = stop
                    at = np.uint64(pixel * channels + block * lanes)
                    for lane in range(np.uint64(width)):
                        out[at + lane] += total[lane] * scale
                        total[lane] = 0


@njit(nogil=True, cache=True)
def _scatter(starts: Array, targets: Array, weights: Array, x: Array, drive: Array) -> None:
    for r in range(len(x)):
        for i in range(x.shape[1]):
            value = x[r, i]
            if value != 0:
                for k in range(starts[i], starts[i + 1]):
                    drive[r, targets[k]] += weights[k] * value


@njit(nogil=True, cache=True)
def _scale(weight: float, x: Array, drive: Array) -> None:
    for r in range(len(x)):
        for i in range(x.shape[1]):
            drive[r, i] += weight * x[r, i]
