"""The ONNX writer's table of kinds: the operators that stand for each kind of population and of projection.

Each function adds nodes to a `Graph`, in which a value is known by its name, a string. *Activity* (what a population
emits) and *drive* (the weighted sum of its inputs) are float32, and the state of neurons is float64. The equations are
those of `docs/semantics.md`.

This module does not import `onnx`, so the `onnx` backend can read `KINDS` without loading that library.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from spikerig.models.chips import STATE_MAX
from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Conv, Dense, OneToOne, Projection, Sparse
from spikerig.models.neurons import LIF, Graded, Input, Integrator
from spikerig.models.neurons.membrane import Membrane
from spikerig.support.arrays import Array

if TYPE_CHECKING:
    from spikerig.models.formats.onnx_graph import Graph


StartState: TypeAlias = dict[str, Array | float]


class StepResult(NamedTuple):
    """The values that one step of a population computes."""

    emitted: str
    state: dict[str, str]  # the next value of each state variable


class NeuronMapping(NamedTuple):
    """How one kind of neuron is written.

    Attributes:
        start: Returns the variables that a population keeps between steps, each with its value before the first.
        add_step: Adds one step. It takes the graph, the population, its state, its drive, and whether the network is
            an integer one.
    """

    start: Callable[[Any], StartState]
    add_step: Callable[[Graph, Any, dict[str, str], str, bool], StepResult]


def add_encoding(graph: Graph, port: Input, given: str, integer: bool) -> str:
    """Add the nodes by which `port` encodes the values that are `given`, and return what it emits."""
    shifted = graph.add("Sub", graph.to_float64(given), port.offset)
    encoded = graph.add("Mul", shifted, port.scale)
    if integer:
        encoded = graph.add("Round", encoded)
    return graph.to_float32(encoded)


def _graded_start(graded: Graded) -> StartState:
    return {}


def _add_graded_step(graph: Graph, graded: Graded, state: dict[str, str], drive: str, integer: bool) -> StepResult:
    total = graph.add("Add", drive, graph.constant(graded.bias, np.float32))
    if graded.rectify:
        total = graph.add("Relu", total)
    return StepResult(total, {})


def _membrane_start(neurons: Membrane) -> StartState:
    start: StartState = {"voltage": neurons.start_voltage}
    if np.any(neurons.current_decay):
        start["current"] = 0.0
    return start


def _add_charge(graph: Graph, neurons: Membrane, state: dict[str, str], drive: str, integer: bool) -> dict[str, str]:
    """Return the next voltage before any spike and, if it is part of the state, the next current."""
    next_state = {}
    current = graph.add("Add", graph.to_float64(drive), neurons.current_bias)
    if "current" in state:
        kept_current = _add_decay(graph, state["current"], neurons.current_decay, integer)
        current = graph.add("Add", current, kept_current)
        next_state["current"] = current

    kept_voltage = _add_decay(graph, state["voltage"], neurons.voltage_decay, integer)
    voltage = graph.add("Add", kept_voltage, current)
    voltage = graph.add("Add", voltage, neurons.voltage_bias)
    if "late_reset" in state:
        voltage = graph.add("Sub", voltage, state["late_reset"])
    if integer:
        voltage = graph.add("Max", voltage, -STATE_MAX)
        voltage = graph.add("Min", voltage, STATE_MAX)
    next_state["voltage"] = voltage
    return next_state


def _add_integrator_step(
    graph: Graph, integrator: Integrator, state: dict[str, str], drive: str, integer: bool
) -> StepResult:
    next_state = _add_charge(graph, integrator, state, drive, integer)
    return StepResult(graph.to_float32(next_state["voltage"]), next_state)


def _lif_start(lif: LIF) -> StartState:
    start = _membrane_start(lif)
    if lif.refractory:
        start["refractory_steps_left"] = 0.0
    if lif.reset_delay:
        start["late_reset"] = 0.0  # what the last step's spike takes off the voltage in this step
    return start


def _add_lif_step(graph: Graph, lif: LIF, state: dict[str, str], drive: str, integer: bool) -> StepResult:
    next_state = _add_charge(graph, lif, state, drive, integer)
    voltage = next_state["voltage"]
    spikes = graph.add("GreaterOrEqual" if lif.inclusive else "Greater", voltage, lif.threshold)
    if lif.refractory:
        steps_left = state["refractory_steps_left"]
        is_refractory = graph.add("Greater", steps_left, 0)
        voltage = graph.add("Where", is_refractory, state["voltage"], voltage)
        spikes = graph.add("And", spikes, graph.add("Not", is_refractory))
        counted_down = graph.add("Sub", steps_left, 1)
        next_state["refractory_steps_left"] = graph.add("Where", spikes, lif.refractory, counted_down)

    if lif.reset_delay:
        next_state["late_reset"] = graph.add("Mul", graph.to_float64(spikes), lif.threshold)
        next_state["voltage"] = voltage
    else:
        after_reset = graph.add("Sub", voltage, lif.threshold) if lif.reset == "subtract" else lif.reset_voltage
        next_state["voltage"] = graph.add("Where", spikes, after_reset, voltage)
    return StepResult(graph.to_float32(spikes), next_state)


def _add_decay(graph: Graph, value: str, decay: Array, integer: bool) -> str:
    """Return what is kept of a current or a voltage. The chip truncates it towards zero."""
    kept = graph.add("Mul", value, decay)
    can_be_fractional = (decay % 1).any()
    if not (integer and can_be_fractional):
        return kept
    sign = graph.add("Sign", kept)  # ONNX has no operator that truncates
    magnitude = graph.add("Floor", graph.add("Abs", kept))
    return graph.add("Mul", sign, magnitude)


def _add_dense(graph: Graph, net: Network, dense: Dense, x: str) -> str:
    weight = _add_weight(graph, dense)
    rows = graph.add("Reshape", x, [-1, net[dense.source].size])
    return graph.add("Gemm", rows, weight, transB=1)


def _add_one_to_one(graph: Graph, net: Network, one_to_one: OneToOne, x: str) -> str:
    weight = _add_weight(graph, one_to_one)
    rows = graph.add("Reshape", x, [-1, *net[one_to_one.target].shape])
    return graph.add("Mul", rows, weight)


def _add_conv(graph: Graph, net: Network, conv: Conv, x: str) -> str:
    weight = _add_weight(graph, conv)
    images = graph.add("Reshape", x, [-1, *net[conv.source].shape])
    pads = (*conv.padding, *conv.padding)  # at the start of both axes, and then at their end
    return graph.add("Conv", images, weight, strides=conv.stride, pads=pads, dilations=conv.dilation, group=conv.groups)


def _add_sparse(graph: Graph, net: Network, projection: Sparse, x: str) -> str:
    """ONNX has no sparse product, so each target neuron gathers its sources, and sums them with their weights."""
    matrix = net.matrix(projection)
    n_sources = np.diff(matrix.indptr)
    # One row for each target neuron, padded with weights of zero to the length of the longest.
    is_synapse = np.arange(max(n_sources.max(), 1)) < n_sources[:, None]
    sources = np.zeros(is_synapse.shape, np.int64)
    sources[is_synapse] = matrix.indices
    weights = np.zeros(is_synapse.shape)
    weights[is_synapse] = matrix.data

    rows = graph.add("Reshape", x, [-1, net[projection.source].size])
    gathered = graph.add("Gather", rows, graph.constant(sources, np.int64), axis=1)
    terms = graph.add("Mul", gathered, graph.constant(weights, np.float32))
    return graph.add("ReduceSum", terms, [2], keepdims=0)


def _add_weight(graph: Graph, projection: Projection) -> str:
    return graph.constant(projection.weight * 2.0**projection.exponent, np.float32)


# How each exact type is written. Any other is refused.
NEURONS: dict[type, NeuronMapping] = {
    LIF: NeuronMapping(_lif_start, _add_lif_step),
    Integrator: NeuronMapping(_membrane_start, _add_integrator_step),
    Graded: NeuronMapping(_graded_start, _add_graded_step),
}
# Each of these applies the weights to activity with any number of leading axes, which come back as one axis.
PROJECTIONS: dict[type, Callable[[Graph, Network, Any, str], str]] = {
    Dense: _add_dense,
    OneToOne: _add_one_to_one,
    Conv: _add_conv,
    Sparse: _add_sparse,
}
# The writer gives a `Delayed` projection one sparse product for each of its delays.
KINDS: frozenset[type] = frozenset({Input, *NEURONS, *PROJECTIONS, Delayed})
LATER_FIELDS = frozenset({"reset_delay", "start_voltage"})
