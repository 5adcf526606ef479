"""The tracer's handlers for torch's layers: matrices, convolutions, batch norms, pools and dropout.

A handler takes the tracer, and then the arguments of the function in `torch.nn.functional`, under torch's own names.
It returns the `Value` that the function's result holds, or refuses with a clause that says why. Some handlers instead
do the same work with other functions, under the tracer, and return the resulting tensor.

A `Value` is a *signal* (one layer's values, as a linear function of what populations emit) and its *moments* (the
sample and the time of each copy of that layer in the tensor). A layer changes the signal, and keeps the moments.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from spikerig.models.importers.builder import Signal
from spikerig.models.importers.pooling import max_pool, pooling_window
from spikerig.models.importers.tags import CONSTANT, Value
from spikerig.models.importers.tracer import Handler, Tracer
from spikerig.models.ir.projections import Conv
from spikerig.models.neurons import Graded
from spikerig.support.arrays import Array, Shape
from spikerig.support.errors import UnsupportedError

_IMAGE_AXES = 3  # channels, height and width


def _linear(tracer: Tracer, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Value:
    vectors = tracer.read_last_axes(input, 1)
    product = _multiply_by_matrix(tracer, vectors, tracer.constant(weight))
    return product if bias is None else tracer.scale(product, shift=bias)


def _matmul(tracer: Tracer, input: Tensor, other: Tensor) -> Value:
    if other.ndim != 2 or tracer.is_tracked(other):
        raise UnsupportedError("a matrix product needs the activity on its left, and a constant matrix on its right")
    return _linear(tracer, input, other.T)


def _einsum(tracer: Tracer, equation: str, *operands: Any) -> Value:
    """Handle the equations that multiply the last axis by a matrix, such as "bti,ij->btj"."""
    x, weight = operands[0] if len(operands) == 1 else operands
    x_axes, weight_axes, result_axes = re.split(",|->", equation.replace(" ", ""))
    if x_axes[:-1] == result_axes[:-1] and weight_axes == x_axes[-1] + result_axes[-1]:
        return _matmul(tracer, x, weight)
    if x_axes[:-1] == result_axes[:-1] and weight_axes == result_axes[-1] + x_axes[-1]:
        return _linear(tracer, x, weight)
    raise UnsupportedError(f"the einsum '{equation}' is not a product of the last axis and a matrix")


def _conv1d(
    tracer: Tracer,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """A line is an image of one row."""
    padding = padding if isinstance(padding, str) else _in_row(padding, 0)
    with tracer:
        image = input.unsqueeze(-2)
        return functional.conv2d(image, weight[:, :, None], bias, _in_row(stride), padding, _in_row(dilation), groups)


def _in_row(length: Any, height: int = 1) -> tuple[int, int]:
    """Turn an argument of a 1-D layer into that of a 2-D layer."""
    return height, int(np.ravel(length)[0])


def _conv_transpose(
    tracer: Tracer,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Value:
    """Its matrix is the transpose of that of the convolution from its output back to its input."""
    n_axes = weight.ndim - 1
    value = tracer.read_last_axes(input, n_axes)
    kernel = tracer.constant(weight)
    reach = np.multiply(dilation, np.subtract(kernel.shape[2:], 1)) + 1
    size = np.subtract(input.shape[1 - n_axes :], 1) * stride - np.multiply(padding, 2) + reach + output_padding
    if len(size) == 1:
        kernel = kernel[:, :, None]
        stride, padding, dilation = _in_row(stride), _in_row(padding, 0), _in_row(dilation)
    back = Conv.padded(tracer.module_name, kernel, stride, padding, dilation, groups)
    shape = (kernel.shape[1] * groups, *size.tolist())
    result = Value(tracer.once(_transposed, tracer, value.signal, back, shape), value.moments)
    return result if bias is None else tracer.scale(result, shift=bias.view(-1, *[1] * len(size)))


def _transposed(tracer: Tracer, x: Signal, back: Conv, shape: Shape) -> Signal:
    image_shape = shape if len(shape) == _IMAGE_AXES else (shape[0], 1, shape[1])
    matrix = back.matrix(image_shape, back.output_shape(image_shape))
    return tracer.builder.reshape(tracer.builder.sparse(tracer.module_name, x, matrix.T), shape)


def _conv2d(
    tracer: Tracer,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    reach = np.multiply(dilation, np.subtract(weight.shape[2:], 1))
    if padding == "same" and (reach % 2).any():  # torch puts the odd row or column at the end
        with tracer:
            input = functional.pad(input, (0, int(reach[1] % 2), 0, int(reach[0] % 2)))
        padding = reach // 2
    conv = Conv.padded(tracer.module_name, tracer.constant(weight), stride, padding, dilation, groups)
    convolved = _convolve(tracer, tracer.read_last_axes(input, _IMAGE_AXES), conv)
    return convolved if bias is None else tracer.scale(convolved, shift=bias[:, None, None])


def _batch_norm(
    tracer: Tracer,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """With stored statistics, a batch norm scales and shifts each channel by constants."""
    if training or running_mean is None or running_var is None:
        raise UnsupportedError("it normalises by each batch's own statistics")
    gamma = 1 if weight is None else weight
    beta = 0 if bias is None else bias
    factor = gamma / torch.sqrt(running_var + eps)
    shift = beta - running_mean * factor

    n_spatial_axes = input.ndim - 2  # after the batch and the channels
    per_channel = (-1,) + (1,) * n_spatial_axes
    with tracer:
        return input * factor.view(per_channel) + shift.view(per_channel)


def _avg_pool1d(
    tracer: Tracer,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    window = _in_row(kernel_size), _in_row(stride or kernel_size), _in_row(padding, 0)
    return avg_pool2d(tracer, _as_images(tracer, input), *window, ceil_mode, count_include_pad)


def _max_pool1d(
    tracer: Tracer,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:
    window = _in_row(kernel_size), _in_row(stride or kernel_size), _in_row(padding, 0), _in_row(dilation)
    return _max_pool2d(tracer, _as_images(tracer, input), *window, ceil_mode)


def _adaptive_avg_pool1d(tracer: Tracer, input: Tensor, output_size: Any) -> Value:
    return _adaptive_avg_pool2d(tracer, _as_images(tracer, input), _in_row(output_size))


def _adaptive_max_pool1d(tracer: Tracer, input: Tensor, output_size: Any, return_indices: bool = False) -> Value:
    return _adaptive_max_pool2d(tracer, _as_images(tracer, input), _in_row(output_size))


def _as_images(tracer: Tracer, lines: Tensor) -> Tensor:
    """Turn lines into images of one row. In a vote, what a 1-D pool takes for channels are steps or samples."""
    has_channels = tracer.read(lines).signal.size > lines.shape[-1]
    with tracer:
        return lines[..., None, :] if has_channels else lines[..., None, None, :]


def _lp_pool2d(
    tracer: Tracer, input: Tensor, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False
) -> Value:
    """With a power of 1 this is a sum over each window, which is how Sinabs pools."""
    if norm_type != 1:
        raise UnsupportedError("a power other than 1 is not linear")
    return avg_pool2d(tracer, input, kernel_size, stride, ceil_mode=ceil_mode, divisor_override=1)


def _pad(tracer: Tracer, input: Tensor, pad: Any, mode: str = "constant", value: float | None = None) -> Tensor:
    result = functional.pad(input, pad, mode, value)
    tracer.twins[result] = functional.pad(tracer.twin(input), pad, mode, CONSTANT if mode == "constant" else None)
    return result


def _interpolate(tracer: Tracer, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs.get("mode", "nearest") not in ("nearest", "nearest-exact"):
        raise UnsupportedError("only interpolation by the nearest pixel is supported")
    places = torch.arange(input.numel(), dtype=torch.float64).view(input.shape)
    chosen = functional.interpolate(places, *args, **kwargs).long()
    with tracer:
        return input.flatten()[chosen]


def _relu(tracer: Tracer, input: Tensor, inplace: bool = False) -> Value:
    value = tracer.read(input)
    tracer.require_single_steps(value)
    return Value(tracer.once(_rectified, tracer, value.signal), value.moments)


def _rectified(tracer: Tracer, x: Signal) -> Signal:
    builder = tracer.builder
    is_from_spikes = all(builder.populations[term.source].emits_spikes for term in x.terms)
    if is_from_spikes and (builder.bounds_of(x).low >= 0).all():
        return x
    return builder.add(tracer.module_name, Graded(x.shape, rectify=True), x)


def avg_pool2d(
    tracer: Tracer,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    """Handle `torch.nn.functional.avg_pool2d`, whose arguments these are."""
    if np.any(padding) and not count_include_pad:
        raise UnsupportedError("count_include_pad=False gives the edge its own divisors")
    images = tracer.read_last_axes(input, _IMAGE_AXES)
    window_area = int(np.broadcast_to(kernel_size, 2).prod())
    divisor = divisor_override or window_area
    window = _window(images, kernel_size, stride, padding, ceil_mode, weight=1 / divisor)
    return _convolve(tracer, images, window)


def _max_pool2d(
    tracer: Tracer,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:
    images = tracer.read_last_axes(input, _IMAGE_AXES)
    tracer.require_single_steps(images)
    window = replace(_window(images, kernel_size, stride, padding, ceil_mode), dilation=dilation)
    pooled = tracer.once(max_pool, tracer.builder, tracer.module_name, images.signal, window)
    return Value(pooled, images.moments)


def _adaptive_avg_pool2d(tracer: Tracer, input: Tensor, output_size: Any) -> Value:
    return avg_pool2d(tracer, input, _adaptive_kernel_size(input, output_size))


def _adaptive_max_pool2d(tracer: Tracer, input: Tensor, output_size: Any, return_indices: bool = False) -> Value:
    return _max_pool2d(tracer, input, _adaptive_kernel_size(input, output_size))


def _dropout(tracer: Tracer, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if training and p:
        raise UnsupportedError("it drops out at random even in evaluation mode")
    return input


def _multiply_by_matrix(tracer: Tracer, vectors: Value, matrix: Array) -> Value:
    product = tracer.once(tracer.builder.dense, tracer.module_name, vectors.signal, matrix)
    return Value(product, vectors.moments)


def _convolve(tracer: Tracer, images: Value, conv: Conv) -> Value:
    convolved = tracer.once(tracer.builder.convolve, tracer.module_name, images.signal, conv)
    return Value(convolved, images.moments)


def _window(images: Value, size: Any, stride: Any, padding: Any, ceil_mode: bool, weight: float = 1) -> Conv:
    """Return the pooling window that torch's arguments describe. Without a stride, the windows abut."""
    n_channels, height, width = images.signal.shape
    window = pooling_window(n_channels, size, stride or size, padding, weight)
    padded_size = np.add((height, width), np.multiply(window.padding, 2))
    pixels_left_over = (padded_size - window.weight.shape[2:]) % window.stride
    if ceil_mode and pixels_left_over.any():
        raise UnsupportedError("ceil_mode makes windows that hang over the edge")
    return window


