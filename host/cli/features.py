"""`spikerig features`: pass a table's rows, or sequences, through a spiking pool or an echo state network (ESN).

A *pool* is a randomly connected group of spiking neurons, and an ESN is a random recurrent network of tanh units.
The *features* are their outputs: the pool's firing rates or the ESN's states.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from spikerig.host.cli import table_options
from spikerig.host.cli.backends import resolve_target
from spikerig.host.cli.destinations import check_output, destination
from spikerig.host.cli.options import Chip, Json, LavaPython, Seed, Target
from spikerig.host.cli.output import Output, command
from spikerig.host.cli.samples import DeltaOption, StepMs, TestGroup, show_training_axes
from spikerig.host.cli.table_options import table_option
from spikerig.support import file_kinds
from spikerig.support.errors import InputError
from spikerig.support.notices import notify
from spikerig.support.text import counted

if TYPE_CHECKING:
    from spikerig.host.data.datasets import Dataset
    from spikerig.host.data.tables import Table
    from spikerig.host.features.extraction import Findings
    from spikerig.host.reports.sections import Section
    from spikerig.support.arrays import Array

_DECIMALS = 8  # of each feature in --out
_SEQUENCE_SUFFIXES = (".npz", ".h5", ".hdf5")
_SEQUENCES = "Sequences"  # a panel of the help


def features(
    data: Annotated[
        Path,
        Argument(
            help="A table with a row for each sample: CSV or TSV, which may be gzipped, or .xlsx. "
            "Or sequences: class folders of sounds or events, or an .npz or HDF5 file."
        ),
    ],
    out: Annotated[
        Path | None, destination("A file for the features: .csv or .tsv for a table, and .npz for sequences.")
    ] = None,
    method: Annotated[
        str,
        Option(
            help="static: a spiking pool with fixed weights. stdp: a pool that learns from spike timing. "
            "esn: an echo state network. esn-ip: one whose units are tuned by intrinsic plasticity."
        ),
    ] = "stdp",
    report: Annotated[Path | None, destination("Write an HTML report.")] = None,
    group: Annotated[
        str | None,
        Option(
            help="Keep each patient or speaker on one side of every split. A table's column, an array of an .npz or "
            "HDF5 file, or a regular expression that finds the group in a file's name, such as '_(.+)_'."
        ),
    ] = None,
    preset: Annotated[
        str, Option(help="The settings to start from: default, or paper for those of 'reproduce plasticity'.")
    ] = "default",
    settings: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Change a setting, as in neurons=200. Repeatable.")
    ] = None,
    label: Annotated[
        str | None,
        table_option("The column of classes or real targets, by name or place. Without one, the rows are clustered."),
    ] = None,
    task: Annotated[str | None, table_option("classify or regress. By default, the labels decide.")] = None,
    keep: table_options.Keep = None,
    use: table_options.Use = None,
    category: table_options.Category = None,
    clusters: Annotated[
        int | None, table_option("The number of clusters. Default: the one with the best silhouette score.", min=2)
    ] = None,
    decimal: table_options.Decimal = None,
    dates: table_options.Dates = None,
    header: table_options.Header = None,
    encoding: table_options.Encoding = None,
    sheet: table_options.Sheet = None,
    test_group: TestGroup = None,
    limit: Annotated[
        int | None, Option(min=2, help="The most sequences to use from each split.", rich_help_panel=_SEQUENCES)
    ] = None,
    delta: DeltaOption = False,
    step_ms: StepMs = None,
    target: Target = "engine",
    chip: Chip = None,
    save: Annotated[Path | None, destination("Write the pool as a .snn file.")] = None,
    seed: Seed = 0,
    lava_python: LavaPython = None,
    as_json: Json = False,
) -> None:
    """Turn a table's rows, or sequences, into firing rates or reservoir states, and see whether those help."""
    with command(as_json) as output:
        from spikerig.host.features import extraction
        from spikerig.host.features import report as sections

        has_sequences = data.is_dir() or data.suffix.lower() in _SEQUENCE_SUFFIXES
        reading = {"decimal": decimal, "dates": dates, "header": header, "encoding": encoding, "sheet": sheet}
        if has_sequences:
            roles = {"label": label, "task": task, "keep": keep, "use": use, "category": category, "clusters": clusters}
            _refuse_options(roles | reading, f"tables, but {data} holds sequences")
        else:
            given = {"test-group": test_group, "limit": limit, "delta": delta or None, "step-ms": step_ms}
            _refuse_options(given, f"sequences, but {data} is read as a table")
        _check_out(out, has_sequences, data)
        check_output(report, file_kinds.HTML_REPORT, [data])
        check_output(save, file_kinds.NETWORK, [data])
        is_esn = method.startswith("esn")
        if (clusters and label) or (save and is_esn):
            raise InputError("--clusters is for a table with no --label, and --save is for a spiking pool.")
        if group and not (label or has_sequences):
            raise InputError("--group divides the folds that score a --label. Carry the column along with --keep.")

        # An ESN has no spikes, so it raises an error for any target but "engine". The plain name is enough for that.
        chosen = {"target": target if is_esn else resolve_target(target, lava_python), "chip": chip}
        chosen |= dict(_parse_setting(text) for text in settings or ())
        _refuse_idle_settings(chosen, has_sequences)
        extractor = extraction.transformer(method, preset, seed, **chosen)

        if has_sequences:
            from spikerig.host.data.groups import Grouping
            from spikerig.host.data.sequences import FrontEnd, load_sequences

            sequences = load_sequences(str(data), FrontEnd(delta, step_ms), Grouping.from_options(group, test_group))
            sequences = replace(sequences, train=sequences.train.at_most(limit), test=sequences.test.at_most(limit))
            findings, shown = _extract_sequences(output, sequences, extractor, method, seed, out)
        else:
            from spikerig.host.data.tables import read_table

            table = read_table(
                data,
                label,
                keep or (),
                decimal,
                use or (),
                group=group,
                categories=category or (),
                task=task,
                dates=dates,
                header=header,
                encoding=encoding,
                sheet=sheet,
            )
            findings, shown = _extract_table(output, table, extractor, method, clusters, seed, out)

        shown += sections.on_target(findings, method, target, "sample" if has_sequences else "row")
        output.sections(shown)
        output.data |= {"out": out, "report": report} | _measures(findings)
        if findings.differing_rows:  # those whose features on the target differ from those on spikerig's own engine
            output.exit_code = 1
        if out:
            n_samples = counted(output.data["rows"], "sample" if has_sequences else "row")
            output.say(f"Wrote {n_samples} of {output.data['features']} features to {out}.")
        if save:
            extractor.network_.save(save)
        if report:
            from spikerig.host.reports.pages import write_sections

            write_sections(report, f"Features of {data.name}", shown + sections.pictures(findings.sample, method))


