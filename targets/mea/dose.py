"""The limits over time: the dose, the share of time that the recorder is blind, and lateness.

`safety` checks one *train*, a series of equal pulses, by itself. These limits count the earlier trains too. The *dose*
is the number of pulses that an electrode has had. The recorder is *blind* while it is *blanked*: around each pulse,
whatever it hears is taken for an artefact. See `docs/mea-rigs.md`.
"""

from __future__ import annotations

import bisect
import copy
import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from spikerig.targets.mea.pulses import Train
from spikerig.targets.mea.safety import LateError, LimitError, Profile

EARLY_S = 0.001  # blanking starts this long before a pulse, to allow for error between the two devices' clocks
WINDOW_S = 5.0  # blind time and late time are added up over any window of this length
MAX_BEHIND_S = 2.0  # the most of that window which may be spent late

_ANSWERS_KEPT = 10  # an answer is the stimulator's confirmation that a train has started
_MAX_SLOW_ANSWERS = 2  # among those that are kept
_SLACK = 1e-6  # so that floating point does not refuse a protocol that is exactly at a limit


class Span(NamedTuple):
    """A stretch of time, in seconds."""

    start: float
    stop: float


def blanked(train: Train, start: float, blank_s: float) -> list[Span]:
    """Return the blanked span of each pulse, for a `train` that begins at `start`.

    A span begins just before its pulse, and lasts until `blank_s` seconds after the pulse's end.
    """
    length = train.pulse.duration_us / 1e6 + blank_s
    return [Span(onset - EARLY_S, onset + length) for onset in train.onsets(start)]


def rested_at(train: Train, start: float, profile: Profile) -> float:
    """Return when the channels of a `train` that begins at `start` may give their next pulse."""
    end = start + train.duration_us / 1e6
    return max(end, train.onsets(start)[-1] + 1 / profile.limits.rate_hz)


class _RecentCoverage:
    """Adds up how much of the last `WINDOW_S` seconds some spans cover. Time that two of them cover counts once."""

    def __init__(self) -> None:
        self._spans: deque[Span] = deque()
        self._total = 0.0  # the length of the spans that are kept
        self._end = -math.inf

    def add(self, span: Span) -> float:
        """Add the latest span, and return the time that is covered in the window that ends with it."""
        start = max(span.start, self._end, span.stop - WINDOW_S)  # keep only what is new, and within the window
        self._end = max(self._end, span.stop)
        self._spans.append(Span(start, self._end))
        self._total += self._end - start
        window_start = self._end - WINDOW_S
        while self._spans[0].stop < window_start:
            oldest = self._spans.popleft()
            self._total -= oldest.stop - oldest.start
        before_window = max(window_start - self._spans[0].start, 0)  # the oldest span may stick out
        return self._total - before_window

    def copy(self) -> _RecentCoverage:
        duplicate = copy.copy(self)
        duplicate._spans = self._spans.copy()
        return duplicate


