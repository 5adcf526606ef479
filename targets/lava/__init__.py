"""The `lava` target: stock Lava processes on Lava's own simulator, in an environment of their own.

A *Lava process* is Lava's building block, such as a layer of neurons or a set of synapses. The module `plan` lowers a
network to a *plan*: a list of Lava processes and the wires between them. `session` runs that plan in the *worker*, a
separate Python interpreter that has Lava. `feed` passes the *signals*, the encoded input samples, through the worker.

A network that is too large to run at once is cut into *stages*, which run one after another.
"""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from spikerig.models.ir.network import Network
from spikerig.models.passes import stages
from spikerig.sim.backend import Backend, Link, Trace, empty_trace
from spikerig.sim.signals import Signals, extent, signal_dtype
from spikerig.sim.staging import run_in_stages
from spikerig.support.arrays import Array
from spikerig.support.errors import TargetError
from spikerig.support.versions import ask_program
from spikerig.targets.lava import environment, groups, plan, synapses
from spikerig.targets.lava.feed import Feed
from spikerig.targets.lava.kinds import KINDS, map_neurons, unmapped
from spikerig.targets.lava.refractory import membrane_of, without_refractory_periods
from spikerig.targets.lava.session import Session

# The simulator runs each Lava process as an OS process, with about 10 file descriptors. The time for a step grows
# faster than the number of Lava processes, so stages are kept small.
# The most projections and synapses in a stage. A cycle, or one population's input, is never split and may have more.
_STAGE_PROJECTIONS = 12
_STAGE_SYNAPSES = 60_000_000
_MAX_PROCESSES = 400  # the most Lava processes that may run at once
_MAX_GROUPED_PROCESSES = 60  # beyond this, populations are simulated whole, and not in the chip's groups
_PROCESSES_PER_BIAS = 2  # a constant, and the synapses that deliver it
_PRINT_VERSIONS = """
from importlib.metadata import distributions
versions = {each.name: each.version for each in distributions()}
print(", ".join(f"{name} {versions[name]}" for name in ("lava-nc", "lava-loihi", "numpy") if name in versions))
"""


