"""What a stimulator is asked to deliver, and what it can deliver. `safety` decides what it may."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

Unit: TypeAlias = Literal["uA", "mV"]


@dataclass(frozen=True)
class Pulse:
    """A biphasic pulse: `amplitude` for `width_us`, nothing for `gap_us`, then `-amplitude` for `width_us`.

    The second phase has no fields of its own, so no request and no rounding can unbalance the charge.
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
    """`count` pulses, one every `period_us`, on all of a stimulator's `channels` at once. A lone one has no period."""

    channels: tuple[int, ...]
    pulse: Pulse
    count: int = 1
    period_us: float = 0.0

    @property
    def duration_us(self) -> float:
        """How long the train occupies the stimulator."""
        return self.count * self.period_us if self.count > 1 else self.pulse.duration_us

    def onsets(self, start: float) -> list[float]:
        """Return the time in seconds at which each pulse begins."""
        return [start + i * self.period_us / 1e6 for i in range(self.count)]


@dataclass(frozen=True)
class Capabilities:
    """A stimulator's outputs and resolution. `guard_us` is how late it may act on a command, or finish one."""

    channels: tuple[int, ...]
    amplitude_steps: Mapping[Unit, float]
    max_amplitudes: Mapping[Unit, float]
    time_step_us: float
    min_time_us: float
    guard_us: float = 0.0
