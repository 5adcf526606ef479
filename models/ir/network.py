"""The network: named populations and the projections between them, validated and immutable.

This is the intermediate representation (IR). Every model and importer makes a `Network`, and every backend runs one.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from operator import attrgetter
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from spikerig.models.encoders import Encoder
from spikerig.models.ir import snn
from spikerig.models.ir.plasticity import STDP
from spikerig.models.ir.projections import Projection
from spikerig.models.ir.ranges import drive_bounds, output_range
from spikerig.models.ir.readout import READOUTS, Readout
from spikerig.models.neurons import LIF, Input, Neuron, Population
from spikerig.models.neurons.bounds import Range
from spikerig.support.arrays import Shape, as_count
from spikerig.support.errors import InputError, check_choice
from spikerig.support.files import existing_file
from spikerig.support.printout import Line, Part, Printable, Table, format_shape
from spikerig.support.text import counted

MAX_STEPS = 10**9
_NAME_PATTERN = r"\w[\w.-]{0,199}"
_SOURCES_SHOWN = 3  # of each population, in the printed table

Kind = TypeVar("Kind", bound=Population)
Node = TypeVar("Node")


class LayerSize(NamedTuple):
    """A population's `name`, `kind` and `shape`, its number of `neurons`, and the number of `synapses` into it."""

    name: str
    kind: str
    shape: Shape
    neurons: int
    synapses: int


