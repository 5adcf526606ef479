"""The `.snn` file, which holds one network. `docs/formats.md` specifies it.

It is a safetensors file. Its tensors are the network's arrays. Everything else is the *header*: JSON, stored under
the key "spikerig" of the safetensors metadata. The header has an entry for each population and projection, with its
kind and its fields, in which `{"tensor": key}` stands for an array.

A file on disk also has a checksum in its header: the SHA-256 of the file with zeros in the checksum's place.

A network that uses nothing newer than format version 1 is written as version 1, so that its hash never changes.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any, Protocol, TypeVar

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from spikerig.models.encoders import ENCODERS, Encoder
from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.plasticity import STDP
from spikerig.models.ir.projections import Conv, Dense, OneToOne, Projection, Sparse
from spikerig.models.neurons import LIF, Graded, Input, Integrator, Population
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError, UnsupportedError
from spikerig.support.file_kinds import NETWORK
from spikerig.support.files import check_version, write_bytes

VERSION = 2

# The kinds that a file can hold, by the name that it stores. A subclass is another kind, and cannot be written.
_POPULATION_KINDS: dict[str, type] = {kind.__name__: kind for kind in (Input, LIF, Graded, Integrator)}
_PROJECTION_KINDS: dict[str, type] = {kind.__name__: kind for kind in (Dense, OneToOne, Sparse, Conv, STDP, Delayed)}
KINDS = frozenset([*_POPULATION_KINDS.values(), *_PROJECTION_KINDS.values()])

_NETWORK_KEYS = {"version", "integer", "output", "steps", "classes", "populations", "projections"}
_VERSION_2_KEYS = {"readout", "encoder"}
_VERSION_2_KINDS = (Integrator, Delayed)
_BLANK_CHECKSUM = "0" * 64
_LENGTH_BYTES = 8  # a safetensors file begins with the length of its own JSON

Made = TypeVar("Made")


class NetworkFields(Protocol):
    """The fields of a `Network`, which are all that its file holds. This module cannot import `Network` itself."""

    @property
    def populations(self) -> Mapping[str, Population]: ...
    @property
    def projections(self) -> Sequence[Projection]: ...
    @property
    def output(self) -> str: ...
    @property
    def integer(self) -> bool: ...
    @property
    def steps(self) -> int | None: ...
    @property
    def classes(self) -> Sequence[str]: ...
    @property
    def readout(self) -> str: ...
    @property
    def encoder(self) -> Encoder | None: ...


def write(net: NetworkFields, path: str | os.PathLike[str], trained_on: str | None = None) -> None:
    """Write a `.snn` file with its checksum, atomically.

    Args:
        net: The network.
        path: The file to write.
        trained_on: The hash of the network's training data, to be noted in the header.
    """
    _check_kinds(net)
    notes = {"checksum": _BLANK_CHECKSUM}
    if trained_on:
        notes["trained_on"] = trained_on
    blank = _serialise(net, notes)
    checksum = hashlib.sha256(blank).hexdigest()
    write_bytes(path, _replace_checksum(blank, _BLANK_CHECKSUM, checksum), NETWORK)


def to_bytes(net: NetworkFields) -> bytes:
    """Serialise `net` without a checksum, as it is hashed and sent. Equal networks give equal bytes."""
    return _serialise(net, notes={})


def format_version(net: NetworkFields) -> int:
    """Return the oldest version of the format that can hold `net`."""
    parts = [*net.populations.values(), *net.projections]
    has_new_kind = any(isinstance(part, _VERSION_2_KINDS) for part in parts)
    has_new_field = any(population.later_fields_in_use for population in net.populations.values())
    has_new_key = net.readout != "sum" or net.encoder is not None
    return 2 if has_new_kind or has_new_field or has_new_key else 1


def parse(data: bytes, origin: str, make: Callable[..., Made]) -> Made:
    """Read the content of a `.snn` file.

    Args:
        data: The file's bytes.
        origin: What to call the data in an error, such as its path.
        make: Takes the network's fields by name, validates them, and returns the result. It is usually `Network`.
    """
    try:
        tensors = safetensors.numpy.load(data)
    except (SafetensorError, KeyError, TypeError) as error:
        raise InputError(f"{origin} is truncated or is not a .snn file ({error}).") from None
    metadata = _safetensors_metadata(data)
    if "spikerig" not in metadata:
        raise InputError(f"{origin} is a safetensors file, but not a .snn file: it holds no network.")
    try:
        header = json.loads(metadata["spikerig"])
        check_version(header, VERSION, "it")
        _check_undamaged(header, data)
        return make(**_network_fields(header, tensors))
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{origin} has a damaged header ({error!r}).") from None


def _check_kinds(net: NetworkFields) -> None:
    """Refuse a kind of population or projection that could not be read back from the file."""
    for name, population in net.populations.items():
        if type(population) not in KINDS:
            raise UnsupportedError(f"A .snn file cannot hold '{name}', whose kind is {type(population).__name__}.")
    for projection in net.projections:
        if type(projection) not in KINDS:
            raise UnsupportedError(f"A .snn file cannot hold {projection}, whose kind is {type(projection).__name__}.")


def _serialise(net: NetworkFields, notes: dict[str, str]) -> bytes:
    """Return the bytes of a file whose header has the keys of `notes` besides the network's."""
    tensors: dict[str, Array] = {}
    populations = {
        name: _to_entry(population, f"populations/{name}", tensors) for name, population in net.populations.items()
    }
    projections = [_to_entry(projection, f"projections/{i}", tensors) for i, projection in enumerate(net.projections)]
    header: dict[str, Any] = {
        "version": format_version(net),
        "integer": net.integer,
        "output": net.output,
        "steps": net.steps,
        "classes": net.classes,
        "populations": populations,
        "projections": projections,
        **notes,
    }
    if net.readout != "sum":
        header["readout"] = net.readout
    if net.encoder is not None:
        header["encoder"] = {"type": type(net.encoder).__name__, **asdict(net.encoder)}
    # The header is one key of the metadata, because safetensors writes several keys in an arbitrary order.
    return safetensors.numpy.save(tensors, {"spikerig": json.dumps(header, sort_keys=True)})


