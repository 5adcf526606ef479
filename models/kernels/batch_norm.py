"""A batch norm in training mode, compiled for the CPU, in the two halves that `fused_neuron.py` needs.

A batch norm maps each channel by `x * scale + shift`. The neurons' kernel applies that map itself, so the forward
half only measures the batch and works out the map. The backward half completes the gradient of `x`, with the
terms that arise because the batch's mean and standard deviation depend on `x` too.

`x` is a float32 matrix of (steps, neurons), in which neuron `i` is in channel `i % n_channels`. A *pixel* is one
neuron of each channel. A *block* is a run of whole pixels, and a *share* is the blocks of one turn of a parallel loop.

Each quantity with a value for each channel is a row of a small (rows, channels) array, and the constants below name
those rows. Even the work on these small arrays is compiled, because each call to torch is slow once a large kernel has
emptied the caches.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn

from spikerig.models.kernels.neuron_blocks import (
    N_SHARES,
    block_extent,
    block_starts,
    divide_rounding_up,
    repeat_over_block,
    sum_by_channel,
)
from spikerig.support.arrays import Array
from spikerig.support.jit import kernel

# The rows of `affine`, the map of each channel.
SCALE = 0
SHIFT = 1
# The rows of `grad_affine`, the gradient of that map.
GRAD_SHIFT = 0
GRAD_SCALE = 1
# The rows of `moments`, the statistics of the batch.
_MEAN = 0
_DEVIATION = 1
# The rows of `sums`, from which those statistics come.
_OFFSETS = 0
_SQUARED_OFFSETS = 1
# The rows of `terms`, which give the gradient of `x` as `gradient * factor + x * slope + constant`.
_FACTOR = 0
_SLOPE = 1
_CONSTANT = 2

_BLOCK_SIZE = 512  # in neurons: so few that the channels' values, repeated over a block, fit the first-level cache
_ROUGH_MEAN_PIXELS = 61  # the most pixels that are sampled for a first estimate of the mean


def parts_of(norm: nn.BatchNorm2d | Tensor) -> tuple[Tensor, Tensor, nn.BatchNorm2d | None]:
    """Return the weight and the bias of `norm`, and the batch norm itself unless `norm` is only a bias."""
    if isinstance(norm, Tensor):
        return torch.ones_like(norm), norm, None
    return norm.weight, norm.bias, norm


@kernel()
def fold_statistics(
    x: Array, affine: Array, running_mean: Array, running_var: Array, momentum: float, eps: float, n_threads: int
) -> Array:
    """Measure a batch, and return its `moments`: each channel's mean and standard deviation.

    Args:
        x: The batch.
        affine: The batch norm's weight and bias. They are replaced by the scale and shift that also normalise `x`.
        running_mean: The batch norm's running mean, which is updated as torch would.
        running_var: Its running variance, likewise.
        momentum: The share of the running statistics that this batch replaces.
        eps: What is added to the variance, so that it is never zero.
        n_threads: The number of threads to sum with.
    """
    n_channels = affine.shape[1]
    pixels = x.reshape(-1, n_channels)
    n_pixels = len(pixels)

    # The squares are summed about a rough mean. About zero, the variance would be lost in their rounding.
    rough_mean = np.zeros((1, n_channels), np.float32)
    some_pixels = pixels[:: divide_rounding_up(n_pixels, _ROUGH_MEAN_PIXELS)]
    for pixel in some_pixels:
        for channel in range(n_channels):
            rough_mean[0, channel] += pixel[channel] / len(some_pixels)
    sums = _sum_offsets(x, rough_mean, n_threads)

    moments = np.empty_like(affine)
    for channel in range(n_channels):
        mean_offset = sums[_OFFSETS, channel] / n_pixels
        mean = rough_mean[0, channel] + mean_offset
        variance = max(sums[_SQUARED_OFFSETS, channel] / n_pixels - mean_offset**2, 0)
        unbiased_variance = variance * n_pixels / max(n_pixels - 1, 1)
        running_mean[channel] += momentum * (mean - running_mean[channel])
        running_var[channel] += momentum * (unbiased_variance - running_var[channel])
        moments[_MEAN, channel] = mean
        moments[_DEVIATION, channel] = math.sqrt(variance + eps)
        affine[SCALE, channel] /= moments[_DEVIATION, channel]
        affine[SHIFT, channel] -= mean * affine[SCALE, channel]
    return moments


@kernel(error_model="numpy")
def backpropagate(x: Array, affine: Array, moments: Array, grad_affine: Array, gradient: Array) -> None:
    """Take the gradients back through the batch norm, in place.

    Args:
        x: The batch.
        affine: The scale and shift, as `fold_statistics` left them.
        moments: What `fold_statistics` returned.
        grad_affine: The gradients of that scale and shift. They become those of the batch norm's weight and bias.
        gradient: The gradient of the batch norm's output. It becomes that of `x`.
    """
    n_channels = affine.shape[1]
    n_pixels = x.size // n_channels
    terms = np.empty((3, n_channels), np.float32)
    for channel in range(n_channels):
        scale = affine[SCALE, channel]
        mean = moments[_MEAN, channel]
        deviation = moments[_DEVIATION, channel]
        grad_bias = grad_affine[GRAD_SHIFT, channel]
        grad_weight = (grad_affine[GRAD_SCALE, channel] - mean * grad_bias) / deviation
        grad_affine[GRAD_SCALE, channel] = grad_weight

        slope = -scale * grad_weight / (deviation * n_pixels)
        terms[_FACTOR, channel] = scale
        terms[_SLOPE, channel] = slope
        terms[_CONSTANT, channel] = -scale * grad_bias / n_pixels - slope * mean
    _apply_terms(gradient, x, terms)


@kernel(parallel=True)
def _sum_offsets(x: Array, centres: Array, n_threads: int) -> Array:
    """Sum each channel's offsets from its centre, and their squares. `centres` is (1, channels)."""
    block_centres = repeat_over_block(centres, _BLOCK_SIZE)
    block_size = block_centres.shape[1]
    n_neurons = x.shape[1]
    sums = np.zeros((n_threads, 2, block_size), np.float32)
    for thread in prange(len(sums)):
        for t in range(len(x)):
            for start in block_starts(n_neurons, block_size, thread, len(sums)):
                first, length = block_extent(n_neurons, block_size, start)
                for i in range(length):
                    offset = x[t, first + i] - block_centres[0, i]
                    sums[thread, _OFFSETS, i] += offset
                    sums[thread, _SQUARED_OFFSETS, i] += offset * offset
    return sum_by_channel(sums, centres.shape[1])


@kernel(parallel=True)
def _apply_terms(gradient: Array, x: Array, terms: Array) -> None:
    """Replace `gradient` by `gradient * factor + x * slope + constant`, with each channel's own `terms`."""
    block_terms = repeat_over_block(terms, _BLOCK_SIZE)
    block_size = block_terms.shape[1]
    n_neurons = x.shape[1]
    for share in prange(N_SHARES):
        for t in range(len(x)):
            for start in block_starts(n_neurons, block_size, share, N_SHARES):
                first, length = block_extent(n_neurons, block_size, start)
                for i in range(length):
                    direct = gradient[t, first + i] * block_terms[_FACTOR, i]
                    through_deviation = x[t, first + i] * block_terms[_SLOPE, i]
                    gradient[t, first + i] = direct + through_deviation + block_terms[_CONSTANT, i]
