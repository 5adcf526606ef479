"""Lay out the projections that a group sends in bulk. `bulk_kernel.py` says what that means, and runs them.

A *group* is populations, its *members*, that run step by step together. A *strip* is the synapses of one projection
that end at some adjacent neurons.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Dense, Projection
from spikerig.sim.engine import layout
from spikerig.sim.engine.bulk_kernel import Bulk, Strip, StripKind
from spikerig.sim.engine.gather import Gather
from spikerig.sim.engine.structs import struct_array
from spikerig.support.arrays import Array, aligned

_ROW_KINDS = {"int16": StripKind.PACKED_ROWS, "float32": StripKind.FLOAT32_ROWS, "float64": StripKind.FLOAT64_ROWS}
_WEIGHT_MULTIPLE = 32  # weights of any type, after which a cache line begins


def lay_out(net: Network, waits: Mapping[Projection, int], parts: Mapping[str, slice]) -> Bulk:
    """Cut some projections of `net` into strips.

    Args:
        net: The network.
        waits: Each projection, which is dense or one to one, and the steps that it waits.
        parts: The numbers that each member's neurons have in the group.
    """
    members = list(parts)
    pieces: dict[str, list[Array]] = {dtype: [] for dtype in _ROW_KINDS}

    def store(weights: Array) -> int:
        """Keep a strip's weights with the others of their type, and return their offset."""
        earlier = pieces[weights.dtype.name]
        offset = sum(len(piece) for piece in earlier)
        earlier.append(np.pad(weights.ravel(), (0, -weights.size % _WEIGHT_MULTIPLE)))
        return offset

    strips = []
    for projection, wait in waits.items():
        target = net[projection.target]
        whole = Strip(
            kind=StripKind.ONE_TO_ONE,
            member=members.index(projection.source),
            first_source=parts[projection.source].start,
            first_target=parts[projection.target].start,
            n_targets=target.size,
            wait=wait,
            weights_offset=0,
        )
        if not isinstance(projection, Dense):
            weights = np.broadcast_to(projection.weight * 2.0**projection.exponent, target.shape)
            strips.append(whole._replace(weights_offset=store(layout.to_engine(weights, target.shape))))
            continue
        gather = Gather.of_dense(net, projection)
        for block, first in zip(gather.blocks, range(0, target.size, gather.lanes), strict=True):
            strip = whole._replace(
                kind=_ROW_KINDS[block.dtype.name],
                first_target=whole.first_target + first,
                n_targets=min(gather.lanes, target.size - first),
                weights_offset=store(block),
                row_bytes=block[0].nbytes,
                burst=gather.burst(1),
                scale=float(gather.scale),
            )
            strips.append(strip)

    table = struct_array(Strip, sorted(strips, key=lambda strip: strip.member))
    return Bulk(
        strips=table,
        first_strip=_first_strips(table, len(members)),
        packed_weights=_joined(pieces["int16"], np.int16),
        float32_weights=_joined(pieces["float32"], np.float32),
        float64_weights=_joined(pieces["float64"], np.float64),
    )


def restricted(bulk: Bulk, is_wanted: Array) -> Bulk:
    """Keep only the strips that reach a neuron of the group that `is_wanted`."""
    reaches = [is_wanted[strip["first_target"] :][: strip["n_targets"]].any() for strip in bulk.strips]
    strips = bulk.strips[np.array(reaches, bool)]
    return bulk._replace(strips=strips, first_strip=_first_strips(strips, len(bulk.first_strip) - 1))


def _first_strips(strips: Array, n_members: int) -> Array:
    return np.searchsorted(strips["member"], np.arange(n_members + 1))


def _joined(pieces: Sequence[Array], dtype: DTypeLike) -> Array:
    joined = aligned((sum(len(piece) for piece in pieces),), dtype)
    if pieces:
        np.concatenate(pieces, out=joined)
    return joined
