"""Record what a network's populations emit, in float units, for the steps that fit weights to it.

Neurons add up their input over time, so an error that lasts matters more than one that is gone a step later. Weights
are therefore fitted to *frames*: the means of the activity over a few steps.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.sim.backend import Backend, run
from spikerig.sim.conformance.agreement import activity_gain
from spikerig.sim.signals import Signals, encode, extent
from spikerig.support.arrays import Array

STEPS_IN_FRAME = 4
_VALUES_IN_BATCH = 2**23
_MOST_FRAME_VALUES = 2**27
_FEWEST_SAMPLES = 16


class Summary(NamedTuple):
    """What some populations emitted, by name.

    Attributes:
        frames: The frames, as (samples, frames, *shape).
        messages: How many spikes, or values other than zero, each neuron sends in a sample.
    """

    frames: Signals
    messages: Signals


@dataclass(frozen=True)
class Recorder:
    """Records the float network `floats` on the engine, or else its integer form `deployed` on the backend `target`."""

    floats: Network
    deployed: Network | None = None
    target: str | Backend = "engine"

    def record(self, samples: Array, names: Collection[str]) -> Signals:
        """Return what the populations or ports in `names` emit, as (samples, steps, *shape)."""
        net = self.deployed or self.floats
        recording = run(net, samples, self.target, record=[name for name in names if name in net.neurons])
        activity = encode(self.floats, samples)
        for name, emitted in recording.items():
            activity[name] = emitted if net[name].emits_spikes else emitted / activity_gain(net, name)
        return {name: activity[name] for name in names}

    def summarise(self, samples: Array, names: Collection[str]) -> Summary:
        """Record `names` a batch at a time, and keep only a summary. Use only as many samples as fit in memory."""
        values_in_sample = values_per_sample(self.floats, samples, names)
        samples = samples[: max(_MOST_FRAME_VALUES * STEPS_IN_FRAME // values_in_sample, _FEWEST_SAMPLES)]
        batch_size = max(_VALUES_IN_BATCH // values_in_sample, _FEWEST_SAMPLES)

        frames: dict[str, list[Array]] = {name: [] for name in names}
        messages = {name: np.zeros(self.floats[name].shape) for name in names}
        for first in range(0, len(samples), batch_size):
            for name, emitted in self.record(samples[first : first + batch_size], names).items():
                frames[name].append(as_frames(emitted))
                messages[name] += (emitted != 0).sum(axis=(0, 1), dtype=np.int32) / len(samples)
        return Summary({name: np.concatenate(frames.pop(name)) for name in names}, messages)


def values_per_sample(net: Network, samples: Array, names: Collection[str]) -> int:
    """Count the values that the populations in `names` emit over one of the `samples`."""
    _, n_steps = extent(encode(net, samples[:_FEWEST_SAMPLES]))
    return max(n_steps * sum(net[name].size for name in names), 1)


def as_frames(activity: Array) -> Array:
    """Turn (samples, steps, ...) into (samples, frames, ...)."""
    starts = range(0, activity.shape[1], STEPS_IN_FRAME)
    means = [activity[:, start : start + STEPS_IN_FRAME].mean(axis=1, dtype=np.float32) for start in starts]
    return np.stack(means, axis=1)
