"""The encoder for event sensors: cameras, whose events have a pixel and a polarity, and cochleas, with a channel."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from spikerig.models.encoders.base import MAX_TAIL_STEPS, TAIL_STEPS, Encoder, check_steps
from spikerig.support.arrays import Array, Shape, as_count, as_shape
from spikerig.support.errors import InputError

MAX_SIDE = 2**16  # pixels or channels
MAX_COUNT = 255
_CAMERA_AXES = 3
_MOST_STRAYS = 0.01  # the share of events that may lie beyond the sensor


class Events(NamedTuple):
    """One recording. Its events may be in any order.

    Attributes:
        times: When each event happened, in whole microseconds.
        address: Where each happened: arrays of the polarity, the row and the column, or one array of channels.
        sensor: The length of each of those axes, if the file states them.
    """

    times: Array
    address: tuple[Array, ...]
    sensor: Shape | None = None

    @property
    def extent(self) -> Shape:
        """The sensor's shape or, if that is not stated, the least shape that holds every event."""
        return self.sensor or tuple(int(axis.max(initial=0)) + 1 for axis in self.address)


@dataclass(frozen=True, kw_only=True)
class EventBins(Encoder):
    """Counts events in bins of time and space.

    Attributes:
        sensor: A camera's (polarities, height, width), or a cochlea's (channels,).
        step_us: The length of a bin in microseconds.
        pool: The side of the square of pixels, or the number of channels, that share a bin.
        most: The greatest count. More events, as from a hot pixel, count as this many.
        tail_steps: The number of empty steps that follow the recording.
    """

    takes = "event recordings"

    sensor: Shape
    step_us: int
    pool: int = 1
    most: int = MAX_COUNT
    tail_steps: int = TAIL_STEPS

    def __post_init__(self) -> None:
        self._set(
            sensor=as_shape(self.sensor),
            step_us=as_count(self.step_us, "An event encoder's step in microseconds", 1),
            pool=as_count(self.pool, "An event encoder's pool", 1, MAX_SIDE),
            most=as_count(self.most, "An event encoder's greatest count", 1, MAX_COUNT),
            tail_steps=as_count(self.tail_steps, "An event encoder's tail_steps", 0, MAX_TAIL_STEPS),
        )
        if len(self.sensor) not in (1, _CAMERA_AXES):
            raise InputError(f"A sensor is (polarities, height, width) or (channels,), not {self.sensor}.")

    @property
    def shape(self) -> Shape:
        return tuple(math.ceil(side / pool) for side, pool in zip(self.sensor, self._pools, strict=True))

    @property
    def value_range(self) -> tuple[float, float]:
        return 0, self.most

    @property
    def _pools(self) -> Shape:
        """The pooling along each axis of the sensor. Polarities stay apart."""
        return (1, self.pool, self.pool) if len(self.sensor) == _CAMERA_AXES else (self.pool,)

    def describe(self) -> str:
        pooled = f" // {self.pool}" if self.pool > 1 else ""
        place = f"polarity, y{pooled}, x{pooled}" if len(self.sensor) == _CAMERA_AXES else f"channel{pooled}"
        return (
            f"From the first event on, count the events of {describe_sensor(self.sensor)} "
            f"in steps of {self.step_us / 1000:g} ms, at [{place}]. "
            f"Clip each count at {self.most}, and append {self.tail_steps} steps of zeros."
        )

    def encode(self, events: Events) -> sparse.csr_array:
        """Return the counts as sparse bytes, with a row for each step and a column for each value of `shape`."""
        events = self._on_sensor(events)
        start = events.times.min() if len(events.times) else 0
        steps = (events.times - start) // self.step_us
        n_steps = int(steps.max(initial=0)) + 1
        check_steps(n_steps, self.step_us / 1000, "The recording")

        pooled = [axis.astype(np.int32) // pool for axis, pool in zip(events.address, self._pools, strict=True)]
        columns = np.ravel_multi_index(pooled, self.shape)
        places = (steps.astype(np.int32), columns.astype(np.int32))
        shape = (n_steps + self.tail_steps, math.prod(self.shape))
        counts = sparse.coo_array((np.ones(len(steps), np.int32), places), shape).tocsr()  # this adds up repeats
        clipped = counts.data.clip(max=self.most).astype(np.uint8)
        return sparse.csr_array((clipped, counts.indices.copy(), counts.indptr), shape)

    def _on_sensor(self, events: Events) -> Events:
        """Refuse events from another sensor, and drop a few strays beyond the edge.

        Many formats do not state their sensor, so `sensor` may be only the part of it that training happened to see.
        """
        if len(events.address) == len(self.sensor) and events.sensor in (None, self.sensor):
            is_inside = np.all([axis < side for axis, side in zip(events.address, self.sensor, strict=True)], axis=0)
            if is_inside.all():
                return events
            if is_inside.mean() >= 1 - _MOST_STRAYS:
                return Events(events.times[is_inside], tuple(axis[is_inside] for axis in events.address))
        raise InputError(
            f"The events are from {describe_sensor(events.extent)}, "
            f"but the network takes those of {describe_sensor(self.sensor)}."
        )


def describe_sensor(sensor: Shape) -> str:
    """Name a sensor by its size, as in "a 640x480 camera"."""
    if len(sensor) == _CAMERA_AXES:
        _, height, width = sensor
        return f"a {width}x{height} camera"
    return f"a sensor of {sensor[0]} channels"
