"""`spikerig mea export`: convert an experiment's log to Neurodata Without Borders (NWB)."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from spikerig.host.cli.destinations import destination
from spikerig.host.cli.mea_options import LogFile
from spikerig.host.cli.mea_reading import Positions
from spikerig.host.cli.options import Json
from spikerig.host.cli.output import command
from spikerig.support.errors import InputError
from spikerig.support.text import counted


def export(
    log: LogFile,
    out: Annotated[Path, destination("A new .nwb file.")],
    pitch: Annotated[
        float | None, Option(help="Micrometres between electrodes that are named by column and row, as in 47.")
    ] = None,
    positions: Positions = None,
    subject: Annotated[
        list[str] | None,
        Option(metavar="FIELD=TEXT", help="The culture's subject_id, species, age, sex and so on. Give one for each."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a log's spikes, pulses, trials and marks as NWB."""
    with command(as_json) as output:
        from spikerig.targets.mea.log import check_new

        if out.suffix.lower() != ".nwb":
            raise InputError(f"{out} must end in .nwb.")
        check_new(out)
        subject_fields = dict(_field_and_text(item) for item in subject or [])

        # PyNWB takes seconds to load, so it waits until the options are known to be valid.
        from spikerig.host.mea.nwb import export_nwb

        counts = export_nwb(log, out, pitch=pitch, positions=positions, subject=subject_fields)
        output.data = counts | {"out": out}
        spikes, pulses, trials, marks = (
            counted(counts[f"{noun}s"], noun) for noun in ("spike", "pulse", "trial", "mark")
        )
        output.say(f"Wrote {spikes}, {pulses}, {trials} and {marks} to {out}.")


def _field_and_text(item: str) -> tuple[str, str]:
    field, _, text = item.partition("=")
    if not text.strip():
        raise InputError(f"--subject takes a field and its text, as in sex=U, not '{item}'.")
    return field.strip(), text.strip()
