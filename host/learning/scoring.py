"""Score a network as it will be deployed: by running it on a backend, and reading it by its own readout rule."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from spikerig.host.data import answers
from spikerig.host.data.datasets import Dataset
from spikerig.host.data.splits import NO_LABEL, Clips, Split
from spikerig.host.learning import cluster
from spikerig.host.learning.statistics import Difference, paired_difference, paired_mean_difference
from spikerig.models.ir.network import Network
from spikerig.sim.backend import Backend
from spikerig.sim.signals import check_units, shaped
from spikerig.support.arrays import Array

_NEWTON_STEPS = 6
_LEAST_CURVATURE = 1e-6  # keeps a Newton step finite where the loss is flat


class _Rows(NamedTuple):
    """A row for each answer that a network gave: the outputs' scores, the label, and the sample that it is from."""

    scores: Array
    labels: Array
    samples: Array


@dataclass(frozen=True)
class Score:
    """How a network did on the samples of a `split`, given the `scores` of its outputs."""

    scores: answers.Scores
    split: Split

    @cached_property
    def accuracy(self) -> float:
        """The share of the labelled samples or steps that it gets right. For real targets, it is R²."""
        return answers.measure(self.scores, self.split.y)

    @property
    def loss(self) -> float:
        """The cross-entropy after temperature scaling, so that a network cannot lower it by merely firing more.

        For real targets, it is the share of their variance that is not explained.
        """
        if self.split.is_regression:
            return 1 - self.accuracy
        rows = self._rows()
        logits = rows.scores - rows.scores.max(axis=1, keepdims=True)
        logits = (logits / (logits.std() or 1)).astype(np.float32)
        true_logits = logits[np.arange(len(logits)), rows.labels]
        sharpness = _best_sharpness(logits, true_logits)
        log_normalisers = np.log(np.exp(logits * np.float32(sharpness)).sum(axis=1))
        return float((log_normalisers - true_logits * sharpness).mean(dtype=np.float64))

    def gain_over(self, other: Score) -> Difference:
        """Return how much higher this `accuracy` is than that of another network on the same samples."""
        if self.split.is_regression or isinstance(self.scores, list):
            return paired_mean_difference(other._contributions(), self._contributions())
        return paired_difference(other._contributions(), self._contributions())

    def _contributions(self) -> Array:
        """Return a number for each sample, such that their mean is the accuracy, or R² less 1."""
        rows = self._rows()
        n_samples = len(self.split.y)
        if self.split.is_regression:
            known = np.ma.masked_array(rows.labels.astype(float), mask=np.isnan(rows.labels))
            variation = (known.var(axis=0) * known.count(axis=0)).filled(0)
            errors = ((rows.scores - known) ** 2).filled(0)
            parts = -(errors[:, variation > 0] / variation[variation > 0]).mean(axis=1) * n_samples
        else:
            parts = (rows.scores.argmax(axis=1) == rows.labels) * (n_samples / len(rows.labels))
        return np.bincount(rows.samples, parts, minlength=n_samples)

    def _rows(self) -> _Rows:
        """Line the answers up with their labels. Steps without a class are left out."""
        labels = self.split.y
        samples = np.arange(len(labels))
        if not isinstance(self.scores, list):
            return _Rows(self.scores, labels, samples)
        lengths = np.array([len(steps) for steps in self.scores])
        if self.split.labels_each_step:
            labels = labels[np.arange(labels.shape[1]) < lengths[:, None]]
        else:
            labels = labels.repeat(lengths, axis=0)
        rows = _Rows(np.concatenate(self.scores), labels, samples.repeat(lengths))
        return rows if self.split.is_regression else _Rows(*(column[labels != NO_LABEL] for column in rows))


def _best_sharpness(logits: Array, true_logits: Array) -> float:
    """Find the sharpness (1 / temperature) that minimises the cross-entropy, a convex loss, by Newton's method."""
    sharpness = 1.0
    for _ in range(_NEWTON_STEPS):
        probabilities = np.exp(logits * np.float32(sharpness))
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        mean = (probabilities * logits).sum(axis=1)
        variance = (probabilities * logits * logits).sum(axis=1) - mean**2
        slope = float((mean - true_logits).mean())
        curvature = float(variance.mean()) + _LEAST_CURVATURE
        proposed = sharpness - slope / curvature
        sharpness = min(max(proposed, sharpness / 2), sharpness * 2)  # a step at most halves or doubles it
    return sharpness


def score(net: Network, split: Split, target: str | Backend = "engine") -> Score:
    """Run `net` on the samples of `split`, on the backend `target`.

    Under `torchrun` each process runs a share of the samples, and all get the same exact result.
    """
    answers.check_readout(net, split.y)
    n_samples = len(split.y)
    first, stop = (n_samples * rank // cluster.size() for rank in (cluster.rank(), cluster.rank() + 1))
    own_scores = answers.run_split(net, split.take(slice(first, stop)), target) if stop > first else None
    parts = [part for part in cluster.gather(own_scores) if part is not None]
    if net.readout == "each":
        return Score([steps for part in parts for steps in part], split)
    return Score(np.concatenate(parts), split)


def measure_name(split: Split) -> str:
    """Return the key in `runs.MEASURES` of what `Score.accuracy` is for these samples."""
    return "r2" if split.is_regression else "accuracy"


def check_data_units(net: Network, data: Dataset) -> None:
    """Refuse data that seems to be in other units than `net` takes. Clips come from an encoder, and need no check."""
    for split in (data.train, data.test):
        if not isinstance(split.x, Clips):
            check_units(net, shaped(net, split.x))


def fastest_target() -> str:
    """Name the fastest backend: this process's GPU, or else "engine", the CPU simulator. Both give the same integers.

    Looking for a GPU would load torch, which takes seconds, so none is looked for unless torch is loaded already.
    """
    if "torch" not in sys.modules:
        return "engine"
    device = cluster.device()
    return "engine" if device == "cpu" else device
