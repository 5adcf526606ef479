"""A network's projections in torch, as differentiable functions of their weights.

Activity is flat here: its last axis numbers a population's neurons in C order, whatever their shape.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.projections import Conv, Dense, OneToOne, Projection, Sparse
from spikerig.models.kernels.sequences import passes
from spikerig.models.neurons import Population
from spikerig.support.arrays import Array, Shape

KINDS = frozenset({Dense, OneToOne, Sparse, Delayed, Conv})

# Sparse weights are laid out as matrices, which is much faster, unless that takes more entries than both of these.
_MOST_MATRIX_ENTRIES = 2**24
_MOST_ENTRIES_PER_SYNAPSE = 16


class Path(NamedTuple):
    """The synapses of a projection that share one `delay`. `apply` turns what `source` emits into a drive."""

    source: str
    delay: int
    apply: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Synapses:
    """A `projection` from `source` to `target`, with a `weight` that takes the place of its weights and exponent."""

    projection: Projection
    source: Population
    target: Population
    weight: Tensor

    def paths(self) -> list[Path]:
        """Return a path for each of the delays."""
        projection = self.projection
        if isinstance(projection, Sparse):
            return self._sparse_paths(projection)
        apply: Callable[[Tensor], Tensor]
        if isinstance(projection, Conv):
            apply = partial(_convolve, projection, self.source.shape, self.weight)
        elif isinstance(projection, OneToOne):
            apply = self._for_each_neuron().mul
        else:
            apply = partial(_multiply, self.weight)
        return [Path(projection.source, projection.delay, apply)]

    def matrix(self) -> Tensor | None:
        """Return the weights as (targets, sources), whatever their delays. A convolution is not laid out so."""
        projection = self.projection
        if isinstance(projection, Sparse):
            return self._as_matrix(projection.pre, projection.post, self.weight)
        if isinstance(projection, OneToOne):
            return self._for_each_neuron().diag()
        return None if isinstance(projection, Conv) else self.weight

    def senders(self) -> tuple[Array, Array]:
        """Return source neurons and delays, side by side, such that each pair that occurs is among them."""
        projection = self.projection
        if isinstance(projection, Sparse):
            return projection.pre, _delays(projection)
        return np.arange(self.source.size), np.full(self.source.size, projection.delay)

    def _for_each_neuron(self) -> Tensor:
        return self.weight.expand(self.target.shape).flatten()

    def _sparse_paths(self, projection: Sparse) -> list[Path]:
        delays = _delays(projection)
        distinct_delays = np.unique(delays).tolist()
        n_entries = len(distinct_delays) * self.source.size * self.target.size
        uses_matrices = n_entries <= max(_MOST_MATRIX_ENTRIES, _MOST_ENTRIES_PER_SYNAPSE * len(delays))

        paths = []
        for delay in distinct_delays:
            chosen = np.flatnonzero(delays == delay)
            pre = projection.pre[chosen]
            post = projection.post[chosen]
            weight = self.weight[chosen]
            if uses_matrices:
                apply = partial(_multiply, self._as_matrix(pre, post, weight))
            else:
                apply = partial(_sum_by_target, self.target.size, self._indices(pre), self._indices(post), weight)
            paths.append(Path(projection.source, delay, apply))
        return paths

    def _as_matrix(self, pre: Array, post: Array, weight: Tensor) -> Tensor:
        zeros = weight.new_zeros(self.target.size, self.source.size)
        return zeros.index_put((self._indices(post), self._indices(pre)), weight)

    def _indices(self, neurons: Array) -> Tensor:
        return torch.tensor(neurons, dtype=torch.long, device=self.weight.device)


def _delays(projection: Sparse) -> Array:
    """Return the number of steps that each synapse takes."""
    further = projection.delays if isinstance(projection, Delayed) else np.zeros(len(projection.pre), int)
    return np.asarray(projection.delay + further)


def _multiply(matrix: Tensor, x: Tensor) -> Tensor:
    """The compiled product copies its matrix, which pays for a whole sequence and not for one step."""
    return passes.project(x, matrix) if x.ndim == 3 else x @ matrix.T


def _convolve(conv: Conv, source_shape: Shape, kernels: Tensor, x: Tensor) -> Tensor:
    pictures = x.reshape(-1, *source_shape)
    sums = nn.functional.conv2d(pictures, kernels, None, conv.stride, conv.padding, conv.dilation, conv.groups)
    return sums.reshape(*x.shape[:-1], -1)


def _sum_by_target(n_targets: int, pre: Tensor, post: Tensor, weight: Tensor, x: Tensor) -> Tensor:
    return x.new_zeros(*x.shape[:-1], n_targets).index_add(-1, post, x[..., pre] * weight)
