"""The layers and residual blocks of a spike-element-wise (SEW) ResNet, as they train.

Between layers, activity is (steps, batch, H, W, C). That is torch's channels-last layout, with time in front.
A still image is the same at every step, so its time axis has a length of 1, and it is convolved only once.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from spikerig.models.architectures.sew.config import DECAYS, SewConfig
from spikerig.models.architectures.trainable import Grid
from spikerig.models.kernels import fused_neuron, triton_neuron, winograd
from spikerig.models.kernels.portable_neuron import fire_portably
from spikerig.models.kernels.training_neuron import TrainingNeuron

_BOTTLENECK_EXPANSION = 4  # a bottleneck block puts out this many times its inner channels
_MAX_SHALLOW_BLOCKS = 4
_ALWAYS_FIRING_BIAS = 1.25  # above the threshold of 1


class Layer(nn.Module):
    """A convolution, a batch norm and spiking neurons. It becomes one population of the exported network.

    Attributes:
        name: The name of that population, which is the layer's path within the model.
        grid: The values that the chip can hold, to which each pass rounds the weights. With None, they stay floats.
    """

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int, config: SewConfig) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)
        self.bn = nn.BatchNorm2d(out_channels)
        self.neuron = TrainingNeuron(config.steps, DECAYS[config.neuron], uses_sigmoid=config.surrogate == "sigmoid")
        self.grid: Grid | None = None
        self.name = ""

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        """Return the spikes for the activity `x`, plus any `shortcut`. Adding it here saves a pass over both."""
        if self.grid is None:
            return self._fire(self.convolve(x, self.conv.weight), self.bn, shortcut)
        # The chip has no batch norm, so it is the folded weights that must be on the grid.
        weight, bias = fold_batch_norm(self.conv.weight, self.bn)
        return self._fire(self.convolve(x, self.grid.snap(weight)), bias, shortcut)

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """Convolve the activity `x` with `weight`, at this layer's stride and padding."""
        stride = self.conv.stride[0]
        if winograd.suits(x, weight, stride):
            # Pass `x` itself, and no view of it. Where `x` also feeds a shortcut, autograd then adds the two gradients
            # in place.
            return winograd.convolve(x, weight, stride, allows_bfloat16=self.grid is None)
        images = x.flatten(0, 1)
        if self.conv.kernel_size == (1, 1) and x.is_cpu:
            # Avoid `conv2d`: for a strided 1x1 kernel of few channels, oneDNN's backward corrupts the heap on AVX2.
            convolved = nn.functional.linear(images[:, ::stride, ::stride], weight.flatten(1))
        else:
            channels_first = images.movedim(-1, 1)
            convolved = nn.functional.conv2d(channels_first, weight, None, stride, self.conv.padding).movedim(1, -1)
        return convolved.view(len(x), -1, *convolved.shape[1:])

    def _fire(self, convolved: Tensor, norm: nn.BatchNorm2d | Tensor, shortcut: Tensor | None) -> Tensor:
        """Apply `norm`, which is the batch norm or only a bias, and run the neurons by the fastest way that fits."""
        if convolved.is_cpu and convolved.dtype == torch.float32:
            return fused_neuron.fire(convolved, norm, self.neuron, shortcut)
        if triton_neuron.suits(convolved, self.neuron):
            return triton_neuron.fire(convolved, norm, self.neuron, shortcut)
        if isinstance(norm, Tensor):
            drive = convolved + norm
        else:
            channels_first = convolved.flatten(0, 1).movedim(-1, 1)
            drive = norm(channels_first).movedim(1, -1).view(convolved.shape)
        return fire_portably(drive, self.neuron, shortcut)


class Block(nn.Module):
    """A residual block: a branch of layers, whose spikes are joined with those of a shortcut around it.

    Attributes:
        branch: The layers of the branch, in order.
        shortcut: The layer that gives the block's input the branch's shape, or None if it has that already.
        join: "add", "and" or "iand", as in `SewConfig`.
        out_channels: The number of channels that the block puts out.
        name: The name of the join's population, which is the block's path within the model.
    """

    def __init__(self, in_channels: int, width: int, stride: int, config: SewConfig) -> None:
        super().__init__()
        self.join = config.join
        self.name = ""
        if config.architecture.bottleneck:
            self.out_channels = _BOTTLENECK_EXPANSION * width
            self.branch = [
                Layer(in_channels, width, kernel_size=1, stride=1, config=config),
                Layer(width, width, kernel_size=3, stride=stride, config=config),
                Layer(width, self.out_channels, kernel_size=1, stride=1, config=config),
            ]
        else:
            self.out_channels = width
            self.branch = [
                Layer(in_channels, width, kernel_size=3, stride=stride, config=config),
                Layer(width, width, kernel_size=3, stride=1, config=config),
            ]
        for number, layer in enumerate(self.branch, start=1):
            self.add_module(f"sn{number}", layer)  # saved weights and exported networks use these names

        self.shortcut: Layer | None = None
        if stride > 1 or in_channels != self.out_channels:
            self.shortcut = Layer(in_channels, self.out_channels, kernel_size=1, stride=stride, config=config)

        # A deep network, or one that joins by "and" or "iand", learns only if its blocks start as the identity.
        # A shallow one that joins by "add" learns much sooner from a random start.
        is_deep = sum(config.architecture.blocks) > _MAX_SHALLOW_BLOCKS
        if is_deep or self.join != "add":
            self._start_as_identity()

    def forward(self, x: Tensor) -> Tensor:
        """Return the block's output for the activity `x`."""
        shortcut = x if self.shortcut is None else self.shortcut(x)
        *first_layers, last_layer = self.branch
        for layer in first_layers:
            x = layer(x)
        if self.join == "add":
            joined: Tensor = last_layer(x, shortcut)  # the layer's kernel does the adding
            return joined
        return self.apply_join(last_layer(x), shortcut)

    def apply_join(self, branch: Tensor, shortcut: Tensor) -> Tensor:
        """Join the spikes of the branch with what the shortcut carries."""
        if self.join == "add":
            return branch + shortcut
        if self.join == "and":
            return branch * shortcut
        return (1 - branch) * shortcut

    def _start_as_identity(self) -> None:
        """Make the block pass its shortcut on: the branch is silent or, for AND, always fires."""
        last_norm = self.branch[-1].bn
        nn.init.zeros_(last_norm.weight)
        nn.init.constant_(last_norm.bias, _ALWAYS_FIRING_BIAS if self.join == "and" else 0)


def batch_norm_scale(bn: nn.BatchNorm2d, dtype: torch.dtype) -> Tensor:
    """Return the factor by which `bn` multiplies each channel on its running statistics, computed in `dtype`."""
    variance = bn.get_buffer("running_var").to(dtype)
    return bn.weight / torch.sqrt(variance + bn.eps)


def fold_batch_norm(weight: Tensor, bn: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of one convolution that does the work of `weight` and then of `bn`.

    It uses the running statistics, and has the precision of `weight`.
    """
    scale = batch_norm_scale(bn, weight.dtype)
    mean = bn.get_buffer("running_mean").to(weight.dtype)
    return weight * scale.view(-1, 1, 1, 1), bn.bias - mean * scale
