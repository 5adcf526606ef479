"""Run the stages that `stages.py` plans, for any `Trainable` model, and save enough on the way to resume them.

A *stage* trains one model. Its weights become either the *base* that later stages start from, or *members* of the
population that `evolve` later crosses. The *journal* holds the saved state.
"""

from __future__ import annotations

import io
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

from spikerig.host.data.datasets import Split
from spikerig.host.learning import cluster
from spikerig.host.learning.batches import Augmentation
from spikerig.host.learning.journal import Journal
from spikerig.host.learning.recipe import CHECKPOINT_POPULATIONS
from spikerig.host.learning.runs import MEASURES
from spikerig.host.learning.scoring import check_data_units, fastest_target, measure_name, score
from spikerig.host.learning.stages import Stage
from spikerig.host.learning.teacher import Teacher
from spikerig.host.learning.trainer import Trainer, weights_of
from spikerig.models.architectures.trainable import Clips, Trainable
from spikerig.models.ir.network import Network
from spikerig.models.kernels import buffers
from spikerig.support import progress
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError

_BYTES_PER_NEURON_STEP = 16  # activity and gradients that training holds, per neuron, time step and sample


class BestMember(NamedTuple):
    """The member that has scored best on the validation split.

    `clip` is each layer's clipping limit for rounding its weights, and `position` is the index in `RunState.members`.
    """

    accuracy: float
    clip: Clips | None
    position: int


@dataclass
class RunState:
    """What a run has produced so far. The fields' names are keys of the file from which it resumes.

    Attributes:
        stage: The number of stages that are finished.
        base: The weights from which the next stage starts, if not from random ones.
        members: The population's weights.
        best: The best member so far.
        history: The loss, the validation accuracy and the time after each epoch that was validated.
        seconds: The time that training has taken.
    """

    stage: int = 0
    base: Mapping[str, Tensor] | None = None
    members: list[dict[str, Tensor]] = field(default_factory=list)
    best: BestMember = BestMember(accuracy=-math.inf, clip=None, position=0)  # noqa: RUF009
    history: list[dict[str, float]] = field(default_factory=list)
    seconds: float = 0.0


class StageRunner:
    """Trains the stages of one run.

    Args:
        build_model: Returns a new model, with random weights, for a stage's data and recipe.
        augment: The random changes that suit the kind of sample, if there are any.
        split_seed: The seed that sets the validation samples apart.
        journal: Where the state is saved and the curves are logged.
    """

    def __init__(
        self, build_model: Callable[[Stage], Trainable], augment: Augmentation | None, split_seed: int, journal: Journal
    ) -> None:
        self.build_model = build_model
        self.augment = augment
        self.split_seed = split_seed
        self.journal = journal
        self._earlier_epochs = 0  # those of the finished stages

    def run(self, stages: Sequence[Stage], base: Mapping[str, Tensor] | None = None) -> RunState:
        """Train the `stages`, starting from any `base` weights, or from where the journal says that they stopped."""
        state = RunState(base=base)
        trainer_state = None
        if self.journal.saved:
            state, trainer_state = _from_bytes(self.journal.saved)
        try:
            for stage in stages[state.stage :]:
                self._earlier_epochs = sum(earlier.recipe.epochs for earlier in stages[: state.stage])
                self._run_stage(stage, state, trainer_state)
                trainer_state = None  # it belonged to the stage that was interrupted
        finally:
            buffers.release()
        return state

    def _run_stage(self, stage: Stage, state: RunState, trainer_state: Mapping[str, Any] | None) -> None:
        """Train one stage, from any saved `trainer_state`, and add its results to `state`."""
        learning_indices, validation = stage.data.hold_out(self.split_seed)
        model = self.build_model(stage)
        if state.base:
            model.load_pretrained(state.base)
        floats = model.float_network()
        _check_memory(floats, stage)
        check_data_units(floats, stage.data)

        model.to(cluster.device())
        indices = learning_indices[stage.part]
        soft_targets = _taught_targets(stage, indices, len(model.classes))
        trainer = Trainer(model, stage.data.train, indices, stage.recipe, self.augment, soft_targets)
        if trainer_state:
            trainer.load_state_dict(trainer_state)
        self._take_steps(stage, trainer, validation, state)

        if stage.gives_members:
            _add_members(trainer, state)
        else:
            state.base = weights_of(model)
        state.stage += 1

    def _take_steps(self, stage: Stage, trainer: Trainer, validation: Split, state: RunState) -> None:
        """Take the trainer's remaining steps. Save after each validation, and in between when the journal asks."""
        start_time = time.perf_counter() - state.seconds
        for _ in progress.track(range(trainer.step, trainer.n_steps), stage.name.capitalize()):
            trainer.train_step()
            state.seconds = time.perf_counter() - start_time
            ends_epoch = trainer.step % trainer.steps_per_epoch == 0
            has_validated = ends_epoch and self._end_epoch(stage, trainer, validation, state)
            if has_validated or self.journal.is_due:
                self.journal.save(_to_bytes(state, trainer))

    def _end_epoch(self, stage: Stage, trainer: Trainer, validation: Split, state: RunState) -> bool:
        """End an epoch. If validation is due, score the integer network and report it. Return whether it was due."""
        loss = trainer.end_epoch()
        epoch = trainer.step // trainer.steps_per_epoch  # within this stage
        is_due = epoch % stage.recipe.validate_every == 0 or epoch == stage.recipe.epochs
        if not is_due:
            return False

        accuracy = score(trainer.model.integer_network(), validation, fastest_target()).accuracy
        figures = {"loss": loss, "validation_accuracy": accuracy}
        epoch_of_run = self._earlier_epochs + epoch
        state.history.append({"epoch": epoch_of_run, **figures, "seconds": round(state.seconds, 1)})

        measure = MEASURES[measure_name(validation)]
        self.journal.log(stage.name, epoch, figures)
        progress.say(
            f"{stage.name.capitalize()}, epoch {epoch}/{stage.recipe.epochs}: "
            f"loss {loss:.3f}, validation {measure.title} {measure.show(accuracy)}"
        )
        return True


