"""Choose the values to which a network's weights are rounded, and hold them fixed while the weights learn.

A population's *gain* is its number of integer units in one float unit. On the chip a weight is a small integer, shifted
left by an *exponent*. Together they make its *grid*. The quantiser chooses both, with all its remedies, so outliers
keep exponents of their own. It would choose otherwise once the weights have moved, which is why the choice is kept.

*Wiring* is the projections that do not learn. It has up to 8 bits where it needs them to stay what it is.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from spikerig.models.architectures.tunable import roles
from spikerig.models.architectures.tunable.config import TunedConfig
from spikerig.models.chips import STATE_MAX
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Projection
from spikerig.models.neurons.input import IntegerInput
from spikerig.models.neurons.integer_form import IntegerForm
from spikerig.models.quantization.layer import MAX_BITS, Layer, RoundedLayer
from spikerig.models.quantization.outliers import dense_to_sparse, keep_only, rescale_neurons
from spikerig.models.quantization.quantizer import Quantizer
from spikerig.models.quantization.remedies import Attempt, round_with_remedies, stock_layers
from spikerig.models.quantization.rounding import largest_magnitude, round_and_clip
from spikerig.models.quantization.uniform_rounding import UniformRounding
from spikerig.support.arrays import Array

CHIP = "loihi2"
ABSENT = -1  # in place of the exponent of a weight that stays zero

_ROOM_TO_GROW = 1.15  # the factor by which a layer's worst-case sum may grow in training, and still fit
_WIRING_MAX = 2 ** (MAX_BITS - 1) - 1
_EXACT = 1e-4  # in integer units


class GridPlan(NamedTuple):
    """A network that is ready to learn on its grid.

    Attributes:
        floats: The network after the quantiser's rewrites, none of which changes a spike.
        config: What learns, and the gains.
        exponents: For each of its projections, the exponent of each weight. Wiring has one for all.
    """

    floats: Network
    config: TunedConfig
    exponents: Sequence[Array]


def plan_grid(floats: Network, bits: int, n_steps: int | None) -> GridPlan:
    """Choose the grid of a float network. `n_steps` is the length of the longest sample, if that is known."""
    return _Planner(floats, bits, n_steps).plan()


def to_integers(plan: GridPlan, bits: int) -> Network:
    """Round a network to its grid. A gain is lowered only if the weights have outgrown the room that was left."""
    return _GridQuantizer(plan, bits).integer_network()


def weight_steps(plan: GridPlan, position: int) -> Array:
    """Return the float weight for which an integer weight of 1 stands, for each weight of a projection."""
    projection = plan.floats.projections[position]
    source = projection.source
    if source in plan.floats.inputs:
        source_gain = rounded_port(plan.floats, plan.config, source).gain
    else:
        source_gain = 1.0 if plan.floats[source].emits_spikes else plan.config.gains[source]
    return np.asarray(
        2.0 ** plan.exponents[position].astype(float) * source_gain / plan.config.gains[projection.target]
    )


def rounded_port(floats: Network, config: TunedConfig, name: str) -> IntegerInput:
    """Return an input as the integer network has it."""
    return floats.inputs[name].integer_form(config.input_bits[name])


class _Planner(Quantizer):
    """Quantises a network, and notes each choice. It refuses no layer for its error, since training is to mend that."""

    def __init__(self, floats: Network, bits: int, n_steps: int | None) -> None:
        projections = [
            replace(each, weight=each.weight * 2.0**each.exponent, exponent=0) for each in floats.projections
        ]
        super().__init__(replace(floats, projections=projections), CHIP, bits, None, None, sample_steps=n_steps)
        self._learned = {self.net.projections[position] for position in roles.learned_projections(self.net)}
        self._layers: dict[str, Layer] = {}
        self._gains: dict[str, float] = {}
        self._form_numbers: dict[str, int] = {}
        self._exponents: dict[Projection, Array] = {}

    def plan(self) -> GridPlan:
        chip = self.integer_network()
        neurons = {name: layer.form.neurons for name, layer in self._layers.items()}
        projections = [projection for layer in self._layers.values() for projection in layer.incoming]
        floats = replace(self.net, populations={**self.net.populations, **neurons}, projections=projections)
        # Rescaling replaces projections but keeps their order, so a position means the same in both networks.
        learned = [position for position, each in enumerate(self.net.projections) if each in self._learned]
        input_bits = {name: self._input_bits_of(name, chip) for name in floats.inputs}
        config = TunedConfig(
            learned=learned,
            input_bits=input_bits,
            gains=self._gains,
            forms=self._form_numbers,
            n_steps=self.sample_steps,
        )
        return GridPlan(floats, config, [self._exponents[projection] for projection in self.net.projections])

    def _input_bits_of(self, name: str, chip: Network) -> int:
        port = self.net.inputs[name]
        scale = chip.inputs[name].scale
        return next(bits for bits in self.input_bits_to_try if (port.integer_form(bits).port.scale == scale).all())

    def _round_layer(self, layer: Layer) -> RoundedLayer:
        if self._learned.intersection(layer.incoming):
            layer = replace(layer, sum_limit=int(layer.sum_limit / _ROOM_TO_GROW))
        stock = stock_layers(layer, self.chip)
        attempt = round_with_remedies(layer, self.chip, self.n_steps)
        if _form_number(attempt, stock) is None:  # the quantiser found every stock form too costly
            attempt = round_with_remedies(stock[-1], self.chip, self.n_steps)
        is_rescaled = attempt.layer.form.neurons is not layer.form.neurons
        whole = rescale_neurons(layer) if is_rescaled else layer

        gain = attempt.rounded.form.neurons.gain
        self._layers[layer.name] = whole
        self._gains[layer.name] = gain
        self._form_numbers[layer.name] = _form_number(attempt, stock) or 0
        for number, projection in enumerate(layer.incoming):
            if projection in self._learned:
                self._exponents[projection] = _learned_exponents(projection, number, attempt)
            else:
                planned = attempt.rounded.projections[number].exponent
                self._exponents[projection] = np.array(_wiring_exponent(whole, number, gain, planned), np.int8)
        return attempt.rounded


def _form_number(attempt: Attempt, stock: Sequence[Layer]) -> int | None:
    """Return which of the `stock` layers has the form that an attempt took, whether or not that was rescaled."""
    for number, layer in enumerate(stock):
        if replace(attempt.layer.form, neurons=layer.form.neurons) == layer.form:
            return number
    return None


def _learned_exponents(projection: Projection, number: int, attempt: Attempt) -> Array:
    """Return the exponent that an attempt gave to each weight of its layer's incoming projection `number`."""
    rounded = attempt.rounded.projections
    exponents = np.full(projection.weight.shape, rounded[number].exponent, np.int8)
    outliers = rounded[len(attempt.layer.incoming) :]
    for origin, part in zip(attempt.layer.origins, outliers, strict=True):
        if origin.projection == number:
            exponents[origin.mask] = part.exponent
    exponents[roles.absent_synapses(projection)] = ABSENT
    return exponents


