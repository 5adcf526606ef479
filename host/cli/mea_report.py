"""`spikerig mea report`: a page on what happened in an experiment or a recording."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from spikerig.host.cli import mea_reading
from spikerig.host.cli.destinations import check_output, destination
from spikerig.host.cli.options import Json
from spikerig.host.cli.output import command
from spikerig.support.file_kinds import HTML_REPORT
from spikerig.support.notices import collect_notices, notify


def report(
    file: mea_reading.Source,
    out: Annotated[Path, destination("The page to write, such as report.html.")],
    well: mea_reading.Well = None,
    burst_gap: Annotated[float, Option(help="The longest gap within one network burst, in seconds.")] = 0.1,
    positions: mea_reading.Positions = None,
    time_unit: mea_reading.TimeUnit = None,
    encoding: mea_reading.Encoding = None,
    reader: mea_reading.Reader = None,
    segment: mea_reading.Segment = None,
    detect: mea_reading.Detect = None,
    stream: mea_reading.Stream = None,
    as_json: Json = False,
) -> None:
    """Write a page with the raster, rates, network bursts, responses, blind time, dose and marks."""
    with command(as_json) as output:
        from spikerig.targets.mea.recordings import read_spikes

        check_output(out, HTML_REPORT, [file, positions])
        with collect_notices() as assumptions:  # the page must show them too
            recording = read_spikes(
                file,
                time_unit=time_unit,
                encoding=encoding,
                positions=positions,
                reader=reader,
                segment=segment,
                detect=detect,
                stream=stream,
            )
        for assumption in assumptions:
            notify(assumption)
        title = file.absolute().name
        if well:
            recording = recording.well(well)
            title += f", well {well}"

        from spikerig.host.mea.report.page import overview, write_report

        summary = write_report(recording, out, title, assumptions, burst_gap)
        output.data = summary | {"out": out}
        output.table(*overview(summary))
        output.say(f"Wrote {out}")
