"""`spikerig demo`: the whole job on the built-in digits, from training to a conformance report.

It also checks one small example of each other kind of network: a recurrent one that it trains on sequences, a spiking
gate, a decoder, and a *pool*, which is a randomly connected group of neurons that learns by spike-timing-dependent
plasticity (STDP).

To *conform* a network is to compare every spike on spikerig's own simulator, the *engine*, with other backends, the
*peers*. The peers here are Lava and the *oracles*, which are the independent simulators Brian2 and NEST.
"""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spikerig.host.data.datasets import Split, load_data
from spikerig.host.data.sequences import load_sequences
from spikerig.host.data.sweeps import save_sweeps
from spikerig.host.learning import api, cade, evolution, training
from spikerig.host.learning.recipe import Recipe
from spikerig.host.learning.run_folder import locked
from spikerig.host.learning.runs import Run, check_vacant
from spikerig.host.papers.gates import example_graph
from spikerig.host.papers.plasticity import clusters
from spikerig.host.reports.pages import Stage, write_html
from spikerig.host.reports.report_files import ReportFiles
from spikerig.models.architectures.logic import gates
from spikerig.models.architectures.logic.gates import PATTERNS
from spikerig.models.architectures.logic.message_passing import SpikingGraph
from spikerig.models.architectures.pool import PRESETS, pool
from spikerig.models.architectures.sew.config import SewConfig
from spikerig.models.quantization import quantize
from spikerig.sim.backend import Backend, find_backend, run
from spikerig.sim.conformance import conform
from spikerig.sim.conformance.verdicts import Report
from spikerig.support import progress
from spikerig.support.errors import TargetError

_CONTENTS = (
    "report.html",
    "model.snn",
    "float.snn",
    "xor.snn",
    "four_bit_code.snn",
    "pool.snn",
    "sweeps.snn",
    "trained",
    "evolved",
)
_TITLE = "A SEW ResNet (sew-tiny) on the 8x8 digits"
_EPOCHS = 15
_GENERATIONS = 10
_SWEEP_EPOCHS = 30
_N_SWEEPS_CONFORMED = 4
_N_CONFORMED = 20  # test samples of which every spike is compared
_ORACLES = ("brian2", "nest")
_CODE_STEPS = 1000  # time steps for which the decoder of the four-bit code runs
_POOL_FEATURES = 3  # the pool's inputs, one for each column of its data
_POOL_ROW_STRIDE = 30  # the pool learns from every thirtieth row of the paper's data


class Outcome(NamedTuple):
    """What the demo found.

    Attributes:
        report: The conformance of the classifier.
        circuits: The conformance of each small example, by name.
        test_accuracy: The classifier's accuracy on Lava.
        sequence_accuracy: The recurrent network's accuracy on its test split, on the engine.
        missing: For each oracle that is not installed, a sentence that says so.
        page: The HTML report.
    """

    report: Report
    circuits: Mapping[str, Report]
    test_accuracy: float
    sequence_accuracy: float
    missing: Sequence[str]
    page: Path


def run_demo(out: Path, seed: int, overwrite: bool, lava: str | Backend = "lava") -> Outcome:
    """Train, evolve, export, run the test split on Lava, and conform against every oracle that is installed.

    Args:
        out: The folder for the runs, the networks and the report.
        seed: Fixes every random draw.
        overwrite: Whether an earlier demo's files there may be replaced.
        lava: The Lava backend to use.
    """
    with locked(out):
        check_vacant(out, overwrite, _CONTENTS)
        return _run(out, seed, overwrite, find_backend(lava))


