"""The leaky integrator: a LIF neuron that never fires, and emits its voltage. `docs/semantics.md` gives its equations.

It serves as a readout, as a synaptic filter between layers, and as the slow variable of an adaptive neuron. Its
*drive* is the weighted sum of its inputs in one step. The drive feeds the current, and the current feeds the voltage.
"""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, Self

import numpy as np

from spikerig.models.chips import STATE_MAX
from spikerig.models.neurons.base import Neuron, State
from spikerig.models.neurons.bounds import DriveBounds, Range, check_width
from spikerig.models.neurons.membrane import (
    charge,
    check_decays,
    check_integer_parameters,
    current_bounds,
    largest_terms,
    steady_factor,
)
from spikerig.support.arrays import Array, Parameter


@dataclass(frozen=True, eq=False)
class Integrator(Neuron):
    """Leaky integrators with a synaptic current. The defaults make a running sum of the drive.

    Attributes:
        shape: The number of units, or their shape.
        voltage_decay: The share of the voltage that is kept from one step to the next.
        current_decay: The share of the current that is kept from one step to the next.
        voltage_bias: What is added to the voltage at each step.
        current_bias: What is added to the current at each step.
        start_voltage: The voltage before the first step.

    Example:
        >>> readout = Integrator(10, voltage_decay=0.9)
    """

    state_names: ClassVar[tuple[str, ...]] = ("current", "voltage")

    _: KW_ONLY
    voltage_decay: Parameter = 1.0
    current_decay: Parameter = 0.0
    voltage_bias: Parameter = 0.0
    current_bias: Parameter = 0.0
    start_voltage: Parameter = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_decays(self)

    @property
    def emits_spikes(self) -> bool:
        return False

    @property
    def has_voltage(self) -> bool:
        """There is no voltage to record apart from the activity, since the voltage is what is emitted."""
        return False

    def at_rest(self, n_samples: int) -> State:
        state = super().at_rest(n_samples)
        state["voltage"] += self.start_voltage
        return state

    def step(self, state: State, drive: Array, integer: bool) -> Array:
        current, voltage = charge(self, state, drive, integer)
        state["current"] = current
        state["voltage"] = voltage
        return voltage

    def with_constant_drive(self, drive: Array) -> Self:
        """Add `drive` to the current's bias. If the current has no memory, the voltage's bias has the same effect."""
        if self.current_decay.any():
            return replace(self, current_bias=self.current_bias + drive)
        return replace(self, voltage_bias=self.voltage_bias + drive)

    def term_sizes(self, values: Array, drive: Array, emitted: Array) -> Array:
        return largest_terms(self, values, drive, is_reset=None)

    def sum_range(self, drive: DriveBounds) -> Range:
        current = current_bounds(self, drive)
        return Range(float(current.low.min()), float(current.high.max()))

    def output_range(self, drive: DriveBounds, integer: bool) -> Range:
        """Bound the voltage by a geometric series. In an integer network it also saturates, so it needs no leak."""
        current = current_bounds(self, drive)
        factor = steady_factor(self.voltage_decay)
        # The voltage never passes the furthest of its start, zero, and where the worst steady current would take it.
        low = np.minimum((current.low + self.voltage_bias) * factor, np.minimum(self.start_voltage, 0)).min()
        high = np.maximum((current.high + self.voltage_bias) * factor, np.maximum(self.start_voltage, 0)).max()
        if integer:
            return Range(max(float(np.floor(low)), -STATE_MAX), min(float(np.ceil(high)), STATE_MAX))
        return Range(float(low), float(high))

    def check_integer(self, name: str, drive: DriveBounds) -> None:
        check_integer_parameters(self, name)
        check_width(f"The current of '{name}'", self.sum_range(drive).magnitude)
