"""What training does differently for each family of models: SEW ResNets for pictures, and RSNNs for sequences.

A SEW ResNet is a spike-element-wise residual network, and an RSNN is a recurrent spiking neural network. The model
decides how data is read: an array of (samples, 100, 140) is pictures to the one, and 100 steps in time to the other.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Generic, TypeVar

import torch

from spikerig.host.data.datasets import Dataset, load_data
from spikerig.host.data.front_ends import FrontEnd
from spikerig.host.data.groups import Grouping
from spikerig.host.data.sequences import load_sequences
from spikerig.host.learning import sequence_defaults
from spikerig.host.learning.augmentation import augment_pictures, with_picture_settings
from spikerig.host.learning.batches import Augmentation
from spikerig.host.learning.losses import target_statistics
from spikerig.host.learning.recipe import Recipe
from spikerig.host.learning.sequence_augmentation import augmentation_for
from spikerig.models.architectures.recurrent.config import RecurrentConfig
from spikerig.models.architectures.recurrent.lowering import Task
from spikerig.models.architectures.recurrent.model import RecurrentNet
from spikerig.models.architectures.sew.config import SewConfig
from spikerig.models.architectures.sew.model import SewResNet
from spikerig.models.encoders import Encoder
from spikerig.support.errors import InputError

if TYPE_CHECKING:
    from typing import Any

    from spikerig.models.architectures.catalog import Config, Model

OwnConfig = TypeVar("OwnConfig")

# For pictures, the default batch is smaller for a small data set, so that an epoch still has many steps.
_LARGE_DATA_SAMPLES = 10_000
_SMALL_BATCH_SIZE = 32
_LARGE_BATCH_SIZE = 64
_QUICK_SHARE = 0.8  # of the epochs
_MIN_STEPS_FOR_QUICK_EPOCHS = 2000  # in a shorter run, too few training steps would be left to get used to spikes


@dataclass(frozen=True)
class Family(ABC, Generic[OwnConfig]):
    """A family of models, with the settings of one model in `config`."""

    config: OwnConfig

    @abstractmethod
    def load(self, source: str, front_end: FrontEnd, grouping: Grouping | None, encoder: Encoder | None) -> Dataset:
        """Read the data to train on. `encoder` is that of the run that is being fine-tuned, if there is one."""

    @abstractmethod
    def load_like(self, source: str, data: Dataset) -> Dataset:
        """Read data to pre-train on, in the form that `data` has."""

    @abstractmethod
    def fitted(self, data: Dataset) -> Family[OwnConfig]:
        """Return the family with the model's settings that `data` decides."""

    @abstractmethod
    def recipe_for(self, data: Dataset, recipe: Recipe) -> Recipe:
        """Fill in the settings of training that `data` decides, and refuse those that do not fit it."""

    @abstractmethod
    def augmentation(self, data: Dataset) -> Augmentation:
        """Return the random changes that suit `data`."""

    @abstractmethod
    def n_time_steps(self, data: Dataset) -> int:
        """Return the number of steps of the longest sample."""

    @abstractmethod
    def new_model(self, data: Dataset, bits: int) -> Model:
        """Return a model for `data`, whose weights are drawn from torch's global generator."""


def family_of(config: Config) -> Family[Any]:
    """Return the family of the model that `config` describes."""
    return Recurrent(config) if isinstance(config, RecurrentConfig) else Sew(config)


