"""The `onnx` backend: onnxruntime runs the graph that `export` writes, as an independent check on integer networks."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, ClassVar

import numpy as np

from spikerig.models.formats.onnx_kinds import KINDS, LATER_FIELDS
from spikerig.models.ir.network import Network
from spikerig.models.passes import cut
from spikerig.sim.backend import Backend, Trace, empty_trace
from spikerig.sim.signals import Signals, extent
from spikerig.support import progress
from spikerig.support.versions import describe_packages

_NEURON_STEPS_PER_CALL = 2**24  # bounds the memory, since a call holds every population's activity at every step
_LOG_ERRORS_ONLY = 3


class Onnx(Backend):
    """Runs on onnxruntime's CPU provider."""

    name = "onnx"
    kinds: ClassVar[frozenset[type]] = KINDS
    later_fields: ClassVar[frozenset[str]] = LATER_FIELDS

    def missing(self) -> str | None:
        if find_spec("onnx") and find_spec("onnxruntime"):
            return None
        return "The onnx backend needs two libraries. Install them: pip install onnx onnxruntime"

    def describe_version(self) -> str:
        return describe_packages("onnxruntime", "onnx")

    def obstacles(self, net: Network) -> list[str]:
        if undeclared := self.undeclared_kinds(net):
            return undeclared
        if not net.integer:
            return ["it sums in float32, which is exact only for integers: quantise the network"]
        return []

    def run(self, net: Network, signals: Signals, record: Sequence[str], voltages: bool) -> Trace:
        # `signals` are encoded already. Cutting the neurons out gives them inputs that pass input on unchanged.
        neurons_only = cut(net, net.neurons)
        session = _open_session(neurons_only, record, voltages)

        n_samples, n_steps = extent(signals)
        trace = empty_trace(net, n_samples, n_steps, record, voltages)
        # The arrays to fill, under the names of the model's outputs.
        destinations = {f"{name}:activity": array for name, array in trace.activity.items()}
        destinations |= {f"{name}:voltage": array for name, array in trace.voltages.items()}

        n_neurons = sum(population.size for population in net.populations.values())
        batch_size = max(_NEURON_STEPS_PER_CALL // (n_steps * n_neurons), 1)
        for start in progress.track(range(0, n_samples, batch_size), "Running on onnx"):
            batch = slice(start, start + batch_size)
            inputs = {name: signals[name][batch].astype(np.float32) for name in neurons_only.inputs}
            results = session.run(list(destinations), inputs)
            for destination, result in zip(destinations.values(), results, strict=True):
                destination[batch] = result
        return trace


def _open_session(net: Network, record: Sequence[str], voltages: bool) -> Any:
    """Write `net` as an ONNX model in memory, and load that into onnxruntime."""
    import onnxruntime

    from spikerig.models.formats.onnx_writer import to_model

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_ERRORS_ONLY
    model = to_model(net, record, voltages).SerializeToString()
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
