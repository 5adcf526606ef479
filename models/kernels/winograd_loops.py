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
- A *pair* is two bfloat16 numbers in the place of one float32. A layer may multiply *in pairs*: each two squares along
  the axis that a product sums over become one, which halves its work. The sums are still in float32.
- A *side* is the input or the output of the convolution.

`images` are matrices with one row for each image, which is flattened from (H, W, C). `planes` have one row for each
point. `filters` have one too, laid out as (vector of output channels, input channel, lane). Their gradient has the two
sides the other way round, so that its vectors lie in memory as a channels-last weight's do.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numba import njit, prange

from spikerig.models.kernels.winograd_intrinsics import (
    LANES,
    MULTIPLIES_PAIRS,
    PAIRED_ROWS,
    ROWS,
    SQUARE,
    make_multiplier,
    make_tile_transform,
    pair_squares,
)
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
_add_taps_pointwise = make_tile_transform(SCHEMES[POINTWISE].kernel_transform.T, to_planes=False, accumulates=True)
_add_taps_stride_1 = make_tile_transform(SCHEMES[STRIDE_1].kernel_transform.T, to_planes=False, accumulates=True)
_add_taps_stride_2 = make_tile_transform(SCHEMES[STRIDE_2].kernel_transform.T, to_planes=False, accumulates=True)
_multiply = make_multiplier(transposed=False)
_multiply_transposed = make_multiplier(transposed=True)
# A CPU without the instruction could not compile these, and never calls them.
_multiply_pairs = make_multiplier(transposed=False, in_pairs=MULTIPLIES_PAIRS)
_multiply_pairs_transposed = make_multiplier(transposed=True, in_pairs=MULTIPLIES_PAIRS)


class Tiling(NamedTuple):
    """How a layer is cut into tiles and blocks.

    Attributes:
        scheme: The number of its scheme in `SCHEMES`.
        input_pixels: For each tile of an image, where each of its input pixels starts in that image, or -1 for
            the padding. One more row follows, for a tile that is all padding.
        output_pixels: The same for the output.
        n_input_vectors: The number of input channels, in vectors.
        n_output_vectors: The number of output channels, in vectors.
        block_size: The number of tiles in a block, which is a multiple of `LANES`, or in pairs of twice that.
        in_pairs: Whether to multiply in pairs. The filters then hold pairs, from two vectors of channels each.
    """

    scheme: int
    input_pixels: Array
    output_pixels: Array
    n_input_vectors: int
    n_output_vectors: int
    block_size: int
    in_pairs: bool


@kernel(parallel=True)
def forward(tiling: Tiling, x: Array, filters: Array, y: Array, input_planes: Array, output_planes: Array) -> None:
    """Convolve the images `x` into the images `y`. The planes are scratch space, with a set for each thread."""
    # Numba cannot hand a named tuple to a parallel loop, so each thread puts it together again.
    scheme, input_pixels, output_pixels, n_input_vectors, n_output_vectors, block_size, in_pairs = tiling
    n_threads = len(input_planes)
    for thread in prange(n_threads):
        layer = Tiling(scheme, input_pixels, output_pixels, n_input_vectors, n_output_vectors, block_size, in_pairs)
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
    scheme, input_pixels, output_pixels, n_input_vectors, n_output_vectors, block_size, in_pairs = tiling
    n_threads = len(input_planes)
    for thread in prange(n_threads):
        layer = Tiling(scheme, input_pixels, output_pixels, n_input_vectors, n_output_vectors, block_size, in_pairs)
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


