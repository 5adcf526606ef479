"""The parts of a rig: a clock, a stimulator and a source of spikes. Any stimulator pairs with any source.

A stimulator sends *trains* of pulses. With each it raises the *sync line*, a cable to the recorder, by which the rig
aligns the recorder's clock with its own. All times are in seconds, unless a name says otherwise.

A stimulator gives pulses only while it is *armed*. To *journal* a train is to log it before it is sent. A train that
would be too late is *withheld*: it is not sent, and its entry in the journal is retracted.
"""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, Self, TypeAlias, final

import numpy as np

from spikerig.support.arrays import Array
from spikerig.support.errors import InputError, TargetError
from spikerig.targets.mea.dose import Dose, Lateness, rested_at
from spikerig.targets.mea.pulses import Capabilities, Train
from spikerig.targets.mea.safety import LateError, Profile, UnsafeError, approve

# Called with each train's time and the train, before the train is sent. If it raises, nothing is sent.
Journal: TypeAlias = Callable[[float, Train], None]
# Called with the time of the train that was just journalled, if that train is withheld after all.
Retraction: TypeAlias = Callable[[float], None]
# Called with the time at which the device was stopped, if a journalled train still had pulses to give.
Interruption: TypeAlias = Callable[[float], None]

SYNC_US = 1000  # the length of a sync pulse
_SPIN_S = 0.002  # a sleep can overrun by about this much, so a wait ends with busy-waiting
_ROUNDING_S = 1e-9  # so that floating point does not refuse pulses that are exactly at the limit on rate


class Clock:
    """The rig's time: real seconds since it was opened."""

    is_simulated = False

    def __init__(self) -> None:
        self._start = time.perf_counter()

    def now(self) -> float:
        """Return the time in seconds."""
        return time.perf_counter() - self._start

    def wait_until(self, when: float) -> None:
        """Return at `when`, or at once if that is past."""
        while True:
            seconds_left = when - self.now()
            if not seconds_left > 0:
                return
            if seconds_left > _SPIN_S:
                time.sleep(seconds_left - _SPIN_S)


class SimulatedClock(Clock):
    """Simulated time: it stands still, except that `wait_until` jumps ahead without waiting."""

    is_simulated = True

    def __init__(self) -> None:
        self._now = 0.0

    def now(self) -> float:
        return self._now

    def wait_until(self, when: float) -> None:
        self._now = max(self._now, when)


