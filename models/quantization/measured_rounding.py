"""Round one layer with the help of what its sources emitted on samples.

The *gain* is the number of integer units in one float unit, and a neuron's *drive* is the weighted sum of its inputs.
A neuron adds up its drive over some steps, so errors that are quicker than that cancel by themselves. The sources'
activity is therefore *smoothed* over about as many steps, and the rounding keeps the drive that the result gives.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from spikerig.models.ir.projections import Projection
from spikerig.models.neurons.integer_form import TINY, steady_sum
from spikerig.models.neurons.membrane import DECAYS
from spikerig.models.quantization.compensation import Correlations, can_compensate
from spikerig.models.quantization.fitted_rounding import FittedRounding
from spikerig.models.quantization.layer import Layer, RoundedLayer
from spikerig.models.quantization.outliers import has_shared_weights
from spikerig.models.quantization.rounding import round_keeping_sums
from spikerig.models.quantization.uniform_rounding import held_range
from spikerig.support.arrays import Array

_LONGEST_MEMORY = 32  # in steps. A longer one would leave too few frames to measure correlations on.
_MAX_FRAME_VALUES = 2**23  # of one source's smoothed activity
_MAX_DRIVE_PRODUCTS = 2**26  # of a weight and an input, in measuring one projection's drive
_FEWEST_FRAMES = 16
_LOWERED_LIMITS = (1, 0.98, 0.9)  # shares of the sum's limit. Compensation may add a little to the worst-case sum.
_SLOPE_RANGE = (0.5, 2.0)


class MeasuredRounding:
    """Rounds a layer, or any rewrite of it that has the same projections, on its sources' activity.

    Args:
        layer: The float layer.
        activity: What each source emitted in the float network, as (samples, steps, *shape).
    """

    def __init__(self, layer: Layer, activity: Mapping[str, Array]) -> None:
        self.memory = _memory(layer)
        sources = {projection.source for projection in layer.incoming}
        self.smoothed = {source: _smoothed(activity[source], self.memory) for source in sources}
        self.correlations = [self._measure(layer, projection) for projection in layer.incoming]

    def round(self, layer: Layer, narrowing: float) -> RoundedLayer | None:
        """Round the layer with compensation, or return None if its worst-case sum then fails to fit.

        `narrowing` says where the weights are clipped, as for `FittedRounding`.
        """
        for share in _LOWERED_LIMITS:
            lowered = replace(layer, sum_limit=int(layer.sum_limit * share))
            rounded = FittedRounding(lowered, keep_sums=True, narrowing=narrowing).round()
            rounded = self._compensated(layer, rounded)
            if _fits(layer, rounded):
                return rounded
        return None

    def with_fitted_neurons(self, layer: Layer, rounded: RoundedLayer) -> RoundedLayer | None:
        """Move the thresholds and the biases, to make up for the error that the rounded weights leave in the drive.

        A line is fitted through the rounded drive against the float one. Its slope, which is one for the whole layer,
        multiplies the thresholds. Its offset for each neuron is taken off the bias. The result is None if it does
        not fit the chip's registers.
        """
        gain = rounded.form.neurons.gain
        exact = self._drive(layer, [(each, each.weight * 2.0**each.exponent) for each in layer.projections])
        in_float_units = [
            (each, each.weight * (2.0**each.exponent * layer.source_gains[each.source] / gain))
            for each in rounded.projections
        ]
        actual = self._drive(layer, in_float_units)

        form = layer.form.on_decay_grid()
        slope = _slope(exact, actual) if form.threshold else 1.0
        offset = (actual - slope * exact).mean(axis=0)
        if any(has_shared_weights(projection) for projection in layer.incoming):
            offset = offset.mean(axis=(1, 2), keepdims=True)
        form = form.rescaled(np.asarray(slope))
        form = replace(form, neurons=form.neurons.with_constant_drive(-offset)).on_decay_grid()

        parameters = form.neurons.parameters
        if any(np.abs(parameters[name]).max() * gain > capacity for name, capacity in form.registers.items()):
            return None
        form = form.rounded(gain, nearest_threshold=True)
        fitted = rounded._replace(form=form.finished(held_range(layer, form, rounded.projections)))
        return fitted if _fits(layer, fitted) else None

    def _measure(self, layer: Layer, projection: Projection) -> Correlations | None:
        frames = self.smoothed[projection.source]
        if not can_compensate(projection, frames[0].size, math.prod(layer.shape)):
            return None
        return Correlations.measure(projection, frames[None], about_mean=False)

    def _compensated(self, layer: Layer, rounded: RoundedLayer) -> RoundedLayer:
        """Round the weights afresh, on the grids of `rounded`. The ordinary ones take up their outliers' errors too."""
        gain = rounded.form.neurons.gain
        n_incoming = len(layer.incoming)
        wanted = [np.array(each.weight * (layer.unit_drive(each) * gain)) for each in layer.incoming]  # integer units
        present = [np.array(each.weight != 0) for each in layer.incoming]
        for before, after, origin in zip(layer.outliers, rounded.projections[n_incoming:], layer.origins, strict=True):
            left_over = before.weight * (layer.unit_drive(before) * gain) - after.weight * 2.0**after.exponent
            if left_over.shape == origin.mask.shape:
                left_over = left_over[origin.mask]
            # A sparse projection has lost its outliers' synapses, so it has no place for what they leave over.
            if wanted[origin.projection].shape == origin.mask.shape:
                wanted[origin.projection][origin.mask] = left_over
                present[origin.projection][origin.mask] = True

        projections = list(rounded.projections)
        for index, correlations in enumerate(self.correlations):
            projection = projections[index]
            scaled = wanted[index] / 2.0**projection.exponent
            if correlations is None:
                weight = round_keeping_sums(projection, scaled, layer.weight_max)
            else:
                weight = correlations.round_scaled(projection, scaled, present[index], layer.weight_max)
            projections[index] = replace(projection, weight=weight.astype(np.int16))
        return rounded._replace(projections=projections)

    def _drive(self, layer: Layer, weighted: list[tuple[Projection, Array]]) -> Array:
        """Return the drive on some smoothed frames, as (frames, *shape). Each projection comes with float weights."""
        n_frames = min(len(frames) for frames in self.smoothed.values())
        n_places = max(math.prod(layer.shape[1:]), 1)  # at which a kernel is applied
        n_products = max(each.weight.size * (n_places if has_shared_weights(each) else 1) for each in layer.incoming)
        n_chosen = min(max(_MAX_DRIVE_PRODUCTS // max(n_products, 1), _FEWEST_FRAMES), n_frames)

        drive = np.zeros((n_chosen, *layer.shape))
        for projection, weight in weighted:
            frames = self.smoothed[projection.source]
            chosen = frames[np.random.default_rng(0).permutation(n_frames)[:n_chosen]].astype(np.float64)
            mean = frames.mean(axis=0, dtype=np.float64)
            # The few frames are moved to have the mean of all, since the offset rests on that.
            drive += replace(projection, weight=weight).apply(chosen - chosen.mean(axis=0) + mean, layer.shape)
        return drive


def _memory(layer: Layer) -> int:
    """Return the number of steps over which the layer's usual neuron adds up its drive."""
    parameters = layer.form.neurons.parameters
    memories = [np.median(steady_sum(parameters[name], _LONGEST_MEMORY)) for name in DECAYS if name in parameters]
    return round(max(memories, default=1))


def _smoothed(activity: Array, memory: int) -> Array:
    """Return a running mean of `activity` over about `memory` steps, taken twice in that time, as (frames, *shape)."""
    n_samples, n_steps, *shape = activity.shape
    most_frames = max(_MAX_FRAME_VALUES // (n_samples * math.prod(shape)), 1)
    stride = max(memory // 2, math.ceil(n_steps / most_frames))
    mean = np.zeros((n_samples, *shape), np.float32)
    frames = []
    for t in range(n_steps):
        mean = mean + (activity[:, t].astype(np.float32) - mean) / memory
        if (n_steps - 1 - t) % stride == 0:
            frames.append(mean)
    return np.concatenate(frames)


def _slope(exact: Array, actual: Array) -> float:
    """Return the factor by which the `actual` drive follows changes in the `exact` one."""
    changes = exact - exact.mean(axis=0)
    variance = float(np.square(changes).sum())
    if variance <= TINY:
        return 1.0
    return float(np.clip((changes * actual).sum() / variance, *_SLOPE_RANGE))


def _fits(layer: Layer, rounded: RoundedLayer) -> bool:
    return held_range(layer, rounded.form, rounded.projections).magnitude <= layer.sum_limit
