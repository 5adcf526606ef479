"""The kernel that runs a layer, which is a population in no cycle, except that each neuron may feed itself.

A layer's *drive*, which is its weighted input, is known for all steps in advance. So the kernel takes one block of
neurons through every step while their state is in the cache, and then goes on to the next block.

A `Rule` holds the switches of a population's update. Its *table* has a row for each parameter, and columns for the
neurons. `structs.py` gives the kernels' coding conventions.
"""

from __future__ import annotations

import numpy as np
from numba import njit

from spikerig.models.kernels.lif_compiled import after_spike, charged, charged_and_reset, decayed, fires
from spikerig.sim.engine.neurons import (
    BIAS,
    BLOCK,
    CURRENT_BIAS,
    CURRENT_DECAY,
    FEEDBACK,
    RESET_TERM,
    THRESHOLD,
    VOLTAGE_DECAY,
    Rule,
)
from spikerig.sim.engine.structs import unsigned
from spikerig.support.arrays import Array
from spikerig.support.jit import kernel

# The rows of a state, whose columns match those of the table. A neuron is refractory while its steps left are over 0.
# The last row is 1 where a neuron fired in the step before. Only late resets and feedback keep it up to date.
N_STATE_ROWS = 4
VOLTAGE, CURRENT, STEPS_LEFT, FIRED = range(N_STATE_ROWS)


@kernel()
def run_layer(
    rule: Rule, table: Array, carried: Array | None, drive: Array, out: Array, voltages: Array | None
) -> None:
    """Run a population through all the steps of `out`.

    Args:
        rule: The switches of its update.
        table: Its parameters. A table with fewer columns than there are neurons repeats.
        carried: The (samples, N_STATE_ROWS, size) state to go on from, which is updated. None starts from rest.
        drive: What arrives, as (samples, steps, size), with one step if it is constant.
        out: Filled with what the population emits, as (samples, steps, size).
        voltages: Filled with the voltages, in the shape of `out`, unless it is None.
    """
    _run_blocks(rule, table, carried, drive, out, voltages, np.empty((N_STATE_ROWS, table.shape[1]), table.dtype))


@njit(_nrt=False)
def _run_blocks(
    rule: Rule, table: Array, carried: Array | None, drive: Array, out: Array, voltages: Array | None, state: Array
) -> None:
    """Do the work of `run_layer`, with `state` as scratch. Without reference counting, a small layer is faster."""
    n_samples, n_steps, size = out.shape
    n_columns = table.shape[1]
    block = n_columns if n_columns < size else BLOCK
    for sample in range(n_samples):
        for first in range(0, size, block):
            count = min(block, size - first)
            column = first % n_columns
            if carried is None:
                state[:, column : column + count] = 0
            else:
                _copy_state(carried[sample], first, state, column, count)
            for t in range(n_steps):
                step_drive = drive[sample, min(t, drive.shape[1] - 1)]
                step_block(rule, table, state, column, step_drive, out[sample, t], first, count)
                if voltages is not None:
                    for i in range(count):
                        voltages[sample, t, first + i] = state[VOLTAGE, column + i]
            if carried is not None:
                _copy_state(state, column, carried[sample], first, count)


@njit(inline="always")
def _copy_state(source: Array, source_column: int, target: Array, target_column: int, count: int) -> None:
    for row in range(N_STATE_ROWS):
        for i in range(count):
            target[row, target_column + i] = source[row, source_column + i]


