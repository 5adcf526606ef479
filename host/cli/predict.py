"""`spikerig predict`: give a label and scores for each of a user's files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from spikerig.host.cli.backends import resolve_target
from spikerig.host.cli.networks import read_network
from spikerig.host.cli.options import Dt, InputRange, Json, LavaPython, Net, Readout, Reset, Source, Target
from spikerig.host.cli.output import Output, command

if TYPE_CHECKING:
    from spikerig.host.data.prediction import Predictions
    from spikerig.models.ir.network import Network
    from spikerig.support.arrays import Array

# In the text. --json has every score.
_BEST_SHOWN = 3
_VALUES_SHOWN = 8


def predict(
    net: Net,
    files: Annotated[list[Path], Argument(help="Pictures, sounds, event recordings or arrays, or folders of them.")],
    target: Target = "engine",
    readout: Readout = None,
    step_ms: Annotated[
        float | None, Option(help="For a network without an encoder, count events in steps of this many milliseconds.")
    ] = None,
    dt: Dt = None,
    source: Source = None,
    reset: Reset = None,
    input_range: InputRange = None,
    lava_python: LavaPython = None,
    as_json: Json = False,
) -> None:
    """Give a label and scores for each picture, sound or recording."""
    with command(as_json) as output:
        from spikerig.host.data import prediction
        from spikerig.models.ir.readout import READOUTS
        from spikerig.sim.backend import find_backend

        backend = find_backend(resolve_target(target, lava_python))
        network = read_network(net, dt, input_range, reset=reset, source=source, readout=readout)
        if step_ms is not None:
            network = prediction.with_event_bins(network, step_ms)
        found = prediction.predict(network, files, backend)

        output.data = {
            "target": backend.name,
            "readout": network.readout,
            "axes": found.axes,
            "classes": list(network.classes),
            "files": found.files,
            "labels": found.labels,
            "scores": [scores.tolist() for scores in found.scores],
        }
        if not as_json:  # a table of thousands of files takes a while to make
            _show_answers(output, found, network)
        output.say(f"Read as {found.axes}, run on {backend.name}, and scored by {READOUTS[network.readout]}.")


def _show_answers(output: Output, found: Predictions, net: Network) -> None:
    columns: dict[str, Sequence[object]] = {"File": found.files}
    if net.readout == "each":
        columns[">Steps"] = [len(scores) for scores in found.scores]
        if found.labels is None:
            columns["Values at the last step"] = [_values(scores[-1]) for scores in found.scores]
        else:
            columns["Commonest labels"] = [_commonest(labels) for labels in found.labels]
    elif found.labels is None:
        columns["Values"] = [_values(scores) for scores in found.scores]
    else:
        columns["Label"] = found.labels
        columns["Best scores"] = [_best(scores, net.classes) for scores in found.scores]
    output.table(list(columns), zip(*columns.values(), strict=True))
    if net.readout == "each":
        output.say("--json gives the answer at every step.")


def _best(scores: Array, classes: Sequence[str]) -> str:
    best = (-scores).argsort(kind="stable")[:_BEST_SHOWN]
    return ", ".join(f"{classes[number] if classes else number}: {scores[number]:.4g}" for number in best)


def _commonest(labels: list[object]) -> str:
    counts = Counter(labels).most_common(_BEST_SHOWN)
    return ", ".join(f"{label}: {count / len(labels):.0%}" for label, count in counts)


def _values(scores: Array) -> str:
    shown = ", ".join(f"{value:.4g}" for value in scores[:_VALUES_SHOWN])
    return shown if len(scores) <= _VALUES_SHOWN else f"{shown}, ..."
