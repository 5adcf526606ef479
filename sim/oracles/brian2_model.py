"""Build a network in Brian2, with a group for each population, run it, and read back what it did.

One step is one millisecond in Brian2. Within a step, the populations take their *turns*, sources first, so a delay of
0 needs no retiming. The samples follow each other in one run, one *period* apart. Each is followed by a silent gap,
in which the delay lines empty.

This module knows no kind of neuron. `brian2.py` gives it each population's `GroupCode`. Besides the variables of that
code, a group has these:

    y0, y1, ...     what it emits now, and what it emitted 1, 2, ... steps ago, for delayed graded values
    a, a2, a3, ...  its drive (weighted input) for its next turn, and for the 2nd, 3rd, ..., for delayed STDP synapses
"""

from __future__ import annotations

import itertools
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.ir.plasticity import STDP
from spikerig.models.ir.projections import Projection
from spikerig.sim.backend import Trace, empty_trace
from spikerig.sim.oracles.synapses import list_synapses
from spikerig.sim.signals import Signals, extent
from spikerig.support.arrays import Array, per_neuron

# z is a weight's share of its limit. The other two are the traces of the synapse's source and target.
_STDP_EQUATIONS = """
z : 1
dapre/dt = -apre / tau : 1 (event-driven)
dapost/dt = -apost / tau : 1 (event-driven)
"""
_POTENTIATE = "z = clip(z + rate * (1 - z)**mu * apre, 0, 1)"
_DEPRESS = "z = clip(z - alpha * rate * z**mu * apost, 0, 1)"


@dataclass(frozen=True)
class GroupCode:
    """One population as Brian2 code.

    Attributes:
        update: The statements that take one step.
        parameters: The values that the code reads as `p_<name>`. Each broadcasts to the population's shape.
        variables: What the code remembers between steps. A voltage that can be recorded must be called `v`.
        threshold: The condition on which a neuron's synapses act. By default, that is whenever it emits anything.
        reset: The statements that follow when the condition holds.
    """

    update: Sequence[str]
    parameters: Mapping[str, Array] = field(default_factory=dict)
    variables: Sequence[str] = ()
    threshold: str = "y0 != 0"
    reset: str = ""


class _Phase(IntEnum):
    """What happens in a population's turn, in order."""

    DELIVER = 0
    UPDATE = 1
    THRESHOLD = 2
    RESET = 3


