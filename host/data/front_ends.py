"""Choose the encoder that suits some training data, and the port (the network's input) that takes its result."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from spikerig.host.data.splits import Split
from spikerig.models.encoders import Delta, EventBins, LogMel, Signal
from spikerig.models.encoders.base import as_number
from spikerig.models.encoders.events import MAX_COUNT, Events, describe_sensor
from spikerig.models.neurons import Input
from spikerig.support.arrays import Array, Shape, as_count, is_whole
from spikerig.support.errors import InputError

_VALUES_FOR_STATISTICS = 2**22
_BYTE_RANGE = 255

_HIGHEST_HZ = 7600.0  # speech has little above this
_USABLE_SHARE = 0.95  # of half the sample rate; resamplers differ in what they leave above that

_USUAL_STEPS = 64  # of the median recording
_LONGEST_CAMERA_SIDE = 40  # pixels
_MOST_COCHLEA_CHANNELS = 140
_BUSY_PERCENTILE = 90  # counts are clipped at twice this percentile of the bins that have any event

_MOST_DEVIATIONS = 10  # a signal is clipped this many standard deviations from its mean
_MOST_RANGE_RATIO = 4  # channels keep their units while their common range is at most this many times any one's own
_MOST_SCALED_CHANNELS = 1024
_DELTAS_PER_DEVIATION = 10  # the finest delta threshold, as a fraction of a channel's standard deviation


@dataclass(frozen=True)
class FrontEnd:
    """The user's choices for a new encoder. The data decides the rest.

    Attributes:
        delta: Whether arrays of signals become counts of rises and falls.
        step_ms: The length of a step for sounds and events.
        size: The most pixels along the longer side of a camera or a picture, or the most channels of a cochlea.
    """

    delta: bool = False
    step_ms: float | None = None
    size: int | None = None

    def __post_init__(self) -> None:
        if self.step_ms is not None:
            as_number(self.step_ms, "--step-ms", 0.001, 10**6)
        if self.size is not None:
            as_count(self.size, "--size", 1)

    def allow_only(self, names: Sequence[str], kind: str) -> None:
        """Refuse a choice that is not among `names`, as it would do nothing for this `kind` of data."""
        for name, value in vars(self).items():
            if value and name not in names:
                raise InputError(f"--{name.replace('_', '-')} does not apply to {kind}.")


def log_mel_for(lowest_rate: int, front_end: FrontEnd) -> LogMel:
    """Return an encoder whose bands are there in every file. So a file's sample rate cannot give its class away."""
    front_end.allow_only(["step_ms"], LogMel.takes)
    usual = LogMel()
    high_hz = min(_USABLE_SHARE * lowest_rate / 2, _HIGHEST_HZ)
    # Slow recordings, as of heart sounds, need longer windows to tell their narrow bands apart.
    slowness = max(usual.high_hz / high_hz, 1)
    step_ms = front_end.step_ms or usual.step_ms * slowness
    window_ms = max(2 * step_ms, usual.window_ms * slowness)
    return LogMel(low_hz=usual.low_hz / slowness, high_hz=high_hz, step_ms=step_ms, window_ms=window_ms)


def common_sensor(recordings: Iterable[Events]) -> Shape:
    """Return the least sensor that holds all the recordings."""
    extents = set()
    stated = set()
    for events in recordings:
        extents.add(events.extent)
        if events.sensor:
            stated.add(events.sensor)
    if len(stated) > 1 or len({len(extent) for extent in extents}) > 1:
        sensors = sorted(stated if len(stated) > 1 else extents, key=len)
        first, last = describe_sensor(sensors[0]), describe_sensor(sensors[-1])
        raise InputError(f"The recordings must be from one kind of sensor, but are from {first} and {last}.")
    if stated:
        return stated.pop()
    sides = tuple(max(lengths) for lengths in zip(*extents, strict=True))
    return sides if len(sides) == 1 else (2, *sides[1:])


def event_bins_for(examples: Sequence[Events], sensor: Shape, front_end: FrontEnd) -> EventBins:
    """Return an encoder for recordings like `examples`."""
    front_end.allow_only(["step_ms", "size"], EventBins.takes)
    examples = [events for events in examples if len(events.times)]
    if not examples:
        raise InputError("The training recordings hold no events.")
    if front_end.step_ms:
        step_us = round(1000 * front_end.step_ms)
    else:
        duration = float(np.median([np.ptp(events.times) for events in examples]))
        step_us = _round_number(max(duration / _USUAL_STEPS, 1))
    if len(sensor) == 1:
        pool = math.ceil(sensor[0] / (front_end.size or _MOST_COCHLEA_CHANNELS))
    else:
        pool = math.ceil(max(sensor[1:]) / (front_end.size or _LONGEST_CAMERA_SIDE))

    unclipped = EventBins(sensor=sensor, step_us=step_us, pool=pool)
    counts = np.concatenate([unclipped.encode(events).data for events in examples])
    most = min(2 * np.percentile(counts, _BUSY_PERCENTILE), counts.max(), MAX_COUNT)
    return replace(unclipped, most=int(most))


