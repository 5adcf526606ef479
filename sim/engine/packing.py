"""Pack the spikes of a long run as they come. `sim/recording/events.py` describes the packed form.

The kernels record each *span* of steps into an array, whichever path they take. That one array is packed, cleared and
used again for the next span, so the system never has to supply the memory for a whole run.
"""

from __future__ import annotations

import math

import numpy as np

from spikerig.sim.engine.masks import MASK_WIDTH, lowest_bit, nonzero_mask, without_lowest_bit
from spikerig.sim.recording.events import LEAST_SAVING, POSITION_DTYPE, BitPiece, ListedPiece, PackedSpikes
from spikerig.support.arrays import Array
from spikerig.support.jit import kernel

_TOO_MANY = -1


class Packer:
    """Packs what one population fires in some `samples` into `packed`, at most `span` steps at a time."""

    def __init__(self, packed: PackedSpikes, samples: slice, span: int) -> None:
        self._packed = packed
        self._first_sample = samples.start
        _, self._n_steps, *population_shape = packed.shape
        self._spikes = np.zeros((samples.stop - samples.start, span, *population_shape), np.uint8)

    def zeros(self, steps: slice) -> Array:
        """Return the zeros in which to record the span of these `steps`."""
        return self._spikes[:, : steps.stop - steps.start]

    def pack(self, steps: slice) -> None:
        """Pack what has been recorded in the span of these `steps`, and clear it."""
        spikes = self.zeros(steps)
        if steps == slice(0, self._n_steps):
            self._packed.add(self._first_sample, 0, _take_piece(spikes))
            return
        for i in range(len(spikes)):  # a piece that lacks some steps has only one sample
            self._packed.add(self._first_sample + i, steps.start, _take_piece(spikes[i : i + 1]))


def _take_piece(spikes: Array) -> ListedPiece | BitPiece:
    """Return contiguous `spikes` of (samples, steps, *shape) in the smaller of the two forms, and clear them."""
    n_samples, n_steps, *population_shape = spikes.shape
    shape = (n_samples, n_steps, math.prod(population_shape))
    flat = spikes.reshape(-1)
    most_listed = len(flat) // (LEAST_SAVING * np.dtype(POSITION_DTYPE).itemsize)
    positions = np.empty(most_listed + MASK_WIDTH, POSITION_DTYPE)

    n_spikes = _list_spikes(flat, positions, most_listed)
    if n_spikes == _TOO_MANY:
        bits = np.packbits(flat)
        flat.fill(0)
        return BitPiece(shape, bits)
    listed = ListedPiece(shape, positions[:n_spikes].copy())
    flat[listed.positions] = 0
    return listed


@kernel(_nrt=False)
def _list_spikes(spikes: Array, positions: Array, most: int) -> int:
    """List the `positions` of the bytes of `spikes` that are not zero, and return their number, or _TOO_MANY.

    `positions` has room for MASK_WIDTH more than the `most` spikes.
    """
    n_spikes = 0
    stop_of_masks = len(spikes) - len(spikes) % MASK_WIDTH
    for first in range(0, stop_of_masks, MASK_WIDTH):
        mask = nonzero_mask(spikes, first)
        while mask:
            positions[n_spikes] = first + lowest_bit(mask)
            n_spikes += 1
            mask = without_lowest_bit(mask)
        if n_spikes > most:
            return _TOO_MANY
    for position in range(stop_of_masks, len(spikes)):
        if spikes[position]:
            positions[n_spikes] = position
            n_spikes += 1
    return _TOO_MANY if n_spikes > most else n_spikes
