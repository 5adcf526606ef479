"""The kernel that runs a group step by step.

A *group* is populations, its *members*, that run together. In each step, the members take their turns: each is
updated, lists its active neurons, and sends along their synapses. `group_firing.py` updates those with a voltage.

A delayed spike waits either in a *ring*, which holds each neuron's input for the coming steps, or in a *queue* of
*bundles*, which are one neuron's synapses of one delay. Step t uses the *slot* `t % depth` of either. A *team* is the
threads that share one sample. `group_data.py` has the data, and `structs.py` the kernels' coding conventions.
"""

from __future__ import annotations

import numpy as np
from numba import njit

from spikerig.models.kernels.lif_compiled import decayed
from spikerig.sim.engine.bulk_kernel import send_strip
from spikerig.sim.engine.group_data import NOT_RECORDED, GroupCode, GroupState, Member, Recorder, Role, Synapses
from spikerig.sim.engine.group_firing import column_of, update_spiking
from spikerig.sim.engine.neurons import BIAS, VOLTAGE_DECAY
from spikerig.sim.engine.simd import SCAN_WIDTH, SET_BITS, append_nonzero
from spikerig.sim.engine.stdp_kernel import Learning, learn
from spikerig.sim.engine.structs import unsigned
from spikerig.sim.engine.threads import increment, wait_until
from spikerig.support.arrays import Array
from spikerig.support.jit import kernel
from spikerig.support.llvm import prefetch

# The threads of a team exchange spikes through mailboxes. Each thread has two, which it fills in turn, since it can be
# one exchange ahead of the others. A mailbox is a row of integers: how often it has been filled, and then a list.
MAILBOXES_PER_THREAD = 2
TIMES_FILLED, N_SPIKES, FIRST_SPIKE = range(3)

_TARGETS_PER_LINE = 16  # of the cache, which holds 64 bytes


@kernel(_nrt=False)
def run_group(
    code: GroupCode,
    state: GroupState,
    now: int,
    drive: Array,
    recorder: Recorder,
    learning: Learning | None,
    thread: int,
    mailboxes: Array,
) -> None:
    """Run each sample through as many steps as `recorder` has.

    Args:
        code: The group, or this thread's share of it.
        state: The state to go on from, which is updated.
        now: The number of steps that have been run so far.
        drive: What the group's first neurons get from outside: (samples, steps, neurons), or one step if constant.
        recorder: Where to record.
        learning: The plastic synapses, if there are any.
        thread: This thread's number in its team.
        mailboxes: The team's, as (threads, MAILBOXES_PER_THREAD, room). Only shared members use them.
    """
    depth = code.synapses.depth
    n_exchanges = 0
    for sample in range(len(drive)):
        voltages = state.voltages[sample]
        currents = state.currents[sample]
        slot = now % depth
        # Spikes may still arrive at some member while t < busy_until, and straight at a spiking member while
        # t < driven_until. Both start above 0, since an earlier call may have left spikes on their way.
        busy_until = depth + 1
        driven_until = depth + 1
        for t in range(recorder.activity.shape[1]):
            given = drive[sample, min(t, drive.shape[1] - 1)]
            if code.skips_quiet_steps and t >= busy_until and _is_all_zero(given):
                _decay_voltages(code, voltages)
            else:
                for i in range(len(given)):
                    currents[i] += given[i]
                _deliver_due_bundles(code.synapses, state, sample, slot, currents)
                for k in range(len(code.members)):
                    member = code.members[k]
                    if code.synapses.has_ring:
                        _take_from_ring(member, state.ring[sample, slot * code.size :], currents)
                    is_driven = t < driven_until or member.first < len(given) or learning is not None
                    n_active = _update(code, k, state, sample, is_driven, recorder, now, t)
                    if member.is_shared:
                        n_active = _exchange_spikes(mailboxes, thread, n_exchanges, state.active, n_active)
                        n_exchanges += 1
                    if n_active:
                        if member.has_listed_synapses:
                            _send(code, state, sample, slot, n_active, member.role != Role.SPIKING)
                        _send_in_bulk(code, k, state, sample, slot, n_active)
                        busy_until = t + depth + 1
                        if member.drives_spiking:
                            driven_until = busy_until
                    if learning is not None:
                        for j in range(n_active):
                            state.fired[state.active[j]] = 1
                if learning is not None:
                    learn(learning.wiring, learning.memory, sample, now + t, learning.draws[t], state.fired, currents)
                    for i in range(code.size):
                        state.fired[i] = 0
            if recorder.with_voltages:
                _record_voltages(code, state, sample, now + t, recorder.voltages[sample, t])
            slot = slot + 1 if slot + 1 < depth else 0