def _to_entry(part: Population | Projection, prefix: str, tensors: dict[str, Array]) -> dict[str, Any]:
    """Return the header's entry for `part`, and add its arrays to `tensors`, with keys that begin with `prefix`."""
    entry: dict[str, Any] = {"type": type(part).__name__}
    unused = set(part.later_fields) - set(part.later_fields_in_use) if isinstance(part, Population) else set()
    for field in fields(part):
        if field.name in unused:
            continue
        value = getattr(part, field.name)
        if isinstance(value, np.ndarray):
            key = f"{prefix}/{field.name}"
            tensors[key] = value
            entry[field.name] = {"tensor": key}
        else:
            entry[field.name] = value
    return entry


def _from_entry(entry: dict[str, Any], kinds: Mapping[str, type], tensors: dict[str, Array]) -> Any:
    """Make the population, projection or encoder that an entry of the header describes. It is one of `kinds`."""
    values = {}
    for name, value in entry.items():
        values[name] = tensors[value["tensor"]] if isinstance(value, dict) else value
    kind = kinds[str(values.pop("type"))]
    return kind(**values)


def _network_fields(header: dict[str, Any], tensors: dict[str, Array]) -> dict[str, Any]:
    """Return the arguments of `Network`, by name."""
    populations = {
        name: _from_entry(entry, _POPULATION_KINDS, tensors) for name, entry in header["populations"].items()
    }
    projections = [_from_entry(entry, _PROJECTION_KINDS, tensors) for entry in header["projections"]]
    return {
        "populations": populations,
        "projections": projections,
        "output": header["output"],
        "integer": header["integer"],
        "steps": header["steps"],
        "classes": header["classes"],
        "readout": header.get("readout", "sum"),
        "encoder": _from_entry(header["encoder"], ENCODERS, tensors) if "encoder" in header else None,
    }


def _safetensors_metadata(data: bytes) -> dict[str, str]:
    """Return the metadata of valid safetensors data. The library reads that only from a path."""
    length = int.from_bytes(data[:_LENGTH_BYTES], "little")
    index = json.loads(data[_LENGTH_BYTES : _LENGTH_BYTES + length])
    return index.get("__metadata__") or {}


def _check_undamaged(header: dict[str, Any], data: bytes) -> None:
    """Compare a file with its checksum, if it has one."""
    if "checksum" not in header:
        unknown = sorted(header.keys() - _NETWORK_KEYS - _VERSION_2_KEYS)
        if unknown:  # such as the word "checksum" with one letter damaged
            raise InputError(f"it is damaged: its header has the unknown key {unknown[0]!r}.")
        return
    blank = _replace_checksum(data, header["checksum"], _BLANK_CHECKSUM)
    if hashlib.sha256(blank).hexdigest() != header["checksum"]:
        raise InputError("it is damaged: its content does not match its checksum. Copy or export it again.")


def _replace_checksum(data: bytes, old: str, new: str) -> bytes:
    """Swap the checksum in a file's bytes. Its quotes are escaped, since the header is a string inside JSON."""
    return data.replace(f'\\"{old}\\"'.encode(), f'\\"{new}\\"'.encode(), 1)
