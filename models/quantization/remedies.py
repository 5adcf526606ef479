"""Round a layer as well as it can be rounded, and refuse the layer if its error is still too large.

Each attempt gets an estimated relative error, where 0 is no change and 1 is entirely wrong. Gaussian weights give about
0.01 at 8 bits, 0.11 at 4, 0.2 at 3 and 0.45 at 2. An error is *ruinous* above a limit that depends on the bits.
While the error is large, remedies are tried in the order of their cost. `docs/quantising.md` lists them.

A *grid* is the evenly spaced float values that a projection's integer weights can stand for.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spikerig.models.chips import STATE_MAX, Chip
from spikerig.models.ir.plasticity import STDP
from spikerig.models.ir.projections import Conv, Projection
from spikerig.models.neurons.integer_form import ErrorEstimate
from spikerig.models.quantization.fitted_rounding import FittedRounding
from spikerig.models.quantization.layer import Layer, RoundedLayer
from spikerig.models.quantization.outliers import has_far_outliers, rescale_neurons, split_outliers
from spikerig.models.quantization.rounding import to_grid
from spikerig.models.quantization.rounding_error import estimate_error
from spikerig.models.quantization.uniform_rounding import UniformRounding
from spikerig.support.errors import UnsupportedError

_GOOD_ERROR = 0.025  # an error up to this needs no remedy
_GOOD_HEAVY_TAILED_ERROR = 0.005  # the same for neurons that keep their errors, if they have far outliers
_GOOD_KERNEL_ERROR = 0.05  # the same for convolutions, where splitting off outliers costs a whole second kernel
_RUINOUS_ERROR_BY_BITS = {2: 0.75, 3: 0.45, 4: 0.23, 5: 0.16, 6: 0.15, 7: 0.15, 8: 0.15}
_RUINOUS_EVEN_ERROR = 0.3  # the limit without far outliers, where errors cancel better. Very wide layers come near it.
_LAST_RESORT_SHARE = 0.75  # of the ruinous error, above which a remedy may cost more than synapses
_WORTHWHILE_FACTOR = 1.3  # by which a remedy that costs something must lower the error
_WIDER_SUM_FACTORS = (4, 16)  # by which a layer's sum may outgrow its limit, as the last remedy


class Attempt(NamedTuple):
    """A float layer after any remedies, what it was rounded to, and the estimate of the error."""

    layer: Layer
    rounded: RoundedLayer
    error: ErrorEstimate


def round_with_remedies(layer: Layer, chip: Chip, n_steps: int) -> Attempt:
    """Return the best rounding of `layer` for samples of `n_steps` steps. It may still be ruined.

    The neurons take the plainest of the chip's stock forms that costs little. If each costs more, they take the best
    one. If even that is nearly ruinous, they stay as they are, and a target that lacks them will say so.
    """
    unchanged = _best_attempt(layer, n_steps)
    attempts = []
    for stock in stock_layers(layer, chip):
        attempt = unchanged if stock.form is layer.form else _best_attempt(stock, n_steps)
        if attempt.error.total <= max(_good_error(layer), _WORTHWHILE_FACTOR * unchanged.error.total):
            return attempt
        attempts.append(attempt)
    usable = [attempt for attempt in attempts if attempt.error.total <= _last_resort_error(layer.bits)]
    return min(usable, key=lambda attempt: attempt.error.total, default=unchanged)


def round_uniformly(layer: Layer, chip: Chip, clip: float | None) -> RoundedLayer:
    """Round each weight to the nearest point of one grid. The neurons take a stock form if that keeps the weights."""
    unchanged = UniformRounding(layer, clip).round()
    for stock in stock_layers(layer, chip):
        rounded = unchanged if stock.form is layer.form else UniformRounding(stock, clip).round()
        if rounded.form.neurons.gain >= unchanged.form.neurons.gain or _has_same_weights(layer, rounded, unchanged):
            return rounded
    return unchanged


def stock_layers(layer: Layer, chip: Chip) -> list[Layer]:
    """List the layer with each form in which the chip's stock neurons can run it, unless it learns."""
    if any(isinstance(projection, STDP) for projection in layer.incoming):
        return [layer]
    return [replace(layer, form=form) for form in layer.form.stock_forms(chip)]


def ruinous_error(bits: int) -> float:
    """Return the relative error above which a layer with weights of this width is ruined."""
    return _RUINOUS_ERROR_BY_BITS[bits]


def check_some_weight_is_left(layer: Layer, rounded: RoundedLayer) -> None:
    """Refuse a `layer` that had weights, if those of `rounded` are all zero."""
    had_weights = any(projection.weight.any() for projection in layer.incoming)
    has_weights = any(projection.weight.any() for projection in rounded.projections)
    if had_weights and not has_weights:
        raise UnsupportedError(
            f"Every weight into '{layer.name}' rounds to zero at the largest scale at which its threshold, its "
            "biases and its worst-case current fit in the chip's registers."
        )


def check_chosen_grid(layer: Layer, rounded: RoundedLayer, clip: float, n_steps: int) -> None:
    """Refuse a layer if the chip's registers forced a grid that is ruinously coarser than the one the user chose.

    By giving `clip`, the user has accepted the error of the grid that ends there. So only the further error counts.
    """
    if not rounded.limited_by:
        return
    on_chosen_grid = [_on_grid(projection, clip, layer.weight_max) for projection in layer.incoming]
    asked_for = replace(layer, incoming=on_chosen_grid)
    error = estimate_error(asked_for, rounded._replace(has_exact_threshold=True), n_steps)
    check_error(layer, Attempt(layer, rounded, error))


