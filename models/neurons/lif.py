"""The current-based leaky integrate-and-fire (LIF) neuron. `docs/semantics.md` gives its equations.

A neuron's *drive* is the weighted sum of its inputs in one step. The drive feeds the current, and the current feeds the
voltage. In quantising, the *gain* is the number of integer units in one float unit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, Literal, Self

import numpy as np

from spikerig.models.chips import ACTIVATION_UNIT, BIAS_MAX, DECAY_UNIT, STATE_MAX, WEIGHT_EXPONENT, Chip
from spikerig.models.neurons import subtraction
from spikerig.models.neurons.base import Neuron, State
from spikerig.models.neurons.bounds import DriveBounds, Range, check_width
from spikerig.models.neurons.integer_form import (
    TINY,
    Deployed,
    DriveEstimate,
    ErrorEstimate,
    Feedback,
    Filter,
    IntegerForm,
    Threshold,
    decay_error,
    is_multiple,
    nearest_decay,
    relative_error,
    steady_sum,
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
    truncation_loss,
)
from spikerig.support.arrays import Array, Parameter, as_count
from spikerig.support.errors import InputError

MAX_REFRACTORY = 2**16  # in steps
_LARGEST_SUBTRACTION = 2**21 - 2 * ACTIVATION_UNIT  # stock Lava subtracts less than 2**21, even after rounding
_TIE_TOLERANCE = 1e-9  # a threshold that is this near to a multiple of 64, relatively, is taken to equal it
_LEAST_SCALE = 0.1  # a neuron's error is measured against at least this share of its population's usual drive


@dataclass(frozen=True, eq=False)
class LIF(Neuron):
    """Leaky integrate-and-fire neurons with a synaptic current. The defaults make a plain IF neuron.

    Attributes:
        shape: The number of neurons, or their shape.
        threshold: The voltage above which a neuron fires.
        voltage_decay: The share of the voltage that is kept from one step to the next.
        current_decay: The share of the current that is kept from one step to the next.
        voltage_bias: What is added to the voltage at each step.
        current_bias: What is added to the current at each step.
        reset: "value" sets the voltage to `reset_voltage` after a spike. "subtract" takes the threshold off it.
        reset_voltage: The voltage after a spike.
        refractory: The number of steps after a spike in which the voltage is held, and the neuron cannot fire.
        inclusive: Whether a voltage that equals the threshold fires too.
        reset_delay: Whether "subtract" waits for the next step, so that the whole threshold is taken off after the
            decay. snnTorch does so by default.
        start_voltage: The voltage before the first step.

    Example:
        >>> hidden = LIF(128, threshold=1.0, voltage_decay=0.9)
    """

    state_names: ClassVar[tuple[str, ...]] = ("current", "voltage", "refractory_steps_left", "fired")
    later_fields: ClassVar[tuple[str, ...]] = ("reset_delay", "start_voltage")

    _: KW_ONLY
    threshold: Parameter = 1.0
    voltage_decay: Parameter = 1.0
    current_decay: Parameter = 0.0
    voltage_bias: Parameter = 0.0
    current_bias: Parameter = 0.0
    reset: Literal["value", "subtract"] = "value"
    reset_voltage: Parameter = 0.0
    refractory: int = 0
    inclusive: bool = False
    reset_delay: bool = False
    start_voltage: Parameter = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(refractory=as_count(self.refractory, "A refractory period", most=MAX_REFRACTORY))
        self._set(inclusive=bool(self.inclusive), reset_delay=bool(self.reset_delay))
        if self.reset not in ("value", "subtract"):
            raise InputError(f"A reset is 'value' or 'subtract', not {self.reset!r}.")
        if self.reset == "subtract" and self.reset_voltage.any():
            raise InputError("A neuron that resets by subtraction has no reset_voltage.")
        if self.reset_delay and (self.reset != "subtract" or self.refractory):
            raise InputError("reset_delay is for neurons that reset by subtraction, and have no refractory period.")
        check_decays(self)

    @property
    def emits_spikes(self) -> bool:
        return True

    def at_rest(self, n_samples: int) -> State:
        state = super().at_rest(n_samples)
        state["voltage"] += self.start_voltage
        return state

    def step(self, state: State, drive: Array, integer: bool) -> Array:
        late_reset = state["fired"] * self.threshold if self.reset_delay else 0.0
        current, voltage = charge(self, state, drive, integer, late_reset)

        steps_left = state["refractory_steps_left"]
        is_refractory = steps_left > 0
        voltage = np.where(is_refractory, state["voltage"], voltage)

        is_over = voltage >= self.threshold if self.inclusive else voltage > self.threshold
        spikes: Array = is_over & ~is_refractory
        if self.reset == "value":
            voltage = np.where(spikes, self.reset_voltage, voltage)
        elif not self.reset_delay:
            voltage = np.where(spikes, voltage - self.threshold, voltage)

        state["current"] = current
        state["voltage"] = voltage
        state["fired"] = spikes
        state["refractory_steps_left"] = np.where(spikes, self.refractory, np.maximum(steps_left - 1, 0))
        return spikes

    def with_constant_drive(self, drive: Array) -> Self:
        """Add `drive` to the current's bias. If the current has no memory, the voltage's bias has the same effect."""
        if self.current_decay.any():
            return replace(self, current_bias=self.current_bias + drive)
        return replace(self, voltage_bias=self.voltage_bias + drive)

    def with_adjusted_bias(self, factor: float, shift: float) -> Self:
        current_bias = self.current_bias * factor
        voltage_bias = self.voltage_bias * factor + shift * self.threshold
        return replace(self, current_bias=current_bias, voltage_bias=voltage_bias)

    def term_sizes(self, values: Array, drive: Array, emitted: Array) -> Array:
        return largest_terms(self, values, drive, is_reset=emitted if self.reset == "value" else None)

    def sum_range(self, drive: DriveBounds) -> Range:
        current = current_bounds(self, drive)
        return Range(float(current.low.min()), float(current.high.max()))

    def check_integer(self, name: str, drive: DriveBounds) -> None:
        check_integer_parameters(self, name)
        if self.inclusive:
            raise InputError(f"Integer neurons fire on '>', but '{name}' is inclusive: lower its threshold by 1.")
        check_width(f"The current of '{name}'", self.sum_range(drive).magnitude)

    def integer_form(self) -> LIFForm:
        return LIFForm(self)

    def can_forget(self, current: Range) -> bool:
        """Tell whether the chip's strongest decay, which keeps 1/4096, wipes every voltage that `current` can cause."""
        highest = max(self.threshold.max(), np.abs(self.start_voltage).max())
        lowest = current.low + self.voltage_bias.min()
        return bool(max(highest, -lowest) < DECAY_UNIT)


