"""`spikerig mea calibrate` and `mea run`: experiments in which a culture serves as a logic gate or as a pool.

The *culture* is living neurons on a multi-electrode array (MEA), and a *rig* is the stimulator and recorder wired to
it. A *trial* is one stimulus and the response to it. A *readout* is a classifier that is fitted to the responses.
As a *gate*, the culture is given two bits. As a *pool*, it is given a table's rows, and its responses are features.

Each command takes its trials from a live *session* with a rig, or from an .npz file of trials recorded earlier.
"""

from __future__ import annotations

from dataclasses import astuple, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from spikerig.host.cli import table_options
from spikerig.host.cli.destinations import destination
from spikerig.host.cli.mea_options import Arm, NewLog, RealTime, make_session
from spikerig.host.cli.options import Json, Seed
from spikerig.host.cli.output import Output, command
from spikerig.support.errors import InputError
from spikerig.support.notices import notify
from spikerig.support.text import counted

if TYPE_CHECKING:
    from spikerig.host.data.tables import Table
    from spikerig.host.mea.experiments import Outcome
    from spikerig.host.mea.session import Session
    from spikerig.host.mea.tasks import Experiment

RigOrTrials = Annotated[
    str, Argument(metavar="[RIG]", help="A rig file, emulator, dead-culture, or an .npz file of recorded trials.")
]
Gate = Annotated[str, Option(help="The gate that must beat chance: 'and', 'or' or 'xor'.")]
_DEFAULT_TRIALS = 400


