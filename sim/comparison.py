"""Compare two traces, neuron by neuron and step by step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from spikerig.models.arrays import Array
from spikerig.models.errors import InputError
from spikerig.models.network import Network
from spikerig.models.plasticity import STDP
from spikerig.sim.backend import Trace
from spikerig.sim.verdicts import Mismatch, Quantity

# Two float64 simulators sum in different orders. Relative to a population's largest value, they agree to this.
FLOAT_TOLERANCE = 1e-9


@dataclass
class Comparison:
    """A running tally of how a backend's traces of `net` differ from the reference's."""

    net: Network
    reference: Trace
    spikes: int = 0
    neurons: int = 0
    weights: int = 0
    mismatches: int = 0
    first: Mismatch | None = None
    populations: list[str] = field(default_factory=list)
    differing: list[str] = field(default_factory=list)

    def add(self, actual: Trace, slack: Mapping[str, Array] | None = None, neurons: Array | None = None) -> None:
        """Compare every population in `actual`, which may hold only the given `neurons` of it."""
        for name in self.net.neurons:
            if name not in actual.activity:
                continue
            pairs: dict[Quantity, tuple[Array, Array]] = {
                "spike" if name in self.net.lifs else "value": (
                    self.reference.activity[name],
                    actual.activity[name],
                )
            }
            if name in actual.voltages and name in self.reference.voltages:
                pairs["voltage"] = self.reference.voltages[name], actual.voltages[name]
            wrong = np.zeros((), bool)
            for quantity, (expected, given) in pairs.items():
                expected = _flat(expected)[..., slice(None) if neurons is None else neurons]
                given = self._like(name, expected, given)
                allowed = _flat(slack[name]) if quantity == "voltage" and slack and name in slack else 0
                differs = self._differs(quantity, expected, given, allowed)
                if differs.any():
                    self._note(name, quantity, differs, expected, given, neurons)
                wrong = wrong | differs
                if quantity != "voltage":
                    self.spikes += int(np.count_nonzero(expected))
            self.populations.append(name)
            self.differing += [name] * bool(wrong.any())
            self.neurons += expected.shape[2]
            self.mismatches += int(wrong.sum())
        for name in filter(actual.weights.__contains__, self.reference.weights):
            self._add_weights(self.net.plastic[name], actual.weights[name], neurons)

    def _add_weights(self, p: STDP, given: Array, neurons: Array | None) -> None:
        synapses = np.arange(len(p.post)) if neurons is None else np.flatnonzero(np.isin(p.post, neurons))
        expected = self.reference.weights[p.name][:, synapses]
        if given.shape != expected.shape or given.dtype.kind not in "iuf":
            raise InputError(f"The weights of '{p.name}' must be numbers of shape {expected.shape}.")
        differs = self._differs("weight", expected, given, 0)
        self.weights += differs.size
        self.mismatches += int(differs.sum())
        if differs.any():
            self.differing += [p.target] * (p.target not in self.differing)
            sample, column = map(int, np.unravel_index(differs.argmax(), differs.shape))
            if self.first is None or sample < self.first.sample:  # a spike that differs comes before the last step
                neuron, source = int(p.post[synapses[column]]), (p.source, int(p.pre[synapses[column]]))
                where = sample, self.reference.activity[p.target].shape[1] - 1, neuron, self._index(p.target, neuron)
                values = float(expected[sample, column]), float(given[sample, column])
                self.first = Mismatch(p.target, *where, "weight", *values, source)

    def _index(self, name: str, neuron: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(neuron, self.net[name].shape)))

    def _like(self, name: str, expected: Array, given: Array) -> Array:
        if given.dtype.kind not in "biuf":
            raise InputError(f"The activity of '{name}' must be numbers, not {given.dtype}.")
        if given.shape not in (expected.shape, whole := (*expected.shape[:2], *self.net[name].shape)):
            raise InputError(f"The activity of '{name}' has shape {given.shape}, but this run's has {whole}.")
        return _flat(given)

    def _differs(self, quantity: Quantity, expected: Array, given: Array, allowed: Array | float) -> Array:
        if quantity != "spike" and not self.net.integer:
            precision = max(FLOAT_TOLERANCE, 100 * float(np.finfo(given.dtype).eps) if given.dtype.kind == "f" else 0)
            allowed = allowed + precision * np.abs(expected).max(initial=1)
        if not np.any(allowed):
            return np.asarray(expected != given)
        return np.asarray(~(np.abs(expected - given) <= allowed))  # so that NaN differs

    def _note(
        self, name: str, quantity: Quantity, differs: Array, expected: Array, given: Array, neurons: Array | None
    ) -> None:
        """Keep the earliest mismatch. Within a step, that is the one in the population that is updated first."""
        sample, step, column = at = tuple(map(int, np.unravel_index(differs.argmax(), differs.shape)))
        if self.first is None or (sample, step) < (self.first.sample, self.first.step):
            neuron = column if neurons is None else int(neurons[column])
            index = self._index(name, neuron)
            self.first = Mismatch(name, sample, step, neuron, index, quantity, float(expected[at]), float(given[at]))


def _flat(x: Array) -> Array:
    return x.reshape(*x.shape[:2], -1)
