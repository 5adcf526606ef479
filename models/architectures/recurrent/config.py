"""The settings of a recurrent spiking neural network (RSNN), as plain data that loads without torch."""

from __future__ import annotations

import math
from dataclasses import dataclass

from spikerig.models.chips import SYNAPSE_DELAY_MAX
from spikerig.models.neurons import Input
from spikerig.support.arrays import as_count
from spikerig.support.errors import InputError, check_choice

NAME = "rsnn"

_LEVELS_PER_DEVIATION = 8
_FEWEST_VALUE_BITS = 4
_MOST_VALUE_BITS = 8
_MAX_LAYERS = 8
_MAX_WIDTH = 4096
_MAX_GROUPS = 16
_MAX_MEMORY = 2048  # a slower leak would round to none on the chip


@dataclass(frozen=True)
class RecurrentConfig:
    """An RSNN's shape and neurons. What is left as None is chosen to suit the data.

    Attributes:
        model: Always "rsnn".
        layers: The number of recurrent layers.
        width: The number of neurons in each layer.
        decay_groups: The number of groups in a layer. A group's neurons share one pair of learned decays, and become
            one population, since the chip has one pair for each population.
        memory: The time constant, in steps, with which the slowest group starts.
        longest_delay: The most steps that a spike takes to return to its own layer. Each neuron has a fixed delay.

    Example:
        >>> config = RecurrentConfig(layers=1, width=128)
    """

    model: str = NAME
    layers: int | None = None
    width: int | None = None
    decay_groups: int = 4
    memory: int | None = None
    longest_delay: int | None = None

    def __post_init__(self) -> None:
        check_choice("model", self.model, [NAME])
        as_count(self.decay_groups, "The number of decay groups", least=1, most=_MAX_GROUPS)
        limits = {"layers": _MAX_LAYERS, "width": _MAX_WIDTH, "memory": _MAX_MEMORY, "longest_delay": SYNAPSE_DELAY_MAX}
        for name, most in limits.items():
            if getattr(self, name) is not None:
                as_count(getattr(self, name), name, least=1, most=most)
        if self.width is not None and self.width < self.decay_groups:
            raise InputError(f"A width of {self.width} is too small for {self.decay_groups} decay groups.")


def input_bits(port: Input) -> int:
    """Return the bits to which the chip's input is rounded: enough for steps of an eighth of a standard deviation.

    Each further bit doubles the first layer's worst-case current, for which its weights may have to give up a bit.
    Counts stay exact however few bits they are given.
    """
    if port.counts:
        return 1
    n_levels = (port.high - port.low) * float(port.scale.max()) * _LEVELS_PER_DEVIATION
    return min(max(math.ceil(math.log2(n_levels + 1)), _FEWEST_VALUE_BITS), _MOST_VALUE_BITS)
