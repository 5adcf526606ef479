"""A batch norm, SpikingJelly's IF or LIF neurons and an ADD join, fused over time for training on the CPU."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import get_num_threads, njit, prange
from torch import Tensor, nn

from spikerig.models.arrays import Array
from spikerig.models.jit import kernel
from spikerig.models.kernels.buffers import empty, rows

ATAN_ALPHA, SIGMOID_ALPHA = 2.0, 4.0  # the sharpness of each surrogate, as SpikingJelly has it
_BLOCK = 4096  # neurons: few enough to stay in the cache from step to step, and enough for it to read ahead


class Neuron(NamedTuple):
    """The number of steps, the share of the voltage that is kept, and whether the surrogate is the sigmoid."""

    steps: int
    decay: float
    sigmoid: bool = False


def fire(x: Tensor, norm: nn.BatchNorm2d | Tensor, neuron: Neuron, shortcut: Tensor | None = None) -> Tensor:
    """Run `v = decay * v + norm(x)`, firing on `v >= 1` with a hard, detached reset, and add any shortcut.

    `x` is float32 with the shape (steps, ..., channels), or (1, ..., channels) if it is constant in time.
    `norm` is a batch norm in training mode, or only a bias.
    """
    scale, shift, bn = (
        (torch.ones_like(norm), norm, None) if isinstance(norm, Tensor) else (norm.weight, norm.bias, norm)
    )
    spikes: Tensor = _Fire.apply(x.contiguous(), scale, shift, shortcut, bn, neuron)
    return spikes


class _Fire(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, shortcut: Tensor | None, bn: Any, neuron: Neuron
    ) -> Tensor:
        ctx.neuron, ctx.joins, ctx.moments = neuron, shortcut is not None, bn and _moments(x, bn)
        if bn:
            mean, spread = ctx.moments
            scale, shift = scale / spread, shift - mean * scale / spread
        out = empty(neuron.steps, *x.shape[1:])
        added = rows(out)[:0] if shortcut is None else rows(shortcut.contiguous())
        _forward(rows(x), _tiled(scale, shift), np.float32(neuron.decay), added, rows(out))
        ctx.save_for_backward(x, scale, shift)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, scale, shift), of_out = ctx.saved_tensors, gradients[0].contiguous()
        of_x, table = empty(*x.shape), _tiled(scale, shift)
        sums = np.zeros((get_num_threads(), *table.shape), np.float32)
        _backward(rows(x), table, np.float32(ctx.neuron.decay), ctx.neuron.sigmoid, rows(of_out), rows(of_x), sums)
        (of_shift, with_x), of_scale = _by_channel(sums, len(scale)), None
        if ctx.moments:  # the batch's mean and spread depend on x too
            (mean, spread), n = ctx.moments, x.numel() // len(scale)
            of_scale = (with_x - mean * of_shift) / spread
            slope = -scale * of_scale / (spread * n)
            _combine(rows(of_x), rows(x), _tiled(scale, slope, -scale * of_shift / n - slope * mean))
        return of_x, of_scale, of_shift, of_out if ctx.joins else None, None, None


def _moments(x: Tensor, bn: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and standard deviation, and update the running ones as torch does."""
    n, centre = x.numel() // x.shape[-1], x.view(-1, x.shape[-1])[:: -(-x.numel() // x.shape[-1] // 61)].mean(0)
    sums = np.zeros((get_num_threads(), 2, (table := _tiled(centre)).shape[1]), np.float32)
    _sum_powers(rows(x), table, sums)  # about a rough mean, so that the squares do not cancel
    offset, square = _by_channel(sums, x.shape[-1]) / n
    mean, variance = centre + offset, (square - offset**2).clamp(min=0)
    momentum = bn.momentum or 1 / float(bn.get_buffer("num_batches_tracked") + 1)
    bn.get_buffer("num_batches_tracked").add_(1)
    bn.get_buffer("running_mean").lerp_(mean, momentum)
    bn.get_buffer("running_var").lerp_(variance * n / max(n - 1, 1), momentum)
    return mean, torch.sqrt(variance + bn.eps)


