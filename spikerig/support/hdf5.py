"""Read HDF5 files in a child process, since one damaged byte can make the HDF5 library crash or loop for ever.

The parent sends the reading function and the path to the child, and gets back the result. Both travel as pickles,
between two processes of this same program.
"""

from __future__ import annotations

import math
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

from spikerig.support.errors import InputError

T = TypeVar("T")
# The child's time limit is an allowance for starting Python, plus the time to read the file at the slowest rate.
_START_SECONDS = 8.0
_SLOWEST_BYTES_PER_SECOND = 1e6
_MAX_DEPTH = 32


def read_apart(read: Callable[[Path], T], path: Path) -> T:
    """Return `read(path)`, or raise its InputError. `read` must be a function at the top level of a module."""
    timeout = _START_SECONDS + path.stat().st_size / _SLOWEST_BYTES_PER_SECOND
    command = [sys.executable, "-P", "-m", __name__]  # with -P, no module is imported from the current folder
    request = pickle.dumps((read, path))
    try:
        child = subprocess.run(command, input=request, capture_output=True, timeout=timeout, check=True)
    except subprocess.SubprocessError:
        raise InputError(
            f"{path} is damaged: the HDF5 library failed on it, or had not read it in {timeout:.0f} s."
        ) from None
    result = pickle.loads(child.stdout)
    if isinstance(result, InputError | PermissionError):
        raise result
    return cast(T, result)


def walk(path: Path, group: Any, depth: int = 0) -> Iterator[tuple[str, int]]:
    """Yield the name and the declared bytes of every group and array under `group`, without reading any array.

    Whatever would make the library open another file than the one at `path` is refused.
    """
    import h5py

    for key in group:
        is_stored_here = isinstance(group.get(key, getlink=True), h5py.HardLink)
        if depth > _MAX_DEPTH or not is_stored_here:
            raise InputError(f"{path}: '{group.name}/{key}' links elsewhere, or is nested too deeply.")
        item = group[key]
        if isinstance(item, h5py.Group):
            yield from walk(path, item, depth + 1)
            yield item.name, 0
        elif item.external or item.is_virtual:
            raise InputError(f"{path}: '{item.name}' keeps its data in another file.")
        else:
            yield item.name, math.prod(item.shape or ()) * item.dtype.itemsize


def _serve_parent() -> None:
    """Answer the one request on stdin. An expected error is sent back in place of the result."""
    read, path = pickle.load(sys.stdin.buffer)
    try:
        result = read(path)
    except (InputError, PermissionError) as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)


if __name__ == "__main__":
    _serve_parent()
