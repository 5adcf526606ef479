"""Compare one peer after another with the engine, on samples that fit in memory.

A *peer* is another backend, or a recording. A backend is checked in the strongest way that it allows:

- It runs the whole network *freely*, which is from the input alone, if it can.
- If the network is too big for it, a random subset of each population runs alone, driven by the engine's spikes.
- If it lacks a feature, such as the chip's rounding, it *replays*: the engine's spikes drive every population, and the
  backend's voltages must stay within a bound of the engine's.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.sim import signals
from spikerig.sim.backend import Backend, Trace, check_memory, run, unlearned
from spikerig.sim.conformance import sampling
from spikerig.sim.conformance.alone import run_alone
from spikerig.sim.conformance.comparison import Comparison
from spikerig.sim.conformance.diagnosis import diagnose
from spikerig.sim.conformance.excerpts import Excerpt, Focus, cut_excerpt
from spikerig.sim.conformance.verdicts import Mismatch, Result, tolerance_rule
from spikerig.sim.engine import Engine
from spikerig.sim.recording import VOLTAGE, WEIGHTS
from spikerig.sim.signals import Inputs, Signals
from spikerig.support import progress
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError, TargetError

_EXACT = "Every spike that was compared equals the engine's."
_EXACT_INTEGERS = "Every spike and value that was compared equals the engine's."
_BOUNDED = "Driven by the engine's spikes, every voltage is within the bound on rounding of the engine's."
_SILENT = "No spike was there to compare, which proves nothing: use an input that makes the network fire."
_ITSELF = "Every peer is compared with the engine, so comparing that with itself is no check: name another backend."


def is_the_engine(backend: Backend) -> bool:
    """Tell whether a backend is the engine, under whatever name."""
    return type(backend).run is Engine.run


class Check:
    """The engine's run of `inputs`, and the comparison of one peer after another with it.

    Attributes:
        on_engine: The engine's recording of every population.
        known: What every population emitted on the engine, the input populations included.
        outputs: What each peer's output population emitted, if it ran freely.
        peer_activity: What the peer that was compared last emitted, if it ran freely.
    """

    def __init__(self, net: Network, inputs: Inputs, voltages: bool, seed: int) -> None:
        self.net = net
        self.inputs = inputs
        self.voltages = voltages
        self.seed = seed
        self._diagnoses = True
        self.signals = signals.encode(net, inputs)
        _, self.n_steps = signals.extent(self.signals)
        check_memory(net, self.signals, net.neurons, voltages=False)  # a comparison needs the arrays, not packed spikes
        # To record voltages the engine leaves its fastest path, so the spikes come from a run without them.
        self.on_engine = run(net, inputs, Engine(), "all")
        self.known = self.signals | dict(self.on_engine)
        self.outputs: dict[str, Array] = {}
        self.peer_activity: Signals = {}

    def compare(self, name: str, peer: Backend | Trace, diagnoses: bool) -> Result:
        """Compare the peer called `name` with the engine and, if `diagnoses` is set, explain the first mismatch.

        A peer that is not installed, or that fails as it runs, gives a result and not an error. So the other peers are
        still compared.
        """
        began = time.perf_counter()
        self._diagnoses = diagnoses
        self.peer_activity = {}
        try:
            result = self._recording(name, peer) if isinstance(peer, Trace) else self._backend(name, peer)
        except TargetError as error:
            result = Result(name, "unavailable", str(error))
        except InputError as error:
            raise type(error)(f"{name}: {error}") from None
        return replace(result, seconds=time.perf_counter() - began)

    def excerpt(self, mismatch: Mismatch | None = None) -> Excerpt:
        """Cut out some of the engine's spikes and of `peer_activity`: around a `mismatch`, or else the first."""
        focus = Focus(mismatch.population, mismatch.sample, mismatch.step, mismatch.neuron) if mismatch else Focus()
        spikes = {name: self.known[name] for name in self.net.spiking}
        return cut_excerpt(spikes, self.peer_activity, focus)

    def _recording(self, name: str, recorded: Trace) -> Result:
        comparison = self._comparison(self.voltages)
        trace = self._add_whole(name, comparison, recorded)
        return self._judge(name, trace, comparison)

    def _backend(self, name: str, backend: Backend) -> Result:
        if reason := backend.missing():
            raise TargetError(reason)
        if is_the_engine(backend):
            return Result(name, "skipped", _ITSELF)
        obstacles = backend.all_obstacles(self.net)
        if obstacles and (backend.undeclared_kinds(self.net) or not backend.can_replay):
            return _skipped(name, obstacles)
        if self.net.total_synapses > backend.max_synapses:
            return self._check_subset(name, backend, obstacles)
        if obstacles:
            return self._replay(name, backend, obstacles)
        trace = backend.run(self.net, self.signals, list(self.net.neurons), self.voltages)
        if ignored := unlearned(self.net, trace):
            return _skipped(name, ignored)
        comparison = self._comparison(self.voltages)
        self._add_whole(name, comparison, trace)
        return self._judge(name, backend, comparison, notes=backend.caveats(self.net))

    def _replay(self, name: str, backend: Backend, obstacles: Sequence[str]) -> Result:
        replay = backend.replay(self.net, self.known)
        if replay is None:
            return _skipped(name, obstacles)
        _check_names(self.net, replay.trace)
        comparison = self._comparison(voltages=True)
        comparison.add(replay.trace, replay.slack)
        return self._judge(name, backend, comparison, bounded=True, notes=[f"Not run freely: {obstacles[0]}."])

    def _check_subset(self, name: str, backend: Backend, obstacles: Sequence[str]) -> Result:
        """Check a share of each population's neurons, each driven by the engine's spikes."""
        net = self.net
        rng = np.random.default_rng(self.seed)
        share = backend.max_synapses / net.total_synapses
        comparison = self._comparison(self.voltages or bool(obstacles))
        bounded = False
        for population in progress.track(net.neurons, f"Sampling on {name}"):
            neurons = sampling.choose(net, population, self.known[population], share, rng)
            alone = run_alone(backend, net, population, self.known, neurons, self.voltages)
            if alone is None:
                return _skipped(name, obstacles or [f"it is too big, and '{population}' cannot run alone"])
            _check_names(net, alone.trace)
            comparison.add(alone.trace, alone.slack, neurons)
            bounded = bounded or bool(alone.slack)
        not_learned = [projection for projection in net.plastic.values() if projection.name not in comparison.learned]
        if not_learned:
            return _skipped(name, [f"{projection} learns by STDP" for projection in not_learned])

        n_neurons = sum(neurons.size for neurons in net.neurons.values())
        notes = [
            f"The network is too big for {name}, so it never ran whole. {comparison.neurons:,} neurons were checked, "
            f"of {n_neurons:,}: a sample of each population alone, driven by the engine's spikes."
        ]
        if obstacles:
            notes.append(f"Not run freely: {obstacles[0]}.")
        result = self._judge(name, None, comparison, bounded, notes)
        return replace(result, verdict="sampled" if result.passed else result.verdict, partial=True)

    @cached_property
    def _engine_voltages(self) -> Signals:
        return dict(run(self.net, self.inputs, Engine(), "all", voltages=True).voltages)

    def _comparison(self, voltages: bool) -> Comparison:
        expected_voltages = self._engine_voltages if voltages else {}
        return Comparison(self.net, Trace(self.known, expected_voltages, self.on_engine.weights))

    def _add_whole(self, name: str, comparison: Comparison, given: Trace) -> Trace:
        """Compare a peer's free run, and keep its output. Return its trace with "output" renamed by `_renamed`."""
        output = self.net.output
        trace = given._replace(activity=_renamed(given.activity, output), voltages=_renamed(given.voltages, output))
        _check_names(self.net, trace)
        comparison.add(trace)
        comparison.add(Trace(_duplicate(given.activity, output), _duplicate(given.voltages, output)))
        self.peer_activity = trace.activity
        if output in trace.activity:
            self.outputs[name] = trace.activity[output]
        return trace

    def _judge(
        self,
        name: str,
        peer: Backend | Trace | None,
        comparison: Comparison,
        bounded: bool = False,
        notes: Sequence[str] = (),
    ) -> Result:
        """Turn a comparison into a verdict. `peer` is for diagnosis, and is None if each population ran alone."""
        net = self.net
        left_out = _left_out(comparison)
        result = Result(
            name,
            "bounded" if bounded else "spike-exact",
            _rule(comparison, bounded),
            spikes_compared=comparison.spikes,
            neurons_compared=comparison.neurons,
            voltages_compared=comparison.voltages,
            weights_compared=comparison.weights,
            mismatches=comparison.mismatches,
            tolerance=comparison.tolerance,
            notes=[*notes, *left_out],
            partial=bool(left_out),
        )
        if first := comparison.first:
            diagnosis = diagnose(net, self.known, peer, first, comparison.differing) if self._diagnoses else None
            return replace(result, verdict="mismatch", first_mismatch=first, diagnosis=diagnosis)
        missing = _missing_voltages(comparison) if self.voltages or bounded else []
        if missing:
            reason = f"The check needs voltages, and it gave none for: {', '.join(missing)}."
            return replace(result, verdict="incomplete", rule=reason, partial=True)
        nothing_fired = bool(net.spiking) and not any(self.known[population].any() for population in net.spiking)
        if nothing_fired or not comparison.spikes:
            return replace(result, verdict="silent", rule=_SILENT)
        return result


