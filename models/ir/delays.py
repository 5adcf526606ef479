"""The projection in which each synapse has a delay of its own."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from spikerig.models.ir.projections import MAX_DELAY, Projection, Sparse
from spikerig.support.arrays import Array, as_finite, broadcasts, frozen, is_whole
from spikerig.support.errors import InputError


@dataclass(frozen=True, eq=False, kw_only=True)
class Delayed(Sparse):
    """A sparse projection in which synapse k takes `delay + delays[k]` steps.

    The shortest of the given `delays` moves into `delay`. So `delay` is always the time of the quickest synapse, which
    is what orders the populations, and the least of `delays` is 0. `matrix` and `apply` ignore the delays, so a
    simulator works with `by_delay`, or with `delays` itself.

    Example:
        >>> Delayed("in", "hidden", [0.5, -1.0], pre=[0, 3], post=[1, 1], delays=[2, 7])
    """

    delays: Array

    def __post_init__(self) -> None:
        given_pre = self.pre
        given_post = self.post
        super().__post_init__()
        delays = as_finite(self.delays, f"The delays of {self}")
        if delays.shape != self.weight.shape:
            raise InputError(f"{self} needs one delay for each synapse.")
        if not is_whole(delays) or delays.min(initial=0) < 0 or self.delay + int(delays.max(initial=0)) > MAX_DELAY:
            raise InputError(f"The delays of {self} must be whole numbers of steps, from 0 to {MAX_DELAY}.")

        order = np.lexsort((given_pre, given_post))  # the order into which `Sparse` has put the synapses
        shortest = int(delays.min()) if delays.size else 0
        self._set(delays=frozen(delays[order].astype(np.int16) - np.int16(shortest)))
        self._set(delay=self.delay + shortest)

    @classmethod
    def from_dense(cls, source: str, target: str, weight: ArrayLike, delays: ArrayLike, exponent: int = 0) -> Delayed:
        """Make a projection from the non-zero entries of `weight`, which is (target size, source size).

        `delays` broadcasts to that shape. So a row gives each source neuron a delay, and a column each target neuron.
        """
        weight = as_finite(weight, f"The weight of {source} -> {target}")
        if weight.ndim != 2 or not broadcasts(np.shape(delays), weight.shape):
            raise InputError(f"{source} -> {target} needs a matrix of weights, and delays that broadcast to its shape.")
        post, pre = np.nonzero(weight)
        delays = np.broadcast_to(delays, weight.shape)[post, pre]
        return cls(source, target, weight[post, pre], pre=pre, post=post, delays=delays, exponent=exponent)

    @property
    def longest_delay(self) -> int:
        return self.delay + int(self.delays.max(initial=0))

    def by_delay(self) -> list[Projection]:
        parts: list[Projection] = []
        for extra in np.unique(self.delays).tolist() or [0]:
            chosen = self.delays == extra
            part = Sparse(
                self.source,
                self.target,
                self.weight[chosen],
                pre=self.pre[chosen],
                post=self.post[chosen],
                delay=self.delay + extra,
                exponent=self.exponent,
            )
            parts.append(part)
        return parts
