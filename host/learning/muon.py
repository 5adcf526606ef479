"""Muon for convolutions that a batch norm follows: momentum, made orthogonal before each step.

torch's own Muon takes only matrices and iterates in bfloat16, which most CPUs emulate very slowly.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


class Muon(torch.optim.Optimizer):
    """Keeps each filter at unit length on average, so that the rate is a relative one and needs no decay."""

    def __init__(self, weights: Iterable[Tensor], lr: float, momentum: float = 0.9) -> None:
        super().__init__(sorted(weights, key=Tensor.size), {"lr": lr, "momentum": momentum})
        with torch.no_grad():
            for weight in self.param_groups[0]["params"]:
                _normalise(weight)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Take one step with Nesterov momentum. Layers of one shape go together, for fewer and larger products."""
        (group,) = self.param_groups
        for _, alike in itertools.groupby(group["params"], Tensor.size):
            weights = list(alike)
            gradients = torch.stack([weight.grad.permute(0, 2, 3, 1).flatten(1) for weight in weights])
            velocity = self.state[weights[0]].setdefault("velocity", torch.zeros_like(gradients))
            torch.add(gradients, velocity, alpha=group["momentum"], out=velocity)
            directions = _orthogonalise(gradients.add_(velocity, alpha=group["momentum"]))
            for weight, direction in zip(weights, directions, strict=True):
                by_pixel = weight.permute(0, 2, 3, 1)
                _normalise(by_pixel.add_(direction.reshape(by_pixel.shape), alpha=-group["lr"]))


def _normalise(weight: Tensor) -> None:
    weight.mul_(math.sqrt(len(weight)) / weight.norm())


def _orthogonalise(x: Tensor) -> Tensor:
    """Take five Newton-Schulz steps. They work on the small Gram matrix, and touch the wide one only twice."""
    if x.shape[1] > x.shape[2]:
        return _orthogonalise(x.mT).mT
    x, (a, b, c) = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12), _NEWTON_SCHULZ
    gram, steps = x @ x.mT, []
    for i in range(5):
        steps.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        steps[-1].diagonal(dim1=1, dim2=2).add_(a)
        gram = steps[-1] @ gram @ steps[-1] if i < 4 else gram
    return steps[4] @ steps[3] @ steps[2] @ steps[1] @ steps[0] @ x
