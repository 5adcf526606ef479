"""The layers of a recurrent spiking network, as they train. Sequences are (batch, steps, channels).

A *decay* is the share of a value that is kept from one step to the next. It is learned as the logarithm of a time
constant `tau`, with `decay = tau / (1 + tau)`, so it stays between 0 and 1.

The weights that are learned are not the network's own. The optimiser keeps their rows at a mean length of 1, and each
matrix has a learned *gain* that sets its size. They are also multiplied by a factor that shrinks as the decays grow, so
that fast and slow neurons fire about equally often.

A layer is *on the grid* once its weights and decays are rounded to the values that the chip can hold.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from spikerig.models.architectures.trainable import Grid
from spikerig.models.chips import DECAY_UNIT
from spikerig.models.kernels.sequences import passes
from spikerig.models.kernels.sequences.dynamics import Dynamics, Recurrence

_FASTEST_VOLTAGE = 2.0  # the time constant, in steps, with which the fastest group starts
_CURRENT_TO_VOLTAGE_TIME = 0.25  # the first ratio of a group's two time constants
_RECURRENT_GAIN = 1.5  # with which the recurrent weights start
_FIRST_READOUT_SIZE = 0.3
_SHARPNESS = 10.0  # of the surrogate gradient
_RECURRENT_GRADIENT_SHARE = 0.5
_LEAST_GAIN = 1e-9
_LONGEST_TIME = DECAY_UNIT / 2  # a slower decay would round to 1 on the chip

_DECAY_GRID = Grid(step=1 / DECAY_UNIT, weight_max=DECAY_UNIT - 1)


class LayerValues(NamedTuple):
    """A layer's numbers as the network has them. Weights are (targets, sources), and the rest is for each neuron."""

    input_weight: Tensor
    recurrent_weight: Tensor
    current_decay: Tensor
    voltage_decay: Tensor
    bias: Tensor


class ReadoutValues(NamedTuple):
    """The readout's numbers as the network has them. It has one decay."""

    weight: Tensor
    decay: Tensor
    bias: Tensor
    start_voltage: Tensor


class LayerGrid(NamedTuple):
    """What a layer can have on the chip: the grids of its two matrices of weights, and each neuron's threshold."""

    inputs: Grid
    recurrent: Grid
    threshold: Tensor


