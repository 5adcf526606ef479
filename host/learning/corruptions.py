"""Images under Hendrycks and Dietterich's 15 corruptions, at 5 severities each.

They are either read from the official CIFAR-C files, or generated from any images. `robustness.py` scores on them.
A *port* is a network's input, which fixes the images' shape and the range of their values.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image

from spikerig.host.data.datasets import Split
from spikerig.models.encoders.pictures import PILLOW_MODES
from spikerig.models.neurons import Input
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError, TargetError

CORRUPTIONS = (
    "gaussian_noise",
    "shot_noise",
    "impulse_noise",
    "defocus_blur",
    "glass_blur",
    "motion_blur",
    "zoom_blur",
    "snow",
    "frost",
    "fog",
    "brightness",
    "contrast",
    "elastic_transform",
    "pixelate",
    "jpeg_compression",
)
SEVERITIES = 5

_WHITE = 255
_LEAST_SIDE = 32  # pixels; the `imagecorruptions` library refuses smaller images
_TAKE_A_SEED = ("impulse_noise", "glass_blur")  # the library's other corruptions use NumPy's global generator


class OfficialCorruptions:
    """The files of CIFAR-10-C or CIFAR-100-C.

    There is one file for each corruption, and one of labels. Each holds the test split five times over, from the
    mildest severity to the worst. Images are (H, W, C) bytes.

    Args:
        folder: Where the files are.
        port: The input of the network that will be scored.
        n_outputs: That network's number of classes.
        limit: The most images to use for each corruption and severity.
    """

    def __init__(self, folder: Path, port: Input, n_outputs: int, limit: int | None) -> None:
        self._port = port
        self._labels = _map_file(folder / "labels.npy")
        self._images = {name: _map_file(folder / f"{name}.npy") for name in CORRUPTIONS}
        self._n_per_severity = len(self._labels) // SEVERITIES
        self._n_used = min(limit, self._n_per_severity) if limit else self._n_per_severity
        self._check(folder, n_outputs)

    @staticmethod
    def are_in(folder: Path) -> bool:
        """Tell whether `folder` has any of the official files."""
        return any((folder / f"{name}.npy").exists() for name in CORRUPTIONS)

    def split(self, name: str, severity: int) -> Split:
        """Return the images under the corruption `name`, at a `severity` from 0 to 4."""
        start = severity * self._n_per_severity
        used = slice(start, start + self._n_used)
        return Split(_to_port(self._images[name][used], self._port), self._labels[used].astype(np.int64))

    def _check(self, folder: Path, n_outputs: int) -> None:
        n_channels, height, width = self._port.shape
        expected = (SEVERITIES * self._n_per_severity, height, width, n_channels)
        if not self._n_per_severity or any(images.shape != expected for images in self._images.values()):
            raise InputError(
                f"{folder} needs one image of shape {self._port.shape} for each label, at five severities."
            )
        if self._images[CORRUPTIONS[0]][: self._n_per_severity].max() <= 1:
            raise InputError(f"{folder} has pixels from 0 to 1, where CIFAR-C has 0 to 255: multiply them by 255.")
        n_classes = self._labels.max() + 1
        if self._labels.min() < 0 or n_classes != n_outputs:
            raise InputError(f"{folder} has {n_classes} classes, but the network has {n_outputs} outputs.")


class GeneratedCorruptions:
    """Corruptions that the `imagecorruptions` library makes. Small images are enlarged for it, and shrunk again.

    Args:
        clean: The images to corrupt, and their labels.
        port: The input of the network that will be scored, whose range is taken to run from black to white.
        seed: Fixes the corruptions.
    """

    def __init__(self, clean: Split, port: Input, seed: int) -> None:
        try:
            from imagecorruptions import corrupt
        except ImportError as error:
            raise TargetError(
                f"Generating corruptions needs spikerig's 'corruptions' extra, whose OpenCV needs libGL ({error}). "
                "Install it, or give --data a folder of CIFAR-C files."
            ) from None
        if clean.x.ndim != 4:
            raise InputError("Corruptions are for still images, not frames.")
        self._corrupt = corrupt
        self._port = port
        self._seed = seed
        self._labels = clean.y
        self._images = [_enlarged_in_colour(pixels) for pixels in _to_pixels(clean.x, port)]

    def split(self, name: str, severity: int) -> Split:
        """Return the images under the corruption `name`, at a `severity` from 0 to 4."""
        n_channels, height, width = self._port.shape
        sequence = np.random.SeedSequence([self._seed, CORRUPTIONS.index(name), severity])
        seeds = sequence.generate_state(len(self._images)).tolist()
        corrupted = []
        for image, seed in zip(self._images, seeds, strict=True):
            np.random.seed(seed)
            options = {"seed": seed} if name in _TAKE_A_SEED else {}
            large = Image.fromarray(self._corrupt(image, severity + 1, name, **options))
            small = large.convert(PILLOW_MODES[n_channels]).resize((width, height))
            corrupted.append(np.atleast_3d(np.asarray(small)))
        return Split(_to_port(np.stack(corrupted), self._port), self._labels)


def _map_file(path: Path) -> Array:
    """Memory-map an array, since the official files take gigabytes."""
    try:
        array: Array = np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        raise InputError(f"{path} is missing or damaged, and mCE needs all 15 corruptions.") from None
    return array


def _enlarged_in_colour(pixels: Array) -> Array:
    height, width, n_channels = pixels.shape
    in_colour = pixels.repeat(3, axis=2) if n_channels == 1 else pixels
    size = (max(width, _LEAST_SIDE), max(height, _LEAST_SIDE))
    return np.asarray(Image.fromarray(in_colour).resize(size))


def _to_pixels(x: Array, port: Input) -> Array:
    """Turn (samples, C, H, W) values in the port's range into (samples, H, W, C) bytes."""
    pixels: Array = np.rint((x - port.low) * (_WHITE / (port.high - port.low)))
    return pixels.astype(np.uint8).transpose(0, 2, 3, 1)


def _to_port(pixels: Array, port: Input) -> Array:
    """Turn (samples, H, W, C) bytes into (samples, C, H, W) values in the port's range."""
    x = port.low + pixels.transpose(0, 3, 1, 2) * ((port.high - port.low) / _WHITE)
    return np.asarray(x).clip(port.low, port.high)
