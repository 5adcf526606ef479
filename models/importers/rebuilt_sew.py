"""Rebuild a SEW ResNet as a torch module, from nothing but its weights.

A spike-element-wise (SEW) ResNet is a ResNet of spiking neurons. Each block *joins* the spikes of its branch with those
of its shortcut, by "add", "and" or "iand" (an AND with one side negated).

Checkpoints come in three layouts of keys: that of the SEW paper's official code, SpikingJelly's, and that of CADE
(a method that evolves such networks). All are renamed to torchvision's, as in `layer2.0.conv1.weight`.
The official code has a fourth layout for its networks for event cameras, which `RebuiltEventSew` follows.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from spikingjelly.activation_based import neuron
from torch import Tensor, nn

from spikerig.models.architectures.sew.config import JOINS
from spikerig.models.importers.state_dicts import load_state, without_prefix
from spikerig.support.errors import InputError

# For each choice of --neuron, what makes a neuron module from a time constant.
NEURONS: dict[str, Callable[[float], nn.Module]] = {
    "if": lambda tau: neuron.IFNode(),
    "lif": lambda tau: neuron.LIFNode(tau, decay_input=False),  # h = v (1 - 1/tau) + x, as in `train` and CADE
    "lif-decay-input": lambda tau: neuron.LIFNode(tau, decay_input=True),  # SpikingJelly's default LIFNode
    "plif": lambda tau: neuron.ParametricLIFNode(tau),
}
# The official code wraps each convolution together with its batch norm. These substitutions give torchvision's keys.
_OFFICIAL_RENAMES = {
    r"\bconv(\d)\.0\.": r"conv\1.",
    r"\bconv(\d)\.1\.": r"bn\1.",
    r"downsample\.0\.([01])\.": r"downsample.\1.",
}
_CADE_TRAINING_KEY = re.compile(r"project\d\.")  # layers that only CADE's training uses
_BLOCK_KEY = re.compile(r"layer(?P<stage>\d+)\.(?P<index>\d+)\.conv1\.weight")  # each block has one such key
_EVENT_BLOCK_KEY = re.compile(r"\bconv\.\d+\.conv\.0\.0\.0\.weight")
_REQUIRED_KEYS = {"conv1.weight", "layer1.0.conv1.weight", "fc.weight"}
_IMAGENET_STEM_SIZE = 7


def rebuild_sew(state: Mapping[str, Tensor], origin: Path, join: str, neuron_name: str, tau: float) -> nn.Module:
    """Return the SEW ResNet that has the weights in `state`. Its depth and its widths come from their shapes.

    Args:
        state: The checkpoint's state dict.
        origin: The checkpoint's path, for errors.
        join: One of `JOINS`.
        neuron_name: One of `NEURONS`.
        tau: The time constant of a LIF neuron, in steps.
    """
    if join not in JOINS:
        raise InputError(f"There is no join '{join}'. There are: {', '.join(JOINS)}.")
    if neuron_name not in NEURONS:
        raise InputError(f"There is no neuron '{neuron_name}'. There are: {', '.join(NEURONS)}.")
    if not tau > 1:
        raise InputError(f"tau must be above 1, not {tau}.")

    make_neuron = partial(NEURONS[neuron_name], float(tau))
    if has_event_layout(state):
        state = without_prefix(state, ["out.weight"], origin)
        event_model = RebuiltEventSew(state, join, make_neuron)
        load_state(event_model, state, origin)
        return event_model

    state = without_prefix(state, ["fc.weight"], origin)
    is_official = has_official_layout(state)
    # The official SEW block wraps its shortcut together with a neuron. The official Spiking ResNet's has none.
    if is_official and any(key.endswith("downsample.0.weight") for key in state):
        raise InputError(
            f"{origin} holds a Spiking ResNet, whose shortcuts have no neurons, and not a SEW one: "
            "give --model file.py:factory."
        )
    renamed = _with_torchvision_keys(state)
    if not _REQUIRED_KEYS.issubset(renamed):
        first_key = next(iter(state))
        raise InputError(
            f"{origin} is no known SEW ResNet (its first key is {first_key}): give --model file.py:factory."
        )

    model = RebuiltSew(renamed, join, make_neuron, is_official)
    load_state(model, renamed, origin)
    return model


def has_official_layout(state: Mapping[str, Tensor]) -> bool:
    """Tell whether the keys of `state` are those of the SEW paper's own code."""
    return any("conv1.0.weight" in key for key in state)