@kernel(parallel=True)
def add_weight_gradient(scheme: int, grad_filters: Array, taps: Array, grad_weight: Array) -> None:
    """Transform each thread's gradient of the filters from points to taps, and add it to `grad_weight`.

    `grad_weight` is (output channels, taps, input channels). The one row of `taps` says where each tap starts within an
    output channel.
    """
    n_outputs, n_taps, n_inputs = grad_weight.shape
    plane_size = grad_filters.shape[2]
    spare = np.zeros(2 * LANES, np.float32)
    for vector in prange(n_inputs // LANES):
        for planes in grad_filters:
            for output in range(n_outputs):
                weight_at = output * n_taps * n_inputs + np.int64(vector) * LANES
                plane_at = (np.int64(vector) * n_outputs + output) * LANES
                if scheme == POINTWISE:
                    _add_taps_pointwise(grad_weight, weight_at, taps, 0, planes, plane_at, plane_size, spare)
                elif scheme == STRIDE_1:
                    _add_taps_stride_1(grad_weight, weight_at, taps, 0, planes, plane_at, plane_size, spare)
                else:
                    _add_taps_stride_2(grad_weight, weight_at, taps, 0, planes, plane_at, plane_size, spare)


@kernel()
def _images_to_planes(tiling: Tiling, side: int, images: Array, first_tile: int, n_tiles: int, planes: Array) -> None:
    """Transform a block of the input, or of the output's gradient."""
    pixels = tiling.input_pixels if side == _INPUT else tiling.output_pixels
    n_vectors = tiling.n_input_vectors if side == _INPUT else tiling.n_output_vectors
    tiles_per_image = _tiles_per_image(tiling)
    scheme = tiling.scheme
    plane_size = planes.shape[1]
    spare = np.zeros(LANES, np.float32)
    for i in range(_n_squares(tiling, n_tiles) * LANES):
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
    pairs = _empty_plane(source)
    n_paired_vectors = n_source_vectors // 2
    for point in range(len(source)):
        _read_ahead(tiling, needed_next, first_tile, point)
        plane_at = point * source.shape[1]
        if tiling.in_pairs:
            _pair_channels(tiling, source, plane_at, n_paired_vectors, n_tiles, pairs)
        for vector in range(n_target_vectors):
            filters_at = point * filters.shape[1] + vector * (filters.shape[1] // n_target_vectors)
            for tile in range(0, n_tiles, PAIRED_ROWS if tiling.in_pairs else ROWS):
                at = tile * LANES
                target_at = point * target.shape[1] + vector * vector_stride + at
                if tiling.in_pairs:
                    _multiply_pairs(
                        pairs, at, vector_stride, filters, filters_at, target, target_at, n_paired_vectors, False
                    )
                else:
                    at += plane_at
                    _multiply(
                        source, at, vector_stride, filters, filters_at, target, target_at, n_source_vectors, False
                    )


@kernel()
def _sum_grad_filters(
    tiling: Tiling,
    inputs: Array,
    gradients: Array,
    sums: Array,
    first_tile: int,
    n_tiles: int,
    adds: bool,
    needed_next: tuple[Array, ...],
) -> None:
    """Sum the gradient of each point's filters over a block: `gradients.T @ inputs`, for the planes of each.

    With `adds`, it adds to what `sums` holds already.
    """
    n_squares = _n_squares(tiling, n_tiles)
    n_channels = tiling.n_output_vectors * LANES
    vector_stride = tiling.block_size * LANES
    input_pairs = _empty_plane(inputs)
    gradient_pairs = _empty_plane(gradients)
    for point in range(len(inputs)):
        _read_ahead(tiling, needed_next, first_tile, point)
        inputs_at = point * inputs.shape[1]
        gradients_at = point * gradients.shape[1]
        if tiling.in_pairs:
            _pair_tiles(tiling, inputs, inputs_at, tiling.n_input_vectors, n_squares // 2, input_pairs)
            _pair_tiles(tiling, gradients, gradients_at, tiling.n_output_vectors, n_squares // 2, gradient_pairs)
        for vector in range(tiling.n_input_vectors):
            for channel in range(0, n_channels, PAIRED_ROWS if tiling.in_pairs else ROWS):
                channel_at = channel // LANES * vector_stride + channel % LANES
                vector_at = vector * vector_stride
                sums_at = point * sums.shape[1] + (vector * n_channels + channel) * LANES
                if tiling.in_pairs:
                    _multiply_pairs_transposed(
                        gradient_pairs, channel_at, SQUARE, input_pairs, vector_at, sums, sums_at, n_squares // 2, adds
                    )
                else:
                    channel_at += gradients_at
                    vector_at += inputs_at
                    _multiply_transposed(
                        gradients, channel_at, SQUARE, inputs, vector_at, sums, sums_at, n_squares, adds
                    )


@njit(inline="always")
def _pair_channels(tiling: Tiling, planes: Array, plane_at: int, n_pairs: int, n_tiles: int, pairs: Array) -> None:
    """Fill `pairs` from one plane, by joining each two vectors of channels."""
    vector_stride = tiling.block_size * LANES
    for pair in range(n_pairs):
        for tiles_at in range(0, n_tiles * LANES, SQUARE):
            first_at = plane_at + 2 * pair * vector_stride + tiles_at
            pair_squares(planes, first_at, first_at + vector_stride, pairs, pair * vector_stride + tiles_at)


@njit(inline="always")
def _pair_tiles(tiling: Tiling, planes: Array, plane_at: int, n_vectors: int, n_pairs: int, pairs: Array) -> None:
    """Fill `pairs` from one plane, by joining each two squares of tiles."""
    for vector in range(n_vectors):
        vector_at = vector * tiling.block_size * LANES
        for pair in range(n_pairs):
            first_at = plane_at + vector_at + 2 * pair * SQUARE
            pair_squares(planes, first_at, first_at + SQUARE, pairs, vector_at + pair * SQUARE)


@njit(inline="always")
def _empty_plane(planes: Array) -> Array:
    """Return room for one of the `planes`. It starts on a line of the cache, so that no vector straddles two."""
    memory = np.empty(planes.shape[1] + LANES, np.float32)
    return memory[LANES - memory.ctypes.data // memory.itemsize % LANES :]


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
def _n_squares(tiling: Tiling, n_tiles: int) -> int:
    """Return the number of squares, of `LANES` tiles each, that hold `n_tiles`. For pairs, it is an even number."""
    n_squares = (n_tiles + LANES - 1) // LANES
    return n_squares + n_squares % 2 if tiling.in_pairs else n_squares
