"""A split of a data set: its samples, with their labels, lengths and groups.

Sounds and recordings differ in length. Each runs for its own number of steps, and its answer is read from those steps
alone. So padding never changes an answer, and is added only to the few samples that are run together.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from spikerig.support.arrays import Array, Shape
from spikerig.support.errors import InputError
from spikerig.support.files import allocate_large

NO_LABEL = -1

# An array of samples, or `Clips`, which is indexed in the same way.
SampleArray: TypeAlias = Any

_SAMPLES_PER_COPY = 256  # copying so few at a time needs no second array of the whole size
_FINGERPRINT_BYTES = 8
_BATCH_VALUES = 2**24
_MOST_PADDING = 1.5  # the longest sample of a batch, as a multiple of its shortest


class Clips:
    """Sequences of different lengths, which look like an array of (samples, steps, *shape) but hold no padding.

    One index gives that clip, at its own length. Several give an array, padded with zeros to the longest of them.

    Args:
        clips: Each clip, as an array or a sparse matrix that has a row for each step.
        step_shape: The shape of one step.
    """

    def __init__(self, clips: Sequence[Any], step_shape: Shape) -> None:
        self.clips = list(clips)
        self.step_shape = step_shape
        self.lengths = np.array([clip.shape[0] for clip in clips], np.int64)
        self.shape = (len(clips), int(self.lengths.max(initial=0)), *step_shape)
        self.ndim = len(self.shape)
        self.dtype = np.result_type(np.uint8, *{clip.dtype for clip in clips})

    def __len__(self) -> int:
        return len(self.clips)

    def __iter__(self) -> Iterator[Array]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, which: int | slice | Array) -> Array:
        if isinstance(which, int | np.integer):
            clip = self.clips[which]
            dense: Array = clip.toarray() if sparse.issparse(clip) else clip
            return dense.reshape(-1, *self.step_shape)
        chosen = self.take(which)
        padded = allocate_large(chosen.shape, self.dtype)
        for row, clip, length in zip(padded, chosen.clips, chosen.lengths, strict=True):
            if sparse.issparse(clip):
                clip.toarray(out=row[:length].reshape(length, -1))
            else:
                row[:length] = clip
            row[length:] = 0
        return padded

    def take(self, which: Array | slice) -> Clips:
        """Return some of the clips, without copying or padding them."""
        indices = range(len(self))[which] if isinstance(which, slice) else which
        return Clips([self.clips[index] for index in indices], self.step_shape)


class Batch(NamedTuple):
    """Some sequences as one array, with their labels and the number of steps that each really has."""

    x: Array
    y: Array
    lengths: Array


@dataclass(frozen=True, eq=False)
class Split:
    """Some samples and their labels. It unpacks as `x, y`.

    Attributes:
        x: Still images as (samples, C, H, W), or sequences as (samples, steps, *shape).
        y: Class numbers as (samples,), or as (samples, steps) with -1 for a step that has none.
            Or real targets, as floats of (samples, outputs) or (samples, steps, outputs), with NaN for none.
        lengths: The number of steps of each sample, if they differ.
        groups: The name of each sample's group, such as its speaker, if the data was grouped.
    """

    x: SampleArray
    y: Array
    lengths: Array | None = None
    groups: Array | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.x, self.y))

    @property
    def has_frames(self) -> bool:
        """Whether each sample is a sequence of frames, and not one still image."""
        return bool(self.x.ndim == 5)

    @property
    def is_regression(self) -> bool:
        """Whether `y` holds real targets, and not classes."""
        return self.y.dtype.kind == "f"

    @property
    def labels_each_step(self) -> bool:
        """Whether `y` has an axis of steps."""
        return self.y.ndim == (3 if self.is_regression else 2)

    def take(self, which: Array | slice) -> Split:
        """Return the samples that `which` selects: a slice, or an array of indices."""
        lengths = None if self.lengths is None else self.lengths[which]
        groups = None if self.groups is None else self.groups[which]
        return Split(_take(self.x, which), self.y[which], lengths, groups)

    def at_most(self, limit: int | None) -> Split:
        """Return the first `limit` samples. If the samples are sorted by class, take evenly spaced ones instead."""
        n_samples = len(self.y)
        is_sorted_by_class = self.y.ndim == 1 and (np.diff(self.y) >= 0).all()
        if limit and limit < n_samples and is_sorted_by_class:
            return self.take(np.arange(limit) * n_samples // limit)
        return self.take(slice(limit))

    def batch(self, which: Array | slice) -> Batch:
        """Return some sequences as arrays that have as many steps as the longest of them."""
        x = self.x[which]
        y = self.y[which]
        lengths = np.full(len(x), x.shape[1]) if self.lengths is None else self.lengths[which]
        n_steps = lengths.max()
        return Batch(x[:, :n_steps], y[:, :n_steps] if self.labels_each_step else y, lengths)

    def padded(self) -> Array:
        """Return all the samples as one array, in which clips are padded with zeros to the longest."""
        padded: Array = self.x[:]
        return padded

    def similar_lengths(self, max_samples: int | None = None) -> Iterator[Array]:
        """Yield the indices of all the sequences, in batches that need little padding and little memory."""
        lengths = np.full(len(self.x), self.x.shape[1]) if self.lengths is None else self.lengths
        return batches_by_length(lengths, math.prod(self.x.shape[2:]), max_samples)

    def joined(self, other: Split) -> Split:
        """Return these samples followed by those of `other`."""
        if isinstance(self.x, Clips):
            x: SampleArray = Clips(self.x.clips + other.x.clips, self.x.step_shape)
        elif self.x.shape[1:] != other.x.shape[1:]:
            raise InputError(
                f"The splits cannot be pooled, since their samples have shapes {self.x.shape[1:]} and "
                f"{other.x.shape[1:]}. Pad them to one length, and give their lengths."
            )
        else:
            x = allocate_large((len(self.x) + len(other.x), *self.x.shape[1:]), np.result_type(self.x, other.x))
            np.concatenate([self.x, other.x], out=x)
        y = np.concatenate([self.y, other.y])
        return Split(x, y, _joined(self.lengths, other.lengths), _joined(self.groups, other.groups))

    def contents(self, dtype: DTypeLike) -> Iterator[bytes]:
        """Yield bytes that identify each sample, with its values as `dtype`."""
        for sample in self.x.clips if isinstance(self.x, Clips) else self.x:
            if sparse.issparse(sample):
                places = np.concatenate([sample.indptr, sample.indices]).astype("<i4")
                yield places.tobytes() + sample.data.astype(dtype).tobytes()
            else:
                yield sample.astype(dtype).tobytes()

    def fingerprints(self) -> Array:
        """Return a 64-bit hash of each sample's values, which is the same whatever their dtype."""
        hashes = []
        for content in self.contents("<f4"):
            digest = hashlib.sha256(content).digest()
            hashes.append(digest[:_FINGERPRINT_BYTES])
        return np.frombuffer(b"".join(hashes), "<u8")


