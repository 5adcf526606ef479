"""Add up a conformance check that runs in pieces, since all of a long input's activity would not fit in memory.

A *piece* is some whole samples. A *peer* is a backend or a recording that is compared with the engine.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.sim.backend import Backend, Trace, run
from spikerig.sim.conformance.agreement import AgreementCounter, scores_by_answer
from spikerig.sim.conformance.check import Check
from spikerig.sim.conformance.excerpts import ENGINE, Excerpt
from spikerig.sim.conformance.losses import QuantizationLosses
from spikerig.sim.conformance.verdicts import Loss, Result, Score
from spikerig.sim.engine import Engine
from spikerig.sim.streaming import Job
from spikerig.support.arrays import Array

NO_LABEL = -1  # of a step, by the readout rule "each"
_DROPPED_OUT = ("skipped", "unavailable")
# Of two pieces' verdicts, the one that comes later here stands for both.
_BY_SEVERITY = ("silent", "spike-exact", "bounded", "sampled", "incomplete", *_DROPPED_OUT, "mismatch")


@dataclass
class Entry:
    """One peer in a check, and what it has shown so far.

    Attributes:
        name: What the report calls it.
        peer: A backend to run, or a recording of all the samples.
        result: Its result over the pieces so far. Before the first, it holds only notes.
        predictions: The classes that it answered, with an array for each piece.
    """

    name: str
    peer: Backend | Trace
    result: Result
    predictions: list[Array] = field(default_factory=list)


class Tally:
    """What the pieces of a check have shown so far.

    Args:
        job: The network and all of its input.
        entries: The peers to compare with the engine.
        original: The float network that `job.net` was quantised from, if it is known.
        agreement: What counts how often the two answer alike. It is needed with `original`.
        voltages: Whether to compare voltages too.
        seed: Fixes which neurons are sampled, where the network is too big for a peer.
    """

    def __init__(
        self,
        job: Job,
        entries: Sequence[Entry],
        original: Network | None,
        agreement: AgreementCounter | None,
        voltages: bool,
        seed: int,
    ) -> None:
        self.job = job
        self.entries = entries
        self.voltages = voltages
        self.seed = seed
        self.active: set[str] = set()  # the populations that have emitted anything
        self.excerpts: dict[str, Excerpt] = {}
        self._losses = None if original is None else QuantizationLosses(original, job.net)
        self._agreement = agreement
        self._original_predictions: list[Array] = []
        self._engine_predictions: list[Array] = []

    def add(self, samples: slice, lengths: Array) -> None:
        """Run some samples on the engine, and on every peer that has not dropped out.

        Spikes are compared at all steps, but each sample's answer is read from the first `lengths` of them.
        """
        net = self.job.net

        def answers(output: Array) -> Array:
            return np.asarray(scores_by_answer(output, net.readout, lengths).argmax(axis=1))

        inputs = {name: x[samples] for name, x in self.job.inputs.items()}
        check = Check(net, inputs, self.voltages, self.seed)
        self.active |= {name for name in net.neurons if check.known[name].any()}
        self._engine_predictions.append(answers(check.on_engine.output))
        if self._losses and self._agreement:
            before = run(self._losses.original, inputs, Engine(), record="all")
            self._losses.add(dict(before), check.known)
            self._original_predictions.append(answers(before.output))
            self._agreement.add(before.output, check.on_engine.output, lengths)

        is_first_piece = samples.start == 0
        if net.spiking and is_first_piece:
            self.excerpts[ENGINE] = check.excerpt()
        for entry in self.entries:
            if entry.result.verdict in _DROPPED_OUT:
                continue
            peer = entry.peer if isinstance(entry.peer, Backend) else entry.peer.of(samples)
            agreed_so_far = entry.result.first_mismatch is None
            result = check.compare(entry.name, peer, diagnoses=agreed_so_far)
            is_first_mismatch = agreed_so_far and result.first_mismatch is not None
            if net.spiking and (is_first_mismatch or (is_first_piece and check.peer_activity)):
                self.excerpts[entry.name] = check.excerpt(result.first_mismatch).shifted(samples.start)
            entry.result = _joined(entry.result, result, samples.start)
            if entry.name in check.outputs:
                entry.predictions.append(answers(check.outputs.pop(entry.name)))

    def scores(self, labels: Array) -> list[Score]:
        """Score each stage that has answered for every sample: the float network, the engine, and then the peers.

        `labels` has one class for each answer, in the order of `scores_by_answer`.
        """
        stages = [
            ("float", self._original_predictions),
            ("quantised" if self.job.net.integer else "float", self._engine_predictions),
            *((entry.name, entry.predictions) for entry in self.entries),
        ]
        first_predictions = np.concatenate(self._original_predictions or self._engine_predictions)
        scores = []
        for name, pieces in stages:
            if sum(len(piece) for piece in pieces) == len(labels):
                predictions = np.concatenate(pieces)
                accuracy = float((predictions == labels)[labels != NO_LABEL].mean())
                agreement = float((predictions == first_predictions).mean())
                scores.append(Score(name, accuracy, agreement))
        return scores

    def losses(self) -> list[Loss]:
        """Say what quantising changed, if the float network is known."""
        return self._losses.shares() if self._losses else []


def _joined(earlier: Result, later: Result, first_sample: int) -> Result:
    """Add the result of the piece that begins at `first_sample` to that of the samples before it."""
    if mismatch := later.first_mismatch:
        later = replace(later, first_mismatch=replace(mismatch, sample=first_sample + mismatch.sample))
    notes = [*earlier.notes, *later.notes]
    is_first_piece = first_sample == 0
    dropped_out = later.verdict in _DROPPED_OUT and not is_first_piece
    if dropped_out:
        notes.append(f"Samples from {first_sample:,} on were not compared.")
    worst = later if is_first_piece else max(earlier, later, key=lambda result: _BY_SEVERITY.index(result.verdict))
    return replace(
        worst,
        notes=list(dict.fromkeys(notes)),
        spikes_compared=earlier.spikes_compared + later.spikes_compared,
        voltages_compared=earlier.voltages_compared + later.voltages_compared,
        weights_compared=earlier.weights_compared + later.weights_compared,
        mismatches=earlier.mismatches + later.mismatches,
        seconds=round(earlier.seconds + later.seconds, 3),
        tolerance=max(earlier.tolerance, later.tolerance),
        partial=earlier.partial or later.partial or dropped_out,
    )
