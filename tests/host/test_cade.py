import itertools

import numpy as np
import pytest
import torch
from scipy import optimize

from spikerig import InputError
from spikerig.host.learning import cade


def sphere(x):
    return float(((x - 1) ** 2).sum())


def rastrigin(x):
    return float((x**2 - 10 * np.cos(2 * np.pi * x) + 10).sum())


def minimise(function, settings, seed=0, size=(20, 4)):
    rng = np.random.default_rng(seed)
    history = list(cade.evolve(list(rng.uniform(-5, 5, size)), lambda x: -function(x), settings, rng))
    return -max(history[-1].fitnesses), history


@pytest.mark.parametrize("function", [sphere, rastrigin, optimize.rosen])
def test_plain_de_converges_as_scipys_does(function):
    settings = cade.Settings(40, "de", mutation=(0.6, 0.6), crossover=(0.7, 0.7))
    options = {"strategy": "rand1bin", "maxiter": 40, "mutation": 0.6, "recombination": 0.7, "polish": False, "tol": 0}
    starts = [np.random.default_rng(seed).uniform(-5, 5, (20, 4)) for seed in range(15)]
    theirs = [
        optimize.differential_evolution(function, [(-1e3, 1e3)] * 4, init=start, seed=seed, **options).fun
        for seed, start in enumerate(starts)
    ]
    ours = [minimise(function, settings, seed)[0] for seed in range(15)]
    assert abs(np.log10(ours).mean() - np.log10(theirs).mean()) < 0.35


@pytest.mark.parametrize(
    "settings",
    [
        *(
            cade.Settings(200, mutation=(0.45, 0.3), crossover=(0.4, 0.1), strategy=strategy)
            for strategy in (1, 2, 3, 4)
        ),
        cade.Settings(200, "sade"),
        cade.Settings(200, "shade"),
    ],
    ids=lambda settings: f"{settings.algorithm} {settings.strategy}",
)
def test_each_kind_finds_rastrigins_minimum_and_never_loses_ground(settings):
    best, history = minimise(rastrigin, settings, size=(30, 3))
    assert best < 0.01
    assert (np.diff([generation.fitnesses for generation in history], axis=0) >= 0).all()


def test_a_parent_is_never_scored_again_and_convergence_ends_the_search():
    calls = []
    _, history = minimise(lambda x: calls.append(x) or sphere(x), cade.Settings(1000, tolerance=1e-6))
    assert len(calls) == 20 * len(history) < 20 * 300
    assert np.ptp(history[-1].fitnesses) <= 1e-6 < np.ptp(history[-2].fitnesses)


def test_the_schedules():
    rng, rates = np.random.default_rng(0), {"mutation": (0.9, 0.1), "crossover": (0.4, 0.2)}
    curves = cade.Settings(20, **rates, crossover_curve="sin", half_period=10)
    expected = [[0.9, 0.3], [0.5, 0.4], [0.1, 0.3], [0.5, 0.2]]
    assert np.allclose([curves.rates(t, rng) for t in (0, 5, 10, 15)], expected)
    assert cade.Settings(**rates, mutation_curve="fixed").rates(20, rng) == pytest.approx((0.9, 0.2))
    drawn = np.array([cade.Settings(**rates, strategy=3).rates(20, rng) for _ in range(500)])
    assert np.allclose([drawn.min(axis=0), drawn.max(axis=0)], [[0.2, 0.4], [1, 0.6]], atol=0.02)


@pytest.mark.parametrize(("strategy", "improves", "updates"), [(1, True, 1), (1, False, 4), (2, True, 4), (4, True, 0)])
def test_strategies_1_and_4_wait_for_a_generation_that_accepts_nothing(monkeypatch, strategy, improves, updates):
    asked, count = [], iter(range(1000))
    monkeypatch.setattr(cade.Settings, "rates", lambda _, t, rng: asked.append(t) or (0.5, 0.5))
    minimise(lambda _: next(count) * (-1 if improves else 1), cade.Settings(3, strategy=strategy))
    assert len(asked) == updates


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_trial_always_changes_a_coordinate(kind):
    rng, seen = np.random.default_rng(0), []
    members = list(kind(rng.normal(size=(4, 50))))
    list(cade.evolve(members, lambda x: seen.append(x) or 0, cade.Settings(1, crossover=(0, 0)), rng))
    assert [int((trial != parent).sum()) for parent, trial in zip(seen[:4], seen[4:], strict=True)] == [1] * 4


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
@pytest.mark.parametrize("rate", [0.01, 0.6])
def test_a_large_trial_takes_its_share_from_the_mutant_and_the_rest_from_its_parent(kind, rate):
    seen, members = [], [kind(np.full(10**6 + 3, x, np.float32)) for x in (0.1, 4, 16, 64)]
    settings = cade.Settings(1, "de", mutation=(0.5, 0.5), crossover=(rate, rate))
    list(cade.evolve(members, lambda x: seen.append(np.asarray(x)) or 0, settings, np.random.default_rng(0)))
    parent, trial = seen[0], seen[4]
    (mutant,) = set(np.unique(trial)) - {parent[0]}
    assert mutant in {a + (b - c) / 2 for a, b, c in itertools.permutations((4, 16, 64))}
    assert trial.dtype == parent.dtype
    assert [np.mean(part == mutant) for part in np.array_split(trial, 8)] == pytest.approx([rate] * 8, abs=0.01)


def test_bad_populations_and_rates_are_refused():
    for members, cause in ([np.zeros(2)] * 3, "at least 4"), ([np.zeros(n) for n in (2, 2, 2, 3)], "differ in shape"):
        with pytest.raises(InputError, match=cause):
            next(cade.evolve(members, sum, cade.Settings(), np.random.default_rng(0)))
    with pytest.raises(InputError, match="minimum no higher"):
        cade.Settings(mutation=(0.1, 0.5))
