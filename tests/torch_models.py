"""SpikingJelly models as users write them, and a plain way to run them."""

import copy

import torch
from spikingjelly.activation_based import functional, layer, neuron
from torch import nn


def _feed(module, x, steps):
    frames = x.transpose(0, 1) if steps is None else x.expand(steps, *x.shape)
    if isinstance(module, EventSew):
        return module(x)[None]
    if any(getattr(part, "step_mode", "s") == "m" for part in module.modules()):
        return module(frames.contiguous())
    return torch.stack([module(frame) for frame in frames])


@torch.no_grad()
def run_module(module, x, steps):
    """Return the output as (samples, steps, ...), computed in float64."""
    module = copy.deepcopy(module).double().eval()
    functional.reset_net(module)
    return _feed(module, x.double(), steps).transpose(0, 1).numpy()


@torch.no_grad()
def calibrated(module, x, steps):
    """Let the batch norms see data, and lift their biases, so that every layer fires."""
    for bn in module.modules():
        if isinstance(bn, nn.BatchNorm2d):
            bn.momentum = None
            nn.init.uniform_(bn.bias, 0.3, 1)
    _feed(module.train(), x, steps)
    functional.reset_net(module)
    return module.eval()


def _unit(n_in, n_out, size):
    convolution = layer.SeqToANNContainer(
        nn.Conv2d(n_in, n_out, size, padding="same", bias=False), nn.BatchNorm2d(n_out)
    )
    return nn.Sequential(convolution, neuron.ParametricLIFNode(2.3, step_mode="m"))


class _PooledBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.branch = nn.Sequential(_unit(width, width, 3), _unit(width, width, 3))
        self.pool = layer.SeqToANNContainer(nn.MaxPool2d(2))

    def forward(self, x):
        y = self.branch(x)
        y += x
        return self.pool(y)


class EventSew(nn.Module):
    """Takes (N, T, 2, H, W), with parametric LIF neurons and a max pool after each ADD join."""

    def __init__(self, n_blocks, n_features, width=4):
        super().__init__()
        self.body = nn.Sequential(_unit(2, width, 1), *(_PooledBlock(width) for _ in range(n_blocks)), nn.Flatten(2))
        self.out = nn.Linear(n_features, 3)

    def forward(self, x):
        return self.out(self.body(x.transpose(0, 1)).mean(0))