def has_event_layout(state: Mapping[str, Tensor]) -> bool:
    """Tell whether the keys of `state` are those of the official code for DVS Gesture and CIFAR10-DVS."""
    return any(_EVENT_BLOCK_KEY.search(key) for key in state) and any(key.endswith("out.weight") for key in state)


def _with_torchvision_keys(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for key, tensor in state.items():
        for pattern, replacement in _OFFICIAL_RENAMES.items():
            key = re.sub(pattern, replacement, key)
        if not _CADE_TRAINING_KEY.match(key):
            renamed[key] = tensor
    return renamed


def _conv_and_norm(weight: Tensor, stride: int, n_channels: int = 0) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    """Make a convolution for a weight of this shape, and its batch norm.

    If it is given `n_channels`, and the weight reads only some of them, it is a grouped convolution.
    """
    n_outputs, inputs_per_group, size, _ = weight.shape
    n_groups = math.gcd(n_channels // inputs_per_group or 1, n_outputs)
    conv = nn.Conv2d(inputs_per_group * n_groups, n_outputs, size, stride, size // 2, groups=n_groups, bias=False)
    return conv, nn.BatchNorm2d(n_outputs)


class BranchLayer(NamedTuple):
    """One layer of a block's branch."""

    conv: nn.Conv2d
    norm: nn.BatchNorm2d
    neuron: nn.Module


class RebuiltBlock(nn.Module):
    """A basic block, whose branch has two layers, or a bottleneck block with three.

    Attributes:
        branch: The layers of the branch, in order.
        downsample: The shortcut's convolution and batch norm. It is empty if the shortcut is the block's input itself.
        downsample_sn: The spiking neurons that follow `downsample`.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        stride: int,
        join: str,
        make_neuron: Callable[[], nn.Module],
        is_official: bool,
    ) -> None:
        """Make a block for the shapes of `weights`, whose keys start within it, as "conv1.weight" does."""
        super().__init__()
        is_bottleneck = "conv3.weight" in weights
        self.join = join
        # The paper's IAND negates the branch. So does SpikingJelly's basic block, but not its bottleneck.
        self.negates_shortcut = is_bottleneck and not is_official

        self.branch: list[BranchLayer] = []
        strides = (1, stride, 1) if is_bottleneck else (stride, 1)
        for number, layer_stride in enumerate(strides, start=1):
            # A stand-in for a missing weight lets `load_state` go on to list every key that is missing.
            weight = weights.get(f"conv{number}.weight", weights["conv1.weight"])
            n_channels = self.branch[-1].conv.out_channels if self.branch else 0
            conv, norm = _conv_and_norm(weight, layer_stride, n_channels)
            layer = BranchLayer(conv, norm, make_neuron())
            self.add_module(f"conv{number}", layer.conv)
            self.add_module(f"bn{number}", layer.norm)
            self.add_module(f"sn{number}", layer.neuron)
            self.branch.append(layer)

        if "downsample.0.weight" in weights:
            self.downsample = nn.Sequential(*_conv_and_norm(weights["downsample.0.weight"], stride))
            self.downsample_sn = make_neuron()
        else:
            self.downsample = nn.Sequential()
            self.downsample_sn = nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        """Run one step on a batch of images."""
        shortcut: Tensor = self.downsample_sn(self.downsample(x))
        for layer in self.branch:
            x = layer.neuron(layer.norm(layer.conv(x)))
        return self.joined(self.join, x, shortcut)

    def joined(self, join: str, branch: Tensor, shortcut: Tensor) -> Tensor:
        """Join the spikes of the `branch` with those of the `shortcut`. `join` is "add", "and" or "iand"."""
        if self.negates_shortcut:
            return _joined(join, shortcut, branch)
        return _joined(join, branch, shortcut)


def _joined(join: str, first: Tensor, second: Tensor) -> Tensor:
    """Join two layers' spikes. "iand" negates the first."""
    if join == "add":
        return first + second
    if join == "and":
        return first * second
    return (1 - first) * second


class RebuiltSew(nn.Sequential):
    """A SEW ResNet that takes one step in each call: a stem, stages of blocks, and a linear head.

    A 7x7 stem is ImageNet's, with stride 2 and a max pool. Any other is CIFAR's, with neither.
    """

    def __init__(
        self, state: Mapping[str, Tensor], join: str, make_neuron: Callable[[], nn.Module], is_official: bool
    ) -> None:
        """Make a model for the shapes in `state`, which has torchvision's keys. The values are not loaded."""
        super().__init__()
        # A Sequential runs its parts in the order in which they are set.
        stem_weight = state["conv1.weight"]
        is_imagenet = stem_weight.shape[-1] == _IMAGENET_STEM_SIZE
        self.conv1, self.bn1 = _conv_and_norm(stem_weight, stride=2 if is_imagenet else 1)
        self.sn1 = make_neuron()
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1) if is_imagenet else nn.Identity()

        for stage, indices in _blocks_by_stage(state).items():
            blocks = nn.Sequential()
            for index in indices:
                prefix = f"layer{stage}.{index}."
                weights = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
                stride = 2 if stage > 1 and index == 0 else 1  # each stage after the first halves the image
                blocks.add_module(str(index), RebuiltBlock(weights, stride, join, make_neuron, is_official))
            self.add_module(f"layer{stage}", blocks)

        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.flatten = nn.Flatten()
        n_classes, n_features = state["fc.weight"].shape
        self.fc = nn.Linear(n_features, n_classes, bias="fc.bias" in state)


class RebuiltEventSew(nn.Sequential):
    """The official SEW network for event frames, which takes one step in each call.

    It is a row of layers and blocks. The keys skip a number wherever the row has a 2x2 max pool, and one ends it.
    """

    def __init__(self, state: Mapping[str, Tensor], join: str, make_neuron: Callable[[], nn.Module]) -> None:
        """Make a model for the shapes in `state`. The values are not loaded."""
        super().__init__()

        def layer(prefix: str) -> nn.Module:
            conv, norm = _conv_and_norm(state[f"{prefix}.0.0.weight"], stride=1)
            return nn.Sequential(nn.Sequential(conv, norm), make_neuron())

        last = max(int(match[1]) for key in state if (match := re.match(r"conv\.(\d{1,3})\.", key)))
        self.conv = nn.Sequential()
        for index in range(last + 2):
            prefix = f"conv.{index}"
            branch = [f"{prefix}.conv.{number}" for number in (0, 1)]
            if f"{prefix}.0.0.weight" in state:
                self.conv.append(layer(prefix))
            elif all(f"{name}.0.0.weight" in state for name in branch):
                self.conv.append(_EventBlock(nn.Sequential(*map(layer, branch)), join))
            else:
                self.conv.append(nn.MaxPool2d(2))
        self.flatten = nn.Flatten()
        n_classes, n_features = state["out.weight"].shape
        self.out = nn.Linear(n_features, n_classes, bias="out.bias" in state)


class _EventBlock(nn.Module):
    """A block whose shortcut is its input itself."""

    def __init__(self, branch: nn.Module, join: str) -> None:
        super().__init__()
        self.conv = branch
        self.join = join

    def forward(self, x: Tensor) -> Tensor:
        return _joined(self.join, self.conv(x), x)


def _blocks_by_stage(state: Mapping[str, Tensor]) -> dict[int, list[int]]:
    """Return the indices of the blocks in each stage, all in ascending order."""
    found = []
    for key in state:
        if match := _BLOCK_KEY.fullmatch(key):
            found.append((int(match["stage"]), int(match["index"])))
    by_stage: dict[int, list[int]] = {}
    for stage, index in sorted(found):
        by_stage.setdefault(stage, []).append(index)
    return by_stage
