"""What each of NIR's neuron nodes becomes in a network: `LIF` neurons if it fires, and an `Integrator` if not.

`nir_conventions.py` gives the equations, and defines a variable's *leak* and *gain*.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import nir
import numpy as np

from spikerig.models.formats.nir_conventions import Convention
from spikerig.models.formats.nir_nodes import laid_over
from spikerig.models.importers.builder import Builder, Signal
from spikerig.models.importers.circuits import MAIN, Equations, circuit_for
from spikerig.models.ir.projections import OneToOne
from spikerig.models.neurons import LIF, Integrator
from spikerig.support.arrays import Array, Shape, as_finite, as_parameter
from spikerig.support.errors import InputError


class _Dynamics(NamedTuple):
    """Which terms a neuron node's equations have."""

    tau_field: str | None  # the field with the voltage's time constant, or None if the voltage does not leak
    has_current: bool
    fires: bool


_DYNAMICS = {
    nir.I: _Dynamics(None, has_current=False, fires=False),
    nir.IF: _Dynamics(None, has_current=False, fires=True),
    nir.LI: _Dynamics("tau", has_current=False, fires=False),
    nir.LIF: _Dynamics("tau", has_current=False, fires=True),
    nir.CubaLI: _Dynamics("tau_mem", has_current=True, fires=False),
    nir.CubaLIF: _Dynamics("tau_mem", has_current=True, fires=True),
}


class AddedNeurons(NamedTuple):
    """A neuron node in the network, before its input is connected."""

    emitted: Signal
    receivers: tuple[str, ...]  # the populations that each take the node's input
    input_gain: Array  # the factor on that input


def is_neuron(node: Any) -> bool:
    """Tell whether a node becomes a population. Any other is linear."""
    return type(node) in _DYNAMICS or isinstance(node, nir.Threshold)


def has_reset(node: Any) -> bool:
    """Tell whether a node is a neuron that fires and resets."""
    return type(node) in _DYNAMICS and _DYNAMICS[type(node)].fires


def add_neurons(builder: Builder, name: str, shape: Shape, convention: Convention, reset: str | None) -> AddedNeurons:
    """Add a neuron node to `builder`.

    Args:
        builder: The network so far.
        name: The node's name in the convention's graph.
        shape: The shape of its neurons.
        convention: What its numbers mean.
        reset: One of `nir_conventions.RESETS`, if the node fires and resets.
    """
    graph = convention.graph
    node = graph.nodes[name]
    if isinstance(node, nir.Threshold):
        comparators = LIF(shape, voltage_decay=0, threshold=_parameter(node, "threshold", shape))
        spikes = builder.add(name, comparators)
        return AddedNeurons(spikes, (spikes.name,), np.ones(()))

    membrane, input_gain = _membrane(node, shape, convention)
    is_output = graph.sources[graph.output] == [name]
    if reset is None or (reset == "none" and is_output):  # a last layer that never resets is read by its voltage
        voltage = builder.add(name, Integrator(shape, **membrane))
        return AddedNeurons(voltage, (voltage.name,), input_gain)

    firing: dict[str, Any] = {"threshold": _parameter(node, "v_threshold", shape), "inclusive": convention.inclusive}
    if reset == "none":
        voltage = builder.add(f"{name}.voltage", Integrator(shape, **membrane))
        spikes = builder.add(name, LIF(shape, voltage_decay=0, **firing), voltage)
        return AddedNeurons(spikes, (voltage.name,), input_gain)

    if reset == "subtract-now" and convention.subtracts_and_tests:
        if membrane["start_voltage"].any():
            raise InputError(f"{convention.library} writes a v_leak of 0, and this is not: check source (--source).")
        decays = {field: values for field, values in membrane.items() if field.endswith("decay")}
        equations = Equations(reset="subtract and test", input_gain=input_gain, **decays, **firing)
        return _add_circuit(builder, name, shape, equations)

    if reset.startswith("subtract"):
        firing["reset"] = "subtract"
        firing["reset_delay"] = reset == "subtract-delayed"
    else:
        firing["reset_voltage"] = _parameter(node, "v_reset", shape)
        firing["refractory"] = 1 if reset == "zero-delayed" else 0  # a voltage that is held loses that step's input
    spikes = builder.add(name, LIF(shape, **membrane, **firing))
    return AddedNeurons(spikes, (spikes.name,), input_gain)


def _add_circuit(builder: Builder, name: str, shape: Shape, equations: Equations) -> AddedNeurons:
    """Add the linked populations that fire as `equations` say. NIR has no use for the one that emits the voltage."""
    circuit = circuit_for(equations, shape, start_voltage=0)
    parts = {
        suffix: builder.add(name + suffix, neurons)
        for suffix, neurons in circuit.parts.items()
        if suffix != circuit.voltage
    }
    for link in circuit.links:
        weight = as_parameter(link.weight, shape, "A threshold")
        builder.projections.append(OneToOne(parts[link.source].name, parts[link.target].name, weight, delay=link.delay))
    receivers = tuple(part.name for part in parts.values())
    return AddedNeurons(parts[MAIN], receivers, np.asarray(equations.input_gain))


def _membrane(node: Any, shape: Shape, convention: Convention) -> tuple[dict[str, Any], Array]:
    """Return the fields that `LIF` and `Integrator` share, by name, and the gain of the node's input."""
    dynamics = _DYNAMICS[type(node)]
    zero = np.zeros(())
    if dynamics.tau_field:
        tau = _unbounded_parameter(node, dynamics.tau_field, shape)
        leak = convention.leak(tau, dynamics.tau_field)
        gain = convention.voltage_gain(_unbounded_parameter(node, "r", shape), tau, leak, dynamics.fires)
        v_leak = _parameter(node, "v_leak", shape)
    else:
        leak = zero
        gain = convention.leakless_gain(_parameter(node, "r", shape))
        v_leak = zero

    v_reset = _parameter(node, "v_reset", shape) if dynamics.fires else v_leak
    fields = {
        "voltage_decay": 1 - leak,
        "voltage_bias": v_leak * leak,
        "start_voltage": convention.start_voltage(v_leak, v_reset),
    }
    if dynamics.has_current:
        tau = _unbounded_parameter(node, "tau_syn", shape)
        leak = convention.leak(tau, "tau_syn")
        fields["current_decay"] = 1 - leak
        gain = gain * convention.current_gain(_unbounded_parameter(node, "w_in", shape), tau, leak)
    return fields, gain


def _parameter(node: Any, field: str, shape: Shape) -> Array:
    values = as_finite(getattr(node, field), f"its {field}")
    return laid_over(values.astype(float), shape)


def _unbounded_parameter(node: Any, field: str, shape: Shape) -> Array:
    """Return a time constant or its factor, which is infinite where nothing leaks."""
    values = np.asarray(getattr(node, field), float)
    if np.isnan(values).any():
        raise InputError(f"its {field} holds NaN.")
    return laid_over(values, shape)
