"""Take spikes from the objects of Neo and SpikeInterface. Neither library is imported unless the caller has done so.

A *sorting* is SpikeInterface's set of spike trains. In both libraries, a *segment* is an unbroken stretch of time.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from spikerig.support.arrays import Array
from spikerig.support.errors import InputError
from spikerig.support.notices import notify
from spikerig.support.text import counted
from spikerig.targets.mea.readers.trains import SpikeTrains, split_by_channel

HOW_TO_DETECT = (
    "Give --detect 5 to take each peak of 5 times the noise for a spike, or sort it with SpikeInterface, "
    "and read the sorting."
)
_BAND_HZ = (300.0, 3000.0)  # what is kept of raw voltages, before spikes are detected


def read_object(source: Any, segment: int | None, detect: float | None) -> SpikeTrains:
    """Read a sorting, an analyzer or a recording of SpikeInterface, or spike trains, a segment or a block of Neo."""
    if _is_a(source, "spikeinterface.core", "BaseRecording"):
        if detect is None:
            raise InputError(f"It holds raw voltages, and no spike times. {HOW_TO_DETECT}")
        return detect_spikes(source, detect, segment)
    if detect is not None:
        raise InputError("--detect is for raw voltages, and this holds none that spikerig can read.")
    if _is_a(source, "spikeinterface.core", "SortingAnalyzer"):
        return from_sorting(source.sorting, segment, analyzer=source)
    if _is_a(source, "spikeinterface.core", "BaseSorting"):
        return from_sorting(source, segment)
    if _is_a(source, "neo", "Block"):
        return from_neo(source.segments[choose_segment(len(source.segments), segment)].spiketrains)
    choose_segment(1, segment)
    if _is_a(source, "neo", "Segment"):
        return from_neo(source.spiketrains)
    if _is_a(source, "neo", "SpikeTrain"):
        return from_neo([source])
    trains = list(source) if isinstance(source, Iterable) else []
    if trains and all(_is_a(train, "neo", "SpikeTrain") or _is_proxy(train) for train in trains):
        return from_neo(trains)
    raise InputError("It is neither a path, nor a sorting of SpikeInterface, nor spike trains of Neo.")


def choose_segment(n_segments: int, segment: int | None) -> int:
    """Return the index of the segment to read. Segments can share a clock or each start at 0, so none are joined."""
    if segment is None and n_segments > 1:
        raise InputError(f"It has {n_segments} segments: choose one with --segment, from 0 to {n_segments - 1}.")
    if not 0 <= (segment or 0) < n_segments:
        raise InputError(f"It has {counted(n_segments, 'segment')}, counted from 0, and so no segment {segment or 0}.")
    return segment or 0


def from_neo(spike_trains: Iterable[Any], format_name: str = "Neo spike trains") -> SpikeTrains:
    """Convert Neo's `spike_trains`, in any unit of time. Each was observed from its `t_start` to its `t_stop`."""
    loaded = [train.load() if _is_proxy(train) else train for train in spike_trains]
    return named_trains(
        format_name,
        trains=[_seconds(train.times) for train in loaded],
        names=_neo_names(loaded),
        spans=[(float(_seconds(train.t_start)), float(_seconds(train.t_stop))) for train in loaded],
    )


def _neo_names(trains: Sequence[Any]) -> list[object]:
    """Return the trains' names, or their ids if only those differ. Plexon's units share their channel's name."""
    names = [train.name for train in trains]
    ids = [train.annotations.get("id") for train in trains]
    if len(set(names)) < len(names) and all(ids) and len(set(map(str, ids))) == len(ids):
        return ids
    return names


def named_trains(
    format_name: str, trains: Sequence[Array], names: Sequence[object], spans: Sequence[tuple[float, float]]
) -> SpikeTrains:
    """Give each of the `trains` a name of its own, and its span as the time in which it was observed."""
    labels = [str(name).strip() if name else str(index) for index, name in enumerate(names)]
    n_uses = Counter(labels)
    labels = [label if n_uses[label] == 1 else f"{label} #{index}" for index, label in enumerate(labels)]
    observed = tuple(np.array([span]) for span in spans)
    return SpikeTrains(format_name, trains, labels, np.ravel(spans).tolist(), observed)


