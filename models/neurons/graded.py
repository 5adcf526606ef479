"""The graded unit: a sum with no memory, which serves for residual connections, pooling and readouts.

*Graded* means that it emits a value, and not a spike. Its *drive* is the weighted sum of its inputs in one step.
"""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, Self

import numpy as np

from spikerig.models.chips import STATE_MAX
from spikerig.models.neurons.base import Neuron, State
from spikerig.models.neurons.bounds import DriveBounds, Range, check_whole, check_width
from spikerig.models.neurons.integer_form import (
    DriveEstimate,
    ErrorEstimate,
    IntegerForm,
    is_multiple,
    relative_error,
    value_scale,
)
from spikerig.support.arrays import Array, Parameter


@dataclass(frozen=True, eq=False)
class Graded(Neuron):
    """Units that emit the sum of their drive and a bias.

    Attributes:
        shape: The number of units, or their shape.
        bias: What is added at each step.
        rectify: Whether a negative sum is emitted as zero.
    """

    _: KW_ONLY
    bias: Parameter = 0.0
    rectify: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(rectify=bool(self.rectify))

    @property
    def emits_spikes(self) -> bool:
        return False

    def step(self, state: State, drive: Array, integer: bool) -> Array:
        total: Array = drive + self.bias
        return np.maximum(total, 0) if self.rectify else total

    def with_constant_drive(self, drive: Array) -> Self:
        return replace(self, bias=self.bias + drive)

    def term_sizes(self, values: Array, drive: Array, emitted: Array) -> Array:
        return np.asarray(np.maximum(values, drive + np.abs(self.bias)))

    def sum_range(self, drive: DriveBounds) -> Range:
        """Bound the sum before it is rectified."""
        low = (drive.low + self.bias).min()
        high = (drive.high + self.bias).max()
        return Range(float(low), float(high))

    def output_range(self, drive: DriveBounds, integer: bool) -> Range:
        total = self.sum_range(drive)
        if self.rectify:
            return Range(max(total.low, 0), max(total.high, 0))
        return total

    def check_integer(self, name: str, drive: DriveBounds) -> None:
        check_whole(f"The bias of '{name}'", self.bias)
        check_width(f"The payload of '{name}'", self.sum_range(drive).magnitude)

    def integer_form(self) -> GradedForm:
        return GradedForm(self)


class GradedForm(IntegerForm[Graded]):
    """How graded units are quantised. Their bias and their sum are plain 24-bit numbers."""

    overflow_advice: ClassVar[str] = (
        "Its worst-case sum must fit the chip's registers: lower its largest weights or its bias."
    )

    @property
    def registers(self) -> dict[str, int]:
        return {"bias": STATE_MAX}

    @property
    def is_memoryless(self) -> bool:
        return True

    def holds_only_multiples(self, divisor: float | None) -> bool:
        return is_multiple(self.neurons.bias, divisor)

    def rounded(self, gain: float, nearest_threshold: bool) -> Self:
        return self.with_fields(bias=np.rint(self.neurons.bias * gain), gain=gain)

    def estimate_error(
        self, rounded: Self, drive: DriveEstimate, ordinary_drive: DriveEstimate, exact_threshold: bool, n_steps: int
    ) -> ErrorEstimate:
        return ErrorEstimate(weights=_drive_error(drive), ordinary_weights=_drive_error(ordinary_drive))


def _drive_error(drive: DriveEstimate) -> float:
    return relative_error(drive.error, value_scale(drive.size))
