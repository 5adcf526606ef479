"""One step of a member of a group that has a voltage. `structs.py` gives the kernels' coding conventions.

A *group* is populations, its *members*, that run step by step together. A *filter* is a member that acts as a further
synaptic current of a spiking member. To *charge* a neuron is to decay its voltage and add its current and bias. A
*block* is up to `BLOCK` adjacent neurons. The *table* has a row for each parameter, and columns for the neurons.

Few neurons fire in a step, so the one loop over all of them only charges them, and counts those that are over their
threshold. A block is searched for spikes only if it has any. Resets touch only the neurons that fired.

A refractory neuron is charged like any other, but its true voltage is *held* elsewhere, and put back when its time is
up. All of a member's neurons are held for equally long, so they wait in line, and a step looks only at the line's head.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numba import njit

from spikerig.models.kernels.lif_compiled import after_spike, charged, charged_and_reset, decayed, fires
from spikerig.sim.engine.group_data import GroupCode, GroupState, Member
from spikerig.sim.engine.masks import MASK_WIDTH, greater_mask, lowest_bit, without_lowest_bit
from spikerig.sim.engine.neurons import BIAS, BLOCK, CURRENT_BIAS, CURRENT_DECAY, RESET_TERM, THRESHOLD, VOLTAGE_DECAY
from spikerig.sim.engine.structs import unsigned
from spikerig.support.arrays import Array

# What stands in for a held voltage. Only `free_from` keeps a neuron from firing, but this value spares a search for it.
_STAND_IN_VOLTAGE = -np.inf


class _FilterBlock(NamedTuple):
    """A filter's values, from one block's first neuron on, the share that each step keeps, and their weight."""

    values: Array
    decay: float
    gain: float


class _ChargeParameters(NamedTuple):
    bias: float
    voltage_decay: float
    threshold: float
    current_bias: float
    current_decay: float


@njit(inline="always")
def column_of(member: Member, neuron: int) -> int:
    """Return the column of the table that has the parameters of one of a member's neurons."""
    return member.column + (neuron - member.first) if member.varies else member.column


@njit(inline="always")
def update_spiking(code: GroupCode, k: int, state: GroupState, sample: int, has_current: bool, step: int) -> int:
    """Advance a member and its filters, list its spikes in `state.active`, and return their number.

    Args:
        code: The group.
        k: The member's number.
        state: The state, which is updated.
        sample: The sample's number.
        has_current: False if the member's own currents are known to be zero.
        step: The step's number, counted from the start of the run.
    """
    member = code.members[k]
    backwards = step % 2 == 1  # so that each step begins with the blocks that are still in the cache
    n_blocks = (member.stop - member.first + unsigned(BLOCK - 1)) // unsigned(BLOCK)
    n_spikes = unsigned(0)
    for turn in range(n_blocks):
        block = n_blocks - unsigned(1) - turn if backwards else turn
        first = member.first + block * unsigned(BLOCK)
        count = min(unsigned(BLOCK), member.stop - first)
        column = column_of(member, first)
        n_over = _charge_block(code, k, state, sample, first, count, column, has_current)
        if not n_over:
            continue
        n_earlier = n_spikes
        thresholds = code.table[THRESHOLD, column : column + count]
        n_spikes = _list_spikes(thresholds, state, sample, step, first, n_over, n_earlier)
        if backwards:
            _reverse(state.active[n_earlier:n_spikes])
    if backwards:  # the two reversals leave the spikes in rising order, on which the rounding of their sums depends
        _reverse(state.active[:n_spikes])

    _reset(member, code.table, state, sample, n_spikes)
    if member.refractory:
        _release(member, k, state, sample, step)
        _hold(member, k, state, sample, step, n_spikes)
    return n_spikes


