"""`spikerig mea info`: the counts, the rates and the raster of the spikes in a multi-electrode array's recording."""

from __future__ import annotations

import io
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from spikerig.host.cli import mea_reading
from spikerig.host.cli.destinations import IMAGE_SUFFIXES, check_output, destination
from spikerig.host.cli.options import Json
from spikerig.host.cli.output import Output, command
from spikerig.support.errors import InputError
from spikerig.support.text import counted

if TYPE_CHECKING:
    from spikerig.targets.mea.recordings import SpikeRecording

# The raster in the terminal.
_CHANNELS_SHOWN = 10
_TEXT_BINS = 60
_SHADES = " .:-=+*#"  # from no spikes in a bin to the most


def info(
    file: mea_reading.Source,
    well: mea_reading.Well = None,
    raster: Annotated[Path | None, destination("Draw the raster, to a .png, .svg or .pdf file.")] = None,
    time_unit: mea_reading.TimeUnit = None,
    encoding: mea_reading.Encoding = None,
    reader: mea_reading.Reader = None,
    segment: mea_reading.Segment = None,
    detect: mea_reading.Detect = None,
    stream: mea_reading.Stream = None,
    as_json: Json = False,
) -> None:
    """Count a recording's spikes, and show its rates and its raster."""
    with command(as_json) as output:
        from spikerig.host.mea.report.summary import counts_and_rates
        from spikerig.targets.mea.recordings import read_spikes

        if raster and raster.suffix.lower() not in IMAGE_SUFFIXES:
            raise InputError(f"--raster takes a file that ends in {', '.join(IMAGE_SUFFIXES)}, not {raster.name}.")
        check_output(raster, None, [file])
        recording = read_spikes(
            file, time_unit=time_unit, encoding=encoding, reader=reader, segment=segment, detect=detect, stream=stream
        )
        title = file.name
        if well:
            recording = recording.well(well)
            title += f", well {well}"

        summary = counts_and_rates(recording)
        output.data = summary
        _show_counts(output, summary)
        if summary["spikes"] and recording.duration:
            _show_rates(output, summary)
            _show_busiest_channels(output, recording)
        if raster:
            _draw_raster(recording, title, raster)
            output.data["raster"] = str(raster)
            output.say(f"Wrote {raster}")


def _show_counts(output: Output, summary: dict[str, Any]) -> None:
    line = f"{summary['format']}: {counted(summary['spikes'], 'spike')} on {counted(summary['channels'], 'channel')}"
    if wells := summary["spikes_by_well"]:
        line += f" in {counted(len(wells), 'well')}"
    output.say(line, "bold")


def _show_rates(output: Output, summary: dict[str, Any]) -> None:
    import numpy as np

    output.say(
        f"A channel fires at {summary['mean_rate_hz']:.3g} Hz on average, and the median one at "
        f"{summary['median_rate_hz']:.3g} Hz. Active (5 spikes a minute or more): {summary['active_channels']:,}."
    )
    observed = summary["observed_s"]
    duration = summary["duration_s"]
    if not np.isclose(observed, duration):
        output.say(f"Rates count observed time only: {observed:,.2f} of {duration:,.2f} s, on average.")


def _show_busiest_channels(output: Output, recording: SpikeRecording) -> None:
    import numpy as np

    counts = recording.counts
    rates = recording.rates
    busiest = np.argsort(-counts, kind="stable")[:_CHANNELS_SHOWN]
    rows = [
        (recording.names[channel], int(counts[channel]), f"{rates[channel]:.3g}", _text_raster(recording, channel))
        for channel in busiest
    ]
    first_title = "Busiest" if len(counts) > _CHANNELS_SHOWN else "Channel"
    output.table([first_title, ">Spikes", ">Hz", f"From {recording.start:.2f} to {recording.end:.2f} s"], rows)


def _text_raster(recording: SpikeRecording, channel: int) -> str:
    """Draw one channel's activity over time as a line of characters, darker where it has more spikes."""
    import numpy as np

    times = recording.times[recording.channels == channel]
    counts, _ = np.histogram(times, _TEXT_BINS, (recording.start, recording.end))
    share_of_peak = counts / max(counts.max(), 1)
    levels = np.ceil(share_of_peak * (len(_SHADES) - 1)).astype(int)
    line = "".join(_SHADES[level] for level in levels)
    return f"|{line}|"


def _draw_raster(recording: SpikeRecording, title: str, path: Path) -> None:
    from spikerig.host.mea.report import figures
    from spikerig.support.files import write_bytes

    figure = figures.raster(recording)
    figure.axes[0].set_title(title, loc="left", fontsize=10, parse_math=False)
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix.removeprefix(".").lower(), dpi=200)
    write_bytes(path, image.getvalue())
