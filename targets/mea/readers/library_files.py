"""Read files and folders through Neo and SpikeInterface, which the extra `ephys` installs.

A *reader* is one of SpikeInterface's readers of sortings, named as in "phy", or one of Neo's, named as in "PlexonIO".
Neo's readers of MaxWell, 3Brain and Intan give only raw voltages, in which SpikeInterface can then detect spikes.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from spikerig.support.errors import InputError
from spikerig.support.notices import notify
from spikerig.support.text import counted
from spikerig.targets.mea.readers import library_objects
from spikerig.targets.mea.readers.trains import FORMATS, SpikeTrains

_SORTING_BY_SUFFIX = {".npz": "npz"}
_NEVER_USED = {"PickleIO", "ExampleIO"}  # the first runs code from its file, and the second makes up its data
_INTAN_AMPLIFIERS = "0"  # the id of the stream that has the electrodes
_MAX_REASON = 200  # characters of a library's error that are shown


def read_with_library(
    path: Path, reader: str | None, segment: int | None, detect: float | None, stream: str | None
) -> SpikeTrains:
    """Read the file or folder at `path`. The other arguments are those of `read_spikes`."""
    if not (find_spec("neo") and find_spec("spikeinterface")):
        raise InputError(
            "It is not a format that spikerig reads by itself. Neo and SpikeInterface read many more: "
            "pip install 'spikerig[ephys]'."
        )
    sorting_reader = reader.lower() if reader else _sorting_reader(path)
    if sorting_reader and detect is None and sorting_reader in _sorting_readers():
        with _explaining(f"SpikeInterface's reader '{sorting_reader}'"):
            sorting = _sorting_readers()[sorting_reader](path)
            if sorting_reader in ("phy", "kilosort"):
                sorting = _with_unlabelled_clusters(sorting, path)
            return library_objects.from_sorting(sorting, segment, f"SpikeInterface ({sorting_reader})")

    io = _open_with_neo(path, reader)
    name = type(io).__name__
    with _explaining(f"Neo's {name}"):
        if detect is not None:
            recording = _open_raw(name, path, stream)
            return library_objects.detect_spikes(recording, detect, segment, name.removesuffix("IO"))
        return _read_neo(io, segment)


def _sorting_readers() -> dict[str, Any]:
    """Return SpikeInterface's readers of sortings that need nothing but a path."""
    from spikeinterface.core import NumpyFolderSorting
    from spikeinterface.extractors.extractor_classes import sorting_extractor_full_dict

    readers = {"folder": NumpyFolderSorting}
    for name, read in sorting_extractor_full_dict.items():
        parameters = inspect.signature(read).parameters.values()
        required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
        if len(required) == 1 and "path" in required[0]:
            readers[name] = read
    return readers


def _sorting_reader(path: Path) -> str | None:
    if (path / "spike_times.npy").is_file():
        if not (path / "params.py").is_file():
            raise InputError("It has phy's spike_times.npy, but not the params.py that gives their sampling rate.")
        return "phy"
    if (path / "numpysorting_info.json").is_file():
        return "folder"
    if path.name == "spike_times.npy":
        raise InputError("It is one file of a folder that phy or Kilosort wrote: name the folder.")
    return _SORTING_BY_SUFFIX.get(path.suffix.lower())


def _with_unlabelled_clusters(sorting: Any, folder: Path) -> Any:
    """Put back the clusters that phy's tables do not list, which SpikeInterface drops without a word.

    Those are the ones that nobody has yet labelled. All units then have phy's own numbers.
    """
    from spikeinterface.core import NumpySorting

    clusters_file = folder / "spike_clusters.npy"
    clusters = np.load(clusters_file if clusters_file.is_file() else folder / "spike_templates.npy").ravel()
    samples = np.load(folder / "spike_times.npy").ravel().astype(np.int64)
    whole = NumpySorting.from_samples_and_labels([samples], [clusters], sorting.sampling_frequency)
    qualities = sorting.get_property("quality")
    if qualities is not None:
        by_cluster = dict(zip(sorting.get_property("original_cluster_id").tolist(), qualities, strict=True))
        whole.set_property("quality", [by_cluster.get(unit, "unsorted") for unit in whole.unit_ids.tolist()])
    return whole


