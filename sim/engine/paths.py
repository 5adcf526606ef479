"""The one place where the engine chooses how to run a network, and says why. `plan.py` describes each path.

`choose_paths` decides in this order:

1. A small or sparse network runs as one *circuit*, step by step.
2. Otherwise, in a run whose steps fit in memory, the leading convolutions of an integer network run as one *stack*.
3. Each of the remaining populations runs in a *cycle*, as a *join*, or as a *layer*.

A stack runs in one compiled call. A join only adds up its sources, and a layer runs through all steps at once.

A circuit and a cycle are both *groups*, for which `_plan_group` chooses:

- which populations run as *filters*, that is, as further synaptic currents of the neurons that they feed;
- whether delayed spikes wait in a *ring* of each neuron's future input, or in a *queue* of lists of synapses;
- which projections are sent *in bulk*, with vector instructions, and not synapse by synapse;
- how many threads share one sample, as a *team*.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numba import config

from spikerig.models.ir.network import Network
from spikerig.models.ir.plasticity import STDP
from spikerig.models.ir.projections import Conv, Dense, OneToOne, Projection, Sparse
from spikerig.sim.engine import depthwise, dots, gather, layout, lookups, threads
from spikerig.sim.engine.neurons import BLOCK, KernelForm, kernel_forms
from spikerig.sim.engine.plan import (
    ALL_FAST_PATHS,
    FastPaths,
    Filter,
    GroupPlan,
    Operation,
    Path,
    PathChoice,
    Plan,
    Stage,
)

Forms: TypeAlias = Mapping[str, KernelForm]

# The engine cuts a long run into spans of at least this many steps.
LEAST_SPAN = 32
# A stack keeps no state from span to span, so a run that has one is never cut. It holds all steps of all its neurons.
_MOST_STACKED_NEURON_STEPS = 2**27
# A stack takes one sample at a time, so a dense layer that outgrows the cache would be read again for each.
_MOST_STACKED_DENSE_WEIGHTS = 2**17
_INT16_MAX = 2**15 - 1  # a stack holds its input in 16 bits

_TINY_NETWORK = 16  # neurons and inputs, too few to fill a vector layer by layer
_SMALL_RECURRENT_NETWORK = 64  # neurons and inputs
_SMALL_RING = 2**22  # neurons times steps of delay
_LEAST_BUNDLE = 8  # synapses of one source and delay, below which queueing them costs more than a ring
_LEAST_BULK = 16  # target neurons, below which vectors gain nothing
_LEAST_STACKED_LAYERS = 2

# A team's threads meet at every step, so a team pays only where a step takes long: with this many synapses for each
# neuron, or this many neurons. Elsewhere a team can lose a quarter of the speed.
_TEAM_SYNAPSES_PER_NEURON = 256
_TEAM_NEURONS = 100_000
_NEURONS_PER_THREAD = 1500

_STACK_REASONS = {
    Operation.GATHER: "It is a leading layer of an integer network, computed from its source's events.",
    Operation.DOT_PRODUCTS: "It is a leading convolution with so few channels that dot products beat events.",
    Operation.LOOKUPS: "It is a leading convolution with so few channels that it looks up the sums of its spikes.",
    Operation.DEPTHWISE: "It is a leading pool, or another convolution in which each channel sees only itself.",
    Operation.SUM: "It is driven by two layers of the stack, one to one.",
    Operation.JOIN: "It only adds up two layers of the stack.",
}


def describe_paths(
    net: Network, n_steps: int | None = None, voltages: bool = False, fast_paths: FastPaths = ALL_FAST_PATHS
) -> list[PathChoice]:
    """Say which path each population that is not an input would take on the engine, and why.

    Args:
        net: The network.
        n_steps: The length of the run. By default it is `net.steps` or, if the network has none, open-ended.
        voltages: Whether the run records voltages.
        fast_paths: The optional paths that may be chosen.

    Example:
        >>> for population, path, reason in describe_paths(net, n_steps=4):
        ...     print(f"{population}: {path}. {reason}")
    """
    return list(choose_paths(net, n_steps or net.steps, voltages, fast_paths).choices)


def choose_paths(
    net: Network, n_steps: int | None = None, voltages: bool = False, fast_paths: FastPaths = ALL_FAST_PATHS
) -> Plan:
    """Plan a run. The arguments are those of `describe_paths`, but an `n_steps` of None is always open-ended."""
    forms = kernel_forms(net)
    filters = _find_filters(net, forms) if fast_paths.filters else {}

    if reason := _reason_for_circuit(net, filters):
        circuit = _plan_group(net, forms, [*net.inputs, *net.neurons], filters, fast_paths)
        return Plan(_group_choices(net, circuit, Path.CIRCUIT, reason), circuit, stack={}, stages=[])

    possible_stack = _find_stack(net, forms, fast_paths)
    obstacle = obstacle_to_stack(net, n_steps, voltages)
    stack = {} if obstacle else possible_stack
    choices = [
        PathChoice(name, Path.STACK.value, _STACK_REASONS[operation])
        for name, operation in stack.items()
        if operation != Operation.INPUT
    ]

    stages = []
    inputs = net.inputs
    for names in net.components:
        name = names[0]  # a component without a cycle has only one
        if name in inputs or name in stack:
            continue
        if feedback := _own_feedback(net, forms, names):
            stages.append(Stage(Path.LAYER, names, feedback=feedback))
            reason = "Each neuron feeds only itself, a step later, so it runs through all steps at once."
            choices.append(PathChoice(name, Path.LAYER.value, reason))
            continue
        if net.is_recurrent(names):
            cycle = _plan_group(net, forms, names, filters, fast_paths)
            stages.append(Stage(Path.CYCLE, cycle.names, cycle))
            choices += _group_choices(net, cycle, Path.CYCLE, "It is part of a cycle, which must run step by step.")
            continue
        if _is_join(net, forms, name):
            path = Path.JOIN
            reason = "It only adds up its sources one to one, so it needs no update."
        else:
            path = Path.LAYER
            reason = "It is in no cycle, so it runs through all steps at once."
        if name in possible_stack:
            reason += f" It would be in the stack, but {obstacle}."
        stages.append(Stage(path, names))
        choices.append(PathChoice(name, path.value, reason))
    return Plan(choices, circuit=None, stack=stack, stages=stages)


def obstacle_to_stack(net: Network, n_steps: int | None, voltages: bool) -> str | None:
    """Say why a run can have no stack, or return None. No other choice depends on the run's settings."""
    if not net.integer:
        return "only integer networks have one"
    if voltages:
        return "a stack records no voltages"
    if n_steps is not None and n_steps <= LEAST_SPAN:
        return None
    n_neurons = sum(population.size for population in net.populations.values())
    most_steps = max(_MOST_STACKED_NEURON_STEPS // n_neurons, LEAST_SPAN)
    if n_steps is None or n_steps > most_steps:
        return f"that needs a run of at most {most_steps:,} steps"
    return None


def _own_feedback(net: Network, forms: Forms, component: Sequence[str]) -> list[Projection]:
    """Return a component's cycles if each only leads from a spiking neuron back to that neuron, in one step."""
    name = component[0]
    if len(component) > 1 or not forms[name].rule.fires:
        return []
    loops = [projection for projection in net.incoming[name] if projection.source == name]
    return loops if all(isinstance(loop, OneToOne) and loop.delay == 1 for loop in loops) else []


def _is_join(net: Network, forms: Forms, name: str) -> bool:
    return forms[name].is_plain_sum and all(isinstance(projection, OneToOne) for projection in net.incoming[name])


def _has_one_weight(projection: Projection) -> bool:
    return isinstance(projection, OneToOne) and projection.weight.size == 1


def _reason_for_circuit(net: Network, filters: Collection[str]) -> str | None:
    """Say why the whole network should run step by step, or return None if it should not."""
    for name, plastic in net.plastic.items():
        if not any(plastic.source in names and plastic.target in names for names in net.components):
            return f"The plastic synapses '{name}' are in no cycle, but must follow their targets step by step."

    size = sum(population.size for population in net.populations.values())
    has_cycle = any(net.is_recurrent(names) for names in net.components)
    if has_cycle and size <= _SMALL_RECURRENT_NETWORK:
        return f"The network is recurrent, and has only {size} neurons and inputs."

    sends_only_spikes = all(population.emits_spikes or name in filters for name, population in net.populations.items())
    if not net.projections or not sends_only_spikes:
        return None
    if size <= _TINY_NETWORK:
        return f"The network has only {size} neurons and inputs, too few to fill a vector layer by layer."

    is_sparse = all(isinstance(projection, Sparse | OneToOne) for projection in net.projections)
    longest_delay = max(projection.longest_delay for projection in net.projections)
    if is_sparse and (has_cycle or size * (1 + longest_delay) <= _SMALL_RING):
        return "The network is sparse and sends only spikes, so a synapse costs nothing until its source fires."
    return None


def _find_stack(net: Network, forms: Forms, fast_paths: FastPaths) -> dict[str, Operation]:
    """Return the one input and the layers after it that suit a stack, or nothing if there are too few."""
    if not net.integer or len(net.inputs) != 1 or net.plastic:
        return {}
    (port,) = net.inputs
    if net.ranges[port].magnitude > _INT16_MAX:
        return {}
    stack = {port: Operation.INPUT}
    for name in net.neurons:
        operation = _stack_operation(net, forms, name, stack, fast_paths)
        if operation is None:
            break
        stack[name] = operation
    n_layers = len(stack) - 1
    return stack if n_layers >= _LEAST_STACKED_LAYERS else {}


def _stack_operation(
    net: Network, forms: Forms, name: str, stack: Mapping[str, Operation], fast_paths: FastPaths
) -> Operation | None:
    """Return the operation with which a population can follow those in `stack`, or None if it cannot."""
    form = forms[name]
    incoming = net.incoming[name]
    if any(projection.longest_delay or projection.source not in stack for projection in incoming):
        return None
    if form.rule.emits_voltage or form.rule.resets_late or form.start_voltage.size > 1:
        return None
    reads_input = any(stack[projection.source] == Operation.INPUT for projection in incoming)
    if not (reads_input or all(layout.fits_a_byte(net, projection.source) for projection in incoming)):
        return None

    match incoming:
        case [Dense() as dense] if not reads_input:
            is_small = dense.weight.size <= _MOST_STACKED_DENSE_WEIGHTS
            return Operation.GATHER if is_small and gather.has_byte_weights(net, dense) else None
        case _ if not form.varies_only_by_channel:
            return None
        case [Conv(groups=1) as conv]:
            return _convolution_operation(net, conv, fast_paths)
        case [Conv() as conv] if depthwise.suits(conv) and not reads_input:
            return Operation.DEPTHWISE
        case [OneToOne(), OneToOne()] if all(_reads_bytes_in_place(net, each) for each in incoming):
            is_unweighted = all(each.weight.item() << each.exponent == 1 for each in incoming)
            is_join = is_unweighted and form.is_plain_sum and layout.fits_a_byte(net, name)
            return Operation.JOIN if is_join else Operation.SUM
    return None


def _convolution_operation(net: Network, conv: Conv, fast_paths: FastPaths) -> Operation | None:
    """Return the fastest operation that is exact for a convolution of one group in a stack, if there is one."""
    suits_dots = fast_paths.dot_products and dots.suits(net, conv)
    if suits_dots and dots.HAS_VNNI:
        return Operation.DOT_PRODUCTS
    if fast_paths.lookups and lookups.suits(net, conv):
        return Operation.LOOKUPS
    if suits_dots:
        return Operation.DOT_PRODUCTS
    return Operation.GATHER if gather.has_byte_weights(net, conv) else None


def _reads_bytes_in_place(net: Network, projection: Projection) -> bool:
    """Tell whether a projection has one weight, and leads from a layer to another of the same shape."""
    is_same_shape = net[projection.source].shape == net[projection.target].shape
    return _has_one_weight(projection) and is_same_shape and projection.source not in net.inputs


def _find_filters(net: Network, forms: Forms) -> dict[str, Filter]:
    """Find the graded populations that do nothing but leak, and feed spiking neurons of their own shape one to one."""
    filters = {}
    for name, form in forms.items():
        if not form.is_plain_sum:
            continue
        leaks = [projection for projection in net.incoming[name] if projection.source == name]
        if len(leaks) != 1:
            continue
        feeds = [projection for projection in net.projections if projection.source == name != projection.target]
        if len(feeds) != 1:
            continue
        (leak,) = leaks
        (feed,) = feeds
        target = forms[feed.target]
        is_one_to_one = _has_one_weight(leak) and _has_one_weight(feed) and target.shape == form.shape
        if is_one_to_one and leak.delay == 1 and feed.delay == 0 and not target.rule.is_graded:
            filters[name] = Filter(leak, feed)
    return filters


def _plan_group(
    net: Network, forms: Forms, members: Sequence[str], all_filters: Mapping[str, Filter], fast_paths: FastPaths
) -> GroupPlan:
    """Plan the group of `members`. One of `all_filters` runs as a filter only if what it feeds is a member too."""
    filters = {name: all_filters[name] for name in members if name in all_filters}
    filters = {name: each for name, each in filters.items() if each.feed.target in members}
    names = []
    for name in members:
        if name not in filters:
            names += [filter_name for filter_name, each in filters.items() if each.feed.target == name]
            names.append(name)

    filter_projections = {each.leak for each in filters.values()} | {each.feed for each in filters.values()}
    position = {name: i for i, name in enumerate(names)}
    waits = {}
    plastic = []
    for name in names:
        for projection in net.incoming[name]:
            if projection.source not in position or projection in filter_projections:
                continue
            if isinstance(projection, STDP):
                plastic.append(projection.name)
            elif projection.delay == 1 and position[projection.target] <= position[projection.source]:
                waits[projection] = 0  # its target has had its turn, so what it is sent now counts in the next step
            else:
                waits[projection] = projection.delay

    shared = [name for name in names if forms[name].rule.fires and net[name].size >= BLOCK]
    size = sum(net[name].size for name in names)
    depth = 1 + max((_longest_wait(projection, wait) for projection, wait in waits.items()), default=0)
    is_ring_small = depth * size <= _SMALL_RING
    # What is sent in bulk can wait only in a ring.
    in_bulk = [each for each, wait in waits.items() if _suits_bulk(net, each) and (is_ring_small or not wait)]
    needs_ring = any(waits[projection] for projection in in_bulk)
    return GroupPlan(
        names=names,
        filters=filters,
        waits=waits,
        in_bulk=in_bulk,
        depth=depth,
        plastic=plastic,
        has_ring=needs_ring or _suits_ring(net, waits, size, is_ring_small),
        skips_quiet_steps=not plastic and not filters and all(forms[name].can_rest for name in names),
        shared=shared,
        team_size=1 if plastic else _team_size(net, shared, waits, fast_paths),
    )


def _longest_wait(projection: Projection, shortest_wait: int) -> int:
    return shortest_wait if layout.has_one_delay(projection) else projection.longest_delay


def _suits_bulk(net: Network, projection: Projection) -> bool:
    """Dense rows suit spikes. One to one, vectors suit values, since nearly every neuron emits one at every step."""
    source = net[projection.source]
    target = net[projection.target]
    if target.size < _LEAST_BULK:
        return False
    if source.emits_spikes:
        return isinstance(projection, Dense)
    return isinstance(projection, OneToOne) and source.shape == target.shape


def _suits_ring(net: Network, waits: Mapping[Projection, int], size: int, is_ring_small: bool) -> bool:
    """Tell whether a ring beats a queue in a group of `size` neurons.

    It does where each neuron has few synapses that wait, as long as the ring stays small. It also does where one
    neuron's synapses have many delays, since the queue would then be larger than the ring.
    """
    waiting = [projection for projection, wait in waits.items() if _longest_wait(projection, wait)]
    n_bundles = [_count_bundles(net, projection) for projection in waiting]
    if max(n_bundles, default=0) > size:
        return True
    n_synapses = sum(net.n_synapses(projection) for projection in waiting)
    return n_synapses < _LEAST_BUNDLE * sum(n_bundles) and is_ring_small


def _count_bundles(net: Network, projection: Projection) -> int:
    """Count the pairs of a source neuron and a delay among a projection's synapses."""
    n_sources = net[projection.source].size
    if layout.has_one_delay(projection):
        return n_sources
    synapses = layout.list_synapses(net, projection)
    return len(np.unique(synapses.delay.astype(np.int64) * n_sources + synapses.pre))


def _team_size(net: Network, shared: Sequence[str], projections: Collection[Projection], fast_paths: FastPaths) -> int:
    """Return the number of threads that should share one sample of a group with these static `projections`."""
    if not (fast_paths.teams and shared and threads.CAN_YIELD):
        return 1
    if fast_paths.forced_team_size is not None:
        return fast_paths.forced_team_size
    n_neurons = sum(net[name].size for name in shared)
    n_synapses = sum(net.n_synapses(projection) for projection in projections)
    if n_neurons < _TEAM_NEURONS and n_synapses < _TEAM_SYNAPSES_PER_NEURON * n_neurons:
        return 1
    n_threads: int = min(n_neurons // _NEURONS_PER_THREAD, config.NUMBA_NUM_THREADS, threads.MOST_PER_SAMPLE)
    return max(n_threads, 1)


def _group_choices(net: Network, group: GroupPlan, path: Path, reason: str) -> list[PathChoice]:
    """Describe each population of a group that takes `path` for `reason`."""
    choices = []
    inputs = net.inputs
    for name in group.names:
        if name in group.filters:
            target = group.filters[name].feed.target
            as_filter = f"It only leaks and feeds '{target}' one to one, so it runs as a synaptic current of that."
            choices.append(PathChoice(name, Path.FILTER.value, as_filter))
        elif name in group.shared and group.team_size > 1:
            in_team = f" Each step is long enough for {group.team_size} threads to share a sample that runs alone."
            choices.append(PathChoice(name, path.value, reason + in_team))
        elif name not in inputs:
            choices.append(PathChoice(name, path.value, reason))
    return choices
