"""Stretches of time, such as those in which an electrode was observed."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from spikerig.support.arrays import Array


class Intervals:
    """The union of `rows` of start and stop, in seconds, which may overlap and come in any order.

    Attributes:
        starts: Where each stretch of the union begins. They are in order, and none touches the next.
        stops: Where each ends.

    Example:
        >>> Intervals([[5, 6], [0, 2], [1, 3]]).seconds
        4.0
    """

    def __init__(self, rows: ArrayLike) -> None:
        starts, stops = np.reshape(np.asarray(rows, float), (-1, 2)).T
        order = np.argsort(starts)
        starts = starts[order]
        latest_stops = np.maximum.accumulate(stops[order])
        # A row begins a new stretch if all the rows before it have stopped. The previous row then ends a stretch.
        begins_stretch = starts > np.r_[-np.inf, latest_stops[:-1]]
        ends_stretch = np.roll(begins_stretch, -1)
        self.starts = starts[begins_stretch]
        self.stops = latest_stops[ends_stretch]

    @property
    def seconds(self) -> float:
        """Their whole length."""
        return float(np.sum(self.stops - self.starts))

    def holds(self, times: Array, with_edges: bool = True) -> Array:
        """Tell which of the `times` lie in a stretch. `with_edges` counts its start and its stop as in it."""
        n_begun = np.searchsorted(self.starts, times, "right" if with_edges else "left")
        n_ended = np.searchsorted(self.stops, times, "left" if with_edges else "right")
        return np.asarray(n_begun > n_ended)

    def without(self, other: Intervals) -> Intervals:
        """Return what is left of these stretches once the `other` ones are cut out."""
        edges = np.unique(np.concatenate([self.starts, self.stops, other.starts, other.stops]))
        pieces = np.column_stack([edges[:-1], edges[1:]])
        middles = pieces.mean(axis=1)
        return Intervals(pieces[self.holds(middles) & ~other.holds(middles)])

    def overlap(self, other: Intervals) -> float:
        """Return how many seconds these share with the `other` stretches."""
        return float(np.sum(self.seconds_before(other.stops) - self.seconds_before(other.starts)))

    def seconds_before(self, times: Array) -> Array:
        """Return the length of these stretches up to each of the `times`."""
        if not len(self.starts):
            return np.zeros(np.shape(times))
        # That length is linear between the stretches' edges, so it can be interpolated.
        edges = np.column_stack([self.starts, self.stops]).ravel()
        covered_at_stops = np.cumsum(self.stops - self.starts)
        covered_at_starts = np.r_[0, covered_at_stops[:-1]]
        covered = np.column_stack([covered_at_starts, covered_at_stops]).ravel()
        return np.asarray(np.interp(times, edges, covered))
