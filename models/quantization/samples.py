"""The samples on which the quantiser is calibrated, and the measures that are taken on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.ir.readout import scores
from spikerig.support.arrays import Array

# Runs a network on an array for each port. It returns what the ports and the named populations emit.
Simulator: TypeAlias = Callable[[Network, Mapping[str, Array], Collection[str]], Mapping[str, Array]]

FEWEST_SAMPLES = 4  # so that each of the three parts has one
_MOST_SAMPLES = 1024
_MAX_BYTES = 2**28  # of the activity of all populations on all the samples that are used
_BYTES_OF_VALUE = 8  # a spike takes 1


class Parts(NamedTuple):
    """Samples to fit the rounding on, others to compare a layer's roundings on, and others for the last check."""

    fit: Samples
    trial: Samples
    held_out: Samples


class Closeness(NamedTuple):
    """How closely an integer network follows the float one.

    Attributes:
        agrees: For each answer, whether it is the same.
        error: The root mean square of the difference in the output's scores, over that of the float scores.
    """

    agrees: Array
    error: float

    def beats(self, other: Closeness) -> bool:
        """Tell whether this has the lower error, and loses no more answers against `other` than chance explains.

        An answer that is nearly a tie flips at the least change, so a few of them cannot outweigh the error.
        """
        n_lost = int((other.agrees & ~self.agrees).sum())
        n_won = int((self.agrees & ~other.agrees).sum())
        deviation_by_chance = math.sqrt(n_lost + n_won)
        return self.error < other.error and n_lost - n_won <= deviation_by_chance


@dataclass(frozen=True)
class Samples:
    """Input for each port, as (samples, steps, *shape), with a way to run a network on it."""

    inputs: Mapping[str, Array]
    simulate: Simulator

    @property
    def n_samples(self) -> int:
        """The number of samples."""
        return len(next(iter(self.inputs.values())))

    @property
    def n_steps(self) -> int:
        """The length of each sample."""
        return int(next(iter(self.inputs.values())).shape[1])

    def split(self, net: Network) -> Parts:
        """Draw as many samples as the memory allows for recording `net`, and deal them out.

        Half are for the fit, and a quarter for each of the other parts. Very long samples are cut short.
        """
        step_bytes = sum(each.size * (1 if each.emits_spikes else _BYTES_OF_VALUE) for each in net.populations.values())
        n_steps = min(self.n_steps, max(_MAX_BYTES // (FEWEST_SAMPLES * step_bytes), 1))
        n_used = min(max(_MAX_BYTES // (n_steps * step_bytes), FEWEST_SAMPLES), _MOST_SAMPLES, self.n_samples)
        drawn = np.random.default_rng(0).permutation(self.n_samples)[:n_used]  # data is often sorted by class
        parts = np.split(drawn, [n_used // 2, n_used * 3 // 4])
        return Parts(*(self._only(np.sort(chosen), n_steps) for chosen in parts))

    def activity(self, net: Network) -> Mapping[str, Array]:
        """Return what every population of `net` emits."""
        return self.simulate(net, self.inputs, net.neurons.keys())

    def scores(self, net: Network) -> Array:
        """Return the output's scores by the network's readout rule, in the float network's units."""
        output = self.simulate(net, self.inputs, [net.output])[net.output]
        neurons = net.neurons[net.output]
        gain = neurons.gain if net.integer and not neurons.emits_spikes else 1.0
        return scores(output, net.readout) / gain

    def _only(self, chosen: Array, n_steps: int) -> Samples:
        inputs = {}
        for name, x in self.inputs.items():
            is_still = x.strides[1] == 0  # a picture that is shown at every step is copied only once
            copied = x[chosen, : 1 if is_still else n_steps]
            inputs[name] = np.broadcast_to(copied, (len(chosen), n_steps, *x.shape[2:]))
        return replace(self, inputs=inputs)


def closeness(float_scores: Array, integer_scores: Array) -> Closeness:
    """Compare two networks' scores. Those of the float network must not all be zero."""
    agrees = float_scores.argmax(axis=-1) == integer_scores.argmax(axis=-1)
    error = np.linalg.norm(integer_scores - float_scores) / np.linalg.norm(float_scores)
    return Closeness(agrees, float(error))
