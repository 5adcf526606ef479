"""Exporting a log as a Neurodata Without Borders (NWB) file, the field's usual format for sharing recordings.

Time around each pulse is *blanked*: what the recorder hears then is logged as an artefact, and not as a spike.
A trial's *pattern* says which channels give a pulse in each *slot*, a short fixed interval of time.
"""

from __future__ import annotations

import io
import json
import math
import os
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

import h5py
import numpy as np
from pynwb import NWBHDF5IO, NWBFile
from pynwb.core import DynamicTableRegion, VectorData, VectorIndex
from pynwb.epoch import TimeIntervals
from pynwb.file import Subject
from pynwb.misc import Units

from spikerig.support.arrays import Array
from spikerig.support.errors import InputError, check_choice
from spikerig.support.files import write_bytes
from spikerig.support.notices import notify
from spikerig.targets.mea.log import Record, reading
from spikerig.targets.mea.readers.logs import read_contents
from spikerig.targets.mea.readers.positions import columns_and_rows, read_positions
from spikerig.targets.mea.readers.trains import Mark, SpikeTrains, Stimulus

SUBJECT_FIELDS = ("subject_id", "species", "age", "sex", "strain", "genotype", "description")
_RESOLUTION_S = 1e-6  # of the times in a log
_EMULATOR_PITCH_UM = 200.0  # the emulated array stands for the usual one of 8 by 8
_COLUMN_DESCRIPTIONS = {
    "start_time": "The start, in seconds.",
    "stop_time": "The end, in seconds.",
    "channel": "The stimulator's channel.",
    "electrode_name": "The electrode's name in the rig.",
    "unit_name": "The electrode's name, where SpikeInterface looks for it.",
    "_name": "The electrode's name, where Neo looks for it.",
    "location": "The electrode's x and y in micrometres, where SpikeInterface looks for them.",
    "amplitude": "Of the first phase, in amplitude_unit. The second phase has the opposite.",
    "amplitude_unit": "uA or mV.",
    "width_us": "Of each phase, in microseconds.",
    "gap_us": "Between the phases, in microseconds.",
    "pattern": "As JSON: for each slot, which of the wired channels gave a pulse.",
    "label": "What the protocol called the event.",
    "values_json": "As a JSON object: what the protocol noted with the event.",
    "spike_times": "In seconds, without the artefacts of stimulation.",
    "obs_intervals": "The start and the end of the recording, in seconds. The file's invalid_times were blanked.",
}


def export_nwb(
    log: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    pitch: float | None = None,
    positions: str | os.PathLike[str] | None = None,
    subject: Mapping[str, str] | None = None,
) -> dict[str, int]:
    """Write a log as NWB, with each electrode's spikes as a unit, and the pulses, trials and marks as intervals.

    The time that was blanked around each pulse becomes the file's invalid times.

    Args:
        log: The log to read.
        path: The file to write.
        pitch: The distance between neighbouring electrodes, in micrometres, if their names are a column and a row.
        positions: Or a table with the columns channel, x and y, in micrometres.
        subject: What archives ask about the culture, by the names in `SUBJECT_FIELDS`.

    Returns:
        How many spikes, pulses, trials and marks there are.
    """
    for field in subject or {}:
        check_choice("field of a subject", field, SUBJECT_FIELDS)
    header, spikes, trials = read_contents(log)
    with reading(log):
        file = _empty_file(header)
        is_emulated = header["rig"]["source"]["driver"] == "emulator"
    if subject:
        file.subject = Subject(**subject)
    if is_emulated and pitch is None and positions is None:
        pitch = _EMULATOR_PITCH_UM
    places = _places(spikes.names, pitch, positions)
    file.units = _units(spikes, _add_electrodes(file, spikes.names, places), places)

    if trials:
        file.trials = _intervals("trials", "Each trial's stimulus and response.", [_trial_row(each) for each in trials])
    if spikes.stimuli:
        pulses = [_pulse_row(stimulus) for stimulus in spikes.stimuli]
        file.add_time_intervals(_intervals("stimulation", "Each biphasic pulse on each electrode.", pulses))
        blanks = [{"start_time": start, "stop_time": stop} for start, stop in spikes.invalid.tolist()]
        file.invalid_times = _intervals("invalid_times", "Blanked around a pulse.", blanks)
    if spikes.marks:
        marks = [_mark_row(mark) for mark in spikes.marks]
        file.add_time_intervals(_intervals("marks", "The instants that the protocol marked.", marks))

    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as hdf5, NWBHDF5IO(file=hdf5, mode="w") as writer:
        writer.write(file)
    write_bytes(path, buffer.getvalue())
    n_spikes = sum(len(train) for train in spikes.trains)
    return {"spikes": n_spikes, "pulses": len(spikes.stimuli), "trials": len(trials), "marks": len(spikes.marks)}