class Sew(Family[SewConfig]):
    """SEW ResNets, which take still pictures or frames."""

    def load(self, source: str, front_end: FrontEnd, grouping: Grouping | None, encoder: Encoder | None) -> Dataset:
        front_end.allow_only(["size"], "a SEW ResNet")
        data = load_data(source, size=front_end.size, grouping=grouping)
        if data.train.is_regression or data.train.labels_each_step or data.train.lengths is not None:
            raise InputError("A SEW ResNet takes samples of one length, with one class each: use --model rsnn.")
        return data

    def load_like(self, source: str, data: Dataset) -> Dataset:
        other = load_data(source, data.train.x.shape[-3:])
        if self.fitted(other) != self:
            raise InputError(f"The frames of {source} and those to fine-tune on differ in their steps.")
        return other

    def fitted(self, data: Dataset) -> Sew:
        """Frames of (samples, steps, C, H, W) get one time step each."""
        return Sew(replace(self.config, steps=data.train.x.shape[1])) if data.train.has_frames else self

    def recipe_for(self, data: Dataset, recipe: Recipe) -> Recipe:
        recipe = with_picture_settings(recipe, data)
        n_steps = self.fitted(data).config.steps
        if recipe.time_weights and len(recipe.time_weights) != n_steps:
            raise InputError(f"{n_steps} steps need as many loss weights, not {len(recipe.time_weights)}.")
        if recipe.quick_epochs and data.train.has_frames:
            raise InputError("--quick-epochs is for still pictures, since each frame needs a time step of its own.")
        default_batch_size = _SMALL_BATCH_SIZE if len(data.train.x) < _LARGE_DATA_SAMPLES else _LARGE_BATCH_SIZE
        batch_size = recipe.batch_size or default_batch_size
        if recipe.quick_epochs is None and self._gains_from_quick_epochs(data, recipe, batch_size):
            recipe = replace(recipe, quick_epochs=int(_QUICK_SHARE * recipe.epochs))
        return replace(recipe, batch_size=batch_size, label_smoothing=recipe.smoothing)

    def _gains_from_quick_epochs(self, data: Dataset, recipe: Recipe, batch_size: int) -> bool:
        """Tell whether this is a long run of the kind in which quick epochs were measured to gain."""
        is_long = recipe.epochs * (len(data.train.x) // batch_size) >= _MIN_STEPS_FOR_QUICK_EPOCHS
        is_plain = recipe.optimizer == "muon" and not recipe.pretrain and not recipe.finetune_epochs
        return is_long and is_plain and self.config.join == "add" and not data.train.has_frames

    def augmentation(self, data: Dataset) -> Augmentation:
        return augment_pictures

    def n_time_steps(self, data: Dataset) -> int:
        return self.config.steps

    def new_model(self, data: Dataset, bits: int) -> SewResNet:
        return SewResNet(self.config, data.port(), data.classes, bits, data.encoder)


class Recurrent(Family[RecurrentConfig]):
    """RSNNs, which take sequences of any length. `sequence_defaults.py` has the rules for their settings."""

    def load(self, source: str, front_end: FrontEnd, grouping: Grouping | None, encoder: Encoder | None) -> Dataset:
        if encoder:
            front_end.allow_only([], "a run that is fine-tuned, which keeps its own encoder")
        return load_sequences(source, front_end, grouping, encoder)

    def load_like(self, source: str, data: Dataset) -> Dataset:
        return load_sequences(source, encoder=data.encoder)

    def fitted(self, data: Dataset) -> Recurrent:
        return Recurrent(sequence_defaults.config_for(data, self.config))

    def recipe_for(self, data: Dataset, recipe: Recipe) -> Recipe:
        if recipe.shift is not None or recipe.flip is not None or recipe.autoaugment or recipe.teacher:
            raise InputError("--shift, --flip, --autoaugment and --teacher are for SEW ResNets, and not for an RSNN.")
        if recipe.time_weights or recipe.population == "time-ratios":
            raise InputError("An RSNN takes sequences of any length, so its loss has no weights for the time steps.")
        if recipe.mixup and (data.train.is_regression or data.train.labels_each_step):
            raise InputError("Mixup needs one class for each sample.")
        return sequence_defaults.recipe_for(data, recipe)

    def augmentation(self, data: Dataset) -> Augmentation:
        return augmentation_for(data)

    def n_time_steps(self, data: Dataset) -> int:
        return int(data.train.x.shape[1])

    def new_model(self, data: Dataset, bits: int) -> RecurrentNet:
        task = Task(data.port(), data.n_outputs, data.classes, sequence_defaults.readout_for(data), data.encoder)
        model = RecurrentNet(self.config, task, bits)
        if data.train.is_regression:
            mean, spread = target_statistics(data.train)
            model.head.mean.copy_(torch.tensor(mean))
            model.head.spread.copy_(torch.tensor(spread))
        return model