@njit(inline="always")
def _charge_block(
    code: GroupCode, k: int, state: GroupState, sample: int, first: int, count: int, column: int, has_current: bool
) -> int:
    """Charge `count` neurons of member k with the loop that suits them, and count those over their threshold."""
    member = code.members[k]
    table = code.table
    all_currents = state.currents[sample]
    voltages = state.voltages[sample][first : first + count]
    currents = all_currents[first : first + count]
    offset = first - member.first

    # In a uniform float member, the last two filters are fused into the charging loop, which saves two passes.
    is_uniform_float = not (member.varies or code.integer or member.resets_late)
    n_fused = 2 if is_uniform_float and member.n_filters >= 2 else 0
    for filter_number in range(k - member.n_filters, k - n_fused):
        _apply_filter(_filter_block(code.members[filter_number], all_currents, offset), currents)

    if member.resets_late:
        late = state.late_resets[sample][first : first + count]
        n_over = _charge(table, column, voltages, currents, None, late, integer=code.integer, varies=True)
    elif n_fused:
        fused = (
            _filter_block(code.members[k - 2], all_currents, offset),
            _filter_block(code.members[k - 1], all_currents, offset),
        )
        if has_current or member.n_filters > n_fused:
            n_over = _charge(table, column, voltages, currents, fused, None, integer=False, varies=False)
        else:  # skip the member's own currents: they are all zero, and a quarter of the memory that a step would touch
            n_over = _charge(table, column, voltages, None, fused, None, integer=False, varies=False)
    elif is_uniform_float:
        n_over = _charge(table, column, voltages, currents, None, None, integer=False, varies=False)
    elif code.integer:
        n_over = _charge(table, column, voltages, currents, None, None, integer=True, varies=True)
    else:
        n_over = _charge(table, column, voltages, currents, None, None, integer=False, varies=True)
    return n_over


@njit(inline="always")
def _filter_block(member: Member, all_currents: Array, offset: int) -> _FilterBlock:
    return _FilterBlock(all_currents[member.first + offset :], member.filter_decay, member.filter_gain)


@njit(inline="always")
def _apply_filter(block: _FilterBlock, currents: Array) -> None:
    for i in range(unsigned(len(currents))):
        currents[i] += _take_from_filter(block, i)


@njit(_nrt=False, forceinline=True)
def _take_from_filter(block: _FilterBlock, i: int) -> float:
    """Return what a filter adds to the current of the block's neuron i in this step, and let the filter decay."""
    value: float = block.values[i]
    block.values[i] = value * block.decay
    return block.gain * value


@njit(_nrt=False, forceinline=True)
def _charge(
    table: Array,
    column: int,
    voltages: Array,
    currents: Array | None,
    fused: tuple[_FilterBlock, _FilterBlock] | None,
    late_resets: Array | None,
    integer: bool,
    varies: bool,
) -> int:
    """Charge a block of neurons, and count those that are over their threshold.

    A call compiles to a loop with only what it needs, as far as `integer`, `varies` and what is None are constants.
    """
    common = _charge_parameters(table, column)
    n_over = 0
    for i in range(unsigned(len(voltages))):
        own = _charge_parameters(table, column + i) if varies else common
        # Adding -0.0 changes no number, so the compiler drops that addition.
        current = -0.0 if currents is None else currents[i] + own.current_bias
        if fused is not None:
            one, other = fused
            current += _take_from_filter(one, i) + _take_from_filter(other, i)
        if currents is not None:
            currents[i] = decayed(current, own.current_decay, integer)
        kept = decayed(voltages[i], own.voltage_decay, integer)
        if late_resets is None:
            voltage = charged(kept, current, own.bias, integer)
        else:
            voltage = charged_and_reset(kept, current, own.bias, late_resets[i], integer)
            late_resets[i] = 0
        voltages[i] = voltage
        n_over += 1 if fires(voltage, own.threshold, False) else 0
    return n_over


@njit(inline="always")
def _charge_parameters(table: Array, column: int) -> _ChargeParameters:
    return _ChargeParameters(
        table[BIAS, column],
        table[VOLTAGE_DECAY, column],
        table[THRESHOLD, column],
        table[CURRENT_BIAS, column],
        table[CURRENT_DECAY, column],
    )


