"""The compiled loops of Winograd's convolution, forwards and backwards.

The words that they use:

- A *tile* is a square of output pixels that are computed together, or the input pixels that those depend on.
  Tiles are numbered through all the images of a batch.
- A tile is transformed into *points* (see `winograd_schemes.py`). At each point, the convolution is a plain product
  of matrices: (tiles, input channels) times (input channels, output channels).
- A *block* is a run of tiles that a thread takes through every stage while they are still in its cache.
- A *plane* holds one point of a whole block, laid out as (vector of channels, tile, lane). A *vector* is 16
  channels, and a *lane* is one channel of a vector.
- A *square* is one vector for each of 16 tiles, or of 16 input channels. The matrix products work in whole squares.
- A *scheme* is the set of transforms for one kernel size and stride. The *filters* are the transformed weights.
- A *side* is the input or the output of the convolution.

`images` are matrices with one row for each image, which is flattened from (H, W, C). `planes` have one row for each
point. `filters` have one too, laid out as (vector of output channels, input channel, lane).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numba import njit, prange

from spikerig.models.kernels.winograd_intrinsics import LANES, ROWS, SQUARE, make_multiplier, make_tile_transform
from spikerig.models.kernels.winograd_schemes import POINTWISE, SCHEMES, STRIDE_1, STRIDE_2
from spikerig.support.arrays import Array
from spikerig.support.jit import kernel
from spikerig.support.llvm import prefetch

CACHED_NUMBERS = 2**15  # the floats that a block's planes should hold at most, to fit the second-level cache
_READ_AHEAD_BLOCKS = 1.25  # more than one, since a tile reaches into the rows below it

# The two sides.
_INPUT = 0
_OUTPUT = 1

# Compiled code cannot look an intrinsic up in a table, so each has a name. A gradient takes the transposed transform.
_read_pointwise = make_tile_transform(SCHEMES[POINTWISE].input_transform, to_planes=True)
_read_input_stride_1 = make_tile_transform(SCHEMES[STRIDE_1].input_transform, to_planes=True)
_read_input_stride_2 = make_tile_transform(SCHEMES[STRIDE_2].input_transform, to_planes=True)
_read_gradient_stride_1 = make_tile_transform(SCHEMES[STRIDE_1].output_transform.T, to_planes=True)
_read_gradient_stride_2 = make_tile_transform(SCHEMES[STRIDE_2].output_transform.T, to_planes=True)
_write_output_pointwise = make_tile_transform(SCHEMES[POINTWISE].output_transform, to_planes=False)
_write_output_stride_1 = make_tile_transform(SCHEMES[STRIDE_1].output_transform, to_planes=False)
_write_output_stride_2 = make_tile_transform(SCHEMES[STRIDE_2].output_transform, to_planes=False)
_add_gradient_pointwise = make_tile_transform(SCHEMES[POINTWISE].input_transform.T, to_planes=False, accumulates=True)
_add_gradient_stride_1 = make_tile_transform(SCHEMES[STRIDE_1].input_transform.T, to_planes=False, accumulates=True)
_add_gradient_stride_2 = make_tile_transform(SCHEMES[STRIDE_2].input_transform.T, to_planes=False, accumulates=True)
_multiply = make_multiplier(transposed=False)
_multiply_transposed = make_multiplier(transposed=True)


class Tiling(NamedTuple):
    """How a layer is cut into tiles and blocks.

    Attributes:
        scheme: The number of its scheme in `SCHEMES`.
        input_pixels: For each tile of an image, where each of its input pixels starts in that image, or -1 for
            the padding. One more row follows, for a tile that is all padding.
        output_pixels: The same for the output.
        n_input_vectors: The number of input channels, in vectors.
        n_output_vectors: The number of output channels, in vectors.
        block_size: The number of tiles in a block, which is a multiple of `LANES`.
    """

    scheme: int
    input_pixels: Array
    output_pixels: Array
    n_input_vectors: int
    n_output_vectors: int
    block_size: int


@kernel(parallel=True)
def forward(tiling: Tiling, x: Array, filters: Array, y: Array, input_planes: Array, output_planes: Array) -> None:
    """Convolve the images `x` into the images `y`. The planes are scratch space, with a set for each thread."""
    # Numba cannot hand a named tuple to a parallel loop, so each thread puts it together again.
    scheme, input_pixels, output_pixels, n_input_vectors, n_output_vectors, block_size = tiling
    n_threads = len(input_planes)
    for thread in prange(n_threads):
        layer = Tiling(scheme, input_pixels, output_pixels, n_input_vectors, n_output_vectors, block_size)
        inputs = input_planes[thread]
        outputs = output_planes[thread]
        begin, end = _tiles_of_thread(layer, len(x), thread, n_threads)
        for first_tile in range(begin, end, block_size):
            n_tiles = min(block_size, end - first_tile)
            _images_to_planes(layer, _INPUT, x, first_tile, n_tiles, inputs)
            _apply_filters(layer, _INPUT, inputs, filters, outputs, first_tile, n_tiles, (x, y))
            _planes_to_images(layer, _OUTPUT, y, first_tile, n_tiles, outputs)


@kernel(parallel=True)
def backward(
    tiling: Tiling,
    x: Array,
    transposed_filters: Array,
    grad_y: Array,
    grad_x: Array,
    grad_filters: Array,
    input_planes: Array,
    output_planes: Array,
) -> None:
    """Fill in `grad_x` and `grad_filters`, given `grad_y`, the gradient of what `forward` made of `x`.

    `transposed_filters` lead from the output channels to the input channels. `grad_filters` has an entry for each
    thread, which sums over that thread's own images.
    """
    scheme, input_pixels, output_pixels, n_input_vectors, n_output_vectors, block_size = tiling
    n_threads = len(input_planes)
    for thread in prange(n_threads):
        layer = Tiling(scheme, input_pixels, output_pixels, n_input_vectors, n_output_vectors, block_size)
        inputs = input_planes[thread]
        outputs = output_planes[thread]
        begin, end = _tiles_of_thread(layer, len(x), thread, n_threads)
        for first_tile in range(begin, end, block_size):
            n_tiles = min(block_size, end - first_tile)
            accumulates = first_tile > begin
            _images_to_planes(layer, _INPUT, x, first_tile, n_tiles, inputs)
            _images_to_planes(layer, _OUTPUT, grad_y, first_tile, n_tiles, outputs)
            _sum_grad_filters(layer, inputs, outputs, grad_filters[thread], first_tile, n_tiles, accumulates, (grad_x,))
            # The input's planes are no longer needed, so the input's gradient overwrites them.
            _apply_filters(layer, _OUTPUT, outputs, transposed_filters, inputs, first_tile, n_tiles, (x, grad_y))
            _planes_to_images(layer, _INPUT, grad_x, first_tile, n_tiles, inputs)


@kernel()
def _images_to_planes(tiling: Tiling, side: int, images: Array, first_tile: int, n_tiles: int, planes: Array) -> None:
    """Transform a block of the input, or of the output's gradient."""
    pixels = tiling.input_pixels if side == _INPUT else tiling.output_pixels
    n_vectors = tiling.n_input_vectors if side == _INPUT else tiling.n_output_vectors
    tiles_per_image = _tiles_per_image(tiling)
    scheme = tiling.scheme
    plane_size = planes.shape[1]
    spare = np.zeros(LANES, np.float32)
    for i in range(_n_squares(n_tiles) * LANES):
        if i < n_tiles:
            image, tile = divmod(first_tile + i, tiles_per_image)
        else:  # the products take whole squares, so fill the last square with zeros, from the all-padding tile
            image = 0
            tile = tiles_per_image
        for vector in range(n_vectors):
            image_at = image * images.shape[1] + vector * LANES
            plane_at = (vector * tiling.block_size + i) * LANES
            if scheme == POINTWISE:
                _read_pointwise(images, image_at, pixels, tile, planes, plane_at, plane_size, spare)
            elif scheme == STRIDE_1 and side == _INPUT:
                _read_input_stride_1(images, image_at, pixels, tile, planes, plane_at, plane_size, spare)
            elif scheme == STRIDE_1:
                _read_gradient_stride_1(images, image_at, pixels, tile, planes, plane_at, plane_size, spare)
            elif side == _INPUT:
                _read_input_stride_2(images, image_at, pixels, tile, planes, plane_at, plane_size, spare)
            else:
                _read_gradient_stride_2(images, image_at, pixels, tile, planes, plane_at, plane_size, spare)


