"""The unit that is quantised: a layer, which is one population of neurons with the projections into it.

A population's *gain* is the number of integer units in one float unit. A neuron's *drive* is the weighted sum of its
inputs in one step.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from spikerig.models.ir.projections import Projection
from spikerig.models.neurons.bounds import Range
from spikerig.models.neurons.integer_form import IntegerForm
from spikerig.support.arrays import Shape

MAX_BITS = 8  # of a weight on the chip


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
        n_steps: The length of a sample, if it is fixed.
        filters: The sources whose weights need not be shifted left, as `IntegerForm.is_filter` says.
    """

    name: str
    form: IntegerForm[Any]
    incoming: Sequence[Projection]
    source_gains: Mapping[str, float]
    source_ranges: Mapping[str, Range]
    bits: int
    sum_limit: int
    outliers: Sequence[Projection] = ()
    n_steps: int | None = None
    filters: Collection[str] = ()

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
