"""Writes that are whole or absent, and reads that check a format's version."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from spikerig.models.errors import InputError


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is complete and on disk."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder: name a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: str | os.PathLike[str], data: bytes) -> None:
    """Write `data` to `path`, atomically."""
    with atomic_write(path) as file:
        file.write(data)


def existing_file(path: str | os.PathLike[str]) -> Path:
    """Return `path`, which must name a file."""
    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path} is a folder, not a file." if path.is_dir() else f"{path} does not exist.")
    return path


def check_version(header: Any, newest: int, what: object) -> None:
    """Refuse a header without a format version, or with one that this release does not know."""
    version = header.get("version") if isinstance(header, dict) else None
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{what} has no valid format version.")
    if version > newest:
        raise InputError(f"{what} has format version {version}, and this spikerig reads up to {newest}: upgrade it.")
