"""The spike-element-wise (SEW) ResNet as a torch model.

It trains in float at first, and then *on the grid*: with each layer's weights rounded to the values that the chip can
hold. A layer's *clip* is the clipping limit of that grid. A *port* is a network's `Input`, which shifts and scales the
samples, and in an integer network rounds them too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from spikerig.models.architectures.sew import lowering
from spikerig.models.architectures.sew.config import INPUT_BITS, SewConfig
from spikerig.models.architectures.sew.grid import choose_clips
from spikerig.models.architectures.sew.integer_pass import IntegerPass
from spikerig.models.architectures.sew.layers import Block, Layer
from spikerig.models.architectures.sew.lowering import HEAD, PORT
from spikerig.models.architectures.trainable import Clips, Grid, ParameterGroups, Trainable, largest_weight
from spikerig.models.encoders import Encoder
from spikerig.models.ir.network import Network
from spikerig.models.kernels import lif_torch
from spikerig.models.neurons import Input
from spikerig.models.quantization import quantize_uniformly
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError


class SewResNet(Trainable):
    """A first layer (the stem), stages of residual blocks, and a linear head on each channel's mean activity.

    It takes images of (batch, C, H, W), or frames of (batch, steps, C, H, W). In evaluation mode it computes in the
    chip's integers, and gives the same spikes as `integer_network()`.

    Args:
        config: The model's shape and neurons.
        port: The input port, which has the shape of an image and says how to normalise it.
        classes: The name of each output.
        bits: The bits of each weight on the chip.
        encoder: How a picture's file becomes the input, for the network to keep.

    Example:
        >>> port = Input((3, 32, 32), kind="values", high=255, offset=120, scale=1 / 68)
        >>> net = SewResNet(SewConfig("sew-tiny"), port, ["cat", "dog"]).integer_network()
    """

    has_fixed_pass = True

    def __init__(
        self, config: SewConfig, port: Input, classes: Sequence[str], bits: int = 8, encoder: Encoder | None = None
    ) -> None:
        super().__init__(classes)
        self.config = config
        self.port = port
        self.bits = bits
        self.encoder = encoder
        # Once the model is on the grid, these round the input and the head's weights. Each layer has its own grid.
        self.grid_port: Input | None = None
        self.head_grid: Grid | None = None

        width = config.width or config.architecture.width
        self.stem = Layer(port.shape[0], width, kernel_size=3, stride=config.stem_stride, config=config)
        self.blocks = self._add_stages(width)
        self.head = nn.Linear(self.blocks[-1].out_channels, len(self.classes))
        for name, module in self.named_modules():
            if isinstance(module, Layer | Block):
                module.name = name
        self.to(memory_format=torch.channels_last)

    @property
    def layers(self) -> list[Layer]:
        """Every layer, within the blocks too."""
        return [module for module in self.modules() if isinstance(module, Layer)]

    def forward(self, samples: Tensor, by_step: bool = False) -> Tensor:
        """Return the logits of a batch. A caller's autocast holds only until the model moves to the chip's grid."""
        precision = nullcontext() if self.grid_port is None else torch.autocast(samples.device.type, enabled=False)
        with precision:
            logits = self._training_logits(samples) if self.training else self._integer_logits(samples)
        return logits if by_step else logits.mean(0)

    @torch.no_grad()
    def activity(self, images: Array, encoded: bool = False) -> dict[str, Array]:
        """Return what every population emits in evaluation mode, as arrays of (samples, steps, *shape).

        Args:
            images: A batch of images or frames.
            encoded: Whether they have been through the integer network's port already.
        """
        chip = self.integer_network()
        port = Input(self.port.shape) if encoded else chip.inputs[PORT]  # a plain port changes nothing
        x = _encode(torch.tensor(images, device=self.head.weight.device), port, integer=True)
        integer_pass = IntegerPass(chip, records=True)
        integer_pass.run(self.stem, self.blocks, x)
        return {name: emitted.transpose(0, 1).cpu().numpy() for name, emitted in integer_pass.activity.items()}

    def float_network(self) -> Network:
        return lowering.lower(self.port, self.stem, self.blocks, self.head, self.classes, self.encoder)

    def integer_network(self) -> Network:
        return quantize_uniformly(self.float_network(), self.bits, INPUT_BITS, self.clip)

    def adopt(self, net: Network, clip: Clips | None) -> None:
        """Take the weights and biases of `net`, a changed copy of `float_network()`, and the clips that go with it."""
        lowering.copy_weights_back(net, self.layers, self.head)
        self.clip = clip

    def choose_clip(self) -> Clips:
        layer_names = [layer.name for layer in self.layers]
        return choose_clips(self.float_network(), layer_names, self.bits, self.clip)

    def keep_to_grid(self, clip: Clips) -> None:
        """From now on, train with frozen batch statistics, and with weights and inputs rounded as on the chip."""
        self.clip = clip
        chip = self.integer_network()
        weight_max = largest_weight(self.bits)
        self.grid_port = chip.inputs[PORT]
        for layer in self.layers:
            layer.grid = Grid(clip[layer.name] / weight_max, weight_max)
        # The torch head reads the pixels' mean, and the network's head their sum. So the torch head's weights are
        # larger by a factor of the number of pixels.
        self.head_grid = Grid(clip[HEAD] / weight_max * lowering.n_pooled_pixels(chip), weight_max)

    def pass_on_rates(self, is_wanted: bool) -> None:
        for layer in self.layers:
            layer.neuron = layer.neuron._replace(gives_rate=is_wanted)

    def parameter_groups(self) -> ParameterGroups:
        return ParameterGroups(
            normalised_weights=[layer.conv.weight for layer in self.layers],
            plain_weights=[self.head.weight],
            biases=[parameter for parameter in self.parameters() if parameter.ndim == 1],
        )

    def load_pretrained(self, weights: Mapping[str, Tensor]) -> None:
        if weights["stem.conv.weight"].shape != self.stem.conv.weight.shape:
            raise InputError("The images to pre-train on and those to fine-tune on differ in their number of channels.")
        super().load_pretrained(weights)

    def _add_stages(self, first_width: int) -> list[Block]:
        """Add each stage under the name that a ResNet gives it, from "layer1" on. Return all their blocks."""
        blocks = []
        in_channels = first_width
        for stage, n_blocks in enumerate(self.config.architecture.blocks):
            stage_blocks = nn.ModuleList()
            for i in range(n_blocks):
                halves_image = stage > 0 and i == 0
                block = Block(in_channels, first_width * 2**stage, 2 if halves_image else 1, self.config)
                in_channels = block.out_channels
                stage_blocks.append(block)
                blocks.append(block)
            self.add_module(f"layer{stage + 1}", stage_blocks)
        return blocks

    def _training_logits(self, samples: Tensor) -> Tensor:
        head_weight = self.head.weight if self.head_grid is None else self.head_grid.snap(self.head.weight)
        if self.grid_port is None:
            x = _encode(samples, self.port, integer=False)
        else:  # round the input as the chip does, and take it back to the units that the stem has learned
            x = _encode(samples, self.grid_port, integer=True)
            x = x * float(self.port.scale.max() / self.grid_port.scale.max())

        x = self.stem(x.float())
        for block in self.blocks:
            x = block(x)
        pooled = x.mean((2, 3))  # over the image
        return nn.functional.linear(pooled, head_weight, self.head.bias)

    def _integer_logits(self, samples: Tensor) -> Tensor:
        chip = self.integer_network()
        x = _encode(samples, chip.inputs[PORT], integer=True)
        output = IntegerPass(chip).run(self.stem, self.blocks, x)
        return output.float() / chip.neurons[HEAD].gain


def _encode(samples: Tensor, port: Input, integer: bool) -> Tensor:
    """Apply the port's encoding, and lay the result out as the layers take it: (steps or 1, batch, H, W, C)."""
    encoded = lif_torch.encode(port, samples, integer)
    are_still_images = samples.ndim == 4
    steps_first = encoded[None] if are_still_images else encoded.transpose(0, 1)
    return steps_first.movedim(2, -1).contiguous()
