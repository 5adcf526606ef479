"""`spikerig deploy`: run a network on a target, and give its predictions and, if asked, a recording.

A *target* is the simulator or the device that runs the network.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from spikerig.host.cli.backends import resolve_target
from spikerig.host.cli.destinations import check_output, destination
from spikerig.host.cli.networks import read_network
from spikerig.host.cli.options import (
    Data,
    Dt,
    InputFile,
    InputRange,
    Json,
    LavaPython,
    Limit,
    Net,
    Readout,
    Reset,
    Source,
)
from spikerig.host.cli.output import command
from spikerig.host.cli.samples import read_samples
from spikerig.support import file_kinds
from spikerig.support.errors import InputError
from spikerig.support.text import counted

_CLASSES_SHOWN = 20  # in the text; --json has every prediction


def deploy(
    net: Net,
    target: Annotated[
        str, Option(help="Where to run: engine, reference, cuda, lava, loihi, serial:PORT, brian2, nest or a plug-in.")
    ],
    input_file: InputFile = None,
    data: Data = None,
    limit: Limit = None,
    record: Annotated[
        str | None, Option(help="Populations to record besides the output, between commas, or 'all'.")
    ] = None,
    voltages: Annotated[bool, Option("--voltages", help="Keep the recorded populations' voltages too.")] = False,
    out: Annotated[Path | None, destination("An .npz file for the recording.")] = None,
    dt: Dt = None,
    source: Source = None,
    reset: Reset = None,
    readout: Readout = None,
    input_range: InputRange = None,
    lava_python: LavaPython = None,
    as_json: Json = False,
) -> None:
    """Run a network on a target."""
    with command(as_json) as output:
        from spikerig.sim.backend import find_backend
        from spikerig.sim.streaming import Job

        backend = find_backend(resolve_target(target, lava_python))
        network = read_network(net, dt, input_range, reset=reset, source=source, readout=readout)
        samples = read_samples(network, input_file, data, limit, source=net)
        if samples.inputs is None:
            raise InputError("There is nothing to run on: give --input or --data.")
        check_output(out, file_kinds.RECORDING, [net, input_file, data])

        job = Job(network, samples.inputs, backend, _parse_record(record), voltages)
        totals = job.totals(out)  # this runs the job, and writes the recording
        predictions = totals.argmax(axis=1).tolist()

        output.data = {
            "target": backend.name,
            "samples": job.n_samples,
            "steps": job.n_steps,
            "predictions": predictions,
        }
        output.say(f"Ran {counted(job.n_samples, 'sample')} of {job.n_steps:,} steps on {backend.name}.")
        samples.show(output)
        if samples.labels is not None:
            accuracy = float((samples.labels == predictions).mean())
            output.data["accuracy"] = accuracy
            output.say(f"Accuracy: {accuracy:.2%}")
        elif network.classes:
            output.say(f"Classes: {_list_classes(predictions, network.classes)}")
        if out:
            output.data["out"] = out
            output.say(f"Wrote {', '.join(job.names)} to {out}.")


def _parse_record(record: str | None) -> str | list[str]:
    if not record:
        return []
    if record == "all":
        return "all"
    return [name.strip() for name in record.split(",")]


def _list_classes(predictions: list[int], classes: Sequence[str]) -> str:
    names = [classes[prediction] for prediction in predictions[:_CLASSES_SHOWN]]
    if len(predictions) > _CLASSES_SHOWN:
        names.append("...")
    return ", ".join(names)
