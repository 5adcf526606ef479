"""How far a float value may differ from the engine's. See `docs/conformance.md`.

Simulators add in different orders, and what rounding loses is in proportion to the terms of a sum, not to its
result, which may be nearly zero. So each value is allowed a fixed share of the size of its own terms: the sum of
their magnitudes. For example, 1000 - 999.9 is 0.1, but its terms have a size of 1999.9.

A *graded* population emits values instead of spikes.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.ir.plasticity import STDP
from spikerig.models.ir.projections import Projection
from spikerig.models.neurons import Graded, Input, Population
from spikerig.models.passes import UNBOUNDED, isolate
from spikerig.sim.backend import Trace
from spikerig.sim.engine import Engine
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError

_FLOAT64 = 1e-9
_FLOAT32 = 1e-5


def relative_tolerance(given: Array, what: str) -> float:
    """Return the share by which values of this type may differ. `what` names them if the type is refused."""
    if given.dtype.kind != "f" or given.dtype.itemsize >= 8:
        return _FLOAT64
    if given.dtype.itemsize == 4:
        return _FLOAT32
    raise InputError(f"{what} are {given.dtype}, which is too coarse to check: record them as float32 or float64.")


class TermSizes:
    """The size of the terms behind each graded value and voltage in the `expected` trace, worked out on first use."""

    def __init__(self, net: Network, expected: Trace) -> None:
        self._net = net
        self._expected = expected
        self._sizes: dict[str, Array] = {}

    def of(self, name: str) -> Array:
        """Return (samples, steps, *shape) sizes: of a spiking population's voltages, or of another one's values."""
        if self._net[name].emits_spikes:
            return self._measure(name)
        # A value's terms are its sources' terms. Measuring sources first avoids deep recursion in a long chain.
        for other, neurons in self._net.neurons.items():
            if name in self._sizes:
                break
            if other not in self._sizes and other in self._expected.activity and not neurons.emits_spikes:
                self._sizes[other] = self._measure(other)
        return self._sizes[name]

    def _measure(self, name: str) -> Array:
        population = self._net.neurons[name]
        emitted = self._expected.activity[name]
        values = np.abs(self._expected.voltages[name] if population.emits_spikes else emitted)
        drive = self._drive(name)
        # A peer may deliver a start voltage as input, as NEST does. Its rounding error then outlives a reset.
        drive[:, 0] += np.abs(population.parameters.get("start_voltage", 0))
        sizes = population.term_sizes(values, drive, emitted)
        if not population.emits_spikes and self._net.is_recurrent(self._component(name)):
            sizes = np.maximum.accumulate(sizes, axis=1)  # in a cycle, earlier rounding errors stay in the value
        # Through many layers, the terms of terms grow far faster than any real error does.
        # So cap each size at the largest value in its sample, or at 1 if that is more.
        largest = values.max(axis=tuple(range(1, values.ndim)), keepdims=True, initial=1)
        return np.asarray(np.minimum(sizes, largest))

    def _drive(self, name: str) -> Array:
        """Sum the magnitudes of all that a population receives. That is 0 if one of its sources is unknown."""
        part, drivers = isolate(self._net, name)
        if any(source not in self._expected.activity for source in drivers.values()):
            return np.zeros(self._expected.activity[name].shape)
        # The engine does the sum: graded units are driven by the magnitudes of the sources and of the weights.
        populations: dict[str, Population] = {name: Graded(part[name].shape)}
        signals = {}
        for port, source in drivers.items():
            populations[port] = Input(part[port].shape, kind="values", high=UNBOUNDED)
            is_graded = source in self._net.neurons and not self._net[source].emits_spikes
            if is_graded and source not in self._component(name):
                signals[port] = self.of(source)
            else:
                signals[port] = np.abs(self._expected.activity[source], dtype=float)
        magnitudes = Network(populations, [_magnitude(projection) for projection in part.projections], name)
        return Engine().run(magnitudes, signals, [name], voltages=False).activity[name]

    def _component(self, name: str) -> tuple[str, ...]:
        return next(names for names in self._net.components if name in names)


def _magnitude(projection: Projection) -> Projection:
    """Return a static projection with the greatest magnitude that each of these weights can have."""
    weight = np.abs(projection.extreme_weights)
    return projection.static(weight) if isinstance(projection, STDP) else replace(projection, weight=weight)
