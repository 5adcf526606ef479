"""A network's projections in torch, as differentiable functions of their weights.

Activity is flat here: its last axis numbers a population's neurons in C order, whatever their shape.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Conv, Dense, OneToOne, Projection, Sparse
from spikerig.models.kernels.sequences import passes
from spikerig.support.arrays import Array, Shape

KINDS = frozenset({Dense, OneToOne, Sparse, Delayed, Conv})

# Sparse weights are laid out as matrices, which is much faster, unless that takes more entries than both of these.
_MOST_MATRIX_ENTRIES = 2**24
_MOST_ENTRIES_PER_SYNAPSE = 16


class Path(NamedTuple):
    """The synapses of a projection that share one delay.

    Attributes:
        source: The name of the population that sends.
        delay: The number of steps that delivery takes.
        apply: Turns what the source emits into the target's drive.
        matrix: Returns the weights as (targets, sources). A convolution has none.
        senders: A mask of the source's neurons that have a synapse here. None stands for all of them.
    """

    source: str
    delay: int
    apply: Callable[[Tensor], Tensor]
    matrix: Callable[[], Tensor] | None
    senders: Array | None = None


def paths_of(net: Network, projection: Projection, weight: Tensor) -> list[Path]:
    """Return the paths of a projection of `net`. `weight` takes the place of its weights and their exponent."""
    source = projection.source
    if isinstance(projection, Sparse):
        return _sparse_paths(net, projection, weight)
    if isinstance(projection, Conv):
        return [Path(source, projection.delay, partial(_convolve, projection, net[source].shape, weight), None)]
    if isinstance(projection, OneToOne):
        flat = weight.expand(net[projection.target].shape).flatten()
        return [Path(source, projection.delay, flat.mul, flat.diag)]
    return [Path(source, projection.delay, partial(_multiply, weight), lambda: weight)]


def _multiply(matrix: Tensor, x: Tensor) -> Tensor:
    """The compiled product copies its matrix, which pays for a whole sequence and not for one step."""
    return passes.project(x, matrix) if x.ndim == 3 else x @ matrix.T


def _convolve(conv: Conv, source_shape: Shape, kernels: Tensor, x: Tensor) -> Tensor:
    pictures = x.reshape(-1, *source_shape)
    sums = nn.functional.conv2d(pictures, kernels, None, conv.stride, conv.padding, conv.dilation, conv.groups)
    return sums.reshape(*x.shape[:-1], -1)


def _sparse_paths(net: Network, projection: Sparse, weight: Tensor) -> list[Path]:
    shape = (net[projection.target].size, net[projection.source].size)
    extra_delays = projection.delays if isinstance(projection, Delayed) else np.zeros(len(weight), int)
    distinct_delays = np.unique(extra_delays).tolist()
    n_entries = len(distinct_delays) * shape[0] * shape[1]
    uses_matrices = n_entries <= max(_MOST_MATRIX_ENTRIES, _MOST_ENTRIES_PER_SYNAPSE * len(weight))

    paths = []
    for extra_delay in distinct_delays:
        chosen = np.flatnonzero(extra_delays == extra_delay)
        pre = torch.tensor(projection.pre[chosen], dtype=torch.long, device=weight.device)
        post = torch.tensor(projection.post[chosen], dtype=torch.long, device=weight.device)
        own_weights = weight[chosen]
        matrix = partial(_as_matrix, shape, pre, post, own_weights)
        if uses_matrices:
            apply = partial(_multiply, matrix())
        else:
            apply = partial(_sum_by_target, shape[0], pre, post, own_weights)
        senders = np.bincount(projection.pre[chosen], minlength=shape[1]) > 0
        paths.append(Path(projection.source, projection.delay + extra_delay, apply, matrix, senders))
    return paths


def _as_matrix(shape: tuple[int, int], pre: Tensor, post: Tensor, weight: Tensor) -> Tensor:
    return weight.new_zeros(shape).index_put((post, pre), weight)


def _sum_by_target(n_targets: int, pre: Tensor, post: Tensor, weight: Tensor, x: Tensor) -> Tensor:
    return x.new_zeros(*x.shape[:-1], n_targets).index_add(-1, post, x[..., pre] * weight)
