"""Write a network as a NIR graph that gives the same spikes under forward Euler with a step of `dt`.

Each population becomes one node under its own name, and each projection becomes a short chain of nodes. Graded units
need no node, since NIR adds up whatever arrives at one. NIR's neurons have no bias on their input, so a population's
bias is written with one of its incoming projections.

NIR's neurons have time constants where ours have decays. A variable's *leak* is `1 - decay`, and `tau = dt / leak`.
Of the forms that NIR allows, the one that most libraries run is chosen: see `nir_importers.py`.

Our *ports*, or input populations, encode a value as `(x - offset) * scale`. The graph's Input nodes take the encoded
values. The encoding, and all else that NIR has no place for, is in the graph's metadata: see `nir_metadata.py`.
"""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import nir
import numpy as np

from spikerig.models.formats import nir_importers, nir_metadata, nir_synapses
from spikerig.models.formats.kind_check import check_kinds
from spikerig.models.formats.nir_conventions import check_dt
from spikerig.models.formats.nir_nodes import IMAGE_RANK
from spikerig.models.formats.nir_synapses import MAX_MATRIX_ENTRIES, refusal, scaled_weight, scaling_node
from spikerig.models.importers.builder import free_name
from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Conv, OneToOne, Projection
from spikerig.models.ir.readout import READOUTS
from spikerig.models.neurons import LIF, Graded, Input, Integrator
from spikerig.support.arrays import Array, Shape
from spikerig.support.file_kinds import NIR_GRAPH
from spikerig.support.files import write_bytes
from spikerig.support.notices import notify

# Added to the threshold of integer neurons. Their voltages are whole, so a float error then cannot cause a spike.
_THRESHOLD_MARGIN = 0.25
_BIAS_ROUNDING = 1e-12  # what is left of a bias that a resting voltage replaces, relative to it


def write(net: Network, path: str | os.PathLike[str], dt: float | None) -> None:
    """Write `net` to the `.nir` file at `path`, for steps of `dt` seconds.

    What NIR cannot express is refused by name. Notices say what other tools would run differently.
    """
    check_kinds(net, KINDS, "A NIR graph", later_fields=("reset_delay", "start_voltage"))
    dt = check_dt(dt)
    writer = _Writer(net, dt)
    graph = writer.graph()
    notes = {"dt": dt, "resets": writer.resets, "start_voltages": writer.start_voltages}
    graph.metadata = nir_metadata.make(net, notes, graph.to_dict())
    content = io.BytesIO()
    nir.write(content, graph)
    write_bytes(path, content.getvalue(), NIR_GRAPH)

    if writer.lost:
        notify(
            f"Other tools will run {path} as another network, since only its metadata says that "
            f"{', and that '.join(writer.lost)}."
        )
    elif obstacles := nir_importers.obstacles(graph, dt):
        reasons = " ".join(f"{library} {obstacle}." for library, obstacle in obstacles.items())
        notify(f"Not every library imports {path} as this network. {reasons}")
    if left_to_others := _left_to_other_tools(net):
        notify(f"NIR cannot hold {' or '.join(left_to_others)}: other tools must apply what the metadata says.")


def _left_to_other_tools(net: Network) -> list[str]:
    """List what happens before the graph's Input nodes, and after its Output node."""
    parts = []
    if net.encoder is not None or not all(port.is_identity for port in net.inputs.values()):
        parts.append("the input's encoding")
    if net.readout != "sum":
        parts.append(f"the readout by {READOUTS[net.readout]}")
    return parts


class _NeuronNode(NamedTuple):
    """A population as a NIR node."""

    node: Any  # None for units that only add up their input
    bias: Array  # what must be added to the node's input
    own_loop: Projection | None = None  # a projection that the node's equation includes, and that is not written
    reset: str | None = None  # its reset as `spikerig.load` names it, if that is not NIR's
    start_voltage: Array | None = None  # if that is not the voltage of rest


