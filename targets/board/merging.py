"""Merge the populations of a recurrent layer into one, which the C runtime steps at less cost.

Loihi has one pair of decays for each population, so a trained layer is often split into several that all connect to
each other. The runtime takes parameters for each neuron, and one large matrix costs it less than many small ones.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Conv, Projection
from spikerig.models.neurons import Neuron, Population
from spikerig.support.arrays import Array, per_neuron


class Place(NamedTuple):
    """Where a population's neurons are after merging: in the population `name`, from number `start` on."""

    name: str
    start: int = 0


def merge_layers(net: Network) -> tuple[Network, dict[str, Place]]:
    """Return a network that gives the same spikes as `net`, and the place in it of each population of `net`."""
    places = {name: Place(name) for name in net.populations}
    populations: dict[str, Population] = dict(net.populations)
    merged: set[str] = set()
    for cycle in net.components:
        if _is_one_layer(net, cycle):
            start = 0
            for name in cycle:
                places[name] = Place(cycle[0], start)
                start += populations.pop(name).size
            populations[cycle[0]] = _joined([net.neurons[name] for name in cycle])
            merged.update(cycle)
    if not merged:
        return net, places

    projections = [each for each in net.projections if merged.isdisjoint((each.source, each.target))]
    blocks = defaultdict[tuple[str, str, int, int], list[Projection]](list)
    n_earlier = defaultdict[tuple[str, str, int], int](int)
    for each in net.projections:
        if not merged.isdisjoint((each.source, each.target)):
            # Two projections between one pair of populations may join the same neurons, so they stay apart.
            rank = n_earlier[each.source, each.target, each.exponent]
            n_earlier[each.source, each.target, each.exponent] += 1
            blocks[places[each.source].name, places[each.target].name, each.exponent, rank].append(each)
    projections += [_joined_projection(net, parts, places) for parts in blocks.values()]
    return replace(net, populations=populations, projections=projections), places


def _is_one_layer(net: Network, cycle: Sequence[str]) -> bool:
    """Tell whether the populations in `cycle` are alike, and each reaches every one of them with a delay."""
    if len(cycle) < 2 or net.output in cycle or not set(cycle) <= net.spiking.keys():
        return False
    touching = [each for each in net.projections if each.source in cycle or each.target in cycle]
    inner = [each for each in touching if each.source in cycle and each.target in cycle]
    is_all_to_all = len({(each.source, each.target) for each in inner}) == len(cycle) ** 2
    return (
        is_all_to_all
        and all(each.delay > 0 for each in inner)
        and not any(isinstance(each, Conv) for each in touching)
        and len({_settings(net.neurons[name]) for name in cycle}) == 1
    )


def _settings(neurons: Neuron) -> tuple[Any, ...]:
    """Return the kind, and the fields that hold for a whole population and take part in its dynamics."""
    ignored = {"shape", "gain", *neurons.parameters}
    return type(neurons), *(getattr(neurons, field.name) for field in fields(neurons) if field.name not in ignored)


def _joined(members: Sequence[Neuron]) -> Neuron:
    parameters: dict[str, Any] = {
        key: np.concatenate([per_neuron(member.parameters[key], member.shape) for member in members])
        for key in members[0].parameters
    }
    return replace(members[0], shape=(sum(member.size for member in members),), **parameters)


def _joined_projection(net: Network, projections: Sequence[Projection], places: dict[str, Place]) -> Delayed:
    """Return one projection with all the synapses of `projections`, whose ends are now the same two populations."""
    synapses: list[Array] = []
    for projection in projections:
        source = places[projection.source]
        target = places[projection.target]
        for part in projection.by_delay():
            post, pre, weight = sparse.find(part.matrix(net[part.source].shape, net[part.target].shape))
            synapses.append(np.stack([weight, pre + source.start, post + target.start, np.full(len(pre), part.delay)]))
    weight, pre, post, delays = np.hstack(synapses)
    quickest = min(projection.delay for projection in projections)
    exponent = projections[0].exponent
    return Delayed(
        source.name,
        target.name,
        weight,
        pre=pre,
        post=post,
        delays=delays - quickest,
        delay=quickest,
        exponent=exponent,
    )
