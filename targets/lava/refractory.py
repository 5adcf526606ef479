"""Rewrite a refractory period of one step, which Lava's fixed-point LIF lacks, into neurons that have none.

The *membrane* is the population without its refractory period. Each real spike kicks it so hard that it fires again in
the next step. That *false* spike resets it to zero, which is where a refractory neuron would be. A memoryless *gate*
keeps the population's name, and passes on only the real spikes:

    gate[t] = membrane[t] - gate[t - 1]

Projections read the right side of that, since to wait for the gate would cost a step that a cycle may not have.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from spikerig.models import chips
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import OneToOne, Projection
from spikerig.models.neurons import LIF
from spikerig.support.errors import InputError
from spikerig.targets.lava.kinds import map_neurons, unmapped

_GATE_EXPONENT = chips.WEIGHT_EXPONENT - 1  # a weight of 1 in Lava's units
_KICK_EXPONENT = _GATE_EXPONENT + 7  # with Lava's greatest weight exponent
_MANTISSA_MAX = 255


def membrane_of(name: str) -> str:
    """Return the name of the population that holds the voltage of `name`, if `name` is rewritten."""
    return f"{name}.membrane"


def without_refractory_periods(net: Network) -> Network:
    """Return a network with the same spikes. A refractory period that has no exact form stays, to be refused later."""
    if unmapped(net):
        return net
    learning = {end for projection in net.plastic.values() for end in (projection.source, projection.target)}
    candidates = {name: map_neurons(net, name).membrane for name in net.neurons if name not in learning}
    membranes = {name: membrane for name, membrane in candidates.items() if membrane}
    names = list(membranes)
    if not names or any(membrane_of(name) in net.populations for name in names):
        return net

    populations = dict(net.populations)
    projections = [part for projection in net.projections for part in _rewired(projection, names)]
    try:
        for name, membrane in membranes.items():
            populations[membrane_of(name)] = membrane.neurons
            populations[name] = LIF(net[name].shape, threshold=0, voltage_decay=0)
            projections += _rewired(OneToOne(name, name, exponent=_GATE_EXPONENT), names, into_gate=True)
            projections += [part for kick in _kicks(name, membrane.kick) for part in _rewired(kick, names)]
        return replace(net, populations=populations, projections=projections)
    except InputError:  # with the kicks and the doubled projections, a current could overflow
        return net


def _rewired(projection: Projection, names: list[str], into_gate: bool = False) -> list[Projection]:
    """Move the ends of `projection` that are among `names` to their membranes, and take off the false spikes."""
    if projection.target in names and not into_gate:
        projection = replace(projection, target=membrane_of(projection.target))
    if projection.source not in names:
        return [projection]
    all_spikes = replace(projection, source=membrane_of(projection.source))
    false_spikes = replace(projection, weight=-projection.weight.astype(np.int32), delay=projection.delay + 1)
    return [all_spikes, false_spikes]


def _kicks(name: str, needed: float) -> list[Projection]:
    """Return synapses by which each spike gives its own neuron an input above `needed`."""
    total = math.floor(needed / 2**_KICK_EXPONENT) + 1
    mantissas = [min(left, _MANTISSA_MAX) for left in range(total, 0, -_MANTISSA_MAX)]
    return [OneToOne(name, name, mantissa, delay=1, exponent=_KICK_EXPONENT) for mantissa in mantissas]