def _taught_targets(stage: Stage, indices: Array, n_classes: int) -> Array | None:
    """Return the targets that the stage's teacher gives, if it has one."""
    if not stage.recipe.teacher:
        return None
    from spikerig.host.learning.distillation import soft_targets

    split = stage.data.train
    features = Teacher(stage.recipe.teacher).features(split.x, torch.device(cluster.device()))
    return soft_targets(features, split.y, indices, n_classes)


def _add_members(trainer: Trainer, state: RunState) -> None:
    """Add what a finished trainer gives to the population. Its final weights come last, and may be the new best."""
    if trainer.recipe.population in CHECKPOINT_POPULATIONS:
        state.members.extend(trainer.checkpoints)
    else:
        state.members.append(weights_of(trainer.model))
    accuracy = state.history[-1]["validation_accuracy"]
    if accuracy > state.best.accuracy:
        state.best = BestMember(accuracy, trainer.model.clip, position=len(state.members) - 1)


def _to_bytes(state: RunState, trainer: Trainer) -> bytes:
    fields = vars(state) | {"best": tuple(state.best)}  # torch loads a file safely only if it has none of our classes
    file = io.BytesIO()
    torch.save((fields, trainer.state_dict()), file)
    return file.getvalue()


def _from_bytes(saved: bytes) -> tuple[RunState, Mapping[str, Any]]:
    """Return the run's state and the trainer's, from what `_to_bytes` made of them."""
    fields, trainer_state = torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)
    fields["best"] = BestMember(*fields["best"])
    return RunState(**fields), trainer_state


def _check_memory(net: Network, stage: Stage) -> None:
    """Refuse at once a batch that is too large for the CPU's memory. The system would kill the process later."""
    if cluster.device() != "cpu":
        return
    n_neurons = sum(neurons.size for neurons in net.spiking.values())
    n_steps = net.steps or (stage.data.train.x.shape[1] if stage.data.has_steps else 1)
    n_neuron_steps = n_neurons * n_steps * (stage.recipe.batch_size or 1) // cluster.size()
    needed = n_neuron_steps * _BYTES_PER_NEURON_STEP
    free = psutil.virtual_memory().available
    if needed > free:
        raise InputError(
            f"Training takes about {needed / 1e9:,.0f} GB, and {free / 1e9:.1f} GB are free: "
            "lower --batch-size, --size or --width."
        )
