"""Lower (convert) a recurrent model's torch layers to a float `Network`, and copy a network's weights back into them.

The chip has one pair of decays for each population. So each *group* of a layer, which is the neurons that share a pair,
becomes a population of its own, and a layer's matrix of weights becomes a projection for each pair of groups.
The *port* is the network's input population.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spikerig.models.architectures.recurrent.layers import LeakyReadout, RecurrentLayer
from spikerig.models.encoders import Encoder
from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Dense, Projection
from spikerig.models.ir.readout import Readout
from spikerig.models.neurons import LIF, Input, Integrator, Population
from spikerig.support.arrays import Array

PORT = "input"
READOUT = "readout"


class Task(NamedTuple):
    """What a network takes and gives.

    Attributes:
        port: Its input, which has the shape of one step and says how to normalise it.
        n_outputs: The number of classes, or of real targets.
        classes: The name of each class. There are none for real targets.
        readout: How its output over time becomes an answer.
        encoder: How a file becomes its input, if that is known.
    """

    port: Input
    n_outputs: int
    classes: Sequence[str] = ()
    readout: Readout = "sum"
    encoder: Encoder | None = None

    @classmethod
    def of(cls, net: Network) -> Task:
        """Return the task of a float network that `lower` made."""
        return cls(net.inputs[PORT], net[READOUT].size, net.classes, net.readout, net.encoder)


def group_names(layers: Sequence[RecurrentLayer]) -> list[list[str]]:
    """Return the names of each layer's populations, from "layer1.1" on."""
    return [[f"layer{i + 1}.{k + 1}" for k in range(len(layer.groups))] for i, layer in enumerate(layers)]


@torch.no_grad()
def lower(task: Task, layers: Sequence[RecurrentLayer], readout: LeakyReadout) -> Network:
    """Return the float network of a model with these parts."""
    populations: dict[str, Population] = {PORT: task.port}
    projections: list[Projection] = []
    sources = {PORT: slice(None)}  # the populations that feed the next layer, and their columns of its weights
    for layer, names in zip(layers, group_names(layers), strict=True):
        input_weight, recurrent_weight, current_decay, voltage_decay, bias = map(_to_numpy, layer.values())
        delays = layer.delays.cpu().numpy()
        groups = dict(zip(names, layer.groups, strict=True))
        for name, rows in groups.items():
            populations[name] = LIF(
                bias[rows].shape,
                current_decay=current_decay[rows.start],
                voltage_decay=voltage_decay[rows.start],
                voltage_bias=bias[rows],
            )
            for source, columns in sources.items():
                projections.append(Dense(source, name, input_weight[rows, columns]))
            for source, columns in groups.items():
                projections.append(_recurrent(source, name, recurrent_weight[rows, columns], delays[columns]))
        sources = groups

    weight, decay, bias, start_voltage = map(_to_numpy, readout.values())
    populations[READOUT] = Integrator(
        bias.shape, voltage_decay=decay[0], voltage_bias=bias, start_voltage=start_voltage
    )
    projections += [Dense(source, READOUT, weight[:, columns]) for source, columns in sources.items()]
    return Network(populations, projections, READOUT, classes=task.classes, readout=task.readout, encoder=task.encoder)


def copy_weights_back(net: Network, layers: Sequence[RecurrentLayer], readout: LeakyReadout) -> None:
    """Do the reverse of `lower`: give the layers the weights and biases of `net`, whose decays must be theirs."""
    as_tensor = readout.bias.new_tensor
    sources = [PORT]
    for layer, names in zip(layers, group_names(layers), strict=True):
        input_weight = as_tensor(weights_between(net, sources, names))
        recurrent_weight = as_tensor(weights_between(net, names, names))
        layer.adopt(input_weight, recurrent_weight, as_tensor(_whole_bias(net, names)))
        sources = names
    readout.adopt(as_tensor(weights_between(net, sources, [READOUT])), as_tensor(_whole_bias(net, [READOUT])))


def weights_between(net: Network, sources: Sequence[str], targets: Sequence[str]) -> Array:
    """Return the weights from some populations to others as one matrix of (targets, sources), whatever their delays."""
    blocks = [[np.zeros((net[target].size, net[source].size)) for source in sources] for target in targets]
    for row, target in zip(blocks, targets, strict=True):
        for projection in net.incoming[target]:
            if projection.source in sources:
                matrix = projection.matrix(net[projection.source].shape, net[target].shape).toarray()
                row[sources.index(projection.source)] += matrix * 2.0**projection.exponent
    return np.block(blocks)


def for_each_neuron(net: Network, names: Sequence[str], parameter: str) -> Array:
    """Return a parameter of several populations as one vector."""
    return np.concatenate([np.broadcast_to(net[name].parameters[parameter], net[name].shape) for name in names])


def _whole_bias(net: Network, names: Sequence[str]) -> Array:
    """Return the voltage's bias, plus what the current's bias adds to the voltage once the current has settled."""
    settled_current = for_each_neuron(net, names, "current_bias") / (1 - for_each_neuron(net, names, "current_decay"))
    return np.asarray(for_each_neuron(net, names, "voltage_bias") + settled_current)


def _recurrent(source: str, target: str, weight: Array, delays: Array) -> Projection:
    """Return a projection in which each source neuron has its own delay."""
    if (delays == delays[0]).all():
        return Dense(source, target, weight, delay=int(delays[0]))
    return Delayed.from_dense(source, target, weight, delays)


def _to_numpy(tensor: Tensor) -> Array:
    return tensor.detach().double().cpu().numpy()
