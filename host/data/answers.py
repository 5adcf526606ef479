"""Run a network on samples, read its answers by its readout rule, and score them.

Training, `deploy` and `predict` all go through here, so they agree. Each sample is read over its own steps alone.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from spikerig.host.data.splits import NO_LABEL, SampleArray, Split, batches_by_length
from spikerig.models.ir import readout
from spikerig.models.ir.network import Network
from spikerig.sim.backend import Backend, find_backend
from spikerig.sim.conformance.agreement import activity_gain
from spikerig.sim.streaming import Job
from spikerig.support.arrays import Array, check_free_memory
from spikerig.support.errors import InputError

# An array of (samples, outputs) or, for the readout rule "each", an array of (steps, outputs) for each sample.
Scores: TypeAlias = Array | list[Array]


class Score(NamedTuple):
    """How a network did on some samples.

    Attributes:
        value: The share of the labelled samples or steps that it gets right. For real targets, it is R².
        scores: The score of each output.
    """

    value: float
    scores: Scores


def score_split(net: Network, split: Split, target: str | Backend = "engine") -> Score:
    """Run `net` on `split`, on the backend `target`, and compare its answers with the labels."""
    check_readout(net, split.y)
    scores = run_split(net, split, target)
    return Score(measure(scores, split.y), scores)


def run_split(net: Network, split: Split, target: str | Backend = "engine") -> Scores:
    """Run `net` on `split`, on the backend `target`, and return the scores of its outputs."""
    return run_samples(net, split.x, split.lengths, target)


def run_samples(net: Network, x: SampleArray, lengths: Array | None, target: str | Backend = "engine") -> Scores:
    """Run `net` on the samples `x`, each for its own length if there are `lengths`, and return their scores."""
    backend = find_backend(target)
    if lengths is None:
        return run_job(Job(net, x, backend))
    scores: dict[int, Array] = {}
    for indices in batches_by_length(lengths, math.prod(x.shape[2:])):
        batch = x[indices][:, : lengths[indices].max()]
        batch_scores = run_job(Job(net, batch, backend), lengths[indices])
        scores.update(zip(indices.tolist(), batch_scores, strict=True))
    in_order = [scores[index] for index in range(len(lengths))]
    return in_order if net.readout == "each" else np.stack(in_order)


def run_job(job: Job, lengths: Array | None = None, path: Path | None = None) -> Scores:
    """Run `job` piece by piece, and return the scores. With a `path`, save the recording there.

    An integer network's scores are divided by its output's gain, so they are in the float network's units.
    """
    gain = activity_gain(job.net, job.net.output) if job.net.integer else 1.0
    rule = job.net.readout
    if lengths is None:
        lengths = np.full(job.n_samples, job.n_steps)
    if rule == "each":
        n_values = int(lengths.sum()) * job.net[job.net.output].size
        check_free_memory(8 * n_values, "An answer for every step", "run fewer samples at once")

    parts: list[list[Array]] = [[] for _ in lengths]  # for each sample, the scores of its pieces
    for samples, steps, trace in job.saved(path) if path else job:
        for index, output in enumerate(trace.activity[job.net.output], samples.start):
            own_steps = output[: max(lengths[index] - steps.start, 0)]
            if len(own_steps):
                parts[index].append(readout.scores(own_steps[None], rule) / gain)
    if rule == "each":
        return [np.concatenate(pieces, axis=1)[0] for pieces in parts]
    # The rule joins the scores of several pieces as it does several steps.
    return np.concatenate([readout.scores(np.stack(pieces, axis=1), rule) for pieces in parts])


def check_readout(net: Network, y: Array) -> None:
    """Refuse labels for each step if the network answers once for each sample. `y` is as `Split.y`."""
    labels_each_step = y.ndim == (3 if y.dtype.kind == "f" else 2)
    if labels_each_step and net.readout != "each":
        raise InputError(
            "The data has a label for each step, but the network gives one answer for each sample: use --readout each."
        )


def measure(scores: Scores, y: Array) -> float:
    """Return the accuracy over all that is labelled or, for real targets, R². `y` is as `Split.y`.

    If there is an answer for each step but one label for each sample, every step is held to that label.
    """
    is_regression = y.dtype.kind == "f"
    if isinstance(scores, list):
        pairs = zip(y, scores, strict=True)
        y = np.concatenate([_for_each_step(labels, len(steps), is_regression) for labels, steps in pairs])
        scores = np.concatenate(scores)
    if is_regression:
        return _r_squared(scores, y)
    is_labelled = y != NO_LABEL
    if not is_labelled.any():
        raise InputError("None of these samples has a labelled step.")
    return float((scores.argmax(axis=1) == y)[is_labelled].mean())


def _for_each_step(labels: Array, n_steps: int, is_regression: bool) -> Array:
    """Return one sample's labels, with one for each of its steps."""
    has_steps = np.ndim(labels) == (2 if is_regression else 1)
    return labels[:n_steps] if has_steps else np.broadcast_to(labels, (n_steps, *np.shape(labels)))


def _r_squared(predicted: Array, targets: Array) -> float:
    """Return the share of the targets' variance that is explained, as the mean over the outputs whose targets vary."""
    shares = []
    for estimate, target in zip(predicted.T, targets.T.astype(float), strict=True):
        is_known = ~np.isnan(target)
        if is_known.any() and target[is_known].var() > 0:
            shares.append(1 - ((estimate - target)[is_known] ** 2).mean() / target[is_known].var())
    if not shares:
        raise InputError("The targets of these samples do not vary, so there is no R² to give.")
    return float(np.mean(shares))
