"""What a run gives back, and its `.npz` file."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.ir.readout import READOUTS, answers, scores
from spikerig.sim import signals
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError, check_choice
from spikerig.support.file_kinds import RECORDING
from spikerig.support.files import Spool, atomic_write, check_version
from spikerig.support.numpy_files import read_npz

VERSION = 1
VOLTAGE = ":voltage"
WEIGHTS = ":weights"


@dataclass(frozen=True, eq=False)
class Recording(Mapping[str, Array]):
    """What a run recorded. Index it by a population's name, or by "output".

    Attributes:
        activity: What each recorded population emitted, as (samples, steps, *shape) in the network's own time.
        output_name: The name of the network's output population.
        voltages: Each recorded population's voltages after any reset, if they were asked for.
        backend: The name of the backend that ran the network.
        origin: What was run: the network and its encoded input or, in a stored recording, their hashes.
        weights: Each plastic projection's final weights, as (samples, synapses).
        readout: The network's readout rule, by which `scores` and `predictions` read the output.
    """

    activity: Mapping[str, Array]
    output_name: str = "output"
    voltages: Mapping[str, Array] = field(default_factory=dict)
    backend: str = ""
    origin: tuple[Network, signals.Signals] | tuple[str, str] | None = field(default=None, repr=False)
    weights: Mapping[str, Array] = field(default_factory=dict)
    readout: str = "sum"

    def __post_init__(self) -> None:
        check_choice("readout", self.readout, READOUTS)

    @property
    def output(self) -> Array:
        """What the network's output population emitted."""
        return self["output"]

    @property
    def scores(self) -> Array:
        """Each output neuron's score, as (samples, neurons). By the rule "each", it is (samples, steps, neurons)."""
        return scores(self.output, self.readout)

    @property
    def predictions(self) -> Array:
        """The output neuron with the greatest score, for each sample. By the rule "each", it is (samples, steps)."""
        return answers(self.output, self.readout)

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
        arrays = members(self.activity, self.voltages, self.weights)
        write(path, arrays, self.output_name, self.backend, self.hashes, self.readout)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Recording:
        """Read a recording, or any `.npz` file whose arrays are named after populations."""
        arrays = read_npz(path)
        with zipfile.ZipFile(path) as npz:
            comment = npz.comment
        voltages = _take_suffixed(arrays, VOLTAGE)
        weights = _take_suffixed(arrays, WEIGHTS)
        if not comment.startswith(b'{"spikerig"'):
            return cls(arrays, voltages=voltages, weights=weights)
        try:
            header = json.loads(comment)["spikerig"]
            check_version(header, VERSION, path)
            origin = tuple(header["hashes"]) if header["hashes"] else None
            if header["output"] != "output":  # the file holds the output under both names
                del arrays["output"]
            return cls(
                arrays, header["output"], voltages, header["backend"], origin, weights, header.get("readout", "sum")
            )
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise InputError(f"{path} has a damaged header ({error!r}).") from None


def members(
    activity: Mapping[str, Array], voltages: Mapping[str, Array], weights: Mapping[str, Array]
) -> dict[str, Array]:
    """Name arrays as a recording's file does: voltages and weights get a suffix."""
    named = dict(activity)
    named |= {name + VOLTAGE: x for name, x in voltages.items()}
    named |= {name + WEIGHTS: x for name, x in weights.items()}
    return named


def _take_suffixed(arrays: dict[str, Array], suffix: str) -> dict[str, Array]:
    """Remove the arrays whose names end in `suffix`, and return them under their names without it."""
    keys = [key for key in arrays if key.endswith(suffix)]
    return {key.removesuffix(suffix): arrays.pop(key) for key in keys}


def write(
    path: str | os.PathLike[str],
    arrays: Mapping[str, Array | Spool],
    output: str,
    backend: str,
    hashes: tuple[str, str] | None,
    readout: str = "sum",
) -> None:
    """Write a recording's file, atomically.

    Args:
        path: Where to write.
        arrays: The arrays, named by `members`. Those that are too large for memory are temporary files (`Spool`).
        output: The name of the output population, which is stored as "output" too.
        backend: The name of the backend that ran the network.
        hashes: The SHA-256 of the network and of its input, if they are known.
        readout: The network's readout rule. A file that names none has the rule "sum".
    """
    header = {"version": VERSION, "backend": backend, "output": output, "hashes": hashes}
    if readout != "sum":
        header["readout"] = readout
    with (
        atomic_write(path, RECORDING) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as npz,
    ):
        npz.comment = json.dumps({"spikerig": header}).encode()  # np.load ignores the zip's comment
        for name, array in {"output": arrays[output], **arrays}.items():
            with npz.open(f"{name}.npy", "w", force_zip64=True) as member:
                if isinstance(array, Spool):
                    array.save(member)
                else:
                    np.save(member, array, allow_pickle=False)
