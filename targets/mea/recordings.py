"""Spike times from the files that MEA labs have. See `docs/recordings.md`."""

from __future__ import annotations

import codecs
import csv
import itertools
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from spikerig.support.arrays import Array, as_finite, frozen
from spikerig.support.delimited import GZIP_START
from spikerig.support.errors import InputError
from spikerig.support.files import existing_file
from spikerig.support.hdf5 import read_apart
from spikerig.targets.mea import log
from spikerig.targets.mea.intervals import Intervals
from spikerig.targets.mea.readers import hdf5, library_files, library_objects, logs, tables
from spikerig.targets.mea.readers.positions import read_positions, well_of
from spikerig.targets.mea.readers.trains import Mark, SpikeTrains, Stimulus, split_by_channel

__all__ = ["ACTIVE_HZ", "SpikeRecording", "read_spikes", "well_of"]

ACTIVE_HZ = 5 / 60  # the usual bar for an active electrode: five spikes a minute
# What the parsers raise for a damaged file.
_DAMAGE_ERRORS = (OSError, csv.Error, AttributeError, KeyError, OverflowError, RuntimeError, TypeError, ValueError)
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_FIRST_BYTES = 2**14  # of a file, which show whether it is text
_CHUNK = 2**20  # spikes that are worked on at once, to keep temporary arrays small


