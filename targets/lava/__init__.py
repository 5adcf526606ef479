"""The `lava` target: stock Lava processes on Lava's own simulator, in an environment of their own."""

from __future__ import annotations

import itertools
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from spikerig.models.arrays import Array
from spikerig.models.errors import TargetError
from spikerig.models.network import Network
from spikerig.models.passes import stages
from spikerig.models.projections import Conv, Projection
from spikerig.sim import progress
from spikerig.sim.backend import Backend, Link, Trace, empty_trace, run_in_stages
from spikerig.sim.signals import Signals, extent, signal_dtype
from spikerig.targets.lava import environment, plan
from spikerig.targets.lava.session import Session

# Each Lava process is an OS process with about 10 descriptors, and steps slow down faster than they add up.
_STAGE_PROJECTIONS = 12
_STAGE_SYNAPSES = 60_000_000
_MAX_PROCESSES = 400


class Lava(Backend):
    """Runs on Lava's fixed-point models, or its floating-point ones for a float network.

    `python` names an interpreter that has Lava, as does SPIKERIG_LAVA_PYTHON. By default spikerig makes one.
    """

    name = "lava"
    on_chip = False

    def __init__(self, python: str | os.PathLike[str] | None = None) -> None:
        self._python = python or os.environ.get("SPIKERIG_LAVA_PYTHON") or None

    @property
    def is_managed(self) -> bool:
        """Whether Lava runs in the environment that spikerig makes."""
        return self._python is None

    def python(self) -> Path:
        """Return the interpreter that runs Lava, after making its environment if need be."""
        if sys.platform == "win32":
            raise TargetError("Lava's worker needs Linux or macOS: on Windows, run spikerig under WSL.")
        if self._python is None:
            return environment.managed_python()
        if found := shutil.which(self._python) or shutil.which(Path(self._python, "bin", "python")):
            return Path(found).absolute()
        raise TargetError(f"--lava-python must name a Python interpreter, and {self._python} is not one.")

    def missing(self) -> str | None:
        try:
            self.python()
        except TargetError as error:
            return str(error)
        return None

    def obstacles(self, net: Network) -> list[str]:
        parts = _stages(net)
        return [reason for part in parts for reason in plan.obstacles(part) + _too_many_processes(part)]

    def run(self, net: Network, signals: Signals, record: Sequence[str], voltages: bool) -> Trace:
        return run_in_stages(self, _stages(net), self._run_stage, signals, record, voltages)

    def connect(self, net: Network) -> Link:
        self.refuse(plan.obstacles(net) + _too_many_processes(net))  # a closed loop cannot run in stages
        return LavaLink(net, self._session(net, [net.output], None, 1000), {})

    def _session(self, net: Network, record: Sequence[str], period: int | None, n_steps: int) -> Session:
        lowered = plan.lower(net, record, period, () if self.on_chip else _to_unroll(net, n_steps))
        return Session(self.python(), replace(lowered, on_chip=self.on_chip))

    def _run_stage(self, net: Network, signals: Signals, record: Sequence[str], voltages: bool) -> Trace:
        n_samples, n_steps = extent(signals)
        record = list(dict.fromkeys([*record, *(p.target for p in net.plastic.values())]))
        trace, streams = empty_trace(net, n_samples, n_steps, record, voltages), plan.can_stream(net)
        duration = n_samples * n_steps + len(net.neurons)
        with closing(self._session(net, record, n_steps if streams else None, duration)) as session:
            for samples in [range(n_samples)] if streams else [range(i, i + 1) for i in range(n_samples)]:
                session.rest()
                _stream(session, net, signals, samples, trace)
        return trace


class LavaLink(Link):
    """A closed loop with a session, which may have ports of its own that take `constants`."""

    def __init__(self, net: Network, session: Session, constants: Signals) -> None:
        super().__init__(net)
        self._session, self._constants = session, constants

    def close(self) -> None:
        super().close()
        self._session.close()

    def _step(self, signals: Signals) -> Array:
        ((activity, _),) = self._session.advance(range(1), lambda name, _: (signals | self._constants)[name][0, 0])
        return activity[self.net.output].astype(signal_dtype(self.net, self.net.output))

    def _reset(self) -> None:
        self._session.rest()


def _stream(session: Session, net: Network, signals: Signals, samples: range, trace: Trace) -> None:
    """Feed samples back to back, and file each population's steps under the network's own time."""
    n_steps = extent(signals)[1]
    starts, length = {port["name"]: port["start"] for port in session.plan.outputs}, len(samples) * n_steps

    def inputs(name: str, t: int) -> Array:
        return signals[name][samples[t // n_steps], t % n_steps] if t < length else np.zeros(signals[name].shape[2:])

    duration = length + max(starts.values())

    def steps() -> Iterator[tuple[Signals, Signals]]:
        """Pause at the last step of each population that learns, since it would go on learning."""
        ends = {p: length + starts[p.target] for p in net.plastic.values()}
        for begin, end in itertools.pairwise(sorted({0, *ends.values(), duration})):
            yield from session.advance(range(begin, end), inputs, voltages=bool(trace.voltages))
            learned = session.weights() if ends else {}
            for p in (p for p in ends if ends[p] == end):
                trace.weights[p.name][samples[0]] = learned[p.name][plan.synapse_places(net, p)]

    for step, t in zip(steps(), progress.track(range(duration), "  steps"), strict=True):
        for arrays, values in zip(trace[:2], step, strict=True):
            for name, x in values.items():
                if 0 <= (own := t - starts[name]) < length:
                    arrays[name][samples[own // n_steps], own % n_steps] = x


def _stages(net: Network) -> list[Network]:
    return list(stages(net, _STAGE_PROJECTIONS, _STAGE_SYNAPSES))


def _too_many_processes(net: Network) -> list[str]:
    needed = len(net.populations) + len(net.projections)
    if needed <= _MAX_PROCESSES:
        return []
    return [f"{needed} Lava processes would have to run together, and the limit is {_MAX_PROCESSES}"]


def _to_unroll(net: Network, n_steps: int) -> list[Projection]:
    """Pick the convolutions that the simulator runs sooner as sparse matrices.

    Its Conv calls SciPy once for each pair of channels. Costs are in nanoseconds, and only their ratio matters.
    """

    def gain(conv: Conv) -> float:
        n_pairs, n_synapses = conv.weight.shape[0] * conv.weight.shape[1], net.n_synapses(conv)
        as_conv = n_steps * (n_pairs * 10_000 + n_synapses * 3 * conv.stride[0] * conv.stride[1])
        return float(as_conv - n_synapses * (100 + n_steps))

    return [p for p in net.projections if isinstance(p, Conv) and net.n_synapses(p) <= _STAGE_SYNAPSES and gain(p) > 0]
