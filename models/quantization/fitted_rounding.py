"""The rounding that `quantize` uses by default: it fits a layer's gain to the layer's threshold.

The *gain* is the number of integer units in one float unit. A neuron's *drive* is the weighted sum of its inputs.
On the chip, an integer weight w adds `w * 2**exponent` units to the drive, and a *weight unit* is what a weight of 1
adds at the least exponent.

Two attributes come from `UniformRounding`. `clips` has each projection's clipping limit. `divisor` is the weights'
common divisor, if they are all small multiples of one number.

`UniformRounding.round` calls the overridden methods in this order:

1. `_gain_for_weights` keeps the gain low enough for even the outlying weights to fit at the largest exponent.
2. `_first_gain` raises the gain a little, so that the chip can hold the threshold exactly.
3. `_aligned`, `_round_neurons` and `_round_weights` repeat at ever lower gains, until the worst-case sum fits.
4. `_most_refinement` lets weights of fewer than 8 bits shift left, which makes the neurons' parameters more precise.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from spikerig.models.ir.plasticity import STDP
from spikerig.models.ir.projections import Projection
from spikerig.models.neurons.integer_form import IntegerForm
from spikerig.models.quantization.layer import MAX_BITS, Layer
from spikerig.models.quantization.rounding import largest_magnitude, least_squares_clip, round_keeping_sums
from spikerig.models.quantization.uniform_rounding import UniformRounding
from spikerig.support.arrays import Array

_MAX_GAIN_RATIO = 1.3  # the most by which a gain is multiplied or divided to make the threshold exact
_MAX_CLIPPED_UNITS = 1.5  # the most weight units that raising the gain may clip off the largest weight
_ALIGNED_TOLERANCE = 1e-3  # in weight units. It keeps a gain that is aligned already from being lowered again.
_TIE_NUDGE = 1e-12  # a share of the gain


class FittedRounding(UniformRounding):
    """Rounds one layer, with a gain that is fitted to its threshold.

    Args:
        layer: The float layer.
        keep_sums: Whether to clip each projection at the limit with the least squared error, and to round so that
            the sum of each neuron's weights is kept. Weights with a common divisor are exact, and need neither.
        narrowing: How far `keep_sums` moves each limit, from 0 for not at all to 1 for the least squared error.
    """

    def __init__(self, layer: Layer, keep_sums: bool = False, narrowing: float = 1.0) -> None:
        super().__init__(layer)
        self.keep_sums = keep_sums and not self.divisor
        self.spare_bits = MAX_BITS - layer.bits
        self.max_shift += self.spare_bits
        self.largest_exponent = self.least_exponent + self.max_shift
        if self.keep_sums:
            self._clip_for_least_error(narrowing)

    def _clip_for_least_error(self, narrowing: float) -> None:
        for projection in self.layer.incoming:
            if self.clips[projection] and not isinstance(projection, STDP):
                nonzero = projection.weight[projection.weight != 0]
                clip = least_squares_clip(nonzero, self.layer.weight_max)
                clip *= (largest_magnitude(nonzero) / clip) ** (1 - narrowing)
                self.clips[projection] = clip * self.layer.unit_drive(projection)

    def _gain_for_weights(self) -> float:
        return min(super()._gain_for_weights(), self._gain_at_largest_exponent())

    def _gain_at_largest_exponent(self) -> float:
        """Return the gain above which the largest weight, outliers included, no longer fits."""
        if not self._has_weights():
            return math.inf
        return float(self.layer.weight_max * 2**self.largest_exponent / max(self.clips.values()))

    def _first_gain(self, allowed_gain: float) -> float:
        """Raise the gain until the threshold is exact, unless that clips the largest weights too much.

        For example, a threshold of 6.3 weight units becomes 6.5. The gain then grows by the factor 6.5 / 6.3, and
        the clipping limits shrink by the same factor.
        """
        threshold = self._threshold_to_fit()
        if threshold is None:
            return allowed_gain
        threshold_units = math.ceil(threshold * allowed_gain / 2**self.least_exponent - 0.5) + 0.5
        raised_gain = self._gain_for_threshold(threshold, threshold_units)
        gain_ratio = raised_gain / allowed_gain

        weight_max = self.layer.weight_max
        if gain_ratio > _MAX_GAIN_RATIO or weight_max * (gain_ratio - 1) > _MAX_CLIPPED_UNITS:
            return allowed_gain
        # If one synapse alone can reach the threshold, clipping must not stop that. `keep_sums` accepts clipping.
        is_clipped_below_threshold = weight_max < threshold_units and self._largest_weight() >= threshold
        if is_clipped_below_threshold and not self.keep_sums:
            return allowed_gain
        if raised_gain > min(self._gain_for_registers(), self._gain_at_largest_exponent()):
            return allowed_gain

        for projection in self.layer.incoming:
            self.clips[projection] /= gain_ratio
        return raised_gain

    def _aligned(self, gain: float) -> float:
        """Lower the gain until the threshold is exact, unless the gain would fall by more than `_MAX_GAIN_RATIO`."""
        threshold = self._threshold_to_fit()
        if threshold is None:
            return super()._aligned(gain)
        threshold_units = math.floor(threshold * gain / 2**self.least_exponent - 0.5 + _ALIGNED_TOLERANCE) + 0.5
        lowered_gain = self._gain_for_threshold(threshold, threshold_units)
        return lowered_gain if lowered_gain * _MAX_GAIN_RATIO >= gain else gain

    def _largest_weight(self) -> float:
        """Return the largest drive that one integer unit from a source causes through one synapse."""
        layer = self.layer
        return max(largest_magnitude(projection.weight) * layer.unit_drive(projection) for projection in layer.incoming)

    def _threshold_to_fit(self) -> float | None:
        """Return the median threshold, or None if there is none or a common divisor or plastic weights set the gain."""
        threshold = self.form.threshold
        if threshold is None or self.divisor or self.plastic or not self._has_weights():
            return None
        median = float(np.quantile(threshold.values, 0.5, method="lower"))
        return median if median > 0 else None

    def _gain_for_threshold(self, threshold: float, threshold_units: float) -> float:
        """Return the gain at which the float `threshold` equals `threshold_units` weight units.

        `threshold_units` ends in a half, as 6.5 does. The chip holds a threshold in halves of a weight unit, and 6.5
        is equally far from the sums of weights on either side, 6 and 7.
        """
        # A weight that equals the threshold must round up if the float neuron fires on '>=', and down if on '>'.
        is_inclusive = self.form.threshold is not None and self.form.threshold.inclusive
        nudge = _TIE_NUDGE if is_inclusive else -_TIE_NUDGE
        return float(threshold_units * 2**self.least_exponent / threshold * (1 + nudge))

    def _round_neurons(self, gain: float) -> IntegerForm[Any]:
        """Round the threshold down if the weights are exact, so that a sum that ties with it acts as in floats."""
        return self.form.rounded(gain, nearest_threshold=not self.divisor)

    def _round_weights(self, projection: Projection, scaled: Array) -> Array:
        if self.keep_sums:
            return round_keeping_sums(projection, scaled, self.layer.weight_max)
        return super()._round_weights(projection, scaled)

    def _most_refinement(self, rounded: IntegerForm[Any]) -> int:
        """Weights of fewer than 8 bits leave room to spare. With 4 bits, the gain grows by up to 2**4."""
        spare_bits = self.spare_bits if self._is_worth_shifting(rounded) else 0
        return max(spare_bits, super()._most_refinement(rounded))

    def _is_worth_shifting(self, rounded: IntegerForm[Any]) -> bool:
        """Tell whether a larger gain with the same integer weights would make the `rounded` neurons more exact."""
        if rounded.threshold is None:
            return False  # such neurons pass their gain on to later layers, which would have less room
        if self.plastic or not self._has_weights():
            return False
        threshold_fits = bool(self.divisor) or rounded.threshold.values.size == 1
        # If the threshold fits and the voltage only ever holds sums of weights, more precision would change nothing.
        is_exact_already = threshold_fits and self.form.holds_only_multiples(self.divisor)
        return not is_exact_already