class Dose:
    """What the tissue has been given, on the rig that `profile` describes.

    In any window of T seconds an electrode may get `dose_pulses` + T * `sustained_hz` pulses. This is a leaky
    bucket for each channel: each pulse adds one to the channel's *excess*, which drains at `sustained_hz` and may not
    exceed `dose_pulses`.
    """

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._drained_at = dict.fromkeys(profile.wiring, -math.inf)  # when each channel's excess will be zero
        self._blind = _RecentCoverage()
        # `_blind` takes its spans in order of time. So a span waits here while an overlapping train could precede it.
        self._coming_spans: list[Span] = []

    def check(self, train: Train, start: float) -> None:
        """Raise a `LimitError` if `train`, begun at the time `start`, would exceed a limit at any of its pulses."""
        limits = self._profile.limits
        last_onset = train.onsets(start)[-1]
        for channel in train.channels:
            # A train's pulses are evenly spaced, so the excess peaks at its first or its last.
            excess_at_first = max(self._drained_at[channel] - start, 0) * limits.sustained_hz + 1
            excess_at_last = (self._drained_after(train, start, channel) - last_onset) * limits.sustained_hz
            if max(excess_at_first, excess_at_last) > limits.dose_pulses + _SLACK:
                raise LimitError(
                    f"Electrode {self._profile.wiring[channel]} would pass the limit on its dose, which is "
                    f"{limits.dose_pulses:,} pulses and {limits.sustained_hz:g} more for each second",
                    "dose",
                )
        self._count_spans_before(start)
        blind = self._blind.copy()  # since the train may yet be refused
        max_blind_s = WINDOW_S * limits.blind_percent / 100
        for span in sorted(self._coming_spans + blanked(train, start, self._profile.blank_s)):
            if blind.add(span) > max_blind_s + _SLACK:
                raise LimitError(
                    f"Blanking would leave the recorder blind for over {limits.blind_percent:g} % of {WINDOW_S:g} s",
                    "blind",
                )

    def add(self, train: Train, start: float, lag: float) -> None:
        """Count a `train` that began at `start`, or up to `lag` seconds later."""
        for channel in train.channels:
            self._drained_at[channel] = self._drained_after(train, start, channel)
        self._coming_spans = sorted(self._coming_spans + blanked(train, start, self._profile.blank_s + lag))

    def excess(self, time: float) -> dict[int, float]:
        """Return each channel's excess at `time`, in pulses."""
        sustained_hz = self._profile.limits.sustained_hz
        return {channel: max(drained_at - time, 0) * sustained_hz for channel, drained_at in self._drained_at.items()}

    def add_excess(self, excess: Mapping[int, float], time: float) -> None:
        """Count the `excess` that some channels had at `time`, from pulses that were given before these."""
        for channel in excess.keys() & self._drained_at.keys():
            drain_s = excess[channel] / self._profile.limits.sustained_hz
            self._drained_at[channel] = max(self._drained_at[channel], time) + drain_s

    def _count_spans_before(self, start: float) -> None:
        """Count the spans that come before those of any train from the time `start` on."""
        n_begun = bisect.bisect(self._coming_spans, start - EARLY_S, key=lambda span: span.start)
        for span in self._coming_spans[:n_begun]:
            self._blind.add(span)
        del self._coming_spans[:n_begun]

    def _drained_after(self, train: Train, start: float, channel: int) -> float:
        """Return when the channel's excess would be back at zero, were it given `train` at `start`."""
        drain_s = 1 / self._profile.limits.sustained_hz  # for one pulse
        # Either the excess drains without a break from now on, or it reaches zero between pulses.
        without_break = max(self._drained_at[channel], start) + train.count * drain_s
        last_onset = start + (train.count - 1) * train.period_us / 1e6
        return max(without_break, last_onset + drain_s)


class Lateness:
    """Tells a hiccup, which costs a few pulses, from a rig that cannot keep up. `limit_s` is what counts as late."""

    def __init__(self, limit_s: float) -> None:
        self._limit_s = limit_s
        self._behind = _RecentCoverage()
        self._were_slow: deque[bool] = deque(maxlen=_ANSWERS_KEPT)

    def is_late(self, due: float, now: float) -> bool:
        """Tell whether `now` is too long after `due`."""
        return now - due > self._limit_s

    def check(self, due: float, now: float) -> None:
        """Raise a `LateError` if it is too late to send a pulse that was `due`."""
        if self.is_late(due, now):
            self.add_behind(Span(due + self._limit_s, now))
            raise LateError(
                f"A pulse was withheld, since it would have been {(now - due) * 1000:.0f} ms late. "
                f"The limit is {self._limit_s * 1000:g} ms, and is 'lateness' under [limits]."
            )

    def add_behind(self, span: Span) -> None:
        """Count time that was spent late, and raise a `LimitError` if there is too much of it."""
        if self._behind.add(span) > MAX_BEHIND_S:
            raise self.cannot_keep_up(f"for more than {MAX_BEHIND_S:g} s of the last {WINDOW_S:g} s")

    def add_answer(self, due: float, now: float) -> None:
        """Note that the stimulator has `now` confirmed the start of a train that was `due`.

        A slow answer may mean that the pulse was late, so too many slow answers raise a `LimitError`.
        """
        is_slow = self.is_late(due, now)
        self._were_slow.append(is_slow)
        if is_slow and self._were_slow.count(True) > _MAX_SLOW_ANSWERS:
            raise self.cannot_keep_up(f"in confirming {_MAX_SLOW_ANSWERS + 1} of its last {_ANSWERS_KEPT} trains")

    def cannot_keep_up(self, when: str) -> LimitError:
        """Return the error for a rig that was too late. `when` ends its sentence, as in "for 3 s"."""
        return LimitError(f"The rig cannot keep up: it was over {self._limit_s * 1000:g} ms late {when}", "lateness")
