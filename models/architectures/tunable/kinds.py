"""Each kind of neuron in torch, with gradients. This is the only module of fine-tuning that tells kinds apart.

A neuron's *drive* is the weighted sum of its inputs. Sequences are (batch, steps, neurons), with the neurons flat.
A spike has no derivative, so a smooth *surrogate* takes its place. Its width and its slope follow each neuron's *span*:
the distance from its reset to its threshold. So the gradients do not depend on the units of the voltage.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from spikerig.models.kernels import lif_torch
from spikerig.models.kernels.sequences import passes, plain
from spikerig.models.kernels.sequences.dynamics import Dynamics
from spikerig.models.neurons import LIF, Graded, Integrator, Neuron
from spikerig.support.arrays import Array, per_neuron

Kind = TypeVar("Kind", bound=Neuron)
Leaky = TypeVar("Leaky", bound=LIF | Integrator)

_SHARPNESS = 5.0  # of the surrogate, for a span of 1
_LEAST_SPAN = 0.1  # as a share of the population's median
_LONGEST_MEMORY = 100  # the most steps of input that an integrator is taken to hold, when it loses its memory


class Simpler(NamedTuple):
    """Neurons that lack a feature of some others, and what to tell the user. The words follow the population's name.

    `drive_factor` is what the weights into them must be multiplied by.
    """

    neurons: Neuron
    change: str
    drive_factor: float = 1.0


class TorchNeurons(ABC, Generic[Kind]):
    """One population for one batch.

    Args:
        neurons: The population.
        bias: What takes the place of its `bias_field`. It sets the type and the device of all else.
        integer: Whether to compute as the chip does.
    """

    bias_field: ClassVar[str]  # the one parameter that learns

    def __init__(self, neurons: Kind, bias: Tensor, integer: bool) -> None:
        self.neurons: Kind = neurons
        self.bias = bias.expand(neurons.shape).flatten()
        self.integer = integer

    @abstractmethod
    def step(self, drive: Tensor) -> Tensor:
        """Take the next step with a `drive` of (batch, neurons), and return what is emitted."""

    def run(self, drive: Tensor) -> Tensor:
        """Take all the steps of a sequence."""
        return torch.stack([self.step(step_drive) for step_drive in drive.unbind(1)], dim=1)

    def layer(self) -> SpikingLayer | None:
        """Return these neurons as `passes.fire` takes them, if it can run them."""
        return None

    @classmethod
    def simpler(cls, neurons: Kind) -> Simpler | None:
        """Return the neurons without one feature that a chip may lack, or None if they have no such feature."""
        return None

    def _flat(self, values: Array) -> Tensor:
        return self.bias.new_tensor(per_neuron(values, self.neurons.shape))


class SpikingLayer(NamedTuple):
    """LIF neurons for `passes.fire`, with a value for each neuron in every tensor.

    `slope` is the surrogate's at the threshold, which is 1 in the kernel.
    """

    dynamics: Dynamics
    current_bias: Tensor
    slope: Tensor


def with_gradient_factor(x: Tensor, factor: Tensor | float) -> Tensor:
    """Return the values of `x`, through which the gradient passes back multiplied by `factor`."""
    if not x.requires_grad:
        return x
    same = x.view_as(x)
    same.register_hook(lambda gradient: gradient * factor)
    return same


class _Graded(TorchNeurons[Graded]):
    bias_field = "bias"

    def step(self, drive: Tensor) -> Tensor:
        total = drive + self.bias
        return total.relu() if self.neurons.rectify else total

    def run(self, drive: Tensor) -> Tensor:
        return self.step(drive)  # they have no memory


class _Leaky(TorchNeurons[Leaky]):
    """What the kinds with a current and a voltage share. By these parameters alone, they never fire."""

    bias_field = "voltage_bias"

    def __init__(self, neurons: Leaky, bias: Tensor, integer: bool) -> None:
        super().__init__(neurons, bias, integer)
        self.current_decay = self._flat(neurons.current_decay)
        self.current_bias = self._flat(neurons.current_bias)
        self.voltage_decay = self._flat(neurons.voltage_decay)
        self.start_voltage = self._flat(neurons.start_voltage)
        self.lif = lif_torch.LifParameters(
            threshold=torch.inf,
            voltage_decay=self.voltage_decay,
            voltage_bias=self.bias,
            current_decay=self.current_decay if neurons.current_decay.any() else None,
            current_bias=self.current_bias if neurons.current_bias.any() else None,
            integer=integer,
        )
        self._state: lif_torch.LifState | None = None

    def _advance(self, drive: Tensor) -> lif_torch.LifState:
        before = self._state or lif_torch.at_rest(drive, drive.dtype, self.start_voltage)
        self._state = lif_torch.step(self.lif, before, drive)
        return self._state


class _Integrator(_Leaky[Integrator]):
    def step(self, drive: Tensor) -> Tensor:
        return self._advance(drive).voltage

    def run(self, drive: Tensor) -> Tensor:
        if self.integer:  # the kernels do not truncate
            return super().run(drive)
        current = drive + self.current_bias
        if self.neurons.current_decay.any():
            current = passes.leaky_sum(current, self.current_decay)
        added = current + self.bias
        added[:, 0] += self.voltage_decay * self.start_voltage
        return passes.leaky_sum(added, self.voltage_decay)

    @classmethod
    def simpler(cls, neurons: Integrator) -> Simpler | None:
        """Graded units emit at once what a steady drive would build up to."""
        current_memory = 1 / np.maximum(1 - neurons.current_decay, 1 / _LONGEST_MEMORY)
        voltage_memory = 1 / np.maximum(1 - neurons.voltage_decay, 1 / _LONGEST_MEMORY)
        bias = (neurons.current_bias * current_memory + neurons.voltage_bias) * voltage_memory
        factor = float(np.mean(current_memory * voltage_memory))
        return Simpler(Graded(neurons.shape, bias=bias), "has lost its memory, and passes its input on at once", factor)


class _Lif(_Leaky[LIF]):
    def __init__(self, neurons: LIF, bias: Tensor, integer: bool) -> None:
        super().__init__(neurons, bias, integer)
        self.threshold = self._flat(neurons.threshold)
        self.slope = self._flat(1 / _span(neurons))
        self.sharpness = _SHARPNESS * self.slope
        self.lif = self.lif._replace(
            threshold=self.threshold,
            reset_voltage=self._flat(neurons.reset_voltage),
            subtracts=neurons.reset == "subtract",
            refractory=neurons.refractory,
            inclusive=neurons.inclusive,
            reset_delay=neurons.reset_delay,
        )

    def step(self, drive: Tensor) -> Tensor:
        state = self._advance(drive)
        if not state.charged.requires_grad:
            return state.spikes.to(drive.dtype)
        return state.spikes + plain.surrogate(state.charged - self.threshold, self.sharpness) * self.slope

    def layer(self) -> SpikingLayer | None:
        if self.integer or self.neurons.refractory:
            return None
        threshold = self.threshold
        if self.neurons.inclusive:
            threshold = threshold.nextafter(threshold.new_tensor(-torch.inf))
        dynamics = Dynamics(
            self.current_decay,
            self.voltage_decay,
            self.bias,
            threshold,
            reset="subtract-delayed" if self.neurons.reset_delay else self.neurons.reset,
            reset_voltage=self.lif.reset_voltage,
            start_voltage=self.start_voltage,
            sharpness=self.sharpness,
        )
        return SpikingLayer(dynamics, self.current_bias, self.slope)

    @classmethod
    def simpler(cls, neurons: LIF) -> Simpler | None:
        if neurons.refractory:
            return Simpler(replace(neurons, refractory=0), "has lost its refractory period")
        if neurons.reset == "subtract":
            return Simpler(replace(neurons, reset="value", reset_delay=False), "resets to zero, and not by subtraction")
        return None


def _span(neurons: LIF) -> Array:
    """Where the threshold is not above the reset, as when it has been shifted to zero, the start stands for it."""
    span = neurons.threshold - neurons.reset_voltage
    span = np.where(span > 0, span, np.abs(neurons.threshold - neurons.start_voltage))
    usual = np.median(span[span > 0]) if span.any() else 1 / _LEAST_SPAN
    return np.asarray(np.maximum(span, _LEAST_SPAN * usual))


KINDS: dict[type, type[TorchNeurons[Any]]] = {LIF: _Lif, Integrator: _Integrator, Graded: _Graded}
