"""Read spikes from HDF5: Eglen's layout, Multi Channel Systems' (MCS), and Neurodata Without Borders (NWB)."""

from __future__ import annotations

import itertools
import json
from typing import Any

import numpy as np

from spikerig.support.arrays import Array, as_finite, is_whole
from spikerig.support.errors import InputError
from spikerig.targets.mea.pulses import Pulse
from spikerig.targets.mea.readers.trains import Mark, SpikeTrains, Stimulus

# The tables that `mea export` writes are known by these columns.
_PULSE_COLUMNS = ("start_time", "channel", "electrode_name", "amplitude", "amplitude_unit", "width_us", "gap_us")
_MARK_COLUMNS = ("start_time", "label", "values_json")


def read_hdf5(file: Any) -> SpikeTrains | None:
    """Read an open h5py `file`. Return None if it is in none of the three formats."""
    if "nwb_version" in file.attrs:
        return _read_nwb(file)
    if "McsHdf5ProtocolType" in file.attrs:
        return _read_mcs(file)
    if "sCount" in file and "spikes" in file:
        return _read_eglen(file)
    return None


def _read_eglen(file: Any) -> SpikeTrains:
    """Trust the arrays alone, since the file's `summary.table` may describe electrodes that were since removed."""
    trains = _split(file["spikes"], np.cumsum(file["sCount"]), "spikes")
    numbers = range(1, len(trains) + 1)
    names = [_text(name) for name in np.ravel(file.get("names", numbers))]
    positions = _usable_positions(np.transpose(file["epos"]), len(trains)) if "epos" in file else None
    return SpikeTrains("Eglen HDF5", trains, names, positions=positions)


def _read_nwb(file: Any) -> SpikeTrains:
    """Read the units table as plain HDF5, which needs none of the extensions that the rest of the file may use."""
    if "units/spike_times" not in file:
        raise InputError("It is NWB, but has no units table with spike times: detect or sort its spikes first.")
    units = file["units"]
    trains = _split(units["spike_times"], units["spike_times_index"], "spikes")

    stretches = _stretches(units.get("obs_intervals", np.empty((0, 2))), "obs_intervals")
    observed: tuple[Array, ...] = ()
    if len(stretches):
        rows_by_unit = _split(np.arange(len(stretches)), units["obs_intervals_index"], "obs_intervals")
        if len(rows_by_unit) != len(trains):
            raise InputError(f"It has obs_intervals for {len(rows_by_unit)} units, but holds {len(trains)}.")
        observed = tuple(stretches[rows] for rows in rows_by_unit)

    invalid: Array = np.empty((0, 2))
    if "intervals/invalid_times" in file:
        table = file["intervals/invalid_times"]
        invalid = _stretches(np.column_stack([table["start_time"], table["stop_time"]]), "invalid_times")
    return SpikeTrains(
        format="NWB units",
        trains=trains,
        names=_unit_names(units),
        known_times=stretches.ravel().tolist(),
        observed=observed,
        invalid=invalid,
        positions=_unit_positions(file, len(trains)),
        stimuli=_nwb_stimuli(file),
        marks=_nwb_marks(file),
    )


def _unit_positions(file: Any, n_units: int) -> Array | None:
    """Return the position of each unit's first electrode, if the file has them all."""
    units = file["units"]
    electrodes = file.get("general/extracellular_ephys/electrodes", {})
    if "electrodes" not in units or "rel_x" not in electrodes or "rel_y" not in electrodes:
        return None
    ends = units.get("electrodes_index", np.arange(1, n_units + 1))
    electrodes_by_unit = _split(units["electrodes"], ends, "electrodes of units")
    if not all(len(rows) for rows in electrodes_by_unit):
        return None
    places = np.column_stack([electrodes["rel_x"], electrodes["rel_y"]])
    return _usable_positions(places[[rows[0] for rows in electrodes_by_unit]], n_units)


def _usable_positions(positions: Array, n_channels: int) -> Array | None:
    is_usable = positions.shape == (n_channels, 2) and positions.dtype.kind in "iuf" and np.isfinite(positions).all()
    return positions.astype(float) if is_usable else None


def _nwb_stimuli(file: Any) -> list[Stimulus]:
    stimuli = []
    for time, channel, electrode, amplitude, unit, width, gap in _rows(file, "stimulation", _PULSE_COLUMNS):
        pulse = Pulse(float(amplitude), "uA" if _text(unit) == "uA" else "mV", float(width), float(gap))
        stimuli.append(Stimulus(float(time), int(channel), _text(electrode), pulse))
    return sorted(stimuli, key=lambda stimulus: stimulus.time)


def _nwb_marks(file: Any) -> list[Mark]:
    rows = _rows(file, "marks", _MARK_COLUMNS)
    return [Mark(float(time), _text(label), json.loads(values)) for time, label, values in rows]