class RecurrentLayer(nn.Module):
    """LIF neurons with a threshold of 1 that reset to 0, each of which reaches all the others.

    Args:
        n_inputs: The number of channels that feed the layer.
        width: The number of neurons.
        n_groups: The number of groups of neighbouring neurons. Each has one pair of decays.
        memory: The time constant with which the slowest group starts.
        longest_delay: The most steps that a spike takes to return to the layer.
        input_gain: The gain with which the input weights start. 1 suits standardised values.

    Attributes:
        groups: The neurons of each group.
        grid: What its numbers are rounded to, once the layer is on the grid.
    """

    delays: Tensor
    group_of_neuron: Tensor

    def __init__(
        self, n_inputs: int, width: int, n_groups: int, memory: int, longest_delay: int, input_gain: float
    ) -> None:
        super().__init__()
        self.groups = [slice(width * i // n_groups, width * (i + 1) // n_groups) for i in range(n_groups)]
        self.grid: LayerGrid | None = None
        self._has_delays = longest_delay > 1

        self.input_weight = nn.Parameter(torch.randn(width, n_inputs) / math.sqrt(n_inputs))
        self.recurrent_weight = nn.Parameter(torch.randn(width, width) / math.sqrt(width))
        self.log_gains = nn.Parameter(torch.tensor([input_gain, _RECURRENT_GAIN]).log())
        self.bias = nn.Parameter(torch.zeros(width))
        slowest_first = torch.linspace(math.log(memory), math.log(min(_FASTEST_VOLTAGE, memory)), n_groups)
        current_times = slowest_first + math.log(_CURRENT_TO_VOLTAGE_TIME)
        self.log_times = nn.Parameter(torch.stack([current_times, slowest_first]))

        group_sizes = torch.tensor([group.stop - group.start for group in self.groups])
        self.register_buffer("group_of_neuron", torch.repeat_interleave(group_sizes), persistent=False)
        self.register_buffer("delays", (longest_delay ** torch.rand(width)).round().long())

    def forward(self, x: Tensor, unit: float = 1.0) -> Tensor:
        """Return the spikes. The layer's input is `x * unit`, which costs less than scaling a large `x`."""
        values = self.values()
        input_weight = values.input_weight
        recurrent_weight = values.recurrent_weight
        threshold: Tensor | float = 1.0
        if self.grid:
            input_weight = self.grid.inputs.snap(input_weight)
            recurrent_weight = self.grid.recurrent.snap(recurrent_weight)
            threshold = self.grid.threshold

        drive = passes.project(x, input_weight if unit == 1 else input_weight * unit)
        dynamics = Dynamics(values.current_decay, values.voltage_decay, values.bias, threshold, sharpness=_SHARPNESS)
        delays = self.delays if self._has_delays else None
        return passes.fire(drive, dynamics, Recurrence(recurrent_weight, delays, _RECURRENT_GRADIENT_SHARE))

    def values(self) -> LayerValues:
        """Return the network's own numbers, with weights that are not rounded."""
        current_decay, voltage_decay = _decays(self.log_times)[:, self.group_of_neuron]
        voltage_leak = 1 - voltage_decay
        factor = _weight_factor(current_decay, voltage_leak)
        input_gain, recurrent_gain = self.log_gains.exp()
        return LayerValues(
            input_weight=self.input_weight * (factor * input_gain),
            recurrent_weight=self.recurrent_weight * (factor * recurrent_gain),
            current_decay=current_decay,
            voltage_decay=voltage_decay,
            bias=self.bias * voltage_leak,
        )

    @torch.no_grad()
    def adopt(self, input_weight: Tensor, recurrent_weight: Tensor, bias: Tensor) -> None:
        """Do the reverse of `values`, at the present decays."""
        values = self.values()
        voltage_leak = 1 - values.voltage_decay
        factor = _weight_factor(values.current_decay, voltage_leak)
        matrices = [(self.input_weight, input_weight), (self.recurrent_weight, recurrent_weight)]
        for log_gain, (learned, wanted) in zip(self.log_gains, matrices, strict=True):
            unscaled = wanted / factor
            gain = (unscaled.norm() / math.sqrt(len(unscaled))).clamp(min=_LEAST_GAIN)
            learned.copy_(unscaled / gain)
            log_gain.copy_(gain.log())
        self.bias.copy_(bias / voltage_leak)


class LeakyReadout(nn.Module):
    """Leaky integrators that share one learned decay.

    Args:
        n_inputs: The number of neurons that feed them.
        n_outputs: Their number.
        time_constant: The time constant with which they start.
        gain: A fixed factor on the learned weights.

    Attributes:
        mean: The mean of each output's targets. For classes it is 0.
        spread: Their standard deviation. For classes it is 1. So what is learned is of the same size for any units.
        grid: The grid of the weights, once the layer is on the grid.
    """

    mean: Tensor
    spread: Tensor

    def __init__(self, n_inputs: int, n_outputs: int, time_constant: float, gain: float) -> None:
        super().__init__()
        self.gain = gain
        self.grid: Grid | None = None
        self.weight = nn.Parameter(torch.randn(n_outputs, n_inputs) * _FIRST_READOUT_SIZE / math.sqrt(n_inputs))
        self.bias = nn.Parameter(torch.zeros(n_outputs))
        self.log_time = nn.Parameter(torch.tensor([math.log(time_constant)]))
        self.register_buffer("mean", torch.zeros(n_outputs))
        self.register_buffer("spread", torch.ones(n_outputs))

    def forward(self, spikes: Tensor) -> Tensor:
        """Return the voltages."""
        values = self.values()
        weight = self.grid.snap(values.weight) if self.grid else values.weight
        # The voltage starts at the mean, and the mean's part of the bias holds it there. So it can be added last.
        drive = passes.project(spikes, weight) + (values.bias - self.mean * (1 - values.decay))
        return passes.leaky_sum(drive, values.decay) + self.mean

    def values(self) -> ReadoutValues:
        """Return the network's own numbers, with weights that are not rounded."""
        decay = _decays(self.log_time)
        leak = 1 - decay
        weight = self.weight * (self.gain * self.spread * leak)[:, None]
        return ReadoutValues(weight, decay, (self.bias * self.spread + self.mean) * leak, start_voltage=self.mean)

    @torch.no_grad()
    def adopt(self, weight: Tensor, bias: Tensor) -> None:
        """Do the reverse of `values`, at the present decay."""
        leak = 1 - self.values().decay
        self.weight.copy_(weight / (self.gain * self.spread * leak)[:, None])
        self.bias.copy_((bias / leak - self.mean) / self.spread)


def _decays(log_times: Tensor) -> Tensor:
    """Return the decays for these logarithms of time constants. They are always ones that the chip has."""
    return _DECAY_GRID.snap(log_times.clamp(max=math.log(_LONGEST_TIME)).sigmoid())


def _weight_factor(current_decay: Tensor, voltage_leak: Tensor) -> Tensor:
    """Return, as a column, the factor on each neuron's weights that keeps the variance of its voltage about fixed."""
    return ((1 - current_decay) * voltage_leak.sqrt())[:, None]
