"""Choose a layer's gain, and round each of its weights to the nearest integer at that gain.

The *gain* is the number of integer units in one float unit. It starts as large as the weights' bits allow. It is then
lowered until the neurons' parameters and the worst-case sum of their *drive* (their weighted input) provably fit the
chip's registers.

On the chip, a weight is a small integer that is shifted left by its projection's exponent. A projection's *clipping
limit* is the float weight that maps to the largest integer, such as 7 for 4 bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from spikerig.models import chips
from spikerig.models.ir.plasticity import STDP, WEIGHT_MAX
from spikerig.models.ir.projections import Projection
from spikerig.models.ir.ranges import drive_bounds
from spikerig.models.neurons.bounds import Range
from spikerig.models.neurons.integer_form import IntegerForm, is_multiple
from spikerig.models.quantization.layer import Layer, RoundedLayer
from spikerig.models.quantization.rounding import largest_magnitude, round_and_clip
from spikerig.support.arrays import Array

_MAX_SHIFT = 7  # how far the chip can shift 8-bit weights, beyond the kind's least exponent
_TOLERANCE = 1e-9  # keeps a float's last bit from tipping a floor or a ceiling
_SLOWEST_DESCENT = 0.99  # a gain at which the sum does not fit shrinks by this factor at least
_QUICK_CHECK_WEIGHTS = 4096  # so many are usually enough to show that there is no common divisor


class UniformRounding:
    """Rounds one layer. `FittedRounding` overrides the methods that it improves on.

    Args:
        layer: The float layer.
        clip: The clipping limit of every projection. By default, each projection's limit is its largest weight.
            That always holds for a projection from a filter, whose weights are on another scale than the rest.

    Attributes:
        form: The layer's neurons, with their decays rounded to the chip's.
        clips: Each projection's clipping limit, as the float drive that it gives one integer unit from the source.
        divisor: The weights' common divisor in the same units, such as 0.25 for the weights 0.5 and -0.75, or None.
            Weights that have one are kept exact. It has nothing to do with time.
    """

    def __init__(self, layer: Layer, clip: float | None = None) -> None:
        self.layer = layer
        self.form = layer.form.on_decay_grid()
        self.least_exponent = self.form.weight_exponent
        self.max_shift = _MAX_SHIFT
        self.plastic = [projection for projection in layer.incoming if isinstance(projection, STDP)]
        self.from_filters = [projection for projection in layer.projections if projection.source in layer.filters]
        self.clips: dict[Projection, float] = {}
        for projection in layer.projections:
            limit = _clipping_limit(projection, None if projection in self.from_filters else clip)
            self.clips[projection] = limit * layer.unit_drive(projection)
        self.divisor = None if clip or self.plastic or self.from_filters else _common_divisor(layer)

    def round(self) -> RoundedLayer:
        """Round the layer at the largest gain at which nothing can overflow."""
        gain_for_weights = self._gain_for_weights()
        allowed_gain = min(gain_for_weights, self._gain_for_registers())
        first_gain = self._first_gain(allowed_gain)
        form, projections = self._round_until_sum_fits(first_gain)
        is_limited_by_sum = form.neurons.gain < first_gain / 2

        form, projections = self._refined(form, projections)
        form = form.finished(self._sum_range(form, projections))

        has_exact_threshold = bool(self.divisor) and self.form.holds_only_multiples(self.divisor)
        if is_limited_by_sum:
            return RoundedLayer(form, projections, has_exact_threshold, limited_by="sum")
        if allowed_gain < gain_for_weights / 2:
            return RoundedLayer(form, projections, has_exact_threshold, limited_by="parameters")
        return RoundedLayer(form, projections, has_exact_threshold, limited_by=None)

    def _gain_for_weights(self) -> float:
        """Return the gain at which the weights use all their bits."""
        weighted = [projection for projection in self.layer.incoming if self.clips[projection]]
        if not weighted:
            return math.inf
        # A filter's weights set the gain only if there are no others. Else `_refined` makes room for them.
        clips = [self.clips[projection] for projection in weighted if projection not in self.from_filters]
        if not clips:
            return float(self.layer.weight_max / max(self.clips[projection] for projection in weighted))
        if self.divisor and self.form.is_memoryless and self.form.holds_only_multiples(self.divisor):
            return self._least_exact_gain()  # nothing is lost, so a larger gain would only take up room
        shift = 0
        if not self.divisor:
            # A projection with far larger weights than another takes a larger exponent.
            shift = min(math.floor(math.log2(max(clips) / min(clips))), self.max_shift)
        return float(self.layer.weight_max * 2 ** (self.least_exponent + shift) / max(clips))

    def _gain_for_registers(self) -> float:
        """Return the gain at which the first of the neurons' own parameters fills its register."""
        parameters = self.form.neurons.parameters
        gains = [
            capacity / largest_magnitude(parameters[name])
            for name, capacity in self.form.registers.items()
            if parameters[name].any()
        ]
        if gains:
            return min(gains)
        return math.inf if self._has_weights() else 1.0

    def _least_exact_gain(self) -> float:
        """Return the gain at which the weights' common divisor is the integer weight 1, or 0 if they have none."""
        return float(2**self.least_exponent / self.divisor) if self.divisor else 0

    def _has_weights(self) -> bool:
        return any(self.clips.values())

    def _first_gain(self, allowed_gain: float) -> float:
        """Return the gain from which the search starts, given the largest that the bits and the registers allow."""
        return allowed_gain

    def _round_until_sum_fits(self, gain: float) -> tuple[IntegerForm[Any], list[Projection]]:
        """Round the neurons and the projections at ever lower gains, until their worst-case sum fits."""
        least_exact_gain = self._least_exact_gain()
        while True:
            gain = self._aligned(gain)
            form = self._round_neurons(gain)
            projections = [self._round_projection(projection, gain) for projection in self.layer.projections]
            largest_sum = self._sum_range(form, projections).magnitude

            # `sum_limit` leaves room for later layers. At the last gain that keeps the weights exact, exactness wins.
            limit = chips.STATE_MAX if math.isclose(gain, least_exact_gain) else self.layer.sum_limit
            if largest_sum <= limit:
                return form, projections

            lowered = gain * min(limit / largest_sum, _SLOWEST_DESCENT)
            # Exact gains are whole multiples of the least one, which is tried before any gain below it.
            has_exact_gain_left = gain > least_exact_gain * 1.5
            gain = max(lowered, least_exact_gain) if has_exact_gain_left else lowered

    def _aligned(self, gain: float) -> float:
        """Lower a gain to the next one that keeps the common divisor whole, or that suits a plastic projection."""
        if self.divisor:
            integer_divisor = math.floor(gain * self.divisor / 2**self.least_exponent + _TOLERANCE)
            if integer_divisor == 0:
                return gain
            return float(integer_divisor * 2**self.least_exponent / self.divisor)
        if self.plastic:
            # On the chip, additive STDP lets a weight grow until WEIGHT_MAX. So the projection's limit must map to
            # WEIGHT_MAX times a power of two.
            unshifted_gain = WEIGHT_MAX / self.clips[self.plastic[0]]
            exponent = math.floor(math.log2(gain / unshifted_gain) + _TOLERANCE)
            return float(unshifted_gain * 2**exponent)
        return gain

    def _refined(
        self, form: IntegerForm[Any], projections: list[Projection]
    ) -> tuple[IntegerForm[Any], list[Projection]]:
        """Multiply the gain and the weights by a power of two, to make the neurons' parameters more precise.

        The integer weights stay the same, and their exponents grow. Only those from filters are rounded afresh.
        """
        for shift in range(self._most_refinement(form), 0, -1):
            gain = form.neurons.gain * 2**shift
            exponent = max(projection.exponent for projection in projections) + shift
            if gain > self._gain_for_registers() or exponent > self.least_exponent + self.max_shift:
                continue
            finer = self._round_neurons(gain)
            shifted = [
                self._round_projection(before, gain)
                if before in self.from_filters
                else replace(after, exponent=after.exponent + shift)
                for before, after in zip(self.layer.projections, projections, strict=True)
            ]
            if self._sum_range(finer, shifted).magnitude <= self.layer.sum_limit:
                return finer, shifted
        return form, projections

    def _most_refinement(self, rounded: IntegerForm[Any]) -> int:
        """Return the most bits by which it is worth raising the gain of `rounded` neurons, with the same weights."""
        can_shift = self._has_weights() and not self.plastic
        gains_from_room = self.form.gains_from_room or bool(self.from_filters)
        return self.max_shift if can_shift and gains_from_room else 0

    def _sum_range(self, form: IntegerForm[Any], projections: Sequence[Projection]) -> Range:
        """Bound the sum in which rounded neurons gather the drive of rounded projections."""
        return held_range(self.layer, form, projections)

    def _round_neurons(self, gain: float) -> IntegerForm[Any]:
        return self.form.rounded(gain, nearest_threshold=False)

    def _round_projection(self, projection: Projection, gain: float) -> Projection:
        """Give a projection the least exponent at which its clipping limit fits in the bits, and round its weights."""
        scale = self.layer.unit_drive(projection) * gain
        if isinstance(projection, STDP):
            return _round_plastic(projection, scale)
        exponent = 0 if projection in self.from_filters else self.least_exponent
        if clip := self.clips[projection]:
            needed = math.ceil(math.log2(clip * gain / self.layer.weight_max) - _TOLERANCE)
            exponent = max(exponent, needed)
        weight = self._round_weights(projection, projection.weight * (scale / 2**exponent))
        return replace(projection, weight=weight.astype(np.int16), exponent=exponent)

    def _round_weights(self, projection: Projection, scaled: Array) -> Array:
        """Round the weights of `projection`, which have been `scaled` to integer units."""
        return round_and_clip(scaled, self.layer.weight_max)


