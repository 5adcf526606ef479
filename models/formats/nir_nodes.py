"""What each of NIR's linear nodes does to a `Signal`, which is a weighted sum of what populations emit.

`nir_neurons.py` has the other nodes, which become populations.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import nir
import numpy as np

from spikerig.models.importers.builder import Builder, Signal
from spikerig.models.importers.pooling import pooling_window
from spikerig.models.ir.projections import MAX_DELAY, Conv
from spikerig.support.arrays import Array, Shape, as_finite, as_shape
from spikerig.support.errors import InputError, UnsupportedError

_DELAY_TOLERANCE = 1e-3  # how far a delay may be from a whole number, in steps
IMAGE_RANK = 3
# The number of axes in the input of each type of node that fixes it.
_INPUT_RANKS = {
    nir.Linear: 1,
    nir.Affine: 1,
    nir.Conv1d: 2,
    nir.Conv2d: IMAGE_RANK,
    nir.SumPool2d: IMAGE_RANK,
    nir.AvgPool2d: IMAGE_RANK,
}


def declared_shape(node: Any) -> Shape:
    """Return the shape of input that a node declares. A scalar counts as one neuron."""
    sizes = [int(size) for size in np.ravel(node.input_type["input"])]
    return as_shape(sizes or [1])


def without_batch_axes(shape: Shape, first_node: Any) -> Shape:
    """Drop the axes of samples or steps that an exporter has left in an Input's `shape`. `first_node` takes it."""
    rank = _INPUT_RANKS.get(type(first_node), IMAGE_RANK)
    is_flattened = rank == 1 and first_node.weight.shape[-1] != shape[-1]  # the matrix takes all the axes at once
    return shape if is_flattened else shape[-rank:]


def laid_over(values: Array, shape: Shape) -> Array:
    """Reshape a node's parameter to broadcast to `shape`. The two shapes may differ by axes of length 1."""
    values = np.asarray(values)
    if values.size == math.prod(shape):
        return values.reshape(shape)
    if values.size == 1:
        return values.reshape(())
    return values


def apply_linear(builder: Builder, name: str, node: Any, x: Signal, dt: float) -> Signal:
    """Return what the linear node called `name` makes of its input `x`. `dt` is the length of a step in seconds."""
    match node:
        case nir.Input() | nir.Output():
            declared = declared_shape(node)
            sizes = [math.prod(declared[start:]) for start in range(len(declared))]  # with and without batch axes
            is_stated = declared != (1,)  # exporters write one neuron, or no axes, after a layer of shared parameters
            if is_stated and x.size not in sizes:
                raise InputError(f"it declares shape {declared}, but is given {x.shape}.")
            return x
        case nir.Linear():
            return _multiply_by_matrix(builder, name, node.weight, x)
        case nir.Affine():
            product = _multiply_by_matrix(builder, name, node.weight, x)
            return builder.scale(product, 1, np.ravel(node.bias))
        case nir.Scale():
            return builder.scale(x, laid_over(node.scale, x.shape))
        case nir.Flatten():
            return _flatten(builder, node, x)
        case nir.SumPool2d() | nir.AvgPool2d():
            return _pool(builder, name, node, x)
        case nir.Conv1d():
            return _convolve_1d(builder, name, node, x)
        case nir.Conv2d():
            conv = Conv.padded(name, node.weight, node.stride, node.padding, node.dilation, int(node.groups))
            return _convolve(builder, name, conv, node.bias, x)
        case nir.Delay():
            return _delay(builder, name, node, x, dt)
    raise UnsupportedError(f"its type, {type(node).__name__}, is not supported.")


def _multiply_by_matrix(builder: Builder, name: str, weight: Array, x: Signal) -> Signal:
    n_matrices = math.prod(weight.shape[:-2])
    if n_matrices != 1:
        raise UnsupportedError(f"a batch of matrices, {weight.shape}, is not supported.")
    matrix = weight.reshape(weight.shape[-2:])
    has_delay_for_each_neuron = len({term.source for term in x.terms}) == 1 and len({t.delay for t in x.terms}) > 1
    if has_delay_for_each_neuron and not x.bias.any():  # each part keeps its delay, and no units come between
        parts = [builder.dense(name, replace(x, terms=(term,)), matrix) for term in x.terms]
        return builder.total(name, parts)
    return builder.dense(name, x, matrix)


def _flatten(builder: Builder, node: Any, x: Signal) -> Signal:
    if len(x.shape) == 1:
        return x
    axes = range(len(x.shape))  # indexing it resolves a negative axis, and refuses one that does not exist
    start = axes[node.start_dim]
    stop = axes[node.end_dim] + 1
    merged_size = math.prod(x.shape[start:stop])
    return builder.reshape(x, (*x.shape[:start], merged_size, *x.shape[stop:]))


def _pool(builder: Builder, name: str, node: Any, x: Signal) -> Signal:
    size = np.broadcast_to(node.kernel_size, 2).astype(int)
    padded_image = np.add(x.shape[1:], 2 * np.asarray(node.padding))
    if (size > padded_image).any():
        raise InputError(f"its window, {size.tolist()}, is larger than its input, {x.shape}.")
    weight = 1 / size.prod() if isinstance(node, nir.AvgPool2d) else 1
    window = pooling_window(x.shape[0], size, node.stride, node.padding, weight)
    return builder.convolve(name, x, window)


def _convolve_1d(builder: Builder, name: str, node: Any, x: Signal) -> Signal:
    """Convolve (channels, length) as an image that is one pixel high."""
    stride = (1, np.ravel(node.stride)[0])
    dilation = (1, np.ravel(node.dilation)[0])
    padding = node.padding if isinstance(node.padding, str) else (0, np.ravel(node.padding)[0])
    conv = Conv.padded(name, node.weight[:, :, None], stride, padding, dilation, int(node.groups))
    image = builder.reshape(x, (x.shape[0], 1, x.shape[-1]))
    result = _convolve(builder, name, conv, node.bias, image)
    n_channels, _, length = result.shape
    return builder.reshape(result, (n_channels, length))


def _convolve(builder: Builder, name: str, conv: Conv, bias: Array, x: Signal) -> Signal:
    convolved = builder.convolve(name, x, conv)
    return builder.scale(convolved, 1, np.reshape(bias, (-1, 1, 1)))


def _delay(builder: Builder, name: str, node: Any, x: Signal, dt: float) -> Signal:
    """Split the values into one part for each delay that occurs. The reader joins the parts again at the end."""
    exact_steps = laid_over(as_finite(node.delay, "its delay"), x.shape) / dt
    steps = np.rint(exact_steps)
    is_fractional = np.abs(exact_steps - steps).max() > _DELAY_TOLERANCE
    if is_fractional or exact_steps.min() < 0 or exact_steps.max() > MAX_DELAY:
        raise InputError(f"its delays must be whole numbers of steps of {dt:g} s, up to {MAX_DELAY}.")
    if x.bias.any() and steps.any():  # one population then emits the bias for all the parts
        x = builder.realise(x)
    parts = []
    for delay in np.unique(steps):
        mask = np.where(steps == delay, 1.0, 0.0)
        parts.append(builder.scale(builder.delay(x, int(delay)), mask))
    return builder.total(name, parts)