@kernel()
def _planes_to_images(tiling: Tiling, side: int, images: Array, first_tile: int, n_tiles: int, planes: Array) -> None:
    """Transform a block back: into the output, or into the input's gradient, where tiles overlap and add up."""
    pixels = tiling.input_pixels if side == _INPUT else tiling.output_pixels
    n_vectors = tiling.n_input_vectors if side == _INPUT else tiling.n_output_vectors
    tiles_per_image = _tiles_per_image(tiling)
    scheme = tiling.scheme
    plane_size = planes.shape[1]
    spare = np.zeros(2 * LANES, np.float32)
    for i in range(n_tiles):
        image, tile = divmod(first_tile + i, tiles_per_image)
        if side == _INPUT and tile == 0:  # an image's sums start from zero
            images[image] = 0
        for vector in range(n_vectors):
            image_at = image * images.shape[1] + vector * LANES
            plane_at = (vector * tiling.block_size + i) * LANES
            if scheme == POINTWISE and side == _OUTPUT:
                _write_output_pointwise(images, image_at, pixels, tile, planes, plane_at, plane_size, spare)
            elif scheme == POINTWISE:
                _add_gradient_pointwise(images, image_at, pixels, tile, planes, plane_at, plane_size, spare)
            elif scheme == STRIDE_1 and side == _OUTPUT:
                _write_output_stride_1(images, image_at, pixels, tile, planes, plane_at, plane_size, spare)
            elif scheme == STRIDE_1:
                _add_gradient_stride_1(images, image_at, pixels, tile, planes, plane_at, plane_size, spare)
            elif side == _OUTPUT:
                _write_output_stride_2(images, image_at, pixels, tile, planes, plane_at, plane_size, spare)
            else:
                _add_gradient_stride_2(images, image_at, pixels, tile, planes, plane_at, plane_size, spare)


