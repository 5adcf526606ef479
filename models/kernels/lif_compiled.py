"""The LIF neuron's step for compiled kernels, as small Numba functions on scalars.

`models/neurons/lif.py` has the same step in NumPy, and `docs/semantics.md` gives its equations. One step is:

    current = decayed(current, current_decay, integer) + drive + current_bias
    voltage = charged(decayed(voltage, voltage_decay, integer), current, voltage_bias, integer)
    spike = fires(voltage, threshold, inclusive)
    voltage = after_spike(voltage, reset_term, subtracts) if spike else voltage

`drive` is the weighted input that arrives in this step, and `integer` selects the chip's arithmetic.

Each function computes in the type of its arguments, float32 or float64, so give it numbers of one type. The compiler
inlines them all, and a flag that is a constant at the call costs nothing. This module does not import torch.
"""

from __future__ import annotations

import numpy as np
from numba import njit

from spikerig.models.chips import STATE_MAX

# The limit has 23 bits, so it is exact in float32. As a float64, it would make Numba promote float32 voltages.
_VOLTAGE_LIMIT = np.float32(STATE_MAX)


@njit
def decayed(value: float, decay: float, integer: bool) -> float:
    """Return what is kept of a current or a voltage. An `integer` neuron truncates it towards zero."""
    kept = value * decay
    return np.trunc(kept) if integer else kept


@njit
def charged(kept: float, current: float, bias: float, integer: bool) -> float:
    """Return the voltage before the threshold test, given what was `kept` of it. An `integer` one saturates."""
    voltage = kept + current + bias
    if integer:
        return min(max(voltage, -_VOLTAGE_LIMIT), _VOLTAGE_LIMIT)  # type: ignore[return-value]
    return voltage


@njit
def charged_and_reset(kept: float, current: float, bias: float, late_reset: float, integer: bool) -> float:
    """Return what `charged` does, with `late_reset` added last, before the voltage saturates.

    `late_reset` is minus the threshold if a neuron with a `reset_delay` fired in the step before, and otherwise zero.
    """
    return charged(kept + current, bias, late_reset, integer)


@njit
def fires(voltage: float, threshold: float, inclusive: bool) -> bool:
    """Tell whether a voltage fires. One that equals the threshold does so only if the test is `inclusive`."""
    return voltage >= threshold if inclusive else voltage > threshold


@njit
def after_spike(voltage: float, reset_term: float, subtracts: bool) -> float:
    """Return the voltage after a spike.

    Args:
        voltage: The voltage that fired.
        reset_term: The reset voltage or, for a neuron that resets by subtraction, minus the threshold.
        subtracts: Whether the neuron resets by subtraction.
    """
    return voltage + reset_term if subtracts else reset_term