@dataclass(frozen=True, eq=False)
class SpikeRecording:
    """The spikes of a recorded culture. All times are in seconds on the file's own clock, which need not begin at 0.

    Attributes:
        times: The time of each spike, in order.
        channels: The channel of each spike, as an index into `names`.
        names: The name of each channel, which is an electrode or a sorted unit.
        start: When the recording begins.
        end: When it ends.
        format: The name of the file's format.
        observed: For each channel, a row of start and stop for each stretch in which it was recorded.
            It is empty if each was recorded throughout.
        invalid: A row of start and stop for each stretch in which no channel could be heard.
        positions: A row of x and y for each channel, in micrometres, or None if they are unknown.
        stimuli: Each pulse on each electrode, in order.
        marks: The events that a protocol marked, in order.
    """

    times: Array
    channels: Array
    names: tuple[str, ...]
    start: float
    end: float
    format: str = ""
    observed: tuple[Array, ...] = ()
    invalid: Array = field(default_factory=lambda: np.empty((0, 2)))
    positions: Array | None = None
    stimuli: tuple[Stimulus, ...] = ()
    marks: tuple[Mark, ...] = ()

    @property
    def duration(self) -> float:
        """The recording's length in seconds."""
        return self.end - self.start

    @property
    def counts(self) -> Array:
        """The number of spikes on each channel."""
        return np.bincount(self.channels, minlength=len(self.names))

    @property
    def observed_seconds(self) -> Array:
        """How long each channel was observed, less the invalid time."""
        invalid = Intervals(self.invalid)
        seconds = np.zeros(len(self.names))
        for observed, channels in self.observed_groups():
            seconds[channels] = observed.seconds - invalid.overlap(observed)
        return seconds

    @property
    def rates(self) -> Array:
        """Each channel's mean rate in Hz, over the time in which it was observed. It is NaN if that time is zero."""
        counts = np.bincount(self.channels[self.is_observed], minlength=len(self.names))
        seconds = self.observed_seconds
        return np.asarray(counts / np.where(seconds > 0, seconds, math.nan))

    @cached_property
    def is_observed(self) -> Array:
        """For each spike, whether it came while its channel was observed, and outside the invalid time."""
        invalid = Intervals(self.invalid)
        groups = self.observed_groups()
        result = np.empty(len(self.times), bool)
        for first in range(0, len(self.times), _CHUNK):
            chunk = slice(first, first + _CHUNK)
            times = self.times[chunk]
            is_valid = ~invalid.holds(times, with_edges=False)
            spikes_by_channel = split_by_channel(np.arange(len(times)), self.channels[chunk], len(self.names))
            for observed, channels in groups:
                spikes = np.concatenate([spikes_by_channel[channel] for channel in channels])
                is_valid[spikes] &= observed.holds(times[spikes])
            result[chunk] = is_valid
        return frozen(result)

    @property
    def wells(self) -> list[str]:
        """The wells of a plate that have a channel, in order. Other arrays have none."""
        wells = set(filter(None, map(well_of, self.names)))
        return sorted(wells, key=lambda well: (well[0], int(well[1:])))

    def observed_groups(self) -> list[tuple[Intervals, list[int]]]:
        """Return each distinct set of stretches in which channels were observed, with the indices of those channels."""
        throughout = np.array([[self.start, self.end]])
        channels_by_rows: dict[bytes, list[int]] = {}
        for channel, rows in enumerate(self.observed or [throughout] * len(self.names)):
            channels_by_rows.setdefault(np.asarray(rows, float).tobytes(), []).append(channel)
        return [(Intervals(np.frombuffer(rows)), channels) for rows, channels in channels_by_rows.items()]

    def to_neo(self) -> list[Any]:
        """Return a Neo `SpikeTrain` for each channel, from `start` to `end`, as Elephant's analyses take them."""
        try:
            from neo import SpikeTrain
        except ImportError:
            raise InputError("This needs Neo: pip install 'spikerig[ephys]'.") from None
        trains = split_by_channel(self.times, self.channels, len(self.names))
        span = {"units": "s", "t_start": self.start, "t_stop": self.end}
        return [SpikeTrain(train, name=name, **span) for train, name in zip(trains, self.names, strict=True)]

    def well(self, well: str) -> SpikeRecording:
        """Keep one `well` of a plate, such as "D3", whose electrodes have names such as "D3_31".

        Each well is its own culture.
        """
        is_kept_channel = np.array([well_of(name) == well.upper() for name in self.names], bool)
        if not is_kept_channel.any():
            if not self.wells:
                raise InputError(f"The recording has no well '{well}'. It has none.")
            raise InputError(f"The recording has no well '{well}'. It has: {', '.join(self.wells)}.")
        is_kept_spike = is_kept_channel[self.channels]
        new_index = np.cumsum(is_kept_channel) - 1
        return replace(
            self,
            times=frozen(self.times[is_kept_spike]),
            channels=frozen(new_index[self.channels[is_kept_spike]]),
            names=tuple(itertools.compress(self.names, is_kept_channel)),
            observed=tuple(itertools.compress(self.observed, is_kept_channel)),
            positions=None if self.positions is None else self.positions[is_kept_channel],
            stimuli=tuple(each for each in self.stimuli if well_of(each.electrode) in (well.upper(), None)),
        )


