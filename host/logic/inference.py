"""Marginals from spikes. The host supplies Bernoulli streams, and counts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from spikerig.models.arrays import Array, as_count
from spikerig.models.logic.factor_graph import Evidence, FactorGraph
from spikerig.models.logic.message_passing import SpikingGraph
from spikerig.sim import progress
from spikerig.sim.backend import Backend, find_backend, run

# With no `steps` given, runs grow through these lengths until the answer is precise, or the next is too much work.
_LENGTHS = (4096, 16_384, 65_536, 262_144)
_MAX_NEURON_STEPS = 4e9
_PRECISE, _TRUSTED = 0.005, 0.02  # half-widths of an interval
_STREAM_BYTES, _MAX_CHAIN_BYTES = 2**27, 2**31


@dataclass(frozen=True)
class Inference:
    """P(x = 1) for each variable, with a 95 % interval (variables, 2) for the rate of its neuron.

    `messages` has each factor's to each of its variables, if they were compiled in. With `has_loops`, the rates
    only approximate the marginals. `unsettled` lists the variables for which the run was too short to trust.
    """

    marginals: Array
    intervals: Array
    messages: Array
    has_loops: bool
    unsettled: list[int]
    steps: int
    chains: int


def infer(
    graph: FactorGraph | SpikingGraph,
    evidence: Evidence | None = None,
    target: str | Backend = "engine",
    *,
    steps: int | None = None,
    chains: int = 16,
    seed: int = 0,
) -> Inference:
    """Run belief propagation in spikes, as independent `chains` of `steps` steps, and count their last three quarters.

    Successive spikes are correlated, so the interval comes from the spread between the chains.
    """
    compiled = graph if isinstance(graph, SpikingGraph) else SpikingGraph(graph)
    backend, rng, n = find_backend(target), np.random.default_rng(seed), compiled.graph.n_variables
    priors = np.tile(compiled.graph.observed(evidence), (as_count(chains, "chains", 2, 4096), 1))
    # Chains that start at opposite ends agree only once they have forgotten that. A loop could freeze at either.
    has_loops = compiled.graph.has_loops(evidence)
    starts = None if has_loops else np.arange(chains) % 2
    size = sum(population.size for population in compiled.net.populations.values())
    affordable = [length for length in _LENGTHS if length * chains * size <= _MAX_NEURON_STEPS] or _LENGTHS[:1]
    # A simulator or a link takes hundreds of times as long for a step, so there a longer run must be asked for.
    default = affordable if backend.name == "engine" else _LENGTHS[:1]
    for length in default if steps is None else [as_count(steps, "steps", 8, _MAX_CHAIN_BYTES // size)]:
        early, late = np.concatenate(
            list(map(_rates, spike_batches(compiled, priors, length, backend, rng, starts))), axis=1
        )
        rates = (early + 2 * late) / 3
        mean, margin = _interval(rates)
        if starts is not None:  # where the two starts still differ, the truth may lie at either of them
            gap = np.abs(rates[::2].mean(axis=0) - rates[1::2].mean(axis=0)) / 2
            margin += np.where(gap > margin, gap, 0)
        drift, drift_margin = _interval(late - early, confidence=1 - 0.01 / n)
        is_drifting = np.abs(drift) > np.maximum(drift_margin, _PRECISE)
        if margin.max() <= _PRECISE and not is_drifting.any():
            break
    # A rare state may not have shown at all, in which case the chains agree only by luck.
    margin = np.maximum(margin, 100 / (length * chains))
    intervals = np.stack([mean - margin, mean + margin], axis=1)[:n].clip(0, 1)
    is_known = np.isin(priors[0], (0, 1))
    intervals[is_known] = mean[:n, None][is_known]
    unsettled = np.flatnonzero(((margin > _TRUSTED) | is_drifting | (length < 1024))[:n] & ~is_known).tolist()
    return Inference(mean[:n], intervals, mean[n:], has_loops, unsettled, length, chains)


def spike_batches(
    compiled: SpikingGraph,
    priors: Array,
    n_steps: int,
    backend: Backend,
    rng: np.random.Generator,
    starts: Array | None = None,
) -> Iterator[Array]:
    """Yield the output spikes for (samples, variables) priors, as many samples at a time as memory allows."""
    batch = max(_STREAM_BYTES // (n_steps * compiled.net["lines"].size) // 2 * 2, 2)
    for i in progress.track(range(0, len(priors), batch), f"Running {n_steps:,} steps"):
        samples = slice(i, i + batch)
        streams = compiled.streams(priors[samples], n_steps, rng, None if starts is None else starts[samples])
        yield run(compiled.net, streams, backend).output


def _rates(spikes: Array) -> Array:
    """Return each chain's rates in its second quarter, and in its second half."""
    n_steps = spikes.shape[1]
    return np.stack([part.mean(axis=1) for part in np.split(spikes, [n_steps // 4, n_steps // 2], axis=1)[1:]])


def _interval(samples: Array, confidence: float = 0.95) -> tuple[Array, Array]:
    quantile = stdtrit(len(samples) - 1, (1 + confidence) / 2)
    return samples.mean(axis=0), quantile * samples.std(axis=0, ddof=1) / len(samples) ** 0.5
