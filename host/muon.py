"""Muon for convolutions that a batch norm follows: momentum, made orthogonal before each step.

torch's own Muon takes only matrices and iterates in bfloat16, which most CPUs emulate very slowly.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


class Muon(torch.optim.Optimizer):
    """Keeps each filter at unit length on average, so that the rate is a relative one and needs no decay."""

    def __init__(self, weights: Iterable[Tensor], lr: float, momentum: float = 0.9) -> None:
        super().__init__(weights, {"lr": lr, "momentum": momentum})
        with torch.no_grad():
            for weight in self.param_groups[0]["params"]:
                _normalise(weight)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Take one step with Nesterov momentum."""
        for group in self.param_groups:
            for weight in group["params"]:
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                velocity.mul_(group["momentum"]).add_(weight.grad)
                direction = weight.grad.add(velocity, alpha=group["momentum"]).flatten(1)
                _normalise(weight.add_(_orthogonalise(direction).view(weight.shape), alpha=-group["lr"]))


def _normalise(weight: Tensor) -> None:
    weight.mul_(math.sqrt(len(weight)) / weight.norm())


def _orthogonalise(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T.contiguous()
    x, (a, b, c) = matrix / (matrix.norm() + 1e-12), _NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    result: Tensor = x
    return result
