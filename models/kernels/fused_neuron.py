"""A batch norm, the neurons of `training_neuron.py` and the sum with a shortcut, fused for training on the CPU.

At each step, a neuron adds its *drive*, which is the batch norm's output, to its decayed voltage. At a voltage of 1 or
more it fires, and resets to zero. A batch norm comes down to a scale and a shift for each channel, called `affine`.

torch would pass over the whole layer several times for each time step. These kernels take one *block*, a run of
neighbouring neurons, through all the steps while it is in the cache. A *share* is the blocks of one turn of a parallel
loop. The kernels' arrays are (steps, neurons), and neuron `i` is in channel `i % n_channels`.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numba import get_num_threads, njit, prange
from torch import Tensor, nn

from spikerig.models.kernels import batch_norm, buffers
from spikerig.models.kernels.batch_norm import GRAD_SCALE, GRAD_SHIFT, SCALE, SHIFT
from spikerig.models.kernels.lif_compiled import after_spike, charged, decayed, fires
from spikerig.models.kernels.neuron_blocks import (
    N_SHARES,
    block_extent,
    block_starts,
    repeat_over_block,
    sum_by_channel,
)
from spikerig.models.kernels.training_neuron import ATAN_ALPHA, SIGMOID_ALPHA, THRESHOLD, TrainingNeuron
from spikerig.support.arrays import Array
from spikerig.support.jit import kernel

_BLOCK_SIZE = 4096  # in neurons: few enough to stay in the cache between steps, and enough for the CPU to prefetch

# A plain Python number would make Numba compute in float64.
_ZERO = np.float32(0)
_ONE = np.float32(1)
_THRESHOLD = np.float32(THRESHOLD)

# The sigmoid's exp(-y) is computed as exp(-y / 64), squared six times.
_N_SQUARINGS = 6
_MAX_SERIES_ARGUMENT = np.float32(0.4)  # where the series is still accurate, and the slope is as good as zero


def fire(x: Tensor, norm: nn.BatchNorm2d | Tensor, neuron: TrainingNeuron, shortcut: Tensor | None = None) -> Tensor:
    """Return the spikes of neurons that are driven by `norm(x)`, as (steps, ..., channels).

    Args:
        x: A float32 tensor on the CPU, as (steps, ..., channels), or (1, ..., channels) if it is constant in time.
        norm: A batch norm in training mode, or only a bias for each channel.
        neuron: The neurons' settings.
        shortcut: What to add to the spikes, if anything.
    """
    weight, bias, bn = batch_norm.parts_of(norm)
    spikes: Tensor = _Fire.apply(x.contiguous(), weight, bias, shortcut, bn, neuron)
    return spikes


class _Fire(torch.autograd.Function):
    """Joins the kernels to autograd. `scale` and `shift` are the weight and bias of `bn`, if there is one."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, shortcut: Tensor | None, bn: Any, neuron: TrainingNeuron
    ) -> Tensor:
        x_rows = buffers.as_matrix(x)
        affine = np.stack([scale.detach().numpy(), shift.detach().numpy()])
        moments = None if bn is None else _fold_statistics(x_rows, affine, bn)
        shortcut_rows = x_rows[:0] if shortcut is None else buffers.as_matrix(shortcut.contiguous())
        out = buffers.empty(neuron.n_output_steps, *x.shape[1:])
        _forward(x_rows, affine, neuron.steps, np.float32(neuron.decay), shortcut_rows, buffers.as_matrix(out))

        ctx.save_for_backward(x)
        ctx.neuron = neuron
        ctx.affine = affine
        ctx.moments = moments
        ctx.has_shortcut = shortcut is not None
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        grad_out = gradients[0].contiguous()
        grad_x = buffers.empty(*x.shape)
        x_rows = buffers.as_matrix(x)
        grad_x_rows = buffers.as_matrix(grad_x)
        grad_affine = _backward(
            x_rows,
            ctx.affine,
            ctx.neuron.steps,
            np.float32(ctx.neuron.decay),
            ctx.neuron.uses_sigmoid,
            buffers.as_matrix(grad_out),
            grad_x_rows,
            get_num_threads(),
        )
        # `grad_x` now holds the drive's gradient. If the norm is only a bias, that is the gradient of `x` already.
        if ctx.moments is not None:
            batch_norm.backpropagate(x_rows, ctx.affine, ctx.moments, grad_affine, grad_x_rows)

        grad_scale = torch.from_numpy(grad_affine[GRAD_SCALE])
        grad_shift = torch.from_numpy(grad_affine[GRAD_SHIFT])
        grad_shortcut = grad_out if ctx.has_shortcut else None
        return grad_x, grad_scale, grad_shift, grad_shortcut, None, None


def _fold_statistics(x: Array, affine: Array, bn: Any) -> Array:
    """Call `batch_norm.fold_statistics` with the settings and the running statistics of torch's batch norm `bn`."""
    n_batches = int(bn.num_batches_tracked.add_(1))
    momentum = bn.momentum or 1 / n_batches  # without a momentum, torch keeps the plain mean of all batches
    running_mean = bn.running_mean.numpy()
    running_var = bn.running_var.numpy()
    return batch_norm.fold_statistics(x, affine, running_mean, running_var, momentum, bn.eps, get_num_threads())


