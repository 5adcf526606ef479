"""The readout rule, which turns what a network's output emits over time into an answer."""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np

from spikerig.support.arrays import Array

Readout: TypeAlias = Literal["sum", "max", "last", "each"]

# How each rule is named beside an accuracy, as in "83.3 % by the sum over the steps".
READOUTS: dict[str, str] = {
    "sum": "the sum over the steps",
    "max": "the maximum over the steps",
    "last": "the last step",
    "each": "an answer at each step",
}


def scores(output: Array, readout: str) -> Array:
    """Return the score of each output neuron.

    Args:
        output: What the output population emitted, as (samples, steps, *shape).
        readout: One of `READOUTS`.

    Returns:
        An array of (samples, neurons), or of (samples, steps, neurons) for the rule "each".
    """
    n_samples, n_steps, *shape = output.shape
    flat = output.reshape(n_samples, n_steps, int(np.prod(shape)))
    if readout == "sum":
        return np.asarray(flat.sum(axis=1))
    if readout == "max":
        return np.asarray(flat.max(axis=1))
    if readout == "last":
        return flat[:, -1]
    return flat


def answers(output: Array, readout: str) -> Array:
    """Return the output neuron with the greatest score, for each sample or each step. The first one wins a tie."""
    return np.asarray(scores(output, readout).argmax(axis=-1))
