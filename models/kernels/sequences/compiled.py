"""The passes of `passes.py` for float32 on a CPU, as autograd functions around the loops of `loops.py`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from spikerig.models.kernels import buffers
from spikerig.models.kernels.sequences import loops
from spikerig.models.kernels.sequences.blocks import WIDTH
from spikerig.models.kernels.sequences.dynamics import Dynamics, Recurrence
from spikerig.support.arrays import Array


def project(x: Tensor, weight: Tensor) -> Tensor:
    """Do what `passes.project` says."""
    return _Project.apply(x, weight)


def leaky_sum(x: Tensor, decay: Tensor) -> Tensor:
    """Do what `passes.leaky_sum` says."""
    return _LeakySum.apply(x, decay.expand(x.shape[-1]))


def fire(drive: Tensor, dynamics: Dynamics, recurrence: Recurrence | None) -> Tensor:
    """Do what `passes.fire` says."""
    n_neurons = drive.shape[-1]
    learned = (dynamics.current_decay, dynamics.voltage_decay, dynamics.voltage_bias)
    for_each_neuron = [values.expand(n_neurons) for values in learned]
    recurrence = recurrence or Recurrence(drive.new_empty(0, 0))
    return _Fire.apply(drive, recurrence.weight, *for_each_neuron, dynamics, recurrence)


def _array(x: Tensor) -> Array:
    return x.detach().contiguous().numpy()


def _rows(x: Tensor) -> Array:
    """View a sequence as a matrix with one row for each step of each sample."""
    return _array(x).reshape(-1, x.shape[-1])


def _aligned_copy(matrix: Tensor) -> Array:
    """Copy weights to the start of a cache line, where vector loads are fastest."""
    return buffers.empty(*matrix.shape).copy_(matrix.detach()).numpy()


def _weight_gradient(activity: Tensor, grad_drive: Tensor) -> Tensor:
    """Return the gradient of the weights, as (targets, sources), that turned `activity` into a drive."""
    n_targets = grad_drive.shape[-1]
    whole_blocks = math.ceil(n_targets / WIDTH) * WIDTH  # adding to a part of a block is slow
    by_source = buffers.empty(activity.shape[-1], whole_blocks).zero_()
    loops.add_transposed_product(_rows(activity), _rows(grad_drive), by_source.numpy())
    return by_source[:, :n_targets].T


def _product(x: Tensor, matrix: Tensor, multiply: Callable[[Array, Array, Array], None]) -> Tensor:
    product = buffers.empty(*x.shape[:-1], matrix.shape[1])
    multiply(_rows(x), _aligned_copy(matrix), _rows(product))
    return product


def _parameter_table(dynamics: Dynamics, n_neurons: int) -> Array:
    """Lay out the neurons' parameters as `loops.py` takes them."""

    def plain(values: Tensor | float) -> Array | float:
        return values.detach().numpy() if isinstance(values, Tensor) else values

    table = buffers.empty(loops.N_PARAMETERS, n_neurons).zero_().numpy()
    table[loops.CURRENT_DECAY] = plain(dynamics.current_decay)
    table[loops.VOLTAGE_DECAY] = plain(dynamics.voltage_decay)
    table[loops.VOLTAGE_BIAS] = plain(dynamics.voltage_bias)
    table[loops.THRESHOLD] = plain(dynamics.threshold)
    table[loops.SHARPNESS] = plain(dynamics.sharpness)
    table[loops.START_VOLTAGE] = plain(dynamics.start_voltage)
    if dynamics.reset == "value":
        table[loops.ADDED_BY_RESET] = plain(dynamics.reset_voltage)
    else:
        table[loops.KEPT_BY_RESET] = 1
        subtracted_by = loops.ADDED_BY_RESET if dynamics.reset == "subtract" else loops.ADDED_LATE
        table[subtracted_by] = -table[loops.THRESHOLD]
    return table


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight.T, loops.multiply)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_drive: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_drive = grad_drive.contiguous()
        needs_grad_x, needs_grad_weight = ctx.needs_input_grad
        grad_x = _product(grad_drive, weight, loops.multiply_dense) if needs_grad_x else None
        grad_weight = _weight_gradient(x, grad_drive) if needs_grad_weight else None
        return grad_x, grad_weight


class _LeakySum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, decay: Tensor) -> Tensor:
        sums = buffers.empty(*x.shape)
        loops.leaky_sum_forward(_array(x), _array(decay), sums.numpy())
        ctx.save_for_backward(decay, sums)
        return sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_sums: Tensor) -> tuple[Tensor, Tensor]:
        decay, sums = ctx.saved_tensors
        grad_x = buffers.empty(*sums.shape)
        grad_decay = sums.new_zeros(decay.shape)
        loops.leaky_sum_backward(_array(grad_sums), _array(decay), _array(sums), grad_x.numpy(), grad_decay.numpy())
        return grad_x, grad_decay


class _Fire(torch.autograd.Function):
    """The tensors that have gradients are arguments of their own, since autograd does not look into tuples."""

    @staticmethod
    def forward(
        ctx: Any,
        drive: Tensor,
        weight: Tensor,
        current_decay: Tensor,
        voltage_decay: Tensor,
        voltage_bias: Tensor,
        dynamics: Dynamics,
        recurrence: Recurrence,
    ) -> Tensor:
        n_neurons = drive.shape[-1]
        ctx.table = _parameter_table(dynamics, n_neurons)
        ctx.delays = np.ones(n_neurons, np.int64) if recurrence.delays is None else _array(recurrence.delays.long())
        ctx.gradient_share = recurrence.gradient_share
        currents = buffers.empty(*drive.shape)
        voltages = buffers.empty(*drive.shape)
        spikes = buffers.empty(*drive.shape)
        arrivals = buffers.empty(*drive.shape).zero_() if len(weight) else drive.new_empty(0, 0, 0)
        results = [tensor.numpy() for tensor in (currents, voltages, spikes, arrivals)]
        loops.fire_forward(_array(drive), ctx.table, _aligned_copy(weight.T), ctx.delays, *results)
        ctx.save_for_backward(weight, currents, voltages, arrivals)
        return spikes

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_spikes: Tensor) -> tuple[Tensor | None, ...]:
        weight, currents, voltages, arrivals = ctx.saved_tensors
        n_samples, n_steps, n_neurons = currents.shape
        grad_drive = buffers.empty(*currents.shape)
        grad_table = currents.new_zeros(loops.N_LEARNED, n_neurons)
        loops.fire_backward(
            _array(grad_spikes),
            ctx.table,
            _aligned_copy(weight * ctx.gradient_share),
            ctx.delays,
            currents.numpy(),
            voltages.numpy(),
            grad_drive.numpy(),
            grad_table.numpy(),
            buffers.empty(n_steps + int(ctx.delays.max()), n_samples, n_neurons).zero_().numpy(),
            buffers.empty(3, n_samples, n_neurons).zero_().numpy(),
        )
        grad_weight = _weight_gradient(arrivals, grad_drive) if len(weight) else None
        return grad_drive, grad_weight, *grad_table, None, None
