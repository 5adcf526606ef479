"""What every kind of population provides, so that the rest of spikerig need not ask which kind it has.

A *kind* is a subclass, such as `LIF`. A neuron's *drive* is the weighted sum that its projections deliver in one step.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from spikerig.models.neurons.bounds import DriveBounds, Range
from spikerig.models.neurons.integer_form import IntegerForm
from spikerig.support.arrays import Array, Parameter, Shape, as_parameter, as_shape
from spikerig.support.errors import InputError, UnsupportedError

# What a population remembers between steps, by name. Each array is (samples, *shape).
State: TypeAlias = dict[str, Array]


@dataclass(frozen=True, eq=False)
class Population(ABC):
    """A group of neurons or of inputs, as immutable data.

    A field that is annotated as a `Parameter` may differ from neuron to neuron. It takes one number, or any array
    that broadcasts to `shape`, and is held as a read-only array.
    """

    # Fields that the kind gained after release 0.1.0. Each is zero or false unless it is used, and only then is it
    # written to a file. A backend runs a population that uses one only if the backend has declared that field.
    later_fields: ClassVar[tuple[str, ...]] = ()

    shape: Shape

    def __post_init__(self) -> None:
        self._set(shape=as_shape(self.shape))
        for name, value in self.parameters.items():
            self._set(**{name: as_parameter(value, self.shape, name)})

    @property
    def size(self) -> int:
        """The number of neurons."""
        return math.prod(self.shape)

    @property
    def parameters(self) -> dict[str, Array]:
        """The fields that may differ from neuron to neuron."""
        names = [each.name for each in fields(self) if each.type in ("Parameter", Parameter)]
        return {name: getattr(self, name) for name in names}

    @property
    def later_fields_in_use(self) -> list[str]:
        """The names of those `later_fields` that are not zero or false."""
        return [name for name in self.later_fields if np.any(getattr(self, name))]

    @property
    @abstractmethod
    def emits_spikes(self) -> bool:
        """Whether the population emits only 0 and 1."""

    @abstractmethod
    def output_range(self, drive: DriveBounds, integer: bool) -> Range:
        """Bound what the population emits, for any drive within `drive`, in an integer or a float network."""

    def check_integer(self, name: str, drive: DriveBounds) -> None:
        """Refuse the population called `name` unless its numbers are whole, and cannot overflow for any `drive`."""
        raise UnsupportedError(f"'{name}' is of the kind {type(self).__name__}, which has no integer form.")

    def _set(self, **values: object) -> None:
        """Put checked values in place of the given ones, while the frozen dataclass is being made."""
        vars(self).update(values)


@dataclass(frozen=True, eq=False)
class Neuron(Population):
    """A population that projections drive. A kind of neuron subclasses it.

    Attributes:
        gain: The number of integer units in one unit of the float network that this one was quantised from.
            It takes no part in the dynamics.
    """

    # The arrays of its `State`, which start at zero unless `at_rest` says otherwise.
    # One that is called "voltage" can be recorded.
    state_names: ClassVar[tuple[str, ...]] = ()

    gain: float = field(default=1.0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.gain < math.inf:
            raise InputError(f"A gain must be positive and finite, not {self.gain}.")
        self._set(gain=float(self.gain))

    @property
    def has_voltage(self) -> bool:
        """Whether the neurons have a voltage to record."""
        return "voltage" in self.state_names

    def at_rest(self, n_samples: int) -> State:
        """Return the state from which each of `n_samples` samples starts."""
        return {name: np.zeros((n_samples, *self.shape)) for name in self.state_names}

    @abstractmethod
    def step(self, state: State, drive: Array, integer: bool) -> Array:
        """Advance `state` by one step, and return what the neurons emit.

        Args:
            state: What `at_rest` returned. Its arrays are replaced by those of the next step.
            drive: The sum that the projections deliver in this step, as (samples, *shape) in float64.
            integer: Whether to compute as the chip does.
        """

    def integer_form(self) -> IntegerForm[Any] | None:
        """Return these neurons with the rules by which they are quantised, or None if their kind has no such rules.

        A subclass that adds a field or has its own `step` is quantised only if it overrides this method too.
        """
        return None

    def with_constant_drive(self, drive: Array) -> Self:
        """Return these neurons with a bias that acts as if `drive` were delivered at every step."""
        raise UnsupportedError(f"Neurons of the kind {type(self).__name__} take no bias.")

    def with_adjusted_bias(self, factor: float, shift: float) -> Self:
        """Return these neurons with their biases multiplied by `factor`, and then raised by `shift * threshold`."""
        raise UnsupportedError(f"Neurons of the kind {type(self).__name__} have no bias that a search can adjust.")

    def term_sizes(self, values: Array, drive: Array, emitted: Array) -> Array:
        """Return the size of the largest term that was summed into each value.

        A sum of large terms has a large rounding error, even if the terms cancel. So `conform`, which compares
        backends, scales its tolerance by these sizes.

        Args:
            values: The magnitudes of the recorded voltages, or of what is emitted if that is not spikes.
            drive: The sum of the magnitudes of all that is delivered.
            emitted: What the neurons emitted. Like the others, it is (samples, steps, *shape).
        """
        return np.asarray(np.maximum(values, drive))

    def output_range(self, drive: DriveBounds, integer: bool) -> Range:
        """Spikes are 0 or 1. Other values have no bound, unless their kind proves one."""
        return Range(0, 1) if self.emits_spikes else Range(-math.inf, math.inf)

    def sum_range(self, drive: DriveBounds) -> Range:
        """Bound the sum in which the neurons gather their drive. In an integer network, it must fit in 24 bits."""
        return Range(float(drive.low.min()), float(drive.high.max()))
