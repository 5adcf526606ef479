"""The adapter with which `from_torch` imports Norse's neurons.

A cell takes one step, and any other module takes all steps, with time first. Both return their output and their state.
The current and the voltage take an Euler step of length `dt`, and the input reaches the voltage in the same step:

    i = i + input
    v = v + dt * tau_mem_inv * (v_leak - v + i)
    i = i - dt * tau_syn_inv * i

The "box" neurons have no current, and the IAF neurons have no leak either. `ConstantCurrentLIFEncoder` is a box
neuron that repeats a still input, and returns only its spikes.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from norse.torch.functional import reset as resets
from norse.torch.functional.threshold import threshold as spike_function
from norse.torch.module import encode, iaf, leaky_integrator, leaky_integrator_box, lif, lif_box, snn
from torch import Tensor, nn
from torch.nn import functional

from spikerig.models.importers.adapters import Adapter, State, as_array, fires_at_threshold, library_class
from spikerig.models.importers.circuits import Equations
from spikerig.support.errors import UnsupportedError

_EXACT = (
    lif.LIFCell,
    lif.LIF,
    lif.LIFRecurrentCell,
    lif.LIFRecurrent,
    lif_box.LIFBoxCell,
    iaf.IAFCell,
    iaf.IAF,
    leaky_integrator.LICell,
    leaky_integrator.LI,
    leaky_integrator.LILinearCell,
    leaky_integrator_box.LIBoxCell,
    encode.ConstantCurrentLIFEncoder,
)
_SEQUENCES = (snn.SNN, snn.SNNRecurrent, encode.ConstantCurrentLIFEncoder)
_BASES = (*_SEQUENCES, snn.SNNCell, snn.SNNRecurrentCell, leaky_integrator.LILinearCell)
_OUR_NAMES = {"v": "voltage", "i": "current", "z": "spikes"}
_FAMILY_REASONS = {
    "LSNN": "its threshold adapts while its voltage is reset to a value, and no linear feedback does both",
    "LIFAdEx": "its voltage has an exponential term",
    "LIFEx": "its voltage has an exponential term",
    "Izhikevich": "its voltage has a quadratic term",
    "CobaLIF": "its input is a conductance, which multiplies the voltage",
}
_REASONS = {
    family + ending: reason
    for family, reason in _FAMILY_REASONS.items()
    for ending in ("", "Cell", "Recurrent", "RecurrentCell")
}


class NorseAdapter(Adapter):
    """Reads the LIF, IAF and LI neurons, as cells and as sequence modules, with or without recurrence."""

    def owns(self, module: nn.Module) -> bool:
        return isinstance(module, _BASES) or type(module).__name__ in ("CobaLIFCell", "LIFCorrelation")

    def equations(self, module: Any) -> Equations:
        library_class(module, _EXACT, _REASONS)
        p = module.p
        leaks = hasattr(p, "tau_mem_inv")
        leak = as_array(module.dt) * as_array(p.tau_mem_inv) if leaks else np.zeros(())
        has_current = hasattr(p, "tau_syn_inv") and not _is_encoder(module)
        membrane: dict[str, Any] = {
            "voltage_decay": 1 - leak,
            "current_decay": 1 - as_array(module.dt) * as_array(p.tau_syn_inv) if has_current else 0,
            "input_gain": leak if leaks else 1,
            "rest": as_array(p.v_leak if leaks else p.v_reset),
        }
        if not hasattr(p, "v_th"):
            return Equations(threshold=None, **membrane)

        if p.method == "adjoint":
            raise UnsupportedError("method='adjoint' has a step of its own. Build it with method='super'")
        reset_method = getattr(p, "reset_method", resets.reset_value)
        if reset_method not in (resets.reset_value, resets.reset_subtract):
            raise UnsupportedError("its reset_method is neither reset_value nor reset_subtract")
        return Equations(
            threshold=as_array(p.v_th),
            reset="value" if reset_method is resets.reset_value else "subtract",
            reset_voltage=as_array(p.v_reset),
            inclusive=fires_at_threshold(lambda x: spike_function(x, p.method, p.alpha)),
            **membrane,
        )

    def reset(self, model: nn.Module) -> None:
        """Norse's modules hold no state."""

    def by_step(self, module: Any, x: Tensor) -> Tensor:
        return x if isinstance(module, _SEQUENCES) else x[None]

    def input_by_step(self, module: Any, x: Tensor) -> Tensor:
        return x.expand(module.seq_length, *x.shape) if _is_encoder(module) else self.by_step(module, x)

    def state_before(self, module: Any, *args: Any, **kwargs: Any) -> State:
        if _is_encoder(module):
            return {"voltage": 0.0}
        return _named(args[1] if len(args) > 1 else kwargs.get("state"))

    def state_after(self, module: Any, result: Any) -> State:
        if _is_encoder(module):
            return {}
        _, state = result
        return {"voltages": state.v} if getattr(module, "record_states", False) else _named(state)

    def weigh_input(self, module: Any, x: Tensor) -> Tensor:
        return functional.linear(x, module.input_weights) if hasattr(module, "input_weights") else x

    def feedback(self, module: Any, spikes: Tensor) -> Tensor | None:
        return functional.linear(spikes, module.recurrent_weights) if hasattr(module, "recurrent_weights") else None


def _is_encoder(module: nn.Module) -> bool:
    return isinstance(module, encode.ConstantCurrentLIFEncoder)


def _named(state: Any) -> State:
    return {} if state is None else {_OUR_NAMES[name]: value for name, value in state._asdict().items()}
