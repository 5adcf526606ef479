"""Check the labels that a data set comes with, and turn them into class numbers or real targets."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from spikerig.host.data.groups import as_text
from spikerig.host.data.readers import RawData, RawSplit
from spikerig.host.data.splits import NO_LABEL
from spikerig.support.arrays import Array, as_finite, is_whole
from spikerig.support.errors import InputError

_MOST_CLASSES = 100_000


def numerals(n_classes: int) -> list[str]:
    """Return the names that classes get if they have none: "0", "1" and so on."""
    return [str(number) for number in range(n_classes)]


def read_labels(raw: RawData, origin: object) -> tuple[list[Array], Sequence[str]]:
    """Return each split's `Split.y`, and the classes' names, of which real targets have none.

    `origin` names the data in an error.
    """
    if raw.has_steps and (raw.has_targets or any(_are_real(split.labels) for split in raw.splits)):
        labels = [_as_targets(split, origin) for split in raw.splits]
        classes: Sequence[str] = ()
        forms = {(y.ndim, y.shape[-1]) for y in labels}
    else:
        labels = [_one_for_each(split, raw.has_steps, origin) for split in raw.splits]
        labels, classes = _numbered(labels, raw.classes, origin)
        forms = {(y.ndim, 1) for y in labels}
    if len(forms) > 1:
        raise InputError(f"{origin} has training labels of shape {labels[0].shape}, but test labels {labels[1].shape}.")

    for y, split in zip(labels, raw.splits, strict=True):
        has_steps = y.ndim == (2 if classes else 3)
        if has_steps and split.lengths is not None:
            is_padding = np.arange(y.shape[1]) >= split.lengths[:, None]
            y[is_padding] = NO_LABEL if classes else np.nan
        if (y == NO_LABEL).all() if classes else np.isnan(y).all():
            raise InputError(f"{origin} has a split in which nothing is labelled.")
    return labels, classes


def _are_real(labels: Array) -> bool:
    """Tell whether labels have fractions, and so cannot be classes. NaN marks a missing one."""
    return labels.dtype.kind == "f" and not is_whole(labels[~np.isnan(labels)])


def _as_targets(split: RawSplit, origin: object) -> Array:
    """Return real targets as (samples, outputs) or (samples, steps, outputs)."""
    n_samples, n_steps = split.samples.shape[:2]
    targets = split.labels
    if targets.dtype.kind not in "biuf" or (np.abs(targets) > np.finfo(np.float32).max).any():
        raise InputError(f"The targets of {origin} must be finite numbers, or NaN where there is none.")
    if targets.shape == (n_samples,) or (targets.shape == (n_samples, n_steps) and n_steps > 1):
        targets = targets[..., None]
    if not targets.size or targets.shape[:-1] not in ((n_samples,), (n_samples, n_steps)):
        raise InputError(
            f"{origin} needs targets of shape ({n_samples}, outputs) or ({n_samples}, {n_steps}, outputs), "
            f"but has {split.labels.shape}."
        )
    return targets.astype(np.float32)


def _one_for_each(split: RawSplit, has_steps: bool, origin: object) -> Array:
    """Return labels as (samples,) or, for sequences, as (samples, steps)."""
    n_samples = len(split.samples)
    shapes = [(n_samples,), split.samples.shape[:2]] if has_steps else [(n_samples,)]
    labels = split.labels
    if labels.shape[-1:] == (1,) and labels.shape[:-1] in shapes:
        labels = labels[..., 0]
    if n_samples and labels.shape in shapes:
        return labels
    problem = f"{origin} needs one label for each of its {n_samples} samples, but has shape {labels.shape}."
    if has_steps:
        problem += (
            f" Labels for each step have shape {shapes[1]}. Turn one-hot labels into class numbers with argmax. "
            "Name real targets 'targets' in place of 'y'."
        )
    raise InputError(problem)


def _numbered(labels: list[Array], classes: Sequence[str] | None, origin: object) -> tuple[list[Array], Sequence[str]]:
    """Return each split's class numbers, and each class's name. Labels that are text name their own classes."""
    flat = np.concatenate([y.ravel() for y in labels])
    if flat.dtype.kind in "US":
        names, flat = np.unique(as_text(flat), return_inverse=True)
        classes = names.tolist()
    as_finite(flat, f"The labels of {origin}")
    n_allowed = len(classes) if classes else _MOST_CLASSES
    label_each_step = labels[0].ndim == 2
    if not is_whole(flat) or flat.min() < (NO_LABEL if label_each_step else 0) or flat.max() >= n_allowed:
        exception = f", or {NO_LABEL} for a step that has none" if label_each_step else ""
        raise InputError(f"The labels of {origin} must be whole numbers from 0 to {n_allowed - 1}{exception}.")
    parts = np.split(flat.astype(np.int64), [labels[0].size])
    numbers = [part.reshape(y.shape) for part, y in zip(parts, labels, strict=False)]
    return numbers, classes or numerals(max(int(flat.max()), 0) + 1)
