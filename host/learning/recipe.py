"""How to train, as plain data that loads without torch. `docs/training.md` explains the settings at more length."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from spikerig.support.arrays import as_count
from spikerig.support.errors import InputError, check_choice

DEFAULT_RATES = {"muon": 0.03, "sgd": 0.1}  # the peak learning rate of each optimiser
# Training leaves a population for `evolve` to cross: several sets of weights, its members. They can be checkpoints of
# one model, spread over the last training steps ("last") or taken at the ends of the last epochs ("epochs").
CHECKPOINT_POPULATIONS = ("last", "epochs")
# Or each member is fine-tuned separately: with its own weights on the time steps' losses ("time-ratios"), on its own
# part of the data ("parts"), or with its own mix of label smoothing, Mixup and learning rate ("finetune").
FINETUNED_POPULATIONS = ("time-ratios", "parts", "finetune")
POPULATIONS = CHECKPOINT_POPULATIONS + FINETUNED_POPULATIONS

# Named settings of the model and of the recipe. "paper" follows the paper on cosine annealing differential evolution
# (CADE), and its authors' code where the paper gives no value.
PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {
        "model": "sew34",
        "neuron": "lif",
        "surrogate": "sigmoid",
        "optimizer": "sgd",
        "epochs": 200,
        "batch_size": 128,
        "shift": 4,
        "flip": True,
        "mixup": 0.2,
        "autoaugment": True,
        "population": "epochs",
    },
}

_DEFAULT_SMOOTHING = 0.1
_MAX_MIXUP = 100
_MAX_TIME_WEIGHT_SUM = 1e9


@dataclass(frozen=True)
class Recipe:
    """The settings of a training run. What is left as None is chosen to suit the data and the other settings.

    Attributes:
        epochs: The number of passes over the data.
        least_steps: The least number of training steps in all. To reach it, each epoch repeats a small data set.
        batch_size: The number of samples in a training step, over all processes.
        optimizer: "muon" or "sgd".
        rate: The learning rate at the peak of its schedule.
        label_smoothing: The share of each label's probability that is spread over all the classes.
        time_weights: A weight for the loss of each time step. With none, the loss is that of the steps' mean logits.
        shift: The most pixels by which a picture is moved at random.
        flip: Whether half of the pictures are mirrored.
        mixup: The alpha of Mixup, which blends pairs of samples and their labels. 0 turns it off.
        autoaugment: Whether pictures are changed by AutoAugment's policy for CIFAR-10.
        augment: Whether the samples are changed at random at all.
        size: The pixels on the longer side, to which image files are resized.
        bits: The bits of each weight on the chip.
        population: How the sets of weights for `evolve` are made: one of `POPULATIONS`.
        members: The number of those sets.
        pretrain: Data to train on first, or a finished run whose model to go on from.
        finetune_epochs: The epochs of each fine-tuned member, or of the training that follows `pretrain`.
        seed: The seed of every random draw.
        quick_epochs: How many of the first epochs pass firing rates from layer to layer, and not each step's spikes.
        validate_every: The epochs between scores on the validation split. The last epoch is always scored.
        teacher: A pretrained ordinary network to learn from: its name on the Hugging Face hub, or its folder.

    Example:
        >>> recipe = Recipe(epochs=20, bits=4)
    """

    epochs: int = 10
    least_steps: int = 0
    batch_size: int | None = None
    optimizer: str = "muon"
    rate: float | None = None
    label_smoothing: float | None = None
    time_weights: Sequence[float] = ()
    shift: int | None = None
    flip: bool | None = None
    mixup: float = 0.0
    autoaugment: bool = False
    size: int | None = None
    bits: int = 8
    population: str = "last"
    members: int = 6
    pretrain: str | None = None
    finetune_epochs: int | None = None
    seed: int = 0
    augment: bool = True
    quick_epochs: int | None = None
    validate_every: int = 1
    teacher: str | None = None

    def __post_init__(self) -> None:
        check_choice("optimizer", self.optimizer, DEFAULT_RATES)
        check_choice("population", self.population, POPULATIONS)
        as_count(self.epochs, "epochs", least=1)
        as_count(self.quick_epochs or 0, "The number of quick epochs", most=self.epochs - 1)
        as_count(self.validate_every, "The number of epochs between validations", least=1)
        if self.finetune_epochs is not None:
            as_count(self.finetune_epochs, "The fine-tuning epochs", least=1)
        if self.batch_size is not None:
            as_count(self.batch_size, "The batch size", least=2)
        as_count(self.members, "The number of members, of which evolution needs four,", least=4, most=100)
        if self.shift is not None:
            as_count(self.shift, "shift")
        as_count(self.bits, "bits", least=2, most=8)
        as_count(self.seed, "seed")
        if not 0 < self.peak_rate <= 1:
            raise InputError(f"The rate must be above 0 and at most 1, not {self.rate}.")
        if not 0 <= self.smoothing < 1:
            raise InputError(f"Label smoothing must be at least 0 and below 1, not {self.label_smoothing}.")
        if not 0 <= self.mixup <= _MAX_MIXUP:
            raise InputError(f"Mixup's alpha must be from 0 to {_MAX_MIXUP}, not {self.mixup}.")
        if self.time_weights:
            has_usable_sum = 0 < sum(self.time_weights) < _MAX_TIME_WEIGHT_SUM
            if min(self.time_weights) < 0 or not has_usable_sum:
                raise InputError("No step's loss weight may be negative, and one must be positive.")

    @property
    def smoothing(self) -> float:
        """The label smoothing: `label_smoothing`, or else the usual amount. A teacher's targets are smooth already."""
        if self.label_smoothing is not None:
            return self.label_smoothing
        return 0.0 if self.teacher else _DEFAULT_SMOOTHING

    @property
    def peak_rate(self) -> float:
        """The learning rate at the peak of its schedule: `rate`, or else the optimiser's default."""
        return DEFAULT_RATES[self.optimizer] if self.rate is None else self.rate
