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
from spikerig.sim.engine.simd import VECTOR_BYTES, row_adder

# Adds the effect of (rows, source size) activity to a (rows, target size) drive.
Synapses: TypeAlias = Callable[[Array, Array], None]

_INT16_MAX = 2**15 - 1
_EVENTS_AT_ONCE = 2**16  # keeps a group of rows' events in the second-level cache
_add_1, _add_2, _add_4, _add_8 = (row_adder(n) for n in (1, 2, 4, 8))


def compile_projection(net: Network, projection: Projection) -> Synapses:
    """Lay a projection's weights out for the kernel that suits it."""
    source, target = net[projection.source].shape, net[projection.target].shape
    if isinstance(projection, OneToOne) and projection.weight.size == 1 and source == target:
        weight = projection.weight.item() * 2**projection.exponent
        return partial(_scale, np.int32(weight) if net.integer else float(weight))
    if isinstance(projection, Dense):
        weights = projection.weight[layout.order(target)][:, layout.order(source)]
        return _Gather(net, projection, weights, np.array([[[0, 1, 0]]], np.int32), weights.shape[1])
    if isinstance(projection, Conv) and projection.groups == 1:
        weights = projection.weight.transpose(0, 2, 3, 1).reshape(target[0], -1)
        return _Gather(net, projection, weights, _runs(projection, source), source[0])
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


class _Gather:
    """A convolution, or a dense layer as a convolution of one pixel: each event adds one row of weights."""

    def __init__(
        self, net: Network, projection: Projection, weights: Array, runs: Array, channels: int
    ) -> None:
        self.runs, self.channels, self.peak = runs, channels, max(float(np.abs(weights).max()), 1)
        self.narrow = (
            net.integer
            and weights.min() >= -128
            and weights.max() <= 127
            and self.peak * net.ranges[projection.source].magnitude <= _INT16_MAX
        )
        self.value_type = np.int16 if self.narrow else np.float64
        self.scale = np.int32(2**projection.exponent) if self.narrow else 2.0**projection.exponent
        lanes = VECTOR_BYTES // np.dtype(self.value_type).itemsize
        lanes *= next((n for n in (1, 2, 4) if n * lanes >= len(weights)), 8)
        blocks = np.zeros(
            (-(-len(weights) // lanes) * lanes, weights.shape[1]), np.int8 if self.narrow else float
        )
        blocks[: len(weights)] = weights
        self.blocks = _aligned(blocks.reshape(-1, lanes, weights.shape[1]).transpose(0, 2, 1))

    def __call__(self, x: Array, drive: Array) -> None:
        burst = x.shape[1]  # the events that can be summed before 16 bits might overflow
        if self.narrow:
            burst = int(
                _INT16_MAX / (self.peak * max(int(x.max()), -int(x.min()) if x.dtype.kind == "i" else 0, 1))
            )
        n_rows = min(max(_EVENTS_AT_ONCE // x.shape[1], 1), len(x))
        starts = np.empty((n_rows, x.shape[1] // self.channels + 1), np.int32)
        neurons, values = (np.empty(n_rows * x.shape[1] + 1, kind) for kind in (np.int32, self.value_type))
        total = np.zeros(self.blocks.shape[2], type(self.scale))
        _gather(x, drive, self.blocks, self.runs, self.scale, burst, starts, neurons, values, total)


def _aligned(array: Array) -> Array:
    """Copy an array to the start of a cache line, so that no row of weights straddles two."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@njit(nogil=True, cache=True)
def _list_events(x: Array, starts: Array, neurons: Array, values: Array) -> None:
    """List the non-zero entries of `x`. Those of row r and pixel p begin at `starts[r, p]`."""
    n_pixels = starts.shape[1] - 1
    channels, n = x.shape[1] // n_pixels, np.uint64(0)
    for r in range(len(x)):
        row = x[r]
        for pixel in range(n_pixels):
            starts[r, pixel] = n
            for i in range(np.uint64(pixel * channels), np.uint64((pixel + 1) * channels)):
                value = row[i]
                neurons[n], values[n] = i, value  # written always and kept if non-zero, which needs no branch
                n += np.uint64(value != 0)
        starts[r, n_pixels] = n


@njit(nogil=True, cache=True)
def _gather(
    x: Array,
    drive: Array,
    blocks: Array,
    runs: Array,
    scale: float,
    burst: int,
    starts: Array,
    neurons: Array,
    values: Array,
    total: Array,
) -> None:
    n_blocks, n_weight_rows, lanes = blocks.shape
    n_vectors, channels = lanes * values.itemsize // VECTOR_BYTES, drive.shape[1] // len(runs)
    for first_row in range(0, len(x), len(starts)):
        rows = x[first_row : first_row + len(starts)]
        _list_events(rows, starts, neurons, values)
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
                            if n_vectors == 8:
                                _add_8(total, blocks, offset, neurons, values, start, stop)
                            elif n_vectors == 4:
                                _add_4(total, blocks, offset, neurons, values, start, stop)
                            elif n_vectors == 2:
                                _add_2(total, blocks, offset, neurons, values, start, stop)
                            else:
                                _add_1(total, blocks, offset, neurons, values, start, stop)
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
