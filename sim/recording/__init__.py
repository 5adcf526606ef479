"""What a run gives back, and its `.npz` file."""

from __future__ import annotations

import json
import math
import os
import zipfile
from collections import UserDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.ir.readout import READOUTS, scores
from spikerig.sim import signals
from spikerig.sim.recording.events import Events, PackedSpikes
from spikerig.support.arrays import Array, Shape, is_whole
from spikerig.support.errors import InputError, check_choice
from spikerig.support.file_kinds import RECORDING
from spikerig.support.files import Spool, atomic_write, check_version
from spikerig.support.numpy_files import read_npz
from spikerig.support.printout import Line, Part, Printable, Table, format_shape
from spikerig.support.text import counted

VERSION = 1
VOLTAGE = ":voltage"
WEIGHTS = ":weights"
_VALUES_AT_ONCE = 2**22  # of an array that is searched for spikes

Stored = TypeVar("Stored")  # the form in which activity is held


class Activity(UserDict[str, Any]):
    """Arrays by name, of which some are still `PackedSpikes`. Indexing one of those replaces it with its array."""

    def __getitem__(self, name: str) -> Array:
        stored: Array | PackedSpikes = self.data[name]
        if isinstance(stored, PackedSpikes):
            stored = stored.array()
            self.data[name] = stored
        return stored


