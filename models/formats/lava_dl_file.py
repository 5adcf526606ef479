"""Read the layers of a lava-dl `.net` file, and refuse by name whatever is broken or too large.

The file is HDF5. Its group `layer` holds the groups `0`, `1` and so on, each with a `type` and its arrays. A layer
with neurons has their parameters in the group `neuron`.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from spikerig.support.arrays import Array, as_finite, as_shape, is_whole
from spikerig.support.errors import InputError
from spikerig.support.files import existing_file
from spikerig.support.hdf5 import read_apart, walk

MAX_BYTES = 2**31
MAX_LAYERS = 2000
_MAX_HDF5_ITEMS = 30 * MAX_LAYERS


class Fields:
    """The arrays of one group of the file. Each getter refuses a field that is missing or of the wrong form."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def __contains__(self, key: str) -> bool:
        return key in self._values

    @property
    def type(self) -> str:
        """The type of the layer or of the neurons."""
        texts = np.ravel(self._get("type"))
        if texts.size != 1 or not isinstance(texts[0], bytes):
            raise InputError("Its 'type' must be one word.")
        return texts[0].decode(errors="replace")[:40]

    def group(self, key: str) -> Fields:
        """Return the group called `key`."""
        if not isinstance(self._values[key], dict):
            raise InputError(f"Its '{key}' must be a group.")
        return Fields(self._values[key])

    def numbers(self, key: str, default: float | None = None) -> Array:
        """Return an array of finite numbers, in float64."""
        if key not in self and default is not None:
            return np.asarray(default, float)
        values = np.asarray(self._get(key))
        if values.dtype.kind not in "biuf" or not values.size:
            raise InputError(f"Its '{key}' must hold numbers.")
        return as_finite(values, f"Its '{key}'").astype(float)

    def number(self, key: str, default: float | None = None) -> float:
        """Return a field that holds one number."""
        values = self.numbers(key, default)
        if values.size != 1:
            raise InputError(f"Its '{key}' must be one number.")
        return float(values.item())

    def sizes(self, key: str, least: int = 1, default: int | None = None) -> list[int]:
        """Return a short list of whole numbers, such as a stride."""
        values = self.numbers(key, default).ravel()
        if len(values) > 3 or not is_whole(values) or values.min() < least or values.max() >= 2**31:
            raise InputError(f"Its '{key}' must be up to three whole numbers, of at least {least}.")
        return [int(value) for value in values]

    def pair(self, key: str, least: int = 1, default: int | None = None) -> tuple[int, int]:
        """Return a field that is given for the rows and the columns, or once for both."""
        values = self.sizes(key, least, default)
        return values[0], values[min(1, len(values) - 1)]

    def shape(self) -> tuple[int, ...]:
        """Return the shape of the layer's output, which is (C, H, W) for an image."""
        return as_shape(tuple(self.sizes("shape")))

    def _get(self, key: str) -> Any:
        if key not in self or isinstance(self._values[key], dict):
            raise InputError(f"It has no array '{key}'.")
        return self._values[key]


class Contents(NamedTuple):
    """The layers of a file in order, and its group `simulation`, which is empty if the file has none."""

    layers: list[Fields]
    simulation: Fields


def read_contents(path: Path) -> Contents:
    """Read the file in another process, since a damaged one can hang the HDF5 library."""
    tree = read_apart(_read_tree, existing_file(path))
    layers = tree.get("layer")
    if not isinstance(layers, dict) or not layers:
        raise InputError(f"{path} has no group 'layer' with layers in it, so it is not a lava-dl network.")
    if len(layers) > MAX_LAYERS:
        raise InputError(f"{path} has {len(layers):,} layers, and the limit is {MAX_LAYERS:,}.")
    numbers = [str(number) for number in range(len(layers))]
    for number in numbers:
        if not isinstance(layers.get(number), dict):
            raise InputError(f"{path} has {len(layers)} layers, but no group 'layer/{number}'.")
    simulation = tree.get("simulation")
    return Contents(
        layers=[Fields(layers[number]) for number in numbers],
        simulation=Fields(simulation if isinstance(simulation, dict) else {}),
    )


def _read_tree(path: Path) -> dict[str, Any]:
    try:
        with h5py.File(path, "r") as file:
            _check_size(path, file)
            return _as_dictionary(file)
    except (InputError, PermissionError):  # these are kinds of the errors below, with better messages
        raise
    except (OSError, KeyError, RuntimeError, TypeError, ValueError, AttributeError):
        raise InputError(f"{path} is truncated, or is not a lava-dl network, which is an HDF5 file.") from None


def _check_size(path: Path, root: h5py.Group) -> None:
    """Refuse a file that declares too much, before any of its arrays is read."""
    total_bytes = 0
    for count, (name, n_bytes) in enumerate(walk(path, root)):
        total_bytes += n_bytes
        if total_bytes > MAX_BYTES or count > _MAX_HDF5_ITEMS:
            raise InputError(f"{path}: with '{name}', it passes the limit of 2 GB and {MAX_LAYERS:,} layers.")


def _as_dictionary(group: h5py.Group) -> dict[str, Any]:
    return {key: _as_dictionary(item) if isinstance(item, h5py.Group) else item[()] for key, item in group.items()}
