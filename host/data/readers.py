"""One reader for each place that a data set can come from. `datasets.py` picks the reader, and checks its result."""

from __future__ import annotations

import gzip
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from spikerig.host.data import folders
from spikerig.host.data.events import HDF5_SUFFIXES
from spikerig.host.data.groups import as_text
from spikerig.host.data.splits import SampleArray
from spikerig.models.encoders import Encoder, Resize
from spikerig.support.arrays import Array, Shape, is_whole
from spikerig.support.errors import InputError
from spikerig.support.numpy_files import read_npz

TORCHVISION_SETS = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "fashion-mnist": "FashionMNIST"}

_MOST_CHANNELS = 4  # an axis longer than this is taken to be the image's height or width, not its channels

# An IDX file starts with three bytes for its type, one for its number of axes, and four for the length of each axis.
_IDX_OF_BYTES = b"\0\0\x08"
_IDX_SHAPE_START = 4


class RawSplit(NamedTuple):
    """A split as it was read.

    Attributes:
        samples: Pictures with their channels first, or sequences.
        labels: The labels as the source gives them: numbers or names.
        lengths: The number of steps of each sequence, if they differ.
        paths: The file of each sample, if each has one.
        arrays: The source's other arrays by name, one of which may hold the samples' groups.
    """

    samples: SampleArray
    labels: Array
    lengths: Array | None = None
    paths: Sequence[Path] = ()
    arrays: Mapping[str, Array] = {}


class RawData(NamedTuple):
    """A data set as it was read, before any check.

    Attributes:
        splits: The training split and the test split, or all the data as one.
        classes: The classes' names, if the source gives them.
        mirrors: Whether a mirrored image is known to keep its class.
        has_steps: Whether the samples were read as sequences.
        has_targets: Whether the source says that its labels are real targets, and not classes.
        encoder: What made the samples from their files.
    """

    splits: Sequence[RawSplit]
    classes: Sequence[str] | None = None
    mirrors: bool = False
    has_steps: bool = False
    has_targets: bool = False
    encoder: Encoder | None = None


