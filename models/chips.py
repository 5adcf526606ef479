"""What each chip's numbers and cores can hold. The chips are Intel's Loihi 1 and Loihi 2."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from spikerig.support.arrays import Array
from spikerig.support.errors import check_choice

# The widths of the numbers in Loihi's LIF neuron, as Lava's fixed-point models have it.
STATE_MAX = 2**23 - 1  # currents, voltages and graded payloads are signed 24-bit numbers
DECAY_UNIT = 4096  # an integer network's decays are multiples of 1/4096
ACTIVATION_UNIT = 64  # the chip shifts the synaptic sum and the threshold left by 6 bits, so both are multiples of 64
WEIGHT_EXPONENT = 7  # the least shift of a weight into a LIF: those 6 bits, and one more since signed weights are even
# A voltage's bias is a signed 13-bit mantissa, shifted left by an exponent.
BIAS_MANTISSA_MAX = 2**12 - 1
BIAS_EXPONENT_MAX = 7
BIAS_MAX = BIAS_MANTISSA_MAX << BIAS_EXPONENT_MAX
SYNAPSE_DELAY_MAX = 62  # in steps, as lava-dl's netx enforces, though six bits would hold 63
ACCUMULATOR_MAX = 2**15 - 1  # the largest synaptic sum of one step, before the shift by 6 bits


@dataclass(frozen=True)
class Chip:
    """A chip's limits. `docs/fit.md` gives the source of each.

    Attributes:
        name: What the `--chip` option calls it.
        graded_spikes: Whether a spike can carry a value.
        programmable_neurons: Whether it has other neurons than the LIF that resets to zero.
        cores: The number of cores on one chip.
        neurons: The most neurons on one core.
        memory: The bytes of memory of one core.
        neuron_bytes: How much of that memory each neuron's state takes.
        axons: The most axons into one core, and also out of it. It is None if that is not public.
    """

    name: str
    graded_spikes: bool
    programmable_neurons: bool
    cores: int
    neurons: int
    memory: int
    neuron_bytes: int
    axons: int | None


CHIPS = {
    "loihi1": Chip(
        "loihi1",
        graded_spikes=False,
        programmable_neurons=False,
        cores=128,
        neurons=1024,
        memory=128 * 1024,
        neuron_bytes=0,
        axons=4096,
    ),
    "loihi2": Chip(
        "loihi2",
        graded_spikes=True,
        programmable_neurons=True,
        cores=128,
        neurons=8192,
        memory=192 * 1024,
        neuron_bytes=8,
        axons=None,
    ),
}

# Loihi 1's costs in joules, from simulations before silicon. No such figures are public for Loihi 2.
SYNAPTIC_OPERATION_ENERGY = 23.6e-12
NEURON_UPDATE_ENERGY = (52e-12, 81e-12)  # of an inactive neuron, and of an active one


def find_chip(name: str) -> Chip:
    """Return the chip called `name`, or refuse the name and list the known ones."""
    check_choice("chip", name, CHIPS)
    return CHIPS[name]


def split_bias(bias: Array) -> tuple[Array, Array]:
    """Return the mantissas and the exponents for which `mantissa << exponent` comes nearest to `bias`.

    Example:
        >>> split_bias(np.array([100, 10_001]))  # mantissas 100 and 2500, exponents 0 and 2
    """
    times_too_large = np.maximum(np.abs(bias) / BIAS_MANTISSA_MAX, 1)
    exponent = np.minimum(np.ceil(np.log2(times_too_large)), BIAS_EXPONENT_MAX)
    mantissa = np.clip(np.rint(bias / 2**exponent), -BIAS_MANTISSA_MAX, BIAS_MANTISSA_MAX)
    return mantissa.astype(np.int32), exponent.astype(np.int32)
