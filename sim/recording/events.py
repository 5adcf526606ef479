"""Spikes as *events*, and the packed form in which a long run keeps them.

An array of spikes has a byte for each neuron and step, and in a long run nearly all of them are zero. So the run is
packed a *piece* at a time. A piece is some whole samples, or some steps of one sample. It lists its spikes if they are
few, and otherwise has a bit for each neuron and step. Either way, it takes at most an eighth of the array's memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from spikerig.support.arrays import Array, Shape, check_free_memory

LEAST_SAVING = 8  # packed spikes are at least this many times smaller than their array
POSITION_DTYPE = np.uint32
_BYTES_PER_EVENT = 32  # its three numbers, and its position while they are worked out


class Events(NamedTuple):
    """A population's spikes, as three arrays with one number for each spike. They are sorted in this order of keys.

    Attributes:
        samples: The sample in which it was fired.
        steps: Its step, counted from 0.
        neurons: The neuron that fired it. A population of several axes is numbered in C order.
    """

    samples: Array
    steps: Array
    neurons: Array

    @classmethod
    def at(cls, positions: Array, shape: Shape) -> Events:
        """Return the events at some `positions`, counted in C order, in an array of (samples, steps, *shape)."""
        n_samples, n_steps, *population_shape = shape
        return cls(*np.unravel_index(positions, (n_samples, n_steps, math.prod(population_shape))))


class ListedPiece(NamedTuple):
    """A piece of (samples, steps, neurons) with few spikes, whose `positions` in it are counted in C order."""

    shape: Shape
    positions: Array

    @property
    def n_spikes(self) -> int:
        """The number of its spikes."""
        return len(self.positions)

    def write_into(self, zeros: Array) -> None:
        """Mark the spikes in a flat array of `zeros`."""
        zeros[self.positions] = 1

    def counts(self) -> Array:
        """Count the spikes, as (samples, neurons)."""
        n_samples, _, size = self.shape
        samples, _, neurons = Events.at(self.positions, self.shape)
        return np.bincount(samples * size + neurons, minlength=n_samples * size).reshape(n_samples, size)


class BitPiece(NamedTuple):
    """A piece of (samples, steps, neurons) with many spikes. It has the `bits` that `np.packbits` makes of them."""

    shape: Shape
    bits: Array

    @property
    def n_spikes(self) -> int:
        """The number of its spikes."""
        return int(np.bitwise_count(self.bits).sum())

    @property
    def positions(self) -> Array:
        """Where its spikes are, counted in C order."""
        return np.flatnonzero(self._unpacked().view(bool))

    def write_into(self, zeros: Array) -> None:
        """Mark the spikes in a flat array of `zeros`."""
        zeros[:] = self._unpacked()

    def counts(self) -> Array:
        """Count the spikes, as (samples, neurons)."""
        return np.asarray(self._unpacked().reshape(self.shape).sum(axis=1, dtype=np.int64))

    def _unpacked(self) -> Array:
        return np.unpackbits(self.bits, count=math.prod(self.shape))


class PackedSpikes:
    """The spikes of an array whose `shape` is (samples, steps, *shape). It is complete once its pieces cover that."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self._pieces: dict[int, ListedPiece | BitPiece] = {}  # by the position in the array at which each starts

    def __repr__(self) -> str:
        return f"<{self.n_spikes:,} packed spikes of shape {self.shape}>"

    @property
    def n_spikes(self) -> int:
        """The number of spikes in all samples."""
        return sum(piece.n_spikes for piece in self._pieces.values())

    def add(self, first_sample: int, first_step: int, piece: ListedPiece | BitPiece) -> None:
        """Keep a piece. Pieces may come in any order, and from several threads."""
        _, n_steps, *population_shape = self.shape
        start = (first_sample * n_steps + first_step) * math.prod(population_shape)
        self._pieces[start] = piece

    def array(self) -> Array:
        """Return a new array of the spikes, with a byte for each neuron and step."""
        n_bytes = math.prod(self.shape)
        check_free_memory(n_bytes, "The array of these spikes", "use the recording's events() or counts() instead")
        spikes = np.zeros(self.shape, np.uint8)
        flat = spikes.reshape(-1)
        for start, piece in self._pieces.items():
            piece.write_into(flat[start : start + math.prod(piece.shape)])
        return spikes

    def events(self) -> Events:
        """List the spikes."""
        check_free_memory(self.n_spikes * _BYTES_PER_EVENT, "Listing these spikes", "use the recording's counts()")
        positions = [start + piece.positions.astype(np.int64) for start, piece in sorted(self._pieces.items())]
        return Events.at(np.concatenate(positions), self.shape)

    def positions_in(self, wanted: range) -> Iterator[Array]:
        """Yield the positions of the spikes that lie in a `wanted` stretch of the array, a piece at a time."""
        for start, piece in sorted(self._pieces.items()):
            if start < wanted.stop and wanted.start < start + math.prod(piece.shape):
                positions = start + piece.positions.astype(np.int64)
                yield positions[(positions >= wanted.start) & (positions < wanted.stop)]

    def counts(self) -> Array:
        """Count each neuron's spikes, as (samples, *shape)."""
        n_samples, n_steps, *population_shape = self.shape
        size = math.prod(population_shape)
        counts = np.zeros((n_samples, size), np.int64)
        for start, piece in self._pieces.items():
            first_sample = start // (n_steps * size)
            counts[first_sample : first_sample + piece.shape[0]] += piece.counts()
        return counts.reshape(n_samples, *population_shape)

    def save(self, target: IO[bytes]) -> None:
        """Write the array as an `.npy` file, with only one piece of it in memory at a time."""
        np.lib.format.write_array_header_1_0(target, {"descr": "|u1", "fortran_order": False, "shape": self.shape})
        for _, piece in sorted(self._pieces.items()):
            spikes = np.zeros(math.prod(piece.shape), np.uint8)
            piece.write_into(spikes)
            target.write(spikes.data)
