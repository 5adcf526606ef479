"""Read event recordings: N-MNIST's files, Tonic's arrays, event cameras' files, and SHD's layout of HDF5."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from spikerig.models.encoders.events import MAX_SIDE, Events
from spikerig.support.arrays import Array, as_finite, is_whole
from spikerig.support.errors import InputError
from spikerig.support.hdf5 import read_apart
from spikerig.support.numpy_files import read_arrays

MAX_EVENTS = 2**26  # in one recording; binning that many takes about 3 GB
HDF5_SUFFIXES = (".h5", ".hdf5")

_LATEST_TIME = 2**62  # microseconds
_NMNIST_EVENT_BYTES = 5
# In N-MNIST's format, an "event" in this row says that the clock has wrapped round, after this many microseconds.
_OVERFLOW_ROW = 240
_OVERFLOW_US = 2**13
_UNSTATED_SIDE = 2048  # what faery is told for a file that states no size: the most that EVT's 11 bits can address


class SpikeFile(NamedTuple):
    """A file of recordings in the layout of the Spiking Heidelberg Digits (SHD).

    Attributes:
        recordings: The spikes of each sample.
        labels: Each sample's class number.
        extras: The arrays under `extra/`, such as "speaker" and the classes' names, "keys".
    """

    recordings: list[Events]
    labels: Array
    extras: dict[str, Array]


def read_events(path: Path) -> Events:
    """Read one recording, in the format that its suffix names."""
    suffix = path.suffix.lower()
    if suffix == ".bin":
        return _read_nmnist(path)
    if suffix not in (".npy", ".npz"):
        return _read_camera(path)
    fields = event_fields(read_arrays(path))
    if fields is None:
        raise InputError(f"{path} holds no events. They need the fields t and x, and for a camera also y and p.")
    return _from_fields(fields, path)


def event_fields(content: Array | Mapping[str, Array]) -> Mapping[str, Array] | None:
    """Return the fields of the events in a NumPy file, or None if it holds something else.

    The file has one structured array, as Tonic makes them, or an array for each field.
    """
    arrays = content if isinstance(content, Mapping) else {"": content}
    structured = [array for array in arrays.values() if array.dtype.names]
    if len(structured) == 1:
        arrays = {name: structured[0][name] for name in structured[0].dtype.names or ()}
    has_events = "t" in arrays and "x" in arrays and arrays["x"].ndim == 1
    return arrays if has_events else None


def _from_fields(fields: Mapping[str, Array], origin: object) -> Events:
    """Check the fields t and x, and y and p if there is a y."""
    times = fields["t"]
    _check_count(times.size, origin)
    is_camera = "y" in fields
    if is_camera and "p" not in fields:
        raise InputError(f"The events of {origin} have no polarity, p.")
    for name in "txyp" if is_camera else "tx":
        if as_finite(fields[name], f"The field {name} of {origin}").shape != (times.size,):
            raise InputError(f"The fields of {origin} must each have one value for each event.")
    if not is_whole(times) or max(-float(times.min(initial=0)), float(times.max(initial=0))) > _LATEST_TIME:
        raise InputError(f"The times of {origin} must be whole microseconds. Multiply seconds by 1e6, and round.")

    address = []
    for name in "yx" if is_camera else "x":
        axis = fields[name]
        if not is_whole(axis) or axis.min(initial=0) < 0 or int(axis.max(initial=0)) >= MAX_SIDE:
            raise InputError(f"The field {name} of {origin} must be whole numbers from 0 to {MAX_SIDE - 1}.")
        address.append(axis.astype(np.uint16))
    if is_camera:
        address.insert(0, (fields["p"] > 0).astype(np.uint8))  # OFF is written as 0 or as -1
    return Events(times.astype(np.int64), tuple(address))


def _check_count(n_events: int, origin: object) -> None:
    if n_events > MAX_EVENTS:
        raise InputError(f"{origin} has more than the limit of {MAX_EVENTS:,} events: cut it into shorter recordings.")


def _read_nmnist(path: Path) -> Events:
    """Read events of 5 bytes: x, y, then one bit of polarity and 23 bits of microseconds, big-endian."""
    n_events, n_spare_bytes = divmod(path.stat().st_size, _NMNIST_EVENT_BYTES)
    _check_count(n_events, path)
    if n_spare_bytes or not n_events:
        raise InputError(f"{path} is empty or truncated, or is not in N-MNIST's format of 5 bytes for each event.")
    x, y, high, middle, low = np.fromfile(path, np.uint8).reshape(n_events, _NMNIST_EVENT_BYTES).T
    times = (high & 0x7F).astype(np.int64) << 16 | middle.astype(np.int64) << 8 | low
    is_event = y != _OVERFLOW_ROW
    times += _OVERFLOW_US * np.cumsum(~is_event)
    return Events(times[is_event], (high[is_event] >> 7, y[is_event], x[is_event]))


def _read_camera(path: Path) -> Events:
    """Read a file of AEDAT 4, Prophesee's EVT or DAT, or Event Stream."""
    try:
        import faery
    except ImportError:
        raise InputError(f"Reading {path} needs faery: pip install 'spikerig[cameras]'.") from None

    packets = [np.zeros(0, faery.EVENTS_DTYPE)]
    n_events = 0
    try:
        stream = faery.events_stream_from_file(path, dimensions_fallback=(_UNSTATED_SIDE, _UNSTATED_SIDE))
        width, height = stream.dimensions()
        for packet in stream:
            packets.append(packet)
            n_events += len(packet)
            _check_count(n_events, path)
    except (InputError, PermissionError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # noqa: BLE001 (on a damaged file faery may panic, which is not an Exception)
        raise InputError(f"{path} cannot be read as an event camera's file ({error}): mend it or remove it.") from None
    if not n_events:
        raise InputError(f"{path} holds no events, or is not an event camera's file.")

    table = np.concatenate(packets)
    events = _from_fields({"t": table["t"], "x": table["x"], "y": table["y"], "p": table["on"]}, path)
    states_its_size = (width, height) != (_UNSTATED_SIDE, _UNSTATED_SIDE)
    return events._replace(sensor=(2, height, width)) if states_its_size else events


def read_spike_file(path: Path) -> SpikeFile:
    """Read an HDF5 file that has `spikes/times` in seconds, `spikes/units` and `labels`."""
    return read_apart(_read_spike_file, path)


def _read_spike_file(path: Path) -> SpikeFile:
    import h5py

    try:
        with h5py.File(path, "r") as file:
            times = file["spikes/times"][:]
            units = file["spikes/units"][:]
            labels = file["labels"][:]
            extras = {name: item[()] for name, item in file.get("extra", {}).items() if isinstance(item, h5py.Dataset)}
    except PermissionError:
        raise
    except (OSError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} is not an HDF5 file that has spikes/times, spikes/units and labels.") from None
    if len(times) != len(units):
        raise InputError(f"{path} has times for {len(times):,} samples, but units for {len(units):,}.")

    recordings = []
    for index, (seconds, channels) in enumerate(zip(times, units, strict=True)):
        microseconds = np.rint(np.asarray(seconds, float) * 1e6)  # SHD's 16-bit floats would overflow
        recordings.append(_from_fields({"t": microseconds, "x": np.asarray(channels)}, f"sample {index} of {path}"))
    # Strings of varying length come as objects, which `np.array` turns into bytes.
    plain_extras = {name.lower(): np.array(np.asarray(array).tolist()) for name, array in extras.items()}
    return SpikeFile(recordings, labels, plain_extras)
