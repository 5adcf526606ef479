"""The versions of packages and programs, for a report. Asking never fails: what cannot be found is called unknown."""

from __future__ import annotations

import subprocess
import sys
from functools import cache
from importlib import metadata

UNKNOWN = "unknown"
_TIMEOUT_S = 20


@cache
def package_version(package: str, module: str = "") -> str:
    """Return the version of an installed `package`. If pip does not know it, ask its `module`, if that is loaded."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return str(getattr(sys.modules.get(module), "__version__", UNKNOWN))


def describe_packages(*packages: str) -> str:
    """Name some installed packages with their versions, as in "brian2 2.9.0, numpy 2.3.1"."""
    return ", ".join(f"{package} {package_version(package)}" for package in packages)


@cache
def ask_program(*command: str) -> str:
    """Run a `command` that prints a version, and return the first line of its answer."""
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return UNKNOWN
    first_line, _, _ = done.stdout.strip().partition("\n")
    return first_line or UNKNOWN
