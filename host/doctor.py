"""Find out which backends work on this machine, by running one small network on each.

A *backend* is a simulator or a device that runs networks. The network comes from the *suite*, a set of built-in cases
whose right output is written down.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from spikerig.sim.backend import Backend, find_backend, installed_backends, run
from spikerig.sim.suite import cases
from spikerig.support import progress
from spikerig.targets.lava import Lava, environment
from spikerig.targets.lava.loihi import Loihi
from spikerig.targets.serial import Serial


class Finding(NamedTuple):
    """Whether a backend is `available`, and in `detail` how to use it or what to do about it."""

    available: bool
    detail: str


def examine(resolve: Callable[[str], str | Backend], make_lava: bool) -> dict[str, Finding]:
    """Try every installed backend, and return what was found for each name.

    Args:
        resolve: Returns the backend to try for a name, or the name itself for the default one.
        make_lava: Whether to make Lava's environment if it is not there yet, which takes a download.
    """
    findings = {}
    for name in progress.track(sorted(installed_backends()), "Trying targets"):
        try:
            findings[name] = _examine_one(name, find_backend(resolve(name)), make_lava)
        except Exception as error:  # noqa: BLE001 - one broken install or plug-in must not hide the others
            findings[name] = Finding(False, str(error) or type(error).__name__)
    return findings


def _examine_one(name: str, backend: Backend, make_lava: bool) -> Finding:
    if isinstance(backend, Serial):
        return Finding(
            True, f"As serial:PORT, with `spikerig serve` or a flashed board at the far end. {_describe_ports()}"
        )
    # For Lava, `missing()` would download and install the environment, so this case comes first.
    if type(backend) is Lava and backend.is_managed and not environment.is_ready() and not make_lava:
        return Finding(False, "Its environment is made on first use, or now by: spikerig doctor --setup lava")
    if reason := backend.missing():
        return Finding(False, reason)
    if isinstance(backend, Loihi):  # this command runs nothing on hardware
        return Finding(True, "Intel's extension is there. Try a board with: spikerig conform --suite loihi")
    if _gives_wrong_spikes(backend):
        return Finding(False, f"It runs, but gives wrong spikes: see spikerig conform --suite {name}")
    if type(backend) is Lava:
        return Finding(True, f"The simulator, in {backend.python()}")
    return Finding(True, "")


def _gives_wrong_spikes(backend: Backend) -> bool:
    """Run the first case of the suite that the backend accepts, and compare with its written answer."""
    for case in cases():
        if not backend.all_obstacles(case.net):
            recording = run(case.net, case.inputs, backend)
            return not np.array_equal(recording.output, case.output)
    return False


def _describe_ports() -> str:
    """List the serial ports without opening any, since that resets many boards."""
    from serial.tools.list_ports import comports

    ports = ", ".join(port.device for port in sorted(comports()))
    return f"Ports here, not tried: {ports}" if ports else "No port was found here."
