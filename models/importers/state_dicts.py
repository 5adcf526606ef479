"""Load a checkpoint's state dict into a model, whatever its keys start with and whichever state it has kept.

A *prefix* is what a wrapper, such as a Lightning module, puts before every key of the model, as in `model.fc.weight`.
A neuron's *hidden state* is its voltage and its current after the last batch. Some libraries save it with the weights.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from spikerig.support.errors import InputError
from spikerig.support.notices import notify

_USUAL_PREFIXES = ("", "model.", "net.")  # in order of preference, where a file holds several copies of the model
_HIDDEN_STATE = ("mem", "syn", "spk", "syn_exc", "syn_inh", "v_mem", "i_syn", "v")
_BATCH_COUNTER = "num_batches_tracked"  # a batch norm's entry that only training uses
_SINABS_FLOOR = "min_v_mem"
_SNNTORCH_RESET = "reset_mechanism_val"
_SNNTORCH_RESET_NAMES = {0: "subtract", 1: "zero", 2: "none"}
_MAX_LISTED_KEYS = 6


class _Entry(NamedTuple):
    """A parameter or a buffer of the model."""

    tensor: Tensor
    owner: nn.Module | None
    name: str  # within its owner

    @property
    def is_snntorch_setting(self) -> bool:
        """Whether it is such a thing as a decay or a threshold, of which there may be one, or one for each neuron."""
        return hasattr(self.owner, _SNNTORCH_RESET)

    @property
    def is_optional(self) -> bool:
        """Older versions of snnTorch saved only those settings that were learned."""
        return self.is_snntorch_setting and not isinstance(self.tensor, nn.Parameter)

    def takes(self, saved: Tensor) -> bool:
        """Tell whether the shape of a saved tensor fits."""
        if self.tensor.numel() == 1 and (saved.numel() == 1 or self.is_snntorch_setting):
            return True
        return saved.shape == self.tensor.shape or (saved.numel() == 1 and self.is_snntorch_setting)


def without_wrappers(key: str) -> str:
    """Drop the `module.` of DataParallel and of containers, and the `_orig_mod.` of `torch.compile`."""
    return re.sub(r"\b(module|_orig_mod)\.", "", key)


def without_prefix(state: Mapping[str, Tensor], keys: Collection[str], origin: Path) -> Mapping[str, Tensor]:
    """Return the part of `state` that has a model's `keys` after one prefix, without that prefix.

    If no prefix has them all, the one that has the most is taken. A notice lists what is left out.
    """
    prefixes = {key[: dot.end()] for key in state for dot in re.finditer(r"\.", key)}
    n_found = {prefix: sum(prefix + key in state for key in keys) for prefix in ["", *sorted(prefixes)]}
    most = max(n_found.values())
    best = [prefix for prefix, count in n_found.items() if count == most]
    usual = [prefix for prefix in _USUAL_PREFIXES if prefix in best]
    if len(best) > 1 and not usual and most == len(keys):
        raise InputError(f"{origin} holds the model's keys several times, after {_abridged(best)}: save only one.")
    if not most:
        return state

    prefix = (usual or best)[0]
    if left_out := [key for key in state if not key.startswith(prefix)]:
        notify(
            f"The model was taken from the keys of {origin} that start with '{prefix}', and not {_abridged(left_out)}."
        )
    return {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}


def load_state(model: nn.Module, state: Mapping[str, Tensor], origin: Path) -> None:
    """Copy every weight of `state` into `model`, or list the keys that do not match. `origin` is the file's path."""
    model = _unwrapped(model, state)
    modules = {
        without_wrappers(f"{name}.").rstrip("."): module for name, module in model.named_modules(remove_duplicate=False)
    }

    def is_weight(key: str) -> bool:
        owner, _, name = key.rpartition(".")
        held = getattr(modules.get(owner), name, None)
        is_neuron = any(hasattr(modules.get(owner), mark) for mark in (_SNNTORCH_RESET, "v_mem", "v_threshold"))
        is_hidden_state = is_neuron and name in _HIDDEN_STATE and not isinstance(held, nn.Parameter)
        return name != _BATCH_COUNTER and not is_hidden_state

    entries = {}
    for full_key, tensor in model.state_dict(keep_vars=True).items():
        key = without_wrappers(full_key)
        owner, _, name = key.rpartition(".")
        if isinstance(tensor, Tensor) and is_weight(key):
            entries[key] = _Entry(tensor, modules.get(owner), name)

    state = without_prefix(state, [key for key, entry in entries.items() if not entry.is_optional], origin)
    saved = {key: tensor for key, tensor in state.items() if is_weight(key)}
    saved = _without_dropped_floors(saved, modules, origin)
    _check_keys(entries, saved, origin)
    for key, entry in entries.items():
        if key in saved:
            _copy(entry, saved[key], key, origin)
    if absent := [key for key in entries if key not in saved]:
        notify(
            f"{origin} lacks {_abridged(absent)}, as files of older snnTorch do, so the model's own values are used."
        )


