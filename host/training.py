"""Train a SEW ResNet with surrogate gradients, and finish on the chip's integer grid."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from spikerig.host.data import BUILT_IN, Dataset, Split, load_data
from spikerig.host.muon import Muon
from spikerig.host.runs import Record, Run, check_vacant, save_run
from spikerig.host.scoring import score
from spikerig.models.arrays import as_count
from spikerig.models.errors import InputError
from spikerig.models.sew import SewResNet
from spikerig.models.sew_config import SewConfig
from spikerig.sim import progress

# Shares of the whole run.
_WARM_UP, _COOL_DOWN, _ON_GRID = 0.03, 0.7, 0.08
_CHECKPOINTS = 6
_LABEL_SMOOTHING = 0.1


@dataclass(frozen=True)
class Recipe:
    """How to train. `shift` is in pixels. What is left as None is made to suit the data and the epochs."""

    epochs: int = 10
    batch_size: int | None = None
    rate: float = 0.03
    shift: int | None = None
    flip: bool | None = None
    size: int | None = None
    bits: int = 8
    seed: int = 0

    def __post_init__(self) -> None:
        as_count(self.epochs, "epochs", 1)
        as_count(2 if self.batch_size is None else self.batch_size, "The batch size", 2)
        as_count(self.shift or 0, "shift")
        as_count(self.bits, "bits", 2, 8)
        as_count(self.seed, "seed")
        if not 0 < self.rate <= 1:
            raise InputError(f"The rate must be above 0 and at most 1, not {self.rate}.")


def train(source: str, out: Path, config: SewConfig, recipe: Recipe, overwrite: bool = False) -> Run:
    """Train on the data at `source`, on CUDA if there is one, and save the run in `out`."""
    check_vacant(out, overwrite)
    data = load_data(source, size=recipe.size)
    config, recipe = _suit(data, config, recipe)
    learning, validation = data.hold_out(recipe.seed)
    torch.manual_seed(recipe.seed)
    model = SewResNet(config, data.port(), data.classes, recipe.bits)
    trainer = _Trainer(model.to("cuda" if torch.cuda.is_available() else "cpu"), learning, recipe)
    history, began = [], time.perf_counter()
    for epoch in progress.track(range(1, recipe.epochs + 1), "Training"):
        loss = trainer.run_epoch()
        accuracy = score(model.integer_network(), validation).accuracy
        seconds = round(time.perf_counter() - began, 1)
        history.append({"epoch": epoch, "loss": loss, "validation_accuracy": accuracy, "seconds": seconds})
        progress.say(f"Epoch {epoch}/{recipe.epochs}: loss {loss:.3f}, validation accuracy {accuracy:.1%}")
    record = Record(
        config,
        data=source if source in BUILT_IN else str(Path(source).resolve()),
        data_digest=data.digest(),
        seed=recipe.seed,
        bits=recipe.bits,
        clip=model.clip,
        validation_accuracy=accuracy,
        test_accuracy=score(model.integer_network(), data.test).accuracy,
        training=history,
        settings={"training": asdict(recipe)},
    )
    return save_run(out, model.cpu(), trainer.checkpoints, record)


def _suit(data: Dataset, config: SewConfig, recipe: Recipe) -> tuple[SewConfig, Recipe]:
    """Fill in what the data decides."""
    x = data.train.x
    if len(np.unique(data.train.y)) < 2:
        raise InputError("The training data has only one class.")
    # Shifts slow learning down, and pay only in a run long enough to overfit.
    shift = min(x.shape[-2:]) // 12 * (recipe.epochs >= 20) if recipe.shift is None else recipe.shift
    if shift >= min(x.shape[-2:]):
        raise InputError(f"A shift of {shift} would move a {x.shape[-1]}x{x.shape[-2]} image out of sight.")
    recipe = replace(recipe, shift=shift, flip=data.mirrors if recipe.flip is None else recipe.flip)
    recipe = replace(recipe, batch_size=recipe.batch_size or (32 if len(x) < 10_000 else 64))
    return replace(config, steps=x.shape[1]) if x.ndim == 5 else config, recipe


class _Trainer:
    """The optimisers, their schedule, and the checkpoints of the last stretch."""

    def __init__(self, model: SewResNet, split: Split, recipe: Recipe) -> None:
        self.model, self.recipe, self.device = model, recipe, model.head.weight.device
        self.x, self.y = (torch.tensor(array, device=self.device) for array in split)
        self.batch_size = min(recipe.batch_size or 64, len(self.y))
        # Even the smallest data set takes enough steps to give `evolve` its checkpoints.
        self.epoch_steps = max(len(self.y) // self.batch_size, math.ceil(2 * _CHECKPOINTS / recipe.epochs))
        self.step, self.n_steps = 0, self.epoch_steps * recipe.epochs
        self.grid_step = self.n_steps - max(round(self.n_steps * _ON_GRID), _CHECKPOINTS)
        self.checkpoint_steps = set(np.linspace(self.grid_step, self.n_steps, _CHECKPOINTS + 1)[1:].round())
        self.checkpoints: list[dict[str, Tensor]] = []
        # The head reads firing rates, which are small, so its weights have further to go than the rest.
        groups = [{"params": [p for p in model.parameters() if p.ndim == 1], "lr": recipe.rate / 3}]
        groups.append({"params": [model.head.weight], "lr": recipe.rate})
        self.optimizers = [
            Muon([p for p in model.parameters() if p.ndim == 4], recipe.rate),
            torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True),
        ]
        self.schedules = [torch.optim.lr_scheduler.LambdaLR(o, self._share_of_rate) for o in self.optimizers]
        self.batches = self._batches()

    def run_epoch(self) -> float:
        """Train for one epoch, and return the mean loss."""
        losses = [self._learn() for _ in progress.track(range(self.epoch_steps), "  batches")]
        loss = float(torch.stack(losses).mean())
        if not math.isfinite(loss):
            raise InputError("The loss is no longer a number: lower --rate.")
        return loss

    def _learn(self) -> Tensor:
        if self.step == self.grid_step:
            # The statistics are about to freeze, so measure them afresh: the running means lag the weights.
            torch.optim.swa_utils.update_bn(islice(self.batches, min(self.epoch_steps, 32)), self.model)
            self.model.move_to_grid()
        x, y = next(self.batches)
        loss = nn.functional.cross_entropy(self.model(x), y, label_smoothing=_LABEL_SMOOTHING)
        self.model.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        for optimizer, schedule in zip(self.optimizers, self.schedules, strict=True):
            optimizer.step()
            schedule.step()
        self.step += 1
        if self.step in self.checkpoint_steps:
            self.checkpoints.append({key: x.to("cpu", copy=True) for key, x in self.model.state_dict().items()})
        return loss.detach()

    def _share_of_rate(self, step: int) -> float:
        return min((step + 1) / (_WARM_UP * self.n_steps), 1, (self.n_steps - step) / (_COOL_DOWN * self.n_steps))

    def _batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        size = self.batch_size
        while True:
            for batch in torch.randperm(len(self.y), device=self.device).unfold(0, size, size):
                yield _augment(self.x[batch], self.recipe.shift or 0, bool(self.recipe.flip)), self.y[batch]


def _augment(x: Tensor, shift: int, flip: bool) -> Tensor:
    """Move each sample by up to `shift` pixels, repeating its edge, and mirror half of them."""
    if not shift and not flip:
        return x
    lead = (len(x), *[1] * (x.ndim - 1))
    for axis in (-2, -1):
        n = x.shape[axis]
        places = torch.arange(n, device=x.device).view(n, *[1] * (-axis - 1))
        places = (places + torch.randint(-shift, shift + 1, lead, device=x.device)).clamp(0, n - 1)
        if flip and axis == -1:
            places = torch.where(torch.rand(lead, device=x.device) < 0.5, places, n - 1 - places)
        x = x.take_along_dim(places, axis)
    return x
