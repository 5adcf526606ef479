"""Compare one peer after another with the engine, on samples that fit in memory."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spikerig.models.arrays import Array
from spikerig.models.errors import InputError, TargetError
from spikerig.models.network import Network
from spikerig.sim import progress, signals
from spikerig.sim.backend import Backend, Trace, run, unlearned
from spikerig.sim.comparison import Comparison
from spikerig.sim.diagnosis import diagnose, run_alone
from spikerig.sim.engine import Engine
from spikerig.sim.recording import Recording
from spikerig.sim.signals import Inputs
from spikerig.sim.verdicts import Result, Verdict

_EXCERPT_STEPS = 80
_EXACT = "Every spike and graded value equals the engine's."
_BOUNDED = "Driven by the engine's spikes, every voltage is within the bound on rounding of the engine's."
_WEIGHTS = {True: " So does every learned weight.", False: " Learned weights agree to one part in a billion."}


class Check:
    """The engine's run of some samples, and the comparison of one peer after another with it."""

    def __init__(self, net: Network, inputs: Inputs, voltages: bool, seed: int) -> None:
        self.net, self.inputs, self.voltages, self.seed = net, inputs, voltages, seed
        self.signals = signals.encode(net, inputs)
        self.n_steps = signals.extent(self.signals)[1]
        self.reference = run(net, inputs, Engine(), "all", voltages)
        self.known = self.signals | dict(self.reference)
        self.answers: dict[str, list[Array]] = {}
        self.excerpts = {"": self._excerpt(self.known)}

    def compare(self, name: str, peer: Backend | Trace, diagnoses: bool) -> Result:
        """Compare one peer. One that is missing or lost gives a result, so that the others are still compared."""
        began, self.diagnoses = time.perf_counter(), diagnoses
        try:
            result = self._recording(name, peer) if isinstance(peer, Trace) else self._backend(name, peer)
        except TargetError as error:
            result = Result(name, "unavailable", str(error))
        return replace(result, seconds=time.perf_counter() - began)

    def _recording(self, name: str, recorded: Trace) -> Result:
        net, comparison = self.net, self._comparison(self.voltages)
        activity = dict(recorded.activity)
        if "output" in activity:
            activity.setdefault(net.output, activity.pop("output"))
        trace = recorded._replace(activity=activity)
        try:
            comparison.add(trace)
            if net.output != "output" and {"output", net.output} <= recorded.activity.keys():
                comparison.add(Trace({net.output: recorded.activity["output"]}, {}))  # a plain file may hold both
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        self._keep_answers(name, trace)
        return self._judge(name, trace, comparison, bounded=False, notes=[])

    def _backend(self, name: str, backend: Backend) -> Result:
        if reason := backend.missing():
            raise TargetError(reason)
        net, obstacles = self.net, backend.obstacles(self.net)
        share = backend.max_synapses / max(net.total_synapses, 1)
        if share < 1:
            return self._sample(name, backend, share)
        if not obstacles:
            trace, comparison = (
                backend.run(net, self.signals, list(net.neurons), self.voltages),
                self._comparison(),
            )
            if ignored := unlearned(net, trace):
                return Result(name, "skipped", f"It cannot run this network: {ignored[0]}.")
            comparison.add(trace)
            self._keep_answers(name, trace)
            notes = ["The engine is the reference, so this shows only that it repeats."] * isinstance(backend, Engine)
            return self._judge(name, backend, comparison, bounded=False, notes=notes)
        if (replay := backend.replay(net, self.known)) is None:
            return Result(name, "skipped", f"It cannot run this network: {obstacles[0]}.", notes=obstacles[1:])
        comparison = self._comparison(voltages=True)
        comparison.add(*replay)
        return self._judge(name, backend, comparison, bounded=True, notes=[f"Not run freely: {obstacles[0]}."])

    def _sample(self, name: str, backend: Backend, share: float) -> Result:
        """Check a share of each population's neurons, each driven by the engine's spikes."""
        rng, bounded = np.random.default_rng(self.seed), False
        comparison = self._comparison(voltages=bool(backend.obstacles(self.net)))
        for key, population in progress.track(self.net.neurons.items(), f"Sampling on {name}"):
            neurons = np.sort(rng.choice(population.size, math.ceil(population.size * share), replace=False))
            if (alone := run_alone(backend, self.net, key, self.known, neurons, self.voltages)) is None:
                return Result(name, "skipped", f"It cannot run this network: {backend.obstacles(self.net)[0]}.")
            comparison.add(*alone, neurons)
            bounded |= bool(alone.slack)
        note = (
            f"The network is too big for {name}, so {comparison.neurons:,} neurons were checked: "
            f"{share:.1%} of each population, driven by the engine's spikes."
        )
        return self._judge(name, None, comparison, bounded, [note])

    def _comparison(self, voltages: bool = False) -> Comparison:
        if voltages and not self.reference.voltages:
            self.reference = run(self.net, self.inputs, Engine(), "all", voltages=True)
        levels = dict(self.reference.voltages) if voltages or self.voltages else {}
        return Comparison(self.net, Trace(self.known, levels, self.reference.weights))

    def _excerpt(self, activity: signals.Signals) -> signals.Signals:
        n_samples = math.ceil(_EXCERPT_STEPS / self.n_steps)
        return {name: activity[name][:n_samples].copy() for name in self.net.lifs if name in activity}

    def _keep_answers(self, name: str, trace: Trace) -> None:
        self.excerpts[name] = self._excerpt(trace.activity)
        if self.net.output in trace.activity:
            self.answers[name] = [Recording(trace.activity, self.net.output).predictions]

    def _judge(
        self,
        name: str,
        peer: Backend | Trace | None,
        comparison: Comparison,
        bounded: bool,
        notes: Sequence[str],
    ) -> Result:
        net, first = self.net, comparison.first
        if left_out := [key for key in net.neurons if key not in comparison.populations]:
            notes = [*notes, f"Not recorded, so not compared: {', '.join(left_out)}."]
        if net.plastic and not comparison.weights:
            notes = [*notes, "The learned weights were not recorded, so not compared."]
        counts = comparison.spikes, comparison.neurons, comparison.mismatches
        rule = (_BOUNDED if bounded else _EXACT) + _WEIGHTS[net.integer] * bool(comparison.weights)
        if first:
            diagnosis = diagnose(net, self.known, peer, first, comparison.differing) if self.diagnoses else None
            return Result(name, "mismatch", rule, *counts, first, diagnosis, notes, 0, comparison.weights)
        if not comparison.spikes or (net.lifs and not any(self.known[key].any() for key in net.lifs)):
            reason = "No spike was there to compare, which proves nothing: use an input that makes the network fire."
            return Result(name, "silent", reason, *counts, notes=notes)
        verdict: Verdict = "bounded" if bounded else "spike-exact"
        return Result(name, verdict, rule, *counts, notes=notes, weights_compared=comparison.weights)
