"""Score a classifier as it will be deployed."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from spikerig.host.data import Split
from spikerig.models.network import Network
from spikerig.sim.backend import run


class Fitness(NamedTuple):
    """Greater is better: by accuracy and, between equals, by the mean log-likelihood of the true class."""

    accuracy: float
    log_likelihood: float


def score(net: Network, split: Split) -> Fitness:
    """Run `split` on the engine, and score the answers."""
    recording = run(net, split.x)
    logits = recording.output.mean(axis=1).reshape(len(split.y), -1) / net.neurons[net.output].gain
    likelihoods = logits[np.arange(len(logits)), split.y] - np.logaddexp.reduce(logits, axis=1)
    return Fitness(float((recording.predictions == split.y).mean()), float(likelihoods.mean()))
