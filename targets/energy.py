"""Count what a network does on given input, and estimate the energy that a chip would spend on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from spikerig.models import chips
from spikerig.models.arrays import Array
from spikerig.models.network import Network
from spikerig.models.passes import isolate
from spikerig.models.plasticity import STDP
from spikerig.models.populations import Graded
from spikerig.sim import progress
from spikerig.sim.engine import Engine
from spikerig.sim.signals import Inputs, Signals, encode, extent

_CHUNK = 2**24  # neuron-steps held at once


@dataclass(frozen=True)
class Work:
    """One population's means for each inference. `peak_sum` is its accumulator's greatest value, if integer."""

    population: str
    spikes: float
    synaptic_operations: float
    peak_sum: int | None


@dataclass(frozen=True)
class Cost:
    """Means for each inference. The energy, in joules, runs from every neuron inactive to every one active."""

    spikes: float
    synaptic_operations: float
    neuron_updates: int
    estimated_energy: tuple[float, float]
    accumulator_overflows: Sequence[str]
    populations: Sequence[Work]


def measure(net: Network, inputs: Inputs) -> Cost:
    """Run `inputs` on the engine. A synaptic operation is one spike, binary or graded, through one non-zero weight."""
    return count(net, encode(net, inputs))


def count(net: Network, signals: Signals) -> Cost:
    """Do as `measure`, on input that is encoded already."""
    engine = Engine()
    (n_samples, n_steps), n_neurons = extent(signals), sum(p.size for p in net.neurons.values())
    probes = {name: (_Probe(net, name, counts=True), _Probe(net, name, counts=False)) for name in net.neurons}
    spikes, operations, peaks = (dict.fromkeys(net.neurons, 0.0) for _ in range(3))
    batch = max(_CHUNK // (n_steps * n_neurons), 1)
    for i in progress.track(range(0, n_samples, batch), "Counting"):
        known = {name: x[i : i + batch] for name, x in signals.items()}
        known |= engine.run(net, known, list(net.neurons), voltages=False).activity
        for name, (counter, summer) in probes.items():
            spikes[name] += np.count_nonzero(known[name]) / n_samples
            operations[name] += float(counter(known).sum()) / n_samples
            if net.integer:
                peaks[name] = max(
                    peaks[name],
                    np.abs(summer(known)).max() / (chips.ACTIVATION_UNIT if name in net.lifs else 1),
                )
    work = [
        Work(name, spikes[name], operations[name], int(peaks[name]) if net.integer else None) for name in net.neurons
    ]
    total, updates = sum(operations.values()), n_neurons * n_steps
    low, high = (total * chips.SYNAPTIC_OPERATION_ENERGY + updates * each for each in chips.NEURON_UPDATE_ENERGY)
    overflows = [name for name, peak in peaks.items() if peak > chips.ACCUMULATOR_MAX]
    return Cost(sum(spikes.values()), total, updates, (low, high), overflows, work)


class _Probe:
    """Graded units in a population's place, which show the sum that it receives or count the terms of that sum."""

    def __init__(self, net: Network, name: str, counts: bool) -> None:
        part, self.drivers = isolate(net, name)
        projections = [p.static(p.extreme) if isinstance(p, STDP) else p for p in part.projections]
        projections = [replace(p, weight=p.weight != 0, exponent=0) if counts else p for p in projections]
        self.counts = counts
        self.net = Network({**part.populations, name: Graded(net[name].shape)}, projections, name)

    def __call__(self, known: Signals) -> Array:
        signals = {port: known[source] for port, source in self.drivers.items()}
        signals = {port: x != 0 for port, x in signals.items()} if self.counts else signals
        return Engine().run(self.net, signals, [self.net.output], voltages=False).activity[self.net.output]
