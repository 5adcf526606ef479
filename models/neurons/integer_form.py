"""What the quantiser needs to know about a kind of neuron, so that it never asks which kind it has.

To quantise a population is to choose a *gain*, which is the number of integer units in one float unit, and to round
the population's parameters and its incoming weights at that gain. `models/quantization/` chooses the gain and rounds
the weights. The kind's `IntegerForm` says what limits the gain, rounds the parameters, and estimates the damage.
`GradedForm` in `graded.py` is the smallest example.

A neuron's *drive* is the weighted sum of its inputs in one step. A *decay* is the share of a value that is kept from
one step to the next. A parameter's *grid* is the set of values that the chip can hold for it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np

from spikerig.models.chips import DECAY_UNIT, Chip
from spikerig.models.neurons.bounds import DriveBounds, Range
from spikerig.support.arrays import Array

if TYPE_CHECKING:
    from spikerig.models.neurons.base import Neuron

Kind = TypeVar("Kind", bound="Neuron")

TINY = np.finfo(float).tiny  # stands in for a divisor of zero
_MULTIPLE_TOLERANCE = 1e-5  # as a share of the divisor
# The errors of a neuron's many weights largely cancel. An error in its threshold, a bias or a decay does not.
_PARAMETER_ERROR_FACTOR = 5


class Threshold(NamedTuple):
    """The voltage at which each neuron fires, and whether a voltage that equals it is enough."""

    values: Array
    inclusive: bool


class Filter(NamedTuple):
    """A value that keeps the share `decay` of itself at each step, and gains its input and `bias`."""

    decay: Array
    bias: Array


class Feedback(NamedTuple):
    """A synapse from each neuron to itself. For rounded neurons, its weight is a multiple of 64 integer units."""

    weight: Array
    delay: int


class Deployed(NamedTuple):
    """Neurons in a form that the chip can hold, with the synapses that they then need."""

    neurons: Neuron
    feedback: Sequence[Feedback] = ()


class DriveEstimate(NamedTuple):
    """The root mean square of each neuron's drive, and of the drive's error from rounded weights, in float units."""

    size: Array
    error: Array


class ErrorEstimate(NamedTuple):
    """How far rounding has moved a population. Each figure is a relative error, as the RMS over the neurons.

    Attributes:
        weights: The error in the drive, from rounding the weights.
        ordinary_weights: The same, if the inputs of all outlying weights were nearly silent.
        parameters: The error from rounding the thresholds, biases and decays.
        decays: The error in the time constants alone. It only serves to name the cause of a refusal.
    """

    weights: float
    ordinary_weights: float
    parameters: float = 0
    decays: float = 0

    @property
    def total(self) -> float:
        """The figure by which a population is accepted or refused."""
        return float(np.hypot(self.weights, _PARAMETER_ERROR_FACTOR * self.parameters))

    @property
    def worst_case(self) -> float:
        """The figure by which two roundings of one population are compared."""
        return max(self.total, self.ordinary_weights)


@dataclass(frozen=True)
class IntegerForm(ABC, Generic[Kind]):
    """One population of `neurons`, with the rules by which its kind is put on the chip.

    A method that changes the neurons returns a new form, which holds the changed ones.
    """

    # The chip shifts the weights into such neurons left by at least this many bits.
    weight_exponent: ClassVar[int] = 0
    # What to tell the user if the neurons are ruined because their `sum_range` forced a low gain.
    overflow_advice: ClassVar[str] = "Its worst-case sum must fit the chip's registers: lower its largest weights."
    # Whether the neurons emit a value with a memory, which needs so many bits that its weights cannot be shifted left.
    is_filter: ClassVar[bool] = False

    neurons: Kind

    @property
    @abstractmethod
    def registers(self) -> dict[str, int]:
        """The names of all parameters that grow with the gain, each with the greatest value that the chip holds."""

    @property
    def threshold(self) -> Threshold | None:
        """The threshold, if the neurons have one. The gain is then chosen to put it on the chip's grid."""
        return None

    @property
    @abstractmethod
    def is_memoryless(self) -> bool:
        """Whether what the neurons emit depends on nothing but the drive of the same step."""

    @abstractmethod
    def holds_only_multiples(self, divisor: float | None) -> bool:
        """Tell whether the neurons' values stay multiples of `divisor`, given that every weight is a multiple of it.

        If `divisor` is None, tell whether the values are plain sums of weights, with no bias, no leak, and a
        reset only to zero.
        """

    @property
    def gains_from_room(self) -> bool:
        """Whether a gain above what the weights need is worth its room, since it makes the neurons more exact."""
        return self.is_filter

    @property
    def keeps_errors(self) -> bool:
        """Whether an error in the drive outlasts a spike, as it does where no reset wipes the voltage."""
        return False

    def with_zero_reset(self) -> Self:
        """Return float neurons that give the same spikes, with a reset to zero if a shift of the voltage does that."""
        return self

    def with_raised_threshold(self) -> Deployed | None:
        """Return float neurons that give the same spikes with no threshold below zero, or None to leave these be."""
        return None

    def as_filter(self) -> Filter | None:
        """Return the filter that these float neurons amount to, if they do."""
        return None

    def with_input_filter(self, input_filter: Filter) -> Self | None:
        """Return these float neurons with a filter on their drive, or None if they have no room for one."""
        return None

    def stock_forms(self, chip: Chip) -> Sequence[Self]:
        """List the forms in which the chip's stock neurons can run these float ones, with the plainest first."""
        return [self]

    def deployed(self) -> Deployed:
        """Return these rounded neurons as the integer network holds them."""
        return Deployed(self.neurons)

    def as_source(self) -> IntegerForm[Kind]:
        """Return the form to use if these neurons drive others."""
        return self

    def why_unbounded(self, n_steps: int | None) -> str | None:
        """Say why no gain can keep the neurons within 24 bits, and what to do, or return None if one can.

        `n_steps` is the length of a sample, if that is fixed. The words follow the population's name.
        """
        return None

    def held_range(self, drive: DriveBounds, n_steps: int | None) -> Range:
        """Bound all that the gain must keep within 24 bits. `n_steps` is the length of a sample, if that is fixed."""
        return self.neurons.sum_range(drive)

    def on_decay_grid(self) -> Self:
        """Round the decays to the chip's, and leave the rest in floats. This comes first, since it needs no gain."""
        return self

    @abstractmethod
    def rounded(self, gain: float, nearest_threshold: bool) -> Self:
        """Round the other parameters of neurons that are on the decay grid, and set the neurons' `gain`.

        Args:
            gain: The number of integer units in one float unit.
            nearest_threshold: Whether a threshold goes to the nearest point of its grid. Otherwise it is rounded down,
                so that a voltage that equals the threshold acts as it does in floats.
        """

    def finished(self, sum_range: Range) -> Self:
        """Make any last change to rounded neurons that depends on their proven `sum_range`."""
        return self

    @abstractmethod
    def estimate_error(
        self, rounded: Self, drive: DriveEstimate, ordinary_drive: DriveEstimate, exact_threshold: bool, n_steps: int
    ) -> ErrorEstimate:
        """Estimate, without data, how far the `rounded` neurons are from these float ones.

        Args:
            rounded: What these neurons have become.
            drive: What the projections deliver.
            ordinary_drive: The same, with each outlying weight scaled down to an ordinary size.
            exact_threshold: Whether the rounded threshold is known to give the same spikes as the float one.
            n_steps: The length of a sample.
        """

    def rescaled(self, factor: Array) -> Self:
        """Multiply each neuron's `registers` by its `factor`. With weights to match, it gives the same spikes."""
        parameters = self.neurons.parameters
        return self.with_fields(**{name: parameters[name] * factor for name in self.registers})

    def with_fields(self, **changes: Any) -> Self:
        """Return the form of the same neurons with some of their fields changed."""
        return replace(self, neurons=replace(self.neurons, **changes))