def batches_by_length(lengths: Array, step_size: int, max_samples: int | None = None) -> Iterator[Array]:
    """Yield the indices of sequences in batches of similar length. One step has `step_size` values."""
    order = np.argsort(lengths, kind="stable")
    ascending = lengths[order]
    first = 0
    while first < len(order):
        n_similar = int(np.searchsorted(ascending, int(ascending[first] * _MOST_PADDING), side="right")) - first
        longest = int(ascending[first + n_similar - 1])
        n_that_fit = max(_BATCH_VALUES // (longest * step_size), 1)
        n_samples = min(n_similar, n_that_fit, max_samples or n_similar)
        yield order[first : first + n_samples]
        first += n_samples


def _take(x: SampleArray, which: Array | slice) -> SampleArray:
    if isinstance(x, Clips):
        return x.take(which)
    if isinstance(which, slice):
        return x[which]
    taken = allocate_large((len(which), *x.shape[1:]), x.dtype)
    for start in range(0, len(which), _SAMPLES_PER_COPY):
        piece = slice(start, start + _SAMPLES_PER_COPY)
        taken[piece] = x[which[piece]]
    return taken


def _joined(first: Array | None, second: Array | None) -> Array | None:
    if first is None or second is None:
        return None
    return np.concatenate([first, second])
