"""Turn a foreign checkpoint into a network. What a state dict cannot say must be given, and is never guessed."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from spikerig.host.interchange import from_torch
from spikerig.models.arrays import as_shape
from spikerig.models.errors import InputError
from spikerig.models.files import existing_file
from spikerig.models.interchange.checkpoints import load_state, read_state, rebuild_sew
from spikerig.models.network import Network
from spikerig.sim.recording import read_arrays


@dataclass(frozen=True)
class Description:
    """The options that say what a checkpoint's model is. `mean` and `std` are for pixels from 0 to 1."""

    factory: str | None = None
    join: str | None = None
    neuron: str | None = None
    tau: float = 2.0
    steps: int | None = None
    shape: Sequence[int] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    example: Path | None = None
    input_range: tuple[float, float] | None = None


def import_checkpoint(path: Path, given: Description) -> Network:
    """Rebuild the model, load its weights, and import it."""
    state = read_state(path)
    needed = [] if given.factory else ["join", "neuron"]
    needed += (
        []
        if given.example
        else ["shape"]
        if given.factory and not (given.mean or given.std)
        else ["shape", "mean", "std"]
    )
    needed += [] if given.factory or given.example else ["steps"]
    if absent := [f"--{name}" for name in needed if getattr(given, name) is None]:
        raise InputError(
            f"A checkpoint does not say what its model is: give {', '.join(absent)}, or --model file.py:factory."
        )
    if given.factory:
        if given.join or given.neuron:
            raise InputError("--model builds its own joins and neurons: leave --join and --neuron out.")
        model = _call_factory(given.factory)
        load_state(model, state, path)
    else:
        model = rebuild_sew(state, path, str(given.join).lower(), str(given.neuron).lower(), given.tau)
    steps = given.steps or getattr(model, "T", None)
    if given.example:
        if given.mean or given.std or given.shape:
            raise InputError("--example is what the model is fed, as it is: leave --shape, --mean and --std out.")
        return from_torch(model, read_arrays(given.example), steps, input_range=given.input_range)
    shape = as_shape(given.shape or ())
    noise = np.random.default_rng(0).random((2, *shape))
    if given.mean is None:
        low, high = given.input_range or (0, 1)
        return from_torch(model, low + noise * (high - low), steps, input_range=(low, high))
    mean, std = 255 * np.array(given.mean), 255 * np.array(given.std)
    return from_torch(model, np.rint(255 * noise), steps, input_range=(0, 255), mean=mean, std=std)


def _call_factory(reference: str) -> Any:
    """Run the user's own file, as `python file.py` would find its neighbours, and call its factory."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py"):
        raise InputError(f"--model takes file.py:factory, not '{reference}'.")
    path = existing_file(file).resolve()
    spec = importlib.util.spec_from_file_location(f"_spikerig_model_{path.stem}", path)
    if not (spec and spec.loader):
        raise InputError(f"{path} cannot be imported.")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    try:
        spec.loader.exec_module(module)
        model = getattr(module, name)()
    except Exception as error:  # noqa: BLE001 - the user's code may raise anything
        raise InputError(f"{reference} failed with {type(error).__name__}: {error}") from None
    if not hasattr(model, "state_dict"):
        raise InputError(f"{reference} must return a torch module, not {type(model).__name__}.")
    return model
