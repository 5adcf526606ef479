"""Choose among the searches over layers, by what stands between the network and its target.

A network that exceeds its budget is pruned (`pruning/`). One whose target differs from the engine is corrected for that
target (`mismatch.py`). Any other only has its rounding tuned (`searches.py`).
"""

from __future__ import annotations

from dataclasses import dataclass

from spikerig.host.learning import mismatch
from spikerig.host.learning.budget import OPERATIONS, Budget
from spikerig.host.learning.layer_tuning import LayerTuner
from spikerig.host.learning.pruning.channels import ChannelPruner
from spikerig.host.learning.pruning.search import PruningSearch
from spikerig.host.learning.pruning.weights import WeightPruner
from spikerig.host.learning.runs import Run
from spikerig.host.learning.searches import Candidate, Deployer, LayerSearch, Optimiser, SearchResult
from spikerig.support import progress
from spikerig.support.arrays import Array

_CORRECTED = "Corrected from the target's recordings, with no evolution"


@dataclass(frozen=True)
class LayerSearches:
    """The searches over the layers of one network.

    Attributes:
        optimiser: The differential evolution to search with.
        run: The run that the network is from, if it is from one.
        tuner: Holds the network before rounding, and knows the width to round it to.
        samples: Training inputs, on which compensation is fitted.
        n_members: The size of the population.
        compensate: Whether weights may be fitted to make up for rounding, pruning and the target's errors.
    """

    optimiser: Optimiser
    run: Run | None
    tuner: LayerTuner
    samples: Array
    n_members: int
    compensate: bool

    def search(self, target_differs: bool) -> SearchResult:
        """Run the search that is needed. `target_differs` is whether the judge's target differs from the engine."""
        rounding = self._rounding(self.tuner)
        budget = self.optimiser.judge.budget
        if budget:
            _, start = rounding.start()
            unpruned = max(start, rounding.best_rounding(), key=lambda each: each.fitness.accuracy)
            if unpruned.fitness.excess:
                return self._prune(rounding, unpruned, budget)
        elif target_differs and self.compensate:
            return self._correct(rounding)
        return rounding.search(self.n_members, wide=target_differs)

    def _rounding(self, tuner: LayerTuner) -> LayerSearch:
        return LayerSearch(self.optimiser, self.run, tuner, self.compensate)

    def _prune(self, rounding: LayerSearch, unpruned: Candidate, budget: Budget) -> SearchResult:
        pruner_class = WeightPruner if budget.limits.keys() == {OPERATIONS} else ChannelPruner
        pruner = pruner_class(self.tuner, rounding.clips, self.samples, budget)
        deployer = Deployer(self.optimiser.judge, self.tuner, self.run if pruner.keeps_shape else None)
        search = PruningSearch(self.optimiser, pruner, deployer, self.samples, self.compensate)
        return search.search(self.n_members, unpruned)

    def _correct(self, uncorrected: LayerSearch) -> SearchResult:
        target = self.optimiser.judge.target
        start_name, start = uncorrected.start()
        if not mismatch.records_every_layer(start.net, self.samples, target):
            progress.say(f"{target.name} does not record every layer, so the search has only the output to go by.")
            return uncorrected.search(self.n_members, wide=True)

        corrections = mismatch.correct(self.tuner, self.samples, target)
        searches = [self._rounding(self.tuner.with_network(net)) for net in corrections]
        corrected, best = max(
            ((each.best_rounding(), each) for each in searches), key=lambda pair: pair[0].fitness.value
        )
        if corrected.fitness.value <= uncorrected.best_rounding().fitness.value:
            return uncorrected.search(self.n_members, wide=True)

        result = best.search(self.n_members)
        evolved = result.finalists[0]
        return SearchResult(
            start_name, start, {_CORRECTED: corrected}, [evolved, corrected], result.history, _CORRECTED
        )