def _skipped(name: str, obstacles: Sequence[str]) -> Result:
    return Result(name, "skipped", f"It cannot run this network: {obstacles[0]}.", notes=obstacles[1:])


def _rule(comparison: Comparison, bounded: bool) -> str:
    exact = _EXACT_INTEGERS if comparison.net.integer else _EXACT
    rule = _BOUNDED if bounded else exact
    return f"{rule} {tolerance_rule(comparison.tolerance)}" if comparison.tolerance else rule


def _left_out(comparison: Comparison) -> list[str]:
    """Say which populations and learned weights the peer did not give."""
    notes = []
    if populations := [name for name in comparison.net.neurons if name not in comparison.populations]:
        notes.append(f"Not recorded, so not compared: {', '.join(populations)}.")
    if projections := [name for name in comparison.net.plastic if name not in comparison.learned]:
        notes.append(f"These learned weights were not recorded, so not compared: {', '.join(projections)}.")
    return notes


def _missing_voltages(comparison: Comparison) -> list[str]:
    """List the populations whose spikes came without voltages, or all that have voltages if none came."""
    if not comparison.with_voltages:
        return list(comparison.net.with_voltage)
    recorded = [name for name in comparison.net.with_voltage if name in comparison.populations]
    return [name for name in recorded if name not in comparison.with_voltages]


