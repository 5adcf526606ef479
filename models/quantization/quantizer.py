"""Turn a float network into an integer one for a chip, one population after another.

Each population gets a *gain*: the number of integer units in one float unit. A population that emits values passes its
gain on, so it is rounded before the populations that it drives. A spike is 1 in either network.
A *layer* is a population with its incoming projections, and a *port* is an input population. A *filter* is an
integrator that drives other neurons.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from spikerig.models import chips
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Projection
from spikerig.models.ir.ranges import output_range
from spikerig.models.neurons import Neuron, Population
from spikerig.models.neurons.bounds import Range
from spikerig.models.neurons.input import IntegerInput
from spikerig.models.neurons.integer_form import IntegerForm
from spikerig.models.quantization.fitted_rounding import FittedRounding
from spikerig.models.quantization.layer import MAX_BITS, Layer, RoundedLayer
from spikerig.models.quantization.outliers import rescale_neurons, split_outliers
from spikerig.models.quantization.remedies import (
    check_chosen_grid,
    check_error,
    check_some_weight_is_left,
    round_uniformly,
    round_with_remedies,
)
from spikerig.models.quantization.rewrites import fold_filters, raise_negative_thresholds, shift_resets_to_zero
from spikerig.models.quantization.rounding_error import estimate_error
from spikerig.models.quantization.uniform_rounding import UniformRounding
from spikerig.support.arrays import as_count
from spikerig.support.errors import InputError, UnsupportedError, check_choice

_DEFAULT_STEPS = 1000  # over which errors are judged, in a network that does not state the length of a sample
_INPUT_BITS_TO_TRY = (8, 7, 6, 5, 4, 3, 2)
_MAX_INPUT_BITS = 16
_SPREADS_IN_RANGE = 4  # the typical size of an input's values is taken to be a quarter of its range
# How large an emitted value may get in integer units, so that the sums that it enters still fit in 24 bits.
_VALUE_LIMIT_FOR_EQUAL_WEIGHTS = 2**13
_VALUE_LIMIT = 2**9
_FILTER_LIMITS = (2**14, 2**12, 2**16, 2**18)  # the same for filters. The first is used where there is no search.
_DYNAMICS = ("step", "at_rest", "encode")  # the methods that say what a population computes


def quantize(
    net: Network,
    chip: str = "loihi2",
    bits: int = 8,
    *,
    input_bits: int | None = None,
    clip: Mapping[str, float] | None = None,
) -> Network:
    """Return the integer network that runs `net` on a chip. This is `spikerig.quantize` without samples."""
    return Quantizer(net, chip, bits, input_bits, clip).integer_network()


def quantize_uniformly(net: Network, bits: int, input_bits: int | None, clip: Mapping[str, float] | None) -> Network:
    """Scale each projection, round each weight to the nearest integer, and try no remedy for a large error.

    This is the rounding that a torch model can mirror. It does not look for ruined layers, so it is for callers that
    score the result on data. The arguments are those of `quantize`.
    """
    return Quantizer(net, "loihi2", bits, input_bits, clip, uniform=True).integer_network()


def check_chip(net: Network, chip: str) -> None:
    """Refuse `net` if one of its populations emits values, and the chip called `chip` sends only spikes."""
    if chips.find_chip(chip).graded_spikes:
        return
    for name, population in net.populations.items():
        if not population.emits_spikes:
            raise UnsupportedError(f"'{name}' is graded, and {chip} sends only binary spikes.")


class Quantizer:
    """One call of `quantize`, whose arguments it takes, or of `quantize_uniformly` if `uniform` is true.

    `calibration.py` overrides the methods that samples improve on.

    Attributes:
        net: The float network, after the rewrites of `rewrites.py`.
        sample_steps: The length of a sample, if it is known although the network does not state it.
    """

    input_bits_to_try: Sequence[int] = _INPUT_BITS_TO_TRY

    def __init__(
        self,
        net: Network,
        chip: str,
        bits: int,
        input_bits: int | None,
        clip: Mapping[str, float] | None,
        uniform: bool = False,
        sample_steps: int | None = None,
    ) -> None:
        if net.integer:
            raise InputError("The network is already an integer one: quantise its float form.")
        self.chip = chips.find_chip(chip)
        self.bits = as_count(bits, "bits", 2, MAX_BITS)
        self.input_bits = None if input_bits is None else as_count(input_bits, "input_bits", 1, _MAX_INPUT_BITS)
        self.clip = dict(clip or {})
        self.uniform = uniform
        self.sample_steps = sample_steps
        self.n_steps = net.steps or _DEFAULT_STEPS

        for name in self.clip:
            check_choice("population", name, net.populations)
        for name, population in net.populations.items():
            _check_inherited_form(name, population)
        self.net = shift_resets_to_zero(net if uniform else fold_filters(net, keep=self.clip))
        if not uniform:
            self.net = raise_negative_thresholds(self.net, keep=self.clip)
        check_chip(self.net, chip)
        self.forms = {name: self._form(name) for name in self.net.neurons}
        self.filters = {name for name, form in self.forms.items() if form.is_filter}
        self.filter_limit = _FILTER_LIMITS[0]

    def integer_network(self) -> Network:
        """Round every layer, or refuse the first one that rounding would ruin."""
        if self.filters and not self.uniform:
            self.filter_limit = min(_FILTER_LIMITS, key=self._error_with_filter_limit)
        return self._round_all(self._round_layer)

    def _form(self, name: str) -> IntegerForm[Any]:
        neurons = self.net.neurons[name]
        form = neurons.integer_form()
        if form is None:
            kind = type(neurons).__name__
            raise UnsupportedError(f"'{name}' cannot be quantised: its kind, {kind}, has no integer form.")
        if outgoing_projections(self.net, name):
            form = form.as_source()
        if reason := form.why_unbounded(self.net.steps or self.sample_steps):
            raise UnsupportedError(f"'{name}' cannot be quantised: it {reason}")
        return form

    def _round_all(self, round_layer: Callable[[Layer], RoundedLayer]) -> Network:
        net = self.net
        spiking = net.spiking
        populations: dict[str, Population] = {}
        projections: list[Projection] = []
        # The gain and the range of what each population emits. Both are known for spikes from the start, so
        # spiking populations can be rounded last and in any order, even if they form cycles.
        gains = dict.fromkeys(spiking, 1.0)
        ranges = dict.fromkeys(spiking, Range(0, 1))
        others = [name for name in net.sources_first() if name not in spiking]

        for name in [*others, *spiking]:
            if name in self.forms:
                neurons, incoming = round_layer(self._layer(name, net.incoming[name], gains, ranges)).deployed(name)
                populations[name] = neurons
                gain = neurons.gain
            else:
                populations[name], gain = self._round_input(name)
                incoming = []
            projections += incoming
            if name not in spiking:
                gains[name] = gain
                ranges[name] = output_range(populations[name], incoming, ranges, integer=True)
        return replace(net, populations=populations, projections=projections, integer=True)

    def _layer(
        self, name: str, incoming: Sequence[Projection], gains: Mapping[str, float], ranges: Mapping[str, Range]
    ) -> Layer:
        form = self.forms[name]
        limit = self.filter_limit if form.is_filter else _sum_limit(self.net, name)
        n_steps = self.sample_steps if form.why_unbounded(self.net.steps) else self.net.steps
        return Layer(name, form, incoming, gains, ranges, self.bits, limit, n_steps=n_steps, filters=self.filters)

    def _round_layer(self, layer: Layer) -> RoundedLayer:
        clip = self.clip.get(layer.name)
        if not self.uniform and not clip:
            attempt = round_with_remedies(layer, self.chip, self.n_steps)
            check_some_weight_is_left(layer, attempt.rounded)
            check_error(layer, attempt)
            return attempt.rounded
        rounded = round_uniformly(layer, self.chip, clip)
        check_some_weight_is_left(layer, rounded)
        if clip and not self.uniform:
            check_chosen_grid(layer, rounded, clip, self.n_steps)
        return rounded

    def _error_with_filter_limit(self, limit: int) -> float:
        """Add up the layers' squared errors if filters may reach `limit`. What they take, their targets lack."""
        errors = []

        def round_and_estimate(layer: Layer) -> RoundedLayer:
            if clip := self.clip.get(layer.name):
                rounded = round_uniformly(layer, self.chip, clip)
                errors.append(estimate_error(layer, rounded, self.n_steps).total)
                return rounded
            attempt = round_with_remedies(layer, self.chip, self.n_steps)
            errors.append(attempt.error.total)
            return attempt.rounded

        self.filter_limit = limit
        self._round_all(round_and_estimate)
        return float(np.square(errors).sum())

    def _round_input(self, name: str) -> IntegerInput:
        """Scale a port to `input_bits`. By default, take the bits with the least error in its values and weights."""
        port = self.net.inputs[name]
        if self.input_bits is not None:
            return port.integer_form(self.input_bits)
        if port.emits_spikes:
            return port.integer_form(bits=1)
        best_bits = min(self.input_bits_to_try, key=lambda bits: self._squared_input_error(name, bits))
        return port.integer_form(best_bits)

    def _input_spacing(self, name: str, input_bits: int) -> float:
        """Return the spacing of a port's rounded values, over their typical size."""
        return 0.0 if self.net.inputs[name].counts else _SPREADS_IN_RANGE / float(2**input_bits - 1)

    def _squared_input_error(self, name: str, input_bits: int) -> float:
        """Add up the squared relative rounding errors of a port's values and of its outgoing weights.

        Each error is the spacing of the rounded numbers over their typical size. Integer weights are 1 apart.
        """
        port, gain = self.net.inputs[name].integer_form(input_bits)
        gains = {name: gain}
        ranges = {name: output_range(port, (), {}, integer=True)}
        outgoing = [projection for projection in outgoing_projections(self.net, name) if projection.weight.any()]

        total = len(outgoing) * self._input_spacing(name, input_bits) ** 2
        for projection in outgoing:
            rounded = self._trial_rounding(self._layer(projection.target, [projection], gains, ranges))
            if not rounded.weight.any():
                return math.inf
            total += 1 / float(np.mean(rounded.weight.astype(float) ** 2))
        return total

    def _trial_rounding(self, layer: Layer) -> Projection:
        """Round a layer of one projection much as it will be rounded, and return that projection without outliers."""
        if self.uniform or layer.name in self.clip:
            rounded = UniformRounding(layer).round()
        else:
            rounded = FittedRounding(split_outliers(rescale_neurons(layer))).round()
        return rounded.projections[0]


