"""Carrying the dose from one bench to the next, so that opening a new bench does not clear the limit on it.

A channel's *excess* is the number of its recent pulses that still count against that limit. See `Dose`.
"""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from spikerig.targets.mea.rig import Rig


class _Leftover(NamedTuple):
    """Each channel's `excess` when a bench was closed, and the `time.monotonic()` of that moment."""

    excess: Mapping[int, float]
    closed_at: float


_leftovers: dict[Hashable, _Leftover] = {}  # by the rig file's [stimulator], which names its driver and its port


@contextmanager
def carrying_dose(rig: Rig) -> Iterator[None]:
    """Count what this process has lately given through the `rig`'s stimulator, and remember what the block adds.

    A rig without hardware has a new culture each time, so it starts from nothing.
    """
    if not rig.file.has_hardware:
        yield
        return
    device = rig.file.stimulator
    if leftover := _leftovers.get(device):
        rig.stimulator.add_earlier_excess(leftover.excess, seconds_ago=time.monotonic() - leftover.closed_at)
    try:
        yield
    finally:
        _leftovers[device] = _Leftover(rig.stimulator.excess(), time.monotonic())
