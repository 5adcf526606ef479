"""NEST as an oracle: an independent simulator, which runs a network on its own stock neuron models.

NEST's neurons cannot send graded values. So it runs one component of the network at a time, which is a population or
a cycle of them, and spike generators pass on what it computed before. `nest_kernel.py` does that. This module says
which NEST model stands for each kind of neuron, and what NEST cannot run.

What NEST cannot run freely, it *replays*: each population is driven by the activity that is to be checked, and NEST
computes what the population should do then. A *stage* is one component, cut out as a network whose inputs stand for
the component's sources. An *obstacle* is a reason why NEST cannot run a stage freely. See `docs/conformance.md`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from threadpoolctl import threadpool_limits

from spikerig.models.chips import STATE_MAX
from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.ir.plasticity import STDP
from spikerig.models.ir.projections import Conv, Dense, OneToOne, Sparse
from spikerig.models.neurons import LIF, Graded, Input, Integrator, Neuron
from spikerig.models.neurons.membrane import Membrane
from spikerig.models.passes import cut, isolate
from spikerig.sim.backend import Backend, Replay, Trace, empty_trace
from spikerig.sim.oracles.lif_replay import Replayed, replay_integrator, replay_resets
from spikerig.sim.oracles.nest_kernel import OUT_OF_REACH, Kernel, NestNeurons, timing_in_nest
from spikerig.sim.signals import Signals, extent
from spikerig.sim.staging import run_in_stages
from spikerig.support import progress
from spikerig.support.arrays import Array
from spikerig.support.errors import UnsupportedError
from spikerig.support.versions import package_version

Settings: TypeAlias = dict[str, Array | float]  # a NEST model's parameters

# With these, a neuron rests at 0, and NEST's units are the network's.
_PLAIN_UNITS = {"E_L": 0.0, "V_m": 0.0, "C_m": 1.0, "I_e": 0.0}
_NEVER_FIRING: Settings = {"V_th": OUT_OF_REACH, "V_reset": 0.0}
_MEMBRANE_FIELDS = ("voltage_decay", "current_decay", "voltage_bias", "current_bias", "start_voltage")

# NEST has time constants, so a decay of exactly 0 or 1 is approximated by an extreme rate: decay = exp(-rate per step).
_SLOWEST_RATE = 1e-20
_FASTEST_RATE = 1000
_FASTEST_RATE_WITH_CURRENT = 50  # a faster one would overflow in NEST's exact integration


def _graded_in_nest(graded: Graded, integer: bool) -> NestNeurons:
    """A graded unit is a neuron that never fires, and forgets its voltage within a step."""
    settings = {**_PLAIN_UNITS, **_NEVER_FIRING, "tau_m": 1 / _FASTEST_RATE}
    if graded.rectify:
        settings["V_min"] = 0.0
    return NestNeurons("iaf_psc_delta", settings, biases=(graded.bias, graded.bias, graded.bias))


def _values_obstacle(name: str, neurons: Neuron, stage: Network) -> str | None:
    if any(projection.source == name for projection in stage.projections):
        return f"'{name}' sends graded values around a cycle"
    return None


def _membrane_in_nest(neurons: Membrane, integer: bool, firing: Settings, refractory: int = 0) -> NestNeurons:
    """Return `iaf_psc_exp` if the current has a memory, and the simpler `iaf_psc_delta` if not.

    `firing` holds NEST's settings for the threshold and the reset.
    """
    settings: Settings = {**_PLAIN_UNITS, **firing, "t_ref": float(refractory)}
    biases = _biases_as_drive(neurons)
    if not np.any(neurons.current_decay):
        settings["tau_m"] = _time_constant(neurons.voltage_decay, _FASTEST_RATE)
        if integer:
            settings["V_min"] = -float(STATE_MAX)
        return NestNeurons("iaf_psc_delta", settings, biases, refractory=refractory)

    voltage_tau = _time_constant(neurons.voltage_decay, _FASTEST_RATE_WITH_CURRENT)
    current_tau = _time_constant(neurons.current_decay, _FASTEST_RATE_WITH_CURRENT)
    settings |= {"tau_m": voltage_tau, "tau_syn_ex": current_tau, "tau_syn_in": current_tau}
    return NestNeurons("iaf_psc_exp", settings, biases, _current_gain(voltage_tau, current_tau), refractory)


def _biases_as_drive(neurons: Membrane) -> tuple[Array, Array, Array]:
    """Return the drive that acts as the biases and the start voltage do: in the first step, the second, and the rest.

    The voltage's bias is sent as a constant part of the current: all of it in the first step, and in each later step
    only as much as has decayed. For a bias of 10 and a current decay of 0.8, that is 10, 2, 2, ...

    NEST runs for some steps before a sample's first, in which a start voltage would leak or fire. So what the first
    step keeps of it is sent then too. What lingers of that in the current is taken back in the second step.
    """
    kept_start = neurons.start_voltage * neurons.voltage_decay
    first = neurons.current_bias + neurons.voltage_bias + kept_start
    later = neurons.current_bias + neurons.voltage_bias * (1 - neurons.current_decay)
    return first, later - kept_start * neurons.current_decay, later


def _rounding_obstacle(name: str, neurons: Membrane, stage: Network) -> str | None:
    leaks = np.any(neurons.current_decay) or not np.isin(neurons.voltage_decay, (0, 1)).all()
    if stage.integer and leaks:
        return f"'{name}' rounds as it leaks, which NEST cannot do (conform replays it instead)"
    return None


def _free_voltages(name: str, neurons: Membrane, part: Network, signals: Signals) -> Array:
    """Let NEST integrate the neurons called `name` in floats, with no threshold and no saturation."""
    shared: dict[str, Any] = {key: neurons.parameters[key] for key in _MEMBRANE_FIELDS}
    populations = {**part.populations, name: Integrator(part[name].shape, **shared)}
    linear_part = replace(part, populations=populations, integer=False)
    return _run_stage(linear_part, signals, [name], voltages=False).activity[name]


def _integrator_in_nest(integrator: Integrator, integer: bool) -> NestNeurons:
    return _membrane_in_nest(integrator, integer, _NEVER_FIRING)


def _integrator_obstacle(name: str, integrator: Integrator, stage: Network) -> str | None:
    if reason := _values_obstacle(name, integrator, stage) or _rounding_obstacle(name, integrator, stage):
        return reason
    if stage.integer and stage.ranges[name].high >= STATE_MAX:
        return f"'{name}' can saturate, and NEST has no ceiling on a voltage (conform replays it instead)"
    return None


def _replay_integrator(name: str, integrator: Integrator, part: Network, signals: Signals, values: Array) -> Replayed:
    return replay_integrator(integrator, part.integer, _free_voltages(name, integrator, part, signals))


def _lif_in_nest(lif: LIF, integer: bool) -> NestNeurons:
    firing: Settings = {"V_th": _inclusive_threshold(lif), "V_reset": lif.reset_voltage}
    return _membrane_in_nest(lif, integer, firing, lif.refractory)


def _lif_obstacle(name: str, lif: LIF, stage: Network) -> str | None:
    if reason := _rounding_obstacle(name, lif, stage):
        return reason
    if lif.reset == "subtract":
        return f"'{name}' resets by subtraction"
    if (_inclusive_threshold(lif) <= np.maximum(lif.reset_voltage, 0)).any():
        return f"'{name}' has a threshold that is not above both rest and reset"
    return None


def _replay_lif(name: str, lif: LIF, part: Network, signals: Signals, spikes: Array) -> Replayed:
    return replay_resets(lif, part.integer, _free_voltages(name, lif, part, signals), spikes)


class _KindInNest(NamedTuple):
    """How NEST runs one kind of neuron.

    Attributes:
        describe: Puts a population, of an integer network or not, in NEST's terms.
        obstacle: Says why NEST cannot run a population freely within its stage, or returns None.
        replay: Checks a population that has an obstacle even when it is cut out alone, if the kind can have one.
    """

    describe: Callable[[Any, bool], NestNeurons]
    obstacle: Callable[[str, Any, Network], str | None]
    replay: Callable[[str, Any, Network, Signals, Array], Replayed] | None = None


_NEURON_KINDS: dict[type, _KindInNest] = {
    Graded: _KindInNest(_graded_in_nest, _values_obstacle),
    Integrator: _KindInNest(_integrator_in_nest, _integrator_obstacle, _replay_integrator),
    LIF: _KindInNest(_lif_in_nest, _lif_obstacle, _replay_lif),
}


class Nest(Backend):
    """Runs in NEST's one global kernel, which it resets."""

    name = "nest"
    kinds: ClassVar[frozenset[type]] = frozenset({*_NEURON_KINDS, Input, Dense, OneToOne, Sparse, Delayed, Conv, STDP})
    later_fields: ClassVar[frozenset[str]] = frozenset({"reset_delay", "start_voltage"})
    max_synapses = 15_000_000

    def missing(self) -> str | None:
        if find_spec("nest"):
            return None
        return "NEST is not installed: pip install nest-simulator, or take it from conda-forge where that has no wheel."

    def describe_version(self) -> str:
        return f"NEST {package_version('nest-simulator', module='nest')}"

    def obstacles(self, net: Network) -> list[str]:
        if undeclared := self.undeclared_kinds(net):
            return undeclared
        return [reason for stage in _stages(net) for reason in _stage_obstacles(stage)]

    def run(self, net: Network, signals: Signals, record: Sequence[str], voltages: bool) -> Trace:
        with _one_thread():
            return run_in_stages(self, _stages(net), _run_stage, signals, record, voltages)

    def replay(self, net: Network, known: Signals) -> Replay | None:
        if self.undeclared_kinds(net):
            return None
        if net.plastic:  # with its threshold out of reach, a neuron would teach its synapses nothing
            return None
        with _one_thread():
            return _replay(net, known)


