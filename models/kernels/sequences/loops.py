"""The compiled loops behind `compiled.py`. They compute what `plain.py` does, and skip every zero.

All arrays are contiguous float32. Sequences are (samples, steps, channels). A matrix of weights has one row for each
source, so that a spike adds one row. A *block* is 64 neighbouring values of a row, as `blocks.py` defines it.
The loops write their results into arrays that they are given.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from numba import njit

from spikerig.models.kernels.sequences.blocks import (
    WIDTH,
    load,
    lowest_lane,
    magnitude,
    multiply_add,
    nonzero_lanes,
    splat,
    store,
    where_above,
)
from spikerig.support.arrays import Array
from spikerig.support.jit import kernel

Block: TypeAlias = Any

# The rows of a layer's table of parameters, which has a column for each neuron. The first three have gradients.
CURRENT_DECAY = 0
VOLTAGE_DECAY = 1
VOLTAGE_BIAS = 2
THRESHOLD = 3
SHARPNESS = 4
START_VOLTAGE = 5
# A spike turns the voltage v into v * KEPT_BY_RESET + ADDED_BY_RESET. A step later, ADDED_LATE is added too.
KEPT_BY_RESET = 6
ADDED_BY_RESET = 7
ADDED_LATE = 8
N_PARAMETERS = 9
N_LEARNED = 3

_ALL_LANES = -1
_NEGLIGIBLE = 1e-20  # a value that decays below this becomes zero, since many CPUs are very slow on subnormal numbers

# Nothing here allocates, so Numba need not count references to arrays, which would cost more than the arithmetic.
_loop = kernel(_nrt=False, error_model="numpy")
_inlined = njit(_nrt=False, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


@_inlined
def _flushed(block: Block) -> Block:
    return where_above(splat(_NEGLIGIBLE), magnitude(block), splat(0), block)


@_inlined
def _weighted_rows(values: Array, matrix: Array, start: int) -> Block:
    """Return the block of `values @ matrix` that begins at column `start`."""
    total = splat(0)
    second_total = splat(0)  # with two sums, one addition need not wait for the one before
    for first in range(0, len(values), WIDTH):
        lanes = nonzero_lanes(load(values, first))
        if lanes == _ALL_LANES:
            for row in range(first, first + WIDTH, 2):
                total = multiply_add(splat(values[row]), load(matrix[row], start), total)
                second_total = multiply_add(splat(values[row + 1]), load(matrix[row + 1], start), second_total)
            continue
        while lanes:
            row = first + lowest_lane(lanes)
            total = multiply_add(splat(values[row]), load(matrix[row], start), total)
            lanes &= lanes - 1
    return total + second_total


@_loop
def multiply(left: Array, right: Array, product: Array) -> None:
    """Set `product` to the product of the matrices `left` and `right`."""
    for start in range(0, right.shape[1], WIDTH):
        for row in range(len(left)):
            store(product[row], start, _weighted_rows(left[row], right, start))


@_loop
def multiply_dense(left: Array, right: Array, product: Array) -> None:
    """Do what `multiply` does, for a `left` with few zeros. Each load from `right` serves two rows of `left`."""
    for start in range(0, right.shape[1], WIDTH):
        for row in range(0, len(left), 2):
            next_row = min(row + 1, len(left) - 1)
            total = splat(0)
            next_total = splat(0)
            for column in range(len(right)):
                block = load(right[column], start)
                total = multiply_add(splat(left[row, column]), block, total)
                next_total = multiply_add(splat(left[next_row, column]), block, next_total)
            store(product[row], start, total)
            store(product[next_row], start, next_total)


@_loop
def add_transposed_product(left: Array, right: Array, total: Array) -> None:
    """Add `left.T @ right` to `total`. That is a weight's gradient, from its sources' activity and its targets'."""
    for start in range(0, right.shape[1], WIDTH):
        for row in range(len(left)):
            values = left[row]
            block = load(right[row], start)
            for first in range(0, len(values), WIDTH):
                lanes = nonzero_lanes(load(values, first))
                while lanes:
                    column = first + lowest_lane(lanes)
                    sums = total[column]
                    store(sums, start, multiply_add(splat(values[column]), block, load(sums, start)))
                    lanes &= lanes - 1


@_loop
def leaky_sum_forward(x: Array, decay: Array, sums: Array) -> None:
    """Set `sums[:, t]` to `decay * sums[:, t - 1] + x[:, t]`."""
    n_samples, n_steps, n_channels = x.shape
    for sample in range(n_samples):
        for start in range(0, n_channels, WIDTH):
            own_decay = load(decay, start)
            total = splat(0)
            for t in range(n_steps):
                total = _flushed(total * own_decay + load(x[sample, t], start))
                store(sums[sample, t], start, total)


@_loop
def leaky_sum_backward(grad_sums: Array, decay: Array, sums: Array, grad_x: Array, grad_decay: Array) -> None:
    """Set `grad_x`, and add to `grad_decay`."""
    n_samples, n_steps, n_channels = sums.shape
    for sample in range(n_samples):
        for start in range(0, n_channels, WIDTH):
            own_decay = load(decay, start)
            own_grad_decay = load(grad_decay, start)
            grad = splat(0)
            for t in range(n_steps - 1, -1, -1):
                own_grad_decay = multiply_add(grad, load(sums[sample, t], start), own_grad_decay)
                grad = _flushed(grad * own_decay + load(grad_sums[sample, t], start))
                store(grad_x[sample, t], start, grad)
            store(grad_decay, start, own_grad_decay)


