"""Convolutions and dense layers, computed from events, so that their cost follows the spikes.

An *event* is a source neuron whose activity is not zero. The events of a step are listed pixel by pixel. Each output
pixel then *gathers* those in its receptive field: for each, it adds one row of weights, with a *lane* for each output
channel. A row must fit in the CPU's registers, so many channels are split into *blocks*.

A receptive field is a few *runs* of adjacent source pixels, whose events are adjacent in the list. A run is three
numbers: its first pixel, the pixel after its last, and the shift that turns an event's neuron into its row of weights.
A dense layer is a convolution with one pixel and one run.

A *frame* is one step of one sample. A *drive* is the weighted input that the target neurons get in a frame. A *tap* is
one position of a convolution's kernel.

This module lays the weights out, and `gather_kernel.py` does the work.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Conv, Dense, Projection
from spikerig.models.ir.ranges import drive_bounds
from spikerig.sim.engine import layout
from spikerig.sim.engine.gather_kernel import ALL_EVENTS, gather_rows
from spikerig.sim.engine.simd import SCAN_WIDTH, pack
from spikerig.support.arrays import Array, Shape, aligned

_INT16_MAX = 2**15 - 1
_FLOAT_BYTES = 8
_ROW_BYTES = (16, 32, 64, 128)  # the widths that the kernel has. The widest takes half of the registers of AVX2.
_WIDENED_ROW_BYTES = 64
_CACHED_WEIGHT_BYTES = 400_000  # what stays in the second-level cache
_EVENTS_AT_ONCE = 2**16  # keeps the lists of events in the second-level cache
# Adding a row twice costs less than multiplying it. So an event of value 3 is listed 3 times, provided that the
# largest value and the mean value of the events are within these limits.
MOST_REPEATS = 8
_MOST_MEAN_REPEATS = 1.7


def has_byte_weights(net: Network, projection: Projection) -> bool:
    """Tell whether a projection's weights are signed bytes, whose products with its source's activity fit 16 bits."""
    lowest = int(projection.weight.min())
    highest = int(projection.weight.max())
    if not net.integer or lowest < -128 or highest > 127:
        return False
    return max(-lowest, highest, 1) * net.ranges[projection.source].magnitude <= _INT16_MAX


def may_overflow(net: Network, projection: Projection) -> bool:
    """Tell whether some of a neuron's weighted events could add up to more than 16 bits hold."""
    bounds = drive_bounds(net[projection.target].shape, [projection], net.ranges)
    return any(np.abs(bound).max() > _INT16_MAX * 2**projection.exponent for bound in bounds)


