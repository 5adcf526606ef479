"""Populations that run step by step together: a cycle, or the whole of a circuit."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from spikerig.models.arrays import Array
from spikerig.models.network import Network
from spikerig.models.plasticity import STDP
from spikerig.models.populations import LIF, Graded, emits_spikes
from spikerig.models.projections import OneToOne, Sparse
from spikerig.sim.backend import Trace
from spikerig.sim.engine import layout, neurons
from spikerig.sim.engine.learning import Memory, Plasticity
from spikerig.sim.signals import Signals, extent, signal_dtype

_TINY = 16  # neurons and inputs, too few to fill a vector layer by layer
_MAX_RING = 2**22


def is_circuit(net: Network) -> bool:
    """Tell whether a network is all spikes, and so small or so sparse that it runs best as one cycle.

    A network that learns must, since its synapses follow their targets step by step.
    """
    if net.plastic:
        return True
    size = sum(population.size for population in net.populations.values())
    if not net.projections or not all(map(emits_spikes, net.populations.values())):
        return False
    is_sparse = all(isinstance(p, Sparse | OneToOne) for p in net.projections)
    return size <= _TINY or (is_sparse and size * (1 + max(p.delay for p in net.projections)) <= _MAX_RING)


class Circuit:
    """A whole network as one cycle, in which the inputs are units that repeat their drive."""

    def __init__(self, net: Network) -> None:
        self.inputs, self.shapes = list(net.inputs), {name: net[name].shape for name in [*net.inputs, *net.neurons]}
        self.cycle = compile_cycle(net, list(self.shapes))
        self.parts = dict(zip(self.shapes, map(slice, self.cycle.bounds, self.cycle.bounds[1:]), strict=True))
        self.dtype = np.result_type(*(signal_dtype(net, name) for name in self.shapes))
        first = {name: part.start for name, part in self.parts.items()}
        self.plasticity = Plasticity(net, first) if net.plastic else None

    def advance(
        self, now: int, state: Array, pending: Array, memory: Memory | None, signals: Signals, trace: Trace
    ) -> None:
        """Run the steps in `signals`, and fill in the arrays of `trace`."""
        drive, *more = (layout.to_engine(signals[name], self.shapes[name]) for name in self.inputs)
        shape = (*extent(signals), self.cycle.table.shape[1])
        out: Array = np.zeros(shape, self.dtype)
        voltages: Array = np.empty(shape if trace.voltages else (0, 0, 0))
        drive = np.concatenate([drive, *more], axis=2) if more else drive
        learning = self.plasticity and (self.plasticity.wiring, memory, self.plasticity.draws(now, shape[1]))
        neurons.recur(self.cycle, now, state, pending, drive, out, voltages, learning)
        for recorded, computed in zip(trace[:2], (out, voltages), strict=True):
            for name, array in recorded.items():
                array[...] = layout.from_engine(computed[..., self.parts[name]], self.shapes[name])


def compile_cycle(net: Network, names: Sequence[str]) -> neurons.Cycle:
    """Number the populations as one, and list the synapses among them by source neuron."""
    populations = [net.neurons.get(name) or Graded(net[name].shape) for name in names]
    bounds = np.cumsum([0, *(population.size for population in populations)])
    first = dict(zip(names, bounds, strict=False))
    inside = [p for name in names for p in net.incoming[name] if p.source in names]
    static = [p.static(p.weight * 0) if isinstance(p, STDP) else p for p in inside]  # those send their own spikes
    synapses = [(p, layout.fan_out(net, p).tocoo()) for p in static]
    sources = np.concatenate([first[p.source] + matrix.col for p, matrix in synapses])
    targets = np.concatenate([p.delay * bounds[-1] + first[p.target] + matrix.row for p, matrix in synapses])
    by_source = np.argsort(sources, kind="stable")
    return neurons.Cycle(
        np.array([neurons.rule(population, net.integer) for population in populations]),
        bounds,
        np.concatenate([neurons.table(population, net.integer, whole=True) for population in populations], axis=1),
        np.searchsorted(sources[by_source], np.arange(bounds[-1] + 1)).astype(np.uint64),
        targets[by_source].astype(np.uint64),
        np.concatenate([matrix.data for _, matrix in synapses])[by_source],
        depth=1 + max(p.delay for p in inside),
        is_restful=not net.plastic and all(map(_is_restful, populations)),
    )


def _is_restful(p: LIF | Graded) -> bool:
    if isinstance(p, Graded):
        return not p.bias.any()
    stays_below = p.reset == "value" and (p.threshold > np.maximum(p.reset_voltage, 0)).all()
    return bool(
        stays_below and not (p.refractory or p.voltage_bias.any() or p.current_bias.any() or p.current_decay.any())
    )