class Model:
    """A network in Brian2, which can be run once.

    Args:
        net: The network.
        code: The code of each of its populations, by name.
        signals: What its inputs emit. An input's code reads that as `stimulus(t, i)`.
    """

    def __init__(self, net: Network, code: Mapping[str, GroupCode], signals: Signals) -> None:
        self.brian2 = _import_brian2()
        self.ms = self.brian2.ms
        self.net = net
        self.signals = signals
        self.n_samples, self.n_steps = extent(signals)
        longest_delay = max((projection.longest_delay for projection in net.projections), default=0)
        self.period = self.n_steps + longest_delay
        self.turns = {name: turn for turn, name in enumerate(net.populations)}
        self.common_options = {"clock": self.brian2.Clock(dt=self.ms), "codeobj_class": self.brian2.NumpyCodeObject}
        self.groups = {name: self._group(name, code[name]) for name in net.populations}

    def run(self, record: Sequence[str], voltages: bool) -> Trace:
        """Run every sample. Return the populations in `record` and, if asked, their voltages."""
        trace = empty_trace(self.net, self.n_samples, self.n_steps, record, voltages)
        monitors = {name: self._monitor(name, with_voltage=name in trace.voltages) for name in record}
        static = [self._static_synapses(each) for each in self.net.projections if not isinstance(each, STDP)]
        plastic = {each: self._plastic_synapses(each) for each in self.net.plastic.values() if each.weight.size}

        def between_samples(t: Any) -> None:
            """Store what the last sample learned, and reset the synapses.

            The call at time 0 writes to sample -1, which is the last one. The final call overwrites those weights.
            """
            last_sample = round(t / self.ms) // self.period - 1
            for projection, synapses in plastic.items():
                trace.weights[projection.name][last_sample] = synapses.z[:] * projection.limit
                synapses.z[:] = projection.weight / projection.limit
                synapses.apre[:] = 0
                synapses.apost[:] = 0

        network = self.brian2.Network(*self.groups.values(), *static, *plastic.values(), *monitors.values())
        if plastic:
            network.add(self.brian2.NetworkOperation(between_samples, dt=self.period * self.ms))
        duration = self.n_samples * self.period * self.ms
        network.run(duration, namespace={"period": self.period, "n_steps": self.n_steps})
        between_samples(network.t)

        for name, array in trace.activity.items():
            self._store(array, monitors[name].y0)
        for name, array in trace.voltages.items():
            self._store(array, monitors[name].v)
        return trace

    def _order(self, name: str, phase: _Phase) -> int:
        """Return the place of one phase of a population's turn, within Brian2's slot "groups"."""
        return self.turns[name] * len(_Phase) + int(phase)

    def _group(self, name: str, code: GroupCode) -> Any:
        population = self.net[name]
        outputs = self._output_variables(name)
        drives = self._drive_variables(name)
        variables = [*drives, *outputs, *code.variables, *(f"p_{key}" for key in code.parameters)]
        group = self.brian2.NeuronGroup(
            population.size,
            "\n".join(f"{variable} : 1" for variable in variables),
            threshold=code.threshold,
            reset=code.reset,
            namespace={"stimulus": self._stimulus(name)} if name in self.net.inputs else {},
            **self.common_options,
        )
        for key, values in code.parameters.items():
            setattr(group, f"p_{key}", per_neuron(values, population.shape))

        # Before the update, each past output grows one step older. After it, each later drive comes one step nearer.
        age_outputs = [f"{older} = {newer}" for older, newer in itertools.pairwise(reversed(outputs))]
        advance_drives = [f"{sooner} = {later}" for sooner, later in itertools.pairwise([*drives, "0"])]
        statements = ["live = int(timestep(t, dt) % period < n_steps)", *age_outputs, *code.update, *advance_drives]
        group.run_regularly(
            "\n".join(statements),
            when="groups",
            order=self._order(name, _Phase.UPDATE),
            codeobj_class=self.brian2.NumpyCodeObject,
        )
        group.set_event_schedule("spike", when="groups", order=self._order(name, _Phase.THRESHOLD))
        if code.reset:
            group.resetter["spike"].when = "groups"
            group.resetter["spike"].order = self._order(name, _Phase.RESET)
        return group

    def _output_variables(self, name: str) -> list[str]:
        """Name what a population emits now, and at each earlier step that a delayed projection still needs."""
        if self.net[name].emits_spikes:
            return ["y0"]  # Brian2 itself delays spikes
        delays = [projection.longest_delay for projection in self.net.projections if projection.source == name]
        return [f"y{age}" for age in range(max(delays, default=0) + 1)]

    def _drive_variables(self, name: str) -> list[str]:
        """Name a population's drive for its next turn, and for each later one that a plastic projection can reach."""
        delays = [projection.delay for projection in self.net.plastic.values() if projection.target == name]
        return [_drive_variable(delay) for delay in range(1, max(delays, default=1) + 1)]

    def _stimulus(self, name: str) -> Any:
        """Return what an input emits as a function of time, with zeros in the gaps between the samples."""
        values = np.zeros((self.n_samples, self.period, self.net[name].size))
        values[:, : self.n_steps] = self.signals[name].reshape(self.n_samples, self.n_steps, -1)
        return self.brian2.TimedArray(values.reshape(self.n_samples * self.period, -1), dt=self.ms)

    def _static_synapses(self, projection: Projection) -> list[Any]:
        """Return the Brian2 object that delivers a projection, or none if all of its weights are zero."""
        listed = list_synapses(self.net, projection)
        if not listed.weight.size:
            return []
        delays = listed.delay
        if self.turns[projection.source] >= self.turns[projection.target]:
            delays = delays - 1  # a source that has not had its turn yet still shows what it emitted in the last step
        ages = np.unique(delays).tolist()
        if self.net[projection.source].emits_spikes:
            delivered = "w"
        elif len(ages) == 1:
            delivered = f"w * y{ages[0]}_pre"
        else:  # each synapse picks, from the source's past outputs, the one that is as old as its own delay
            delivered = "w * (" + " + ".join(f"int(age == {age}) * y{age}_pre" for age in ages) + ")"
        synapses = self.brian2.Synapses(
            self.groups[projection.source],
            self.groups[projection.target],
            "w : 1" if len(ages) == 1 else "w : 1\nage : 1",
            on_pre=f"a_post += {delivered}",
            delay=ages[0] * self.ms if len(ages) == 1 else None,
            **self.common_options,
        )
        synapses.connect(i=listed.pre, j=listed.post)
        synapses.w = listed.weight
        if len(ages) > 1:
            synapses.delay = delays * self.ms
            synapses.age = delays
        synapses.pre.when = "groups"
        synapses.pre.order = self._order(projection.target, _Phase.DELIVER)
        return [synapses]

    def _plastic_synapses(self, projection: STDP) -> Any:
        """Return synapses that learn, and act once every population has had its turn.

        A source's spike acts at once, and sends the weight to a later drive. A target's spike is seen after the delay.
        """
        constants = {
            "rate": projection.rate,
            "alpha": projection.alpha,
            "mu": projection.mu,
            "tau": projection.tau * self.ms,
            "limit": projection.limit * 2.0**projection.exponent,
        }
        delay = projection.delay * self.ms
        synapses = self.brian2.Synapses(
            self.groups[projection.source],
            self.groups[projection.target],
            _STDP_EQUATIONS,
            on_pre=f"{_DEPRESS}; apre += 1; {_drive_variable(projection.delay)}_post += z * limit",
            on_post={"post": _POTENTIATE, "remember": "apost += 1"},
            delay={"post": delay, "remember": delay},
            namespace=constants,
            **self.common_options,
        )
        synapses.connect(i=projection.pre, j=projection.post)
        # In this order, two spikes that a synapse sees in the same step do not count as a pair.
        synapses.post.order = 0
        synapses.pre.order = 1
        synapses.remember.order = 2
        return synapses

    def _monitor(self, name: str, with_voltage: bool) -> Any:
        variables = ["y0", "v"] if with_voltage else ["y0"]
        return self.brian2.StateMonitor(self.groups[name], variables, record=True, when="end", **self.common_options)

    def _store(self, array: Array, monitored: Any) -> None:
        """Copy a monitor's (neurons, time) into `array`, which is (samples, steps, *shape), without the gaps."""
        by_sample = np.asarray(monitored).T.reshape(self.n_samples, self.period, -1)
        array[...] = by_sample[:, : self.n_steps].reshape(array.shape)


@cache
def _import_brian2() -> Any:
    """Import Brian2, and restore the handlers that it replaces. With its own, Ctrl-C would end a run as if done."""
    on_interrupt = signal.getsignal(signal.SIGINT)
    on_error = sys.excepthook
    import brian2

    signal.signal(signal.SIGINT, on_interrupt)
    sys.excepthook = on_error
    return brian2


def _drive_variable(delay: int) -> str:
    """Name the variable that holds a neuron's drive for `delay` steps from now."""
    return f"a{delay}" if delay > 1 else "a"
