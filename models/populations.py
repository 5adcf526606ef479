"""The three kinds of population. `docs/semantics.md` gives their equations."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass, fields
from typing import Literal, TypeAlias

import numpy as np

from spikerig.models.arrays import Array, Parameter, Shape, as_count, as_finite, as_parameter, as_shape
from spikerig.models.errors import InputError

MAX_REFRACTORY = 2**16


@dataclass(frozen=True, eq=False)
class _Population:
    shape: Shape

    def __post_init__(self) -> None:
        shape = as_shape(self.shape)
        vars(self).update(shape=shape)
        vars(self).update({name: as_parameter(value, shape, name) for name, value in self.parameters.items()})

    @property
    def size(self) -> int:
        """The number of neurons."""
        return math.prod(self.shape)

    @property
    def parameters(self) -> dict[str, Array]:
        """The fields that may differ from neuron to neuron."""
        return {field.name: getattr(self, field.name) for field in fields(self) if field.type == "Parameter"}


@dataclass(frozen=True, eq=False)
class Input(_Population):
    """A port that takes spikes, or values from `low` to `high`.

    It emits `(x - offset) * scale`, rounded to a whole number in an integer network. `counts` says that the
    values are whole numbers, such as events in a frame, which quantising must keep apart. `rate`, if given, is the
    chance of a spike at each step with which the network is meant to be driven.
    """

    _: KW_ONLY
    kind: Literal["spikes", "values"] = "spikes"
    low: float = 0.0
    high: float = 1.0
    offset: Parameter = 0.0
    scale: Parameter = 1.0
    counts: bool = False
    rate: Parameter = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        low, high = as_finite([self.low, self.high], "An input's range").astype(float).tolist()
        vars(self).update(low=low, high=high, counts=bool(self.counts))
        if self.kind not in ("spikes", "values"):
            raise InputError(f"An input's kind is 'spikes' or 'values', not {self.kind!r}.")
        if low > high:
            raise InputError(f"An input's range runs from low to high, not from {low:g} to {high:g}.")
        if (self.rate < 0).any() or (self.rate > 1).any():
            raise InputError("An input's rate is a probability, from 0 to 1.")
        if (self.scale <= 0).any():
            raise InputError("An input's scale must be positive.")
        if self.kind == "spikes" and ((low, high) != (0, 1) or not self.is_identity):
            raise InputError("A spike input has no range, offset or scale: declare kind='values'.")

    @property
    def is_identity(self) -> bool:
        """Whether the port has neither an offset nor a scale."""
        return not self.offset.any() and bool((self.scale == 1).all())

    def encode(self, values: Array | float, integer: bool) -> Array:
        """Return what the port emits for `values`."""
        encoded: Array = (values - self.offset) * self.scale
        return np.rint(encoded) if integer else encoded


@dataclass(frozen=True, eq=False)
class LIF(_Population):
    """Current-based leaky integrate-and-fire neurons. The defaults make a plain IF neuron.

    A decay is the fraction that is kept from one step to the next. `inclusive` fires on `>=` rather than
    `>`. `gain` takes no part in the dynamics: it is the number of integer units in one unit of the float
    network that this one was quantised from.
    """

    _: KW_ONLY
    threshold: Parameter = 1.0
    voltage_decay: Parameter = 1.0
    current_decay: Parameter = 0.0
    voltage_bias: Parameter = 0.0
    current_bias: Parameter = 0.0
    reset: Literal["value", "subtract"] = "value"
    reset_voltage: Parameter = 0.0
    refractory: int = 0
    inclusive: bool = False
    gain: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        refractory = as_count(self.refractory, "A refractory period", most=MAX_REFRACTORY)
        vars(self).update(refractory=refractory, inclusive=bool(self.inclusive), gain=_as_gain(self.gain))
        if self.reset not in ("value", "subtract"):
            raise InputError(f"A reset is 'value' or 'subtract', not {self.reset!r}.")
        if self.reset == "subtract" and self.reset_voltage.any():
            raise InputError("A neuron that resets by subtraction has no reset_voltage.")
        for name in ("voltage_decay", "current_decay"):
            if ((decay := getattr(self, name)) < 0).any() or (decay > 1).any():
                raise InputError(f"{name} is the fraction kept at each step, so it must be from 0 to 1.")


@dataclass(frozen=True, eq=False)
class Graded(_Population):
    """Memoryless units that emit the sum of their input and a bias. `gain` is as in `LIF`."""

    _: KW_ONLY
    bias: Parameter = 0.0
    rectify: bool = False
    gain: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(rectify=bool(self.rectify), gain=_as_gain(self.gain))


Population: TypeAlias = Input | LIF | Graded


def emits_spikes(population: Population) -> bool:
    """Tell whether a population emits only 0 and 1."""
    return population.kind == "spikes" if isinstance(population, Input) else isinstance(population, LIF)


def _as_gain(gain: float) -> float:
    if not 0 < gain < math.inf:
        raise InputError(f"A gain must be positive and finite, not {gain}.")
    return float(gain)
