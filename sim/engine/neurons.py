"""The neurons' equations, and the two loops that apply them: fused over time, and around a cycle.

Both kinds of network compute in float64, where every product of 24-bit state and a 12-bit decay is exact.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numba import njit

from spikerig.models.arrays import Array
from spikerig.models.populations import LIF, Graded
from spikerig.models.ranges import STATE_MAX
from spikerig.sim.engine import layout

# The rows of a table of parameters, and of the state.
VOLTAGE_BIAS, VOLTAGE_DECAY, THRESHOLD, RESET, CURRENT_BIAS, CURRENT_DECAY = range(6)
VOLTAGE, CURRENT, HOLD = range(3)
_BLOCK = 256  # neurons whose state stays in the first-level cache from one step to the next


class Rule(NamedTuple):
    """What is the same for all neurons of a population."""

    integer: int
    graded: int
    rectify: int
    has_current: int
    subtracts: int
    refractory: int


def rule(population: LIF | Graded, integer: bool) -> Rule:
    """Return the switches of a population's update."""
    if isinstance(population, Graded):
        return Rule(int(integer), 1, int(population.rectify), 0, 0, 0)
    has_current = population.current_decay.any() or population.current_bias.any()
    return Rule(
        int(integer), 0, 0, int(has_current), int(population.reset == "subtract"), population.refractory
    )


def table(population: LIF | Graded, whole: bool = False) -> Array:
    """Return the parameters, a column to a neuron. Unless `whole`, it stops once the columns repeat."""
    if isinstance(population, Graded):
        rows = [population.bias, *[np.zeros(())] * 5]
    else:
        p = population
        threshold = np.nextafter(p.threshold, -np.inf) if p.inclusive else p.threshold
        reset = p.threshold if p.reset == "subtract" else p.reset_voltage
        rows = [p.voltage_bias, p.voltage_decay, threshold, reset, p.current_bias, p.current_decay]
    shape = population.shape
    if not whole and len(shape) == 3 and all(row.size == len(np.atleast_1d(row)) for row in rows):
        shape = (shape[0], 1, -(-_BLOCK // shape[0]))
    return np.stack([layout.to_engine(np.broadcast_to(row, shape), shape) for row in rows])


@njit(inline="always")
def _update(
    rule: Rule, table: Array, column: int, state: Array, drive: Array, out: Array, at: int, n: int
) -> None:
    """Advance n neurons by one step. Their table and state begin at `column`; their drive and output at `at`."""
    column, at, n = np.uint64(column), np.uint64(at), np.uint64(n)  # unsigned indices let the loops vectorise
    if rule.graded:
        floor = 0.0 if rule.rectify else -np.inf
        for i in range(n):
            out[at + i] = max(drive[at + i] + table[VOLTAGE_BIAS, column + i], floor)
        return
    for i in range(n):
        j, u = column + i, np.float64(drive[at + i])
        if rule.has_current:
            kept = state[CURRENT, j] * table[CURRENT_DECAY, j]
            u += (np.trunc(kept) if rule.integer else kept) + table[CURRENT_BIAS, j]
            state[CURRENT, j] = u
        kept = state[VOLTAGE, j] * table[VOLTAGE_DECAY, j]
        v = (np.trunc(kept) if rule.integer else kept) + u + table[VOLTAGE_BIAS, j]
        if rule.integer:
            v = min(max(v, -STATE_MAX), STATE_MAX)
        fires = v > table[THRESHOLD, j]
        if rule.refractory:
            held = state[HOLD, j] > 0
            v, fires = state[VOLTAGE, j] if held else v, fires and not held
            state[HOLD, j] = rule.refractory if fires else state[HOLD, j] - 1
        after = v * rule.subtracts + table[RESET, j] * (1 - 2 * rule.subtracts)
        state[VOLTAGE, j] = after if fires else v
        out[at + i] = fires


@njit(nogil=True, cache=True)
def feed_forward(rule: Rule, table: Array, carried: Array, drive: Array, out: Array, voltages: Array) -> None:
    """Run a population on a (samples, steps or 1, size) drive, a block of neurons at a time through all steps.

    `carried` is the (samples, 3, size) state to go on from. It and `voltages` are empty if not wanted.
    """
    n_samples, n_steps, size = out.shape
    period = table.shape[1]
    block = period if period < size else _BLOCK
    state = np.empty((3, period))
    for sample in range(n_samples):
        for at in range(0, size, block):
            n, column = min(block, size - at), at % period
            for row in range(3):
                for i in range(n):
                    state[row, np.uint64(column + i)] = carried[sample, row, at + i] if carried.size else 0
            for t in range(n_steps):
                _update(
                    rule,
                    table,
                    column,
                    state,
                    drive[sample, min(t, drive.shape[1] - 1)],
                    out[sample, t],
                    at,
                    n,
                )
                for i in range(n if voltages.size else 0):
                    voltages[sample, t, at + i] = state[VOLTAGE, column + i]
            for row in range(3 if carried.size else 0):
                for i in range(n):
                    carried[sample, row, at + i] = state[row, column + i]


class Cycle(NamedTuple):
    """Populations that feed each other, numbered as one, with their synapses listed by source neuron."""

    rules: Array
    bounds: Array
    table: Array
    starts: Array
    targets: Array  # delay * size + the target neuron
    weights: Array


@njit(nogil=True, cache=True)
def recur(
    cycle: Cycle, now: int, carried: Array, pending: Array, drive: Array, out: Array, voltages: Array
) -> None:
    """Run a cycle step by step. `pending` is each sample's ring of drive that is still on its way."""
    n_samples, n_steps, size = out.shape
    rules, bounds, table, starts, targets, weights = cycle
    for sample in range(n_samples):
        ring, state = pending[sample], carried[sample]
        for t in range(n_steps):
            slot = (now + t) * size % len(ring)
            total, emitted = drive[sample, t], out[sample, t]
            for p in range(len(rules)):
                first, last = bounds[p], bounds[p + 1]
                for i in range(np.uint64(first), np.uint64(last)):
                    total[i] += ring[np.uint64(slot) + i]
                    ring[np.uint64(slot) + i] = 0
                rule = Rule(rules[p, 0], rules[p, 1], rules[p, 2], rules[p, 3], rules[p, 4], rules[p, 5])
                _update(rule, table, first, state, total, emitted, first, last - first)
                for i in range(first, last):
                    value = emitted[i]
                    if value != 0:
                        for k in range(starts[i], starts[i + 1]):
                            place = slot + targets[k]
                            ring[place - len(ring) if place >= len(ring) else place] += weights[k] * value
            for i in range(size if voltages.size else 0):
                voltages[sample, t, i] = state[VOLTAGE, i]
