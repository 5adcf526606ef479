"""The Muon optimiser, for weights that a batch norm follows.

Muon is gradient descent with momentum, in which each layer's update is first made orthogonal: seen as a matrix with
one row for each output, all its singular values are brought near 1. Rare directions then learn as fast as common ones.

torch's own Muon takes only matrices and always iterates in bfloat16, which most CPUs emulate very slowly.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from spikerig.models.kernels.precision import has_fast_bfloat16

# One Newton-Schulz iteration takes each singular value s to a s + b s^3 + c s^5, with these coefficients.
_LINEAR = 3.4445
_CUBIC = -4.775
_QUINTIC = 2.0315
_N_ITERATIONS = 5
_MIN_BFLOAT16_ROWS = 64  # a smaller matrix is quicker in float32 on a CPU
_EPSILON = 1e-12  # keeps a gradient of zero from being divided by zero


class Muon(torch.optim.Optimizer):
    """Muon with Nesterov momentum.

    It rescales each layer so that its filters have unit length on average. The batch norm that follows cancels any such
    scale. The learning rate is then relative to the weights' size, and no weight decay is needed.

    Args:
        weights: Matrices or convolution kernels, with the outputs on the first axis. They are rescaled at once.
        lr: The learning rate.
        momentum: The share of the velocity that is kept from one step to the next.
    """

    def __init__(self, weights: Iterable[Tensor], lr: float, momentum: float = 0.9) -> None:
        sorted_by_shape = sorted(weights, key=Tensor.size)
        super().__init__(sorted_by_shape, {"lr": lr, "momentum": momentum})
        with torch.no_grad():
            for weight in sorted_by_shape:
                _normalise(weight)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Take one step. Layers of one shape are batched, for fewer matrix products. `closure` is not used."""
        (group,) = self.param_groups
        for _, same_shape in itertools.groupby(group["params"], key=Tensor.size):
            self._update(list(same_shape), group["lr"], group["momentum"])

    def _update(self, weights: list[Any], lr: float, momentum: float) -> None:
        """Update layers of one shape. Their velocities are one tensor, which is kept with the first layer."""
        # A kernel has its input channels last in memory, so in that order it becomes a matrix without a copy.
        gradients = torch.stack([weight.grad.movedim(1, -1).flatten(1) for weight in weights])
        velocity = self.state[weights[0]].setdefault("velocity", torch.zeros_like(gradients))
        torch.add(gradients, velocity, alpha=momentum, out=velocity)
        look_ahead = gradients.add_(velocity, alpha=momentum)
        for weight, direction in zip(weights, _orthogonalise(look_ahead), strict=True):
            channels_last = weight.movedim(1, -1)
            channels_last.add_(direction.reshape(channels_last.shape), alpha=-lr)
            _normalise(channels_last)


def _normalise(weight: Tensor) -> None:
    """Scale a layer's weights in place, so that the mean squared length of its filters is 1."""
    weight.mul_(math.sqrt(len(weight)) / weight.norm())


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix in a stack near 1, by Newton-Schulz iterations.

    An iteration multiplies X from the left by `a I + b G + c G^2`, where G is the Gram matrix `X X^T`.
    """
    _, n_rows, n_columns = matrices.shape
    if n_rows > n_columns:
        return _orthogonalise(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + _EPSILON)  # so that no singular value is above 1
    if has_fast_bfloat16(x.device) and (x.is_cuda or n_rows >= _MIN_BFLOAT16_ROWS):
        return _iterate(x.bfloat16())
    return _iterate_on_gram(x)


def _iterate(x: Tensor) -> Tensor:
    """Take the iterations as they stand. Each one corrects the rounding errors of the last, so 16 bits are enough."""
    for _ in range(_N_ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        x = torch.baddbmm(x, polynomial, x, beta=_LINEAR)
    return x


def _iterate_on_gram(x: Tensor) -> Tensor:
    """Give the same result with fewer multiplications, which needs 32 bits.

    An iteration's factor F turns G into `F G F`. G is smaller than X, so the loop updates only G, and X is multiplied
    by the factors last.
    """
    gram = x @ x.mT
    factors: list[Tensor] = []
    for _ in range(_N_ITERATIONS):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factor = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        factor.diagonal(dim1=1, dim2=2).add_(_LINEAR)
        factors.append(factor)

    product = factors.pop()
    for factor in reversed(factors):
        product = product @ factor
    orthogonal: Tensor = product @ x
    return orthogonal