def _tiled(*values: Tensor) -> Array:
    """Repeat values of each channel over a block of neurons."""
    return np.tile(torch.stack(values).detach().numpy(), -(-_BLOCK // len(values[0])))


def _by_channel(sums: Array, n_channels: int) -> Tensor:
    return torch.from_numpy(sums.reshape(len(sums), 2, -1, n_channels).sum((0, 2)))


@njit(inline="always")
def _starts(size: int, block: int, thread: int, n_threads: int) -> range:
    n_blocks, own = -(-size // block), np.int64(thread)
    return range(own * n_blocks // n_threads * block, (own + 1) * n_blocks // n_threads * block, block)


@njit(inline="always")
def _charge(x: Array, table: Array, decay: float, start: int, n: int, charged: Array) -> None:
    """Fill `charged[t + 1]` with the voltages of one block of neurons before their reset at step t."""
    for t in range(len(charged) - 1):
        step = t % len(x)
        for i in range(n):
            kept = charged[t, i] * decay if charged[t, i] < np.float32(1) else np.float32(0)
            charged[t + 1, i] = kept + (x[step, start + i] * table[0, i] + table[1, i])


@njit(inline="always")
def _span(size: int, block: int, start: int) -> tuple[int, int]:
    """Unsigned indices cannot wrap around, which lets the loops vectorise."""
    return np.uint64(start), np.uint64(min(block, size - start))  # type: ignore[return-value]


@kernel(parallel=True)
def _sum_powers(x: Array, centre: Array, sums: Array) -> None:
    size, block = x.shape[1], centre.shape[1]
    for thread in prange(len(sums)):
        for t in range(len(x)):
            for start in _starts(size, block, thread, len(sums)):
                at, n = _span(size, block, start)
                for i in range(n):
                    offset = x[t, at + i] - centre[0, i]
                    sums[thread, 0, i] += offset
                    sums[thread, 1, i] += offset * offset


@kernel(parallel=True)
def _forward(x: Array, table: Array, decay: float, shortcut: Array, out: Array) -> None:
    size, block, n_parts = x.shape[1], table.shape[1], 64
    for part in prange(n_parts):
        charged = np.zeros((len(out) + 1, block), np.float32)
        for start in _starts(size, block, part, n_parts):
            at, n = _span(size, block, start)
            _charge(x, table, decay, at, n, charged)
            for t in range(len(out)):
                for i in range(n):
                    out[t, at + i] = np.float32(charged[t + 1, i] >= np.float32(1))
                for i in range(n if len(shortcut) else np.uint64(0)):
                    out[t, at + i] += shortcut[t, at + i]


@njit(error_model="numpy")
def _slope(over: float, sigmoid: bool) -> float:
    """Return the surrogate's derivative at a voltage this far over the threshold."""
    one = np.float32(1)
    if sigmoid:  # exp(-y) is the 64th power of exp(-y / 64), whose series is short and, unlike libm, vectorises
        y = min(abs(over) * np.float32(SIGMOID_ALPHA / 64), np.float32(0.4))
        tail = one - y * (one - y * (np.float32(1 / 2) - y * (np.float32(1 / 6) - y * np.float32(1 / 24))))
        for _ in range(6):
            tail *= tail
        return np.float32(SIGMOID_ALPHA) * tail / ((one + tail) * (one + tail))  # type: ignore[return-value]
    z = over * np.float32(math.pi * ATAN_ALPHA / 2)
    return np.float32(ATAN_ALPHA / 2) / (one + z * z)  # type: ignore[return-value]


@kernel(parallel=True, error_model="numpy")
def _backward(x: Array, table: Array, decay: float, sigmoid: bool, of_out: Array, of_drive: Array, sums: Array) -> None:
    size, block, n_steps = x.shape[1], table.shape[1], len(of_out)
    for thread in prange(len(sums)):
        charged, of_v = np.zeros((n_steps + 1, block), np.float32), np.zeros((n_steps + 1, block), np.float32)
        for start in _starts(size, block, thread, len(sums)):
            at, n = _span(size, block, start)
            _charge(x, table, decay, at, n, charged)  # which is cheaper than storing the voltages
            for t in range(n_steps - 1, -1, -1):
                for i in range(n):
                    over = charged[t + 1, i] - np.float32(1)
                    of_v[t, i] = of_out[t, at + i] * _slope(over, sigmoid) + of_v[t + 1, i] * decay * np.float32(
                        over < 0
                    )
            for t in range(len(x), n_steps):  # a constant drive collects every step's gradient
                for i in range(n):
                    of_v[0, i] += of_v[t, i]
            for t in range(len(x)):
                for i in range(n):
                    of_drive[t, at + i] = of_v[t, i]
                    sums[thread, 0, i] += of_v[t, i]
                    sums[thread, 1, i] += of_v[t, i] * x[t, at + i]


@kernel(parallel=True)
def _combine(gradient: Array, x: Array, table: Array) -> None:
    size, block, n_parts = x.shape[1], table.shape[1], 64
    for part in prange(n_parts):
        for t in range(len(x)):
            for start in _starts(size, block, part, n_parts):
                at, n = _span(size, block, start)
                for i in range(n):
                    gradient[t, at + i] = gradient[t, at + i] * table[0, i] + x[t, at + i] * table[1, i] + table[2, i]