def _unwrapped(model: nn.Module, state: Mapping[str, Tensor]) -> nn.Module:
    """Return the child that holds all of a model's weights, if the file was saved from that child alone."""
    keys = [without_wrappers(key) for key in model.state_dict()]
    if any(saved == key or saved.endswith(f".{key}") for key in keys[:1] for saved in state):
        return model
    for child in model.children():
        if keys and len(child.state_dict()) == len(keys):
            return _unwrapped(child, state)
    return model


def _without_dropped_floors(
    saved: Mapping[str, Tensor], modules: Mapping[str, nn.Module], origin: Path
) -> dict[str, Tensor]:
    """Leave out the floors of Sinabs layers that the model builds with `min_v_mem=None`, as `from_torch` advises."""
    dropped = []
    for key in saved:
        owner, _, name = key.rpartition(".")
        if name == _SINABS_FLOOR and getattr(modules.get(owner), name, "no such setting") is None:
            dropped.append(key)
    if dropped:
        notify(
            f"{origin} was trained with a floor under the voltage ({_abridged(dropped)}), and the model has none. "
            "Measure its accuracy again."
        )
    return {key: tensor for key, tensor in saved.items() if key not in dropped}


def _check_keys(entries: Mapping[str, _Entry], saved: Mapping[str, Tensor], origin: Path) -> None:
    # A lone number, such as the best accuracy so far, is no weight of any layer.
    extra = [key for key, tensor in saved.items() if key not in entries and ("." in key or tensor.ndim)]
    mismatches = {
        "missing": [key for key, entry in entries.items() if key not in saved and not entry.is_optional],
        "unexpected": extra,
        "of another shape": [key for key, entry in entries.items() if key in saved and not entry.takes(saved[key])],
    }
    faults = [f"{fault}: {_abridged(keys)}" for fault, keys in mismatches.items() if keys]
    if faults:
        raise InputError(f"The keys of {origin} do not match the model. {'; '.join(faults)}.")


def _copy(entry: _Entry, saved: Tensor, key: str, origin: Path) -> None:
    if not saved.isfinite().all() and (saved.isnan().any() or entry.tensor.isfinite().all()):
        raise InputError(f"{origin}: {key} holds NaN or infinite values.")
    if entry.name == _SNNTORCH_RESET:  # snnTorch chooses its equations when a neuron is made, and ignores this later
        if saved.numel() != 1 or int(saved) != int(entry.tensor):
            trained = _SNNTORCH_RESET_NAMES.get(int(saved.sum()))
            built = _SNNTORCH_RESET_NAMES[int(entry.tensor)]
            raise InputError(
                f"{origin} was trained with reset_mechanism='{trained}' in '{key.rpartition('.')[0]}', "
                f"but --model builds '{built}'."
            )
    elif entry.is_snntorch_setting:  # a threshold that was built as the integer 1 must not truncate a saved 0.5
        entry.tensor.data = saved.detach().to(entry.tensor.dtype if entry.tensor.is_floating_point() else saved.dtype)
    else:
        entry.tensor.data.copy_(saved.detach().reshape(entry.tensor.shape))


def _abridged(keys: Sequence[str]) -> str:
    listed = ", ".join(keys[:_MAX_LISTED_KEYS])
    n_unlisted = len(keys) - _MAX_LISTED_KEYS
    return f"{listed} and {n_unlisted} more" if n_unlisted > 0 else listed
