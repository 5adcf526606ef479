"""The work of `spikerig train --pretrain NET`: fine-tune any static network on the chip's grid, and save the run.

The *grid* is the few values that a weight can take on the chip. *Plain rounding* is what `quantize` makes of the
network without any data. It is the figure to beat, and the run keeps it if fine-tuning does not reach it on the
validation split. The test split decides nothing. `docs/fine-tuning.md` is the manual.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from spikerig.host.data import provenance
from spikerig.host.data.datasets import Dataset, absolute_name, with_labels_of
from spikerig.host.data.groups import Grouping
from spikerig.host.data.labels import numerals
from spikerig.host.data.sequences import load_for
from spikerig.host.data.splits import NO_LABEL, Split
from spikerig.host.learning import cluster, sequence_defaults, training
from spikerig.host.learning.augmentation import augment_pictures, with_picture_settings
from spikerig.host.learning.batches import Augmentation, Batches
from spikerig.host.learning.journal import Journal, claimed
from spikerig.host.learning.lava_forms import Changed, in_lava_form, lava_obstacles
from spikerig.host.learning.losses import Loss
from spikerig.host.learning.recipe import Recipe
from spikerig.host.learning.runs import MEASURES, FineTuning, Run, RunInfo, save_model, save_run
from spikerig.host.learning.scoring import check_data_units, fastest_target, measure_name, score
from spikerig.host.learning.sequence_augmentation import augmentation_for
from spikerig.host.learning.stage_runner import RunState, StageRunner
from spikerig.host.learning.stages import plan_stages
from spikerig.models.architectures.tunable import grid, roles
from spikerig.models.architectures.tunable.float_form import float_form
from spikerig.models.architectures.tunable.model import TunedNet, check_tunable
from spikerig.models.ir.network import Network
from spikerig.models.quantization import quantize
from spikerig.support import progress
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError, UnsupportedError
from spikerig.support.notices import notify

_DEFAULT_RATE = 0.003
_DEFAULT_BATCH_SIZE = 32
_SHARPNESS_BATCHES = 4  # on which the first factor from output to logits is fitted
_LOGIT_SPREADS = np.geomspace(0.5, 16, 21)  # the standard deviations of the logits that are tried


class Start(NamedTuple):
    """What is fine-tuned.

    Attributes:
        net: The network, in floats or in integers.
        keep_neurons: Whether it keeps even the features that Lava cannot run.
        parent: The run that it is from, if it is from one.
    """

    net: Network
    keep_neurons: bool = False
    parent: Run | None = None


def fine_tune(
    start: Start,
    source: str,
    out: Path,
    recipe: Recipe,
    overwrite: bool = False,
    on_read: Callable[[Dataset], None] | None = None,
    grouping: Grouping | None = None,
) -> Run:
    """Fine-tune a network on the data `source`. The other arguments are those of `training.train`.

    Example:
        >>> run = fine_tune(Start(net), "digits", Path("runs/a"), Recipe(bits=4))
        >>> run.info.fine_tuning["rounded_test_accuracy"]
    """
    check_tunable(start.net)
    with claimed(out, overwrite, recipe.members):
        if start.parent and grouping is None and start.parent.info.grouping:
            grouping = Grouping(**start.parent.info.grouping)
        as_read = load_for(start.net, source, grouping)
        net = _with_classes(start.net, as_read)
        data = _labelled_for(net, as_read, source)
        recipe = _recipe_for(net, data, recipe)
        split_seed = training.split_seed(as_read, recipe, start.parent)
        settings = training.decisive_settings(as_read, recipe)
        journal = Journal(out, {"network": net.digest, "keep_neurons": start.keep_neurons} | settings, overwrite)
        if on_read:
            on_read(as_read)

        learning_indices, validation = data.hold_out(split_seed)
        n_steps = _n_steps(net, data)
        floats, changes = _starting_form(net, start.keep_neurons, recipe.bits, n_steps)
        for change in changes:
            progress.say(f"Changed for Lava: {change}")
        model = TunedNet.on_grid(grid.plan_grid(floats, recipe.bits, n_steps), recipe.bits)
        rounded = _plain_rounding(net, floats, model, changes)
        baselines = _Baselines.measure(net, rounded, validation, data.test)
        measure = MEASURES[measure_name(validation)]
        progress.say(
            f"Before fine-tuning: validation {measure.title} {measure.show(baselines.source_validation)}, "
            f"and {measure.show(baselines.rounded_validation)} after plain rounding"
        )
        _fit_sharpness(model, data.train, learning_indices, recipe)

        stages = plan_stages(data, recipe, n_steps, pretraining_data=None, parent_digest=net.digest)
        runner = StageRunner(lambda _: copy.deepcopy(model), _augmentation(net, data), split_seed, journal)
        checkpoints, accuracy = _ending_with_best(runner.run(stages), model, validation, baselines.rounded_validation)
        chip = model.integer_network() if checkpoints.members else rounded

        summary = FineTuning(
            source_is_integer=net.integer,
            source_validation_accuracy=baselines.source_validation,
            source_test_accuracy=baselines.source_test,
            rounded_validation_accuracy=baselines.rounded_validation,
            rounded_test_accuracy=baselines.rounded_test,
            kept_rounding=not checkpoints.members,
            changes=changes,
            lava_obstacles=lava_obstacles(chip),
        )
        info = RunInfo(
            model.config if checkpoints.members else None,
            data=absolute_name(source),
            data_digest=as_read.digest(),
            seed=split_seed,
            bits=recipe.bits,
            clip=None,
            validation_accuracy=accuracy,
            test_accuracy=score(chip, data.test, fastest_target()).accuracy,
            training=checkpoints.history,
            settings=training.stored_settings(recipe, start.parent),
            measure=measure_name(data.train),
            grouping=asdict(grouping) if grouping else None,
            fine_tuning=summary,
        )
        if cluster.is_first():
            fingerprints = provenance.learned_from([data], start.parent)
            if checkpoints.members:
                save_model(out, info, fingerprints, model=model, checkpoints=checkpoints.members)
            else:
                save_run(out, info, fingerprints, floats=floats, net=rounded)
            journal.close()
        return Run(out, info)


class _Baselines(NamedTuple):
    """The accuracies before fine-tuning. They are measured first, so that unfit data is refused before any work."""

    source_validation: float
    source_test: float
    rounded_validation: float
    rounded_test: float

    @classmethod
    def measure(cls, net: Network, rounded: Network, validation: Split, test: Split) -> _Baselines:
        return cls(*(score(each, split).accuracy for each in (net, rounded) for split in (validation, test)))


def _with_classes(net: Network, data: Dataset) -> Network:
    """Name the outputs of a classifier that has no names for them, so that later commands match labels in one way."""
    n_outputs = net[net.output].size
    numbers = numerals(n_outputs)
    if data.train.is_regression or len(data.classes) > n_outputs:
        return net
    if net.classes and list(net.classes) != numbers:
        if list(data.classes) == numerals(len(data.classes)) and not set(data.classes) <= set(net.classes):
            notify(f"The data's classes are only numbered, so 0 is taken to be '{net.classes[0]}', and so on in order.")
        return net
    if set(data.classes) <= set(numbers):
        return replace(net, classes=numbers)
    if len(data.classes) < n_outputs:
        raise InputError(
            f"The data has {len(data.classes)} named classes, and the network has {n_outputs} outputs without names, "
            "so they cannot be matched. Give the network its classes, or name each class by its output's number."
        )
    notify(f"The network's outputs have no names, so they are taken to be, in order: {', '.join(data.classes)}.")
    return replace(net, classes=data.classes)


def _labelled_for(net: Network, data: Dataset, source: str) -> Dataset:
    """Check that the data suits `net`, and number its labels as the network's outputs."""
    if data.has_only_test_split:
        raise InputError(f"{source} has only a test split, and nothing may be trained on that.")
    check_data_units(net, data)
    data = with_labels_of(net, data)
    if data.train.is_regression:
        return data
    n_present = len(np.setdiff1d(data.train.y, [NO_LABEL]))
    if n_present < 2:
        raise InputError("The training data has only one class.")
    if n_present < len(net.classes):
        notify(f"The data has only {n_present} of the network's {len(net.classes)} classes, so it unlearns the others.")
    return data


