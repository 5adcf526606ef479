"""Write a network in standard ONNX operators. `onnx_kinds.py` has those for each kind of neuron and projection.

The network is written one component at a time, where a component is a single population or a group that feeds itself
in a cycle. Its *drive*, or weighted input, from earlier components is computed for all steps at once. Then a Scan,
which is ONNX's loop, takes the component through time. Inside the model, *activity* (what a population emits) is
(steps, samples, *shape), since a Scan runs along axis 0.

An integer network is exact: its proven sums are below 2^24, where float32 holds every whole number, and its neurons
compute in float64. A float network's sums are float32, the only type for which runtimes have Conv.
"""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import NamedTuple

from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper

from spikerig.models.formats.kind_check import check_kinds
from spikerig.models.formats.onnx_graph import Graph
from spikerig.models.formats.onnx_kinds import KINDS, LATER_FIELDS, NEURONS, PROJECTIONS, StepResult, add_encoding
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Projection
from spikerig.models.passes import split_delays
from spikerig.support.arrays import Shape
from spikerig.support.errors import UnsupportedError
from spikerig.support.file_kinds import ONNX_MODEL
from spikerig.support.files import write_bytes

_OPSET = 18
_IR_VERSION = 8
_MAX_WEIGHTS = 500_000_000  # protobuf holds 2 GB
_OMITTED = ""  # stands for an optional input of an operator that is left out


def write(net: Network, path: str | os.PathLike[str]) -> None:
    """Write `net` to the `.onnx` file at `path`. Its inputs and its `output` are float32 (samples, steps, *shape)."""
    write_bytes(path, to_model(net).SerializeToString(), ONNX_MODEL)