def _round_number(value: float) -> int:
    """Return the nearest of 1, 2, 5, 10, 20, 50 and so on."""
    decade: int = 10 ** math.floor(math.log10(value))
    return min((decade * digit for digit in (1, 2, 5, 10)), key=lambda number: abs(math.log(number / value)))


def signal_encoder_for(train: Split, front_end: FrontEnd) -> Signal | Delta:
    """Return an encoder for the training split of some arrays of signals."""
    front_end.allow_only(["delta"], "arrays, where each row is one step")
    steps = _some_steps(train)
    if front_end.delta:
        # Most steps then rise or fall by a level or so. Where a signal is mostly flat, its size sets the threshold.
        typical_change = np.median(np.abs(np.diff(steps, axis=0, prepend=steps[:1])), axis=0)
        thresholds = np.maximum(typical_change, steps.std(axis=0) / _DELTAS_PER_DEVIATION)
        return Delta(thresholds=tuple(np.where(thresholds > 0, thresholds, 1).tolist()))

    shape = train.x.shape[2:]
    least = min(float(min(sample.min() for sample in train.x)), 0)
    greatest = max(float(max(sample.max() for sample in train.x)), 0)
    if is_whole(steps) and greatest - least <= _BYTE_RANGE:
        return Signal(step_shape=shape, low=least, high=greatest)
    if _is_sparse(steps):  # its deviation says little of the size of its peaks
        reach = _MOST_DEVIATIONS * np.sqrt((steps**2).sum(axis=0) / np.maximum((steps != 0).sum(axis=0), 1))
    else:
        reach = _MOST_DEVIATIONS * steps.std(axis=0)
    means = steps.mean(axis=0)
    lows = np.maximum(steps.min(axis=0), means - reach)
    highs = np.minimum(steps.max(axis=0), means + reach)
    low = min(float(lows.min()), 0)
    high = max(float(highs.max()), 0)

    varies = highs > lows
    narrowest = (highs - lows)[varies].min(initial=np.inf)
    if high - low <= _MOST_RANGE_RATIO * narrowest or len(means) > _MOST_SCALED_CHANNELS:
        return Signal(step_shape=shape, low=low, high=high)
    # A port has one range for all its channels. In 8 bits, the narrow ones would be lost.
    units = np.where(varies, steps.std(axis=0), 1)
    return Signal(
        step_shape=shape,
        low=float(((lows - means) / units).min()),
        high=float(((highs - means) / units).max()),
        centres=tuple(means.tolist()),
        units=tuple(units.tolist()),
    )


def sequence_port(train: Split, low: float, high: float) -> Input:
    """Return a port that takes values from `low` to `high`, and standardises the samples of `train`."""
    steps = _some_steps(train)
    spread = steps.std()
    if spread == 0:
        raise InputError("Every training sample is the same constant, so there is nothing to learn.")
    are_counts = is_whole(steps) and high - low <= _BYTE_RANGE
    shape = train.x.shape[2:]
    if are_counts and (low, high) == (0, 1):
        return Input(shape)
    offset = 0.0 if _is_sparse(steps) else steps.mean()  # an offset would turn the zeros into work for a chip
    offset = np.rint(offset) if are_counts else offset
    return Input(shape, kind="values", low=low, high=high, offset=offset, scale=1 / spread, counts=are_counts)


def _is_sparse(steps: Array) -> bool:
    return bool(2 * np.count_nonzero(steps) < steps.size)


def _some_steps(split: Split) -> Array:
    """Return the steps of evenly spaced samples, without their padding, as floats of (steps, channels)."""
    n_samples, n_steps, *shape = split.x.shape
    lengths = np.full(n_samples, n_steps) if split.lengths is None else split.lengths
    n_channels = math.prod(shape)
    stride = math.ceil(lengths.sum() * n_channels / _VALUES_FOR_STATISTICS)
    lengths = np.minimum(lengths, math.ceil(_VALUES_FOR_STATISTICS / n_channels))
    samples = [split.x[index][: lengths[index]] for index in range(0, n_samples, stride)]
    return np.concatenate(samples, dtype=float).reshape(-1, n_channels)