def _one_thread() -> Any:
    """NEST can end up on torch's OpenMP runtime. It sets that to one thread, and crashes if it finds more."""
    return threadpool_limits(1, "openmp")


def _stages(net: Network) -> list[Network]:
    """Cut each component of neurons out as a network of its own, whose inputs stand for what drives it."""
    return [cut(net, component) for component in net.components if component[0] not in net.inputs]


def _describe(stage: Network) -> dict[str, NestNeurons]:
    return {
        name: _NEURON_KINDS[type(neurons)].describe(neurons, stage.integer) for name, neurons in stage.neurons.items()
    }


def _stage_obstacles(stage: Network) -> list[str]:
    """List why NEST cannot run one component freely."""
    reasons = []
    for name, neurons in stage.neurons.items():
        if reason := _NEURON_KINDS[type(neurons)].obstacle(name, neurons, stage):
            reasons.append(reason)

    described = _describe(stage)
    try:
        start = timing_in_nest(stage, described).start
    except UnsupportedError as error:
        return [*reasons, str(error)]

    has_currents = any(neurons.has_current for neurons in described.values())
    for plastic in stage.plastic.values():
        is_retimed = plastic.source in stage.neurons and start[plastic.source] != start[plastic.target]
        taus_of_target = {other.tau for other in stage.plastic.values() if other.target == plastic.target}
        if stage.integer:
            # This goes first, since not even a replay gets past it.
            reasons.insert(0, f"{plastic} learns by the chip's own rule, which only Lava checks")
        elif has_currents or is_retimed:
            reasons.append(f"{plastic} would need another delay, which would shift its window of learning")
        elif len(taus_of_target) > 1:
            reasons.append(f"the synapses of '{plastic.target}' differ in tau, and a neuron has one trace")
    return reasons