class Stimulator(ABC):
    """The safety layer around a device. A driver fills in the private methods, and must add no public one.

    So each train is checked, rounded and journalled before a driver sees it. One train plays at a time, or
    one on each channel if the device can overlap them. After any failure the device is told to stop, and is disarmed:
    a train is never sent twice. Reaching a limit on dose, blind time or lateness is such a failure, and arming again
    does not clear what has been counted. The dose is an electrode's count of pulses, and blind time is the time in
    which their artefacts hide spikes.

    Args:
        capabilities: What the device can deliver.
        profile: The rig's wiring and limits.
        clock: The rig's clock.
    """

    def __init_subclass__(cls) -> None:
        if public := [name for name in vars(cls) if not name.startswith("_")]:
            raise TypeError(f"{cls.__name__}.{public[0]} would be a way around the safety layer: make it private.")

    def __init__(self, capabilities: Capabilities, profile: Profile, clock: Clock) -> None:
        if absent := profile.wiring.keys() - set(capabilities.channels):
            raise InputError(f"This stimulator's channels are {list(capabilities.channels)}, without {min(absent)}.")
        self._capabilities = capabilities
        self._profile = profile
        self._clock = clock
        self._journal: Journal | None = None  # None means disarmed
        self._retract: Retraction | None = None
        self._note_interruption: Interruption | None = None
        self._last_onset = -math.inf  # of any pulse that has been sent
        self._dose = Dose(profile)
        self._lateness = Lateness(profile.limits.lateness_s)
        self._deadline = math.inf  # the latest time at which the train that is being sent may begin
        self._idle_at = -math.inf  # when every train and sync pulse is sure to be over
        self._sync_ends_at = -math.inf
        self._rested_at = dict.fromkeys(profile.wiring, -math.inf)  # when each channel may give its next pulse
        self._closed = False

    @property
    def clock(self) -> Clock:
        """The clock that all of its times are on."""
        return self._clock

    @property
    def capabilities(self) -> Capabilities:
        """What the device can deliver."""
        return self._capabilities

    @property
    def profile(self) -> Profile:
        """The wiring and the limits."""
        return self._profile

    @property
    def is_armed(self) -> bool:
        """Whether it may stimulate."""
        return self._journal is not None

    @final
    def excess(self) -> dict[int, float]:
        """Return the number of each channel's pulses that still count against the limit on dose."""
        return self._dose.excess(self._clock.now())

    @final
    def add_earlier_excess(self, excess: Mapping[int, float], seconds_ago: float) -> None:
        """Count the `excess` of an earlier connection to this device. That can only make the limit stricter."""
        if not all(0 <= pulses < math.inf for pulses in excess.values()):
            raise InputError("An excess is a number of pulses, from 0 up.")
        self._dose.add_excess(excess, self._clock.now() - seconds_ago)

    @final
    def approve(self, train: Train) -> Train:
        """Return `train` rounded to the device's resolution, or raise an `UnsafeError`. Nothing is sent."""
        rounded = approve(train, self._profile, self._capabilities)
        self._check(rounded)
        return rounded

    @final
    def arm(self, journal: Journal, retract: Retraction | None = None, interrupted: Interruption | None = None) -> None:
        """Allow stimulation, until `stop`.

        Args:
            journal: Is told of each train before it is sent.
            retract: Is told if that train is then withheld.
            interrupted: Is told if `stop` cuts a train short.
        """
        with self._stopping_on_failure():
            self._arm()
        self._journal = journal
        self._retract = retract
        self._note_interruption = interrupted

    @final
    def ready_at(self, channels: Iterable[int] = ()) -> float:
        """Return the time from which a train may start on `channels`. Without any, return when the device is idle."""
        rests = [self._rested_at.get(channel, -math.inf) for channel in channels]
        if rests and self._capabilities.can_overlap:
            return max([self._sync_ends_at, *rests])
        return max([self._idle_at, *rests])

    @final
    def fire(self, train: Train, due: float | None = None) -> tuple[float, Train]:
        """Start a train, which also raises the sync line. Return its time, and the train as it was rounded.

        Args:
            train: What to send.
            due: When it should have begun. The default is now.

        Raises:
            LateError: It is later than the limit allows, and was withheld. The stimulator is still armed.
            LimitError: It would exceed a limit over time. The stimulator is now disarmed.
            UnsafeError: It breaks another rule, or the stimulator is not armed.
        """
        if self._journal is None:
            raise UnsafeError("The stimulator is not armed.")
        due = self._clock.now() if due is None else min(self._clock.now(), due)
        train = self.approve(train)
        self._clock.wait_until(self._sync_ends_at)  # wait, not refuse: the caller cannot foresee a brief sync pulse
        self._check_ready(train)
        with self._stopping_on_failure():
            self._lateness.check(due, self._clock.now())
            self._load(train)
            start = self._clock.now()
            self._dose.check(train, start)
            self._journal(start, train)
            self._start_in_time(train, start, due)
        return start, train

    def _check_ready(self, train: Train) -> None:
        now = self._clock.now()
        early_s = self.ready_at(train.channels) - now
        if early_s <= _ROUNDING_S:
            return
        if any(self._rested_at[channel] - now > _ROUNDING_S for channel in train.channels):
            max_hz = self._profile.limits.rate_hz
            cause = f"A channel plays one train at a time, and its pulses keep to {max_hz:g} Hz."
        else:
            cause = "This stimulator cannot overlap trains: wait for the last to end, or interleave single pulses."
        raise UnsafeError(f"This train comes {early_s * 1000:.4g} ms too soon after the last. {cause}")

    def _start_in_time(self, train: Train, start: float, due: float) -> None:
        """Start the train that was journalled at `start`, or take it back if it has become late meanwhile."""
        try:
            self._lateness.check(due, self._clock.now())
        except UnsafeError:
            self._take_back(start)
            raise
        self._deadline = due + self._profile.limits.lateness_s
        try:
            self._start(train)
        except LateError:
            self._take_back(start)
            raise
        finally:  # a train that was not acknowledged may still be playing
            self._count_as_sent(train, start)
        self._lateness.add_answer(due, self._clock.now())

    def _count_as_sent(self, train: Train, start: float) -> None:
        """Count a train against the limits.

        It began some time between `start` and `latest_start`. To be safe, the next train's wait counts from the latter.
        """
        latest_start = self._clock.now() + self._capabilities.guard_us / 1e6
        self._idle_at = max(self._idle_at, latest_start + train.duration_us / 1e6)
        self._last_onset = max(self._last_onset, train.onsets(start)[-1])
        for channel in train.channels:
            self._rested_at[channel] = rested_at(train, latest_start, self._profile)
        self._dose.add(train, start, lag=latest_start - start)

    def _take_back(self, start: float) -> None:
        if self._retract:
            self._retract(start)

    @final
    def sync(self) -> float:
        """Once the device is idle, raise the sync line without stimulating, and return when. It needs no arming."""
        self._clock.wait_until(self._idle_at)
        with self._stopping_on_failure():
            self._load(None)
            start = self._clock.now()
            self._start(None)
        self._idle_at = self._clock.now() + (SYNC_US + self._capabilities.guard_us) / 1e6
        self._sync_ends_at = self._idle_at
        return start

    @final
    def stop(self) -> None:
        """Disarm, and end any train that is playing."""
        self._journal = None
        if self._closed:
            return
        self._stop()
        now = self._clock.now()
        is_cut_short = now < self._last_onset
        self._last_onset = -math.inf
        if is_cut_short and self._note_interruption:
            self._note_interruption(now)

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
        try:
            self.close()
        except TargetError:
            if failure is None:  # otherwise the block's own failure came first, and is the one to report
                raise

    @contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        if self._closed:
            raise TargetError("The stimulator is closed.")
        try:
            yield
        except LateError:  # nothing was sent, and nothing is broken
            raise
        except BaseException:
            with suppress(TargetError):
                self.stop()
            raise

    # The rest is what a driver fills in.

    def _check(self, train: Train) -> None:  # noqa: B027
        """Raise an `UnsafeError` if this device would deliver wrongly a train that keeps every other rule."""

    def _arm(self) -> None:  # noqa: B027
        """Arm the device too, if it has such a state."""

    def _load(self, train: Train | None) -> None:  # noqa: B027
        """Make the idle device ready for an approved train, or for a sync pulse alone. Deliver nothing yet."""

    @abstractmethod
    def _start(self, train: Train | None) -> None:
        """Start what was loaded, as promptly as can be, and return once it is known to have begun.

        A lost or wrong answer is a `TargetError`. A device that can tell that `_deadline` has passed withholds
        the train, which is a `LateError`.
        """

    @abstractmethod
    def _stop(self) -> None:
        """End any train."""

    def _close(self) -> None:  # noqa: B027
        """Release the port. It may be called twice."""


class Events(NamedTuple):
    """What a recorder heard.

    Attributes:
        times: The time of each spike.
        electrodes: The index of each spike's electrode.
        syncs: The times of the sync line's rising edges.
    """

    times: Array
    electrodes: Array
    syncs: Sequence[float] = ()


NO_EVENTS = Events(np.empty(0), np.empty(0, np.int64))


class SpikeSource(ABC):
    """A recorder. Its times are on its own clock, which the rig aligns by the stimulator's sync pulses.

    Attributes:
        electrodes: The names of the electrodes that it records.
        shares_clock: Whether its times are the rig's own, so that it needs no sync pulses.
        end: The rig's time at which it runs out, if it plays a recording.
    """

    electrodes: tuple[str, ...]
    shares_clock = False
    end = math.inf

    @abstractmethod
    def read(self) -> Events:
        """Return, without waiting, what has come since the last call. A lost recorder is a `TargetError`."""

    def close(self) -> None:  # noqa: B027
        """Release the recorder."""