def to_model(net: Network, record: Sequence[str] = (), voltages: bool = False) -> ModelProto:
    """Return `net` as an ONNX model.

    Args:
        net: The network.
        record: Populations whose activity is a further output, called `name:activity`.
        voltages: Whether each recorded population that has a voltage also outputs it, as `name:voltage`.
    """
    check_kinds(net, KINDS, "An ONNX file", LATER_FIELDS)
    if sum(projection.weight.size for projection in net.projections) > _MAX_WEIGHTS:
        raise UnsupportedError(f"An ONNX file holds at most {_MAX_WEIGHTS:,} weights.")

    writer = _Writer(split_delays(net))
    for component in net.components:
        if component[0] not in net.inputs:
            writer.add_component(component)

    writer.add_output("output", net.output, writer.activity[net.output], TensorProto.FLOAT)
    for name in dict.fromkeys(record):
        writer.add_output(f"{name}:activity", name, writer.activity[name], TensorProto.FLOAT)
        if voltages and name in net.with_voltage:
            writer.add_output(f"{name}:voltage", name, writer.voltages[name], TensorProto.DOUBLE)

    model = helper.make_model(
        writer.finish(),
        producer_name="spikerig",
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    properties = {"steps": net.steps, "classes": net.classes, "readout": net.readout}
    helper.set_model_props(model, {key: json.dumps(value) for key, value in properties.items()})
    return model


class _Writer:
    """The model's main graph. It starts with the input ports, and grows by one component at a time.

    Attributes:
        activity: For each population so far, the name of the value that holds what it emits at all steps.
        voltages: The same for the voltages, of those that have any.
    """

    def __init__(self, net: Network) -> None:
        self.activity: dict[str, str] = {}
        self.voltages: dict[str, str] = {}
        self._net = net
        self._graph = Graph()
        self._outputs: list[ValueInfoProto] = []
        for name, port in net.inputs.items():
            self._graph.scope = name
            given = self._graph.add("Transpose", name, perm=_swap_leading_axes(port.shape))
            self.activity[name] = add_encoding(self._graph, port, given, net.integer)
        # The numbers of steps and samples are known only when the model runs. Any input has them.
        last_input = list(net.inputs)[-1]
        self._steps_and_samples = self._graph.add("Shape", self.activity[last_input], end=2)
        self._n_samples = self._graph.add("Slice", self._steps_and_samples, [1], [2])

    def add_component(self, names: Sequence[str]) -> None:
        """Add the populations of one component. Those of every earlier component must have been added."""
        drives = [self._add_outside_drive(name, names) for name in names]
        first = self._net.neurons[names[0]]
        mapping = NEURONS[type(first)]
        if self._net.is_recurrent(names) or mapping.start(first):
            self._add_scan(names, drives)
        else:  # one population with no memory needs no loop
            result = mapping.add_step(self._graph, first, {}, drives[0], self._net.integer)
            self.activity[names[0]] = result.emitted

    def add_output(self, label: str, population: str, value: str, element_type: int) -> None:
        """Make `value`, which belongs to `population`, an output of the model that is called `label`."""
        shape = self._net[population].shape
        self._graph.nodes.append(helper.make_node("Transpose", [value], [label], perm=_swap_leading_axes(shape)))
        self._outputs.append(_declare_batch(label, element_type, shape))

    def finish(self) -> GraphProto:
        """Return the whole graph."""
        inputs = [_declare_batch(name, TensorProto.FLOAT, port.shape) for name, port in self._net.inputs.items()]
        return helper.make_graph(self._graph.nodes, "spikerig", inputs, self._outputs, self._graph.constants)

    def _add_outside_drive(self, name: str, component: Sequence[str]) -> str:
        """Return what reaches a population from outside its component, at all steps."""
        graph = self._graph
        graph.scope = name
        full_shape = graph.add("Concat", self._steps_and_samples, list(self._net[name].shape), axis=0)
        terms = []
        for projection in self._net.incoming[name]:
            if projection.source in component:
                continue
            x = self.activity[projection.source]
            if projection.delay:  # put steps of zeros in front, and drop as many from the end
                x = graph.add("Pad", x, [projection.delay, 0], _OMITTED, [0])
                x = graph.add("Slice", x, [0], [-projection.delay])
            delivered = _add_projection(graph, self._net, projection, x)
            terms.append(graph.add("Reshape", delivered, full_shape))

        if not terms:
            return graph.add("ConstantOfShape", full_shape)  # zeros
        if len(terms) == 1:
            return terms[0]
        return graph.add("Sum", *terms)

    def _add_scan(self, names: Sequence[str], drives: Sequence[str]) -> None:
        """Add the Scan that takes a component through time, given each population's drive from outside."""
        graph = self._graph
        body = _ScanBody(self._net, names, graph)
        initial_state = [self._add_start(slot) for slot in body.slots]

        # A Scan returns its final state, which is not needed, and then the body's other outputs at all steps.
        results = [graph.new_name("result") for _ in body.slots]
        for name in names:
            self.activity[name] = graph.new_name("result")
            results.append(self.activity[name])
        for name in body.with_voltage:
            self.voltages[name] = graph.new_name("result")
            results.append(self.voltages[name])

        step = helper.make_graph(body.graph.nodes, graph.new_name("step"), body.inputs, body.outputs)
        inputs = [*initial_state, *drives]
        scan_name = graph.new_name("neurons")
        graph.nodes.append(helper.make_node("Scan", inputs, results, scan_name, body=step, num_scan_inputs=len(names)))

    def _add_start(self, slot: _Slot) -> str:
        """Return a slot's value before the first step. Nothing has been emitted by then."""
        graph = self._graph
        neurons = self._net[slot.population]
        value = NEURONS[type(neurons)].start(neurons)[slot.variable] if slot.variable else 0
        start = graph.constant(value, helper.tensor_dtype_to_np_dtype(slot.element_type))
        shape = graph.add("Concat", self._n_samples, list(neurons.shape), axis=0)
        return graph.add("Expand", start, shape)


class _Slot(NamedTuple):
    """One array that a Scan carries from step to step: a state variable, or what was emitted some steps ago."""

    population: str
    variable: str | None = None
    steps_ago: int = 0

    @property
    def element_type(self) -> int:
        """Neurons compute in float64, and emit float32."""
        return TensorProto.DOUBLE if self.variable else TensorProto.FLOAT


class _ScanBody:
    """One step of a component, as the graph that a Scan repeats.

    Attributes:
        slots: What is carried from step to step.
        with_voltage: The component's populations that have a voltage.
        inputs: The slots, and then each population's drive from outside.
        outputs: The slots' next values, then what each population emits, and then the voltages.
    """

    def __init__(self, net: Network, names: Sequence[str], parent: Graph) -> None:
        self.graph = Graph(parent)
        self.with_voltage = [name for name in names if name in net.with_voltage]
        self._net = net
        self._inner_projections: list[Projection] = []
        for name in names:
            self._inner_projections += [each for each in net.incoming[name] if each.source in names]
        self.slots = self._list_slots(names)

        self._carried = {slot: self.graph.new_name("state") for slot in self.slots}
        outside_drives = {name: self.graph.new_name("drive") for name in names}
        self.inputs = [self._declare(self._carried[slot], slot.population, slot.element_type) for slot in self.slots]
        self.inputs += [self._declare(outside_drives[name], name, TensorProto.FLOAT) for name in names]

        self._results: dict[str, StepResult] = {}
        for name in names:  # each comes after the sources that reach it with no delay
            self._results[name] = self._add_step(name, outside_drives[name])

        self.outputs: list[ValueInfoProto] = []
        for slot in self.slots:
            self._add_output(self._next_value(slot), slot.population, slot.element_type)
        for name in names:
            self._add_output(self._results[name].emitted, name, TensorProto.FLOAT)
        for name in self.with_voltage:
            self._add_output(self._results[name].state["voltage"], name, TensorProto.DOUBLE)

    def _list_slots(self, names: Sequence[str]) -> list[_Slot]:
        slots = []
        for name in names:
            neurons = self._net.neurons[name]
            slots += [_Slot(name, variable) for variable in NEURONS[type(neurons)].start(neurons)]
        for name in names:
            delays = [projection.delay for projection in self._inner_projections if projection.source == name]
            longest_delay = max(delays, default=0)
            slots += [_Slot(name, steps_ago=age) for age in range(1, longest_delay + 1)]
        return slots

    def _add_step(self, name: str, drive: str) -> StepResult:
        """Add what the component itself sends to a population's `drive`, and then the population's step."""
        graph = self.graph
        graph.scope = name
        neurons = self._net.neurons[name]
        for projection in self._inner_projections:
            if projection.target == name:
                x = self._emitted(projection.source, projection.delay)
                delivered = _add_projection(graph, self._net, projection, x)
                delivered = graph.add("Reshape", delivered, [-1, *neurons.shape])
                drive = graph.add("Add", drive, delivered)
        mapping = NEURONS[type(neurons)]
        state = {variable: self._carried[_Slot(name, variable)] for variable in mapping.start(neurons)}
        return mapping.add_step(graph, neurons, state, drive, self._net.integer)

    def _emitted(self, name: str, steps_ago: int) -> str:
        if steps_ago == 0:
            return self._results[name].emitted
        return self._carried[_Slot(name, steps_ago=steps_ago)]

    def _next_value(self, slot: _Slot) -> str:
        if slot.variable:
            return self._results[slot.population].state[slot.variable]
        return self._emitted(slot.population, slot.steps_ago - 1)

    def _add_output(self, value: str, population: str, element_type: int) -> None:
        copy = self.graph.add("Identity", value)  # each output needs a name of its own
        self.outputs.append(self._declare(copy, population, element_type))

    def _declare(self, value: str, population: str, element_type: int) -> ValueInfoProto:
        return helper.make_tensor_value_info(value, element_type, ["samples", *self._net[population].shape])


def _add_projection(graph: Graph, net: Network, projection: Projection, x: str) -> str:
    return PROJECTIONS[type(projection)](graph, net, projection, x)


def _declare_batch(value: str, element_type: int, shape: Shape) -> ValueInfoProto:
    return helper.make_tensor_value_info(value, element_type, ["samples", "steps", *shape])


def _swap_leading_axes(shape: Shape) -> list[int]:
    """Return the order of axes that turns (samples, steps, *shape) into (steps, samples, *shape), and back."""
    return [1, 0, *range(2, 2 + len(shape))]
