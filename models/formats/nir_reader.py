"""Read a NIR graph as a network that takes steps of `dt` seconds. See `docs/interchange.md`.

`nir_graph.py` reads the file, and `nir_nodes.py` and `nir_neurons.py` convert single nodes. This module connects them,
cycles included. A file that spikerig wrote also has metadata, which restores what NIR has no place for.

Each node emits a *signal*, which is a linear function of what the network's populations emit. A *port* is an input
population. An integer network's *gains* are each population's number of integer units in one float unit.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import Any

import nir
import numpy as np
from scipy import sparse

from spikerig.models.formats import nir_metadata, nir_neurons, nir_nodes
from spikerig.models.formats.nir_conventions import SOURCES, Convention, FirstRelease, choose_resets, describe
from spikerig.models.formats.nir_graph import Graph, at_node, read_tree
from spikerig.models.importers.builder import Builder, Signal
from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Conv, Projection
from spikerig.models.neurons import Input
from spikerig.support.arrays import Shape, is_whole
from spikerig.support.errors import InputError, check_choice
from spikerig.support.notices import notify

_MAX_RESTORED_EXPONENT = 14


def read(
    path: str | os.PathLike[str],
    dt: float | None,
    input_range: tuple[float, float] | None = None,
    reset: str | None = None,
    source: str | None = None,
) -> Network:
    """Read a `.nir` file, and give notice of what was assumed. `spikerig.load` describes the arguments.

    A file that spikerig wrote gives the network that was written. Any other gives a float network.
    """
    if source is not None:
        source = source.lower()
        check_choice("source", source, SOURCES)
    tree = read_tree(path)
    try:
        metadata = nir_metadata.read(tree)
        if metadata.notes:
            net, assumed = _read_own(tree, metadata, dt, reset, source)
        else:
            net, assumed = _read_foreign(tree, dt, reset, source)
        if input_range:
            net = _with_input_range(net, *input_range)
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a whole NIR graph ({error!r}).") from None
    if assumed:
        notify(f"{path} {assumed}")
    return net


def _read_foreign(
    tree: Mapping[str, Any], dt: float | None, reset: str | None, source: str | None
) -> tuple[Network, str]:
    """Read a graph that another tool wrote. Return the network, and what was assumed."""
    graph = Graph(tree)
    convention = SOURCES[source](graph, dt) if source else Convention(graph, dt)
    resets = choose_resets(convention, _nodes_with_reset(graph), reset)
    converter = _Converter(convention, resets)
    for name in graph.inputs:
        converter.add_input(name, port_fields=None)
    return converter.network(), describe(convention, resets)


def _read_own(
    tree: Mapping[str, Any], metadata: nir_metadata.Metadata, dt: float | None, reset: str | None, source: str | None
) -> tuple[Network, str]:
    """Read a graph that spikerig wrote. Return the network, and why it is not the one that was written, if so."""
    if source:
        raise InputError(f"spikerig wrote it, and not {source}: leave source (--source) out.")
    notes = metadata.notes
    stored = metadata.network
    dt = notes["dt"] if dt is None else dt
    changes = []
    if dt != notes["dt"]:
        changes.append(f"it was written for a step of {notes['dt']:g} s and is read with {dt:g} s")
    if reset:
        changes.append(f"it is read with the reset {reset}")
    if stored is not None and not metadata.is_unchanged:
        changes.append("its graph has been changed since")
    if stored is not None and not changes:
        return stored, ""

    graph = Graph(tree)
    convention = FirstRelease(graph, dt) if stored is None else Convention(graph, dt)
    resets = choose_resets(convention, _nodes_with_reset(graph), reset)
    if not reset:
        resets |= notes.get("resets", {})
    converter = _Converter(convention, resets)
    for name in graph.inputs:
        converter.add_input(name, notes.get("inputs", {}).get(name, {}))
    net = replace(converter.network(), steps=notes.get("steps"), classes=notes.get("classes", ()))
    if stored is not None:
        populations: dict[str, Any] = dict(net.populations)
        for name, start_voltage in notes["start_voltages"].items():
            if name in populations:
                populations[name] = replace(populations[name], start_voltage=start_voltage)
        net = replace(net, populations=populations, readout=stored.readout, encoder=stored.encoder)
    if changes:
        return net, f"is not the network that spikerig wrote, but a float one from its graph: {', and '.join(changes)}."
    if notes.get("gains"):  # release 0.1.0 wrote these for an integer network
        net = _as_integer(net, notes["gains"])
    return net, ""


def _nodes_with_reset(graph: Graph) -> list[str]:
    return [name for name, node in graph.nodes.items() if nir_neurons.has_reset(node)]


def _with_input_range(net: Network, low: float, high: float) -> Network:
    ports = {name: Input(port.shape, kind="values", low=low, high=high) for name, port in net.inputs.items()}
    return replace(net, populations={**net.populations, **ports})


class _CycleError(Exception):
    """A node's signal was asked for while it was being worked out. The argument is the node's name."""


class _Converter:
    """Works out the signal that each node emits, from those of its sources.

    A neuron node's signal is just its population's output, which does not depend on knowing the node's input. So the
    inputs of neuron nodes are connected last, and a cycle that passes through neurons needs no special care.
    """

    def __init__(self, convention: Convention, resets: Mapping[str, str]) -> None:
        self._graph = convention.graph
        self._convention = convention
        self._resets = resets
        self._builder = Builder()
        self._signals: dict[str, Signal] = {}
        self._neuron_nodes: dict[str, nir_neurons.AddedNeurons] = {}
        self._in_progress: set[str] = set()

    def add_input(self, name: str, port_fields: Mapping[str, Any] | None) -> None:
        """Add the Input node called `name` as a port. `port_fields` is None unless spikerig wrote the graph."""
        with at_node(name):
            if self._graph.sources[name]:
                raise InputError("an edge ends at this input.")
            shape = nir_nodes.declared_shape(self._graph.nodes[name])
            if port_fields is None:
                shape = nir_nodes.without_batch_axes(shape, self._node_after(name))
            self._signals[name] = self._builder.add_input(name, Input(shape, **port_fields or {}))

    def network(self) -> Network:
        """Convert every other node, connect the neurons' input, and return the network."""
        builder = self._builder
        try:
            for name in self._graph.breadth_first():
                self._emitted_by(name)
        except _CycleError as cycle:
            raise InputError(
                f"Node '{cycle}' is on a cycle with no delay: no neuron in it holds a value for a step."
            ) from None

        first_receivers = {}
        for name, neurons in self._neuron_nodes.items():
            with at_node(name):
                drive = builder.reshape(self._arriving_at(name), neurons.emitted.shape)
                for receiver in neurons.receivers:
                    builder.feed(receiver, builder.scale(drive, neurons.input_gain))
                    first_receivers[receiver] = neurons.receivers[0]

        output = builder.realise(self._signals[self._graph.output]).source
        if output in builder.inputs:
            raise InputError(f"Node '{self._graph.output}' only repeats the input.")
        projections = _delay_back_edges(list(builder.populations), builder.projections, first_receivers)
        net = Network(builder.populations, projections, output)
        delays = [node.delay for node in self._graph.nodes.values() if isinstance(node, nir.Delay)]
        if any(np.ptp(delay) for delay in delays):
            return _with_joined_delays(net)
        return net

    def _node_after(self, name: str) -> Any:
        """Return the first node that the node called `name` feeds, or None."""
        targets = (target for target, sources in self._graph.sources.items() if name in sources)
        return self._graph.nodes.get(next(targets, ""))

    def _emitted_by(self, name: str) -> Signal:
        if name in self._signals:
            return self._signals[name]
        if name in self._in_progress:
            raise _CycleError(name)
        self._in_progress.add(name)
        try:
            with at_node(name):
                self._signals[name] = self._convert(name)
        finally:
            self._in_progress.remove(name)
        return self._signals[name]

    def _arriving_at(self, name: str) -> Signal:
        """NIR adds up all that a node's edges bring."""
        signals = [self._emitted_by(source) for source in self._graph.sources[name]]
        return self._builder.total(name, signals)

    def _convert(self, name: str) -> Signal:
        node = self._graph.nodes[name]
        if not nir_neurons.is_neuron(node):
            return nir_nodes.apply_linear(self._builder, name, node, self._arriving_at(name), self._convention.dt)
        shape = self._neuron_shape(name)
        neurons = nir_neurons.add_neurons(self._builder, name, shape, self._convention, self._resets.get(name))
        self._neuron_nodes[name] = neurons
        return neurons.emitted

    def _neuron_shape(self, name: str) -> Shape:
        """Return the shape of a neuron node's input. Some exporters declare a single neuron for a whole layer."""
        declared = nir_nodes.declared_shape(self._graph.nodes[name])
        for source in self._graph.sources[name]:
            try:
                x = self._emitted_by(source)
            except _CycleError:  # this source is feedback from the neurons themselves
                continue
            # Neurons that are declared as an image stay one, so that a convolution can follow them.
            keeps_image = len(declared) == nir_nodes.IMAGE_RANK and len(x.shape) != nir_nodes.IMAGE_RANK
            if keeps_image and math.prod(declared) == x.size:
                return declared
            return x.shape
        return declared


