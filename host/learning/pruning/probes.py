"""Find out where pruning is cheap, so that the search does not have to start blind.

A *probe* prunes one part a little further. Its *harm* is the rise in the outputs' squared distance from those of the
unpruned network. That needs no labels, and is far less noisy than the loss. A part's *price* is its harm divided by
the load that the probe saves. The pruning is shared out well when all parts have the same price.
"""

from __future__ import annotations

import numpy as np

from spikerig.host.data.answers import run_samples
from spikerig.host.learning.pruning.allocation import Allocator, Pruned
from spikerig.host.learning.pruning.base import LOG_ODDS
from spikerig.models.ir.network import Network
from spikerig.support import progress
from spikerig.support.arrays import Array

_PROBE_LEVELS = 4  # how much further a probe prunes its part
_LARGEST_MOVE = 1.5  # of one of a member's numbers
_NOISE_FLOOR = 0.02  # the least that a harm or a saving counts for, as a share of the mean over the parts


class Prober:
    """Probes the networks of `allocator`, by comparing their outputs on `samples` with those of `unpruned`."""

    def __init__(self, allocator: Allocator, unpruned: Network, samples: Array) -> None:
        self._allocator = allocator
        self._samples = samples
        self._wanted = self._outputs(unpruned)

    def suggest_move(self, pruned: Pruned) -> Array:
        """Return what to add to the member that gave `pruned`, so that the cheap parts are pruned more.

        A part's price grows about as the odds of its share do, so the move is the logarithm of a ratio of prices.
        """
        pruner = self._allocator.pruner
        distance_before = self._distance(pruned.net)
        load_before = pruner.estimate_load(pruned.levels)
        harms = []
        savings = []
        for part in progress.track(pruner.parts, "Probing"):
            further = min(pruned.levels[part] + _PROBE_LEVELS, len(LOG_ODDS))
            levels = {**pruned.levels, part: further}
            harms.append(self._distance(self._allocator.network_at(levels)) - distance_before)
            savings.append(load_before - pruner.estimate_load(levels))

        log_prices = np.log(_above_noise(harms) / _above_noise(savings))
        usual_log_price = np.average(log_prices, weights=_above_noise(savings))
        return np.asarray(np.clip(usual_log_price - log_prices, -_LARGEST_MOVE, _LARGEST_MOVE))

    def _distance(self, net: Network) -> float:
        return float(np.mean((self._outputs(net) - self._wanted) ** 2))

    def _outputs(self, net: Network) -> Array:
        return np.asarray(run_samples(net, self._samples, lengths=None))


def _above_noise(changes: list[float]) -> Array:
    """Return changes that should be positive. One that is lost in noise counts as a small one."""
    floor = _NOISE_FLOOR * np.abs(changes).mean()
    return np.asarray(np.maximum(changes, floor or 1))
