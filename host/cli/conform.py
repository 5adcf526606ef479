"""`spikerig conform`: compare the engine with its peers, spike for spike.

The *engine* is spikerig's own simulator. A *peer* is another backend, or a recording of one. A *run* is the folder that
`train` or `evolve` writes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from spikerig.host.cli.backends import resolve_target
from spikerig.host.cli.calibration import Calibration, calibration_samples
from spikerig.host.cli.destinations import check_output, destination, leads_to_stdout
from spikerig.host.cli.networks import quantize_if_asked, read_network, with_readout
from spikerig.host.cli.options import (
    Bits,
    Chip,
    Data,
    Dt,
    InputFile,
    InputRange,
    Json,
    LavaPython,
    MinAgreement,
    Readout,
    Reset,
    Seed,
    Source,
    is_usage_error,
)
from spikerig.host.cli.output import Output, command
from spikerig.host.cli.samples import Group, Samples, TestGroup, read_samples
from spikerig.support import file_kinds
from spikerig.support.errors import InputError, TargetError

if TYPE_CHECKING:
    from spikerig.models.ir.network import Network
    from spikerig.sim.conformance import Peer
    from spikerig.sim.conformance.verdicts import Report, Result
    from spikerig.sim.signals import Inputs

_DEFAULT_DATA_SAMPLES = 20
_CALIBRATED = "The quantiser was calibrated as export would do it, given the same --input or --data."
_NO_FLOAT_NETWORK = (
    "--min-agreement compares an integer network with its float one. "
    "Give a run, a float network with --chip, or an integer network with --float."
)


class ConformCommand(TyperCommand):
    """The `conform` command. If its options cannot be parsed, it marks the report files that they name as failed.

    Otherwise a passing report from an earlier check would stay in place, and could be taken for this one's.
    """

    def parse_args(self, context: Any, args: list[str]) -> list[str]:
        given = list(args)  # the parser empties the list
        try:
            return super().parse_args(context, args)
        except Exception as error:
            if is_usage_error(error):
                _mark_reports_failed(given, f"This check did not start: {error.format_message()}")
            raise


def _mark_reports_failed(args: list[str], reason: str) -> None:
    """Find the reports on a command line that could not be parsed, and make each say that the check failed."""
    from spikerig.host.reports.report_files import ReportFiles

    words = []
    for arg in args:
        words += arg.split("=", 1) if arg.startswith("--") else [arg]
    paths = {option: Path(value) for option, value in pairwise(words) if not leads_to_stdout(Path(value))}
    files = ReportFiles("conform", paths.get("--junit"), paths.get("--csv"), paths.get("--report"))
    files.mark_failed(reason)


def conform(
    net: Annotated[Path | None, Argument(help="A .snn, .uai or .alist file, a run, or a .nir graph with --dt.")] = None,
    against: Annotated[
        str, Option(help="Between commas: backends such as reference, .npz recordings, and 'torch' for a run's model.")
    ] = "lava,brian2,nest",
    input_file: InputFile = None,
    data: Data = None,
    limit: Annotated[int | None, Option(min=1, help="Use at most this many samples. Default with --data: 20.")] = None,
    suite: Annotated[
        str | None, Option(metavar="TARGET", help="Test a backend on the built-in networks, instead of NET.")
    ] = None,
    chip: Chip = None,
    bits: Bits = None,
    original: Annotated[Path | None, Option("--float", help="The float network that NET was quantised from.")] = None,
    min_agreement: MinAgreement = None,
    voltages: Annotated[bool, Option("--voltages", help="Compare voltages too. A peer without them fails.")] = False,
    report: Annotated[Path | None, destination("Write an HTML report.")] = None,
    junit: Annotated[Path | None, destination("Write JUnit XML.")] = None,
    csv: Annotated[Path | None, destination("Write a CSV table of the accuracies on --data.")] = None,
    dt: Dt = None,
    source: Source = None,
    reset: Reset = None,
    readout: Readout = None,
    input_range: InputRange = None,
    group: Group = None,
    test_group: TestGroup = None,
    seed: Seed = 0,
    lava_python: LavaPython = None,
    as_json: Json = False,
) -> None:
    """Compare every spike on the engine with other backends or recordings, and name the first that differs."""
    with command(as_json) as output:
        from spikerig.host.data.groups import Grouping
        from spikerig.host.learning.runs import Run, is_run
        from spikerig.host.reports.report_files import ReportFiles
        from spikerig.sim import conformance
        from spikerig.sim.conformance.agreement import check_minimum
        from spikerig.sim.suite import qualify

        files = ReportFiles(str(net or suite or "conform"), junit, csv, report)
        with files.failing_until_done():
            if (net is None) == (suite is None):
                raise InputError("Give a network to check, or --suite TARGET, but not both.")
            if suite and any([input_file, data, original, chip, bits, source, reset, readout]):
                raise InputError(
                    "--suite has networks and inputs of its own, "
                    "so it takes no --input, --data, --float, --chip or --bits, and no --source, --reset or --readout."
                )
            check_minimum(min_agreement)
            if suite and min_agreement is not None:
                raise InputError(_NO_FLOAT_NETWORK)
            grouping = Grouping.from_options(group, test_group)
            if csv and not data:
                raise InputError("--csv tabulates accuracy, so it needs the labels of --data.")
            peer_names = _split_peers(against)
            sources = [net, input_file, data, original, *peer_names]
            check_output(report, file_kinds.HTML_REPORT, sources)
            check_output(junit, file_kinds.JUNIT_REPORT, sources)
            check_output(csv, file_kinds.SCORES_TABLE, sources)

            if net is None:
                samples = Samples()
                outcome = qualify(resolve_target(str(suite), lava_python), voltages)
            else:
                read = partial(
                    read_network, dt=dt, input_range=input_range, reset=reset, source=source, readout=readout
                )
                loaded = read(net, beside=original)
                network, calibration = _quantise(net, loaded, chip, bits, input_file, data)
                float_network = _float_network(net, original, read)
                if float_network is None and network.integer and not loaded.integer:
                    float_network = loaded
                if float_network is None and min_agreement is not None:
                    raise InputError(_NO_FLOAT_NETWORK)
                if float_network is not None:
                    float_network = with_readout(float_network, network.readout)
                peers = [_open_peer(name, net, network, lava_python) for name in peer_names]
                if data and not limit:
                    limit = _default_limit(peer_names)
                samples = read_samples(network, input_file, data, limit, source=net, grouping=grouping)
                if csv and samples.labels is None:
                    raise InputError(f"--csv tabulates accuracy, and there is none to give. {samples.description}")
                outcome = conformance.conform(
                    network,
                    samples.inputs,
                    peers,
                    labels=samples.labels,
                    lengths=samples.lengths,
                    original=float_network,
                    min_agreement=min_agreement,
                    calibrated=_share_a_sample(network, calibration.fitted, samples.inputs),
                    voltages=voltages,
                    seed=seed,
                )
                if calibration.fitted is not None:
                    outcome = replace(outcome, notes=[_CALIBRATED, *outcome.notes])

            if samples.description:
                outcome = replace(outcome, notes=[samples.description, *outcome.notes])
            show_report(output, outcome)
            output.data |= samples.fields
            # The page of a run also shows its training curves.
            run_info = Run.open(net).info if report and net and is_run(net) else None
            files.write(outcome, run_info)


def show_report(output: Output, report: Report) -> None:
    """Add the evidence of a conformance `report` to a command's answer, then its verdict, and set the exit code."""
    output.data = report.as_dict()
    output.exit_code = _exit_code(report)
    if report.quantization:
        losses = [(loss.population, f"{loss.own:.2%}", f"{loss.total:.2%}") for loss in report.quantization]
        headings = ["Activity changed by quantising", ">On the float input", ">With what it inherits"]
        output.table(headings, losses)
    if report.scores:
        output.table(*report.scores_table())
    if report.agreement:
        output.say(str(report.agreement), "" if report.agreement.passed else "red")
    header, rows = report.results_table()
    timed_rows = [[*row, f"{result.seconds:.1f}"] for row, result in zip(rows, report.results, strict=True)]
    output.table([*header, ">Seconds"], timed_rows)
    for result in report.results:
        _show_details(output, result)
    for note in report.notes:
        output.say(note)
    output.say(f"{report.headline}.", "bold green" if report.conforms else "bold red")


