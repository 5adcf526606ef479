"""The bench, on which a protocol plays, waits, reads and marks, or closes a loop around a function.

A *train* is a series of equal pulses. Every train goes through `Rig.play`, and so through the safety layer. Times are
seconds on the rig's clock. See `docs/mea-protocols.md`.
"""

from __future__ import annotations

import math
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from spikerig.host.mea.loop import Tally, check_timing, play_unless_late, run_ticks, stopping_on_failure
from spikerig.host.mea.protocols import functions
from spikerig.host.mea.protocols.doses import carrying_dose
from spikerig.host.mea.protocols.requests import as_plain, as_trains, describe_trains, make_mark, make_train
from spikerig.host.mea.protocols.windows import History, Tick, Window
from spikerig.host.mea.session import Session
from spikerig.support.errors import InputError, TargetError
from spikerig.support.notices import notify
from spikerig.targets.mea.devices import Events
from spikerig.targets.mea.log import Log
from spikerig.targets.mea.pulses import Pulse, Train
from spikerig.targets.mea.rig import Rig
from spikerig.targets.mea.rigfile import RigFile, read_rig
from spikerig.targets.mea.safety import LimitError, UnsafeError


class Played(NamedTuple):
    """A `train` that was started at this `time`, as the stimulator rounded it."""

    time: float
    train: Train


