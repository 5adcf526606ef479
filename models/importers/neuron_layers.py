"""Follow the calls of one neuron module while a model is traced, and give it its populations.

The module's *drive* is the signal that it takes in, and its *state* is what it keeps from step to step. The populations
are added at the first call. They are fed only after the last one, when the drive has all of its feedback.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spikerig.models.importers.adapters import Adapter, State, as_array
from spikerig.models.importers.builder import Signal
from spikerig.models.importers.circuits import MAIN, RESETS_OF_GIVEN_VOLTAGE, Link, circuit_for
from spikerig.models.importers.history import CHANGES_OVER_TIME
from spikerig.models.importers.tags import LayoutError, RefusedValueError, Value
from spikerig.models.importers.tracer import Tracer
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Dense, OneToOne
from spikerig.models.neurons import LIF
from spikerig.models.neurons.membrane import steady_factor
from spikerig.support.arrays import Array, Shape, as_parameter, per_neuron
from spikerig.support.errors import UnsupportedError

_MAX_CORRECTIONS = 16  # steps at which a constant part of the drive may differ from its lasting value
# A boost gives each step a share of the threshold that outweighs the leak by a margin. The odd values avoid ties.
_BOOST_MARGIN = 1.37
_LEAST_BOOST = 0.61
_GIVEN_SPIKES = "the model passes its spikes back in the place of its voltage"


class DroppedStateError(LayoutError):
    """Neurons were not given their last state, but rest or their spikes. That has an exact form if it is always so."""


class Layer:
    """One neuron module of the model.

    Attributes:
        name: The module's name.
        is_stateless: Whether the model must drop the module's state at every step, so that it has no memory.
        is_given_spikes: Whether a stateless module is given its last spikes as its voltage, and not rest.
        remarks: The clauses that its adapter has for a notice.
        parts: What each of its populations emits, once it has been called.
        outputs: What the module has returned in this run, as (samples, neurons) for each step.
        inexact_voltage: The population that stands for its voltage, if that is wrong once the neurons fire.
        boost: What is added to the module's input, to make silent neurons fire.
    """

    def __init__(self, name: str, module: nn.Module, adapter: Adapter, tracer: Tracer, is_stateless: bool) -> None:
        self.name = name
        self.is_stateless = is_stateless
        self.is_given_spikes = False
        self.parts: dict[str, Signal] = {}
        self.outputs: list[Tensor] = []
        self.inexact_voltage: str | None = None
        self.boost: Tensor | None = None
        self._usual_input: Array | None = None  # unless the module has weights of its own
        self._first_input = torch.empty(0)  # its tags
        self._voltage_tags = torch.empty(0)  # of the last step
        self._output_tags = torch.empty(0)  # of the last call
        self._adapter = adapter
        self._tracer = tracer
        self._own_equations = adapter.equations(module)
        self._equations = self._own_equations.without_memory() if is_stateless else self._own_equations
        self.remarks = adapter.remarks(module)
        self._drives: dict[int, Signal] = {}  # by step
        self._feedback: Signal | None = None
        self._feeds_back_at_rest = adapter.feeds_back_at_rest(module)
        self._state: State = {}

    def follow(
        self, module: nn.Module, forward: Callable[..., Any], kept: Container[int], *args: Any, **kwargs: Any
    ) -> Any:
        """Run `forward` unwatched, and tag what it returns. `kept` has the ids of tensors from before this run."""
        tracer = self._tracer
        adapter = self._adapter
        x, *state_args = args
        weighted = adapter.weigh_input(module, x)
        current = adapter.input_by_step(module, weighted)
        with tracer.paused():
            drives, moments = self._read_drives(current)
            state = adapter.state_before(module, *args, **kwargs)
            if self.is_stateless:
                self._check_state_is_dropped(state, n_steps=len(drives))
            elif self.outputs:
                self._check_state_is_kept(state)
            if not self.parts:
                self._add_populations(module, drives[0], self._start_voltage(state, drives[0].shape, kept))
            self._drives.update(enumerate(drives, len(self.outputs)))

            if not self.outputs:
                self._first_input = tracer.twin(x).clone()
            if weighted is x:
                self._usual_input = current.reshape(-1, *self._shape).mean(0).numpy()

            result = forward(x if self.boost is None else x + self.boost, *state_args, **kwargs)
            self._tag_state(module, adapter.state_after(module, result), moments)
            self._tag_output(module, result, moments)
        return result

    def is_continued_by(self, x: Tensor, state: State) -> bool:
        """Tell whether a call of the module belongs to this layer, and not to another with a state of its own."""
        voltage = state.get("voltage")
        if voltage is not None and self._tracer.is_tracked(voltage):
            return torch.equal(self._tracer.twin(voltage), self._voltage_tags)
        return not self.outputs or torch.equal(self._tracer.twin(x), self._first_input)

    def excite(self, net: Network) -> Network:
        """From now on, add enough to the module's input to make it fire. Return `net` with the same change."""
        equations = self._equations
        driven = [self.parts[part].source for part in self._circuit.driven if self.parts[part].source in net.neurons]
        gain = np.asarray(equations.input_gain)
        if self._usual_input is None or equations.threshold is None or not gain.all():
            return net
        if np.isinf(equations.threshold).any() or (len(driven) > 1 and self._voltage.source in driven):
            return net  # a copy of the voltage lacks the resets, if the neurons cannot fire without a boost
        distance = np.abs(np.subtract(equations.threshold, equations.rest))
        n_steps = self._tracer.timeline.n_steps
        steps_of_charge = np.minimum(steady_factor(np.asarray(equations.voltage_decay)), n_steps)
        share = np.maximum(_BOOST_MARGIN / steps_of_charge, _LEAST_BOOST)
        boost = distance * share / gain - self._usual_input
        self.boost = torch.tensor(boost)
        boosted = {name: net.neurons[name].with_constant_drive(boost * gain) for name in driven}
        return replace(net, populations={**net.populations, **boosted})

    def emitted(self) -> Array:
        """Return what the main population should have emitted in this run, as (samples, steps, neurons)."""
        n_steps = self._tracer.timeline.n_steps
        if len(self.outputs) != n_steps:
            self._tracer.history.settle(self._drives)  # a module that serves two layers is the likelier cause
            raise LayoutError(f"the example has {n_steps} steps, but it runs for {len(self.outputs)}")
        outputs = torch.stack(self.outputs, dim=1).numpy()
        if self._equations.threshold is None:
            return np.asarray(outputs - per_neuron(self._parameter(self._equations.rest), self._shape))
        return np.asarray(outputs != 0)

    def connect(self) -> None:
        """Feed the populations their drive, and link them. This is called once, after the whole run."""
        builder = self._tracer.builder
        drive, corrections = self._tracer.history.settle(self._drives)
        if self._feedback:
            drive = builder.total(self.name, [drive, self._tracer.delayed(self._feedback, 1)])
            if self._feedback.bias.any() and not self._feeds_back_at_rest:
                corrections[0] = corrections.get(0, 0) - np.broadcast_to(self._feedback.bias, drive.shape)
        drive = builder.scale(self._corrected(drive, corrections), self._parameter(self._equations.input_gain))
        drive = self._with_given_voltage(drive) if self.is_stateless else self._with_first_jump(drive)
        for part in self._circuit.driven:
            builder.feed(self.parts[part].source, drive)

        links = list(self._circuit.links)
        if self._circuit.voltage_resets != () and self._can_fire(drive):
            links += self._circuit.voltage_resets or []
            if self._circuit.voltage_resets is None:
                self.inexact_voltage = self.parts[self._circuit.voltage].source
        builder.projections += [self._projection(link) for link in links]

    @property
    def _shape(self) -> Shape:
        return self.parts[MAIN].shape

    def _parameter(self, values: Array | float) -> Array:
        return as_parameter(_without_batch_axis(values, self._shape), self._shape, "A parameter")

    def _projection(self, link: Link) -> OneToOne:
        source = self.parts[link.source].source
        return OneToOne(source, self.parts[link.target].source, self._parameter(link.weight), delay=link.delay)

    def _read_drives(self, current: Tensor) -> tuple[list[Signal], Tensor]:
        """Return the drive at each step of a call, and the moments of those steps, as (steps, samples)."""
        tracer = self._tracer
        timeline = tracer.timeline
        first_step = len(self.outputs)
        steps = torch.arange(first_step, first_step + len(current))
        if first_step + len(current) > timeline.n_steps:
            raise LayoutError(
                f"it runs for more than the example's {timeline.n_steps} steps. "
                "If one neuron module serves two layers, its state is shared, which has no exact form"
            )
        has_batch_axis = current.ndim > 1 and current.shape[1] == timeline.n_samples
        if not has_batch_axis and timeline.n_samples > 1:
            raise LayoutError(f"it is not given the example's {timeline.n_samples} samples and their steps in order")
        shape = tuple(current.shape[1 + has_batch_axis :])

        drives = []
        twin = tracer.twin(current)
        for index, step in enumerate(steps.tolist()):
            frame = current[index]
            if (twin[index] >= 0).any():
                tracer.twins[frame] = twin[index]
            drives.append(self._read_drive(frame, shape, step))
        return drives, timeline.at(steps[:, None])

    def _read_drive(self, frame: Tensor, shape: Shape, step: int) -> Signal:
        tracer = self._tracer
        timeline = tracer.timeline
        if not tracer.is_tracked(frame):  # as before the first input has passed a delay
            nothing = Value(tracer.once(Signal, self.name, shape or (1,), ()), timeline.at(step))
            return tracer.scale(nothing, shift=frame).signal
        signal, moments = tracer.read(frame, shape)
        time = int(timeline.time_of(moments).max())
        if not torch.equal(moments.flatten(), timeline.at(time)) or step < time != timeline.always:
            raise LayoutError(f"it is not given the {timeline.n_steps} steps in order")
        return signal if time == timeline.always else tracer.delayed(signal, step - time)

    def _start_voltage(self, state: State, shape: Shape, kept: Container[int]) -> Array:
        """Return the voltage from which the neurons start, and refuse any other start that is not at rest."""
        start = np.asarray(self._equations.rest, float)
        for name, value in state.items():
            if value is None:
                continue
            if self._tracer.is_tracked(value):
                raise UnsupportedError(f"its {name} at the start depends on the input")
            values = as_array(value)
            if name == "voltage" and id(value) not in kept:
                rows = values.reshape(-1, *shape) if values.size >= math.prod(shape) else values[None]
                if (rows != rows[0]).any():
                    raise UnsupportedError("its start voltage differs from sample to sample, as a random one does")
                start = rows[0].flat[0] if np.ptp(rows) == 0 else rows[0]
            elif (values != (start if name == "voltage" else 0)).any():
                raise UnsupportedError(
                    f"its {name} is not at rest at the start. If the model keeps state from an earlier call, reset it"
                )
        return np.asarray(start)

    def _check_state_is_kept(self, state: State) -> None:
        if self._holds_last_spikes(state):
            has_exact_form = len(state) == 1 and self._equations.reset in (*RESETS_OF_GIVEN_VOLTAGE, "none")
            raise DroppedStateError(_GIVEN_SPIKES) if has_exact_form else UnsupportedError(_GIVEN_SPIKES)
        for name, kept in self._state.items():
            given = state.get(name)
            if not isinstance(given, Tensor) or given.shape != kept.shape or not torch.equal(given, kept):
                is_dropped = self._is_at_rest(state) and not self._feedback
                error = DroppedStateError if is_dropped else LayoutError
                raise error(f"the model resets, drops or changes its {name} between one step and the next")

    def _check_state_is_dropped(self, state: State, n_steps: int) -> None:
        """Every step after the first must start in the same way: from rest, or from the last spikes."""
        if len(self.outputs) == 1:
            self.is_given_spikes = self._holds_last_spikes(state)
        expects_spikes = self.is_given_spikes and self.outputs
        is_dropped = self._holds_last_spikes(state) if expects_spikes else self._is_at_rest(state)
        if n_steps > 1 or not is_dropped:
            raise LayoutError("the model resets its state between some steps, and keeps it between others")

    def _holds_last_spikes(self, state: State) -> bool:
        voltage = state.get("voltage")
        if self._equations.threshold is None or not isinstance(voltage, Tensor):
            return False
        return torch.equal(self._tracer.twin(voltage), self._output_tags)

    def _is_at_rest(self, state: State) -> bool:
        for name, value in state.items():
            rest = self._equations.rest if name == "voltage" else 0
            if value is not None and (self._tracer.is_tracked(value) or (as_array(value) != rest).any()):
                return False
        return True

    def _add_populations(self, module: nn.Module, drive: Signal, start_voltage: Array) -> None:
        tracer = self._tracer
        builder = tracer.builder
        numbers = {name: value for name, value in vars(self._equations).items() if isinstance(value, np.ndarray)}
        fitted: dict[str, Any] = {name: _without_batch_axis(value, drive.shape) for name, value in numbers.items()}
        self._equations = replace(self._equations, **fitted)
        self._circuit = circuit_for(self._equations, drive.shape, start_voltage)
        for suffix, neurons in self._circuit.parts.items():
            self.parts[suffix] = builder.add(self.name + suffix, neurons)
            tracer.history.free.add(self.parts[suffix].source)
        first_drive = builder.scale(drive, self._parameter(self._equations.input_gain))
        for suffix in self._circuit.driven:
            builder.bound_by(self.parts[suffix].source, first_drive)

        self._voltage = builder.scale(self.parts[self._circuit.voltage], 1, self._parameter(self._equations.rest))
        spikes = builder.scale(self.parts[MAIN], self._parameter(self._equations.output_gain))
        self._output = self._voltage if self._equations.threshold is None else spikes
        self._trace_feedback(module)

    def _trace_feedback(self, module: nn.Module) -> None:
        tracer = self._tracer
        spikes = torch.zeros(tracer.timeline.n_samples, *self._shape)
        tracer.write(spikes, Value(self._output, tracer.timeline.at(0)))
        with tracer.paused(False):
            feedback = self._adapter.feedback(module, spikes)
        if feedback is not None:
            self._feedback = tracer.reshaped(tracer.read(feedback, tuple(feedback.shape[1:])).signal, self._shape)

    def _tag_output(self, module: nn.Module, result: Any, moments: Tensor) -> None:
        if isinstance(result, list):  # of steps
            for output, step_moments in zip(result, moments, strict=True):
                self._tracer.write(output, Value(self._output, step_moments))
            steps = torch.stack(result)
        else:
            output = result[0] if isinstance(result, tuple) else result
            self._tag_steps(module, output, Value(self._output, moments))
            self._output_tags = self._tracer.twin(output).clone()
            steps = self._adapter.by_step(module, output)
        self.outputs += list(steps.reshape(*moments.shape, -1).clone())

    def _tag_steps(self, module: nn.Module, x: Tensor, value: Value) -> None:
        """Tag `x`, which is laid out as the module's output, with a value whose moments are (steps, samples)."""
        in_step_order = self._adapter.by_step(module, x)
        self._tracer.write(in_step_order, value)
        tags = torch.empty(x.shape, dtype=torch.int64)
        self._adapter.by_step(module, tags).copy_(self._tracer.twins[in_step_order])
        self._tracer.twins[x] = tags

    def _tag_state(self, module: nn.Module, state: State, moments: Tensor) -> None:
        tracer = self._tracer
        self._state = {}
        for name, tensor in state.items():
            if not isinstance(tensor, Tensor):
                continue
            if name == "voltages":
                self._tag_steps(module, tensor, Value(self._voltage, moments))
                continue
            self._state[name] = tensor.clone()
            if name in ("voltage", "spikes"):
                tracer.write(tensor, Value(self._voltage if name == "voltage" else self._output, moments[-1]))
                if name == "voltage":
                    self._voltage_tags = tracer.twin(tensor)
            else:
                cause = UnsupportedError(f"its {name} is used outside it, and only its spikes and its voltage can be")
                tracer.refuse(tensor, RefusedValueError(self.name, cause))

    def _with_given_voltage(self, drive: Signal) -> Signal:
        """Add to the `drive` of stateless neurons what they carry over from the voltage that they are given."""
        builder = self._tracer.builder
        equations = self._own_equations
        from_rest = self._parameter(equations.carried_over(equations.rest))
        drive = builder.scale(drive, 1, from_rest)
        if not self.is_given_spikes:
            return drive
        from_spike = self._parameter(equations.carried_over(equations.output_gain))
        last_spikes = self._tracer.delayed(self.parts[MAIN], 1)
        return builder.total(self.name, [drive, builder.scale(last_spikes, from_spike - from_rest)])

    def _with_first_jump(self, drive: Signal) -> Signal:
        """Add the circuit's first jump to `drive`, and take it out of the synaptic current again a step later."""
        jump = np.broadcast_to(self._circuit.first_jump, self._shape)
        by_step = enumerate([jump, -jump * self._equations.current_decay])
        return self._corrected(drive, {step: values for step, values in by_step if values.any()})

    def _corrected(self, drive: Signal, corrections: dict[int, Array]) -> Signal:
        """Add constants to `drive` at some of the first steps. They come from a neuron that fires only at step 0."""
        if not corrections:
            return drive
        if max(corrections) >= _MAX_CORRECTIONS:
            raise UnsupportedError(CHANGES_OVER_TIME)
        start = self._tracer.once(_start_pulse, self._tracer).source
        terms = [Dense(start, "", values.reshape(-1, 1), delay=step) for step, values in corrections.items()]
        return replace(drive, terms=(*drive.terms, *terms))

    def _can_fire(self, drive: Signal) -> bool:
        """Tell whether any input could bring a neuron to its threshold within a sample's steps."""
        equations = self._equations
        n_steps = self._tracer.timeline.n_steps
        builder = self._tracer.builder
        sources = [builder.neurons.get(term.source) for term in drive.terms]
        if any(source and source.state_names and not source.emits_spikes for source in sources):
            return True  # the bounds of a leaky integrator are not final until it has all of its feedback
        highest = np.maximum(builder.bounds_of(drive).high, 0)
        for decay in (equations.current_decay, equations.voltage_decay):
            highest = highest * np.minimum(steady_factor(np.asarray(decay)), n_steps)
        start = self._circuit.parts[self._circuit.voltage].parameters["start_voltage"]
        return bool(np.any(highest + np.maximum(start, 0) + equations.rest >= equations.threshold))


def _start_pulse(tracer: Tracer) -> Signal:
    return tracer.builder.add("start", LIF((1,), threshold=0.5, start_voltage=1))


def _without_batch_axis(values: Array | float, shape: Shape) -> Array:
    """Drop leading axes of length 1 that a parameter has beyond the neurons' own, as in (1, C, 1, 1)."""
    array = np.asarray(values)
    while array.ndim > len(shape) and len(array) == 1:
        array = array[0]
    return array
