"""The adapter with which `from_torch` imports Sinabs' neurons.

A layer takes all steps, as (samples, steps, ...). A Squeeze layer takes those two axes as one. In each step:

    i_syn = alpha_syn * (i_syn + input)          or the input itself, without `tau_syn`
    v_mem = alpha_mem * v_mem + i_syn            where `norm_input` multiplies i_syn by 1 - alpha_mem

A neuron fires if `v_mem >= spike_threshold`. By default it fires once for each threshold that fits into its voltage.
"""

from __future__ import annotations

from typing import Any

from sinabs import activation, layers
from torch import Tensor, nn

from spikerig.models.importers.adapters import Adapter, State, as_array, library_class
from spikerig.models.importers.circuits import Equations, Reset
from spikerig.support.errors import UnsupportedError

_EXACT = (
    layers.IAF,
    layers.IAFRecurrent,
    layers.IAFSqueeze,
    layers.LIF,
    layers.LIFRecurrent,
    layers.LIFSqueeze,
    layers.ExpLeak,
    layers.ExpLeakSqueeze,
)
_ADAPTS = "its reset depends on its adapting threshold, and no linear feedback does that"
_REASONS = {"ALIF": _ADAPTS, "ALIFRecurrent": _ADAPTS}


class SinabsAdapter(Adapter):
    """Reads the IAF, LIF and ExpLeak layers, with their recurrent and Squeeze forms."""

    def owns(self, module: nn.Module) -> bool:
        return isinstance(module, layers.StatefulLayer)

    def equations(self, module: Any) -> Equations:
        library_class(module, _EXACT, _REASONS)
        _check_options(module)
        voltage_decay = as_array(module.alpha_mem_calculated)
        has_current = module.alpha_syn_calculated is not None
        current_decay = as_array(module.alpha_syn_calculated if has_current else 0)
        return Equations(
            threshold=as_array(module.spike_threshold) if module.does_spike else None,
            voltage_decay=voltage_decay,
            current_decay=current_decay,
            input_gain=(current_decay if has_current else 1) * (1 - voltage_decay if module.norm_input else 1),
            reset=_reset(module) if module.does_spike else "none",
            inclusive=True,
        )

    def reset(self, model: nn.Module) -> None:
        """Empty the state, so that it takes the shape of the next input."""
        for module in filter(self.owns, model.modules()):
            for name, buffer in module.named_buffers(recurse=False):
                module.register_buffer(name, buffer.new_zeros(0))

    def by_step(self, module: Any, x: Tensor) -> Tensor:
        if isinstance(module, layers.SqueezeMixin):
            x = x.reshape(module.batch_size, module.num_timesteps, *x.shape[1:])
        return x.transpose(0, 1)

    def state_before(self, module: Any, *args: Any, **kwargs: Any) -> State:
        return {"voltage": module.v_mem} if module.v_mem.numel() else {}

    def state_after(self, module: Any, result: Any) -> State:
        is_squeezed = isinstance(module, layers.SqueezeMixin)  # its recordings are not laid out as its output is
        return {"voltage": module.v_mem, "voltages": None if is_squeezed else module.recordings.get("v_mem")}

    def feedback(self, module: Any, spikes: Tensor) -> Tensor | None:
        return module.rec_connect(spikes) if hasattr(module, "rec_connect") else None

    def feeds_back_at_rest(self, module: Any) -> bool:
        return False


def _check_options(module: Any) -> None:
    """Name all options that have no exact form at once, since `from_model` sets both by default."""
    causes = {}
    if module.spike_fn is not None and not _fires_once(module.spike_fn):
        causes["spike_fn=sinabs.activation.SingleSpike"] = "it can fire several spikes in one step, and ours fire one"
    if module.min_v_mem is not None:
        causes["min_v_mem=None"] = "min_v_mem puts a floor under its voltage, which our neurons lack"
    if causes:
        raise UnsupportedError(
            f"{'; '.join(causes.values())}. Give {' and '.join(causes)} to the layer or to from_model. "
            "That changes the model, so measure its accuracy again, or train it so"
        )


def _fires_once(spike_function: Any) -> bool:
    return spike_function is activation.SingleSpike or getattr(spike_function, "max_num_spikes_per_bin", None) == 1


def _reset(module: Any) -> Reset:
    function = module.reset_fn
    if type(function) is activation.MembraneReset and not function.reset_value:
        return "value"
    if type(function) is activation.MembraneSubtract:
        amount = function.subtract_value
        if amount is None or (module.spike_threshold == amount).all():
            return "subtract"
    raise UnsupportedError("its reset_fn neither subtracts the threshold nor resets to zero")
