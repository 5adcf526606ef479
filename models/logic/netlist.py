"""Threshold neurons wired one by one, and their compilation to a network."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from spikerig.models.chips import WEIGHT_EXPONENT
from spikerig.models.network import Network
from spikerig.models.populations import LIF, Input, Population
from spikerig.models.projections import Sparse


class Synapse(NamedTuple):
    """What a neuron takes from one source."""

    source: Node
    weight: int = 1
    delay: int = 0


@dataclass(eq=False)
class Node:
    """An input line, or a neuron with no memory that fires when its synapses sum to at least `threshold`."""

    threshold: int = 1
    synapses: list[Synapse] = field(default_factory=list)


def sources_first(outputs: Iterable[Node]) -> list[Node]:
    """Return the neurons on which `outputs` depend, each after its sources as far as cycles allow."""
    order, seen, stack = [], set(), [(node, False) for node in outputs]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node.synapses and node not in seen:
            seen.add(node)
            stack += [(node, True), *((synapse.source, False) for synapse in node.synapses)]
    return order


class Netlist:
    """Input lines and neurons. A neuron takes no delay only from nodes that were added before it."""

    def __init__(self) -> None:
        self.lines: list[Node] = []
        self.neurons: list[Node] = []

    def line(self) -> Node:
        """Add an input line."""
        self.lines.append(Node())
        return self.lines[-1]

    def neuron(self, threshold: int, synapses: Iterable[Synapse] = ()) -> Node:
        """Add a neuron."""
        self.neurons.append(Node(threshold, list(synapses)))
        return self.neurons[-1]

    def parity(self, sources: Sequence[Node], delay: int) -> Node:
        """Add neurons that fire for an odd count: the count, less 2 for each whole pair in it."""
        pairs = [self.neuron(k, [Synapse(x, 1, delay) for x in sources]) for k in range(2, len(sources) + 1, 2)]
        return self.neuron(1, [*(Synapse(x, 1, 2 * delay) for x in sources), *(Synapse(x, -2, delay) for x in pairs)])

    def compile(self, outputs: Sequence[Node], rates: Sequence[float] | None = None) -> Network:
        """Return an integer network with the port `lines`, a population for each depth, and the output `out`.

        Depth counts the synapses that have no delay. A target on which each takes a step retimes them.
        """
        taps = [Node(1, [Synapse(node)]) for node in outputs]
        depth = dict.fromkeys(self.lines, 0)
        layers: dict[str, list[Node]] = defaultdict(list, lines=self.lines)
        needed = set(sources_first(outputs))
        for node in (node for node in self.neurons if node in needed):
            depth[node] = 1 + max((depth[s.source] for s in node.synapses if not s.delay), default=0)
            layers[f"depth{depth[node]}"].append(node)
        layers["out"] = taps
        places = {node: (name, i) for name, nodes in layers.items() for i, node in enumerate(nodes)}

        populations: dict[str, Population] = {"lines": Input((len(layers.pop("lines")),), rate=rates or 0)}
        wiring: dict[tuple[str, str, int], dict[tuple[int, int], int]] = defaultdict(lambda: defaultdict(int))
        for name, nodes in layers.items():
            # Loihi has one threshold for a whole process, so a bias stands in for each neuron's own.
            bias = (1 - np.array([node.threshold for node in nodes])) << WEIGHT_EXPONENT
            populations[name] = LIF((len(nodes),), threshold=0, voltage_decay=0, voltage_bias=bias)
            for post, node in enumerate(nodes):
                for source, weight, delay in node.synapses:
                    wiring[places[source][0], name, delay][places[source][1], post] += weight
        projections = []
        for (source_name, name, delay), weights in wiring.items():
            pre, posts = np.transpose(list(weights))
            options = {"delay": delay, "exponent": WEIGHT_EXPONENT}
            projections.append(Sparse(source_name, name, list(weights.values()), pre=pre, post=posts, **options))
        return Network(populations, projections, "out", integer=True)
