"""The engine: the fast, exact reference against which every other backend is compared."""

from __future__ import annotations

import os
import sys
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
from numba import config

from spikerig.models.arrays import Array
from spikerig.models.network import Network
from spikerig.sim import progress
from spikerig.sim.backend import Backend, Link, Trace, empty_trace
from spikerig.sim.engine import onednn
from spikerig.sim.engine.program import Program, Simulation
from spikerig.sim.engine.synapses import Gather, Synapses
from spikerig.sim.signals import Signals, extent, signal_dtype

_CHUNK = 2**20  # neuron-steps of the widest layer in one piece of work: enough to hide Python, and still cached
_WORTH_A_THREAD = 2**15  # neuron-steps below which handing rows to another thread costs more than it saves
_WORTH_IMPORTING_TORCH = 5e11  # synapse-steps, which take the event-driven kernel a few seconds
_programs: dict[tuple[int, bool], Program] = {}


class Engine(Backend):
    """Runs any network on the CPU, on as many threads as `NUMBA_NUM_THREADS` allows: by default, every core."""

    name = "engine"

    def run(self, net: Network, signals: Signals, record: Sequence[str], voltages: bool) -> Trace:
        n_samples, n_steps = extent(signals)
        program = _compiled(net, _pays_to_use_onednn(net, n_samples * n_steps))
        trace = empty_trace(net, n_samples, n_steps, record, voltages)
        span = min(max(_CHUNK // program.widest, 16), n_steps)
        n_chunks = -(-n_samples // max(_CHUNK // (program.widest * span), 1))
        if n_samples * span * program.widest >= _WORTH_A_THREAD:
            n_chunks = min(n_chunks + -n_chunks % config.NUMBA_NUM_THREADS, n_samples)

        def run_chunk(i: int) -> None:
            samples = slice(i * n_samples // n_chunks, (i + 1) * n_samples // n_chunks)
            simulation = Simulation(program, span < n_steps, _spread_rows if n_chunks == 1 else None)
            for t in range(0, n_steps, span):
                steps = slice(t, t + span)
                simulation.advance({name: x[samples, steps] for name, x in signals.items()}, trace.of(samples, steps))
            for name, weights in simulation.final_weights().items():
                trace.weights[name][samples] = weights

        chunks = map(run_chunk, [0]) if n_chunks == 1 else _pool(os.getpid()).map(run_chunk, range(n_chunks))
        for _ in progress.track(range(n_chunks), "Running on the engine"):
            next(chunks)
        return trace

    def connect(self, net: Network) -> Link:
        return _EngineLink(net)


class _EngineLink(Link):
    def __init__(self, net: Network) -> None:
        super().__init__(net)
        self._reset()

    def _reset(self) -> None:
        silence = np.zeros((self.latency, *self.net[self.net.output].shape), signal_dtype(self.net, self.net.output))
        self._simulation, self._answers = (
            Simulation(_compiled(self.net, use_onednn=False), carries=True),
            deque(silence),
        )

    def _step(self, signals: Signals) -> Array:
        trace = empty_trace(self.net, 1, 1, [self.net.output], voltages=False)
        self._simulation.advance(signals, trace)
        self._answers.append(trace.activity[self.net.output][0, 0])
        answer: Array = self._answers.popleft()
        return answer


def _pays_to_use_onednn(net: Network, n_steps: int) -> bool:
    """Both ways are exact, so the choice changes only the speed."""
    if not (net.integer and onednn.is_available()):
        return False
    return "torch" in sys.modules or n_steps * net.total_synapses > _WORTH_IMPORTING_TORCH


def _compiled(net: Network, use_onednn: bool) -> Program:
    """Compile a network once for as long as it lives. Its identity is the key, since hashing it takes time."""
    if (key := (id(net), use_onednn)) not in _programs:
        _programs[key] = Program(net, use_onednn)
        weakref.finalize(net, _programs.pop, key, None)
    return _programs[key]


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """Return this process's threads: a forked child has none of its parent's."""
    return ThreadPoolExecutor(config.NUMBA_NUM_THREADS, "spikerig")


def _spread_rows(synapses: Synapses, x: Array, drive: Array) -> None:
    """Share one sample's steps among the threads."""
    is_heavy = isinstance(synapses, Gather) and drive.size >= _WORTH_A_THREAD
    n_parts = min(config.NUMBA_NUM_THREADS, len(x)) if is_heavy else 1
    parts = [slice(i * len(x) // n_parts, (i + 1) * len(x) // n_parts) for i in range(n_parts)]
    others = [_pool(os.getpid()).submit(synapses, x[rows], drive[rows]) for rows in parts[1:]]
    synapses(x[parts[0]], drive[parts[0]])
    for other in others:
        other.result()
