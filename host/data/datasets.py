"""Labelled data sets: how one is split, and how to load one of pictures. `sequences.py` loads the other kinds.

A data set has a training split and a test split. Training and evolving hold part of the training split out for
validation. All splits are repeatable, so that a later command can tell which samples a network has not seen.
A *port* is a network's input: its shape, its range of values and their normalisation. `readers.py` reads the formats.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from spikerig.host.data import folders, groups, readers
from spikerig.host.data.front_ends import sequence_port
from spikerig.host.data.groups import Grouping
from spikerig.host.data.labels import numerals, read_labels
from spikerig.host.data.splits import NO_LABEL, Clips
from spikerig.host.data.splits import Split as Split
from spikerig.models.encoders import Encoder, Resize
from spikerig.models.ir.network import Network
from spikerig.models.neurons import Input
from spikerig.sim.signals import describe_axes
from spikerig.support.arrays import Array, Shape, as_finite, is_whole
from spikerig.support.errors import InputError
from spikerig.support.notices import notify

BUILT_IN = ("digits", *readers.TORCHVISION_SETS)
FEWEST_TO_DIVIDE = 5  # samples

_TEST_SHARE = 0.2
_VALIDATION_SHARE = 0.1
_MOST_VALIDATION_SAMPLES = 2000
_VALUES_FOR_STATISTICS = 2**22  # the mean and the standard deviation are measured on about this many values


@dataclass(frozen=True)
class Dataset:
    """A labelled data set.

    Attributes:
        train: The training split.
        test: The test split.
        classes: The name of each class, in the order of their numbers. Real targets have none.
        mirrors: Whether a mirrored image is known to keep its class.
        has_test_split: If not, `train` and `test` are both the whole data set, until it is `divided`.
        has_steps: Whether the samples were read as sequences.
        encoder: What made the samples from their files, for the network to keep.
    """

    train: Split
    test: Split
    classes: Sequence[str]
    mirrors: bool = False
    has_test_split: bool = True
    has_steps: bool = False
    encoder: Encoder | None = None

    @property
    def n_outputs(self) -> int:
        """The number of classes, or of real targets."""
        return len(self.classes) or self.train.y.shape[-1]

    @property
    def axes(self) -> str:
        """How the training split's axes were read, as in "618 samples of 1,301 steps of 4 values"."""
        return describe_axes(self.train.x.shape, self.has_steps or self.train.has_frames, self.train.lengths)

    @property
    def has_only_test_split(self) -> bool:
        """Whether the data came with a test split alone, which then fills both splits."""
        is_array = isinstance(self.train.x, np.ndarray)
        return self.train.x is self.test.x or (is_array and np.may_share_memory(self.train.x, self.test.x))

    def divided(self) -> Dataset:
        """Return the data with a test split. If it came without one, a fixed fifth of each class becomes that split."""
        if self.has_test_split:
            return self
        kept, held_out = _divide(self.train, _TEST_SHARE, seed=0)
        return replace(self, train=self.train.take(kept), test=self.train.take(held_out), has_test_split=True)

    def hold_out(self, seed: int) -> tuple[Array, Split]:
        """Hold a validation split out of the training split. The same `seed` always picks the same samples.

        Returns:
            The indices of the training samples that are left to learn from, in random order, and the validation split.
        """
        n_samples = max(len(self.train.y), 1)
        share = min(_VALIDATION_SHARE, _MOST_VALIDATION_SAMPLES / n_samples)
        kept, held_out = _divide(self.train, share, seed)
        return kept, self.train.take(held_out)

    def digest(self) -> str:
        """Return a SHA-256 of the training split. Data with the same digest and seed has the same validation split."""
        sha = hashlib.sha256(self.train.y.tobytes())
        for content in self.train.contents(self.train.x.dtype):
            sha.update(content)
        if self.train.groups is not None:
            sha.update(repr(self.train.groups.tolist()).encode())
        return sha.hexdigest()

    def port(self) -> Input:
        """Return a port that takes these samples unprocessed, and standardises them."""
        if self.encoder and not isinstance(self.encoder, Resize):
            return sequence_port(self.train, *self.encoder.value_range)
        x = self.train.x
        low, high = self._value_range()
        if self.has_steps and not self.train.has_frames:
            return sequence_port(self.train, low, high)
        stride = math.ceil(x.size / _VALUES_FOR_STATISTICS)
        some = x[::stride].astype(float)
        spread = some.std()
        if spread == 0:
            raise InputError("Every training sample is the same constant, so there is nothing to learn.")

        if self.train.has_frames:  # no offset, so that frames keep their zeros and stay sparse
            return Input(x.shape[2:], kind="values", low=low, high=high, scale=1 / spread, counts=is_whole(some))
        channel_means = some.mean(axis=(0, 2, 3))[:, None, None]
        offset = np.rint(channel_means) if is_whole(some) else channel_means
        return Input(x.shape[1:], kind="values", low=low, high=high, offset=offset, scale=1 / spread)

    def _value_range(self) -> tuple[float, float]:
        """Return the least and the greatest value that the port must accept.

        New samples may be brighter than these. So the greatest is raised to 255 for byte images that exceed 127, and
        to at least 1 for other values that exceed 1/2.
        """
        low = float(min(self.train.x.min(), self.test.x.min(), 0))
        high = float(max(self.train.x.max(), self.test.x.max()))
        are_byte_images = self.train.x.dtype == np.uint8 and (self.train.x.ndim == 4 or self.encoder is not None)
        if are_byte_images and high > 255 // 2:
            return low, 255
        if high > 1 / 2:
            return low, max(high, 1)
        return low, high