@dataclass(frozen=True)
class LIFForm(IntegerForm[LIF]):
    """How LIF neurons are quantised for Loihi.

    Decays are multiples of 1/4096. The threshold and the current's bias are multiples of 64. The voltage's bias is a
    13-bit mantissa with an exponent.

    Attributes:
        rewrite: What replaces a reset by subtraction once the neurons are rounded, if anything does.
    """

    weight_exponent: ClassVar[int] = WEIGHT_EXPONENT
    overflow_advice: ClassVar[str] = (
        "Its worst-case current must fit in 24 bits: lower its largest weights or its current_decay."
    )

    rewrite: Callable[[LIF], Deployed] | None = None

    @property
    def registers(self) -> dict[str, int]:
        half = STATE_MAX // 2  # a voltage must be able to pass the threshold without saturating
        if self.rewrite:
            shared = BIAS_MAX // 2  # a rewrite adds the threshold or the start to the voltage's bias
            return {"threshold": shared, "start_voltage": shared, "voltage_bias": shared, "current_bias": half}
        return {
            "threshold": _LARGEST_SUBTRACTION if self.neurons.reset == "subtract" else half,
            "reset_voltage": half,
            "start_voltage": half,
            "voltage_bias": BIAS_MAX,
            "current_bias": half,
        }

    @property
    def threshold(self) -> Threshold:
        return Threshold(self.neurons.threshold, self.neurons.inclusive)

    @property
    def is_memoryless(self) -> bool:
        lif = self.neurons
        return not (lif.voltage_decay.any() or lif.current_decay.any() or lif.reset_delay)

    def holds_only_multiples(self, divisor: float | None) -> bool:
        lif = self.neurons
        has_whole_biases = is_multiple(lif.voltage_bias, divisor) and is_multiple(lif.current_bias, divisor)
        if self.is_memoryless:
            return has_whole_biases
        leaks = lif.current_decay.any() or not np.isin(lif.voltage_decay, (0, 1)).all()
        resets_to_multiple = lif.reset == "value" and is_multiple(lif.reset_voltage, divisor)
        return has_whole_biases and resets_to_multiple and is_multiple(lif.start_voltage, divisor) and not leaks

    @property
    def gains_from_room(self) -> bool:
        return self.rewrite is not None

    @property
    def keeps_errors(self) -> bool:
        return self.neurons.reset == "subtract"

    def with_zero_reset(self) -> Self:
        lif = self.neurons
        if self._has_own_dynamics() or not lif.reset_voltage.any():
            return self
        return self.with_fields(
            threshold=lif.threshold - lif.reset_voltage,
            start_voltage=lif.start_voltage - lif.reset_voltage,
            voltage_bias=lif.voltage_bias - (1 - lif.voltage_decay) * lif.reset_voltage,
            reset_voltage=0,
        )

    def with_raised_threshold(self) -> Deployed | None:
        """Shift the voltages up. A reset takes the shift away, so a synapse from each neuron to itself refunds it."""
        lif = self.neurons
        if self._has_own_dynamics() or lif.refractory or not (lif.threshold < 0).any():
            return None
        shift = np.where(lif.threshold > 0, 0, -lif.threshold.min() - lif.threshold)
        raised = replace(
            lif,
            threshold=lif.threshold + shift,
            start_voltage=lif.start_voltage + shift,
            voltage_bias=lif.voltage_bias + (1 - lif.voltage_decay) * shift,
        )
        refund = shift if lif.reset_delay else shift * lif.voltage_decay
        cancellation = -refund * lif.current_decay  # the refund enters the current, where it would linger
        synapses = [Feedback(refund, delay=1), Feedback(cancellation, delay=2)]
        return Deployed(raised, [synapse for synapse in synapses if synapse.weight.any()])

    def with_input_filter(self, input_filter: Filter) -> Self | None:
        fields = fields_with_filter(self.neurons, input_filter)
        return self.with_fields(**fields) if fields and not self._has_own_dynamics() else None

    def stock_forms(self, chip: Chip) -> Sequence[Self]:
        lif = self.neurons
        if self._has_own_dynamics() or lif.reset != "subtract" or lif.refractory or (lif.threshold <= 0).any():
            return [self]
        has_current = nearest_decay(lif.current_decay).any()
        leaks = nearest_decay(lif.voltage_decay) < 1
        forms = []
        if leaks.all() and not has_current:
            forms.append(replace(self, rewrite=subtraction.with_membrane_in_current))
        if chip.programmable_neurons:
            # Lava's ATRLIF subtracts from a voltage with no current before it, but only a multiple of 64.
            takes_threshold = not leaks.any() or (lif.reset_delay and not lif.inclusive)
            runs_as_it_is = takes_threshold and not has_current
            forms.append(self if runs_as_it_is else replace(self, rewrite=subtraction.with_threshold_of_zero))
        return forms

    def deployed(self) -> Deployed:
        return self.rewrite(self.neurons) if self.rewrite else super().deployed()

    def held_range(self, drive: DriveBounds, n_steps: int | None) -> Range:
        neurons, all_feedback = self.deployed()
        lif = self.neurons
        if lif.reset == "subtract" and not self.rewrite and not lif.current_decay.any():
            all_feedback = [Feedback(-lif.threshold, delay=1)]  # Lava subtracts through a synapse, which needs room
        for feedback in all_feedback:
            drive = DriveBounds(drive.low + np.minimum(feedback.weight, 0), drive.high + np.maximum(feedback.weight, 0))
        return neurons.sum_range(drive)

    def on_decay_grid(self) -> Self:
        return self.with_fields(**fields_on_decay_grid(self.neurons))

    def rounded(self, gain: float, nearest_threshold: bool) -> Self:
        lif = self.neurons
        fields = rounded_fields(lif, gain)
        threshold = _round_threshold(lif, gain, nearest_threshold)
        if lif.reset == "subtract" and lif.inclusive and not nearest_threshold:
            # A tie must fire, but a lower threshold would also take less off the voltage. Without a leak, a start
            # that is 1 higher breaks every tie. With one, the threshold moves as little as it can.
            if (lif.voltage_decay == 1).all():
                threshold = _round_threshold(replace(lif, inclusive=False), gain, nearest=False)
                fields["start_voltage"] = fields["start_voltage"] + 1
            else:
                threshold = np.rint(lif.threshold * gain) - 1
        reset_voltage = np.rint(lif.reset_voltage * gain)
        return self.with_fields(**fields, threshold=threshold, inclusive=False, reset_voltage=reset_voltage, gain=gain)

    def finished(self, sum_range: Range) -> Self:
        """Raise a voltage decay of 0 to the chip's least, 1/4096, unless truncation makes the two act alike."""
        if self.neurons.can_forget(sum_range):
            return self
        return self.with_fields(voltage_decay=np.maximum(self.neurons.voltage_decay, 1 / DECAY_UNIT))

    def estimate_error(
        self, rounded: Self, drive: DriveEstimate, ordinary_drive: DriveEstimate, exact_threshold: bool, n_steps: int
    ) -> ErrorEstimate:
        """Each error is taken as a change in the voltage at each step, and measured against `_error_scale`."""
        before = self.neurons
        after = rounded.neurons
        current_sum = steady_sum(before.current_decay, n_steps)
        scale = _error_scale(before, drive, n_steps)
        ordinary_scale = _error_scale(before, ordinary_drive, n_steps)
        parameter_error = _parameter_error(before, after, drive, scale, exact_threshold, n_steps)
        if rounded.rewrite:
            share_of_reset = subtraction.amount_error(after, rounded.deployed()) / np.maximum(after.threshold, 1)
            parameter_error = np.hypot(parameter_error, share_of_reset * scale)
        voltage_decay_error = decay_error(before.voltage_decay, after.voltage_decay, n_steps)
        current_decay_error = decay_error(before.current_decay, after.current_decay, n_steps)
        return ErrorEstimate(
            weights=relative_error(drive.error * current_sum, scale),
            ordinary_weights=relative_error(ordinary_drive.error * current_sum, ordinary_scale),
            parameters=relative_error(parameter_error, scale),
            decays=max(voltage_decay_error, current_decay_error),
        )

    def _has_own_dynamics(self) -> bool:
        """Tell whether the neurons are of a subclass with another `step`, for which no rewrite is known to hold."""
        return type(self.neurons).step is not LIF.step


