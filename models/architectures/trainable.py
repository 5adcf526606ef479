"""What the trainer needs of a model. The trainer knows this protocol, and nothing of any model's layers.

A model trains in two phases. At first its weights are any floats. The second phase is quantisation-aware training,
called being *on the grid*: each forward pass rounds the weights to the layer's *grid*, the evenly spaced values that
the chip can hold. A grid is set by its *clip*, the clipping limit: it runs from -clip to +clip.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from torch import Tensor, nn

from spikerig.models.ir.network import Network
from spikerig.models.ir.readout import Readout
from spikerig.support.errors import InputError

MAX_COARSE_BITS = 5  # with so few levels, it pays to clip the rare large weights, to resolve the many small ones

# The clip of the weights that lead into each population, by the population's name. `quantize` takes the same.
Clips: TypeAlias = dict[str, float]


class ParameterGroups(NamedTuple):
    """A model's parameters, by how they are optimised. Each is in exactly one group, and a group may be empty.

    Attributes:
        normalised_weights: Weights whose size does not matter, because a batch norm or a learned gain follows them.
            Muon trains them.
        plain_weights: All other weights, such as a readout's. AdamW trains them.
        biases: Biases, and whatever else has one number for each channel. AdamW trains them at a lower rate.
    """

    normalised_weights: Sequence[Tensor] = ()
    plain_weights: Sequence[Tensor] = ()
    biases: Sequence[Tensor] = ()


class Trainable(nn.Module, ABC):
    """A torch model that the trainer can take to an integer network.

    Attributes:
        classes: The name of each output. A model of real targets has none.
        readout: How its output over time becomes an answer, as in `Network.readout`. The loss follows this rule.
        max_gradient_norm: The length to which the trainer shortens a longer gradient, if there is one.
        has_fixed_pass: Whether each training pass launches the same kernels, and reads no value from its device.
            The trainer then replays it on a GPU, which is quicker.
        clip: The clips of its grid, or None before it has one. The trainer saves them with an unfinished run.
    """

    max_gradient_norm: float | None = None
    has_fixed_pass = False

    def __init__(self, classes: Sequence[str], readout: Readout = "sum") -> None:
        super().__init__()
        self.classes = tuple(classes)
        self.readout = readout
        self.clip: Clips | None = None

    @abstractmethod
    def forward(self, samples: Tensor, by_step: bool = False) -> Tensor:
        """Return the logits of a batch or, for real targets, its estimates in the targets' units.

        Args:
            samples: A batch as the data set holds it. The model encodes it, as its network's `Input` will.
            by_step: Whether to return (steps, batch, classes), instead of the mean over the time steps.
        """

    @abstractmethod
    def float_network(self) -> Network:
        """Lower the model, with its present weights, to a float network."""

    @abstractmethod
    def integer_network(self) -> Network:
        """Return the network that is deployed: the float one, quantised with the limits in `clip`.

        Every reported accuracy is measured on this network.
        """

    @abstractmethod
    def choose_clip(self) -> Clips:
        """Return the clips of a grid that suits the present weights."""

    @abstractmethod
    def keep_to_grid(self, clip: Clips) -> None:
        """Set `self.clip`, and from now on round the weights to that grid in each forward pass. `Grid` does that."""

    @abstractmethod
    def parameter_groups(self) -> ParameterGroups:
        """Sort the parameters by how they are optimised."""

    def pass_on_rates(self, is_wanted: bool) -> None:
        """From now on, let each layer pass on its firing rates in training or, if that is not wanted, its spikes."""
        raise InputError("--quick-epochs is only for SEW ResNets.")

    def move_to_grid(self) -> None:
        """Choose a grid, and train on it from now on."""
        self.keep_to_grid(self.choose_clip())

    def load_pretrained(self, weights: Mapping[str, Tensor]) -> None:
        """Start from another model's state dict.

        Tensors of another shape are skipped, such as a head for other classes, and so are those that this model lacks.
        """
        own = self.state_dict()
        fitting = {key: tensor for key, tensor in weights.items() if key in own and tensor.shape == own[key].shape}
        if not fitting:
            raise InputError("None of the pre-trained weights fits this model, so they are from another kind of model.")
        self.load_state_dict(fitting, strict=False)


def largest_weight(bits: int) -> int:
    """Return the largest integer weight that has this many bits, with its sign: 127 for 8."""
    return (1 << (bits - 1)) - 1


class Grid(NamedTuple):
    """The float weights that a layer can have on the chip.

    Attributes:
        step: The quantisation step: the float weight for which an integer weight of 1 stands. A column of them gives
            each target neuron its own.
        weight_max: The largest integer weight. It is 127 for 8 bits.

    Example:
        >>> Grid(step=0.5, weight_max=3).snap(torch.tensor([0.6, -4.0]))
        tensor([ 0.5000, -1.5000])
    """

    step: float | Tensor
    weight_max: int

    def snap(self, weight: Tensor) -> Tensor:
        """Round `weight` to the grid. Gradients pass as if nothing had been rounded (a straight-through estimator)."""
        integer_weight = (weight.detach() / self.step).round().clamp(-self.weight_max, self.weight_max)
        rounding_error = integer_weight * self.step - weight.detach()
        return weight + rounding_error
