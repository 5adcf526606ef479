"""A running rig: its stimulator and its spikes on one clock, with artefacts blanked and everything logged.

The recorder has a clock of its own. The rig keeps the two aligned by sync pulses, which the stimulator sends and the
recorder sees. They also prove that the recorder is alive: if they stop coming back, stimulation stops. What the
recorder hears just after a pulse is *blanked*, which means that it is logged as an artefact and not given as a spike.

A *train* is a series of equal pulses. Each train also sends a sync pulse.
"""

from __future__ import annotations

import bisect
import math
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from spikerig.support.arrays import Array
from spikerig.support.errors import TargetError
from spikerig.targets.mea import drivers
from spikerig.targets.mea.alignment import Alignment
from spikerig.targets.mea.devices import NO_EVENTS, Clock, Events, SimulatedClock, SpikeSource, Stimulator
from spikerig.targets.mea.dose import blanked
from spikerig.targets.mea.log import Log, Record
from spikerig.targets.mea.pauses import short_collections
from spikerig.targets.mea.pulses import Train
from spikerig.targets.mea.rigfile import RigFile, read_rig
from spikerig.targets.mea.safety import describe_arming

SYNC_EVERY_S = 1.0
_MAX_UNANSWERED = 12  # sync pulses in a row, which take 3 to 4 s, after which the recorder counts as lost
_MAX_UNHEARD_S = 4.0  # after a train whose sync pulse has not come back, before the next must wait for one that does
_MAX_LATENCY_S = 10.0  # a spike that took longer would come from a recorder that counts as lost
_SYNC_RETRY_S = SYNC_EVERY_S / 4
# `confirm` retries a sync pulse with exponential backoff. The uneven gaps also let `Alignment` tell the pulses apart.
_FIRST_PATIENCE_S = 0.04
_PATIENCE_FACTOR = 1.3
_TIME_DECIMALS = 6  # of a spike's time, as the log has it
_BRIEF_S = 0.01  # longer than a sync pulse or a lone pulse, with the time that a stimulator needs around it
_ROUNDING_S = 1e-9  # so that floating point does not withhold a pulse that is exactly on time
_POLL_S = 0.01
_SIMULATED_POLL_S = 0.5
_ENDING_SIGNALS = ("SIGTERM", "SIGHUP", "SIGBREAK")  # by name, since no system has all three
_NEVER_ALIGNED = (
    "The sync pulses do not come back from the recorder. See that it is acquiring, and that the stimulator's sync "
    "output is wired to the rig file's sync line."
)
_LOST = "The sync pulses no longer come back on time: the recorder has stopped, or the sync cable is out."


