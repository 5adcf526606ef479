"""A ResNet's convolutions on the CPU, forwards and backwards, by Winograd's minimal filtering.

For each pair of channels, a 4x4 tile of outputs takes 36 multiplications, or 81 at a stride of 2, where a direct 3x3
convolution takes 144. That makes a training step of `sew-small` 1.5 times as fast.

This module joins the method to torch. `winograd_schemes.py` has its mathematics, and `winograd_loops.py` has the
compiled loops. The terms are:

- A *tile* is a square of output pixels that are computed together, or the input pixels that they depend on.
- A *scheme* is the set of transforms for one kernel size and stride. It turns a tile into *points*, at each of which
  the convolution is a plain matrix product over the channels.
- A *tap* is one position in the convolution's kernel. The *filters* are the weights, transformed from taps to points.
- A *block* is a run of tiles that a thread takes at once, and a *plane* holds one point of a whole block.
- A *vector* is 16 channels, and a *lane* is one channel of a vector.
- A *pair* is two bfloat16 numbers in the place of one float32. Some CPUs multiply pairs at twice the rate.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import get_num_threads
from torch import Tensor

from spikerig.models.kernels import buffers, winograd_loops
from spikerig.models.kernels.winograd_intrinsics import LANES, MULTIPLIES_PAIRS
from spikerig.models.kernels.winograd_loops import CACHED_NUMBERS, Tiling
from spikerig.models.kernels.winograd_schemes import SCHEMES, choose_scheme
from spikerig.support.arrays import Array

_MAX_BLOCK_SIZE = 256  # tiles, unless the layer is very wide
_MAX_PARTIAL_SUMS = 2**27  # floats, over all threads: each thread sums into a separate copy of the filters' gradient
_MIN_PAIRED_CHANNELS = 64  # in a narrower layer, making the pairs costs as much as they save
_PADDING = -1  # in a table of pixels


def suits(x: Tensor, weight: Tensor, stride: int) -> bool:
    """Tell whether `convolve` takes these arguments."""
    out_channels, in_channels, kernel_size, _ = weight.shape
    has_scheme = kernel_size == 1 or (kernel_size == 3 and stride <= 2)
    fills_vectors = in_channels % LANES == 0 and out_channels % LANES == 0
    return x.is_cpu and x.dtype == torch.float32 and has_scheme and fills_vectors


def convolve(x: Tensor, weight: Tensor, stride: int, allows_bfloat16: bool = False) -> Tensor:
    """Convolve images, and return them with their channels last. Ask `suits` first.

    Args:
        x: The images, as (..., H, W, C).
        weight: A 1x1 or 3x3 kernel, shaped as for torch's `conv2d`. A 3x3 one has a padding of 1.
        stride: The stride along both axes.
        allows_bfloat16: Whether the factors of the products may be rounded to bfloat16, where that is quicker.
            The result and the gradients then have errors of about 1 %.
    """
    in_pairs = allows_bfloat16 and _gains_from_pairs(weight)
    y: Tensor = _Convolve.apply(x.contiguous(), weight, stride, in_pairs)
    return y


def _gains_from_pairs(weight: Tensor) -> bool:
    out_channels, in_channels, _, _ = weight.shape
    has_even_vectors = in_channels % (2 * LANES) == 0 and out_channels % (2 * LANES) == 0
    return MULTIPLIES_PAIRS and has_even_vectors and out_channels >= _MIN_PAIRED_CHANNELS


class _Convolve(torch.autograd.Function):
    """Joins the compiled loops to autograd."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int, in_pairs: bool) -> Tensor:
        *batch_shape, height, width, _ = x.shape
        tiling = _plan_tiling(height, width, weight.shape, stride, in_pairs)
        y = buffers.empty(*batch_shape, math.ceil(height / stride), math.ceil(width / stride), len(weight))
        images = _as_images(x)
        input_planes, output_planes = _allocate_planes(tiling, n_threads=min(get_num_threads(), len(images)))
        filters = _transform_weight(weight, tiling)
        winograd_loops.forward(tiling, images, filters, _as_images(y), input_planes, output_planes)

        ctx.save_for_backward(x, weight)
        ctx.tiling = tiling
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, weight = ctx.saved_tensors
        tiling = ctx.tiling
        images = _as_images(x)
        grad_y = _as_images(gradients[0].contiguous())
        filters = _transform_weight(weight.transpose(0, 1), tiling)
        n_points = len(filters)
        n_sums_per_point = weight.shape[0] * weight.shape[1] + LANES  # with one vector more, as the planes have
        n_threads = min(get_num_threads(), len(images), _MAX_PARTIAL_SUMS // (n_points * n_sums_per_point))
        n_threads = max(n_threads, 1)

        grad_x = buffers.empty(*x.shape)
        grad_filters = buffers.empty(n_threads, n_points, n_sums_per_point)
        input_planes, output_planes = _allocate_planes(tiling, n_threads)
        winograd_loops.backward(
            tiling, images, filters, grad_y, _as_images(grad_x), grad_filters.numpy(), input_planes, output_planes
        )
        return grad_x, _weight_gradient(grad_filters, tiling, weight.shape), None, None


def _as_images(x: Tensor) -> Array:
    """View (..., H, W, C) as a matrix with a row for each image."""
    return buffers.as_matrix(x, row_axis=-3)


@cache
def _plan_tiling(height: int, width: int, weight_shape: torch.Size, stride: int, in_pairs: bool) -> Tiling:
    """Cut a layer whose input is `height` by `width` pixels into tiles and blocks."""
    out_channels, in_channels, kernel_size, _ = weight_shape
    scheme = choose_scheme(kernel_size, stride)
    output_side, input_side = SCHEMES[scheme].output_transform.shape  # of a tile, in pixels
    out_height = math.ceil(height / stride)
    out_width = math.ceil(width / stride)

    # Where each row and each column of tiles starts.
    tops = np.arange(0, out_height, output_side)
    lefts = np.arange(0, out_width, output_side)
    output_pixels = _pixel_table(tops, lefts, output_side, (out_height, out_width, out_channels))
    padding = kernel_size // 2
    input_tops = tops * stride - padding
    input_lefts = lefts * stride - padding
    input_pixels = _pixel_table(input_tops, input_lefts, input_side, (height, width, in_channels))

    block_size = min(CACHED_NUMBERS // (input_side**2 * in_channels), _MAX_BLOCK_SIZE)
    # A wide layer's filters do not stay in the cache, so each pass over them must serve more tiles.
    tiles_per_product = 2 if in_pairs else 1
    block_size = max(block_size, tiles_per_product * out_channels // 4)
    least_tiles = tiles_per_product * LANES
    block_size = math.ceil(block_size / least_tiles) * least_tiles
    n_input_vectors = in_channels // LANES
    n_output_vectors = out_channels // LANES
    return Tiling(scheme, input_pixels, output_pixels, n_input_vectors, n_output_vectors, block_size, in_pairs)


def _pixel_table(tops: Array, lefts: Array, side: int, image_shape: tuple[int, int, int]) -> Array:
    """Return a table of pixels for `Tiling`, for tiles of `side` by `side` pixels that start at these places."""
    height, width, channels = image_shape
    within_tile = np.arange(side)
    # The axes are (row of tiles, column of tiles, row within the tile, column within the tile).
    y = tops[:, None, None, None] + within_tile[:, None]
    x = lefts[:, None, None] + within_tile
    is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    table = np.where(is_inside, (y * width + x) * channels, _PADDING).reshape(-1, side**2)
    all_padding = np.full(side**2, _PADDING)
    return np.vstack([table, all_padding]).astype(np.int32)


def _allocate_planes(tiling: Tiling, n_threads: int) -> tuple[Array, Array]:
    """Return scratch space for the planes of the input and of the output, each as (threads, points, plane)."""
    n_points = tiling.input_pixels.shape[1]

    def allocate(n_vectors: int) -> Array:
        # Without the one vector more, the planes would lie a power of two apart, and evict each other from the cache.
        plane_size = (n_vectors * tiling.block_size + 1) * LANES
        return buffers.empty(n_threads, n_points, plane_size).numpy()

    return allocate(tiling.n_input_vectors), allocate(tiling.n_output_vectors)


@cache
def _kernel_transform(scheme: int) -> Tensor:
    """Return the (points, taps) matrix that transforms a kernel in both dimensions."""
    one_dimension = SCHEMES[scheme].kernel_transform
    return torch.tensor(np.kron(one_dimension, one_dimension), dtype=torch.float32)


def _transform_weight(weight: Tensor, tiling: Tiling) -> Array:
    """Return the filters for a weight: a row for each point, laid out as (vector of outputs, input, lane).

    In pairs, there are half as many inputs: each of an even vector is joined with its like in the next vector.
    """
    transform = _kernel_transform(tiling.scheme)
    taps = weight.flatten(2).unflatten(0, (-1, LANES))  # (vector, lane, input, tap)
    if tiling.in_pairs:
        transform = transform.bfloat16()
        taps = taps.bfloat16().unflatten(2, (-1, 2, LANES))  # (vector, lane, pair of vectors, which, input, tap)
        taps = taps.permute(5, 0, 2, 4, 1, 3).flatten(1)
    else:
        taps = taps.permute(3, 0, 2, 1).flatten(1)
    filters = buffers.empty(len(transform), taps[0].nbytes // torch.float32.itemsize)
    torch.mm(transform, taps, out=filters.view(taps.dtype))
    return filters.numpy()


def _weight_gradient(grad_filters: Tensor, tiling: Tiling, weight_shape: torch.Size) -> Tensor:
    """Take each thread's gradient of the filters back through `_transform_weight`, and add them up."""
    out_channels, in_channels, height, width = weight_shape
    grad_weight = buffers.empty(out_channels, height, width, in_channels).zero_()
    taps = np.arange(height * width, dtype=np.int32)[None] * in_channels
    winograd_loops.add_weight_gradient(tiling.scheme, grad_filters.numpy(), taps, grad_weight.flatten(1, 2).numpy())
    return grad_weight.movedim(-1, 1)
