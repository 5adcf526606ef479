"""Estimate how many cores a network needs, and which limit binds. `docs/fit.md` states the model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from spikerig.models.arrays import Shape
from spikerig.models.chips import Chip
from spikerig.models.errors import UnsupportedError
from spikerig.models.network import Network
from spikerig.models.projections import Conv, Dense, Projection, Sparse
from spikerig.models.quantization import check_chip, quantize
from spikerig.targets.lava import plan

_SPARSE_SYNAPSE_BYTES = 3  # a weight and an index; other synapses need only their weight


@dataclass(frozen=True)
class Placement:
    """A population's cores, and the limit that it comes nearest to: each core has `needed` of `allowed`."""

    population: str
    cores: int
    limit: str
    needed: int
    allowed: int


@dataclass(frozen=True)
class Fit:
    """A network on one kind of chip. It `fits` if nothing stands in its way and one chip is enough.

    `layer` is the population that passes a limit or else takes the most cores, and `limit` is what binds it.
    """

    chip: str
    fits: bool
    cores: int
    chips: int
    layer: str
    limit: str
    obstacles: Sequence[str]
    placements: Sequence[Placement]


def fit(net: Network, chip: Chip) -> Fit:
    """Give each population cores of its own. A float network is judged by what `quantize` makes of it."""
    placements: dict[str, Placement] = {}
    axons: dict[tuple[str, str], float] = {}  # for a source and a target, the axons that leave each source neuron
    for _ in range(1 + any(map(net.is_recurrent, net.components))):  # a cycle's axons are known only after a pass
        for name in reversed(net.neurons):
            fan_out = sum(count for (source, _), count in axons.items() if source == name)
            placements[name], tile = _place(net, name, chip, fan_out)
            for source, count in _sources_read(net, name, tile).items():
                axons[source, name] = placements[name].cores * count / net[source].size
    ordered = [placements[name] for name in net.neurons]
    obstacles = _obstacles(net, chip) + [
        f"one neuron of '{p.population}' needs {p.needed:,} {p.limit}, and a core has {p.allowed:,}"
        for p in ordered
        if p.needed > p.allowed
    ]
    cores, worst = sum(p.cores for p in ordered), max(ordered, key=lambda p: (p.needed > p.allowed, p.cores))
    n_chips = math.ceil(cores / chip.cores)
    return Fit(
        chip.name,
        n_chips == 1 and not obstacles,
        cores,
        n_chips,
        worst.population,
        worst.limit,
        obstacles,
        ordered,
    )


def _obstacles(net: Network, chip: Chip) -> list[str]:
    try:
        check_chip(net, chip.name)
        return plan.obstacles(net if net.integer else quantize(net, chip.name), on_chip=True)
    except UnsupportedError as error:
        return [str(error).rstrip(".")]


def _place(net: Network, name: str, chip: Chip, fan_out: float) -> tuple[Placement, Shape]:
    """Split a population into the fewest equal tiles that a core can hold."""
    shape = _grid(net[name].shape)

    def n_cores(tile: Shape) -> int:
        return math.prod(math.ceil(n / size) for n, size in zip(shape, tile, strict=True))

    def demands(tile: Shape) -> list[tuple[str, int, int]]:
        n = math.prod(tile)
        memory = n * chip.neuron_bytes + sum(_weight_bytes(p, tile) for p in net.incoming[name])
        limits = [("neurons", n, chip.neurons), ("bytes of memory", memory, chip.memory)]
        if chip.axons:
            limits.append(("input axons", sum(_sources_read(net, name, tile).values()), chip.axons))
            limits.append(("output axons", math.ceil(n * fan_out), chip.axons))
        return limits

    # A limit that one neuron passes is reported, and the cores are counted by the others.
    hopeless = [limit for limit in demands((1, 1, 1)) if limit[1] > limit[2]]
    waived = {limit for limit, _, _ in hopeless}
    tiles = (tile for tile in itertools.product(*map(_sizes, shape)) if math.prod(tile) <= chip.neurons)
    tile = next(
        tile
        for tile in sorted(tiles, key=lambda tile: (n_cores(tile), -tile[0], sum(tile)))
        if all(needed <= allowed or limit in waived for limit, needed, allowed in demands(tile))
    )
    tightest = max(hopeless or demands(tile), key=lambda limit: limit[1] / limit[2])
    return Placement(name, n_cores(tile), *tightest), tile


def _grid(shape: Shape) -> Shape:
    return shape if len(shape) == 3 else (math.prod(shape), 1, 1)


def _sizes(n: int) -> Iterator[int]:
    """Yield the sizes into which an axis can be split evenly, more thinly where there are many."""
    parts = np.unique(np.geomspace(1, n, min(4 * n, 64)).round()) if n > 1 else [1]
    yield from sorted({math.ceil(n / k) for k in parts} | {2**k for k in range(n.bit_length())})


def _weight_bytes(p: Projection, tile: Shape) -> int:
    if isinstance(p, Conv):
        return int(tile[0] * p.weight[0].size)  # a core's pixels share the kernel
    each = _fan_in(p) * _SPARSE_SYNAPSE_BYTES if isinstance(p, Sparse) else _fan_in(p)
    return math.prod(tile) * each


def _sources_read(net: Network, name: str, tile: Shape) -> Mapping[str, int]:
    """Count the neurons of each source that reach one tile, each of which takes an axon."""
    counts: dict[str, int] = {}
    for p in net.incoming[name]:
        source = net[p.source]
        if isinstance(p, Conv):
            axes = zip(tile[1:], p.weight.shape[2:], p.stride, p.dilation, source.shape[1:], strict=True)
            pixels = math.prod(min((n - 1) * s + (k - 1) * d + 1, n * k, whole) for n, k, s, d, whole in axes)
            count = pixels * p.weight.shape[1] * math.ceil(tile[0] * p.groups / len(p.weight))
        else:
            count = math.prod(tile) * _fan_in(p)
        counts[p.source] = min(counts.get(p.source, 0) + count, source.size)
    return counts


@lru_cache(maxsize=16)
def _fan_in(p: Projection) -> int:
    if isinstance(p, Sparse):
        return int(np.bincount(p.post).max(initial=0))
    return int(p.weight.shape[1]) if isinstance(p, Dense) else 1
