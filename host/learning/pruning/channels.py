"""Save flash and cores by removing whole channels. A board and a chip store a weight of zero like any other.

A *channel* is one index along a population's first axis, so in a flat population it is one neuron. Populations that are
joined one to one, or by a pool, must keep the same channels. Each such *group* is a part, and has its first member's
name. Its level is the share of its channels that it gives up. The inputs and the output keep all of theirs.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg
from scipy.cluster.hierarchy import DisjointSet

from spikerig.host.learning.layer_tuning import Tuned, effective_weight
from spikerig.host.learning.pruning.base import SHARES, Levels, Pruner
from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Conv, Dense, OneToOne, Projection, Sparse
from spikerig.models.neurons import Population
from spikerig.support.arrays import Array, Shape

_RANKING_ROUNDS = 16  # the channels are ranked afresh so often, since two alike are each spare only until one is gone


class ChannelPruner(Pruner):
    """Removes channels, so that the network becomes narrower."""

    keeps_shape = False

    @cached_property
    def parts(self) -> list[str]:
        return list(dict.fromkeys(self._group_of.values()))

    def prune(self, levels: Levels, compensate: bool) -> Tuned:
        with_zeros = super().prune(levels, compensate)
        return Tuned(self._narrowed(with_zeros.net, levels), with_zeros.clip)

    def estimate_load(self, levels: Levels) -> float:
        sizes = tuple(len(self._kept(group, levels[group])) for group in self.parts)
        if sizes not in self._loads:
            narrow = self._tuner.quantize(Tuned(self._narrowed(self.net, levels), self._clips))
            self._loads[sizes] = self.budget.load(self.budget.costs(narrow))
        return self._loads[sizes]

    def _level_of(self, projection: Projection, levels: Levels) -> int:
        if projection.source not in self._group_of or _keeps_channels_apart(projection):
            return 0
        return levels[self._group_of[projection.source]]

    def _pruned_weight(self, projection: Projection, level: int, compensate: bool) -> Array:
        if not compensate or projection not in self._correlations:
            return effective_weight(projection)  # narrowing drops the weights of the channels that are removed
        kept = self._kept(self._group_of[projection.source], level)
        inputs = self._inputs_of(projection, kept)
        original = _as_rows(projection)
        covariance = self._correlations[projection].covariance
        weight = np.zeros_like(original)
        weight[:, inputs] = linalg.solve(
            covariance[np.ix_(inputs, inputs)], covariance[inputs] @ original.T, assume_a="pos"
        ).T
        return weight.reshape(projection.weight.shape)

    @cached_property
    def _group_of(self) -> dict[str, str]:
        return channel_groups(self.net)

    @cached_property
    def _loads(self) -> dict[tuple[int, ...], float]:
        """The estimates so far, by the groups' numbers of channels."""
        return {}

    @cached_property
    def _rankings(self) -> dict[str, Array]:
        """Each group's channels, with the most needed first."""
        return {group: self._rank(group) for group in self.parts}

    def _kept(self, group: str, level: int) -> Array:
        ranking = self._rankings[group]
        n_kept = max(round(len(ranking) * (1 - SHARES[level])), 1)
        return np.sort(ranking[:n_kept])

    def _narrowed(self, net: Network, levels: Levels) -> Network:
        return keep_channels(net, {name: self._kept(group, levels[group]) for name, group in self._group_of.items()})

    def _inputs_of(self, projection: Projection, channels: Array) -> Array:
        """Return the columns of a projection's rows that read these `channels` of its source."""
        n_channels = self.net[projection.source].shape[0]
        return np.arange(projection.weight[0].size).reshape(n_channels, -1)[channels].ravel()

    def _rank(self, group: str) -> Array:
        readers = [
            projection
            for projection in self.net.projections
            if self._group_of.get(projection.source) == group and not _keeps_channels_apart(projection)
        ]
        n_channels = self.net[group].shape[0]
        left = np.arange(n_channels)
        removed: list[int] = []
        while len(left):
            harm = sum((self._harm(reader, left) for reader in readers), np.zeros(len(left)))
            least = np.argsort(harm, kind="stable")[: max(n_channels // _RANKING_ROUNDS, 1)]
            removed += left[least].tolist()
            left = np.delete(left, least)
        return np.array(removed[::-1])

    def _harm(self, reader: Projection, left: Array) -> Array:
        """Return the share of a projection's drive that is lost with each of the channels that are `left`.

        The drive is measured by its variance, and the other channels make up for as much as they can. Without
        correlations, it is each channel's share of the squared weights, weighted by its activity.
        """
        if reader not in self._correlations:
            by_neuron = self.net.matrix(reader).power(2).sum(axis=0) * self._messages[reader.source].ravel()
            by_channel = by_neuron.reshape(self.net[reader.source].shape[0], -1).sum(axis=1)
            return np.asarray(by_channel[left] / (by_channel.sum() or 1))

        inputs = self._inputs_of(reader, left)
        original = _as_rows(reader)
        covariance = self._correlations[reader].covariance
        with_drive = original @ covariance
        inverse = linalg.inv(covariance[np.ix_(inputs, inputs)], assume_a="pos")
        refitted = with_drive[:, inputs] @ inverse
        harm = []
        for own in np.arange(len(inputs)).reshape(len(left), -1):
            weights = refitted[:, own].T
            harm.append(np.sum(weights * np.linalg.solve(inverse[np.ix_(own, own)], weights)))
        return np.asarray(np.array(harm) / (np.sum(with_drive * original) or 1))


def channel_groups(net: Network) -> dict[str, str]:
    """Return the group of each population that may lose channels."""
    joined = DisjointSet(net.populations)
    fixed = {*net.inputs, net.output}
    for projection in net.projections:
        ends = (projection.source, projection.target)
        if _keeps_channels_apart(projection) and net[ends[0]].shape[0] == net[ends[1]].shape[0]:
            joined.merge(*ends)
        elif isinstance(projection, OneToOne) or (isinstance(projection, Conv) and projection.groups > 1):
            fixed.update(ends)

    group_of = {}
    for name in net.populations:
        members = joined.subset(name)
        if members.isdisjoint(fixed) and net[name].shape[0] > 1:
            group_of[name] = next(each for each in net.populations if each in members)
    return group_of


def keep_channels(net: Network, kept: Mapping[str, Array]) -> Network:
    """Return `net` with only the channels in `kept`, which lists them in rising order for the populations it names."""
    channels = {name: kept.get(name, np.arange(each.shape[0])) for name, each in net.populations.items()}
    populations = dict(net.populations)
    for name in kept:
        populations[name] = _narrow_population(net[name], kept[name])
    projections = [
        _narrow_projection(net, each, channels) if each.source in kept or each.target in kept else each
        for each in net.projections
    ]
    return replace(net, populations=populations, projections=projections)


def _narrow_population(population: Population, channels: Array) -> Population:
    shape = population.shape
    parameters: dict[str, Any] = {
        name: _narrow_values(values, shape, channels) for name, values in population.parameters.items()
    }
    return replace(population, shape=(len(channels), *shape[1:]), **parameters)


def _narrow_values(values: Array, shape: Shape, channels: Array) -> Array:
    """Select channels from `values`, which broadcast to `shape`. What all channels share stays as it is."""
    differs_by_channel = values.ndim == len(shape) and len(values) > 1
    return values[channels] if differs_by_channel else values


def _narrow_projection(net: Network, projection: Projection, channels: Mapping[str, Array]) -> Projection:
    source_channels = channels[projection.source]
    target_channels = channels[projection.target]
    weight = projection.weight
    if isinstance(projection, OneToOne):
        return replace(projection, weight=_narrow_values(weight, net[projection.target].shape, target_channels))
    if isinstance(projection, Conv) and projection.groups > 1:
        return replace(projection, weight=weight[target_channels], groups=len(target_channels))
    if isinstance(projection, Conv):
        return replace(projection, weight=weight[np.ix_(target_channels, source_channels)])

    sources = _neurons_of(net[projection.source], source_channels)
    targets = _neurons_of(net[projection.target], target_channels)
    if isinstance(projection, Dense):
        return replace(projection, weight=weight[np.ix_(targets, sources)])

    assert isinstance(projection, Sparse)
    stays = np.isin(projection.pre, sources) & np.isin(projection.post, targets)
    fields: dict[str, Any] = {
        "weight": weight[stays],
        "pre": np.searchsorted(sources, projection.pre[stays]),
        "post": np.searchsorted(targets, projection.post[stays]),
    }
    if isinstance(projection, Delayed):
        fields["delays"] = projection.delays[stays]
    return replace(projection, **fields)


def _neurons_of(population: Population, channels: Array) -> Array:
    return np.arange(population.size).reshape(population.shape[0], -1)[channels].ravel()


def _keeps_channels_apart(projection: Projection) -> bool:
    """Tell whether each channel of the target reads only its own channel of the source, as in a join or a pool."""
    if isinstance(projection, Conv):
        return projection.groups > 1 and projection.weight.shape[:2] == (projection.groups, 1)
    return isinstance(projection, OneToOne)


def _as_rows(projection: Projection) -> Array:
    return effective_weight(projection).reshape(len(projection.weight), -1)
