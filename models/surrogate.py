"""SpikingJelly's IF and LIF neurons for training on the CPU, fused over time in one pass each way."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numba import njit, prange

from spikerig.models.arrays import Array

ALPHA = 2.0  # the sharpness of the arctangent surrogate
_BLOCK = 2048  # neurons whose state stays in the first-level cache from one step to the next


def fire(drive: torch.Tensor, steps: int, decay: float) -> torch.Tensor:
    """Run `v = decay * v + drive`, firing on `v >= 1` with a hard, detached reset.

    `drive` is float32, and contiguous with the shape (steps, ...), or (1, ...) if it is constant in time.
    """
    spikes: torch.Tensor = _Fire.apply(drive, steps, decay)
    return spikes


class _Fire(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, drive: torch.Tensor, steps: int, decay: float) -> torch.Tensor:
        spikes = drive.new_empty((steps, *drive.shape[1:]))
        _forward(_by_step(drive), np.float32(decay), _by_step(spikes))
        ctx.save_for_backward(drive)
        ctx.decay = decay
        return spikes

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (drive,) = ctx.saved_tensors
        result = torch.empty_like(drive)
        _backward(_by_step(drive), np.float32(ctx.decay), _by_step(gradients[0].contiguous()), _by_step(result))
        return result, None, None


def _by_step(tensor: torch.Tensor) -> Array:
    return tensor.detach().view(len(tensor), -1).numpy()


@njit(inline="always")
def _charge(drive: Array, decay: float, start: int, charged: Array) -> None:
    """Fill `charged[t + 1]` with the voltages of one block of neurons before their reset at step t."""
    charged[0] = 0
    for t in range(len(charged) - 1):
        x, before, after = drive[t % len(drive), start : start + _BLOCK], charged[t], charged[t + 1]
        for i in range(len(x)):
            after[i] = before[i] * np.float32(before[i] < np.float32(1)) * decay + x[i]


@njit(parallel=True, cache=True)
def _forward(drive: Array, decay: float, spikes: Array) -> None:
    for block in prange(-(-drive.shape[1] // _BLOCK)):
        start, charged = block * _BLOCK, np.empty((len(spikes) + 1, _BLOCK), np.float32)
        _charge(drive, decay, start, charged)
        for t in range(len(spikes)):
            out, v = spikes[t, start : start + _BLOCK], charged[t + 1]
            for i in range(len(out)):
                out[i] = np.float32(v[i] >= np.float32(1))


@njit(parallel=True, cache=True, error_model="numpy")
def _backward(drive: Array, decay: float, gradient: Array, result: Array) -> None:
    one, height, slope = np.float32(1), np.float32(ALPHA / 2), np.float32(math.pi * ALPHA / 2)
    for block in prange(-(-drive.shape[1] // _BLOCK)):
        # Charging again is cheaper than storing the voltages and reading them back from memory.
        start, charged = block * _BLOCK, np.empty((len(gradient) + 1, _BLOCK), np.float32)
        _charge(drive, decay, start, charged)
        of_v = np.zeros(_BLOCK, np.float32)
        result[0, start : start + _BLOCK] = 0
        for t in range(len(gradient) - 1, -1, -1):
            of_spike, v = gradient[t, start : start + _BLOCK], charged[t + 1]
            for i in range(len(of_spike)):
                z, kept = slope * (v[i] - one), decay * np.float32(v[i] < one)
                of_v[i] = of_spike[i] * height / (one + z * z) + of_v[i] * kept
            out = result[t % len(result), start : start + _BLOCK]
            if len(result) == 1:  # a constant drive collects every step's gradient
                for i in range(len(out)):
                    out[i] += of_v[i]
            else:
                for i in range(len(out)):
                    out[i] = of_v[i]
