"""The torch model of a training run, wrapped as a backend.

`conform` compares backends spike for spike. With this one, it can show that the integer network that is deployed
behaves as the model that was trained.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from spikerig.host.learning.runs import Run, is_run
from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.neurons import Integrator
from spikerig.sim.backend import Backend, Trace, empty_trace
from spikerig.sim.signals import Signals, extent
from spikerig.support import progress
from spikerig.support.errors import InputError
from spikerig.support.versions import describe_packages

if TYPE_CHECKING:
    from spikerig.models.architectures.catalog import RunModel

_BATCH_SIZE = 16


class TorchModel(Backend):
    """Runs a run's torch model in evaluation mode. It records no voltages.

    Args:
        model: The torch model.
        net: The integer network that was made from it, which is the only one that this backend accepts.
    """

    name = "torch"
    kinds = Backend.kinds | {Integrator, Delayed}
    later_fields = frozenset({"start_voltage"})

    def __init__(self, model: RunModel, net: Network) -> None:
        self.model = model
        self.net = net

    @classmethod
    def of_run(cls, path: Path, net: Network) -> TorchModel:
        """Load the model of the run at `path`. `net` must be the integer network that the run saved."""
        if is_run(path):
            run = Run.open(path)
            if run.network() == net:
                return cls(run.model(), net)
        raise InputError("'torch' is a run's own model: give the run's folder as the network, at its own bits.")

    def describe_version(self) -> str:
        return describe_packages("spikerig", "torch")

    def obstacles(self, net: Network) -> list[str]:
        return [] if net is self.net else ["it runs only its own, whole network"]

    def run(self, net: Network, signals: Signals, record: Sequence[str], voltages: bool) -> Trace:
        n_samples, n_steps = extent(signals)
        if net.steps and n_steps != net.steps:
            raise InputError(f"The torch model runs for {net.steps} steps, and the input has {n_steps}.")
        (samples,) = signals.values()
        trace = empty_trace(net, n_samples, n_steps, record, voltages=False)
        for first in progress.track(range(0, n_samples, _BATCH_SIZE), "Running on torch"):
            batch = slice(first, first + _BATCH_SIZE)
            activity = self.model.activity(samples[batch], encoded=True)
            for name, recorded in trace.activity.items():
                recorded[batch] = activity[name]
        return trace
