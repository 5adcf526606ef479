"""`spikerig export`: convert a run, a torch checkpoint or a network's file to another format.

A *run* is the folder that `train` or `evolve` writes. A checkpoint holds only weights, so options describe its model.
Unless `--model` builds another, the model is a SEW (spike-element-wise) ResNet.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from spikerig.host.cli.calibration import Calibration, calibration_samples
from spikerig.host.cli.destinations import check_output, destination
from spikerig.host.cli.networks import quantize_if_asked, read_network, with_readout
from spikerig.host.cli.options import (
    Bits,
    Chip,
    Dt,
    InputRange,
    Json,
    MinAgreement,
    Readout,
    Reset,
    Source,
    parse_numbers,
)
from spikerig.host.cli.output import Output, command
from spikerig.support import file_kinds
from spikerig.support.errors import InputError
from spikerig.support.notices import notify

if TYPE_CHECKING:
    from spikerig.host.checkpoints import Imported
    from spikerig.models.ir.network import Network


def export(
    path: Annotated[Path, Argument(metavar="NET", help="A run, a torch checkpoint, or a network's file.")],
    out: Annotated[Path, destination("A .snn, .onnx or .nir file, or a name without a suffix for a folder.")],
    folder_format: Annotated[
        str | None, Option("--format", help="What a folder holds: lava, the default, or c for a C library.")
    ] = None,
    chip: Chip = None,
    bits: Bits = None,
    data: Annotated[
        str | None,
        Option(
            help="A data set, as for train. The quantiser calibrates on its training split. A checkpoint is scored."
        ),
    ] = None,
    input_file: Annotated[
        Path | None, Option("--input", help="Samples to calibrate on: an .npy array (samples, steps, *shape).")
    ] = None,
    min_agreement: MinAgreement = None,
    dt: Dt = None,
    source: Source = None,
    reset: Reset = None,
    readout: Readout = None,
    as_float: Annotated[bool, Option("--float", help="Export a run's network before rounding.")] = False,
    input_range: InputRange = None,
    model: Annotated[
        str | None, Option(metavar="FILE.py:FACTORY", help="Checkpoints: code that builds the model.")
    ] = None,
    join: Annotated[
        str | None,
        Option(help="SEW checkpoints: how a block joins its shortcut (add, and or iand), if the file does not say."),
    ] = None,
    neuron: Annotated[
        str | None,
        Option(
            help="SEW checkpoints: the neuron, which is if (no leak), lif (leaky), "
            "lif-decay-input (lif with its input divided by tau) or plif (learned tau)."
        ),
    ] = None,
    tau: Annotated[
        float | None, Option(help="SEW checkpoints: a LIF neuron's time constant, in steps. Default: 2.")
    ] = None,
    steps: Annotated[int | None, Option(help="Checkpoints: the time steps T, if the file does not say.")] = None,
    shape: Annotated[str | None, Option(metavar="C,H,W", help="Checkpoints: an image's shape.")] = None,
    mean: Annotated[
        str | None, Option(metavar="R,G,B", help="Checkpoints: the means of torchvision's Normalize.")
    ] = None,
    std: Annotated[
        str | None, Option(metavar="R,G,B", help="Checkpoints: the standard deviations of torchvision's Normalize.")
    ] = None,
    example: Annotated[
        Path | None, Option(help="Checkpoints: an .npy batch as the model takes it, instead of --shape.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Convert a network. A run or a C library is quantised by default, and anything else with --chip or --bits."""
    with command(as_json) as output:
        from spikerig.host import interchange
        from spikerig.host.learning.runs import Run
        from spikerig.sim.conformance.agreement import check_minimum

        check_minimum(min_agreement)
        interchange.check_format(out, folder_format)
        if as_float and (chip or bits):
            raise InputError("--float leaves the network unrounded, so it takes no --chip or --bits.")
        is_run = path.is_dir()
        is_checkpoint = path.suffix.lower() in interchange.CHECKPOINTS and not is_run
        if folder_format == "c" and not (chip or is_run or as_float):
            chip = "loihi2"  # the C runtime has this chip's integers
        will_quantise = chip is not None or bits is not None or (is_run and not as_float)
        if not is_checkpoint:
            of_model: dict[str, object] = {
                "--model": model,
                "--join": join,
                "--neuron": neuron,
                "--tau": tau,
                "--steps": steps,
            }
            of_input: dict[str, object] = {"--shape": shape, "--mean": mean, "--std": std, "--example": example}
            _refuse_given(of_model | of_input, f"{path} is not a checkpoint")
        if is_checkpoint or is_run:
            _refuse_given({"--source": source, "--reset": reset}, f"{path} is not a NIR graph")
        if is_run:
            _refuse_given({"--input-range": input_range}, f"{path} declares its own input range")
        for_quantiser: dict[str, object] = {"--input": input_file, "--min-agreement": min_agreement}
        if not is_checkpoint:
            for_quantiser["--data"] = data
        if not will_quantise:
            _refuse_given(for_quantiser, "Nothing is quantised with --float, or without --chip or --bits")
        if dt is not None and ".nir" not in (path.suffix.lower(), out.suffix.lower()):
            notify("--dt has no effect, since no NIR graph is read or written.")
        if out.exists() and path.exists() and out.samefile(path):
            raise InputError(f"{out} is the source itself: write to another file.")

        example_batch = None
        if is_checkpoint:
            from spikerig.host.checkpoints import Description, import_checkpoint

            description = Description(
                factory=model,
                join=join,
                neuron=neuron,
                tau=tau,
                steps=steps,
                shape=parse_numbers(shape, int, "--shape") if shape else None,
                mean=parse_numbers(mean, float, "--mean") if mean else None,
                std=parse_numbers(std, float, "--std") if std else None,
                example=example,
                input_range=input_range,
                readout=readout,
            )
            imported = import_checkpoint(path, description, data)
            _show_evidence(output, imported)
            if imported.score is not None and imported.score.is_guessing:
                _fail_for_guessing(output)
                return
            net = imported.network
            example_batch = imported.example
        elif is_run or as_float:
            net = with_readout(Run.open(path).float_network(), readout)
        else:
            net = read_network(path, dt, input_range, reset=reset, source=source, readout=readout)

        if will_quantise and net.integer:
            _refuse_given(for_quantiser, f"{path} is quantised already, and does not hold its float network")
            net = quantize_if_asked(net, chip, bits)
        elif will_quantise:
            samples = calibration_samples(net, input_file, data)
            if samples.measured is None and example_batch is not None:
                samples = Calibration(None, example_batch, "Measured on --example. --data or --input would calibrate.")
            net = _quantise(output, net, path, chip, bits, samples, min_agreement)
            if output.exit_code:
                return
        _write(output, net, path, out, dt, folder_format)


