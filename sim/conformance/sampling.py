"""Cut a population down to a random subset of its neurons, without changing the kind of any projection.

A backend has separate code for each kind. So turning a convolution into a sparse matrix would leave the backend's code
for convolutions untested. A *port* is an input population.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Conv, Dense, OneToOne, Projection, Sparse
from spikerig.models.neurons import Population
from spikerig.models.passes import select_neurons
from spikerig.sim.signals import Signals
from spikerig.support.arrays import Array, Shape, per_neuron
from spikerig.support.errors import UnsupportedError

_FEWEST = 2  # rows of a matrix or channels of a group: with only one, a wrong order of them cannot show


def choose(net: Network, name: str, activity: Array, share: float, rng: np.random.Generator) -> Array:
    """Draw about a `share` of the population `name`, with a neuron that is active in `activity` if there is one.

    Return the neurons' numbers in rising order, as an array of the shape that the smaller population has.
    Behind a convolution they are whole channels, and equally many from each of its groups.
    """
    population = net[name]
    numbers = np.arange(population.size)
    is_active = np.asarray(activity.any(axis=(0, 1)))
    groups = [projection.groups for projection in net.incoming[name] if isinstance(projection, Conv)]
    if not groups:
        return _draw(numbers, is_active.ravel(), share, rng)
    is_channel_active = np.asarray(is_active.any(axis=(1, 2)))
    # All groups of a convolution must keep equally many channels. So cut the channels into blocks that lie within one
    # group of every convolution, and draw equally from each block. For 2 groups and 3 groups, that is 6 blocks.
    blocks = np.split(np.arange(population.shape[0]), math.lcm(*groups))
    channels = np.concatenate([_draw(block, is_channel_active[block], share, rng) for block in blocks])
    return np.asarray(numbers.reshape(population.shape)[channels])


def narrow(part: Network, signals: Signals, neurons: Array) -> tuple[Network, Signals]:
    """Keep only the chosen `neurons` of a population that `passes.isolate` cut out. Return it with its input."""
    name = part.output
    population = part.neurons[name]
    ports: dict[str, Population] = {}
    inputs = {}
    projections = []
    for projection in part.projections:
        source = projection.source
        if isinstance(projection, OneToOne):  # its source shrinks with its target
            port = f"{source}.sampled"
            ports[port] = select_neurons(part[source], neurons)
            inputs[port] = pick(signals[source], neurons)
        else:
            port = source
            ports[port] = part.inputs[source]
            inputs[port] = signals[source]
        projections.append(replace(_onto(projection, population.shape, neurons), source=port))
    if not projections:  # a network still needs a port, to set its number of samples and steps
        ports = dict(part.inputs)
        inputs = signals
    populations = {**ports, name: select_neurons(population, neurons)}
    return Network(populations, projections, name, integer=part.integer), inputs


def pick(activity: Array, neurons: Array) -> Array:
    """Take some neurons out of an array of (samples, steps, *shape)."""
    return np.take(activity.reshape(*activity.shape[:2], -1), neurons, axis=2)


def _draw(candidates: Array, is_active: Array, share: float, rng: np.random.Generator) -> Array:
    """Draw a `share` of the `candidates`, and return them in rising order."""
    order = rng.permutation(len(candidates))
    order = np.roll(order, -is_active[order].argmax())  # an active one comes first
    count = max(math.ceil(len(candidates) * share), _FEWEST)
    return np.sort(candidates[order[:count]])


def _onto(projection: Projection, shape: Shape, neurons: Array) -> Projection:
    """Keep the synapses that end at `neurons`, of a target of the given shape."""
    weight = np.asarray(projection.weight)
    numbers = neurons.ravel()
    match projection:
        case Conv():
            channels = neurons[:, 0, 0] // math.prod(shape[1:])
            return replace(projection, weight=weight[channels])
        case Dense():
            return replace(projection, weight=weight[numbers])
        case OneToOne() if weight.size == 1:
            return replace(projection, weight=weight.reshape(()))
        case OneToOne():
            return replace(projection, weight=per_neuron(weight, shape)[neurons])
        case Sparse():
            kept = np.isin(projection.post, numbers)
            post = np.searchsorted(numbers, projection.post[kept])
            synapses: dict[str, Any] = {"weight": weight[kept], "pre": projection.pre[kept], "post": post}
            if isinstance(projection, Delayed):
                synapses["delays"] = projection.delays[kept]
            return replace(projection, **synapses)
    raise UnsupportedError(f"{projection} is of the kind {type(projection).__name__}, which cannot be sampled.")
