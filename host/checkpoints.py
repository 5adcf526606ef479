"""Turn another program's torch checkpoint into a network, for `spikerig export`.

A checkpoint holds weights, and at most a few hints of the model that they belong to. The command's options say the
rest. The model is then built, either as a SEW ResNet or by the user's own code, and imported with `from_torch`.

A SEW (spike-element-wise) ResNet is a spiking ResNet whose blocks combine the spikes of their branch and their
shortcut by a *join*, such as addition. The *official code* is that of the paper which introduced it.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from spikerig.host.checkpoint_checks import Score, check_variant, score_on
from spikerig.host.interchange import from_torch
from spikerig.models.importers.checkpoints import Checkpoint, read_checkpoint
from spikerig.models.importers.rebuilt_sew import RebuiltSew, has_event_layout, has_official_layout, rebuild_sew
from spikerig.models.importers.state_dicts import load_state
from spikerig.models.ir.network import Network
from spikerig.models.ir.readout import Readout
from spikerig.support import progress
from spikerig.support.arrays import Array, as_shape
from spikerig.support.errors import InputError
from spikerig.support.files import existing_file
from spikerig.support.numpy_files import read_arrays

_N_SCORED_SAMPLES = 64
_N_NOISE_IMAGES = 2
_PIXEL_MAX = 255
_USUAL_TAU = 2.0
_NEURONS_WITH_TAU = ("lif", "lif-decay-input")
_FRAME_RANKS = (3, 5)  # an example with a time axis is (N, T, F) or (N, T, C, H, W)


@dataclass(frozen=True)
class Description:
    """The options that say what a checkpoint's model is. Each is None where it was not given.

    Attributes:
        factory: "file.py:function", which builds the model. Without it, the model is a SEW ResNet.
        join: How that ResNet's blocks join their branch and their shortcut: "add", "and" or "iand".
        neuron: Its neurons: "if", "lif", "lif-decay-input" or "plif".
        tau: The time constant of its LIF neurons, in steps.
        steps: The number of steps for which each image is shown.
        shape: The shape of an image, as (C, H, W).
        mean: For each channel, the mean in the model's normalisation `(pixel - mean) / std`, for pixels from 0 to 1.
        std: For each channel, the standard deviation in that normalisation.
        example: An `.npy` file with a batch as the model takes it, in place of `shape`, `mean` and `std`.
        input_range: The least and the greatest value of the network's input.
        readout: The rule by which the network's output becomes an answer.
    """

    factory: str | None = None
    join: str | None = None
    neuron: str | None = None
    tau: float | None = None
    steps: int | None = None
    shape: Sequence[int] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    example: Path | None = None
    input_range: tuple[float, float] | None = None
    readout: str | None = None


class Imported(NamedTuple):
    """A checkpoint's network, and the evidence that this is the model that was trained.

    Attributes:
        network: The float network.
        from_file: The settings that the checkpoint states.
        assumed: The settings that the checkpoint does not state, and that come from the options or from defaults.
        fits_statistics: Whether the batch norms fit this variant of ResNet well, and better than any other.
        score: The network's score on labelled data, if any was given.
        example: The batch that the user gave as an example, if any.
    """

    network: Network
    from_file: dict[str, object]
    assumed: dict[str, object]
    fits_statistics: bool
    score: Score | None
    example: Array | None


def import_checkpoint(path: Path, given: Description, data: str | None = None) -> Imported:
    """Build the model that the options and the file describe, load its weights, and import it.

    Args:
        path: The checkpoint.
        given: The user's options.
        data: The name of a labelled data set, on some of whose test samples the network is scored.
    """
    checkpoint = read_checkpoint(path)
    description = _combine(given, checkpoint, path)
    _check_complete(description, takes_events=has_event_layout(checkpoint.state))
    example = _read_example(description.example) if description.example else None
    model = _build_model(description, checkpoint, path)
    steps = _choose_steps(description, model, checkpoint, example)
    net = _import_model(model, description, example, steps)
    if description.readout:
        net = replace(net, readout=cast("Readout", description.readout))

    score = None
    model_inputs = example
    if data:
        from spikerig.host.data.provenance import select_samples

        samples = select_samples(data, net, None, _N_SCORED_SAMPLES).split
        score = score_on(net, samples)
        if isinstance(model, RebuiltSew):
            (port,) = net.inputs.values()
            model_inputs = port.encode(samples.x, integer=False)

    fits_statistics = False
    if isinstance(model, RebuiltSew):
        fits_statistics = check_variant(model, str(description.join), checkpoint, path, net, model_inputs)

    from_file = _stated_settings(checkpoint, net)
    assumed = _assumed_settings(description, net, from_file)
    return Imported(net, from_file, assumed, fits_statistics, score, example)


def _combine(given: Description, checkpoint: Checkpoint, path: Path) -> Description:
    """Add what the file says to the options, and refuse a join that contradicts it."""
    join = given.join.lower() if given.join else None
    neuron = given.neuron.lower() if given.neuron else None
    if given.factory and (join or neuron or given.tau is not None):
        raise InputError("--model builds its own joins and neurons: leave --join, --neuron and --tau out.")
    if join and checkpoint.join and join != checkpoint.join:
        raise InputError(
            f"{path} was trained with the join '{checkpoint.join}' (args.connect_f), not '{join}': leave --join out."
        )
    if given.steps and checkpoint.steps and given.steps != checkpoint.steps:
        progress.say(f"{path} was trained with {checkpoint.steps} steps (args.T), and will run for {given.steps}.")
    if given.factory:
        return given

    if has_event_layout(checkpoint.state):
        if checkpoint.architecture in ("PlainNet", "SpikingResNet"):
            raise InputError(f"{path} holds a {checkpoint.architecture}, not a SEW one: give --model file.py:factory.")
        neuron = neuron or "plif"  # the only neuron of the official code for event cameras
    if not neuron and checkpoint.join and has_official_layout(checkpoint.state):
        neuron = "if"  # the only neuron of the official code for ImageNet
    tau = given.tau
    if neuron in _NEURONS_WITH_TAU:
        tau = _USUAL_TAU if tau is None else tau
    elif neuron and tau is not None:
        raise InputError(f"--tau is the time constant of a LIF neuron, and '{neuron}' has none to set: leave it out.")
    steps = given.steps
    if not steps and not given.example:  # an example may have a time axis, which then decides
        steps = checkpoint.steps
    return replace(given, join=join or checkpoint.join, neuron=neuron, tau=tau, steps=steps)


def _check_complete(description: Description, takes_events: bool) -> None:
    """Refuse a description that leaves something open, and name the options that are missing.

    A SEW network that `takes_events` is fed counts, which have no normalisation and no usual range.
    """
    if description.input_range and description.mean:
        raise InputError("With --mean and --std, the network takes pixels from 0 to 255: leave --input-range out.")
    if description.example and (description.mean or description.std or description.shape):
        raise InputError("--example is what the model is fed, as it is: leave --shape, --mean and --std out.")
    is_sew = not description.factory
    needed: dict[str, object] = {}
    if is_sew:
        needed["--join"] = description.join
        needed["--neuron"] = description.neuron
    if not description.example:
        needed["--shape"] = description.shape
        if is_sew and takes_events and not description.mean:
            needed["--input-range"] = description.input_range
        elif is_sew or description.mean or description.std:
            needed["--mean"] = description.mean
            needed["--std"] = description.std
        if is_sew:
            needed["--steps"] = description.steps

    if missing := [option for option, value in needed.items() if value is None]:
        raise InputError(
            f"The checkpoint does not say what its model is: give {', '.join(missing)}, or --model file.py:factory."
        )


def _read_example(path: Path) -> Array:
    example = read_arrays(path)
    if isinstance(example, dict):
        raise InputError(f"--example takes one array, in an .npy file, and {path} holds several.")
    return example


def _build_model(description: Description, checkpoint: Checkpoint, path: Path) -> Any:
    """Return the torch module, with the checkpoint's weights in it."""
    if not description.factory:
        tau = _USUAL_TAU if description.tau is None else description.tau
        return rebuild_sew(checkpoint.state, path, str(description.join), str(description.neuron), tau)
    model = _call_factory(description.factory)
    _check_factory_model(model, checkpoint, path)
    load_state(model, checkpoint.state, path)
    return model


