"""The `.snn` file: safetensors, with the graph as JSON in its metadata. See `docs/formats.md`."""

from __future__ import annotations

import json
import os
from dataclasses import fields
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from spikerig.models.arrays import Array
from spikerig.models.errors import InputError
from spikerig.models.files import check_version, existing_file, write_bytes
from spikerig.models.network import Network
from spikerig.models.plasticity import STDP
from spikerig.models.populations import LIF, Graded, Input
from spikerig.models.projections import Conv, Dense, OneToOne, Sparse

VERSION = 1
_POPULATIONS = {kind.__name__: kind for kind in (Input, LIF, Graded)}
_PROJECTIONS = {kind.__name__: kind for kind in (Dense, OneToOne, Sparse, Conv, STDP)}


def write(net: Network, path: str | os.PathLike[str]) -> None:
    """Write a `.snn` file, atomically."""
    write_bytes(path, to_bytes(net))


def read(path: str | os.PathLike[str]) -> Network:
    """Read a `.snn` file."""
    return from_bytes(existing_file(path).read_bytes(), str(path))


def to_bytes(net: Network) -> bytes:
    """Serialise a network. Equal networks give equal bytes."""
    tensors: dict[str, Array] = {}

    def describe(item: Any, prefix: str) -> dict[str, Any]:
        entry = {"type": type(item).__name__}
        for field in fields(item):
            value = getattr(item, field.name)
            if isinstance(value, np.ndarray):
                tensors[key := f"{prefix}/{field.name}"] = value
                value = {"tensor": key}
            entry[field.name] = value
        return entry

    header = {
        "version": VERSION,
        "integer": net.integer,
        "output": net.output,
        "steps": net.steps,
        "classes": net.classes,
        "populations": {name: describe(p, f"populations/{name}") for name, p in net.populations.items()},
        "projections": [describe(p, f"projections/{i}") for i, p in enumerate(net.projections)],
    }
    # One key, because safetensors writes several in an arbitrary order.
    return safetensors.numpy.save(tensors, {"spikerig": json.dumps(header, sort_keys=True)})


def from_bytes(data: bytes, origin: str = "The data") -> Network:
    """Read a serialised network, and validate it as any other."""
    try:
        tensors = safetensors.numpy.load(data)
    except (SafetensorError, KeyError, TypeError) as error:
        raise InputError(f"{origin} is truncated or is not a .snn file ({error}).") from None
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
    if "spikerig" not in metadata:
        raise InputError(f"{origin} is a safetensors file, but not a .snn file: it holds no network.")
    try:
        header = json.loads(metadata["spikerig"])
        check_version(header, VERSION, "it")
        return _build(header, tensors)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{origin} has a damaged header ({error!r}).") from None


def _build(header: dict[str, Any], tensors: dict[str, Array]) -> Network:
    def build(entry: dict[str, Any], kinds: dict[str, Any]) -> Any:
        values: dict[str, Any] = {k: tensors[v["tensor"]] if isinstance(v, dict) else v for k, v in entry.items()}
        return kinds[values.pop("type")](**values)

    return Network(
        {name: build(entry, _POPULATIONS) for name, entry in header["populations"].items()},
        [build(entry, _PROJECTIONS) for entry in header["projections"]],
        header["output"],
        integer=header["integer"],
        steps=header["steps"],
        classes=header["classes"],
    )
