"""Find users' files in folders, and tell by its suffix what kind of data each holds."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from spikerig.support.errors import InputError
from spikerig.support.notices import notify

PICTURES = "pictures"
SOUNDS = "sounds"
EVENTS = "event recordings"
ARRAYS = "arrays"  # NumPy's files, whose content says if they are events, frames or a signal

SUFFIXES = {
    PICTURES: (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".pgm", ".ppm", ".tif", ".tiff", ".webp"),
    SOUNDS: (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".w64"),
    EVENTS: (".bin", ".aedat4", ".raw", ".dat", ".es"),
    ARRAYS: (".npy", ".npz"),
}

# What phones and older cameras write. Passing over such files in silence would lose samples.
_UNREADABLE_SUFFIXES = {".m4a", ".aac", ".wma", ".amr", ".webm", ".heic", ".heif", ".avif", ".aedat"}
_TEST_FOLDERS = ("test", "val", "valid", "validation")  # in order of preference


class Listing(NamedTuple):
    """The files of one split, and the class number of each."""

    paths: list[Path]
    labels: list[int]


class ClassFolders(NamedTuple):
    """A folder that has a folder of files for each class.

    Attributes:
        kind: What the files hold: a key of `SUFFIXES`.
        splits: The training and the test split, or all the files as one.
        classes: The classes' names, in the order of their numbers.
    """

    kind: str
    splits: list[Listing]
    classes: list[str]


def kind_of(path: Path) -> str | None:
    """Return the key of `SUFFIXES` that a file's suffix belongs to, if any."""
    suffix = path.suffix.lower()
    return next((kind for kind, suffixes in SUFFIXES.items() if suffix in suffixes), None)


def files_in(folder: Path) -> list[Path]:
    """Return the sorted files at any depth of `folder`. Hidden ones, such as `__MACOSX/x.png`, are left out."""
    paths = []
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not _is_hidden(name)]
        paths += [Path(parent, name) for name in names if not _is_hidden(name)]
    for suffix in sorted({path.suffix.lower() for path in paths} & _UNREADABLE_SUFFIXES):
        notify(f"Files that end in {suffix} cannot be read, and were left out. Convert them to use them.")
    return sorted(paths)


def list_class_folders(root: Path, kinds: Sequence[str]) -> ClassFolders:
    """List the class folders that are in `root`, alone or under `train/` and `test/`.

    Only the files of one kind are listed: the kind that most classes have. A tie goes to the earliest of `kinds`.
    """
    folders = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
    in_train = _files_by_class(folders["train"]) if "train" in folders else {}
    test_folder = next((folders[name] for name in _TEST_FOLDERS if name in folders), None)
    if not in_train:  # a folder called 'train' may also be a class, as among vehicles
        splits = [_files_by_class(root)]
    elif test_folder:
        splits = [in_train, _files_by_class(test_folder)]
    else:
        splits = [in_train]

    by_kind = {kind: [_of_kind(split, kind) for split in splits] for kind in (*kinds, *SUFFIXES)}
    in_every_split = [kind for kind, chosen in by_kind.items() if all(chosen)]
    if not in_every_split:
        raise InputError(
            f"{root} holds no IDX files, and no class folders of images, sounds, events or arrays "
            "(alone or under train/ and test/)."
        )
    kind = max(in_every_split, key=lambda each: len(by_kind[each][0]))  # of equals, this is the first
    classes = sorted(set().union(*by_kind[kind]), key=_class_order)
    return ClassFolders(kind, [_listing(split, classes) for split in by_kind[kind]], classes)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__"))


def _files_by_class(folder: Path) -> dict[str, list[Path]]:
    """Return the files of known kinds in each class folder that has any."""
    classes = {}
    for class_folder in sorted(folder.iterdir()):
        if class_folder.is_dir() and not _is_hidden(class_folder.name):
            classes[class_folder.name] = [path for path in files_in(class_folder) if kind_of(path)]
    return {name: paths for name, paths in classes.items() if paths}


def _of_kind(files_by_class: dict[str, list[Path]], kind: str) -> dict[str, list[Path]]:
    classes = {name: [path for path in paths if kind_of(path) == kind] for name, paths in files_by_class.items()}
    return {name: paths for name, paths in classes.items() if paths}


def _listing(files_by_class: dict[str, list[Path]], classes: list[str]) -> Listing:
    listing = Listing([], [])
    for name, paths in files_by_class.items():
        listing.paths.extend(paths)
        listing.labels.extend([classes.index(name)] * len(paths))
    return listing


def _class_order(name: str) -> tuple[int, str]:
    """Sort words alphabetically, and after them numbers by their length, so that 2 comes before 10."""
    n_digits = len(name) if name.isdecimal() else 0
    return n_digits, name
