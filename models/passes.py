"""Rewrites of a network that every backend shares: retiming it, and cutting parts out of it.

A *port* is an input population. In a part that has been cut out, ports stand for the populations that fed the part.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.ir.plasticity import STDP
from spikerig.models.ir.projections import Projection, Sparse
from spikerig.models.neurons import Input, Population
from spikerig.support.arrays import Array, per_neuron
from spikerig.support.errors import UnsupportedError
from spikerig.support.text import counted

AnyPopulation = TypeVar("AnyPopulation", bound=Population)

UNBOUNDED = 1e300  # the range of a port that stands for a float population, whose values have no proven bound


@dataclass(frozen=True)
class Timing:
    """A schedule on which step t of a population happens at step `start[name] + t` of the backend."""

    start: dict[str, int]

    def latency(self, projection: Projection) -> int:
        """Return the number of the backend's steps that a projection takes."""
        return projection.delay + self.start[projection.target] - self.start[projection.source]


def retime(net: Network, least: int = 1) -> Timing:
    """Schedule `net` for a backend on which every projection takes at least `least` steps.

    Each population starts as early as it can. For example, with `least` 1 and no delays, the populations of the chain
    a -> b -> c start at 0, 1 and 2.

    This is the Bellman-Ford search for longest paths. If a start still moves after as many rounds as there are
    populations, some cycle has too little delay, and the network is refused.
    """
    start = dict.fromkeys(net.populations, 0)
    moved: list[str] = []
    for _ in range(len(start) + 1):
        moved = []
        for name in net.populations:
            for projection in net.incoming[name]:
                earliest = start[projection.source] + least - projection.delay
                if earliest > start[name]:
                    start[name] = earliest
                    moved.append(name)
        if not moved:
            return Timing(start)
    cycle = next(component for component in net.components if moved[0] in component)
    raise UnsupportedError(
        f"each projection takes {counted(least, 'step')}, "
        f"and a cycle through {', '.join(cycle)} has less delay than that"
    )


def split_delays(net: Network) -> Network:
    """Return the same network with one delay in each projection, for a backend that has no delay for each synapse."""
    parts = [part for projection in net.projections for part in projection.by_delay()]
    return net if parts == list(net.projections) else replace(net, projections=parts)


def cut(net: Network, keep: Collection[str]) -> Network:
    """Return the populations named in `keep` as a network. Each population that drives them becomes an input."""
    neurons = {name: population for name, population in net.neurons.items() if name in keep}
    projections = [projection for name in neurons for projection in net.incoming[name]]
    from_outside = [projection for projection in projections if projection.source not in neurons]
    ports: dict[str, Population] = {name: _as_input(net, name) for name in _sources(net, from_outside)}
    output = net.output if net.output in neurons else list(neurons)[-1]
    return Network(ports | neurons, projections, output, integer=net.integer)


def isolate(net: Network, name: str, neurons: Array | None = None) -> tuple[Network, dict[str, str]]:
    """Cut the population `name` out of `net`, so that it can run alone. Even its own feedback becomes an input.

    `neurons`, if given, are the numbers of the only neurons to keep, in rising order.

    Returns:
        The small network and, for each of its inputs, the population of `net` whose activity drives it.
    """
    population = net.neurons[name]
    projections = list(net.incoming[name])
    if neurons is not None:
        population = select_neurons(population, neurons)
        parts = [part for projection in projections for part in projection.by_delay()]
        projections = [_onto(net, part, neurons) for part in parts]

    def port_of(source: str) -> str:
        return f"{name}.feedback" if source == name else source

    drivers = {port_of(source): source for source in _sources(net, projections)}
    ports = {port: _as_input(net, source) for port, source in drivers.items()}
    projections = [replace(each, source=port_of(name)) if each.source == name else each for each in projections]
    return Network({**ports, name: population}, projections, name, integer=net.integer), drivers


def select_neurons(population: AnyPopulation, neurons: Array) -> AnyPopulation:
    """Return a population of only the given neurons. `neurons` holds their numbers, in the new population's shape."""
    parameters: dict[str, Any] = {}
    for name, values in population.parameters.items():
        parameters[name] = per_neuron(values, population.shape)[neurons]
    return replace(population, shape=neurons.shape, **parameters)


def stages(net: Network, max_projections: int, max_synapses: int) -> Iterator[Network]:
    """Cut a network into parts that can run one after another, each within both limits where possible.

    A cycle is never split, and neither are the projections into one population.
    """
    keep: list[str] = []
    n_projections = 0
    n_synapses = 0
    for component in net.components:
        if component[0] in net.inputs:
            continue
        incoming = [projection for name in component for projection in net.incoming[name]]
        more_synapses = sum(net.n_synapses(projection) for projection in incoming)
        is_full = n_projections + len(incoming) > max_projections or n_synapses + more_synapses > max_synapses
        if keep and is_full:
            yield cut(net, keep)
            keep = []
            n_projections = 0
            n_synapses = 0
        keep += component
        n_projections += len(incoming)
        n_synapses += more_synapses
    yield cut(net, keep)


def _onto(net: Network, projection: Projection, neurons: Array) -> Sparse:
    """Keep the synapses that end at `neurons`, which are in rising order."""
    if isinstance(projection, STDP):
        kept = np.isin(projection.post, neurons)
        post = np.searchsorted(neurons, projection.post[kept])
        return replace(projection, weight=projection.weight[kept], pre=projection.pre[kept], post=post)
    source = projection.source
    target = projection.target
    rows = projection.matrix(net[source].shape, net[target].shape)[neurons]
    return Sparse.from_matrix(source, target, rows, delay=projection.delay, exponent=projection.exponent)


def _sources(net: Network, projections: list[Projection]) -> list[str]:
    """List the projections' sources. A part that nothing drives keeps one input, which sets its samples and steps."""
    return [projection.source for projection in projections] or [next(iter(net.inputs))]


def _as_input(net: Network, name: str) -> Input:
    """Return a port that takes whatever the population `name` can emit."""
    if net[name].emits_spikes:
        return Input(net[name].shape)
    low, high = net.ranges[name] if net.integer else (-UNBOUNDED, UNBOUNDED)
    return Input(net[name].shape, kind="values", low=low, high=high)
