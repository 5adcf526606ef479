"""The adapter with which `from_torch` imports SpikingJelly's neurons.

In each step, they charge to a voltage h, fire if `h >= v_threshold`, and are then reset:

    IFNode                        h = v + x
    LIFNode                       h = v - (v - v_reset) / tau + x, or + x / tau with `decay_input`
    ParametricLIFNode             the same, with a learned 1 / tau = sigmoid(w)
    CUBALIFNode                   c = c * c_decay + x, and then h = v * v_decay + c

They start from `v_reset`, and go back to it after a spike. If that is None, they start from zero, and a spike subtracts
the threshold. SpikingJelly's layers and containers are plain torch inside, so the tracer follows them unaided.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from spikingjelly.activation_based import base, layer, neuron
from torch import Tensor, nn

from spikerig.models.importers.adapters import Adapter, State, as_array, fires_at_threshold, library_class
from spikerig.models.importers.circuits import Equations
from spikerig.support.errors import UnsupportedError

_EXACT = (
    neuron.IFNode,
    neuron.LIFNode,
    neuron.ParametricLIFNode,
    neuron.CUBALIFNode,
    neuron.SimpleIFNode,
    neuron.SimpleLIFNode,
    neuron.NonSpikingIFNode,
    neuron.NonSpikingLIFNode,
)
_REASONS = {
    "QIFNode": "its voltage has a quadratic term",
    "IzhikevichNode": "its voltage has a quadratic term",
    "EIFNode": "its voltage has an exponential term",
    "SynapseFilter": "its current stops decaying in a step with a spike, so it is not a linear filter",
}


class SpikingJellyAdapter(Adapter):
    """Reads the IF, LIF, parametric LIF, CUBA LIF and non-spiking nodes, in single-step or multi-step mode."""

    def owns(self, module: nn.Module) -> bool:
        is_neuron = any(kind.__module__.startswith(neuron.__name__) for kind in type(module).__mro__)
        return is_neuron or isinstance(module, layer.SynapseFilter)

    def equations(self, module: Any) -> Equations:
        kind = library_class(module, _EXACT, _REASONS)
        leak = _leak(module)
        if isinstance(module, neuron.NonSpikingBaseNode):
            return Equations(threshold=None, voltage_decay=1 - leak, input_gain=leak or 1)
        is_cuba = kind is neuron.CUBALIFNode
        reset_voltage = module.v_reset or 0
        return Equations(
            threshold=as_array(module.v_threshold),
            voltage_decay=module.v_decay if is_cuba else 1 - leak,
            current_decay=module.c_decay if is_cuba else 0,
            input_gain=leak if getattr(module, "decay_input", False) else 1,
            rest=0 if is_cuba else reset_voltage,
            reset="subtract" if module.v_reset is None else "value",
            reset_voltage=reset_voltage,
            inclusive=fires_at_threshold(module.surrogate_function),
        )

    def reset(self, model: nn.Module) -> None:
        for module in model.modules():
            if isinstance(module, base.MemoryModule):
                module.reset()

    def by_step(self, module: Any, x: Tensor) -> Tensor:
        return x if _is_multi_step(module) else x[None]

    def state_before(self, module: Any, *args: Any, **kwargs: Any) -> State:
        return {} if isinstance(module, neuron.NonSpikingBaseNode) else {"voltage": module.v}

    def state_after(self, module: Any, result: Any) -> State:
        return {"voltage": module.v, "voltages": getattr(module, "v_seq", None) if _is_multi_step(module) else None}

    def call(self, module: Any, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A non-spiking node may reduce its voltages over time. That is done here, where it is traced."""
        if not isinstance(module, neuron.NonSpikingBaseNode):
            return run(*args, **kwargs)
        decode = module.decode
        module.decode = None
        voltages = run(*args, **kwargs)
        module.decode = decode
        if decode == "max-abs-mem":
            raise UnsupportedError("decode='max-abs-mem' is none of our readout rules")
        if decode == "max-mem":
            return torch.stack(voltages).amax(0)
        if decode == "mean-mem":
            return torch.stack(voltages).mean(0)
        return voltages[-1] if decode == "last_mem" else voltages


def _is_multi_step(module: Any) -> bool:
    return isinstance(module, neuron.NonSpikingBaseNode) or module.step_mode == "m"


def _leak(module: Any) -> float:
    """Return the share of its voltage that a neuron loses in each step."""
    if isinstance(module, neuron.ParametricLIFNode):
        return float(module.w.sigmoid())
    return float(1 / module.tau) if hasattr(module, "tau") else 0.0