def _run_stage(stage: Network, signals: Signals, record: Sequence[str], voltages: bool) -> Trace:
    n_samples, n_steps = extent(signals)
    trace = empty_trace(stage, n_samples, n_steps, record, voltages)
    described = _describe(stage)

    # Only the voltage can be set back to rest, so any other memory takes a new kernel for each sample.
    neurons_remember = any(neurons.refractory or neurons.has_current for neurons in described.values())
    if neurons_remember or stage.plastic or stage.is_recurrent(list(stage.neurons)):
        batches = [slice(sample, sample + 1) for sample in range(n_samples)]
    else:
        batches = [slice(None)]

    for batch in batches:
        kernel = Kernel(stage, described, {name: values[batch] for name, values in signals.items()})
        kernel.run(trace.of(batch))
    return trace


def _replay(net: Network, known: Signals) -> Replay | None:
    """Run each population alone, with all that drives it, even its own feedback, taken from `known`."""
    activity: Signals = {}
    voltages: Signals = {}
    slack: Signals = {}
    for name in progress.track(net.neurons, "Replaying on nest"):
        part, drivers = isolate(net, name)
        signals = {port: known[source] for port, source in drivers.items()}
        if not _stage_obstacles(part):
            trace = _run_stage(part, signals, [name], voltages=True)
            activity |= trace.activity
            voltages |= trace.voltages
            continue

        replay_kind = _NEURON_KINDS[type(net[name])].replay
        if replay_kind is None:
            return None
        replayed = replay_kind(name, net[name], part, signals, known[name])
        activity[name] = replayed.emitted
        if name in net.with_voltage:
            voltages[name] = replayed.voltages
        slack[name] = replayed.slack
    return Replay(Trace(activity, voltages), slack)


def _inclusive_threshold(lif: LIF) -> Array:
    """NEST always tests `>=`, so a neuron that tests `>` gets the next float above its threshold."""
    return np.asarray(lif.threshold if lif.inclusive else np.nextafter(lif.threshold, np.inf))


def _time_constant(decay: Array, fastest_rate: float) -> Array:
    """Return the time constant, in steps, with which the share `decay` is kept in one step."""
    with np.errstate(divide="ignore"):
        rate = -np.log(decay)
    return np.asarray(1 / np.clip(rate, _SLOWEST_RATE, fastest_rate))


def _current_gain(voltage_tau: Array, current_tau: Array) -> Array:
    """Return the voltage that a unit of current adds in one step of NEST's exact integration.

    For the rates a and b that is `(exp(-a) - exp(-b)) / (b - a)`, here in a form that stays exact as they meet.
    """
    voltage_rate = 1 / voltage_tau
    current_rate = 1 / current_tau
    slower_rate = np.minimum(voltage_rate, current_rate)
    gap = np.maximum(np.abs(current_rate - voltage_rate), 1e-300)  # never zero, since it divides
    return np.asarray(np.exp(-slower_rate) * -np.expm1(-gap) / gap)
