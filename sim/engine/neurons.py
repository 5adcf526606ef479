"""The neurons' equations, and the two loops that apply them: fused over time, and around a cycle.

Integer networks compute in floating point too. In float64, every product of 24-bit state and a 12-bit decay is
exact. Where the decays are powers of two, as in a SEW net, so is every result in float32, which is twice as fast.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numba import njit

from spikerig.models.arrays import Array
from spikerig.models.populations import LIF, Graded
from spikerig.models.ranges import STATE_MAX
from spikerig.sim.engine import layout
from spikerig.sim.engine.learning import Memory, Wiring, learn

# The rows of a table of parameters, and of the state.
VOLTAGE_BIAS, VOLTAGE_DECAY, THRESHOLD, RESET, CURRENT_BIAS, CURRENT_DECAY = range(6)
_DECAYS = VOLTAGE_DECAY, CURRENT_DECAY
VOLTAGE, CURRENT, HOLD = range(3)
_BLOCK = 512  # neurons whose state stays in the first-level cache from one step to the next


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
    return Rule(int(integer), 0, 0, int(has_current), int(population.reset == "subtract"), population.refractory)


def table(population: LIF | Graded, integer: bool, whole: bool = False) -> Array:
    """Return the parameters, a column to a neuron. Unless `whole`, it stops once the columns repeat."""
    if isinstance(population, Graded):
        rows = [population.bias, *[np.zeros(())] * 5]
    else:
        p = population
        threshold = np.nextafter(p.threshold, -np.inf) if p.inclusive else p.threshold
        reset = -p.threshold if p.reset == "subtract" else p.reset_voltage
        rows = [p.voltage_bias, p.voltage_decay, threshold, reset, p.current_bias, p.current_decay]
    shape = population.shape
    if not whole and len(shape) == 3 and all(row.size == len(np.atleast_1d(row)) for row in rows):
        shape = (shape[0], 1, -(-_BLOCK // shape[0]))
    is_narrow = integer and not whole and all(np.isin(np.frexp(rows[i])[0], (0, 0.5)).all() for i in _DECAYS)
    columns = [layout.to_engine(np.broadcast_to(row, shape), shape) for row in rows]
    return np.stack(columns, dtype=np.float32 if is_narrow else np.float64)


@njit(inline="always")
def _update(rule: Rule, table: Array, column: int, state: Array, drive: Array, out: Array, at: int, n: int) -> None:
    """Advance n neurons by one step. Their table and state begin at `column`; their drive and output at `at`."""
    # Unsigned indices cannot wrap around, which lets the loops vectorise.
    column, at, n = np.uint64(column), np.uint64(at), np.uint64(n)  # type: ignore[assignment]
    if rule.graded:
        floor = 0.0 if rule.rectify else -np.inf
        for i in range(n):
            out[at + i] = max(drive[at + i] + table[VOLTAGE_BIAS, column + i], floor)
        return
    if rule.has_current or rule.refractory:
        for i in range(n):
            j, u = column + i, table.dtype.type(drive[at + i])
            u += _decayed(state[CURRENT, j], table[CURRENT_DECAY, j], rule.integer) + table[CURRENT_BIAS, j]
            held, before = state[HOLD, j] > 0, state[VOLTAGE, j]
            v, fires = _integrate(rule, table, j, before, u)
            state[VOLTAGE, j], state[CURRENT, j], out[at + i] = before if held else v, u, fires > held
            state[HOLD, j] = rule.refractory if fires > held else state[HOLD, j] - 1
    else:
        for i in range(n):
            j, u = column + i, table.dtype.type(drive[at + i])
            state[VOLTAGE, j], out[at + i] = _integrate(rule, table, j, state[VOLTAGE, j], u)


@njit
def _integrate(rule: Rule, table: Array, j: int, v: float, u: float) -> tuple[float, bool]:
    """Return a neuron's voltage after any reset, and whether it fires."""
    real = table.dtype.type
    limit, subtracts = real(STATE_MAX if rule.integer else np.inf), real(rule.subtracts)
    v = _decayed(v, table[VOLTAGE_DECAY, j], rule.integer) + u + table[VOLTAGE_BIAS, j]
    v = min(max(v, -limit), limit)
    fires, after = v > table[THRESHOLD, j], v * subtracts + table[RESET, j]
    return after if fires else v, fires


