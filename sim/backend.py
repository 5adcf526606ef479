"""The one interface behind the engine, the oracles and the targets, and the functions that run a network on it.

The *engine* is this project's fast simulator, an *oracle* is a third party's simulator, and a *target* is any backend
that a user can name. A `Backend` runs whole batches, and may offer a `Link` for a closed loop. `docs/backends.md` shows
how to add one.

A *port* is an input population. *Signals* are what populations emit, by name, as (samples, steps, *shape).
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Self, final

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.ir.plasticity import STDP
from spikerig.models.ir.projections import Conv, Dense, OneToOne, Sparse
from spikerig.models.neurons import LIF, Graded, Input
from spikerig.models.passes import retime
from spikerig.sim.recording import Activity, Recording
from spikerig.sim.recording.events import LEAST_SAVING, PackedSpikes
from spikerig.sim.signals import Inputs, Signals, encode, extent, signal_dtype
from spikerig.sim.signals.step_input import StepEncoder
from spikerig.support.arrays import Array, check_free_memory
from spikerig.support.errors import InputError, TargetError, UnsupportedError, check_choice
from spikerig.support.versions import UNKNOWN

_FLOAT_BYTES = 8  # of a voltage or a learned weight
# A population's spikes are packed if the run has at least this many steps, and their array would be this large.
_LONG_RUN_STEPS = 128
_LARGE_ARRAY_BYTES = 2**24


class Trace(NamedTuple):
    """What a backend computed.

    Attributes:
        activity: What each recorded population emitted, as (samples, steps, *shape).
        voltages: The voltages after any reset, in the same shape, if they were asked for.
        weights: Each plastic projection's final weights, as (samples, synapses) in float64.
    """

    activity: Signals
    voltages: Signals
    weights: Mapping[str, Array] = MappingProxyType({})

    def of(self, samples: slice, steps: slice = slice(None)) -> Trace:
        """View some of the samples and steps."""
        return Trace(
            activity={name: x[samples, steps] for name, x in self.activity.items()},
            voltages={name: x[samples, steps] for name, x in self.voltages.items()},
            weights={name: x[samples] for name, x in self.weights.items()},
        )


class Replay(NamedTuple):
    """What a backend computed when the engine's spikes drove it.

    Attributes:
        trace: Its activity and voltages.
        slack: How far each voltage may differ from the engine's, since the backend rounds differently.
    """

    trace: Trace
    slack: Signals


class StepCost(NamedTuple):
    """A device's own count of what its steps took, without the time to send input and output.

    Attributes:
        n_steps: The number of steps that were counted.
        total: What all of them took.
        longest: What the slowest one took.
        unit: "seconds", or "instructions" on an emulated board.
    """

    n_steps: int
    total: float
    longest: float
    unit: str

    def plus(self, other: StepCost | None) -> StepCost:
        """Return the cost of these steps and of `other`'s together."""
        if other is None:
            return self
        return StepCost(
            self.n_steps + other.n_steps, self.total + other.total, max(self.longest, other.longest), self.unit
        )


