"""The chain of NIR nodes that each kind of projection is written as.

The nodes are chosen from those that other libraries import. So a matrix is always `Affine`, since Sinabs has no
`Linear`, and `Scale`, which no library has, is the last resort. A *bias* is added to the projection's result.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import nir
import numpy as np

from spikerig.models.formats.nir_nodes import IMAGE_RANK
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Conv, Dense, OneToOne, Projection, Sparse
from spikerig.support.arrays import Array, Shape, per_neuron
from spikerig.support.errors import UnsupportedError

MAX_MATRIX_ENTRIES = 2**26  # NIR has no sparse node, so a sparse projection is written in full
_MAX_DIAGONAL = 2**11  # the most neurons whose one-to-one weights are written as a matrix


def refusal(what: str) -> UnsupportedError:
    """Return the error for something that no NIR graph can say."""
    return UnsupportedError(f"NIR cannot express that {what}.")


def scaled_weight(projection: Projection) -> Array:
    """Return a projection's weights with its exponent applied."""
    return np.asarray(projection.weight * 2.0**projection.exponent)


def is_plain_edge(net: Network, projection: Projection) -> bool:
    """Tell whether a projection passes its source's values on as they are, so that it needs no node."""
    has_one_shape = net[projection.source].shape == net[projection.target].shape
    return isinstance(projection, OneToOne) and has_one_shape and bool((scaled_weight(projection) == 1).all())


def scaling_node(shape: Shape, factor: Array, bias: Array | None = None) -> Any:
    """Return a node that multiplies values of this `shape` by `factor`. It is None if none can also add `bias`."""
    shift = np.zeros(()) if bias is None else bias
    if len(shape) == 1 and (shape[0] <= _MAX_DIAGONAL or bias is not None):
        return nir.Affine(np.diag(per_neuron(factor, shape)), per_neuron(shift, shape).astype(float))
    if len(shape) == IMAGE_RANK and is_per_channel(factor, shape) and is_per_channel(shift, shape):
        kernel = np.diag(_by_channel(factor, shape))[:, :, None, None]
        return nir.Conv2d(shape[1:], kernel, (1, 1), (0, 0), (1, 1), 1, _by_channel(shift, shape))
    if bias is None:
        return nir.Scale(np.broadcast_to(factor, shape).astype(float))
    return None


def is_per_channel(values: Array, shape: Shape) -> bool:
    """Tell whether `values`, which broadcast to `shape`, are the same all over each channel."""
    by_channel = per_neuron(values, shape).reshape(shape[0], -1)
    return bool((by_channel == by_channel[:, :1]).all())


def _by_channel(values: Array, shape: Shape) -> Array:
    return np.broadcast_to(values, shape)[:, 0, 0].astype(float)


def _matrix_nodes(net: Network, projection: Projection, bias: Array | None) -> list[Any]:
    """Write a projection as a full matrix, which in NIR goes from one vector to another."""
    source_shape = net[projection.source].shape
    target_shape = net[projection.target].shape
    if len(target_shape) > 1:
        raise refusal(f"{projection} ends in shape {target_shape} without being a convolution")
    if math.prod(source_shape) * math.prod(target_shape) > MAX_MATRIX_ENTRIES:
        raise refusal(f"{projection} is sparse, and in full it has over {MAX_MATRIX_ENTRIES:,} entries")

    nodes = []
    if len(source_shape) > 1:  # axes count from the end, since libraries disagree on whether the batch is axis 0
        nodes.append(nir.Flatten({"input": np.array(source_shape)}, start_dim=-len(source_shape)))
    biases = per_neuron(np.zeros(()) if bias is None else bias, target_shape).astype(float)
    nodes.append(nir.Affine(net.matrix(projection).toarray(), biases))
    return nodes


def _one_to_one_nodes(net: Network, projection: OneToOne, bias: Array | None) -> list[Any]:
    shape = net[projection.target].shape
    is_too_large = len(shape) == 1 and bias is not None and shape[0] ** 2 > MAX_MATRIX_ENTRIES
    if net[projection.source].shape != shape or is_too_large:
        return _matrix_nodes(net, projection, bias)
    node = scaling_node(shape, scaled_weight(projection), bias)
    if node is None:
        raise refusal(f"'{projection.target}' has a bias that no convolution or matrix into it can carry")
    return [node]


def _conv_nodes(net: Network, conv: Conv, bias: Array | None) -> list[Any]:
    """Write a convolution, or a pool where it only sums windows."""
    source_shape = net[conv.source].shape
    weight = scaled_weight(conv)
    n_outputs, _, height, width = weight.shape
    can_be_square = (height - width) % 2 == 0
    is_depthwise = conv.groups == n_outputs == source_shape[0]
    is_pool = is_depthwise and (weight == weight.flat[0]).all() and conv.dilation == (1, 1)
    if is_pool and (conv.padding == (0, 0) or not can_be_square):  # the libraries ignore a pool's padding
        nodes = [nir.SumPool2d(np.array((height, width)), np.array(conv.stride), np.array(conv.padding))]
        if weight.flat[0] != 1 or bias is not None:
            nodes.append(scaling_node(net[conv.target].shape, np.asarray(weight.flat[0]), bias))
        return nodes

    # NIR's own type check miscounts the channels of a grouped convolution, and takes every kernel to be square.
    # So the groups are written out, and the kernel's shorter side is filled with zeros at both ends.
    if not can_be_square:
        raise refusal(f"{conv} has a {height}x{width} kernel, which cannot be made square")
    margins = (max(height, width) - np.array((height, width))) // 2
    row_margin, column_margin = margins
    kernel = _ungrouped(weight, conv.groups)
    kernel = np.pad(kernel, [(0, 0), (0, 0), (row_margin, row_margin), (column_margin, column_margin)])
    padding = conv.padding + margins * conv.dilation

    node = nir.Conv2d(
        input_shape=source_shape[1:],
        weight=kernel,
        stride=conv.stride,
        padding=tuple(padding.tolist()),
        dilation=conv.dilation,
        groups=1,
        bias=np.zeros(n_outputs) if bias is None else _by_channel(bias, net[conv.target].shape),
    )
    return [node]


def _ungrouped(weight: Array, n_groups: int) -> Array:
    """Return the kernel over all input channels that equals a grouped one. It has zeros between the groups."""
    n_outputs, inputs_per_group, height, width = weight.shape
    blocks = np.zeros((n_groups, n_outputs // n_groups, n_groups, inputs_per_group, height, width))
    for group, group_weight in enumerate(np.split(weight, n_groups)):
        blocks[group, :, group] = group_weight
    return blocks.reshape(n_outputs, n_groups * inputs_per_group, height, width)


# How each exact type is written, without its delay. A `Delayed` projection is first split into `Sparse` ones.
PROJECTIONS: dict[type, Callable[[Network, Any, Array | None], list[Any]]] = {
    Dense: _matrix_nodes,
    Sparse: _matrix_nodes,
    OneToOne: _one_to_one_nodes,
    Conv: _conv_nodes,
}
