"""Limits on what a network may cost, counted exactly as `spikerig inspect` counts it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from spikerig.models.chips import CHIPS
from spikerig.models.ir.network import Network
from spikerig.support.arrays import Array
from spikerig.support.errors import SpikerigError, UnsupportedError
from spikerig.targets.board import boards, program
from spikerig.targets.lava import energy
from spikerig.targets.lava.fit import fit

Costs: TypeAlias = Mapping[str, float]  # by the keys of `UNITS`

# The keys are those of `inspect --json`.
OPERATIONS = "synaptic_operations"
FLASH = "flash"
CORES = "cores"
UNITS = {OPERATIONS: "synaptic operations", FLASH: "bytes of flash", CORES: "Loihi 2 cores"}

N_SAMPLES_COUNTED = 128  # validation samples on which synaptic operations are counted


class OverBudgetError(SpikerigError):
    """No network that is worth having meets the limits."""

    exit_code = 1


@dataclass(frozen=True)
class Budget:
    """The most that a network may cost.

    Attributes:
        limits: The limit on each cost that has one.
        samples: The inputs on which synaptic operations are counted.
    """

    limits: Costs
    samples: Array

    def costs(self, net: Network) -> Costs:
        """Return those costs of an integer network that have a limit."""
        costs: dict[str, float] = {}
        if OPERATIONS in self.limits:
            costs[OPERATIONS] = energy.synaptic_operations(net, self.samples)
        if FLASH in self.limits:
            costs[FLASH] = boards.Board.firmware_flash + len(program.pack(net).data)
        if CORES in self.limits:
            costs[CORES] = _count_cores(net)
        return costs

    def load(self, costs: Costs) -> float:
        """Return the largest share of a limit that the `costs` take. It is at most 1 if all the limits are met."""
        return max(costs[key] / limit for key, limit in self.limits.items())


def describe(costs: Costs) -> str:
    """Return costs or limits as words, such as "40,000 bytes of flash and 12 Loihi 2 cores"."""
    return " and ".join(f"{value:,.0f} {UNITS[key]}" for key, value in costs.items())


def _count_cores(net: Network) -> int:
    on_chip = fit(net, CHIPS["loihi2"])
    if not on_chip.placements:  # its count of 0 would meet any limit
        raise UnsupportedError(f"The cores of this network cannot be counted: {'; '.join(on_chip.obstacles)}.")
    return on_chip.cores
