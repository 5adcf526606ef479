"""Decode frames of a parity-check code in spikes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

from spikerig.host.logic.inference import spike_batches
from spikerig.models.arrays import Array, as_count
from spikerig.models.errors import InputError
from spikerig.models.logic.codes import Code
from spikerig.models.logic.message_passing import SpikingGraph
from spikerig.sim.backend import Backend, find_backend

MAX_STEPS = 65_536
_FIRST_ATTEMPT, _LONGEST_ATTEMPT = 512, 8192
_WINDOW = 64  # steps between looks at the checks, each of which counts the last two windows
# Streams that are nearly constant leave every node holding, so ratios are scaled to at most these medians in turn.
_MEDIANS = (2.5, 2.0, 3.0)


@dataclass(frozen=True)
class Decoding:
    """The (frames, length) bits, whether each frame's checks hold, and the steps until they did or it was given up."""

    bits: Array
    converged: Array
    steps: Array


@dataclass(frozen=True)
class ErrorRates:
    """The errors of both decoders on the same frames, at one level of noise."""

    eb_n0_db: float
    frames: int
    frame_errors: int
    bit_error_rate: float
    bp_frame_errors: int
    bp_bit_error_rate: float


def decode(
    code: Code, llr: ArrayLike, target: str | Backend = "engine", *, max_steps: int = MAX_STEPS, seed: int = 0
) -> Decoding:
    """Decode (frames, length) log-likelihood ratios, where positive means 0.

    A frame stops once its checks hold. Until then it starts afresh, for longer each time, up to `max_steps` in all.
    """
    llr, backend, rng = _as_ratios(llr, code), find_backend(target), np.random.default_rng(seed)
    compiled, bits = SpikingGraph(code.graph()), (llr < 0).astype(np.uint8)
    converged, steps = code.is_codeword(bits) & (llr != 0).all(axis=1), np.zeros(len(llr), int)
    backend.check(compiled.net)
    for attempt, length in enumerate(_attempts(as_count(max_steps, "max_steps", 2 * _WINDOW))):
        if not len(frames := np.flatnonzero(~converged)):
            break
        priors = _priors(llr[frames], _MEDIANS[attempt % len(_MEDIANS)])
        priors = np.where(compiled.graph.priors == 0.5, priors, compiled.graph.priors)  # a check of one bit fixes it
        outcomes = (_first_codeword(code, spikes) for spikes in spike_batches(compiled, priors, length, backend, rng))
        bits[frames], converged[frames], used = map(np.concatenate, zip(*outcomes, strict=True))
        steps[frames] += used
    return Decoding(bits, converged, steps)


def sweep(
    code: Code,
    levels: Sequence[float],
    n_frames: int,
    target: str | Backend = "engine",
    *,
    max_steps: int = MAX_STEPS,
    seed: int = 0,
) -> list[ErrorRates]:
    """Send random codewords at each Eb/N0 in dB, and decode them in spikes and in floating point."""
    rng, results = np.random.default_rng([seed, 1]), []
    for level in levels:
        words, llr = code.transmit(as_count(n_frames, "The number of frames", 1, 10**7), level, rng)
        ours = decode(code, llr, target, max_steps=max_steps, seed=seed).bits
        theirs = np.concatenate([code.belief_propagation(part) for part in np.array_split(llr, -(-llr.size // 2**20))])
        counts = [
            x for wrong in (ours != words, theirs != words) for x in (int(wrong.any(axis=1).sum()), float(wrong.mean()))
        ]
        results.append(ErrorRates(level, n_frames, *counts))  # type: ignore[arg-type]
    return results


def _as_ratios(llr: ArrayLike, code: Code) -> Array:
    llr = np.atleast_2d(llr)
    if llr.ndim != 2 or llr.shape[1] != code.length or not llr.size:
        raise InputError(f"The log-likelihood ratios must have shape (frames, {code.length}), not {llr.shape}.")
    if llr.dtype.kind not in "if" or np.isnan(llr).any():
        raise InputError("The log-likelihood ratios must be signed numbers, none of them NaN. Positive means 0.")
    return llr.astype(float)


def _attempts(budget: int) -> Iterator[int]:
    length = _FIRST_ATTEMPT
    while budget >= 2 * _WINDOW:
        yield (used := min(length, budget) // _WINDOW * _WINDOW)
        budget, length = budget - used, min(2 * length, _LONGEST_ATTEMPT)


def _priors(llr: Array, median: float) -> Array:
    # Erased and certain bits say nothing of the noise.
    typical = [np.median(sizes) if len(sizes := row[np.isfinite(row) & (row > 0)]) else median for row in np.abs(llr)]
    scale = np.minimum(median / np.array(typical), 1)[:, None]
    return np.asarray(expit(-llr * scale))


def _first_codeword(code: Code, spikes: Array) -> tuple[Array, Array, Array]:
    """Return each frame's first decision whose checks hold or, failing that, its majority over the whole run."""
    counts = spikes.reshape(len(spikes), -1, _WINDOW, code.length).sum(axis=2, dtype=np.uint8)
    whole_run = counts.mean(axis=1, keepdims=True) > _WINDOW / 2
    decisions = np.concatenate([counts[:, :-1] + counts[:, 1:] > _WINDOW, whole_run], axis=1)
    holds = code.is_codeword(decisions)
    converged = np.asarray(holds.any(axis=1))
    first = np.where(converged, holds.argmax(axis=1), holds.shape[1] - 1)
    return (
        decisions[np.arange(len(first)), first],
        converged,
        np.minimum((first + 2) * _WINDOW, spikes.shape[1]),
    )
