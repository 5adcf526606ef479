"""Read files for a network that takes pictures.

A file is an image of any size and mode, or an `.npz` of frames, as SpikingJelly saves them from an event camera.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from spikerig.host.data import folders
from spikerig.models.encoders import Resize
from spikerig.support import progress
from spikerig.support.arrays import Array, Shape
from spikerig.support.errors import InputError
from spikerig.support.files import allocate_large
from spikerig.support.numpy_files import read_arrays

_LONGEST_SIDE = 64  # pixels; by default larger images shrink to this, as a model's first layer does not downsample
_LAST_UPRIGHT_ORIENTATION = 4  # EXIF orientations 5 to 8 swap a photograph's width and height


class _Header(NamedTuple):
    """What an image file says of itself, before its pixels are read."""

    width: int
    height: int
    has_colour: bool


def usual_shape(paths: Sequence[Path], size: int | None) -> Shape | None:
    """Return the (C, H, W) to read the images in `paths` at, or None if they are files of frames.

    The shape has the proportions of the commonest image size, and 3 channels if any image is in colour. Its longer side
    is `size` pixels, or by default the images' longer side up to `_LONGEST_SIDE`.
    """
    if folders.kind_of(paths[0]) == folders.ARRAYS:
        return None
    headers = [_read_header(path) for path in paths]
    n_channels = 3 if any(header.has_colour for header in headers) else 1
    size_counts = Counter((header.width, header.height) for header in headers)
    width, height = max(size_counts, key=lambda each: size_counts[each])

    longer_side = max(width, height)
    factor = (size or min(longer_side, _LONGEST_SIDE)) / longer_side
    width = max(round(width * factor), 1)
    height = max(round(height * factor), 1)
    if factor < 1 and not size:
        progress.say(f"Reading the images at {width}x{height}. --size sets another size.")
    return (n_channels, height, width)


def read_samples(paths: Sequence[Path], shape: Shape | None) -> Array:
    """Read the files in `paths` into one array.

    Images are converted to `shape`, and come as (samples, C, H, W) bytes. Frames come as (samples, steps, C, H, W).
    """
    samples = np.empty(0)
    for index, path in enumerate(progress.track(paths, "Reading the data")):
        is_picture = folders.kind_of(path) == folders.PICTURES
        sample = read_image(path, Resize.to(shape)) if is_picture and shape else _read_frames(path)
        if index == 0:
            samples = allocate_large((len(paths), *sample.shape), sample.dtype)
        elif sample.shape != samples.shape[1:]:
            raise InputError(f"{path} has frames of shape {sample.shape}, but {paths[0]} has {samples.shape[1:]}.")
        elif not np.can_cast(sample.dtype, samples.dtype):  # frames are held as bytes until one does not fit
            wider = allocate_large(samples.shape, np.result_type(samples, sample))
            wider[:index] = samples[:index]
            samples = wider
        samples[index] = sample
    return samples


def _read_header(path: Path) -> _Header:
    try:
        with Image.open(path) as image:
            width, height = image.size
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if image.format == "JPEG" else 1
            if orientation > _LAST_UPRIGHT_ORIENTATION:
                width, height = height, width
            return _Header(width, height, has_colour=Image.getmodebase(image.mode) != "L")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise _unreadable(path, error) from None


def read_image(path: Path, encoder: Resize) -> Array:
    """Read a picture, turn it upright, and return the network's input for it."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            file_format = file.format
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise _unreadable(path, error) from None

    # Pillow's mode F is floats. Its modes that start with I are 16-bit grey, except for a TIFF's plain I.
    if image.mode == "F" or (image.mode == "I" and file_format == "TIFF"):
        raise InputError(
            f"{path} has float, signed or 32-bit pixels, whose black and white are unknown: save it with 8 or 16 bits."
        )
    return encoder.encode(image)


def _read_frames(path: Path) -> Array:
    content = read_arrays(path)
    frames = content.get("frames") if isinstance(content, dict) else content
    if frames is None or frames.ndim != 4:
        raise InputError(
            f"{path} has no 'frames' of shape (steps, C, H, W): integrate the events into frames first, "
            "or train with --model rsnn, which takes events."
        )
    fits_in_bytes = np.array_equal(frames, frames.clip(0, 255).round())
    return frames.astype(np.uint8) if fits_in_bytes else frames


def _unreadable(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} cannot be read as an image ({error}): mend it or remove it.")