def _check_inherited_form(name: str, population: Population) -> None:
    """Refuse a subclass that adds a field or changes the dynamics, but does not override `integer_form`."""
    kind = type(population)
    lineage = kind.__mro__
    form_owner = next(ancestor for ancestor in lineage if "integer_form" in vars(ancestor))
    if form_owner is Neuron:
        return  # the kind has no integer form at all, which the caller reports

    known_fields = {field.name for field in fields(form_owner)}
    ignored = [field.name for field in fields(kind) if field.name not in known_fields]
    for subclass in lineage[: lineage.index(form_owner)]:
        ignored += [method for method in _DYNAMICS if method in vars(subclass)]
    if ignored:
        raise UnsupportedError(
            f"'{name}' cannot be quantised: its kind, {kind.__name__}, has its own '{ignored[0]}', which the integer "
            f"form of {form_owner.__name__} would ignore. Give {kind.__name__} an integer_form method."
        )


def outgoing_projections(net: Network, name: str) -> list[Projection]:
    """List the projections that start at the population `name`."""
    return [projection for projection in net.projections if projection.source == name]


def _sum_limit(net: Network, name: str) -> int:
    """Return how large the sum in a population may get. One that emits its sum must leave room for its targets."""
    outgoing = outgoing_projections(net, name)
    if net[name].emits_spikes or not outgoing:
        return chips.STATE_MAX
    weight_sizes = [np.abs(projection.weight) for projection in outgoing if projection.weight.size]
    if all(np.ptp(sizes) == 0 for sizes in weight_sizes):
        return _VALUE_LIMIT_FOR_EQUAL_WEIGHTS  # such weights can all be 1, so they take no bits
    return _VALUE_LIMIT