def _exit_code(report: Report) -> int:
    """Return 0 for a pass, 3 if a peer was unavailable and no comparison failed, and 1 otherwise."""
    if report.conforms:
        return 0
    verdicts = {result.verdict for result in report.results}
    a_comparison_failed = "mismatch" in verdicts or "incomplete" in verdicts
    if report.agreement and not report.agreement.passed:
        return 1
    if "unavailable" in verdicts and not a_comparison_failed:
        return TargetError.exit_code
    return 1


def _show_details(output: Output, result: Result) -> None:
    """Show what a row of the table cannot: why it failed, any tolerance or voltages, and what was left out."""
    if not result.passed:
        output.say(result.summary, "red")
    elif result.tolerance or result.voltages_compared:
        output.say(result.summary)
    diagnosis = result.diagnosis
    if diagnosis and diagnosis.expected_voltage:
        step_titles = [f">{step}" for step in diagnosis.steps]
        rows = []
        for name, voltages in ("engine", diagnosis.expected_voltage), (result.backend, diagnosis.actual_voltage):
            if voltages:
                cells = [f"{voltage:.7g}" for voltage in voltages]
                rows.append([name, *cells])
        output.table(["Its voltage after step", *step_titles], rows)
    for note in result.notes:
        output.say(f"{result.backend}: {note}")