def _open_with_neo(path: Path, reader: str | None) -> Any:
    """Open `path` with the `reader` that was named, or else with the first of Neo's for its suffix that can."""
    import neo.io

    if reader:
        by_name = {io.__name__.lower(): io for io in neo.io.iolist if io.__name__ not in _NEVER_USED}
        io = by_name.get(reader.lower()) or by_name.get(f"{reader.lower()}io")
        if io is None:
            raise InputError(
                f"There is no reader '{reader}'. SpikeInterface has {', '.join(sorted(_sorting_readers()))}. "
                "Neo's are named as in neo.io, such as PlexonIO."
            )
        with _explaining(f"Neo's {io.__name__}"):
            return _open(io, path)

    try:
        candidates = neo.io.list_candidate_ios(path)
    except ValueError:  # no reader has its suffix
        candidates = []
    reasons = []
    for io in candidates:
        # Only a reader that parses a header can tell that a file is not its own. Others take any bytes for data.
        checks_header = hasattr(io, "parse_header") and io.__name__ != "RawBinarySignalIO"
        if checks_header and io.__name__ not in _NEVER_USED:
            try:
                with _explaining(f"Neo's {io.__name__}"):
                    return _open(io, path)
            except InputError as error:
                reasons.append(str(error))
    raise InputError(" ".join([f"It is not {FORMATS}.", *reasons, "--reader names a library's reader."]))


def _open(io: Any, path: Path) -> Any:
    """Open `path` with the class `io`. Some of Neo's readers take only a folder, and then read all of it."""
    if io.mode == "dir" and path.is_file():
        raise InputError(f"Neo's {io.__name__} reads a whole folder: name the folder.")
    return io(str(path))


def _read_neo(io: Any, segment: int | None) -> SpikeTrains:
    """Read the spike trains of one segment. Voltages are left on the disk where the reader can do that."""
    blocks = io.read(lazy=io.support_lazy)
    segments = [each for block in blocks for each in block.segments]
    if not any(len(each.spiketrains) for each in segments):
        has_voltages = any(each.analogsignals for each in segments)
        advice = f" {library_objects.HOW_TO_DETECT}" if has_voltages else ""
        raise InputError(f"Neo's {type(io).__name__} finds no spike times in it.{advice}")
    trains = list(segments[library_objects.choose_segment(len(segments), segment)].spiketrains)

    # NeuroExplorer keeps a unit's waveforms as a further variable, which Neo gives as a second train.
    names = {train.name for train in trains}
    is_copy = [str(train.name).endswith("_wf") and str(train.name).removesuffix("_wf") in names for train in trains]
    if any(is_copy):
        notify(f"Left out, since they repeat units with their waveforms: {counted(sum(is_copy), 'train')} named *_wf.")
    kept = [trains[index] for index in np.flatnonzero(np.logical_not(is_copy))]
    return library_objects.from_neo(kept, f"Neo ({type(io).__name__})")


def _open_raw(io_name: str, path: Path, stream: str | None) -> Any:
    """Open the raw voltages with SpikeInterface's wrapper of the Neo reader called `io_name`."""
    from spikeinterface.extractors.neoextractors import neo_recording_class_dict

    name = io_name.removesuffix("IO").lower()
    if name not in neo_recording_class_dict:
        raise InputError(f"SpikeInterface reads no raw voltages through Neo's {io_name}, so --detect cannot be used.")
    extractor = neo_recording_class_dict[name]
    stream_names, stream_ids = extractor.get_streams(path)
    if name == "intan" and stream is None:
        stream = _INTAN_AMPLIFIERS
    if stream not in stream_ids and (stream is not None or len(stream_ids) > 1):
        choices = ", ".join(f"{key} ({title})" for key, title in zip(stream_ids, stream_names, strict=True))
        raise InputError(f"Choose one of its streams with --stream: {choices}.")
    # By default, MaxWell's reader downloads and installs a compiled plug-in. That is the user's to do.
    options = {"install_maxwell_plugin": False} if name == "maxwell" else {}
    return extractor(path, stream_id=stream, **options)


@contextmanager
def _explaining(reader: str) -> Iterator[None]:
    """Turn whatever a library raises for a file, which can be any kind of error, into one that names the `reader`."""
    try:
        yield
    except (InputError, MemoryError, PermissionError):
        raise
    except Exception as error:  # noqa: BLE001
        reason = " ".join(str(error).split())[:_MAX_REASON]
        raise InputError(f"{reader} cannot read it ({type(error).__name__}: {reason}).") from None
