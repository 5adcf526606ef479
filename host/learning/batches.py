"""The batches that the trainer learns from. They may hold samples of any kind.

A batch depends only on the seed and on the number of its training step. So a run that resumes gets the very batches
that it would have had without the break.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from spikerig.host.data import splits
from spikerig.host.data.splits import Split
from spikerig.host.learning.recipe import Recipe
from spikerig.host.learning.sequence_augmentation import SequenceAugmentation
from spikerig.support.arrays import Array

# Takes a batch of samples and the recipe, and returns them with random changes. It draws on torch's global generator.
SampleAugmentation: TypeAlias = Callable[[Tensor, Recipe], Tensor]
Augmentation: TypeAlias = SampleAugmentation | SequenceAugmentation

_DEFAULT_BATCH_SIZE = 64
_BATCHES_SORTED_TOGETHER = 4  # with more, a batch would hold only the classes that have its length
_HIGH_PRIORITY = -1
_MAX_SHARE_OF_GPU = 0.25  # the data is kept on the GPU only if it takes less than this share of the free memory


class Batch(NamedTuple):
    """Some samples to learn from.

    Attributes:
        samples: The samples. Sequences are padded to the longest.
        targets: Their labels, as `Split.y` has them. After Mixup or from a teacher, each has a probability for
            each class.
        lengths: The number of steps of each sequence, if they may differ.
    """

    samples: Tensor
    targets: Tensor
    lengths: Tensor | None = None


class Batches:
    """Draws batches from some samples of a split, in a new random order on each pass over them.

    Args:
        split: The data.
        indices: Which of its samples to draw from.
        recipe: The batch size, the seed, and the settings of Mixup and of `augment`.
        n_classes: The number of classes.
        device: Where the batches are wanted.
        augment: The random changes that suit this kind of sample, if there are any.
        soft_targets: For each sample, a probability for each class, to give in place of its label.

    Attributes:
        batch_size: The number of samples in a batch, over all processes.
        n_per_pass: The number of batches in a pass. Samples that do not fill a last batch are left out of that pass.
    """

    def __init__(
        self,
        split: Split,
        indices: Array,
        recipe: Recipe,
        n_classes: int,
        device: torch.device,
        augment: Augmentation | None,
        soft_targets: Array | None = None,
    ) -> None:
        self.indices = indices
        self.recipe = recipe
        self.n_classes = n_classes
        self.device = device
        self.augment = augment
        self.batch_size = min(recipe.batch_size or _DEFAULT_BATCH_SIZE, len(indices))
        self.n_per_pass = len(indices) // self.batch_size

        self._split = split
        self._has_sample_classes = not (split.is_regression or split.labels_each_step)
        # Data that fits stays on the GPU. Any other is fetched a batch at a time, perhaps from disk.
        self._takes_sequences = split.lengths is not None or isinstance(augment, SequenceAugmentation)
        self._is_on_gpu = not self._takes_sequences and _fits_on_gpu(split, device)
        self._samples: Any = torch.tensor(split.x, device=device) if self._is_on_gpu else split.x
        targets = split.y if soft_targets is None else soft_targets
        self._targets: Any = torch.tensor(targets, device=device) if self._is_on_gpu else targets
        self._own_stream = torch.cuda.Stream(device, priority=_HIGH_PRIORITY) if self._is_on_gpu else None
        self._shuffled_pass: int | None = None
        self._shuffled_indices: Any = None

    def draw(self, step: int, rank: int = 0, n_processes: int = 1, is_late: bool = False) -> Batch:
        """Return the batch of a training `step`, or the share of it that falls to process `rank` of `n_processes`.

        `is_late` says that training is nearly over, which makes the changes to sequences milder.
        """
        if self._own_stream is None:
            return self._draw(step, rank, n_processes, is_late)
        # AutoAugment often waits for the GPU. On a stream of its own, it need not wait for the last training step too.
        with torch.cuda.stream(self._own_stream):
            batch = self._draw(step, rank, n_processes, is_late)
        main_stream = torch.cuda.current_stream(self.device)
        main_stream.wait_stream(self._own_stream)
        for tensor in batch:
            if tensor is not None:
                tensor.record_stream(main_stream)  # so that its memory is not used again while that stream reads it
        return batch

    def _draw(self, step: int, rank: int, n_processes: int, is_late: bool) -> Batch:
        pass_number, position = divmod(step, self.n_per_pass)
        first = position * self.batch_size
        whole_batch = self._order_of_pass(pass_number)[first : first + self.batch_size]
        own_share = whole_batch[rank::n_processes]

        seed = np.random.SeedSequence([self.recipe.seed, step, rank]).generate_state(1).item()
        _seed_torch(seed, self.device)

        if self._takes_sequences:
            batch = self._as_tensors(self._sequences(own_share, seed, is_late))
        else:
            batch = self._as_tensors((self._samples[own_share], self._targets[own_share]))
        if self.augment is not None and not isinstance(self.augment, SequenceAugmentation):
            batch = batch._replace(samples=self.augment(batch.samples, self.recipe))
        if self.recipe.mixup and self._has_sample_classes:
            return _mix_up(batch, self.recipe.mixup, self.n_classes)
        return batch

    def _sequences(self, indices: Array, seed: int, is_late: bool) -> splits.Batch:
        sequences = self._split.batch(indices)
        if isinstance(self.augment, SequenceAugmentation):
            augment = self.augment.milder() if is_late else self.augment
            return augment.apply(sequences, np.random.default_rng(seed))
        return sequences

    def _as_tensors(self, arrays: Iterable[Any]) -> Batch:
        return Batch(*(torch.as_tensor(array, device=self.device) for array in arrays))

    def _order_of_pass(self, pass_number: int) -> Any:
        """Return the indices in the order of this pass. The latest order is cached, on the same device as the data."""
        if pass_number != self._shuffled_pass:
            rng = np.random.default_rng([self.recipe.seed, pass_number])
            order = rng.permutation(self.indices)
            if self._split.lengths is not None:
                order = self._with_like_lengths_together(order, self._split.lengths, rng)
            self._shuffled_indices = torch.from_numpy(order).to(self.device) if self._is_on_gpu else order
            self._shuffled_pass = pass_number
        return self._shuffled_indices

    def _with_like_lengths_together(self, order: Array, lengths: Array, rng: np.random.Generator) -> Array:
        """Sort the samples of every few batches by length, so that less is padding. Then shuffle the batches."""
        order = order[: self.n_per_pass * self.batch_size]
        pool_numbers = np.arange(len(order)) // (_BATCHES_SORTED_TOGETHER * self.batch_size)
        batches = order[np.lexsort((lengths[order], pool_numbers))].reshape(self.n_per_pass, self.batch_size)
        return rng.permutation(batches).ravel()


def _seed_torch(seed: int, device: torch.device) -> None:
    """Seed torch's global generators. Seeding those of GPUs that are not in use would slow a small model's step."""
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)


def _fits_on_gpu(split: Split, device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return bool(split.x.nbytes < free_bytes * _MAX_SHARE_OF_GPU)


def _mix_up(batch: Batch, alpha: float, n_classes: int) -> Batch:
    """Blend each sample with the one before it, and their labels alike, with a weight drawn from Beta(alpha, alpha)."""
    own_weight = float(torch.distributions.Beta(alpha, alpha).sample())

    def blend(values: Tensor) -> Tensor:
        own = values.float()
        return own.roll(1, dims=0).lerp(own, own_weight)

    lengths = None if batch.lengths is None else batch.lengths.maximum(batch.lengths.roll(1))
    probabilities = batch.targets
    if not probabilities.is_floating_point():
        probabilities = torch.nn.functional.one_hot(batch.targets, n_classes)
    return Batch(blend(batch.samples), blend(probabilities), lengths)