@dataclass(frozen=True, eq=False, repr=False)
class Network(Printable):
    """A spiking network as plain data. `docs/semantics.md` says how it runs. It prints as a table of its layers.

    Attributes:
        populations: The inputs and the neurons, by name. They are kept in the order in which one step updates them.
        projections: The connections between them. They are kept sorted by target, source and delay.
        output: The name of the population whose activity is the network's result.
        integer: Whether it runs in the chip's arithmetic. Such a network cannot be made unless it is proven not to
            overflow.
        steps: The number of steps in a sample, if it is fixed. A sample may then be one image, shown at every step.
        classes: The names of the output's neurons, if it is a classifier.
        readout: How the output over time becomes an answer: its "sum", its "max", its "last" step, or "each" step.
        encoder: How a picture, a sound or events become input, if the network knows that.

    Example:
        >>> populations = {"in": Input(2), "and": LIF(1, threshold=1.5, voltage_decay=0)}
        >>> net = Network(populations, [Dense("in", "and", [[1, 1]])], output="and")
    """

    populations: Mapping[str, Population]
    projections: Sequence[Projection]
    output: str
    _: KW_ONLY
    integer: bool = False
    steps: int | None = None
    classes: Sequence[str] = ()
    readout: Readout = "sum"
    encoder: Encoder | None = None

    def __post_init__(self) -> None:
        self._check_populations()
        check_choice("readout", self.readout, READOUTS)
        projections = sorted(self.projections, key=attrgetter("target", "source", "delay"))
        self._set(projections=tuple(projections))
        self._set(integer=bool(self.integer))
        self._set(classes=tuple(str(name) for name in self.classes))
        if self.steps is not None:
            self._set(steps=as_count(self.steps, "steps", 1, MAX_STEPS))
        for projection in self.projections:
            self._check_projection(projection)

        in_update_order = {name: self[name] for name in itertools.chain.from_iterable(self.components)}
        self._set(populations=MappingProxyType(in_update_order))

        n_outputs = self[self.output].size
        if self.classes and len(self.classes) != n_outputs:
            raise InputError(f"{len(self.classes)} classes cannot name {n_outputs} outputs.")
        if self.integer:
            self._prove_no_overflow()

    def __getitem__(self, name: str) -> Population:
        check_choice("population", name, self.populations)
        return self.populations[name]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Network) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        kind = "integer" if self.integer else "float"
        n_neurons = sum(population.size for population in self.neurons.values())
        return f"<{kind} Network: {n_neurons:,} neurons in {len(self.neurons)} populations>"

    def printout(self) -> list[Part]:
        """Return a sentence on the whole network, and a table with a row for each population."""
        rows = []
        for name, kind, shape, n_neurons, n_synapses in self.layer_sizes:
            sources = dict.fromkeys(projection.source for projection in self.incoming[name])
            rows.append([name, kind, format_shape(shape), n_neurons, n_synapses, _first_few(list(sources))])
        table = Table(["Population", "Kind", "Shape", ">Neurons", ">Synapses", "From"], rows)
        output = f"Its output is '{self.output}', and its readout rule is '{self.readout}'."
        if self.steps:
            output += f" A sample has {counted(self.steps, 'step')}."
        return [Line(self.headline), Line(output), table.shortened()]

    @property
    def headline(self) -> str:
        """A sentence on the network's arithmetic and size."""
        arithmetic = "An integer" if self.integer else "A float"
        n_neurons = sum(population.size for population in self.neurons.values())
        size = f"{counted(n_neurons, 'neuron')} and {counted(self.total_synapses, 'synapse')}"
        bits = f" Its weights fit in {counted(self.weight_bits, 'bit')}." if self.weight_bits else ""
        return f"{arithmetic} network of {size}.{bits}"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a network as the bytes of its file."""
        return Network.from_bytes, (snn.to_bytes(self),)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Network:
        """Read the `.snn` file at `path`. `spikerig.load` reads the other formats too."""
        return cls.from_bytes(existing_file(path).read_bytes(), str(path))

    @classmethod
    def from_bytes(cls, data: bytes, origin: str = "The data") -> Network:
        """Read the content of a `.snn` file, and validate it as any other network. `origin` names it in an error."""
        return snn.parse(data, origin, cls)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the network to the `.snn` file at `path`, atomically."""
        snn.write(self, path)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the network's `.snn` file, as it is without a checksum."""
        return hashlib.sha256(snn.to_bytes(self)).hexdigest()

    @property
    def inputs(self) -> dict[str, Input]:
        """The populations through which input enters, which are also called ports."""
        return dict(self._inputs)

    @cached_property
    def _inputs(self) -> Mapping[str, Input]:
        """Each run asks for the inputs several times, and a deep network has many populations to look through."""
        return self._of_kind(Input)

    @property
    def neurons(self) -> dict[str, Neuron]:
        """Every population that is not an input."""
        return {name: population for name, population in self.populations.items() if isinstance(population, Neuron)}

    @property
    def spiking(self) -> dict[str, Neuron]:
        """The populations of neurons that emit spikes."""
        return {name: neurons for name, neurons in self.neurons.items() if neurons.emits_spikes}

    @property
    def with_voltage(self) -> dict[str, Neuron]:
        """The populations of neurons whose voltages can be recorded."""
        return {name: neurons for name, neurons in self.neurons.items() if neurons.has_voltage}

    @property
    def lifs(self) -> dict[str, LIF]:
        """The populations of LIF neurons, for backends that translate that kind. Other code uses `spiking`."""
        return self._of_kind(LIF)

    @cached_property
    def plastic(self) -> Mapping[str, STDP]:
        """The projections that learn, by name."""
        return {projection.name: projection for projection in self.projections if isinstance(projection, STDP)}

    @cached_property
    def incoming(self) -> Mapping[str, Sequence[Projection]]:
        """The projections that end at each population."""
        incoming: dict[str, list[Projection]] = {name: [] for name in self.populations}
        for projection in self.projections:
            incoming[projection.target].append(projection)
        return incoming

    @cached_property
    def components(self) -> Sequence[tuple[str, ...]]:
        """The populations' names, in groups: those that feed each other in a cycle share one, and the rest are alone.

        These are the graph's strongly connected components. A group comes after the groups that feed it. Within a
        group, a population comes after the sources that reach it with no delay.
        """
        undelayed = [(each.source, each.target) for each in self.projections if each.delay == 0]
        names = _in_order(sorted(self.populations), undelayed, "has no delay: give one of its projections one")
        edges = [(projection.source, projection.target) for projection in self.projections]
        labels = _component_labels(names, edges)

        members: dict[int, list[str]] = {}
        for name in names:
            members.setdefault(labels[name], []).append(name)
        between = [(labels[source], labels[target]) for source, target in edges if labels[source] != labels[target]]
        return tuple(tuple(members[label]) for label in _in_order(members, between))

    def is_recurrent(self, component: Sequence[str]) -> bool:
        """Tell whether some projection both starts and ends among the populations named in `component`."""
        sources = {projection.source for name in component for projection in self.incoming[name]}
        return not sources.isdisjoint(component)

    @cached_property
    def ranges(self) -> Mapping[str, Range]:
        """Proven bounds on what each population emits. A cycle with no spiking neuron has none, and is refused."""
        ranges: dict[str, Range] = {}
        for name in self.sources_first():
            ranges[name] = output_range(self[name], self.incoming[name], ranges, self.integer)
        return ranges

    def sources_first(self) -> list[str]:
        """Order the populations so that each one that emits values, not spikes, comes after all of its sources."""
        edges = [(each.source, each.target) for each in self.projections if not self[each.target].emits_spikes]
        return _in_order(self.populations, edges, "has no spiking neuron, so its values have no proven bound")

    def matrix(self, projection: Projection) -> sparse.csr_array:
        """Return a projection as a (target size, source size) float64 matrix, with its exponent applied."""
        matrix = projection.matrix(self[projection.source].shape, self[projection.target].shape)
        matrix = matrix.astype(np.float64)
        matrix.data *= 2.0**projection.exponent
        matrix.eliminate_zeros()
        return matrix

    def n_synapses(self, projection: Projection) -> int:
        """Count a projection's synapses."""
        return projection.n_synapses(self[projection.source].shape, self[projection.target].shape)

    @cached_property
    def total_synapses(self) -> int:
        """The number of synapses in the whole network."""
        return sum(layer.synapses for layer in self.layer_sizes)

    @cached_property
    def layer_sizes(self) -> Sequence[LayerSize]:
        """The size of each population, in the order in which a step updates them."""
        layers = []
        for name, population in self.populations.items():
            n_synapses = sum(self.n_synapses(projection) for projection in self.incoming[name])
            layers.append(LayerSize(name, type(population).__name__, population.shape, population.size, n_synapses))
        return tuple(layers)

    @cached_property
    def weight_bits(self) -> int | None:
        """The fewest bits that hold any weight of an integer network, without its exponent. A float one has None."""
        if not self.integer:
            return None
        return max((bits_of(projection) for projection in self.projections), default=1)

    def _of_kind(self, kind: type[Kind]) -> dict[str, Kind]:
        return {name: population for name, population in self.populations.items() if isinstance(population, kind)}

    def _set(self, **values: object) -> None:
        """Put checked values in place of the given ones, while the frozen dataclass is being made."""
        vars(self).update(values)

    def _check_populations(self) -> None:
        for name, population in self.populations.items():
            if not re.fullmatch(_NAME_PATTERN, name):
                raise InputError(f"A population's name is letters, digits, '_', '.' and '-', not {name!r}.")
            if not isinstance(population, Input | Neuron):
                raise InputError(f"'{name}' must be an Input, or a population of neurons such as LIF or Graded.")
        if not self.inputs:
            raise InputError("A network needs an Input, which sets the number of samples and steps.")
        if isinstance(self[self.output], Input):
            raise InputError(f"The output '{self.output}' is an input.")
        if "output" in self.neurons and self.output != "output":  # recordings use that name for the output
            raise InputError("Only the network's output may be named 'output'.")

    def _check_projection(self, projection: Projection) -> None:
        source = self[projection.source]
        target = self[projection.target]
        if isinstance(target, Input):
            raise InputError(f"{projection} ends at an input.")
        if not projection.fits(source.shape, target.shape):
            raise InputError(
                f"{projection} cannot join shape {source.shape} to {target.shape} "
                f"with {type(projection).__name__} weights of shape {projection.weight.shape}."
            )
        if self.integer and projection.weight.dtype != np.int16:
            raise InputError(f"The weights of {projection} must be whole 16-bit numbers in an integer network.")
        if isinstance(projection, STDP):
            if not (source.emits_spikes and target.emits_spikes):
                raise InputError(f"{projection} learns from spike times, so both of its ends must spike.")
            if self.plastic[projection.name] is not projection:
                raise InputError(f"Two plastic projections are called '{projection.name}': give each a name.")
            if self.integer:
                projection.check_integer()

    def _prove_no_overflow(self) -> None:
        """Refuse an integer network unless its numbers are whole, and fit the chip for every valid input."""
        for name, population in self.populations.items():
            drive = drive_bounds(population.shape, self.incoming[name], self.ranges)
            population.check_integer(name, drive)


