"""The parts of a rig: a clock, a stimulator and a source of spikes. Any stimulator pairs with any source."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, Self, TypeAlias, final

import numpy as np

from spikerig.models.arrays import Array
from spikerig.models.errors import InputError, TargetError
from spikerig.targets.mea.pulses import Capabilities, Train
from spikerig.targets.mea.safety import Profile, UnsafeError, approve

# Is told of each train and of its time, before the train is sent. If it raises, nothing is sent.
Journal: TypeAlias = Callable[[float, Train], None]

SYNC_US = 1000  # the length of a sync pulse
_SPIN_S = 0.002  # a sleep can overrun by about this much, so the end of a wait is spent awake


class Clock:
    """The rig's time: real seconds since it was opened."""

    is_simulated = False

    def __init__(self) -> None:
        self._start = time.perf_counter()

    def now(self) -> float:
        """Return the time."""
        return time.perf_counter() - self._start

    def wait_until(self, when: float) -> None:
        """Return at `when`, or at once if that is past."""
        while (left := when - self.now()) > 0:
            if left > _SPIN_S:
                time.sleep(left - _SPIN_S)


class SimulatedClock(Clock):
    """Time that passes only by being waited for, and then at once."""

    is_simulated = True

    def __init__(self) -> None:
        self._now = 0.0

    def now(self) -> float:
        return self._now

    def wait_until(self, when: float) -> None:
        self._now = max(self._now, when)


class Stimulator(ABC):
    """The safety layer around a device. A driver fills in the private methods, and may have no public one.

    So each train is checked, rounded and journalled before a driver sees it. One train plays at a time. After
    any failure the device is told to stop, and is disarmed: a train is never sent twice.
    """

    def __init_subclass__(cls) -> None:
        if public := [name for name in vars(cls) if not name.startswith("_")]:
            raise TypeError(f"{cls.__name__}.{public[0]} would be a way around the safety layer: make it private.")

    def __init__(self, capabilities: Capabilities, profile: Profile, clock: Clock) -> None:
        if absent := profile.wiring.keys() - set(capabilities.channels):
            raise InputError(f"This stimulator's channels are {list(capabilities.channels)}, without {min(absent)}.")
        self._capabilities, self._profile, self._clock = capabilities, profile, clock
        self._journal: Journal | None = None
        self._idle_at, self._rested_at = -math.inf, dict.fromkeys(profile.wiring, -math.inf)
        self._closed = False

    @property
    def capabilities(self) -> Capabilities:
        """What the device can deliver."""
        return self._capabilities

    @property
    def profile(self) -> Profile:
        """The wiring and the limits."""
        return self._profile

    @final
    def arm(self, journal: Journal) -> None:
        """Allow stimulation, until `stop`."""
        with self._stopping_on_failure():
            self._arm()
        self._journal = journal

    @final
    def ready_at(self, channels: Iterable[int] = ()) -> float:
        """Return the time from which the device is idle, and a pulse on `channels` keeps to the limit on rate."""
        return max([self._idle_at, *(self._rested_at.get(channel, -math.inf) for channel in channels)])

    @final
    def fire(self, train: Train) -> tuple[float, Train]:
        """Start a train, which also raises the sync line. Return its time, and the train as it was rounded."""
        if self._journal is None:
            raise UnsafeError("The stimulator is not armed.")
        train = approve(train, self._profile, self._capabilities)
        if (early := self.ready_at(train.channels) - self._clock.now()) > 0:
            raise UnsafeError(f"This train comes {early * 1000:.3g} ms too soon after the last.")
        with self._stopping_on_failure():
            self._load(train)
            self._journal(start := self._clock.now(), train)
            try:
                self._start(train)
            finally:  # a train that was not acknowledged may still be playing
                latest = self._clock.now() + self._capabilities.guard_us / 1e6
                rested = train.onsets(latest)[-1] + 1 / self._profile.limits.rate_hz
                self._idle_at = latest + train.duration_us / 1e6
                self._rested_at |= dict.fromkeys(train.channels, rested)
        return start, train

    @final
    def sync(self) -> float:
        """Once the device is idle, raise the sync line without stimulating, and return when. It needs no arming."""
        self._clock.wait_until(self._idle_at)
        with self._stopping_on_failure():
            self._load(None)
            start = self._clock.now()
            self._start(None)
        self._idle_at = self._clock.now() + (SYNC_US + self._capabilities.guard_us) / 1e6
        return start

    @final
    def stop(self) -> None:
        """Disarm, and end any train that is playing."""
        self._journal = None
        if not self._closed:
            self._stop()

    @final
    def close(self) -> None:
        """Stop, and release the device."""
        try:
            self.stop()
        finally:
            self._closed = True
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with suppress(*[TargetError] * (failure is not None)):  # the first failure is the one to report
            self.close()

    @contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        if self._closed:
            raise TargetError("The stimulator is closed.")
        try:
            yield
        except BaseException:
            with suppress(TargetError):
                self.stop()
            raise

    def _arm(self) -> None:  # noqa: B027
        """Arm the device too, if it has such a state."""

    def _load(self, train: Train | None) -> None:  # noqa: B027
        """Make the idle device ready for an approved train, or for a sync pulse alone. Deliver nothing yet."""

    @abstractmethod
    def _start(self, train: Train | None) -> None:
        """Start what was loaded, as promptly as can be. A lost or wrong answer is a `TargetError`."""

    @abstractmethod
    def _stop(self) -> None:
        """End any train."""

    def _close(self) -> None:  # noqa: B027
        """Release the port. It may be called twice."""


class Events(NamedTuple):
    """Spikes, as times and indices of electrodes, and the times of the sync line's rising edges, in seconds."""

    times: Array
    electrodes: Array
    syncs: Sequence[float] = ()


NO_EVENTS = Events(np.empty(0), np.empty(0, np.int64))


class SpikeSource(ABC):
    """A recorder. Its times are on its own clock, which the rig aligns by the stimulator's sync pulses.

    A source that `shares_clock` gives the rig's own time, and needs none. A recording has an `end`.
    """

    electrodes: tuple[str, ...]
    shares_clock = False
    end = math.inf

    @abstractmethod
    def read(self) -> Events:
        """Return, without waiting, what has come since the last call. A lost recorder is a `TargetError`."""

    def close(self) -> None:  # noqa: B027
        """Release the recorder."""
