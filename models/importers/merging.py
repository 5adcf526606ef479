"""Merge a projection and the linear operation that follows it into one projection.

A merged convolution stays a convolution where it can, since that shares its weights. Otherwise both are written out
as matrices and multiplied.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spikerig.models.ir.projections import Conv, Dense, OneToOne, Projection, Sparse
from spikerig.support.arrays import Array, Shape, per_neuron

MAX_SYNAPSES = 2_000_000  # in a projection that is written out as a matrix


class Shapes(NamedTuple):
    """The shapes of the values before, between and after two linear operations."""

    source: Shape
    middle: Shape
    target: Shape


def merged(first: Projection, second: Dense | Conv | Sparse, shapes: Shapes) -> Projection | None:
    """Return one projection that does `first` and then `second`, or None if it would have too many synapses.

    The result has the source and the delay of `first`. The caller must set its target.
    """
    folded: Projection | None = None
    if isinstance(second, Conv):
        folded = _fold_into_conv(first, second, shapes)
    elif isinstance(second, Dense):
        folded = _fold_into_dense(first, second, shapes)
    if folded is not None:
        return replace(folded, source=first.source, delay=first.delay)
    return _matrix_product(first, second, shapes)


def scaled(projection: Projection, source: Shape, target: Shape, factor: Array) -> Projection:
    """Return `projection` with its result multiplied by `factor`.

    Args:
        projection: The projection.
        source: The shape of its source.
        target: The shape of its result.
        factor: An array that broadcasts to `target`, and has as many axes.
    """
    differs_within_channels = factor.size > len(factor)
    if isinstance(projection, Conv) and differs_within_channels:  # the pixels can no longer share their weights
        projection = as_sparse(projection, source, target)

    weight_factor: Array
    if factor.size == 1:
        weight_factor = factor.reshape(())
    elif isinstance(projection, Conv):
        weight_factor = factor.reshape(-1, 1, 1, 1)
    elif isinstance(projection, Sparse):
        weight_factor = per_neuron(factor, target)[projection.post]
    elif isinstance(projection, Dense):
        weight_factor = per_neuron(factor, target)[:, None]
    else:  # one-to-one weights have the target's shape
        weight_factor = factor
    return replace(projection, weight=projection.weight * weight_factor)


def as_sparse(projection: Projection, source: Shape, target: Shape) -> Sparse:
    """Write out the synapses of a projection between the shapes `source` and `target`."""
    matrix = projection.matrix(source, target)
    return Sparse.from_matrix(projection.source, "", matrix, delay=projection.delay)


def _fold_into_dense(first: Projection, dense: Dense, shapes: Shapes) -> Dense | None:
    """Return `dense` with `first` folded into its weights, if `first` only scales each value."""
    if not isinstance(first, OneToOne):
        return None
    column_factors = per_neuron(first.weight, shapes.middle).astype(float)
    return replace(dense, weight=dense.weight * column_factors)


def _fold_into_conv(first: Projection, conv: Conv, shapes: Shapes) -> Conv | None:
    """Return `conv` with `first` folded into its kernel, if `first` scales whole channels, or is a simple pool."""
    if isinstance(first, OneToOne) and shapes.source == shapes.middle:
        if first.weight.size == 1:
            return replace(conv, weight=conv.weight * float(first.weight.item()))
        is_per_channel = first.weight.shape[1:] == (1, 1)
        if is_per_channel and conv.groups == 1:
            return replace(conv, weight=conv.weight * first.weight.astype(float))

    if isinstance(first, Conv) and _is_tiling_pool(first, shapes.source) and conv.dilation == (1, 1):
        # Each pixel that the convolution reads is one tile of the source, so its whole geometry grows by a tile.
        tile_weights = first.weight[0, 0].astype(float)
        return replace(
            conv,
            weight=np.kron(conv.weight, tile_weights),
            stride=tuple(np.multiply(conv.stride, tile_weights.shape)),
            padding=tuple(np.multiply(conv.padding, tile_weights.shape)),
        )
    return None


def _is_tiling_pool(conv: Conv, source: Shape) -> bool:
    """Tell whether `conv` averages or sums windows that cover each pixel of `source` exactly once."""
    tile = conv.weight.shape[2:]
    is_depthwise = conv.groups == len(conv.weight) == source[0]
    has_one_weight = (conv.weight == conv.weight.flat[0]).all()
    windows_abut = conv.stride == tile and conv.padding == (0, 0) and conv.dilation == (1, 1)
    leaves_a_rim = np.mod(source[1:], tile).any()
    return bool(is_depthwise and has_one_weight and windows_abut and not leaves_a_rim)


def _matrix_product(first: Projection, second: Dense | Conv | Sparse, shapes: Shapes) -> Projection | None:
    n_first = first.n_synapses(shapes.source, shapes.middle)
    n_second = second.n_synapses(shapes.middle, shapes.target)
    n_paths = n_second * n_first / math.prod(shapes.middle)  # if the middle neurons have equally many synapses
    n_pairs = math.prod(shapes.source) * math.prod(shapes.target)
    n_merged = min(n_paths, n_pairs)
    if max(n_merged, n_first, n_second) > MAX_SYNAPSES:
        return None

    matrix = second.matrix(shapes.middle, shapes.target).astype(float) @ first.matrix(shapes.source, shapes.middle)
    if isinstance(second, Dense):
        return Dense(first.source, "", matrix.toarray(), delay=first.delay)
    return Sparse.from_matrix(first.source, "", matrix, delay=first.delay)
