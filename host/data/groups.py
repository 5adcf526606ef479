"""Keep groups of samples together. A *group* is the samples that share a source, such as a speaker or a patient.

A network that is tested on a speaker whom it has heard scores too well. So a group is never on both sides of a split.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spikerig.host.data.splits import Split
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError

_NAMES_SHOWN = 10


@dataclass(frozen=True)
class Grouping:
    """How to find each sample's group.

    Attributes:
        by: For files, a regular expression whose first parentheses find the group in a file's name. If it has a "/",
            it is matched against the path within the data's folder. For an `.npz` or HDF5 file, the name of an array.
        test: The groups that make up the test split. By default, about a fifth of the samples do.

    Example:
        >>> Grouping("_(.+)_", test=("jackson",))  # for names such as 7_jackson_3.wav
    """

    by: str
    test: Sequence[str] = ()

    def __post_init__(self) -> None:
        names = [self.test] if isinstance(self.test, str) else self.test
        object.__setattr__(self, "test", tuple(str(name) for name in names))

    @classmethod
    def from_options(cls, group: str | None, test_groups: Sequence[str] | None = None) -> Grouping | None:
        """Return the grouping that `--group` and `--test-group` ask for, if any."""
        if test_groups and not group:
            raise InputError("--test-group needs --group, which says how to find each sample's group.")
        return cls(group, test_groups or ()) if group else None

    def of_files(self, paths: Sequence[Path], root: Path) -> Array:
        """Return the group of each file of the data's folder `root`."""
        try:
            pattern = re.compile(self.by)
        except re.error as error:
            raise InputError(f"--group '{self.by}' is not a regular expression: {error}.") from None
        groups = []
        for path in paths:
            name = path.relative_to(root).as_posix() if "/" in self.by else path.name
            match = pattern.search(name)
            group = match and match[1 if pattern.groups else 0]
            if not group:
                raise InputError(
                    f"--group '{self.by}' finds no group in '{name}'. "
                    "Give a regular expression with the group in parentheses, as '_(.+)_' is for 7_jackson_3.wav."
                )
            groups.append(group)
        return np.array(groups)

    def of_arrays(self, arrays: Mapping[str, Array], n_samples: int, origin: object) -> Array:
        """Return the groups in the one of `arrays` that `by` names. `origin` names the data in an error."""
        groups = arrays.get(self.by.lower())
        if groups is None:
            others = f"It has: {', '.join(arrays)}." if arrays else "It has none besides its samples and labels."
            raise InputError(f"{origin} has no array '{self.by}' to group the samples of each split by. {others}")
        if groups.size != n_samples:
            raise InputError(f"'{self.by}' in {origin} needs one group for each of {n_samples:,} samples.")
        return as_text(groups.ravel())


def as_text(names: Array) -> Array:
    """Return names or numbers as strings. Bytes are read as UTF-8."""
    return np.char.decode(names, "utf-8", "replace") if names.dtype.kind == "S" else names.astype(str)


def listed(groups: Iterable[str]) -> str:
    """Name the distinct groups, or the first few."""
    names = sorted(set(groups))
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def pick_groups(groups: Array, names: Sequence[str]) -> tuple[Array, Array]:
    """Hold out the groups that have these `names`. Return the kept and the held-out indices."""
    for name in names:
        if name not in groups:
            raise InputError(f"There is no group '{name}'. There are: {listed(groups)}.")
    is_held_out = np.isin(groups, names)
    if is_held_out.all():
        raise InputError("Every group is a test group, so none is left to train on.")
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


def divide_groups(split: Split, share: float, seed: int) -> tuple[Array, Array]:
    """Hold out whole groups that have about a `share` of each class, and never all of a class.

    Returns:
        The kept and the held-out indices, each in random order.
    """
    rng = np.random.default_rng(seed)
    names, group_numbers = np.unique(np.asarray(split.groups), return_inverse=True)
    has_sample_classes = not (split.is_regression or split.labels_each_step)
    classes = np.unique(split.y, return_inverse=True)[1] if has_sample_classes else np.zeros(len(split.y), int)
    counts = np.zeros((len(names), classes.max() + 1), np.int32)  # of each group's samples in each class
    np.add.at(counts, (group_numbers, classes), 1)

    held_out = _choose_groups(counts, share, rng.permutation(len(names)))
    if not held_out:
        raise InputError(
            f"No group can be held out of {listed(names)}: that would leave a class with nothing to learn from. "
            "Training, validation and testing each need groups of their own, so at least 3 are needed."
        )
    shuffled = rng.permutation(len(group_numbers))
    is_held_out = np.isin(group_numbers[shuffled], held_out)
    return shuffled[~is_held_out], shuffled[is_held_out]


def _choose_groups(counts: Array, share: float, order: Array) -> list[int]:
    """Take each group in `order` that brings the held-out samples nearer to a `share` of each class."""
    totals = counts.sum(axis=0)

    def distance(held_out_counts: Array) -> float:
        return float(np.abs(held_out_counts - share * totals).sum())

    chosen = []
    taken = np.zeros_like(totals)
    for group in order.tolist():
        with_group = taken + counts[group]
        if (with_group < totals).all() and distance(with_group) < distance(taken):
            chosen.append(group)
            taken = with_group
    if chosen:
        return chosen
    # Every group is too large, so the one that comes nearest is taken alone.
    spare = [group for group in order.tolist() if (counts[group] < totals).all()]
    return [min(spare, key=lambda group: distance(counts[group]))] if spare else []
