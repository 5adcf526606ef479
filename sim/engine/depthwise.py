"""Depthwise convolutions, in which each channel sees only itself. Every kind of pooling is one.

A *tap* is one position of the kernel. The channels of a pixel are adjacent, so each tap adds one product of vectors.
"""

from __future__ import annotations

import numpy as np
from numba import njit

from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Conv
from spikerig.sim.engine.structs import unsigned
from spikerig.support.arrays import Array


def suits(conv: Conv) -> bool:
    """Tell whether a convolution is depthwise."""
    return bool(conv.weight.shape[:2] == (conv.groups, 1))


def lay_out(net: Network, conv: Conv) -> tuple[Array, Array]:
    """Return the weights and the taps of a depthwise convolution of `net`, for `convolve`.

    The weights are in the order (tap, channel), without the exponent. The taps are (output pixels, taps): the first
    source neuron that each reads, or a negative number in the padding.
    """
    weights = conv.weight.reshape(conv.groups, -1).T.ravel()
    return weights, conv.taps(net[conv.source].shape) * np.int32(conv.groups)


@njit(_nrt=False)
def convolve(
    total: Array, n_pixels: int, channels: int, activity: Array, taps: Array, n_taps: int, weights: Array
) -> None:
    """Add the sums of some adjacent output pixels to `total`.

    `activity` is the source in one step. `taps` are those from `lay_out`, flattened, from the first of these pixels on.
    """
    for pixel in range(n_pixels):
        first_sum = unsigned(pixel * channels)
        for tap in range(n_taps):
            first_neuron = taps[pixel * n_taps + tap]
            if first_neuron < 0:
                continue
            first_weight = unsigned(tap * channels)
            for i in range(unsigned(channels)):
                total[first_sum + i] += weights[first_weight + i] * activity[unsigned(first_neuron) + i]
