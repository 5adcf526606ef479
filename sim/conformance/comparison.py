"""Tally how a peer's traces differ from the engine's, and keep the first difference.

A *peer* is another backend, or a recording. A *trace* is the activity, voltages and learned weights of one run.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.ir.plasticity import STDP
from spikerig.sim.backend import Trace
from spikerig.sim.conformance.sampling import pick
from spikerig.sim.conformance.tolerances import TermSizes, relative_tolerance
from spikerig.sim.conformance.verdicts import Mismatch, Quantity
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError


@dataclass
class Comparison:
    """A running tally of how a peer's traces differ from the `expected` one.

    Voltages and learned weights are compared only where both sides have them.

    Attributes:
        net: The network that both sides ran.
        expected: What the engine computed.
        spikes: How many of the engine's spikes, and values other than zero, have been compared.
        neurons: How many neurons have been compared. `voltages` and `weights` count likewise.
        mismatches: How many neuron-steps and learned weights differ.
        tolerance: The widest relative tolerance that any float value was given.
        first: The earliest mismatch.
        populations: The populations whose activity has been compared.
        with_voltages: The populations whose voltages have been compared.
        learned: The plastic projections whose weights have been compared.
        differing: The populations that have a mismatch.
    """

    net: Network
    expected: Trace
    spikes: int = 0
    neurons: int = 0
    voltages: int = 0
    weights: int = 0
    mismatches: int = 0
    tolerance: float = 0.0
    first: Mismatch | None = None
    populations: list[str] = field(default_factory=list)
    with_voltages: list[str] = field(default_factory=list)
    learned: list[str] = field(default_factory=list)
    differing: list[str] = field(default_factory=list)

    def add(self, actual: Trace, slack: Mapping[str, Array] | None = None, neurons: Array | None = None) -> None:
        """Compare every array in `actual`.

        `slack` is how much further each voltage may differ, or each value of a population that emits its voltage.
        With `neurons`, the arrays hold only those neurons.
        """
        for name in self.net.neurons:
            self._add_population(name, actual, (slack or {}).get(name), neurons)
        for name, projection in self.net.plastic.items():
            if name in actual.weights and name in self.expected.weights:
                self._add_weights(projection, actual.weights[name], neurons)

    def _add_population(self, name: str, actual: Trace, slack: Array | None, neurons: Array | None) -> None:
        wrong = np.zeros((), bool)
        if name in actual.activity:
            expected = _selected(self.expected.activity[name], neurons)
            quantity: Quantity = "spike" if self.net[name].emits_spikes else "value"
            value_slack = slack if quantity == "value" else None
            wrong = self._compare(name, quantity, expected, actual.activity[name], value_slack, neurons)
            if name not in self.populations:  # a file may hold the output under both of its names
                self.populations.append(name)
                self.spikes += int(np.count_nonzero(expected))
                self.neurons += expected.shape[2]
        if name in actual.voltages and name in self.expected.voltages:
            expected = _selected(self.expected.voltages[name], neurons)
            wrong = wrong | self._compare(name, "voltage", expected, actual.voltages[name], slack, neurons)
            if name not in self.with_voltages:
                self.with_voltages.append(name)
                self.voltages += expected.size
        self._count_mismatches(name, wrong)

    def _compare(
        self, name: str, quantity: Quantity, expected: Array, given: Array, slack: Array | None, neurons: Array | None
    ) -> Array:
        """Return where one array differs, as (samples, steps, neurons)."""
        what = f"The {quantity}s of '{name}'"
        shape = (*expected.shape[:2], *(self.net[name].shape if neurons is None else neurons.shape))
        if given.dtype.kind not in "biuf":
            raise InputError(f"{what} must be numbers, not {given.dtype}.")
        if given.shape not in (shape, expected.shape):
            raise InputError(f"{what} have shape {given.shape}, but this run's have {shape}.")
        given = given.reshape(expected.shape)
        allowed = 0 if slack is None else slack.reshape(expected.shape)
        if quantity == "spike" or self.net.integer:
            differs = expected != given if slack is None else _exceeds(expected, given, allowed)
        else:
            share = self._tolerance_for(given, what)
            differs = _exceeds(expected, given, allowed + share * np.abs(expected))
            # The true tolerance is a share of the summed magnitudes of a value's terms, which are slow to work out.
            # They are never less than the value's own magnitude, so whatever passed the test above needs no more.
            if differs.any():
                sizes = _selected(self._term_sizes.of(name), neurons)
                differs = _exceeds(expected, given, allowed + share * sizes + np.finfo(np.float32).tiny)
        if differs.any():
            self._keep_if_first(name, quantity, differs, expected, given, neurons)
        return np.asarray(differs)

    def _add_weights(self, projection: STDP, given: Array, neurons: Array | None) -> None:
        what = f"The weights of '{projection.name}'"
        synapses = np.arange(len(projection.post))
        if neurons is not None:
            synapses = synapses[np.isin(projection.post, neurons)]
        expected = self.expected.weights[projection.name][:, synapses]
        if given.shape != expected.shape or given.dtype.kind not in "iuf":
            raise InputError(f"{what} must be numbers of shape {expected.shape}.")
        allowed = 0 if self.net.integer else self._tolerance_for(given, what) * abs(projection.limit)
        differs = _exceeds(expected, given, allowed)
        self.learned.append(projection.name)
        self.weights += differs.size
        self._count_mismatches(projection.target, differs)
        if not differs.any():
            return
        sample, column = _first_of(differs)
        # Weights are compared after the last step, so a mismatch already found in the same sample is the earlier one.
        if self.first is None or sample < self.first.sample:
            neuron = int(projection.post[synapses[column]])
            self.first = Mismatch(
                population=projection.target,
                sample=sample,
                step=self.expected.activity[projection.target].shape[1] - 1,
                neuron=neuron,
                index=self._index(projection.target, neuron),
                quantity="weight",
                expected=float(expected[sample, column]),
                actual=float(given[sample, column]),
                source=(projection.source, int(projection.pre[synapses[column]])),
            )

    @cached_property
    def _term_sizes(self) -> TermSizes:
        return TermSizes(self.net, self.expected)

    def _tolerance_for(self, given: Array, what: str) -> float:
        """Return the relative tolerance for an array, and keep the widest for the verdict."""
        share = relative_tolerance(given, what)
        self.tolerance = max(self.tolerance, share)
        return share

    def _count_mismatches(self, name: str, differs: Array) -> None:
        self.mismatches += int(differs.sum())
        if differs.any() and name not in self.differing:
            self.differing.append(name)

    def _index(self, name: str, neuron: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(neuron, self.net[name].shape)))

    def _keep_if_first(
        self, name: str, quantity: Quantity, differs: Array, expected: Array, given: Array, neurons: Array | None
    ) -> None:
        """Keep the earliest mismatch. Within a step, that is the one in the population that is updated first."""
        at = _first_of(differs)
        sample, step, column = at
        if self.first is None or (sample, step) < (self.first.sample, self.first.step):
            neuron = column if neurons is None else int(neurons.flat[column])
            index = self._index(name, neuron)
            self.first = Mismatch(name, sample, step, neuron, index, quantity, float(expected[at]), float(given[at]))


def _selected(x: Array, neurons: Array | None) -> Array:
    """Return an array as (samples, steps, neurons), with all of its neurons or the given ones."""
    return x.reshape(*x.shape[:2], -1) if neurons is None else pick(x, neurons.ravel())


def _exceeds(expected: Array, given: Array, allowed: Array | float) -> Array:
    """Tell where two arrays are further apart than is allowed. NaN and infinity always are."""
    distance = np.abs(expected - given)
    return np.asarray(~(np.isfinite(distance) & (distance <= allowed)))


def _first_of(differs: Array) -> tuple[int, ...]:
    """Return the index of the first true value, in C order."""
    return tuple(map(int, np.unravel_index(differs.argmax(), differs.shape)))