def from_sorting(
    sorting: Any, segment: int | None, format_name: str = "SpikeInterface sorting", analyzer: Any = None
) -> SpikeTrains:
    """Convert a `sorting`, without its units that are labelled as noise. An `analyzer` adds positions and duration."""
    index = choose_segment(sorting.get_num_segments(), segment)
    quality = sorting.get_property("quality")  # where SpikeInterface puts the labels of phy and of Klusta
    is_kept = np.ones(sorting.get_num_units(), bool)
    if quality is not None:
        is_kept = np.char.lower(quality.astype(str)) != "noise"
    if not is_kept.all():
        notify(f"Left out, since the sorting labels them as noise: {counted(int((~is_kept).sum()), 'unit')}.")
    units = sorting.unit_ids[is_kept]
    trains = [sorting.get_unit_spike_train(unit, segment_index=index, return_times=True) for unit in units]

    known_times: Sequence[float] = ()
    if sorting.has_recording():
        start = sorting.get_start_time(index)
        known_times = (start, start + sorting.get_num_samples(index) / sorting.sampling_frequency)
    elif analyzer is not None:
        start = sorting.get_start_time(index)
        known_times = (start, start + analyzer.get_num_samples(index) / sorting.sampling_frequency)
    positions = _unit_positions(sorting, analyzer)
    return SpikeTrains(
        format=format_name,
        trains=trains,
        names=[str(unit) for unit in units],
        known_times=known_times,
        positions=None if positions is None else positions[is_kept],
    )


def detect_spikes(recording: Any, threshold: float, segment: int | None, format_name: str = "Raw") -> SpikeTrains:
    """Find the negative peaks of a raw `recording` that exceed `threshold` times each channel's noise."""
    from spikeinterface import get_noise_levels, preprocessing
    from spikeinterface.sortingcomponents.peak_detection import detect_peaks

    if not 0 < threshold < np.inf:
        raise InputError(f"--detect takes a positive multiple of the noise, such as 5, not {threshold}.")
    low_hz, high_hz = _BAND_HZ
    if recording.sampling_frequency <= 2 * high_hz:
        raise InputError(f"It was sampled at {recording.sampling_frequency:g} Hz, which is too slow to show spikes.")
    recording = recording.select_segments([choose_segment(recording.get_num_segments(), segment)])
    voltages = preprocessing.astype(recording, "float32")  # the filter takes no unsigned samples
    filtered = preprocessing.bandpass_filter(voltages, freq_min=low_hz, freq_max=high_hz)
    jobs = {"n_jobs": 1, "progress_bar": False, "chunk_memory": "100M"}
    noise = get_noise_levels(filtered, return_in_uV=False, random_slices_kwargs={"seed": 0}, **jobs)
    settings = {"peak_sign": "neg", "detect_threshold": threshold, "noise_levels": noise}
    peaks = detect_peaks(filtered, method="by_channel", method_kwargs=settings, job_kwargs=jobs)

    times = recording.sample_index_to_time(peaks["sample_index"])
    start = recording.get_start_time()
    return SpikeTrains(
        format=f"{format_name} voltages, with spikes detected at {threshold:g} times the noise",
        trains=split_by_channel(np.asarray(times, float), peaks["channel_index"], recording.get_num_channels()),
        names=[str(channel) for channel in recording.channel_ids],
        known_times=(start, start + recording.get_duration()),
        positions=recording.get_channel_locations() if recording.has_channel_location() else None,
    )


def _unit_positions(sorting: Any, analyzer: Any) -> Array | None:
    if analyzer is not None and analyzer.has_extension("unit_locations"):
        locations = analyzer.get_extension("unit_locations").get_data()
    else:
        locations = sorting.get_property("location")
    if np.ndim(locations) != 2 or locations.shape[1] < 2 or locations.dtype.kind not in "iuf":
        return None
    return np.array(locations[:, :2], float) if np.isfinite(locations[:, :2]).all() else None


def _seconds(quantity: Any) -> Array:
    """Return a quantity of time in seconds. It is widened first, since it may be in float32 or whole numbers."""
    seconds_per_unit = float(quantity.units.rescale("s").magnitude)
    magnitude: Array = np.asarray(quantity.magnitude, float)
    return magnitude * seconds_per_unit


def _is_a(source: object, module: str, class_name: str) -> bool:
    return module in sys.modules and isinstance(source, getattr(sys.modules[module], class_name))


def _is_proxy(source: object) -> bool:
    """Tell whether `source` is a spike train that Neo has not yet loaded."""
    return _is_a(source, "neo.io.proxyobjects", "SpikeTrainProxy")