def _takes_pictures(net: Network, data: Dataset) -> bool:
    return bool(net.steps) and data.train.x.ndim == 4 and not data.has_steps


def _n_steps(net: Network, data: Dataset) -> int:
    """Return the number of steps of the longest training sample."""
    (port,) = net.inputs.values()
    are_still = data.train.x.shape[1:] == port.shape
    return net.steps if net.steps and are_still else int(data.train.x.shape[1])


def _recipe_for(net: Network, data: Dataset, recipe: Recipe) -> Recipe:
    """Fill in the settings that were left open, and refuse those that do not fit."""
    if recipe.size is not None:
        raise InputError("--size does not apply to a network that is fine-tuned, whose input has a size already.")
    if _takes_pictures(net, data):
        recipe = with_picture_settings(recipe, data)
    elif recipe.shift is not None or recipe.flip is not None or recipe.autoaugment or recipe.teacher:
        raise InputError("--shift, --flip, --autoaugment and --teacher are for still pictures.")
    if recipe.mixup and (data.train.is_regression or data.train.labels_each_step):
        raise InputError("Mixup needs one class for each sample.")
    if recipe.time_weights or recipe.population == "time-ratios":
        raise InputError("A network that is fine-tuned is read by its own rule, so its loss has no weights for steps.")
    if data.has_steps:  # the batch and the smoothing are a recurrent model's, but fine-tuning needs fewer steps
        recipe = replace(sequence_defaults.recipe_for(data, recipe), least_steps=recipe.least_steps)
    batch_size = recipe.batch_size or max(_DEFAULT_BATCH_SIZE, 2 * cluster.size())
    return replace(recipe, batch_size=batch_size, rate=recipe.rate or _DEFAULT_RATE)


