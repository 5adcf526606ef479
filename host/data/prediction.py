"""Answer for a user's own files: pictures, sounds, event recordings or arrays. This is `spikerig.predict`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from spikerig.host.data import folders, sample_files, sounds
from spikerig.host.data.answers import Scores, run_samples
from spikerig.host.data.splits import Clips
from spikerig.models.encoders import Delta, Encoder, EventBins, LogMel, Resize, Signal
from spikerig.models.encoders.base import as_number
from spikerig.models.encoders.events import MAX_COUNT
from spikerig.models.encoders.pictures import PILLOW_MODES
from spikerig.models.ir.network import Network
from spikerig.models.neurons import Input
from spikerig.sim.backend import Backend, find_backend
from spikerig.sim.signals import describe_axes
from spikerig.support import progress
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError
from spikerig.support.notices import notify

PathLike: TypeAlias = str | os.PathLike[str]

_WHITE = 255


@dataclass(frozen=True)
class Predictions:
    """A network's answers for some files.

    Attributes:
        files: The files, with each folder replaced by the files in it.
        labels: Each file's class: its name or, if the network has no names, its number. By the readout rule "each",
            a list with one for each step. A network that gives real values has None in place of the list.
        scores: Each file's score for each output, or the real values themselves. They are an array of
            (files, outputs) or, by the rule "each", a list of (steps, outputs).
        axes: How the files were read, as in "3 samples of 20 to 41 steps of 32 values".
    """

    files: list[Path]
    labels: list[Any] | None
    scores: Scores
    axes: str


def predict(
    net: Network | PathLike, files: PathLike | Iterable[PathLike], target: str | Backend = "engine"
) -> Predictions:
    """Put each file through the network's encoder, run the network, and read its answer by its readout rule.

    Args:
        net: The network, or the path of its file or its run.
        files: One file or folder, or several. A folder stands for its files of the kind that the network takes.
        target: Where to run, as for `spikerig.run`.

    Example:
        >>> spikerig.predict("runs/words", ["yes.wav", "no.flac"]).labels
        ['yes', 'no']
    """
    if not isinstance(net, Network):
        from spikerig.host.interchange import load

        net = load(net)
    if len(net.inputs) != 1:
        raise InputError(f"A file gives one input, but the network has {len(net.inputs)}: use 'spikerig deploy'.")
    backend = find_backend(target)
    backend.check(net)  # before the files are read, which may take long
    paths = _list_files([files] if isinstance(files, str | os.PathLike) else files, net)
    samples = [_read_sample(path, net) for path in progress.track(paths, "Reading the files")]

    shape = _port(net).shape
    if all(isinstance(sample, np.ndarray) and sample.shape == shape for sample in samples):
        stills = np.stack(samples)
        scores = run_samples(net, stills, None, backend)
        axes = describe_axes(stills.shape, has_steps=False)
    else:
        clips = Clips([_as_sequence(sample, net) for sample in samples], shape)
        scores = run_samples(net, clips, clips.lengths, backend)
        axes = describe_axes(clips.shape, has_steps=True, lengths=clips.lengths)
    labels = None if gives_real_values(net) else [label_of(row, net.classes) for row in scores]
    return Predictions(paths, labels, scores, axes)


def gives_real_values(net: Network) -> bool:
    """Tell whether a network's scores are its answer: it has one output, or was trained here without classes."""
    return not net.classes and (net[net.output].size == 1 or isinstance(net.encoder, Signal | Delta))


def label_of(scores: Array, classes: Sequence[str]) -> Any:
    """Return the class that has the greatest of the `scores`, or a list of them if the scores have steps."""
    numbers = scores.argmax(axis=-1)
    return (np.array(classes, object)[numbers, ...] if classes else numbers).tolist()


def with_event_bins(net: Network, step_ms: float) -> Network:
    """Give a network that has no encoder, such as an imported one, one that counts events at its input's size."""
    if net.encoder:
        raise InputError(f"--step-ms is for a network without an encoder, but this has one for {net.encoder.takes}.")
    port = _port(net)
    step_us = round(1000 * as_number(step_ms, "--step-ms", 0.001, 10**6))
    bins = EventBins(sensor=port.shape, step_us=step_us, most=min(int(port.high), MAX_COUNT), tail_steps=0)
    return replace(net, encoder=bins)


def _port(net: Network) -> Input:
    return next(iter(net.inputs.values()))


