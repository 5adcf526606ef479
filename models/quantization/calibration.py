"""Quantise with samples: round each layer in several ways, and keep the one that follows the float layer best.

A *layer* is a population with its incoming projections. In a *trial*, a rounded layer runs alone, on what its sources
emitted in the float network. The whole result is then compared with the network that needs no samples, on samples that
took no part in the fit or the trials, and the closer of the two is returned.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.ir.plasticity import STDP
from spikerig.models.neurons import Input, Population
from spikerig.models.quantization.fitted_rounding import FittedRounding
from spikerig.models.quantization.layer import Layer, RoundedLayer
from spikerig.models.quantization.measured_rounding import MeasuredRounding
from spikerig.models.quantization.outliers import rescale_neurons, split_outliers
from spikerig.models.quantization.quantizer import Quantizer, outgoing_projections
from spikerig.models.quantization.remedies import Attempt, round_with_remedies, ruinous_error
from spikerig.models.quantization.rounding import largest_magnitude
from spikerig.models.quantization.samples import FEWEST_SAMPLES, Parts, Samples, Simulator, closeness
from spikerig.support import progress
from spikerig.support.arrays import Array
from spikerig.support.errors import UnsupportedError
from spikerig.support.notices import notify

_NARROWINGS = (0.0, 0.5, 1.0)  # from clipping at the largest weight to clipping for the least squared error
_HEADROOM = 8  # a readout saturates at no less than so many times the largest value that it reached on the samples
_PRICE_OF_REMEDY = 0.03  # the share by which further projections, new biases or less headroom must lower the error
_PRICE_OF_SYNAPSES = 0.3  # the further share by which twice as many weights must lower it
_WINDOW = 16  # the number of steps over which a trial adds up the activity, so that a spike may be a little late


def calibrate(
    net: Network, chip: str, bits: int, input_bits: int | None, clip: Mapping[str, float] | None, samples: Samples
) -> Network:
    """Return the integer network that follows `net` best on `samples`. The other arguments are those of `quantize`."""
    plain = Quantizer(net, chip, bits, input_bits, clip, sample_steps=samples.n_steps)
    for name, form in plain.forms.items():
        if form.why_unbounded(net.steps):
            notify(f"'{name}' does not leak, so it may saturate in samples longer than these {samples.n_steps} steps.")
    if samples.n_samples < FEWEST_SAMPLES:
        notify(f"The network was not calibrated, since that takes at least {FEWEST_SAMPLES} samples.")
        return plain.integer_network()

    parts = samples.split(plain.net)
    float_scores = parts.held_out.scores(plain.net)
    if not float_scores.any():
        notify("The network was not calibrated, since its output is silent on the samples.")
        return plain.integer_network()

    calibrated = _Calibrator(net, chip, bits, input_bits, clip, samples.n_steps, parts).integer_network()
    with_samples = closeness(float_scores, parts.held_out.scores(calibrated))
    try:
        uncalibrated = plain.integer_network()
    except UnsupportedError:
        # The refusal rests on an estimate, which a measurement overrules.
        if max(with_samples.error, 1 - with_samples.agrees.mean()) > ruinous_error(bits):
            raise
        return calibrated
    without_samples = closeness(float_scores, parts.held_out.scores(uncalibrated))
    return calibrated if with_samples.beats(without_samples) else uncalibrated


class _Calibrator(Quantizer):
    """Rounds each layer as its trials suggest. It refuses no layer for its error, since the caller measures that."""

    input_bits_to_try: Sequence[int] = range(12, 1, -1)

    def __init__(
        self,
        net: Network,
        chip: str,
        bits: int,
        input_bits: int | None,
        clip: Mapping[str, float] | None,
        sample_steps: int,
        parts: Parts,
    ) -> None:
        super().__init__(net, chip, bits, input_bits, clip, sample_steps=sample_steps)
        self.simulate = parts.trial.simulate
        self.fit_activity = parts.fit.activity(self.net)
        self.trial_activity = parts.trial.activity(self.net)
        self.spreads = {name: float(np.std(self.fit_activity[name])) for name in self.net.inputs}

    def _input_spacing(self, name: str, input_bits: int) -> float:
        port = self.net.inputs[name]
        if port.counts or not self.spreads[name]:
            return super()._input_spacing(name, input_bits)
        return 1 / (port.integer_form(input_bits).gain * self.spreads[name])

    def _round_layer(self, layer: Layer) -> RoundedLayer:
        if self.clip.get(layer.name):
            return super()._round_layer(layer)
        estimated = round_with_remedies(layer, self.chip, self.n_steps)
        learns = any(isinstance(projection, STDP) for projection in layer.incoming)
        is_exact = FittedRounding(layer).divisor is not None and layer.form.is_memoryless
        if learns or is_exact or not any(projection.weight.any() for projection in layer.incoming):
            return estimated.rounded
        return self._best_by_trial(layer, estimated)

    def _best_by_trial(self, layer: Layer, estimated: Attempt) -> RoundedLayer:
        """Try compensated roundings of the layer's rewrites, and then fit the best one's thresholds and biases."""
        trial = _Trial(layer, self.trial_activity, self.simulate)
        measured = MeasuredRounding(layer, self.fit_activity)
        best_layer = estimated.layer
        best = estimated.rounded
        least_cost = trial.error(best) * _price(best_layer)

        for rewritten in progress.track(list(self._rewrites(layer, estimated)), f"Calibrating '{layer.name}'"):
            gains_tried = set()
            for narrowing in _NARROWINGS:
                rounded = measured.round(rewritten, narrowing)
                if rounded is None or rounded.form.neurons.gain in gains_tried:
                    continue
                gains_tried.add(rounded.form.neurons.gain)
                cost = trial.error(rounded) * _price(rewritten)
                if cost < least_cost:
                    best_layer = rewritten
                    best = rounded
                    least_cost = cost

        try:
            fitted = measured.with_fitted_neurons(best_layer, best)
        except UnsupportedError:  # the kind takes no bias
            return best
        if fitted is not None and trial.error(fitted) * _price(best_layer) * (1 + _PRICE_OF_REMEDY) < least_cost:
            return fitted
        return best

    def _rewrites(self, layer: Layer, estimated: Attempt) -> Iterator[Layer]:
        """Yield the layer with and without its outliers split off. Its neurons are as the estimate chose them."""
        whole = replace(layer, form=replace(estimated.layer.form, neurons=layer.form.neurons))
        if estimated.layer.form.neurons is not layer.form.neurons:
            whole = rescale_neurons(whole)
        whole = replace(whole, sum_limit=estimated.layer.sum_limit)
        wholes = [whole]

        is_readout = not layer.form.neurons.emits_spikes and not outgoing_projections(self.net, layer.name)
        if is_readout and not layer.form.is_memoryless:
            peak = max(largest_magnitude(activity[layer.name]) for activity in (self.fit_activity, self.trial_activity))
            if peak:
                wholes.append(replace(whole, peak=_HEADROOM * peak))

        for each in wholes:
            yield each
            split = split_outliers(each)
            if split is not each:
                yield split


class _Trial:
    """Runs roundings of one layer alone, on the `activity` of the float network."""

    def __init__(self, layer: Layer, activity: Mapping[str, Array], simulate: Simulator) -> None:
        self.simulate = simulate
        self.wanted = _in_windows(activity[layer.name])
        self.port_names: dict[str, str] = {}
        self.ports: dict[str, Population] = {}
        self.inputs: dict[str, Array] = {}
        for source in sorted({projection.source for projection in layer.incoming}):
            port_name = f"source{len(self.ports)}"
            self.port_names[source] = port_name
            self.ports[port_name], self.inputs[port_name] = _as_port(layer, source, activity[source])

    def error(self, rounded: RoundedLayer) -> float:
        """Return the distance between what the rounded layer emits and what the float one did."""
        neurons = rounded.form.neurons
        # Even the layer's own spikes come from a port, so that one early difference does not spread.
        projections = [
            replace(projection, source=self.port_names[projection.source], target="layer")
            for projection in rounded.projections
        ]
        net = Network({**self.ports, "layer": neurons}, projections, "layer", integer=True)
        emitted = _in_windows(self.simulate(net, self.inputs, ["layer"])["layer"])
        gain = 1.0 if neurons.emits_spikes else neurons.gain
        return float(np.linalg.norm(emitted / gain - self.wanted))


def _as_port(layer: Layer, source: str, activity: Array) -> tuple[Input, Array]:
    """Return a port that stands for one of the layer's sources, and that source's float `activity` in integers."""
    shape = activity.shape[2:]
    if activity.dtype == np.uint8:
        return Input(shape), activity
    low, high = layer.source_ranges[source]
    values = np.clip(np.rint(activity * layer.source_gains[source]), low, high).astype(np.int32)
    return Input(shape, kind="values", low=low, high=high), values


def _in_windows(activity: Array) -> Array:
    """Add up (samples, steps, *shape) over each window of steps."""
    windows = [activity[:, start : start + _WINDOW] for start in range(0, activity.shape[1], _WINDOW)]
    total_type = np.uint8 if activity.dtype == np.uint8 else np.float64
    return np.stack([window.sum(axis=1, dtype=total_type) for window in windows], dtype=np.float32)


def _price(layer: Layer) -> float:
    """Return the factor by which a rewritten layer's error counts for more, because of what its remedies cost."""
    price = 1.0
    if layer.peak is not None:
        price += _PRICE_OF_REMEDY
    if layer.outliers:
        n_ordinary = sum(projection.weight.size for projection in layer.incoming)
        n_further = sum(projection.weight.size for projection in layer.outliers)
        price += _PRICE_OF_REMEDY + _PRICE_OF_SYNAPSES * n_further / max(n_ordinary, 1)
    return price
