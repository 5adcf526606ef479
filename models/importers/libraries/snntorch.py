"""The adapter with which `from_torch` imports snnTorch's neurons.

Each call is one step. `Leaky` has a voltage, `mem = beta * mem + input`, and `Synaptic` has a current before it.
`RLeaky` and `RSynaptic` add their own last spikes to the input, through the module `recurrent`.
Decays are clamped to 0 to 1.

With `reset_delay`, the default, a spike's reset comes in the next step. A reset to zero then wipes that step's input
too, except in `Leaky`. Without it, the reset comes at once, but a voltage that is still over the threshold has the
threshold taken off once more for the next step's test.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import snntorch
from torch import Tensor, nn

from spikerig.models.importers.adapters import Adapter, State, as_array, fires_at_threshold, library_class
from spikerig.models.importers.circuits import Equations, Reset
from spikerig.support.errors import UnsupportedError

# The state of each exact class, in the order of the arguments of its `forward`.
_STATES = {
    snntorch.Leaky: ("mem",),
    snntorch.Lapicque: ("mem",),
    snntorch.Synaptic: ("syn", "mem"),
    snntorch.RLeaky: ("spk", "mem"),
    snntorch.RSynaptic: ("spk", "syn", "mem"),
}
_OUR_NAMES = {"mem": "voltage", "syn": "current", "spk": "spikes"}
_MECHANISMS = ("subtract", "zero", "none")  # by snnTorch's `reset_mechanism_val`
_REASONS = {
    "Alpha": "a spike clears its two currents, and our reset acts only on the voltage",
    "DeltaLeaky": "it fires on a change of its voltage in either direction",
    "SLSTM": "its gates are sigmoids",
    "SConv2dLSTM": "its gates are sigmoids",
    "LeakyParallel": "it runs as a torch RNN with a rectified voltage and no reset",
}


class SnnTorchAdapter(Adapter):
    """Reads Leaky, Lapicque, Synaptic, RLeaky and RSynaptic."""

    def owns(self, module: nn.Module) -> bool:
        is_in_library = type(module).__module__.startswith("snntorch._neurons")
        return isinstance(module, snntorch.SpikingNeuron) or (is_in_library and not hasattr(module, "V"))

    def equations(self, module: Any) -> Equations:
        kind = library_class(module, _STATES, _REASONS)
        if module.inhibition:
            raise UnsupportedError("with inhibition=True, only the neuron with the highest voltage fires")
        if module.state_quant:
            raise UnsupportedError("state_quant rounds its voltage to a grid of its own")
        reset = _reset(module, kind)
        threshold = as_array(module.threshold)
        if reset.startswith("value") and (threshold < 0).any() and kind is not snntorch.Leaky:
            raise UnsupportedError("its threshold is negative, so a reset to zero never ends")

        if kind is snntorch.Lapicque:
            input_gain = as_array(module.time_step) / as_array(module.C)
            voltage_decay = 1 - input_gain / as_array(module.R)
        else:
            input_gain = np.ones(())
            voltage_decay = as_array(module.beta).clip(0, 1)
        return Equations(
            threshold=threshold,
            voltage_decay=voltage_decay,
            current_decay=as_array(module.alpha).clip(0, 1) if "syn" in _STATES[kind] else 0,
            input_gain=input_gain,
            output_gain=as_array(module.graded_spikes_factor),
            reset=reset,
            inclusive=fires_at_threshold(module.spike_grad),
        )

    def remarks(self, module: Any) -> list[str]:
        remarks = []
        if isinstance(module, snntorch.RSynaptic) and not module.reset_delay:
            remarks.append("has reset_delay=False, which snnTorch ignores in RSynaptic, so its reset is a step late")
        built = _mechanism(module)
        if built != module.reset_mechanism_val:
            remarks.append(
                f"resets as it was built, with reset_mechanism='{_MECHANISMS[built]}', although its checkpoint or a "
                f"later change says '{_MECHANISMS[int(module.reset_mechanism_val)]}'"
            )
        return remarks

    def reset(self, model: nn.Module) -> None:
        """Clear the state in place, since the model may keep the same tensors under names of its own."""
        for module in model.modules():
            for name in _state_names(module):
                if getattr(module, name, None) is not None:
                    getattr(module, name).detach().zero_()

    @contextmanager
    def running(self, model: nn.Module) -> Iterator[None]:
        """`snntorch.utils.reset` acts on a global list of neurons, so that list must hold the copy's for now."""
        originals = snntorch.SpikingNeuron.instances
        copies = [module for module in model.modules() if isinstance(module, snntorch.SpikingNeuron)]
        snntorch.SpikingNeuron.instances = copies
        try:
            yield
        finally:
            snntorch.SpikingNeuron.instances = originals

    def state_before(self, module: Any, *args: Any, **kwargs: Any) -> State:
        given = dict(zip(_state_names(module), args[1:], strict=False)) | kwargs
        state = {}
        for name in _state_names(module):
            value = getattr(module, name) if given.get(name) is None else given[name]
            state[_OUR_NAMES[name]] = value if value.shape == args[0].shape else None  # any other is taken for zeros
        return state

    def state_after(self, module: Any, result: Any) -> State:
        return {_OUR_NAMES[name]: getattr(module, name) for name in _state_names(module)}

    def feedback(self, module: Any, spikes: Tensor) -> Tensor | None:
        return module.recurrent(spikes) if "spk" in _state_names(module) else None


def _state_names(module: nn.Module) -> tuple[str, ...]:
    return next((names for kind, names in _STATES.items() if isinstance(module, kind)), ())


def _mechanism(module: Any) -> int:
    """The constructor fixes `state_function`, which a later change of `reset_mechanism` does not replace."""
    return ("_base_sub", "_base_zero", "_base_int").index(module.state_function.__name__)


def _reset(module: Any, kind: type) -> Reset:
    mechanism = _mechanism(module)
    # RSynaptic works out an immediate reset, but discards it.
    is_late = getattr(module, "reset_delay", True) or kind is snntorch.RSynaptic
    if not is_late and mechanism != module.reset_mechanism_val:
        raise UnsupportedError("its reset_mechanism was changed after it was made, so it mixes two resets")
    late: tuple[Reset, ...] = ("subtract late", "value" if kind is snntorch.Leaky else "value and pause", "none")
    at_once: tuple[Reset, ...] = ("subtract and test", "value", "none")
    if not is_late and at_once[mechanism] == "value" and (module.threshold < 0).any():
        raise UnsupportedError("its threshold is negative, so a reset to zero never ends")
    return late[mechanism] if is_late else at_once[mechanism]