def _augmentation(net: Network, data: Dataset) -> Augmentation | None:
    """Without an encoder, nothing says which changes of a sequence would keep its label."""
    if _takes_pictures(net, data):
        return augment_pictures
    return augmentation_for(data) if net.encoder and data.has_steps else None


def _starting_form(net: Network, keep_neurons: bool, bits: int, n_steps: int) -> Changed:
    floats = float_form(net)
    if keep_neurons:
        return Changed(floats, [])
    return in_lava_form(floats, bits, n_steps)


def _plain_rounding(net: Network, floats: Network, model: TunedNet, changes: list[str]) -> Network:
    """Return the integer network that takes no data and no training.

    That is `net` itself if it fits the bits already, and else what `quantize` makes of `floats`. If `quantize` refuses,
    or only the model has a form that Lava runs, it is the untrained `model`'s.
    """
    untrained = model.integer_network()
    try:
        is_usable = net.integer and not changes and _fits_bits(net, model.bits)
        rounded = net if is_usable else quantize(floats, grid.CHIP, model.bits)
    except UnsupportedError:
        return untrained
    return untrained if len(lava_obstacles(rounded)) > len(lava_obstacles(untrained)) else rounded


def _fits_bits(net: Network, bits: int) -> bool:
    """Tell whether an integer network's learned weights fit `bits`, once their common power of two is taken out."""
    for position in roles.learned_projections(net):
        weight = net.projections[position].weight.astype(np.int64)
        all_bits = np.bitwise_or.reduce(weight, axis=None)
        reduced = weight // (all_bits & -all_bits)
        if reduced.min() < -(2 ** (bits - 1)) or reduced.max() >= 2 ** (bits - 1):
            return False
    return True


@torch.no_grad()
def _fit_sharpness(model: TunedNet, split: Split, indices: Array, recipe: Recipe) -> None:
    """Find the factor that makes the best logits of the output. With a wrong one, training would first undo itself."""
    if split.is_regression:
        model.fix_output_scale()
        return
    batches = Batches(split, indices, recipe, len(model.classes), torch.device("cpu"), augment=None)
    drawn = [batches.draw(step) for step in range(min(_SHARPNESS_BATCHES, batches.n_per_pass))]
    outputs = [model(batch.samples, by_step=True) for batch in drawn]
    spread = float(torch.cat([output.mean(0) for output in outputs]).std(correction=0)) or 1.0
    loss = Loss(split, recipe, model.readout)

    def total_loss(factor: float) -> float:
        return sum(float(loss(output * factor, batch)) for output, batch in zip(outputs, drawn, strict=True))

    model.log_sharpness.fill_(math.log(min(_LOGIT_SPREADS / spread, key=total_loss)))


def _ending_with_best(state: RunState, model: TunedNet, validation: Split, least: float) -> tuple[RunState, float]:
    """Load into `model` the member that the run ends on, and return its accuracy on the validation split.

    That is the final one or, if its accuracy is below `least`, the latest that reaches it. It comes last among the
    members of the state that is returned. If none reaches it, that state has no members, and the accuracy is `least`.
    """
    positions = dict.fromkeys([state.best.position, *reversed(range(len(state.members)))])
    for position in positions:
        model.load_state_dict(state.members[position])
        accuracy = score(model.integer_network(), validation, fastest_target()).accuracy
        if accuracy >= least:
            others = [member for index, member in enumerate(state.members) if index != position]
            return replace(state, members=[*others, state.members[position]]), accuracy
    return replace(state, members=[]), least
