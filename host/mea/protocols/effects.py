"""The effect of a treatment, with the culture as the unit.

The trials of one culture are not independent. They share its drift, its bursts and its fatigue, so a test across
trials finds a "change" in a culture that was left alone. Each culture therefore gives one number, such as its change
in response, and the cultures that had the treatment are compared with those that had the control.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from spikerig.support.arrays import Array, as_finite
from spikerig.support.errors import InputError

_CONFIDENCE = 0.95


@dataclass(frozen=True)
class Effect:
    """How much the treated cultures differ from the controls.

    Attributes:
        difference: The treated cultures' mean, less the controls'.
        interval: Its 95 % confidence interval.
        p: The two-sided p-value.
    """

    difference: float
    interval: tuple[float, float]
    p: float

    @property
    def is_found(self) -> bool:
        """Whether the interval leaves out zero. That happens in one experiment of 20 when there is no effect."""
        low, high = self.interval
        return not low <= 0 <= high

    def __str__(self) -> str:
        low, high = self.interval
        verdict = "an effect" if self.is_found else "no effect found"
        return f"{self.difference:+.3f} (95 % interval {low:+.3f} to {high:+.3f}, p = {self.p:.2g}): {verdict}"


def compare(treated: ArrayLike, control: ArrayLike, paired: bool = False) -> Effect:
    """Compare two groups of cultures by Welch's t-test, or by the paired t-test.

    Args:
        treated: One number for each culture that had the treatment. Never give one for each trial.
        control: One number for each culture that had the control.
        paired: Whether the two lists are pairs, such as each culture and the one that was yoked to it.

    Example:
        >>> compare([0.4, 0.5, 0.3], [0.0, 0.1, -0.1]).is_found
        True
    """
    from scipy import stats  # which takes a while to load

    first = _as_group(treated, "treated")
    second = _as_group(control, "control")
    if paired and len(first) != len(second):
        raise InputError(f"Pairs need groups of one size, not of {len(first)} and {len(second)} cultures.")
    spread = np.ptp(first - second) if paired else np.ptp(first) + np.ptp(second)
    if spread == 0:
        raise InputError("The cultures do not vary at all, so there is no interval. See that they respond.")
    test = stats.ttest_rel(first, second) if paired else stats.ttest_ind(first, second, equal_var=False)
    low, high = test.confidence_interval(_CONFIDENCE)
    return Effect(float(first.mean() - second.mean()), (float(low), float(high)), float(test.pvalue))


def _as_group(values: ArrayLike, name: str) -> Array:
    group = as_finite(values, f"The {name} group").astype(float)
    if group.ndim != 1 or len(group) < 2:
        raise InputError(f"The {name} group needs one number for each culture, and at least two cultures.")
    return group