def _call_factory(reference: str) -> Any:
    """Run the user's own file, and call the function in it. `reference` is "file.py:function"."""
    file_name, _, function_name = reference.rpartition(":")
    if not file_name.endswith(".py"):
        raise InputError(f"--model takes file.py:factory, not '{reference}'.")
    path = existing_file(file_name).resolve()
    spec = importlib.util.spec_from_file_location(f"_spikerig_model_{path.stem}", path)
    if not (spec and spec.loader):
        raise InputError(f"{path} cannot be imported.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.insert(0, str(path.parent))  # so that it can import its neighbours, as under `python file.py`
    try:
        spec.loader.exec_module(module)
        model = getattr(module, function_name)()
    except Exception as error:  # noqa: BLE001 - the user's code may raise anything
        raise InputError(f"{reference} failed with {type(error).__name__}: {error}") from None
    if not hasattr(model, "state_dict"):
        raise InputError(f"{reference} must return a torch module, not {type(model).__name__}.")
    return model


def _check_factory_model(model: Any, checkpoint: Checkpoint, path: Path) -> None:
    """Refuse a model whose own settings contradict the file."""
    steps = getattr(model, "T", None)
    if isinstance(steps, int) and checkpoint.steps and steps != checkpoint.steps:
        raise InputError(f"{path} was trained with {checkpoint.steps} steps (args.T), but --model builds {steps}.")
    for module in model.modules():
        # The official SEW code calls a block's join `connect_f`, and SpikingJelly calls it `cnf`.
        join = getattr(module, "connect_f", None) or getattr(module, "cnf", None)
        if isinstance(join, str) and checkpoint.join and join.lower() != checkpoint.join:
            raise InputError(
                f"{path} was trained with the join '{checkpoint.join}' (args.connect_f), "
                f"but --model builds '{join.lower()}'."
            )


def _choose_steps(description: Description, model: Any, checkpoint: Checkpoint, example: Array | None) -> int | None:
    """Take the steps from the options, or else from the model's own `T`, the example's time axis, or the file."""
    if steps := description.steps or getattr(model, "T", None):
        return steps
    if example is not None and example.ndim in _FRAME_RANKS:
        return None  # `from_torch` counts the frames
    return checkpoint.steps


def _import_model(model: Any, description: Description, example: Array | None, steps: int | None) -> Network:
    """Import the model on the user's example, or else on noise of the given shape."""
    if example is not None:
        return from_torch(model, example, steps, input_range=description.input_range)

    shape = as_shape(description.shape or ())
    noise = np.random.default_rng(0).random((_N_NOISE_IMAGES, *shape))
    if description.mean is None:
        low, high = description.input_range or (0, 1)
        return from_torch(model, low + noise * (high - low), steps, input_range=(low, high))

    # The network takes raw pixels, so the normalisation is scaled up to their range.
    pixels = np.rint(_PIXEL_MAX * noise)
    mean = _PIXEL_MAX * np.array(description.mean)
    std = _PIXEL_MAX * np.array(description.std)
    return from_torch(model, pixels, steps, input_range=(0, _PIXEL_MAX), mean=mean, std=std)


def _stated_settings(checkpoint: Checkpoint, net: Network) -> dict[str, object]:
    """List the settings that the network rests on and that the file states."""
    settings: dict[str, object] = {}
    if checkpoint.join:
        settings["join"] = checkpoint.join
    if checkpoint.steps and checkpoint.steps == net.steps:
        settings["steps"] = checkpoint.steps
    return settings


def _assumed_settings(description: Description, net: Network, stated: dict[str, object]) -> dict[str, object]:
    """List the settings that the network rests on and that the file does not state."""
    settings = {
        "model": description.factory or "a SEW ResNet",
        "join": description.join,
        "neuron": description.neuron,
        "tau": description.tau,
        "steps": net.steps,
        "mean": description.mean,
        "std": description.std,
    }
    if "join" in stated and not description.factory:  # a file that states a join is of a SEW ResNet
        del settings["model"]
    return {name: value for name, value in settings.items() if value is not None and name not in stated}
