"""Data augmentation for sequences: random changes that keep a model from overfitting its training set.

Which changes leave a label true depends on what the data is, and its encoder tells that. A word is the same word if it
is spoken faster, and a gesture is the same gesture a little to the left. A few channels of plain arrays are
taken for sensors, such as electrodes, which would be placed a little differently on another day.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from spikerig.host.data.datasets import Dataset
from spikerig.host.data.splits import Batch
from spikerig.host.learning.sequence_defaults import mean_length
from spikerig.models.encoders import EventBins, LogMel, Resize
from spikerig.models.encoders.log_mel import PEAK_LEVEL
from spikerig.support.arrays import Array, Shape

_FEWEST_STEPS_TO_STRETCH = 20  # a shorter sample cannot spare a step
_MOST_SENSORS = 32  # more channels than this are taken for a raster or a picture, and not for separate sensors


@dataclass(frozen=True)
class SequenceAugmentation:
    """The most by which each sample is changed. Every amount is drawn uniformly, and 0 turns a change off.

    Attributes:
        stretch: The logarithm of the factor by which time is stretched or squeezed. Labels of steps follow.
        shift: The move along the channels, or along each side of a picture, as a share of that length.
        turn: The angle by which a picture is turned, in radians.
        zoom: The logarithm of the factor by which a picture is widened, and of another by which it is heightened.
        tilt: What is added to the levels of a spectrum, as a slope and a bend across its bands.
        gain: The logarithm of a factor on each channel.
        crosstalk: What is added to each channel of every channel, divided by the root of their number.
        dropout: The chance that a channel is silenced for a whole sample.
        centre: The value that stands for silence in each channel.
    """

    stretch: float = 0.0
    shift: float = 0.0
    turn: float = 0.0
    zoom: float = 0.0
    tilt: float = 0.0
    gain: float = 0.0
    crosstalk: float = 0.0
    dropout: float = 0.0
    centre: Array | float = 0.0

    def milder(self) -> SequenceAugmentation:
        """Return the changes for the end of training. Changed sensors are unlike real data, so they are left out."""
        return SequenceAugmentation() if self.gain or self.dropout or self.crosstalk else self

    def apply(self, batch: Batch, rng: np.random.Generator) -> Batch:
        """Return `batch` with random changes."""
        if self.stretch:
            batch = self._stretched(batch, rng)
        x = batch.x
        if self.shift or self.turn or self.zoom:
            x = self._moved(x, rng)
        if self.tilt:
            x = self._tilted(x, rng)
        if self.gain or self.dropout or self.crosstalk:
            x = self._through_other_sensors(x, rng)
        return batch._replace(x=x)

    def _through_other_sensors(self, x: Array, rng: np.random.Generator) -> Array:
        """Scale, silence and mix the channels. Each sample has a strength of its own, so some hardly change."""
        n_samples, n_steps, *shape = x.shape
        centre = np.asarray(self.centre, np.float32)
        signal = (x.astype(np.float32) - centre).reshape(n_samples, n_steps, -1)
        n_channels = signal.shape[2]
        strength = rng.random((n_samples, 1, 1), np.float32)
        factors = np.exp(strength * _uniform(rng, self.gain, n_samples, 1, n_channels))
        signal *= factors * (rng.random(factors.shape) >= strength * self.dropout)
        if self.crosstalk:
            mixing = _uniform(rng, self.crosstalk / math.sqrt(n_channels), n_samples, n_channels, n_channels)
            signal += signal @ (strength * mixing)
        return np.asarray(signal.reshape(n_samples, n_steps, *shape) + centre)

    def _stretched(self, batch: Batch, rng: np.random.Generator) -> Batch:
        """Repeat or drop evenly spaced steps. Past a sample's new length, the padding repeats its last step."""
        factors = np.exp(_uniform(rng, self.stretch, len(batch.x)))
        lengths = np.ceil(batch.lengths * factors).astype(np.int64)
        sources = (np.arange(lengths.max()) + 0.5) / factors[:, None]
        sources = np.minimum(sources.astype(np.int64), batch.lengths[:, None] - 1)
        chosen = (np.arange(len(sources))[:, None], sources)
        labels_each_step = batch.y.ndim > 1
        return Batch(batch.x[chosen], batch.y[chosen] if labels_each_step else batch.y, lengths)

    def _moved(self, x: Array, rng: np.random.Generator) -> Array:
        """Move the channels, or the pixels. What comes in at an edge repeats that edge."""
        n_samples, n_steps, *shape = x.shape
        if len(shape) == 1:
            sources = self._channel_sources(n_samples, shape[0], rng)
        else:
            sources = self._pixel_sources(n_samples, tuple(shape), rng)
        flat = x.reshape(n_samples, n_steps, -1)
        moved = np.empty(flat.shape, x.dtype)
        for sample, own_sources, result in zip(flat, sources, moved, strict=True):
            sample.take(own_sources, axis=1, out=result, mode="clip")
        return moved.reshape(x.shape)

    def _channel_sources(self, n_samples: int, n_channels: int, rng: np.random.Generator) -> Array:
        sources: Array = np.arange(n_channels) + _uniform(rng, self.shift * n_channels, n_samples, 1)
        return np.rint(sources).astype(np.int64)

    def _pixel_sources(self, n_samples: int, shape: Shape, rng: np.random.Generator) -> Array:
        """Return, for each sample and each value of a step of (C, H, W), the index that it is read from."""
        n_planes, height, width = shape
        rows = np.arange(height, dtype=np.float32)[:, None] - (height - 1) / 2
        columns = np.arange(width, dtype=np.float32) - (width - 1) / 2

        def drawn(most: float) -> Array:
            return _uniform(rng, most, n_samples, 1, 1)

        def nearest(positions: Array, side: int) -> Array:
            moved = positions * np.exp(drawn(self.zoom)) + drawn(self.shift * side) + (side - 1) / 2
            return np.asarray(np.rint(moved).clip(0, side - 1).astype(np.int64))

        angle = drawn(self.turn)
        source_rows = nearest(rows * np.cos(angle) + columns * np.sin(angle), height)
        source_columns = nearest(columns * np.cos(angle) - rows * np.sin(angle), width)
        pixels = (source_rows * width + source_columns).reshape(n_samples, 1, -1)
        return np.reshape(pixels + height * width * np.arange(n_planes)[:, None], (n_samples, -1))

    def _tilted(self, x: Array, rng: np.random.Generator) -> Array:
        """Colour a spectrum as another microphone would. Silence stays silent."""
        across = np.linspace(0, math.pi, x.shape[2], dtype=np.float32)
        curves = np.cos(np.arange(3, dtype=np.float32)[:, None] * across)
        added = _uniform(rng, self.tilt, len(x), 1, len(curves)) @ curves
        return np.asarray((x + added).clip(0, PEAK_LEVEL) * (x > 0))


