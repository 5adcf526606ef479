"""Data augmentation for sequences: random changes that keep a model from overfitting its training set.

Which changes leave a label true depends on what the data is, and its encoder tells that. A word is the same word if it
is spoken faster or higher, and a gesture is the same gesture a little to the left. Of plain arrays, less is known.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from spikerig.host.data.datasets import Dataset
from spikerig.host.data.splits import Batch
from spikerig.models.encoders import EventBins, LogMel
from spikerig.models.encoders.log_mel import PEAK_LEVEL
from spikerig.support.arrays import Array, Shape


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
        dropout: The chance that a channel is silenced for a whole sample.
        centre: The value that stands for silence in each channel.
    """

    stretch: float = 0.0
    shift: float = 0.0
    turn: float = 0.0
    zoom: float = 0.0
    tilt: float = 0.0
    gain: float = 0.0
    dropout: float = 0.0
    centre: Array | float = 0.0

    def apply(self, batch: Batch, rng: np.random.Generator) -> Batch:
        """Return `batch` with random changes."""
        if self.stretch:
            batch = self._stretched(batch, rng)
        x = batch.x
        if self.shift or self.turn or self.zoom:
            x = self._moved(x, rng)
        if self.tilt:
            x = self._tilted(x, rng)
        if self.gain or self.dropout:
            factors = np.exp(_uniform(rng, self.gain, len(x), 1, *x.shape[2:]))
            factors *= rng.random(factors.shape) >= self.dropout
            centre = np.asarray(self.centre, np.float32)
            x = (x - centre) * factors + centre
        return batch._replace(x=x)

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
        sources = self._channel_sources(n_samples, x.shape[2], rng) if len(shape) == 1 else None
        if sources is None:
            sources = self._pixel_sources(n_samples, tuple(shape), rng)
        flat = x.reshape(n_samples, n_steps, -1)
        moved = np.empty(flat.shape, x.dtype)
        for sample, own_sources, result in zip(flat, sources, moved, strict=True):
            sample.take(own_sources, axis=1, out=result, mode="clip")
        return moved.reshape(x.shape)

    def _channel_sources(self, n_samples: int, n_channels: int, rng: np.random.Generator) -> Array:
        sources = np.arange(n_channels) + _uniform(rng, self.shift * n_channels, n_samples, 1)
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
    if data.train.is_regression:  # any change of a sample may change its targets
        return SequenceAugmentation()
    stretch = 0.0 if data.train.labels_each_step else 0.2
    if isinstance(data.encoder, LogMel):
        return SequenceAugmentation(stretch, shift=0.05, tilt=25)
    if isinstance(data.encoder, EventBins):
        is_camera = len(data.encoder.shape) > 1
        return (
            SequenceAugmentation(shift=0.07, turn=0.2, zoom=0.15) if is_camera else SequenceAugmentation(stretch, 0.05)
        )
    return SequenceAugmentation(gain=0.5, centre=data.port().offset)


def _uniform(rng: np.random.Generator, most: float, *shape: int) -> Array:
    return rng.uniform(-most, most, shape).astype(np.float32)
