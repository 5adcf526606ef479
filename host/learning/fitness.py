"""A network's fitness on the validation split, measured on any backend, and saved so that a search can resume."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from spikerig.host.data.datasets import Split
from spikerig.host.learning.budget import OPERATIONS, Budget
from spikerig.host.learning.journal import Journal
from spikerig.host.learning.scoring import score
from spikerig.models.ir.network import Network
from spikerig.sim.backend import Backend

_BUDGET_PENALTY = 1000.0  # more than any loss, so that a network over its budget ranks below all that are within it
_TIE_BREAK = 1e-7  # the weight of the loss beside the accuracy: too little to outweigh one sample


class Fitness(NamedTuple):
    """How good a network is.

    Attributes:
        value: What the search maximises.
        accuracy: The share of the validation samples that the network gets right.
        loss: Its cross-entropy on them.
        operations: The synaptic operations of one inference, or 0 if there is no limit on them.
        excess: How far the network exceeds the budget: 0.25 is a quarter over it, and 0 is within it.
    """

    value: float
    accuracy: float
    loss: float
    operations: float
    excess: float

    def __float__(self) -> float:
        return self.value

    def rank_as_baseline(self) -> tuple[bool, float, float]:
        """Order baselines by accuracy, so that the result is compared with the strongest that is within the budget."""
        return self.excess == 0, self.accuracy, self.value

    def is_no_worse_than(self, other: Fitness) -> bool:
        """Compare by accuracy, except that a network within the budget always beats one that exceeds it."""
        is_within_budget = self.excess == 0
        if is_within_budget != (other.excess == 0):
            return is_within_budget
        return self.accuracy >= other.accuracy


@dataclass
class Judge:
    """Measures the fitness of one network after another.

    A search is repeatable: given the same fitnesses, it asks about the same networks in the same order. So the list
    of fitnesses is all that is saved. A resumed search starts from the beginning, and that list is replayed to it.

    Attributes:
        validation: The samples to score on.
        target: The backend that runs them.
        by_accuracy: Whether to rank by accuracy, and not by loss.
        budget: The most that a network may cost, if there is a limit.
        journal: Where the fitnesses are saved.
    """

    validation: Split
    target: Backend
    by_accuracy: bool
    budget: Budget | None
    journal: Journal

    def __post_init__(self) -> None:
        saved_rows = json.loads(self.journal.saved or b"[]")
        self._fitnesses = [Fitness(*row) for row in saved_rows]
        self._n_judged = 0
        self._by_digest: dict[str, Fitness] = {}

    @property
    def is_replaying(self) -> bool:
        """Whether the next fitness is one that an earlier attempt has saved."""
        return self._n_judged < len(self._fitnesses)

    def __call__(self, build: Callable[[], Network]) -> Fitness:
        """Return the fitness of the next network. `build` makes it, and is not called while replaying."""
        if not self.is_replaying:
            net = build()
            if net.digest not in self._by_digest:  # a small mutation often rounds to its parent's network
                self._by_digest[net.digest] = self._measure(net)
            self._fitnesses.append(self._by_digest[net.digest])
            if self.journal.is_due:
                self.save()
        fitness = self._fitnesses[self._n_judged]
        self._n_judged += 1
        return fitness

    def save(self) -> None:
        """Write the fitnesses so far to the journal."""
        self.journal.save(json.dumps(self._fitnesses).encode())

    def _measure(self, net: Network) -> Fitness:
        measured = score(net, self.validation, self.target)
        accuracy = measured.accuracy
        loss = measured.loss
        value = accuracy - loss * _TIE_BREAK if self.by_accuracy else -loss
        if not self.budget:
            return Fitness(value, accuracy, loss, operations=0.0, excess=0.0)

        costs = self.budget.costs(net)
        excess = max(self.budget.load(costs) - 1, 0)
        if excess:
            value -= _BUDGET_PENALTY * (1 + excess)
        return Fitness(value, accuracy, loss, costs.get(OPERATIONS, 0.0), excess)
