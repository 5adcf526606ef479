"""The small constant matrices of Winograd's minimal filtering (Lavin and Gray, 2016).

In one dimension, a few neighbouring outputs of a convolution of pixels `x` with a kernel `w` are

    output_transform @ ((kernel_transform @ w) * (input_transform @ x))

The product in the middle has one multiplication for each *point*, and there are fewer points than a direct
convolution has multiplications. A *scheme* is the three transforms, and a *tap* is one entry of `w`.

In two dimensions, each transform is applied to the rows and then to the columns.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from spikerig.support.arrays import Array

# The place of each scheme in `SCHEMES`. Compiled code tells them apart by these numbers.
POINTWISE = 0  # a 1x1 kernel at any stride: 1 output from 1 point
STRIDE_1 = 1  # a 3x3 kernel: 4 outputs from 6 points
STRIDE_2 = 2  # a 3x3 kernel at a stride of 2: 4 outputs from 9 points

_N_OUTPUTS = 4  # along each side of a tile, for a 3x3 kernel


class Scheme(NamedTuple):
    """The three transforms, in one dimension.

    Attributes:
        input_transform: A matrix of (points, input pixels). There are as many of those pixels as points.
        kernel_transform: A matrix of (points, taps of the kernel).
        output_transform: A matrix of (output pixels, points).
    """

    input_transform: Array
    kernel_transform: Array
    output_transform: Array


def choose_scheme(kernel_size: int, stride: int) -> int:
    """Return the number of the scheme for a 1x1 kernel, or for a 3x3 kernel at a stride of 1 or 2."""
    if kernel_size == 1:
        return POINTWISE
    return STRIDE_1 if stride == 1 else STRIDE_2


def _toom_cook(points: list[float], n_taps: int) -> Scheme:
    """Build a scheme by Toom and Cook's method.

    A convolution is a product of polynomials. That product can be found by evaluating both at enough points,
    multiplying the values, and interpolating. The points are the given ones and, last, infinity.
    """
    # Row i is the polynomial that is zero at every point but point i, with its lowest power first.
    interpolation = np.zeros((len(points), len(points) + 1))
    for i in range(len(points)):
        interpolation[i, :-1] = np.poly(np.delete(points, i))[::-1]
    zero_at_every_point = np.poly(points)[::-1]
    input_transform = np.vstack([interpolation, zero_at_every_point])

    # Lagrange interpolation divides polynomial i by its value at point i. That division goes into the output's
    # transform instead, so that the kernel's transform keeps numbers that bfloat16 holds exactly.
    powers = np.vander(points, len(points) + 1, increasing=True)
    values_at_own_point = np.append(np.diag(interpolation @ powers.T), 1)
    output_transform = _evaluation_matrix(points, _N_OUTPUTS).T / values_at_own_point
    return Scheme(input_transform, _evaluation_matrix(points, n_taps), output_transform)


def _evaluation_matrix(points: list[float], n_coefficients: int) -> Array:
    """Return the matrix that evaluates a polynomial at the points, and at infinity (its leading coefficient)."""
    at_points = np.vander(points, n_coefficients, increasing=True)
    at_infinity = np.eye(n_coefficients)[-1]
    return np.vstack([at_points, at_infinity])


def _strided_scheme() -> Scheme:
    """At a stride of 2, the two outer taps filter the even pixels, and the middle tap only scales the odd ones."""
    even = _toom_cook([0, 1, -1, 2], n_taps=2)
    n_even = len(even.input_transform)
    n_points = n_even + _N_OUTPUTS

    input_transform = np.zeros((n_points, n_points))
    input_transform[:n_even, ::2] = even.input_transform
    input_transform[n_even:, 1::2] = np.eye(_N_OUTPUTS)

    kernel_transform = np.zeros((n_points, 3))
    kernel_transform[:n_even, ::2] = even.kernel_transform
    kernel_transform[n_even:, 1] = 1

    output_transform = np.hstack([even.output_transform, np.eye(_N_OUTPUTS)])
    return Scheme(input_transform, kernel_transform, output_transform)


SCHEMES = {
    POINTWISE: Scheme(np.ones((1, 1)), np.ones((1, 1)), np.ones((1, 1))),
    # These points magnify rounding errors about half as much as the usual 0, 1, -1, 2 and -2.
    STRIDE_1: _toom_cook([0, 0.75, -0.75, 1.5, -1.5], n_taps=3),
    STRIDE_2: _strided_scheme(),
}