def _refuse_options(options: Mapping[str, object], reason: str) -> None:
    """Refuse the first of the `options` that was given."""
    for name, value in options.items():
        if value is not None and value != []:
            raise InputError(f"--{name} is for {reason}.")


def _refuse_idle_settings(settings: Mapping[str, object], has_sequences: bool) -> None:
    """Refuse a setting that would do nothing for this kind of data."""
    if has_sequences and "steps" in settings:
        raise InputError("The setting 'steps' is for a table's rows. Each step of a sequence is shown for 'hold' ms.")
    for name in ("hold", "segments", "memory"):
        if name in settings and not has_sequences:
            raise InputError(f"The setting '{name}' is for sequences. A table's rows are each taken on their own.")


def _check_out(out: Path | None, has_sequences: bool, data: Path) -> None:
    if out and has_sequences and out.suffix.lower() in (".csv", ".tsv"):
        raise InputError("The features of sequences are written as arrays: give --out a name that ends in .npz.")
    if out and not has_sequences and out.suffix.lower() in (".npz", ".xlsx", ".gz"):
        raise InputError("The features of a table are written as text: give --out a name that ends in .csv or .tsv.")
    check_output(out, file_kinds.FEATURE_ARRAYS if has_sequences else file_kinds.FEATURES_TABLE, [data])


