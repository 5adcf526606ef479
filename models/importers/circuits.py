"""The equations that the libraries' neurons share, and the populations of ours that compute them exactly.

Most neurons are one population. The rest are a *circuit*: a few populations of the same shape, called *parts*, which
are linked one to one. The *drive* is the weighted input that the neurons take.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from spikerig.models.neurons import LIF, Integrator, Neuron
from spikerig.support.arrays import Array, Shape
from spikerig.support.errors import UnsupportedError

MAIN = ""  # the part that is named after the module, and emits the module's output
VOLTAGE = ".voltage"
_STILL_OVER = ".still_over"
_LEAST_DECAY_OF_START = 1 / 16  # with less, a start that stands in for a reset would be too large to quantise well

Reset = Literal["value", "value and pause", "subtract", "subtract late", "subtract and test", "none"]
RESETS_OF_GIVEN_VOLTAGE = ("subtract late", "subtract and test")  # these test the voltage with which a step starts


@dataclass(frozen=True, kw_only=True)
class Equations:
    """What a neuron module does in one step. Each number may be an array that broadcasts to the neurons' shape.

        current = current_decay * current + input_gain * input
        voltage = rest + voltage_decay * (voltage - rest) + current
        spike   = voltage > threshold, or >= if inclusive

    Attributes:
        threshold: None for neurons that never fire, and whose output is their voltage.
        output_gain: The height of a spike.
        reset: What follows a spike.
            "value" sets the voltage to `reset_voltage`. "value and pause" also holds it there in the next step.
            "subtract" takes the threshold off at once. "subtract late" does so in the next step, after the decay.
            "subtract and test" takes it off at once. If the voltage is still over the threshold, the next step's test
            needs twice the threshold.
    """

    threshold: Array | float | None
    voltage_decay: Array | float = 1.0
    current_decay: Array | float = 0.0
    input_gain: Array | float = 1.0
    output_gain: Array | float = 1.0
    rest: Array | float = 0.0
    reset: Reset = "value"
    reset_voltage: Array | float = 0.0
    inclusive: bool = False

    def without_memory(self) -> Equations:
        """Return the equations of the same neurons when they start from rest at every step."""
        reset: Reset = self.reset if self.reset in ("none", "subtract") else "value"
        return replace(self, voltage_decay=0.0, current_decay=0.0, reset=reset, reset_voltage=self.rest)

    def carried_over(self, voltage: Array | float) -> Array:
        """Return what a `voltage` that the model passes in adds to the next one, measured from rest.

        A reset in `RESETS_OF_GIVEN_VOLTAGE` also hits a voltage that no spike has left, if it is over the threshold.
        """
        kept = np.asarray(self.voltage_decay * np.subtract(voltage, self.rest))
        if self.threshold is None or self.reset not in RESETS_OF_GIVEN_VOLTAGE:
            return kept
        is_over = np.greater_equal if self.inclusive else np.greater
        return np.asarray(kept - np.where(is_over(voltage, self.threshold), self.threshold, 0))


class Link(NamedTuple):
    """A one-to-one projection between two parts."""

    source: str
    target: str
    weight: Array | float = 1.0
    delay: int = 0


class Circuit(NamedTuple):
    """Populations that behave as a neuron module. The network keeps only those that its output depends on.

    Attributes:
        parts: The populations, by what is added to the module's name.
        driven: The parts that take the drive.
        links: The projections among the parts.
        voltage: The part that emits the voltage above rest.
        voltage_resets: Further links into that part, which are needed if the neurons can fire. None means that
            there is no exact form for them.
        first_jump: What the first step adds to the voltage of the driven parts, beyond their start.
    """

    parts: Mapping[str, Neuron]
    driven: Sequence[str]
    links: Sequence[Link] = ()
    voltage: str = VOLTAGE
    voltage_resets: Sequence[Link] | None = ()
    first_jump: Array | float = 0.0


def circuit_for(equations: Equations, shape: Shape, start_voltage: Array | float) -> Circuit:
    """Return populations of this `shape` that follow `equations`. Ours rest at zero, so their voltages are shifted."""
    voltage_decay = equations.voltage_decay
    current_decay = equations.current_decay
    for decay in (voltage_decay, current_decay):
        if np.any(np.less(decay, 0)) or np.any(np.greater(decay, 1)):
            raise UnsupportedError("a decay is outside 0 to 1, as when a time constant is shorter than a step")
    start = np.subtract(start_voltage, equations.rest)
    first_jump = np.zeros(())
    if equations.threshold is not None and equations.reset == "subtract late":
        start, first_jump = _after_first_reset(start, equations.threshold, voltage_decay)
    membrane = Integrator(shape, voltage_decay=voltage_decay, current_decay=current_decay, start_voltage=start)
    if equations.threshold is None:
        return Circuit({MAIN: membrane}, [MAIN], voltage=MAIN)

    threshold = np.subtract(equations.threshold, equations.rest)
    if np.isposinf(threshold).all():
        silent = LIF(shape, voltage_decay=0)
        return Circuit({MAIN: silent, VOLTAGE: membrane}, [VOLTAGE])
    comparator = LIF(shape, voltage_decay=0, threshold=threshold, inclusive=equations.inclusive)
    if equations.reset == "none":
        return Circuit({MAIN: comparator, VOLTAGE: membrane}, [VOLTAGE], [Link(VOLTAGE, MAIN)])

    subtracts = equations.reset.startswith("subtract")
    if subtracts and np.any(equations.rest):
        raise UnsupportedError("it subtracts its threshold, and rests at a voltage other than zero")
    if equations.reset == "subtract and test":
        return _with_second_test(equations, membrane, threshold)
    neurons = LIF(
        shape,
        threshold=threshold,
        voltage_decay=voltage_decay,
        current_decay=current_decay,
        reset="subtract" if subtracts else "value",
        reset_voltage=0 if subtracts else np.subtract(equations.reset_voltage, equations.rest),
        reset_delay=equations.reset == "subtract late",
        refractory=int(equations.reset == "value and pause"),
        inclusive=equations.inclusive,
        start_voltage=start,
    )
    resets = _jump(equations, MAIN, VOLTAGE, -threshold, delay=int(neurons.reset_delay)) if subtracts else None
    return Circuit({MAIN: neurons, VOLTAGE: membrane}, [MAIN, VOLTAGE], voltage_resets=resets, first_jump=first_jump)


def _after_first_reset(start: Array, threshold: Array | float, decay: Array | float) -> tuple[Array, Array]:
    """A late reset also hits neurons that start above their threshold, as those with a negative threshold do.

    Returns:
        A start that has the same effect, and what the first step must add to neurons that keep too little of their
        start for that.
    """
    jump = -np.where(start > threshold, threshold, 0)
    keeps_start = np.greater_equal(decay, _LEAST_DECAY_OF_START)
    moved = start + np.where(keeps_start, jump, 0) / np.where(keeps_start, decay, 1)
    return np.asarray(moved), np.where(keeps_start, 0, jump)


def _jump(equations: Equations, source: str, target: str, amount: Array, delay: int) -> list[Link]:
    """Link two parts so that each spike adds `amount` to the target's voltage once, though it passes the current."""
    links = [Link(source, target, amount, delay)]
    if np.any(equations.current_decay):
        links.append(Link(source, target, -amount * equations.current_decay, delay + 1))
    return links


