"""Train one model by gradient descent, and finish on the chip's integer grid.

The *grid* is the few values that a weight can take on the chip. For the last steps the model is *on the grid*: each
forward pass rounds the weights to it (quantisation-aware training).

The model may be any `Trainable`. A *step* here is one update of its weights, and not a time step of its neurons.
Every random draw follows from the seed and the step, so resuming from a saved state does not change the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spikerig.host.data.datasets import Split
from spikerig.host.learning import cluster
from spikerig.host.learning.batches import Augmentation, Batch, Batches
from spikerig.host.learning.losses import Loss
from spikerig.host.learning.optimizers import Optimizers
from spikerig.host.learning.recipe import Recipe
from spikerig.host.learning.replay import Replay
from spikerig.models.architectures.trainable import MAX_COARSE_BITS, Trainable
from spikerig.models.kernels.precision import has_fast_bfloat16
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError

# The share of the steps, at the end, that are taken on the chip's grid. Coarse weights need longer to settle there.
_SHARE_ON_GRID = 0.08
_SHARE_ON_COARSE_GRID = 0.3
_LATE_SHARE = 0.12  # of the steps, at the end, in which the augmentation may be milder

_MIN_SAMPLES_PER_PROCESS = 2  # a batch norm needs two samples for a variance
_MAX_STATISTICS_BATCHES = 32  # on which the batch norms are measured before they freeze


class Trainer:
    """Takes a model through the steps of a recipe, one call of `train_step` at a time.

    Args:
        model: The model, on the device that it is to train on.
        split: The training data.
        indices: Which of its samples to learn from.
        recipe: How to train. Its `members` is the number of checkpoints to keep.
        augment: The random changes that suit this kind of sample, such as `augment_pictures`, or a
            `SequenceAugmentation`.
        soft_targets: For each sample, a probability for each class, to learn in place of its label.

    Attributes:
        step: The number of steps taken so far.
        n_steps: The number of steps in all.
        steps_per_epoch: The number of steps after which `end_epoch` is due.
        grid_step: The step at which the model moves to the chip's grid.
        checkpoints: Copies of the weights from late in the training, for `evolve` to cross.
        total_loss: The sum of the losses of this epoch so far.

    Example:
        >>> trainer = Trainer(model, split, np.arange(len(split.y)), Recipe(epochs=3))
        >>> for _ in range(trainer.n_steps):
        ...     trainer.train_step()
        >>> net = model.integer_network()
    """

    def __init__(
        self,
        model: Trainable,
        split: Split,
        indices: Array,
        recipe: Recipe,
        augment: Augmentation | None = None,
        soft_targets: Array | None = None,
    ) -> None:
        self.model = model.train()
        self.recipe = recipe
        self.device = next(model.parameters()).device
        self.batches = Batches(
            split, indices, recipe, len(model.classes), self.device, augment if recipe.augment else None, soft_targets
        )
        if self.batches.batch_size < _MIN_SAMPLES_PER_PROCESS * cluster.size():
            raise InputError(
                f"A batch of {self.batches.batch_size} is too small: "
                f"each process needs {_MIN_SAMPLES_PER_PROCESS} samples of it."
            )

        # Even the smallest data set takes enough steps to give `evolve` its checkpoints.
        least_steps = max(2 * recipe.members, recipe.least_steps)
        self.steps_per_epoch = max(self.batches.n_per_pass, math.ceil(least_steps / recipe.epochs))
        self.n_steps = self.steps_per_epoch * recipe.epochs
        share_on_grid = _SHARE_ON_COARSE_GRID if recipe.bits <= MAX_COARSE_BITS else _SHARE_ON_GRID
        self.grid_step = self.n_steps - max(round(self.n_steps * share_on_grid), recipe.members)
        self.checkpoint_steps = self._plan_checkpoints()
        # The grid and the checkpoints must suit the network as it is deployed, with all its time steps.
        wanted_quick_steps = (recipe.quick_epochs or 0) * self.steps_per_epoch
        self._n_quick_steps = min(wanted_quick_steps, self.grid_step, self._start_of_checkpoints())

        self.step = 0
        self.checkpoints: list[dict[str, Tensor]] = []
        self.total_loss = torch.zeros((), device=self.device)
        self.loss = Loss(split, recipe, model.readout)
        self._parameters = list(model.parameters())
        self.optimizers = Optimizers(model, recipe, self.n_steps)
        # With several processes, calling the model through this wrapper averages their gradients.
        self._replica = nn.parallel.DistributedDataParallel(model) if cluster.size() > 1 else model
        self._replay: Replay | None = None

    def train_step(self) -> None:
        """Take one step."""
        if self.recipe.quick_epochs:
            self.model.pass_on_rates(self.step < self._n_quick_steps)
        if self.step in (self._n_quick_steps, self.grid_step):
            self._replay = None  # from here on the model computes something else
        if self.step == self.grid_step:
            self._move_to_grid()
        is_late = self.step >= self.n_steps * (1 - _LATE_SHARE)
        batch = self.batches.draw(self.step, cluster.rank(), cluster.size(), is_late)
        backpropagate = self._fastest_pass()
        loss = backpropagate(batch)
        if self.model.max_gradient_norm:
            nn.utils.clip_grad_norm_(self._parameters, self.model.max_gradient_norm, foreach=True)
        self.optimizers.update(self.step)

        self.step += 1
        self.total_loss += loss
        if self.step in self.checkpoint_steps:
            self.checkpoints.append(weights_of(self.model))

    def end_epoch(self) -> float:
        """Return the epoch's mean loss, and copy the first process's batch-norm statistics to the others."""
        self._check_finite()
        if cluster.size() > 1:
            for buffer in self.model.buffers():
                torch.distributed.broadcast(buffer, src=0)
        mean_loss = float(self.total_loss) / self.steps_per_epoch
        self.total_loss = torch.zeros_like(self.total_loss)
        return mean_loss

    def state_dict(self) -> dict[str, Any]:
        """Return all that has changed since the start. A state that has diverged is refused, so it is never saved."""
        self._check_finite()
        return {
            "step": self.step,
            "n_quick_steps": self._n_quick_steps,
            "total_loss": self.total_loss,
            "checkpoints": self.checkpoints,
            "model": self.model.state_dict(),
            "clip": self.model.clip,
            "optimizers": self.optimizers.state_dicts(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state` that `state_dict` returned."""
        self.step = state["step"]
        self._n_quick_steps = state.get("n_quick_steps", 0)  # a run that spikerig 0.1.0 began has none
        self.total_loss.copy_(state["total_loss"])
        self.checkpoints = state["checkpoints"]
        self.model.load_state_dict(state["model"])
        if state["clip"]:
            self.model.keep_to_grid(state["clip"])
        self.optimizers.load_state_dicts(state["optimizers"])

    def _fastest_pass(self) -> Callable[[Batch], Tensor]:
        """Return `_backpropagate`, or a replay of it where that is possible."""
        if self.device.type != "cuda" or not self.model.has_fixed_pass or cluster.size() > 1:
            return self._backpropagate
        if self._replay is None:
            self._replay = Replay(self._backpropagate)
        return self._replay

    def _backpropagate(self, batch: Batch) -> Tensor:
        """Give the parameters the gradients of the loss on `batch`, and return that loss."""
        for parameter in self._parameters:
            parameter.grad = None
        # On a CPU, the convolutions' kernels choose bfloat16 by themselves, and all else is quicker in float32.
        uses_bfloat16 = self.device.type == "cuda" and has_fast_bfloat16(self.device)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=uses_bfloat16):
            logits = self._replica(batch.samples, by_step=True)
            loss = self.loss(logits.float(), batch)
        loss.backward()
        return loss.detach()

    def _plan_checkpoints(self) -> set[int]:
        """Return the steps after which the weights are copied: evenly spaced, and ending with the final step."""
        evenly_spaced = np.linspace(self._start_of_checkpoints(), self.n_steps, self.recipe.members + 1)
        return {round(step) for step in evenly_spaced[1:]}

    def _start_of_checkpoints(self) -> int:
        """Return the first step of the stretch over which the checkpoints are spread."""
        if self.recipe.population == "epochs":
            return self.n_steps - self.recipe.members * self.steps_per_epoch
        return self.grid_step

    def _move_to_grid(self) -> None:
        # Any batch statistics are about to freeze, so measure them afresh: the running means lag behind the weights.
        n_batches = min(self.steps_per_epoch, _MAX_STATISTICS_BATCHES)
        samples = (self.batches.draw(step).samples for step in range(n_batches))
        torch.optim.swa_utils.update_bn(samples, self.model)
        self._check_finite()
        self.model.move_to_grid()

    def _check_finite(self) -> None:
        """Stop a run that has diverged. A NaN voltage fires no spike, so the loss alone can hide it."""
        sums = torch.stack([tensor.sum() for tensor in (self.total_loss, *self.model.parameters())])
        if not sums.isfinite().all():
            raise InputError("The loss or the weights are no longer numbers: lower --rate, and pass --overwrite.")


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Return a copy, on the CPU, of a model's weights and batch statistics."""
    return {key: tensor.to("cpu", copy=True) for key, tensor in model.state_dict().items()}
