"""What a stimulator is asked to deliver, and what it can deliver. `safety` decides what is allowed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

Unit: TypeAlias = Literal["uA", "mV"]


@dataclass(frozen=True)
class Pulse:
    """A biphasic pulse: `amplitude` for `width_us`, nothing for `gap_us`, then `-amplitude` for `width_us`.

    The second phase has no fields of its own, so no request and no rounding can unbalance the charge.
    The amplitude's `unit` says whether the stimulator controls the current or the voltage.

    Example:
        >>> Pulse(-2, "uA", width_us=200).duration_us
        400.0
    """

    amplitude: float
    unit: Unit
    width_us: float
    gap_us: float = 0.0

    @property
    def duration_us(self) -> float:
        """From the start of the first phase to the end of the second."""
        return 2 * self.width_us + self.gap_us


@dataclass(frozen=True)
class Train:
    """Equal pulses at equal intervals.

    Attributes:
        channels: The stimulator's channels, which all give each pulse at once.
        pulse: The shape of each pulse.
        count: The number of pulses.
        period_us: The time from the start of one pulse to the start of the next. A lone pulse needs none.

    Example:
        >>> ten_at_20_hz = Train((0,), Pulse(-2, "uA", 200), count=10, period_us=50_000)
    """

    channels: tuple[int, ...]
    pulse: Pulse
    count: int = 1
    period_us: float = 0.0

    @property
    def duration_us(self) -> float:
        """How long the train occupies the stimulator."""
        return self.count * self.period_us if self.count > 1 else self.pulse.duration_us

    @property
    def n_pulses(self) -> int:
        """How many pulses it gives, over all its channels."""
        return self.count * len(self.channels)

    def onsets(self, start: float) -> list[float]:
        """Return the time in seconds at which each pulse begins, if the first does at `start`."""
        return [start + i * self.period_us / 1e6 for i in range(self.count)]


@dataclass(frozen=True)
class Capabilities:
    """What a stimulator can deliver.

    Attributes:
        channels: The numbers of the outputs that can be wired to electrodes.
        amplitude_steps: For each unit that it takes, the resolution of an amplitude.
        max_amplitudes: For each of those units, the largest amplitude.
        time_step_us: The resolution of its times.
        min_time_us: The shortest phase or pause that it can time.
        guard_us: How late it may act on a command, or finish one.
        can_overlap: Whether it can start a train while another plays on other channels, and disturb neither.
    """

    channels: tuple[int, ...]
    amplitude_steps: Mapping[Unit, float]
    max_amplitudes: Mapping[Unit, float]
    time_step_us: float
    min_time_us: float
    guard_us: float = 0.0
    can_overlap: bool = False