def nearest_decay(decay: Array) -> Array:
    """Round a decay to the nearest that the chip has."""
    return np.asarray(np.rint(decay * DECAY_UNIT) / DECAY_UNIT)


def is_multiple(values: Array, divisor: float | None) -> bool:
    """Tell whether every value is a whole multiple of `divisor`. If `divisor` is None, tell whether all are zero."""
    if divisor is None:
        return not values.any()
    multiples = values / divisor
    return bool(np.abs(multiples - np.rint(multiples)).max() < _MULTIPLE_TOLERANCE)


def steady_sum(decay: Array, n_steps: int) -> Array:
    """Return what an input of 1 at each of `n_steps` steps adds up to, in a variable that keeps the share `decay`."""
    leaks = decay < 1
    leak = np.where(leaks, 1 - decay, 1)
    return np.where(leaks, (1 - decay**n_steps) / leak, n_steps)


def decay_error(before: Array, after: Array, n_steps: int) -> float:
    """Return the share by which rounding a decay has changed what a steady input adds up to."""
    exact = steady_sum(before, n_steps)
    return relative_error(steady_sum(after, n_steps) - exact, exact)


def value_scale(sizes: Array) -> Array:
    """Return what the error of each emitted value is measured against: its size, and half the upper quartile's."""
    upper_quartile = np.quantile(sizes, 0.75, method="lower")
    return np.asarray(np.hypot(sizes, upper_quartile / 2))


def relative_error(error: Array, scale: Array) -> float:
    """Return the root mean square of `error / scale`. Each ratio is capped at 1, which means entirely wrong."""
    divisor = np.maximum(scale, np.abs(error))
    shares = np.abs(error) / np.maximum(divisor, TINY)
    return float(np.sqrt(np.mean(shares**2)))
