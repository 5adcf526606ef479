"""Resets that stock Lava lacks, carried out by synapses from each neuron to itself.

A reset by subtraction, or to a voltage other than zero, changes the next step's voltage by a fixed amount, here called
the *jump*. A synapse with a delay of 1 delivers it. It enters the neuron's current, so where the current has a memory,
a second synapse takes out again what is left of it a step later.
"""

from __future__ import annotations

import numpy as np

from spikerig.models import chips
from spikerig.models.ir.projections import OneToOne, Projection
from spikerig.support.arrays import Array

_INPUT_EXPONENT = chips.WEIGHT_EXPONENT - 1  # a neuron's input counts in units of 64
_MANTISSA_MAX = 255
_LOW_BITS = 7  # a jump that one mantissa cannot hold is split here, since 7 is Lava's greatest weight exponent
_JUMP_MAX = chips.ACCUMULATOR_MAX * chips.ACTIVATION_UNIT


def why_inexact(jump: Array, current_decay: Array) -> str | None:
    """Say why synapses cannot deliver `jump` exactly in an integer network. None means that they can."""
    if ((jump != 0) & (current_decay != 0)).any():
        return "stock Lava has no exact form of that in integers for a neuron with a synaptic current"
    if (jump % chips.ACTIVATION_UNIT).any() or np.abs(jump).max() > _JUMP_MAX:
        return "that changes its next voltage by an amount that is not a multiple of 64 below 2^21"
    return None


def synapses(name: str, jump: Array, current_decay: Array, integer: bool) -> list[Projection]:
    """Return the synapses that add `jump` to the voltages of the population `name` in the step after a spike."""
    if not integer:
        parts = [OneToOne(name, name, jump, delay=1), OneToOne(name, name, -jump * current_decay, delay=2)]
    elif why_inexact(jump, current_decay):
        parts = []
    else:
        units = (jump / chips.ACTIVATION_UNIT).astype(np.int32)
        # Lava drops the lowest bit of each weight in a process that has both signs, so each sign goes apart.
        parts = _with_one_sign(name, np.maximum(units, 0), 1) + _with_one_sign(name, np.maximum(-units, 0), -1)
    return [part for part in parts if part.weight.any()]


def _with_one_sign(name: str, sizes: Array, sign: int) -> list[OneToOne]:
    """Return synapses with 8-bit mantissas whose weights add up to `sign * sizes`, in units of 64."""
    if sizes.max() <= _MANTISSA_MAX:
        return [OneToOne(name, name, sign * sizes, delay=1, exponent=_INPUT_EXPONENT)]
    high, low = np.divmod(sizes, 2**_LOW_BITS)
    return [
        OneToOne(name, name, sign * high, delay=1, exponent=_INPUT_EXPONENT + _LOW_BITS),
        OneToOne(name, name, sign * low, delay=1, exponent=_INPUT_EXPONENT),
    ]
