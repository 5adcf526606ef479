"""The LIF neuron's step and the input port's encoding, in torch.

A neuron's *drive* is the weighted input that reaches it in one step. A *port* is a network's `Input`.

`models/neurons/` has the same in NumPy, and `docs/semantics.md` gives the equations. `portable_neuron.py`, a torch
model's evaluation mode and the `cuda` target all use this module.
"""

from __future__ import annotations

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from spikerig.models.chips import STATE_MAX
from spikerig.models.neurons import Input

# Each port's offset and scale, on each device that has used them. A GPU has to stop for a copy from the CPU.
_PORT_TERMS: WeakKeyDictionary[Input, dict[torch.device, tuple[Tensor, Tensor]]] = WeakKeyDictionary()


class LifParameters(NamedTuple):
    """The fields of a `LIF` population, as numbers or tensors. A term that is None is left out, which saves work.

    Attributes:
        threshold: The voltage above which a neuron fires.
        voltage_decay: The share of the voltage that is kept from one step to the next.
        voltage_bias: What is added to the voltage at each step.
        current_decay: The share of the current that is kept from one step to the next.
        current_bias: What is added to the current at each step.
        reset_voltage: The voltage after a spike.
        subtracts: Whether a spike takes the threshold off the voltage instead.
        refractory: The number of steps after a spike in which the voltage is held, and the neuron cannot fire.
        inclusive: Whether a voltage that equals the threshold fires too.
        integer: Whether to compute as the chip does, which truncates each decay and saturates the voltage.
        reset_delay: Whether the subtraction waits for the next step, and comes after its decay.
    """

    threshold: Tensor | float
    voltage_decay: Tensor | float
    voltage_bias: Tensor | None = None
    current_decay: Tensor | None = None
    current_bias: Tensor | None = None
    reset_voltage: Tensor | float = 0.0
    subtracts: bool = False
    refractory: int = 0
    inclusive: bool = False
    integer: bool = False
    reset_delay: bool = False


class LifState(NamedTuple):
    """The neurons after a step: what they remember, and what they did in it.

    Attributes:
        current: The synaptic current.
        voltage: The voltage, after any reset.
        refractory_steps_left: The steps for which each neuron is still held. Zero or less means that it is free.
        charged: The voltage that was compared with the threshold, before any reset.
        spikes: Which neurons fired, as booleans.
    """

    current: Tensor
    voltage: Tensor
    refractory_steps_left: Tensor
    charged: Tensor
    spikes: Tensor


def at_rest(drive: Tensor, dtype: torch.dtype, start_voltage: Tensor | None = None) -> LifState:
    """Return the state from which a sample starts, shaped like one step's `drive`. The steps compute in `dtype`."""
    zeros = torch.zeros_like(drive, dtype=dtype)
    voltage = zeros if start_voltage is None else zeros + start_voltage
    return LifState(zeros, voltage, zeros, zeros, spikes=torch.zeros_like(drive, dtype=torch.bool))


def step(lif: LifParameters, state: LifState, drive: Tensor) -> LifState:
    """Return the state that follows `state`, when the projections deliver `drive`.

    Example:
        >>> drive = torch.tensor([0.5, 1.5])
        >>> step(LifParameters(threshold=1.0, voltage_decay=0.5), at_rest(drive, drive.dtype), drive).spikes
        tensor([False,  True])
    """
    current = drive
    if lif.current_decay is not None:
        current = decayed(state.current, lif.current_decay, lif.integer) + current
    if lif.current_bias is not None:
        current = current + lif.current_bias

    charged = decayed(state.voltage, lif.voltage_decay, lif.integer) + current
    if lif.voltage_bias is not None:
        charged = charged + lif.voltage_bias
    if lif.reset_delay:
        charged = torch.where(state.spikes, charged - lif.threshold, charged)
    if lif.integer:
        charged = charged.clamp(-STATE_MAX, STATE_MAX)
    spikes = charged >= lif.threshold if lif.inclusive else charged > lif.threshold

    steps_left = state.refractory_steps_left
    if lif.refractory:
        is_refractory = steps_left > 0
        charged = torch.where(is_refractory, state.voltage, charged)
        spikes = spikes & ~is_refractory
        steps_left = torch.where(spikes, lif.refractory, steps_left - 1)

    after_reset = charged - lif.threshold if lif.subtracts else lif.reset_voltage
    voltage = charged if lif.reset_delay else torch.where(spikes, after_reset, charged)
    return LifState(current, voltage, steps_left, charged, spikes)


def decayed(values: Tensor, decay: Tensor | float, integer: bool) -> Tensor:
    """Return what is kept of a current or a voltage. An `integer` neuron truncates it towards zero."""
    kept = values * decay
    return kept.trunc() if integer else kept


def drive_at(drive: Tensor, t: int) -> Tensor:
    """Return step `t` of a drive that has its steps on the first axis, or only one step if it is constant."""
    return drive[0] if len(drive) == 1 else drive[t]


def encode(port: Input, values: Tensor, integer: bool) -> Tensor:
    """Return what `port` emits for `values`, in float64. An `integer` network rounds it to whole numbers."""
    values = values.double()
    terms_by_device = _PORT_TERMS.setdefault(port, {})
    if values.device not in terms_by_device:
        terms_by_device[values.device] = values.new_tensor(port.offset), values.new_tensor(port.scale)
    offset, scale = terms_by_device[values.device]
    encoded = (values - offset) * scale
    return encoded.round() if integer else encoded
