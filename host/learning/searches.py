"""The searches that keep every synapse: over all of a model's weights, or over three numbers for each layer.

Both evolve *members*: vectors that each stand for one integer network. A layer's three numbers adjust its *clip* (the
float weight that becomes the largest integer), its *gain* (a factor on its weights and bias) and its bias. *Plain*
rounding takes the nearest integer. In *compensated* rounding, correlated weights and the bias make up for each error.

Each search returns candidates, and `evolution.py` makes the final choice among them. The *judge* measures and saves
each network's fitness. A resumed search gets those fitnesses back by position, so the order in which networks are
judged here is part of the saved format.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

import numpy as np

from spikerig.host.learning import cade
from spikerig.host.learning.fitness import Fitness, Judge
from spikerig.host.learning.layer_tuning import LARGEST_WEIGHT, Clips, LayerTuner, Tuned
from spikerig.host.learning.mutations import Member
from spikerig.host.learning.runs import History, Run, RunInfo, save_model, save_run
from spikerig.models.ir.network import Network
from spikerig.support import progress
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError

if TYPE_CHECKING:
    from spikerig.models.architectures.catalog import Model

Generations: TypeAlias = Sequence[cade.Generation[Fitness]]

_OWN_NETWORK = "The run's own network"
_COMPENSATED = "Compensated rounding, with no search"


class Candidate(NamedTuple):
    """An integer network that may become the result.

    Attributes:
        net: The network.
        fitness: Its fitness on the validation samples.
        clip: The clips with which its layers were rounded.
        save: Writes it as a run, given the folder, the run's info and the training samples' fingerprints.
        has_model: Whether that run will have a torch model.
    """

    net: Network
    fitness: Fitness
    clip: Clips | None
    save: Callable[[Path, RunInfo, Array], object]
    has_model: bool = True


class SearchResult(NamedTuple):
    """What a search has found.

    Attributes:
        start_name: What a report calls the start.
        start: The network that the search began with, which the result must not be worse than.
        rivals: Other networks to compare the result with, by their names in a report.
        finalists: The networks that may become the result, in order of preference.
        history: A few figures for each generation.
        baseline_name: The name of the start or the rival that the search itself has to beat. What the result gains over
            it is not due to rounding, pruning or any other step that comes before the search.
    """

    start_name: str
    start: Candidate
    rivals: Mapping[str, Candidate]
    finalists: Sequence[Candidate]
    history: History
    baseline_name: str


@dataclass(frozen=True)
class Optimiser:
    """Differential evolution with these `settings` and this `rng`, whose members are scored by `judge`."""

    settings: cade.Settings
    judge: Judge
    rng: np.random.Generator

    def evolve(self, members: list[Member], build: Callable[[Member], Network]) -> Generations:
        """Improve `members` in place, and log each generation. `build` turns a member into its integer network."""

        def fitness(member: Member) -> Fitness:
            return self.judge(partial(build, member))

        generations = []
        numbers = progress.track(range(self.settings.generations + 1), "Evolving")
        search = cade.evolve(members, fitness, self.settings, self.rng)
        for number, generation in zip(numbers, search, strict=False):  # the search may converge early
            generations.append(generation)
            if not self.judge.is_replaying:
                self.judge.journal.log("evolution", number, _summary(generation))
                self.judge.save()
        return generations


def search_weights(optimiser: Optimiser, run: Run | None, bits: int) -> SearchResult:
    """Evolve all the weights, with the checkpoints of `run` as the first members, and round them to `bits`."""
    from spikerig.host.learning import weight_search
    from spikerig.host.learning.trainer import weights_of

    if run is None or not run.has_model:
        raise InputError("Only a trained run has checkpoints to cross: use --search layers.")
    if run.has_fixed_grid and bits != run.info.bits:
        raise InputError(f"A fine-tuned network's checkpoints are for {run.info.bits} bits: use --search layers.")
    model = run.model()  # each member is loaded into this one model in turn
    model.bits = bits
    members = weight_search.first_members(run)
    first_members = list(members)

    def build(member: Member) -> Network:
        return weight_search.load(model, member).integer_network()

    def save(member: Member, folder: Path, info: RunInfo, fingerprints: Array) -> None:
        # The member is loaded last, so that it is both the last checkpoint and what the model is left holding.
        others = [other for other in members if other is not member]
        population = [*others[: len(members) - 1], member]
        checkpoints = [weights_of(weight_search.load(model, each)) for each in population]
        save_model(folder, info, fingerprints, model=model, checkpoints=checkpoints)

    def candidate(member: Member, fitness: Fitness) -> Candidate:
        return Candidate(build(member), fitness, model.clip, partial(save, member))

    generations = optimiser.evolve(members, build)
    first_fitnesses = generations[0].fitnesses
    last_fitnesses = generations[-1].fitnesses

    best = max(range(len(members)), key=lambda index: first_fitnesses[index].rank_as_baseline())
    average = sum(first_members) / len(first_members)
    rivals = {
        "The best single member": candidate(first_members[best], first_fitnesses[best]),
        "The members' average": candidate(average, optimiser.judge(partial(build, average))),
    }

    start = candidate(first_members[-1], first_fitnesses[-1])  # the last checkpoint is the run's final weights
    good_enough = [index for index in ranking(last_fitnesses) if last_fitnesses[index].is_no_worse_than(start.fitness)]
    finalists = [candidate(members[index], last_fitnesses[index]) for index in good_enough[:1]]
    return SearchResult(_OWN_NETWORK, start, rivals, finalists, history(generations), _OWN_NETWORK)


class Deployer:
    """Turns tuned float networks into the integer networks that would be saved.

    Args:
        judge: What measures a candidate's fitness.
        tuner: What rounds a network.
        run: The run that the networks stem from, if its torch model should hold them where it can.
    """

    def __init__(self, judge: Judge, tuner: LayerTuner, run: Run | None) -> None:
        self._judge = judge
        self._tuner = tuner
        self._run = run if run and run.has_model and not run.has_fixed_grid else None

    def network(self, tuned: Tuned) -> Network:
        """Return the integer network. It goes through the torch model, as that will be saved with float32 weights."""
        return self._load(tuned).integer_network() if self._run else self._tuner.quantize(tuned)

    def candidate(self, tuned: Tuned) -> Candidate:
        """Return the integer network with its fitness, ready to be saved."""
        net = self.network(tuned)
        fitness = self._judge(lambda: net)
        if self._run:
            return Candidate(net, fitness, tuned.clip, partial(self._save_model, self._run, tuned))
        return Candidate(net, fitness, tuned.clip, partial(save_run, floats=tuned.net, net=net), has_model=False)

    def _load(self, tuned: Tuned) -> Model:
        model = deepcopy(self._model)
        model.bits = self._tuner.bits
        model.adopt(tuned.net, tuned.clip)
        return model

    @cached_property
    def _model(self) -> Model:
        assert self._run
        return cast("Model", self._run.model())

    def _save_model(self, run: Run, tuned: Tuned, folder: Path, info: RunInfo, fingerprints: Array) -> None:
        model = self._load(tuned)
        earlier = [run.model(path).state_dict() for path in run.checkpoints()[:-1]]
        save_model(folder, info, fingerprints, model=model, checkpoints=[*earlier, model.state_dict()])


class _Rounding(NamedTuple):
    """One way to round the network with no search: its clips and their name, and whether errors are compensated."""

    name: str
    clips: Clips
    compensate: bool
    fitness: Fitness


class LayerSearch:
    """Judges the usual roundings as soon as it is made. It can then search each layer's clip, gain and bias.

    Args:
        optimiser: The differential evolution to search with.
        run: The run that the network is from, if it is from one.
        tuner: Holds the network before rounding, and knows the width to round it to.
        compensate: Whether compensated rounding is tried too.
    """

    def __init__(self, optimiser: Optimiser, run: Run | None, tuner: LayerTuner, compensate: bool) -> None:
        self._optimiser = optimiser
        self._judge = optimiser.judge
        self._tuner = tuner
        self._deployer = Deployer(self._judge, tuner, run)
        # No clips give a fine-tuned network's rounding back, so at its own width it competes as it is.
        self._fine_tuned_run = run if run and run.info.fine_tuning and tuner.bits == run.info.bits else None
        self._named_clips = tuner.usual_clips()
        if run and run.info.clip:
            self._named_clips["the run's own range"] = self._named_clips[LARGEST_WEIGHT] | run.info.clip

        self._plain = max(self._try_clips(compensate=False), key=_accuracy_then_loss)
        self._compensated = min(self._try_clips(compensate=True), key=self._cost) if compensate else None
        self._centre = min(self._plain, self._compensated or self._plain, key=self._cost)  # what the members adjust

    @property
    def clips(self) -> Clips:
        """The clips of the best rounding."""
        return self._tuner.tune(self._centre.clips, self._centre.compensate).clip

    def start(self) -> tuple[str, Candidate]:
        """Return the network that a user would have without `evolve`, with its name in a report."""
        if self._fine_tuned_run:
            return _OWN_NETWORK, self._own_candidate(self._fine_tuned_run)
        return self._plain_name, self._candidate(self._plain)

    def best_rounding(self) -> Candidate:
        """Return the network that the members adjust."""
        return self._candidate(self._centre)

    def search(self, n_members: int, wide: bool = False) -> SearchResult:
        """Search with `n_members` members, which start further apart if `wide` is true."""
        centre = self._centre
        members = self._tuner.first_members(n_members, self._optimiser.rng, wide)
        first_members = list(members)
        generations = self._optimiser.evolve(members, partial(self._build, centre.clips, centre.compensate))
        best_first = first_members[ranking(generations[0].fitnesses)[0]]
        best_last = members[ranking(generations[-1].fitnesses)[0]]

        rivals = {}
        if self._compensated:
            rivals[_COMPENSATED] = self._candidate(self._compensated)
        rivals["The best single member"] = self._candidate(centre, best_first)
        evolved = self._candidate(centre, best_last)
        rivals["The last members' average"] = self._candidate(centre, np.mean(members, axis=0))
        if self._fine_tuned_run:
            rivals[self._plain_name] = self._candidate(self._plain)
        start_name, start = self.start()

        named = {start_name: start, **rivals}
        baseline_name = _COMPENSATED if centre.compensate else self._plain_name
        if self._fine_tuned_run and start.fitness.value > named[baseline_name].fitness.value:
            baseline_name = start_name
        return SearchResult(start_name, start, rivals, [evolved, *rivals.values()], history(generations), baseline_name)

    @property
    def _plain_name(self) -> str:
        return f"Plain rounding, at {self._plain.name}"

    def _cost(self, rounding: _Rounding) -> tuple[float, float]:
        """Order roundings with the fittest first, and ignore the budget. One that meets it may do so by losing all."""
        fitness = rounding.fitness
        return -fitness.accuracy if self._judge.by_accuracy else 0, fitness.loss

    def _own_candidate(self, run: Run) -> Candidate:
        net = run.network()
        save = partial(save_run, floats=run.float_network(), net=net)
        return Candidate(net, self._judge(lambda: net), run.info.clip, save, has_model=False)

    def _try_clips(self, compensate: bool) -> list[_Rounding]:
        roundings = []
        for name, clips in self._named_clips.items():
            fitness = self._judge(partial(self._build, clips, compensate))
            roundings.append(_Rounding(name, clips, compensate, fitness))
        return roundings

    def _build(self, clips: Clips, compensate: bool, member: Array | None = None) -> Network:
        return self._tuner.quantize(self._tuner.tune(clips, compensate, member))

    def _candidate(self, rounding: _Rounding, member: Array | None = None) -> Candidate:
        return self._deployer.candidate(self._tuner.tune(rounding.clips, rounding.compensate, member))


def _accuracy_then_loss(rounding: _Rounding) -> tuple[float, float]:
    return rounding.fitness.accuracy, -rounding.fitness.loss


def ranking(fitnesses: Sequence[Fitness]) -> list[int]:
    """Return the members' indices, fittest first."""
    return sorted(range(len(fitnesses)), key=lambda index: -fitnesses[index].value)


def history(generations: Generations) -> History:
    """Return a few figures for each generation."""
    return [{"generation": number, **_summary(generation)} for number, generation in enumerate(generations)]


def _summary(generation: cade.Generation[Fitness]) -> dict[str, float]:
    best = max(generation.fitnesses)
    return {
        "best_accuracy": best.accuracy,
        "mean_accuracy": float(np.mean([fitness.accuracy for fitness in generation.fitnesses])),
        "best_loss": best.loss,
        "accepted": generation.accepted,
    }
