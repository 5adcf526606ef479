"""The kernels that list a source's events, and sum a row of weights for each. `gather.py` lays the weights out.

An *event* is a source neuron that is not zero in a *frame*, which is one step of one sample. A row of weights has a
*lane* for each output channel of one *block* of channels. An output pixel reads a few *runs* of adjacent source pixels,
and its sums are added to the *drive*, which is the target neurons' input.

A list of events is three arrays: `neurons` has each event's neuron, `values` has its value, and `starts` has each
pixel's first event and, last, the end of the list. Where `values` is None, each event counts as 1, and a neuron is
listed as many times as its value.
"""

from __future__ import annotations

import numpy as np
from numba import njit

from spikerig.sim.engine.simd import RUN_FIRST_PIXEL, RUN_STOP_PIXEL, SCAN_WIDTH, SET_BITS, append_nonzero, row_adder
from spikerig.sim.engine.structs import unsigned
from spikerig.support.arrays import Array
from spikerig.support.jit import kernel

ALL_EVENTS = 2**31  # more than any list has

_add_rows_of_16 = row_adder(16)
_add_rows_of_32 = row_adder(32)
_add_rows_of_64 = row_adder(64)
_add_rows_of_128 = row_adder(128)


@kernel(_nrt=False)
def gather_rows(
    activity: Array,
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
    """Add the effect of (frames, source size) `activity` to a (frames, target size) `drive`.

    `blocks`, `runs` and `scale` are those of a `Gather`. `burst` is as in `accumulate`, and `levels` as in
    `list_events`. The rest is scratch: room for the events of `len(starts)` frames, and for one row of sums.
    """
    lanes = len(total)
    row_bytes = blocks.shape[2] * blocks.itemsize
    n_pixels = len(runs)
    channels = drive.shape[1] // n_pixels
    frames_at_once = len(starts)
    for first_frame in range(0, len(activity), frames_at_once):
        frames = activity[first_frame : first_frame + frames_at_once]
        n_events = 0
        for frame in range(len(frames)):
            n_events = list_events(frames[frame], levels, starts[frame], neurons, values, n_events)
        # Each block serves all these frames while its weights are in the cache.
        for block in range(len(blocks)):
            lanes_in_use = min(lanes, channels - block * lanes)
            for frame in range(len(frames)):
                out = drive[first_frame + frame]
                for pixel in range(n_pixels):
                    accumulate(
                        total, blocks[block], row_bytes, runs[pixel], starts[frame], neurons, values, burst, scale
                    )
                    first = unsigned(pixel * channels + block * lanes)
                    for lane in range(unsigned(lanes_in_use)):
                        out[first + lane] += total[lane]


@njit(_nrt=False)
def list_events(
    activity: Array, levels: int, starts: Array, neurons: Array, values: Array | None, n_events: int
) -> int:
    """Append the events of one frame of `activity` to a list that has `n_events`, and return its new length.

    A neuron is listed once for each of the levels 0 to `levels - 1` that its magnitude exceeds. So with 3
    levels, a value of 2 is listed twice. With 1 level, every event is listed once.
    """
    n_pixels = len(starts) - 1
    channels = len(activity) // n_pixels
    for pixel in range(n_pixels):
        starts[pixel] = n_events
        stop = (pixel + 1) * channels
        level_start = n_events
        for level in range(levels):
            if level > 1 and n_events == level_start:  # no neuron exceeded the level before
                break
            level_start = n_events
            if channels == 2 * SCAN_WIDTH:  # such layers have the most pixels, and a loop would cost more than its work
                n_events = append_nonzero(activity, stop - 2 * SCAN_WIDTH, level, neurons, n_events, SET_BITS)
                n_events = append_nonzero(activity, stop - SCAN_WIDTH, level, neurons, n_events, SET_BITS)
                continue
            for first in range(stop - channels, stop - SCAN_WIDTH + 1, SCAN_WIDTH):
                n_events = append_nonzero(activity, first, level, neurons, n_events, SET_BITS)
            for neuron in range(stop - channels % SCAN_WIDTH, stop):
                neurons[n_events] = neuron  # branchless: the next write overwrites it, unless the count moves on
                n_events += 1 if abs(activity[neuron]) > level else 0
    starts[n_pixels] = n_events
    if values is not None:
        for event in range(unsigned(starts[0]), unsigned(n_events)):
            values[event] = activity[np.uint32(neurons[event])]
    return n_events


@njit(_nrt=False, forceinline=True)
def accumulate(
    total: Array,
    weights: Array,
    row_bytes: int,
    runs: Array,
    starts: Array,
    neurons: Array,
    values: Array | None,
    burst: int,
    scale: float,
) -> None:
    """Fill `total` with one output pixel's sums for one block of `weights`, times `scale`.

    The pixel's `runs` are in the order of their events. After each `burst` of events, the 16-bit sums may be full, so
    they are added to `total` and begun again.
    """
    first_event = 0
    if burst < ALL_EVENTS:
        room = burst
        for run in range(len(runs)):
            start = starts[runs[run, RUN_FIRST_PIXEL]]
            stop = starts[runs[run, RUN_STOP_PIXEL]]
            while stop - start > room:
                start += room
                _add_rows(total, weights, row_bytes, runs, starts, neurons, values, first_event, start, scale)
                first_event = start
                room = burst
            room -= stop - start
    _add_rows(total, weights, row_bytes, runs, starts, neurons, values, first_event, ALL_EVENTS, scale)


@njit(inline="always")
def _add_rows(
    total: Array,
    weights: Array,
    row_bytes: int,
    runs: Array,
    starts: Array,
    neurons: Array,
    values: Array | None,
    first_event: int,
    stop_event: int,
    scale: float,
) -> None:
    """A vector's width is fixed when it is compiled, so each width of row has its own adder."""
    if row_bytes == 128:
        _add_rows_of_128(total, weights, runs, len(runs), starts, neurons, values, first_event, stop_event, scale)
    elif row_bytes == 64:
        _add_rows_of_64(total, weights, runs, len(runs), starts, neurons, values, first_event, stop_event, scale)
    elif row_bytes == 32:
        _add_rows_of_32(total, weights, runs, len(runs), starts, neurons, values, first_event, stop_event, scale)
    else:
        _add_rows_of_16(total, weights, runs, len(runs), starts, neurons, values, first_event, stop_event, scale)