class _Writer:
    """Gathers the nodes and the edges of a network's graph.

    Attributes:
        resets: The reset of each node that does not reset as NIR says.
        start_voltages: The start voltage of each node that does not start at rest.
        lost: Clauses that say what the graph alone does not show.
    """

    def __init__(self, net: Network, dt: float) -> None:
        self.net = net
        self.dt = dt
        self.resets: dict[str, str] = {}
        self.start_voltages: dict[str, list[Any]] = {}
        self.lost: list[str] = []
        self._nodes: dict[str, Any] = {name: nir.Input(np.array(port.shape)) for name, port in net.inputs.items()}
        self._edges: list[tuple[str, str]] = []
        self._summands: dict[str, list[str]] = {}  # for graded units with no node, the nodes whose sum they emit

    def graph(self) -> Any:
        """Return the whole graph."""
        for component in self.net.components:  # sources come first, so graded units are known before they are used
            for name in component:
                if name in self.net.neurons:
                    self._add_population(name, is_in_cycle=len(component) > 1)

        output = self.net.output
        shape = self.net[output].shape
        nodes = [nir.Output(np.array(shape))]
        ends = self._ends_of(output)
        if len(ends) > 1 or ends[0] in self.net.inputs:  # the libraries do not add up what arrives at an Output
            nodes.insert(0, _identity(shape))
        self._add_chain(ends, nodes, "output")
        return nir.NIRGraph(self._nodes, self._edges)

    def _ends_of(self, name: str) -> list[str]:
        """Return the nodes whose sum the population called `name` emits."""
        return self._summands.get(name, [name])

    def _add_population(self, name: str, is_in_cycle: bool) -> None:
        """Add a population's node, and the nodes of every projection into it."""
        neurons = self.net.neurons[name]
        mapped = _NEURONS[type(neurons)](self.net, name, neurons, self.dt)
        incoming = self._parts_into(name, mapped.own_loop)
        loops = [part for part in incoming if part.source == name]
        if len(loops) == len(incoming):
            raise refusal(f"'{name}' has no input")

        node = mapped.node
        inner_name = name
        if len(loops) == 1 and loops[0].delay == 1:
            incoming.remove(loops[0])
            node = self._recurrent_layer(node, loops[0])
            inner_name = f"{name}.lif"
        elif node is None and is_in_cycle:
            node = _identity(neurons.shape)
        self._note_losses(name, inner_name, mapped)

        ends = self._add_inputs(name, incoming, mapped.bias)
        if node is None and self._is_used(name):
            self._summands[name] = ends
        else:
            self._nodes[name] = _identity(neurons.shape) if node is None else node
            self._edges += [(end, name) for end in ends]

    def _is_used(self, name: str) -> bool:
        return name == self.net.output or any(projection.source == name for projection in self.net.projections)

    def _note_losses(self, name: str, node_name: str, mapped: _NeuronNode) -> None:
        if mapped.reset:
            self.resets[node_name] = mapped.reset
            self.lost.append(f"'{name}' resets by subtraction")
        if mapped.start_voltage is not None:
            self.start_voltages[node_name] = mapped.start_voltage.tolist()
            self.lost.append(f"'{name}' does not start at rest")

    def _parts_into(self, name: str, own_loop: Projection | None) -> list[Projection]:
        """Return the projections into a population, split so that each has one delay."""
        parts = []
        for projection in self.net.incoming[name]:
            if projection is own_loop:
                continue
            by_delay = projection.by_delay()
            n_entries = len(by_delay) * self.net[projection.source].size * self.net[name].size
            if len(by_delay) > 1 and n_entries > MAX_MATRIX_ENTRIES:
                raise refusal(f"{projection} has {len(by_delay)} delays, whose matrices have {n_entries:,} entries")
            parts += by_delay
        return parts

    def _recurrent_layer(self, neurons: Any, loop: Projection) -> Any:
        """Nest neurons with their feedback, as snnTorch needs. NIR's importers take that edge one step late."""
        shape = np.array(self.net[loop.target].shape)
        chain = nir_synapses.PROJECTIONS[type(loop)](self.net, loop, None)
        names = [f"w_rec_{number}" if number else "w_rec" for number in range(len(chain))]
        nodes = {"input": nir.Input(shape), "lif": neurons, "output": nir.Output(shape)}
        nodes |= zip(names, chain, strict=True)
        return nir.NIRGraph(nodes, [*pairwise(["input", "lif", *names, "lif"]), ("lif", "output")])

    def _add_inputs(self, name: str, incoming: list[Projection], bias: Array) -> list[str]:
        """Add the nodes of the projections into a population, and its bias. Return those whose sum is its input."""
        carrier = self._bias_carrier(name, bias, incoming) if bias.any() else None
        ends: list[str] = []
        for projection in incoming:
            starts = self._ends_of(projection.source)
            nodes = []
            if projection.delay:
                source_shape = self.net[projection.source].shape
                nodes.append(nir.Delay(np.full(source_shape, projection.delay * self.dt)))
            repeats_an_edge = not nodes and not set(starts).isdisjoint(ends)
            if projection is carrier or repeats_an_edge or not nir_synapses.is_plain_edge(self.net, projection):
                own_bias = bias if projection is carrier else None
                nodes += nir_synapses.PROJECTIONS[type(projection)](self.net, projection, own_bias)
            ends += self._add_chain(starts, nodes, f"{projection.source}-{name}")
        return ends

    def _add_chain(self, starts: list[str], nodes: Sequence[Any], label: str) -> list[str]:
        """Add `nodes` in a row after the sum of `starts`, with names that begin with `label`. Return the row's end."""
        ends = starts
        for node in nodes:
            name = free_name(label, self._nodes.keys() | self.net.populations.keys())
            self._nodes[name] = node
            self._edges += [(end, name) for end in ends]
            ends = [name]
        return ends

    def _bias_carrier(self, name: str, bias: Array, incoming: Sequence[Projection]) -> Projection:
        """Choose the projection whose last node adds a population's bias."""
        shape = self.net[name].shape
        if len(shape) == 1:
            return incoming[0]
        if len(shape) == IMAGE_RANK and nir_synapses.is_per_channel(bias, shape):
            for projection in incoming:
                if isinstance(projection, Conv):
                    return projection
            for projection in incoming:
                if isinstance(projection, OneToOne) and nir_synapses.is_per_channel(projection.weight, shape):
                    return projection
        raise refusal(f"'{name}' has a bias that no convolution or matrix into it can carry")


