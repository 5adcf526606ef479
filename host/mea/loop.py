"""The closed loop: at each tick the recorded spikes feed a network, and its output becomes stimulation.

A *tick* is the time that one step of the network stands for. The network has an input for each recorded electrode,
and an output neuron for each wired channel. A tick is *due* at its end, when all its spikes can be known.
The *rig* is the stimulator and the recorder, and a `Link` runs the network a step at a time. See `docs/mea-loop.md`.
"""

from __future__ import annotations

import base64
import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

import numpy as np

from spikerig.host.mea.session import Session
from spikerig.models.ir import snn
from spikerig.models.ir.network import Network
from spikerig.sim.backend import Backend, Link, connect
from spikerig.support import progress
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError, TargetError
from spikerig.targets.mea.devices import Events
from spikerig.targets.mea.dose import Lateness, Span
from spikerig.targets.mea.log import Log
from spikerig.targets.mea.pulses import Train
from spikerig.targets.mea.rig import Rig
from spikerig.targets.mea.safety import LateError

MIN_TICK_S = 1e-4
MAX_TICK_S = 1.0
MAX_SECONDS = 100 * 86_400
_ROUNDING_S = 1e-9  # so that floating point does not move a spike at the end of a tick into the next


@dataclass
class Tally:
    """What a loop has done so far.

    Attributes:
        ticks: The ticks that were run.
        missed: The ticks that were finished after the next tick was due.
        spikes: The recorded spikes that were fed to the network, or to the function in its place.
        pulses: The pulses that were given, counting each channel.
        withheld: The pulses that were asked for and not given, since they came too soon after the last, or too late.
        late: The withheld pulses that were too late.
        delays_us: A histogram of the time from when a tick was due until it was finished, to two significant digits.
    """

    ticks: int = 0
    missed: int = 0
    spikes: int = 0
    pulses: int = 0
    withheld: int = 0
    late: int = 0

    def __post_init__(self) -> None:
        self.delays_us = Counter[float]()  # not a field, so that the summary leaves it out

    def delay_us(self, share: float) -> float:
        """Return a quantile of the ticks' delays: a `share` of 0.5 gives the median."""
        delays = sorted(self.delays_us)
        if not delays:
            return math.nan
        n_within = np.cumsum([self.delays_us[delay] for delay in delays])
        return delays[int(np.searchsorted(n_within, share * self.ticks))]


# The work of one tick. It is given the tick's index, the time when it is due, its spikes, and the loop's tally.
TickWork: TypeAlias = Callable[[int, float, Events, Tally], None]


def check_timing(seconds: float, tick: float) -> None:
    """Refuse a loop's length or its `tick`, both in seconds, if it is out of range."""
    if not (MIN_TICK_S <= tick <= MAX_TICK_S and tick <= seconds <= MAX_SECONDS):
        raise InputError("A tick takes from 0.1 to 1,000 ms, and a loop from one tick to 100 days.")


def check_fit(net: Network, n_electrodes: int, n_channels: int) -> None:
    """Refuse `net` unless it suits a rig that records `n_electrodes`, and stimulates on `n_channels`."""
    ports = list(net.inputs.values())
    if len(ports) != 1 or ports[0].size != n_electrodes:
        raise InputError(f"The network needs one input, with a neuron for each of the rig's {n_electrodes} electrodes.")
    if ports[0].low > 0 or ports[0].high < 1:
        raise InputError("The network's input must take spikes, 0 or 1.")
    output = net[net.output]
    if output.size != n_channels or not output.emits_spikes:
        raise InputError(f"The network's output needs a spiking neuron for each of the {n_channels} wired channels.")


def step(link: Link, electrodes: list[int]) -> list[int]:
    """Step `link`, with a spike on the input of each of `electrodes`. Return the output neurons that fire."""
    (port,) = link.net.inputs.values()
    spikes = np.zeros(port.size, np.uint8)
    spikes[electrodes] = 1
    output = link.step(spikes.reshape(port.shape))
    fired: list[int] = np.flatnonzero(output).tolist()
    return fired


def run_loop(
    net: Network, target: str | Backend, session: Session, seconds: float, tick: float = 0.001
) -> dict[str, Any]:
    """Close the loop between a rig and a network. Return the summary that ends its log.

    Args:
        net: The network.
        target: The backend that runs the network, or its name.
        session: The rig, and the file for the log.
        seconds: How long to run, by the rig's clock.
        tick: The seconds for one step of the network.
    """
    check_timing(seconds, tick)
    header = {
        "tick": tick,
        "target": target if isinstance(target, str) else target.name,
        "network": base64.b64encode(snn.to_bytes(net)).decode(),
    }
    with connect(net, target) as link:
        # A target may compile on its first step, which must not make the first tick late.
        link.step({name: np.full(port.shape, port.low) for name, port in net.inputs.items()})
        link.reset()
        with session.open() as rig:
            check_fit(net, len(rig.source.electrodes), len(rig.channels))
            with session.armed(rig, loop=header) as log:
                tally = close_loop(rig, link, log, seconds, tick)
                summary = {
                    **asdict(tally),
                    "real_time": not rig.clock.is_simulated,
                    "latency": link.latency,
                    "delay_us": {"median": tally.delay_us(0.5), "p99": tally.delay_us(0.99), "max": tally.delay_us(1)},
                }
                log.write("end", **summary)
    return summary


