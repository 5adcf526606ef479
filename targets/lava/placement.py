"""Split each population of a network over a chip's cores. `docs/fit.md` states the model.

A population is seen as a grid of (channels, height, width), and is cut into equal *tiles*, one for each core.
A tile must stay within a core's limits on neurons, on memory and, for Loihi 1, on *axons*: a core needs an input axon
for each neuron that it listens to, and an output axon for each core that one of its neurons talks to.
Neurons that differ in threshold or decay are in different *groups*, which never share a core.

The *plan* is the list of Lava processes that the network is lowered to. It decides how each projection is stored.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spikerig.models.chips import Chip
from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.ir.plasticity import STDP
from spikerig.models.ir.projections import Conv, Projection, Sparse
from spikerig.models.passes import retime
from spikerig.support.arrays import Shape
from spikerig.support.errors import UnsupportedError
from spikerig.targets.lava import groups, plan, synapses
from spikerig.targets.lava.kinds import map_neurons

_DENSE_SYNAPSE_BYTES = 1
_SPARSE_SYNAPSE_BYTES = 3  # a weight and an index
_DELAY_BYTES = 1  # for a synapse that has a delay of its own
_MOST_SPLITS_TRIED = 64  # the most ways to divide one axis evenly that are tried


@dataclass(frozen=True)
class Placement:
    """Where one population goes.

    Attributes:
        population: Its name.
        cores: The number of cores that it takes.
        limit: The resource of a core, such as "neurons", of which the population needs the largest share.
        needed: How much of that resource the population needs on each core.
        allowed: How much of that resource a core has.
    """

    population: str
    cores: int
    limit: str
    needed: int
    allowed: int

    @property
    def is_over_limit(self) -> bool:
        """Whether even a single neuron needs more than a core has."""
        return self.needed > self.allowed


class _Demand(NamedTuple):
    """How much of one resource a tile needs, and how much a core has."""

    resource: str
    needed: int
    allowed: int


class _Synapses(NamedTuple):
    """A projection as the plan stores it. `fan_in` is the most weights that one neuron has in it."""

    projection: Projection
    storage: synapses.Storage
    fan_in: int


def place(net: Network, chip: Chip) -> list[Placement]:
    """Give each population of `net` cores of its own on `chip`, with its weights stored as the plan stores them."""
    incoming = _planned_synapses(net)
    placements: dict[str, Placement] = {}
    axons: dict[tuple[str, str], float] = {}  # for a source and a target, the axons that leave each source neuron

    # A population's output axons depend on how its targets are split, so the last population is placed first.
    # In a cycle, some target is always placed after its source, so a second pass uses the splits of the first.
    has_cycle = any(net.is_recurrent(component) for component in net.components)
    has_cycle |= any(map_neurons(net, name).own_synapses for name in net.neurons)
    for _ in range(2 if has_cycle else 1):
        for name in reversed(net.neurons):
            fan_out = sum(count for (source, _), count in axons.items() if source == name)
            tiler = _Tiler(net, name, incoming[name], chip, fan_out)
            tile = tiler.best_tile()
            placements[name] = tiler.placement(tile)
            for source, count in tiler.sources_read(tile).items():
                axons[source, name] = placements[name].cores * count / net[source].size
    return [placements[name] for name in net.neurons]


class _Tiler:
    """Finds the tile for one population. `fan_out` is the mean number of axons that leave one of its neurons."""

    def __init__(self, net: Network, name: str, incoming: Sequence[_Synapses], chip: Chip, fan_out: float) -> None:
        self.net = net
        self.name = name
        self.incoming = incoming
        self.chip = chip
        self.fan_out = fan_out
        shape = net[name].shape
        image_sides = shape[1:] if groups.keeps_channels_whole(net, name) else (1, 1)
        # The groups differ only in their number of channels. The grid is that of the largest one.
        self.group_channels = groups.sizes(net, name) // math.prod(image_sides)
        self.grid = (int(self.group_channels.max()), *image_sides)
        self.is_image = self.grid[1:] == shape[1:]
        self.bias_synapses_per_neuron = 1 if map_neurons(net, name).synaptic_bias.any() else 0
        # If a single neuron exceeds a limit, no tile can meet it. Such a limit is reported, but the tile is chosen by
        # the remaining limits.
        self.impossible = [demand for demand in self._demands((1, 1, 1)) if demand.needed > demand.allowed]

    def best_tile(self) -> Shape:
        """Return the tile that takes the fewest cores. Of equals, prefer more channels, and then a squarer one."""
        tiles = itertools.product(*(_tile_sizes(length) for length in self.grid))
        candidates = [tile for tile in tiles if math.prod(tile) <= self.chip.neurons]
        candidates.sort(key=lambda tile: (self._n_cores(tile), -tile[0], sum(tile)))
        return next(tile for tile in candidates if self._fits(tile))

    def placement(self, tile: Shape) -> Placement:
        """Describe the population when it is cut into tiles of this shape."""
        demands = self.impossible or self._demands(tile)
        tightest = max(demands, key=lambda demand: demand.needed / demand.allowed)
        return Placement(self.name, self._n_cores(tile), tightest.resource, tightest.needed, tightest.allowed)

    def sources_read(self, tile: Shape) -> dict[str, int]:
        """Count the neurons of each source that reach one tile, each of which takes an input axon."""
        counts: dict[str, int] = {}
        for projection, storage, fan_in in self.incoming:
            source = self.net[projection.source]
            if isinstance(projection, Conv) and storage != "Dense" and self.is_image:
                count = _receptive_field(projection, source.shape, tile)
            else:
                count = math.prod(tile) * fan_in
            counts[projection.source] = min(counts.get(projection.source, 0) + count, source.size)
        return counts

    def _n_cores(self, tile: Shape) -> int:
        along_channels = int(np.ceil(self.group_channels / tile[0]).sum())
        along_sides = (math.ceil(length / size) for length, size in zip(self.grid[1:], tile[1:], strict=True))
        return along_channels * math.prod(along_sides)

    def _fits(self, tile: Shape) -> bool:
        waived = {demand.resource for demand in self.impossible}
        return all(demand.needed <= demand.allowed or demand.resource in waived for demand in self._demands(tile))

    def _demands(self, tile: Shape) -> list[_Demand]:
        chip = self.chip
        n_neurons = math.prod(tile)
        n_bias_synapses = n_neurons * self.bias_synapses_per_neuron
        memory = n_neurons * chip.neuron_bytes + n_bias_synapses * _SPARSE_SYNAPSE_BYTES
        memory += sum(_weight_bytes(planned, tile) for planned in self.incoming)
        demands = [_Demand("neurons", n_neurons, chip.neurons), _Demand("bytes of memory", memory, chip.memory)]
        if chip.axons:
            n_sources = sum(self.sources_read(tile).values()) + n_bias_synapses
            demands.append(_Demand("input axons", n_sources, chip.axons))
            demands.append(_Demand("output axons", math.ceil(n_neurons * self.fan_out), chip.axons))
        return demands


def _planned_synapses(net: Network) -> dict[str, list[_Synapses]]:
    """List the synapses into each population. The plan leaves out a static projection that has only zeros."""
    try:
        timing = retime(net)
        delays = {projection: plan.synapse_delay(timing, projection) for projection in net.projections}
    except UnsupportedError:  # this is among the obstacles, and the cores are still worth an estimate
        delays = {}
    incoming: dict[str, list[_Synapses]] = {name: [] for name in net.neurons}
    for projection in itertools.chain.from_iterable(synapses.incoming(net, name) for name in net.neurons):
        if projection.weight.any() or isinstance(projection, STDP):
            storage = synapses.storage(net, projection, delays.get(projection, 0))
            fan_in = net[projection.source].size if storage == "Dense" else _fan_in(projection)
            incoming[projection.target].append(_Synapses(projection, storage, fan_in))
    return incoming


def _fan_in(projection: Projection) -> int:
    """Return the most synapses that end at one neuron, for a projection that is not stored as a full matrix."""
    if isinstance(projection, Sparse):
        return int(np.bincount(projection.post).max(initial=0))
    if isinstance(projection, Conv):
        return int(projection.weight[0].size)
    return 1  # one to one


def _tile_sizes(length: int) -> list[int]:
    """List the sizes to try for a tile along an axis: those of nearly even splits, and the powers of two."""
    if length == 1:
        return [1]
    n_tried = min(4 * length, _MOST_SPLITS_TRIED)
    part_counts = np.unique(np.geomspace(1, length, n_tried).round())
    even_sizes = {math.ceil(length / n_parts) for n_parts in part_counts}
    powers_of_two = {2**power for power in range(length.bit_length())}
    return sorted(even_sizes | powers_of_two)


def _weight_bytes(planned: _Synapses, tile: Shape) -> int:
    if planned.storage == "Conv":
        n_channels = tile[0]
        return n_channels * planned.fan_in  # a core's pixels share the kernel
    synapse_bytes = _SPARSE_SYNAPSE_BYTES if planned.storage == "Sparse" else _DENSE_SYNAPSE_BYTES
    if isinstance(planned.projection, Delayed):
        synapse_bytes += _DELAY_BYTES
    return math.prod(tile) * planned.fan_in * synapse_bytes


def _receptive_field(conv: Conv, source_shape: Shape, tile: Shape) -> int:
    """Count the neurons of a convolution's source that one tile of its target reads."""
    tile_channels, *tile_sides = tile
    out_channels, channels_per_group, *kernel_sides = conv.weight.shape
    n_pixels = 1
    axes = zip(tile_sides, kernel_sides, conv.stride, conv.dilation, source_shape[1:], strict=True)
    for tile_side, kernel_side, stride, dilation, source_side in axes:
        span = (tile_side - 1) * stride + (kernel_side - 1) * dilation + 1
        n_taps = tile_side * kernel_side  # fewer than the span, if the windows leave gaps
        n_pixels *= min(span, n_taps, source_side)
    n_groups = math.ceil(tile_channels * conv.groups / out_channels)
    return int(n_pixels * channels_per_group * n_groups)