class Backend(ABC):
    """Something that runs networks. A plug-in subclasses it, under the entry point `spikerig.backends`."""

    name: str
    # The exact types of population and projection that it runs. A subclass of one is another kind, and is refused.
    # These are the kinds of release 0.1.0, which a plug-in that declares nothing was written for. Never add to them.
    kinds: ClassVar[frozenset[type]] = frozenset({Input, LIF, Graded, Dense, OneToOne, Sparse, Conv, STDP})
    # Which of the kinds' `later_fields` it honours, such as "start_voltage". Release 0.1.0 had none.
    later_fields: ClassVar[frozenset[str]] = frozenset()
    # Above this many synapses, `conform` checks a sample of each population's neurons.
    max_synapses: float = float("inf")
    # What the steps of all its batches so far have taken, if the device counts that.
    step_cost: StepCost | None = None

    def missing(self) -> str | None:
        """Say why the backend cannot be used on this machine, and how to get it. None means that it can."""
        return None

    def describe_version(self) -> str:
        """Name the software that computes the spikes, with its version, for the report of `conform`.

        By default, that is the package whose entry point provides the backend.
        """
        for point in installed_backends().values():
            if point.dist and point.name == self.name:
                return f"{point.dist.name} {point.dist.version}"
        return UNKNOWN

    def obstacles(self, net: Network) -> list[str]:
        """List what in `net` the backend cannot run, as clauses such as "'h' has a refractory period".

        An override need not look at `kinds`.
        """
        return self.undeclared_kinds(net)

    def supports(self, kind: type) -> bool:
        """Tell whether the backend runs this exact type of population or projection."""
        return kind in self.kinds

    @final
    def undeclared_kinds(self, net: Network) -> list[str]:
        """List the populations and projections of `net` whose exact type, or later fields, the backend lacks."""
        parts: list[tuple[str, object]] = [(f"'{name}'", population) for name, population in net.populations.items()]
        parts += [(str(projection), projection) for projection in net.projections]
        obstacles = [
            f"{label} is of the kind {type(part).__name__}, which {self.name} has not declared"
            for label, part in parts
            if not self.supports(type(part))
        ]
        for name, population in net.populations.items():
            undeclared = [field for field in population.later_fields_in_use if field not in self.later_fields]
            obstacles += [f"'{name}' has a {field}, which {self.name} has not declared" for field in undeclared]
        return obstacles

    @final
    def all_obstacles(self, net: Network) -> list[str]:
        """List why the backend cannot run `net`. Unlike an override of `obstacles`, this always checks `kinds`."""
        return self.undeclared_kinds(net) or self.obstacles(net)

    def caveats(self, net: Network) -> list[str]:
        """List what stays untested even if `net` conforms on this backend, as sentences for the report of `conform`."""
        return []

    @abstractmethod
    def run(self, net: Network, signals: Signals, record: Sequence[str], voltages: bool) -> Trace:
        """Run each sample from rest.

        Args:
            net: A network for which the backend has no obstacles.
            signals: What each port emits, already encoded, as (samples, steps, *shape).
            record: The populations whose activity to return.
            voltages: Whether to return their voltages too.
        """

    @property
    def can_pack_spikes(self) -> bool:
        """Whether `run_and_pack` may be called in place of `run`."""
        return False

    def run_and_pack(
        self, net: Network, signals: Signals, record: Sequence[str], voltages: bool, packed: Mapping[str, PackedSpikes]
    ) -> Trace:
        """Do as `run` does, but add the spikes of the populations in `packed` to that, and not to the trace."""
        raise UnsupportedError(f"{self.name} records only arrays, and cannot pack spikes.")

    def replay(self, net: Network, known: Signals) -> Replay | None:
        """Check a network that the backend cannot run freely. Return None if the backend cannot replay it either.

        `known` is what every population emitted on the engine. In a replay, each population takes its input from
        `known`, instead of from what the backend computed for the population's sources.
        """
        return None

    @property
    def can_replay(self) -> bool:
        """Whether the backend overrides `replay`."""
        return type(self).replay is not Backend.replay

    def connect(self, net: Network) -> Link:
        """Open a closed loop."""
        raise UnsupportedError(f"{self.name} runs whole batches only, and cannot step in a closed loop.")

    def check(self, net: Network) -> None:
        """Raise unless the backend is here and can run `net`."""
        if reason := self.missing():
            raise TargetError(reason)
        self.refuse(self.all_obstacles(net))

    def refuse(self, obstacles: Sequence[str]) -> None:
        """Raise an error that names the first of the `obstacles`, if there are any."""
        if obstacles:
            more = f" (and {len(obstacles) - 1} more)" if len(obstacles) > 1 else ""
            raise UnsupportedError(f"{self.name} cannot run this network: {obstacles[0]}{more}.")


class Link(ABC):
    """A closed loop: one sample that is given its input a step at a time.

    On a chip, each projection takes a step. So that every backend behaves alike, `step` always answers `latency`
    steps late, with zeros until then. A backend's subclass provides `_step` and `_reset`.
    """

    def __init__(self, net: Network) -> None:
        self.net = net
        self._closed = False
        self._encoder = StepEncoder(net)
        try:
            self.latency = retime(net).start[net.output]
        except UnsupportedError:  # no pipelined target can run it, so there is none to keep in step with
            self.latency = 0

    def step(self, x: Inputs) -> Array:
        """Feed one step of input, shaped like the port, and return one step of output."""
        self._check_open()
        return self._step(self._encoder.encode(x))

    def reset(self) -> None:
        """Bring the network back to rest."""
        self._check_open()
        self._reset()

    def close(self) -> None:
        """Release the backend. A closed link refuses further steps."""
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _step(self, signals: Signals) -> Array:
        """Run the one encoded step in `signals`, and return the output of `latency` steps ago."""

    @abstractmethod
    def _reset(self) -> None:
        """Bring the network back to rest."""

    def _check_open(self) -> None:
        if self._closed:
            raise TargetError("The link is closed.")


@cache
def installed_backends() -> dict[str, EntryPoint]:
    """Return the entry point of every backend, by name."""
    return {point.name: point for point in entry_points(group="spikerig.backends")}


@cache
def _backend_class(name: str) -> Any:
    return installed_backends()[name].load()


def find_backend(target: str | Backend) -> Backend:
    """Return the backend called `target`. In `name:argument`, the argument goes to its constructor."""
    if isinstance(target, Backend):
        return target
    name, _, argument = target.partition(":")
    if name not in installed_backends():
        raise InputError(f"There is no target '{name}'. There are: {', '.join(sorted(installed_backends()))}.")
    backend_class = _backend_class(name)
    if argument and backend_class.__init__ is object.__init__:
        raise InputError(f"The target '{name}' takes no argument, but was given '{argument}'.")
    backend: Backend = backend_class(argument) if argument else backend_class()
    return backend


