"""The `reference` target: the equations of `docs/semantics.md` in plain NumPy, one step at a time.

It is written to be read, not to be fast. The engine must give the same spikes.

A *port* is an input population. A neuron's *drive* is the weighted sum of all that reaches it in one step.
"""

from __future__ import annotations

from collections import deque

import numpy as np

from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Projection
from spikerig.models.neurons import Neuron
from spikerig.models.passes import split_delays
from spikerig.sim.backend import Trace
from spikerig.sim.reference.plasticity import Learner, learner_of
from spikerig.sim.signals import Signals, extent
from spikerig.sim.stepping import Simulation, SteppingBackend
from spikerig.support.arrays import Array


class Reference(SteppingBackend):
    """Runs any kind of neuron by that kind's own `step`."""

    name = "reference"
    later_fields = frozenset({"reset_delay", "start_voltage"})

    def supports(self, kind: type) -> bool:
        return issubclass(kind, Neuron) or kind is Delayed or super().supports(kind)

    def begin(self, net: Network, n_samples: int) -> Simulation:
        return _Simulation(split_delays(net), n_samples)


class _Simulation(Simulation):
    """A batch of samples on its way through time."""

    def __init__(self, net: Network, n_samples: int) -> None:
        self.net = net
        self.n_samples = n_samples
        self.states = {name: neurons.at_rest(n_samples) for name, neurons in net.neurons.items()}
        self.learners: dict[Projection, Learner] = {
            projection: learner_of(net, projection, n_samples) for projection in net.plastic.values()
        }
        # What each projection has sent and is yet to deliver, oldest first. Every delay line starts empty.
        self.delay_lines: dict[Projection, deque[Array | float]] = {
            projection: deque([0.0] * projection.delay) for projection in net.projections
        }

    def advance(self, signals: Signals, trace: Trace) -> None:
        _, n_steps = extent(signals)
        for t in range(n_steps):
            emitted = self._step({name: x[:, t] for name, x in signals.items()})
            for name, activity in trace.activity.items():
                activity[:, t] = emitted[name]
            for name, voltages in trace.voltages.items():
                voltages[:, t] = self.states[name]["voltage"]

    def final_weights(self) -> dict[str, Array]:
        return {name: self.learners[projection].final_weights() for name, projection in self.net.plastic.items()}

    def _step(self, given: dict[str, Array]) -> dict[str, Array]:
        """Take one step, in which the ports emit `given`. Return what every population emits."""
        emitted = dict(given)
        for name, neurons in self.net.neurons.items():  # each comes after the sources that reach it with no delay
            drive = np.zeros((self.n_samples, *neurons.shape))
            for projection in self.net.incoming[name]:
                if projection.delay == 0:
                    drive += self._send(projection, emitted)
                else:
                    drive += self.delay_lines[projection].popleft()
            emitted[name] = neurons.step(self.states[name], drive, self.net.integer)

        for projection in self.net.projections:
            if projection.delay > 0:
                self.delay_lines[projection].append(self._send(projection, emitted))
        return emitted

    def _send(self, projection: Projection, emitted: dict[str, Array]) -> Array:
        """Return `2^exponent * W x` for what the projection's source emits in this step. A plastic one learns too."""
        x = emitted[projection.source].astype(np.float64)
        if projection in self.learners:
            total = self.learners[projection].step(x, emitted[projection.target])
        else:
            total = projection.apply(x, self.net[projection.target].shape)
        return total * 2.0**projection.exponent
