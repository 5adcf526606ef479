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

_LAYERS = 2
_WIDTH = 128
_WIDTH_FOR_LONG_SAMPLES = 64  # a step then takes a third of the time
_LONG_SAMPLE_STEPS = 500
_LENGTH_PER_MEMORY = 2
_MEMORY_RANGE = (4, 150)
_LENGTH_PER_DELAY = 4
_DELAY_RANGE = (1, 16)

_STEPS_PER_BATCH = 8192  # time steps, over all of a batch's samples
_FEWEST_BATCHES_PER_PASS = 60
_BATCH_SIZE_RANGE = (8, 32)
_UPDATES = 4000
_MOST_PASSES = 100


def readout_for(data: Dataset) -> Readout:
    """Return the rule by which the output becomes an answer. A real target must not grow with the length."""
    if data.train.labels_each_step:
        return "each"
    return "last" if data.train.is_regression else "sum"


def config_for(data: Dataset, config: RecurrentConfig) -> RecurrentConfig:
    """Fill in the settings of the model that were left open."""
    n_steps = mean_length(data)
    return replace(
        config,
        layers=config.layers or _LAYERS,
        width=config.width or (_WIDTH_FOR_LONG_SAMPLES if n_steps > _LONG_SAMPLE_STEPS else _WIDTH),
        memory=config.memory or _within(n_steps // _LENGTH_PER_MEMORY, *_MEMORY_RANGE),
        longest_delay=config.longest_delay or _within(n_steps // _LENGTH_PER_DELAY, *_DELAY_RANGE),
    )


def recipe_for(data: Dataset, recipe: Recipe) -> Recipe:
    """Fill in the settings of training that were left open. A recipe without `least_steps` keeps to its epochs."""
    n_samples = len(data.train.y)
    largest_useful = min(_STEPS_PER_BATCH // mean_length(data), n_samples // _FEWEST_BATCHES_PER_PASS)
    batch_size = recipe.batch_size or max(_within(largest_useful, *_BATCH_SIZE_RANGE), 2 * cluster.size())
    least_steps = recipe.least_steps
    if least_steps:
        least_steps = max(least_steps, min(_UPDATES, math.ceil(_MOST_PASSES * n_samples / batch_size)))
    smoothing = recipe.smoothing
    if recipe.label_smoothing is None and data.train.labels_each_step:
        smoothing = 0.0
    return replace(recipe, batch_size=batch_size, least_steps=least_steps, label_smoothing=smoothing)


def mean_length(data: Dataset) -> int:
    """Return the mean number of steps of the training samples."""
    lengths = data.train.lengths
    return int(data.train.x.shape[1] if lengths is None else np.mean(lengths))


def _within(value: int, least: int, most: int) -> int:
    return min(max(value, least), most)
