"""Run a network on the engine and on other backends, and say whether every spike is the same."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from spikerig.models.arrays import Array
from spikerig.models.errors import InputError, TargetError
from spikerig.models.network import Network
from spikerig.sim import progress, signals
from spikerig.sim.backend import Backend, Trace, find_backend, installed_backends, run, unlearned
from spikerig.sim.comparison import Comparison
from spikerig.sim.diagnosis import diagnose, quantization_losses, run_alone
from spikerig.sim.engine import Engine
from spikerig.sim.recording import Recording
from spikerig.sim.signals import Inputs
from spikerig.sim.verdicts import Report, Result, Score, Verdict

# A backend or its name, or a recording or its file.
Peer: TypeAlias = str | os.PathLike[str] | Backend | Recording

_RANDOM_SAMPLES = 4
_EXCERPT_STEPS = 80
_EXACT = "Every spike and graded value equals the engine's."
_BOUNDED = "Driven by the engine's spikes, every voltage is within the bound on rounding of the engine's."
_WEIGHTS = {True: " So does every learned weight.", False: " Learned weights agree to one part in a billion."}


def conform(
    net: Network,
    inputs: Inputs | None = None,
    against: Peer | Iterable[Peer] = ("lava", "brian2", "nest"),
    *,
    labels: ArrayLike | None = None,
    original: Network | None = None,
    voltages: bool = False,
    seed: int = 0,
) -> Report:
    """Compare every population of `net` on the engine with each peer in `against`.

    Without `inputs`, it draws some from the ports' ranges. With `labels`, the report scores each stage. With
    `original`, the float network that `net` was quantised from, it shows where quantising changed the
    activity. `voltages` compares those too, wherever a peer gives them.
    """
    peers = [
        _open(peer) for peer in ([against] if isinstance(against, str | os.PathLike | Backend | Recording) else against)
    ]
    if not peers:
        raise InputError("There is nothing to compare with: name a backend or a recording.")
    notes = []
    if inputs is None:
        inputs = signals.random_inputs(net, _RANDOM_SAMPLES, seed)
        notes.append(f"The input is random, drawn from the declared range with seed {seed}.")
    check = _Check(net, inputs, voltages, seed)
    truth = None if labels is None else _as_labels(labels, check.n_samples, net)
    results = [check.compare(name, peer) for name, peer in peers]
    if silent := [name for name in net.neurons if not check.known[name].any()]:
        notes.append(f"Silent on this input, so hardly tested: {', '.join(silent)}.")
    stages, losses = (
        [("quantised" if net.integer else "float", check.reference.predictions), *check.answers],
        [],
    )
    if original is not None:
        before = run(original, inputs, Engine(), record="all")
        losses = quantization_losses(original, dict(before), net, check.known)
        stages.insert(0, ("float", before.predictions))
    scores = [
        Score(stage, float((answers == truth).mean()), float((answers == stages[0][1]).mean()))
        for stage, answers in (stages if truth is not None else ())
    ]
    n_neurons = sum(population.size for population in net.neurons.values())
    return Report(results, check.n_samples, check.n_steps, n_neurons, notes, scores, losses, check.excerpts)


def _open(peer: Peer) -> tuple[str, Backend | Recording]:
    if isinstance(peer, Recording):
        return peer.backend or "recording", peer
    if isinstance(peer, Backend):
        return peer.name, peer
    name = os.fspath(peer)
    is_backend = isinstance(peer, str) and name.partition(":")[0] in installed_backends()
    if not is_backend and (Path(name).suffix or Path(name).is_file()):
        return name, Recording.load(name)
    return name, find_backend(name)


def _as_labels(labels: ArrayLike, n_samples: int, net: Network) -> Array:
    labels, n_classes = np.asarray(labels), net[net.output].size
    if labels.shape != (n_samples,) or not np.isin(labels, np.arange(n_classes)).all():
        raise InputError(f"The labels must be {n_samples} class numbers, each from 0 to {n_classes - 1}.")
    return labels


class _Check:
    """The engine's run, and the comparison of one peer after another with it."""

    def __init__(self, net: Network, inputs: Inputs, voltages: bool, seed: int) -> None:
        self.net, self.inputs, self.voltages, self.seed = net, inputs, voltages, seed
        self.signals = signals.encode(net, inputs)
        self.n_samples, self.n_steps = signals.extent(self.signals)
        self.reference = run(net, inputs, Engine(), "all", voltages)
        self.known = self.signals | dict(self.reference)
        self.answers: list[tuple[str, Array]] = []
        self.excerpts = {"": self._excerpt(self.known)}

    def compare(self, name: str, peer: Backend | Recording) -> Result:
        """Compare one peer. One that is missing or lost gives a result, so that the others are still compared."""
        began = time.perf_counter()
        try:
            result = self._recording(name, peer) if isinstance(peer, Recording) else self._backend(name, peer)
        except TargetError as error:
            result = Result(name, "unavailable", str(error))
        return replace(result, seconds=round(time.perf_counter() - began, 3))

    def _recording(self, name: str, recording: Recording) -> Result:
        notes, net = [], self.net
        if recording.hashes:
            network, inputs = recording.hashes
            is_same_input = inputs == signals.digest(self.signals)
            if network == net.digest and not is_same_input:
                raise InputError(f"{name} was recorded on another input: give the same input, and the same limit.")
            if network != net.digest:
                also = "" if is_same_input else ", and on another input or another encoding of it"
                notes.append(f"By its hashes, it was recorded from another network{also}.")
        activity = {net.output if key == "output" else key: x for key, x in recording.items() if key not in net.inputs}
        if strangers := sorted(activity.keys() - net.neurons.keys()):
            raise InputError(f"{name} holds '{strangers[0]}', but the populations are: {', '.join(net.neurons)}.")
        trace, comparison = (
            Trace(activity, dict(recording.voltages), recording.weights),
            self._comparison(self.voltages),
        )
        try:
            comparison.add(trace)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        if net.output != "output" and {"output", net.output} <= recording.activity.keys():
            comparison.add(Trace({net.output: recording.activity["output"]}, {}))  # a plain file may hold both
        self._keep_answers(name, trace)
        return self._judge(name, trace, comparison, bounded=False, notes=notes)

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
            self.answers.append((name, Recording(trace.activity, self.net.output).predictions))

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
            diagnosis = diagnose(net, self.known, peer, first, comparison.differing)
            return Result(name, "mismatch", rule, *counts, first, diagnosis, notes, 0, comparison.weights)
        if not comparison.spikes or (net.lifs and not any(self.known[key].any() for key in net.lifs)):
            reason = "No spike was there to compare, which proves nothing: use an input that makes the network fire."
            return Result(name, "silent", reason, *counts, notes=notes)
        verdict: Verdict = "bounded" if bounded else "spike-exact"
        return Result(name, verdict, rule, *counts, notes=notes, weights_compared=comparison.weights)
