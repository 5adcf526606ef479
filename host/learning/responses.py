"""Find the gain and the offset with which a target's neurons respond to their drive.

The target has recorded a layer and its sources. The sources give the *drive* that the layer should have received. The
model's neurons are run on that drive, times a gain and plus an offset. The two are moved until the neurons agree with
the target's in two *moments*: how much they emit, and how that grows with the drive. Single spikes have no gradient,
but those means are smooth, so Newton's method works with finite differences. All channels are fitted side by side.

A *channel* is one index along a population's first axis, so in a flat population it is one neuron.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spikerig.host.learning.activity import as_frames
from spikerig.host.learning.layer_tuning import effective_weight
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Conv, Dense, Projection, Sparse
from spikerig.models.neurons import Graded, Neuron
from spikerig.models.passes import isolate
from spikerig.sim.engine import Engine
from spikerig.sim.signals import Signals
from spikerig.support.arrays import Array, per_neuron

_NEWTON_STEPS = 8
# These two are in the logarithm of the gain, and in standard deviations of the drive.
_DIFFERENCE = 0.1
_LONGEST_STEP = 0.4
_DAMPING = 1e-3  # as a share of the mean squared slope. It holds back a channel that fires too rarely to tell much.


class Response(NamedTuple):
    """Neurons act as if their drive were multiplied by `gain`, and then raised by `offset`. Both are by channel."""

    gain: Array
    offset: Array


def fit_response(net: Network, name: str, activity: Signals) -> Response:
    """Return the response with which the population `name` of the float `net` best matches a target's `activity`."""
    fit = _Fit(net.neurons[name], _drive(net, name, activity), activity[name])
    point = best = np.zeros((net[name].shape[0], 2))
    errors = fit.errors(point)
    least_error = fit.channel_means(errors**2)
    for _ in range(_NEWTON_STEPS):
        point = point + fit.newton_step(point, errors)
        errors = fit.errors(point)
        squared_error = fit.channel_means(errors**2)
        best = np.where((squared_error < least_error)[:, None], point, best)
        least_error = np.minimum(squared_error, least_error)
    return fit.response(best)


class _Fit:
    """Compares `neurons` on a `drive` with what a target's `emitted`.

    A *point* is an array of (channels, 2): the logarithm of the gain, and the offset in units of the drive's spread.
    """

    def __init__(self, neurons: Neuron, drive: Array, emitted: Array) -> None:
        self._neurons = neurons
        self._drive = drive
        self._observed = as_frames(emitted)
        # A neuron that never changes is dead or stuck, and says nothing about the rest of its channel.
        self._is_alive = (emitted != emitted[:1, :1]).any(axis=(0, 1))
        self._mean = self._by_channel(self.channel_means(drive))
        self._spread = self._by_channel(np.sqrt(self.channel_means((drive - self._mean) ** 2)))
        self._standard_drive = as_frames((drive - self._mean) / np.where(self._spread, self._spread, 1))

    def response(self, point: Array) -> Response:
        """Return the response at a point. The gain leaves the mean drive as it is."""
        gain = self._by_channel(np.exp(point[:, 0]))
        return Response(gain, self._mean * (1 - gain) + self._spread * self._by_channel(point[:, 1]))

    def errors(self, point: Array) -> Array:
        """Return the frames of the model's neurons at `point`, less those of the target's."""
        gain, offset = self.response(point)
        state = self._neurons.at_rest(len(self._drive))
        emitted = [self._neurons.step(state, drive * gain + offset, False) for drive in self._drive.swapaxes(0, 1)]
        return np.asarray((as_frames(np.stack(emitted, axis=1)) - self._observed) * self._is_alive)

    def newton_step(self, point: Array, errors: Array) -> Array:
        """Return a step from `point`, where the frames have these `errors`, towards where the moments agree."""
        moments = self._moments(errors)
        changes = [self._moments(self.errors(point + _DIFFERENCE * unit)) - moments for unit in np.eye(2)]
        slopes = np.stack(changes, axis=2) / _DIFFERENCE  # (channels, moments, coordinates)
        normal = slopes.mT @ slopes
        damping = _DAMPING * np.mean(slopes**2) + np.finfo(np.float32).tiny
        step = -np.linalg.solve(normal + damping * np.eye(2), slopes.mT @ moments[..., None])[..., 0]
        length = np.abs(step).max(axis=1, keepdims=True)
        return np.asarray(step / np.maximum(length / _LONGEST_STEP, 1))

    def channel_means(self, values: Array) -> Array:
        """Average (samples, steps or frames, *shape) over all but the channels."""
        return np.asarray(values.mean(axis=(0, 1, *range(3, values.ndim)), dtype=np.float64))

    def _moments(self, errors: Array) -> Array:
        return np.stack([self.channel_means(errors), self.channel_means(errors * self._standard_drive)], axis=1)

    def _by_channel(self, values: Array) -> Array:
        """Reshape a value for each channel so that it broadcasts to the population."""
        return values.reshape(-1, *[1] * (len(self._neurons.shape) - 1))


def scale_drive(net: Network, projection: Projection, gain: Array) -> Projection:
    """Return `projection` with the weights into each channel of its target multiplied by that channel's `gain`."""
    shape = net[projection.target].shape
    if isinstance(projection, Conv):
        gain = gain.reshape(-1, 1, 1, 1)
    elif isinstance(projection, Dense):
        gain = per_neuron(gain, shape)[:, None]
    elif isinstance(projection, Sparse):
        gain = per_neuron(gain, shape)[projection.post]
    return replace(projection, weight=effective_weight(projection) * gain, exponent=0)


def _drive(net: Network, name: str, activity: Signals) -> Array:
    """Return the sum that the population's synapses deliver, given what their sources emitted."""
    part, source_of_port = isolate(net, name)
    summing = replace(part, populations={**part.populations, name: Graded(net[name].shape)})
    signals = {port: activity[source] for port, source in source_of_port.items()}
    return Engine().run(summing, signals, [name], voltages=False).activity[name]
