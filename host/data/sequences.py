"""Load a data set as sequences: sounds, event recordings, or arrays whose second axis is time.

The samples come out encoded, ready for a network's input. Data for a new network gets an encoder that suits its
training split. Data for an existing network goes through that network's own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from spikerig.host.data import datasets, events, folders, front_ends, readers, sample_files, sounds
from spikerig.host.data.datasets import Dataset
from spikerig.host.data.front_ends import FrontEnd as FrontEnd
from spikerig.host.data.groups import Grouping, as_text
from spikerig.host.data.readers import RawData, RawSplit
from spikerig.host.data.splits import Clips, Split
from spikerig.models.encoders import Delta, Encoder, EventBins, LogMel, Resize, Signal
from spikerig.models.encoders.events import Events
from spikerig.models.ir.network import Network
from spikerig.support import progress
from spikerig.support.errors import InputError
from spikerig.support.numpy_files import read_arrays

Item = TypeVar("Item")

_EXAMPLES = 100  # recordings from which the bins and the clipping are chosen
_MOST_EXAMPLE_EVENTS = 2**23


def load_sequences(
    source: str, front_end: FrontEnd | None = None, grouping: Grouping | None = None, encoder: Encoder | None = None
) -> Dataset:
    """Read a data set as sequences. If it has no test split, make one of a fixed fifth of it.

    Args:
        source: An `.npz` or HDF5 file, a folder of class folders or of HDF5 files, or pictures, which go row by row.
        front_end: Choices for the new encoder.
        grouping: How to find the groups, such as speakers, that no split may divide.
        encoder: An existing network's encoder, to use in place of a new one.

    Example:
        >>> data = load_sequences("spoken_digits", grouping=Grouping("_(.+)_", test=["jackson"]))
        >>> x, y, lengths = data.train.batch(np.arange(32))
    """
    return _read_sequences(source, front_end or FrontEnd(), grouping, encoder).divided()


def load_for(net: Network, source: str, grouping: Grouping | None = None) -> Dataset:
    """Read a data set as `read_for` does. If it has no test split, make one of a fixed fifth of it."""
    return read_for(net, source, grouping).divided()


def read_for(net: Network, source: str, grouping: Grouping | None = None) -> Dataset:
    """Read a data set as `net` takes it, as pictures or as sequences, with the splits that it comes with."""
    shape = next(iter(net.inputs.values())).shape
    takes_stills = isinstance(net.encoder, Resize) and not net.encoder.by_rows
    if net.encoder and not takes_stills:
        return _read_sequences(source, FrontEnd(), grouping, net.encoder)
    path = Path(source)
    if source in datasets.BUILT_IN or not path.is_file() or path.suffix.lower() in events.HDF5_SUFFIXES:
        return datasets.read_data(source, shape, grouping=grouping)

    raw = readers.read_npz_data(path, may_only_test=True)
    stored_shape = raw.splits[0].samples.shape
    if stored_shape[2:] == shape and stored_shape[1:] != shape:
        return datasets.assemble(raw._replace(has_steps=True), path, grouping)
    return datasets.assemble(readers.as_pictures(raw, shape, path), path, grouping)


def _read_sequences(source: str, front_end: FrontEnd, grouping: Grouping | None, encoder: Encoder | None) -> Dataset:
    path = Path(source)
    if source in datasets.BUILT_IN or isinstance(encoder, Resize) or readers.is_idx_folder(path):
        return _read_rows(source, front_end, grouping, encoder)
    if spike_files := readers.hdf5_files(path):
        return datasets.assemble(_read_spike_files(spike_files, front_end, encoder), path, grouping)
    if path.is_file():
        raw = readers.read_npz_data(path, may_only_test=encoder is not None)
        splits = [split._replace(samples=sample_files.with_channels(split.samples, 2, path)) for split in raw.splits]
        return _encode_signals(raw._replace(splits=splits), path, front_end, grouping, encoder)
    datasets.check_folder(source)

    kinds = sample_files.kinds_for(encoder) if encoder else (folders.SOUNDS, folders.EVENTS, folders.ARRAYS)
    found = folders.list_class_folders(path, kinds)
    first_file = found.splits[0].paths[0]
    if found.kind == folders.PICTURES:
        return _read_rows(source, front_end, grouping, encoder)
    if found.kind == folders.SOUNDS:
        return datasets.assemble(_read_sounds(found, path, front_end, encoder), path, grouping)
    if found.kind == folders.EVENTS or events.event_fields(read_arrays(first_file)):
        return datasets.assemble(_read_recordings(found, path, front_end, encoder), path, grouping)
    step_shape = sample_files.read_signal(first_file).shape[1:]
    raw = _read_files(found, partial(sample_files.read_signal, step_shape=step_shape), step_shape)
    return _encode_signals(raw, path, front_end, grouping, encoder)


def _read_files(found: folders.ClassFolders, read: Callable[[Path], object], step_shape: tuple[int, ...]) -> RawData:
    """Read each file as one clip."""
    splits = []
    for paths, labels in found.splits:
        clips = Clips([read(path) for path in progress.track(paths, "Reading the data")], step_shape)
        splits.append(RawSplit(clips, np.array(labels), clips.lengths, paths))
    return RawData(splits, found.classes, has_steps=True)


def _read_sounds(found: folders.ClassFolders, root: Path, front_end: FrontEnd, encoder: Encoder | None) -> RawData:
    if encoder is None:
        lowest_rate = min(sounds.sample_rate(path) for split in found.splits for path in split.paths)
        encoder = front_ends.log_mel_for(lowest_rate, front_end)
    if not isinstance(encoder, LogMel):
        raise sample_files.wrong_kind(root, folders.SOUNDS, encoder)
    return _read_files(found, partial(sounds.encode_sound, encoder=encoder), encoder.shape)._replace(encoder=encoder)


def _read_recordings(found: folders.ClassFolders, root: Path, front_end: FrontEnd, encoder: Encoder | None) -> RawData:
    """Read files of events. A new encoder takes a pass of its own, so that the events are never all in memory."""
    if encoder is None:
        paths = [path for split in found.splits for path in split.paths]
        sensor = front_ends.common_sensor(map(events.read_events, progress.track(paths, "Sizing the sensor")))
        encoder = front_ends.event_bins_for(_examples(found.splits[0].paths, events.read_events), sensor, front_end)
    if not isinstance(encoder, EventBins):
        raise sample_files.wrong_kind(root, folders.EVENTS, encoder)
    raw = _read_files(found, partial(sample_files.encode_recording, encoder=encoder), encoder.shape)
    return raw._replace(encoder=encoder)


def _examples(items: Sequence[Item], read: Callable[[Item], Events]) -> list[Events]:
    """Read some recordings that are picked at random, and always the same."""
    examples = []
    n_events = 0
    for index in np.random.default_rng(0).permutation(len(items))[:_EXAMPLES]:
        examples.append(read(items[index]))
        n_events += len(examples[-1].times)
        if n_events > _MOST_EXAMPLE_EVENTS:
            break
    return examples


def _read_spike_files(paths: Sequence[Path], front_end: FrontEnd, encoder: Encoder | None) -> RawData:
    """Read one HDF5 file, or those of the training and the test split."""
    if encoder and not isinstance(encoder, EventBins):
        raise sample_files.wrong_kind(paths[0], folders.EVENTS, encoder)
    files = [events.read_spike_file(path) for path in paths]
    if not all(file.recordings for file in files):
        raise InputError(f"{' or '.join(map(str, paths))} holds no recordings.")
    if not isinstance(encoder, EventBins):
        sensor = front_ends.common_sensor(recording for file in files for recording in file.recordings)
        encoder = front_ends.event_bins_for(_examples(files[0].recordings, lambda each: each), sensor, front_end)

    splits = []
    for file in files:
        clips = Clips([encoder.encode(recording) for recording in file.recordings], encoder.shape)
        splits.append(RawSplit(clips, file.labels, clips.lengths, arrays=file.extras))
    names = files[0].extras.get("keys")
    classes = None if names is None else as_text(names).ravel().tolist()
    return RawData(splits, classes, has_steps=True, encoder=encoder)


def _encode_signals(
    raw: RawData, origin: Path, front_end: FrontEnd, grouping: Grouping | None, encoder: Encoder | None
) -> Dataset:
    """Encode arrays of signals. A new encoder sees only the training split, so the data is divided first."""
    data = datasets.assemble(raw._replace(has_steps=True), origin, grouping)
    if encoder is None:
        data = data.divided()
        encoder = front_ends.signal_encoder_for(data.train, front_end)
    if not isinstance(encoder, Signal | Delta):
        raise sample_files.wrong_kind(origin, Signal.takes, encoder)

    def encoded(split: Split) -> Split:
        return replace(split, x=sample_files.encode_signals(split.x, split.lengths, encoder, origin))

    train = encoded(data.train)
    return replace(data, train=train, test=encoded(data.test) if data.has_test_split else train, encoder=encoder)


def _read_rows(source: str, front_end: FrontEnd, grouping: Grouping | None, encoder: Encoder | None) -> Dataset:
    """Read pictures as sequences that have one row of pixels at each step."""
    if encoder and not isinstance(encoder, Resize):
        raise sample_files.wrong_kind(source, folders.PICTURES, encoder)
    front_end.allow_only(["size"], folders.PICTURES)
    shape = encoder.picture_shape if isinstance(encoder, Resize) else None
    data = datasets.read_data(source, shape, front_end.size, grouping)
    by_rows = replace(Resize.to(shape or data.train.x.shape[1:]), by_rows=True)
    if data.train.x.shape[1:] != by_rows.picture_shape:
        raise InputError(f"{source} has pictures of {data.train.x.shape[1:]}, but the network takes {shape}.")
    train = replace(data.train, x=by_rows.laid_out(data.train.x))
    test = replace(data.test, x=by_rows.laid_out(data.test.x))
    return replace(data, train=train, test=test, encoder=by_rows, has_steps=True)