class Bench:
    """An armed rig and its log, which `open_bench` gives.

    Attributes:
        channels: The stimulator's wired channels, in order.
        wiring: The name of the electrode on each of them.
        electrodes: The names of the recorded electrodes. A spike's electrode is an index into these.
        pulse: The rig file's pulse.
        can_overlap: Whether a train may start while another plays on other channels.
        played: Every train that has been started.
    """

    def __init__(self, rig: Rig, log: Log) -> None:
        self.channels = rig.channels
        self.wiring = rig.stimulator.profile.wiring
        self.electrodes = rig.source.electrodes
        self.pulse = rig.pulse
        self.can_overlap = rig.stimulator.capabilities.can_overlap
        self.played: list[Played] = []
        self._rig = rig
        self._log = log
        self._read_to = rig.clock.now()
        self._history = History(self._read_to, len(self.electrodes))
        self._thread: int | None = threading.get_ident()  # the only one that may use it, or None once it is closed

    @property
    def now(self) -> float:
        """The time on the rig's clock."""
        return self._rig.clock.now()

    def train(
        self, channels: int | Iterable[int], count: int = 1, hz: float | None = None, pulse: Pulse | None = None
    ) -> Train:
        """Return a train for `play`. Nothing is sent, but a train that is unsafe by itself is refused here already.

        Args:
            channels: One of the stimulator's channels, or several that give each pulse together.
            count: The number of pulses.
            hz: Their rate, if there are several.
            pulse: Their shape. The default is the rig file's.
        """
        train = make_train(channels, pulse or self.pulse, count, hz)
        self._rig.stimulator.approve(train)
        return train

    def play(self, train: Train, at: float | None = None) -> float:
        """Start `train` now, or wait and start it at the time `at`. Return its start, without waiting for its end.

        It waits out the rig's own sync pulses, and the last few milliseconds of another train.

        Raises:
            LateError: It would have been late, and was not sent. The rig is still armed.
            LimitError: It would pass a limit over time. The rig is disarmed.
            UnsafeError: It breaks another rule, or another train is in its way. Nothing was sent.
        """
        with self._using_rig():
            if not isinstance(train, Train):
                raise InputError(f"`play` takes a train, such as bench.train(0), not {train!r}.")
            rounded = self._rig.stimulator.approve(train)
            due = self.now if at is None else at
            self.wait_until(due)
            self._rig.wait_if_briefly_busy(train.channels)
            start = self._rig.play(train, due)
        self.played.append(Played(start, rounded))
        return start

    def wait(self, seconds: float) -> None:
        """Let `seconds` pass. Unlike `time.sleep`, this logs the spikes, watches the recorder, and simulates time."""
        if seconds < 0:
            raise InputError(f"A wait cannot be negative, as {seconds:g} s is.")
        self.wait_until(self.now + seconds)

    def wait_until(self, time: float) -> None:
        """Let time pass until `time`, as `wait` does. Return at once if that is past."""
        if not math.isfinite(time):
            raise InputError(f"A time must be finite, not {time}.")
        with self._using_rig():
            self._rig.wait_until(time)

    def read(self, start: float | None = None, stop: float | None = None) -> Window:
        """Return every spike from `start` until `stop`, and wait for `stop` if it is still to come.

        The recorder proves by a sync pulse that it has delivered them all. So this also waits for any train to end.

        Args:
            start: The default is the stop of the last read or loop, or else the opening of the bench.
            stop: The default is now.
        """
        start = self._read_to if start is None else start
        stop = self.now if stop is None else stop
        with self._using_rig():
            self._history.check(start, stop)
            if stop > self._rig.source.end:
                raise InputError(f"The rig's recording ends at {self._rig.source.end:.3f} s, before {stop:.3f} s.")
            self._hear_until(stop)
        self._read_to = stop
        self._history.move_on(start)
        return self._history.between(start, stop)

    def mark(self, label: str, /, **values: Any) -> None:
        """Note an event in the log now, with any numbers, strings or lists, as in `mark("block", arm="sham")`."""
        with self._using_rig():
            self._log.write("mark", **make_mark(self.now, label, values))

    def loop(self, function: functions.LoopFunction, seconds: float, tick: float = 0.01) -> Tally:
        """Call `function` with each `Tick` for `seconds`, and play what it returns: None, a train, or a list of them.

        A train is withheld and counted if it would be late, or if its channel or the stimulator is still busy. If the
        function raises, stalls, or returns anything else or an unsafe train, the rig is disarmed and this raises.

        Args:
            function: It runs in a thread of its own, and cannot use the bench.
            seconds: How long to run, or until the rig's recording ends.
            tick: The seconds between two calls.
        """
        with self._using_rig():
            check_timing(seconds, tick)
            if not callable(function):
                raise InputError(f"`loop` takes a function of one tick, not {function!r}.")
            with stopping_on_failure(self._rig):
                tally = self._run_loop(function, seconds, tick)
        if tally.withheld:
            notify(
                f"The loop withheld {tally.withheld:,} of {tally.withheld + tally.pulses:,} pulses: {tally.late:,} "
                "would have been late, and any others came too soon after another train."
            )
        return tally

    def _run_loop(self, function: functions.LoopFunction, seconds: float, tick_s: float) -> Tally:
        self._take_spikes()  # they came before the loop
        name = getattr(function, "__qualname__", type(function).__qualname__)
        start = self.now
        loop = {"time": start, "tick": tick_s, "function": name, "channels": self.channels, "pulse": asdict(self.pulse)}
        loop = as_plain(loop, "A loop")
        self._log.write("loop_start", **loop)
        patience_s = functions.SIMULATED_PATIENCE_S if self._rig.clock.is_simulated else functions.PATIENCE_S
        caller = functions.Caller(function, patience_s)

        def call_function(index: int, due: float, spikes: Events, tally: Tally) -> None:
            # These are copies, since the function may edit its tick.
            heard = {"times": spikes.times.tolist(), "electrodes": spikes.electrodes.tolist()}
            tick = Tick.of(loop, index, spikes, len(self.electrodes))
            asked = as_trains(caller.call(tick))
            trains = self._approve_together(asked)
            if heard["times"] or asked:
                self._log.write("call", tick=index, **heard, stimuli=describe_trains(asked))
            for mark in tick.marks:
                self._log.write("mark", **mark)
            for train in trains:
                self._play_if_free(train, due, tally)
            self._history.move_on(due)

        with caller:
            tally = run_ticks(self._rig, self._log, start, seconds, tick_s, call_function, self._take_spikes)
        self._read_to = start + tally.ticks * tick_s
        self._log.write("loop_end", time=self._read_to, **asdict(tally))
        self._hear_until(self._read_to)
        return tally

    def _approve_together(self, trains: list[Train]) -> list[Train]:
        """Approve all of a tick's `trains` before any is sent. Join those that differ only in their channels.

        Any stimulator can then play those at once.
        """
        rounded = [self._rig.stimulator.approve(train) for train in trains]
        channels = [channel for train in rounded for channel in train.channels]
        if len(set(channels)) < len(channels):
            raise UnsafeError(f"The loop's function asked for two trains at once on one of the channels {channels}.")
        channels_of: defaultdict[Train, list[int]] = defaultdict(list)
        for train in rounded:
            channels_of[replace(train, channels=())] += train.channels
        return [replace(train, channels=tuple(sorted(joined))) for train, joined in channels_of.items()]

    def _play_if_free(self, train: Train, due: float, tally: Tally) -> None:
        self._rig.wait_if_briefly_busy(train.channels)
        if not self._rig.is_ready(train.channels):
            tally.withheld += train.n_pulses
            return
        start = play_unless_late(self._rig, train, due, tally)
        if start is not None:
            self.played.append(Played(start, train))

    def _hear_until(self, time: float) -> None:
        """Wait for `time` and for any train to end, and then take every spike until then."""
        self._rig.wait_until(max(time, self._rig.stimulator.ready_at()))
        self._rig.confirm()  # so that a lost recorder cannot pass for a silent culture
        self._take_spikes()

    def _take_spikes(self) -> Events:
        spikes = self._rig.read()
        self._history.add(spikes)
        return spikes

    @contextmanager
    def _using_rig(self) -> Iterator[None]:
        """Disarm on Ctrl-C or a failure, even if the protocol catches it. A refusal leaves the rig armed."""
        if self._thread is None:
            raise InputError("The bench is closed: use it inside its `with` block.")
        if self._thread != threading.get_ident():
            raise InputError(
                "Only the thread that opened a bench can use it. A loop's function returns its trains, "
                "and marks with tick.mark."
            )
        try:
            yield
        except InputError as error:
            if not self._rig.stimulator.is_armed:
                self._disarm(error)
            raise
        except BaseException as error:
            self._disarm(error)
            raise

    def _disarm(self, failure: BaseException) -> None:
        """Stop the stimulator because of a `failure`, and say so in the log."""
        with suppress(TargetError):  # the first failure is the one to report
            self._rig.stimulator.stop()
        self._log.write_disarmed(self.now, str(failure) if isinstance(failure, LimitError) else repr(failure))

    def _finish(self) -> None:
        """Let the last train end, and end the log with what a replay must find in it."""
        self._hear_until(self.now)
        counts = self._log.counts
        n_trains = counts["train"] - counts["withheld"]
        self._log.write("end", time=self.now, trains=n_trains, spikes=self._history.n_spikes, marks=counts["mark"])