def _identity(shape: Shape) -> Any:
    return scaling_node(shape, np.ones(()))


def _lif_node(net: Network, name: str, lif: LIF, dt: float) -> _NeuronNode:
    if lif.refractory:
        raise refusal(f"'{name}' has a refractory period")
    threshold = lif.threshold
    if lif.inclusive:  # NIR fires only above the threshold
        threshold = np.nextafter(threshold, -np.inf)
    if net.integer:
        threshold = threshold + _THRESHOLD_MARGIN
    mapped = _membrane_node(net, name, lif, dt, {"v_threshold": threshold, "v_reset": lif.reset_voltage})
    if lif.reset == "subtract":
        return mapped._replace(reset="subtract-delayed" if lif.reset_delay else "subtract-now")
    return mapped


def _integrator_node(net: Network, name: str, integrator: Integrator, dt: float) -> _NeuronNode:
    return _membrane_node(net, name, integrator, dt, firing={})


def _membrane_node(
    net: Network, name: str, neurons: LIF | Integrator, dt: float, firing: dict[str, Array]
) -> _NeuronNode:
    """Choose the node for a current and a voltage. `firing` has the threshold and the reset, if the neurons fire."""
    leak = 1 - neurons.voltage_decay
    has_current = neurons.current_decay.any()
    if net.integer and (has_current or (leak % 1).any()):
        raise refusal(f"'{name}' rounds as it leaks: export the float network")
    if (neurons.current_decay == 1).any():
        raise refusal(f"'{name}' has a current that never decays")
    if (leak.any() or has_current) and (leak == 0).any():
        raise refusal(f"'{name}' has neurons that do not leak, beside a leak or a current")

    def make(kind: type, **fields: Array | float) -> Any:
        return kind(**{key: np.broadcast_to(values, neurons.shape).astype(float) for key, values in fields.items()})

    # NIR scales the input by dt / tau, or by dt where nothing leaks. The factors r and w_in undo that.
    start = neurons.start_voltage
    if not leak.any():
        node = make(nir.IF if firing else nir.I, r=1 / dt, **firing)
        return _NeuronNode(
            node, neurons.voltage_bias + neurons.current_bias, start_voltage=start if start.any() else None
        )

    if has_current:  # only the resting voltage can then stand for the voltage's bias
        rest = neurons.voltage_bias / leak
        bias = neurons.current_bias
    else:
        rest = start
        bias = neurons.voltage_bias - leak * rest
        bias = np.where(np.abs(bias) < _BIAS_ROUNDING * np.abs(rest), 0, bias) + neurons.current_bias

    if not has_current and not firing:
        return _NeuronNode(make(nir.LI, tau=dt / leak, r=1 / leak, v_leak=rest), bias)
    if not has_current and leak.size == 1 and leak.item() < 1:
        # Norse ignores the r of a LIF node. So r is 1, and the voltages shrink by the leak, as the input then does.
        voltages = {key: values * leak for key, values in (firing | {"v_leak": rest}).items()}
        return _NeuronNode(make(nir.LIF, tau=dt / leak, r=1, **voltages), bias)

    # A Cuba node also serves for a leak of 1, or one for each neuron, which libraries refuse in such a LIF node.
    w_in = 1 / (1 - neurons.current_decay)
    kind = nir.CubaLIF if firing else nir.CubaLI
    node = make(kind, tau_syn=dt * w_in, tau_mem=dt / leak, r=1 / leak, v_leak=rest, w_in=w_in, **firing)
    starts_at_rest = np.allclose(start, rest, rtol=_BIAS_ROUNDING, atol=0)
    return _NeuronNode(node, bias, start_voltage=None if starts_at_rest else start)


def _graded_node(net: Network, name: str, graded: Graded, dt: float) -> _NeuronNode:
    """Plain units need no node. Units that send themselves a share of their last value are integrators."""
    if graded.rectify:
        raise refusal(f"'{name}' rectifies")
    loops = [projection for projection in net.incoming[name] if projection.source == name]
    if not loops:
        return _NeuronNode(None, graded.bias)

    loop = loops[0]
    if len(loops) == 1 and isinstance(loop, OneToOne) and loop.delay == 1:
        decay = scaled_weight(loop)
        if (decay >= 0).all() and (decay <= 1).all():
            integrator = Integrator(graded.shape, voltage_decay=decay, voltage_bias=graded.bias)
            return _integrator_node(net, name, integrator, dt)._replace(own_loop=loop)
    raise refusal(f"'{name}' feeds graded values back to itself, other than as a leak")


# The table of kinds: how each exact type is written. Any other is refused.
_NEURONS: dict[type, Callable[[Network, str, Any, float], _NeuronNode]] = {
    LIF: _lif_node,
    Integrator: _integrator_node,
    Graded: _graded_node,
}
KINDS: frozenset[type] = frozenset({Input, Delayed, *_NEURONS, *nir_synapses.PROJECTIONS})