class Gather:
    """A projection that is laid out for gathering. Calling it adds the effect of some activity to a drive.

    Attributes:
        runs: Each output pixel's runs, as (pixels, runs, 3).
        is_packed: Whether the weights are packed bytes, which are summed in 16 bits. Otherwise they are summed in
            float64, and held in float32 if that loses nothing, as with weights that torch has trained.
        lanes: The output channels of one block.
        blocks: The weights, as (blocks, rows, row).
        scale: Two to the power of the projection's exponent.
    """

    def __init__(self, net: Network, projection: Projection, weights: Array, runs: Array, source_channels: int) -> None:
        """Lay out `weights` of (output channels, rows). `of_conv` and `of_dense` work the arguments out."""
        self.runs = runs
        self.is_packed = has_byte_weights(net, projection)
        self.scale = np.int32(2**projection.exponent) if self.is_packed else 2.0**projection.exponent
        self._value_dtype = np.int16 if self.is_packed else np.float64
        self._source_channels = source_channels
        self._takes_spikes = net[projection.source].emits_spikes
        self._largest_weight = max(float(np.abs(weights).max()), 1)
        self._may_overflow = self.is_packed and may_overflow(net, projection)

        n_channels, n_rows = weights.shape
        weights = weights.astype(np.int16) if self.is_packed else _narrowest_floats(weights)
        self.lanes = _choose_lanes(n_channels, n_rows, weight_bytes=1 if self.is_packed else weights.itemsize)
        padded = np.pad(weights, [(0, -n_channels % self.lanes), (0, 0)])
        blocks = padded.reshape(-1, self.lanes, n_rows).transpose(0, 2, 1)
        if self.is_packed:
            blocks = pack(blocks)
        self.blocks = aligned(blocks.shape, blocks.dtype)  # so that no row straddles two cache lines
        self.blocks[...] = blocks

    @classmethod
    def of_conv(cls, net: Network, conv: Conv) -> Gather:
        """Lay out a convolution of `net` that has one group."""
        source_shape = net[conv.source].shape
        _, _, target_width = net[conv.target].shape
        lanes = _WIDENED_ROW_BYTES if net.integer else _WIDENED_ROW_BYTES // _FLOAT_BYTES
        widened = _widen(conv, target_width, lanes)
        weights = widened.weight.transpose(0, 2, 3, 1).reshape(len(widened.weight), -1)
        return cls(net, conv, weights, _list_runs(widened, source_shape), source_channels=source_shape[0])

    @classmethod
    def of_dense(cls, net: Network, dense: Dense) -> Gather:
        """Lay out a dense projection of `net`."""
        source = net[dense.source]
        weights = dense.weight[layout.order(net[dense.target].shape)][:, layout.order(source.shape)]
        the_only_pixel = np.array([[[0, 1, 0]]], np.int32)
        return cls(net, dense, weights, the_only_pixel, source_channels=source.size)

    def burst(self, largest_value: float) -> int:
        """Return how many events of up to `largest_value` can be summed before 16 bits might overflow."""
        if not self._may_overflow:
            return ALL_EVENTS
        return int(_INT16_MAX / (self._largest_weight * max(largest_value, 1)))

    def __call__(self, activity: Array, drive: Array) -> None:
        """Add the effect of (frames, source size) `activity` to a (frames, target size) `drive`."""
        n_frames, size = activity.shape
        frames_at_once = min(max(_EVENTS_AT_ONCE // size, 1), n_frames)
        largest_value = _largest_magnitude(activity) if self.is_packed and not self._takes_spikes else 1
        if self._takes_spikes or (self.is_packed and _suits_repeats(activity, largest_value)):
            levels = largest_value
            values = None
            burst = self.burst(1)
        else:
            levels = 1
            values = np.empty(frames_at_once * size, self._value_dtype)
            burst = self.burst(largest_value)
        starts = np.empty((frames_at_once, size // self._source_channels + 1), np.int32)
        neurons = np.empty(frames_at_once * size * levels + SCAN_WIDTH, np.int32)
        total = np.zeros(self.lanes, type(self.scale))
        gather_rows(activity, drive, self.blocks, self.runs, self.scale, burst, levels, starts, neurons, values, total)


def _narrowest_floats(weights: Array) -> Array:
    with np.errstate(over="ignore"):
        narrow = weights.astype(np.float32)
    return narrow if np.array_equal(narrow, weights) else weights.astype(np.float64)


def _largest_magnitude(activity: Array) -> int:
    largest = max(int(activity.max()), 1)
    if activity.dtype.kind == "i":
        return max(largest, -int(activity.min()))
    return largest


def _suits_repeats(activity: Array, largest_value: int) -> bool:
    """Tell whether the values are spikes or the sums of a few. The mean is taken from the last frame only."""
    if activity.dtype != np.uint8 or largest_value > MOST_REPEATS:
        return False
    return largest_value == 1 or bool(activity[-1].sum() < _MOST_MEAN_REPEATS * np.count_nonzero(activity[-1]))


def _choose_lanes(n_channels: int, n_rows: int, weight_bytes: int) -> int:
    """Return the lanes of the narrowest row that holds all channels or, failing that, of the widest row."""
    is_packed = weight_bytes == 1
    widest = _ROW_BYTES[-1]
    row_bytes = min((width for width in _ROW_BYTES if width >= n_channels * weight_bytes), default=widest)
    if is_packed and row_bytes == widest and n_rows * widest > _CACHED_WEIGHT_BYTES:
        row_bytes //= 2
    return row_bytes // weight_bytes


def _widen(conv: Conv, target_width: int, lanes: int) -> Conv:
    """Merge adjacent output pixels into one pixel with more channels, to fill `lanes`. The memory layout is the same.

    For example, with 16 channels and 64 lanes, 4 pixels become one of 64 channels. An event is then fetched once for
    all 4.
    """
    n_channels, _, _, kernel_width = conv.weight.shape
    row_stride, stride = conv.stride
    _, dilation = conv.dilation
    if kernel_width <= stride or dilation > 1:  # adjacent pixels share few events, or none
        return conv
    most_pixels = max(lanes // n_channels, 1)
    n_pixels = max(n for n in range(1, most_pixels + 1) if target_width % n == 0)
    shifted_kernels = []
    for pixel in range(n_pixels):
        margins = (pixel * stride, (n_pixels - 1 - pixel) * stride)
        shifted_kernels.append(np.pad(conv.weight, [(0, 0), (0, 0), (0, 0), margins]))
    return replace(conv, weight=np.concatenate(shifted_kernels), stride=(row_stride, stride * n_pixels))


def _list_runs(conv: Conv, source_shape: Shape) -> Array:
    """Return each output pixel's runs. One row of the kernel is one run, but a dilated kernel has one for each tap."""
    _, _, _, kernel_width = conv.weight.shape
    _, dilation = conv.dilation
    run_length = kernel_width if dilation == 1 else 1
    taps = conv.taps(source_shape)  # the source pixel that each tap reads, or -1 in the padding
    taps = taps.reshape(len(taps), -1, run_length)

    is_inside = taps >= 0
    n_skipped = is_inside.argmax(axis=2)
    first_pixel = np.take_along_axis(taps, n_skipped[..., None], axis=2)[..., 0]
    first_pixel = np.maximum(first_pixel, 0)  # a run that is wholly in the padding is empty
    stop_pixel = first_pixel + is_inside.sum(axis=2)
    first_tap = np.arange(taps.shape[1]) * run_length + n_skipped
    row_shift = (first_tap - first_pixel) * source_shape[0]
    return np.stack([first_pixel, stop_pixel, row_shift], axis=2).astype(np.int32)
