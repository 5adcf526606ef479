"""A batch norm, the neurons of `training_neuron.py` and the sum with a shortcut, fused for training on a GPU.

It does for a GPU what `fused_neuron.py` does for the CPU. Memory limits these operations, so each pass over a layer
that is saved is time saved. This module joins the kernels of `triton_loops.py` to torch.

The tensors may be in bfloat16. The voltages and the batch norm's statistics are always in float32.
"""

from __future__ import annotations

import math
import warnings
from functools import cache
from importlib.util import find_spec
from subprocess import SubprocessError
from typing import Any

import torch
from torch import Tensor, nn

from spikerig.models.kernels import batch_norm
from spikerig.models.kernels.training_neuron import TrainingNeuron

_MAX_STEPS = 16  # the compiler unrolls the loop over time, and more steps would not fit in the registers
_MAX_SUMMING_PROGRAMS = 1024  # enough to fill a large GPU, and few enough that adding up their sums costs little
_MAX_CAUSE_LENGTH = 200  # characters of the compiler's error that a warning quotes


def suits(x: Tensor, neuron: TrainingNeuron) -> bool:
    """Tell whether `fire` takes these arguments."""
    return x.is_cuda and x.dtype != torch.float64 and neuron.steps <= _MAX_STEPS and _triton_works(x.device)


def fire(x: Tensor, norm: nn.BatchNorm2d | Tensor, neuron: TrainingNeuron, shortcut: Tensor | None = None) -> Tensor:
    """Return the spikes of neurons that are driven by `norm(x)`, as (steps, ..., channels). Ask `suits` first.

    Args:
        x: A tensor of (steps, ..., channels), or of (1, ..., channels) if it is constant in time.
        norm: A batch norm in training mode, or only a bias for each channel.
        neuron: The neurons' settings.
        shortcut: What to add to the spikes, if anything.
    """
    weight, bias, bn = batch_norm.parts_of(norm)
    spikes: Tensor = _Fire.apply(x.contiguous(), weight, bias, shortcut, bn, neuron)
    return spikes


@cache
def _triton_works(device: torch.device) -> bool:
    """Try a kernel once. Triton needs a C compiler, Python's headers, and a GPU that it supports."""
    if not find_spec("triton"):
        return False
    from triton.errors import TritonError

    try:
        fire(torch.zeros(1, 1, 1, device=device), torch.zeros(1, device=device), TrainingNeuron(steps=1, decay=1.0))
    except (RuntimeError, OSError, SubprocessError, TritonError) as error:
        cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]
        warnings.warn(f"The neurons run more slowly, since Triton cannot compile them: {cause}", stacklevel=1)
        return False
    return True


class _Fire(torch.autograd.Function):
    """Joins the kernels to autograd. `weight` and `bias` are those of `bn`, if there is one."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, bn: Any, neuron: TrainingNeuron
    ) -> Tensor:
        from spikerig.models.kernels import triton_loops

        scale = weight
        shift = bias
        ctx.moments = None
        if bn is not None:
            mean, inverse_deviation = ctx.moments = _measure(x, bn)
            scale = weight * inverse_deviation
            shift = torch.addcmul(bias, mean, scale, value=-1)

        n_rows, n_channels = _rows_and_channels(x[0])
        stride = n_rows * n_channels
        x_stride = 0 if len(x) == 1 else stride
        if shortcut is not None:
            shortcut = shortcut.contiguous()
        out = x.new_empty(neuron.n_output_steps, *x.shape[1:])
        triton_loops.forward[_tiles(x[0])](
            x,
            scale,
            shift,
            shortcut,
            out,
            n_rows,
            n_channels,
            x_stride,
            stride,
            decay=float(neuron.decay),
            n_steps=neuron.steps,
            gives_rate=neuron.gives_rate,
        )

        ctx.save_for_backward(x, scale, shift)
        ctx.neuron = neuron
        ctx.has_shortcut = shortcut is not None
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        from spikerig.models.kernels import triton_loops

        x, scale, shift = ctx.saved_tensors
        grad_out = gradients[0].contiguous()
        grad_x = torch.empty_like(x)
        n_rows, n_channels = _rows_and_channels(x[0])
        n_row_tiles, n_channel_tiles = _tiles(x[0])
        n_programs = min(n_row_tiles, math.ceil(_MAX_SUMMING_PROGRAMS / n_channel_tiles))
        sums = x.new_empty(n_programs, 2, n_channels, dtype=torch.float32)
        triton_loops.backward[n_programs, n_channel_tiles](
            x,
            scale,
            shift,
            grad_out,
            grad_x,
            sums,
            n_rows,
            n_channels,
            stride=n_rows * n_channels,
            spike_size=ctx.neuron.n_output_steps / ctx.neuron.steps,
            decay=float(ctx.neuron.decay),
            n_steps=ctx.neuron.steps,
            is_constant=len(x) == 1,
            uses_sigmoid=ctx.neuron.uses_sigmoid,
            gives_rate=ctx.neuron.gives_rate,
        )
        grad_bias, grad_weight = sums.sum(0)

        # `grad_x` now holds the drive's gradient. If the norm is only a bias, that is the gradient of `x` already.
        if ctx.moments is not None:
            mean, inverse_deviation = ctx.moments
            grad_weight = torch.addcmul(grad_weight, mean, grad_bias, value=-1) * inverse_deviation
            slope = grad_weight * inverse_deviation
            triton_loops.through_batch_norm[_tiles(x)](x, grad_x, scale, mean, grad_bias, slope, *_rows_and_channels(x))

        grad_shortcut = grad_out if ctx.has_shortcut else None
        return grad_x, grad_weight, grad_bias, grad_shortcut, None, None


def _measure(x: Tensor, bn: Any) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and 1 / standard deviation, and update the running statistics of `bn`."""
    bn.num_batches_tracked.add_(1)
    momentum = bn.momentum or 1 / int(bn.num_batches_tracked)  # without one, torch keeps the mean of all batches
    mean, variance = torch.batch_norm_update_stats(x.flatten(0, -2), bn.running_mean, bn.running_var, momentum)
    return mean, torch.rsqrt(variance + bn.eps)


def _rows_and_channels(x: Tensor) -> tuple[int, int]:
    return math.prod(x.shape[:-1]), x.shape[-1]


def _tiles(x: Tensor) -> tuple[int, int]:
    """Return the number of tiles that cover `x`, along its rows and along its channels."""
    from spikerig.models.kernels.triton_loops import TILE_CHANNELS, TILE_ROWS

    n_rows, n_channels = _rows_and_channels(x)
    return math.ceil(n_rows / TILE_ROWS), math.ceil(n_channels / TILE_CHANNELS)
