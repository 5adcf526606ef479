"""The engine: the fast simulator on the CPU. It gives the results of `reference`, and other backends are held to it.

A network goes through three phases:

1. `paths.py` chooses how each population runs, and lists the choices in a *plan*. `describe_paths` shows its reasons.
2. `program.py` compiles the plan, with `stack.py`, `groups.py` and `synapses.py`, into data for the kernels.
3. The kernels, in the modules named `*_kernel.py`, run that data.

This module cuts a run into pieces that fit in the cache: *chunks* of samples, which threads run side by side, and
*spans* of steps, which follow one another. A closed loop goes through `loops.py` instead.

A *stage* is one population, or one cycle of them. A *circuit* is a whole network that runs step by step, without
stages. To *recruit* is to set idle threads to work on the same sample.
"""

from __future__ import annotations

import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple, Self

from numba import config

from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.ir.plasticity import STDP
from spikerig.models.ir.projections import Conv, Dense, OneToOne, Sparse
from spikerig.sim import stepping
from spikerig.sim.backend import Link, Trace, empty_trace
from spikerig.sim.engine import neurons, paths, threads
from spikerig.sim.engine.loops import start_loop
from spikerig.sim.engine.packing import Packer
from spikerig.sim.engine.paths import describe_paths
from spikerig.sim.engine.plan import ALL_FAST_PATHS, FastPaths, PathChoice
from spikerig.sim.engine.program import Program, Simulation
from spikerig.sim.recording.events import PackedSpikes
from spikerig.sim.signals import Signals, extent
from spikerig.support import progress
from spikerig.support.arrays import Array

__all__ = ["Engine", "FastPaths", "PathChoice", "describe_paths"]

_PIECE = 2**20  # neuron-steps of the widest stage in one span of one chunk: hides Python's overhead, yet fits the cache
_CIRCUIT_SPAN_FACTOR = 8  # a circuit keeps no activity between stages, so its spans can be longer
_WORTH_A_THREAD = 2**15  # neuron-steps, below which handing work to another thread costs more than it saves
_CHUNK_DELAY_BYTES = 2**24  # of delay lines in one chunk, unless one sample has more
_N_HELPERS = threads.N_PER_SAMPLE - 1  # beside the thread that recruits them


class _ProgramKey(NamedTuple):
    network_id: int  # hashing the network itself takes time
    may_stack: bool
    fast_paths: FastPaths


_programs: dict[_ProgramKey, Program] = {}
_accepted: weakref.WeakValueDictionary[tuple[type, int], Network] = weakref.WeakValueDictionary()


class Engine(stepping.SteppingBackend):
    """Runs a network on the CPU, on as many threads as `NUMBA_NUM_THREADS` allows: by default, every core."""

    name = "engine"
    kinds = frozenset({*neurons.FORMS, Dense, OneToOne, Sparse, Conv, Delayed, STDP})
    later_fields = frozenset({"reset_delay", "start_voltage"})
    fast_paths = ALL_FAST_PATHS

    @classmethod
    def with_fast_paths(cls, fast_paths: FastPaths) -> Self:
        """Return an engine that takes only the optional paths that `fast_paths` allows."""
        engine = cls()
        engine.fast_paths = fast_paths
        return engine

    def check(self, net: Network) -> None:
        """Check a network only once, since that takes as long as a short run, and a network never changes."""
        key = (type(self), id(net))
        if key not in _accepted:
            super().check(net)
            _accepted[key] = net

    def run(self, net: Network, signals: Signals, record: Sequence[str], voltages: bool) -> Trace:
        return self.run_and_pack(net, signals, record, voltages, packed={})

    @property
    def can_pack_spikes(self) -> bool:
        """A subclass that has its own `run` is never bypassed."""
        return type(self).run is Engine.run

    def run_and_pack(
        self, net: Network, signals: Signals, record: Sequence[str], voltages: bool, packed: Mapping[str, PackedSpikes]
    ) -> Trace:
        n_samples, n_steps = extent(signals)
        program = self._program(net, n_steps, voltages)
        is_only_a_stack = not program.stages and not packed
        if n_samples == 1 and program.stack and is_only_a_stack:  # it needs no chunks, spans or stages
            recruit = _recruit if n_steps * program.widest >= _WORTH_A_THREAD else None
            return Trace(program.stack.run_whole_network(net, signals, record, recruit), voltages={})
        trace = empty_trace(net, n_samples, n_steps, record, voltages, packed)
        span = min(_span(program), n_steps)
        is_worth_threads = n_samples * span * program.widest >= _WORTH_A_THREAD
        chunks = _cut_into_chunks(program, n_samples, span, is_worth_threads)
        # A single chunk leaves the other cores idle, so threads may share each of its samples.
        recruit = _recruit if is_worth_threads and len(chunks) == 1 else None
        cancelled = threading.Event()

        def run_chunk(samples: slice) -> None:
            if cancelled.is_set():
                return
            simulation = Simulation(program, carries=span < n_steps, recruit=recruit)
            own_signals = {name: values[samples] for name, values in signals.items()}
            packers = {name: Packer(spikes, samples, span) for name, spikes in packed.items()}
            _advance_in_spans(simulation, own_signals, trace.of(samples), packers, cancelled)
            for name, weights in simulation.final_weights().items():
                trace.weights[name][samples] = weights

        finished = map(run_chunk, chunks) if len(chunks) == 1 else _pool(os.getpid()).map(run_chunk, chunks)
        try:
            for _ in progress.track(range(len(chunks)), "Running on the engine"):
                next(finished)
        finally:
            cancelled.set()  # after Ctrl-C or an error, the other threads stop too
        return trace

    def begin(self, net: Network, n_samples: int) -> stepping.Simulation:
        return _InSpans(Simulation(self._program(net), carries=True, recruit=_recruit))

    def connect(self, net: Network) -> Link:
        """One step is too little work to share among threads, so a closed loop recruits none."""
        return stepping.LocalLink(net, lambda: start_loop(net, self._program(net)))

    def _program(self, net: Network, n_steps: int | None = None, voltages: bool = False) -> Program:
        """Compile a network for a run, once for as long as the network lives. `n_steps` is None if it is open-ended."""
        may_stack = paths.obstacle_to_stack(net, n_steps, voltages) is None
        key = _ProgramKey(id(net), may_stack, self.fast_paths)
        if key not in _programs:
            _programs[key] = Program(net, paths.choose_paths(net, n_steps, voltages, self.fast_paths))
            weakref.finalize(net, _programs.pop, key, None)
        return _programs[key]


