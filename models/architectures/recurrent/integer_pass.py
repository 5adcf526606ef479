"""Run a recurrent model's layers in the chip's integers, in torch, as its evaluation mode does.

Each layer is run whole, as it trains, with the rounded numbers of the integer network. The integers are held in
float64, in which they are exact. Sequences are (batch, steps, channels).
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from spikerig.models.architectures.recurrent.layers import RecurrentLayer
from spikerig.models.architectures.recurrent.lowering import (
    PORT,
    READOUT,
    for_each_neuron,
    group_names,
    weights_between,
)
from spikerig.models.ir.network import Network
from spikerig.models.kernels import lif_torch
from spikerig.models.kernels.sequences.plain import DelayLine


def run_in_integers(chip: Network, layers: Sequence[RecurrentLayer], x: Tensor) -> dict[str, Tensor]:
    """Return what each population of the integer network `chip` emits, given what its port emits."""
    activity = {}
    sources = [PORT]
    for layer, names in zip(layers, group_names(layers), strict=True):
        drive = x @ x.new_tensor(weights_between(chip, sources, names)).T
        x = _spikes(chip, names, drive, layer.delays)
        for name, neurons in zip(names, layer.groups, strict=True):
            activity[name] = x[..., neurons]
        sources = names
    activity[READOUT] = _voltages(chip, x @ x.new_tensor(weights_between(chip, sources, [READOUT])).T)
    return activity


def _membrane(chip: Network, names: Sequence[str], like: Tensor, threshold: Tensor | float) -> lif_torch.LifParameters:
    def parameter(name: str) -> Tensor:
        return like.new_tensor(for_each_neuron(chip, names, name))

    return lif_torch.LifParameters(
        threshold=threshold,
        voltage_decay=parameter("voltage_decay"),
        voltage_bias=parameter("voltage_bias"),
        current_decay=parameter("current_decay"),
        integer=True,
    )


def _spikes(chip: Network, names: Sequence[str], drive: Tensor, delays: Tensor) -> Tensor:
    lif = _membrane(chip, names, drive, threshold=drive.new_tensor(for_each_neuron(chip, names, "threshold")))
    recurrent_weight = drive.new_tensor(weights_between(chip, names, names))
    state = lif_torch.at_rest(drive[:, 0], drive.dtype)
    line = DelayLine(delays, drive[:, 0])
    trains = []
    for step_drive in drive.unbind(1):
        state = lif_torch.step(lif, state, step_drive + line.arriving() @ recurrent_weight.T)
        trains.append(state.spikes.to(drive.dtype))
        line.send(trains[-1])
    return torch.stack(trains, dim=1)


def _voltages(chip: Network, drive: Tensor) -> Tensor:
    """Run the readout, as LIF neurons that never fire."""
    lif = _membrane(chip, [READOUT], drive, threshold=torch.inf)
    state = lif_torch.at_rest(drive[:, 0], drive.dtype)
    state = state._replace(voltage=state.voltage + drive.new_tensor(for_each_neuron(chip, [READOUT], "start_voltage")))
    voltages = []
    for step_drive in drive.unbind(1):
        state = lif_torch.step(lif, state, step_drive)
        voltages.append(state.voltage)
    return torch.stack(voltages, dim=1)
