"""Lower (convert) a SEW ResNet's torch layers to a float `Network`, and copy a network's weights back into them.

Each layer becomes a population of LIF neurons, with its batch norm folded into its weights and bias. Each block's
*join*, which combines the spikes of its branch and of its shortcut, becomes a population too. At the end, a pool sums
each channel over the image, and the head gives the logits. The *port* is the network's input population.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from spikerig.models.architectures.sew.layers import Block, Layer, batch_norm_scale, fold_batch_norm
from spikerig.models.encoders import Encoder
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Conv, Dense, OneToOne, Projection
from spikerig.models.neurons import LIF, Graded, Input, Population
from spikerig.support.arrays import Array

# The names of the populations that are neither a layer nor a block.
PORT = "image"
POOL = "pool"
HEAD = "head"


def lower(
    port: Input, stem: Layer, blocks: Sequence[Block], head: nn.Linear, classes: Sequence[str], encoder: Encoder | None
) -> Network:
    """Return the float network of a model with these parts. `stem` is its first layer."""
    builder = _Builder(port)
    source = builder.add_layer(stem, PORT)
    for block in blocks:
        source = builder.add_block(block, source)
    builder.add_pool_and_head(head, source)
    return Network(
        builder.populations, builder.projections, HEAD, steps=stem.neuron.steps, classes=classes, encoder=encoder
    )


@torch.no_grad()
def copy_weights_back(net: Network, layers: Iterable[Layer], head: nn.Linear) -> None:
    """Do the reverse of `lower`: give the layers and the head the weights and biases of the float network `net`.

    Of each batch norm, only the bias changes. Its running statistics and its weight stay as they are.
    """
    for layer in layers:
        scale = batch_norm_scale(layer.bn, torch.float64)
        folded_bias = scale.new_tensor(net[layer.name].parameters["voltage_bias"].ravel())
        layer.bn.bias.copy_(folded_bias + layer.bn.get_buffer("running_mean") * scale)

        filter_scale = scale.view(-1, 1, 1, 1)
        unfolded = scale.new_tensor(weight_into(net, layer.name)) / filter_scale
        # Where the scale is zero, folding cannot be undone, so that channel keeps its present weights.
        layer.conv.weight.copy_(torch.where(filter_scale == 0, layer.conv.weight, unfolded))

    head.weight.copy_(torch.tensor(weight_into(net, HEAD) * float(n_pooled_pixels(net))))
    head.bias.copy_(torch.tensor(net[HEAD].parameters["bias"]))


def weight_into(net: Network, name: str) -> Array:
    """Return the weights of the one projection that leads into a layer, the pool or the head."""
    (projection,) = net.incoming[name]
    return np.asarray(projection.weight)


def n_pooled_pixels(net: Network) -> int:
    """Return the number of pixels that the network's pool sums, where the torch model takes their mean."""
    _, _, height, width = weight_into(net, POOL).shape
    return int(height * width)


class _Builder:
    """Collects a network. Each method takes the name of the population that feeds the new part."""

    def __init__(self, port: Input) -> None:
        self.populations: dict[str, Population] = {PORT: port}
        self.projections: list[Projection] = []

    def add_layer(self, layer: Layer, source: str) -> str:
        """Add a layer, and return its name."""
        weight, bias = fold_batch_norm(layer.conv.weight.double(), layer.bn)
        conv = Conv(source, layer.name, _to_numpy(weight), stride=layer.conv.stride, padding=layer.conv.padding)  # type: ignore[arg-type]
        self.projections.append(conv)
        self.populations[layer.name] = LIF(
            conv.output_shape(self.populations[source].shape),
            voltage_decay=layer.neuron.decay,
            voltage_bias=_to_numpy(bias)[:, None, None],
            inclusive=True,
        )
        return layer.name

    def add_block(self, block: Block, source: str) -> str:
        """Add a block, and return the name of its join."""
        shortcut = source if block.shortcut is None else self.add_layer(block.shortcut, source)
        branch = source
        for layer in block.branch:
            branch = self.add_layer(layer, branch)

        # A logic gate is a neuron with no memory, whose threshold lies between two whole sums of spikes.
        shape = self.populations[branch].shape
        branch_weight = 1
        if block.join == "add":
            self.populations[block.name] = Graded(shape)
        elif block.join == "and":
            self.populations[block.name] = LIF(shape, voltage_decay=0, threshold=1.5)
        else:  # "iand" fires on the shortcut's spike, unless the branch cancels it
            self.populations[block.name] = LIF(shape, voltage_decay=0, threshold=0.5)
            branch_weight = -1
        self.projections.append(OneToOne(branch, block.name, branch_weight))
        self.projections.append(OneToOne(shortcut, block.name))
        return block.name

    def add_pool_and_head(self, head: nn.Linear, source: str) -> None:
        """Add the readout. The pool sums, which keeps its values whole, so the head's weights do the dividing."""
        channels, height, width = self.populations[source].shape
        self.populations[POOL] = Graded((channels, 1, 1))
        self.projections.append(Conv(source, POOL, np.ones((channels, 1, height, width)), groups=channels))
        self.populations[HEAD] = Graded((head.out_features,), bias=_to_numpy(head.bias))
        self.projections.append(Dense(POOL, HEAD, _to_numpy(head.weight) / (height * width)))


def _to_numpy(tensor: Tensor) -> Array:
    return tensor.detach().double().cpu().numpy()