def _delay_back_edges(
    names: Sequence[str], projections: Sequence[Projection], first_receivers: Mapping[str, str]
) -> list[Projection]:
    """Give a delay of one step to the projection that closes each cycle with no delay.

    Those are the back edges of a depth-first search, which starts from the populations in `names` in their order.
    Populations that take the same node's input must get it at the same time. So the search takes each of them for
    the first, which `first_receivers` names.
    """
    outgoing: dict[str, list[Projection]] = {name: [] for name in names}
    for projection in projections:
        if projection.delay == 0:
            outgoing[projection.source].append(projection)

    back_edges = set()
    visited = set()
    for root in names:
        if root in visited:
            continue
        # The populations on the way from the root, in order, each with the edges that it has yet to follow.
        path: dict[str, Iterator[Projection]] = {root: iter(outgoing[root])}
        while path:
            deepest = next(reversed(path))
            visited.add(deepest)
            edge = next(path[deepest], None)
            if edge is None:
                del path[deepest]
                continue
            target = first_receivers.get(edge.target, edge.target)
            if target in path:
                back_edges.add(edge)
            elif target not in visited:
                path[target] = iter(outgoing[target])
    return [replace(projection, delay=1) if projection in back_edges else projection for projection in projections]


def _with_joined_delays(net: Network) -> Network:
    """Make one `Delayed` projection of those between two populations that differ in delay, and share no synapse."""
    projections: list[Projection] = []
    for (source, target), group in groupby(net.projections, attrgetter("source", "target")):
        parts = list(group)
        if len({part.delay for part in parts}) == 1 or any(isinstance(part, Conv) for part in parts):
            projections += parts
            continue
        synapses = [sparse.find(net.matrix(part)) for part in parts]
        post, pre, weight = (np.concatenate(column) for column in zip(*synapses, strict=True))
        if np.unique([post, pre], axis=1).shape[1] < len(weight):
            projections += parts
            continue
        delays = np.repeat([part.delay for part in parts], [len(weights) for _, _, weights in synapses])
        projections.append(Delayed(source, target, weight, pre=pre, post=post, delays=delays))
    return replace(net, projections=projections)


def _as_integer(net: Network, gains: Mapping[str, float]) -> Network:
    """Restore an integer network that release 0.1.0 wrote, by rounding away the float errors of scaling by `dt`."""
    populations = dict(net.populations)
    for name, neurons in net.neurons.items():
        rounded: dict[str, Any] = {field: np.rint(values) for field, values in neurons.parameters.items()}
        populations[name] = replace(neurons, gain=gains.get(name, 1), **rounded)
    projections = [_with_whole_weights(projection) for projection in net.projections]
    return replace(net, populations=populations, projections=projections, integer=True)


def _with_whole_weights(projection: Projection) -> Projection:
    """Round the weights, and move the greatest power of two that divides them all into the exponent."""
    weight = np.rint(projection.weight)
    exponent = _MAX_RESTORED_EXPONENT
    while not is_whole(weight / 2**exponent):
        exponent -= 1
    return replace(projection, weight=weight / 2**exponent, exponent=exponent)
