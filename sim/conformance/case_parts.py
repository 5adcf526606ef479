"""What the cases of the qualifying suite are built from.

Spike trains are written as text: "1..1 .1.." is two samples of four steps, in which a dot is 0.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import OneToOne, Projection
from spikerig.models.neurons import LIF, Input, Population
from spikerig.support.arrays import Array, Shape

EXPONENT = 7
UNIT = 2**EXPONENT  # an integer weight of 1 adds this much, as Loihi's smallest signed weight does


class Case(NamedTuple):
    """A rule, a network whose output depends on the rule, its input, and the output that the rule calls for."""

    rule: str
    net: Network
    inputs: Array
    output: Array


def spike_train(text: str) -> Array:
    """Read samples of one neuron, such as "1..1 .1..", as (samples, steps, 1)."""
    samples = [[int(digit) for digit in sample.replace(".", "0")] for sample in text.split()]
    return np.array(samples)[:, :, None]


def single_neuron(
    rule: str,
    given: str,
    answer: str,
    weight: float = 1,
    *,
    integer: bool = True,
    exponent: int = EXPONENT,
    delay: int = 0,
    feedback: float = 0,
    feedback_delay: int = 1,
    **neuron: Any,
) -> Case:
    """Return a case of one input into one LIF neuron, whose parameters are in `neuron`.

    `weight`, `exponent` and `delay` are the input's. `feedback` is the weight from the neuron to itself.
    """
    projections = [OneToOne("in", "out", weight, delay=delay, exponent=exponent)]
    if feedback:
        projections.append(OneToOne("out", "out", feedback, delay=feedback_delay, exponent=exponent))
    net = Network({"in": Input((1,)), "out": LIF((1,), **neuron)}, projections, "out", integer=integer)
    return Case(rule, net, spike_train(given), spike_train(answer))


def integer_case(
    rule: str,
    populations: Mapping[str, Population],
    projections: Sequence[Projection],
    given: ArrayLike,
    answer: ArrayLike,
) -> Case:
    """Return a case of an integer network whose output is called "out"."""
    return Case(rule, Network(populations, projections, "out", integer=True), np.array(given), np.array(answer))


def gate(shape: Shape = (1,), above: ArrayLike = 0) -> LIF:
    """Return neurons with no memory, which fire when more than `above` spikes come at once."""
    return LIF(shape, threshold=np.multiply(above, UNIT), voltage_decay=0)


def wire(source: str, target: str, delay: int = 0) -> OneToOne:
    """Return a projection through which a spike adds one `UNIT`."""
    return OneToOne(source, target, delay=delay, exponent=EXPONENT)
