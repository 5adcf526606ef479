"""The neurons of `training_neuron.py` in plain torch, for any device and precision.

At each step, a neuron adds its *drive*, the weighted input, to its decayed voltage. At a voltage of 1 or more it fires,
and resets to zero. The backward pass replaces a spike's derivative by a smooth *surrogate*.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from spikerig.models.kernels import lif_torch
from spikerig.models.kernels.training_neuron import ATAN_ALPHA, SIGMOID_ALPHA, THRESHOLD, TrainingNeuron


def fire_portably(drive: Tensor, neuron: TrainingNeuron, shortcut: Tensor | None = None) -> Tensor:
    """Return the neurons' spikes, as (steps, ...). The voltages have at least 32 bits, even under autocast.

    Args:
        drive: What each neuron receives, as (steps, ...), or as (1, ...) if it is the same at every step.
        neuron: The neurons' settings.
        shortcut: What to add to the spikes, if anything.
    """
    spikes: Tensor = _Fire.apply(drive, neuron)
    if neuron.gives_rate:
        spikes = spikes.mean(0, keepdim=True)
    return spikes if shortcut is None else spikes + shortcut


def _spikes(drive: Tensor, neuron: TrainingNeuron) -> Tensor:
    return torch.stack([state.spikes.to(drive.dtype) for state in _simulate(drive, neuron)])


def _drive_gradient(drive: Tensor, neuron: TrainingNeuron, grad_spikes: Tensor) -> Tensor:
    """Return the gradient of the `drive`, given the gradient of its spikes."""
    states = _simulate(drive, neuron)  # simulating again is cheaper than storing the forward pass's voltages
    grad_voltages: list[Tensor] = []
    grad_next_voltage: Tensor | float = 0.0
    for t in reversed(range(neuron.steps)):
        through_spike = grad_spikes[t] * _surrogate_slope(states[t].charged, neuron.uses_sigmoid)
        through_next_step = grad_next_voltage * neuron.decay * ~states[t].spikes  # a reset forgets the voltage
        grad_next_voltage = through_spike + through_next_step
        grad_voltages.insert(0, grad_next_voltage)

    grad_drive = torch.stack(grad_voltages)
    if len(drive) == 1:  # a constant drive collects every step's gradient
        grad_drive = grad_drive.sum(0, keepdim=True)
    return grad_drive.to(drive.dtype)


def _simulate(drive: Tensor, neuron: TrainingNeuron) -> list[lif_torch.LifState]:
    """Return the neurons' state after each step."""
    lif = lif_torch.LifParameters(THRESHOLD, neuron.decay, inclusive=True)
    state = lif_torch.at_rest(drive[0], torch.promote_types(drive.dtype, torch.float32))
    states = []
    for t in range(neuron.steps):
        state = lif_torch.step(lif, state, lif_torch.drive_at(drive, t))
        states.append(state)
    return states


def _surrogate_slope(voltage: Tensor, uses_sigmoid: bool) -> Tensor:
    """Return what stands in for the derivative of a spike with respect to the voltage."""
    excess = voltage - THRESHOLD
    if uses_sigmoid:
        return SIGMOID_ALPHA * torch.sigmoid(SIGMOID_ALPHA * excess) * torch.sigmoid(-SIGMOID_ALPHA * excess)
    return ATAN_ALPHA / 2 / (1 + (math.pi * ATAN_ALPHA / 2 * excess) ** 2)


class _Fire(torch.autograd.Function):
    """Tells autograd to use the surrogate gradient."""

    @staticmethod
    def forward(ctx: Any, drive: Tensor, neuron: TrainingNeuron) -> Tensor:
        ctx.save_for_backward(drive)
        ctx.neuron = neuron
        return _spikes(drive, neuron)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (drive,) = ctx.saved_tensors
        (grad_spikes,) = gradients
        return _drive_gradient(drive, ctx.neuron, grad_spikes), None
