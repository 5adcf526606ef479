"""Check LIF neurons and integrators that round or reset, with a simulator that can do neither.

The simulator computes *free* voltages: those of the same neurons in floats, with no threshold. The equations are
linear, so a reset only subtracts an offset from the free voltage, and that offset decays as the voltage does. Each of
the chip's truncations loses less than 1, and those losses decay too. So, given the spikes that are to be checked, the
free voltages yield the true ones to within a known *slack*.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from spikerig.models.chips import STATE_MAX
from spikerig.models.neurons import LIF, Integrator
from spikerig.support.arrays import Array

_PRECISION = 1e-9  # of the simulator's own voltages, relative to the greatest so far
_OUT_OF_REACH = float(np.finfo(np.float32).max)  # a threshold


class Replayed(NamedTuple):
    """What the free voltages show. Each array is (samples, steps, *shape).

    Attributes:
        emitted: The spikes that the voltages call for. Within the slack of the threshold, they are the given ones.
            An integrator emits the voltages themselves.
        voltages: The voltages after any reset.
        slack: How far the true voltages may be from those.
    """

    emitted: Array
    voltages: Array
    slack: Array


def replay_resets(lif: LIF, integer: bool, free_voltages: Array, spikes: Array) -> Replayed:
    """Apply the resets of `spikes` to the free voltages, and decide at each step whether a neuron should have fired.

    Args:
        lif: The neurons, with their threshold and reset.
        integer: Whether they truncate and saturate, as on the chip.
        free_voltages: What the simulator computed, as (samples, steps, *shape).
        spikes: The spikes that are to be checked, in the same shape.
    """
    result = Replayed(np.empty_like(spikes), np.empty_like(free_voltages), np.empty_like(free_voltages))
    current_loss = _truncation_loss(lif.current_decay, integer)
    voltage_loss = _truncation_loss(lif.voltage_decay, integer)

    zeros = np.zeros_like(free_voltages[:, 0])  # which is never written to
    voltage = zeros
    offset = zeros  # the free voltage minus the true one
    current_error = zeros  # the most that truncation can have changed the current
    voltage_error = zeros
    refractory_steps_left = zeros
    peak = zeros + np.abs(lif.start_voltage)  # of the free voltage
    late_reset = zeros  # what the last step's spike takes off in this one

    for t in range(free_voltages.shape[1]):
        free = free_voltages[:, t]
        fired = spikes[:, t] != 0
        is_refractory = refractory_steps_left > 0

        charged = free - lif.voltage_decay * offset - late_reset
        if integer:
            charged = charged.clip(-STATE_MAX, STATE_MAX)
        voltage = np.where(is_refractory, voltage, charged)

        current_error = lif.current_decay * current_error + current_loss
        grown_error = lif.voltage_decay * voltage_error + voltage_loss + current_error
        voltage_error = np.where(is_refractory, voltage_error, grown_error)
        peak = np.maximum(peak, np.abs(free))

        is_too_close_to_call = np.abs(voltage - lif.threshold) <= voltage_error + _PRECISION * peak
        should_fire = np.where(is_too_close_to_call, fired, voltage > lif.threshold)
        result.emitted[:, t] = should_fire & ~is_refractory

        if lif.reset_delay:
            late_reset = fired * lif.threshold
        elif lif.reset == "subtract":
            voltage = np.where(fired, voltage - lif.threshold, voltage)
        else:
            voltage = np.where(fired, lif.reset_voltage, voltage)
            voltage_error = np.where(fired, 0, voltage_error)
        offset = free - voltage
        refractory_steps_left = np.where(fired, lif.refractory, refractory_steps_left - 1)

        result.voltages[:, t] = voltage
        result.slack[:, t] = voltage_error + _PRECISION * peak
    return result


def replay_integrator(integrator: Integrator, integer: bool, free_voltages: Array) -> Replayed:
    """Saturate the free voltages, and bound what truncation changes. An integrator is a neuron that never fires."""
    parameters: dict[str, Any] = integrator.parameters
    silent = LIF(integrator.shape, threshold=_OUT_OF_REACH, **parameters)
    replayed = replay_resets(silent, integer, free_voltages, np.zeros(free_voltages.shape, bool))
    return replayed._replace(emitted=replayed.voltages)


def _truncation_loss(decay: Array, integer: bool) -> Array:
    """Return the most that one step's decay loses to truncation. A decay of 0 or 1 loses nothing."""
    truncates = integer & (decay % 1 != 0)
    return np.where(truncates, 1.0, 0.0)