def calibrate(
    rig: RigOrTrials = "emulator",
    gate: Gate = "xor",
    trials: Annotated[int, Option(help="The number of trials. The last third is held out for testing.")] = 384,
    out: Annotated[Path | None, destination("A new .npz file, for mea run --calibration.")] = None,
    log: NewLog = None,
    arm: Arm = False,
    real_time: RealTime = False,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Find the electrodes that respond, and fit the gates' readouts."""
    with command(as_json) as output:
        from spikerig.host.mea.tasks import Experiment
        from spikerig.host.mea.trials import write_trials

        experiment = Experiment(gate, calibration_trials=trials, seed=seed)
        session = _session_unless_recorded(rig, log, arm, real_time, seed)
        _check_out_is_new(out, session)
        outcome = _perform(output, experiment, session, rig)
        if out:
            fingerprint = session.fingerprint if session else ""
            write_trials(out, outcome.calibration.trials, fingerprint)
            output.data["out"] = out


def run(
    rig: RigOrTrials = "emulator",
    gate: Gate = "xor",
    messages: Annotated[
        tuple[float, float] | None,
        Option(metavar="P1 P2", help="Pass two messages, each the probability of a 1, through the gates."),
    ] = None,
    table: Annotated[Path | None, Option(help="Use the culture as a pool, to classify this table's rows.")] = None,
    label: Annotated[str | None, Option(help="The table's column of classes.")] = None,
    keep: table_options.Keep = None,
    use: table_options.Use = None,
    category: table_options.Category = None,
    decimal: table_options.Decimal = None,
    dates: table_options.Dates = None,
    header: table_options.Header = None,
    encoding: table_options.Encoding = None,
    sheet: table_options.Sheet = None,
    out: Annotated[Path | None, destination("A new .csv file for the pool's features.")] = None,
    trials: Annotated[
        int | None, Option(min=1, help="The number of trials. Default: 400, or all that a file has.")
    ] = None,
    calibration: Annotated[Path | None, Option(help="Start from this result of mea calibrate.")] = None,
    calibration_trials: Annotated[int, Option(help="The number of trials in each calibration of a gate.")] = 384,
    log: NewLog = None,
    arm: Arm = False,
    real_time: RealTime = False,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Use a culture as a gate or a pool, and recalibrate when it drifts."""
    with command(as_json) as output:
        from spikerig.host.mea.tasks import MAX_TRIALS, Experiment

        if table and (not label or messages or trials or calibration):
            raise InputError("--table needs --label, and takes no --messages, --trials or --calibration.")
        for_tables = (label, out, keep, use, category, decimal, dates, encoding, sheet)
        if not table and (any(for_tables) or header is not None):
            raise InputError("--label, --out and the options that read a table are for a --table.")
        session = _session_unless_recorded(rig, log, arm, real_time, seed)
        _check_out_is_new(out, session)
        if trials is None:
            trials = _DEFAULT_TRIALS if session else MAX_TRIALS
        experiment = Experiment(gate, trials, calibration_trials, messages, seed=seed)
        if calibration:
            experiment = replace(experiment, calibration=_read_calibration(calibration, session))
        if not table:
            _perform(output, experiment, session, rig)
            return

        from spikerig.host.data.tables import read_table, write_table

        rows = read_table(
            table,
            label,
            keep or (),
            decimal,
            use or (),
            categories=category or (),
            task="classify",
            dates=dates,
            header=header,
            encoding=encoding,
            sheet=sheet,
        )
        outcome = _perform(output, _with_table(output, experiment, rows), session, rig)
        if out:
            write_table(out, {**rows.text, **outcome.features})
            output.data["out"] = out


def _with_table(output: Output, experiment: Experiment, table: Table) -> Experiment:
    """Return the `experiment` with the rows and the labels of `table`, and show what is done with each column."""
    import numpy as np

    from spikerig.host.features import report
    from spikerig.host.features.extraction import preparation

    n_unlabelled = len(table.values) - len(table.labelled_rows)
    if n_unlabelled:
        raise InputError(
            f"The label '{table.label}' is missing in {counted(n_unlabelled, 'row')}, "
            "but a culture is given only rows that can be scored. Fill those in, or remove them."
        )
    for remark in table.remarks:
        notify(remark)
    output.sections([report.columns(table.treatments)])

    # Missing numbers stay missing here, since the experiment fills them from its calibration's rows alone.
    values = preparation(table).set_params(numbers="passthrough").fit_transform(table.values)
    rows = [[None if np.isnan(value) else value for value in row] for row in values.tolist()]
    return replace(experiment, rows=rows, labels=np.asarray(table.labels).tolist())


def show_summary(output: Output, summary: dict[str, Any]) -> None:
    """Add the tables and remarks for an experiment to a command's page. `summary` is its result for `--json`."""
    output.say(f"{len(summary['responsive'])} of {summary['electrodes']} electrodes respond.")
    output.table(
        ["Readout", ">Held-out trials", ">Accuracy", ">95 % interval", ">Shuffled", ">Stimulus alone", ">To beat"],
        [_readout_row(name, readout) for name, readout in summary["readouts"].items()],
    )
    if summary["messages"]:
        output.table(
            ["Message", ">Culture", ">95 % interval", ">Faultless gates", ">Exact"],
            [_message_row(name, message) for name, message in summary["messages"].items()],
        )
    if summary["recalibrations"]:
        trial_numbers = ", ".join(map(str, summary["recalibrations"]))
        output.say(f"The culture drifted, and was recalibrated after trials {trial_numbers}.")
    for sentence in summary["cells"]["found"]:
        output.say(sentence)
    for sentence in summary["cells"]["unchecked"]:
        output.say(sentence, "yellow")


def _readout_row(name: str, readout: dict[str, Any]) -> list[object]:
    baselines = [f"{readout[key]:.3f}" for key in ("shuffled", "stimulus_alone", "bar")]
    return [name, readout["trials"], f"{readout['accuracy']:.3f}", _format_interval(readout["interval"]), *baselines]


def _message_row(name: str, message: dict[str, Any]) -> list[object]:
    expected = [f"{message[key]:.3f}" for key in ("faultless", "exact")]
    return [name, f"{message['culture']:.3f}", _format_interval(message["interval"]), *expected]


def _format_interval(interval: tuple[float, float]) -> str:
    low, high = interval
    return f"{low:.3f} to {high:.3f}"


def _session_unless_recorded(rig: str, log: Path | None, arm: bool, real_time: bool, seed: int) -> Session | None:
    """Return a session with the rig, or None if `rig` names a file of recorded trials."""
    if not rig.lower().endswith(".npz"):
        return make_session(rig, log, arm, real_time, seed)
    if log:
        raise InputError("Recorded trials stimulate nothing, so there is no --log to write.")
    return None


def _check_out_is_new(out: Path | None, session: Session | None) -> None:
    """Refuse an `out` that exists or is the log. This comes first, since trials on a culture cannot be repeated."""
    from spikerig.targets.mea.log import check_new

    if out is None:
        return
    check_new(out)
    if session and out.resolve() == session.log.resolve():
        raise InputError("--out and --log need a file each.")


def _read_calibration(path: Path, session: Session | None) -> list[Any]:
    """Read what `mea calibrate` wrote, as the plain lists that an experiment keeps in its log."""
    from spikerig.host.mea.trials import read_trials

    trials, fingerprint = read_trials(path)
    if session and fingerprint != session.fingerprint:
        raise InputError(f"{path} is for other wiring, electrodes, pulses, timing or emulated cells: calibrate again.")
    return [array.tolist() for array in astuple(trials)]


def _perform(output: Output, experiment: Experiment, session: Session | None, rig: str) -> Outcome:
    """Do the experiment in `session` or, without one, on the trials in the file `rig`. Show the result."""
    from spikerig.host.mea import experiments
    from spikerig.host.mea.trials import read_trials

    if session:
        outcome = experiments.conduct(experiment, session)
        output.data["log"] = session.log
    else:
        trials, _ = read_trials(rig)
        outcome = experiments.perform(experiment, trials)
    summary = outcome.summary()
    output.data |= summary
    show_summary(output, summary)
    if session:
        output.say(f"The log is {session.log}.")
    _show_verdict(output, outcome)
    return outcome


def _show_verdict(output: Output, outcome: Outcome) -> None:
    if outcome.messages:
        output.conclude(
            outcome.passes,
            if_passed="The culture's errors move no message further than sampling does.",
            if_failed="The culture's errors move a message further than sampling does.",
        )
        return
    # Unless the responses were shown to come from cells, the verdict speaks only of what was recorded.
    subject = "recording" if outcome.calibration.screening.unchecked else "culture"
    output.conclude(
        outcome.passes,
        if_passed=f"On {outcome.judged}, the {subject} beats chance.",
        if_failed=f"On {outcome.judged}, the {subject} does no better than chance.",
    )
