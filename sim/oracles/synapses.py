"""List a projection synapse by synapse, which is how Brian2 and NEST take it.

Both have a delay for each synapse. So they check `Delayed` without `by_delay`, on which other backends rely.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Projection
from spikerig.support.arrays import Array


class SynapseList(NamedTuple):
    """Synapse k joins neuron `pre[k]` to neuron `post[k]`, with `weight[k]`, and takes `delay[k]` steps."""

    pre: Array
    post: Array
    weight: Array
    delay: Array


def list_synapses(net: Network, projection: Projection) -> SynapseList:
    """List the synapses of a static projection whose weight is not zero. The weights include the exponent."""
    if isinstance(projection, Delayed):
        kept = projection.weight != 0
        weight = projection.weight[kept] * 2.0**projection.exponent
        delay = projection.delay + projection.delays[kept]
        return SynapseList(projection.pre[kept], projection.post[kept], weight, delay)
    matrix = net.matrix(projection).tocoo()
    return SynapseList(matrix.col, matrix.row, matrix.data, np.full(matrix.nnz, projection.delay, np.int16))
