"""Evolve a network for its target: load the data, run a search, choose the result, and save it as a run.

A *run* is the folder that `train` or `evolve` leaves, and the *target* is the backend that scores the networks. There
are two kinds of search by differential evolution. "weights" crosses a trained run's checkpoints. "layers" has a few
numbers for each layer, which say how it is rounded or, under a *budget*, how much it is pruned.

Every choice is made on the validation split. The test split is scored last, only to report on.
`searches.py` and `layer_searches.py` have the searches, and `docs/evolution.md` is the manual.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from spikerig.host.data import provenance
from spikerig.host.data.datasets import Dataset, Split, absolute_name, with_labels_of
from spikerig.host.data.groups import Grouping
from spikerig.host.data.sequences import load_for
from spikerig.host.data.splits import NO_LABEL
from spikerig.host.learning import cade, cluster
from spikerig.host.learning.budget import (
    CORES,
    FLASH,
    N_SAMPLES_COUNTED,
    OPERATIONS,
    UNITS,
    Budget,
    Costs,
    OverBudgetError,
    describe,
)
from spikerig.host.learning.fitness import Fitness, Judge
from spikerig.host.learning.journal import Journal, claimed
from spikerig.host.learning.layer_searches import LayerSearches
from spikerig.host.learning.layer_tuning import MOST_CALIBRATION_SAMPLES, LayerTuner
from spikerig.host.learning.mismatch import differs_from_engine
from spikerig.host.learning.runs import MEASURES, Run, RunInfo
from spikerig.host.learning.scoring import Score, check_data_units, fastest_target, measure_name, score
from spikerig.host.learning.searches import Candidate, Optimiser, SearchResult, search_weights
from spikerig.host.learning.statistics import Difference
from spikerig.models.ir.network import Network
from spikerig.models.quantization import quantize_uniformly
from spikerig.sim.backend import Backend, find_backend
from spikerig.support.arrays import Array, as_count
from spikerig.support.errors import InputError, check_choice

SEARCHES = ("weights", "layers")
_MOST_BITS = 8
_COARSE_BITS = 5  # at so few bits, how the layers are rounded matters more than the weights themselves
_MOST_MEMBERS = 1000
_MOST_CALIBRATION_VALUES = 2**28
_FEWEST_CALIBRATION_SAMPLES = 16
_LEAST_LEAD_KEPT = 0.5  # of the lead over guessing: a network that meets its budget with less is refused


@dataclass(frozen=True)
class Plan:
    """What to search, and what to judge by.

    Attributes:
        bits: The width of the weights. By default it is the source run's, or 8 for a network that is not a run.
        search: "weights" or "layers". The default is "layers", except for a trained run that keeps its width of 6 to 8
            bits, or a fine-tuned network that keeps any width, if it has no limit and its target is exact.
        members: The population's size in a search over layers. A search over weights has a member per checkpoint.
        compensate: Whether, in a search over layers, correlated weights and the bias may make up for what rounding,
            pruning or the target has changed.
        fitness: What ranks the networks: their validation "loss" or "accuracy".
        samples: How many validation samples the search is scored on. By default, it is all of them.
        max_operations: A limit on the synaptic operations of one inference.
        max_flash: A limit on the bytes of flash that a board needs, with its firmware.
        max_cores: A limit on the cores of Loihi 2.
        target: The backend on which fitness is measured.
        seed: Fixes the search's random draws, and the validation split of a network that is not a run.
    """

    bits: int | None = None
    search: str | None = None
    members: int = 8
    compensate: bool = True
    fitness: str = "loss"
    samples: int | None = None
    max_operations: float | None = None
    target: str = "engine"
    seed: int = 0
    max_flash: int | None = None
    max_cores: int | None = None

    def __post_init__(self) -> None:
        if self.bits is not None:
            as_count(self.bits, "bits", least=2, most=_MOST_BITS)
        as_count(
            self.members, "The number of members, of which evolution needs four,", cade.FEWEST_MEMBERS, _MOST_MEMBERS
        )
        if self.samples is not None:
            as_count(self.samples, "samples", least=1)
        as_count(self.seed, "seed")
        if self.search:
            check_choice("search", self.search, SEARCHES)
        check_choice("fitness", self.fitness, ("loss", "accuracy"))
        for key, limit in self.limits.items():
            if not limit > 0:  # written so, it refuses NaN too
                raise InputError(f"The budget of {UNITS[key]} must be positive.")

    @property
    def limits(self) -> Costs:
        """The limits that are set."""
        limits = {OPERATIONS: self.max_operations, FLASH: self.max_flash, CORES: self.max_cores}
        return {key: limit for key, limit in limits.items() if limit is not None}


class Rival(NamedTuple):
    """A network that the result is compared with. `gain` is the result's test accuracy minus this network's."""

    name: str
    validation_accuracy: float
    test_accuracy: float
    gain: Difference


class Outcome(NamedTuple):
    """What `evolve` returns.

    Attributes:
        run: The new run.
        rivals: What the new network is compared with. The first is the network that the search began with.
        fitness: The fitness of the new network.
        is_unchanged: Whether nothing better was found, so that the new network is the one that the search began with.
        baseline: The rival that the search itself had to beat. Its `gain` leaves out that of rounding or pruning.
        costs: What the new network takes of each thing that has a limit.
        engine_accuracy: If the target differs from the engine, the test accuracy that the first rival has on the
            engine. Every other accuracy is then the target's.
    """

    run: Run
    rivals: Sequence[Rival]
    fitness: Fitness
    is_unchanged: bool
    baseline: Rival
    costs: Costs
    engine_accuracy: float | None


def evolve(
    source: Run | Network,
    out: Path,
    settings: cade.Settings,
    plan: Plan,
    data: str | None = None,
    overwrite: bool = False,
    on_read: Callable[[Dataset, Network], None] | None = None,
    backend: Backend | None = None,
    grouping: Grouping | None = None,
) -> Outcome:
    """Evolve a network, and save the result as a run.

    Args:
        source: A finished run, or a float network.
        out: The new run's folder. An unfinished run there is resumed.
        settings: The optimiser's settings.
        plan: What to search, and what to judge by.
        data: The data set. If `source` is a run, this is needed only if the run's data has moved.
        overwrite: Whether a finished run in `out` may be replaced.
        on_read: Is called with the data and the float network, before the search begins.
        backend: A configured backend, to use in place of the default one for `plan.target`. Only that name is saved.
        grouping: How to find the groups that no split may divide. A run knows its own.

    Raises:
        OverBudgetError: A limit cannot be met, or only by a network that has lost most of what it knew.

    Example:
        >>> outcome = evolve(Run.open("runs/a"), Path("runs/b"), cade.Settings(generations=10), Plan(bits=4))
        >>> net = outcome.run.network()
    """
    parent = source if isinstance(source, Run) else None
    floats = source.float_network() if isinstance(source, Run) else source
    n_checkpoints = None
    if parent and parent.has_model:
        n_checkpoints = max(len(parent.checkpoints()), 1)

    with claimed(out, overwrite, n_checkpoints):
        info, dataset = _load_source(parent, floats, data, grouping, plan.seed)
        fingerprints = provenance.learned_from([dataset], parent)
        bits = plan.bits or info.bits
        input_bits = parent.input_bits(floats) if parent else None
        if on_read:
            on_read(dataset, floats)
        learning_indices, validation = dataset.hold_out(info.seed)
        samples = _calibration_samples(dataset.train, learning_indices)

        target_differs = False
        if backend or plan.target != "engine":
            backend = backend or find_backend(plan.target)
            target_differs = differs_from_engine(quantize_uniformly(floats, bits, input_bits, None), samples, backend)
        plan = replace(plan, bits=bits, search=plan.search or _default_search(plan, bits, info, target_differs))
        journal = Journal(out, _identity(floats, info, settings, plan, target_differs), overwrite)
        judge = _make_judge(validation, plan, info, journal, backend)
        optimiser = Optimiser(settings, judge, np.random.default_rng(plan.seed))

        with _forgetting_if_refused(journal):
            if plan.search == "weights":
                result = search_weights(optimiser, parent, bits)
            else:
                tuner = LayerTuner(floats, bits, input_bits, samples)
                searches = LayerSearches(optimiser, parent, tuner, samples, plan.members, plan.compensate)
                result = searches.search(target_differs)
            # An exact target gives the engine's results, and the engine is quicker.
            final = _FinalRound(result, validation, plan.samples is None, judge.target if target_differs else "engine")
            chosen = final.choose()
            if judge.budget:
                final.check_worth_having(chosen, judge.budget)

        test_score = score(chosen.net, dataset.test, final.target)
        rivals = final.compare(test_score, dataset.test)
        info = replace(
            info,
            config=info.config if chosen.has_model else None,
            bits=bits,
            clip=chosen.clip,
            validation_accuracy=final.fitness(chosen).accuracy,
            test_accuracy=test_score.accuracy,
            evolution=result.history,
            settings={**info.settings, "evolution": asdict(settings) | asdict(plan)},
        )
        if cluster.is_first():
            chosen.save(out, info, fingerprints)
            journal.close()
    return Outcome(
        Run(out, info),
        rivals,
        chosen.fitness,
        is_unchanged=chosen.net == result.start.net,
        baseline=next(rival for rival in rivals if rival.name == result.baseline_name),
        costs=judge.budget.costs(chosen.net) if judge.budget else {},
        engine_accuracy=score(result.start.net, dataset.test).accuracy if target_differs else None,
    )


def _identity(
    floats: Network, info: RunInfo, settings: cade.Settings, plan: Plan, target_differs: bool
) -> dict[str, object]:
    """Return all that decides which networks a search judges, so that only the same search resumes its journal.

    A search with no limit and an exact target has the identity that it had in release 0.1.0.
    """
    options = asdict(plan)
    del options["max_flash"], options["max_cores"]
    if plan.limits or target_differs:
        options |= {"limits": plan.limits, "target_differs": target_differs}
    return {"source": floats.digest, "data": info.data_digest, "algorithm": asdict(settings), "settings": options}


@contextmanager
def _forgetting_if_refused(journal: Journal) -> Iterator[None]:
    """Leave no unfinished run behind if a limit is refused, since it would stand in the way of a try with another."""
    try:
        yield
    except OverBudgetError:
        if cluster.is_first():
            journal.close()
        raise


def _load_source(
    parent: Run | None, floats: Network, data: str | None, grouping: Grouping | None, seed: int
) -> tuple[RunInfo, Dataset]:
    """Load and check the data. Return it with the `RunInfo` of `parent`, or a blank one if there is no parent."""
    if floats.integer:
        raise InputError("The network is an integer one already: evolve its float form, or its run.")
    if not data:
        if parent is None:
            raise InputError("A network that is not a run needs --data, whose training split it is tuned on.")
        data = parent.info.data
    if parent and grouping is None and parent.info.grouping:
        grouping = Grouping(**parent.info.grouping)
    dataset = load_for(floats, data, grouping)

    if parent is None:
        info = RunInfo(
            config=None,
            data=absolute_name(data),
            data_digest=dataset.digest(),
            seed=seed,
            bits=_MOST_BITS,
            clip=None,
            validation_accuracy=0,
            test_accuracy=0,
            training=(),
            measure=measure_name(dataset.train),
            grouping=asdict(grouping) if grouping else None,
        )
    elif dataset.digest() == parent.info.data_digest:
        info = replace(parent.info, data=absolute_name(data))
    else:
        raise InputError(
            f"{data} is not the data that {parent.folder} was trained on, so its validation split is lost."
        )

    if dataset.has_only_test_split:
        raise InputError(f"{data} has only a test split, and nothing may be selected on that.")
    check_data_units(floats, dataset)
    return info, with_labels_of(floats, dataset)


def _calibration_samples(split: Split, indices: Array) -> Array:
    """Return as many of the samples at `indices` as calibration takes, and as fit in a moderate array."""
    n_that_fit = max(_MOST_CALIBRATION_VALUES // math.prod(split.x.shape[1:]), _FEWEST_CALIBRATION_SAMPLES)
    samples: Array = split.x[indices[: min(n_that_fit, MOST_CALIBRATION_SAMPLES)]]
    return samples


def _default_search(plan: Plan, bits: int, info: RunInfo, target_differs: bool) -> str:
    has_checkpoints = info.config is not None
    keeps_fine_width = bits == info.bits and (bits > _COARSE_BITS or info.fine_tuning is not None)
    if has_checkpoints and keeps_fine_width and not plan.limits and not target_differs:
        return "weights"
    return "layers"


def _make_judge(validation: Split, plan: Plan, info: RunInfo, journal: Journal, backend: Backend | None) -> Judge:
    """Return the judge, which measures each network's fitness and saves it in the journal."""
    if plan.search == "weights":
        import torch  # noqa: F401 - this search needs it anyway, and `fastest_target` seeks a GPU only once it is loaded
    target = plan.target
    if target == "engine" and info.config:
        target = fastest_target()
    return Judge(
        validation.take(slice(plan.samples)),
        backend or find_backend(target),
        by_accuracy=plan.fitness == "accuracy",
        budget=Budget(plan.limits, validation.x[:N_SAMPLES_COUNTED]) if plan.limits else None,
        journal=journal,
    )


