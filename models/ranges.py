"""Interval arithmetic over a network: bounds that hold for every input in the declared range."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from spikerig.models.arrays import Array, Shape, is_whole
from spikerig.models.errors import InputError
from spikerig.models.populations import LIF, Graded, Input, Population
from spikerig.models.projections import Projection

STATE_MAX = 2**23 - 1  # currents, voltages and graded payloads are signed 24-bit numbers
DECAY_UNIT = 4096  # an integer network's decays are multiples of 1/4096


class Range(NamedTuple):
    """The least and the greatest value that any neuron of a population can have."""

    low: float
    high: float

    @property
    def magnitude(self) -> float:
        """The greatest absolute value."""
        return max(-self.low, self.high)


def drive_bounds(shape: Shape, incoming: Iterable[Projection], ranges: Mapping[str, Range]) -> tuple[Array, Array]:
    """Bound the sum that each neuron receives in one step, and every partial sum on the way to it."""
    low = high = np.zeros(())
    for projection in incoming:
        source, scale = ranges[projection.source], 2.0**projection.exponent
        # Padding and empty delay lines deliver zeros, whatever the source's own range.
        least, most = min(source.low, 0) * scale, max(source.high, 0) * scale
        excitation = projection.sum_by_target(np.maximum(projection.extreme, 0), shape)
        inhibition = projection.sum_by_target(np.minimum(projection.extreme, 0), shape)
        low = low + excitation * least + inhibition * most
        high = high + excitation * most + inhibition * least
    return low, high


def state_range(population: LIF | Graded, drive: tuple[Array, Array]) -> Range:
    """Bound a LIF population's current, or a graded population's sum before it is rectified."""
    if isinstance(population, Graded):
        low, high = (bound + population.bias for bound in drive)
        return Range(float(low.min()), float(high.max()))
    # Truncation only moves a current towards zero, so the geometric series bounds an integer one too.
    memory = 1 / np.maximum(1 - population.current_decay, np.finfo(float).eps)
    low, high = ((bound + population.current_bias) * memory for bound in drive)
    return Range(min(float(low.min()), 0), max(float(high.max()), 0))


def output_range(
    population: Population, incoming: Iterable[Projection], ranges: Mapping[str, Range], integer: bool
) -> Range:
    """Bound what a population emits, given the ranges of its sources."""
    if isinstance(population, LIF):
        return Range(0, 1)
    if isinstance(population, Input):
        low, high = (population.encode(bound, integer) for bound in (population.low, population.high))
        return Range(float(low.min()), float(high.max()))
    total = state_range(population, drive_bounds(population.shape, incoming, ranges))
    return Range(max(total.low, 0), max(total.high, 0)) if population.rectify else total


def check_integer(
    name: str, population: Population, incoming: Iterable[Projection], ranges: Mapping[str, Range]
) -> None:
    """Refuse a population whose numbers are not whole, or could overflow 24 bits."""
    if isinstance(population, Input):
        _check_width(f"The input '{name}'", ranges[name].magnitude)
        return
    for key, values in population.parameters.items():
        if key.endswith("decay"):
            if not is_whole(values * DECAY_UNIT):
                raise InputError(f"The {key} of '{name}' must be a multiple of 1/4096 in an integer network.")
        elif not is_whole(values):
            raise InputError(f"The {key} of '{name}' must be a whole number in an integer network.")
        _check_width(f"The {key} of '{name}'", np.abs(values).max())
    if isinstance(population, LIF) and population.inclusive:
        raise InputError(f"Integer neurons fire on '>', but '{name}' is inclusive: lower its threshold by 1.")
    drive = drive_bounds(population.shape, incoming, ranges)
    state = "current" if isinstance(population, LIF) else "payload"
    _check_width(f"The {state} of '{name}'", state_range(population, drive).magnitude)


def _check_width(what: str, magnitude: float) -> None:
    if magnitude > STATE_MAX:
        raise InputError(f"{what} can reach {magnitude:,.0f}, and 24 bits hold {STATE_MAX:,}: scale it down.")
