"""Moments: integers that say to which sample, and to which time, values in a traced tensor belong.

A *time* is one step, or stands for "the same at every step", or for a sum, a mean or a maximum over steps.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Timeline:
    """The moments of one run. The times below `n_steps` are single steps."""

    n_steps: int
    n_samples: int

    @property
    def always(self) -> int:
        """The time of values that are the same at every step."""
        return self.n_steps

    @property
    def mean(self) -> int:
        """The time of a mean over all steps."""
        return self.n_steps + 1

    @property
    def maximum(self) -> int:
        """The time of a maximum over all steps."""
        return self.n_steps + 2

    @property
    def n_moments(self) -> int:
        """A number that is greater than every moment."""
        return (self.maximum + self.n_steps + 1) * self.n_samples

    def sum_of_first(self, n_summed: int) -> int:
        """Return the time of a sum over the first `n_summed` steps, which a loop has while it adds them up."""
        return 0 if n_summed == 1 else self.maximum + n_summed

    def at(self, time: Tensor | int, samples: Tensor | None = None) -> Tensor:
        """Return the moments of `samples`, or of all samples, at `time`."""
        return time * self.n_samples + (torch.arange(self.n_samples) if samples is None else samples)

    def time_of(self, moments: Tensor) -> Tensor:
        """Return the time of each moment."""
        return moments // self.n_samples

    def sample_of(self, moments: Tensor) -> Tensor:
        """Return the sample of each moment."""
        return moments % self.n_samples

    def is_reduced(self, moments: Tensor) -> bool:
        """Tell whether any moment is that of a sum, a mean or a maximum over steps."""
        return bool((self.time_of(moments) > self.always).any())

    def has_partial_sum(self, moments: Tensor) -> bool:
        """Tell whether any moment is that of a sum over only some of the steps."""
        return bool((self.time_of(moments) > self.maximum).any())

    def is_every_step(self, moments: Tensor) -> bool:
        """Tell whether the first axis of `moments` runs through all the steps, in any order, and keeps to a sample."""
        if len(moments) != self.n_steps or (self.sample_of(moments) != self.sample_of(moments[0])).any():
            return False
        times = self.time_of(moments).reshape(self.n_steps, -1).sort(dim=0).values
        return bool((times == torch.arange(self.n_steps)[:, None]).all() or (times == self.always).all())
