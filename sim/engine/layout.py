"""The engine's order of neurons: channels last for images, so that one pixel's channels are adjacent."""

from __future__ import annotations

import math

import numpy as np
from scipy import sparse

from spikerig.models.arrays import Array, Shape
from spikerig.models.network import Network
from spikerig.models.projections import Projection


def to_engine(x: Array, shape: Shape) -> Array:
    """Turn (..., *shape) into a new array (..., size) in the engine's order."""
    lead = x.shape[: x.ndim - len(shape)]
    return np.array(np.moveaxis(x, -3, -1) if len(shape) == 3 else x, order="C").reshape(*lead, -1)


def from_engine(x: Array, shape: Shape) -> Array:
    """View (..., size) in the engine's order as (..., *shape)."""
    if len(shape) == 3:
        return np.moveaxis(x.reshape(*x.shape[:-1], *shape[1:], shape[0]), -1, -3)
    return x.reshape(*x.shape[:-1], *shape)


def order(shape: Shape) -> Array:
    """Return each neuron's number in C order, listed in the engine's order."""
    return to_engine(np.arange(math.prod(shape)).reshape(shape), shape)


def fan_out(net: Network, projection: Projection) -> sparse.csc_array:
    """Return a projection as a matrix with one column for each source neuron, both in the engine's order."""
    source, target = net[projection.source].shape, net[projection.target].shape
    return net.matrix(projection)[order(target)].tocsc()[:, order(source)]
