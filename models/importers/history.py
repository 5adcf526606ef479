"""Signals over time: earlier steps fed back, filters written by hand, and whether two signals are the same.

A *signal* is one layer's values, as a linear function of what populations emit. A network has one signal for a layer at
all steps, but a model's loop may not: at its first step, zeros stand in for the spikes that it feeds back. The signal
of the last step serves for all steps if it gives what the others gave. To test that, both are evaluated with random
activity in place of the input and of the model's neurons. The answer therefore does not depend on the example.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from spikerig.models.importers.builder import Builder, Signal
from spikerig.models.ir.projections import Projection
from spikerig.models.neurons import Integrator
from spikerig.support.arrays import Array
from spikerig.support.errors import UnsupportedError

_N_DRAWS = 3  # of random activity
_TOLERANCE = 1e-9
CHANGES_OVER_TIME = (
    "what it is given is computed in another way from step to step. "
    "That happens if one neuron module serves two layers, so that its state is shared, or if weights depend on the step"
)


class History:
    """What is known of how the populations in a `Builder` depend on time.

    Attributes:
        free: The populations whose activity is not worked out here: the input, and those of the neuron modules.
    """

    def __init__(self, builder: Builder, port: str, is_still: bool) -> None:
        """`port` names the input. `is_still` says that it emits the same at every step."""
        self.free = {port}
        self._builder = builder
        self._still_port = port if is_still else None
        self._filters: set[str] = set()
        self._activity: dict[tuple[str, int], Array] = {}
        self._random = np.random.default_rng(0)

    def delayed(self, x: Signal, steps: int) -> Signal:
        """Return `x` as it was `steps` ago. Its bias and its still terms do not change, so they are not delayed."""
        terms = [term if self._is_still(term.source) else replace(term, delay=term.delay + steps) for term in x.terms]
        return replace(x, terms=tuple(terms))

    def filtered(self, name: str, x: Signal, decay: Array) -> Signal:
        """Add leaky integrators that emit `y[t] = decay * y[t - 1] + x[t]`, and return what they emit."""
        y = self._builder.add(name, Integrator(x.shape, voltage_decay=decay), x)
        self._filters.add(y.source)
        return y

    def settle(self, by_step: Mapping[int, Signal]) -> tuple[Signal, dict[int, Array]]:
        """Find the one signal that stands for a layer at all steps.

        Returns:
            That signal, and the constants that must be added to it at those steps at which it is not enough.
        """
        last_step = max(by_step)
        settled = by_step[last_step]
        checks = [(step, signal) for step, signal in by_step.items() if signal is not settled]
        if last_step > 1 and by_step.get(last_step - 1, settled) is not settled:
            checks.append((last_step, by_step[last_step - 1]))  # a signal that still grows would fail in a longer run

        corrections = {}
        for step, signal in checks:
            if signal.size != settled.size:
                raise UnsupportedError(CHANGES_OVER_TIME)
            wanted = self._evaluate(signal, step).reshape(_N_DRAWS, *settled.shape)
            difference = wanted - self._evaluate(settled, step)
            tolerance = _TOLERANCE * max(1, np.abs(wanted).max())
            if np.abs(difference).max() <= tolerance:
                continue
            if np.ptp(difference, axis=0).max() > tolerance or step == last_step:
                raise UnsupportedError(CHANGES_OVER_TIME)
            corrections[step] = difference[0]
        return settled, corrections

    def _incoming(self, name: str) -> list[Projection]:
        return [projection for projection in self._builder.projections if projection.target == name]

    def _is_still(self, name: str) -> bool:
        if self._still_port is None or name in self.free or name in self._filters:
            return name == self._still_port
        return all(self._is_still(projection.source) for projection in self._incoming(name))

    def _evaluate(self, x: Signal, step: int) -> Array:
        total: Array = np.zeros((_N_DRAWS, *x.shape)) + x.bias
        for term in x.terms:
            if term.delay <= step:
                total = total + term.apply(self._emitted(term.source, step - term.delay), x.shape)
        return total

    def _emitted(self, name: str, step: int) -> Array:
        key = (name, 0 if name == self._still_port else step)
        if key not in self._activity:
            self._activity[key] = self._draw(name) if name in self.free else self._work_out(name, step)
        return self._activity[key]

    def _draw(self, name: str) -> Array:
        population = self._builder.populations[name]
        values = self._random.random((_N_DRAWS, *population.shape))
        return values.round() if population.emits_spikes else values

    def _work_out(self, name: str, step: int) -> Array:
        neurons = self._builder.neurons[name]
        drive = Signal(name, neurons.shape, tuple(self._incoming(name)))
        state = neurons.at_rest(_N_DRAWS)
        first_step = 0 if name in self._filters else step  # only a filter has a memory
        for each_step in range(first_step, step + 1):
            emitted = neurons.step(state, self._evaluate(drive, each_step), integer=False)
        return np.asarray(emitted, float)