def _adaptive_kernel_size(input: Tensor, output_size: Any) -> tuple[int, ...]:
    """Return the size of the windows with which an adaptive pool reaches `output_size`."""
    image_size = tuple(input.shape[-2:])
    kernel_size = []
    for n_pixels, wanted in zip(image_size, np.broadcast_to(output_size, 2), strict=True):
        n_windows = wanted or n_pixels  # None leaves an axis as it is
        if n_pixels % n_windows:
            raise UnsupportedError(f"pooling {image_size} to {output_size} takes windows of unequal sizes")
        kernel_size.append(int(n_pixels // n_windows))
    return tuple(kernel_size)


HANDLERS: dict[str, Handler] = {
    "linear": _linear,
    "matmul": _matmul,
    "mm": _matmul,
    "einsum": _einsum,
    "conv1d": _conv1d,
    "conv2d": _conv2d,
    "conv_transpose1d": _conv_transpose,
    "conv_transpose2d": _conv_transpose,
    "max_pool1d": _max_pool1d,
    "adaptive_avg_pool1d": _adaptive_avg_pool1d,
    "adaptive_max_pool1d": _adaptive_max_pool1d,
    "lp_pool2d": _lp_pool2d,
    "pad": _pad,
    "interpolate": _interpolate,
    "relu": _relu,
    "dropout3d": _dropout,
    "alpha_dropout": _dropout,
    "batch_norm": _batch_norm,
    "avg_pool1d": _avg_pool1d,
    "avg_pool2d": avg_pool2d,
    "max_pool2d": _max_pool2d,
    "adaptive_avg_pool2d": _adaptive_avg_pool2d,
    "adaptive_max_pool2d": _adaptive_max_pool2d,
    "dropout": _dropout,
    "dropout1d": _dropout,
    "dropout2d": _dropout,
}