def load_data(
    source: str, shape: Shape | None = None, size: int | None = None, grouping: Grouping | None = None
) -> Dataset:
    """Read a data set as `read_data` does. If it has no test split, make one of a fixed fifth of it.

    Example:
        >>> data = load_data("digits")
        >>> data.test.x.shape
        (359, 1, 8, 8)
    """
    return read_data(source, shape, size, grouping).divided()


def read_data(
    source: str, shape: Shape | None = None, size: int | None = None, grouping: Grouping | None = None
) -> Dataset:
    """Read a data set of pictures or frames, with the splits that it comes with.

    Args:
        source: One of `BUILT_IN`, an `.npz` file, a folder of IDX files or a folder of class folders.
        shape: The shape of the input of the network that the data is for, if there is one yet.
        size: Without a `shape`, the length that image files' longer side is scaled to.
        grouping: How to find the groups, such as patients, that no split may divide.
    """
    if source == "digits":
        return assemble(readers.read_digits(), source, grouping).divided()
    if source in readers.TORCHVISION_SETS:
        return assemble(readers.read_torchvision(source), source, grouping)
    path = Path(source)
    if not readers.has_subfolders(path) and readers.hdf5_files(path):
        raise readers.not_pictures(path, folders.EVENTS, shape)
    if path.is_file():
        raw = readers.read_npz_data(path, may_only_test=shape is not None)
        return assemble(readers.as_pictures(raw, shape, path), path, grouping)
    check_folder(source)
    if readers.is_idx_folder(path):
        return assemble(readers.read_idx_folder(path), path, grouping)
    return assemble(readers.read_class_folders(path, shape, size), path, grouping)


def check_folder(source: str) -> None:
    """Refuse the name of a data set that is neither built in nor a file, unless it is a folder."""
    if not Path(source).is_dir():
        raise InputError(f"The data '{source}' is no file or folder, nor one of: {', '.join(BUILT_IN)}.")


def absolute_name(source: str) -> str:
    """Return a name for the data set `source` that works from any folder: an absolute path, unless it is built in."""
    return source if source in BUILT_IN else str(Path(source).resolve())


