"""Find a C compiler, run it, and keep what it builds in the user's cache folder.

Firmware is built by Zig's C compiler, which pip installs as `ziglang`, and which needs nothing else to build for Arm.
"""

from __future__ import annotations

import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

import platformdirs

from spikerig.support.errors import TargetError

SOURCES = Path(__file__).parent
STRICT = ("-std=c99", "-pedantic", "-Wall", "-Wextra")
INCLUDES = (f"-I{SOURCES / 'runtime'}", f"-I{SOURCES / 'firmware'}")
HOW_TO_GET_ZIG = "install spikerig's extra 'boards', or run: pip install ziglang intelhex"
_SOURCE_FOLDERS = ("runtime", "firmware", "ports")
_ERROR_CHARACTERS = 1500  # of a compiler's output, in a message


def zig() -> list[str] | None:
    """Return the command that runs Zig, if it is installed."""
    return [sys.executable, "-m", "ziglang"] if importlib.util.find_spec("ziglang") else None


def zig_version() -> str:
    """Return the version of Zig, which must be installed."""
    return version("ziglang")


def host_compiler() -> list[str] | None:
    """Return the command that compiles for this machine: `$CC`, or else the system's own compiler, or else Zig's."""
    if chosen := os.environ.get("CC"):
        return shlex.split(chosen)
    if system := shutil.which("cc"):
        return [system]
    command = zig()
    return [*command, "cc"] if command else None


def run(command: Sequence[str | Path]) -> None:
    """Run a compiler or a linker. If it fails, the error quotes what it said."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise TargetError(f"The C compiler '{command[0]}' cannot be run: {error.strerror}.") from None
    if done.returncode != 0:
        raise TargetError(f"The C compiler failed: {done.stderr.strip()[:_ERROR_CHARACTERS]}")


def cached(name: str, settings: object, build: Callable[[Path], None]) -> Path:
    """Return the path of a built file, and build it only if these sources have not yet been built in this way.

    Args:
        name: The file's name.
        settings: Whatever decides the result apart from the C sources, such as the compiler and its options.
        build: Writes the file to the path that it is given, and may put other files beside it.
    """
    digest = hashlib.sha256(repr(settings).encode())
    for folder in _SOURCE_FOLDERS:
        for source in sorted((SOURCES / folder).iterdir()):
            digest.update(source.read_bytes())
    cache = platformdirs.user_cache_path("spikerig", ensure_exists=True)
    path = cache / f"{digest.hexdigest()[:16]}-{name}"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=cache) as draft:
            build(Path(draft) / name)
            (Path(draft) / name).replace(path)  # atomically, since another process may be building the same
    return path
