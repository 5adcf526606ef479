"""The arguments and options of the `mea` commands that read a recording. `read_spikes` explains each."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_TABLES = "Tables of spikes"
_LIBRARIES = "Files that Neo or SpikeInterface reads"

Source = Annotated[
    Path,
    Argument(help="A log, a table of spikes, HDF5, NWB, or a file or folder that Neo or SpikeInterface reads."),
]
Well = Annotated[str | None, Option(help="Look at one well of a plate, such as D2.")]
Positions = Annotated[Path | None, Option(help="A table of the electrodes' channel, x and y, in micrometres.")]
TimeUnit = Annotated[
    str | None,
    Option(help="The unit of its times: s, ms, us, or a sampling rate such as 20kHz.", rich_help_panel=_TABLES),
]
Encoding = Annotated[str | None, Option(help="Its encoding, if that is not UTF-8.", rich_help_panel=_TABLES)]
Reader = Annotated[
    str | None, Option(help="The library's reader, such as phy or PlexonIO.", rich_help_panel=_LIBRARIES)
]
Segment = Annotated[int | None, Option(help="Which of several segments, from 0.", rich_help_panel=_LIBRARIES)]
Detect = Annotated[
    float | None,
    Option(help="Detect spikes in raw voltages, at this multiple of the noise, such as 5.", rich_help_panel=_LIBRARIES),
]
Stream = Annotated[str | None, Option(help="Which of several streams of raw voltages.", rich_help_panel=_LIBRARIES)]