def read_digits() -> RawData:
    """Read the 8x8 digits that come with scikit-learn."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    return RawData([RawSplit(digits.images[:, None].astype(np.uint8), digits.target)])


def read_torchvision(name: str) -> RawData:
    """Read the one of `TORCHVISION_SETS` called `name`. It is downloaded to the user's cache the first time."""
    import platformdirs
    from torchvision import datasets

    cache = platformdirs.user_cache_path("spikerig") / "data"
    download = getattr(datasets, TORCHVISION_SETS[name])
    try:
        train = download(cache, train=True, download=True)
        test = download(cache, train=False, download=True)
    except (OSError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{name} could not be downloaded ({cause:.200}). Give --data a copy on disk.") from None
    splits = []
    for part in (train, test):
        samples = _channels_first(np.asarray(part.data), None, name)
        splits.append(RawSplit(samples, np.asarray(part.targets)))
    return RawData(splits, train.classes, mirrors=True)


def read_npz_data(path: Path, may_only_test: bool) -> RawData:
    """Read an `.npz` file that has `x_train`, `y_train`, `x_test` and `y_test`, or `x` and `y`, with the axes as saved.

    `targets` may take the place of `y`. With `may_only_test`, as for an existing network, a test split is enough.
    """
    arrays = {key.lower(): value for key, value in read_npz(path).items()}
    has_targets = not {"y", "y_train", "y_test"} & arrays.keys()
    label_name = "targets" if has_targets else "y"

    def has_split(suffix: str) -> bool:
        return f"x{suffix}" in arrays and f"{label_name}{suffix}" in arrays

    if has_split("_train") and has_split("_test"):
        suffixes = ["_train", "_test"]
    elif has_split(""):
        suffixes = [""]
    elif has_split("_test") and may_only_test:
        suffixes = ["_test", "_test"]  # it fills both splits, as a lone split would later be divided
    else:
        raise InputError(f"{path} needs x_train, y_train, x_test and y_test, or x and y, but has: {', '.join(arrays)}.")

    splits = []
    for suffix in suffixes:
        own = {name.removesuffix(suffix): array for name, array in arrays.items() if name.endswith(suffix)}
        samples = own.pop("x")
        labels = own.pop(label_name)
        splits.append(RawSplit(samples, labels, own.pop("lengths", None), arrays=own))
    classes = as_text(arrays["class_names"]).ravel().tolist() if "class_names" in arrays else None
    return RawData(splits, classes, has_targets=has_targets)


def checked_lengths(split: RawSplit, origin: object) -> Array:
    """Return the number of steps of each sequence of `split`."""
    n_samples, n_steps = split.samples.shape[:2]
    lengths = split.lengths
    if lengths is None:
        return np.full(n_samples, n_steps)
    are_counts = lengths.shape == (n_samples,) and lengths.dtype.kind in "iuf" and is_whole(lengths)
    if not are_counts or (lengths < 1).any() or (lengths > n_steps).any():
        raise InputError(f"The lengths in {origin} must be {n_samples:,} whole numbers from 1 to {n_steps:,}.")
    return lengths.astype(np.int64)


def as_pictures(raw: RawData, shape: Shape | None, origin: object) -> RawData:
    """Lay the arrays of `raw` out as pictures or frames. `shape` is the network's input, if there is a network yet."""
    if raw.has_targets:
        raise InputError(f"{origin} has real targets, which need --model rsnn. Name class labels 'y'.")
    splits = [RawSplit(_channels_first(s.samples, shape, origin), s.labels, arrays=s.arrays) for s in raw.splits]
    return raw._replace(splits=splits)


def hdf5_files(path: Path) -> list[Path]:
    """Return `path` if it is an HDF5 file, or a folder's two that have "train" and "test" in their names, or none."""
    if not path.is_dir():
        return [path] if path.is_file() and path.suffix.lower() in HDF5_SUFFIXES else []
    files = [file for file in sorted(path.glob("[!.]*")) if file.suffix.lower() in HDF5_SUFFIXES]
    train = [file for file in files if "train" in file.name.lower()]
    test = [file for file in files if "test" in file.name.lower()]
    if len(train) == len(test) == 1:
        return train + test
    if files and not has_subfolders(path):
        raise InputError(
            f"{path} needs one HDF5 file with 'train' in its name and one with 'test', "
            f"but has: {', '.join(file.name for file in files)}. Or name one file itself."
        )
    return []


def has_subfolders(path: Path) -> bool:
    """Tell whether `path` is a folder that may hold class folders. Any HDF5 file beside those may be something else."""
    return path.is_dir() and any(child.is_dir() for child in path.iterdir())


def is_idx_folder(path: Path) -> bool:
    """Tell whether `path` is a folder that `read_idx_folder` is for."""
    return path.is_dir() and any(path.glob("*idx3*"))


def read_idx_folder(folder: Path) -> RawData:
    """Read a `folder` of the four IDX files in which MNIST and its like are published, zipped or not."""
    splits = []
    for split_pattern in ("train", "t10k|test"):
        samples = _read_idx(_find_idx(folder, split_pattern, "images"))
        labels = _read_idx(_find_idx(folder, split_pattern, "labels"))
        splits.append(RawSplit(_channels_first(samples, None, folder), labels))
    return RawData(splits)


def _find_idx(folder: Path, split_pattern: str, content: str) -> Path:
    pattern = re.compile(f"({split_pattern}).*{content}.*idx")
    paths = [path for path in sorted(folder.iterdir()) if pattern.search(path.name) and path.is_file()]
    # One file may be there twice: zipped and not, or with a dot in place of a dash.
    distinct_names = {path.name.removesuffix(".gz").replace(".", "-") for path in paths}
    if len(distinct_names) != 1:
        raise InputError(f"{folder} needs one IDX file of {split_pattern} {content}, but has {len(paths)}.")
    return paths[0]


def _read_idx(path: Path) -> Array:
    damaged = InputError(f"{path} is truncated, or is not an IDX file of bytes.")
    data = path.read_bytes()
    try:
        if path.suffix == ".gz":
            data = gzip.decompress(data)
        n_axes = data[len(_IDX_OF_BYTES)]
        axis_lengths = np.frombuffer(data, ">u4", count=n_axes, offset=_IDX_SHAPE_START)
    except (ValueError, IndexError, EOFError, gzip.BadGzipFile, zlib.error):
        raise damaged from None
    shape = axis_lengths.tolist()
    header_size = _IDX_SHAPE_START + axis_lengths.nbytes
    if not data.startswith(_IDX_OF_BYTES) or len(data) != header_size + math.prod(shape):
        raise damaged
    return np.frombuffer(data, np.uint8, offset=header_size).reshape(shape)


def read_class_folders(root: Path, shape: Shape | None, size: int | None) -> RawData:
    """Read a folder that has one folder of samples for each class, alone or under `train/` and `test/`.

    Args:
        root: The folder.
        shape: The (C, H, W) to read images at. By default, it follows from the commonest image size.
        size: Without a `shape`, the pixels to scale the images' longer side to.
    """
    from spikerig.host.data import images

    found = folders.list_class_folders(root, (folders.PICTURES, folders.ARRAYS))
    if found.kind not in (folders.PICTURES, folders.ARRAYS):
        raise not_pictures(root, found.kind, shape)
    shape = shape or images.usual_shape(found.splits[0].paths, size)  # the first split decides for both
    splits = [RawSplit(images.read_samples(paths, shape), np.array(y), paths=paths) for paths, y in found.splits]
    encoder = Resize.to(shape) if shape and found.kind == folders.PICTURES else None
    return RawData(splits, found.classes, encoder=encoder)


def not_pictures(origin: object, kind: str, shape: Shape | None) -> InputError:
    """Return the error for sounds or events that were given to a network without an encoder for them."""
    if shape is None:
        return InputError(f"{origin} holds {kind}, but this model takes pictures: use --model rsnn.")
    return InputError(
        f"{origin} holds {kind}, but the network has no encoder for them. It takes pictures or arrays of {shape}."
    )


def _channels_first(samples: Array, shape: Shape | None, origin: object) -> Array:
    """Lay images out as (C, H, W). Samples that already suit a network's input of `shape` stay as they are."""
    if shape and shape in (samples.shape[1:], samples.shape[2:]):
        return samples
    if samples.ndim == 3:
        return samples[:, None]
    if samples.ndim not in (4, 5):
        raise InputError(f"{origin} must hold images or frames of images, but has an array of shape {samples.shape}.")
    could_be_first = samples.shape[-3] <= _MOST_CHANNELS
    could_be_last = samples.shape[-1] <= _MOST_CHANNELS
    if could_be_first and could_be_last and not shape:
        raise InputError(
            f"{origin} has shape {samples.shape}, whose images are too small to tell if the channels are first or last."
        )
    return np.moveaxis(samples, -1, -3) if could_be_last else samples