@njit(inline="always")
def _is_all_zero(values: Array) -> bool:
    is_zero = True
    for i in range(len(values)):
        is_zero &= values[i] == 0
    return is_zero


@njit(inline="always")
def _decay_voltages(code: GroupCode, voltages: Array) -> None:
    """Take a step in which nothing arrives, so the voltages only decay."""
    for member in code.members:
        if member.role == Role.SPIKING:
            for i in range(member.first, member.stop):
                voltages[i] = decayed(voltages[i], code.table[VOLTAGE_DECAY, column_of(member, i)], code.integer)


@njit(inline="always")
def _record_voltages(code: GroupCode, state: GroupState, sample: int, step: int, out: Array) -> None:
    """Go member by member, since a thread of a team has only a slice of some."""
    voltages = state.voltages[sample]
    held_voltages = state.held_voltages[sample]
    free_from = state.free_from[sample]
    for member in code.members:
        for i in range(member.first, member.stop):
            out[i] = held_voltages[i] if free_from[i] > step + 1 else voltages[i]


@njit(inline="always")
def _take_from_ring(member: Member, arriving: Array, currents: Array) -> None:
    for i in range(member.first, member.stop):
        currents[i] += arriving[i]
        arriving[i] = 0


@njit(inline="always")
def _update(
    code: GroupCode, k: int, state: GroupState, sample: int, is_driven: bool, recorder: Recorder, now: int, t: int
) -> int:
    """Advance and record member k. List its neurons that emit anything in `state.active`, and return their number."""
    member = code.members[k]
    currents = state.currents[sample]
    is_recorded = recorder.columns[k] != NOT_RECORDED
    column = unsigned(recorder.columns[k])
    first = member.first
    n_active = unsigned(0)
    if member.role == Role.SPIKING or member.role == Role.INTEGRATING:
        n_active = update_spiking(code, k, state, sample, is_driven or member.has_current, now + t)
    if member.role == Role.SPIKING:
        if is_recorded:
            for j in range(n_active):
                recorder.activity[sample, t, column + state.active[j] - first] = 1
    elif member.role != Role.FILTER:
        if member.role == Role.GRADED:
            _update_graded(member, code.table, currents, state.emitted)
        else:
            for i in range(first, member.stop):
                state.emitted[i] = state.voltages[sample, i]
        n_active = _list_nonzero(state.emitted, first, member.stop, state.active)
        if is_recorded:
            for j in range(n_active):
                recorder.activity[sample, t, column + state.active[j] - first] = state.emitted[state.active[j]]
    elif is_recorded:  # a filter emits its current, and is advanced with the member that it feeds
        for i in range(first, member.stop):
            recorder.activity[sample, t, column + i - first] = currents[i]
    return n_active


@njit(inline="always")
def _update_graded(member: Member, table: Array, currents: Array, emitted: Array) -> None:
    first = member.first
    stop = member.stop
    varies = member.varies
    biases = table[BIAS, member.column :]
    common_bias = biases[0]
    floor = 0.0 if member.rectify else -np.inf
    for i in range(first, stop):
        bias = biases[i - first] if varies else common_bias
        emitted[i] = max(currents[i] + bias, floor)
        currents[i] = 0


@njit(inline="always")
def _list_nonzero(emitted: Array, first: int, stop: int, active: Array) -> int:
    """List in `active` the neurons from `first` up to `stop` that emit anything, and return their number."""
    n_active = unsigned(0)
    stop_of_scans = stop - (stop - first) % unsigned(SCAN_WIDTH)
    for i in range(first, stop_of_scans, unsigned(SCAN_WIDTH)):
        n_active = unsigned(append_nonzero(emitted, i, 0, active, n_active, SET_BITS))
    for i in range(stop_of_scans, stop):
        active[n_active] = i  # branchless: the next write overwrites it, unless the count moves on
        n_active += unsigned(emitted[i] != 0)
    return n_active


@njit(_nrt=False)
def _exchange_spikes(mailboxes: Array, thread: int, n_earlier_exchanges: int, active: Array, n_active: int) -> int:
    """Post this thread's spikes from `active`, refill `active` with all threads' spikes, and return their number."""
    n_earlier_fillings, turn = divmod(n_earlier_exchanges, MAILBOXES_PER_THREAD)
    own = mailboxes[thread, turn]
    own[N_SPIKES] = n_active
    for j in range(n_active):
        own[unsigned(FIRST_SPIKE) + j] = active[j]
    increment(own, TIMES_FILLED)

    n_spikes = unsigned(0)
    for sender in range(len(mailboxes)):
        mailbox = mailboxes[sender, turn]
        wait_until(mailbox, TIMES_FILLED, n_earlier_fillings + 1)
        for position in range(FIRST_SPIKE, FIRST_SPIKE + mailbox[N_SPIKES]):
            active[n_spikes] = mailbox[position]
            n_spikes += unsigned(1)
    return n_spikes