def held_range(layer: Layer, form: IntegerForm[Any], projections: Sequence[Projection]) -> Range:
    """Bound all that must fit in 24 bits, once `layer` has been rounded to `form` and `projections`."""
    drive = drive_bounds(layer.shape, projections, layer.source_ranges)
    worst_case = form.held_range(drive, layer.n_steps)
    if layer.peak is None:
        return worst_case
    expected = min(layer.peak * form.neurons.gain, worst_case.magnitude)
    largest = max(form.neurons.sum_range(drive).magnitude, expected)
    return Range(-largest, largest)


def _clipping_limit(projection: Projection, clip: float | None) -> float:
    """Return the weight, without its exponent, that maps to the largest integer."""
    if isinstance(projection, STDP):
        return abs(projection.limit)
    if clip:
        return 2.0**-projection.exponent * clip
    return largest_magnitude(projection.weight)


def _common_divisor(layer: Layer) -> float | None:
    """Find a drive of which every weight into the layer is a small multiple, as in joins, pools and gates."""
    n_sizes = 0
    for projection in layer.incoming:
        first_sizes = np.abs(projection.weight.flat[:_QUICK_CHECK_WEIGHTS].astype(float))
        n_sizes += len(np.unique(first_sizes))
    if n_sizes > 2**layer.bits:
        return None

    sizes = [np.unique(np.abs(projection.weight * layer.unit_drive(projection))) for projection in layer.incoming]
    all_sizes = np.concatenate([[0.0], *sizes])
    if not all_sizes.any():
        return None
    for largest_integer in range(1, layer.weight_max + 1):
        divisor = float(all_sizes.max()) / largest_integer
        if is_multiple(all_sizes, divisor):
            return divisor
    return None


def _round_plastic(projection: STDP, gain: float) -> STDP:
    """Give plastic weights the chip's 8 unsigned bits, since small changes need them all, and round the rule."""
    needed = math.ceil(math.log2(abs(projection.limit) * gain / WEIGHT_MAX) - _TOLERANCE)
    exponent = max(chips.WEIGHT_EXPONENT - 1, needed)  # unlike signed weights, these need not be even
    scale = gain / 2**exponent

    if projection.on_chip().mu:
        limit = projection.sign * max(round(abs(projection.limit) * scale), 1)
        rate = projection.rate
    else:
        # On the chip, the limit of additive STDP is always WEIGHT_MAX. The rate is a share of the limit, so the rate
        # is rescaled to keep the size of each weight change.
        limit = projection.sign * WEIGHT_MAX
        rate = min(projection.rate * projection.limit * scale / limit, 1)
    weight = np.rint(projection.weight * scale)
    return replace(projection, weight=weight, limit=limit, exponent=exponent, rate=rate).on_chip()
