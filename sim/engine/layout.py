"""The engine's order of neurons.

Outside the engine, an image is (channels, height, width). The engine flattens every population, and puts an image's
channels last, so that the channels of one pixel are adjacent in memory. Other shapes keep their order.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Projection, Sparse
from spikerig.support.arrays import Array, Shape

_IMAGE_AXES = 3


class SynapseList(NamedTuple):
    """Each synapse's source and target neuron, in the engine's order, and its weight with the exponent applied.

    `delay` has each synapse's steps, or one number for all of them.
    """

    pre: Array
    post: Array
    weight: Array
    delay: Array


def is_image(shape: Shape) -> bool:
    """Tell whether a population's shape is (channels, height, width)."""
    return len(shape) == _IMAGE_AXES


def fits_a_byte(net: Network, name: str) -> bool:
    """Tell whether a population emits only whole numbers from 0 to 255."""
    return net.integer and net.ranges[name].low >= 0 and net.ranges[name].high <= 255


def to_engine(values: Array, shape: Shape) -> Array:
    """Turn `values` of (..., *shape) into a new array of (..., size) in the engine's order."""
    leading_axes = values.shape[: values.ndim - len(shape)]
    if is_image(shape):
        values = values.swapaxes(-3, -2).swapaxes(-2, -1)  # `np.moveaxis` takes ten times as long
    return np.array(values, order="C").reshape(*leading_axes, -1)


def from_engine(values: Array, shape: Shape) -> Array:
    """View `values` of (..., size) in the engine's order as (..., *shape)."""
    leading_axes = values.shape[:-1]
    if is_image(shape):
        channels, height, width = shape
        return values.reshape(*leading_axes, height, width, channels).swapaxes(-2, -1).swapaxes(-3, -2)
    return values.reshape(*leading_axes, *shape)


def order(shape: Shape) -> Array:
    """List the neurons of a population in the engine's order, each by its number outside the engine."""
    return to_engine(np.arange(math.prod(shape)).reshape(shape), shape)


def positions(shape: Shape, neurons: Array) -> Array:
    """Return the engine's numbers for some `neurons` of a population, given their numbers outside it."""
    if not is_image(shape):
        return neurons
    return np.argsort(order(shape)).astype(np.int32)[neurons]


def side_by_side(sizes: Mapping[str, int]) -> dict[str, slice]:
    """Number the neurons of several populations as one, and return the numbers that each population gets."""
    parts = {}
    start = 0
    for name, size in sizes.items():
        parts[name] = slice(start, start + size)
        start += size
    return parts


def has_one_delay(projection: Projection) -> bool:
    """Tell whether all of a projection's synapses take the same number of steps."""
    return projection.longest_delay == projection.delay


def list_synapses(net: Network, projection: Projection) -> SynapseList:
    """List the synapses of any projection of `net`."""
    if isinstance(projection, Sparse):
        pre = projection.pre
        post = projection.post
        weight = projection.weight * 2.0**projection.exponent
    else:
        matrix = net.matrix(projection).tocoo()
        post, pre = matrix.coords
        weight = matrix.data
    source_shape = net[projection.source].shape
    target_shape = net[projection.target].shape
    delay = np.array(projection.delay, np.int32)
    if isinstance(projection, Delayed):
        delay = delay + projection.delays
    return SynapseList(positions(source_shape, pre), positions(target_shape, post), weight, delay)
