"""Search for how much each part of a network should be pruned, so that it meets a budget and loses the least.

The search starts from uniform pruning, which is also what it must beat. Probes give the first members, and differential
evolution then improves them on the validation split.
"""

from __future__ import annotations

import numpy as np

from spikerig.host.learning.budget import OverBudgetError, describe
from spikerig.host.learning.pruning.allocation import Allocator, Pruned
from spikerig.host.learning.pruning.base import Pruner
from spikerig.host.learning.pruning.probes import Prober
from spikerig.host.learning.searches import Candidate, Deployer, Optimiser, SearchResult, history, ranking
from spikerig.models.ir.network import Network
from spikerig.support.arrays import Array

_SPARED = -20.0  # a part with this number is pruned only when all the others have nothing left
_FIRST_SPREAD = 0.3  # the standard deviation of the first members around what the probes suggest

_UNPRUNED = "Not pruned, and over the limit"
_PROBED = "Pruning as the probes suggest, with no evolution"


class PruningSearch:
    """Starts from uniform pruning, and moves the pruning to the parts where it does the least harm.

    Args:
        optimiser: The differential evolution to search with.
        pruner: What prunes the network.
        deployer: What turns a pruned network into an integer one.
        samples: Training inputs, on which the parts are probed.
        compensate: Whether the weights that are left make up for those that are removed.
    """

    def __init__(
        self, optimiser: Optimiser, pruner: Pruner, deployer: Deployer, samples: Array, compensate: bool
    ) -> None:
        self._optimiser = optimiser
        self._pruner = pruner
        self._deployer = deployer
        self._samples = samples
        self._compensate = compensate
        self._allocator = Allocator(pruner, deployer.network, compensate)

    def search(self, n_members: int, unpruned: Candidate) -> SearchResult:
        """Search with `n_members` members. `unpruned` is the most accurate network that ignores the budget.

        Raises:
            OverBudgetError: No pruning meets the budget.
        """
        self._check_within_reach(unpruned.net)
        baselines = self._baselines()
        start_name = max(baselines, key=lambda name: baselines[name].fitness.rank_as_baseline())
        start = baselines.pop(start_name)

        rough, refined = self._probe(unpruned.net)
        scatter = self._optimiser.rng.normal(0, _FIRST_SPREAD, (n_members - 2, len(refined)))
        members = [rough, refined, *(refined + scatter)]
        generations = self._optimiser.evolve(members, lambda member: self._allocator.meet_budget(member).net)
        fittest = members[ranking(generations[-1].fitnesses)[0]]

        evolved = self._candidate(self._allocator.meet_budget(fittest))
        probed = self._candidate(self._allocator.meet_budget(refined))
        rivals = {_UNPRUNED: unpruned, **baselines, _PROBED: probed}
        return SearchResult(start_name, start, rivals, [evolved, probed], history(generations), start_name)

    def _check_within_reach(self, unpruned: Network) -> None:
        uniform = self._allocator.uniform
        if uniform.load > 1:
            budget = self._pruner.budget
            raise OverBudgetError(
                f"The limit of {describe(budget.limits)} cannot be met. The network takes "
                f"{describe(budget.costs(unpruned))}, and still {describe(budget.costs(uniform.net))} "
                "when all that can be pruned is gone."
            )

    def _baselines(self) -> dict[str, Candidate]:
        """Return the ways to meet the budget with no search, by their names in a report."""
        how = "with compensation" if self._compensate else "without compensation"
        baselines = {f"Uniform pruning, {how}": self._allocator.uniform}

        is_outer = np.isin(self._pruner.parts, self._pruner.outer_parts)
        if is_outer.any() and not is_outer.all():
            sparing = np.where(is_outer, _SPARED, 0)
            baselines[f"Uniform pruning of the inner layers, {how}"] = self._allocator.meet_budget(sparing)
        if self._compensate:
            plain = Allocator(self._pruner, self._deployer.network, compensate=False)
            baselines["Uniform pruning, without compensation"] = plain.uniform
        return {name: self._candidate(pruned) for name, pruned in baselines.items()}

    def _probe(self, unpruned: Network) -> tuple[Array, Array]:
        """Return the members that a first and a second round of probes suggest."""
        prober = Prober(self._allocator, unpruned, self._samples)
        rough = prober.suggest_move(self._allocator.uniform)
        second_move = prober.suggest_move(self._allocator.meet_budget(rough))
        return rough, rough + second_move / 2  # by half, since probes are noisy

    def _candidate(self, pruned: Pruned) -> Candidate:
        return self._deployer.candidate(pruned.tuned)