def _wiring_exponent(layer: Layer, number: int, gain: float, planned: int) -> int:
    """Keep the `planned` exponent if the weights are exact with it, and otherwise give them all the chip's bits."""
    projection = layer.incoming[number]
    drives = projection.weight * (layer.unit_drive(projection) * gain)
    scaled = drives / 2**planned
    if largest_magnitude(scaled - round_and_clip(scaled, layer.weight_max)) < _EXACT:
        return planned
    least = 0 if projection.source in layer.filters else layer.form.weight_exponent
    return max(math.ceil(math.log2(largest_magnitude(drives) / _WIRING_MAX)), least)


class _GridQuantizer(Quantizer):
    """Rounds each layer as a plan says."""

    def __init__(self, plan: GridPlan, bits: int) -> None:
        super().__init__(plan.floats, CHIP, bits, None, None, uniform=True, sample_steps=plan.config.n_steps)
        self._config = plan.config
        self._exponents = dict(zip(plan.floats.projections, plan.exponents, strict=True))
        self._learned = {plan.floats.projections[position] for position in plan.config.learned}

    def _round_input(self, name: str) -> IntegerInput:
        return rounded_port(self.net, self._config, name)

    def _round_layer(self, layer: Layer) -> RoundedLayer:
        layer = stock_layers(layer, self.chip)[self._config.forms[layer.name]]
        parts: dict[Projection, _Width] = {}
        for projection in layer.incoming:
            weight_max = layer.weight_max if projection in self._learned else _WIRING_MAX
            for part, exponent in _by_exponent(projection, self._exponents[projection]):
                parts[part] = _Width(exponent, weight_max)
        learns = bool(self._learned.intersection(layer.incoming))
        layer = replace(layer, incoming=list(parts), sum_limit=STATE_MAX)
        return _GridRounding(layer, self._config.gains[layer.name], parts, learns).round()


class _Width(NamedTuple):
    """A projection's exponent, and its largest integer weight."""

    exponent: int
    weight_max: int


def _by_exponent(projection: Projection, exponents: Array) -> list[tuple[Projection, int]]:
    """Split a projection into one for each exponent. All but the first hold outliers, and are sparse."""
    first, *others = np.unique(exponents[exponents != ABSENT]).tolist()
    if not others:
        return [(projection, first)]
    parts = [(keep_only(projection, exponents <= first), first)]
    return parts + [(dense_to_sparse(keep_only(projection, exponents == each)), each) for each in others]


class _GridRounding(UniformRounding):
    """Rounds one layer at a given `gain`, with given `widths`. Only a layer that `learns` has no exact ties to keep."""

    def __init__(self, layer: Layer, gain: float, widths: Mapping[Projection, _Width], learns: bool) -> None:
        super().__init__(layer)
        self._gain = gain
        self._widths = widths
        if learns:
            self.divisor = None

    def _first_gain(self, allowed_gain: float) -> float:
        return min(self._gain, self._gain_for_registers())

    def _aligned(self, gain: float) -> float:
        return gain

    def _most_refinement(self, rounded: IntegerForm[Any]) -> int:
        return 0

    def _round_neurons(self, gain: float) -> IntegerForm[Any]:
        return self.form.rounded(gain, nearest_threshold=not self.divisor)

    def _round_projection(self, projection: Projection, gain: float) -> Projection:
        exponent, weight_max = self._widths[projection]
        scaled = projection.weight * (self.layer.unit_drive(projection) * gain / 2**exponent)
        return replace(projection, weight=round_and_clip(scaled, weight_max).astype(np.int16), exponent=exponent)