class Lava(Backend):
    """Runs on Lava's fixed-point models, or its floating-point ones for a float network.

    Args:
        python: An interpreter that has Lava, or the folder of its environment. The default is the value of
            SPIKERIG_LAVA_PYTHON. Without either, spikerig makes an environment on first use.

    Example:
        >>> recording = spikerig.run(net, x, Lava("/opt/lava/bin/python"))
    """

    name = "lava"
    kinds = KINDS
    later_fields = frozenset({"reset_delay", "start_voltage"})
    on_chip = False

    def __init__(self, python: str | os.PathLike[str] | None = None) -> None:
        self._python = python or os.environ.get("SPIKERIG_LAVA_PYTHON") or None

    @property
    def is_managed(self) -> bool:
        """Whether Lava runs in the environment that spikerig makes."""
        return self._python is None

    def python(self) -> Path:
        """Return the interpreter that runs Lava, after making its environment if need be."""
        if sys.platform == "win32":
            raise TargetError("Lava's worker needs Linux or macOS: on Windows, run spikerig under WSL.")
        if self._python is None:
            return environment.managed_python()
        found = shutil.which(self._python) or shutil.which(Path(self._python, "bin", "python"))
        if not found:
            raise TargetError(f"--lava-python must name a Python interpreter, and {self._python} is not one.")
        return Path(found).absolute()

    def missing(self) -> str | None:
        try:
            self.python()
        except TargetError as error:
            return str(error)
        return None

    def describe_version(self) -> str:
        """Ask the interpreter that runs Lava, whose packages are not spikerig's."""
        return ask_program(str(self.python()), "-E", "-s", "-c", _PRINT_VERSIONS)

    def obstacles(self, net: Network) -> list[str]:
        net = without_refractory_periods(net)
        if reasons := list(unmapped(net).values()) or plan.neuron_obstacles(net):
            return reasons
        for stage in _stages(net):
            reasons += _obstacles_in_one_piece(stage)
        return reasons

    def caveats(self, net: Network) -> list[str]:
        """Warn if the simulator runs `net` but the chip cannot, since conforming here then says nothing of the chip."""
        net = without_refractory_periods(net)
        if reasons := plan.obstacles(net, on_chip=True):
            return [f"Only the simulator runs this network, and export and loihi refuse it: {reasons[0]}."]
        if not self._runs_grouped(net, _stages(net)):
            return [
                "Export and loihi split neurons that differ in threshold or decay into more processes than the "
                "simulator can run. Here each population was one process, with a value for each neuron."
            ]
        return []

    def run(self, net: Network, signals: Signals, record: Sequence[str], voltages: bool) -> Trace:
        rewritten = without_refractory_periods(net)
        added = set(rewritten.neurons) - set(net.neurons)
        membranes = {name: membrane_of(name) for name in record if voltages and membrane_of(name) in added}
        trace = self._run_rewritten(rewritten, signals, [*record, *membranes.values()], voltages)
        for name, membrane in membranes.items():
            trace.voltages[name] = trace.voltages.pop(membrane)
            del trace.activity[membrane]
        return trace

    def connect(self, net: Network) -> Link:
        rewritten = without_refractory_periods(net)
        self.refuse(self._closed_loop_obstacles(rewritten))
        if membrane_of(net.output) in set(rewritten.neurons) - set(net.neurons):
            self.refuse(
                [f"its output '{net.output}' has a refractory period, so a closed loop would answer a step late"]
            )
        lowered = plan.lower(rewritten, [net.output], steps=None, grouped=self._runs_grouped(rewritten, [rewritten]))
        return LavaLink(net, Session(self.python(), lowered, self.on_chip))

    def _closed_loop_obstacles(self, net: Network) -> list[str]:
        return _obstacles_in_one_piece(net)  # a closed loop cannot run in stages

    def _run_rewritten(self, net: Network, signals: Signals, record: Sequence[str], voltages: bool) -> Trace:
        """Do as `run` does, for a network that `without_refractory_periods` returned."""
        whole = None if plan.obstacles(net) else net
        parts = _stages(net)
        run_stage = partial(self._run_stage, whole, self._runs_grouped(net, parts))
        return run_in_stages(self, parts, run_stage, signals, record, voltages)

    def _runs_grouped(self, net: Network, parts: Sequence[Network]) -> bool:
        """Tell whether populations are split into groups as on the chip, when `net` runs in these `parts`."""
        if self.on_chip or all(groups.count(net, name) == 1 for name in net.neurons):
            return True
        is_small = all(_n_processes(net, part, grouped=True) <= _MAX_GROUPED_PROCESSES for part in parts)
        return is_small and not groups.obstacles(net)

    def _run_stage(
        self,
        whole: Network | None,
        grouped: bool,
        stage: Network,
        signals: Signals,
        record: Sequence[str],
        voltages: bool,
    ) -> Trace:
        """Run `stage`, a part of the network `whole`, in a new worker.

        The stage's Lava processes get the same timing as in the plan for `whole`. So a run in stages tests the same
        processes that an export of `whole` contains. `whole` is None if Lava cannot express the network in one piece.
        The stage is then planned as a network in itself. `grouped` is as for `plan.lower`.
        """
        net = whole or stage
        n_samples, n_steps = extent(signals)
        learning_targets = [projection.target for projection in stage.plastic.values()]
        record = list(dict.fromkeys([*record, *learning_targets]))
        if plan.can_stream(net):  # the neurons reset themselves between samples, so one run takes all the samples
            lowered = plan.lower(net, record, n_steps, stage, grouped)
            runs = [range(n_samples)]
        else:  # the host must bring the network to rest before each sample
            lowered = plan.lower(net, record, None, stage, grouped)  # with no sample length, there is no periodic reset
            runs = [range(sample, sample + 1) for sample in range(n_samples)]

        trace = empty_trace(stage, n_samples, n_steps, record, voltages)
        with closing(Session(self.python(), lowered, self.on_chip)) as session:
            for samples in runs:
                Feed(session, stage, signals, samples).run_into(trace)
        for name, recorded in trace.voltages.items():
            recorded += map_neurons(net, name).pending_reset * trace.activity[name]
        return trace


class LavaLink(Link):
    """A closed loop: the caller steps `net` one input at a time. `session` is already running the plan of `net`."""

    def __init__(self, net: Network, session: Session) -> None:
        super().__init__(net)
        self._session = session

    def close(self) -> None:
        super().close()
        self._session.close()

    def _step(self, signals: Signals) -> Array:
        def only_step(port: str, lava_step: int) -> Array:
            values: Array = signals[port][0, 0]
            return values

        (result,) = self._session.advance(range(1), only_step)
        output = self.net.output
        return result.activity[output].astype(signal_dtype(self.net, output))

    def _reset(self) -> None:
        self._session.rest()


def _stages(net: Network) -> list[Network]:
    return list(stages(net, _STAGE_PROJECTIONS, _STAGE_SYNAPSES))


def _obstacles_in_one_piece(net: Network) -> list[str]:
    """List why the simulator cannot run all of `net` at once."""
    reasons = plan.obstacles(net)
    n_processes = _n_processes(net, net, grouped=False)
    if n_processes > _MAX_PROCESSES:
        reasons.append(f"{n_processes} Lava processes would have to run together, and the limit is {_MAX_PROCESSES}")
    return reasons


def _n_processes(net: Network, stage: Network, grouped: bool) -> int:
    """Count the Lava processes of `stage`, a part of `net`. Pairs of groups that no synapse joins are counted too."""
    n_groups = {name: groups.count(net, name) if grouped else 1 for name in stage.populations}
    n_processes = sum(n_groups.values())
    for name in stage.neurons:
        n_processes += n_groups[name] * sum(n_groups[each.source] for each in synapses.incoming(net, name))
        if map_neurons(net, name).synaptic_bias.any():
            n_processes += n_groups[name] * _PROCESSES_PER_BIAS
    return n_processes