@njit(inline="always")
def step_block(
    rule: Rule, table: Array, state: Array, first_column: int, drive: Array, out: Array, first_neuron: int, count: int
) -> None:
    """Advance `count` adjacent neurons by one step.

    They begin at `first_column` in `table` and `state`, and at `first_neuron` in `drive` and `out`.
    """
    column = unsigned(first_column)
    first = unsigned(first_neuron)
    if rule.is_graded:
        floor = 0.0 if rule.rectify else -np.inf
        for i in range(unsigned(count)):
            out[first + i] = max(drive[first + i] + table[BIAS, column + i], floor)
    elif rule.emits_voltage:
        for i in range(unsigned(count)):
            j = column + i
            current = _next_current(rule, table, j, state[CURRENT, j], table.dtype.type(drive[first + i]))
            kept = decayed(state[VOLTAGE, j], table[VOLTAGE_DECAY, j], rule.integer)
            voltage = charged(kept, current, table[BIAS, j], rule.integer)
            state[VOLTAGE, j] = voltage
            state[CURRENT, j] = current
            out[first + i] = voltage
    elif rule.resets_late:
        for i in range(unsigned(count)):
            j = column + i
            arriving = table.dtype.type(drive[first + i]) + state[FIRED, j] * table[FEEDBACK, j]
            current = _next_current(rule, table, j, state[CURRENT, j], arriving)
            kept = decayed(state[VOLTAGE, j], table[VOLTAGE_DECAY, j], rule.integer)
            late_reset = state[FIRED, j] * table[RESET_TERM, j]
            voltage = charged_and_reset(kept, current, table[BIAS, j], late_reset, rule.integer)
            spike = fires(voltage, table[THRESHOLD, j], False)
            state[VOLTAGE, j] = voltage
            state[CURRENT, j] = current
            state[FIRED, j] = spike
            out[first + i] = spike
    elif rule.has_feedback:
        for i in range(unsigned(count)):
            j = column + i
            arriving = table.dtype.type(drive[first + i]) + state[FIRED, j] * table[FEEDBACK, j]
            spike = _step_neuron(rule, table, state, j, arriving)
            state[FIRED, j] = spike
            out[first + i] = spike
    elif rule.has_current or rule.refractory:
        for i in range(unsigned(count)):
            out[first + i] = _step_neuron(rule, table, state, column + i, table.dtype.type(drive[first + i]))
    else:  # the voltage is the only state
        for i in range(unsigned(count)):
            j = column + i
            current = table.dtype.type(drive[first + i])
            voltage, spike = _integrate(rule, table, j, state[VOLTAGE, j], current)
            state[VOLTAGE, j] = voltage
            out[first + i] = spike


@njit(_nrt=False, forceinline=True)
def _next_current(rule: Rule, table: Array, column: int, current: float, drive: float) -> float:
    kept = decayed(current, table[CURRENT_DECAY, column], rule.integer)
    next_current: float = kept + drive + table[CURRENT_BIAS, column]
    return next_current


@njit(_nrt=False, forceinline=True)
def _step_neuron(rule: Rule, table: Array, state: Array, column: int, drive: float) -> bool:
    """Advance a neuron that has a current and a refractory period, and tell whether it fires."""
    current = _next_current(rule, table, column, state[CURRENT, column], drive)
    steps_left = state[STEPS_LEFT, column]
    is_refractory = steps_left > 0
    held_voltage = state[VOLTAGE, column]
    voltage, is_over = _integrate(rule, table, column, held_voltage, current)
    spike: bool = is_over & (not is_refractory)  # `and` would be a branch
    state[VOLTAGE, column] = held_voltage if is_refractory else voltage
    state[CURRENT, column] = current
    state[STEPS_LEFT, column] = rule.refractory if spike else steps_left - 1
    return spike


@njit(_nrt=False, forceinline=True)
def _integrate(rule: Rule, table: Array, column: int, voltage: float, current: float) -> tuple[float, bool]:
    """Return a neuron's next voltage, after any reset, and whether it fires.

    Both sides of each choice are computed first, so that the choice needs no branch, and the caller's loop vectorises.
    """
    leaked = decayed(voltage, table[VOLTAGE_DECAY, column], rule.integer)
    reset_term = table[RESET_TERM, column]
    kept = leaked if rule.leaks else voltage
    voltage = charged(kept, current, table[BIAS, column], rule.integer)
    spike = fires(voltage, table[THRESHOLD, column], False)
    reset_voltage = after_spike(voltage, reset_term, rule.subtracts)
    return (reset_voltage if spike else voltage), spike