def _round_threshold(lif: LIF, gain: float, nearest: bool) -> Array:
    """Return the integer threshold. The chip tests '>', so a neuron that tests '>=' needs a slightly lower one."""
    units = lif.threshold * gain / ACTIVATION_UNIT
    if nearest:
        return np.asarray(np.rint(units) * ACTIVATION_UNIT)
    nudge = -_TIE_TOLERANCE if lif.inclusive else _TIE_TOLERANCE
    nudged = units + nudge * np.maximum(np.abs(units), 1)
    return np.asarray(np.floor(nudged) * ACTIVATION_UNIT)


def _error_scale(lif: LIF, drive: DriveEstimate, n_steps: int) -> Array:
    """Return, for each neuron, the change in its voltage at each step that would change its activity entirely.

    The scale is large for a neuron that can never fire, or that always does, so such a neuron has almost no error.
    """
    current = drive.size * steady_sum(lif.current_decay, n_steps)
    threshold = np.abs(lif.threshold)
    share_of_threshold = current / np.maximum(np.maximum(current, threshold), TINY)  # at most 1
    share_to_fire = 1 / steady_sum(lif.voltage_decay, n_steps)
    least = _LEAST_SCALE * threshold * np.maximum(np.mean(share_of_threshold), share_to_fire)
    missing = _missing_current(lif, lif.threshold, n_steps)
    return np.asarray(np.sqrt(current**2 + missing**2 + least**2))


