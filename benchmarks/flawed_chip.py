"""A plug-in target with planted faults, for `evolve` to correct. Only `run` reads them."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from spikerig import Backend, Conv, Dense, Network, Trace
from spikerig.sim.engine import Engine

NEVER_REACHED = 2**23 - 1  # as a threshold, since a voltage saturates there


@dataclass
class FlawedChip(Backend):
    """Runs an integer network as an analogue chip might. Each population of LIF neurons has faults of its own.

    Attributes:
        gain_spread: The standard deviation of the logarithm of each channel's synaptic gain.
        threshold_spread: The same for each single neuron's threshold.
        dead_share: The share of the neurons that never fire.
        dead_channel_share: The share of the channels in which none does.
        seed: Picks one chip out of many.
    """

    gain_spread: float = 0.3
    threshold_spread: float = 0.05
    dead_share: float = 0.02
    dead_channel_share: float = 0.0
    seed: int = 0

    name = "flawed"
    kinds = Engine.kinds
    later_fields = Engine.later_fields

    def run(self, net: Network, signals: dict[str, np.ndarray], record: Sequence[str], voltages: bool) -> Trace:
        return Engine().run(self._with_faults(net), signals, record, voltages)

    def _with_faults(self, net: Network) -> Network:
        populations = dict(net.populations)
        gains = {}
        for name, lif in net.lifs.items():
            rng = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
            n_channels = lif.shape[0]
            gains[name] = rng.lognormal(0, self.gain_spread, n_channels)
            threshold = np.rint(lif.threshold * rng.lognormal(0, self.threshold_spread, lif.shape))
            threshold[rng.random(lif.shape) < self.dead_share] = NEVER_REACHED
            threshold[rng.random(n_channels) < self.dead_channel_share] = NEVER_REACHED
            populations[name] = replace(lif, threshold=threshold)

        projections = []
        for projection in net.projections:
            if projection.target in gains and isinstance(projection, Conv | Dense):
                weight = (projection.weight.T * gains[projection.target]).T
                projection = replace(projection, weight=np.rint(weight))
            projections.append(projection)
        return replace(net, populations=populations, projections=projections)
