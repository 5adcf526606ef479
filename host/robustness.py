"""A classifier's error under Hendrycks and Dietterich's 15 corruptions, at 5 severities each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from spikerig.host.data import Split, load_test_split
from spikerig.host.learning.scoring import score
from spikerig.models.arrays import Array
from spikerig.models.errors import InputError, TargetError
from spikerig.models.network import Network
from spikerig.models.populations import Input
from spikerig.sim import progress
from spikerig.sim.backend import find_backend

CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
SEVERITIES = 5
GENERATED = 1000  # images by default, since making each takes about 40 ms
NOT_COMPARABLE = (
    "These corruptions were generated with ImageNet-C's settings, which are far harsher on small images than "
    "CIFAR-C's, so the figures are not comparable with published ones."
)
_LEAST_SIDE = 32  # pixels that the library needs

Corrupted = Callable[[str, int], Split]


@dataclass(frozen=True)
class Robustness:
    """`errors` is (networks, corruptions, severities), with the base network, if there is one, last."""

    errors: Array
    samples: int
    is_official: bool

    @property
    def corruption_errors(self) -> Array:
        """Each corruption's error over the base's, or NaN where the base makes none."""
        own, base = self.errors[0].sum(axis=1), self.errors[-1].sum(axis=1)
        return np.asarray(own / np.where(base > 0, base, np.nan))


def measure(nets: Sequence[Network], data: str, limit: int | None, target: str = "engine", seed: int = 0) -> Robustness:
    """Score each network on the same corrupted images: CIFAR-C's if `data` is their folder, or else generated ones."""
    port, backend = next(iter(nets[0].inputs.values())), find_backend(target)
    if len(port.shape) != 3 or port.shape[0] not in (1, 3) or port.kind != "values":
        raise InputError(
            f"Corruptions are for grey or colour images, but the network takes {port.kind} of {port.shape}."
        )
    if len({(tuple(net.classes), net[net.output].size, *(p.shape for p in net.inputs.values())) for net in nets}) > 1:
        raise InputError("The network and its base differ in their input or their classes.")
    is_official = any((Path(data) / f"{name}.npy").exists() for name in CORRUPTIONS)
    if is_official:
        corrupted = _official(Path(data), nets[0], limit)
    else:
        corrupted = _generated(load_test_split(data, nets[0], limit or GENERATED), port, seed)
    errors = []
    for name, severity in progress.track(list(product(CORRUPTIONS, range(SEVERITIES))), "Corrupting"):
        split = corrupted(name, severity)
        errors.append([1 - score(net, split, backend).accuracy for net in nets])
    return Robustness(np.transpose(errors).reshape(len(nets), len(CORRUPTIONS), SEVERITIES), len(split.y), is_official)


def _official(folder: Path, net: Network, limit: int | None) -> Corrupted:
    """Each file holds the test split five times over, from the mildest severity to the worst, as (H, W, C) bytes."""
    files, port = {}, next(iter(net.inputs.values()))
    for name in ("labels", *CORRUPTIONS):
        try:
            files[name] = np.load(folder / f"{name}.npy", mmap_mode="r")
        except (OSError, ValueError, EOFError):
            raise InputError(f"{folder / name}.npy is missing or damaged, and mCE needs all 15 corruptions.") from None
    labels, n = files["labels"], len(files["labels"]) // SEVERITIES
    if not n or any(files[name].shape != (SEVERITIES * n, *port.shape[1:], port.shape[0]) for name in CORRUPTIONS):
        raise InputError(f"{folder} needs one image of shape {port.shape} for each label, at five severities.")
    if labels.min() < 0 or labels.max() + 1 != net[net.output].size:
        raise InputError(
            f"{folder} has {labels.max() + 1} classes, but the network has {net[net.output].size} outputs."
        )

    def corrupted(name: str, severity: int) -> Split:
        part = slice(severity * n, severity * n + min(limit or n, n))
        return Split(_from_bytes(files[name][part].transpose(0, 3, 1, 2), port), labels[part].astype(np.int64))

    return corrupted


def _generated(test: Split, port: Input, seed: int) -> Corrupted:
    try:
        from imagecorruptions import corrupt
    except ImportError as error:
        raise TargetError(
            f"Generating corruptions needs spikerig's 'corruptions' extra, whose OpenCV needs libGL ({error}). "
            "Install it, or give --data a folder of CIFAR-C files."
        ) from None
    if test.x.ndim != 4:
        raise InputError("Corruptions are for still images, not frames.")
    size = port.shape[2], port.shape[1]
    pixels = np.rint((test.x - port.low) * (255 / (port.high - port.low))).astype(np.uint8).transpose(0, 2, 3, 1)
    larger = max(size[0], _LEAST_SIDE), max(size[1], _LEAST_SIDE)
    images = [np.asarray(Image.fromarray(x.repeat(3 // x.shape[2], axis=2)).resize(larger)) for x in pixels]

    def corrupted(name: str, severity: int) -> Split:
        seeds, made = np.random.SeedSequence([seed, CORRUPTIONS.index(name), severity]).generate_state(len(images)), []
        for image, own in zip(images, seeds.tolist(), strict=True):
            np.random.seed(own)  # the library draws from NumPy's global generator, but for two corruptions
            x = corrupt(image, severity + 1, name, **{"seed": own} if name in ("impulse_noise", "glass_blur") else {})
            shrunk = Image.fromarray(x).convert("L" if port.shape[0] == 1 else "RGB").resize(size)
            made.append(np.atleast_3d(np.asarray(shrunk)))
        return Split(_from_bytes(np.stack(made).transpose(0, 3, 1, 2), port), test.y)

    return corrupted


def _from_bytes(x: Array, port: Input) -> Array:
    return np.asarray(port.low + x * ((port.high - port.low) / 255)).clip(port.low, port.high)
