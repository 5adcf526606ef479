"""A log as a Neurodata Without Borders file."""

from __future__ import annotations

import io
import json
import os
import uuid
from array import array
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

import h5py
import numpy as np
from pynwb import NWBHDF5IO, NWBFile
from pynwb.core import VectorData, VectorIndex
from pynwb.epoch import TimeIntervals
from pynwb.misc import Units

from spikerig.models.files import write_bytes
from spikerig.targets.mea.log import Record, read_log, reading
from spikerig.targets.mea.pulses import Pulse, Train

_COLUMNS = {
    "start_time": "The start, in seconds.",
    "stop_time": "The end, in seconds.",
    "channel": "The stimulator's channel.",
    "electrode_name": "The electrode's name in the rig.",
    "amplitude": "Of the first phase, in amplitude_unit. The second phase has the opposite.",
    "amplitude_unit": "uA or mV.",
    "width_us": "Of each phase, in microseconds.",
    "gap_us": "Between the phases, in microseconds.",
    "pattern": "As JSON: for each slot, which of the wired channels gave a pulse.",
    "spike_times": "In seconds, without the artefacts of stimulation.",
}


def export_nwb(log: str | os.PathLike[str], path: str | os.PathLike[str]) -> dict[str, int]:
    """Write each electrode's spikes as a unit, and the pulses and trials as intervals. Return how many of each."""
    with reading(log):
        header, records = read_log(log)
        spikes, tables = _gather(header, records)
        file = NWBFile(
            session_description="A culture on a multi-electrode array, recorded by spikerig.",
            identifier=str(uuid.uuid4()),
            session_start_time=datetime.fromisoformat(header["started"]) - timedelta(seconds=header["time"]),
            notes=json.dumps({key: header[key] for key in ("simulated", "rig")}),
        )
    file.units = _units(header["electrodes"], spikes)
    if tables["trials"]:
        file.trials = _intervals("trials", "Each trial's stimulus and response.", tables["trials"])
    if tables["pulses"]:
        file.add_time_intervals(_intervals("stimulation", "Each biphasic pulse on each electrode.", tables["pulses"]))
    with h5py.File(buffer := io.BytesIO(), "w") as hdf5, NWBHDF5IO(file=hdf5, mode="w") as writer:
        writer.write(file)
    write_bytes(path, buffer.getvalue())
    return {"spikes": sum(map(len, spikes))} | {name: len(rows) for name, rows in tables.items()}


def _gather(header: Record, records: Iterator[Record]) -> tuple[list[array[float]], dict[str, list[Record]]]:
    spikes, pulses, trials = [array("d") for _ in header["electrodes"]], [], []
    for record in records:
        if record["kind"] == "spikes":
            for time, electrode in zip(record["times"], record["electrodes"], strict=True):
                spikes[electrode].append(time)
        elif record["kind"] == "train":
            pulses += _pulses(record, header["rig"]["wiring"])
        elif record["kind"] == "trial":
            trials.append(
                {"start_time": record["start"], "stop_time": record["stop"], "pattern": str(record["pattern"])}
            )
    return spikes, {"pulses": pulses, "trials": trials}


def _pulses(record: Record, wiring: Mapping[str, str]) -> list[Record]:
    pulse = Pulse(**record["pulse"])
    train = Train(record["channels"], pulse, record["count"], record["period_us"])
    shape = {"amplitude": float(pulse.amplitude), "amplitude_unit": pulse.unit}
    shape |= {"width_us": float(pulse.width_us), "gap_us": float(pulse.gap_us)}
    return [
        {"start_time": onset, "stop_time": onset + pulse.duration_us / 1e6}
        | {"channel": channel, "electrode_name": wiring[str(channel)], **shape}
        for onset in train.onsets(record["time"])
        for channel in train.channels
    ]


def _column(name: str, data: Any) -> VectorData:
    return VectorData(name=name, description=_COLUMNS[name], data=data)


def _units(electrodes: Sequence[str], spikes: Sequence[array[float]]) -> Units:
    times = _column("spike_times", np.concatenate([np.sort(train) for train in spikes]))
    ends = VectorIndex(name="spike_times_index", data=np.cumsum([len(train) for train in spikes]), target=times)
    columns = [times, ends, _column("electrode_name", list(electrodes))]
    return Units(name="units", description="Unsorted spikes, with one unit for each electrode.", columns=columns)


def _intervals(name: str, description: str, rows: Sequence[Record]) -> TimeIntervals:
    columns = [_column(key, [row[key] for row in rows]) for key in rows[0]]
    return TimeIntervals(name=name, description=description, columns=columns)
