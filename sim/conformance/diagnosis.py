"""Find where a difference comes from. After the first mismatch, later ones may only follow from it.

So each population is checked alone, on the same input as the engine's. Those that still differ are at fault.

The *peer* is the backend or the recording that differs from the engine. A *tie* is a spike that differs only because
a float voltage is within rounding error of the threshold.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.neurons import Population
from spikerig.sim.backend import Backend, Trace
from spikerig.sim.conformance.alone import as_signal, run_alone, run_alone_on_engine
from spikerig.sim.conformance.comparison import Comparison
from spikerig.sim.conformance.verdicts import Diagnosis, Mismatch
from spikerig.sim.engine import Engine
from spikerig.sim.signals import Signals, extent
from spikerig.support import progress

_WINDOW = 5  # steps shown on each side of a mismatch
_TIE = 1e-5  # relative to the threshold: what float32 can lose over a few hundred steps
_LEAST_THRESHOLD = 1e-3  # so that a threshold of zero has ties too
_SAMPLES = 8  # each population is run alone on this many samples, from the first that differs


class _Alone(NamedTuple):
    """Whether each population that could be checked alone differed, and the peer's voltages."""

    differs: dict[str, bool]
    voltages: Signals


def diagnose(
    net: Network, known: Signals, peer: Backend | Trace | None, first: Mismatch, differing: Sequence[str]
) -> Diagnosis:
    """Explain the first mismatch.

    Args:
        net: The network.
        known: What every population emitted on the engine, the input populations included.
        peer: The backend or the recording that differs. It is None if each population ran alone in the first place.
        first: The mismatch.
        differing: Every population that had a mismatch.
    """
    samples = slice(first.sample, first.sample + _SAMPLES)
    known = {name: x[samples] for name, x in known.items()}
    if isinstance(peer, Backend):
        alone = _rerun_backend(net, known, peer, first)
    elif isinstance(peer, Trace):
        alone = _rerun_recording(net, known, peer.of(samples))
    else:
        alone = _Alone({name: name in differing for name in net.neurons}, voltages={})

    _, n_steps = extent(known)
    steps = range(max(first.step - _WINDOW, 0), min(first.step + _WINDOW + 1, n_steps))
    engine_voltages = run_alone_on_engine(net, first.population, known).voltages
    return Diagnosis(
        cause="tie" if _is_tie(net, known, first) else "fault",
        at_fault=[name for name, differs in alone.differs.items() if differs],
        unchecked=[name for name in net.neurons if name not in alone.differs],
        steps=list(steps),
        expected_voltage=_voltage_of(first, engine_voltages, steps),
        actual_voltage=_voltage_of(first, alone.voltages, steps),
        threshold=threshold_of(net[first.population], first.neuron),
    )


def threshold_of(population: Population, neuron: int) -> float | None:
    """Return the threshold of one neuron, which is numbered in C order, if its kind has one."""
    thresholds = population.parameters.get("threshold")
    if thresholds is None:
        return None
    return float(np.broadcast_to(thresholds, population.shape).flat[neuron])


def _voltage_of(first: Mismatch, voltages: Signals, steps: range) -> list[float] | None:
    """Return the voltage of the neuron that differs at `steps` of the sample that differs, if it was recorded."""
    if first.population not in voltages:
        return None
    sample = voltages[first.population][0]
    return [float(sample[t].flat[first.neuron]) for t in steps]


def _rerun_backend(net: Network, known: Signals, backend: Backend, first: Mismatch) -> _Alone:
    """Run each population on the backend again, driven by the engine's spikes."""
    result = _Alone({}, {})
    for name in progress.track(net.neurons, "Checking each population alone"):
        needs_voltages = name == first.population or first.quantity == "voltage"
        actual = run_alone(backend, net, name, known, voltages=needs_voltages)
        if actual is None or name not in actual.trace.activity:
            continue
        expected = run_alone_on_engine(net, name, known)
        comparison = Comparison(net, expected._replace(activity=known | expected.activity))
        comparison.add(actual.trace, actual.slack)
        result.differs[name] = comparison.mismatches > 0
        result.voltages.update(actual.trace.voltages)
    return result


def _rerun_recording(net: Network, known: Signals, recorded: Trace) -> _Alone:
    """A recording cannot be run again, so drive each of the engine's populations by the recorded spikes."""
    driving = {name: known[name] for name in net.inputs}
    for name, x in recorded.activity.items():
        signal = as_signal(net, name, x)
        if np.array_equal(signal.ravel(), x.ravel()):  # what the network could never emit cannot drive it
            driving[name] = signal

    result = _Alone({}, recorded.voltages)
    for name in net.neurons:
        if name not in recorded.activity:
            continue
        expected = run_alone(Engine(), net, name, driving, voltages=True)
        if expected is None:
            continue
        comparison = Comparison(net, expected.trace._replace(activity=driving | expected.trace.activity))
        comparison.add(recorded._replace(activity={name: recorded.activity[name]}))
        result.differs[name] = comparison.mismatches > 0
    return result


def _is_tie(net: Network, known: Signals, first: Mismatch) -> bool:
    """Tell whether the engine would agree with the peer, were the threshold moved by a rounding error."""
    name = first.population
    threshold = net[name].parameters.get("threshold")
    if net.integer or threshold is None or first.quantity != "spike" or first.actual not in (0, 1):
        return False
    nudge = _TIE * np.maximum(np.abs(threshold), _LEAST_THRESHOLD)
    peer_fired = first.actual == 1
    moved: dict[str, Any] = {"threshold": threshold - nudge if peer_fired else threshold + nudge}
    nudged = replace(net, populations={**net.populations, name: replace(net[name], **moved)})
    spikes = run_alone_on_engine(nudged, name, known, np.array([first.neuron])).activity[name]
    return bool(spikes[0, first.step, 0] == first.actual)
