"""One step of a member of a group that has a voltage. `structs.py` gives the kernels' coding conventions.

A *group* is populations, its *members*, that run step by step together. A *filter* is a member that acts as a further
synaptic current of a spiking member. To *charge* a neuron is to decay its voltage and add its current and bias. A
*block* is up to `BLOCK` adjacent neurons. The *table* has a row for each parameter, and columns for the neurons.

Few neurons fire in a step, so the one loop over all of them only charges them, and counts those that are over their
threshold. A block is searched for spikes only if it has any. Resets and refractory periods are then applied from
lists, and touch only the neurons that they concern.
"""

from __future__ import annotations

from typing import NamedTuple

from numba import njit

from spikerig.models.kernels.lif_compiled import after_spike, charged, charged_and_reset, decayed, fires
from spikerig.sim.engine.group_data import GroupCode, GroupState, Member
from spikerig.sim.engine.neurons import BIAS, BLOCK, CURRENT_BIAS, CURRENT_DECAY, RESET_TERM, THRESHOLD, VOLTAGE_DECAY
from spikerig.sim.engine.simd import SCAN_WIDTH, SET_BITS, append_nonzero
from spikerig.sim.engine.structs import unsigned
from spikerig.support.arrays import Array

_FEW_SPIKES = 2  # in a block, up to which a branch that is seldom taken is the cheaper way to find them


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
def update_spiking(code: GroupCode, k: int, state: GroupState, sample: int, has_current: bool, backwards: bool) -> int:
    """Advance a member and its filters, list its spikes in `state.active`, and return their number.

    Args:
        code: The group.
        k: The member's number.
        state: The state, which is updated.
        sample: The sample's number.
        has_current: False if the member's own currents are known to be zero.
        backwards: Whether to take the blocks from last to first. Doing so in every other step begins each step with
            the blocks that are still in the cache.
    """
    member = code.members[k]
    n_blocks = (member.stop - member.first + unsigned(BLOCK - 1)) // unsigned(BLOCK)
    n_spikes = unsigned(0)
    for turn in range(n_blocks):
        block = n_blocks - unsigned(1) - turn if backwards else turn
        first = member.first + block * unsigned(BLOCK)
        count = min(unsigned(BLOCK), member.stop - first)
        column = column_of(member, first)
        n_over = _charge_block(code, k, state, sample, first, count, column, has_current)
        n_earlier = n_spikes
        n_spikes = _list_spikes(code.table, state, sample, first, count, column, n_over, n_earlier)
        if backwards:
            _reverse(state.active[n_earlier:n_spikes])
    if backwards:  # the two reversals leave the spikes in rising order, on which the rounding of their sums depends
        _reverse(state.active[:n_spikes])

    n_held = _hold_refractory(member, state, sample, state.n_held[sample, k])
    state.n_held[sample, k] = _reset(member, code.table, state, sample, n_spikes, n_held)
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
        currents[i] += block.gain * block.values[i]
        block.values[i] *= block.decay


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
        current = 0.0 if currents is None else currents[i] + own.current_bias
        if fused is not None:
            one, other = fused
            one_value = one.values[i]
            other_value = other.values[i]
            current += one.gain * one_value + other.gain * other_value
            one.values[i] = one_value * one.decay
            other.values[i] = other_value * other.decay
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
    table: Array, state: GroupState, sample: int, first: int, count: int, column: int, n_over: int, n_earlier: int
) -> int:
    """Of a block's `n_over` neurons over their threshold, list those that are not refractory. Return the new length."""
    voltages = state.voltages[sample]
    steps_left = state.steps_left[sample]
    n_spikes = n_earlier
    if n_over > _FEW_SPIKES:
        is_firing = state.is_firing
        for i in range(unsigned(SCAN_WIDTH)):  # the last scan may read past the block
            is_firing[first + count + i] = 0
        for i in range(count):
            is_over = fires(voltages[first + i], table[THRESHOLD, column + i], False)
            is_firing[first + i] = is_over & (steps_left[first + i] == 0)
        for scanned in range(first, first + count, unsigned(SCAN_WIDTH)):
            n_spikes = unsigned(append_nonzero(is_firing, scanned, 0, state.active, n_spikes, SET_BITS))
    else:
        candidate = unsigned(0)
        for _ in range(n_over):
            while not fires(voltages[first + candidate], table[THRESHOLD, column + candidate], False):
                candidate += unsigned(1)
            state.active[n_spikes] = first + candidate  # the next write overwrites it, unless the count moves on
            n_spikes += unsigned(steps_left[first + candidate] == 0)
            candidate += unsigned(1)
    return n_spikes


@njit(inline="always")
def _hold_refractory(member: Member, state: GroupState, sample: int, n_held: int) -> int:
    """Undo the charging of the refractory neurons. Drop those whose time is up from the list, and return its length."""
    first = member.first
    held = state.held[sample]
    steps_left = state.steps_left[sample]
    n_still_held = unsigned(0)
    for j in range(n_held):
        neuron = held[first + j]
        state.voltages[sample, neuron] = state.held_voltages[sample, neuron]
        steps_left[neuron] -= 1
        held[first + n_still_held] = neuron
        n_still_held += unsigned(steps_left[neuron] != 0)
    return n_still_held


@njit(inline="always")
def _reset(member: Member, table: Array, state: GroupState, sample: int, n_spikes: int, n_still_held: int) -> int:
    """Reset the neurons that fired, add them to the list of refractory ones, and return its length."""
    voltages = state.voltages[sample]
    subtracts = member.subtracts
    resets_late = member.resets_late
    refractory = member.refractory
    n_held = n_still_held
    for j in range(n_spikes):
        neuron = state.active[j]
        reset_term = table[RESET_TERM, column_of(member, neuron)]
        if resets_late:
            state.late_resets[sample, neuron] = reset_term
        else:
            voltages[neuron] = after_spike(voltages[neuron], reset_term, subtracts)
        if refractory:
            state.steps_left[sample, neuron] = refractory
            state.held_voltages[sample, neuron] = voltages[neuron]
            state.held[sample, member.first + n_held] = neuron
            n_held += unsigned(1)
    return n_held


@njit(inline="always")
def _reverse(values: Array) -> None:
    last = len(values) - 1
    for i in range(len(values) // 2):
        values[i], values[last - i] = values[last - i], values[i]
