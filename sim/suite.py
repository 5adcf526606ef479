"""Qualify a backend on a suite of tiny networks, each of which tests one rule of `docs/semantics.md`.

The cases are in `conformance/cases.py`. Their answers are written down, so the suite checks the engine too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from spikerig.models.ir.network import Network
from spikerig.sim.backend import Backend, Trace, find_backend, run
from spikerig.sim.conformance import conform
from spikerig.sim.conformance.case_parts import Case
from spikerig.sim.conformance.cases import cases
from spikerig.sim.conformance.check import is_the_engine
from spikerig.sim.conformance.comparison import Comparison
from spikerig.sim.conformance.evidence import engine_version, version_of
from spikerig.sim.conformance.verdicts import Report, Result
from spikerig.sim.reference import Reference
from spikerig.support import progress
from spikerig.support.errors import TargetError

__all__ = ["Case", "cases", "feature_table", "qualify"]


def qualify(target: str | Backend, voltages: bool = False) -> Report:
    """Run every case on `target`, a backend or its name. With `voltages`, compare those too.

    The engine must first give each written answer. Every population of the target must then equal the engine's.
    If the target is the engine, that second comparison is with the reference simulator.
    A case that the target declines is left out and listed. One that it gets wrong fails.
    """
    backend = find_backend(target)
    if reason := backend.missing():
        raise TargetError(reason)
    peer = Reference() if is_the_engine(backend) else backend
    results = []
    declined = []
    for case in progress.track(list(cases()), f"Qualifying {backend.name}"):
        result = _engine_against_answer(case)
        if result.passed:
            (result,) = conform(case.net, case.inputs, peer, voltages=voltages).results
            result = replace(result, backend=backend.name)
        if result.verdict == "skipped":
            declined.append(f"Declined: {case.rule}. {result.rule}")
        else:
            results.append(replace(result, backend=f"{result.backend}: {case.rule}"))
    versions = engine_version() | {peer.name: version_of(peer)}
    return Report(
        results, samples=0, steps=0, neurons=0, notes=declined, omits_checks=bool(declined), versions=versions
    )


def feature_table(backends: Sequence[Backend]) -> str:
    """Tabulate, in Markdown, which of the suite's cases each backend says that it can run."""
    header = ["Rule", *(f"`{backend.name}`" for backend in backends)]
    rows = [header, ["---"] * len(header)]
    for case in cases():
        rows.append([case.rule, *(_support(backend, case.net) for backend in backends)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _support(backend: Backend, net: Network) -> str:
    if not backend.all_obstacles(net):
        return "exact"
    return "bounded" if backend.can_replay and not backend.undeclared_kinds(net) else "no"


def _engine_against_answer(case: Case) -> Result:
    """Compare the engine's output with the answer that is written down."""
    comparison = Comparison(case.net, Trace({case.net.output: case.output}, {}))
    comparison.add(Trace({case.net.output: run(case.net, case.inputs).output}, {}))
    return Result(
        "engine",
        "mismatch" if comparison.first else "spike-exact",
        "The engine gives the answer that the rule calls for.",
        spikes_compared=comparison.spikes,
        neurons_compared=comparison.neurons,
        mismatches=comparison.mismatches,
        first_mismatch=comparison.first,
    )
