"""Which kinds of population the C runtime has, and how each becomes its one kind of unit.

That unit has a current and a voltage. It either fires, as a LIF neuron, or has a threshold that it cannot reach and
emits its voltage. This is the only module of the board's targets that tells kinds of population apart.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from spikerig.models.chips import STATE_MAX
from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.projections import Conv, Dense, OneToOne, Sparse
from spikerig.models.neurons import LIF, Graded, Input, Integrator, Neuron
from spikerig.support.arrays import Parameter


class Reset(IntEnum):
    """What a spike does to the voltage. The numbers are those of `runtime/spikerig_layout.h`."""

    TO_VALUE = 0
    SUBTRACT = 1
    SUBTRACT_LATE = 2


class Units(NamedTuple):
    """A population as the runtime has it. The defaults emit the sum of what reaches them, and never fire.

    Attributes:
        wait_after_spike: The number of steps in which a spike still acts: the refractory ones, or that of a late reset.
        lowest: The least value that is emitted.
    """

    current_decay: Parameter = 0
    current_bias: Parameter = 0
    voltage_decay: Parameter = 0
    voltage_bias: Parameter = 0
    threshold: Parameter = STATE_MAX
    reset_voltage: Parameter = 0
    start_voltage: Parameter = 0
    reset: Reset = Reset.TO_VALUE
    wait_after_spike: int = 0
    lowest: int = -STATE_MAX


def _of_lif(lif: LIF) -> Units:
    parameters: dict[str, Any] = lif.parameters
    if lif.reset_delay:
        return Units(**parameters, reset=Reset.SUBTRACT_LATE, wait_after_spike=1)
    reset = Reset.SUBTRACT if lif.reset == "subtract" else Reset.TO_VALUE
    return Units(**parameters, reset=reset, wait_after_spike=lif.refractory)


def _of_integrator(integrator: Integrator) -> Units:
    parameters: dict[str, Any] = integrator.parameters
    return Units(**parameters)


def _of_graded(graded: Graded) -> Units:
    return Units(voltage_bias=graded.bias, lowest=0 if graded.rectify else -STATE_MAX)


_AS_UNITS: dict[type, Callable[[Any], Units]] = {LIF: _of_lif, Integrator: _of_integrator, Graded: _of_graded}

# The exact types of population and projection that the runtime has, and the later fields that it honours.
KINDS: frozenset[type] = frozenset({Input, *_AS_UNITS, Dense, OneToOne, Sparse, Conv, Delayed})
LATER_FIELDS = frozenset({"reset_delay", "start_voltage"})


def as_units(neurons: Neuron) -> Units:
    """Return the runtime's form of `neurons`, whose kind is one of `KINDS`."""
    return _AS_UNITS[type(neurons)](neurons)