def _with_second_test(equations: Equations, membrane: Integrator, threshold: Array) -> Circuit:
    """Build "subtract and test" from two copies of the voltage before its reset, u.

    With r for whether the last step left the voltage over the threshold:

        spike  = u - threshold * r > threshold
        next r = u + threshold * r > 2 * threshold
    """
    if (threshold < 0).any() or (membrane.start_voltage > threshold).any():
        raise UnsupportedError("its threshold is negative, or below its start, so it is reset before it has fired")
    decay = membrane.voltage_decay
    parts: dict[str, Neuron] = {VOLTAGE: membrane}
    links = []
    for name, level, offset in ((MAIN, threshold, -threshold), (_STILL_OVER, 2 * threshold, threshold)):
        # Its voltage is measured from `level`. Its threshold is then zero, and subtracting that resets nothing.
        parts[name] = LIF(
            membrane.shape,
            threshold=0,
            reset="subtract",
            voltage_decay=decay,
            current_decay=membrane.current_decay,
            start_voltage=membrane.start_voltage - level,
            voltage_bias=-level * (1 - decay),
            inclusive=equations.inclusive,
        )
        links += _jump(equations, MAIN, name, -threshold * equations.voltage_decay, delay=1)
        links += _jump(equations, _STILL_OVER, name, offset, delay=1)
        links += _jump(equations, _STILL_OVER, name, -offset * equations.voltage_decay, delay=2)  # it lasts one step
    return Circuit(parts, list(parts), links, voltage_resets=_jump(equations, MAIN, VOLTAGE, -threshold, delay=0))