class Rig:
    """What `open_rig` gives. Every time is in seconds on `clock`. Nothing stimulates before `arm`.

    Attributes:
        file: The rig's description.
        clock: Its clock, which may be simulated.
        stimulator: Its stimulator, with the safety layer.
        source: Its recorder.
        channels: The stimulator's wired channels, in order.
        pulse: The rig file's pulse, rounded to the stimulator's resolution.
        alignment: The recorder's clock against the rig's, or None if they share one.
    """

    def __init__(self, file: RigFile, clock: Clock, stimulator: Stimulator, source: SpikeSource) -> None:
        self.file = file
        self.clock = clock
        self.stimulator = stimulator
        self.source = source
        self.channels = tuple(sorted(file.wiring))
        self.pulse = stimulator.approve(Train(self.channels, file.stimulus)).pulse
        self.alignment = None if source.shares_clock else Alignment(file.timing.sync_tolerance)
        self._log: Log | None = None
        self._unread: list[Events] = []
        # Where each recent blanked span begins and ends, in order of time. No two overlap.
        self._blank_from: list[float] = []
        self._blank_to: list[float] = []
        self._synced_at = -SYNC_EVERY_S
        self._unanswered = 0  # sync pulses that were sent since one last came back
        self._sync_ends_at = -math.inf
        self._train_ends_at = dict.fromkeys(self.channels, -math.inf)  # at the latest, for each channel's last train
        self._first_unheard_train = math.inf  # the start of the first train since a sync pulse last came back

    def describe(self) -> Record:
        """Return what a log must know of this rig, with the time on its clock."""
        return {
            "time": self.clock.now(),
            "simulated": self.clock.is_simulated,
            "rig": self.file.model_dump(mode="json"),
            "electrodes": self.source.electrodes,
        }

    def arm(self, log: Log) -> None:
        """Allow stimulation, and show the pulse's charge and each limit above its default on stderr.

        From now on each spike goes to `log`, and so does each train, before it is sent.
        """
        print(describe_arming(self.pulse, self.stimulator.profile), file=sys.stderr)
        self.read()  # drop the spikes from before the log
        log.describe_rig(self.describe())
        self._log = log
        self.stimulator.arm(log.write_train, log.write_withheld, log.write_stopped)

    def fire(self, channels: Iterable[int], due: float | None = None) -> float:
        """Send the rig's pulse on `channels` now, and return its time. `due` is as for `play`."""
        return self.play(Train(tuple(channels), self.pulse), due)

    def play(self, train: Train, due: float | None = None) -> float:
        """Start any train that the safety layer allows, and return its time.

        `due` is when it should have begun, which by default is now. If that is too long ago, it is a `LateError`.
        """
        if due is None:
            due = self.clock.now()
        self._check_recorder()
        start, train = self.stimulator.fire(train, due)
        if self.alignment:
            self.alignment.mark(start)
            self._first_unheard_train = min(self._first_unheard_train, start)
        max_lag = self.clock.now() - start + self.stimulator.capabilities.guard_us / 1e6  # how late it may have begun
        self._blank(train, start, max_lag)
        self._train_ends_at.update(dict.fromkeys(train.channels, start + max_lag + train.duration_us / 1e6))
        return start

    def is_ready(self, channels: Iterable[int]) -> bool:
        """Tell whether a train may start on `channels` now, as far as the trains before it go."""
        return self.stimulator.ready_at(channels) <= self.clock.now() + _ROUNDING_S

    def wait_if_briefly_busy(self, channels: Iterable[int]) -> None:
        """Wait out a sync pulse, and any train that is in the way of `channels` and ends within a few milliseconds.

        This does not wait for the limit on rate, or else a protocol that forgot to wait would run at that limit.
        """
        self.wait_out_sync()
        in_the_way = channels if self.stimulator.capabilities.can_overlap else self.channels
        free_at = max(self._train_ends_at[channel] for channel in in_the_way)
        if free_at <= self.clock.now() + _BRIEF_S:
            self.clock.wait_until(free_at)

    def wait_out_sync(self) -> None:
        """Return once the rig's own sync pulse is over, which takes a few milliseconds at most."""
        self.clock.wait_until(self._sync_ends_at)

    def read(self) -> Events:
        """Return the spikes that have come since the last call. Call it often: it keeps the clocks aligned."""
        self._collect()
        self._keep_aligned()
        batches = self._unread
        self._unread = []
        if not batches:
            return NO_EVENTS
        if len(batches) == 1:
            return batches[0]
        times = np.concatenate([batch.times for batch in batches])
        electrodes = np.concatenate([batch.electrodes for batch in batches])
        return Events(times, electrodes)

    def wait_until(self, when: float) -> None:
        """Let time pass, logging spikes and keeping them for `read`. No sync pulse is left playing at `when`."""
        poll = _SIMULATED_POLL_S if self.clock.is_simulated else _POLL_S
        while self.clock.now() + poll + _POLL_S < when:
            self.clock.wait_until(self.clock.now() + poll)
            self._collect()
            self._keep_aligned()
        self.clock.wait_until(when)

    def confirm(self) -> None:
        """Return once the clocks are aligned, and every spike until now has come from the recorder.

        That takes a sync pulse, so it waits for any train to end.
        """
        asked_at = self.clock.now()
        self._collect()
        while self.alignment and self.alignment.confirmed < asked_at:
            sent_at = self._send_sync(self.alignment)
            retry_at = sent_at + _FIRST_PATIENCE_S * _PATIENCE_FACTOR**self._unanswered
            while self.alignment.confirmed < asked_at and self.clock.now() < retry_at:
                self.clock.wait_until(self.clock.now() + _POLL_S / 2)
                self._collect()

    def _check_recorder(self) -> None:
        """Make sure that the recorder is alive. Trains without a break leave `_keep_aligned` no time to do so."""
        if self.clock.now() - self._first_unheard_train > _MAX_UNHEARD_S:
            self._collect()
        if self.clock.now() - self._first_unheard_train > _MAX_UNHEARD_S:
            self.confirm()

    def _keep_aligned(self) -> None:
        """Send a sync pulse if one is due, and the stimulator is idle."""
        if not self.alignment:
            return
        due = max(self.alignment.confirmed + SYNC_EVERY_S, self._synced_at + _SYNC_RETRY_S)
        if self.clock.now() >= max(due, self.stimulator.ready_at()):
            self._send_sync(self.alignment)

    def _send_sync(self, alignment: Alignment) -> float:
        if self._unanswered >= _MAX_UNANSWERED:
            self.stimulator.stop()
            raise TargetError(_NEVER_ALIGNED if alignment.offset is None else _LOST)
        self._synced_at = self.stimulator.sync()
        self._sync_ends_at = self.stimulator.ready_at()
        self._unanswered += 1
        alignment.mark(self._synced_at)
        return self._synced_at

    def _collect(self) -> None:
        """Take what the recorder has, put it on the rig's clock, log it, and keep the spikes for `read`."""
        try:
            times, electrodes, syncs = self.source.read()
        except TargetError:
            self.stimulator.stop()
            raise
        offset = self._update_offset(syncs)
        if not len(times) or offset is None:
            return
        times = np.round(times - offset, _TIME_DECIMALS)  # so that a replay of the log counts the same spikes
        is_artefact = np.array([self._is_blanked(time) for time in times.tolist()])
        spikes = Events(times[~is_artefact], electrodes[~is_artefact])
        self._record("artefacts", times[is_artefact], electrodes[is_artefact])
        self._record("spikes", spikes.times, spikes.electrodes)
        self._unread.append(spikes)

    def _update_offset(self, sync_edges: Iterable[float]) -> float | None:
        """Return the recorder's time less the rig's, after these edges, or None if that is not known yet."""
        if not self.alignment:
            return 0.0
        confirmed_before = self.alignment.confirmed
        for edge in sync_edges:
            self.alignment.observe(edge)
        if self.alignment.confirmed > confirmed_before:
            self._unanswered = 0
            self._first_unheard_train = math.inf
        return self.alignment.offset

    def _blank(self, train: Train, start: float, max_lag: float) -> None:
        """Blank the pulses of a train that was just started, and forget the spans that no spike can still fall in."""
        n_expired = bisect.bisect(self._blank_to, start - _MAX_LATENCY_S)
        del self._blank_from[:n_expired]
        del self._blank_to[:n_expired]
        for span in blanked(train, start, self.file.timing.blank + max_lag):
            # One span replaces those that it touches, which may belong to a train that is still playing.
            touched = slice(bisect.bisect_left(self._blank_to, span.start), bisect.bisect(self._blank_from, span.stop))
            self._blank_from[touched] = [min([span.start, *self._blank_from[touched]])]
            self._blank_to[touched] = [max([span.stop, *self._blank_to[touched]])]

    def _is_blanked(self, time: float) -> bool:
        last_begun = bisect.bisect(self._blank_from, time) - 1
        return last_begun >= 0 and time <= self._blank_to[last_begun]

    def _record(self, kind: str, times: Array, electrodes: Array) -> None:
        if self._log and len(times):
            self._log.write(kind, times=times.tolist(), electrodes=electrodes.tolist())


