"""Read files that each hold one sample, and put them through an encoder. Training and `predict` share this path."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
from scipy import sparse

from spikerig.host.data import events, folders
from spikerig.host.data.splits import Clips, SampleArray
from spikerig.models.encoders import Delta, Encoder, EventBins, LogMel, Resize, Signal
from spikerig.support.arrays import Array, Shape, as_finite
from spikerig.support.errors import InputError
from spikerig.support.files import allocate_large
from spikerig.support.notices import notify
from spikerig.support.numpy_files import read_arrays

_KINDS_OF_FILE: dict[type[Encoder], tuple[str, ...]] = {
    Resize: (folders.PICTURES,),
    LogMel: (folders.SOUNDS,),
    EventBins: (folders.EVENTS, folders.ARRAYS),
    Signal: (folders.ARRAYS,),
    Delta: (folders.ARRAYS,),
}
_MUCH_CLIPPING = 0.05  # of the values


def kinds_for(encoder: Encoder) -> tuple[str, ...]:
    """Return the kinds of file that `encoder` takes, as keys of `folders.SUFFIXES`."""
    return _KINDS_OF_FILE[type(encoder)]


def what_it_takes(encoder: Encoder) -> str:
    """Name the files that `encoder` takes, as in "sounds (.wav, .flac)"."""
    suffixes = [suffix for kind in kinds_for(encoder) for suffix in folders.SUFFIXES[kind]]
    return f"{encoder.takes} ({', '.join(suffixes)})"


def wrong_kind(origin: object, kind: str, encoder: Encoder) -> InputError:
    """Return the error for data of a `kind` that the network's `encoder` does not take."""
    return InputError(f"{origin} holds {kind}, but the network takes {what_it_takes(encoder)}.")


def encode_recording(path: Path, encoder: EventBins) -> sparse.csr_array:
    """Read a file of events, and return the network's input for it."""
    recording = events.read_events(path)
    try:
        return encoder.encode(recording)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def read_array(path: Path) -> Array:
    """Read the one array of a NumPy file, or the one that is called "frames" or "x"."""
    content = read_arrays(path)
    if events.event_fields(content):
        raise InputError(f"{path} holds events, but an array of values is needed.")
    if isinstance(content, dict):
        names: list[str] = [name for name in ("frames", "x") if name in content] or list(content)
        if len(names) != 1:
            raise InputError(f"{path} needs one array, or one called 'x' or 'frames', but has: {', '.join(content)}.")
        content = content[names[0]]
    return as_finite(content, f"The array in {path}")


def read_signal(path: Path, step_shape: Shape | None = None) -> Array:
    """Read one signal of (steps, ...), whose steps must have `step_shape` if that is given."""
    signal = with_channels(read_array(path), 1, path)
    if step_shape and signal.shape[1:] != step_shape:
        raise InputError(
            f"{path} has shape {signal.shape}, but (steps, {', '.join(map(str, step_shape))}) is needed, as in the "
            "other files. Time comes first."
        )
    return signal


def with_channels(array: Array, n_leading_axes: int, origin: object) -> Array:
    """Give an array an axis of one channel, if it has only the leading axes: of steps, or of samples and steps."""
    if array.ndim < n_leading_axes or not array.size:
        raise InputError(f"{origin} must hold sequences, but has an array of shape {array.shape}.")
    return array[..., None] if array.ndim == n_leading_axes else array


def encode_signals(x: SampleArray, lengths: Array | None, encoder: Signal | Delta, origin: object) -> SampleArray:
    """Encode signals of (samples, steps, ...). Steps beyond a sample's length become zeros."""
    if isinstance(encoder, Signal):
        is_right_shape = x.shape[2:] == encoder.shape
    else:
        is_right_shape = math.prod(x.shape[2:]) == len(encoder.thresholds)
    if not is_right_shape:
        raise InputError(
            f"{origin} has steps of shape {x.shape[2:]}, but the network takes steps of {encoder.signal_shape}. "
            "Time comes before the channels."
        )
    signals = list(x) if lengths is None else [sample[:length] for sample, length in zip(x, lengths, strict=True)]
    if isinstance(encoder, Signal):
        _notify_of_clipping(signals, encoder, origin)
    if isinstance(x, Clips):
        return Clips([encoder.encode(signal) for signal in signals], encoder.shape)

    encoded = allocate_large((*x.shape[:2], *encoder.shape), encoder.encode(signals[0]).dtype)
    for row, signal in zip(encoded, signals, strict=True):
        row[: len(signal)] = encoder.encode(signal)
        row[len(signal) :] = 0
    return encoded


def _notify_of_clipping(signals: list[Array], encoder: Signal, origin: object) -> None:
    n_clipped = 0
    for signal in signals:
        scaled = encoder.scaled(signal).astype(np.float32)  # the bounds have 32 bits too
        n_clipped += int(np.count_nonzero((scaled < encoder.low) | (scaled > encoder.high)))
    share = n_clipped / sum(signal.size for signal in signals)
    if share > _MUCH_CLIPPING:
        notify(
            f"{share:.0%} of the values in {origin} are beyond the range that the network was trained on, "
            "and were clipped. Check that they are in the same units as its training data."
        )
