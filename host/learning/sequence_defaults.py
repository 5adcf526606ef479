"""The rules by which a recurrent model's settings follow from the shape of its data. `docs/sequences.md` lists them."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from spikerig.host.data.datasets import Dataset
from spikerig.host.learning import cluster
from spikerig.host.learning.recipe import Recipe
from spikerig.models.architectures.recurrent.config import RecurrentConfig
from spikerig.models.ir.readout import Readout


def readout_for(data: Dataset) -> Readout:
    """Return the rule by which the output becomes an answer. A real target must not grow with the length."""
    if data.train.labels_each_step:
        return "each"
    return "last" if data.train.is_regression else "sum"


def config_for(data: Dataset, config: RecurrentConfig) -> RecurrentConfig:
    """Fill in the settings of the model that were left open."""
    n_steps = _usual_length(data)
    return replace(
        config,
        layers=config.layers or 2,
        width=config.width or (64 if n_steps > 500 else 128),
        memory=config.memory or _within(n_steps // 3, 4, 150),
        longest_delay=config.longest_delay or _within(n_steps // 4, 1, 16),
    )


def recipe_for(data: Dataset, config: RecurrentConfig, recipe: Recipe) -> Recipe:
    """Fill in the settings of training that were left open."""
    batch_size = recipe.batch_size or max(_within(2**13 // _usual_length(data), 8, 32), 2 * cluster.size())
    least_steps = recipe.least_steps and math.ceil(30 * len(data.train.y) / batch_size)
    return replace(recipe, batch_size=batch_size, least_steps=least_steps)


def _usual_length(data: Dataset) -> int:
    lengths = data.train.lengths
    return int(data.train.x.shape[1] if lengths is None else np.mean(lengths))


def _within(value: int, least: int, most: int) -> int:
    return min(max(value, least), most)
