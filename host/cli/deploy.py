"""`spikerig deploy`: run a network on a target, and give its predictions and, if asked, a recording.

A *target* is the simulator or the device that runs the network.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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
from spikerig.host.cli.output import Output, command
from spikerig.host.cli.samples import Group, Samples, TestGroup, read_samples
from spikerig.support import file_kinds
from spikerig.support.errors import InputError
from spikerig.support.text import counted

if TYPE_CHECKING:
    from spikerig.host.data.answers import Scores
    from spikerig.models.ir.network import Network
    from spikerig.sim.backend import StepCost

_MICROSECONDS = 1e6  # in a second
_CLASSES_SHOWN = 20  # in the text; --json has every prediction


def deploy(
    net: Net,
    target: Annotated[
        str,
        Option(help="Where: engine, reference, cuda, lava, loihi, c, qemu, serial:PORT, brian2, nest or a plug-in."),
    ] = "engine",
    input_file: InputFile = None,
    data: Data = None,
    limit: Limit = None,
    group: Group = None,
    test_group: TestGroup = None,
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
        from spikerig.host.data import answers
        from spikerig.host.data.groups import Grouping
        from spikerig.sim.backend import find_backend, recorded_names
        from spikerig.sim.streaming import Job

        backend = find_backend(resolve_target(target, lava_python))
        network = read_network(net, dt, input_range, reset=reset, source=source, readout=readout)
        samples = read_samples(network, input_file, data, limit, net, Grouping.from_options(group, test_group))
        check_output(out, file_kinds.RECORDING, [net, input_file, data])
        if samples.split is not None and samples.is_scored:
            answers.check_readout(network, samples.split.y)

        names = recorded_names(network, _parse_record(record))
        if samples.split is not None and samples.lengths is not None and not out:
            # With no recording to write, clips need not all be padded to the longest.
            scores = answers.run_split(network, samples.split, backend)
            n_steps = int(samples.lengths.max())
        elif samples.inputs is not None:
            job = Job(network, samples.inputs, backend, names, voltages)
            scores = answers.run_job(job, samples.lengths, out)
            n_steps = job.n_steps
        else:
            raise InputError("There is nothing to run on: give --input or --data.")

        output.data = {"target": backend.name, "samples": len(scores), "steps": n_steps, "readout": network.readout}
        up_to = "" if samples.lengths is None else "up to "
        output.say(f"Ran {counted(len(scores), 'sample')} of {up_to}{n_steps:,} steps on {backend.name}.")
        samples.show(output)
        _show_answers(output, network, samples, scores)
        if backend.step_cost:
            _show_step_cost(output, backend.step_cost)
        if out:
            output.data["out"] = out
            output.say(f"Wrote {', '.join(names)} to {out}.")
            if samples.lengths is not None:
                output.data["lengths"] = samples.lengths.tolist()
                output.say("Its samples are padded to the longest. --json gives their own lengths.")


def _show_answers(output: Output, net: Network, samples: Samples, scores: Scores) -> None:
    """Give the predictions and, if there are labels, how good they are."""
    from spikerig.host.data.answers import measure
    from spikerig.host.data.prediction import gives_real_values
    from spikerig.models.ir.readout import READOUTS

    rule = READOUTS[net.readout]
    split = samples.split
    has_targets = split is not None and split.is_regression
    if has_targets or (net.encoder and gives_real_values(net)):
        output.data["values"] = [row.tolist() for row in scores]
        if split is not None and has_targets and samples.is_scored:
            output.data["r_squared"] = measure(scores, split.y)
            output.say(f"R²: {output.data['r_squared']:.4f}, by {rule}.")
        return

    predictions = [row.argmax(axis=-1).tolist() for row in scores]
    output.data["predictions"] = predictions
    if samples.labels is not None:
        output.data["accuracy"] = measure(scores, samples.labels)
        output.say(f"Accuracy: {output.data['accuracy']:.2%}, by {rule}.")
    elif net.classes and net.readout != "each":
        names = [net.classes[prediction] for prediction in predictions[:_CLASSES_SHOWN]]
        more = ", ..." if len(predictions) > _CLASSES_SHOWN else ""
        output.say(f"Classes: {', '.join(names)}{more}")


def _show_step_cost(output: Output, cost: StepCost) -> None:
    """Give a board's own count of the time of a step."""
    mean = cost.total / cost.n_steps
    output.data["step_cost"] = {"unit": cost.unit, "mean": mean, "longest": cost.longest}
    factor, unit = (_MICROSECONDS, "microseconds") if cost.unit == "seconds" else (1, cost.unit)
    output.say(
        f"By the board's own count, a step takes {mean * factor:,.0f} {unit} on average, "
        f"and {cost.longest * factor:,.0f} at most."
    )


def _parse_record(record: str | None) -> str | list[str]:
    if not record:
        return []
    if record == "all":
        return "all"
    return [name.strip() for name in record.split(",")]
