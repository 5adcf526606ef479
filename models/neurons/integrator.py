"""The leaky integrator: a LIF neuron that never fires, and emits its voltage. `docs/semantics.md` gives its equations.

It serves as a readout, as a synaptic filter between layers, and as the slow variable of an adaptive neuron. Its
*drive* is the weighted sum of its inputs in one step. The drive feeds the current, and the current feeds the voltage.
In quantising, the *gain* is the number of integer units in one float unit.
"""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, Self

import numpy as np

from spikerig.models.chips import ACTIVATION_UNIT, BIAS_MAX, DECAY_UNIT, STATE_MAX, WEIGHT_EXPONENT
from spikerig.models.neurons.base import Neuron, State
from spikerig.models.neurons.bounds import DriveBounds, Range, check_width
from spikerig.models.neurons.integer_form import (
    DriveEstimate,
    ErrorEstimate,
    Filter,
    IntegerForm,
    decay_error,
    is_multiple,
    nearest_decay,
    relative_error,
    steady_sum,
    value_scale,
)
from spikerig.models.neurons.membrane import (
    charge,
    check_decays,
    check_integer_parameters,
    current_bounds,
    fields_on_decay_grid,
    fields_with_filter,
    largest_terms,
    rounded_fields,
    steady_bias,
    steady_factor,
    truncation_loss,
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

    def integer_form(self) -> IntegratorForm:
        return IntegratorForm(self)


class IntegratorForm(IntegerForm[Integrator]):
    """How integrators that drive nothing are quantised. They have a LIF's numbers, since the chip runs them as one."""

    weight_exponent: ClassVar[int] = WEIGHT_EXPONENT
    current_unit: ClassVar[int] = ACTIVATION_UNIT  # of which the current's bias is a multiple
    overflow_advice: ClassVar[str] = (
        "Its worst-case voltage must fit in 24 bits: lower its largest weights or its decays, or give samples as data."
    )

    @property
    def registers(self) -> dict[str, int]:
        half = STATE_MAX // 2
        return {"start_voltage": half, "voltage_bias": BIAS_MAX, "current_bias": half}

    @property
    def is_memoryless(self) -> bool:
        return not (self.neurons.voltage_decay.any() or self.neurons.current_decay.any())

    @property
    def keeps_errors(self) -> bool:
        return True

    def holds_only_multiples(self, divisor: float | None) -> bool:
        units = self.neurons
        leaks = units.current_decay.any() or not np.isin(units.voltage_decay, (0, 1)).all()
        return not leaks and all(is_multiple(units.parameters[name], divisor) for name in self.registers)

    def as_filter(self) -> Filter | None:
        """Units with one leaky memory, in the voltage or in the current, are a filter if they start from zero."""
        units = self.neurons
        if self._has_own_dynamics() or units.start_voltage.any():
            return None
        if not units.current_decay.any():
            found = Filter(units.voltage_decay, units.current_bias + units.voltage_bias)
        elif not units.voltage_decay.any() and not units.voltage_bias.any():
            found = Filter(units.current_decay, units.current_bias)
        else:
            return None
        return found if (nearest_decay(found.decay) < 1).all() else None

    def with_input_filter(self, input_filter: Filter) -> Self | None:
        fields = fields_with_filter(self.neurons, input_filter)
        return self.with_fields(**fields) if fields and not self._has_own_dynamics() else None

    def as_source(self) -> FilterForm:
        return FilterForm(self.neurons)

    def why_unbounded(self, n_steps: int | None) -> str | None:
        if n_steps or self._leaks():
            return None
        return (
            "does not leak, so only the length of a sample bounds its voltage. "
            "State that as the network's steps, or give samples as data."
        )

    def held_range(self, drive: DriveBounds, n_steps: int | None) -> Range:
        """Bound the current and the voltage, which must stay below the chip's greatest threshold too."""
        units = self.neurons
        current = current_bounds(units, drive)
        factor = np.minimum(steady_factor(units.voltage_decay), n_steps or np.inf)
        low = np.minimum(current.low + units.voltage_bias, 0) * factor + np.minimum(units.start_voltage, 0)
        high = np.maximum(current.high + units.voltage_bias, 0) * factor + np.maximum(units.start_voltage, 0)
        lowest = min(low.min(), current.low.min())
        highest = max(high.max(), current.high.max())
        return Range(float(lowest), float(highest) + self.current_unit)

    def on_decay_grid(self) -> Self:
        return self.with_fields(**fields_on_decay_grid(self.neurons))

    def rounded(self, gain: float, nearest_threshold: bool) -> Self:
        fields = rounded_fields(self.neurons, gain, self.current_unit)
        return self.with_fields(**fields, gain=gain)

    def finished(self, sum_range: Range) -> Self:
        """Raise a voltage decay of 0 to the chip's least, 1/4096, unless truncation makes the two act alike."""
        if sum_range.magnitude < DECAY_UNIT:
            return self
        return self.with_fields(voltage_decay=np.maximum(self.neurons.voltage_decay, 1 / DECAY_UNIT))

    def estimate_error(
        self, rounded: Self, drive: DriveEstimate, ordinary_drive: DriveEstimate, exact_threshold: bool, n_steps: int
    ) -> ErrorEstimate:
        """Each error is taken as a change in the voltage at each step, and measured against the usual change."""
        before = self.neurons
        after = rounded.neurons
        current_sum = steady_sum(before.current_decay, n_steps)
        bias = steady_bias(before, n_steps)
        scale = value_scale(np.hypot(drive.size * current_sum, bias))
        ordinary_scale = value_scale(np.hypot(ordinary_drive.size * current_sum, bias))

        bias_error = steady_bias(after, n_steps) / after.gain - bias
        truncation = np.where(scale > 0, truncation_loss(before, after, n_steps) / after.gain, 0)
        voltage_decay_error = decay_error(before.voltage_decay, after.voltage_decay, n_steps)
        current_decay_error = decay_error(before.current_decay, after.current_decay, n_steps)
        decays = max(voltage_decay_error, current_decay_error)
        return ErrorEstimate(
            weights=relative_error(drive.error * current_sum, scale),
            ordinary_weights=relative_error(ordinary_drive.error * current_sum, ordinary_scale),
            parameters=float(np.hypot(relative_error(np.hypot(bias_error, truncation), scale), decays)),
            decays=decays,
        )

    def _has_own_dynamics(self) -> bool:
        """Tell whether the neurons are of a subclass with another `step`, for which no rewrite is known to hold."""
        return type(self.neurons).step is not Integrator.step

    def _leaks(self) -> bool:
        return bool((nearest_decay(self.neurons.voltage_decay) < 1).all())


class FilterForm(IntegratorForm):
    """How integrators that drive other neurons are quantised.

    The chip's LIF cannot send its voltage, so nothing is gained by keeping to its numbers. Their weights and biases
    are plain whole numbers, which leaves more bits for the neurons that they drive.
    """

    weight_exponent: ClassVar[int] = 0
    current_unit: ClassVar[int] = 1
    is_filter: ClassVar[bool] = True
    overflow_advice: ClassVar[str] = (
        "Its worst-case voltage, times the weights out of it, must fit in 24 bits: lower its decays."
    )

    def why_unbounded(self, n_steps: int | None) -> str | None:
        if self._leaks():
            return None
        return "does not leak, so what it sends to other neurons has no bound. Give it a voltage_decay below 0.9998."

    def held_range(self, drive: DriveBounds, n_steps: int | None) -> Range:
        """The proof that its targets cannot overflow holds for samples of any length, so `n_steps` is no help."""
        return super().held_range(drive, None)

    def finished(self, sum_range: Range) -> Self:
        return self
