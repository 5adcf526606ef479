"""The work of `spikerig train`: train a model, and save the run.

A *run* is the folder of results, and a *stage* is the training of one model. The *members* are the sets of weights that
a run leaves for `evolve` to cross.

`families.py` has all that depends on the kind of model. `stages.py` plans the run, `stage_runner.py` runs that plan,
and `trainer.py` takes the steps.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from spikerig.host.data import provenance
from spikerig.host.data.datasets import Dataset, absolute_name
from spikerig.host.data.front_ends import FrontEnd
from spikerig.host.data.groups import Grouping
from spikerig.host.data.splits import NO_LABEL
from spikerig.host.learning import cluster
from spikerig.host.learning.families import Family, family_of
from spikerig.host.learning.journal import Journal, claimed
from spikerig.host.learning.recipe import Recipe
from spikerig.host.learning.runs import Run, RunInfo, is_run, save_model
from spikerig.host.learning.scoring import fastest_target, measure_name, score
from spikerig.host.learning.stage_runner import StageRunner
from spikerig.host.learning.stages import Stage, plan_stages
from spikerig.host.learning.trainer import weights_of
from spikerig.models.architectures.tunable.config import TunedConfig
from spikerig.support.errors import InputError

if TYPE_CHECKING:
    from spikerig.models.architectures.catalog import Config, Model


def train(
    source: str,
    out: Path,
    config: Config,
    recipe: Recipe,
    overwrite: bool = False,
    on_read: Callable[[Dataset], None] | None = None,
    front_end: FrontEnd | None = None,
    grouping: Grouping | None = None,
) -> Run:
    """Train a model on `cluster.device()`, and return the finished run.

    Args:
        source: The name or the path of the data.
        out: The run's folder. An unfinished run there resumes.
        config: The model's shape. If `recipe.pretrain` is a run, that run's model takes its place.
        recipe: How to train.
        overwrite: Whether a finished run in `out`, or an unfinished one with other settings, may be replaced.
        on_read: A function that is shown the data before the training begins.
        front_end: Choices for the encoder of sounds, events or signals.
        grouping: How to find the groups, such as speakers, that no split may divide.

    Example:
        >>> run = train("digits", Path("runs/a"), SewConfig("sew-tiny"), Recipe(epochs=3))
        >>> net = run.network()
    """
    with claimed(out, overwrite, recipe.members):
        parent = None
        base_weights = None
        encoder = None
        if recipe.pretrain and is_run(recipe.pretrain):
            parent = Run.open(recipe.pretrain)
            parent_model = parent.model()
            if isinstance(parent_model.config, TunedConfig):
                raise InputError(f"{parent.folder} holds a fine-tuned network, which `fine_tuning.fine_tune` takes.")
            config = parent_model.config
            base_weights = weights_of(parent_model)
            encoder = parent.float_network().encoder

        family = family_of(config)
        data = family.load(source, replace(front_end or FrontEnd(), size=recipe.size), grouping, encoder)
        family = family.fitted(data)
        given_quick_epochs = recipe.quick_epochs
        recipe = _recipe_for(family, data, recipe)
        stages = _plan(family, data, recipe, parent)
        seed = split_seed(data, recipe, parent)
        # Only the first stage can have other data than `data`: that of pre-training.
        fingerprints = provenance.learned_from([stages[0].data, data], parent)
        # If the quick epochs are left to the default, an unfinished run keeps as many as it began with.
        settings = decisive_settings(data, replace(recipe, quick_epochs=given_quick_epochs))
        journal = Journal(out, {"model": asdict(family.config)} | settings, overwrite)
        if on_read:
            on_read(data)

        def build_model(stage: Stage) -> Model:
            return _new_model(family, stage.data, stage.recipe)

        state = StageRunner(build_model, family.augmentation(data), seed, journal).run(stages, base_weights)

        # The best member is the run's own model, and is kept as the last of its checkpoints.
        best_weights = state.members.pop(state.best.position)
        model = _new_model(family, data, recipe)
        model.load_pretrained(best_weights)
        model.clip = state.best.clip
        info = RunInfo(
            family.config,
            data=absolute_name(source),
            data_digest=data.digest(),
            seed=seed,
            bits=recipe.bits,
            clip=state.best.clip,
            validation_accuracy=state.best.accuracy,
            test_accuracy=score(model.integer_network(), data.test, fastest_target()).accuracy,
            training=state.history,
            settings=stored_settings(recipe, parent),
            measure=measure_name(data.train),
            grouping=asdict(grouping) if grouping else None,
        )
        if cluster.is_first():
            save_model(out, info, fingerprints, model=model, checkpoints=[*state.members, best_weights])
            journal.close()
        return Run(out, info)


def _recipe_for(family: Family[Any], data: Dataset, recipe: Recipe) -> Recipe:
    """Fill in the settings that the data decides, and refuse those that do not fit it."""
    labels = data.train.y
    if not data.train.is_regression and len(np.unique(labels[labels != NO_LABEL])) < 2:
        raise InputError("The training data has only one class.")
    return family.recipe_for(data, recipe)


def _plan(family: Family[Any], data: Dataset, recipe: Recipe, parent: Run | None) -> list[Stage]:
    """Plan the stages. `recipe.pretrain` is the `parent` run if there is one, and otherwise names data to load."""
    pretraining_data = None
    if recipe.pretrain and parent is None:
        pretraining_data = family.load_like(recipe.pretrain, data)
        _recipe_for(family, pretraining_data, recipe)  # only for its checks
    parent_digest = parent.info.data_digest if parent else None
    return plan_stages(data, recipe, family.n_time_steps(data), pretraining_data, parent_digest)


def split_seed(data: Dataset, recipe: Recipe, parent: Run | None) -> int:
    """Return the seed of the validation split.

    A `parent` that was trained on the same data passes its seed on. Another split would hold samples that it has seen.
    """
    if parent and parent.info.data_digest == data.digest():
        return parent.info.seed
    return recipe.seed


def stored_settings(recipe: Recipe, parent: Run | None) -> dict[str, Any]:
    """Return the settings for `run.json`. A teacher is named in every run that comes of one that had it."""
    return {"training": asdict(recipe), "teacher": recipe.teacher or (parent.info.teacher if parent else None)}


def decisive_settings(data: Dataset, recipe: Recipe) -> dict[str, object]:
    """Return all but the model that decides a run's result. An unfinished run resumes only if these are the same."""
    settings = asdict(recipe)
    if recipe.augment:  # a run that spikerig 0.1.0 began does not state this, and must still resume
        del settings["augment"]
    for name in ("quick_epochs", "teacher"):  # nor these
        if settings[name] is None:
            del settings[name]
    del settings["validate_every"]  # it changes only what is reported on the way
    return {"settings": settings, "data": data.digest(), "processes": cluster.size()}


def _new_model(family: Family[Any], data: Dataset, recipe: Recipe) -> Model:
    """Return a model for the data, whose random weights follow from the recipe's seed."""
    torch.manual_seed(recipe.seed)
    return family.new_model(data, recipe.bits)
