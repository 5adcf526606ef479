"""What spikerig adds to a NIR graph that it writes, in the graph's metadata. Other tools ignore it.

The key "spikerig" holds JSON with what NIR has no place for, such as the step and the encoding of the input.
The key "spikerig_network" holds the network itself, as the bytes of a `.snn` file, so that it reads back exactly.
The JSON has a hash of the graph, which shows whether another tool has since changed the graph.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields
from typing import Any, NamedTuple

import numpy as np

from spikerig.models.formats.nir_graph import as_text
from spikerig.models.ir import snn
from spikerig.models.ir.network import Network

_NOTES_KEY = "spikerig"
_NETWORK_KEY = "spikerig_network"


class Metadata(NamedTuple):
    """The metadata of a graph.

    Attributes:
        notes: The JSON. It is empty unless spikerig wrote the graph.
        network: The network that was written. Release 0.1.0 did not store it.
        is_unchanged: Whether the graph is still the one that was written for that network.
    """

    notes: dict[str, Any]
    network: Network | None
    is_unchanged: bool


def make(net: Network, graph_notes: Mapping[str, Any], tree: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metadata for a graph.

    Args:
        net: The network that the graph stands for.
        graph_notes: What the JSON says of the graph, such as its step, and the nodes that reset otherwise than in NIR.
        tree: The graph as nested dictionaries.
    """
    ports = {}
    for name, port in net.inputs.items():
        keys = [field.name for field in fields(port) if field.name != "shape"]
        ports[name] = {key: np.asarray(getattr(port, key)).tolist() for key in keys}
    notes = {
        **graph_notes,
        "inputs": ports,
        "steps": net.steps,
        "classes": net.classes,
        "readout": net.readout,
        "graph": _hash_of(tree),
    }
    if net.encoder is not None:
        notes["encoder"] = {"type": type(net.encoder).__name__, **asdict(net.encoder)}
    return {_NOTES_KEY: json.dumps(notes), _NETWORK_KEY: np.frombuffer(snn.to_bytes(net), np.uint8)}


def read(tree: Mapping[str, Any]) -> Metadata:
    """Return the metadata of a graph that was read as nested dictionaries."""
    metadata = tree.get("metadata", {})
    notes = json.loads(metadata.get(_NOTES_KEY, "{}"))
    if not notes or _NETWORK_KEY not in metadata:
        return Metadata(notes, None, is_unchanged=False)
    network = Network.from_bytes(metadata[_NETWORK_KEY].tobytes(), "The network in its metadata")
    return Metadata(notes, network, is_unchanged=notes["graph"] == _hash_of(tree))


def _hash_of(tree: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for part in _canonical_parts(tree):
        digest.update(part)
    return digest.hexdigest()


def _canonical_parts(tree: Mapping[str, Any]) -> Iterator[bytes]:
    """Yield a graph's content without its metadata, in a form that writing it and reading it back does not change."""
    for key in sorted(tree):
        value = tree[key]
        is_node = isinstance(value, Mapping) and "type" in value
        if key == "metadata" and not is_node:
            continue
        yield f"<{key}>".encode()
        if isinstance(value, Mapping):
            yield from _canonical_parts(value)
        elif key == "edges":
            yield repr(sorted((as_text(source), as_text(target)) for source, target in value)).encode()
        elif isinstance(value, str):
            yield value.encode()
        else:
            array = np.asarray(value, np.float64)
            yield repr(array.shape).encode()
            yield array.tobytes()
