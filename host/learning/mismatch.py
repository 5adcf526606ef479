"""Correct a network for a target that does not compute it exactly, such as an analogue chip.

Nothing is known of the target but what it emits when it runs a network. The correction has two passes over the layers,
from the first to the last, and both run the network on the target:

1. *Gains.* `responses.py` finds the gain and the offset that the target gives each channel. The weights and the bias
   are then changed to undo them.
2. *Refitting.* What a layer's sources emit on the target still differs from the model, above all where neurons are
   dead. The layer's weights are fitted anew, so that they make the model's drive out of the target's activity.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import linalg

from spikerig.host.data.answers import run_samples
from spikerig.host.learning.activity import Recorder, values_per_sample
from spikerig.host.learning.layer_tuning import LARGEST_WEIGHT, LEAST_SQUARES, LayerTuner, as_drive, effective_weight
from spikerig.host.learning.responses import Response, fit_response, scale_drive
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Projection
from spikerig.models.neurons import Neuron
from spikerig.models.quantization.compensation import input_rows, shares_inputs
from spikerig.sim.backend import Backend, run
from spikerig.sim.engine import Engine
from spikerig.support import progress
from spikerig.support.arrays import Array
from spikerig.support.errors import UnsupportedError

_N_SAMPLES_COMPARED = 16  # to tell whether a target differs from the engine
_RESPONSE_VALUES = 2**19  # about so many values of a layer's activity are recorded to fit its response
_FEWEST_RESPONSE_SAMPLES = 16
_RESPONSE_ROUNDS = 2  # a second round finds what the first correction has left
_MOST_CORRECTION = 4.0  # the largest factor on a channel's weights, which takes two bits from the other channels
_COARSE_BITS = 5  # at so few bits, rounding needs compensation and a narrower clip
_RIDGE = 0.25  # holds a refit near the old weights as firmly as so many rows for each input would
_PRUNED_SHARE = 0.05  # a projection with more zeros than this was pruned, which a refit would undo


def differs_from_engine(net: Network, samples: Array, target: Backend) -> bool:
    """Tell whether the integer network `net` gives other outputs on `target` than on the engine."""
    if type(target) is Engine:
        return False
    samples = samples[:_N_SAMPLES_COMPARED]
    return not np.array_equal(run_samples(net, samples, None, target), run_samples(net, samples, None))


def records_every_layer(net: Network, samples: Array, target: Backend) -> bool:
    """Tell whether `target` shows what all the populations of `net` emit, and not only the output."""
    try:
        recording = run(net, samples[:_N_SAMPLES_COMPARED], target, record="all")
    except UnsupportedError:
        return False
    return recording.keys() >= net.neurons.keys()


class Corrections(NamedTuple):
    """The float network after each of the two passes."""

    with_gains: Network
    refitted: Network


def correct(tuner: LayerTuner, samples: Array, target: Backend) -> Corrections:
    """Correct the network of `tuner` for `target`, by running the training inputs `samples` on it."""
    corrector = _Corrector(tuner, samples, target)
    for name in progress.track(tuner.layers, "Measuring the target's gains"):
        for _ in range(_RESPONSE_ROUNDS):
            corrector.undo_response(name)
    with_gains = corrector.programmed()

    for name in progress.track(tuner.layers, "Refitting to the target"):
        if corrector.refit(name):
            corrector.undo_response(name)
    return Corrections(with_gains, corrector.programmed())


@dataclass
class _Corrector:
    """Holds the *intended* network, which the target should compute, and the *inverses* of the target's responses."""

    tuner: LayerTuner
    samples: Array
    target: Backend

    def __post_init__(self) -> None:
        self._intended = self.tuner.net
        self._inverses: dict[str, Response] = {}

    def programmed(self) -> Network:
        """Return the float network that the target must be given, if it is to compute the intended one."""
        net = self._intended
        for name, inverse in self._inverses.items():
            neurons = net.neurons[name].with_constant_drive(inverse.offset)
            projections = {each: scale_drive(net, each, inverse.gain) for each in net.incoming[name]}
            net = _with_layer(net, name, neurons, projections)
        return net

    def undo_response(self, name: str) -> None:
        """Measure how the layer still differs from the intended one on the target, and change its inverse to suit."""
        net = self._intended
        n_samples = max(_RESPONSE_VALUES // values_per_sample(net, self.samples, [name]), _FEWEST_RESPONSE_SAMPLES)
        sources = {projection.source for projection in net.incoming[name]}
        activity = self._on_target().record(self.samples[:n_samples], {name, *sources})
        response = fit_response(net, name, activity)

        inverse = self._inverses.get(name, Response(np.ones(()), np.zeros(())))
        gain = np.clip(inverse.gain / response.gain, 1 / _MOST_CORRECTION, _MOST_CORRECTION)
        self._inverses[name] = Response(gain, (inverse.offset - response.offset) / response.gain)

    def refit(self, name: str) -> bool:
        """Fit the layer's weights to what its sources emit on the target. Tell whether it has any that can be."""
        net = self._intended
        # In a cycle, one changed spike changes all that follow, so the two recordings would have little in common.
        cycle = next(component for component in net.components if name in component)
        refittable = [
            projection
            for projection in net.incoming[name]
            if shares_inputs(projection)
            and projection.source not in {*cycle, *net.inputs}
            and np.mean(projection.weight == 0) <= _PRUNED_SHARE
        ]
        if not refittable:
            return False

        sources = {projection.source for projection in refittable}
        wanted = Recorder(self.tuner.net).summarise(self.samples, sources).frames
        found = self._on_target().summarise(self.samples, sources).frames
        neurons = net.neurons[name]
        projections = {}
        for projection in refittable:
            weight, lost_drive = _refit(projection, wanted[projection.source], found[projection.source])
            projections[projection] = replace(projection, weight=weight, exponent=0)
            neurons = neurons.with_constant_drive(as_drive(lost_drive, projection, neurons.shape))
        self._intended = _with_layer(net, name, neurons, projections)
        return True

    def _on_target(self) -> Recorder:
        tuner = self.tuner.with_network(self.programmed())
        is_coarse = tuner.bits <= _COARSE_BITS
        clips = tuner.usual_clips()[LEAST_SQUARES if is_coarse else LARGEST_WEIGHT]
        return Recorder(tuner.net, tuner.quantize(tuner.tune(clips, compensate=is_coarse)), self.target)


def _refit(projection: Projection, wanted: Array, found: Array) -> tuple[Array, Array]:
    """Return weights that make the drive of the `wanted` activity out of the `found`, and the mean that they miss."""
    original = effective_weight(projection).reshape(len(projection.weight), -1)
    inputs = input_rows(projection, found)
    errors = (input_rows(projection, wanted) - inputs) @ original.T.astype(np.float32)
    mean_input = inputs.mean(axis=0, dtype=np.float64)
    inputs = inputs - mean_input.astype(np.float32)

    covariance = (inputs.T @ inputs).astype(np.float64)
    ridge = _RIDGE * covariance.trace() / len(inputs) or 1
    change = linalg.solve(covariance + ridge * np.eye(len(covariance)), inputs.T @ errors, assume_a="pos").T
    lost_drive = errors.mean(axis=0, dtype=np.float64) - change @ mean_input
    return (original + change).reshape(projection.weight.shape), lost_drive


def _with_layer(net: Network, name: str, neurons: Neuron, projections: Mapping[Projection, Projection]) -> Network:
    """Return `net` with other `neurons` for the population `name`, and with some of its `projections` replaced."""
    populations = {**net.populations, name: neurons}
    return replace(net, populations=populations, projections=[projections.get(each, each) for each in net.projections])