def bits_of(projection: Projection) -> int:
    """Return the fewest bits that hold a projection's whole weights. They need a sign only if they have both signs."""
    weights = projection.extreme_weights
    low = int(weights.min(initial=0))
    high = int(weights.max(initial=0))
    if low < 0 < high:
        return max(high, -low - 1).bit_length() + 1
    return max(high, -low, 1).bit_length()


def _first_few(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_SOURCES_SHOWN])
    n_left_out = len(names) - _SOURCES_SHOWN
    return f"{shown} and {n_left_out:,} more" if n_left_out > 0 else shown


def _component_labels(names: Sequence[str], edges: Sequence[tuple[str, str]]) -> dict[str, int]:
    """Return the number of each name's strongly connected component."""
    index = {name: i for i, name in enumerate(names)}
    sources = np.array([index[source] for source, _ in edges], int)
    targets = np.array([index[target] for _, target in edges], int)
    graph = sparse.coo_array((np.ones(len(edges)), (sources, targets)), shape=(len(names), len(names)))
    _, labels = connected_components(graph, connection="strong")
    return dict(zip(names, labels.tolist(), strict=True))


def _in_order(nodes: Iterable[Node], edges: Iterable[tuple[Node, Node]], fault: str = "is not allowed") -> list[Node]:
    """Sort `nodes` so that every edge points forward. If there is a cycle, `fault` says what is wrong with it."""
    sorter: TopologicalSorter[Node] = TopologicalSorter(dict.fromkeys(nodes, ()))
    for source, target in edges:
        sorter.add(target, source)
    try:
        return list(sorter.static_order())
    except CycleError as error:
        _, cycle = error.args
        raise InputError(f"The cycle {' -> '.join(cycle)} {fault}.") from None
