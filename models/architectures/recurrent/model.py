"""The recurrent spiking neural network (RSNN) as a torch model.

It trains in float at first, and then *on the grid*: with each layer's weights rounded to the values that the chip can
hold. A population's *clip* is the clipping limit of that grid. A *port* is a network's `Input`, which shifts and scales
the samples, and in an integer network rounds them too.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from spikerig.models.architectures.recurrent import grid, lowering
from spikerig.models.architectures.recurrent.config import RecurrentConfig
from spikerig.models.architectures.recurrent.integer_pass import run_in_integers
from spikerig.models.architectures.recurrent.layers import LayerGrid, LeakyReadout, RecurrentLayer
from spikerig.models.architectures.recurrent.lowering import PORT, READOUT, Task
from spikerig.models.architectures.trainable import Clips, ParameterGroups, Trainable
from spikerig.models.ir.network import Network
from spikerig.models.kernels import buffers, lif_torch
from spikerig.models.kernels.precision import full_precision
from spikerig.models.neurons import Input
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError

_SPIKE_GAIN = 3.0  # with which weights from spikes start, since spikes vary less than standardised values
_MOST_EXACT_COUNT = 31
# The time constant with which the readout starts.
_READOUT_SHARE_OF_MEMORY = 1 / 16
_LEAST_READOUT_TIME = 2.0  # in steps
_MEAN_READOUT_GAIN = 5.0  # mean rates of firing differ little between classes, so their weights must be large


class RecurrentNet(Trainable):
    """Recurrent layers of LIF neurons, one after another, and a leaky readout of the last one's spikes.

    It takes sequences of (batch, steps, *shape), of any length. In evaluation mode it computes in the chip's integers,
    and gives the same spikes as `integer_network()`.

    Args:
        config: The model's shape and neurons, with nothing left as None.
        task: What it takes and gives.
        bits: The bits of each weight on the chip.

    Example:
        >>> config = RecurrentConfig(layers=1, width=64, memory=20, longest_delay=1)
        >>> net = RecurrentNet(config, Task(Input(4), n_outputs=2, classes=["yes", "no"])).integer_network()
    """

    max_gradient_norm = 1.0

    def __init__(self, config: RecurrentConfig, task: Task, bits: int = 8) -> None:
        super().__init__(task.classes, task.readout)
        if not (config.layers and config.width and config.memory and config.longest_delay):
            raise InputError(f"A model needs all of its settings, but was given {config}.")
        self.config = config
        port, port_gain = _port_for_chip(task.port)
        self.task = task._replace(port=port)
        self.bits = bits
        self._grid_port: Input | None = None

        self.layers = []
        for number in range(1, config.layers + 1):
            n_inputs = port.size if number == 1 else config.width
            gain = port_gain if number == 1 else _SPIKE_GAIN
            layer = RecurrentLayer(
                n_inputs, config.width, config.decay_groups, config.memory, config.longest_delay, gain
            )
            self.add_module(f"layer{number}", layer)
            self.layers.append(layer)
        # An answer that is read at the last step must have gathered what came before.
        share_of_memory = 1.0 if task.readout == "last" else _READOUT_SHARE_OF_MEMORY
        readout_time = max(config.memory * share_of_memory, _LEAST_READOUT_TIME)
        readout_gain = _MEAN_READOUT_GAIN if task.readout == "sum" else 1.0
        self.head = LeakyReadout(config.width, task.n_outputs, readout_time, readout_gain)

    def forward(self, samples: Tensor, by_step: bool = False) -> Tensor:
        with full_precision(samples.device):  # small decays and long sums need more bits than a caller's autocast has
            output = self._training_output(samples) if self.training else self._integer_output(samples)
        return output.transpose(0, 1) if by_step else output.mean(1)

    @torch.no_grad()
    def activity(self, samples: Array, encoded: bool = False) -> dict[str, Array]:
        """Return what every population emits in evaluation mode, as arrays of (samples, steps, neurons).

        Args:
            samples: A batch of sequences.
            encoded: Whether they have been through the integer network's port already.
        """
        chip = self.integer_network()
        x = torch.tensor(samples, dtype=torch.float64, device=self.head.bias.device)
        if not encoded:
            x = lif_torch.encode(chip.inputs[PORT], x, integer=True)
        activity = run_in_integers(chip, self.layers, x.flatten(2))
        return {name: emitted.cpu().numpy() for name, emitted in activity.items()}

    def float_network(self) -> Network:
        return lowering.lower(self.task, self.layers, self.head)

    def integer_network(self) -> Network:
        return grid.to_integers(self.float_network(), self.bits, self.clip)

    def adopt(self, net: Network, clip: Clips | None) -> None:
        """Take the weights and biases of `net`, a changed copy of `float_network()`, and the clips that go with it."""
        lowering.copy_weights_back(net, self.layers, self.head)
        self.clip = clip

    def choose_clip(self) -> Clips:
        return grid.choose_clips(self.float_network(), self.bits)

    def keep_to_grid(self, clip: Clips) -> None:
        """From now on, train with the weights, the thresholds and the input rounded as on the chip."""
        self.clip = clip
        floats = self.float_network()
        chip = self.integer_network()
        like = self.head.bias
        self._grid_port = chip.inputs[PORT]
        source = PORT  # the groups of one layer all have the same grid into a target, so the first stands for all
        for layer, names in zip(self.layers, lowering.group_names(self.layers), strict=True):
            gains = like.new_tensor([chip.neurons[name].gain for name in names])[layer.group_of_neuron]
            layer.grid = LayerGrid(
                inputs=grid.grid_between(floats, chip, source, names, self.bits, like),
                recurrent=grid.grid_between(floats, chip, names[0], names, self.bits, like),
                threshold=like.new_tensor(lowering.for_each_neuron(chip, names, "threshold")) / gains,
            )
            source = names[0]
        self.head.grid = grid.grid_between(floats, chip, source, [READOUT], self.bits, like)

    def parameter_groups(self) -> ParameterGroups:
        matrices = [weight for layer in self.layers for weight in (layer.input_weight, layer.recurrent_weight)]
        biases = [each for layer in self.layers for each in (layer.bias, layer.log_times, layer.log_gains)]
        return ParameterGroups(matrices, [self.head.weight], [*biases, self.head.bias, self.head.log_time])

    def load_pretrained(self, weights: Mapping[str, Tensor]) -> None:
        if weights["layer1.input_weight"].shape != self.layers[0].input_weight.shape:
            raise InputError("The sequences to pre-train on and those to fine-tune on differ in their channels.")
        super().load_pretrained(
            {key: value for key, value in weights.items() if key not in ("head.mean", "head.spread")}
        )

    def _training_output(self, samples: Tensor) -> Tensor:
        x, unit = self._encoded(samples)
        x = self.layers[0](x, unit)
        for layer in self.layers[1:]:
            x = layer(x)
        output: Tensor = self.head(x)
        return output

    def _encoded(self, samples: Tensor) -> tuple[Tensor, float]:
        """Return flat steps `x` and a `unit`, such that `x * unit` is what the port emits, in float units."""
        x = buffers.empty(*samples.shape) if samples.is_cpu else torch.empty(samples.shape, device=samples.device)
        x.copy_(samples)
        port = self._grid_port or self.task.port
        unit = float(self.task.port.scale.max())
        if port.offset.any():
            x -= x.new_tensor(port.offset)
        is_whole_already = port.emits_spikes or (port.counts and not samples.is_floating_point())
        if port.scale.size > 1 or (self._grid_port and not is_whole_already):
            x *= x.new_tensor(port.scale)
            unit /= float(port.scale.max())
            if self._grid_port:
                x.round_()
        return x.flatten(2), unit

    def _integer_output(self, samples: Tensor) -> Tensor:
        chip = self.integer_network()
        x = lif_torch.encode(chip.inputs[PORT], samples, integer=True)
        voltages = run_in_integers(chip, self.layers, x.flatten(2))[READOUT]
        return (voltages / chip.neurons[READOUT].gain).float()


def _port_for_chip(port: Input) -> tuple[Input, float]:
    """Return the port that leaves the first layer's weights most bits, and the gain with which those should start.

    Small counts enter as they are, and their scale moves into the weights. Large ones are rounded like any values.
    """
    if port.emits_spikes:
        return port, _SPIKE_GAIN
    if port.counts and port.high - port.low <= _MOST_EXACT_COUNT and port.scale.size == 1:
        return replace(port, scale=1.0), float(port.scale.max())
    return replace(port, counts=False), 1.0
