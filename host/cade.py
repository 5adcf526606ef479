"""Cosine annealing differential evolution (CADE): the paper's Algorithm 1, apart from any model."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from spikerig.models.arrays import Array, as_count
from spikerig.models.errors import InputError
from spikerig.sim import progress

Score = TypeVar("Score", bound=Any)  # anything ordered, where greater is better


@dataclass(frozen=True)
class Schedule:
    """The mutation factor F and the crossover rate CR, each annealed from its first value to its second."""

    generations: int = 20
    mutation: tuple[float, float] = (0.8, 0.3)
    crossover: tuple[float, float] = (0.7, 0.2)

    def __post_init__(self) -> None:
        as_count(self.generations, "generations", 1)
        for name, (first, last), most in (("F", self.mutation, 2), ("CR", self.crossover, 1)):
            if not 0 <= last <= first <= most:
                raise InputError(
                    f"{name} falls from its maximum to its minimum, within 0 to {most}: not {first} to {last}."
                )

    def at(self, generation: int) -> tuple[float, float]:
        """Return F and CR after `generation` generations: the paper's strategy 2."""
        share = (1 + math.cos(math.pi * generation / self.generations)) / 2
        f, cr = (last + (first - last) * share for first, last in (self.mutation, self.crossover))
        return f, cr


class Generation(NamedTuple, Generic[Score]):
    """The members' scores after a generation, and how many trials it accepted."""

    scores: Sequence[Score]
    accepted: int


def evolve(
    members: list[Array], fitness: Callable[[Array], Score], schedule: Schedule, rng: np.random.Generator
) -> list[Generation[Score]]:
    """Improve `members` in place, and return the history, which starts with their first scores.

    The fitness must be repeatable, since a parent's score is kept.
    """
    if len(members) < 4:
        raise InputError(f"Differential evolution needs at least 4 members, and there are {len(members)}.")
    scores = [fitness(member) for member in members]
    history = [Generation(tuple(scores), 0)]
    for generation in progress.track(range(schedule.generations), "Evolving"):
        accepted = 0
        for i in range(len(members)):
            trial = _trial(members, i, *schedule.at(generation), rng)
            if (score := fitness(trial)) > scores[i]:
                members[i], scores[i], accepted = trial, score, accepted + 1
        history.append(Generation(tuple(scores), accepted))
    return history


def _trial(members: Sequence[Array], i: int, f: float, cr: float, rng: np.random.Generator) -> Array:
    """rand/1/bin: cross member i with a + F (b - c), for three other members."""
    a, b, c = (members[k] for k in rng.choice([k for k in range(len(members)) if k != i], 3, replace=False))
    crossed = rng.random(len(a), np.float32) < cr
    crossed[rng.integers(len(a))] = True
    return np.where(crossed, a + f * (b - c), members[i])
