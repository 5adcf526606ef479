"""The differentiable operations from which a network for sequences is built. Sequences are (batch, steps, channels).

Each runs compiled if it is given float32 on a CPU, and in plain torch otherwise. A neuron's *drive* is the weighted sum
of its inputs in one step.

Example:
    >>> hidden = Dynamics(current_decay=torch.tensor(0.5), voltage_decay=torch.tensor(0.9), voltage_bias=bias)
    >>> spikes = fire(project(x, input_weight), hidden, Recurrence(recurrent_weight))
    >>> readout = leaky_sum(project(spikes, output_weight), torch.tensor(0.8))
"""

from __future__ import annotations

import torch
from torch import Tensor

from spikerig.models.kernels.sequences import compiled, plain
from spikerig.models.kernels.sequences.dynamics import Dynamics, Recurrence
from spikerig.support.errors import InputError


def project(x: Tensor, weight: Tensor) -> Tensor:
    """Return the drive that `x` causes through a `weight` of (targets, sources). Zeros in `x` cost almost nothing."""
    _check_shape("The weights", weight, (len(weight), x.shape[-1]))
    return compiled.project(x, weight) if _can_compile(x, weight) else plain.project(x, weight)


def leaky_sum(x: Tensor, decay: Tensor) -> Tensor:
    """Return y, where `y[t] = decay * y[t - 1] + x[t]`. `decay` is one value, or one for each channel.

    An `Integrator` is two of these: one for its current, and one for its voltage.
    """
    return compiled.leaky_sum(x, decay) if _can_compile(x, decay) else plain.leaky_sum(x, decay)


def fire(drive: Tensor, dynamics: Dynamics, recurrence: Recurrence | None = None) -> Tensor:
    """Return the spikes of a layer of LIF neurons, as 0 and 1, given the `drive` that comes from outside the layer."""
    tensors = [drive, dynamics.current_decay, dynamics.voltage_decay, dynamics.voltage_bias]
    if recurrence:
        n_neurons = drive.shape[-1]
        tensors.append(recurrence.weight)
        _check_shape("The recurrent weights", recurrence.weight, (n_neurons, n_neurons))
        if recurrence.delays is not None:
            _check_shape("The delays", recurrence.delays, (n_neurons,))
            if recurrence.delays.min() < 1:
                raise InputError("A spike takes at least one step to return to its own layer.")
    form = compiled if _can_compile(*tensors) else plain
    spikes: Tensor = form.fire(drive, dynamics, recurrence)
    return spikes


def _can_compile(*tensors: Tensor) -> bool:
    return all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors)


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    """Refuse a tensor of the wrong shape. The compiled loops would read past its end."""
    if tensor.shape != shape:
        raise InputError(f"{name} must have the shape {shape}, not {tuple(tensor.shape)}.")
