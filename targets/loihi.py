"""The `loihi` target: the plan that `lava` simulates, run on a Loihi 2 through Intel's extension to Lava."""

from __future__ import annotations

import subprocess
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from spikerig.models import chips
from spikerig.models.arrays import Array
from spikerig.models.network import Network
from spikerig.models.populations import Graded, Input
from spikerig.models.projections import OneToOne
from spikerig.models.ranges import drive_bounds
from spikerig.sim.backend import Link, Trace
from spikerig.sim.signals import Signals, extent
from spikerig.targets import energy
from spikerig.targets.fit import fit
from spikerig.targets.lava import Lava, LavaLink, plan

_EXTENSION = "Intel's Lava extension for Loihi (lava-loihi), which Intel gives to members of its research community"
# What `lava.utils.loihi.is_installed` looks for.
_PROBE = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('lava.utils.loihi2_profiler'))"


class Loihi(Lava):
    """Runs an integer network, whole, on the board that the extension's environment variables name."""

    name = "loihi"
    on_chip = True

    def missing(self) -> str | None:
        if self.is_managed:
            return f"A chip needs {_EXTENSION}: name the environment that has it with --lava-python."
        if reason := super().missing():
            return reason
        return None if _has_extension(self.python()) else f"{self.python()} does not have {_EXTENSION}."

    def obstacles(self, net: Network) -> list[str]:
        if not net.integer:
            return ["the chip computes in integers: quantise the network"]
        placement = fit(net, chips.find_chip("loihi2"))
        return [*placement.obstacles, *[f"it needs {placement.chips} chips"] * (placement.chips > 1)]

    def run(self, net: Network, signals: Signals, record: Sequence[str], voltages: bool) -> Trace:
        self.refuse([_overflow(name, "on this input") for name in energy.count(net, signals).accumulator_overflows])
        net, biases = _biases_as_inputs(net)
        return self._run_stage(net, signals | _constant(biases, *extent(signals)), record, voltages)

    def connect(self, net: Network) -> Link:
        # A closed loop's input is not known beforehand, so only the worst case can clear it.
        self.refuse([_overflow(name, "on some inputs") for name in net.neurons if _can_overflow(net, name)])
        lowered, biases = _biases_as_inputs(net)
        return LavaLink(net, self._session(lowered, [net.output], None, 0), _constant(biases, 1, 1))


@cache
def _has_extension(python: Path) -> bool:
    return not subprocess.run([python, "-E", "-s", "-c", _PROBE], capture_output=True, check=False).returncode


def _overflow(name: str, when: str) -> str:
    return f"{when}, the sum that '{name}' receives overflows the chip's 16 bits: quantise with fewer --bits"


def _can_overflow(net: Network, name: str) -> bool:
    bounds = drive_bounds(net[name].shape, net.incoming[name], net.ranges)
    return bool(max(np.abs(bound).max() for bound in bounds) > chips.ACCUMULATOR_MAX * plan.unit(net, name))


def _biases_as_inputs(net: Network) -> tuple[Network, dict[str, Array]]:
    """The host can reach a chip's neurons only through synapses, so a constant that it sends needs a port."""
    populations, projections, biases = dict(net.populations), list(net.projections), {}
    for name, p in net.neurons.items():
        bias, unit = p.bias if isinstance(p, Graded) else p.current_bias, plan.unit(net, name)
        if bias.any():
            populations[name] = replace(p, bias=0) if isinstance(p, Graded) else replace(p, current_bias=0)
            values = biases[port := f"{name}.bias"] = np.broadcast_to(bias / unit, p.shape).astype(np.int32)
            populations[port] = Input(p.shape, kind="values", low=values.min(), high=values.max())
            projections.append(OneToOne(port, name, exponent=unit.bit_length() - 1))
    return replace(net, populations=populations, projections=projections), biases


def _constant(values: dict[str, Array], n_samples: int, n_steps: int) -> Signals:
    return {name: np.broadcast_to(x, (n_samples, n_steps, *x.shape)) for name, x in values.items()}
