"""Tell the weights that were learned from the *wiring*, which has a structural role and must not change.

A network does not say which is which, so the weights' pattern decides. `docs/fine-tuning.md` lists the rules.
"""

from __future__ import annotations

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Conv, OneToOne, Projection
from spikerig.support.arrays import Array

# A gate has few inputs, and its weights have few sizes.
_MOST_GATE_INPUTS = 8
_MOST_GATE_SIZES = 3
_MOST_ROUNDED_SIZES = 2**8


def learned_projections(net: Network) -> list[int]:
    """Return the positions of the projections that are not wiring, and that have an effect on the output."""
    reaches_output = _upstream_of_output(net)
    return [
        position
        for position, projection in enumerate(net.projections)
        if projection.target in reaches_output and not is_wiring(net, projection)
    ]


def is_wiring(net: Network, projection: Projection) -> bool:
    """Tell whether a projection is a join, a pool, a gate, an even inhibition, or a neuron's feedback to itself."""
    values = np.unique(projection.weight[projection.weight != 0])
    if isinstance(projection, OneToOne) or len(values) <= 1:
        return True
    is_synapse = (projection.weight != 0).astype(float)
    most_inputs = projection.sum_by_target(is_synapse, net[projection.target].shape).max()
    if most_inputs <= _MOST_GATE_INPUTS and len(np.unique(np.abs(values))) <= _MOST_GATE_SIZES:
        return True
    if projection.source != projection.target or isinstance(projection, Conv):
        return False
    return bool(np.count_nonzero(net.matrix(projection).diagonal()) == is_synapse.sum())


def absent_synapses(projection: Projection) -> Array:
    """Return a mask of the weights that must stay zero, as pruned ones do.

    Where a few sizes recur throughout, the weights have been rounded before. Their zeros are then ordinary weights.
    """
    is_zero = np.asarray(projection.weight == 0)
    sizes = np.abs(projection.weight[~is_zero])
    was_rounded = len(np.unique(sizes)) <= min(_MOST_ROUNDED_SIZES, 0.75 * len(sizes))
    return np.zeros_like(is_zero) if was_rounded else is_zero


def _upstream_of_output(net: Network) -> set[str]:
    """Return the output's name, and those of all the populations from which a path leads to it."""
    found = {net.output}
    waiting = [net.output]
    while waiting:
        sources = {projection.source for projection in net.incoming[waiting.pop()]}
        waiting += sources - found
        found |= sources
    return found
