"""The `loihi` target: the Lava processes that `lava` simulates, run on a Loihi 2 through Intel's extension to Lava.

The chip differs from the simulator in two ways that are checked here. The whole network must fit on one chip, and the
sum that a neuron receives in one step must fit in 16 bits.
"""

from __future__ import annotations

import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from spikerig.models import chips
from spikerig.models.ir.network import Network
from spikerig.models.ir.ranges import drive_bounds
from spikerig.sim.backend import Trace
from spikerig.sim.signals import Signals
from spikerig.targets.lava import Lava, energy, synapses
from spikerig.targets.lava.fit import fit
from spikerig.targets.lava.kinds import map_neurons

_EXTENSION = "Intel's Lava extension for Loihi (lava-loihi), which Intel gives to members of its research community"
# Exits with 0 if the extension is installed. It looks for the same module as `lava.utils.loihi.is_installed` does.
_FIND_EXTENSION = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('lava.utils.loihi2_profiler'))"


class Loihi(Lava):
    """Runs an integer network, whole, on the board that the extension's environment variables name.

    Its argument `python` must name an interpreter that has the extension.
    """

    name = "loihi"
    on_chip = True

    def missing(self) -> str | None:
        if self.is_managed:
            return f"A chip needs {_EXTENSION}: name the environment that has it with --lava-python."
        if reason := super().missing():
            return reason
        if not _has_extension(self.python()):
            return f"{self.python()} does not have {_EXTENSION}."
        return None

    def obstacles(self, net: Network) -> list[str]:
        if not net.integer:
            return ["the chip computes in integers: quantise the network"]
        estimate = fit(net, chips.find_chip("loihi2"))
        reasons = list(estimate.obstacles)
        if estimate.chips > 1:
            reasons.append(f"it needs {estimate.chips} chips")
        return reasons

    def _run_rewritten(self, net: Network, signals: Signals, record: Sequence[str], voltages: bool) -> Trace:
        overflowing = energy.count(net, signals).accumulator_overflows
        self.refuse([_describe_overflow(name, "on this input") for name in overflowing])
        return self._run_stage(whole=net, grouped=True, stage=net, signals=signals, record=record, voltages=voltages)

    def _closed_loop_obstacles(self, net: Network) -> list[str]:
        # A closed loop's input is not known beforehand, so the network must be safe in the worst case.
        overflowing = [name for name in net.neurons if _can_overflow(net, name)]
        return [_describe_overflow(name, "on some inputs") for name in overflowing]


@cache
def _has_extension(python: Path) -> bool:
    search = subprocess.run([python, "-E", "-s", "-c", _FIND_EXTENSION], capture_output=True, check=False)
    return search.returncode == 0


def _describe_overflow(name: str, when: str) -> str:
    return f"{when}, the sum that '{name}' receives overflows the chip's 16 bits: quantise with fewer --bits"


def _can_overflow(net: Network, name: str) -> bool:
    """Tell whether any input in the declared range overflows the sum that the population `name` receives."""
    mapping = map_neurons(net, name)
    drive = drive_bounds(net[name].shape, synapses.incoming(net, name), net.ranges)
    lowest = drive.low + mapping.synaptic_bias
    highest = drive.high + mapping.synaptic_bias
    peak = max(np.abs(lowest).max(), np.abs(highest).max())
    return bool(peak > chips.ACCUMULATOR_MAX * mapping.input_unit)