def augmentation_for(data: Dataset) -> SequenceAugmentation:
    """Return the changes that suit a data set of sequences."""
    encoder = data.encoder
    if data.train.is_regression or isinstance(encoder, Resize):  # any change may change the answer
        return SequenceAugmentation()
    if isinstance(encoder, LogMel):
        return SequenceAugmentation(stretch=0.2, tilt=8)
    step_shape = data.train.x.shape[2:]
    if isinstance(encoder, EventBins) and len(step_shape) > 1:
        return SequenceAugmentation(shift=0.07, turn=0.2, zoom=0.15)
    if isinstance(encoder, EventBins):
        return SequenceAugmentation(stretch=0.2, shift=0.05)

    stretch = 0.15 if mean_length(data) >= _FEWEST_STEPS_TO_STRETCH else 0.0
    if math.prod(step_shape) > _MOST_SENSORS:
        return SequenceAugmentation(stretch)
    # Labels for each step come from few recordings, whose sensors a model would otherwise learn by heart.
    strength = 1.0 if data.train.labels_each_step else 0.25
    return SequenceAugmentation(
        stretch, gain=1.2 * strength, dropout=0.2 * strength, crosstalk=3 * strength, centre=data.port().offset
    )


def _uniform(rng: np.random.Generator, most: float, *shape: int) -> Array:
    return rng.uniform(-most, most, shape).astype(np.float32)
