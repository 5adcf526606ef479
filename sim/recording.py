"""What a run gives back, and its `.npz` file."""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from spikerig.models.arrays import Array
from spikerig.models.errors import InputError
from spikerig.models.files import atomic_write, check_version, existing_file
from spikerig.models.network import Network
from spikerig.sim import signals

VERSION = 1
_VOLTAGE, _WEIGHTS = ":voltage", ":weights"


@dataclass(frozen=True, eq=False)
class Recording(Mapping[str, Array]):
    """What populations emitted, by name, as (samples, steps, *shape) in the network's own time.

    `voltages` holds, if they were asked for, each LIF population's voltages after any reset. `weights` holds
    each plastic projection's final weights, as (samples, synapses).
    """

    activity: Mapping[str, Array]
    output_name: str = "output"
    voltages: Mapping[str, Array] = field(default_factory=dict)
    backend: str = ""
    # What was run: the network and its encoded input or, once stored, their hashes.
    origin: tuple[Network, signals.Signals] | tuple[str, str] | None = field(default=None, repr=False)
    weights: Mapping[str, Array] = field(default_factory=dict)

    @property
    def output(self) -> Array:
        """What the network's output population emitted."""
        return self["output"]

    @property
    def predictions(self) -> Array:
        """For each sample, the output neuron with the greatest sum over the steps."""
        totals = self.output.sum(axis=1)
        return np.asarray(totals.reshape(len(totals), -1).argmax(axis=1))

    @cached_property
    def hashes(self) -> tuple[str, str] | None:
        """The SHA-256 of the network and of its input, where they are known."""
        match self.origin:
            case (Network() as net, dict() as encoded):
                return net.digest, signals.digest(encoded)
            case (str() as network, str() as inputs):
                return network, inputs
        return None

    def __getitem__(self, name: str) -> Array:
        key = self.output_name if name == "output" else name
        if key not in self.activity:
            raise KeyError(f"'{name}' was not recorded: pass record='all', or a list of names.")
        return self.activity[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.activity)

    def __len__(self) -> int:
        return len(self.activity)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an `.npz` file that holds `output` and each recorded population."""
        arrays = {"output": self.output, **self.activity} | {k + _VOLTAGE: v for k, v in self.voltages.items()}
        arrays |= {name + _WEIGHTS: w for name, w in self.weights.items()}
        header = {
            "version": VERSION,
            "backend": self.backend,
            "output": self.output_name,
            "hashes": self.hashes,
        }
        with (
            atomic_write(path) as file,
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as npz,
        ):
            npz.comment = json.dumps({"spikerig": header}).encode()  # out of the way of np.load
            for name, array in arrays.items():
                with npz.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Recording:
        """Read a recording, or any `.npz` file whose arrays are named after populations."""
        arrays = read_npz(path)
        with zipfile.ZipFile(path) as npz:
            comment = npz.comment
        voltages, weights = (
            {key.removesuffix(suffix): arrays.pop(key) for key in list(arrays) if key.endswith(suffix)}
            for suffix in (_VOLTAGE, _WEIGHTS)
        )
        if not comment.startswith(b'{"spikerig"'):
            return cls(arrays, voltages=voltages, weights=weights)
        try:
            header = json.loads(comment)["spikerig"]
            check_version(header, VERSION, path)
            origin = tuple(header["hashes"]) if header["hashes"] else None
            if header["output"] != "output":
                del arrays["output"]
            return cls(arrays, header["output"], voltages, header["backend"], origin, weights)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise InputError(f"{path} has a damaged header ({error!r}).") from None


def read_npz(path: str | os.PathLike[str]) -> dict[str, Array]:
    """Read every array of an `.npz` file, without unpickling anything."""
    arrays = read_arrays(path)
    if not isinstance(arrays, dict):
        raise InputError(f"{path} holds one bare array, but an .npz file of named arrays is needed.")
    return arrays


def read_arrays(path: str | os.PathLike[str]) -> Array | dict[str, Array]:
    """Read an `.npy` file's array or an `.npz` file's arrays, without unpickling anything."""
    with existing_file(path).open("rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else {k: np.asarray(v) for k, v in loaded.items()}
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
            raise InputError(f"{path} is truncated, holds pickled objects, or is not a NumPy file.") from None
