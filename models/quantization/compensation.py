"""Compensated rounding: round weights so that, on real activity, one weight's error is made up for by others.

Throughout, `weight_max` is the largest integer weight, such as 7 for 4 bits, and `clip` is the float weight that maps
to it. A neuron's *drive* is the weighted sum of its inputs. A *frame* is what a population emits in one step.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from spikerig.models.ir.projections import Conv, Dense, Projection, Sparse
from spikerig.models.quantization.rounding import round_and_clip, round_keeping_sums, to_grid
from spikerig.support.arrays import Array

_MAX_FAN_IN = 5000  # the most inputs of one neuron whose covariance is worth holding and factorising
_MAX_PATCH_VALUES = 2**25  # the most input values from which a convolution's covariance is measured
_MAX_MATRIX = 2**24  # the most entries to which a sparse projection is filled out
_DAMPING = 0.01  # the share of the mean variance that is added to each variance, so that the covariance has an inverse
_BLOCK = 32  # the number of inputs whose errors are passed on to the later inputs in one matrix product
_SWEEPS = 3  # over all the inputs, where some synapses are absent


def shares_inputs(projection: Projection) -> bool:
    """Tell whether every neuron, or every channel, sees the same inputs, and their covariance fits in memory."""
    is_ungrouped_conv = isinstance(projection, Conv) and projection.groups == 1
    if not (isinstance(projection, Dense) or is_ungrouped_conv):
        return False
    return bool(projection.weight[0].size <= _MAX_FAN_IN)


def can_compensate(projection: Projection, source_size: int, target_size: int) -> bool:
    """Tell whether `Correlations.round_scaled` takes a projection between populations of these sizes."""
    if isinstance(projection, Sparse):
        return source_size <= _MAX_FAN_IN and source_size * target_size <= _MAX_MATRIX and projection.weight.size > 0
    return shares_inputs(projection)


@dataclass(frozen=True)
class Correlations:
    """How the inputs of a layer's neurons vary together on real data, so that one can make up for another's error.

    Attributes:
        mean: The mean of each input.
        covariance: The inputs' covariance, up to a factor.
    """

    mean: Array
    covariance: Array

    @classmethod
    def measure(cls, projection: Projection, activity: Array, about_mean: bool = True) -> Correlations:
        """Measure the correlations of a projection's inputs.

        Args:
            projection: A projection that is dense or sparse, or a convolution without groups.
            activity: What its source emitted, as (samples, steps, *shape).
            about_mean: Whether a bias will make up for the error in the mean drive. If not, the weights must.
        """
        inputs = input_rows(projection, activity)
        mean = inputs.mean(axis=0, dtype=np.float64)
        if about_mean:
            inputs = inputs - mean.astype(np.float32)
        covariance = (inputs.T @ inputs).astype(np.float64)
        mean_variance = covariance.diagonal().mean() or 1
        covariance[np.diag_indices_from(covariance)] += _DAMPING * mean_variance
        return cls(mean, covariance)

    def round(self, weight: Array, clip: float, weight_max: int) -> tuple[Array, Array]:
        """Round one input's weights after another, and pass each error on to the inputs that can stand in for it.

        This is GPTQ (Frantar and others, 2023). `weight` is a dense matrix or a convolution's kernels.
        A weight of zero stays zero, so a pruned layer stays pruned.

        Returns:
            The float weights on the grid, and the mean drive that each neuron has lost through the rounding.
        """
        root = self._root
        original = weight.reshape(len(weight), -1)
        by_input = original.T.astype(np.float64, order="C")  # (inputs, neurons), and rounded in place
        is_present = by_input != 0
        n_inputs = len(by_input)
        for start in range(0, n_inputs, _BLOCK):
            stop = min(start + _BLOCK, n_inputs)
            errors = np.empty_like(by_input[start:stop])
            for i in range(start, stop):
                corrected = by_input[i] - root[start:i, i] @ errors[: i - start]
                on_grid = to_grid(corrected, clip, weight_max)
                by_input[i] = np.where(is_present[i], on_grid, 0)
                errors[i - start] = (corrected - by_input[i]) / root[i, i]
            by_input[stop:] -= root[start:stop, stop:].T @ errors
        rounded = by_input.T
        return rounded.reshape(weight.shape), (original - rounded) @ self.mean

    def round_scaled(self, projection: Projection, scaled: Array, is_present: Array, weight_max: int) -> Array:
        """Round the weights of `projection`, which are `scaled` to integer units. An absent synapse stays absent."""
        if not isinstance(projection, Sparse) and is_present.all():
            rounded, _ = self.round(scaled, weight_max, weight_max)
            return rounded

        first = round_keeping_sums(projection, scaled, weight_max)
        if isinstance(projection, Sparse):
            neuron = projection.post
            source = projection.pre
        else:
            neuron, source = np.divmod(np.arange(scaled.size), scaled[0].size)

        def by_input(values: Array) -> Array:
            matrix = np.zeros((len(self.mean), neuron.max() + 1), values.dtype)
            matrix[source, neuron] = values.ravel()
            return matrix

        improved = self._descend(by_input(scaled), by_input(first), by_input(is_present), weight_max)
        return np.reshape(improved[source, neuron], scaled.shape)

    @cached_property
    def _root(self) -> Array:
        """The upper Cholesky factor of the inverse of the covariance."""
        return np.asarray(linalg.cholesky(linalg.inv(self.covariance)))

    def _descend(self, exact: Array, rounded: Array, is_present: Array, weight_max: int) -> Array:
        """Move one input's weights after another to the integers that leave the least error in the drive.

        Unlike GPTQ, this never needs a synapse that is absent. All three arrays are (inputs, neurons).
        """
        errors = rounded - exact
        for _ in range(_SWEEPS):
            for start in range(0, len(errors), _BLOCK):
                block = slice(start, start + _BLOCK)
                slopes = self.covariance[block] @ errors
                for i, slope in enumerate(slopes, start):
                    best = round_and_clip(rounded[i] - slope / self.covariance[i, i], weight_max)
                    change = np.where(is_present[i], best - rounded[i], 0)
                    rounded[i] += change
                    errors[i] += change
                    slopes += np.outer(self.covariance[block, i], change)
        return rounded


def input_rows(projection: Projection, activity: Array) -> Array:
    """Return what one neuron sees of its source's `activity`, as (frames or patches, inputs).

    A convolution's patches are drawn at random, but from the same places in any activity of the same shape.
    """
    frames = activity.reshape(-1, *activity.shape[2:]).astype(np.float32)
    if isinstance(projection, Conv):
        frames = _random_patches(projection, frames)
    return frames.reshape(len(frames), -1)


def _random_patches(conv: Conv, images: Array) -> Array:
    """Draw patches that the kernel sees in `images`, as (patches, channels, kernel positions)."""
    n_images, n_channels = images.shape[:2]
    taps = conv.taps(images.shape[1:])
    pixels = images.reshape(n_images, n_channels, -1)
    padded = np.pad(pixels, [(0, 0), (0, 0), (0, 1)])  # a tap of -1 reads this last pixel, which is zero

    n_patches = _MAX_PATCH_VALUES // conv.weight[0].size
    chosen = np.random.default_rng(0).permutation(n_images * len(taps))[:n_patches]
    image, output_pixel = np.divmod(chosen, len(taps))
    patches = padded[image[:, None], :, taps[output_pixel]]
    return patches.transpose(0, 2, 1)
