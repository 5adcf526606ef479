"""Tell whether one classifier is better than another, or only luckier."""

from __future__ import annotations

import math
from dataclasses import dataclass

from spikerig.support.arrays import Array

_Z_95 = 1.959964  # the standard deviations on each side of a 95 % interval


@dataclass(frozen=True)
class Difference:
    """A difference in accuracy, `mean`, and its 95 % interval from `low` to `high`. All are shares, not percentages."""

    mean: float
    low: float
    high: float

    @property
    def is_noise(self) -> bool:
        """Whether the interval contains zero, so that the difference is not significant."""
        return self.low <= 0 <= self.high

    def __str__(self) -> str:
        text = f"{100 * self.mean:+.2f} points (95 % interval {100 * self.low:+.2f} to {100 * self.high:+.2f})"
        if self.is_noise:
            text += ", which is within noise"
        return text


def paired_mean_difference(before: Array, after: Array) -> Difference:
    """Return the mean difference between two scores for each of the same samples, with Student's interval.

    It serves where a sample is not simply right or wrong. The steps of one sample are not independent of each other,
    so they count as one observation.
    """
    from scipy.special import stdtrit

    differences = after - before
    mean = float(differences.mean())
    n_samples = len(differences)
    if n_samples < 2:
        return Difference(mean, low=min(mean, -1), high=max(mean, 1))
    margin = float(stdtrit(n_samples - 1, 0.975) * differences.std(ddof=1)) / math.sqrt(n_samples)
    return Difference(mean, mean - margin, mean + margin)


def paired_difference(before: Array, after: Array) -> Difference:
    """Return how much more accurate one classifier is than another, on the same samples.

    The interval is Bonett and Price's. It counts one extra win and one extra loss, to stay valid for few samples.

    Args:
        before: Whether the first classifier gets each sample right.
        after: The same for the second. The result is positive if the second is more accurate.
    """
    n_samples = len(before) + 2
    share_won = (int((after > before).sum()) + 1) / n_samples
    share_lost = (int((before > after).sum()) + 1) / n_samples
    centre = share_won - share_lost
    margin = _Z_95 * math.sqrt((share_won + share_lost - centre**2) / n_samples)
    mean = float(after.mean() - before.mean())
    return Difference(mean, low=max(centre - margin, -1), high=min(centre + margin, 1))
