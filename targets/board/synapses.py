"""Pack a projection's weights for the C runtime, in the layouts that `runtime/spikerig_layout.h` describes.

The runtime has only weights of one byte, and one delay for all the synapses of a source neuron. So one projection may
become several.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from scipy import sparse

from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Conv, OneToOne, Projection
from spikerig.models.neurons import Population
from spikerig.support.arrays import Array, Shape, per_neuron

BLOCK = 8  # dense weights are stored for this many targets at a time
_BYTE_OFFSET = 128  # takes a signed byte to an unsigned one
_SPARSE_SYNAPSE_BYTES = 4


class Layout(IntEnum):
    """How a projection's weights are stored."""

    DENSE = 0
    SPARSE = 1
    ONE_TO_ONE = 2
    CONV = 3


class Packed(NamedTuple):
    """One projection of the runtime.

    Attributes:
        layout: How `weights` are stored.
        source: The name of the population that sends.
        delay: The number of steps that delivery takes.
        source_delays: If the source's neurons differ in their delays, what each adds to `delay`.
        scale: What multiplies each weight, modulo 2^32.
        weights: The weights, as bytes or as words.
        detail: What the layout needs besides: one number, or a table of words.
    """

    layout: Layout
    source: str
    delay: int
    source_delays: Array | None
    scale: int
    weights: Array
    detail: int | Array


def pack_projection(net: Network, projection: Projection) -> Iterator[Packed]:
    """Yield the runtime's projections that together do what `projection` does."""
    source = net[projection.source].shape
    target = net[projection.target].shape
    source_delays = _source_delays(projection, net[projection.source])
    for whole in projection.by_delay() if source_delays is None else [projection]:
        for weights, shift in _split_into_bytes(whole.weight):
            part = replace(whole, weight=weights)
            layout, stored, detail = _lay_out(part, source, target)
            scale = 2 ** (part.exponent + shift) % 2**32
            yield Packed(layout, part.source, part.delay, source_delays, scale, stored, detail)


def _source_delays(projection: Projection, source: Population) -> Array | None:
    """Return a byte of delay for each source neuron, if the synapses' delays differ only from one source to another."""
    if not (isinstance(projection, Delayed) and projection.delays.any() and source.emits_spikes):
        return None
    delays = np.zeros(source.size, np.uint8)
    delays[projection.pre] = projection.delays  # a delay that a byte cannot hold fails the comparison below
    return delays if (delays[projection.pre] == projection.delays).all() else None


def _split_into_bytes(weights: Array) -> Iterator[tuple[Array, int]]:
    """Yield signed bytes and their shifts, such that the shifted bytes add up to `weights`. Zeros yield nothing."""
    rest = weights.astype(np.int32)
    shift = 0
    while rest.any():
        lowest_byte = (rest + _BYTE_OFFSET) % 256 - _BYTE_OFFSET
        if lowest_byte.any():
            yield np.asarray(lowest_byte), shift
        rest = (rest - lowest_byte) >> 8
        shift += 8


def _lay_out(projection: Projection, source: Shape, target: Shape) -> tuple[Layout, Array, int | Array]:
    """Choose the layout, and return it with the stored weights and the detail. A matrix takes its smaller form."""
    if isinstance(projection, Conv):
        return Layout.CONV, _kernels(projection), _geometry(projection, source, target)
    if isinstance(projection, OneToOne):
        is_shared = np.ptp(projection.weight) == 0
        weights = projection.weight.flat[:1] if is_shared else per_neuron(projection.weight, target)
        return Layout.ONE_TO_ONE, weights.astype(np.int8), int(not is_shared)

    by_source = sparse.csr_array(projection.matrix(source, target).T, copy=True)
    by_source.eliminate_zeros()
    n_sources, n_targets = by_source.shape
    sparse_bytes = _SPARSE_SYNAPSE_BYTES * (by_source.nnz + n_sources + 1)
    if n_sources * whole_blocks(n_targets) <= sparse_bytes:
        return Layout.DENSE, _blocks(by_source.toarray()), 0
    synapses = by_source.indices.astype(np.uint32) << 8 | by_source.data.astype(np.uint8)
    return Layout.SPARSE, synapses, by_source.indptr.astype(np.uint32)


def whole_blocks(size: int) -> int:
    """Round a number of targets up to a multiple of `BLOCK`."""
    return size + -size % BLOCK


def _blocks(by_source: Array) -> Array:
    """Turn a matrix of (sources, targets) into unsigned bytes of (blocks, sources, targets in a block)."""
    n_sources, n_targets = by_source.shape
    padded = np.pad(by_source, [(0, 0), (0, whole_blocks(n_targets) - n_targets)])
    blocks: Array = padded.reshape(n_sources, -1, BLOCK).swapaxes(0, 1)
    return (blocks + _BYTE_OFFSET).astype(np.uint8)


def _kernels(conv: Conv) -> Array:
    """Order the weights as (source channel, kernel row, kernel column, target channel in the group)."""
    by_group = conv.weight.reshape(conv.groups, -1, *conv.weight.shape[1:])
    return np.moveaxis(by_group, 1, -1).astype(np.int8)


def _geometry(conv: Conv, source: Shape, target: Shape) -> Array:
    """Return the words of a `spikerig_conv`."""
    words = [source[0] // conv.groups, target[0] // conv.groups]
    for axis in (0, 1):
        lengths = [source[1 + axis], target[1 + axis], conv.weight.shape[2 + axis]]
        words += [*lengths, conv.stride[axis], conv.padding[axis], conv.dilation[axis]]
    return np.array(words, np.uint32)