@contextmanager
def open_bench(
    rig: RigFile | str | os.PathLike[str],
    log: str | os.PathLike[str],
    *,
    arm: bool = False,
    real_time: bool = False,
    seed: int = 0,
    name: str = "",
    settings: Mapping[str, Any] | None = None,
) -> Iterator[Bench]:
    """Connect to a rig, start its log, and arm it.

    When the block ends, the last train is played to its end. On an exception, Ctrl-C or SIGTERM it is stopped at once.

    Args:
        rig: A rig file or its path, or "emulator" or "dead-culture".
        log: A new file for the log.
        arm: The consent to stimulate, which real hardware needs.
        real_time: Whether a rig without hardware runs by the wall clock too, and not in simulated time.
        seed: The random seed of the emulator's culture.
        name: The protocol's name, for the log.
        settings: Anything else for the log's first line, such as the culture's name and age.

    Example:
        >>> with open_bench("emulator", "probe.jsonl") as bench:
        ...     start = bench.play(bench.train(0))
        ...     evoked = bench.read(start, start + 0.1).counts
    """
    file = rig if isinstance(rig, RigFile) else read_rig(rig)
    if file.has_hardware and arm is not True:
        raise UnsafeError("This would stimulate through real hardware. Run `mea check` first, then pass arm=True.")
    protocol = {"name": str(name), "settings": as_plain(settings or {}, "The settings")}
    session = Session(file, Path(log), arm, real_time, seed)
    with session.open() as opened, carrying_dose(opened), session.armed(opened, protocol=protocol) as opened_log:
        bench = Bench(opened, opened_log)
        try:
            yield bench
            bench._finish()
        except BaseException as error:
            bench._disarm(error)
            raise
        finally:
            bench._thread = None
