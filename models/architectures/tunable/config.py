"""The settings of a fine-tuned model, as plain data that loads without torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

NAME = "tuned"


@dataclass(frozen=True)
class TunedConfig:
    """What learns in a network, and how it is rounded. `grid.plan_grid` chooses all of it.

    Attributes:
        model: Always "tuned".
        learned: The positions, in `Network.projections`, of the projections whose weights learn.
        input_bits: The bits to which each input is rounded.
        gains: For each population of neurons, the number of integer units in one float unit.
        forms: For each population of neurons, which of its `IntegerForm.stock_forms` it takes on the chip.
        n_steps: The length of the longest sample, which bounds an integrator that does not leak.
    """

    model: str = NAME
    learned: Sequence[int] = ()
    input_bits: Mapping[str, int] = field(default_factory=dict)
    gains: Mapping[str, float] = field(default_factory=dict)
    forms: Mapping[str, int] = field(default_factory=dict)
    n_steps: int | None = None
