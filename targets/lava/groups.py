"""Split a population into the Lava processes that the chip needs for it.

On the chip, all neurons of a process share one threshold and one of each decay. The neurons of a population that agree
in these form a *group*. Each group is a process of its own, and each pair of groups has its own synapses.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.support.arrays import Array, Shape
from spikerig.targets.lava.kinds import SHARED_ARGS, map_neurons
from spikerig.targets.lava.layout import lava_shape

MAX_GROUPS = 128  # in one population. Each takes at least one core, and a chip has this many.


class Group(NamedTuple):
    """The neurons of one Lava process.

    Attributes:
        name: The name of the process.
        shape: Its shape, in Lava's axes.
        neurons: The neurons' flat indices in the population, in Lava's order. None stands for the whole population.
        channels: The channels of an image, if the group consists of whole ones.
    """

    name: str
    shape: Shape
    neurons: Array | None = None
    channels: Array | None = None

    def select(self, values: Array) -> Array:
        """Return the group's share of `values`, which has an entry for each neuron of the population."""
        return values if self.neurons is None else values.ravel()[self.neurons].reshape(self.shape)

    def select_args(self, args: dict[str, Any]) -> dict[str, Any]:
        """Turn the arguments of a process for the whole population into those of this group's process."""
        if self.neurons is None:
            return args
        selected = args | {"shape": self.shape}
        for key, value in args.items():
            if isinstance(value, np.ndarray):
                selected[key] = value.item(self.neurons[0]) if key in SHARED_ARGS else self.select(value)
        return selected


def whole(net: Network, name: str) -> Group:
    """Return the population `name` as one group."""
    return Group(name, lava_shape(net[name].shape))


def split(net: Network, name: str) -> list[Group]:
    """Return the groups of the population `name`. They keep the shape of an image if only its channels differ."""
    labels = _labels(net, name)
    if not labels.any():
        return [whole(net, name)]
    shape = net[name].shape
    indices = np.arange(net[name].size).reshape(lava_shape(shape))
    label_of_neuron = np.broadcast_to(labels, shape).T
    is_by_channel = keeps_channels_whole(net, name)
    groups = []
    for label in range(labels.max() + 1):
        channels = np.flatnonzero(label_of_neuron[0, 0] == label) if is_by_channel else None
        neurons = indices[label_of_neuron == label] if channels is None else indices[..., channels]
        groups.append(Group(f"{name}[{label}]", neurons.shape, neurons.ravel(), channels))
    return groups


def count(net: Network, name: str) -> int:
    """Count the groups of the population `name`."""
    return int(_labels(net, name).max()) + 1


def sizes(net: Network, name: str) -> Array:
    """Count the neurons in each group of the population `name`."""
    labels = _labels(net, name)
    return np.bincount(labels.ravel()) * (net[name].size // labels.size)


def keeps_channels_whole(net: Network, name: str) -> bool:
    """Tell whether the population is an image whose groups are images too, as Lava's Conv needs."""
    if len(net[name].shape) != 3:
        return False
    labels = _labels(net, name)
    return bool((labels == labels[:, :1, :1]).all())


def obstacles(net: Network) -> list[str]:
    """List the populations that cannot be split into the groups that the chip needs."""
    learning = {end for projection in net.plastic.values() for end in (projection.source, projection.target)}
    reasons = []
    for name in net.neurons:
        n_groups = count(net, name)
        cause = f"'{name}' has {n_groups:,} combinations of threshold and decays, and each needs a process of its own"
        if n_groups > MAX_GROUPS:
            reasons.append(f"{cause}, but a chip has {MAX_GROUPS} cores: round them to fewer values")
        elif n_groups > 1 and name in learning:
            reasons.append(f"{cause}, but synapses that learn cannot be split: give its neurons the same values")
    return reasons


def _labels(net: Network, name: str) -> Array:
    """Number the groups from 0. The result has as many axes as the population, and broadcasts to its shape."""
    one_group = np.zeros((1,) * len(net[name].shape), int)
    parameters = [] if name in net.inputs else map_neurons(net, name).shared_parameters
    if all(values.size == 1 for values in parameters):
        return one_group
    columns = np.stack(np.broadcast_arrays(one_group, *parameters), axis=-1)
    _, labels = np.unique(columns.reshape(-1, columns.shape[-1]), axis=0, return_inverse=True)
    return labels.reshape(columns.shape[:-1])
