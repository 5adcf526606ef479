"""A small task for recurrent networks that needs no download: which way does a tone sweep?

Each sample is the spike trains of a few channels, like those of a cochlea, across which a tone moves. Every class gives
each channel about the same number of spikes, so only their order in time tells the classes apart.
"""

from __future__ import annotations

import os

import numpy as np

from spikerig.support.arrays import Array

# The pitch at evenly spaced moments of the sweep, from 0 for the lowest channel to 1 for the highest.
_PATHS = {"rising": (0, 1), "falling": (1, 0), "peak": (0, 1, 0), "dip": (1, 0, 1)}
_N_STEPS = 40
_N_CHANNELS = 12
_SHORTEST_SWEEP = 20  # in steps
_PEAK_RATE = 0.8  # the chance of a spike in the channel that the tone is at
_NOISE_RATE = 0.02


def save_sweeps(path: str | os.PathLike[str], n_samples: int = 600, seed: int = 0) -> None:
    """Write sweeps to an `.npz` file that `train --model rsnn` takes. Their spikes are (samples, steps, channels)."""
    rng = np.random.default_rng(seed)
    pitch_paths = list(_PATHS.values())
    labels = np.arange(n_samples) % len(pitch_paths)
    spikes = np.stack([_sweep(pitch_paths[label], rng) for label in labels])
    np.savez(path, x=spikes, y=labels, class_names=list(_PATHS))


def _sweep(pitch_path: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Return one sample, whose sweep has a random start and length."""
    n_steps = rng.integers(_SHORTEST_SWEEP, _N_STEPS + 1)
    start = rng.integers(_N_STEPS - n_steps + 1)
    pitch = np.interp(np.linspace(0, 1, n_steps), np.linspace(0, 1, len(pitch_path)), pitch_path)
    distance = np.arange(_N_CHANNELS) - pitch[:, None] * (_N_CHANNELS - 1)
    rates = np.full((_N_STEPS, _N_CHANNELS), _NOISE_RATE)
    rates[start : start + n_steps] += _PEAK_RATE * np.exp(-(distance**2) / 2)
    return np.asarray(rng.random(rates.shape) < rates, np.uint8)
