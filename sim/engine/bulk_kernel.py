"""The kernel that sends a whole projection of a group at once, with vector instructions. `bulk.py` lays it out.

A *group* is populations, its *members*, that run step by step together. Most of its synapses are followed one by one.
Two kinds of projection are so regular that they are sent *in bulk* instead:

- A dense projection of spikes is *gathered*: each spike adds one row of weights to sums that stay in registers.
- A one-to-one projection of values, such as an adaptive neuron's, is the product of two vectors.

Both are cut into *strips* of adjacent target neurons. `structs.py` gives the kernels' coding conventions.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numba import njit

from spikerig.sim.engine.gather_kernel import ALL_EVENTS, accumulate
from spikerig.sim.engine.simd import RUN_ROW_SHIFT
from spikerig.sim.engine.structs import Index
from spikerig.support.arrays import Array

_MOST_LANES = 128  # the weights in the widest row


class StripKind(IntEnum):
    """What a strip's weights are, and so which array of `Bulk` holds them."""

    PACKED_ROWS = 0
    FLOAT32_ROWS = 1
    FLOAT64_ROWS = 2
    ONE_TO_ONE = 3  # in float64, with one weight for each target neuron


class Strip(NamedTuple):
    """The synapses of one projection that end at `n_targets` neurons, from `first_target` on."""

    kind: StripKind
    member: int  # the number of the member that sends
    first_source: Index  # the number of that member's first neuron
    first_target: Index
    n_targets: Index
    wait: int  # the steps that the sums wait in the ring of future drives
    weights_offset: Index
    # For rows, as in a `Gather`.
    row_bytes: int = 0
    burst: int = 0
    scale: float = 1.0


class Bulk(NamedTuple):
    """The projections that a group sends in bulk."""

    strips: Array  # a structured array of `Strip`, sorted by member
    first_strip: Array  # member k has the strips from first_strip[k] up to first_strip[k + 1]
    packed_weights: Array
    float32_weights: Array
    float64_weights: Array


class BulkScratch(NamedTuple):
    """Room for the arguments of `accumulate`, to which a member is an image of one pixel."""

    runs: Array
    starts: Array
    integer_sums: Array
    float_sums: Array

    @classmethod
    def allocate(cls) -> BulkScratch:
        """Return room for one thread."""
        return cls(
            runs=np.array([[0, 1, 0]], np.int32),
            starts=np.zeros(2, np.int32),
            integer_sums=np.empty(_MOST_LANES, np.int32),
            float_sums=np.empty(_MOST_LANES),
        )


@njit(_nrt=False, forceinline=True)
def send_strip(
    bulk: Bulk, strip: Strip, scratch: BulkScratch, active: Array, n_active: int, emitted: Array, drive: Array
) -> None:
    """Add what a strip delivers to `drive`, which has a number for each neuron of the group.

    Rows are added for the first `n_active` neurons in `active`. A one-to-one strip reads the values in `emitted`.
    """
    first = strip.first_target
    count = strip.n_targets
    offset = strip.weights_offset
    if strip.kind == StripKind.ONE_TO_ONE:
        first_source = strip.first_source
        for i in range(count):
            drive[first + i] += bulk.float64_weights[offset + i] * emitted[first_source + i]
        return

    runs, starts, integer_sums, float_sums = scratch
    runs[0, RUN_ROW_SHIFT] = -np.int64(strip.first_source)  # turns a neuron's number in the group into its row
    starts[1] = n_active
    if strip.kind == StripKind.PACKED_ROWS:
        packed = bulk.packed_weights[offset:]
        scale = np.int32(strip.scale)
        accumulate(integer_sums, packed, strip.row_bytes, runs, starts, active, None, strip.burst, scale)
        for i in range(count):
            drive[first + i] += integer_sums[i]
        return
    if strip.kind == StripKind.FLOAT32_ROWS:
        narrow = bulk.float32_weights[offset:]
        accumulate(float_sums, narrow, strip.row_bytes, runs, starts, active, None, ALL_EVENTS, strip.scale)
    else:
        wide = bulk.float64_weights[offset:]
        accumulate(float_sums, wide, strip.row_bytes, runs, starts, active, None, ALL_EVENTS, strip.scale)
    for i in range(count):
        drive[first + i] += float_sums[i]
