"""The experiment of "Spike Timing Dependent Plasticity Versus Intrinsic Plasticity as Feature Extraction Technique".

The paper turns three clusters of points into features in four ways: with a spiking pool whose synapses are static or
learn by STDP, and with an echo state network (ESN) with or without intrinsic plasticity (IP). It argues from pictures
that learning separates the clusters better. Here each of its claims becomes a comparison of two numbers, and the
experiment is repeated over several seeds to see how often each comparison agrees with the paper.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from spikerig.host.features import measures, scoring
from spikerig.host.features.extraction import METHODS, transformer
from spikerig.support import progress
from spikerig.support.arrays import Array

_SHARE_TO_HOLD = 0.9  # a claim holds if it passes in this share of the seeds; by luck, 9 of 10 pass 1 % of the time

_N_CLUSTERS = 3
_POINTS_PER_CLUSTER = 30
_N_COLUMNS = 3
_FIRST_CENTRE = 0.3
_CENTRE_SPACING = 0.2
_CLUSTER_SPREAD = 0.12  # the standard deviation along each axis


class Measures(NamedTuple):
    """How good one method's features are, for one seed.

    Attributes:
        accuracy: The cross-validated accuracy of a linear readout.
        overlap: How much the classes overlap in an Andrews plot, which draws each row as a curve.
        synchrony: The mean correlation between two features.
        maxima: The number of peaks in the distribution of all the features' values.
    """

    accuracy: float
    overlap: float
    synchrony: float
    maxima: int


class Claim(NamedTuple):
    """One of the paper's claims, put to the test.

    Attributes:
        claim: What the paper says.
        test: How it is tested here.
        seeds: The number of seeds in which that test passes.
        holds: Whether the test passes in at least nine tenths of the seeds.
    """

    claim: str
    test: str
    seeds: int
    holds: bool


@dataclass(frozen=True)
class Reproduction:
    """Our results, by method: "raw" (the data itself), the pools "static" and "stdp", and the ESNs "esn" and "esn-ip".

    Attributes:
        seeds: For each seed, each method's measures.
        claims: The verdict on each claim.
        features: Each method's features for the first seed, from which the figures are drawn.
        labels: The cluster of each row.
    """

    seeds: Sequence[Mapping[str, Measures]]
    claims: Sequence[Claim]
    features: Mapping[str, Array]
    labels: Array

    def means(self) -> dict[str, dict[str, float]]:
        """Return each method's measures by name, as means over the seeds."""
        means = {}
        for method in self.seeds[0]:
            values = np.mean([by_method[method] for by_method in self.seeds], axis=0)
            means[method] = dict(zip(Measures._fields, values.tolist(), strict=True))
        return means


def clusters(seed: int) -> tuple[Array, Array]:
    """Draw three overlapping clusters along the diagonal of the unit cube from `seed`. Return the points and labels."""
    labels = np.repeat(np.arange(_N_CLUSTERS), _POINTS_PER_CLUSTER)
    centres = _FIRST_CENTRE + _CENTRE_SPACING * labels[:, None]
    points = np.random.default_rng(seed).normal(centres, _CLUSTER_SPREAD, (len(labels), _N_COLUMNS))
    return points.clip(0, 1), labels


def reproduce(n_seeds: int = 10, seed: int = 0) -> Reproduction:
    """Run the experiment for `n_seeds` seeds from `seed` on. Each has new data, a new pool and a new reservoir."""
    trials = [_run_trial(seed + offset) for offset in progress.track(range(n_seeds), "Seeds")]
    seeds = [trial.measures for trial in trials]
    return Reproduction(seeds, _test_claims(seeds), trials[0].features, trials[0].labels)


class _Trial(NamedTuple):
    """One seed's experiment. The measures and the features are by method."""

    measures: dict[str, Measures]
    features: dict[str, Array]
    labels: Array


def _run_trial(seed: int) -> _Trial:
    rows, labels = clusters(seed)
    features = {"raw": rows}
    measured = {"raw": _measure(scoring.RAW_COLUMNS, rows, rows, labels, seed)}
    for method in METHODS:
        extractor = transformer(method, "paper", seed)
        features[method] = extractor.fit_transform(rows)
        measured[method] = _measure(extractor, rows, features[method], labels, seed)
    return _Trial(measured, features, labels)


def _measure(extractor: Any, rows: Array, features: Array, labels: Array, seed: int) -> Measures:
    answers = scoring.held_out_answers(extractor, rows, labels, scoring.folds(labels, seed))
    return Measures(
        accuracy=float((answers == labels).mean()),
        overlap=measures.overlap(measures.andrews_bands(features, labels)),
        synchrony=measures.synchrony(features),
        maxima=measures.n_maxima(features),
    )


def _test_claims(seeds: Sequence[Mapping[str, Measures]]) -> list[Claim]:
    return [
        _claim(
            "STDP synchronises the pool (Figure 3)",
            test="rates correlate more than in the static pool",
            passes=[seed["stdp"].synchrony > seed["static"].synchrony for seed in seeds],
        ),
        _claim(
            "STDP parts the classes in the Andrews plot (Figure 4)",
            test="less overlap than the static pool",
            passes=[seed["stdp"].overlap < seed["static"].overlap for seed in seeds],
        ),
        _claim(
            "and parts them better than the data does (Figure 4)",
            test="less overlap than the raw columns",
            passes=[seed["stdp"].overlap < seed["raw"].overlap for seed in seeds],
        ),
        _claim(
            "STDP features classify better",
            test="a higher accuracy than the static pool",
            passes=[seed["stdp"].accuracy > seed["static"].accuracy for seed in seeds],
        ),
        _claim(
            "and better than the data does",
            test="a higher accuracy than the raw columns",
            passes=[seed["stdp"].accuracy > seed["raw"].accuracy for seed in seeds],
        ),
        _claim(
            "Intrinsic plasticity separates the data better",
            test="a higher accuracy than the untuned reservoir",
            passes=[seed["esn-ip"].accuracy > seed["esn"].accuracy for seed in seeds],
        ),
        _claim(
            "Tuned states gather by class (Figure 5)",
            test="their distribution has three maxima",
            passes=[seed["esn-ip"].maxima == _N_CLUSTERS for seed in seeds],
        ),
        _claim(
            "Rates gather by class under STDP (Figure 6)",
            test="their distribution has three maxima",
            passes=[seed["stdp"].maxima == _N_CLUSTERS for seed in seeds],
        ),
    ]


def _claim(claim: str, test: str, passes: list[bool]) -> Claim:
    n_passes = passes.count(True)
    return Claim(claim, test, seeds=n_passes, holds=n_passes / len(passes) >= _SHARE_TO_HOLD)
