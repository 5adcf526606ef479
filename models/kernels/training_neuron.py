"""The neuron that is trained, as plain data. It is SpikingJelly's IF or LIF neuron, with the same gradients.

At each time step it charges to `v = decay * v + drive`, where the drive is its weighted input. If `v >= 1`, it fires
and resets to zero.

A spike is a Heaviside function of the voltage, so its true derivative is zero almost everywhere. The backward pass uses
the derivative of a smooth S-shaped function, the *surrogate*, in its place. No gradient flows through the reset.
"""

from __future__ import annotations

from typing import NamedTuple

THRESHOLD = 1.0
# The sharpness of each surrogate, as SpikingJelly has it.
ATAN_ALPHA = 2.0
SIGMOID_ALPHA = 4.0


class TrainingNeuron(NamedTuple):
    """The settings of a layer's neurons.

    Attributes:
        steps: The number of time steps in a sample.
        decay: The share of the voltage that is kept from one step to the next.
        uses_sigmoid: Whether the surrogate is the sigmoid. If not, it is the arctangent.
        gives_rate: Whether the output is one step that holds the mean of the spikes over time, in place of each step's.
    """

    steps: int
    decay: float
    uses_sigmoid: bool = False
    gives_rate: bool = False

    @property
    def n_output_steps(self) -> int:
        """The length of the output's time axis."""
        return 1 if self.gives_rate else self.steps
