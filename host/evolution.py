"""Evolve a run's last checkpoints, scored on the engine as the integer network that will be deployed."""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spikerig.host import cade
from spikerig.host.data import load_data
from spikerig.host.runs import Run, check_vacant, save_run
from spikerig.host.scoring import Fitness, score
from spikerig.models.arrays import Array, as_count
from spikerig.models.errors import InputError
from spikerig.models.sew import SewResNet


class Outcome(NamedTuple):
    """The new run, and the accuracy of the network that it began with, at the same bits."""

    run: Run
    validation_accuracy_before: float
    test_accuracy_before: float


def evolve(
    run: Run,
    out: Path,
    schedule: cade.Schedule,
    *,
    bits: int | None = None,
    source: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> Outcome:
    """Select on the run's own validation split, and score the test split only once the choice is made."""
    check_vacant(out, overwrite)
    model, source = run.model(), source or run.record.data
    model.bits = run.record.bits if bits is None else as_count(bits, "bits", 2, 8)
    data = load_data(source, model.port.shape)
    if data.digest() != run.record.data_digest:
        raise InputError(f"{source} is not the data that {run.folder} was trained on, so its validation split is lost.")
    _, validation = data.hold_out(run.record.seed)

    def fitness(member: Array) -> Fitness:
        return score(_load(model, member).integer_network(), validation)

    first = model.integer_network()
    members = [_vector(run.model(path)) for path in run.checkpoints()]
    history = cade.evolve(members, fitness, schedule, np.random.default_rng(as_count(seed, "seed")))
    # The best goes last, as a run's final weights are its last checkpoint.
    ranked = [members[i] for i in sorted(range(len(members)), key=history[-1].scores.__getitem__)]
    checkpoints = [{key: x.clone() for key, x in _load(model, member).state_dict().items()} for member in ranked]
    record = replace(
        run.record,
        data=source if source == run.record.data else str(Path(source).resolve()),
        bits=model.bits,
        validation_accuracy=max(history[-1].scores).accuracy,
        test_accuracy=score(model.integer_network(), data.test).accuracy,
        evolution=[_summary(i, generation) for i, generation in enumerate(history)],
        settings={**run.record.settings, "evolution": {**asdict(schedule), "seed": seed}},
    )
    before = (score(first, split).accuracy for split in (validation, data.test))
    return Outcome(save_run(out, model, checkpoints, record), *before)


def _evolving(model: SewResNet) -> dict[str, Tensor]:
    """The weights and the batch statistics, without the count of batches."""
    return {key: x for key, x in model.state_dict().items() if x.is_floating_point()}


def _vector(model: SewResNet) -> Array:
    return torch.cat([x.flatten() for x in _evolving(model).values()]).numpy()


def _load(model: SewResNet, vector: Array) -> SewResNet:
    tensors = _evolving(model)
    parts = torch.from_numpy(vector).split([x.numel() for x in tensors.values()])  # type: ignore[no-untyped-call]
    for (key, x), part in zip(tensors.items(), parts, strict=True):
        x.copy_((part.abs() if key.endswith("running_var") else part).view(x.shape))
    return model


def _summary(index: int, generation: cade.Generation[Fitness]) -> dict[str, float]:
    best = max(generation.scores)
    return {
        "generation": index,
        "best_accuracy": best.accuracy,
        "mean_accuracy": float(np.mean([fitness.accuracy for fitness in generation.scores])),
        "best_loss": -best.log_likelihood,
        "accepted": generation.accepted,
    }
