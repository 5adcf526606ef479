"""A network as a torch model whose weights and biases learn.

It is *on the grid* from its first step: each forward pass rounds the weights to the values that the chip can hold.
Thresholds, decays, delays and wiring stay as they are. A *port* is a network's `Input`.

The optimiser takes steps of one size for all parameters. So each is held in a *unit* of its own: a power of two near
the size of the weights that it belongs with.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spikerig.models.architectures.trainable import Clips, Grid, ParameterGroups, Trainable, largest_weight
from spikerig.models.architectures.tunable import grid, kinds, roles
from spikerig.models.architectures.tunable.config import TunedConfig
from spikerig.models.architectures.tunable.grid import ABSENT, GridPlan
from spikerig.models.architectures.tunable.unrolled import check_trainable, run_unrolled
from spikerig.models.chips import STATE_MAX
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Conv
from spikerig.models.kernels import lif_torch
from spikerig.models.kernels.precision import full_precision
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError

_UNIT_IN_MEDIANS = 4  # of the weights' sizes. That is about where normal weights are clipped at 4 bits.


def check_tunable(net: Network) -> None:
    """Refuse a network that cannot be fine-tuned, and say why."""
    check_trainable(net)
    if len(net.inputs) > 1:
        raise InputError(f"A data set feeds one input, but the network has several: {', '.join(net.inputs)}.")
    if not roles.learned_projections(net):
        raise InputError("The network has no weights to learn: only joins, pools and gates lead to its output.")


class TunedNet(Trainable):
    """A float network with one input, which learns. In evaluation mode it gives the spikes of `integer_network()`.

    Args:
        floats: The network.
        config: What learns, and the gains of its grid. Without gains it has no grid, and computes as `floats` does.
        bits: The bits of each weight on the chip.

    Attributes:
        log_sharpness: The logarithm of the factor that turns a classifier's output into logits. It changes no answer,
            and is no part of the network.

    Example:
        >>> model = TunedNet.on_grid(grid.plan_grid(net, bits=4, n_steps=100), bits=4)
    """

    max_gradient_norm = 1.0

    def __init__(self, floats: Network, config: TunedConfig, bits: int = 8) -> None:
        super().__init__(floats.classes or [str(i) for i in range(floats[floats.output].size)], floats.readout)
        self.config = config
        self.bits = bits
        self._floats = floats
        (self._port_name,) = floats.inputs
        self._grids: dict[int, Grid] = {}

        self.exponents = nn.Module()
        for position, projection in enumerate(floats.projections):
            shape = projection.weight.shape if position in config.learned else ()
            self.exponents.register_buffer(str(position), torch.zeros(shape, dtype=torch.int8))
        self.weights = nn.ModuleList()
        bias_units: dict[str, float] = {}
        for position in config.learned:
            projection = floats.projections[position]
            weight = projection.weight * 2.0**projection.exponent
            unit = _UNIT_IN_MEDIANS * float(np.median(np.abs(weight[weight != 0]))) if weight.any() else 1.0
            self.weights.append(_InUnits(weight, unit))
            bias_units[projection.target] = max(unit, bias_units.get(projection.target, 0))
        self._biased = list(bias_units)
        self.biases = nn.ModuleList(_InUnits(_first_bias(floats, name), unit) for name, unit in bias_units.items())
        self.log_sharpness = nn.Parameter(torch.zeros(()))
        self.register_load_state_dict_post_hook(_forget_grids)  # type: ignore[no-untyped-call]

    @classmethod
    def of(cls, floats: Network) -> TunedNet:
        """Return a model without a grid, whose forward pass is the float network's."""
        check_tunable(floats)
        return cls(floats, TunedConfig(learned=roles.learned_projections(floats)))

    @classmethod
    def on_grid(cls, plan: GridPlan, bits: int) -> TunedNet:
        """Return a model that learns on the grid of `plan`."""
        model = cls(plan.floats, plan.config, bits)
        for buffer, exponents in zip(model.exponents.buffers(), plan.exponents, strict=True):
            buffer.copy_(torch.tensor(exponents))
        return model

    def fix_output_scale(self) -> None:
        """Keep the output in its own units, as real targets need."""
        self.log_sharpness.requires_grad_(False)

    def forward(self, samples: Tensor, by_step: bool = False) -> Tensor:
        name = self._floats.output
        with full_precision(samples.device):
            if self.training:
                output = self.training_activity(samples)[name]
            else:
                chip = self.integer_network()
                gain = 1.0 if chip[name].emits_spikes else chip.neurons[name].gain
                output = (self._integer_activity(chip, samples, encoded=False)[name] / gain).float()
            output = output * self.log_sharpness.exp()
        return output.transpose(0, 1) if by_step else output.mean(1)

    def training_activity(self, samples: Tensor) -> dict[str, Tensor]:
        """Return what every population emits in training, as (batch, steps, neurons), with gradients."""
        x, n_steps = self._with_steps(samples)
        port = self._floats.inputs[self._port_name]
        dtype = self.log_sharpness.dtype
        if self.config.gains and not port.emits_spikes:
            rounded = grid.rounded_port(self._floats, self.config, self._port_name)
            x = lif_torch.encode(rounded.port, x, integer=True).to(dtype) / rounded.gain
        else:
            x = (x if port.is_identity else lif_torch.encode(port, x, integer=False)).to(dtype)
        return run_unrolled(self._floats, {self._port_name: x.flatten(2)}, n_steps, self._weights(), self._biases())

    @torch.no_grad()
    def activity(self, samples: Array, encoded: bool = False) -> dict[str, Array]:
        """Return what every population of the integer network emits, as arrays of (samples, steps, *shape).

        Args:
            samples: A batch of sequences or of still samples.
            encoded: Whether they have been through the integer network's port already.
        """
        chip = self.integer_network()
        x = torch.tensor(samples, dtype=torch.float64, device=self.log_sharpness.device)
        activity = self._integer_activity(chip, x, encoded)
        return {name: activity[name].unflatten(2, chip[name].shape).cpu().numpy() for name in chip.neurons}

    @torch.no_grad()
    def float_network(self) -> Network:
        """Return the network as it trains: in float units, with what it has learned on the grid."""
        projections = list(self._floats.projections)
        plan = self._plan(self._floats)
        for position, weight in self._weights().items():
            values = weight.double().cpu().numpy()
            if self.config.gains:  # float32 has left the weights a little off the grid
                steps = grid.weight_steps(plan, position)
                values = np.rint(values / steps) * steps
            projections[position] = replace(projections[position], weight=values, exponent=0)
        populations = dict(self._floats.populations)
        for name, bias in self._biases().items():
            changed: dict[str, Any] = {_bias_field(self._floats, name): bias.double().cpu().numpy()}
            populations[name] = replace(populations[name], **changed)
        return replace(self._floats, populations=populations, projections=projections)

    def integer_network(self) -> Network:
        if not self.config.gains:
            raise InputError("This model has no grid: make it with TunedNet.on_grid.")
        return grid.to_integers(self._plan(self.float_network()), self.bits)

    def choose_clip(self) -> Clips:
        """There are no clips to choose, since `config` and `exponents` fix the grid."""
        return {}

    def keep_to_grid(self, clip: Clips) -> None:
        self.clip = clip

    def parameter_groups(self) -> ParameterGroups:
        biases = [*self.biases.parameters(), self.log_sharpness]
        return ParameterGroups(plain_weights=list(self.weights.parameters()), biases=biases)

    def _plan(self, floats: Network) -> GridPlan:
        return GridPlan(floats, self.config, [buffer.cpu().numpy() for buffer in self.exponents.buffers()])

    def _weights(self) -> dict[int, Tensor]:
        """Return the learned weights, on the grid, by the positions of their projections."""
        weights = {}
        for position, held in zip(self.config.learned, self.weights, strict=True):
            weight = held()
            if self.config.gains:
                is_present = self.exponents.get_buffer(str(position)) != ABSENT
                snapped = self._grid_of(position, weight).snap(weight)
                weight = torch.where(is_present, snapped, 0)
            weights[position] = weight
        return weights

    def _grid_of(self, position: int, like: Tensor) -> Grid:
        known = self._grids.get(position)
        if known is None or torch.as_tensor(known.step).device != like.device:
            steps = like.new_tensor(grid.weight_steps(self._plan(self._floats), position))
            known = self._grids[position] = Grid(steps, largest_weight(self.bits))
        return known

    def _biases(self) -> Mapping[str, Tensor]:
        """Return the learned biases by their populations' names. On the grid, they are whole in integer units."""
        biases = {name: held() for name, held in zip(self._biased, self.biases, strict=True)}
        if not self.config.gains:
            return biases
        return {name: Grid(1 / self.config.gains[name], STATE_MAX).snap(bias) for name, bias in biases.items()}

    def _with_steps(self, samples: Tensor) -> tuple[Tensor, int]:
        """Return the samples with an axis of steps, on which still ones have only one, and the number of steps."""
        n_steps = self._floats.steps
        if n_steps and samples.shape[1:] == self._floats[self._port_name].shape:
            return samples[:, None], n_steps
        return samples, samples.shape[1]

    def _integer_activity(self, chip: Network, samples: Tensor, encoded: bool) -> dict[str, Tensor]:
        x, n_steps = self._with_steps(samples)
        if not encoded:
            x = lif_torch.encode(chip.inputs[self._port_name], x, integer=True)
        return run_unrolled(chip, {self._port_name: x.flatten(2)}, n_steps)


class _InUnits(nn.Module):
    """Learned `values`, which are held as multiples of the power of two that is nearest to `unit`."""

    log2_unit: Tensor

    def __init__(self, values: Array, unit: float) -> None:
        super().__init__()
        log2_unit = round(math.log2(unit))
        self.register_buffer("log2_unit", torch.tensor(log2_unit))
        self.multiples = nn.Parameter(torch.tensor(values / 2.0**log2_unit, dtype=torch.get_default_dtype()))

    def forward(self) -> Tensor:
        return self.multiples * 2.0**self.log2_unit


def _forget_grids(model: TunedNet, _: object) -> None:
    """A state that is loaded brings exponents of its own."""
    model._grids.clear()


def _bias_field(net: Network, name: str) -> str:
    return kinds.KINDS[type(net[name])].bias_field


def _first_bias(net: Network, name: str) -> Array:
    """Return a population's bias, with a value for each neuron or, behind a convolution, at least for each channel."""
    shape = net[name].shape
    if any(isinstance(projection, Conv) for projection in net.incoming[name]):
        shape = (shape[0], 1, 1)
    return np.asarray(net[name].parameters[_bias_field(net, name)] + np.zeros(shape))
