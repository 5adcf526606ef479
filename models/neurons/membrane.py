"""The current and the voltage that LIF neurons and leaky integrators share.

A neuron's *drive* is the weighted sum of its inputs in one step. The drive feeds the current, and the current feeds the
voltage. A *decay* is the share of a value that is kept from one step to the next.
"""

from __future__ import annotations

from typing import Protocol

import numpy as np

from spikerig.models.chips import ACTIVATION_UNIT, DECAY_UNIT, STATE_MAX, split_bias
from spikerig.models.neurons.base import State
from spikerig.models.neurons.bounds import DriveBounds, check_whole, check_width
from spikerig.models.neurons.integer_form import Filter, nearest_decay, steady_sum
from spikerig.support.arrays import Array, Parameter, is_whole
from spikerig.support.errors import InputError

DECAYS = ("voltage_decay", "current_decay")
_LEAST_DECAY = 1e-12  # a simulator that works with time constants cannot have a decay of exactly 0


class Membrane(Protocol):
    """The fields of a population that has a current and a voltage."""

    @property
    def voltage_decay(self) -> Parameter: ...
    @property
    def current_decay(self) -> Parameter: ...
    @property
    def voltage_bias(self) -> Parameter: ...
    @property
    def current_bias(self) -> Parameter: ...
    @property
    def start_voltage(self) -> Parameter: ...
    @property
    def parameters(self) -> dict[str, Array]: ...


def decayed(values: Array, decay: Array, integer: bool) -> Array:
    """Return what is kept of a current or a voltage. The chip truncates it towards zero."""
    kept: Array = values * decay
    return np.trunc(kept) if integer else kept


def charge(
    neurons: Membrane, state: State, drive: Array, integer: bool, late_reset: Array | float = 0.0
) -> tuple[Array, Array]:
    """Return the current and the voltage of the next step, before any spike. `late_reset` is taken off the voltage."""
    current = decayed(state["current"], neurons.current_decay, integer) + drive + neurons.current_bias
    voltage = decayed(state["voltage"], neurons.voltage_decay, integer) + current + neurons.voltage_bias - late_reset
    if integer:
        voltage = np.clip(voltage, -STATE_MAX, STATE_MAX)
    return current, voltage


def steady_factor(decay: Array) -> Array:
    """Return what an input of 1 at every step adds up to in the end. With no leak, it is merely huge."""
    return np.asarray(1 / np.maximum(1 - decay, np.finfo(float).eps))


def current_bounds(neurons: Membrane, drive: DriveBounds) -> DriveBounds:
    """Bound each current by a geometric series. Truncation only moves it towards zero, so this holds in integers."""
    factor = steady_factor(neurons.current_decay)
    low = (drive.low + neurons.current_bias) * factor
    high = (drive.high + neurons.current_bias) * factor
    return DriveBounds(np.minimum(low, 0), np.maximum(high, 0))


def check_decays(neurons: Membrane) -> None:
    """Refuse a decay that is not a share."""
    for name in DECAYS:
        decay = neurons.parameters[name]
        if (decay < 0).any() or (decay > 1).any():
            raise InputError(f"{name} is the fraction kept at each step, so it must be from 0 to 1.")


def check_integer_parameters(neurons: Membrane, name: str) -> None:
    """Refuse the population called `name` unless its decays are the chip's, and its other parameters are whole."""
    for key, values in neurons.parameters.items():
        if key not in DECAYS:
            check_whole(f"The {key} of '{name}'", values)
        elif not is_whole(values * DECAY_UNIT):
            raise InputError(f"The {key} of '{name}' must be a multiple of 1/4096 in an integer network.")
    check_width(f"The start_voltage of '{name}'", float(np.abs(neurons.start_voltage).max()))


def fields_with_filter(neurons: Membrane, input_filter: Filter) -> dict[str, Array] | None:
    """Make the current act as a filter on the drive, or return None if it has a memory already."""
    if neurons.current_decay.any():
        return None
    return {
        "current_decay": input_filter.decay,
        "current_bias": input_filter.bias,
        "voltage_bias": neurons.voltage_bias + neurons.current_bias,
    }


def fields_on_decay_grid(neurons: Membrane) -> dict[str, Array]:
    """Round the decays to multiples of 1/4096. The current's stays below 1, or the current would have no bound.

    Where the current has no memory, its bias moves to the voltage, which has the same effect.
    """
    current_decay = np.minimum(nearest_decay(neurons.current_decay), (DECAY_UNIT - 1) / DECAY_UNIT)
    moved_bias = np.where(current_decay == 0, neurons.current_bias, 0)
    return {
        "voltage_decay": nearest_decay(neurons.voltage_decay),
        "current_decay": current_decay,
        "voltage_bias": neurons.voltage_bias + moved_bias,
        "current_bias": neurons.current_bias - moved_bias,
    }


def rounded_fields(neurons: Membrane, gain: float, current_unit: int = ACTIVATION_UNIT) -> dict[str, Array]:
    """Round the biases and the start at a gain. The current's bias becomes a multiple of `current_unit`."""
    mantissa, exponent = split_bias(neurons.voltage_bias * gain)
    return {
        "voltage_bias": mantissa << exponent,
        "current_bias": np.rint(neurons.current_bias * gain / current_unit) * current_unit,
        "start_voltage": np.rint(neurons.start_voltage * gain),
    }


def steady_bias(neurons: Membrane, n_steps: int) -> Array:
    """Return what the two biases together add to the voltage in the last of `n_steps` steps."""
    return np.asarray(neurons.voltage_bias + neurons.current_bias * steady_sum(neurons.current_decay, n_steps))


def truncation_loss(before: Membrane, after: Membrane, n_steps: int) -> Array:
    """Return the integer units that truncation takes from the voltage at each step, once `before` has become `after`.

    Each decayed term is truncated towards zero, which loses half a unit on average.
    """
    in_voltage = np.where(np.isin(before.voltage_decay, (0, 1)), 0, 0.5)
    in_current = np.where(before.current_decay == 0, 0, steady_sum(after.current_decay, n_steps) / 2)
    return np.asarray(in_voltage + in_current)


def largest_terms(neurons: Membrane, voltages: Array, drive: Array, is_reset: Array | None) -> Array:
    """Return, for each step, the largest term in each voltage, with earlier terms faded by the decays.

    Args:
        neurons: The population.
        voltages: The magnitudes of its voltages, as (samples, steps, *shape).
        drive: The sum of the magnitudes of all that is delivered, in the same shape.
        is_reset: Where a voltage is set to a fixed value, and so forgets its terms. None means nowhere.
    """
    # A rounded decay adds a new error at each step, so errors fade more slowly than values: hence the roots.
    current_fade = np.sqrt(np.maximum(neurons.current_decay, _LEAST_DECAY))
    voltage_fade = np.sqrt(np.maximum(neurons.voltage_decay, _LEAST_DECAY))
    biases = np.abs(neurons.current_bias) + np.abs(neurons.voltage_bias)
    sizes = np.empty(voltages.shape)
    in_current = np.zeros(voltages[:, 0].shape)
    in_voltage = in_current + np.abs(neurons.start_voltage)
    for t in range(voltages.shape[1]):
        in_current = np.maximum(current_fade * in_current, drive[:, t] + biases)
        in_voltage = np.maximum(voltage_fade * in_voltage, in_current)
        if is_reset is not None:
            in_voltage = np.where(is_reset[:, t], 0, in_voltage)
        in_voltage = np.maximum(in_voltage, voltages[:, t])
        sizes[:, t] = in_voltage
    return sizes
