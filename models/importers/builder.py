"""Build a network from another framework's operations.

A framework has a node for every linear operation: a convolution, then a batch norm, then a pool. A `Network` has one
projection between two populations. So linear operations gather in a `Signal`, which becomes projections only when
neurons take it in. Where operations cannot be merged, *graded units* are put between them: neurons that emit the plain
sum of their input. A *drive* is the signal that neurons take in, and a *port* is an input population.

Example:
    >>> builder = Builder()
    >>> x = builder.add_input("input", Input(3))
    >>> x = builder.scale(builder.dense("fc", x, np.ones((2, 3))), 0.5)
    >>> spikes = builder.add("hidden", LIF(2), drive=x)
    >>> net = Network(builder.populations, builder.projections, spikes.name)
"""

from __future__ import annotations

import math
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.sparse import sparray

from spikerig.models.importers import merging
from spikerig.models.ir.projections import Conv, Dense, OneToOne, Projection, Sparse
from spikerig.models.ir.ranges import drive_bounds, output_range
from spikerig.models.neurons import LIF, Graded, Input, Neuron, Population
from spikerig.models.neurons.bounds import DriveBounds, Range
from spikerig.support.arrays import Array, Shape, as_parameter, as_shape, per_neuron
from spikerig.support.errors import InputError, UnsupportedError

_MAX_NAME_LENGTH = 190  # a network allows 200 characters, and a number may have to be added


@dataclass(frozen=True, eq=False)
class Signal:
    """A linear function of what populations emit. Signals are compared by identity.

    Attributes:
        name: The name for a population that emits these values, should one be needed.
        shape: The shape of the values.
        terms: The projections whose results are summed. Their targets are set only when neurons take the signal.
        bias: What is added to that sum.
    """

    name: str
    shape: Shape
    terms: tuple[Projection, ...]
    bias: Array = field(default_factory=lambda: np.zeros(()))

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def source(self) -> str:
        """The population from which a signal of one term comes."""
        return self.terms[0].source

    @property
    def elementwise_weight(self) -> Array | None:
        """The weight, if the only term is a one-to-one projection. Otherwise None."""
        if len(self.terms) == 1 and isinstance(self.terms[0], OneToOne):
            return np.asarray(self.terms[0].weight)
        return None


