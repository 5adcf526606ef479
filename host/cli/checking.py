"""`conform`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from spikerig.host.cli import sources
from spikerig.host.cli.output import Json, LavaPython, Output, Seed, command
from spikerig.host.cli.sources import Bits, Chip, Data, Dt, InputFile, InputRange
from spikerig.models.errors import InputError

if TYPE_CHECKING:
    from spikerig.models.network import Network
    from spikerig.sim.conformance import Peer
    from spikerig.sim.verdicts import Report

_DATA_SAMPLES = 20


def conform(
    net: Annotated[Path | None, Argument(help="A .snn, .uai or .alist file, a run, or a .nir graph with --dt.")] = None,
    against: Annotated[
        str, Option(help="Between commas: backends, .npz recordings, and 'torch' for a run's own model.")
    ] = "lava,brian2,nest",
    input_file: InputFile = None,
    data: Data = None,
    limit: Annotated[int | None, Option(min=1, help="Use at most this many samples. Default with --data: 20.")] = None,
    suite: Annotated[
        str | None, Option(metavar="TARGET", help="Qualify a backend on the built-in networks instead.")
    ] = None,
    chip: Chip = None,
    bits: Bits = None,
    original: Annotated[Path | None, Option("--float", help="The float network that NET was quantised from.")] = None,
    voltages: Annotated[bool, Option("--voltages", help="Compare voltages as well as spikes.")] = False,
    report: Annotated[Path | None, Option(help="Write an HTML report.")] = None,
    junit: Annotated[Path | None, Option(help="Write JUnit XML.")] = None,
    csv: Annotated[Path | None, Option(help="Write each stage's accuracy on --data.")] = None,
    dt: Dt = None,
    input_range: InputRange = None,
    seed: Seed = 0,
    lava_python: LavaPython = None,
    as_json: Json = False,
) -> None:
    """Compare every spike on the engine with other backends or recordings, and name the first that differs."""
    with command(as_json, lava_python) as output:
        from spikerig.host import records
        from spikerig.host.runs import Run, is_run
        from spikerig.sim import conformance
        from spikerig.sim.suite import qualify

        if (net is None) == (suite is None):
            raise InputError("Give a network to check, or --suite TARGET, but not both.")
        if csv and not data:
            raise InputError("--csv tabulates accuracy, so it needs the labels of --data.")
        names = [against] if Path(against).is_file() else [name.strip() for name in against.split(",") if name.strip()]
        sources.check_outputs([report, junit, csv], [net, input_file, data, original, *names])
        if net is None:
            outcome = qualify(str(suite))
        else:
            network = sources.read_network(net, dt, input_range, chip, bits)
            floats = _float_form(net, original, bool(chip or bits), dt, input_range)
            peers = [_peer(name, net, network) for name in names]
            inputs, labels = sources.read_samples(
                network, input_file, data, limit or (_default_limit(peers) if data else None)
            )
            outcome = conformance.conform(
                network, inputs, peers, labels=labels, original=floats, voltages=voltages, seed=seed
            )
        show_report(output, outcome)
        if junit:
            records.write_junit(outcome, junit, str(net or suite))
        if csv:
            records.write_csv(outcome, csv)
        if report:
            from spikerig.host.report import write_html

            write_html(
                outcome,
                report,
                str(net or suite),
                record=Run.open(net).record if net and is_run(net) else None,
            )


def show_report(output: Output, report: Report) -> None:
    """Show the evidence, then the verdict, and set the exit code."""
    output.data = report.as_dict()
    verdicts = {result.verdict for result in report.results}
    output.exit_code = 0 if report.conforms else 3 if "unavailable" in verdicts and "mismatch" not in verdicts else 1
    if report.quantization:
        rows = [(loss.population, f"{loss.own:.2%}", f"{loss.total:.2%}") for loss in report.quantization]
        output.table(["Changed by quantising", ">On the float input", ">With what it inherits"], rows)
    if report.scores:
        rows = [(score.stage, f"{score.accuracy:.2%}", f"{score.agreement:.2%}") for score in report.scores]
        output.table([f"On {report.samples:,} samples", ">Accuracy", ">Same answer as the first"], rows)
    output.table(
        ["Against", "Verdict", ">Neurons", ">Spikes", ">Mismatches", ">Seconds"],
        [
            (r.backend, r.verdict, r.neurons_compared, r.spikes_compared, r.mismatches, f"{r.seconds:.1f}")
            for r in report.results
        ],
    )
    for result in report.results:
        if not result.passed:
            output.say(str(result), "red")
        if (diagnosis := result.diagnosis) and diagnosis.expected_voltage:
            sides = [("engine", diagnosis.expected_voltage), (result.backend, diagnosis.actual_voltage)]
            voltages = [(name, *(f"{v:.7g}" for v in trace)) for name, trace in sides if trace]
            output.table(["Its voltage after step", *(f">{step}" for step in diagnosis.steps)], voltages)
        for note in result.notes:
            output.say(f"{result.backend}: {note}")
    for note in report.notes:
        output.say(note)
    output.say(*(("Conforms.", "bold green") if report.conforms else ("Does not conform.", "bold red")))


def _float_form(
    net: Path, original: Path | None, is_quantised: bool, dt: float | None, input_range: tuple[float, float] | None
) -> Network | None:
    """Return the network before quantising, if it was named, is a run's, or was quantised by this command."""
    from spikerig.host.runs import Run, is_run

    if is_run(path := original or net):
        return Run.open(path).float_network()
    if not (original or is_quantised):
        return None
    floats = sources.read_network(path, dt, input_range)
    return floats if original or not floats.integer else None


def _peer(name: str, path: Path, net: Network) -> Peer:
    if name == "torch":
        from spikerig.host.torch_backend import TorchModel

        return TorchModel.of_run(path, net)
    return name


def _default_limit(peers: list[Peer]) -> int:
    """A recording was made of some number of samples, so the same number is what it can be compared on."""
    from spikerig.sim.recording import Recording

    files = [peer for peer in peers if isinstance(peer, str) and peer.lower().endswith(".npz")]
    return next((len(x) for file in files for x in Recording.load(file).values() if x.ndim), _DATA_SAMPLES)
