"""Tune a float network for rounding to few bits, by three numbers for each layer.

A *layer* is a population of neurons with the projections into it. Its *clip* is its clipping limit: the float weight
that becomes the largest integer weight. A neuron's *drive* is the weighted sum of its inputs.
The three numbers, which are all 0 for a layer that is left as it is, are:

    widening   the logarithm of a factor on the clip
    gain       the logarithm of a factor on the weights and the bias, which makes spiking neurons fire more or less
    shift      what is added to the bias of spiking neurons, as a multiple of their threshold

The search evolves *members*. Each is one flat vector of those numbers, layer after layer.
"""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Conv, Projection
from spikerig.models.quantization import quantize_uniformly, rounding
from spikerig.models.quantization.compensation import Correlations, shares_inputs
from spikerig.sim.backend import run
from spikerig.sim.signals import encode
from spikerig.support.arrays import Array, Shape
from spikerig.support.errors import InputError

Clips: TypeAlias = dict[str, float]  # each layer's clip, by its population's name

MOST_CALIBRATION_SAMPLES = 1024
LARGEST_WEIGHT = "the largest weight"  # the name of the clips that cut nothing off
LEAST_SQUARES = "the least-squares range"

_FEWEST_CALIBRATION_SAMPLES = 16
_CALIBRATION_VALUES = 2**25  # about so many values of activity are recorded to measure correlations
_LARGEST_ADJUSTMENT = 3  # each of the three numbers is limited to plus or minus this
_ROUNDINGS_CACHED_PER_LAYER = 8


class _Adjustment(NamedTuple):
    """The three numbers of one layer."""

    widening: float = 0.0
    gain: float = 0.0
    shift: float = 0.0


_FIRST_SPREAD = _Adjustment(widening=0.1, gain=0.02, shift=0.02)  # standard deviations among the first members
_WIDE_SPREAD = _Adjustment(widening=0.1, gain=0.15, shift=0.03)  # the same, where a target's gains may be wrong
_N_NUMBERS = len(_Adjustment._fields)


class Tuned(NamedTuple):
    """A float network and its layers' clips, which is all that quantising needs."""

    net: Network
    clip: Clips


