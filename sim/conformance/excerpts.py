"""Keep the few spikes of a check that its report draws: those around a peer's first mismatch, or else the first ones.

A *peer* is a backend or a recording that is compared with the engine.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from spikerig.support.arrays import Array

ENGINE = ""  # the key of the excerpt that has no peer, in `Report.excerpts`
MAX_POPULATIONS = 6
_MAX_NEURONS = 64
_MAX_STEPS = 200  # of one long sample
_STEPS_OF_SHORT_SAMPLES = 80  # as many samples are kept as fit in this

Item = TypeVar("Item")


class Raster(NamedTuple):
    """The spikes of some consecutive neurons of one population.

    Attributes:
        size: The number of neurons in the whole population.
        neurons: The numbers of those that were kept.
        expected: Where the engine fired, as (samples, steps, neurons).
        differs: Where the peer differs from that, in the same shape. It is None if the peer gave no spikes.
    """

    size: int
    neurons: range
    expected: Array
    differs: Array | None


class Excerpt(NamedTuple):
    """Some `samples` and `steps` of a check, with the `rasters` of some populations, by name."""

    samples: range
    steps: range
    rasters: dict[str, Raster]

    def shifted(self, n_samples: int) -> Excerpt:
        """Renumber the samples, for a piece of a check that has `n_samples` before it."""
        return self._replace(samples=range(self.samples.start + n_samples, self.samples.stop + n_samples))


class Focus(NamedTuple):
    """The place that an excerpt must show. By default, that is the start of the run."""

    population: str = ""
    sample: int = 0
    step: int = 0
    neuron: int = 0


def cut_excerpt(expected: dict[str, Array], actual: dict[str, Array], focus: Focus) -> Excerpt:
    """Cut an excerpt around `focus`.

    Args:
        expected: The engine's spikes in each spiking population, as (samples, steps, *shape). It must not be empty.
        actual: The peer's spikes, in those populations for which it gave any.
        focus: What the excerpt must show.
    """
    n_samples, n_steps = next(iter(expected.values())).shape[:2]
    samples = _around(focus.sample, max(_STEPS_OF_SHORT_SAMPLES // n_steps, 1), n_samples)
    steps = _around(focus.step, _MAX_STEPS, n_steps)

    def window(spikes: Array) -> Array:
        kept = spikes[samples.start : samples.stop, steps.start : steps.stop]
        return kept.reshape(len(samples), len(steps), -1)

    compared = [name for name in expected if name in actual or name == focus.population]
    rasters = {}
    for name in _choose_populations(compared or list(expected), focus.population):
        fired = window(expected[name])
        differs = window(actual[name]) != fired if name in actual else None
        size = fired.shape[2]
        if name == focus.population:
            neurons = _around(focus.neuron, _MAX_NEURONS, size)
        elif differs is not None and differs.any():
            neurons = _busiest_neurons(differs)
        else:
            neurons = _busiest_neurons(fired)
        if differs is not None:
            differs = differs.take(neurons, axis=2)
        rasters[name] = Raster(size, neurons, fired.take(neurons, axis=2) != 0, differs)
    return Excerpt(samples, steps, rasters)


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """Choose up to `most` of the `items`, evenly spaced from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(most, len(items)))
    return [items[round(place)] for place in places]


def _choose_populations(names: Sequence[str], needed: str) -> list[str]:
    chosen = spread(names, MAX_POPULATIONS)
    if needed in names and needed not in chosen:
        chosen = [*spread(names, MAX_POPULATIONS - 1), needed]
    return [name for name in names if name in chosen]


def _around(centre: int, length: int, total: int) -> range:
    """Return `length` consecutive numbers below `total`, with `centre` as near to their middle as can be."""
    start = max(min(centre - length // 2, total - length), 0)
    return range(start, min(start + length, total))


def _busiest_neurons(marks: Array) -> range:
    """Return the block of consecutive neurons that has the most `marks`, which are (samples, steps, neurons)."""
    by_neuron = np.count_nonzero(marks, axis=(0, 1))
    by_block = np.add.reduceat(by_neuron, np.arange(0, len(by_neuron), _MAX_NEURONS))
    middle = int(by_block.argmax()) * _MAX_NEURONS + _MAX_NEURONS // 2
    return _around(middle, _MAX_NEURONS, len(by_neuron))
