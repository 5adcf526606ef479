"""The loss that training lowers: the cross-entropy for classes, and the squared error for real targets.

It reads a model's output over time by the rule that its network will be read by. Padding is left out, and so is every
step that has no label.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from spikerig.host.data.splits import NO_LABEL, Split
from spikerig.host.learning.batches import Batch
from spikerig.host.learning.recipe import Recipe
from spikerig.models.ir.readout import Readout
from spikerig.support.arrays import Array


class Loss:
    """The loss for one data set.

    Args:
        split: The training data. The errors of each real target are divided by that target's variance in it.
        recipe: The label smoothing, and any weights on the time steps.
        readout: The rule by which the output over time becomes an answer.
    """

    def __init__(self, split: Split, recipe: Recipe, readout: Readout) -> None:
        self.recipe = recipe
        self.readout = readout
        self._labels_each_step = split.labels_each_step
        self._spread = target_statistics(split)[1] if split.is_regression else None

    def __call__(self, output: Tensor, batch: Batch) -> Tensor:
        """Return the loss of a model's `output` for a batch, which is (steps, batch, outputs)."""
        if self._labels_each_step:
            return self._at_each_step(output, batch.targets, batch.lengths)
        if self.readout == "each":  # every step is held to its sample's label
            return self._at_each_step(output, _for_every_step(batch.targets, len(output)), batch.lengths)
        weights = self.recipe.time_weights
        if not weights or len(output) == 1:  # early epochs may have only one time step
            return self._of_answers(self._read_out(output, batch.lengths), batch.targets)
        weighted_losses = []
        for weight, output_at_time in zip(weights, output, strict=True):
            weighted_losses.append(weight / sum(weights) * self._of_answers(output_at_time, batch.targets))
        return torch.stack(weighted_losses).sum()

    def _read_out(self, output: Tensor, lengths: Tensor | None) -> Tensor:
        """Return each sample's answer. Classes go by the mean and not the sum, which ranks them the same."""
        n_steps, n_samples, _ = output.shape
        if lengths is None:
            if self.readout == "sum" and self._spread is None:
                return output.mean(0)
            lengths = torch.full((n_samples,), n_steps, device=output.device)
        if self.readout == "last":
            return output[lengths - 1, torch.arange(n_samples, device=output.device)]
        is_padding = _is_padding(n_steps, lengths).T[..., None]
        if self.readout == "max":
            return output.masked_fill(is_padding, -torch.inf).amax(0)
        total = output.masked_fill(is_padding, 0).sum(0)
        return total / lengths[:, None] if self._spread is None else total

    def _of_answers(self, answers: Tensor, targets: Tensor) -> Tensor:
        if self._spread is None:
            return nn.functional.cross_entropy(answers, targets, label_smoothing=self.recipe.smoothing)
        is_known = ~targets.isnan()
        differences = torch.where(is_known, answers - targets, 0)
        errors = differences / answers.new_tensor(self._spread)
        return errors.square().sum() / is_known.sum().clamp(min=1)

    def _at_each_step(self, output: Tensor, targets: Tensor, lengths: Tensor | None) -> Tensor:
        """`targets` are (batch, steps), or (batch, steps, outputs) if they are real numbers or probabilities."""
        output = output.transpose(0, 1)
        n_samples, n_steps, _ = output.shape
        if lengths is None:
            lengths = torch.full((n_samples,), n_steps, device=output.device)
        is_padding = _is_padding(n_steps, lengths)
        if self._spread is not None:
            return self._of_answers(output, targets.masked_fill(is_padding[..., None], torch.nan))
        if targets.is_floating_point():
            return self._of_answers(output[~is_padding], targets[~is_padding])

        labels = targets.masked_fill(is_padding, NO_LABEL)
        classes_second = output.transpose(1, 2)  # torch's softmax is slow along a short last axis
        total = nn.functional.cross_entropy(
            classes_second, labels, ignore_index=NO_LABEL, reduction="sum", label_smoothing=self.recipe.smoothing
        )
        return total / (labels != NO_LABEL).sum().clamp(min=1)


def target_statistics(split: Split) -> tuple[Array, Array]:
    """Return the mean and the standard deviation of each real target. One that does not vary gets a deviation of 1."""
    targets = np.ma.masked_invalid(split.y.reshape(-1, split.y.shape[-1]).astype(float))
    spread = targets.std(axis=0).filled(0)
    return targets.mean(axis=0).filled(0), np.where(spread > 0, spread, 1)


def _for_every_step(targets: Tensor, n_steps: int) -> Tensor:
    return targets.unsqueeze(1).expand(len(targets), n_steps, *targets.shape[1:])


def _is_padding(n_steps: int, lengths: Tensor) -> Tensor:
    """Return, as (batch, steps), which steps lie past the end of their sample."""
    return torch.arange(n_steps, device=lengths.device) >= lengths[:, None]