class _InSpans(stepping.Simulation):
    """Advances a simulation a span of steps at a time, so that its scratch memory stays small."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation

    def advance(self, signals: Signals, trace: Trace) -> None:
        _advance_in_spans(self._simulation, signals, trace, packers={})

    def final_weights(self) -> dict[str, Array]:
        return self._simulation.final_weights()


def _span(program: Program) -> int:
    """Return the number of steps in a span."""
    if program.stack:  # it keeps no state between spans, so the run must be one span
        return sys.maxsize
    neuron_steps = _PIECE * _CIRCUIT_SPAN_FACTOR if program.circuit else _PIECE
    return max(neuron_steps // program.widest, paths.LEAST_SPAN)


def _cut_into_chunks(program: Program, n_samples: int, span: int, is_worth_threads: bool) -> list[slice]:
    """Return the samples of each chunk."""
    most_for_cache = _PIECE // (program.widest * span)
    most_for_delays = _CHUNK_DELAY_BYTES // max(program.delay_bytes, 1)
    most_samples = max(min(most_for_cache, most_for_delays), 1)
    n_chunks = math.ceil(n_samples / most_samples)
    if is_worth_threads:  # give each thread the same number of chunks
        chunks_per_thread = math.ceil(n_chunks / config.NUMBA_NUM_THREADS)
        n_chunks = min(chunks_per_thread * config.NUMBA_NUM_THREADS, n_samples)
    return [slice(i * n_samples // n_chunks, (i + 1) * n_samples // n_chunks) for i in range(n_chunks)]


def _advance_in_spans(
    simulation: Simulation,
    signals: Signals,
    trace: Trace,
    packers: Mapping[str, Packer],
    cancelled: threading.Event | None = None,
) -> None:
    _, n_steps = extent(signals)
    span = _span(simulation.program)
    for first in range(0, n_steps, span):
        if cancelled and cancelled.is_set():
            return
        steps = slice(first, min(first + span, n_steps))
        own_trace = trace.of(slice(None), steps)
        for name, packer in packers.items():
            own_trace.activity[name] = packer.zeros(steps)
        simulation.advance({name: values[:, steps] for name, values in signals.items()}, own_trace)
        for packer in packers.values():
            packer.pack(steps)


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """Return this process's thread pool. It is cached by process id, since a forked child inherits no threads."""
    return ThreadPoolExecutor(config.NUMBA_NUM_THREADS, "spikerig")


@cache
def _helper_pool(process_id: int) -> ThreadPoolExecutor:
    """Return a pool for recruits. They stay for as long as samples keep coming, so no chunk may wait behind them."""
    return ThreadPoolExecutor(_N_HELPERS, "spikerig-helper")


def _recruit(work: Callable[[], None]) -> None:
    for _ in range(_N_HELPERS):
        _helper_pool(os.getpid()).submit(work)
