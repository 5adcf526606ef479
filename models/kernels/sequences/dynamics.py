"""The parameters of a layer of LIF neurons that trains on sequences. `docs/semantics.md` gives the equations."""

from __future__ import annotations

from typing import Literal, NamedTuple

from torch import Tensor


class Dynamics(NamedTuple):
    """A layer's neurons. Each tensor holds one value for each neuron, or one for all. They fire above the threshold.

    Gradients reach the two decays and the bias, and no other field. A reset passes no gradient to the spike that caused
    it. In the backward pass, a spike's derivative is the *surrogate* `1 / (1 + sharpness * |v - threshold|)^2`.

    Attributes:
        current_decay: The share of the current that is kept from one step to the next.
        voltage_decay: The share of the voltage that is kept from one step to the next.
        voltage_bias: What is added to the voltage at each step. A bias of the current belongs in the drive.
        threshold: The voltage above which a neuron fires.
        reset: "value" sets the voltage to `reset_voltage` after a spike, and "subtract" takes the threshold off it.
            "subtract-delayed" does that in the next step, after the decay, as `LIF.reset_delay` does.
        reset_voltage: The voltage after a spike.
        start_voltage: The voltage before the first step.
        sharpness: How quickly the surrogate falls off on both sides of the threshold.
    """

    current_decay: Tensor
    voltage_decay: Tensor
    voltage_bias: Tensor
    threshold: Tensor | float = 1.0
    reset: Literal["value", "subtract", "subtract-delayed"] = "value"
    reset_voltage: Tensor | float = 0.0
    start_voltage: Tensor | float = 0.0
    sharpness: Tensor | float = 10.0


class Recurrence(NamedTuple):
    """The connections of a layer to itself.

    Attributes:
        weight: The weights, as (targets, sources).
        delays: For each source neuron, the whole number of steps that its spikes take, from 1 up. None means 1 for all.
        gradient_share: The share of the gradient that flows back through the weights into the spikes. Below 1, it keeps
            the gradients of long sequences from exploding. It is one number, or one for each source neuron.
    """

    weight: Tensor
    delays: Tensor | None = None
    gradient_share: Tensor | float = 1.0
