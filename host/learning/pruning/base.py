"""What the two ways of pruning have in common.

A pruner divides the network into *parts*, such as its layers. Each part is pruned to a *level*: an index into `SHARES`.
A projection's weights at each level are worked out once, and kept.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import ClassVar, TypeAlias

import numpy as np
from scipy.special import expit

from spikerig.host.learning.activity import Recorder
from spikerig.host.learning.budget import Budget
from spikerig.host.learning.layer_tuning import Clips, LayerTuner, Tuned, as_drive, effective_weight
from spikerig.models.ir.projections import Projection
from spikerig.models.quantization.compensation import Correlations, shares_inputs
from spikerig.support.arrays import Array

Levels: TypeAlias = Mapping[str, int]  # by the parts' names

# The levels are evenly spaced in the log-odds of the share that is removed, so they are closer near none and near all.
LOG_ODDS = np.linspace(-4, 4.6, 44)
SHARES = np.concatenate([[0], expit(LOG_ODDS)])
_LEVELS_CACHED = 16  # for each projection


class Pruner(ABC):
    """Prunes a float network.

    Args:
        tuner: Holds the network, and knows its layers and its bits.
        clips: The clips with which the layers are rounded.
        samples: Training inputs, on which the activity is measured.
        budget: The limits to meet.

    Attributes:
        keeps_shape: Whether the populations keep their sizes, so that a torch model can still hold the network.
    """

    keeps_shape: ClassVar[bool] = True

    def __init__(self, tuner: LayerTuner, clips: Clips, samples: Array, budget: Budget) -> None:
        self.net = tuner.net
        self.budget = budget
        self._tuner = tuner
        self._clips = clips

        sources = {projection.source for projection in self.net.projections}
        frames, self._messages = Recorder(self.net).summarise(samples, sources)
        incoming = [projection for name in tuner.layers for projection in self.net.incoming[name]]
        self._correlations = {
            projection: Correlations.measure(projection, frames[projection.source])
            for projection in incoming
            if shares_inputs(projection)
        }
        self._cached_projection = lru_cache(_LEVELS_CACHED * len(incoming))(self._pruned_projection)

    @property
    @abstractmethod
    def parts(self) -> Sequence[str]:
        """The names of what can be pruned."""

    @property
    def outer_parts(self) -> Sequence[str]:
        """The parts at the network's two ends, if it is usual to spare them."""
        return ()

    def prune(self, levels: Levels, compensate: bool) -> Tuned:
        """Return the network at these `levels`. With `compensate`, weights and biases make up for what is removed."""
        populations = dict(self.net.populations)
        projections = {projection: projection for projection in self.net.projections}
        for name in self._tuner.layers:
            neurons = self.net.neurons[name]
            for projection in self.net.incoming[name]:
                level = self._level_of(projection, levels)
                projections[projection], lost_drive = self._cached_projection(projection, level, compensate)
                if lost_drive is not None:
                    neurons = neurons.with_constant_drive(as_drive(lost_drive, projection, neurons.shape))
            populations[name] = neurons
        net = replace(self.net, populations=populations, projections=list(projections.values()))
        return Tuned(net, self._clips)

    @abstractmethod
    def estimate_load(self, levels: Levels) -> float:
        """Estimate the share of the budget that the network takes at these `levels`, without pruning it properly."""

    @abstractmethod
    def _level_of(self, projection: Projection, levels: Levels) -> int:
        """Return the level that decides the weights of a projection."""

    @abstractmethod
    def _pruned_weight(self, projection: Projection, level: int, compensate: bool) -> Array:
        """Return a projection's weights, with zeros for those removed. With `compensate`, the others change."""

    def _pruned_projection(
        self, projection: Projection, level: int, compensate: bool
    ) -> tuple[Projection, Array | None]:
        """Return a pruned projection and, if it is compensated, the mean drive that each of its rows has lost."""
        correlations = self._correlations.get(projection) if compensate else None
        original = effective_weight(projection)
        weight = self._pruned_weight(projection, level, compensate) if level else original
        if correlations is None:
            return replace(projection, weight=weight, exponent=0), None
        weight, _ = correlations.round(weight, self._clips[projection.target], self._tuner.weight_max)
        lost_drive = (original - weight).reshape(len(weight), -1) @ correlations.mean
        return replace(projection, weight=weight, exponent=0), lost_drive