class Builder:
    """The populations and projections so far, and the operations that add to them.

    In each operation, `name` is the name of the resulting signal, and of any population that it needs.
    """

    def __init__(self) -> None:
        self.inputs: dict[str, Input] = {}
        self.neurons: dict[str, Neuron] = {}
        self.projections: list[Projection] = []
        self.assumed_ranges: dict[str, Range] = {}  # what `range_of` has returned, which later feedback must not widen
        self._ranges: dict[str, Range] = {}  # of what each population emits
        self._realised: dict[Signal, Signal] = {}  # what `realise` has returned for each signal

    @property
    def populations(self) -> dict[str, Population]:
        """The inputs, and then the neurons, in the order in which they were added."""
        return {**self.inputs, **self.neurons}

    def shape_of(self, name: str) -> Shape:
        """Return the shape of the population called `name`."""
        return self.populations[name].shape

    def add_input(self, name: str, port: Input) -> Signal:
        """Add an input port under a free and valid form of `name`, and return what it emits."""
        name = self._new_name(name)
        self.inputs[name] = port
        self._ranges[name] = output_range(port, (), self._ranges, integer=False)
        return Signal(name, port.shape, (OneToOne(name, ""),))

    def add(self, name: str, neurons: Neuron, drive: Signal | None = None) -> Signal:
        """Add neurons under a free and valid form of `name`, feed them `drive` if given, and return what they emit."""
        name = self._new_name(name)
        self.neurons[name] = neurons
        if drive:
            self.feed(name, drive)
        incoming = drive.terms if drive else ()
        self._ranges[name] = output_range(self.neurons[name], incoming, self._ranges, integer=False)
        return Signal(name, neurons.shape, (OneToOne(name, ""),))

    def feed(self, name: str, drive: Signal) -> None:
        """Send `drive` to the neurons called `name`: its terms become projections, and its bias adds to theirs."""
        neurons = self.neurons[name]
        drive = self.reshape(drive, neurons.shape)
        self.projections += [replace(term, target=name) for term in drive.terms]
        self.neurons[name] = neurons.with_constant_drive(drive.bias)

    def realise(self, x: Signal) -> Signal:
        """Return `x` as exactly what one population emits. If none does, graded units are added for it."""
        if x not in self._realised:
            self._realised[x] = x if self._is_emitted(x) else self.add(x.name, Graded(x.shape), x)
        return self._realised[x]

    def scale(self, x: Signal, factor: Array | float, shift: Array | float = 0) -> Signal:
        """Return `x * factor + shift`. Both constants must broadcast to the shape of `x`."""
        factor = as_parameter(factor, x.shape, "A factor")
        shift = as_parameter(shift, x.shape, "A bias")
        if (factor == 1).all() and not shift.any():
            return x
        x = self._cheapest_form(x)
        terms = [merging.scaled(term, self.shape_of(term.source), x.shape, factor) for term in x.terms]
        return replace(x, terms=tuple(terms), bias=x.bias * factor + shift)

    def total(self, name: str, signals: Sequence[Signal]) -> Signal:
        """Return the sum of `signals`, which have one size. It takes the shape of the one with the most axes."""
        if len(signals) == 1:
            return signals[0]
        shape = max((x.shape for x in signals), key=len)
        terms: list[Projection] = []
        bias = np.zeros(())
        for x in signals:
            part = self.reshape(self._cheapest_form(x), shape)
            terms += part.terms
            bias = bias + part.bias
        return Signal(name, shape, tuple(terms), bias)

    def reshape(self, x: Signal, shape: Shape) -> Signal:
        """Return the values of `x`, in C order, under another `shape`."""
        if shape == x.shape:
            return x
        if math.prod(shape) != x.size:
            raise InputError(f"Values of shape {x.shape} arrive where shape {shape} is needed.")
        # A convolution's result has a fixed shape. So a small convolution is written out as sparse synapses, and
        # a large one ends at graded units, whose output is then reshaped.
        if any(self._is_large_convolution(term, x.shape) for term in x.terms):
            x = self.realise(x)

        terms: list[Projection] = []
        for term in x.terms:
            if isinstance(term, Conv):
                terms.append(merging.as_sparse(term, self.shape_of(term.source), x.shape))
            elif isinstance(term, OneToOne):
                terms.append(replace(term, weight=_reshape_parameter(term.weight, x.shape, shape)))
            else:  # a matrix numbers its neurons in C order, whatever their shape
                terms.append(term)
        return Signal(x.name, shape, tuple(terms), _reshape_parameter(x.bias, x.shape, shape))

    def delay(self, x: Signal, steps: int) -> Signal:
        """Return `x` as it was `steps` steps ago, and zero until then."""
        if steps and x.bias.any():  # the bias must arrive late too, and only a projection has a delay
            x = self.realise(x)
        terms = [replace(term, delay=term.delay + steps) for term in x.terms]
        return replace(x, terms=tuple(terms))

    def dense(self, name: str, x: Signal, weight: Array) -> Signal:
        """Multiply the flattened `x` by the matrix `weight`, which is (outputs, inputs)."""
        return self._apply(name, x, Dense("", name, weight), as_shape(len(weight)))

    def sparse(self, name: str, x: Signal, matrix: sparray) -> Signal:
        """Multiply the flattened `x` by a sparse `matrix`, which is (outputs, inputs)."""
        return self._apply(name, x, Sparse.from_matrix("", name, matrix), as_shape(matrix.shape[0]))

    def convolve(self, name: str, x: Signal, conv: Conv) -> Signal:
        """Apply `conv` to `x`. The source and the target of `conv` are ignored."""
        if len(x.shape) != 3:
            raise InputError(f"A convolution needs (C, H, W), but is given shape {x.shape}.")
        return self._apply(name, x, conv, as_shape(conv.output_shape(x.shape)))

    def multiply(self, name: str, a: Signal, b: Signal) -> Signal:
        """Return `a * b`, where one of them is only ever 0 or 1, and the other is never negative."""
        if self.is_binary(a) and self.is_binary(b):
            and_gate = LIF(a.shape, voltage_decay=0, threshold=1.5)
            return self.add(name, and_gate, self.total(name, [a, b]))

        gate, x = (a, b) if self.is_binary(a) else (b, a)
        x = self.realise(x)
        bounds = self.range_of(x)
        if not self.is_binary(gate) or bounds.low < 0:
            raise UnsupportedError("a product needs spikes on one side, and no negative values on the other")
        # x * gate = max(x + high * (gate - 1), 0): where the gate is 0, the upper bound of x is subtracted.
        inhibition = self.scale(gate, bounds.high, -bounds.high)
        return self.add(name, Graded(x.shape, rectify=True), self.total(name, [x, inhibition]))

    def is_binary(self, x: Signal) -> bool:
        """Tell whether `x` is a population's spikes, or one minus them."""
        weight = x.elementwise_weight
        if weight is None or not self.populations[x.source].emits_spikes:
            return False
        is_spikes = (weight == 1).all() and (x.bias == 0).all()
        is_complement = (weight == -1).all() and (x.bias == 1).all()
        return bool(is_spikes or is_complement)

    def range_of(self, x: Signal) -> Range:
        """Return the proven bounds on a signal that `realise` has returned."""
        self.assumed_ranges[x.source] = self._ranges[x.source]
        return self._ranges[x.source]

    def bounds_of(self, x: Signal) -> DriveBounds:
        """Return the proven bounds on each value of `x`."""
        bounds = drive_bounds(x.shape, x.terms, self._ranges)
        return DriveBounds(bounds.low + x.bias, bounds.high + x.bias)

    def bound_by(self, name: str, drive: Signal) -> None:
        """Bound the neurons called `name`, which were added without a drive, as if they had `drive`."""
        neurons = self.neurons[name].with_constant_drive(drive.bias)
        self._ranges[name] = output_range(neurons, drive.terms, self._ranges, integer=False)

    def _apply(self, name: str, x: Signal, operation: Dense | Conv | Sparse, shape: Shape) -> Signal:
        """Apply a linear operation whose result has this `shape`, by merging it into the terms of `x` if possible."""
        if not operation.fits(x.shape, shape):
            raise InputError(f"Weights of shape {operation.weight.shape} cannot take values of shape {x.shape}.")
        x = self._cheapest_form(x)
        terms = self._merged_terms(x, operation, shape)
        if terms is None:
            x = self.add(x.name, Graded(x.shape), x) if self._is_emitted(x) else self.realise(x)
            terms = [replace(operation, source=x.source)]

        if not x.bias.any():
            return Signal(name, shape, tuple(terms))
        bias = operation.matrix(x.shape, shape) @ per_neuron(x.bias, x.shape)
        return Signal(name, shape, tuple(terms), bias.reshape(shape))

    def _merged_terms(self, x: Signal, operation: Dense | Conv | Sparse, shape: Shape) -> list[Projection] | None:
        """Merge `operation` into each term of `x`. None means that graded units should come between them."""
        is_plain_sum = len(x.terms) > 1 and not x.bias.any() and all(isinstance(term, OneToOne) for term in x.terms)
        if is_plain_sum:  # such as a residual join, where merging would copy the weights for every term
            return None
        terms = []
        for term in x.terms:
            shapes = merging.Shapes(self.shape_of(term.source), x.shape, shape)
            merged = merging.merged(term, operation, shapes)
            if merged is None:
                return None
            terms.append(merged)
        return terms

    def _cheapest_form(self, x: Signal) -> Signal:
        """Return the realised form of `x` if there is one, so that the terms of `x` are not repeated as projections."""
        return self._realised.get(x, x)

    def _is_emitted(self, x: Signal) -> bool:
        """Tell whether `x` is exactly what one population emits."""
        weight = x.elementwise_weight
        if weight is None or x.terms[0].delay or x.bias.any():
            return False
        return bool((weight == 1).all()) and self.shape_of(x.source) == x.shape

    def _is_large_convolution(self, term: Projection, shape: Shape) -> bool:
        return isinstance(term, Conv) and term.n_synapses(self.shape_of(term.source), shape) > merging.MAX_SYNAPSES

    def _new_name(self, wanted: str) -> str:
        valid = re.sub(r"[^\w.-]", "_", wanted)
        stem = valid[-_MAX_NAME_LENGTH:].lstrip(".-") or "layer"
        return free_name(stem, {*self.populations, "output"})  # a network reserves the name "output"


def free_name(stem: str, taken: Container[str]) -> str:
    """Return the first of `stem`, `stem_1`, `stem_2` and so on that is not in `taken`."""
    name = stem
    number = 0
    while name in taken:
        number += 1
        name = f"{stem}_{number}"
    return name


def _reshape_parameter(values: Array, old_shape: Shape, new_shape: Shape) -> Array:
    """Turn an array that broadcasts to `old_shape` into one that broadcasts to `new_shape`."""
    if values.size == 1:
        return values.reshape(())
    return per_neuron(values, old_shape).reshape(new_shape)
