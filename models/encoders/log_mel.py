"""The log-mel front end, which turns a sound into the loudness of a few frequency bands at each step.

Its windows are set in milliseconds and its bands in hertz. So a sound gives nearly the same result at any sample
rate, and is never resampled.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from spikerig.models.encoders.base import MAX_TAIL_STEPS, TAIL_STEPS, Encoder, as_number, check_steps
from spikerig.support.arrays import Array, Shape, as_count, as_finite
from spikerig.support.errors import InputError

PEAK_LEVEL = 255
_VALUES_AT_ONCE = 2**18  # a long sound is transformed in blocks, so that its windows are never all in memory
_FEWEST_WINDOW_SAMPLES = 4


@dataclass(frozen=True, kw_only=True)
class LogMel(Encoder):
    """Turns a sound into bytes of (steps, bands). The loudest band of the whole sound is 255, and silence is 0.

    Attributes:
        n_bands: The number of bands, evenly spaced on the mel scale.
        low_hz: Where the lowest band begins.
        high_hz: Where the highest band ends.
        step_ms: The time from one step to the next.
        window_ms: The length of the sound that one step sees.
        range_db: How far below the peak a band becomes 0.
        tail_steps: The number of silent steps that follow the sound.

    Example:
        >>> LogMel().encode(np.sin(np.arange(8000)), rate=8000).shape
        (71, 32)
    """

    takes = "sounds"

    n_bands: int = 32
    low_hz: float = 50.0
    high_hz: float = 3800.0
    step_ms: float = 16.0
    window_ms: float = 32.0
    range_db: float = 60.0
    tail_steps: int = TAIL_STEPS

    def __post_init__(self) -> None:
        self._set(
            n_bands=as_count(self.n_bands, "A log-mel encoder's n_bands", 1, 512),
            low_hz=as_number(self.low_hz, "A log-mel encoder's low_hz", 0, 1e6),
            step_ms=as_number(self.step_ms, "A log-mel encoder's step_ms", 0.1, 1000),
            window_ms=as_number(self.window_ms, "A log-mel encoder's window_ms", 0.1, 2000),
            range_db=as_number(self.range_db, "A log-mel encoder's range_db", 1, 200),
            tail_steps=as_count(self.tail_steps, "A log-mel encoder's tail_steps", 0, MAX_TAIL_STEPS),
        )
        self._set(high_hz=as_number(self.high_hz, "A log-mel encoder's high_hz", self.low_hz + 1, 1e6))

    @property
    def shape(self) -> Shape:
        return (self.n_bands,)

    @property
    def value_range(self) -> tuple[float, float]:
        return 0, PEAK_LEVEL

    def describe(self) -> str:
        return (
            f"Every {self.step_ms:g} ms, take the power spectrum of a centred {self.window_ms:g} ms Hann window, "
            f"and sum it in {self.n_bands} triangular bands of height 1, evenly spaced in log(1 + f / 700) "
            f"from {self.low_hz:g} to {self.high_hz:g} Hz. "
            f"Map the {self.range_db:g} dB below the clip's loudest band to 0 to {PEAK_LEVEL}, round, "
            f"and append {self.tail_steps} steps of zeros."
        )

    def encode(self, sound: Array, rate: float) -> Array:
        """Return the levels of a sound of (samples,) or (samples, channels), which has `rate` samples a second.

        The channels' powers are added, so channels of opposite phase do not cancel.
        """
        sound = as_finite(sound, "The sound")
        if not sound.size:
            raise InputError("The sound is empty.")
        power = self._band_power(sound.reshape(len(sound), -1), rate)
        levels = np.zeros((len(power) + self.tail_steps, self.n_bands), np.uint8)
        peak = power.max()
        if peak > 0:
            floor = 10 ** (-self.range_db / 10)
            decibels = 10 * np.log10(np.maximum(power / peak, floor))
            levels[: len(power)] = np.rint(PEAK_LEVEL * (1 + decibels / self.range_db))
        return levels

    def _band_power(self, sound: Array, rate: float) -> Array:
        """Return the power in each band at each step, for a sound of (samples, channels)."""
        n_window = round(self.window_ms * rate / 1000)
        if n_window < _FEWEST_WINDOW_SAMPLES:
            raise InputError(f"A rate of {rate:g} Hz is too low for windows of {self.window_ms:g} ms.")
        samples_per_step = self.step_ms * rate / 1000
        n_steps = math.ceil(len(sound) / samples_per_step)
        check_steps(n_steps, self.step_ms, "The sound")
        starts = np.rint(np.arange(n_steps) * samples_per_step).astype(np.int64)
        taper, bands = _filters(self, n_window, rate)

        power = np.zeros((n_steps, self.n_bands))
        steps_at_once = max(_VALUES_AT_ONCE // n_window, 1)
        for channel in sound.T:
            padded = np.zeros(len(channel) + n_window, channel.dtype)
            padded[n_window // 2 :][: len(channel)] = channel
            windows = sliding_window_view(padded, n_window)
            for first in range(0, n_steps, steps_at_once):
                block = slice(first, first + steps_at_once)
                spectrum = np.fft.rfft(windows[starts[block]] * taper)[:, : len(bands)]
                power[block] += (spectrum.real**2 + spectrum.imag**2) @ bands
        return power


@lru_cache(maxsize=16)
def _filters(encoder: LogMel, n_window: int, rate: float) -> tuple[Array, Array]:
    """Return the Hann window, and each band's weight for the frequencies up to the highest band's end."""
    taper = np.hanning(n_window + 1)[:-1]
    mels = np.linspace(np.log1p(encoder.low_hz / 700), np.log1p(encoder.high_hz / 700), encoder.n_bands + 2)
    corners = 700 * np.expm1(mels)
    frequencies = np.fft.rfftfreq(n_window, 1 / rate)
    frequencies = frequencies[frequencies <= encoder.high_hz]
    bands = [np.interp(frequencies, corners[band : band + 3], [0, 1, 0]) for band in range(encoder.n_bands)]
    return taper, np.stack(bands, axis=1)
