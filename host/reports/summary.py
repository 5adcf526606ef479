"""Describe a network layer by layer, for `spikerig inspect`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Projection
from spikerig.models.ir.ranges import drive_bounds
from spikerig.models.neurons.bounds import Range
from spikerig.support.arrays import Shape
from spikerig.support.errors import InputError

_UNBOUNDED = 1e12  # a float sum with no leak has no bound, and what stands in for one is far above this


@dataclass(frozen=True)
class Layer:
    """A population and the synapses into it.

    Attributes:
        name: The population's name.
        kind: The name of its kind, such as "LIF".
        shape: Its shape.
        neurons: Its size.
        synapses: The number of synapses that end in it.
        weights: Their least and greatest weight, if there are any.
        emits: Worst-case bounds on its output, over all inputs, if they can be derived.
        current: Worst-case bounds on its synaptic current, for neurons that have one.
        delays: The least and the greatest delay of the synapses into it, in steps, if there are any.
    """

    name: str
    kind: str
    shape: Shape
    neurons: int
    synapses: int
    weights: Range | None
    emits: Range | None
    current: Range | None
    delays: Range | None


def describe_layers(net: Network) -> list[Layer]:
    """Describe each population of `net`, in the order in which a step updates them."""
    ranges: Mapping[str, Range]
    try:
        ranges = net.ranges
    except InputError:  # there are no bounds if units that emit values, not spikes, form a feedback loop
        ranges = {}
    with_current = {name: neurons for name, neurons in net.neurons.items() if "current" in neurons.state_names}

    layers = []
    for name, kind, shape, n_neurons, n_synapses in net.layer_sizes:
        incoming = net.incoming[name]
        current = None
        if ranges and name in with_current:
            current = with_current[name].sum_range(drive_bounds(shape, incoming, ranges))
        layer = Layer(
            name=name,
            kind=kind,
            shape=shape,
            neurons=n_neurons,
            synapses=n_synapses,
            weights=_weight_range(incoming),
            emits=_if_bounded(ranges.get(name)),
            current=_if_bounded(current),
            delays=_delay_range(incoming),
        )
        layers.append(layer)
    return layers


def _if_bounded(bounds: Range | None) -> Range | None:
    return bounds if bounds is not None and bounds.magnitude < _UNBOUNDED else None


def _delay_range(projections: Sequence[Projection]) -> Range | None:
    if not projections:
        return None
    return Range(min(each.delay for each in projections), max(each.longest_delay for each in projections))


def _weight_range(projections: Sequence[Projection]) -> Range | None:
    weights = [projection.weight for projection in projections if projection.weight.size]
    if not weights:
        return None
    low = min(float(weight.min()) for weight in weights)
    high = max(float(weight.max()) for weight in weights)
    return Range(low, high)