def _run(out: Path, seed: int, overwrite: bool, lava: Backend) -> Outcome:
    page = out / "report.html"
    ReportFiles(_TITLE, html=page).mark_failed("This demo did not finish.")
    if reason := lava.missing():
        raise TargetError(reason)
    oracles, missing = _find_oracles()
    peers = [lava, *oracles]

    trained = training.train("digits", out / "trained", SewConfig("sew-tiny"), Recipe(_EPOCHS, seed=seed), overwrite)
    progress.say("Evolving the last checkpoints.")
    settings = cade.Settings(_GENERATIONS)
    evolved = evolution.evolve(trained, out / "evolved", settings, evolution.Plan(seed=seed), overwrite=overwrite).run
    net = evolved.network()
    net.save(out / "model.snn")
    evolved.float_network().save(out / "float.snn")

    progress.say("Running the test split on Lava.")
    test = load_data("digits").test
    stages = _score_stages(trained, evolved, test, lava)

    progress.say("Comparing every spike of every layer.")
    report = conform(net, test.x[:_N_CONFORMED], peers)
    left_out = [f"Left out. {reason}" for reason in missing]
    report = replace(report, notes=[*report.notes, *left_out], omits_checks=bool(missing))

    progress.say("Training a recurrent network to tell which way a tone sweeps.")
    sequence_accuracy, circuits = _check_recurrent(out, peers, seed)

    progress.say("Comparing the spiking gates and the STDP pool.")
    circuits |= _check_logic(out, peers, seed) | _check_pool(out, lava, oracles, seed)
    write_html(report, page, _TITLE, stages=stages, run_info=evolved.info, others=circuits)
    on_lava = stages[-1]
    return Outcome(report, circuits, on_lava.accuracy, sequence_accuracy, missing, page)


def _find_oracles() -> tuple[list[Backend], list[str]]:
    """Return the oracles that are installed, and for each of the others a sentence that says why it is missing."""
    installed = []
    missing = []
    for name in _ORACLES:
        oracle = find_backend(name)
        if reason := oracle.missing():
            missing.append(reason)
        else:
            installed.append(oracle)
    return installed, missing


def _score_stages(trained: Run, evolved: Run, test: Split, lava: Backend) -> list[Stage]:
    """Score the network at each stage from training to Lava. The last stage in the list is the run on Lava."""
    recordings = {
        "Trained, before rounding": run(trained.float_network(), test.x),
        "Trained, on the chip's integer grid": run(trained.network(), test.x),
        "Evolved, on the engine": run(evolved.network(), test.x),
        "Evolved, on Lava's Loihi simulator": run(evolved.network(), test.x, lava),
    }
    stages = []
    for name, recording in recordings.items():
        accuracy = float((recording.predictions == test.y).mean())
        stages.append(Stage(name, accuracy, samples=len(test.y)))
    return stages


def _check_recurrent(out: Path, peers: Sequence[Backend], seed: int) -> tuple[float, dict[str, Report]]:
    """Train, export and conform a small recurrent network. Return its test accuracy too."""
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "sweeps.npz")
        save_sweeps(data, seed=seed)
        shape: dict[str, Any] = {"layers": 1, "width": 64, "decay_groups": 2, "longest_delay": 1}
        trained = api.train(data, Path(scratch, "run"), model="rsnn", epochs=_SWEEP_EPOCHS, seed=seed, **shape)
        net = trained.network()
        samples = load_sequences(str(data)).test.x[:_N_SWEEPS_CONFORMED]
    net.save(out / "sweeps.snn")
    accuracy = trained.info.test_accuracy
    return accuracy, {f"Recurrent network, {accuracy:.1%} right on sweeping tones": conform(net, samples, peers)}


def _check_logic(out: Path, peers: Sequence[Backend], seed: int) -> dict[str, Report]:
    """Export and conform the gates paper's XOR gate, and belief propagation on its four-bit code."""
    xor = gates.gate("xor", steps_per_ms=1)
    xor.save(out / "xor.snn")
    xor_input = gates.spike_trains(PATTERNS[None], steps_per_ms=1)

    code = SpikingGraph(example_graph())
    code.net.save(out / "four_bit_code.snn")
    code_input = code.streams(code.graph.priors[None], _CODE_STEPS, np.random.default_rng(seed))
    return {
        "XOR gate": conform(xor, xor_input, peers),
        "Belief propagation on a four-bit code": conform(code.net, code_input, peers),
    }


def _check_pool(out: Path, lava: Backend, oracles: Sequence[Backend], seed: int) -> dict[str, Report]:
    """Conform a pool's spikes and learned weights: by the chip's rule on Lava, and by the paper's on the oracles."""
    all_rows, _ = clusters(seed)
    rows = all_rows[::_POOL_ROW_STRIDE]
    on_chip = quantize(pool(_POOL_FEATURES, plastic=True, seed=seed))
    on_chip.save(out / "pool.snn")
    reports = {"STDP pool, by the chip's rule": conform(on_chip, rows, lava)}
    if oracles:
        as_in_paper = pool(_POOL_FEATURES, PRESETS["paper"], plastic=True, seed=seed)
        reports["STDP pool, by the paper's rule"] = conform(as_in_paper, rows, oracles)
    return reports