@njit(inline="always")
def _list_spikes(
    thresholds: Array, state: GroupState, sample: int, step: int, first: int, n_over: int, n_earlier: int
) -> int:
    """Of a block's `n_over` neurons over their `thresholds`, list those that are free. Return the list's new length."""
    voltages = state.voltages[sample, first:]
    free_from = state.free_from[sample]
    n_spikes = n_earlier
    n_unfound = n_over
    start = 0
    while n_unfound:
        mask = _over_threshold(voltages, thresholds, start)
        while mask:
            neuron = first + unsigned(start + lowest_bit(mask))
            state.active[n_spikes] = neuron  # the next write overwrites it, unless the count moves on
            n_spikes += unsigned(free_from[neuron] <= step)
            n_unfound -= 1
            mask = without_lowest_bit(mask)
        start += MASK_WIDTH
    return n_spikes


@njit(_nrt=False, forceinline=True)
def _over_threshold(voltages: Array, thresholds: Array, start: int) -> int:
    """Return the mask of the neurons of a block, from `start` on, that are over their threshold."""
    n_left = len(thresholds) - start
    if n_left >= MASK_WIDTH:
        whole_mask: int = greater_mask(voltages, thresholds, start)
        return whole_mask
    mask = unsigned(0)
    for bit in range(unsigned(n_left)):
        neuron = unsigned(start) + bit
        mask |= unsigned(fires(voltages[neuron], thresholds[neuron], False)) << bit
    return mask


@njit(inline="always")
def _reset(member: Member, table: Array, state: GroupState, sample: int, n_spikes: int) -> None:
    voltages = state.voltages[sample]
    subtracts = member.subtracts
    resets_late = member.resets_late
    for j in range(n_spikes):
        neuron = state.active[j]
        reset_term = table[RESET_TERM, column_of(member, neuron)]
        if resets_late:
            state.late_resets[sample, neuron] = reset_term
        else:
            voltages[neuron] = after_spike(voltages[neuron], reset_term, subtracts)


@njit(inline="always")
def _release(member: Member, k: int, state: GroupState, sample: int, step: int) -> None:
    """Take the neurons that are free in the next step out of member k's line, and put their voltages back."""
    line = state.held[sample, member.first : member.stop]
    head = state.first_held[sample, k]
    n_held = state.n_held[sample, k]
    while n_held and state.free_from[sample, line[head]] == step + 1:
        neuron = line[head]
        state.voltages[sample, neuron] = state.held_voltages[sample, neuron]
        head = _wrapped(head + unsigned(1), line)
        n_held -= unsigned(1)
    state.first_held[sample, k] = head
    state.n_held[sample, k] = n_held


@njit(inline="always")
def _hold(member: Member, k: int, state: GroupState, sample: int, step: int, n_spikes: int) -> None:
    """Put the neurons that fired at the end of member k's line."""
    line = state.held[sample, member.first : member.stop]
    end = state.first_held[sample, k] + state.n_held[sample, k]
    free_from = step + 1 + member.refractory
    for j in range(n_spikes):
        neuron = state.active[j]
        line[_wrapped(end + j, line)] = neuron
        state.free_from[sample, neuron] = free_from
        state.held_voltages[sample, neuron] = state.voltages[sample, neuron]
        state.voltages[sample, neuron] = _STAND_IN_VOLTAGE
    state.n_held[sample, k] += n_spikes


@njit(inline="always")
def _wrapped(position: int, line: Array) -> int:
    """Return `position % len(line)` without a division, for a position below twice that length."""
    length = unsigned(len(line))
    return position - length if position >= length else position


@njit(inline="always")
def _reverse(values: Array) -> None:
    last = len(values) - 1
    for i in range(len(values) // 2):
        values[i], values[last - i] = values[last - i], values[i]
