"""Read a NIR file into one flat graph of nodes, and refuse by name whatever is broken or too large.

NIR, the Neuromorphic Intermediate Representation, is stored as HDF5. A graph has named `nodes`, and `edges` between
them. A node may itself be a graph, which is entered through its Input node and left through its Output node.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import nir
from nir.serialization import hdf2dict

from spikerig.support.errors import InputError, UnsupportedError
from spikerig.support.files import existing_file
from spikerig.support.hdf5 import read_apart, walk

MAX_BYTES = 2**31
MAX_NODES = 2000
_MAX_HDF5_ITEMS = 20 * MAX_NODES  # a node is a group with a few arrays in it


def read_tree(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read the file as nested dictionaries. Another process does so, since a damaged file can hang the HDF5 library."""
    return read_apart(_read_tree, existing_file(path))


def _read_tree(path: Path) -> dict[str, Any]:
    try:
        with h5py.File(path, "r") as file:
            _check_size(path, file["node"])
            tree: dict[str, Any] = hdf2dict(file["node"])
            return tree
    except (OSError, KeyError, RuntimeError, UnicodeDecodeError, AttributeError):
        raise InputError(f"{path} is truncated, or is not a NIR file.") from None


def _check_size(path: Path, root: h5py.Group) -> None:
    """Refuse a file that declares too much, before any of its arrays is read."""
    total_bytes = 0
    for count, (name, n_bytes) in enumerate(walk(path, root)):
        total_bytes += n_bytes
        if total_bytes > MAX_BYTES or count > _MAX_HDF5_ITEMS:
            raise InputError(f"{path}: with '{name}', it passes the limit of 2 GB and {MAX_NODES:,} nodes.")


@contextmanager
def at_node(name: str) -> Iterator[None]:
    """Put the node's name in any error that arises inside, unless the error names a node already."""
    try:
        yield
    except InputError as error:
        if str(error).startswith("Node '"):
            raise
        raise type(error)(f"Node '{name}': {error}") from None
    except (AssertionError, AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        cause = str(error) or type(error).__name__
        raise InputError(f"Node '{name}' is malformed ({cause}).") from None


class _Ports(NamedTuple):
    """The names of a graph's Input nodes and Output nodes."""

    inputs: list[str]
    outputs: list[str]


class Graph:
    """A NIR graph whose nested graphs are unfolded. A node `inner` of the nested graph `outer` is `outer.inner`.

    Attributes:
        nodes: The `nir` library's node objects, by name.
        sources: For each node, the nodes that have an edge to it.
        inputs: The names of the outermost graph's Input nodes.
        output: The name of its Output node.
    """

    def __init__(self, tree: Mapping[str, Any]) -> None:
        """Unfold `tree`, which is what `read_tree` returns."""
        self.nodes: dict[str, Any] = {}
        self.sources: dict[str, list[str]] = {}
        ports = self._add_graph(tree, prefix="")
        if not ports.inputs or len(ports.outputs) != 1:
            found = ", ".join(f"'{name}'" for name in ports.outputs) or "none"
            raise UnsupportedError(f"The graph needs an Input node and exactly one Output node. Outputs: {found}.")
        self.inputs = ports.inputs
        self.output = ports.outputs[0]

    def breadth_first(self) -> list[str]:
        """List the nodes in breadth-first order from the inputs. Refuse a node that cannot be reached."""
        order = list(self.inputs)
        for name in order:  # the list grows as it is walked
            for target, sources in self.sources.items():
                if name in sources and target not in order:
                    order.append(target)
        if unreached := self.nodes.keys() - set(order):
            raise InputError(f"Node '{min(unreached)}' cannot be reached from an input.")
        return order

    def _add_graph(self, tree: Mapping[str, Any], prefix: str) -> _Ports:
        """Add a graph's nodes, with `prefix` before their names, and its edges. Return its Input and Output nodes."""
        own_ports = _Ports([], [])
        # For each name that an edge of this graph may use, the nodes at which it can end, and at which it can start.
        edge_ends: dict[str, list[str]] = {}
        edge_starts: dict[str, list[str]] = {}
        for key, entry in tree["nodes"].items():
            name = prefix + key
            with at_node(name):
                if entry["type"] == "NIRGraph":
                    inner = self._add_graph(entry, f"{name}.")
                    edge_ends[key] = inner.inputs
                    edge_starts[key] = inner.outputs
                    named_directly = inner.inputs + inner.outputs  # as in "rnn.input"
                else:
                    self._add_node(name, entry)
                    named_directly = [name]
            for node in named_directly:
                edge_ends[node.removeprefix(prefix)] = [node]
                edge_starts[node.removeprefix(prefix)] = [node]
            if entry["type"] == "Input":
                own_ports.inputs.append(name)
            elif entry["type"] == "Output":
                own_ports.outputs.append(name)

        def resolve(key: str, candidates: Mapping[str, list[str]]) -> str:
            if len(candidates.get(key, [])) == 1:
                return candidates[key][0]
            fault = "has no single port to connect to" if key in candidates else "does not exist"
            known = ", ".join(prefix + other for other in tree["nodes"])
            raise InputError(f"Node '{prefix}{key}' is named by an edge, but {fault}. The nodes there are: {known}.")

        for source_key, target_key in tree["edges"]:
            source = resolve(as_text(source_key), edge_starts)
            target = resolve(as_text(target_key), edge_ends)
            if source in self.sources[target]:
                raise InputError(f"Node '{target}' has two edges from '{source}'.")
            self.sources[target].append(source)
        return own_ports

    def _add_node(self, name: str, entry: Mapping[str, Any]) -> None:
        if not hasattr(nir.ir, entry["type"]):
            raise UnsupportedError(f"its type, {entry['type']}, is not supported.")
        if name in self.nodes or len(self.nodes) >= MAX_NODES:
            raise InputError(f"its name is taken, or the graph has over {MAX_NODES:,} nodes.")
        self.nodes[name] = nir.dict2NIRNode(entry)
        self.sources[name] = []


def as_text(name: object) -> str:
    """Return a node's name as a string. HDF5 gives the names in edges as bytes."""
    return name.decode() if isinstance(name, bytes) else str(name)