def _rows(file: Any, name: str, columns: tuple[str, ...]) -> list[tuple[Any, ...]]:
    """Return the rows of the table of intervals called `name`, or none unless it has all the `columns`."""
    table = file.get(f"intervals/{name}", {})
    if not all(column in table for column in columns):
        return []
    return list(zip(*(table[column][()] for column in columns), strict=True))


def _unit_names(units: Any) -> list[str]:
    """Take the first column of names that tells the units apart. Sorted units can share an electrode."""
    for column in ("unit_name", "electrode_name"):
        names = [_text(name) for name in units.get(column, ())]
        are_distinct = len(set(names)) == len(names)
        if all(names) and are_distinct and len(names) == len(units["id"]):
            return names
    return [_text(number) for number in units["id"]]


def _stretches(rows: Any, name: str) -> Array:
    """Check the table called `name`, whose `rows` are each a start and a stop."""
    if not np.size(rows):
        return np.empty((0, 2))
    stretches = as_finite(np.array(rows, float), f"Its table of {name}")
    if stretches.shape[1:] != (2,) or (stretches[:, 1] < stretches[:, 0]).any():
        raise InputError(f"Each of its {name} must be a start, and a stop that is no earlier.")
    return stretches


def _read_mcs(file: Any) -> SpikeTrains:
    """Read the stream of spike time stamps or, without one, the times of the spikes' cut-outs."""
    streams = _mcs_streams(file, "TimeStampStream", "NeuralSpike")
    read_stream = _mcs_time_stamps
    if not streams:
        streams = _mcs_streams(file, "SegmentStream", "Spike")
        read_stream = _mcs_cutout_times
    if len(streams) != 1:
        raise InputError(f"It has {len(streams)} streams of spike time stamps or cut-outs: export it with exactly one.")
    recording, stream = streams[0]
    trains, names = read_stream(stream)
    start = int(recording.attrs["TimeStamp"]) / 1e6
    duration = int(recording.attrs["Duration"]) / 1e6
    return SpikeTrains("Multi Channel Systems HDF5", trains, names, known_times=(start, start + duration))


def _mcs_streams(file: Any, kind: str, subtype: str) -> list[tuple[Any, Any]]:
    """Return each stream of this `kind` and `subtype`, after the recording that has it."""
    found = []
    for recording in file.get("Data", {}).values():
        for stream in recording.get(kind, {}).values():
            if _text(stream.attrs["DataSubType"]) == subtype:
                found.append((recording, stream))
    return found


def _mcs_time_stamps(stream: Any) -> tuple[list[Array], list[str]]:
    """Return the trains and the names in a stream that has an "entity" of time stamps for each channel."""
    trains = []
    names = []
    for entity in sorted(stream["InfoTimeStamp"][()], key=lambda entity: entity["TimeStampEntityID"]):
        unit = _text(entity["Unit"])
        if unit != "s":
            raise InputError(f"Its time stamps are in '{unit}', not in seconds.")
        stamps = stream.get(f"TimeStampEntity_{entity['TimeStampEntityID']}", ())
        stamps_per_second = 10.0 ** -int(entity["Exponent"])
        trains.append(np.ravel(stamps) / stamps_per_second)
        names.append(_text(entity["SourceChannelLabels"]))
    return trains, names


def _mcs_cutout_times(stream: Any) -> tuple[list[Array], list[str]]:
    """Return the trains and the names in a stream of cut-outs. Each has the time of its spike, in microseconds."""
    sources = stream["SourceInfoChannel"][()] if "SourceInfoChannel" in stream else ()
    labels = {str(source["ChannelID"]): _text(source["Label"]) for source in sources}
    trains = []
    names = []
    for segment in sorted(stream["InfoSegment"][()], key=lambda segment: segment["SegmentID"]):
        trains.append(np.ravel(stream.get(f"SegmentData_ts_{segment['SegmentID']}", ())) / 1e6)
        channel = _text(segment["SourceChannelIDs"])
        names.append(labels.get(channel) or _text(segment["Label"]) or channel)
    return trains, names


def _split(values: Any, ends: Any, what: str) -> list[Array]:
    """Split `values` at the cumulative `ends`: [2, 5] gives [0:2] and [2:5]. `what` names the values in an error."""
    values = np.ravel(values)
    edges = np.concatenate([[0], np.ravel(ends)])  # this also widens the ends, which may be as narrow as uint8
    if not is_whole(edges) or (np.diff(edges) < 0).any() or edges[-1] != len(values):
        raise InputError(f"Its index does not add up to its {len(values):,} {what}.")
    return [values[start:end] for start, end in itertools.pairwise(edges.astype(np.int64))]


def _text(value: object) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return text.strip()