def with_labels_of(net: Network, data: Dataset) -> Dataset:
    """Return `data` with its labels numbered as `net` numbers its classes.

    Classes are matched by name where the network knows all the data's names, and otherwise by position.
    """
    n_outputs = net[net.output].size
    if data.train.is_regression:
        if net.classes:
            raise InputError("The data has real targets, but the network is a classifier.")
        if data.n_outputs != n_outputs:
            raise InputError(f"The data has {data.n_outputs} real targets, but the network has {n_outputs} outputs.")
        return data
    if net.classes and set(data.classes) <= set(net.classes):
        # The last entry is the one that NO_LABEL, which is -1, picks.
        new_numbers = np.array([*map(net.classes.index, data.classes), NO_LABEL])
        train = replace(data.train, y=new_numbers[data.train.y])
        test = replace(data.test, y=new_numbers[data.test.y])
        return replace(data, train=train, test=test, classes=net.classes)

    if len(data.classes) > n_outputs:
        raise InputError(f"The data has {len(data.classes)} classes, but the network has {n_outputs} outputs.")
    if _are_named(data.classes) and _are_named(net.classes):
        unknown = next(name for name in data.classes if name not in net.classes)
        raise InputError(f"The data has the class '{unknown}', which the network does not know.")
    return data


def _are_named(classes: Sequence[str]) -> bool:
    return list(classes) != numerals(len(classes))


def _divide(split: Split, share: float, seed: int) -> tuple[Array, Array]:
    """Hold out a `share` of each class, in whole groups if there are any. Return the kept and the held-out indices."""
    if split.groups is not None:
        return groups.divide_groups(split, share, seed)
    n_samples = len(split.y)
    labels = split.y if split.y.ndim == 1 else np.zeros(n_samples)
    if n_samples < FEWEST_TO_DIVIDE:
        raise InputError(f"{n_samples} samples are too few to hold any out.")
    shuffled = np.random.default_rng(seed).permutation(n_samples)

    # With the samples lined up class by class, picks at even distances give each class its share.
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    n_held_out = max(round(n_samples * share), 1)
    picks = ((np.arange(n_held_out) + 0.5) * n_samples / n_held_out).astype(int)
    is_held_out = np.isin(shuffled, by_class[picks])
    return shuffled[~is_held_out], shuffled[is_held_out]


def assemble(raw: readers.RawData, origin: str | Path, grouping: Grouping | None) -> Dataset:
    """Check what a reader has returned, number its labels, and find its groups. `origin` is where it was read."""
    n_leading_axes = 2 if raw.has_steps else 1
    shapes = [split.samples.shape[n_leading_axes:] for split in raw.splits]
    if shapes[0] != shapes[-1]:
        raise InputError(f"{origin} has training samples {shapes[0]} but test samples {shapes[-1]}.")
    if any(split.lengths is not None for split in raw.splits):
        raw = raw._replace(splits=[s._replace(lengths=readers.checked_lengths(s, origin)) for s in raw.splits])
    labels, classes = read_labels(raw, origin)

    splits = []
    for split, y in zip(raw.splits, labels, strict=True):
        if not isinstance(split.samples, Clips):  # those were checked file by file
            as_finite(split.samples, f"The data in {origin}")
        splits.append(Split(split.samples, y, split.lengths, _groups_of(split, grouping, origin)))
    data = Dataset(splits[0], splits[-1], classes, raw.mirrors, len(splits) > 1, raw.has_steps, raw.encoder)
    return _with_groups_apart(data, grouping) if grouping else data


def _groups_of(split: readers.RawSplit, grouping: Grouping | None, origin: str | Path) -> Array | None:
    if grouping is None:
        return None
    if split.paths:
        return grouping.of_files(split.paths, Path(origin))
    return grouping.of_arrays(split.arrays, len(split.samples), origin)


def _with_groups_apart(data: Dataset, grouping: Grouping) -> Dataset:
    """Divide the data anew if the user names the test groups, or if its own splits share a group."""
    shared = np.intersect1d(np.asarray(data.train.groups), np.asarray(data.test.groups))
    if not grouping.test and not (data.has_test_split and len(shared)):
        return data
    whole = data.train.joined(data.test) if data.has_test_split else data.train
    names = np.asarray(whole.groups)
    if grouping.test:
        kept, held_out = groups.pick_groups(names, grouping.test)
    else:
        kept, held_out = groups.divide_groups(whole, _TEST_SHARE, seed=0)
        notify(
            f"The data's own training and test splits share groups ({groups.listed(shared)}), so they were pooled "
            f"and divided anew. The test split is now {groups.listed(names[held_out])}. --test-group chooses another."
        )
    return replace(data, train=whole.take(kept), test=whole.take(held_out), has_test_split=True)
