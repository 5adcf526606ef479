"""The whole job on the built-in digits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from spikerig.host import cade, evolution, training
from spikerig.host.data import load_data
from spikerig.host.report import Stage, write_html
from spikerig.host.runs import check_vacant
from spikerig.models.errors import TargetError
from spikerig.models.sew_config import SewConfig
from spikerig.sim import progress
from spikerig.sim.backend import find_backend, run
from spikerig.sim.conformance import conform
from spikerig.sim.verdicts import Report

_CONTENTS = ("report.html", "model.snn", "float.snn", "trained", "evolved")
_EPOCHS, _GENERATIONS, _CONFORMED = 15, 10, 20


class Outcome(NamedTuple):
    """The verdict, the accuracy on Lava, why any oracle was left out, and where the report is."""

    report: Report
    test_accuracy: float
    missing: Sequence[str]
    page: Path


def run_demo(out: Path, seed: int, overwrite: bool) -> Outcome:
    """Train, evolve, export, run the test split on Lava, and conform against every oracle that is here."""
    check_vacant(out, overwrite, _CONTENTS)
    lava, oracles = find_backend("lava"), [find_backend(name) for name in ("brian2", "nest")]
    if reason := lava.missing():
        raise TargetError(reason)
    missing = [reason for oracle in oracles if (reason := oracle.missing())]

    recipe = training.Recipe(_EPOCHS, seed=seed)
    trained = training.train("digits", out / "trained", SewConfig("sew-tiny"), recipe, overwrite)
    progress.say("Evolving the last checkpoints.")
    evolved = evolution.evolve(
        trained, out / "evolved", cade.Schedule(_GENERATIONS), seed=seed, overwrite=overwrite
    ).run
    net = evolved.network()
    net.save(out / "model.snn")
    evolved.float_network().save(out / "float.snn")

    progress.say("Running the test split on Lava.")
    x, y = load_data("digits").test
    runs = {
        "Trained, before rounding": run(trained.float_network(), x),
        "Trained, on the chip's integer grid": run(trained.network(), x),
        "Evolved, on the engine": run(net, x),
        "Evolved, on Lava's Loihi simulator": run(net, x, lava),
    }
    stages = [Stage(name, float((recording.predictions == y).mean()), len(y)) for name, recording in runs.items()]

    progress.say("Comparing every spike of every layer.")
    report = conform(net, x[:_CONFORMED], [lava, *(oracle for oracle in oracles if not oracle.missing())])
    report = replace(report, notes=[*report.notes, *(f"Left out. {reason}" for reason in missing)])
    title = "A SEW ResNet (sew-tiny) on the 8x8 digits"
    write_html(report, out / "report.html", title, stages=stages, record=evolved.record)
    return Outcome(report, stages[-1].accuracy, missing, out / "report.html")
