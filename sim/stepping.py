"""Backends that can stop after any step and go on. They can run closed loops, and long samples in pieces.

*Signals* are the encoded input, by population, as (samples, steps, *shape). A *trace* is what a backend recorded.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.sim.backend import Backend, Link, Trace, empty_trace
from spikerig.sim.signals import Signals, extent, signal_dtype
from spikerig.support.arrays import Array

# Takes one sample through the one step in the signals, and returns a new array of what the output emits in that step.
Step: TypeAlias = Callable[[Signals], Array]


class Simulation(ABC):
    """A batch of samples on its way through time, starting from rest."""

    @abstractmethod
    def advance(self, signals: Signals, trace: Trace) -> None:
        """Run the next steps, whose input is `signals`, and fill in the activity and the voltages of `trace`."""

    @abstractmethod
    def final_weights(self) -> dict[str, Array]:
        """End the run, and return what each plastic projection has learned."""


class SteppingBackend(Backend):
    """A backend whose subclass provides only `begin`. Batches and closed loops are built on that method."""

    @abstractmethod
    def begin(self, net: Network, n_samples: int) -> Simulation:
        """Start `n_samples` samples from rest."""

    def run(self, net: Network, signals: Signals, record: Sequence[str], voltages: bool) -> Trace:
        _, n_steps = extent(signals)
        (trace,) = self.run_in_pieces(net, [signals], n_steps, record, voltages)
        return trace

    def run_in_pieces(
        self, net: Network, windows: Iterable[Signals], n_steps: int, record: Sequence[str], voltages: bool
    ) -> Iterator[Trace]:
        """Run samples of `n_steps` whose input comes a window of steps at a time, and yield each window's trace.

        Only the last trace has the learned weights.
        """
        simulation = None
        steps_done = 0
        for signals in windows:
            n_samples, window_steps = extent(signals)
            if simulation is None:
                simulation = self.begin(net, n_samples)
            trace = empty_trace(net, n_samples, window_steps, record, voltages)
            simulation.advance(signals, trace)
            steps_done += window_steps
            yield trace._replace(weights=simulation.final_weights() if steps_done == n_steps else {})

    def connect(self, net: Network) -> Link:
        return LocalLink(net, lambda: partial(_advance_one_step, net, self.begin(net, 1)))


def _advance_one_step(net: Network, simulation: Simulation, signals: Signals) -> Array:
    trace = empty_trace(net, 1, 1, [net.output], voltages=False)
    simulation.advance(signals, trace)
    output: Array = trace.activity[net.output][0, 0]
    return output


class LocalLink(Link):
    """A closed loop around one sample, which `start` begins from rest. Each output is held back for `latency` steps."""

    def __init__(self, net: Network, start: Callable[[], Step]) -> None:
        super().__init__(net)
        self._start = start
        self._reset()

    def _reset(self) -> None:
        output = self.net.output
        self._next_output = self._start()
        self._answers = deque(np.zeros((self.latency, *self.net[output].shape), signal_dtype(self.net, output)))

    def _step(self, signals: Signals) -> Array:
        self._answers.append(self._next_output(signals))
        answer: Array = self._answers.popleft()
        return answer
