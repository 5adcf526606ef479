"""Say whether a network fits on a chip: how many cores it needs, and what stands in its way. See `docs/fit.md`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from spikerig.models.chips import Chip
from spikerig.models.ir.network import Network
from spikerig.models.quantization import check_chip, quantize
from spikerig.support.errors import InputError
from spikerig.targets.lava import plan
from spikerig.targets.lava.kinds import map_neurons, unmapped
from spikerig.targets.lava.placement import Placement, place
from spikerig.targets.lava.refractory import membrane_of, without_refractory_periods


@dataclass(frozen=True)
class Fit:
    """A network on one kind of chip.

    Attributes:
        chip: The chip's name.
        fits: Whether nothing stands in the way, and one chip is enough.
        cores: The estimated number of cores.
        chips: The number of chips that it takes to provide those cores.
        layer: The population that exceeds a core's limit, or else the one that takes the most cores.
        limit: The resource of a core, such as "neurons", of which this population needs the largest share.
        obstacles: Why the chip cannot run the network, however many cores there are.
        placements: Where each population goes. There are none if the chip lacks a kind of neuron.
    """

    chip: str
    fits: bool
    cores: int
    chips: int
    layer: str
    limit: str
    obstacles: Sequence[str]
    placements: Sequence[Placement]


def fit(net: Network, chip: Chip) -> Fit:
    """Estimate how `net` fits on `chip`. A float network is judged by what `quantize` makes of it."""
    if unknown_kinds := unmapped(net):
        return Fit(
            chip=chip.name,
            fits=False,
            cores=0,
            chips=0,
            layer=next(iter(unknown_kinds)),
            limit="kinds of neuron",
            obstacles=list(unknown_kinds.values()),
            placements=[],
        )

    given_names = set(net.neurons)
    try:
        check_chip(net, chip.name)
        if not net.integer:
            net = quantize(net, chip.name)
        net = without_refractory_periods(net)
        obstacles = plan.obstacles(net, on_chip=True)
        if not chip.graded_spikes:  # they came with the programmable neurons of Loihi 2
            features = {name: map_neurons(net, name).loihi2_feature for name in net.neurons}
            obstacles += [f"'{name}' {feature}" for name, feature in features.items() if feature]
    except InputError as error:  # it has no integer form on this chip, but its cores are still worth an estimate
        obstacles = [str(error).rstrip(".")]

    placements = _with_gates_merged(place(net, chip), given_names)
    obstacles += [_describe_excess(placement) for placement in placements if placement.is_over_limit]
    n_cores = sum(placement.cores for placement in placements)
    n_chips = math.ceil(n_cores / chip.cores)
    worst = max(placements, key=lambda placement: (placement.is_over_limit, placement.cores))
    return Fit(
        chip=chip.name,
        fits=n_chips == 1 and not obstacles,
        cores=n_cores,
        chips=n_chips,
        layer=worst.population,
        limit=worst.limit,
        obstacles=obstacles,
        placements=placements,
    )


def _with_gates_merged(placements: Sequence[Placement], given_names: set[str]) -> list[Placement]:
    """Where a refractory population has become a membrane and a gate, report both under the population's name."""
    by_name = {placement.population: placement for placement in placements}
    for name in given_names:
        if membrane_of(name) in by_name.keys() - given_names:
            membrane = by_name.pop(membrane_of(name))
            by_name[name] = replace(membrane, population=name, cores=membrane.cores + by_name[name].cores)
    return list(by_name.values())


def _describe_excess(placement: Placement) -> str:
    return (
        f"one neuron of '{placement.population}' needs {placement.needed:,} {placement.limit}, "
        f"and a core has {placement.allowed:,}"
    )
