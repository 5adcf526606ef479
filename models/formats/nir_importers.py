"""Which libraries run a graph that spikerig has written as spikerig does, and why each of the others does not.

The facts are those of the NIR importers of SpikingJelly 2.0, snnTorch 1.0, Norse 1.1 and Sinabs 3.1. Some of them
leave out a node or a parameter that they do not know, without an error. An *obstacle* is the reason why an importer
refuses a graph, or makes another network of it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import nir
import numpy as np

_SNNTORCH_DT = 1e-4
_IN_EVERY_LIBRARY = (nir.Input, nir.Output, nir.Affine, nir.Conv2d, nir.Flatten, nir.SumPool2d)
_FIRING = (nir.IF, nir.LIF, nir.CubaLIF)


def obstacles(graph: Any, dt: float) -> dict[str, str]:
    """Return the first obstacle for each library that has one. `graph` was written for steps of `dt` seconds."""
    found = {}
    for library, find_obstacles in _LIBRARIES.items():
        if obstacle := next(find_obstacles(graph, dt), None):
            found[library] = obstacle
    return found


def _nodes(graph: Any) -> Iterator[tuple[str, Any]]:
    """Yield each node with its name. The nodes of a nested graph go by that graph's name."""
    for name, node in graph.nodes.items():
        if isinstance(node, nir.NIRGraph):
            yield from ((name, inner) for inner in node.nodes.values())
        else:
            yield name, node


def _neurons(graph: Any) -> Iterator[tuple[str, Any]]:
    return ((name, node) for name, node in _nodes(graph) if isinstance(node, _FIRING))


def _missing_nodes(graph: Any, neurons: tuple[type, ...]) -> Iterator[str]:
    """Yield the obstacles that all libraries share. `neurons` are the types of neuron that this one imports."""
    if sum(isinstance(node, nir.Input) for node in graph.nodes.values()) > 1:
        yield "takes only one input"
    for name, node in _nodes(graph):
        if not isinstance(node, _IN_EVERY_LIBRARY + neurons):
            yield f"lacks the {type(node).__name__} node of '{name}'"
        if isinstance(node, nir.SumPool2d) and node.padding.any():
            yield f"ignores the padding of '{name}'"


def _spikingjelly(graph: Any, dt: float) -> Iterator[str]:
    yield from _missing_nodes(graph, _FIRING)
    for name, node in _neurons(graph):
        fields = ("tau", "tau_mem", "tau_syn", "v_threshold", "v_reset")
        if any(np.ptp(getattr(node, field, 0)) for field in fields):
            yield f"needs the neurons of '{name}' to be all alike"
        rest = getattr(node, "v_leak", 0)
        if (node.v_reset != rest).any() or (isinstance(node, nir.CubaLIF) and np.any(rest)):
            yield f"cannot keep the resting voltage of '{name}' apart from its reset"


def _snntorch(graph: Any, dt: float) -> Iterator[str]:
    yield from _missing_nodes(graph, (nir.LIF, nir.CubaLIF))  # it gives an IF node a leak
    for name, node in _neurons(graph):
        if node.v_leak.any() or node.v_reset.any():
            yield f"takes the resting and reset voltages of '{name}' to be zero"
        if np.ptp(node.v_threshold) or node.v_threshold.min() < 0:
            yield f"needs one positive threshold for all of '{name}'"
        if dt != _SNNTORCH_DT:
            yield f"takes every graph to have a dt of {_SNNTORCH_DT:g} s"


def _norse(graph: Any, dt: float) -> Iterator[str]:
    yield from _missing_nodes(graph, _FIRING)
    for name, node in _neurons(graph):
        if node.v_reset.any():
            yield f"ignores the reset voltage of '{name}'"
        if isinstance(node, nir.CubaLIF) and node.v_leak.any():
            yield f"applies the resting voltage of '{name}' to its current too"
    for name, n_edges in Counter(target for _, target in graph.edges).items():
        if n_edges > 1:
            yield f"may take one of the inputs of '{name}' a step late"


def _sinabs(graph: Any, dt: float) -> Iterator[str]:
    yield from _missing_nodes(graph, (nir.IF,))  # its LIF and LI have other equations than NIR's
    for name, _ in _neurons(graph):
        yield f"gives '{name}' a reset by subtraction, a floor, and several spikes in a step"


_LIBRARIES: dict[str, Callable[[Any, float], Iterator[str]]] = {
    "SpikingJelly": _spikingjelly,
    "snnTorch": _snntorch,
    "Norse": _norse,
    "Sinabs": _sinabs,
}