def _split_peers(against: str) -> list[str]:
    """Split `--against` at its commas, unless it is one file that has a comma in its name."""
    if Path(against).is_file():
        return [against]
    return [name.strip() for name in against.split(",") if name.strip()]


def _open_peer(name: str, path: Path, net: Network, lava_python: str | None) -> Peer:
    """Return the peer for one name in `--against`. `path` is where `net` was read from."""
    if name == "torch":
        from spikerig.host.learning.torch_backend import TorchModel

        return TorchModel.of_run(path, net)
    return resolve_target(name, lava_python)


def _quantise(
    path: Path, loaded: Network, chip: str | None, bits: int | None, input_file: Path | None, data: str | None
) -> tuple[Network, Calibration]:
    """Return the network that `export` would write with these options, and the samples that it was calibrated on.

    `loaded` is what was read from `path`. At its own bits, a run keeps the rounding that it was trained for.
    """
    from spikerig.host.learning.runs import Run, is_run

    if is_run(path):
        run = Run.open(path)
        if bits in (None, run.info.bits):
            return with_readout(run.network(chip, bits), loaded.readout), Calibration()
        loaded = with_readout(run.float_network(), loaded.readout)
    will_quantise = not loaded.integer and (chip is not None or bits is not None)
    calibration = calibration_samples(loaded, input_file, data) if will_quantise else Calibration()
    return quantize_if_asked(loaded, chip, bits, calibration.fitted), calibration


def _share_a_sample(net: Network, first: Inputs | None, second: Inputs | None) -> bool:
    """Tell whether two sets of input for `net` have a sample in common, whatever zeros each was padded with."""
    from spikerig.sim.signals import by_port

    def hashes(inputs: Inputs) -> set[int]:
        arrays = [array for _, array in sorted(by_port(net, inputs).items())]
        samples = zip(*arrays, strict=True)
        return {hash(tuple(x.tobytes().rstrip(b"\0") for x in sample)) for sample in samples}

    return first is not None and second is not None and not hashes(first).isdisjoint(hashes(second))


def _float_network(net: Path, original: Path | None, read: Callable[..., Network]) -> Network | None:
    """Return the network before quantising, if `--float` names it or a run holds it."""
    from spikerig.host.learning.runs import Run, is_run

    path = original or net
    if is_run(path):
        return Run.open(path).float_network()
    if original:
        return read(original, beside=net)
    return None


def _default_limit(peer_names: list[str]) -> int:
    """Return how many samples of `--data` to use. A recording can be compared only on as many as it holds."""
    from spikerig.sim.recording import Recording

    recordings = [name for name in peer_names if name.lower().endswith(".npz")]
    for path in recordings:
        for activity in Recording.load(path).values():
            if activity.ndim:
                return len(activity)
    return _DEFAULT_DATA_SAMPLES
