"""Share a large group's neurons among a *team* of threads, so that one sample can use every core.

A *group* is populations, its *members*, that run step by step together. A *filter* is a member that acts as a further
synaptic current of a spiking member.

Each thread has a *share*: a slice of each large spiking population and of its filters, all of the other populations,
and only the synapses that end at those neurons. Each thread has its own state too. The threads exchange their spikes at
each step, through *mailboxes*, and add them in the same order as one thread would. So the number of threads never
changes a result.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from spikerig.sim.engine import bulk
from spikerig.sim.engine.group_data import NOT_RECORDED, GroupCode, GroupState, Recorder
from spikerig.sim.engine.group_kernel import FIRST_SPIKE, MAILBOXES_PER_THREAD, TIMES_FILLED, run_group
from spikerig.sim.engine.stdp_kernel import Learning
from spikerig.sim.engine.threads import CACHE_LINE
from spikerig.support.arrays import Array, aligned

# Whenever one thread is without a core, all stand still, and one thread alone would be far faster. So a team has
# credit, in seconds. Each `advance` adds the least CPU time that any thread got, and subtracts _FAIR_PART of the wall
# time. The team disbands when its credit falls below zero.
_FAIR_PART = 0.75
_FIRST_CREDIT = 0.003
_MOST_CREDIT = 0.03

UNUSED_MAILBOXES = np.empty((1, MAILBOXES_PER_THREAD, 0), np.int64)
_FILLED_FOR_EVER = 2**62


def split(code: GroupCode, shared_members: Sequence[int], n_threads: int) -> list[GroupCode]:
    """Return the share of each of `n_threads`, which divide the members with the given numbers among them."""
    return [_share(code, shared_members, thread, n_threads) for thread in range(n_threads)]


def _share(code: GroupCode, shared_members: Sequence[int], thread: int, n_threads: int) -> GroupCode:
    members = code.members.copy()
    is_own = np.ones(code.size, bool)
    for k in shared_members:
        members[k]["is_shared"] = True
        size = int(members[k]["stop"] - members[k]["first"])
        start = _slice_start(size, thread, n_threads)
        stop = _slice_start(size, thread + 1, n_threads)
        first_filter = k - members[k]["n_filters"]
        for member in members[first_filter : k + 1]:
            is_own[member["first"] : member["stop"]] = False
            member["stop"] = member["first"] + stop
            member["first"] += start
            if member["varies"]:
                member["column"] += start
            is_own[member["first"] : member["stop"]] = True

    # A strip may also reach other threads' neurons, whose currents this thread never reads.
    own_bulk = bulk.restricted(code.bulk, is_own)
    synapses = code.synapses
    if synapses.has_ring:  # its targets are positions in the ring
        is_own = np.tile(is_own, synapses.depth)
    kept = np.flatnonzero(is_own[synapses.targets])
    own_synapses = synapses._replace(
        first_synapse=np.searchsorted(kept, synapses.first_synapse.astype(np.int64)).astype(np.uint64),
        targets=synapses.targets[kept],
        weights=synapses.weights[kept],
    )
    return code._replace(members=members, synapses=own_synapses, bulk=own_bulk)


def _slice_start(size: int, thread: int, n_threads: int) -> int:
    """Return where a thread's slice of a population begins, which is after a whole number of cache lines."""
    n_lines = math.ceil(size * thread / (n_threads * CACHE_LINE))
    return min(n_lines * CACHE_LINE, size)


class Team:
    """The state of a batch in the group `code`, with a thread for each of the `shares`, of which there may be one.

    If the machine turns out not to have a core for each thread, the team disbands, and one thread goes on alone.
    """

    def __init__(self, code: GroupCode, shares: Sequence[GroupCode], start_voltages: Array, n_samples: int) -> None:
        self.code = code
        self.shares = shares
        self._states = [GroupState.at_rest(share, start_voltages, n_samples) for share in shares]
        self._credit = _FIRST_CREDIT

    def advance(self, now: int, drive: Array, recorder: Recorder, learning: Learning | None) -> None:
        """Run the next steps. The arguments are those of `run_group`."""
        n_threads = len(self.shares)
        if n_threads == 1:
            run_group(self.code, self._states[0], now, drive, recorder, learning, 0, UNUSED_MAILBOXES)
            return
        mailbox_length = math.ceil((FIRST_SPIKE + self.code.size) / CACHE_LINE) * CACHE_LINE
        mailboxes = aligned((n_threads, MAILBOXES_PER_THREAD, mailbox_length), np.int64)
        mailboxes[..., :FIRST_SPIKE] = 0

        def run_share(thread: int) -> float:
            """Return the time for which the thread had a core."""
            began = time.thread_time()
            share = self.shares[thread]
            own_recorder = self._recorder_for(share, recorder)
            run_group(share, self._states[thread], now, drive, own_recorder, learning, thread, mailboxes)
            return time.thread_time() - began

        began = time.perf_counter()
        with ThreadPoolExecutor(n_threads - 1) as pool:  # not the engine's pool, where a thread might have to queue
            try:
                times_of_others = pool.map(run_share, range(1, n_threads))
                own_time = run_share(0)
            finally:
                # After Ctrl-C, no thread is left waiting for one that never began.
                mailboxes[..., TIMES_FILLED] = _FILLED_FOR_EVER
        elapsed = time.perf_counter() - began
        least_time = min(own_time, *times_of_others)
        self._credit = min(self._credit + least_time - _FAIR_PART * elapsed, _MOST_CREDIT)
        if self._credit < 0:
            self._disband(now + recorder.activity.shape[1])

    def _recorder_for(self, share: GroupCode, recorder: Recorder) -> Recorder:
        """Move each member's first column to where the share's slice of it begins."""
        slice_starts = (share.members["first"] - self.code.members["first"]).astype(np.int64)
        columns = np.where(recorder.columns == NOT_RECORDED, NOT_RECORDED, recorder.columns + slice_starts)
        return recorder._replace(columns=columns)

    def _disband(self, now: int) -> None:
        """Merge all states into the first thread's. The queue of delayed spikes is the same in all, so it stays."""
        whole = self._states[0]
        for share, state in zip(self.shares[1:], self._states[1:], strict=True):
            for target, source in zip(_arrays_by_neuron(whole), _arrays_by_neuron(state), strict=True):
                for member in share.members:
                    own = slice(member["first"], member["stop"])
                    target[..., own] = source[..., own]
        self._line_up_refractory_neurons(whole, now)
        self.shares = [self.code]
        self._states = [whole]

    def _line_up_refractory_neurons(self, state: GroupState, now: int) -> None:
        """Make each member's line anew from the neurons' own state, with those that are free soonest at its head."""
        state.first_held[...] = 0
        for sample, free_from in enumerate(state.free_from):
            for k, member in enumerate(self.code.members):
                first = int(member["first"])
                held = first + np.flatnonzero(free_from[first : member["stop"]] > now)
                state.held[sample, first : first + len(held)] = held[np.argsort(free_from[held])]
                state.n_held[sample, k] = len(held)


def _arrays_by_neuron(state: GroupState) -> list[Array]:
    """Return views of the parts of a state whose last axis is the neurons."""
    n_samples, size = state.voltages.shape
    ring = state.ring.reshape(n_samples, -1, size)
    return [state.voltages, state.currents, state.late_resets, state.free_from, state.held_voltages, ring]