@dataclass(frozen=True)
class _FinalRound:
    """Judges a search's candidates on the whole validation split, even if the search itself saw only some of it.

    The *start* is the network that the search began with. The *finalists* may replace it, in order of preference.
    """

    result: SearchResult
    validation: Split
    search_saw_all: bool
    target: str | Backend

    def fitness(self, candidate: Candidate) -> Fitness:
        """Return the candidate's fitness, with its accuracy on the whole validation split."""
        if self.search_saw_all:
            return candidate.fitness
        return candidate.fitness._replace(accuracy=score(candidate.net, self.validation, self.target).accuracy)

    def choose(self) -> Candidate:
        """Return the first finalist that is no worse than the start, or else the start."""
        start_fitness = self.fitness(self.result.start)
        for finalist in self.result.finalists:
            if self.fitness(finalist).is_no_worse_than(start_fitness):
                return finalist
        return self.result.start

    def check_worth_having(self, chosen: Candidate, budget: Budget) -> None:
        """Refuse a network that exceeds the budget, or that has lost most of the best rival's lead over guessing."""
        if chosen.fitness.excess:
            raise OverBudgetError(
                f"No network was found within the limit of {describe(budget.limits)}: the best takes "
                f"{describe(budget.costs(chosen.net))}. Only --search layers prunes."
            )
        best = max([self.result.start, *self.result.rivals.values()], key=lambda each: each.fitness.accuracy)
        best_accuracy = self.fitness(best).accuracy
        accuracy = self.fitness(chosen).accuracy
        guessing = _accuracy_of_guessing(self.validation)
        if best.fitness.excess and accuracy - guessing < _LEAST_LEAD_KEPT * (best_accuracy - guessing):
            measure = MEASURES[measure_name(self.validation)]
            raise OverBudgetError(
                f"Within the limit of {describe(budget.limits)}, the validation {measure.title} falls from "
                f"{measure.show(best_accuracy)} to {measure.show(accuracy)}, so no run was saved. The network takes "
                f"{describe(budget.costs(best.net))}: raise the limit, or train a smaller network."
            )

    def compare(self, chosen_score: Score, test: Split) -> list[Rival]:
        """Compare the chosen network's score on the `test` split with that of the start and of each other rival."""
        candidates = {self.result.start_name: self.result.start, **self.result.rivals}
        rivals = []
        for name, candidate in candidates.items():
            rival_score = score(candidate.net, test, self.target)
            gain = chosen_score.gain_over(rival_score)
            rivals.append(Rival(name, self.fitness(candidate).accuracy, rival_score.accuracy, gain))
        return rivals


def _accuracy_of_guessing(split: Split) -> float:
    """Return the accuracy of always giving the commonest label or, for real targets, the R² of giving their mean."""
    if split.is_regression:
        return 0.0
    labels = split.y[split.y != NO_LABEL]
    return float(np.bincount(labels).max() / len(labels))