@contextmanager
def open_rig(rig: RigFile | str | os.PathLike[str], real_time: bool = False, seed: int = 0) -> Iterator[Rig]:
    """Connect to a rig and align its clocks. However the block ends, SIGTERM included, stimulation stops.

    Args:
        rig: A rig file or its path, or "emulator" or "dead-culture".
        real_time: Whether a rig without hardware runs by the wall clock too, and not in simulated time.
        seed: The random seed of the emulator's culture.

    Example:
        >>> with open_rig("emulator") as rig:
        ...     rig.wait_until(5)
        ...     spikes = rig.read()
    """
    file = rig if isinstance(rig, RigFile) else read_rig(rig)
    clock = SimulatedClock() if file.can_simulate_time and not real_time else Clock()
    with ExitStack() as stack:
        stack.enter_context(signals_as_interrupts())
        stack.enter_context(short_collections())
        stimulator, source = drivers.connect(file, clock, seed, stack)
        opened = Rig(file, clock, stimulator, source)
        opened.confirm()
        yield opened


@contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """Make a request to end the process unwind the stack, as Ctrl-C does. Only the main thread gets signals."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in signal.Signals:
                if number.name in _ENDING_SIGNALS and signal.getsignal(number) == signal.SIG_DFL:
                    old_handler = signal.signal(number, signal.default_int_handler)
                    stack.callback(signal.signal, number, old_handler)
        yield
