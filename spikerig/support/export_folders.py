"""Write an export that is a folder. Of an earlier one, only files that spikerig wrote are replaced: all, or none.

An export carries a *manifest* with the SHA-256 of each file as it was written, so that a later export can tell whether
the user has edited one. The new files are written to a hidden *draft* folder first, and moved in once complete.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spikerig.support import progress
from spikerig.support.errors import InputError

_MANIFEST = "spikerig-export.json"
_DRAFT_PREFIX = ".spikerig-draft-"


@dataclass(frozen=True)
class FolderKind:
    """A kind of export.

    Attributes:
        description: Its name in a message, such as "a Lava export".
        files: The paths of its files, in the order of writing. The last should be one that nothing runs without, so
            that a folder never runs with half of each export.
        edited_without_manifest: For a kind that was once written with no manifest. Given a folder, it lists the files
            that look edited, or returns None if the folder is no such export.
    """

    description: str
    files: tuple[str, ...]
    edited_without_manifest: Callable[[Path], list[str] | None] | None = None


@contextlib.contextmanager
def replacing(folder: Path, kind: FolderKind) -> Iterator[Path]:
    """Yield a draft folder in which to write an export, and then move its files into `folder`.

    A folder that holds something other than an export is refused. So is an export whose code or plan was edited.
    An edited README is kept, as is every file that is no part of the export.
    """
    edited = _edited_files(folder, kind)
    if blocking := [name for name in edited if name != "README.md"]:
        raise InputError(
            f"{folder / blocking[0]} has changed since it was exported, and a new export would replace it: "
            "move it out of the folder, or name a new folder."
        )
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=_DRAFT_PREFIX, dir=folder) as temporary:
            draft = Path(temporary)
            yield draft
            _write_manifest(draft, kind.files)
            unedited = [name for name in kind.files if name not in edited]
            _swap(folder, draft, [_MANIFEST, *unedited])
    except BaseException:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise
    if edited:
        progress.say(f"{folder / 'README.md'} was edited, so it is kept as it is. It may describe an earlier export.")


def _write_manifest(draft: Path, names: Sequence[str]) -> None:
    digests = {name: digest(draft / name) for name in names}
    text = json.dumps({"version": 1, "sha256": digests}, indent=2)
    (draft / _MANIFEST).write_text(text + "\n", encoding="utf-8")


def _swap(folder: Path, draft: Path, names: Sequence[str]) -> None:
    """Move the files called `names` out of `folder`, and those of `draft` in."""
    old = draft / "old"
    for name in names:
        for parent in (folder, old):
            (parent / name).parent.mkdir(parents=True, exist_ok=True)
    existing = [name for name in names if (folder / name).exists()]
    for name in names:  # the new files must be on disk before the old ones go
        with (draft / name).open("rb+") as file:
            os.fsync(file.fileno())
    for name in existing:
        shutil.copymode(folder / name, draft / name)
    moves_out = [(folder / name, old / name) for name in reversed(existing)]
    moves_in = [(draft / name, folder / name) for name in names]
    _move_all_or_none(moves_out + moves_in)


def _move_all_or_none(moves: Sequence[tuple[Path, Path]]) -> None:
    """Move each file from its source to its target. If anything stops that, even Ctrl-C, move them all back."""
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            source.replace(target)
    except BaseException:
        for source, target in reversed(begun):
            was_moved = not source.exists()
            if was_moved:
                target.replace(source)
        raise


def _edited_files(folder: Path, kind: FolderKind) -> list[str]:
    """List the files of an earlier export that are not as they were written. Refuse any other folder."""
    if not os.path.lexists(folder):
        return []
    not_an_export = InputError(f"{folder} exists, and is not {kind.description}: name a new folder.")
    if not folder.is_dir():
        raise not_an_export
    if all(entry.name.startswith(_DRAFT_PREFIX) for entry in folder.iterdir()):
        return []  # it is empty, or holds only the drafts that a killed export left

    digests = read_object(folder / _MANIFEST).get("sha256")
    if isinstance(digests, dict):
        if kind.files[-1] not in digests:
            raise not_an_export
        present = [name for name in kind.files if os.path.lexists(folder / name)]
        return [name for name in present if not _has_digest(folder / name, digests.get(name))]
    if os.path.lexists(folder / _MANIFEST):
        raise InputError(f"{folder / _MANIFEST} is damaged, so edits there cannot be seen: name a new folder.")
    edited = kind.edited_without_manifest(folder) if kind.edited_without_manifest else None
    if edited is None:
        raise not_an_export
    return edited


def _has_digest(path: Path, expected: object) -> bool:
    return is_regular_file(path) and digest(path) == expected


def is_regular_file(path: Path) -> bool:
    """Tell whether `path` is a file, and not a link to one."""
    return path.is_file() and not path.is_symlink()


def read_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty one if the file is missing or holds anything else."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def digest(path: Path) -> str:
    """Return the SHA-256 of a file of the export. All but an `.npz` file are text."""
    if path.suffix != ".npz":
        return hashlib.sha256(unix_text(path)).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def unix_text(path: Path) -> bytes:
    """Read a text file. Line ends that git has converted are not an edit."""
    return path.read_bytes().replace(b"\r\n", b"\n")