def close_loop(rig: Rig, link: Link, log: Log, seconds: float, tick: float) -> Tally:
    """Run `link` on an armed `rig`, one step in each `tick`, for `seconds` of its clock or to its recording's end.

    Each tick with any spikes goes to `log`. Late ticks catch up, and none is skipped. A loop that stays behind, or is
    behind when its time is up, disarms the rig and raises a `LimitError`.
    """

    def step_network(index: int, due: float, spikes: Events, tally: Tally) -> None:
        active = sorted(set(spikes.electrodes.tolist()))
        fired = step(link, active)
        if active or fired:
            log.write("tick", tick=index, input=active, output=fired)
        if fired:
            _stimulate(rig, [rig.channels[neuron] for neuron in fired], due, tally)

    with stopping_on_failure(rig):
        tally = run_ticks(rig, log, rig.clock.now(), seconds, tick, step_network, rig.read)
    rig.confirm()  # so that a recorder which was lost near the end cannot pass for a silent culture
    return tally


@contextmanager
def stopping_on_failure(rig: Rig) -> Iterator[None]:
    """Disarm `rig` if the block raises anything, Ctrl-C included, even if the caller goes on to catch it."""
    try:
        yield
    except BaseException:
        with suppress(TargetError):  # the block's own failure is the one to report
            rig.stimulator.stop()
        raise


def run_ticks(
    rig: Rig, log: Log, start: float, seconds: float, tick: float, work: TickWork, read: Callable[[], Events]
) -> Tally:
    """Do `work` in each `tick` for `seconds` from `start`, with the spikes that `read` takes from the `rig`.

    Missed deadlines go to `log`. A loop that cannot keep up raises a `LimitError`.
    """
    tally = Tally()
    queue = _SpikeQueue()
    lateness = Lateness(rig.stimulator.profile.limits.lateness_s)
    seconds = min(seconds, rig.source.end - start)
    n_ticks = math.ceil(round(seconds / tick, 6))  # rounded first, so that floating point does not add a tick
    end = start + n_ticks * tick
    ticks: Iterable[int] = range(n_ticks)
    if rig.clock.is_simulated:  # in real time, drawing a progress bar would cost deadlines
        ticks = progress.track(range(n_ticks), "Closing the loop")
    for i in ticks:
        due = start + (i + 1) * tick
        rig.wait_until(due)
        events = read()
        queue.add(events.times, events.electrodes)
        heard = queue.take_until(due)
        work(i, due, heard, tally)

        now = rig.clock.now()
        delay = now - due
        tally.ticks += 1
        tally.spikes += len(heard.times)
        rounded_delay_us = float(f"{delay * 1e6:.1e}")  # to two digits, so that a long run needs few counters
        tally.delays_us[rounded_delay_us] += 1
        if delay > tick + _ROUNDING_S:
            tally.missed += 1
            log.write("missed", tick=i, delay=delay)
        if lateness.is_late(due, now):
            lateness.add_behind(Span(due - tick, now))
        if lateness.is_late(end, now):
            raise lateness.cannot_keep_up(f"when its time was up, after {tally.ticks:,} of {n_ticks:,} ticks")
    return tally


def _stimulate(rig: Rig, channels: list[int], due: float, tally: Tally) -> None:
    """Send the rig's pulse on those `channels` that are ready for it, unless it is too late for that."""
    rig.wait_out_sync()
    ready = [channel for channel in channels if rig.is_ready([channel])]
    tally.withheld += len(channels) - len(ready)
    if ready:
        play_unless_late(rig, Train(tuple(ready), rig.pulse), due, tally)


def play_unless_late(rig: Rig, train: Train, due: float, tally: Tally) -> float | None:
    """Start a `train` that was `due`, and count its pulses. Return its time, or None if it was withheld as late."""
    try:
        start = rig.play(train, due)
    except LateError:
        tally.withheld += train.n_pulses
        tally.late += train.n_pulses
        return None
    tally.pulses += train.n_pulses
    return start


class _SpikeQueue:
    """Holds spikes until their tick. A loop that is behind reads spikes of ticks that it has not run yet."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int]] = []  # of time and electrode, with the earliest first

    def add(self, times: Array, electrodes: Array) -> None:
        for spike in zip(times.tolist(), electrodes.tolist(), strict=True):
            heapq.heappush(self._heap, spike)

    def take_until(self, due: float) -> Events:
        """Remove the spikes up to the time `due`, and return them in order of time."""
        times = []
        electrodes = []
        while self._heap:
            time, electrode = self._heap[0]
            if time > due + _ROUNDING_S:
                break
            heapq.heappop(self._heap)
            times.append(time)
            electrodes.append(electrode)
        return Events(np.array(times, float), np.array(electrodes, np.int64))
