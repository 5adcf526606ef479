"""What every encoder provides. An *encoder* turns a picture, a sound or events into a network's input."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from spikerig.support.arrays import Shape
from spikerig.support.errors import InputError

MAX_STEPS = 2**20  # of one sound or recording; at 16 ms a step, that is over four hours
MAX_TAIL_STEPS = 1000
TAIL_STEPS = 8  # silent steps after a sound or a recording, in which its end reaches the network's output


@dataclass(frozen=True, kw_only=True)
class Encoder(ABC):
    """The settings of an encoder. Its fields are plain numbers, strings and tuples, so a `.snn` file can hold them.

    Attributes:
        takes: What it encodes, in words.
    """

    takes: ClassVar[str]

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """The shape of one step of its result, which is the shape of the network's input."""

    @property
    @abstractmethod
    def value_range(self) -> tuple[float, float]:
        """The least and the greatest value that it can give."""

    @abstractmethod
    def describe(self) -> str:
        """Say how to compute the same input elsewhere, such as on a board."""

    def _set(self, **values: Any) -> None:
        """Replace fields with their checked forms. Only `__post_init__` may call this."""
        for name, value in values.items():
            object.__setattr__(self, name, value)


def as_number(value: Any, what: str, least: float = -math.inf, most: float = math.inf) -> float:
    """Return `value` as a finite float from `least` to `most`. `what` names it in an error."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not abs(value) < 1e300:
        raise InputError(f"{what} must be a finite number, not {value!r:.40}.")
    if not least <= value <= most:
        raise InputError(f"{what} must be from {least:g} to {most:g}, not {value:g}.")
    return float(value)


def as_numbers(values: Any, what: str, least: float = -math.inf) -> tuple[float, ...]:
    """Return a list or a tuple as a tuple of finite floats, none of them under `least`."""
    if not isinstance(values, list | tuple):
        raise InputError(f"{what} must be a list of numbers, not {values!r:.40}.")
    return tuple(as_number(value, what, least) for value in values)


def check_steps(n_steps: int, step_ms: float, what: str) -> None:
    """Refuse a sound or a recording that has more than `MAX_STEPS` steps."""
    if n_steps > MAX_STEPS:
        raise InputError(
            f"{what} would take {n_steps:,} steps of {step_ms:g} ms, and the limit is {MAX_STEPS:,}: "
            "cut it into shorter ones."
        )