def _picture_encoder(net: Network) -> Resize | None:
    """Return how the network takes pictures, if it does. Without an encoder, its input's shape says so."""
    if net.encoder:
        return net.encoder if isinstance(net.encoder, Resize) else None
    port = _port(net)
    takes_pixels = len(port.shape) == 3 and port.shape[0] in PILLOW_MODES and not port.emits_spikes and port.low == 0
    return Resize.to(port.shape) if takes_pixels and net.steps else None


def _kinds_taken(net: Network) -> tuple[str, ...]:
    """Return the kinds of file that the network takes, with the one that it prefers first."""
    if _picture_encoder(net):
        return (folders.PICTURES, folders.ARRAYS)
    return sample_files.kinds_for(net.encoder) if net.encoder else (folders.ARRAYS,)


def _what_it_takes(net: Network) -> str:
    encoder: Encoder | None = net.encoder or _picture_encoder(net)
    if encoder:
        return sample_files.what_it_takes(encoder)
    sizes = ", ".join(map(str, _port(net).shape))
    return f"arrays (.npy) of (steps, {sizes}), as it has no encoder. For events, --step-ms makes one"


def _list_files(names: Iterable[PathLike], net: Network) -> list[Path]:
    """Replace each folder with its files, and refuse any file of the wrong kind before the first is read."""
    kinds = _kinds_taken(net)
    paths = []
    for path in map(Path, names):
        if path.is_dir():
            inside = folders.files_in(path)
            of_each_kind = ([file for file in inside if folders.kind_of(file) == kind] for kind in kinds)
            suitable = next(filter(None, of_each_kind), None)
            if not suitable:
                raise InputError(f"{path} has no file for the network, which takes {_what_it_takes(net)}.")
            paths += suitable
        elif not path.is_file():
            raise InputError(f"{path} does not exist." if not path.exists() else f"{path} is not a plain file.")
        elif folders.kind_of(path) in kinds:
            paths.append(path)
        else:
            kind = folders.kind_of(path)
            content = f"is a file for {kind}" if kind else "has no known suffix"
            raise InputError(f"{path} {content}, but the network takes {_what_it_takes(net)}.")
    if not paths:
        raise InputError("There is no file to predict for.")
    return paths


def _read_sample(path: Path, net: Network) -> Any:
    """Return the network's input for a file: one still step, or an array or a sparse matrix of steps."""
    encoder = net.encoder
    if isinstance(encoder, LogMel):
        return sounds.encode_sound(path, encoder)
    if isinstance(encoder, EventBins):
        return sample_files.encode_recording(path, encoder)
    if isinstance(encoder, Signal | Delta):
        return sample_files.encode_signals(sample_files.read_signal(path)[None], None, encoder, path)[0]
    resize = _picture_encoder(net)
    if resize and folders.kind_of(path) == folders.PICTURES:
        from spikerig.host.data.images import read_image

        return _in_range(read_image(path, resize), net)
    return _read_plain_array(path, net)


def _in_range(pixels: Array, net: Network) -> Array:
    """Bring pixels from 0 to 255 into the range of the network's input."""
    high = _port(net).high
    if net.encoder:  # it learned from image files, though perhaps from none as bright as this one
        return np.minimum(pixels, int(min(high, _WHITE)))
    is_as_dark_as_in_training = 1 < high < _WHITE and pixels.max() <= high
    if high == _WHITE or is_as_dark_as_in_training:
        return pixels
    notify(f"The network takes values from 0 to {high:g}, so black was read as 0 and white as {high:g}.")
    return pixels / _WHITE * high


def _read_plain_array(path: Path, net: Network) -> Array:
    """Read an array that is the network's input as it stands."""
    shape = _port(net).shape
    array = sample_files.read_array(path)
    is_still = array.shape == shape and net.steps
    if not array.size or not (is_still or array.shape[1:] == shape):
        sizes = ", ".join(map(str, shape))
        still = f" or ({sizes})" if net.steps else ""
        raise InputError(
            f"{path} has shape {array.shape}, but one sample for the network has (steps, {sizes}){still}. "
            "For an array of many samples, use 'spikerig deploy --input'."
        )
    return array


def _as_sequence(sample: Any, net: Network) -> Any:
    """Repeat a still sample for the network's steps."""
    if net.steps and isinstance(sample, np.ndarray) and sample.shape == _port(net).shape:
        return np.broadcast_to(sample, (net.steps, *sample.shape))
    return sample
