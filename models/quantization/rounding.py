"""Ways to round an array of weights to few bits: where to clip them, and how to keep each neuron's sum.

Throughout, `weight_max` is the largest integer weight, such as 7 for 4 bits, and `clip` is the float weight that maps
to it. The multiples of `clip / weight_max`, from `-clip` to `clip`, are the weights' *grid*.
A neuron's *drive* is the weighted sum of its inputs.
"""

from __future__ import annotations

import math

import numpy as np

from spikerig.models import chips
from spikerig.models.ir.projections import OneToOne, Projection, Sparse
from spikerig.models.neurons import Neuron
from spikerig.support.arrays import Array

_CLIP_SAMPLE = 50_021  # the most weights on which each clip is tried
_CLIP_SHARES = np.linspace(0.1, 1, 37)  # the clips that are tried, as shares of the largest weight
_THRESHOLD_MARGIN = 1e-3  # keeps a fitted threshold just above its whole number, since it will be rounded down


def largest_magnitude(values: Array) -> float:
    """Return the greatest absolute value, or 0 if there is none."""
    return max(float(values.max(initial=0)), -float(values.min(initial=0)))


def thinned(values: Array, most: int) -> Array:
    """Return evenly spaced values of an array, at most `most` of them."""
    stride = math.ceil(values.size / most)
    return values.ravel()[::stride]


def round_and_clip(scaled: Array, weight_max: int) -> Array:
    """Round to the nearest whole numbers from `-weight_max` to `weight_max`."""
    return np.asarray(np.clip(np.rint(scaled), -weight_max, weight_max))


def to_grid(weight: Array, clip: float, weight_max: int) -> Array:
    """Move each float weight to the nearest point of the grid."""
    integers = round_and_clip(weight * (weight_max / clip), weight_max)
    return np.asarray(integers * (clip / weight_max))


def least_squares_clip(weight: Array, weight_max: int) -> float:
    """Return the clip that gives the least squared error between the weights and their rounded values."""
    sample = thinned(weight, _CLIP_SAMPLE)

    def squared_error(clip: float) -> float:
        return float(np.square(to_grid(sample, clip, weight_max) - sample).sum())

    clips = np.abs(weight).max() * _CLIP_SHARES
    return float(min(clips, key=squared_error))


def fitted_clip(clip: float, population: Neuron, weight_max: int) -> float:
    """Move a clip until the threshold of `population` is exact on the chip, which holds only multiples of 64.

    With weights of few bits, the threshold is a small multiple, so rounding it would cause a large error. The clip
    stays as it is unless all the neurons share one positive threshold.
    """
    form = population.integer_form()
    if form is None or form.threshold is None or form.threshold.values.size > 1:
        return clip
    threshold = form.threshold.values.item()
    if threshold <= 0:
        return clip
    units_at_clip_of_one = threshold * weight_max * 2**form.weight_exponent / chips.ACTIVATION_UNIT
    whole_units = max(round(units_at_clip_of_one / clip), 1)
    return float(units_at_clip_of_one / (whole_units + _THRESHOLD_MARGIN))


def round_keeping_sums(projection: Projection, scaled: Array, weight_max: int) -> Array:
    """Round weights to whole numbers such that those into each neuron keep their sum, and so its mean drive.

    The weights that are nearest to rounding the other way make up the difference. A weight of zero stays zero.
    For example, 0.4, 0.3 and 0.3 become 1, 0 and 0, where plain rounding would lose them all.

    Args:
        projection: The projection, which tells the neuron that each weight reaches.
        scaled: Its weights, in integer units but not yet rounded.
        weight_max: The largest integer weight.
    """
    rounded = round_and_clip(scaled, weight_max)
    if isinstance(projection, OneToOne) or not scaled.size:
        return rounded

    # From here on the weights are flat, and `neuron` has the target of each. A kernel's target is its channel.
    if isinstance(projection, Sparse):
        neuron = projection.post
    else:
        neuron = np.repeat(np.arange(len(scaled)), scaled[0].size)
    weights = rounded.ravel()
    lost = scaled.ravel() - weights
    shortfall = np.rint(np.bincount(neuron, lost))  # of each neuron's sum
    direction = np.sign(shortfall)[neuron]
    would_help = lost * direction > 0
    would_fit = np.abs(weights + direction) <= weight_max
    movable = np.flatnonzero(would_help & would_fit)

    # Each neuron's movable weights form a queue, with the one that lost most in front. A movable weight has lost
    # less than 1, so a single sort key orders the weights by their neuron first.
    queued = movable[np.argsort(neuron[movable] - np.abs(lost[movable]))]
    queue = neuron[queued]
    queue_lengths = np.bincount(queue, minlength=len(shortfall))
    queue_starts = np.cumsum(queue_lengths) - queue_lengths
    place_in_queue = np.arange(len(queued)) - queue_starts[queue]

    moved = queued[place_in_queue < np.abs(shortfall)[queue]]
    weights[moved] += direction[moved]
    return weights.reshape(scaled.shape)