def _extract_table(
    output: Output, table: Table, extractor: Any, method: str, n_clusters: int | None, seed: int, out: Path | None
) -> tuple[Findings, list[Section]]:
    """Compute a table's features, write them to `out`, and return what was found, with the sections that show it."""
    from spikerig.host.data.tables import write_table
    from spikerig.host.features import extraction, report

    for remark in table.remarks:
        notify(remark)
    result = extraction.extract(table, extractor, n_clusters, seed)
    n_rows, n_features = result.features.shape
    output.data |= {"rows": n_rows, "features": n_features, "row_numbers": table.row_numbers}
    output.data["columns"] = [treatment._asdict() for treatment in table.treatments]

    columns = dict(
        zip(extraction.feature_names(extractor, n_features), result.features.T.round(_DECIMALS), strict=True)
    )
    shown = [report.columns(table.treatments)]
    if scores := result.findings.scores:
        in_groups = "" if table.groups is None else ", in whole groups"
        shown.append(report.scores(scores, method, f"cross-validated on {scores.cases:,} rows{in_groups}"))
    if result.clusters is not None:
        shown.append(report.clusters(result.clusters, result.findings.silhouette))
        output.data |= {"clusters": int(result.clusters.max()) + 1, "silhouette": result.findings.silhouette}
        columns["cluster"] = result.clusters
    if out:
        write_table(out, _with_carried(columns, table))
    return result.findings, shown


def _extract_sequences(
    output: Output, data: Dataset, extractor: Any, method: str, seed: int, out: Path | None
) -> tuple[Findings, list[Section]]:
    """Do for sequences what `_extract_table` does for a table."""
    from spikerig.host.features import report
    from spikerig.host.features.sequence_extraction import extract_sequences, write_arrays

    show_training_axes(output, data)
    result = extract_sequences(data, extractor, seed)
    output.data |= {"rows": len(result.train) + len(result.test), "features": result.train.shape[-1]}
    shown = []
    if scores := result.findings.scores:
        if data.test.labels_each_step:
            cases = f"tested on {counted(scores.cases, 'step')} of {counted(len(result.test), 'sample')}"
            raw_title = "The step's own input"
        else:
            cases = f"tested on {counted(scores.cases, 'sample')}"
            raw_title = f"The input's means over {counted(extractor.segments, 'segment')}"
        shown.append(report.scores(scores, method, cases, raw_title))
    if out:
        write_arrays(out, result, data)
    return result.findings, shown


def _measures(findings: Findings) -> dict[str, Any]:
    """Return how good the features are, for `--json`."""
    measures: dict[str, Any] = {
        "accuracy": None,
        "accuracy_raw": None,
        "differing_rows": findings.differing_rows,
        "rounding": findings.rounding._asdict() if findings.rounding else None,
    }
    if scores := findings.scores:
        name = "r2" if scores.commonest_share is None else "accuracy"
        measures[name] = scores.value
        measures[f"{name}_raw"] = scores.raw
        measures["commonest_class_share"] = scores.commonest_share
        measures["gain"] = asdict(scores.gain)  # the score on the features minus that on the raw input
    return measures


def _with_carried(columns: Mapping[str, Array], table: Table) -> dict[str, Array]:
    """Return `columns`, followed by those of `table` that were carried along."""
    joined = dict(columns)
    for name, cells in table.text.items():
        free_name = name
        while free_name in joined:
            free_name += "_given"
        joined[free_name] = cells
    return joined


def _parse_setting(text: str) -> tuple[str, Any]:
    """Read one NAME=VALUE of `--set`. Every setting but `coding` is a number, which may have a decimal comma."""
    name, _, value = text.partition("=")
    name = name.strip()
    value = value.strip()
    if name == "coding":
        return name, value
    try:
        number = float(value.replace(",", "."))
    except ValueError:
        raise InputError(f"--set {name} takes one number, not '{value}'.") from None
    parameter = name.replace("-", "_")
    return parameter, int(number) if number.is_integer() else number