def read_spikes(
    source: str | os.PathLike[str] | Any,
    *,
    time_unit: str | None = None,
    encoding: str | None = None,
    positions: str | os.PathLike[str] | None = None,
    reader: str | None = None,
    segment: int | None = None,
    detect: float | None = None,
    stream: str | None = None,
) -> SpikeRecording:
    """Read the spikes of a file, a folder, a log, a sorting of SpikeInterface, or spike trains of Neo.

    Args:
        source: A path, or an object of one of those libraries.
        time_unit: For a table whose header does not say: "s", "ms", "us", or a sampling rate such as "20kHz".
        encoding: For a table that is not UTF-8, its encoding.
        positions: A table with the columns channel, x and y, in micrometres.
        reader: The reader to use: SpikeInterface's, such as "phy", or Neo's, such as "PlexonIO".
        segment: Which segment to read, from 0, where a library finds several.
        detect: For raw voltages, the multiple of each channel's noise that makes a negative peak a spike.
        stream: For raw voltages in several streams, such as MaxWell's wells, the id of one.

    Example:
        >>> rates = read_spikes("plate_spike_list.csv").well("D3").rates
    """
    table_options = {"time-unit": time_unit, "encoding": encoding}
    library_options = {"reader": reader, "segment": segment, "detect": detect, "stream": stream}
    if detect is None:
        _refuse({"stream": stream}, "raw voltages, with --detect")
    if not isinstance(source, str | os.PathLike):
        with _naming(f"The {type(source).__name__}"):
            _refuse(table_options | {"reader": reader, "stream": stream}, "files")
            recording = _merge(library_objects.read_object(source, segment, detect))
    else:
        path = Path(source) if Path(source).is_dir() else existing_file(source)
        kind = "library" if reader else _kind_of(path)
        # A damaged HDF5 file can crash or hang the library, so another process reads it.
        trains = read_apart(_read_hdf5, path) if kind == "hdf5" else None
        if kind == "log":
            trains = logs.read_contents(path).spikes
        with _naming(path):
            if kind != "table":
                _refuse(table_options, "tables of text")
            if kind == "table" or trains:
                _refuse(library_options, "files that Neo or SpikeInterface reads")
            if kind == "table":
                trains = tables.read_table(path, time_unit, encoding)
            recording = _merge(trains or library_files.read_with_library(path, reader, segment, detect, stream))
    if positions is not None:
        return replace(recording, positions=read_positions(positions, recording.names))
    return recording


def _kind_of(path: Path) -> str:
    """Tell from its content whether `path` is "hdf5", a "log", a "table", or for a "library" to read."""
    import h5py

    if path.is_dir():
        return "library"
    if h5py.is_hdf5(path):
        return "hdf5"
    with path.open("rb") as file:
        start = file.read(_FIRST_BYTES)
    if start.startswith(f'{{"format":"{log.FORMAT}"'.encode()):
        return "log"
    is_text = b"\0" not in start or start.startswith((GZIP_START, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "table" if is_text or path.suffix.lower() in _TABLE_SUFFIXES else "library"


def _read_hdf5(path: Path) -> SpikeTrains | None:
    import h5py

    with _naming(path), h5py.File(path, "r") as file:
        return hdf5.read_hdf5(file)


def _refuse(options: dict[str, Any], use: str) -> None:
    """Refuse any of the `options` that was given, since it would have no effect. `use` says what they are for."""
    for name, value in options.items():
        if value is not None:
            raise InputError(f"--{name} is only for {use}.")


@contextmanager
def _naming(source: object) -> Iterator[None]:
    """Put the name of the `source` before a reader's error."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    except PermissionError:  # an OSError, but no sign of damage
        raise
    except _DAMAGE_ERRORS as error:
        raise InputError(f"{source} is truncated or damaged ({error}).") from None


def _merge(file: SpikeTrains) -> SpikeRecording:
    """Merge the channels' spike trains. The recording's start and end enclose every spike and `file.known_times`."""
    if len(file.names) != len(file.trains):
        raise InputError(f"It names {len(file.names)} channels, but holds {len(file.trains)}.")
    times = as_finite(np.concatenate([np.empty(0), *file.trains]), "Its list of spike times")
    counts = np.array([len(train) for train in file.trains], int)
    channels = np.repeat(np.arange(len(counts), dtype=np.int32), counts)[np.argsort(times, kind="stable")]
    times.sort()
    for array in (times, channels):
        array.flags.writeable = False

    covered = set(as_finite(np.array(file.known_times, float), "Its duration"))
    if len(times):
        covered |= {times.min(), times.max()}
    if len(covered) < 2:  # a lone spike spans nothing, so count from 0
        covered.add(0.0)
    return SpikeRecording(
        times=times,
        channels=channels,
        names=tuple(file.names),
        start=float(min(covered)),
        end=float(max(covered)),
        format=file.format,
        observed=file.observed,
        invalid=file.invalid,
        positions=file.positions,
        stimuli=tuple(file.stimuli),
        marks=tuple(file.marks),
    )
