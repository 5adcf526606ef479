"""The unit that is quantised: a layer, which is one population of neurons with the projections into it.

A population's *gain* is the number of integer units in one float unit. A neuron's *drive* is the weighted sum of its
inputs in one step.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from spikerig.models.chips import WEIGHT_EXPONENT
from spikerig.models.ir.projections import OneToOne, Projection
from spikerig.models.neurons import Neuron
from spikerig.models.neurons.bounds import Range
from spikerig.models.neurons.integer_form import Feedback, IntegerForm
from spikerig.support.arrays import Array, Shape

MAX_BITS = 8  # of a weight on the chip
_FEEDBACK_MAX = 2 ** (MAX_BITS - 1) - 1  # feedback has all the chip's bits, since there is so little of it


class Origin(NamedTuple):
    """Where a projection of outliers came from: the number of an incoming projection, and a mask over its weights."""

    projection: int
    mask: Array


@dataclass(frozen=True)
class Layer:
    """A float layer, with what is known of its sources, which have been quantised already.

    Attributes:
        name: The population's name.
        form: The population, with the rules by which its kind is quantised.
        incoming: The projections that end at the population.
        source_gains: For each source, the number of integer units that it emits for one float unit.
        source_ranges: What each source can emit, in integer units.
        bits: The width of a signed weight.
        sum_limit: How large the sum in which the neurons gather their drive may get, in integer units.
        outliers: Projections of unusually large weights that were taken out of `incoming`, so that they do not
            set the gain.
        origins: Where each of the `outliers` came from.
        n_steps: The length of a sample, if it is fixed.
        filters: The sources whose weights need not be shifted left, as `IntegerForm.is_filter` says.
        peak: The largest float value that a readout is expected to reach, if that has been measured. Only its sum
            then has to fit in the worst case, since a voltage saturates and cannot wrap.
    """

    name: str
    form: IntegerForm[Any]
    incoming: Sequence[Projection]
    source_gains: Mapping[str, float]
    source_ranges: Mapping[str, Range]
    bits: int
    sum_limit: int
    outliers: Sequence[Projection] = ()
    origins: Sequence[Origin] = ()
    n_steps: int | None = None
    filters: Collection[str] = ()
    peak: float | None = None

    @property
    def shape(self) -> Shape:
        """The shape of the population."""
        shape: Shape = self.form.neurons.shape
        return shape

    @property
    def projections(self) -> list[Projection]:
        """The incoming projections, and then those of the outliers."""
        return [*self.incoming, *self.outliers]

    @property
    def weight_max(self) -> int:
        """The largest integer weight."""
        return (1 << (self.bits - 1)) - 1

    def unit_drive(self, projection: Projection) -> float:
        """Return the float drive that one integer unit from the source causes, through a weight of 1."""
        return 2.0**projection.exponent / self.source_gains[projection.source]

    def largest_drive(self, projection: Projection) -> float:
        """Return the largest float drive that the source can cause, through a weight of 1."""
        return self.unit_drive(projection) * self.source_ranges[projection.source].magnitude


class RoundedLayer(NamedTuple):
    """A layer in integers.

    Attributes:
        form: The rounded population.
        projections: The rounded projections, in the order of the float layer's.
        has_exact_threshold: Whether no voltage can fall between the float threshold and the rounded one.
        limited_by: What, if anything, kept the gain below half of what the weights' bits allow: "parameters" for a
            threshold or a bias that fills its register, and "sum" for the worst-case sum of the drive.
    """

    form: IntegerForm[Any]
    projections: Sequence[Projection]
    has_exact_threshold: bool
    limited_by: Literal["parameters", "sum"] | None

    def deployed(self, name: str) -> tuple[Neuron, list[Projection]]:
        """Return the population called `name`, and all the projections into it, as the integer network holds them."""
        neurons, all_feedback = self.form.deployed()
        projections = list(self.projections)
        for feedback in all_feedback:
            projections += _as_projections(name, feedback)
        return neurons, projections


def _as_projections(name: str, feedback: Feedback) -> list[Projection]:
    """Express feedback exactly in weights of 8 bits. What the first projection leaves over goes into a second."""
    projections: list[Projection] = []
    rest = np.asarray(feedback.weight)
    while rest.any():
        needed = math.ceil(math.log2(np.abs(rest).max() / _FEEDBACK_MAX))
        exponent = max(needed, WEIGHT_EXPONENT - 1)  # weights of one sign need not be even
        weight = np.trunc(rest / 2**exponent)
        projections.append(OneToOne(name, name, weight, delay=feedback.delay, exponent=exponent))
        rest = rest - weight * 2**exponent
    return projections