def _renamed(arrays: Signals, output: str) -> Signals:
    """Rename the array "output" after the output population. If an array has that name already, drop "output"."""
    renamed = dict(arrays)
    if "output" in renamed:
        renamed.setdefault(output, renamed.pop("output"))
    return renamed


def _duplicate(arrays: Signals, output: str) -> Signals:
    """Return the array that `_renamed` drops if the output has both names, so that it is compared too."""
    has_both = output != "output" and "output" in arrays and output in arrays
    return {output: arrays["output"]} if has_both else {}


def _check_names(net: Network, trace: Trace) -> None:
    """Refuse an array that stands for nothing in the network, since it would pass without being compared."""
    _check_known(trace.activity, "", net.populations, "the populations are")
    _check_known(trace.voltages, VOLTAGE, net.with_voltage, "the populations with voltages are")
    _check_known(trace.weights, WEIGHTS, net.plastic, "the projections that learn are")


def _check_known(given: Iterable[str], suffix: str, known: Iterable[str], label: str) -> None:
    """Refuse a name in `given` that is not `known`. In a file, it would have had the `suffix`."""
    if unknown := sorted(set(given) - set(known)):
        raise InputError(f"It holds '{unknown[0]}{suffix}', but {label}: {', '.join(known) or 'none'}.")
