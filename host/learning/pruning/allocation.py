"""Turn a member of the search into a network that just meets the budget.

A *member* has one number for each part: how much more it is pruned than the others, in log-odds. A *cut* takes one part
to its next level. A member puts all the cuts in order, and only as many are made as the budget needs. So no trial is
wasted on a network that is too costly, and a member of zeros prunes uniformly.

A network's *load* is the share of the budget that it takes. The pruner can estimate it quickly, but only a measurement
counts, since pruning one layer changes how much the next ones fire.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from spikerig.host.learning.layer_tuning import Tuned
from spikerig.host.learning.pruning.base import LOG_ODDS, Levels, Pruner
from spikerig.models.ir.network import Network
from spikerig.support.arrays import Array

_NEAR_ENOUGH = 0.99  # a load from here to 1 wastes too little to be worth another try
_MOST_ESTIMATES = 4  # for one member, each of which is corrected by the measurement before it


class Pruned(NamedTuple):
    """The network at some `levels`, as floats and as integers, with its measured `load`."""

    levels: Levels
    tuned: Tuned
    net: Network
    load: float


class _Cuts:
    """All the cuts that can be made in the `parts`, in the order that `member` gives them."""

    def __init__(self, parts: Sequence[str], member: Array) -> None:
        self._parts = parts
        lateness = LOG_ODDS[:, None] - member  # as (levels, parts)
        _, part_of_cut = np.indices(lateness.shape)
        self._part_of_cut = part_of_cut.ravel()[np.argsort(lateness.ravel(), kind="stable")]

    def __len__(self) -> int:
        return len(self._part_of_cut)

    def levels_after(self, n_cuts: int) -> Levels:
        """Return the parts' levels once the first `n_cuts` are made."""
        levels = np.bincount(self._part_of_cut[:n_cuts], minlength=len(self._parts))
        return dict(zip(self._parts, levels.tolist(), strict=True))


class Allocator:
    """Shares out the pruning that a budget needs.

    Args:
        pruner: What prunes the network.
        deploy: Turns a pruned network into the integer one that would be saved.
        compensate: Whether the weights that are left make up for those that are removed.

    Attributes:
        uniform: The network that is pruned alike in all parts.
    """

    def __init__(self, pruner: Pruner, deploy: Callable[[Tuned], Network], compensate: bool) -> None:
        self.pruner = pruner
        self._deploy = deploy
        self._compensate = compensate
        # The uniform network shows how far the estimates are off, which saves tries for every later member.
        self._usual_correction = 1.0
        self.uniform = self.meet_budget(np.zeros(len(pruner.parts)))
        self._usual_correction = self._correction(self.uniform)

    def meet_budget(self, member: Array) -> Pruned:
        """Prune as little as meets the budget, in the order that `member` gives. If nothing does, prune all."""
        cuts = _Cuts(self.pruner.parts, member)
        tried: dict[int, Pruned] = {}  # by the number of cuts

        n_cuts = self._estimate_cuts(cuts, self._usual_correction)
        while n_cuts not in tried and len(tried) < _MOST_ESTIMATES:
            pruned = self._measure(cuts.levels_after(n_cuts))
            if _NEAR_ENOUGH <= pruned.load <= 1:
                return pruned
            tried[n_cuts] = pruned
            n_cuts = self._estimate_cuts(cuts, self._correction(pruned))

        within_budget = [n_cuts for n_cuts, pruned in tried.items() if pruned.load <= 1]
        if within_budget:
            return tried[min(within_budget)]

        # Every estimate fell short, so cut further in ever longer strides.
        n_cuts = max(tried)
        pruned = tried[n_cuts]
        stride = 1
        while pruned.load > 1 and n_cuts < len(cuts):
            n_cuts = min(n_cuts + stride, len(cuts))
            pruned = self._measure(cuts.levels_after(n_cuts))
            stride *= 2
        return pruned

    def network_at(self, levels: Levels) -> Network:
        """Return the integer network at these `levels`, whether or not it meets the budget."""
        return self._deploy(self.pruner.prune(levels, self._compensate))

    def _measure(self, levels: Levels) -> Pruned:
        tuned = self.pruner.prune(levels, self._compensate)
        net = self._deploy(tuned)
        budget = self.pruner.budget
        return Pruned(levels, tuned, net, budget.load(budget.costs(net)))

    def _estimate_cuts(self, cuts: _Cuts, correction: float) -> int:
        """Return the fewest cuts after which the estimated load, times `correction`, is at most 1."""

        def is_enough(n_cuts: int) -> bool:
            return self.pruner.estimate_load(cuts.levels_after(n_cuts)) * correction <= 1

        return bisect_left(range(len(cuts)), True, key=is_enough)

    def _correction(self, pruned: Pruned) -> float:
        """Return the measured load as a multiple of the estimated one."""
        estimate = self.pruner.estimate_load(pruned.levels)
        return pruned.load / estimate if estimate else 1.0
