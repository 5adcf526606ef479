"""Read sound files of any length, sample rate and number of channels, with soundfile."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from spikerig.models.encoders import LogMel
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError
from spikerig.support.notices import notify

MAX_VALUES = 2**28  # in one file, over all its channels: 50 minutes of stereo at 44.1 kHz, which takes 1 GB
MAX_RATE = 10**6


class Sound(NamedTuple):
    """A sound's values as (samples, channels), and its number of samples a second."""

    values: Array
    rate: int


def sample_rate(path: Path) -> int:
    """Return a file's number of samples a second, from its header."""
    return _read(path, n_samples=0).rate


def encode_sound(path: Path, encoder: LogMel) -> Array:
    """Read a file, and return the network's input for it."""
    sound = _read(path)
    if sound.rate / 2 < encoder.high_hz:
        notify(
            f"Sound that is sampled at {sound.rate:,} Hz has nothing above {sound.rate / 2:,g} Hz, but the network "
            f"listens up to {encoder.high_hz:,g} Hz. Its answers for such files may be poor."
        )
    try:
        return encoder.encode(sound.values, sound.rate)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _read(path: Path, n_samples: int = -1) -> Sound:
    """Read the first `n_samples` of a file, or all of it."""
    import soundfile

    try:
        with soundfile.SoundFile(os.fsencode(path) if os.name == "posix" else path) as file:
            if file.frames * file.channels > MAX_VALUES:
                raise InputError(
                    f"{path} says that it has {file.frames * file.channels:,} values, and the limit is "
                    f"{MAX_VALUES:,}: cut it into shorter files."
                )
            if file.samplerate > MAX_RATE:
                raise InputError(f"{path} is sampled at {file.samplerate:,} Hz, and the limit is {MAX_RATE:,} Hz.")
            return Sound(file.read(n_samples, dtype=np.float32, always_2d=True), file.samplerate)
    except soundfile.LibsndfileError as error:
        path.open("rb").close()  # if the file cannot be opened at all, this says why
        cause = error.error_string.rstrip(".")
        raise InputError(f"{path} cannot be read as a sound ({cause}): mend it or remove it.") from None