def _empty_file(header: Record) -> NWBFile:
    # The log's times are on the rig's clock, which had already run for a while when the log was started.
    clock_zero = datetime.fromisoformat(header["started"]) - timedelta(seconds=header["time"])
    return NWBFile(
        session_description="A culture on a multi-electrode array, recorded by spikerig.",
        identifier=str(uuid.uuid4()),
        session_start_time=clock_zero,
        notes=json.dumps({key: header[key] for key in ("simulated", "rig")}),
        protocol=json.dumps(header["protocol"]) if "protocol" in header else None,
    )


def _places(names: Sequence[str], pitch: float | None, positions: str | os.PathLike[str] | None) -> Array | None:
    """Return each electrode's x and y in micrometres. A log does not have them, and none are made up."""
    if positions is not None and pitch is not None:
        raise InputError("Give either --pitch or --positions, and not both.")
    if positions is not None:
        return read_positions(positions, names)
    if pitch is None:
        notify("The file has no positions of electrodes, since a log has none. --pitch or --positions adds them.")
        return None
    if not 0 < pitch < math.inf:
        raise InputError(f"--pitch takes a positive number of micrometres, not {pitch}.")
    grid = columns_and_rows(names)
    if grid is None:
        raise InputError("--pitch needs electrodes that are named by column and row, from 11 to 88: give --positions.")
    if len(np.unique(grid, axis=0)) < len(grid):
        raise InputError("--pitch cannot place the electrodes of several wells: give --positions.")
    return np.asarray((grid - 1) * float(pitch))


def _add_electrodes(file: NWBFile, names: Sequence[str], places: Array | None) -> DynamicTableRegion:
    """Add the table of electrodes, and return a column that points to each of its rows."""
    device = file.create_device(name="array", description="A multi-electrode array.")
    group = file.create_electrode_group("array", "All the array's electrodes.", location="in vitro", device=device)
    file.add_electrode_column("channel_name", _COLUMN_DESCRIPTIONS["electrode_name"])
    for index, name in enumerate(names):
        place = {} if places is None else {"rel_x": places[index, 0], "rel_y": places[index, 1]}
        file.add_electrode(group=group, location="in vitro", channel_name=name, id=index, **place)
    return file.create_electrode_table_region(list(range(len(names))), "The electrode that the unit is.")


def _units(spikes: SpikeTrains, electrodes: DynamicTableRegion, places: Array | None) -> Units:
    names = list(spikes.names)
    columns = [
        *_ragged_column("spike_times", [np.sort(times) for times in spikes.trains]),
        *_ragged_column("obs_intervals", [np.array([spikes.known_times])] * len(names)),
        electrodes,
        VectorIndex(name="electrodes_index", data=np.arange(1, len(names) + 1), target=electrodes),
        *(_column(title, names) for title in ("electrode_name", "unit_name", "_name")),
    ]
    if places is not None:
        columns.append(_column("location", places))
    description = "Unsorted spikes, with one unit for each electrode."
    return Units(name="units", description=description, columns=columns, resolution=_RESOLUTION_S)


def _trial_row(trial: Record) -> Record:
    return {"start_time": trial["start"], "stop_time": trial["stop"], "pattern": str(trial["pattern"])}


def _pulse_row(stimulus: Stimulus) -> Record:
    pulse = stimulus.pulse
    return {
        "start_time": stimulus.time,
        "stop_time": stimulus.time + pulse.duration_us / 1e6,
        "channel": stimulus.channel,
        "electrode_name": stimulus.electrode,
        "amplitude": float(pulse.amplitude),
        "amplitude_unit": pulse.unit,
        "width_us": float(pulse.width_us),
        "gap_us": float(pulse.gap_us),
    }


def _mark_row(mark: Mark) -> Record:
    return {
        "start_time": mark.time,
        "stop_time": mark.time,
        "label": mark.label,
        "values_json": json.dumps(mark.values),
    }


def _column(name: str, data: Any) -> VectorData:
    return VectorData(name=name, description=_COLUMN_DESCRIPTIONS[name], data=data)


def _ragged_column(name: str, rows: Sequence[Array]) -> list[VectorData]:
    """Return a column that has an array in each row, and its index."""
    values = _column(name, np.concatenate(rows))
    row_ends = np.cumsum([len(row) for row in rows])
    return [values, VectorIndex(name=f"{name}_index", data=row_ends, target=values)]


def _intervals(name: str, description: str, rows: Sequence[Record]) -> TimeIntervals:
    columns = []
    for key in rows[0]:
        columns.append(_column(key, [row[key] for row in rows]))
    return TimeIntervals(name=name, description=description, columns=columns)