def _best_attempt(layer: Layer, n_steps: int) -> Attempt:
    """Try the remedies in the order of their cost, until the error is small."""
    has_kernels = any(isinstance(projection, Conv) for projection in layer.incoming)
    good_error = _GOOD_KERNEL_ERROR if has_kernels else _good_error(layer)
    last_resort_error = _last_resort_error(layer.bits)

    def attempt(rewritten: Layer, keep_sums: bool = True) -> Attempt:
        rounded = FittedRounding(rewritten, keep_sums).round()
        return Attempt(rewritten, rounded, estimate_error(rewritten, rounded, n_steps))

    best = attempt(layer, keep_sums=False)

    # Keeping each neuron's sum of weights costs nothing. Every later remedy does it too.
    if best.error.worst_case > _good_error(layer):
        best = _better_of(best, attempt(layer), layer.bits, factor=1)

    # Splitting off the outliers costs further projections.
    if best.error.worst_case > good_error:
        split = split_outliers(layer)
        if split is not layer:
            best = _better_of(best, attempt(split), layer.bits)

    # Rescaling makes thresholds differ, which Lava's simulator can run and the chip cannot.
    threshold = layer.form.threshold
    thresholds_differ_already = threshold is not None and threshold.values.size > 1
    tolerated_error = max(good_error, _GOOD_ERROR) if thresholds_differ_already else last_resort_error
    if best.error.total > tolerated_error:
        rescaled = rescale_neurons(layer)
        if rescaled is not layer:
            best = _better_of(best, attempt(split_outliers(rescaled)), layer.bits)

    # A layer that emits values may be allowed a larger sum. That leaves less room for later layers, which are
    # checked when they are rounded.
    for factor in _WIDER_SUM_FACTORS:
        wider = replace(layer, sum_limit=layer.sum_limit * factor)
        if best.error.total > last_resort_error and wider.sum_limit <= STATE_MAX:
            best = _better_of(best, attempt(wider), layer.bits)
    return best


def _good_error(layer: Layer) -> float:
    """Return the error up to which a layer needs no remedy.

    In a trained layer with heavy tails, the estimate is too low. The large weights inhibit and are seldom active, yet
    they make up most of the drive against which the error is measured.
    """
    return _GOOD_HEAVY_TAILED_ERROR if layer.form.keeps_errors and has_far_outliers(layer) else _GOOD_ERROR


def _last_resort_error(bits: int) -> float:
    return _LAST_RESORT_SHARE * _RUINOUS_ERROR_BY_BITS[bits]


def _has_same_weights(layer: Layer, first: RoundedLayer, second: RoundedLayer) -> bool:
    """Tell whether two roundings have the same integer weights, apart from those that come from filters."""
    pairs = zip(first.projections, second.projections, strict=True)
    return all(one.source in layer.filters or np.array_equal(one.weight, other.weight) for one, other in pairs)


def _better_of(best: Attempt, new: Attempt, bits: int, factor: float = _WORTHWHILE_FACTOR) -> Attempt:
    """If just one attempt is acceptable, return it. Otherwise return `new` only if its error is `factor` times less."""
    best_is_acceptable = best.error.total <= _RUINOUS_ERROR_BY_BITS[bits]
    new_is_acceptable = new.error.total <= _RUINOUS_ERROR_BY_BITS[bits]
    if new_is_acceptable != best_is_acceptable:
        return new if new_is_acceptable else best
    return new if new.error.worst_case * factor < best.error.worst_case else best


def check_error(layer: Layer, attempt: Attempt) -> None:
    """Refuse a ruined layer, and say what ruins it."""
    error = attempt.error
    if error.total <= _RUINOUS_ERROR_BY_BITS[layer.bits]:
        return
    fits_registers = attempt.rounded.limited_by != "parameters"
    if error.total <= _RUINOUS_EVEN_ERROR and fits_registers and not has_far_outliers(layer):
        return
    change = max(error.weights, error.parameters)
    raise UnsupportedError(
        f"Quantising to {layer.bits} bits would ruin '{layer.name}': "
        f"it changes what drives its neurons by about {change:.0%}. {_advice(layer, attempt)}"
    )


def _advice(layer: Layer, attempt: Attempt) -> str:
    """Name the likeliest cause of a ruinous error, and its fix."""
    error = attempt.error
    is_mostly_from_decays = error.weights < error.parameters < 2 * error.decays
    if is_mostly_from_decays:
        return "The chip's decays are multiples of 1/4096: shorten its time constants."
    if attempt.rounded.limited_by == "parameters":
        return "Its largest threshold or bias must fit the chip's registers: lower that."
    if attempt.rounded.limited_by == "sum":
        return layer.form.overflow_advice
    return "Its largest weights make the steps too coarse for the rest: lower them."


def _on_grid(projection: Projection, clip: float, weight_max: int) -> Projection:
    """Move a float projection's weights to the grid that ends at `clip`. Plastic weights have a grid of their own."""
    if isinstance(projection, STDP):
        return projection
    weight = to_grid(projection.weight * 2.0**projection.exponent, clip, weight_max)
    return replace(projection, weight=weight, exponent=0)