def run(
    net: Network,
    inputs: Inputs,
    target: str | Backend = "engine",
    record: str | Iterable[str] = (),
    voltages: bool = False,
) -> Recording:
    """Run a batch of samples, each from rest, and return what the network did.

    Args:
        net: The network.
        inputs: An array of (samples, steps, *shape), or a mapping with one for each port. A network that states its
            `steps` also takes still samples, as (samples, *shape).
        target: A backend or its name, such as "engine", "reference" or "lava".
        record: The populations to record beside the output, or "all".
        voltages: Whether to record their voltages too.

    Example:
        >>> recording = spikerig.run(net, images, target="lava", record="all")
        >>> recording.predictions
    """
    backend = find_backend(target)
    signals = encode(net, inputs)
    names = recorded_names(net, record)
    packed = _spikes_to_pack(net, signals, names) if backend.can_pack_spikes else {}
    check_memory(net, signals, names, voltages, packed)
    backend.check(net)
    activity: Mapping[str, Array]
    if packed:
        trace = backend.run_and_pack(net, signals, names, voltages, packed)
        activity = Activity({name: packed[name] if name in packed else trace.activity[name] for name in names})
    else:
        trace = backend.run(net, signals, names, voltages)
        activity = trace.activity
    backend.refuse(unlearned(net, trace))
    origin = (net, signals)
    return Recording(activity, net.output, trace.voltages, backend.name, origin, dict(trace.weights), net.readout)


def _spikes_to_pack(net: Network, signals: Signals, record: Iterable[str]) -> dict[str, PackedSpikes]:
    """Choose the recorded populations whose spikes are worth packing, and return an empty store for each."""
    n_samples, n_steps = extent(signals)
    if n_steps < _LONG_RUN_STEPS:
        return {}
    packed = {}
    for name in record:
        population = net[name]
        if population.emits_spikes and n_samples * n_steps * population.size >= _LARGE_ARRAY_BYTES:
            packed[name] = PackedSpikes((n_samples, n_steps, *population.shape))
    return packed


def recorded_names(net: Network, record: str | Iterable[str]) -> list[str]:
    """List the populations that `record` asks for, and the output."""
    if record == "all":
        asked = list(net.neurons)
    else:
        asked = [record] if isinstance(record, str) else list(record)
    names = [net.output if name == "output" else name for name in asked]
    ports = net.inputs
    for name in names:
        check_choice("population", name, net.populations)
        if name in ports:
            raise InputError(f"'{name}' is an input: only neurons are recorded.")
    return list(dict.fromkeys([*names, net.output]))


def bytes_of(net: Network, record: Iterable[str], voltages: bool, n_steps: int) -> int:
    """Return the size of the recording of one sample of `n_steps`, with the populations in `record`."""
    step_bytes = 0
    for name in record:
        step_bytes += net[name].size * np.dtype(signal_dtype(net, name)).itemsize
        if voltages:
            step_bytes += net[name].size * _FLOAT_BYTES
    n_learned = sum(len(projection.weight) for projection in net.plastic.values())
    return step_bytes * n_steps + n_learned * _FLOAT_BYTES


def unlearned(net: Network, trace: Trace) -> list[str]:
    """List, as obstacles, the plastic projections for which `trace` has no weights.

    A backend that knows nothing of STDP runs them as static synapses, and the missing weights are the only sign.
    """
    return [f"{projection} learns by STDP" for name, projection in net.plastic.items() if name not in trace.weights]


def connect(net: Network, target: str | Backend = "engine") -> Link:
    """Open a closed loop with `net` on `target`, which is a backend or its name.

    Example:
        >>> with spikerig.connect(net) as link:
        ...     spikes = link.step(frame)
    """
    backend = find_backend(target)
    backend.check(net)
    return backend.connect(net)


def check_memory(
    net: Network, signals: Signals, record: Iterable[str], voltages: bool, packed: Collection[str] = ()
) -> None:
    """Refuse a recording that might not fit in memory, where the spikes of some populations may be `packed`."""
    n_samples, n_steps = extent(signals)
    needed = n_samples * bytes_of(net, record, voltages, n_steps)
    for name in packed:
        array_bytes = n_samples * n_steps * net[name].size
        needed -= array_bytes - array_bytes // LEAST_SAVING
    advice = "use fewer samples, record fewer populations, or take it in pieces with deploy or spikerig.stream"
    check_free_memory(needed, "Recording this", advice)


def empty_trace(
    net: Network, n_samples: int, n_steps: int, record: Sequence[str], voltages: bool, packed: Collection[str] = ()
) -> Trace:
    """Allocate the arrays that `Backend.run` returns, filled with zeros. Spikes that are `packed` get no array."""
    shapes = {name: (n_samples, n_steps, *net[name].shape) for name in record}
    with_voltage = net.with_voltage if voltages else {}
    return Trace(
        activity={name: np.zeros(shapes[name], signal_dtype(net, name)) for name in record if name not in packed},
        voltages={name: np.zeros(shape) for name, shape in shapes.items() if name in with_voltage},
        weights={name: np.zeros((n_samples, len(projection.weight))) for name, projection in net.plastic.items()},
    )
