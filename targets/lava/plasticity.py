"""Turn a projection that learns by STDP into Lava's LearningDense process.

STDP is spike-timing-dependent plasticity. LearningDense holds a full matrix of weights, and a second matrix of *tags*,
which its learning rule can read. Here a synapse's tag holds the upper limit of its weight. Where the projection has
no synapse the tag is 0, so no weight grows there.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from spikerig.models import chips
from spikerig.models.ir.network import Network
from spikerig.models.ir.plasticity import STDP, ChipRate
from spikerig.models.passes import Timing
from spikerig.support.arrays import Array
from spikerig.targets.lava.layout import lava_order
from spikerig.targets.lava.synapses import WEIGHT_EXP_MAX

_MAX_MATRIX_ENTRIES = 2**22
_INPUT_SHIFT = chips.WEIGHT_EXPONENT - 1  # Lava's LIF shifts its synaptic sum left by this many bits


def obstacles(net: Network, projection: STDP, timing: Timing) -> list[str]:
    """List why Lava cannot learn `projection`, each as a phrase that follows the projection's name."""
    reasons = []
    if not net.integer:
        reasons.append("learns, which Lava does here by the chip's rule alone: quantise the network")
    if projection.delay > 1 or timing.latency(projection) > 1:
        reasons.append("learns and needs a delay, which Lava's learning connection lacks")
    if net.integer and not 0 <= _weight_exp(projection) <= WEIGHT_EXP_MAX:
        reasons.append("has weights that are not in Lava's units: quantise the network")
    if net[projection.source].size * net[projection.target].size > _MAX_MATRIX_ENTRIES:
        reasons.append(f"learns, which takes a full matrix, and the limit is {_MAX_MATRIX_ENTRIES:,} entries")
    return reasons


def process(net: Network, projection: STDP, start: int) -> dict[str, Any]:
    """Describe the Lava process for `projection`, whose target population takes its first step at Lava's `start`."""
    shape = (net[projection.target].size, net[projection.source].size)
    places = synapse_places(net, projection)
    weights = np.zeros(shape, np.int32)
    weights[places] = projection.weight
    tags = np.zeros(shape, np.int32)
    tags[places] = projection.limit
    args = {"weights": weights, "tag_1": tags, "weight_exp": _weight_exp(projection), "excitatory": projection.sign > 0}
    # A "late" variable is set at the given step of each sample. Setting the weights also restarts the rule's random
    # numbers, so every sample learns from the same beginning.
    late = {"vars": ["weights"], "step": start}
    return {"kind": "LearningDense", "args": args, "rule": _rule(projection), "late": late}


def synapse_places(net: Network, projection: STDP) -> tuple[Array, Array]:
    """Return the row and the column of each synapse of `projection` in Lava's matrix."""
    row_of_neuron = np.argsort(lava_order(net[projection.target].shape))
    column_of_neuron = np.argsort(lava_order(net[projection.source].shape))
    return row_of_neuron[projection.post], column_of_neuron[projection.pre]


def _weight_exp(projection: STDP) -> int:
    return projection.exponent - _INPUT_SHIFT


def _rule(projection: STDP) -> dict[str, Any]:
    """Return the arguments of Lava's learning rule, which takes the change of weight as a sum of products.

    In it, x0 and y0 are the source's and the target's spikes, x1 and y1 their traces, w the weight and t the tag.
    """
    potentiation = ChipRate.nearest(projection.rate)
    depression = ChipRate.nearest(projection.rate * projection.alpha)
    rise = f"{potentiation.mantissa} * 2^{potentiation.exponent} * y0 * x1"
    fall = f"{depression.mantissa} * 2^{depression.exponent} * x0 * y1"
    soft_bounds = f"{rise} * t - {rise} * w - {fall} * w"
    hard_bounds = f"{rise} * t - {fall} * t"
    return {
        "dw": soft_bounds if projection.mu else hard_bounds,
        "x1_impulse": potentiation.impulse,
        "y1_impulse": depression.impulse,
        "x1_tau": projection.tau,
        "y1_tau": projection.tau,
        "t_epoch": 1,
        "rng_seed": projection.seed,
    }