@kernel(parallel=True)
def _forward(x: Array, affine: Array, n_steps: int, decay: float, shortcut: Array, out: Array) -> None:
    """Fill `out` with the spikes plus the `shortcut`, which has no rows if there is none.

    If `out` has only one row, that gets the mean of the spikes over the steps.
    """
    block_affine = repeat_over_block(affine, _BLOCK_SIZE)
    block_size = block_affine.shape[1]
    spike_size = np.float32(len(out) / n_steps)
    n_neurons = x.shape[1]
    for share in prange(N_SHARES):
        voltages = np.zeros((n_steps + 1, block_size), np.float32)
        for start in block_starts(n_neurons, block_size, share, N_SHARES):
            first, length = block_extent(n_neurons, block_size, start)
            _charge_block(x, block_affine, decay, first, length, voltages)
            for t in range(len(out)):
                for i in range(length):
                    out[t, first + i] = spike_size * np.float32(_fires(voltages[t + 1, i]))
                if len(shortcut) > 0:
                    for i in range(length):
                        out[t, first + i] += shortcut[t, first + i]
            for t in range(len(out), n_steps):
                for i in range(length):
                    out[0, first + i] += spike_size * np.float32(_fires(voltages[t + 1, i]))


@kernel(parallel=True, error_model="numpy")
def _backward(
    x: Array,
    affine: Array,
    n_steps: int,
    decay: float,
    uses_sigmoid: bool,
    grad_out: Array,
    grad_drive: Array,
    n_threads: int,
) -> Array:
    """Fill in `grad_drive`, the gradient of `x * scale + shift`. Return the gradients of the shift and the scale."""
    block_affine = repeat_over_block(affine, _BLOCK_SIZE)
    block_size = block_affine.shape[1]
    spike_size = np.float32(len(grad_out) / n_steps)
    n_neurons = x.shape[1]
    sums = np.zeros((n_threads, 2, block_size), np.float32)
    for thread in prange(len(sums)):
        voltages = np.zeros((n_steps + 1, block_size), np.float32)
        grad_voltages = np.zeros((n_steps + 1, block_size), np.float32)  # the row after the last step stays zero
        for start in block_starts(n_neurons, block_size, thread, len(sums)):
            first, length = block_extent(n_neurons, block_size, start)
            # Charging again is cheaper than storing the voltages of the forward pass.
            _charge_block(x, block_affine, decay, first, length, voltages)

            for t in range(n_steps - 1, -1, -1):
                out_step = t % len(grad_out)  # a rate has only one step
                for i in range(length):
                    voltage = voltages[t + 1, i]
                    through_spike = grad_out[out_step, first + i] * spike_size * _surrogate_slope(voltage, uses_sigmoid)
                    kept_share = np.float32(not _fires(voltage))  # a reset forgets the voltage
                    grad_voltages[t, i] = through_spike + grad_voltages[t + 1, i] * decay * kept_share

            if len(x) == 1:  # a constant drive collects every step's gradient
                for t in range(1, n_steps):
                    for i in range(length):
                        grad_voltages[0, i] += grad_voltages[t, i]

            for t in range(len(x)):
                for i in range(length):
                    grad_drive[t, first + i] = grad_voltages[t, i]
                    sums[thread, GRAD_SHIFT, i] += grad_voltages[t, i]
                    sums[thread, GRAD_SCALE, i] += grad_voltages[t, i] * x[t, first + i]
    return sum_by_channel(sums, affine.shape[1])


@njit(inline="always")
def _charge_block(x: Array, block_affine: Array, decay: float, first: int, length: int, voltages: Array) -> None:
    """Fill `voltages[t + 1]` with a block's voltages before their reset at step t. Row 0 stays zero: the start."""
    for t in range(len(voltages) - 1):
        x_step = t % len(x)  # a constant `x` has only one step
        for i in range(length):
            drive = x[x_step, first + i] * block_affine[SCALE, i] + block_affine[SHIFT, i]
            voltages[t + 1, i] = _next_voltage(voltages[t, i], decay, drive)


@njit
def _next_voltage(voltage: float, decay: float, drive: float) -> float:
    """Take a voltage from just before one step's reset to just before the next one's."""
    if _fires(voltage):
        voltage = after_spike(voltage, reset_term=_ZERO, subtracts=False)
    kept = decayed(voltage, decay, integer=False)
    return charged(kept, drive, bias=_ZERO, integer=False)


@njit
def _fires(voltage: float) -> bool:
    return fires(voltage, _THRESHOLD, inclusive=True)


@njit(error_model="numpy")
def _surrogate_slope(voltage: float, uses_sigmoid: bool) -> float:
    """Return what stands in for the derivative of a spike with respect to the voltage."""
    excess = voltage - _THRESHOLD
    if uses_sigmoid:
        return _sigmoid_slope(excess)
    z = excess * np.float32(math.pi * ATAN_ALPHA / 2)
    return np.float32(ATAN_ALPHA / 2) / (_ONE + z * z)  # type: ignore[return-value]


@njit(inline="always")
def _sigmoid_slope(excess: float) -> float:
    """Return the derivative of `sigmoid(alpha * excess)`.

    A call to the C library's `exp` would keep the loop from vectorising. So this takes the exponential of a small
    fraction of the argument, where a short Taylor series is enough, and squares it back up.
    """
    y = min(abs(excess) * np.float32(SIGMOID_ALPHA / 2**_N_SQUARINGS), _MAX_SERIES_ARGUMENT)
    exponential = _ONE - y * (_ONE - y * (np.float32(1 / 2) - y * (np.float32(1 / 6) - y * np.float32(1 / 24))))
    for _ in range(_N_SQUARINGS):
        exponential *= exponential
    denominator = (_ONE + exponential) * (_ONE + exponential)
    return np.float32(SIGMOID_ALPHA) * exponential / denominator  # type: ignore[return-value]
