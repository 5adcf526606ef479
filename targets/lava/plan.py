"""Lower a network to a plan: a list of stock Lava processes and the wires between them, as pure data.

The same plan serves three uses: `lava` simulates it, `loihi` runs it on a chip, and `export` writes it to a folder.

Every connection in Lava takes one step, so the network runs as a pipeline. `retime` gives each population its
*start*, the step of Lava at which it takes its own first step. Deeper populations start later.

Samples *stream* if they follow each other in one run, while the neurons reset themselves at a fixed *period*.
Otherwise the *host*, the computer that drives Lava, brings the network to rest before each sample.

A population is one process, or one for each *group* of its neurons that share a threshold and decays.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from scipy.cluster.hierarchy import DisjointSet

from spikerig.models import chips
from spikerig.models.ir.network import Network
from spikerig.models.ir.plasticity import STDP
from spikerig.models.ir.projections import Projection
from spikerig.models.passes import Timing, retime
from spikerig.support.arrays import Array
from spikerig.support.errors import UnsupportedError
from spikerig.targets.lava import groups, plasticity, synapses
from spikerig.targets.lava.groups import Group
from spikerig.targets.lava.kinds import map_neurons, unmapped
from spikerig.targets.lava.layout import for_each_neuron, lava_dtype, lava_shape

VERSION = 3


@dataclass
class Plan:
    """What `worker/circuit/network.py` builds. Its fields are the keys of `plan.json`.

    Attributes:
        integer: Whether Lava's fixed-point models run it.
        steps: The length of a sample, if samples stream. Otherwise None.
        period: The number of steps from one sample's start to the next, if samples stream. Otherwise None.
        inputs: Each input port's "name", "shape" and "start", and the "offset" and "scale" of its encoding.
        outputs: Each recorded population's "name", "shape" and "start", whether it "has_voltage" to record, and
            whether it "emits_voltage", which is then read in place of a port. Its "groups" list the "name" of each
            of its processes, with the flat indices of the "neurons" in it.
        processes: Each process's "name", the "kind" of stock process, and its "args". An entry may also have "late",
            the "vars" that stay zero until a given "step"; "preload", the input that waits in its buffer before the
            first step; and "rule", its learning rule.
        wires: The names at the two ends of each connection, the sender first.
        learners: For each process that learns, its "name", its "projection", and the "target" whose spikes it sees.
    """

    integer: bool
    steps: int | None
    period: int | None
    inputs: list[dict[str, Any]] = field(default_factory=list)
    outputs: list[dict[str, Any]] = field(default_factory=list)
    processes: list[dict[str, Any]] = field(default_factory=list)
    wires: list[tuple[str, str]] = field(default_factory=list)
    learners: list[dict[str, Any]] = field(default_factory=list)

    def add_between(self, source: str, process: dict[str, Any], target: str) -> None:
        """Add the entry `process`, with a wire from `source` to it and another from it to `target`."""
        self.processes.append(process)
        self.wires.append((source, process["name"]))
        self.wires.append((process["name"], target))

    def write(self, folder: Path) -> None:
        """Write `plan.json` to `folder`. Its arrays go to `plan.npz`, and the JSON refers to them by their keys."""
        arrays: dict[str, Any] = {}

        def store(array: Array) -> str:
            key = str(len(arrays))
            arrays[key] = array
            return key

        def reference_to(value: Array | sparse.csr_array) -> dict[str, Any]:
            if isinstance(value, np.ndarray):
                return {"array": store(value)}
            return {"csr": [store(value.data), store(value.indices), store(value.indptr)], "shape": value.shape}

        text = json.dumps({"version": VERSION, **vars(self)}, default=reference_to)
        (folder / "plan.json").write_text(text, encoding="utf-8")
        np.savez(folder / "plan.npz", **arrays)


def can_stream(net: Network) -> bool:
    """Tell whether samples can stream: they have a fixed length, and a reset leaves no state of the previous sample.

    A reset clears only the neurons. Spikes that wait in a delayed synapse would reach the next sample.
    """
    has_delays = any(projection.longest_delay for projection in net.projections)
    can_reset = all(map_neurons(net, name).can_reset_periodically for name in net.neurons)
    return net.steps is not None and can_reset and not has_delays


def synapse_delay(timing: Timing, projection: Projection) -> int:
    """Return the steps that the quickest synapses of `projection` wait, beyond the one that every connection takes."""
    return timing.latency(projection) - 1


def neuron_obstacles(net: Network, on_chip: bool = False) -> list[str]:
    """List the features of the neurons that stock Lava lacks. `on_chip` adds those that only the simulator has."""
    return [f"'{name}' {reason}" for name in net.neurons for reason in map_neurons(net, name).obstacles(on_chip)]


def obstacles(net: Network, on_chip: bool = False) -> list[str]:
    """List what in `net` stock Lava cannot express. `on_chip` adds what the simulator runs but the chip cannot."""
    if unknown_kinds := unmapped(net):
        return list(unknown_kinds.values())

    reasons = neuron_obstacles(net, on_chip)
    if on_chip:
        reasons += groups.obstacles(net)
    for projection in net.projections:
        if net.integer and not isinstance(projection, STDP) and synapses.find_grid(net, projection) is None:
            reasons.append(f"the weights of {projection} are not 8-bit mantissas in Lava's units: quantise the network")

    try:
        timing = retime(net)
    except UnsupportedError as error:
        return [*reasons, str(error)]
    for projection in net.plastic.values():
        reasons += [f"{projection} {reason}" for reason in plasticity.obstacles(net, projection, timing)]
    for projection in net.projections:
        delay = synapse_delay(timing, projection) + projection.longest_delay - projection.delay
        if delay > chips.SYNAPSE_DELAY_MAX:
            reasons.append(f"{projection} needs a delay of {delay}, and Loihi's longest is {chips.SYNAPSE_DELAY_MAX}")
    return reasons


def lower(
    net: Network, record: Sequence[str], steps: int | None, stage: Network | None = None, grouped: bool = True
) -> Plan:
    """Plan a network that has no obstacles.

    Args:
        net: The whole network.
        record: The populations that get an output port.
        steps: The length of a sample, if samples are to stream. With None, the host must reset the network.
        stage: A part that was cut out of `net`. Only its processes are planned, just as they are in the whole plan.
        grouped: Whether to split populations into groups, as the chip needs. If not, a process has a threshold and
            decays for each neuron, which only the simulator takes.
    """
    stage = stage or net
    timing = retime(net)
    period = None if steps is None else _next_power_of_two(steps)  # the chip resets at no other interval
    plan = Plan(net.integer, steps, period)
    make_groups = groups.split if grouped else lambda net, name: [groups.whole(net, name)]
    groups_of = {name: make_groups(net, name) for name in stage.populations}

    for name in stage.neurons:
        _add_neurons(plan, net, name, groups_of[name], timing.start[name])
        _add_bias(plan, net, name, groups_of[name], timing.start[name])
        _add_synapses(plan, net, name, groups_of, timing)
    for projection in stage.plastic.values():
        _add_learner(plan, net, projection, timing.start[projection.target])
    for name in stage.inputs:
        _split_input(plan, net, name, groups_of[name])
    _tie_parts_together(plan, net, {name: groups_of[name] for name in stage.neurons})

    senders = {source for source, _ in plan.wires}
    for name, port in stage.inputs.items():
        if name in senders:
            encoding = {"offset": port.offset.tolist(), "scale": port.scale.tolist()}
            plan.inputs.append(_port(net, name, timing) | encoding)
    for name in record:
        output = _port(net, name, timing)
        output["has_voltage"] = name in net.with_voltage
        output["emits_voltage"] = map_neurons(net, name).emits_voltage
        output["groups"] = [{"name": group.name, "neurons": group.neurons} for group in groups_of[name]]
        plan.outputs.append(output)
    return plan


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _port(net: Network, name: str, timing: Timing) -> dict[str, Any]:
    return {"name": name, "shape": lava_shape(net[name].shape), "start": timing.start[name]}


def _add_neurons(plan: Plan, net: Network, name: str, its_groups: Sequence[Group], start: int) -> None:
    mapping = map_neurons(net, name)
    whole = mapping.process(plan.period, start)
    for group in its_groups:
        process = {"name": group.name, "kind": whole["kind"], "args": group.select_args(whole["args"])}
        # At rest the voltage is zero, so a start voltage is set anew for each sample, even at step 0.
        _keep_off_until(plan, process, mapping.late_variables, start, always="v" in mapping.late_variables)
        plan.processes.append(process)


def _add_bias(plan: Plan, net: Network, name: str, its_groups: Sequence[Group], start: int) -> None:
    """Add the bias that a population's stock process lacks, as a constant that the host sends at every step.

    The host can reach a chip's neurons only through synapses, so the constant passes through an identity matrix.
    Those synapses need no delay however deep the population lies: the constant starts one step before `start`.
    """
    mapping = map_neurons(net, name)
    if not mapping.synaptic_bias.any():
        return
    bias = for_each_neuron(mapping.synaptic_bias / mapping.input_unit, net[name].shape, net.integer)
    for group in its_groups:
        values = group.select(bias).ravel()
        source = f"bias of {group.name}"
        constant = {"name": source, "kind": "RingBuffer", "args": {"data": values[:, None]}}
        _keep_off_until(plan, constant, ["data"], max(start - 1, 0))
        plan.processes.append(constant)

        identity = sparse.eye_array(len(values), dtype=values.dtype, format="csr")
        args = {"weights": identity, "num_message_bits": synapses.GRADED_BITS}
        process: dict[str, Any] = {"name": f"{source} -> {group.name}", "kind": "Sparse", "args": args}
        if start == 0:  # there is no step before, so the first value waits in the synapses
            process["preload"] = values
        plan.add_between(source, process, group.name)


def _keep_off_until(plan: Plan, process: dict[str, Any], variables: list[str], step: int, always: bool = False) -> None:
    """Hold `variables` at zero until `step`, unless samples stream: then the reset undoes what they did too early.

    With a `step` of 0 there is nothing to wait for, so they are listed only if `always` is set.
    """
    if variables and (step > 0 or always) and not plan.period:
        process["late"] = {"vars": variables, "step": step}


def _add_synapses(
    plan: Plan, net: Network, target: str, groups_of: Mapping[str, Sequence[Group]], timing: Timing
) -> None:
    for index, bundle in enumerate(synapses.bundles(net, target)):
        projection = bundle.projection
        delay = synapse_delay(timing, projection)
        for block in synapses.blocks(net, bundle, delay, groups_of[projection.source], groups_of[target]):
            name = f"{block.source.name} -> {block.target.name} ({index})"
            plan.add_between(block.source.name, {"name": name, **block.process}, block.target.name)


def _split_input(plan: Plan, net: Network, name: str, its_groups: Sequence[Group]) -> None:
    """Where the input of a stage stands for a population that has groups, let the host hand each group its share."""
    senders = {source for source, _ in plan.wires}
    for group in its_groups:
        if group.neurons is not None and group.name in senders:
            args = {"in_shape": lava_shape(net[name].shape), "out_shape": group.shape, "take": group.neurons}
            plan.processes.append({"name": group.name, "kind": "Route", "args": args})
            plan.wires.append((name, group.name))


def _add_learner(plan: Plan, net: Network, projection: STDP, start: int) -> None:
    name = f"{projection} ({projection.name})"
    process = {"name": name, **plasticity.process(net, projection, start)}
    plan.add_between(projection.source, process, projection.target)
    plan.learners.append({"name": name, "target": projection.target, "projection": projection.name})


def _tie_parts_together(plan: Plan, net: Network, groups_of: Mapping[str, Sequence[Group]]) -> None:
    """Join groups of neurons that no wires connect by empty synapses, since Lava's compiler would drop them."""
    first, *others = [group for its_groups in groups_of.values() for group in its_groups]
    parts = DisjointSet([group.name for group in (first, *others)] + [end for wire in plan.wires for end in wire])
    for source, target in plan.wires:
        parts.merge(source, target)
    message_bits = synapses.message_bits(net, next(iter(groups_of)), "Sparse")
    for group in others:
        if parts.merge(first.name, group.name):
            shape = (math.prod(group.shape), math.prod(first.shape))
            args = {"weights": sparse.csr_array(shape, dtype=lava_dtype(net.integer)), "num_message_bits": message_bits}
            plan.add_between(first.name, {"name": f"tie to {group.name}", "kind": "Sparse", "args": args}, group.name)