def _missing_current(lif: LIF, threshold: Array, n_steps: int) -> Array:
    """Return the steady current that, with the biases, just brings each neuron to `threshold` within a sample."""
    return np.asarray(threshold / steady_sum(lif.voltage_decay, n_steps) - steady_bias(lif, n_steps))


def _parameter_error(
    before: LIF, after: LIF, drive: DriveEstimate, scale: Array, exact_threshold: bool, n_steps: int
) -> Array:
    """Return the error from the rounded biases, decays and threshold, as a change in the voltage at each step."""
    threshold = before.threshold * after.gain if exact_threshold else after.threshold  # in integer units
    current_sum_before = steady_sum(before.current_decay, n_steps)
    current_sum_after = steady_sum(after.current_decay, n_steps)

    truncation = truncation_loss(before, after, n_steps) / after.gain
    missing_before = _missing_current(before, before.threshold, n_steps)
    missing_after = _missing_current(after, threshold, n_steps) / after.gain
    bias_error = missing_after + truncation - missing_before

    current_error = drive.size * (current_sum_after - current_sum_before)

    # The climb is how far the voltage rises for a spike. A threshold that moves by 1% of it changes the activity by 1%.
    climb = np.maximum(np.maximum(np.abs(before.threshold), scale), TINY)
    threshold_error = (threshold / after.gain - before.threshold) * scale / climb
    return np.asarray(np.sqrt(bias_error**2 + current_error**2 + threshold_error**2))
