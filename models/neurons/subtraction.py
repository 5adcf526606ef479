"""Two ways to reset by subtraction with neurons that cannot, by letting each neuron inhibit itself.

Both start from LIF neurons that subtract and have been rounded, and give the same spikes up to the rounding of one
weight and one bias. The recorded voltages differ. `docs/quantising.md` derives them.

The *amount* is what a spike takes off the voltage of the next step. It is the threshold if the reset is late, and the
decayed threshold if the reset comes at once.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from spikerig.models.chips import ACTIVATION_UNIT, DECAY_UNIT, split_bias
from spikerig.models.neurons.integer_form import Deployed, Feedback
from spikerig.support.arrays import Array

if TYPE_CHECKING:
    from spikerig.models.neurons.lif import LIF

_LEAST_DECAY = 1 / DECAY_UNIT  # the chip keeps at least this share of a voltage


def with_membrane_in_current(lif: LIF) -> Deployed:
    """Let the current do what the voltage did, since a reset to zero spares the current.

    The neurons must leak, and have no synaptic current of their own.
    """
    leak = 1 - lif.voltage_decay
    # The current starts at zero, so it holds the voltage less its start, and the voltage's bias adds the start back.
    bias = lif.voltage_bias - leak * lif.start_voltage
    current_bias = _to_activation_units(bias)
    # The part of the bias that is too fine for the current is added to the voltage, as what it would build up to.
    voltage_bias = lif.start_voltage + (bias - current_bias) / leak
    neurons = replace(
        lif,
        threshold=np.floor(lif.threshold / ACTIVATION_UNIT) * ACTIVATION_UNIT,
        current_decay=lif.voltage_decay,
        voltage_decay=_LEAST_DECAY,
        current_bias=current_bias,
        voltage_bias=_to_bias_grid(voltage_bias),
        start_voltage=0,
        reset="value",
        reset_delay=False,
    )
    return Deployed(neurons, [Feedback(-_to_activation_units(amount(lif)), delay=1)])


def with_threshold_of_zero(lif: LIF) -> Deployed:
    """Shift the voltage down by the threshold. To subtract a threshold of zero is then not to reset at all.

    A spike's inhibition enters the current, where it would linger. So a second synapse cancels it one step later.
    """
    inhibition = _to_activation_units(amount(lif))
    cancellation = _to_activation_units(lif.current_decay * inhibition)
    voltage_decay = np.maximum(lif.voltage_decay, _LEAST_DECAY)
    neurons = replace(
        lif,
        threshold=0,
        voltage_decay=voltage_decay,
        voltage_bias=_to_bias_grid(lif.voltage_bias - (1 - voltage_decay) * lif.threshold),
        start_voltage=lif.start_voltage - lif.threshold,
        reset_delay=False,
    )
    return Deployed(neurons, [Feedback(-inhibition, delay=1), Feedback(cancellation, delay=2)])


def amount(lif: LIF) -> Array:
    """Return what a spike takes off the voltage of the next step."""
    return np.asarray(lif.threshold if lif.reset_delay else lif.threshold * lif.voltage_decay)


def amount_error(lif: LIF, deployed: Deployed) -> Array:
    """Return by how much the rounded feedback misses the amount, once the neurons' own current has passed it all on."""
    taken = -sum(feedback.weight for feedback in deployed.feedback) / (1 - lif.current_decay)
    return np.asarray(taken - amount(lif))


def _to_activation_units(values: Array) -> Array:
    return np.asarray(np.rint(values / ACTIVATION_UNIT) * ACTIVATION_UNIT)


def _to_bias_grid(bias: Array) -> Array:
    mantissa, exponent = split_bias(np.asarray(bias))
    return np.asarray(mantissa << exponent)
