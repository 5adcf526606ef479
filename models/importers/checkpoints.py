"""Read a torch checkpoint without running any code that it holds.

A checkpoint is a *state dict*, which maps the name of each weight to a tensor. A training script often saves that in a
larger dictionary, beside such things as its command-line arguments. Or it pickles the whole model, of which only the
tensors are read. `state_dicts.py` loads the weights into a model.
"""

from __future__ import annotations

import argparse
import pickle
import re
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from spikerig.models.importers.state_dicts import without_wrappers
from spikerig.support.errors import InputError
from spikerig.support.files import existing_file

# The keys under which scripts save the state dict, and their arguments.
_STATE_KEYS = ("model", "net", "network", "state_dict", "model_state_dict", "model_state", "weights")
_ARGUMENT_KEYS = ("args", "hyper_parameters", "hparams", "config")
# Entries that may hold tensors, but no weights.
_TRAINING_KEY = re.compile(
    rf"(optim|(lr_)?sched|(grad_)?scaler|rng_state).*|callbacks|loops|{'|'.join(_ARGUMENT_KEYS)}"
)
_MAX_DEPTH = 8  # of nested dictionaries
_MAX_MODULES = 10_000  # in a model that was pickled whole


class Checkpoint(NamedTuple):
    """A checkpoint's weights, and what the training script's saved arguments say of the model, if anything.

    Attributes:
        state: The state dict, without what DataParallel and `torch.compile` put in its keys. The keys of nested
            dictionaries are joined by dots.
        join: How a SEW block joins its branch and its shortcut, from `args.connect_f`.
        steps: The number of steps in training, from `args.T`.
        architecture: The model's name, from `args.model` or `arch`.
    """

    state: dict[str, Tensor]
    join: str | None
    steps: int | None
    architecture: str | None


def read_checkpoint(path: Path) -> Checkpoint:
    """Read the checkpoint at `path`, which torch or safetensors wrote."""
    foreign = _foreign_names(existing_file(path))
    contents = _load(path, foreign)
    state = _find_state(contents)
    if not state and foreign:
        raise _would_run_code(path, foreign[0])
    if not state:
        raise InputError(f"{path} holds no state dict, alone or in a dictionary.")
    if not isinstance(contents, Mapping):
        contents = {}
    arguments = _find_arguments(contents)
    join = arguments.get("connect_f")
    steps = arguments.get("T")
    architecture = arguments.get("model") or arguments.get("arch") or contents.get("arch")
    return Checkpoint(
        state={without_wrappers(key): tensor for key, tensor in state.items()},
        join=join.lower() if isinstance(join, str) and join else None,
        steps=steps if isinstance(steps, int) and steps > 0 else None,
        architecture=architecture if isinstance(architecture, str) else None,
    )


class _Inert:
    """Takes the place of an object whose class the file names. It keeps its attributes as data, and does nothing."""

    saved_attributes: object = None

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.saved_attributes = state


class _PlainDictionary:
    """Takes the place of a class such as Lightning's `AttributeDict`, and makes a dictionary with the same items."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def _foreign_names(path: Path) -> list[str]:
    """List the classes and functions that the file names, apart from torch's own. None of them is imported."""
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError, IndexError, OSError):
        return []  # it is in another format or is damaged, which loading it shows


def _load(path: Path, foreign: list[str]) -> Any:
    """Load the file, with a harmless stand-in for each of the `foreign` names."""
    stand_ins = [(_PlainDictionary if "dict" in name.lower() else _Inert, name) for name in foreign]
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        # With `weights_only`, torch refuses every class but plain data and the ones that are allowed here.
        with torch.serialization.safe_globals([argparse.Namespace, *stand_ins]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if refused := re.search(r"GLOBAL (?P<name>\S+)", str(error)):
            raise _would_run_code(path, refused["name"]) from None
        if foreign:
            raise _would_run_code(path, foreign[0]) from None
        raise InputError(f"{path} is not a torch checkpoint.") from None
    except (SafetensorError, RuntimeError, EOFError, LookupError, ValueError, TypeError, AttributeError, OSError):
        if foreign:
            raise _would_run_code(path, foreign[0]) from None
        raise InputError(f"{path} is truncated, or is not a torch checkpoint.") from None


def _would_run_code(path: Path, name: str) -> InputError:
    return InputError(f"{path} would run code ({name}) as it loads: save model.state_dict() instead.")


def _find_state(contents: Any, depth: int = 0) -> dict[str, Tensor]:
    """Return the tensors under one of the usual keys or, if there are none, all but those of training."""
    if isinstance(contents, _Inert):
        return _state_of_module(contents)
    if not isinstance(contents, Mapping) or depth > _MAX_DEPTH:
        return {}
    for key in _STATE_KEYS:
        if state := _find_state(contents.get(key), depth + 1):
            return state

    state = {}
    for key, value in contents.items():
        if isinstance(value, Tensor):
            state[str(key)] = value
        elif key not in _STATE_KEYS and not _TRAINING_KEY.fullmatch(str(key)):
            state |= {f"{key}.{name}": tensor for name, tensor in _find_state(value, depth + 1).items()}
    return state


def _state_of_module(module: object) -> dict[str, Tensor]:
    """Return what `state_dict` would give for a module that was pickled whole. Any other object has no weights."""
    state = {}
    waiting = [("", module)]
    for count, (prefix, each) in enumerate(waiting):
        if count > _MAX_MODULES:  # as when a module holds itself
            return {}
        attributes = getattr(each, "saved_attributes", None)
        transient = _entry(attributes, "_non_persistent_buffers_set", set)
        tensors = _entry(attributes, "_parameters", dict) | _entry(attributes, "_buffers", dict)
        for name, tensor in tensors.items():
            if isinstance(tensor, Tensor) and name not in transient:
                state[f"{prefix}{name}"] = tensor.detach()
        waiting += [(f"{prefix}{name}.", child) for name, child in _entry(attributes, "_modules", dict).items()]
    return state


def _entry(attributes: object, name: str, kind: type) -> Any:
    """Return one of an object's saved attributes if it is of this `kind`, and otherwise an empty one of that kind."""
    value = attributes.get(name) if isinstance(attributes, Mapping) else None
    return value if isinstance(value, kind) else kind()


def _find_arguments(contents: Mapping[str, Any]) -> Mapping[str, Any]:
    for key in _ARGUMENT_KEYS:
        arguments = contents.get(key)
        if isinstance(arguments, argparse.Namespace):
            return vars(arguments)
        if isinstance(arguments, Mapping):
            return arguments
    return {}