@kernel()
def _apply_filters(
    tiling: Tiling,
    source_side: int,
    source: Array,
    filters: Array,
    target: Array,
    first_tile: int,
    n_tiles: int,
    needed_next: tuple[Array, ...],
) -> None:
    """Multiply each plane of the `source` side by its point's filters, which gives the planes of the other side."""
    n_source_vectors = tiling.n_input_vectors if source_side == _INPUT else tiling.n_output_vectors
    n_target_vectors = tiling.n_output_vectors if source_side == _INPUT else tiling.n_input_vectors
    vector_stride = tiling.block_size * LANES  # from one vector of channels to the next, within a plane
    for point in range(len(source)):
        _read_ahead(tiling, needed_next, first_tile, point)
        for vector in range(n_target_vectors):
            filters_at = point * filters.shape[1] + vector * n_source_vectors * SQUARE
            for tile in range(0, n_tiles, ROWS):
                source_at = point * source.shape[1] + tile * LANES
                target_at = point * target.shape[1] + vector * vector_stride + tile * LANES
                _multiply(
                    source, source_at, vector_stride, filters, filters_at, target, target_at, n_source_vectors, False
                )


@kernel()
def _sum_grad_filters(
    tiling: Tiling,
    inputs: Array,
    gradients: Array,
    sums: Array,
    first_tile: int,
    n_tiles: int,
    accumulates: bool,
    needed_next: tuple[Array, ...],
) -> None:
    """Sum the gradient of each point's filters over a block: `inputs.T @ gradients`, for the planes of each."""
    n_squares = _n_squares(n_tiles)
    n_channels = tiling.n_input_vectors * LANES
    vector_stride = tiling.block_size * LANES
    for point in range(len(inputs)):
        _read_ahead(tiling, needed_next, first_tile, point)
        for vector in range(tiling.n_output_vectors):
            gradients_at = point * gradients.shape[1] + vector * vector_stride
            for channel in range(0, n_channels, ROWS):
                inputs_at = point * inputs.shape[1] + channel // LANES * vector_stride + channel % LANES
                sums_at = point * sums.shape[1] + (vector * n_channels + channel) * LANES
                _multiply_transposed(
                    inputs, inputs_at, SQUARE, gradients, gradients_at, sums, sums_at, n_squares, accumulates
                )


@njit(inline="always")
def _read_ahead(tiling: Tiling, needed_next: tuple[Array, ...], first_tile: int, point: int) -> None:
    """Prefetch the next block's part of the images in `needed_next`, so that it arrives during the products.

    This is called once for each point, and each call prefetches an equal share of that part.
    """
    n_points = tiling.input_pixels.shape[1]
    share_begin = first_tile + tiling.block_size * (_READ_AHEAD_BLOCKS + point / n_points)
    share_end = share_begin + tiling.block_size / n_points
    for images in needed_next:
        numbers_per_tile = images.shape[1] / _tiles_per_image(tiling)
        if numbers_per_tile * tiling.block_size <= CACHED_NUMBERS:  # a larger block would push the present one out
            for at in range(int(share_begin * numbers_per_tile), int(share_end * numbers_per_tile), LANES):
                prefetch(images, at)


@njit(inline="always")
def _tiles_of_thread(tiling: Tiling, n_images: int, thread: int, n_threads: int) -> tuple[int, int]:
    """Return where a thread's tiles begin and end. Threads take whole images, so no two add to one pixel."""
    signed_thread = np.int64(thread)  # a parallel loop's index may be unsigned, and mixed signs give a float
    first_image = signed_thread * n_images // n_threads
    end_image = (signed_thread + 1) * n_images // n_threads
    tiles_per_image = _tiles_per_image(tiling)
    return first_image * tiles_per_image, end_image * tiles_per_image


@njit(inline="always")
def _tiles_per_image(tiling: Tiling) -> int:
    return len(tiling.input_pixels) - 1  # the last row is the tile that is all padding


@njit(inline="always")
def _n_squares(n_tiles: int) -> int:
    """Return the number of squares, of `LANES` tiles each, that it takes to hold `n_tiles`."""
    return (n_tiles + LANES - 1) // LANES
