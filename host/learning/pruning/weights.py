"""Save synaptic operations by setting single weights to zero.

A part is a layer, and its level is the share of its operations that it gives up. A weight's *cost* is the number of
operations that it takes, so a weight from a busy neuron must do more to earn its place.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np
from scipy import linalg

from spikerig.host.learning.budget import OPERATIONS
from spikerig.host.learning.layer_tuning import effective_weight
from spikerig.host.learning.pruning.base import SHARES, Levels, Pruner
from spikerig.models.ir.projections import OneToOne, Projection
from spikerig.models.quantization.compensation import input_rows
from spikerig.support.arrays import Array
from spikerig.targets.lava.energy import operations_through

_MOST_WEIGHTS_RANKED = 2**14  # the threshold between kept and removed weights is estimated from so many
_LEAST_COST = 1e-3  # as a share of the mean, so that a weight from a silent neuron has a cost too
_PULLS = (0.3, 1.5)  # how strongly the free weights are pulled to the sparse ones, in each stage
_SWEEPS = 12  # in each stage


class WeightPruner(Pruner):
    """Prunes single weights. The network keeps its shape."""

    @property
    def parts(self) -> list[str]:
        return self._tuner.layers

    @property
    def outer_parts(self) -> list[str]:
        first = {projection.target for projection in self.net.projections if projection.source in self.net.inputs}
        return [name for name in self.parts if name in first or name == self.net.output]

    def estimate_load(self, levels: Levels) -> float:
        operations = 0.0
        for projection, unpruned in self._operations.items():
            operations += unpruned * (1 - SHARES[self._level_of(projection, levels)])
        return operations / self.budget.limits[OPERATIONS]

    def _level_of(self, projection: Projection, levels: Levels) -> int:
        return 0 if isinstance(projection, OneToOne) else levels.get(projection.target, 0)

    def _pruned_weight(self, projection: Projection, level: int, compensate: bool) -> Array:
        weight = effective_weight(projection)
        share = SHARES[level]
        if projection not in self._correlations:
            return _Budgeted(weight, costs=np.ones(weight.shape)).keep(weight, np.abs(weight), share)

        rows = weight.reshape(len(weight), -1)
        input_costs = input_rows(projection, self._messages[projection.source][None, None]).mean(axis=0)
        input_costs += _LEAST_COST * (input_costs.mean() or 1)
        if compensate:
            pruned = self._solvers[projection].prune(rows, input_costs, share)
        else:
            pruned = _Budgeted(rows, input_costs).keep(rows, np.abs(rows), share)
        return pruned.reshape(weight.shape)

    @cached_property
    def _solvers(self) -> dict[Projection, SparseFit]:
        return {projection: SparseFit(each.covariance) for projection, each in self._correlations.items()}

    @cached_property
    def _operations(self) -> dict[Projection, float]:
        """The operations of each projection before pruning, as if it had no delay."""
        return {
            projection: operations_through(self.net, projection, self._messages[projection.source])
            for projection in self.net.projections
        }


class SparseFit:
    """Finds sparse weights that give nearly the drive of dense ones, for inputs that have this `covariance`.

    The method is ADMM, the alternating direction method of multipliers. Each sweep fits free weights to the drive,
    while it pulls them towards the sparse ones. The free weights that do most for their cost then become the sparse
    ones. The share that is removed grows over the first stage, so that the others have time to take over.
    """

    def __init__(self, covariance: Array) -> None:
        # Inputs are scaled to a variance of 1, so a weight's square is the variance of the drive that it gives.
        self._spreads = np.sqrt(covariance.diagonal())
        correlation = covariance / np.outer(self._spreads, self._spreads)
        identity = np.eye(len(correlation))
        self._inverses = [linalg.inv((correlation + pull * identity).astype(np.float32)) for pull in _PULLS]

    def prune(self, rows: Array, input_costs: Array, share: float) -> Array:
        """Return weights of (neurons, inputs) that cost `share` less than `rows`. A weight of zero stays zero."""
        budgeted = _Budgeted(rows, input_costs)
        dense = (rows * self._spreads).astype(np.float32)
        worth = (rows != 0) / np.sqrt(input_costs, dtype=np.float32)
        sparse = dense
        multipliers = np.zeros_like(dense)
        for stage, (pull, inverse) in enumerate(zip(_PULLS, self._inverses, strict=True)):
            for sweep in range(1, _SWEEPS + 1):
                free = dense + (pull * (sparse - dense) - multipliers) @ inverse
                proposed = free + multipliers / pull
                progress = 1 if stage else 1 - (1 - sweep / _SWEEPS) ** 3
                sparse = budgeted.keep(proposed, np.abs(proposed) * worth, share * progress)
                multipliers += pull * (free - sparse)
        return np.asarray(sparse / self._spreads)


class _Budgeted:
    """Chooses among the weights in `original`. `costs` broadcasts to them, and a weight of zero costs nothing."""

    def __init__(self, original: Array, costs: Array) -> None:
        present = np.flatnonzero(original)
        self._ranked = np.random.default_rng(0).permutation(present)[:_MOST_WEIGHTS_RANKED]
        self._costs = np.broadcast_to(costs, original.shape).flat[self._ranked]

    def keep(self, weight: Array, scores: Array, share: float) -> Array:
        """Return `weight` without the lowest `scores`, which hold about `share` of the cost. The best always stays."""
        if not self._ranked.size:
            return weight
        threshold = np.quantile(scores.flat[self._ranked], share, weights=self._costs, method="inverted_cdf")
        return np.asarray(weight * ((scores >= threshold) & (scores > 0)))