@njit
def _decayed(x: float, decay: float, integer: int) -> float:
    kept = x * decay
    return np.trunc(kept) if (kept != 0) & (integer != 0) else kept  # a test that varies keeps the loop branch-free


@njit(nogil=True, cache=True)
def feed_forward(rule: Rule, table: Array, carried: Array, drive: Array, out: Array, voltages: Array) -> None:
    """Run a population on a (samples, steps or 1, size) drive, a block of neurons at a time through all steps.

    `carried` is the (samples, 3, size) state to go on from. It and `voltages` are empty if not wanted.
    """
    n_samples, n_steps, size = out.shape
    period = table.shape[1]
    block = period if period < size else _BLOCK
    state = np.empty((3, period), table.dtype)
    for sample in range(n_samples):
        for at in range(0, size, block):
            n, column = min(block, size - at), at % period
            for row in range(3):
                state[row, column : column + n] = 0
            for row in range(3 if carried.size else 0):
                for i in range(n):
                    state[row, column + i] = carried[sample, row, at + i]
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
    """Populations that run step by step together, numbered as one, with their synapses listed by source neuron."""

    rules: Array
    bounds: Array
    table: Array
    starts: Array
    targets: Array  # delay * size + the target neuron
    weights: Array
    depth: int  # one more than the longest delay
    is_restful: bool  # with no spike on its way, nothing happens but that the voltages decay


@njit(nogil=True, cache=True)
def recur(
    cycle: Cycle,
    now: int,
    carried: Array,
    pending: Array,
    drive: Array,
    out: Array,
    voltages: Array,
    learning: tuple[Wiring, Memory, Array] | None,
) -> None:
    """Run a cycle, whose first neurons take `drive`, and write its spikes into the zeros of `out`.

    `pending` is each sample's ring of drive that is still on its way. `learning` ends with its random numbers.
    """
    n_samples, n_steps, size = out.shape
    total, active, integer = np.empty(size), np.empty(size, np.uint32), cycle.rules[0, 0]
    for sample in range(n_samples):
        ring, state, given, busy_until = pending[sample], carried[sample], drive[sample], cycle.depth
        for t in range(n_steps):
            is_quiet = cycle.is_restful and t >= busy_until
            for i in range(given.shape[1] if is_quiet else 0):
                is_quiet &= given[t, i] == 0
            if is_quiet:
                for i in range(size):
                    state[VOLTAGE, i] = _decayed(state[VOLTAGE, i], cycle.table[VOLTAGE_DECAY, i], integer)
            else:
                slot = (now + t) % cycle.depth * size
                for i in range(np.uint64(given.shape[1])):
                    ring[np.uint64(slot) + i] += given[t, i]
                if _step(cycle, slot, ring, state, total, active, out[sample, t]):
                    busy_until = t + cycle.depth
                if learning is not None:
                    learn(learning[0], learning[1], sample, now + t, learning[2][t], out[sample, t], ring, slot)
            for i in range(size if voltages.size else 0):
                voltages[sample, t, i] = state[VOLTAGE, i]


@njit(inline="always")
def _step(cycle: Cycle, slot: int, ring: Array, state: Array, total: Array, active: Array, emitted: Array) -> int:
    """Update each population in turn, and send on what it emits. Return the number of spikes."""
    rules, bounds, table, starts, targets, weights, _, _ = cycle
    at, length, n_spikes = np.uint64(slot), np.uint64(len(ring)), 0
    for p in range(len(rules)):
        first, last, n_active = np.uint64(bounds[p]), np.uint64(bounds[p + 1]), np.uint64(0)
        for i in range(first, last):
            total[i], ring[at + i] = ring[at + i], 0
        rule = Rule(rules[p, 0], rules[p, 1], rules[p, 2], rules[p, 3], rules[p, 4], rules[p, 5])
        _update(rule, table, bounds[p], state, total, emitted, bounds[p], bounds[p + 1] - bounds[p])
        for i in range(first, last):  # written always and kept if it fired, which needs no branch
            active[n_active] = i
            n_active += np.uint64(emitted[i] != 0)
        for j in range(n_active):
            source, value = active[j], emitted[active[j]]
            for k in range(starts[source], starts[source + np.uint32(1)]):
                place = at + targets[k]
                ring[place - length if place >= length else place] += weights[k] * value
        n_spikes += np.int64(n_active)  # type: ignore[assignment]
    return n_spikes
