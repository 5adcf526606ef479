"""Change a network into one that stock Lava runs, before fine-tuning makes up for the change.

The quantiser already rewrites all that has an exact form on Lava. What is left here has none, so each change alters
what the network computes. Lava's own list of obstacles says which populations need one.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spikerig.models.architectures.tunable import grid, kinds
from spikerig.models.chips import SYNAPSE_DELAY_MAX
from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import OneToOne
from spikerig.models.passes import cut, retime
from spikerig.support.errors import UnsupportedError
from spikerig.targets.lava import plan as lava_plan
from spikerig.targets.lava.kinds import map_neurons
from spikerig.targets.lava.refractory import without_refractory_periods


class Changed(NamedTuple):
    """A float network, and a sentence for each change that was made to it."""

    floats: Network
    changes: list[str]


def lava_obstacles(chip: Network) -> list[str]:
    """List what keeps stock Lava from running an integer network."""
    return lava_plan.obstacles(without_refractory_periods(chip))


def in_lava_form(floats: Network, bits: int, n_steps: int | None) -> Changed:
    """Make one change after another, until Lava runs the network on its grid. If it never does, change nothing.

    `bits` and `n_steps` are as for `plan_grid`.
    """
    result = Changed(floats, [])
    while True:
        plan = grid.plan_grid(result.floats, bits, n_steps)
        chip = grid.to_integers(plan, bits)
        if not lava_obstacles(chip):
            return result
        # The plan's network is the one to change, since the quantiser may have folded filters into it.
        step = _with_other_neurons(plan.floats, without_refractory_periods(chip))
        if not step.changes:
            step = _with_slower_cycles(plan.floats)
        if not step.changes:
            step = _with_shorter_delays(plan.floats)
        if not step.changes:
            return Changed(floats, [])
        result = Changed(step.floats, result.changes + step.changes)


def _with_other_neurons(net: Network, chip: Network) -> Changed:
    """Make one change to each population of `net` that Lava lacks, as the integer network `chip` has it."""
    changes = []
    for name in list(net.neurons):
        if not map_neurons(chip, name).obstacles(on_chip=False):
            continue
        if changed := _without_adaptation(net, name) or _with_simpler_neurons(net, name):
            net = changed.floats
            changes += changed.changes
    return Changed(net, changes)


def _without_adaptation(net: Network, name: str) -> Changed | None:
    """Remove the population `name` if it emits values, and only joins some neurons one to one to themselves."""
    outgoing = [projection for projection in net.projections if projection.source == name]
    loop = [*net.incoming[name], *outgoing]
    neighbours = {end for projection in loop for end in (projection.source, projection.target)} - {name}
    is_loop = bool(outgoing) and len(neighbours) == 1 and all(isinstance(each, OneToOne) for each in loop)
    if not is_loop or not net.incoming[name] or net[name].emits_spikes or name == net.output:
        return None
    populations = {other: population for other, population in net.populations.items() if other != name}
    projections = [projection for projection in net.projections if projection not in loop]
    change = f"'{neighbours.pop()}' no longer adapts: '{name}' was removed."
    return Changed(replace(net, populations=populations, projections=projections), [change])


def _with_simpler_neurons(net: Network, name: str) -> Changed | None:
    neurons = net.neurons[name]
    simpler = kinds.KINDS[type(neurons)].simpler(neurons)
    if simpler is None:
        return None
    projections = [
        replace(each, weight=each.weight * simpler.drive_factor) if each.target == name else each
        for each in net.projections
    ]
    changed = replace(net, populations={**net.populations, name: simpler.neurons}, projections=projections)
    return Changed(changed, [f"'{name}' {simpler.change}."])


def _with_slower_cycles(net: Network) -> Changed:
    """On Lava every projection takes a step. Give that step to those in a cycle that has too little delay to share."""
    too_quick = []
    for component in filter(net.is_recurrent, net.components):
        try:
            retime(cut(net, component))
        except UnsupportedError:
            within = [each for name in component for each in net.incoming[name] if each.source in component]
            too_quick += [projection for projection in within if not projection.delay]
    projections = [replace(each, delay=1) if each in too_quick else each for each in net.projections]
    changes = [f"{projection} takes a step longer, since it is in a cycle." for projection in too_quick]
    return Changed(replace(net, projections=projections), changes)


def _with_shorter_delays(net: Network) -> Changed:
    """Cut each delay to the longest that the chip has."""
    timing = retime(net)
    projections = []
    changes = []
    for projection in net.projections:
        added_by_lava = lava_plan.synapse_delay(timing, projection) - projection.delay
        most = SYNAPSE_DELAY_MAX - added_by_lava
        if 0 < most < projection.longest_delay:
            changes.append(f"The delays of {projection} end at {most} steps, and not at {projection.longest_delay}.")
            if isinstance(projection, Delayed):
                projection = replace(projection, delay=0, delays=np.minimum(projection.delay + projection.delays, most))
            else:
                projection = replace(projection, delay=most)
        projections.append(projection)
    return Changed(replace(net, projections=projections), changes)