@njit(inline="always")
def _send(code: GroupCode, state: GroupState, sample: int, slot: int, n_active: int, has_values: bool) -> None:
    """Send what the listed neurons emit along their synapses."""
    synapses = code.synapses
    for j in range(n_active):
        source = state.active[j]
        value = state.emitted[source] if has_values else 1.0
        if synapses.has_ring:
            _add_to_ring(synapses, source, value, state.ring[sample], unsigned(slot * code.size))
            continue
        for bundle in range(synapses.first_bundle[source], synapses.first_bundle[source + unsigned(1)]):
            if synapses.waits[bundle]:
                _enqueue(synapses, state, sample, slot, bundle, value)
            else:
                _deliver(synapses, bundle, value, state.currents[sample])


@njit(inline="always")
def _send_in_bulk(code: GroupCode, k: int, state: GroupState, sample: int, slot: int, n_active: int) -> None:
    """Send what member k emits along those of its projections that suit vector instructions."""
    bulk = code.bulk
    for number in range(bulk.first_strip[k], bulk.first_strip[k + 1]):
        strip = bulk.strips[number]
        drive = state.currents[sample]
        if strip.wait:
            drive = state.ring[sample][_later_slot(code.synapses, slot, strip.wait) * code.size :]
        send_strip(bulk, strip, state.bulk_scratch, state.active, n_active, state.emitted, drive)


@njit(inline="always")
def _later_slot(synapses: Synapses, slot: int, wait: int) -> int:
    later = slot + wait
    return later - synapses.depth if later >= synapses.depth else later


@njit(inline="always")
def _add_to_ring(synapses: Synapses, source: int, value: float, ring: Array, slot_start: int) -> None:
    synapse = synapses.first_synapse[source]
    stop = synapses.first_synapse[source + unsigned(1)]
    while synapse < stop:
        position = slot_start + synapses.targets[synapse]
        # This is `position % len(ring)` without a division: an unsigned difference below zero is huge.
        position = min(position, position - unsigned(len(ring)))
        ring[position] += synapses.weights[synapse] * value
        synapse += unsigned(1)


@njit(inline="always")
def _enqueue(synapses: Synapses, state: GroupState, sample: int, slot: int, bundle: int, value: float) -> None:
    due_slot = _later_slot(synapses, slot, synapses.waits[bundle])
    position = state.n_due[sample, due_slot]
    state.due_bundles[sample, due_slot, position] = bundle
    state.due_values[sample, due_slot, position] = value
    state.n_due[sample, due_slot] = position + unsigned(1)


@njit(inline="always")
def _deliver_due_bundles(synapses: Synapses, state: GroupState, sample: int, slot: int, currents: Array) -> None:
    # In a large network the bundles are far from the CPU, so all of them are asked for before the first is awaited.
    for j in range(state.n_due[sample, slot]):
        _prefetch_targets(synapses, state.due_bundles[sample, slot, j])
    for j in range(state.n_due[sample, slot]):
        _deliver(synapses, state.due_bundles[sample, slot, j], state.due_values[sample, slot, j], currents)
    state.n_due[sample, slot] = 0


@njit(inline="always")
def _prefetch_targets(synapses: Synapses, bundle: int) -> None:
    first = synapses.first_synapse[bundle]
    stop = synapses.first_synapse[bundle + unsigned(1)]
    past_last_line = stop + unsigned(_TARGETS_PER_LINE - 1)  # since `first` may be anywhere in its own line
    for synapse in range(first, past_last_line, unsigned(_TARGETS_PER_LINE)):
        prefetch(synapses.targets, synapse)


@njit(inline="always")
def _deliver(synapses: Synapses, bundle: int, value: float, currents: Array) -> None:
    first = synapses.first_synapse[bundle]
    stop = synapses.first_synapse[bundle + unsigned(1)]
    common_weight = synapses.common_weights[bundle]
    if np.isnan(common_weight):
        for synapse in range(first, stop):
            currents[synapses.targets[synapse]] += synapses.weights[synapse] * value
    else:  # leave the weights unread, since they are two thirds of the bundle's memory
        for synapse in range(first, stop):
            currents[synapses.targets[synapse]] += common_weight * value
