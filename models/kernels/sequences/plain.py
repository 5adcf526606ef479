"""The passes of `passes.py` in plain torch, for any device and precision. Autograd derives their gradients."""

from __future__ import annotations

import torch
from torch import Tensor

from spikerig.models.kernels import lif_torch
from spikerig.models.kernels.sequences.dynamics import Dynamics, Recurrence


def project(x: Tensor, weight: Tensor) -> Tensor:
    """Do what `passes.project` says."""
    return x @ weight.T


def leaky_sum(x: Tensor, decay: Tensor) -> Tensor:
    """Do what `passes.leaky_sum` says."""
    total = torch.zeros_like(x[:, 0])
    sums = []
    for values in x.unbind(1):
        total = total * decay + values
        sums.append(total)
    return torch.stack(sums, dim=1)


def fire(drive: Tensor, dynamics: Dynamics, recurrence: Recurrence | None) -> Tensor:
    """Do what `passes.fire` says."""
    threshold = _fixed(dynamics.threshold)
    resets_late = dynamics.reset == "subtract-delayed"
    lif = lif_torch.LifParameters(
        threshold=threshold,
        voltage_decay=dynamics.voltage_decay,
        voltage_bias=dynamics.voltage_bias,
        current_decay=dynamics.current_decay,
        reset_voltage=_fixed(dynamics.reset_voltage),
        subtracts=dynamics.reset != "value",
    )
    state = lif_torch.at_rest(drive[:, 0], drive.dtype)
    state = state._replace(voltage=state.voltage + _fixed(dynamics.start_voltage))
    line = DelayLine(recurrence.delays, drive[:, 0]) if recurrence else None

    trains: list[Tensor] = []
    for step_drive in drive.unbind(1):
        if recurrence and line:
            step_drive = step_drive + line.arriving() @ recurrence.weight.T
        if resets_late:
            state = state._replace(voltage=state.charged) if trains else state
            lif = lif._replace(voltage_bias=dynamics.voltage_bias - state.spikes * threshold)
        state = lif_torch.step(lif, state, step_drive)
        only_gradient = surrogate(state.charged - threshold, _fixed(dynamics.sharpness))
        trains.append(state.spikes + only_gradient)
        if recurrence and line:
            line.send(state.spikes + only_gradient * recurrence.gradient_share)
    return torch.stack(trains, dim=1)


def surrogate(excess: Tensor, sharpness: Tensor | float) -> Tensor:
    """Return zeros that have a spike's surrogate gradient, for voltages that are `excess` above their thresholds."""
    smooth = excess / (1 + sharpness * excess.abs())
    return smooth - smooth.detach()


class DelayLine:
    """The spikes that are on their way from a layer back to itself.

    Args:
        delays: The steps that each neuron's spikes take. None means 1 for all.
        like: A tensor with the shape, the type and the device of one step's spikes.
    """

    def __init__(self, delays: Tensor | None, like: Tensor) -> None:
        longest = 1 if delays is None else int(delays.max())
        self._recent = [torch.zeros_like(like)] * longest  # the latest step comes first
        self._positions = None if delays is None or longest == 1 else (delays.long() - 1).expand(1, *like.shape)

    def arriving(self) -> Tensor:
        """Return the spikes that arrive in this step."""
        if self._positions is None:
            return self._recent[0]
        return torch.stack(self._recent).gather(0, self._positions)[0]

    def send(self, spikes: Tensor) -> None:
        """Take this step's spikes, and move on to the next step."""
        self._recent = [spikes, *self._recent[:-1]]


def _fixed(values: Tensor | float) -> Tensor | float:
    return values.detach() if isinstance(values, Tensor) else values