class LayerTuner:
    """Applies members to a float network.

    Args:
        net: The network. Its joins and pools, whose weights all have one magnitude, round exactly and are not tuned.
        bits: The width of the integer weights.
        input_bits: The width of the integer input, if it is fixed.
        samples: Inputs on which to measure how each layer's sources correlate, for compensated rounding.
    """

    def __init__(self, net: Network, bits: int, input_bits: int | None, samples: Array) -> None:
        self.bits = bits
        self.input_bits = input_bits
        self.weight_max = 2 ** (bits - 1) - 1
        self._take(net)
        if not self._layer_weights or net.plastic:
            raise InputError("The network has no fixed layers of weights to tune.")
        self._correlations = self._measure_correlations(samples)

    @property
    def layers(self) -> list[str]:
        """The names of the layers that are tuned, with sources before their targets."""
        return list(self._layer_weights)

    def with_network(self, net: Network) -> Self:
        """Return a tuner for `net`, which differs from this network only in weights and biases that are not joins'."""
        tuner = copy(self)
        tuner._take(net)
        new_projection = dict(zip(self.net.projections, net.projections, strict=True))
        tuner._correlations = {new_projection[old]: each for old, each in self._correlations.items()}
        return tuner

    def usual_clips(self) -> dict[str, Clips]:
        """Return the usual ways to clip the layers, each under a name that suits a report."""
        largest: Clips = {}
        least_squares: Clips = {}
        between: Clips = {}
        for name, weights in self._layer_weights.items():
            wide = float(np.abs(weights).max())
            narrow = rounding.least_squares_clip(weights, self.weight_max)
            largest[name] = self._fit_to_threshold(name, wide)
            least_squares[name] = self._fit_to_threshold(name, narrow)
            between[name] = self._fit_to_threshold(name, (wide * narrow) ** 0.5)
        return {LARGEST_WEIGHT: largest, LEAST_SQUARES: least_squares, "a range between those": between}

    def first_members(self, n_members: int, rng: np.random.Generator, wide: bool) -> list[Array]:
        """Return `n_members` members: one that changes nothing, and others around it. `wide` scatters them further."""
        spread = _WIDE_SPREAD if wide else _FIRST_SPREAD
        members = rng.normal(0, spread, (n_members, len(self._layer_weights), _N_NUMBERS))
        members[0] = 0
        return list(members.reshape(n_members, -1))

    def tune(self, clips: Mapping[str, float], compensate: bool, member: Array | None = None) -> Tuned:
        """Return the network with a member's numbers applied.

        Args:
            clips: The clips that the member widens.
            compensate: Whether to round the weights here, passing each error on to correlated weights, and the
                remaining mean error to the bias. Otherwise quantising later rounds each to its nearest level.
            member: The numbers, or None to apply none.
        """
        populations = dict(self.net.populations)
        projections = {projection: projection for projection in self.net.projections}
        tuned_clips = {}
        spiking = self.net.spiking
        for name, adjustment in self._adjustments(member).items():
            gain = np.exp(adjustment.gain) if name in spiking else 1.0
            clip = clips[name] * np.exp(adjustment.widening)
            if compensate or member is not None:
                clip = self._fit_to_threshold(name, clip * gain) / gain
            tuned_clips[name] = float(clip * gain)

            neurons = self.net.neurons[name]
            lost_drive = np.zeros(())
            for projection in self.net.incoming[name]:
                weight = effective_weight(projection)
                if compensate and projection in self._correlations:
                    weight, mean_error = self._cached_rounding(projection, clip)
                    lost_drive = lost_drive + as_drive(mean_error, projection, neurons.shape)
                projections[projection] = replace(projection, weight=weight * gain, exponent=0)

            neurons = neurons.with_constant_drive(lost_drive)  # the bias makes up for the mean rounding error
            if name in spiking:
                neurons = neurons.with_adjusted_bias(gain, adjustment.shift)
            populations[name] = neurons
        return Tuned(replace(self.net, populations=populations, projections=list(projections.values())), tuned_clips)

    def quantize(self, tuned: Tuned) -> Network:
        """Return the integer network that `tuned` is deployed as."""
        return quantize_uniformly(tuned.net, self.bits, self.input_bits, tuned.clip)

    def _take(self, net: Network) -> None:
        self.net = net
        self._layer_weights = _weights_to_round(net)
        # A new member keeps many of the numbers of the one that it was bred from, so those layers' roundings recur.
        cache = lru_cache(maxsize=_ROUNDINGS_CACHED_PER_LAYER * len(self._layer_weights))
        self._cached_rounding = cache(self._round_with_compensation)

    def _adjustments(self, member: Array | None) -> dict[str, _Adjustment]:
        if member is None:
            return dict.fromkeys(self._layer_weights, _Adjustment())
        rows = member.reshape(-1, _N_NUMBERS).clip(-_LARGEST_ADJUSTMENT, _LARGEST_ADJUSTMENT).tolist()
        return {name: _Adjustment(*row) for name, row in zip(self._layer_weights, rows, strict=True)}

    def _fit_to_threshold(self, name: str, clip: float) -> float:
        """Move a clip a little, so that the layer's threshold becomes a whole number on the chip."""
        return rounding.fitted_clip(clip, self.net.neurons[name], self.weight_max)

    def _round_with_compensation(self, projection: Projection, clip: float) -> tuple[Array, Array]:
        """Return the rounded weights, and the mean drive that each neuron loses by them."""
        return self._correlations[projection].round(effective_weight(projection), clip, self.weight_max)

    def _measure_correlations(self, samples: Array) -> dict[Projection, Correlations]:
        net = self.net
        incoming = [projection for name in self._layer_weights for projection in net.incoming[name]]
        projections = [projection for projection in incoming if shares_inputs(projection)]

        first_input = next(iter(encode(net, samples[:1]).values()))
        n_steps = first_input.shape[1]
        values_per_sample = n_steps * sum(net[projection.source].size for projection in projections)
        n_samples = max(_CALIBRATION_VALUES // max(values_per_sample, 1), _FEWEST_CALIBRATION_SAMPLES)
        samples = samples[:n_samples]

        sources = {projection.source for projection in projections}
        activity = encode(net, samples) | dict(run(net, samples, record=sources & net.neurons.keys()))
        return {each: Correlations.measure(each, activity[each.source]) for each in projections}


def _weights_to_round(net: Network) -> dict[str, Array]:
    """Return all the weights into each population, as one flat array. Leave out layers with only one magnitude."""
    layers = {}
    for name in net.neurons:
        if not net.incoming[name]:
            continue
        weights = np.concatenate([effective_weight(projection).ravel() for projection in net.incoming[name]])
        sizes = np.unique(np.abs(weights[weights != 0]))
        if len(sizes) > 1:
            layers[name] = weights
    return layers


def as_drive(values: Array, projection: Projection, shape: Shape) -> Array:
    """Reshape a value for each row of a matrix, or for each kernel, so that it broadcasts to the target's `shape`."""
    return values.reshape((-1, 1, 1) if isinstance(projection, Conv) else shape)


def effective_weight(projection: Projection) -> Array:
    """Return a projection's weights, with its exponent applied."""
    weight: Array = projection.weight * 2.0**projection.exponent
    return weight
