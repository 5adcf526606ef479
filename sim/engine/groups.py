"""Compile and run a *group*: populations, its *members*, that run step by step together, as a cycle must.

A delayed spike waits either in a *ring*, which holds each neuron's input for the next `depth` steps, or in a *queue* of
*bundles*, which are one neuron's synapses of one delay. A *filter* is a member that acts as a further synaptic current
of another. A *team* is the threads that run one sample, each with a *share* of the neurons.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from spikerig.models.ir.network import Network
from spikerig.sim.engine import bulk, layout, teams
from spikerig.sim.engine.group_data import NOT_RECORDED, GroupCode, GroupState, Member, Recorder, Role, Synapses
from spikerig.sim.engine.group_kernel import run_group
from spikerig.sim.engine.neurons import KernelForm, Rule
from spikerig.sim.engine.plan import GroupPlan
from spikerig.sim.engine.stdp import Plasticity
from spikerig.sim.engine.stdp_kernel import Learning, Memory
from spikerig.sim.engine.structs import struct_array
from spikerig.support.arrays import Array, aligned
from spikerig.support.dispatch import version_for
from spikerig.support.errors import UnsupportedError

_MOST_NEURON_SLOTS = 2**30  # neurons times depth, so that they can be numbered in 32 bits
_UNUSED_VOLTAGES = np.empty((0, 0, 0))


class RunningGroup(NamedTuple):
    """A batch's state in a group. The `team` holds the neurons' state, and `memory` holds what STDP has learned."""

    team: teams.Team
    memory: Memory | None


class Group:
    """The group of `net` that `plan` describes, compiled.

    Attributes:
        plan: The plan that it obeys.
        parts: The numbers that each population's neurons have in the group.
        code: What the kernel runs.
        plasticity: Its plastic projections, if it has any.
    """

    def __init__(self, net: Network, forms: Mapping[str, KernelForm], plan: GroupPlan) -> None:
        self.plan = plan
        sizes = {name: net[name].size for name in plan.names}
        self.parts = layout.side_by_side(sizes)
        size = sum(sizes.values())

        tables = []
        members = []
        column = 0
        for name in plan.names:
            table = forms[name].group_table()
            tables.append(table)
            members.append(self._member(forms, name, column))
            column += table.shape[1]
        joined = aligned((len(tables[0]), column), np.float64)  # so that fewer vectors straddle two cache lines
        np.concatenate(tables, axis=1, out=joined)
        self.code = GroupCode(
            members=struct_array(Member, members),
            table=joined,
            synapses=self._list_synapses(net, size),
            bulk=bulk.lay_out(net, {projection: plan.waits[projection] for projection in plan.in_bulk}, self.parts),
            size=size,
            integer=net.integer,
            skips_quiet_steps=plan.skips_quiet_steps,
        )
        self._start_voltages = np.concatenate([forms[name].start_voltages() for name in plan.names])
        self.plasticity = None
        if plan.plastic:
            self.plasticity = Plasticity(net, [net.plastic[name] for name in plan.plastic], self.parts)

    def at_rest(self, n_samples: int, is_alone: bool) -> RunningGroup:
        """Return the state from which a batch starts. It gets several threads only if it `is_alone` on the machine."""
        shares = self._shares if is_alone and self.plan.team_size > 1 else [self.code]
        memory = self.plasticity.at_rest(n_samples) if self.plasticity else None
        return RunningGroup(teams.Team(self.code, shares, self._start_voltages, n_samples), memory)

    def advance(
        self,
        running: RunningGroup,
        now: int,
        drive: Array,
        out: Array,
        recorded: Mapping[str, slice],
        voltages: Array | None,
    ) -> None:
        """Run as many steps as `out` has.

        Args:
            running: The state to go on from, which is updated.
            now: The number of steps that have been run so far.
            drive: What the group's first neurons get from outside: (samples, steps, neurons), or one step if constant.
            out: Zeros of (samples, steps, columns), in which the activity is recorded.
            recorded: The populations to record, each with its columns of `out`.
            voltages: Filled with every neuron's voltages, as (samples, steps, size), unless it is None.
        """
        recorder = self._recorder(out, recorded, voltages)
        learning = None
        if self.plasticity and running.memory:
            learning = Learning(self.plasticity.wiring, running.memory, self.plasticity.draws(now, out.shape[1]))
        running.team.advance(now, drive, recorder, learning)

    def start_loop(self, drive: Array, out: Array, recorded: Mapping[str, slice]) -> Callable[[int], None]:
        """Start one sample from rest, and return a function that runs the step whose number it is given.

        The arguments are as in `advance`, for one step. Each step reads `drive`, and overwrites `out`.
        """
        code = self.code
        state = GroupState.at_rest(code, self._start_voltages, n_samples=1)
        recorder = self._recorder(out, recorded, voltages=None)
        learning = None
        if self.plasticity:
            learning = Learning(self.plasticity.wiring, self.plasticity.at_rest(1), self.plasticity.draws(0, 1))
            coming_draws = self.plasticity.draws_by_step()
        run = version_for(run_group, code, state, 0, drive, recorder, learning, 0, teams.UNUSED_MAILBOXES)

        def run_step(now: int) -> None:
            out.fill(0)
            if learning:
                learning.draws[0] = next(coming_draws)
            run(code, state, now, drive, recorder, learning, 0, teams.UNUSED_MAILBOXES)

        return run_step

    def _recorder(self, out: Array, recorded: Mapping[str, slice], voltages: Array | None) -> Recorder:
        columns = np.array([recorded[name].start if name in recorded else NOT_RECORDED for name in self.parts])
        if voltages is None:
            return Recorder(out, columns, with_voltages=False, voltages=_UNUSED_VOLTAGES)
        return Recorder(out, columns, with_voltages=True, voltages=voltages)

    @cached_property
    def _shares(self) -> list[GroupCode]:
        shared_members = [i for i, name in enumerate(self.plan.names) if name in self.plan.shared]
        return teams.split(self.code, shared_members, self.plan.team_size)

    def _member(self, forms: Mapping[str, KernelForm], name: str, column: int) -> Member:
        rule = forms[name].rule
        outgoing = [projection for projection in self.plan.waits if projection.source == name]
        own_filters = [each for each in self.plan.filters.values() if each.feed.target == name]
        member = Member(
            role=_role(rule),
            first=self.parts[name].start,
            stop=self.parts[name].stop,
            column=column,
            varies=forms[name].varies,
            drives_spiking=any(not forms[projection.target].rule.is_graded for projection in outgoing),
            has_listed_synapses=any(projection not in self.plan.in_bulk for projection in outgoing),
            rectify=rule.rectify,
            has_current=rule.has_current,
            subtracts=rule.subtracts,
            refractory=rule.refractory,
            resets_late=rule.resets_late,
            n_filters=len(own_filters),
        )
        if name not in self.plan.filters:
            return member
        leak, feed = self.plan.filters[name]
        return member._replace(
            role=Role.FILTER,
            filter_decay=leak.weight.item() * 2.0**leak.exponent,
            filter_gain=feed.weight.item() * 2.0**feed.exponent,
        )

    def _list_synapses(self, net: Network, size: int) -> Synapses:
        """Sort the synapses into bundles, by way of a sparse matrix with a row for each source neuron and wait."""
        has_ring = self.plan.has_ring
        depth = self.plan.depth
        if depth * size > _MOST_NEURON_SLOTS:
            raise UnsupportedError(
                f"A cycle of {size:,} neurons may have delays of up to {_MOST_NEURON_SLOTS // size - 1} steps."
            )
        listed = {each: layout.list_synapses(net, each) for each in self.plan.waits if each not in self.plan.in_bulk}
        # Only a projection's quickest synapses can wait for less than their delay.
        waits = {
            projection: np.where(synapses.delay == projection.delay, self.plan.waits[projection], synapses.delay)
            for projection, synapses in listed.items()
        }
        distinct_waits = np.zeros(1, np.int32)
        if not has_ring:
            distinct_waits = np.unique(np.hstack([distinct_waits, *waits.values()]))
        rows_per_neuron = len(distinct_waits)

        rows = [np.empty(0, np.int32)]
        targets = [np.empty(0, np.int32)]
        weights = [np.empty(0)]
        for projection, synapses in listed.items():
            first_source = self.parts[projection.source].start
            first_target = self.parts[projection.target].start
            if has_ring:
                rows.append(synapses.pre + first_source)
                targets.append(synapses.post + (first_target + synapses.delay * size))
            else:
                wait_numbers = np.searchsorted(distinct_waits, waits[projection]).astype(np.int32)
                rows.append((synapses.pre + first_source) * rows_per_neuron + wait_numbers)
                targets.append(synapses.post + first_target)
            weights.append(synapses.weight)
        coordinates = (np.concatenate(rows), np.concatenate(targets))
        matrix = sparse.csr_array((np.concatenate(weights), coordinates), shape=(rows_per_neuron * size, depth * size))

        # A queue has bundles only for the rows that have synapses.
        bundle_rows = np.arange(size) if has_ring else np.flatnonzero(np.diff(matrix.indptr))
        bundle_sources, wait_numbers = np.divmod(bundle_rows, rows_per_neuron)
        return Synapses(
            first_bundle=np.searchsorted(bundle_sources, np.arange(size + 1)).astype(np.uint32),
            waits=distinct_waits.astype(np.int32)[wait_numbers],
            first_synapse=np.append(matrix.indptr[bundle_rows], matrix.nnz).astype(np.uint64),
            targets=matrix.indices.astype(np.uint32),
            weights=matrix.data,
            common_weights=np.empty(0) if has_ring else _common_weights(matrix.data, matrix.indptr[bundle_rows]),
            depth=depth,
            has_ring=has_ring,
        )


def _common_weights(weights: Array, starts: Array) -> Array:
    """Return the weight that all synapses of each bundle have, or NaN. No bundle is empty."""
    least = np.minimum.reduceat(weights, starts)
    return np.where(least == np.maximum.reduceat(weights, starts), least, np.nan)


def _role(rule: Rule) -> Role:
    if rule.is_graded:
        return Role.GRADED
    return Role.INTEGRATING if rule.emits_voltage else Role.SPIKING
