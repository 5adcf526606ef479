"""The encoders for sampled signals, such as an ECG or an accelerometer's axes. Each sample in time is one step."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from spikerig.models.encoders.base import Encoder, as_number, as_numbers
from spikerig.support.arrays import Array, Shape, as_count, as_shape, is_whole
from spikerig.support.errors import InputError

_SMALLEST_UNIT = 1e-30
_LARGEST = 2.0**127
_NUMBERS_SHOWN = 8


@dataclass(frozen=True, kw_only=True)
class Signal(Encoder):
    """Clips a signal to the range that the network takes. If its channels differ in units, it scales them first.

    Attributes:
        step_shape: The shape of one step. Each of its values is a channel.
        low: The least value of the result.
        high: The greatest value of the result.
        centres: What is subtracted from each channel, or nothing.
        units: What each channel is then divided by, or nothing.
    """

    takes = "arrays of signals"

    step_shape: Shape
    low: float
    high: float
    centres: tuple[float, ...] = ()
    units: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        self._set(
            step_shape=as_shape(self.step_shape),
            low=_as_float32(self.low, "A signal encoder's low", -_LARGEST),
            centres=as_numbers(self.centres, "A signal encoder's centres"),
            units=as_numbers(self.units, "A signal encoder's units", _SMALLEST_UNIT),
        )
        self._set(high=_as_float32(self.high, "A signal encoder's high", self.low))
        n_channels = math.prod(self.step_shape)
        if len(self.centres) != len(self.units) or len(self.units) not in (0, n_channels):
            raise InputError(f"A signal encoder needs a centre and a unit for all {n_channels} channels, or for none.")

    @property
    def shape(self) -> Shape:
        return self.step_shape

    @property
    def value_range(self) -> tuple[float, float]:
        return self.low, self.high

    @property
    def signal_shape(self) -> Shape:
        """The shape of one step of the signals that it takes."""
        return self.step_shape

    def describe(self) -> str:
        clipping = f"the values to the range from {self.low:g} to {self.high:g}."
        if not self.units:
            return f"Give one sample of the signal at each step, and clip {clipping}"
        return (
            f"At each step, subtract the channels' centres ({_listed(self.centres)}), "
            f"divide by their units ({_listed(self.units)}), and clip {clipping}"
        )

    def scaled(self, signal: Array) -> Array:
        """Return a signal of (..., *shape) in the network's units, before it is clipped."""
        if not self.units:
            return signal
        return np.asarray((signal - np.reshape(self.centres, self.shape)) / np.reshape(self.units, self.shape))

    def encode(self, signal: Array) -> Array:
        """Return the network's input for a signal of (steps, *shape). Small whole numbers keep their type."""
        clipped = np.clip(self.scaled(signal), np.float64(self.low), np.float64(self.high))
        are_bytes = signal.dtype.itemsize == 1 and not self.units
        stay_bytes = are_bytes and self.low <= 0 <= self.high and is_whole(self.value_range)
        return np.asarray(clipped, signal.dtype if stay_bytes else np.float32)


@dataclass(frozen=True, kw_only=True)
class Delta(Encoder):
    """Counts the levels that each channel of a signal has risen and fallen through since the step before.

    Attributes:
        thresholds: The distance between two levels, for each channel.
        most: The greatest count. With 1, the result is spikes.

    Example:
        >>> Delta(thresholds=(1.0,)).encode(np.array([[5.0], [7.1], [6.2]])).tolist()
        [[0, 0], [2, 0], [0, 1]]
    """

    takes = "arrays of signals"

    thresholds: tuple[float, ...]
    most: int = 15

    def __post_init__(self) -> None:
        self._set(
            thresholds=as_numbers(self.thresholds, "A delta encoder's thresholds", _SMALLEST_UNIT),
            most=as_count(self.most, "A delta encoder's greatest count", 1, 255),
        )
        if not self.thresholds:
            raise InputError("A delta encoder needs a threshold for each channel, but has none.")

    @property
    def shape(self) -> Shape:
        return (2 * len(self.thresholds),)

    @property
    def value_range(self) -> tuple[float, float]:
        return 0, self.most

    @property
    def signal_shape(self) -> Shape:
        """The shape of one step of the signals that it takes."""
        return (len(self.thresholds),)

    def describe(self) -> str:
        return (
            f"Subtract each channel's first value, divide by its threshold ({_listed(self.thresholds)}), and round. "
            f"At each step, give how far each channel has risen, then how far each has fallen, up to {self.most}."
        )

    def encode(self, signal: Array) -> Array:
        """Return bytes of (steps, 2 * channels) for a signal of (steps, channels)."""
        signal = signal.reshape(len(signal), -1).astype(float)
        levels = np.rint((signal - signal[0]) / self.thresholds)
        changes = np.diff(levels, axis=0, prepend=0)
        return np.concatenate([changes, -changes], axis=1).clip(0, self.most).astype(np.uint8)


def _as_float32(value: float, what: str, least: float) -> float:
    """Round a bound to 32 bits, so that values which are clipped to it stay within it when they are stored."""
    return float(np.float32(as_number(value, what, least, _LARGEST)))


def _listed(numbers: tuple[float, ...]) -> str:
    shown = ", ".join(f"{number:.6g}" for number in numbers[:_NUMBERS_SHOWN])
    return shown if len(numbers) <= _NUMBERS_SHOWN else f"{shown}, and the rest in the network's encoder"