@_inlined
def _after_reset(charged: Block, table: Array, start: int) -> Block:
    """Return the voltage that is left of a `charged` one, once any spike has reset it."""
    reset = charged * load(table[KEPT_BY_RESET], start) + load(table[ADDED_BY_RESET], start)
    return where_above(charged, load(table[THRESHOLD], start), reset, charged)


@_loop
def fire_forward(
    drive: Array,
    table: Array,
    weight: Array,
    delays: Array,
    currents: Array,
    voltages: Array,
    spikes: Array,
    arrivals: Array,
) -> None:
    """Run a layer through time.

    Args:
        drive: What reaches the neurons from outside the layer.
        table: The neurons' parameters.
        weight: The recurrent weights. A layer without any has a matrix of no rows.
        delays: The steps that each neuron's spikes take, as integers.
        currents: Receives the currents.
        voltages: Receives the voltages, before any reset.
        spikes: Receives the spikes.
        arrivals: Receives the spikes at the steps at which they arrive. It must hold zeros.
    """
    n_samples, n_steps, n_neurons = drive.shape
    is_recurrent = len(weight) > 0
    for sample in range(n_samples):
        for t in range(n_steps):
            for start in range(0, n_neurons, WIDTH):
                threshold = load(table[THRESHOLD], start)
                current = load(drive[sample, t], start)
                if is_recurrent:
                    current = current + _weighted_rows(arrivals[sample, t], weight, start)
                voltage = load(table[START_VOLTAGE], start)
                late_reset = splat(0)
                if t > 0:
                    current = load(currents[sample, t - 1], start) * load(table[CURRENT_DECAY], start) + current
                    earlier = load(voltages[sample, t - 1], start)
                    voltage = _after_reset(earlier, table, start)
                    late_reset = where_above(earlier, threshold, load(table[ADDED_LATE], start), splat(0))
                voltage = voltage * load(table[VOLTAGE_DECAY], start) + current
                voltage = voltage + load(table[VOLTAGE_BIAS], start) + late_reset
                fired = where_above(voltage, threshold, splat(1), splat(0))
                store(currents[sample, t], start, _flushed(current))
                store(voltages[sample, t], start, _flushed(voltage))
                store(spikes[sample, t], start, fired)

                lanes = nonzero_lanes(fired) if is_recurrent else 0
                while lanes:
                    neuron = start + lowest_lane(lanes)
                    if t + delays[neuron] < n_steps:
                        arrivals[sample, t + delays[neuron], neuron] = 1
                    lanes &= lanes - 1


@_inlined
def _add_product(sums: Array, start: int, left: Block, right: Block) -> None:
    store(sums, start, multiply_add(left, right, load(sums, start)))


@_loop
def fire_backward(
    grad_spikes: Array,
    table: Array,
    weight_by_target: Array,
    delays: Array,
    currents: Array,
    voltages: Array,
    grad_drive: Array,
    grad_table: Array,
    grad_arrivals: Array,
    scratch: Array,
) -> None:
    """Run `fire_forward` backwards. Set `grad_drive`, and add to `grad_table`.

    The samples go through each step together, so that the recurrent weights are loaded once for several of them.
    `weight_by_target` has one row for each target. `grad_arrivals` is working memory of (steps + longest delay,
    samples, neurons), and `scratch` of (3, samples, neurons). Both must hold zeros.
    """
    n_samples, n_steps, n_neurons = currents.shape
    is_recurrent = len(weight_by_target) > 0
    grad_next_current = scratch[0]
    grad_next_voltage = scratch[1]
    grad_from_layer = scratch[2]  # what a spike's gradient gains through the recurrent weights
    for t in range(n_steps - 1, -1, -1):
        for sample in range(n_samples):
            if is_recurrent:
                for neuron in range(n_neurons):
                    grad_from_layer[sample, neuron] = grad_arrivals[t + delays[neuron], sample, neuron]

            for start in range(0, n_neurons, WIDTH):
                voltage = load(voltages[sample, t], start)
                threshold = load(table[THRESHOLD], start)
                later_current = load(grad_next_current[sample], start)
                later_voltage = load(grad_next_voltage[sample], start)
                _add_product(grad_table[CURRENT_DECAY], start, later_current, load(currents[sample, t], start))
                _add_product(grad_table[VOLTAGE_DECAY], start, later_voltage, _after_reset(voltage, table, start))

                distance = splat(1) + load(table[SHARPNESS], start) * magnitude(voltage - threshold)
                grad_spike = load(grad_spikes[sample, t], start) + load(grad_from_layer[sample], start)
                kept = where_above(voltage, threshold, load(table[KEPT_BY_RESET], start), splat(1))
                grad_voltage = later_voltage * load(table[VOLTAGE_DECAY], start) * kept
                grad_voltage = _flushed(grad_voltage + grad_spike / (distance * distance))
                grad_current = _flushed(later_current * load(table[CURRENT_DECAY], start) + grad_voltage)
                _add_product(grad_table[VOLTAGE_BIAS], start, grad_voltage, splat(1))
                store(grad_next_voltage[sample], start, grad_voltage)
                store(grad_next_current[sample], start, grad_current)
                store(grad_drive[sample, t], start, grad_current)

        if is_recurrent:
            multiply_dense(grad_next_current, weight_by_target, grad_arrivals[t])

    for sample in range(n_samples):
        for start in range(0, n_neurons, WIDTH):
            first_voltage = load(table[START_VOLTAGE], start)
            _add_product(grad_table[VOLTAGE_DECAY], start, load(grad_next_voltage[sample], start), first_voltage)