@dataclass(frozen=True, eq=False, repr=False)
class Recording(Printable, Mapping[str, Array]):
    """What a run recorded. Index it by a population's name, or by "output". It prints as a table.

    A long run on the engine keeps its spikes packed, and makes a population's array only when that is first indexed.
    `events`, `counts` and `save` need no array.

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
        output = self._stored("output")
        if self.readout == "sum" and isinstance(output, PackedSpikes):
            counts = output.counts()
            return counts.reshape(len(counts), -1).astype(np.uint)  # the type in which NumPy sums bytes
        return scores(self.output, self.readout)

    @property
    def predictions(self) -> Array:
        """The output neuron with the greatest score, for each sample. By the rule "each", it is (samples, steps)."""
        return np.asarray(self.scores.argmax(axis=-1))

    def events(self, name: str = "output") -> Events:
        """List a population's spikes, as three arrays: the sample, the step and the neuron of each.

        Example:
            >>> samples, steps, neurons = recording.events("hidden")
            >>> plt.scatter(steps[samples == 0], neurons[samples == 0])
        """
        spikes = self._spikes(name)
        if isinstance(spikes, PackedSpikes):
            return spikes.events()
        return Events.at(np.flatnonzero(spikes), spikes.shape)

    def events_in(self, name: str, sample: int, steps: range) -> Iterator[Events]:
        """List a population's spikes in some consecutive `steps` of one `sample`, in pieces that take little memory."""
        spikes = self._stored(name)
        _, n_steps, *shape = spikes.shape
        size = math.prod(shape)
        start = (sample * n_steps + steps.start) * size
        if isinstance(spikes, PackedSpikes):
            for positions in spikes.positions_in(range(start, start + len(steps) * size)):
                yield Events.at(positions, spikes.shape)
            return
        window = spikes[sample, steps.start : steps.stop]
        steps_at_once = max(_VALUES_AT_ONCE // size, 1)
        for first in range(0, len(window), steps_at_once):
            positions = np.flatnonzero(window[first : first + steps_at_once] != 0)
            yield Events.at(start + first * size + positions, spikes.shape)

    def shape_of(self, name: str = "output") -> Shape:
        """Return the shape of a population's array, which is (samples, steps, *shape), without making the array."""
        return self._stored(name).shape

    def has_spikes(self, name: str = "output") -> bool:
        """Tell whether a population is a spiking one. Without the network, that is one that emitted only 0 and 1."""
        stored = self._stored(name)
        if self.network is not None:
            return self.network[self._key(name)].emits_spikes
        return isinstance(stored, PackedSpikes) or (stored.dtype.kind in "biuf" and _are_spikes(stored))

    @property
    def network(self) -> Network | None:
        """The network that was run. A recording that was read from a file has only its hash."""
        if self.origin and isinstance(self.origin[0], Network):
            return self.origin[0]
        return None

    def printout(self) -> list[Part]:
        """Return a sentence on the run, and a table with a row for each recorded population."""
        shapes = {self.shape_of(name)[:2] for name in self}
        sentence = "A recording"
        if len(shapes) == 1 and len(extent := shapes.pop()) == 2:  # a user's own file may hold any arrays
            n_samples, n_steps = extent
            sentence += f" of {counted(n_samples, 'sample')} of {counted(n_steps, 'step')}"
        if self.backend:
            sentence += f", made on {self.backend}"
        header = ["Population", "Shape", ">Emitted", ">Spikes per neuron and step", "Voltages"]
        parts: list[Part] = [Line(f"{sentence}."), Table(header, [self._row(name) for name in self]).shortened()]
        if self.weights:
            parts.append(Line(f"It holds the learned weights of: {', '.join(self.weights)}."))
        return parts

    def _row(self, name: str) -> list[str]:
        stored = self._stored(name)
        n_values = math.prod(stored.shape)
        rate = ""
        if isinstance(stored, PackedSpikes):
            emitted = counted(stored.n_spikes, "packed spike")
            rate = f"{stored.n_spikes / n_values:.3g}"
        elif not n_values or stored.dtype.kind not in "biuf":
            emitted = "no numbers"
        elif self.has_spikes(name):
            n_spikes = int(np.count_nonzero(stored))
            emitted = counted(n_spikes, "spike")
            rate = f"{n_spikes / n_values:.3g}"
        else:
            emitted = f"values from {stored.min():.6g} to {stored.max():.6g}"
        return [name, format_shape(stored.shape[2:]), emitted, rate, "yes" if name in self.voltages else "no"]

    def counts(self, name: str = "output") -> Array:
        """Count the spikes of each neuron of a population, as (samples, *shape)."""
        spikes = self._spikes(name)
        if isinstance(spikes, PackedSpikes):
            return spikes.counts()
        return np.asarray(spikes.sum(axis=1, dtype=np.int64))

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
        return self.activity[self._key(name)]

    def __contains__(self, name: object) -> bool:
        return (self.output_name if name == "output" else name) in self.activity

    def __iter__(self) -> Iterator[str]:
        return iter(self.activity)

    def __len__(self) -> int:
        return len(self.activity)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an `.npz` file that holds `output` and each recorded population."""
        arrays = members({name: self._stored(name) for name in self}, self.voltages, self.weights)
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

    def _key(self, name: str) -> str:
        if name not in self:
            raise KeyError(f"'{name}' was not recorded: pass record='all', or a list of names.")
        return self.output_name if name == "output" else name

    def _stored(self, name: str) -> Array | PackedSpikes:
        """Return a population's activity as it is held, without unpacking it."""
        stored = self.activity.data if isinstance(self.activity, Activity) else self.activity
        return stored[self._key(name)]

    def _spikes(self, name: str) -> Array | PackedSpikes:
        stored = self._stored(name)
        if not isinstance(stored, PackedSpikes) and not _are_spikes(stored):
            raise InputError(f"'{name}' emitted values other than 0 and 1, which are not spikes: index it instead.")
        return stored


def members(
    activity: Mapping[str, Stored], voltages: Mapping[str, Array], weights: Mapping[str, Array]
) -> dict[str, Stored | Array]:
    """Name arrays as a recording's file does: voltages and weights get a suffix."""
    named: dict[str, Stored | Array] = dict(activity)
    named |= {name + VOLTAGE: x for name, x in voltages.items()}
    named |= {name + WEIGHTS: x for name, x in weights.items()}
    return named


def _are_spikes(activity: Array) -> bool:
    return bool(activity.min(initial=0) >= 0 and activity.max(initial=0) <= 1 and is_whole(activity))


def _take_suffixed(arrays: dict[str, Array], suffix: str) -> dict[str, Array]:
    """Remove the arrays whose names end in `suffix`, and return them under their names without it."""
    keys = [key for key in arrays if key.endswith(suffix)]
    return {key.removesuffix(suffix): arrays.pop(key) for key in keys}


def write(
    path: str | os.PathLike[str],
    arrays: Mapping[str, Array | Spool | PackedSpikes],
    output: str,
    backend: str,
    hashes: tuple[str, str] | None,
    readout: str = "sum",
) -> None:
    """Write a recording's file, atomically.

    Args:
        path: Where to write.
        arrays: The arrays, named by `members`. Large ones may be temporary files (`Spool`), or packed.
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
                if isinstance(array, Spool | PackedSpikes):
                    array.save(member)
                else:
                    np.save(member, array, allow_pickle=False)
