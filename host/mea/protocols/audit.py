"""Replaying a protocol's log. The log holds no code, so what can be done again depends on what the caller has.

From the log alone, each train is checked against the rig's limits again, and the trains, spikes and marks are counted.
Given the function of a closed loop too, each tick's logged spikes go to it, and its answers are compared with the log.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from spikerig.host.mea.protocols.functions import LoopFunction
from spikerig.host.mea.protocols.requests import as_trains, describe_trains
from spikerig.host.mea.protocols.windows import Tick
from spikerig.support.errors import InputError
from spikerig.targets.mea.devices import Events
from spikerig.targets.mea.dose import Dose, rested_at
from spikerig.targets.mea.log import Record
from spikerig.targets.mea.pulses import Pulse, Train
from spikerig.targets.mea.rigfile import logged_profile
from spikerig.targets.mea.safety import Profile, UnsafeError, check

_ROUNDING_S = 1e-6  # so that floating point does not fault trains that are exactly at the limit on rate
_COUNTED = ("trains", "spikes", "marks")


class FunctionError(Exception):
    """The function that was given for a replay raised the error that is this one's cause. The log is not at fault."""


def audit(header: Record, records: Iterator[Record], function: LoopFunction | None) -> dict[str, Any]:
    """Replay the log of a protocol, and return a summary whose "difference" is the first that was found, or None."""
    limits = _Limits(logged_profile(header["rig"]))
    loops = _Loops(function, len(header["electrodes"]))
    counts = Counter[str]()
    end = None
    for record in records:
        match record["kind"]:
            case "train":
                counts["trains"] += 1
                limits.add(record)
            case "spikes":
                counts["spikes"] += len(record["times"])
            case "mark":
                counts["marks"] += 1
            case "loop_start" | "call" | "loop_end":
                loops.add(record)
            case "end":
                end = record
    if function and not loops.n_loops:
        raise InputError("This log has no loop that ran a function.")

    is_bare = header["protocol"].get("is_bare", False)  # nothing ends such a log
    miscount = _miscount(counts, end) if end and not is_bare else None
    difference = limits.breach or loops.difference or miscount
    has_evidence = loops.n_compared > 0 if function else counts["trains"] > 0 or end is not None
    return {
        "matches": difference is None if difference or has_evidence else None,
        "complete": None if is_bare else end is not None,
        "protocol": header["protocol"]["name"],
        **{name: counts[name] for name in _COUNTED},
        "loops": loops.n_loops,
        "answers_compared": loops.n_compared,
        "difference": difference,
    }


def _miscount(counts: Counter[str], end: Record) -> str | None:
    for name in _COUNTED:
        if counts[name] != end[name]:
            return f"The log holds {counts[name]:,} {name}, but the run ended with {end[name]:,}."
    return None


class _Limits:
    """Checks logged trains against the limits of the rig that `profile` describes. `breach` is the first failure."""

    def __init__(self, profile: Profile) -> None:
        self.breach: str | None = None
        self._profile = profile
        self._dose = Dose(profile)
        self._rested_at = dict.fromkeys(profile.wiring, -math.inf)

    def add(self, record: Record) -> None:
        if self.breach:
            return
        start = record["time"]
        train = Train(tuple(record["channels"]), Pulse(**record["pulse"]), record["count"], record["period_us"])
        try:
            check(train, self._profile)
            if any(start < self._rested_at[channel] - _ROUNDING_S for channel in train.channels):
                raise UnsafeError("It comes too soon after the last on its channel.")
            self._dose.check(train, start)
        except UnsafeError as error:
            self.breach = f"The train at {start:.3f} s breaks a limit of the log's rig. {error}"
            return
        self._dose.add(train, start, lag=0)
        for channel in train.channels:
            self._rested_at[channel] = rested_at(train, start, self._profile)


class _Loops:
    """Gives the ticks of a log's loops to `function`, if there is one, until its answer differs from the log's.

    The log leaves out a tick that had neither spikes nor trains, so those are filled in.
    """

    def __init__(self, function: LoopFunction | None, n_electrodes: int) -> None:
        self.n_loops = 0
        self.n_compared = 0  # ticks in which the log or the function has a train
        self.difference: str | None = None
        self._function = function
        self._n_electrodes = n_electrodes
        self._loop: Record = {}
        self._n_ticks = 0

    def add(self, record: Record) -> None:
        match record["kind"]:
            case "loop_start":
                self.n_loops += 1
                self._loop = record
                self._n_ticks = 0
            case "call":
                self._silent_until(record["tick"])
                self._call(record["times"], record["electrodes"], record["stimuli"])
            case "loop_end":
                self._silent_until(record["ticks"])

    def _silent_until(self, index: int) -> None:
        if index < self._n_ticks:
            raise ValueError("its ticks are out of order")
        while self._function and not self.difference and self._n_ticks < index:
            self._call([], [], [])
        self._n_ticks = index

    def _call(self, times: list[float], electrodes: list[int], logged: list[Record]) -> None:
        index = self._n_ticks
        self._n_ticks += 1
        if not self._function or self.difference:
            return
        spikes = Events(np.array(times, float), np.array(electrodes, np.int64))
        tick = Tick.of(self._loop, index, spikes, self._n_electrodes)
        try:
            answer = self._function(tick)
        except Exception as error:
            raise FunctionError(f"The function failed at tick {index:,} of loop {self.n_loops}.") from error
        asked = describe_trains(as_trains(answer))
        if asked or logged:
            self.n_compared += 1
        if asked != logged:
            self.difference = (
                f"Tick {index:,} of loop {self.n_loops} is the first to differ: "
                f"the log has {logged or 'no train'}, and the function returns {asked or 'none'}."
            )
