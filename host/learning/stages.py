"""Plan a training run as a list of stages. Each stage trains one model with one set of settings, its recipe.

A run must leave a *population* for `evolve` to cross: several sets of weights, which are its *members*. The plainest
run has one stage, whose last checkpoints are the members. Others first train a *base* model, on the same data or on
other data, and then fine-tune it: once, or once for each member.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spikerig.host.data.datasets import Dataset
from spikerig.host.learning.recipe import CHECKPOINT_POPULATIONS, Recipe
from spikerig.support.errors import InputError

# Fine-tuning on data that the base model has learned already is gentler, and may be shorter.
_FINETUNE_RATE_FACTOR = 0.3
_FINETUNE_EPOCHS_DIVISOR = 5

_MAX_LOG_TIME_RATIO = 2  # in "time-ratios", the last step's loss weighs from exp(-2) to exp(2) times the first's
# In "finetune", each member has each of these two settings either at this value or at 0.
_MEMBER_LABEL_SMOOTHING = 0.1
_MEMBER_MIXUP = 0.2


class Stage(NamedTuple):
    """One model's training.

    Attributes:
        name: What the progress bar and the curves call it.
        data: The data to learn from.
        recipe: How to train.
        gives_members: Whether its weights join the population. If not, they are the base of the later stages.
        part: Which of the training samples it learns from.
    """

    name: str
    data: Dataset
    recipe: Recipe
    gives_members: bool = False
    part: slice = slice(None)


def plan_stages(
    data: Dataset, recipe: Recipe, n_time_steps: int, pretraining_data: Dataset | None, parent_digest: str | None
) -> list[Stage]:
    """Return the stages of a run, in order.

    Args:
        data: The data that the run is for.
        recipe: The run's settings.
        n_time_steps: The number of time steps in a sample.
        pretraining_data: The data to train the base model on, if it is not `data`.
        parent_digest: If the base model comes from an earlier run, the digest of the data that it learned.
    """
    members_are_checkpoints = recipe.population in CHECKPOINT_POPULATIONS
    if parent_digest is not None:
        if recipe.quick_epochs:
            raise InputError("--quick-epochs is only for training that starts from random weights.")
        base_stages = []
        base_knows_data = parent_digest == data.digest()
    elif pretraining_data is not None:
        base_stages = [Stage("pre-training", pretraining_data, recipe)]
        base_knows_data = pretraining_data.digest() == data.digest()
    elif members_are_checkpoints:  # there is no base model
        base_stages = []
        base_knows_data = False
    else:
        base_stages = [Stage("training", data, recipe)]
        base_knows_data = True

    epochs = recipe.epochs
    rate = recipe.peak_rate
    if base_knows_data:
        rate *= _FINETUNE_RATE_FACTOR
        if base_stages:  # the base stage has already trained for the recipe's full epochs
            epochs = max(epochs // _FINETUNE_EPOCHS_DIVISOR, 1)
    member_recipe = replace(
        recipe,
        epochs=recipe.finetune_epochs or epochs,
        rate=rate,
        quick_epochs=0 if base_stages else recipe.quick_epochs,
    )

    if recipe.population == "epochs" and member_recipe.epochs < recipe.members:
        raise InputError(f"{recipe.members} members take as many epochs, and there are {member_recipe.epochs}.")
    if members_are_checkpoints:
        return [*base_stages, Stage("training", data, member_recipe, gives_members=True)]
    return base_stages + [_member_stage(i, data, member_recipe, n_time_steps) for i in range(recipe.members)]


def _member_stage(index: int, data: Dataset, recipe: Recipe, n_time_steps: int) -> Stage:
    """Return the stage that fine-tunes one member. The kind of population says what sets it apart from the others."""
    recipe = replace(recipe, seed=recipe.seed + index + 1)
    part = slice(None)
    if recipe.population == "parts":
        part = slice(index, None, recipe.members)
    elif recipe.population == "time-ratios":
        recipe = replace(recipe, time_weights=_time_weights(index, recipe.members, n_time_steps))
    else:
        recipe = _varied(recipe, index)
    return Stage(f"member {index + 1}", data, recipe, gives_members=True, part=part)


def _time_weights(index: int, n_members: int, n_time_steps: int) -> list[float]:
    """Weigh the losses of the time steps. The first member favours the early ones, and the last the late ones."""
    log_ratio = 2 * _MAX_LOG_TIME_RATIO * index / (n_members - 1) - _MAX_LOG_TIME_RATIO
    weights: list[float] = np.exp(np.linspace(0, log_ratio, n_time_steps)).tolist()
    return weights


def _varied(recipe: Recipe, index: int) -> Recipe:
    """Return the recipe of member `index` in a "finetune" population.

    Members come in groups of four: plain, with label smoothing, with Mixup, and with both. The groups learn at 1, 1/2,
    1/3... of the rate. If AutoAugment is on, only every third member keeps it.
    """
    group, combination = divmod(index, 4)
    return replace(
        recipe,
        label_smoothing=_MEMBER_LABEL_SMOOTHING if combination in (1, 3) else 0.0,
        mixup=_MEMBER_MIXUP if combination in (2, 3) else 0.0,
        rate=recipe.peak_rate / (1 + group),
        autoaugment=recipe.autoaugment and index % 3 == 0,
    )