def _refuse_given(options: dict[str, object], reason: str) -> None:
    """Refuse those of `options` that have a value. `reason` is the clause that says why they do not apply."""
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"{reason}, so leave out {', '.join(given)}.")


def _quantise(
    output: Output,
    net: Network,
    path: Path,
    chip: str | None,
    bits: int | None,
    samples: Calibration,
    min_agreement: float | None,
) -> Network:
    """Return the integer form of `net`, which was read from `path`, and say how often the two answer alike."""
    from spikerig.host.learning.runs import Run
    from spikerig.sim.conformance.agreement import agreement

    run = Run.open(path) if path.is_dir() else None
    if run and (samples.fitted is None or bits in (None, run.info.bits)):
        integer_net = with_readout(run.network(chip, bits), net.readout)
        if samples.fitted is not None:
            reason = "The run keeps the rounding that it was trained for, so the samples only measure it."
            samples = samples._replace(fitted=None, description=reason)
    else:
        integer_net = quantize_if_asked(net, chip, bits, samples.fitted)

    if samples.description:
        output.say(samples.description)
    found = agreement(
        net,
        integer_net,
        samples.measured,
        lengths=samples.lengths,
        minimum=min_agreement,
        calibrated=samples.measures_what_it_fits,
    )
    output.data |= {"calibrated": samples.fitted is not None, "agreement": found.as_dict()}
    output.say(str(found), "" if found.passed else "red")
    if not found.passed:
        output.data["error"] = found.failure
        output.say("Nothing was written.", "red")
        output.exit_code = 1
    return integer_net


def _write(output: Output, net: Network, source: Path, out: Path, dt: float | None, folder_format: str | None) -> None:
    """Write `net` to `out`. A `.snn` file keeps what `source` says of its training data."""
    from spikerig.host import interchange
    from spikerig.host.data import provenance

    trained_on = None
    if out.suffix.lower() == ".snn":
        check_output(out, file_kinds.NETWORK, [source])
        trained_on = provenance.training_note_of(source)
    format_name = interchange.export(net, out, dt, format=folder_format, trained_on=trained_on)

    output.data |= {"out": out, "format": format_name, "integer": net.integer}
    arithmetic = "integer" if net.integer else "float"
    output.say(f"Wrote the {arithmetic} network to {out}.")


def _show_evidence(output: Output, imported: Imported) -> None:
    """Say what a checkpoint stated, what was assumed, and what was checked."""
    from spikerig.models.ir.readout import READOUTS

    rule = imported.network.readout
    output.data |= {
        "from_file": imported.from_file,
        "assumed": imported.assumed,
        "fits_statistics": imported.fits_statistics,
        "accuracy": None,
        "readout": rule,
    }
    if imported.from_file:
        output.say(f"The checkpoint states {_list_settings(imported.from_file)}.")
    output.say(f"Assumed, since the checkpoint does not say: {_list_settings(imported.assumed)}.")
    if imported.fits_statistics:
        output.say("Its batch norms fit this join better than another join or another kind of ResNet.")
    score = imported.score
    if score is None:
        output.say("Its accuracy was not checked: --data does that.", "yellow")
    elif score.chance is None:
        output.data |= {"r_squared": score.value, "samples": score.samples}
        output.say(f"R² of the float network: {score.value:.3f} on {score.samples} samples, by {READOUTS[rule]}.")
    else:
        output.data |= {"accuracy": score.value, "samples": score.samples}
        output.say(f"Accuracy of the float network: {score.value:.1%} of {score.samples} samples, by {READOUTS[rule]}.")


def _fail_for_guessing(output: Output) -> None:
    error = "The network does no better than guessing, so an assumption is wrong, or --readout, or the data."
    output.data["error"] = error
    output.say(f"{error} Nothing was written.", "red")
    output.exit_code = 1


def _list_settings(settings: dict[str, object]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in settings.items())
