"""Rerunning a log. The recorded spikes are read back, and everything that was computed from them is computed again.

A log is of an experiment, of a closed loop, or of a lab's own protocol.
A loop runs its network for one step in each *tick*.
"""

from __future__ import annotations

import base64
import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from spikerig.host.mea.loop import step
from spikerig.models.ir.network import Network
from spikerig.sim.backend import Backend, connect
from spikerig.support.errors import InputError
from spikerig.targets.mea.log import Record, read_log, reading

if TYPE_CHECKING:
    from spikerig.host.mea.protocols.functions import LoopFunction


def replay(
    path: str | os.PathLike[str], target: str | Backend = "engine", function: LoopFunction | None = None
) -> dict[str, Any]:
    """Rerun the log at `path`: a closed loop's network on `target`, or an experiment's analysis. Nothing is stimulated.

    A protocol's trains are checked against its rig's limits. If `function` is given, it gets the ticks of each of the
    protocol's loops in turn, and must return what the log has. It should be in the state in which the run began.

    In the summary that it returns, "matches" says whether the result is the logged one, and is None if the log holds
    nothing to compare with. "complete" is false if the logged run was cut short, and None if the log cannot tell.
    """
    with reading(path):
        header, records = read_log(path)
        if "protocol" in header:
            from spikerig.host.mea.protocols.audit import audit  # that package imports this module

            return audit(header, records, function)
        if function:
            raise InputError("This log has no loop that ran a function.")
        if "loop" in header:
            return _replay_loop(header, records, target)
        return _replay_experiment(header, records)


class _Tick(NamedTuple):
    """The inputs and the output neurons that spiked in one tick."""

    inputs: list[int]
    outputs: list[int]


class _LoggedTicks:
    """Yields every tick of a loop. The log leaves out the ticks without spikes, so those are filled in.

    The attributes are final only once the iteration has ended.
    """

    def __init__(self, records: Iterator[Record]) -> None:
        self._records = records
        self.n_ticks = 0
        self.n_missed = 0
        self.is_complete = False

    def __iter__(self) -> Iterator[_Tick]:
        for record in self._records:
            match record["kind"]:
                case "tick":
                    if record["tick"] < self.n_ticks:
                        raise ValueError("its ticks are out of order")
                    yield from self._silent_until(record["tick"])
                    self.n_ticks += 1
                    yield _Tick(record["input"], record["output"])
                case "missed":
                    self.n_missed += 1
                case "end":
                    self.is_complete = True
                    yield from self._silent_until(record["ticks"])

    def _silent_until(self, tick: int) -> Iterator[_Tick]:
        for _ in range(self.n_ticks, tick):
            self.n_ticks += 1
            yield _Tick([], [])


def _replay_loop(header: Record, records: Iterator[Record], target: str | Backend) -> dict[str, Any]:
    net = Network.from_bytes(base64.b64decode(header["loop"]["network"]), "The log's network")
    ticks = _LoggedTicks(records)
    n_compared = 0
    n_mismatches = 0
    first_mismatch = None
    with connect(net, target) as link:
        for i, tick in enumerate(ticks):
            fired = set(step(link, tick.inputs))
            logged = set(tick.outputs)
            differing = fired ^ logged
            n_compared += len(fired | logged)
            n_mismatches += len(differing)
            if differing and first_mismatch is None:
                neuron = min(differing)
                first_mismatch = {"tick": i, "neuron": neuron, "logged": neuron in logged}
    return {
        "matches": n_mismatches == 0 if n_compared else None,
        "complete": ticks.is_complete,
        "ticks": ticks.n_ticks,
        "missed": ticks.n_missed,
        "spikes_compared": n_compared,
        "mismatches": n_mismatches,
        "first_mismatch": first_mismatch,
    }


def _replay_experiment(header: Record, records: Iterator[Record]) -> dict[str, Any]:
    # These load scikit-learn, which a loop's replay does not need.
    from spikerig.host.mea.experiments import perform
    from spikerig.host.mea.tasks import Experiment
    from spikerig.host.mea.trials import LoggedSubject

    experiment = Experiment(**header["experiment"])
    subject = LoggedSubject(header, records)
    summary = perform(experiment, subject, header.get("drops_contradictions", False)).summary()
    end = next((record for record in records if record["kind"] == "end"), None)
    if end is None:
        return {"matches": None, "complete": False} | summary
    # An earlier version's summary has fewer keys, so compare those that the log has.
    logged = {key: value for key, value in end.items() if key != "kind"}
    recomputed = {key: summary.get(key) for key in logged}
    matches = bool(logged) and json.dumps(logged) == json.dumps(recomputed)  # as JSON, where NaN equals NaN
    return {"matches": matches, "complete": True} | summary
